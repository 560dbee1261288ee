"""A projection that is stored in 8 or 4 bits a weight."""

from collections.abc import Sequence
from dataclasses import InitVar, dataclass, replace

import torch
import torch.nn.functional as F
from torch import Tensor

from moe_ref._checks import check_choice, check_int
from moe_ref._compat import assert_on_device
from moe_ref._tensors import FLOATS, check_tensor, values_are_readable
from moe_ref.weights.formats import E4M3, E8M0, FORMATS

SCALE_DTYPES = (torch.float32, torch.bfloat16, torch.float16, E4M3, E8M0)


@dataclass(frozen=True, eq=False)
class Quantized:
    """Frozen, quantised weights ``[E, out, in]``. Each is a code times its block's scale.

    :func:`~moe_ref.apply_experts` takes it for either projection, on every backend, and
    dequantises it to the dtype in which the experts run. Its inputs get gradients, but it does not.
    :func:`quantize` makes one; build it yourself to wrap tensors that are already quantised.
    The constructor checks that every code and scale is finite, so do not rebuild it for each call.

    Args:
        format: ``"fp8_block"``, ``"fp8_row"``, ``"mxfp4"``, ``"nvfp4"`` or ``"int4"``.
        codes: ``[E, out, in]`` in ``float8_e4m3fn``, or for 4 bits ``[E, out, in / 2]`` in
            ``uint8``, with the even column in the low half of the byte.
        scales: ``[E, ceil(out / rows), ceil(in / columns)]``, one for each block, in fp32, bf16,
            fp16, ``float8_e4m3fn`` or ``float8_e8m0fnu``.
        block: The rows and columns that share a scale.
        row_scales: ``[E, out]`` in fp32, a second factor. It holds NVFP4's scale for each matrix,
            which may differ between the gate rows and the up rows.
    """

    format: str
    codes: Tensor
    scales: Tensor
    block: tuple[int, int]
    row_scales: Tensor | None = None
    _trusted: InitVar[bool] = False  # The parts come from a Quantized, so they have been checked.

    def __post_init__(self, _trusted: bool) -> None:
        if _trusted:
            return
        check_choice("format", self.format, FORMATS)
        stored_as = E4M3 if FORMATS[self.format].bits == 8 else torch.uint8
        check_tensor("codes", self.codes, ("E", "out", "bytes"), (stored_as,))
        (num_experts, out_size, in_size), (height, width) = self.shape, _check_block(self.block)
        blocks = (num_experts, -(-out_size // height), -(-in_size // width))
        check_tensor("scales", self.scales, blocks, SCALE_DTYPES, self.device)
        if self.row_scales is not None:
            rows = (num_experts, out_size)
            check_tensor("row_scales", self.row_scales, rows, (torch.float32,), self.device)
        elif self.format == "nvfp4":
            raise ValueError("format='nvfp4' needs each matrix's scale in row_scales, got None")
        for name in ("codes", "scales", "row_scales"):
            if (tensor := getattr(self, name)) is not None and tensor.requires_grad:
                object.__setattr__(self, name, tensor.detach())
            if tensor is not None and tensor.is_floating_point() and tensor.numel():
                _check_finite(name, tensor)

    @property
    def shape(self) -> torch.Size:
        """``[E, out, in]``, counted in weights."""
        num_experts, out_size, num_bytes = self.codes.shape
        return torch.Size((num_experts, out_size, num_bytes * 8 // FORMATS[self.format].bits))

    @property
    def dtype(self) -> torch.dtype:
        """The dtype of ``codes``."""
        return self.codes.dtype

    @property
    def device(self) -> torch.device:
        """The device of ``codes``."""
        return self.codes.device

    @property
    def nbytes(self) -> int:
        """The bytes of the codes and all the scales."""
        return sum(t.nbytes for t in (self.codes, self.scales, self.row_scales) if t is not None)

    def to(self, device: torch.device | str) -> "Quantized":
        """The same weights on ``device``."""
        codes, scales = self.codes.to(device=device), self.scales.to(device=device)
        row_scales = None if self.row_scales is None else self.row_scales.to(device=device)
        return replace(self, codes=codes, scales=scales, row_scales=row_scales, _trusted=True)

    def dequantize(self, dtype: torch.dtype = torch.float32) -> Tensor:
        """Return the dequantised weights. They are computed in fp32, and then rounded once."""
        if dtype not in FLOATS:
            raise TypeError(f"dtype must be one of {FLOATS}, got {dtype!r}")
        out = torch.empty(self.shape, dtype=dtype, device=self.device)
        for expert in range(len(out)):
            out[expert] = matrix_of(self, expert)
        return out


def matrix_of(weight: Quantized | Tensor | Sequence[Tensor], expert: int) -> Tensor:
    """One expert's ``[out, in]`` matrix. A quantised matrix is dequantised to fp32."""
    if not isinstance(weight, Quantized):
        return weight[expert]
    values = FORMATS[weight.format].decode(weight.codes[expert])
    scales = _spread(weight.scales[expert], weight.block, values.shape)
    if weight.row_scales is not None:
        scales = scales * weight.row_scales[expert, :, None]
    return values * scales


def quantize(weight: Tensor, format: str) -> Quantized:
    """Round ``weight`` (``[E, out, in]``) to the nearest values that ``format`` can hold.

    A block at the edge may be partial. For 4 bits, ``in`` must be even.
    """
    check_choice("format", format, FORMATS)
    check_tensor("weight", weight, ("E", "out", "in"), FLOATS)
    if 0 in weight.shape or weight.shape[2] * FORMATS[format].bits % 8:
        raise ValueError(
            "weight must have no dimension of size 0, and each row must fill whole bytes in "
            f"{format!r}; got the shape {list(weight.shape)}"
        )
    height, width = FORMATS[format].block
    block = (height, width or weight.shape[2])
    each = [_quantize_matrix(matrix.float(), format, block) for matrix in weight.detach()]
    codes, scales, row_scales = zip(*each, strict=True)
    stacked_rows = None if row_scales[0] is None else torch.stack(row_scales)
    parts = (torch.stack(codes), torch.stack(scales), block, stacked_rows)
    return Quantized(format, *parts, _trusted=True)


def _quantize_matrix(
    matrix: Tensor, format: str, block: tuple[int, int]
) -> tuple[Tensor, Tensor, Tensor | None]:
    (out_size, in_size), (height, width) = matrix.shape, block
    padded = F.pad(matrix.abs(), (0, -in_size % width, 0, -out_size % height))
    largest = padded.unflatten(1, (-1, width)).unflatten(0, (-1, height)).amax(dim=(1, 3))
    if values_are_readable(largest) and not largest.isfinite().all():
        raise ValueError(f"weight must be finite in fp32, got {largest.max().item()}")
    scales, of_matrix = FORMATS[format].scales(largest.clamp(min=2**-100))  # never a scale of 0
    divisors = _spread(scales, block, matrix.shape) * (1 if of_matrix is None else of_matrix)
    codes = FORMATS[format].encode(matrix / divisors)
    return codes, scales, None if of_matrix is None else of_matrix.expand(out_size)


def _spread(scales: Tensor, block: tuple[int, int], shape: torch.Size) -> Tensor:
    """Each weight's scale, in fp32."""
    rows = scales.float().repeat_interleave(block[0], dim=0)[: shape[0]]
    return rows.repeat_interleave(block[1], dim=1)[:, : shape[1]]


def _check_finite(name: str, tensor: Tensor) -> None:
    """The kernels decode 8-bit floats with integer operations, and would read a NaN as a number."""
    if tensor.element_size() > 1:
        is_finite = tensor.isfinite().all()
    else:  # The byte 0xFF is NaN in both dtypes, and 0x7F is NaN in E4M3. `max` makes no copy.
        is_finite = tensor.view(torch.uint8).max() < 0xFF
        if tensor.dtype == E4M3:
            is_finite = is_finite & (tensor.view(torch.int8).max() < 0x7F)
    message = f"{name} must be finite, got a NaN or an infinity"
    if not values_are_readable(tensor):
        assert_on_device(is_finite, message)
    elif not is_finite:
        raise ValueError(message)


def _check_block(block: tuple[int, int]) -> tuple[int, int]:
    if not isinstance(block, tuple) or len(block) != 2:
        raise TypeError(f"block must be a tuple of rows and columns, got {block!r}")
    for size in block:
        check_int("each size of block", size, minimum=1)
    return block
