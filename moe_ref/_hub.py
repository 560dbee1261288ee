"""A model's files, in a folder or on the hub."""

import os
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

from moe_ref._extras import import_extra
from moe_ref._files import read_json

Locate = Callable[[str], Path | None]  # from a file's name to its path, if the model has it


def in_folder(folder: Path) -> Locate:
    return lambda name: folder / name if (folder / name).exists() else None


def open_model(model: str | os.PathLike[str]) -> tuple[dict[str, Any], Locate]:
    """The config that ``model`` names, as a file, a folder or on the hub; and its other files."""
    path, name = Path(model).expanduser(), os.fspath(model)
    if path.is_dir():
        return read_json(path / "config.json"), in_folder(path)
    is_hub_name = re.fullmatch(r"\w[\w.-]*(/\w[\w.-]*)?", name) and path.suffix != ".json"
    if path.exists() or not is_hub_name:
        return read_json(path), in_folder(path.parent)
    hub = import_extra("huggingface_hub")

    def download(file: str) -> Path | None:
        try:
            return Path(hub.hf_hub_download(name, file))
        except hub.errors.EntryNotFoundError:
            return None

    try:
        config = hub.hf_hub_download(name, "config.json")
    except Exception as error:
        raise ValueError(
            f"{name} is no file or folder here, and the hub gave no config.json for it: {error}"
        ) from error
    return read_json(config), download
