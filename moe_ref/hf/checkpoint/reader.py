"""From a checkpoint's tensors to weights, in every layout that publishers use.

A checkpoint stores a projection either as one matrix for each expert (``read_per_expert``) or as
one stack of all the experts (``read_stack``). Both return ``[E, out, in]``: a tensor, or a
``Quantized`` if the weights come with scales. A quantised weight is spread over several keys,
whose names and dtypes tell its format.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from moe_ref._checks import check_shape
from moe_ref._tensors import FLOATS, INTEGERS
from moe_ref.hf.checkpoint.source import Source
from moe_ref.presets.quantization import stated_block
from moe_ref.weights import Quantized
from moe_ref.weights.formats import E4M3, E8M0
from moe_ref.weights.quantized import SCALE_DTYPES

# The schemes that have a module for each expert, with their names for gate, up and down.
PER_EXPERT = {"gate_up_down": ("gate_proj", "up_proj", "down_proj"), "w1_w3_w2": ("w1", "w3", "w2")}

_BYTES = (torch.uint8, torch.int8)
_OTHER_PARTS = ("packed", "blocks", "scales", "scale_2", "global_scale", "shape")


def expert_modules(experts: str, projection: str, scheme: str, num_experts: int) -> list[str]:
    """The modules whose matrices, one above the other, make up one of our projections."""
    gate, up, down = PER_EXPERT[scheme]
    names = {"gate_up_proj": (gate, up), "up_proj": (up,), "down_proj": (down,)}[projection]
    return [f"{experts}.{expert}.{name}" for expert in range(num_experts) for name in names]


def read_per_expert(
    source: Source, modules: Sequence[str], shape: Sequence[int]
) -> Tensor | Quantized:
    """Read a projection of ``shape`` from the matrices of its :func:`expert_modules`."""
    num_experts, rows, columns = shape
    rows_each = num_experts * rows // len(modules)
    keys = [f"{module}.weight" for module in modules]
    matrices: list[Any] = [read_weight(source, key, (rows_each, columns)) for key in keys]
    first = matrices[0]
    for key, matrix in zip(keys, matrices, strict=True):
        if _storage(matrix) != _storage(first):
            raise ValueError(
                f"{source.prefix}{key} must be stored as {keys[0]} is, in {_storage(first)}, "
                f"got {_storage(matrix)}"
            )
    if isinstance(first, Tensor):
        return torch.cat(matrices).view(num_experts, rows, columns)

    def stack(parts: list[Tensor]) -> Tensor:
        return torch.cat(parts, dim=1)[0].unflatten(0, (num_experts, -1))

    # If the gate matrix ends in a partial block, the up matrix would start in the middle of one.
    # Shorter blocks, which divide the gate's rows, avoid that.
    height, width = first.block
    block = (height if rows_each == rows else math.gcd(rows_each, height), width)
    codes = stack([matrix.codes for matrix in matrices])
    scales = stack([scales_for(matrix, block) for matrix in matrices])
    row_scales = None if first.row_scales is None else stack([m.row_scales for m in matrices])
    return Quantized(first.format, codes, scales, block, row_scales)


def read_stack(
    source: Source,
    keys: Sequence[str],
    shape: Sequence[int],
    transposed: bool,
    convert: Callable[[dict[str, Tensor]], Tensor] | None = None,
) -> Tensor | Quantized:
    """Read a projection of ``shape`` whose experts are stored together.

    Args:
        source: The checkpoint.
        keys: The stack's key. There are several only if ``convert`` joins them.
        shape: ``[E, out, in]``.
        transposed: Whether the model keeps this projection as ``[E, in, out]``.
        convert: How transformers makes the model's tensor from the stored ones, if they differ.
    """
    key, name = keys[0], source.prefix + keys[0]
    if f"{key}_blocks" in source.unread:
        return _read_gpt_oss_blocks(source, key, shape)
    stored: dict[str, Any] = {each: read_weight(source, each) for each in keys}
    weight = stored[key]
    if convert and isinstance(weight, Tensor):
        weight = convert(stored)
    elif convert:
        # The scales can follow a conversion only if it does nothing, or transposes.
        codes, converted = weight.codes, convert({key: weight.codes}).view(torch.uint8)
        if not converted.equal(codes.view(torch.uint8)):
            if not converted.equal(codes.mT.view(torch.uint8)):
                raise ValueError(f"{name} cannot stay quantised, as transformers rearranges it")
            weight = _transpose(weight, name)
    num_experts, rows, columns = shape
    check_shape(name, weight.shape, (num_experts, columns, rows) if transposed else shape)
    return _transpose(weight, name) if transposed else weight


def read_weight(source: Source, key: str, shape: Sequence[int] | None = None) -> Tensor | Quantized:
    """Read one matrix or stack, of ``shape`` if given. A quantised matrix is a stack of one."""
    if f"{key}_packed" not in source.unread:
        has_scales = not source.unread.isdisjoint(_scale_keys(key))
        if not has_scales or source.peek(key).dtype in FLOATS:
            return source.take(shape, key)
    return _QuantizedParts(source, key, shape).read()


def read_dequantized(
    source: Source, key: str, dtype: torch.dtype, shape: Sequence[int] | None = None
) -> Tensor:
    """Read a weight for a module that needs floats. Only a quantised one is cast to ``dtype``."""
    weight = read_weight(source, key, shape)
    if isinstance(weight, Tensor):
        return weight
    return weight.dequantize(dtype)[0] if key.endswith(".weight") else weight.dequantize(dtype)


def list_weights(source: Source) -> tuple[set[str], set[str]]:
    """The keys of the unquantised weights, and the keys to read the quantised ones by."""
    quantized = set()
    for key in source.unread:
        if key.endswith((".weight_packed", "_proj_blocks")):
            quantized.add(key.rpartition("_")[0])
        elif key.endswith((".weight", "_proj")) and source.peek(key).element_size() == 1:
            quantized.add(key)
    parts = {f"{key}_{part}" for key in quantized for part in _OTHER_PARTS}
    parts |= {scale for key in quantized for scale in _scale_keys(key)}
    return source.unread - quantized - parts, quantized


def scales_for(weight: Quantized, block: tuple[int, int]) -> Tensor:
    """The weight's scales, repeated to suit a smaller ``block`` that divides its own."""
    if block == weight.block:
        return weight.scales
    rows, columns = (
        torch.arange(0, size, new, device=weight.device) // old
        for size, new, old in zip(weight.shape[1:], block, weight.block, strict=True)
    )
    return weight.scales[:, rows][:, :, columns]


