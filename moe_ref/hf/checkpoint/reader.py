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
    _check_stored_alike(source, dict(zip(keys, matrices, strict=True)))
    if isinstance(matrices[0], Tensor):
        return torch.cat(matrices).view(num_experts, rows, columns)
    return join_rows(matrices, num_experts)


def _check_stored_alike(source: Source, weights: dict[str, Any]) -> None:
    first_key, first = next(iter(weights.items()))
    for key, weight in weights.items():
        if _storage(weight) != _storage(first):
            raise ValueError(
                f"{source.prefix}{key} must be stored as {first_key} is, in {_storage(first)}, "
                f"got {_storage(weight)}"
            )


def join_rows(parts: list[Any], num_experts: int) -> Quantized:
    """Put quantised matrices, or whole stacks, one above the other to make a projection."""
    first = parts[0]

    def join(tensors: list[Tensor]) -> Tensor:
        return torch.cat(tensors, dim=1).flatten(0, 1).unflatten(0, (num_experts, -1))

    # If the gate matrix ends in a partial block, the up matrix would start in the middle of one.
    # Shorter blocks, which divide the gate's rows, avoid that.
    height, width = first.block
    one_part_each = len(parts) * first.shape[0] == num_experts
    block = (height if one_part_each else math.gcd(first.shape[1], height), width)
    codes = join([part.codes for part in parts])
    scales = join([scales_for(part, block) for part in parts])
    row_scales = None if first.row_scales is None else join([part.row_scales for part in parts])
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
    _check_stored_alike(source, stored)
    weight = stored[key]
    if convert and isinstance(weight, Tensor):
        weight = convert(stored)
    elif convert:
        # The scales can follow a conversion only if it joins gate and up, or transposes.
        converted = convert({each: part.codes for each, part in stored.items()}).view(torch.uint8)
        if len(keys) > 1:
            weight = join_rows(list(stored.values()), shape[0])
        codes = weight.codes
        if not converted.equal(codes.view(torch.uint8)):
            if not converted.equal(codes.mT.view(torch.uint8)):
                raise ValueError(f"{name} cannot stay quantised, as transformers rearranges it")
            weight = _transpose(weight, name)
    num_experts, rows, columns = shape
    check_shape(name, weight.shape, (num_experts, columns, rows) if transposed else shape)
    return _transpose(weight, name) if transposed else weight


def read_weight(source: Source, key: str, shape: Sequence[int] | None = None) -> Tensor | Quantized:
    """Read one matrix or stack, of ``shape`` if given. A quantised matrix is a stack of one."""
    if f"{key}_packed" not in source.unread and source.peek(key).dtype.itemsize > 1:
        return source.take(shape, key)
    return _QuantizedParts(source, key, shape).read()


def read_dequantized(
    source: Source, key: str, dtype: torch.dtype, shape: Sequence[int] | None = None
) -> Tensor:
    """Read a weight for a module that needs floats. Only a quantised one is cast to ``dtype``."""
    is_stack = source.peek(f"{key}_packed", key).ndim == 3
    weight = read_weight(source, key, shape)
    if isinstance(weight, Tensor):
        return weight
    return weight.dequantize(dtype) if is_stack else weight.dequantize(dtype)[0]


