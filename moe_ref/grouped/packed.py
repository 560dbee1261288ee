"""The grouped matmul on packed weights, which are widened for the product and then let go.

Backward widens them again. All that happens inside one operator, so that neither autograd nor
``torch.compile`` can keep the wide copy.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from moe_ref.grouped.loop import loop_matmul
from moe_ref.grouped.native import native_matmul
from moe_ref.weights.formats import FORMATS
from moe_ref.weights.quantized import Quantized


def packed_matmul(rows: Tensor, weight: Quantized, group_sizes: Tensor, native: bool) -> Tensor:
    """By PyTorch's ``grouped_mm`` if ``native``, or else by a loop."""
    tensors = (group_sizes, weight.codes, weight.scales, weight.row_scales)
    return _packed_matmul(rows, *tensors, weight.format, *weight.block, native, False)


@torch.library.custom_op("moe_ref::packed_matmul", mutates_args=())
def _packed_matmul(
    rows: Tensor,
    group_sizes: Tensor,
    codes: Tensor,
    scales: Tensor,
    row_scales: Tensor | None,
    format: str,
    height: int,
    width: int,
    native: bool,
    backward: bool,  # rows @ weight, and not rows @ weight.T
) -> Tensor:
    weight = Quantized(format, codes, scales, (height, width), row_scales)
    if native:
        wide = weight.dequantize(rows.dtype)
        return native_matmul(rows, wide.mT if backward else wide, group_sizes).contiguous()
    return loop_matmul(rows, weight, group_sizes, torch.matmul if backward else F.linear)


@_packed_matmul.register_fake
def _shape(rows: Tensor, group_sizes: Tensor, codes: Tensor, scales: Tensor, *rest: Any) -> Tensor:
    _, format, *_, backward = rest
    in_size = codes.shape[2] * 8 // FORMATS[format].bits
    return rows.new_empty(rows.shape[0], in_size if backward else codes.shape[1])


def _save(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    ctx.save_for_backward(*inputs[1:5])
    *ctx.options, ctx.was_backward = inputs[5:]


def _backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    return _packed_matmul(grad, *ctx.saved_tensors, *ctx.options, not ctx.was_backward), *[None] * 9


_packed_matmul.register_autograd(_backward, setup_context=_save)
