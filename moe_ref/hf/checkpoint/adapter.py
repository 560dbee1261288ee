"""A PEFT adapter's folder: finding its base model, and loading every one of its tensors."""

import re
import warnings
from pathlib import Path
from typing import Any

from safetensors.torch import save_file

from moe_ref._checks import check_choice
from moe_ref._io import import_extra, load_tensors, open_safetensors, read_json
from moe_ref.hf.checkpoint.source import CheckpointFiles
from moe_ref.weights.formats import FORMATS

_WEIGHTS = "adapter_model.safetensors"
# The format to which `load_model` quantised the experts. This is the name of an attribute of the
# model, and of an entry in the header of each adapter file that the model saves.
BASE_FORMAT = "moe_ref_base_format"
# The same for the base model's folder, and a fingerprint of the weights that were in it.
_BASE_FILES = "moe_ref_base_files"


def remember_base(model: Any, files: CheckpointFiles) -> None:
    """Make the model's adapters notice if other weights are put into its folder."""
    if not files.hub_name:  # On the hub, the adapter names a commit.
        setattr(model, _BASE_FILES, f"{files.fingerprint} {files.name}")


def record_base(model: Any, folder: Path) -> None:
    """Note the base model's format and files in the adapters that it has just written.

    An adapter that was trained on rounded weights gives the same logits only on those weights. The
    notes go into the weights' own file, because PEFT warns of unknown keys in its config.
    """
    notes = {key: getattr(model, key, None) for key in (BASE_FORMAT, _BASE_FILES)}
    if known := {key: note for key, note in notes.items() if note}:
        for path in folder.rglob(_WEIGHTS):
            tensors, metadata = load_tensors(path)
            save_file(tensors, path, metadata | known)


class Adapter:
    """The adapter among ``files``, which must hold an ``adapter_config.json``."""

    def __init__(self, files: CheckpointFiles) -> None:
        self.files, self.name = files, files.name
        self.settings = read_json(files.folder / "adapter_config.json")

    def base_files(self) -> CheckpointFiles:
        """As in transformers, a model in the adapter's own folder wins over the one it names."""
        if self.files.config and self.files.named_shards():
            return self.files
        name = self.settings.get("base_model_name_or_path")
        if not name or not isinstance(name, str):
            raise ValueError(
                f"the adapter {self.name} must name its model in base_model_name_or_path, "
                f"got {name!r}"
            )
        try:
            base = CheckpointFiles.of_model(name, self.settings.get("revision"))
        except ValueError as error:
            raise ValueError(
                f"the base model of the adapter {self.name} cannot be found; if it has moved, or "
                f"its path is relative, correct base_model_name_or_path in adapter_config.json. "
                f"{error}"
            ) from error
        if not base.config:
            raise FileNotFoundError(
                f"the adapter {self.name} is for the model {name}, which has no config.json; if "
                "the model has moved, correct base_model_name_or_path in adapter_config.json"
            )
        return base

    def check_base(self, base: CheckpointFiles) -> None:
        """Compare a folder's weights with those of training. This reads all of them."""
        fingerprint, _, folder = self._notes().get(_BASE_FILES, "").partition(" ")
        if not fingerprint or base.hub_name or fingerprint == base.fingerprint:
            return
        if folder == base.name:
            raise ValueError(
                f"the weights in {folder} have changed since the adapter {self.name} was trained "
                "on them, or were saved again in another dtype or layout; restore them, or name "
                "another folder in base_model_name_or_path in adapter_config.json"
            )
        # Naming another folder is how a user puts an adapter on another model on purpose.
        warnings.warn(
            f"The weights in {base.name} differ from those that the adapter {self.name} was "
            "trained on. If you did not mean to use another model, correct "
            "base_model_name_or_path in adapter_config.json.",
            stacklevel=2,
        )

    def _notes(self) -> dict[str, str]:
        with open_safetensors(self.weights_file()) as file:
            return file.metadata() or {}

    def base_format(self) -> str | None:
        """The format to which the base model was quantised when the adapter was trained."""
        format = self._notes().get(BASE_FORMAT)
        if format is not None:
            check_choice(f"{BASE_FORMAT} in {self.name}", format, FORMATS)
        return format

    def fits(self, model: Any) -> bool:
        """Whether ``model`` has the adapted layers, whose names differ from class to class."""
        with open_safetensors(self.weights_file()) as file:
            matches = [re.match(r"base_model\.model\.(.*?\.\d+)\.", key) for key in file.keys()]  # noqa: SIM118
        return {match[1] for match in matches if match} <= dict(model.named_modules()).keys()

    def load_onto(self, model: Any) -> Any:
        peft, folder = import_extra("peft"), str(self.weights_file().parent)
        config = peft.PeftConfig.from_pretrained(folder)
        config.inference_mode, config.base_model_name_or_path = True, model.name_or_path
        # This is what PeftModel.from_pretrained does, but that would not report the keys.
        model = peft.get_peft_model(model, config)
        report = model.load_adapter(folder, "default", torch_device=str(model.device))
        for fault, keys in (("unused", report.unexpected_keys), ("missing", report.missing_keys)):
            if keys:
                raise ValueError(
                    f"the adapter {self.name} does not match its base model: {len(keys)} tensors "
                    f"are {fault}, such as {min(keys)}"
                )
        return model.eval()

    def weights_file(self) -> Path:
        (path,) = self.files.fetch([_WEIGHTS])
        if not path.exists():
            raise ValueError(f"{self.name} must hold {_WEIGHTS}; pickled weights are not read")
        return path
