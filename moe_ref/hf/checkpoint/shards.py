"""Writing safetensors files from a stream of tensors.

The safetensors library needs all of a file's tensors at once, and a model may be one large file.
The format is only a JSON header followed by the tensors' bytes, so we write it ourselves.
"""

import functools
import json
from collections.abc import Iterable, Mapping
from pathlib import Path

import safetensors.torch
import torch
from torch import Tensor

from moe_ref._io import tensor_bytes

Stream = Iterable[tuple[str, Tensor]]
_SINGLE_FILE = "model.safetensors"


def write_planned(folder: Path, plan: Mapping[str, Mapping[str, Tensor]], tensors: Stream) -> None:
    """Write the files that ``plan`` names, holding only one tensor at a time.

    For each file, ``plan`` has a tensor with the shape and dtype of each key. The ``tensors`` may
    come in any order.
    """
    sizes = _write_files(folder, plan, tensors)
    _write_index(folder, {key: name for name in plan for key in plan[name]}, sizes)


def write_in_shards(folder: Path, max_bytes: int, tensors: Stream) -> None:
    """Write tensors whose shapes are not known in advance, holding one shard at a time."""
    shard: dict[str, Tensor] = {}
    keys_of: list[list[str]] = []
    held = total = 0

    def flush() -> None:
        nonlocal held, total
        if shard:
            total += _write_files(folder, {str(len(keys_of)): shard}, shard.items())
            keys_of.append(list(shard))
        shard.clear()
        held = 0

    for key, tensor in tensors:
        if held + tensor.nbytes > max_bytes:
            flush()
        held += tensor.nbytes
        # A tensor that has to wait is copied, because a view would keep a whole file mapped.
        shard[key] = tensor if held >= max_bytes else tensor.clone()
        del tensor
        if held >= max_bytes:
            flush()
    flush()

    shard_of: dict[str, str] = {}
    for number, keys in enumerate(keys_of):
        name = f"model-{number + 1:05d}-of-{len(keys_of):05d}.safetensors"
        name = _SINGLE_FILE if len(keys_of) == 1 else name
        (folder / str(number)).rename(folder / name)
        shard_of |= dict.fromkeys(keys, name)
    _write_index(folder, shard_of, total)


def _write_files(folder: Path, plan: Mapping[str, Mapping[str, Tensor]], tensors: Stream) -> int:
    """Return the number of bytes in the tensors."""
    pending = {
        key: (folder / name, offset, planned[key])
        for name, planned in plan.items()
        for key, offset in _write_header(folder / name, planned).items()
    }
    total = 0
    for key, tensor in tensors:
        path, offset, planned = pending[key]
        if (tensor.shape, tensor.dtype) == (planned.shape, planned.dtype):
            with open(path, "rb+") as file:
                file.seek(offset)
                total += file.write(tensor_bytes(tensor))
            del pending[key]
        del tensor  # before the next one is computed
    if pending:  # its place in the file would read as zeros
        raise RuntimeError(f"{min(pending)} was not written with the shape and dtype in its header")
    return total


def _write_header(path: Path, tensors: Mapping[str, Tensor]) -> dict[str, int]:
    """Start a file, and return the position of each tensor in it."""
    header: dict[str, object] = {"__metadata__": {"format": "pt"}}
    starts, end = {}, 0
    # With the widest dtypes first, every tensor is aligned.
    for key, tensor in sorted(tensors.items(), key=lambda item: (-item[1].itemsize, item[0])):
        starts[key], end = end, end + tensor.nbytes
        shape, dtype = list(tensor.shape), _dtype_name(tensor.dtype)
        header[key] = {"dtype": dtype, "shape": shape, "data_offsets": [starts[key], end]}
    text = json.dumps(header, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    path.write_bytes(len(text).to_bytes(8, "little") + text)
    return {key: 8 + len(text) + start for key, start in starts.items()}


@functools.cache
def _dtype_name(dtype: torch.dtype) -> str:
    """The format's name for a dtype, from the header of a file that the library writes."""
    data = safetensors.torch.save({"probe": torch.empty(1, dtype=dtype)})
    return json.loads(data[8 : 8 + int.from_bytes(data[:8], "little")])["probe"]["dtype"]


def _write_index(folder: Path, shard_of: dict[str, str], total: int) -> None:
    if set(shard_of.values()) != {_SINGLE_FILE}:
        index = {"metadata": {"total_size": total}, "weight_map": shard_of}
        text = json.dumps(index, indent=2, sort_keys=True)
        (folder / f"{_SINGLE_FILE}.index.json").write_text(text + "\n", encoding="utf-8")