class _QuantizedParts:
    """The codes and the scales that are stored for one weight, with a method for each format."""

    def __init__(self, source: Source, key: str, shape: Sequence[int] | None) -> None:
        self.source, self.key, self.shape_is_known = source, key, shape is not None
        self.codes_key = source.find(f"{key}_packed", key)
        codes = source.peek(self.codes_key)
        self.per_element = 8 if self._has("_shape") else 2 if codes.dtype in _BYTES else 1
        shape = shape or (*codes.shape[:-1], self.per_element * codes.shape[-1])
        self.stack, self.rows, self.columns = shape[:-2], shape[-2], shape[-1]

    def read(self) -> Quantized:
        if self._has("_scale_2") or self._has("_global_scale"):
            return self._nvfp4()
        if self._has("_shape"):
            return self._int4()
        return self._mxfp4() if self.per_element == 2 or self._has("_packed") else self._fp8()

    def _nvfp4(self) -> Quantized:
        # ModelOpt multiplies by the matrix's scale, and compressed-tensors divides by it.
        if self._has("_scale_2"):
            matrix_scale = self._take((), FLOATS, f"{self.key}_scale_2").float()
        else:
            matrix_scale = 1 / self._take((1,), FLOATS, f"{self.key}_global_scale").float()
        row_scales = matrix_scale.reshape(-1, 1).expand(-1, self.rows)
        codes, scales = self._four_bit_codes(), self._scales((1, 16), (E4M3,))
        return Quantized("nvfp4", codes, scales, (1, 16), row_scales)

    def _mxfp4(self) -> Quantized:
        codes, scales = self._four_bit_codes(), self._scales((1, 32), (torch.uint8, E8M0))
        return Quantized("mxfp4", codes, scales, (1, 32))

    def _int4(self) -> Quantized:
        stated_shape = self._take((2,), INTEGERS, f"{self.key}_shape")[0]
        if not self.shape_is_known:  # a row's last 32-bit word may be only partly filled
            self.columns = int(stated_shape[1])
        words = self._take((self.rows, math.ceil(self.columns / 8)), (torch.int32,), self.codes_key)
        codes = words.view(torch.uint8)[..., : self.columns // 2]
        block = stated_block(self.source.quantization, "int4", self.columns)
        return Quantized("int4", codes, self._scales(block, FLOATS), block)

    def _fp8(self) -> Quantized:
        source, scale_keys = self.source, _scale_keys(self.key)
        codes = self._take((self.rows, self.columns), (E4M3,), self.key)
        grid = source.peek(*scale_keys).shape[len(self.stack) :]
        has_no_blocks = source.quantization.get("weight_block_size", "unstated") is None
        one_scale = grid in ((), (1,)) or (has_no_blocks and grid == (1, 1))
        if one_scale or grid == (self.rows, 1):
            scales = source.take(None, *scale_keys).reshape(len(codes), -1, 1)
            return Quantized("fp8_row", codes, scales.expand(-1, self.rows, 1), (1, self.columns))
        block = stated_block(source.quantization, "fp8_block", self.columns)
        scales = self._scales(block, (*SCALE_DTYPES, torch.uint8))
        return Quantized("fp8_block", codes, scales, block)

    def _four_bit_codes(self) -> Tensor:
        return self._take((self.rows, self.columns // 2), _BYTES, self.codes_key).view(torch.uint8)

    def _scales(self, block: tuple[int, int], dtypes: Sequence[torch.dtype]) -> Tensor:
        grid = (math.ceil(self.rows / block[0]), math.ceil(self.columns / block[1]))
        scales = self._take(grid, dtypes, *_scale_keys(self.key))
        return scales.view(E8M0) if scales.dtype == torch.uint8 else scales

    def _has(self, suffix: str) -> bool:
        return self.key + suffix in self.source.unread

    def _take(self, shape: Sequence[int], dtypes: Sequence[torch.dtype], *keys: str) -> Tensor:
        """Take a part that has ``shape`` for each matrix, and return it with an expert axis."""
        tensor = self.source.take((*self.stack, *shape), *keys, dtypes=dtypes)
        return tensor if self.stack else tensor[None]


def _scale_keys(key: str) -> list[str]:
    module = key.removesuffix(".weight")
    return [f"{key}_scale_inv", f"{key}_scale", f"{module}.scale", f"{module}.qscale_weight"]


def _read_gpt_oss_blocks(source: Source, key: str, shape: Sequence[int]) -> Quantized:
    """gpt-oss's MXFP4 is ``[E, out, in]``, although its unquantised weights are transposed."""
    grid = (shape[0], shape[1], shape[2] // 32)
    codes = source.take((*grid, 16), f"{key}_blocks", dtypes=(torch.uint8,))
    scales = source.take(grid, f"{key}_scales", dtypes=(torch.uint8,))
    return Quantized("mxfp4", codes.flatten(2), scales.view(E8M0), (1, 32))


def _transpose(weight: Tensor | Quantized, name: str) -> Tensor | Quantized:
    if isinstance(weight, Tensor):
        return weight.mT
    if weight.dtype != E4M3:  # two neighbours in a row share a byte
        raise ValueError(f"{name} must be stored as [E, out, in] in {weight.format}")
    codes, scales = weight.codes.mT.contiguous(), weight.scales.mT.contiguous()
    return Quantized("fp8_block", codes, scales, (weight.block[1], weight.block[0]))


def _storage(weight: Tensor | Quantized) -> str:
    if isinstance(weight, Tensor):
        return str(weight.dtype)
    return f"{weight.format} with {weight.scales.dtype} scales"