def list_weights(source: Source) -> tuple[set[str], set[str]]:
    """The keys of the unquantised weights, and the keys to read the quantised ones by."""
    quantized = set()
    for key in source.unread:
        if key.endswith((".weight_packed", "_proj_blocks")):
            quantized.add(key.rpartition("_")[0])
        elif key.endswith((".weight", "_proj")) and source.peek(key).dtype.itemsize == 1:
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
        if codes.ndim not in (2, 3):
            raise ValueError(
                f"{source.prefix}{self.codes_key} must be a matrix or a stack of matrices to be "
                f"quantised, got the shape {list(codes.shape)}"
            )
        shape = shape or (*codes.shape[:-1], self.per_element * codes.shape[-1])
        self.stack, self.rows, self.columns = shape[:-2], shape[-2], shape[-1]

    def read(self) -> Quantized:
        if self._has("_shape"):
            return self._int4()
        if self.per_element == 1 and not self._has("_packed"):
            return self._fp8()
        # Of the 4-bit floats, only NVFP4 has its block scales in E4M3.
        is_nvfp4 = self.source.peek(*_scale_keys(self.key)).dtype == E4M3
        if is_nvfp4 or self._has("_scale_2") or self._has("_global_scale"):
            return self._nvfp4()
        return self._mxfp4()

    def _nvfp4(self) -> Quantized:
        # ModelOpt multiplies by the matrix's scale, and compressed-tensors divides by it.
        key = self.source.find(f"{self.key}_scale_2", f"{self.key}_global_scale")
        divides = key.endswith("_global_scale")
        stored = self._take((1,) if divides else (), FLOATS, key).float()
        matrix_scale = 1 / stored if divides else stored
        if (bad := ~(matrix_scale.isfinite() & (matrix_scale > 0))).any():
            raise ValueError(
                f"{self.source.prefix}{key} must be positive and finite, "
                f"got {stored[bad][0].item()}"
            )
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
        _check_finite(source.prefix + self.key, codes)
        key = source.find(*scale_keys)
        grid = source.peek(key).shape[len(self.stack) :]
        has_no_blocks = source.quantization.get("weight_block_size", "unstated") is None
        one_scale = grid in ((), (1,)) or (has_no_blocks and grid == (1, 1))
        if one_scale or grid in ((self.rows,), (self.rows, 1)):
            scales = _take_scales(source, key, (*self.stack, *grid), (*SCALE_DTYPES, torch.uint8))
            scales = scales.reshape(len(codes), -1, 1).expand(-1, self.rows, 1)
            return Quantized("fp8_row", codes, scales, (1, self.columns))
        block = stated_block(source.quantization, "fp8_block", self.columns)
        scales = self._scales(block, (*SCALE_DTYPES, torch.uint8))
        return Quantized("fp8_block", codes, scales, block)

    def _four_bit_codes(self) -> Tensor:
        return self._take((self.rows, self.columns // 2), _BYTES, self.codes_key).view(torch.uint8)

    def _scales(self, block: tuple[int, int], dtypes: Sequence[torch.dtype]) -> Tensor:
        key = self.source.find(*_scale_keys(self.key))
        rows, columns = math.ceil(self.rows / block[0]), math.ceil(self.columns / block[1])
        # ModelOpt keeps the two axes that it took each block's maximum over.
        has_four_axes = self.source.peek(key).ndim == len(self.stack) + 4
        grid = (rows, 1, columns, 1) if has_four_axes else (rows, columns)
        return _take_scales(self.source, key, (*self.stack, *grid), dtypes).reshape(
            -1, rows, columns
        )

    def _has(self, suffix: str) -> bool:
        return self.key + suffix in self.source.unread

    def _take(self, shape: Sequence[int], dtypes: Sequence[torch.dtype], *keys: str) -> Tensor:
        """Take a part that has ``shape`` for each matrix, and return it with an expert axis."""
        tensor = self.source.take((*self.stack, *shape), *keys, dtypes=dtypes)
        return tensor if self.stack else tensor[None]


def _take_scales(
    source: Source, key: str, shape: Sequence[int], dtypes: Sequence[torch.dtype]
) -> Tensor:
    scales = source.take(shape, key, dtypes=dtypes)
    scales = scales.view(E8M0) if scales.dtype == torch.uint8 else scales
    _check_finite(source.prefix + key, scales)
    return scales


def _check_finite(name: str, tensor: Tensor) -> None:
    """The kernels decode 8-bit floats by their bits, so they would read a NaN as a number."""
    if tensor.dtype == E4M3:
        is_finite = (tensor.view(torch.uint8) & 0x7F).max() < 0x7F
    elif tensor.dtype == E8M0:
        is_finite = tensor.view(torch.uint8).max() < 0xFF
    else:
        is_finite = tensor.isfinite().all()
    if not is_finite:
        raise ValueError(f"{name} must be finite, but it holds NaN or infinity")


def _scale_keys(key: str) -> list[str]:
    module = key.removesuffix(".weight")
    return [f"{key}_scale_inv", f"{key}_scale", f"{module}.scale", f"{module}.qscale_weight"]


def _read_gpt_oss_blocks(source: Source, key: str, shape: Sequence[int]) -> Quantized:
    """gpt-oss's MXFP4 is ``[E, out, in]``, although its unquantised weights are transposed."""
    grid = (shape[0], shape[1], shape[2] // 32)
    codes = source.take((*grid, 16), f"{key}_blocks", dtypes=(torch.uint8,))
    scales = _take_scales(source, f"{key}_scales", grid, (torch.uint8,))
    return Quantized("mxfp4", codes.flatten(2), scales, (1, 32))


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
