"""Packed weights under the names that their publishers use. The keys and dtypes say which."""

import math
import re
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from moe_ref._tensors import FLOATS, INTEGERS
from moe_ref.hf.checkpoint.block_state import Source
from moe_ref.presets.quantization import Settings, stated_block
from moe_ref.weights import Quantized
from moe_ref.weights.formats import E4M3, E8M0
from moe_ref.weights.quantized import SCALE_DTYPES

# Of inputs and of the KV cache, which stay wide here.
ACTIVATION_SCALES = re.compile(r"(\.(input|input_global|k|v)_scale|activation_scale|\.qscale_act)$")
_BYTES = (torch.uint8, torch.int8)


def _scale_keys(key: str) -> list[str]:
    module = key.removesuffix(".weight")
    return [f"{key}_scale_inv", f"{key}_scale", f"{module}.scale", f"{module}.qscale_weight"]


def weight_keys(source: Source) -> dict[str, bool]:
    """Each weight's key as if it were wide, and whether it is packed. Scales are not listed."""
    packed = set()
    for key in source.left:
        if key.endswith((".weight_packed", "_proj_blocks")):
            packed.add(key.rpartition("_")[0])
        elif key.endswith((".weight", "_proj")) and source.peek(key).element_size() == 1:
            packed.add(key)
    others = ("packed", "blocks", "scales", "scale_2", "global_scale", "shape")
    parts = {
        part for key in packed for part in (*_scale_keys(key), *(f"{key}_{o}" for o in others))
    }
    return dict.fromkeys(sorted(source.left - parts), False) | dict.fromkeys(sorted(packed), True)


def read_weight(
    source: Source, key: str, settings: Settings, shape: Sequence[int] | None = None
) -> Tensor | Quantized:
    """A matrix, as a stack of one; or a stack in FP8. By default the file says its ``shape``."""

    def has(*suffixes: str) -> bool:
        return any(key + suffix in source.left for suffix in suffixes)

    def take(shape: Any, dtypes: Any, *keys: str) -> Tensor:
        found = source.take(shape and (*stack, *shape), *keys, dtypes=dtypes)
        return found if stack else found[None]

    def scales(block: tuple[int, int], dtypes: Any) -> Tensor:
        grid = (math.ceil(rows / block[0]), math.ceil(columns / block[1]))
        found = take(grid, dtypes, *_scale_keys(key))
        return found.view(E8M0) if found.dtype == torch.uint8 else found

    def nibbles() -> Tensor:
        return take((rows, columns // 2), _BYTES, f"{key}_packed", key).view(torch.uint8)

    codes = source.peek(f"{key}_packed" if has("_packed") else key)
    per_element = 8 if has("_shape") else 2 if codes.dtype in _BYTES else 1
    *stack, rows, columns = shape or (*codes.shape[:-1], per_element * codes.shape[-1])
    scale_key = next((name for name in _scale_keys(key) if name in source.left), None)
    if codes.dtype in FLOATS or scale_key is None:
        return take((rows, columns), FLOATS, key)
    if has("_scale_2", "_global_scale"):
        if has("_scale_2"):  # ModelOpt's, to multiply by
            of_matrix = take((), FLOATS, f"{key}_scale_2").float()
        else:  # compressed-tensors', to divide by
            of_matrix = 1 / take((1,), FLOATS, f"{key}_global_scale").float()
        row_scales = of_matrix.expand(1, rows)
        return Quantized("nvfp4", nibbles(), scales((1, 16), (E4M3,)), (1, 16), row_scales)
    if has("_shape"):
        stated = take((2,), INTEGERS, f"{key}_shape")[0]
        columns = columns if shape else int(stated[1])  # the last word may be partly filled
        words = take((rows, math.ceil(columns / 8)), (torch.int32,), f"{key}_packed")
        block = stated_block(settings, "int4", columns)
        return Quantized(
            "int4", words.view(torch.uint8)[..., : columns // 2], scales(block, FLOATS), block
        )
    if has("_packed") or codes.dtype in _BYTES:
        return Quantized("mxfp4", nibbles(), scales((1, 32), (torch.uint8, E8M0)), (1, 32))
    codes, found = take((rows, columns), (E4M3,), key), source.peek(scale_key)
    grid, no_blocks = found.shape[len(stack) :], settings.get("weight_block_size", ...) is None
    if grid in ((), (1,), (rows, 1)) or (no_blocks and grid == (1, 1)):
        of_rows = take(None, FLOATS, scale_key).reshape(len(codes), -1, 1).expand(-1, rows, 1)
        return Quantized("fp8_row", codes, of_rows, (1, columns))
    block = stated_block(settings, "fp8_block", columns)
    return Quantized("fp8_block", codes, scales(block, (*SCALE_DTYPES, torch.uint8)), block)


def read_matrices(
    source: Source, experts: str, names: Sequence[str], shape: Sequence[int], settings: Settings
) -> Tensor | Quantized:
    """``[E, out, in]`` from a module for each expert, whose ``names`` go one above the other."""
    num_experts, rows, columns = shape[0], shape[1] // len(names), shape[2]
    keys = [f"{experts}.{expert}.{name}.weight" for expert in range(num_experts) for name in names]
    parts: list[Any] = [read_weight(source, key, settings, (rows, columns)) for key in keys]
    first = parts[0]
    for key, part in zip(keys, parts, strict=True):
        if _kind(part) != _kind(first):
            raise ValueError(
                f"{source.prefix}{key} must be stored as {keys[0]} is, in {_kind(first)}, "
                f"got {_kind(part)}"
            )

    def stack(tensors: list[Tensor]) -> Tensor:
        return torch.cat(tensors, dim=1)[0].unflatten(0, (num_experts, -1))

    if isinstance(first, Tensor):
        return stack(parts)
    # If the gate ends in a partial block, shorter blocks keep the up rows' scales in step.
    height, width = first.block
    block = (height if len(names) == 1 else math.gcd(rows, height), width)
    scales = stack([scales_for(part, block) for part in parts])
    row_scales = None if first.row_scales is None else stack([part.row_scales for part in parts])
    return Quantized(first.format, stack([part.codes for part in parts]), scales, block, row_scales)


def scales_for(weight: Quantized, block: tuple[int, int]) -> Tensor:
    """The same scales, repeated for a ``block`` that divides the weight's own."""
    if block == weight.block:
        return weight.scales
    rows, columns = (
        torch.arange(0, size, new, device=weight.device) // old
        for size, new, old in zip(weight.shape[1:], block, weight.block, strict=True)
    )
    return weight.scales[:, rows][:, :, columns]


def _kind(part: Tensor | Quantized) -> str:
    if isinstance(part, Tensor):
        return str(part.dtype)
    return f"{part.format} with {part.scales.dtype} scales"


def read_blocks(source: Source, key: str, shape: Sequence[int]) -> Quantized:
    """gpt-oss's MXFP4. Unlike its wide weights, it is ``[E, out, in]``."""
    groups = (shape[0], shape[1], shape[2] // 32)
    codes = source.take((*groups, 16), f"{key}_blocks", dtypes=(torch.uint8,))
    scales = source.take(groups, f"{key}_scales", dtypes=(torch.uint8,))
    return Quantized("mxfp4", codes.flatten(2), scales.view(E8M0), (1, 32))
