"""A training run in one file."""

import json
import os
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor

from moe_ref._io import CHECKSUM, load_tensors, save_tensors
from moe_ref.model.config import ModelConfig

_FORMAT_VERSION = 2  # version 1 is the same without a checksum
_HEADER_KEY = "moe_ref.checkpoint"
_PARTS = ("weights", "optimizer", "history")


@dataclass(frozen=True, eq=False)
class Checkpoint:
    """What it takes to resume a run, stored as a versioned safetensors file. No code is stored.

    Args:
        config: The model's.
        weights: Its state dict, with the selection biases and the hash tables.
        optimizer: The optimiser's tensors, under names of the caller's choice.
        history: Logged tensors, such as the loss of every step.
        settings: Anything that JSON can hold.
    """

    config: ModelConfig
    weights: dict[str, Tensor]
    optimizer: dict[str, Tensor] = field(default_factory=dict)
    history: dict[str, Tensor] = field(default_factory=dict)
    settings: dict[str, Any] = field(default_factory=dict)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the file. Wherever this is interrupted, ``path`` holds the old file or the new."""
        header = {
            "format_version": _FORMAT_VERSION,
            "config": self.config.to_dict(),
            "settings": self.settings,
        }
        tensors = {
            f"{part}/{name}": tensor
            for part in _PARTS
            for name, tensor in getattr(self, part).items()
        }
        save_tensors(path, tensors, {_HEADER_KEY: json.dumps(header)})

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> "Checkpoint":
        """Read a file that :meth:`save` wrote, onto the CPU. A damaged one raises."""
        tensors, metadata = load_tensors(path)
        try:
            header = json.loads(metadata[_HEADER_KEY])
            if (version := header["format_version"]) not in (1, _FORMAT_VERSION):
                raise ValueError(f"this release reads format_version 1 and 2, got {version!r}")
            if version != 1 and CHECKSUM not in metadata:
                raise ValueError("its checksum is missing")
            parts: dict[str, dict[str, Tensor]] = {part: {} for part in _PARTS}
            for key, tensor in tensors.items():
                part, _, name = key.partition("/")
                parts[part][name] = tensor
            config = ModelConfig.from_dict(header["config"])
            return cls(config, settings=header["settings"], **parts)
        except (KeyError, TypeError, ValueError) as error:
            cause = f"a key is missing or unknown: {error}" if type(error) is KeyError else error
            raise ValueError(f"{path} is damaged or not a moe_ref checkpoint: {cause}") from error
