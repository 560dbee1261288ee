"""A PEFT adapter's folder: finding its base model, and loading every one of its tensors."""

import re
from pathlib import Path
from typing import Any

from moe_ref._io import import_extra, open_safetensors, read_json
from moe_ref.hf.checkpoint.source import CheckpointFiles

_WEIGHTS = "adapter_model.safetensors"


class Adapter:
    """The adapter among ``files``, which must hold an ``adapter_config.json``."""

    def __init__(self, files: CheckpointFiles) -> None:
        self.files, self.name = files, files.name
        self._settings = read_json(files.folder / "adapter_config.json")

    def base_files(self) -> CheckpointFiles:
        """As in transformers, a model in the adapter's own folder wins over the one it names."""
        if self.files.config and self.files.named_shards():
            return self.files
        name = self._settings.get("base_model_name_or_path")
        if not name or not isinstance(name, str):
            raise ValueError(
                f"the adapter {self.name} must name its model in base_model_name_or_path, "
                f"got {name!r}"
            )
        base = CheckpointFiles.of_model(name, self._settings.get("revision"))
        if not base.config:
            raise FileNotFoundError(
                f"the adapter {self.name} is for the model {name}, which has no config.json; if "
                "the model has moved, correct base_model_name_or_path in adapter_config.json"
            )
        return base

    def fits(self, model: Any) -> bool:
        """Whether ``model`` has the adapted layers, whose names differ from class to class."""
        with open_safetensors(self._weights()) as file:
            matches = [re.match(r"base_model\.model\.(.*?\.\d+)\.", key) for key in file.keys()]  # noqa: SIM118
        return {match[1] for match in matches if match} <= dict(model.named_modules()).keys()

    def load_onto(self, model: Any) -> Any:
        peft, folder = import_extra("peft"), str(self._weights().parent)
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

    def _weights(self) -> Path:
        (path,) = self.files.fetch([_WEIGHTS])
        if not path.exists():
            raise ValueError(f"{self.name} must hold {_WEIGHTS}; pickled weights are not read")
        return path
