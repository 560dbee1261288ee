"""A block-scaled FP8 quantiser in plain PyTorch, to show why groups must be aligned.

It follows MXFP8: 32 values share one power-of-two scale, and each is stored as ``e4m3``. The
weight gradient sums over rows, so its operands share a scale along the rows. Unless each expert's
group of rows is aligned, one block then holds rows of two experts.
"""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from moe_ref._checks import check_int
from moe_ref._tensors import FLOATS, INTEGERS, check_sizes, check_tensor

__all__ = ["BlockScaled", "quantize_rows"]


class BlockScaled(NamedTuple):
    """Rows in FP8, and their scales."""

    values: Tensor
    """``[R, D]`` in ``float8_e4m3fn``."""
    scales: Tensor
    """``[ceil(R / block_size), D]`` powers of two, in fp32."""
    block_size: int
    """The rows that share a scale."""

    def dequantize(self) -> Tensor:
        """Return the dequantised rows, ``[R, D]`` in fp32."""
        scales = self.scales.repeat_interleave(self.block_size, dim=0)
        return self.values.float() * scales[: len(self.values)]


def quantize_rows(
    rows: Tensor, group_sizes: Tensor, block_size: int = 32, *, allow_unaligned: bool = False
) -> BlockScaled:
    """Quantise ``rows`` (``[R, D]``), with one scale per column for every ``block_size`` rows.

    A group that is not a multiple of ``block_size`` raises, because the large values of the next
    expert could set its scale. ``allow_unaligned=True`` skips this check, to show that fault.
    """
    check_tensor("rows", rows, ("R", "D"), FLOATS)
    check_tensor("group_sizes", group_sizes, ("E",), INTEGERS)
    check_int("block_size", block_size, minimum=1)
    check_sizes("group_sizes", group_sizes, len(rows), exact=False)
    if not allow_unaligned and (group_sizes.long() % block_size).any():
        raise ValueError(
            f"group_sizes must be multiples of block_size={block_size}, so that no two experts "
            f"share a scale; got {group_sizes.tolist()}. Use plan(..., alignment={block_size})"
        )
    padded = F.pad(rows.detach().float(), (0, 0, 0, -len(rows) % block_size))
    blocks = padded.unflatten(0, (-1, block_size))
    # The smallest power of two that brings the block's largest value into e4m3's range.
    needed = blocks.abs().amax(dim=1) / torch.finfo(torch.float8_e4m3fn).max
    scales = needed.log2().ceil().clamp(min=-126).exp2()
    values = (blocks / scales[:, None]).flatten(0, 1)[: len(rows)]
    return BlockScaled(values.to(torch.float8_e4m3fn), scales, block_size)
