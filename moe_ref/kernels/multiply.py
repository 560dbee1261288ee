"""The router-weight multiply: cast to fp32, multiply and round, all in registers.

The eager formula writes two fp32 copies of ``x`` to memory. These kernels touch each tensor
once, so they take as long as a copy does. One program takes one row, which lets backward sum
the weight's gradient without atomics.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from moe_ref.kernels.launch import launch
from moe_ref.kernels.numerics import round_to
from moe_ref.kernels.tiling import power_of_two


@triton.jit
def multiply_kernel(
    x_ptr: tl.tensor,
    weights_ptr: tl.tensor,
    out_ptr: tl.tensor,
    row_stride: tl.tensor,
    column_stride: tl.tensor,
    D: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """``out[row] = x[row] * weights[row]``."""
    row = tl.program_id(0).to(tl.int64)  # row * D passes 2**31 on real batches
    weight = tl.load(weights_ptr + row)
    for first in range(0, D, BLOCK):
        columns = first + tl.arange(0, BLOCK).to(tl.int64)
        x = tl.load(x_ptr + row * row_stride + columns * column_stride, mask=columns < D)
        out = round_to(x.to(tl.float32) * weight, out_ptr.dtype.element_ty)
        tl.store(out_ptr + row * D + columns, out, mask=columns < D)


@triton.jit
def multiply_backward_kernel(
    grad_ptr: tl.tensor,
    x_ptr: tl.tensor | None,
    weights_ptr: tl.tensor,
    grad_x_ptr: tl.tensor | None,
    grad_weights_ptr: tl.tensor | None,
    D: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """``grad_x[row] = grad[row] * weights[row]`` and ``grad_weights[row] = grad[row] . x[row]``."""
    row = tl.program_id(0).to(tl.int64)
    weight = tl.load(weights_ptr + row)
    products = tl.zeros((BLOCK,), tl.float32)
    for first in range(0, D, BLOCK):
        columns = first + tl.arange(0, BLOCK)
        offsets, mask = row * D + columns, columns < D
        grad = tl.load(grad_ptr + offsets, mask=mask, other=0.0).to(tl.float32)
        if x_ptr is not None:
            products += grad * tl.load(x_ptr + offsets, mask=mask, other=0.0).to(tl.float32)
        if grad_x_ptr is not None:
            grad_x = round_to(grad * weight, grad_x_ptr.dtype.element_ty)
            tl.store(grad_x_ptr + offsets, grad_x, mask=mask)
    if grad_weights_ptr is not None:
        tl.store(grad_weights_ptr + row, tl.sum(products))


def _sizes(width: int) -> dict[str, int]:
    block = min(4096, power_of_two(width))
    warps = max(1, block // 256)  # Each thread takes 8 elements.
    return {"D": width, "BLOCK": block, "num_warps": warps}


def empty_product(x: Tensor, weights: Tensor, out_dtype: torch.dtype) -> Tensor:
    return x.new_empty(x.shape, dtype=out_dtype)


def forward(x: Tensor, weights: Tensor, out_dtype: torch.dtype) -> Tensor:
    out, (num_rows, width) = empty_product(x, weights, out_dtype), x.shape
    launch(multiply_kernel, (num_rows,), x, weights.contiguous(), out, *x.stride(), **_sizes(width))
    return out


def empty_grads(
    grad: Tensor, x: Tensor | None, weights: Tensor, x_dtype: torch.dtype | None
) -> tuple[Tensor, Tensor]:
    grad_x = grad.new_empty(grad.shape if x_dtype else 0, dtype=x_dtype)
    return grad_x, weights.new_empty(0 if x is None else weights.shape)


def backward(
    grad: Tensor, x: Tensor | None, weights: Tensor, x_dtype: torch.dtype | None
) -> tuple[Tensor, Tensor]:
    """With no ``x`` the weights get no gradient, and with no ``x_dtype`` ``x`` gets none."""
    (grad_x, grad_weights), (num_rows, width) = empty_grads(grad, x, weights, x_dtype), grad.shape
    launch(
        multiply_backward_kernel,
        (num_rows,),
        grad.contiguous(),
        None if x is None else x.contiguous(),
        weights.contiguous(),
        grad_x if x_dtype else None,
        None if x is None else grad_weights,
        **_sizes(width),
    )
    return grad_x, grad_weights
