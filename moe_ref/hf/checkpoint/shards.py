"""Which files hold a model's weights, and which file holds each key."""

from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from moe_ref._checks import check_type
from moe_ref._io import Locate, open_safetensors, read_json

_MAX_INDEX_BYTES = 256 * 2**20


def find_shards(locate: Locate, config: Mapping[str, Any], prefix: str = "") -> list[Path]:
    """The safetensors files that transformers would load; none if it would find none.

    Args:
        locate: From a file's name to its path, or ``None`` if the model has no such file.
        config: The model's ``config.json``, which may name the file.
        prefix: Only the shards with keys that start so need to exist.
    """

    def needed(name: str) -> Path:
        inside = not Path(name).is_absolute() and ".." not in Path(name).parts
        if not name.endswith((".safetensors", ".index.json")) or not inside:
            raise ValueError(f"weights must be safetensors files in the model's folder, got {name}")
        if (path := locate(name)) is None:
            raise FileNotFoundError(f"the model's weights are in {name}, which is missing")
        return path

    if named := config.get("transformers_weights"):
        path: Path | None = needed(str(named))
    else:  # saving one file over a sharded model leaves the old index behind
        path = locate("model.safetensors") or locate("model.safetensors.index.json")
    if path is None or path.suffix == ".safetensors":
        return [path] if path else []
    shard_of: Any = read_json(path, _MAX_INDEX_BYTES).get("weight_map")
    check_type(f"weight_map in {path}", shard_of, dict)
    names = {str(name) for key, name in shard_of.items() if key.startswith(prefix)}
    return [needed(name) for name in sorted(names)]


def open_shards(paths: Iterable[Path]) -> dict[str, Any]:
    """For each key, the open file that holds it."""
    files: dict[str, Any] = {}
    path_of: dict[str, Path] = {}
    for path in paths:
        file = open_safetensors(path)
        for key in file.keys():  # noqa: SIM118 (the file is not iterable)
            if key in files and not files[key].get_tensor(key).equal(file.get_tensor(key)):
                raise ValueError(f"{key} has one value in {path_of[key]} and another in {path}")
            files[key], path_of[key] = file, path
    return files
