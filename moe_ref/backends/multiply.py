"""Scaling the experts' outputs by their routing weights, as a kernel or in chunks of rows."""

from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from moe_ref._checks import check_choice
from moe_ref._tensors import FLOATS, at_least_fp32, check_tensor
from moe_ref.backends.table import choose_backend

# Each fp32 temporary holds at most this many elements (128 MiB), or one row if that is more.
CHUNK_ELEMENTS = 2**25


def router_weight_multiply(
    x: Tensor, weights: Tensor, out_dtype: torch.dtype | None = None, *, backend: str = "auto"
) -> Tensor:
    """Return ``(x.float() * weights.float()).to(out_dtype)``, with no fp32 copy of ``x``.

    The result and the gradient of ``x`` are bit-identical to that formula. ``x`` is kept for
    backward only if ``weights`` needs a gradient. An fp64 input is multiplied in fp64.

    Args:
        x: ``[R, D]``, one expert output per row.
        weights: ``[R]`` or ``[R, 1]``.
        out_dtype: By default the dtype of ``x``.
        backend: ``"triton"``; ``"reference"``, which works through the rows in chunks; or
            ``"auto"``, which takes Triton on a GPU that has it.
    """
    check_choice("backend", backend, ("auto", "triton", "reference"))
    check_tensor("x", x, ("R", "D"), FLOATS)
    check_tensor("weights", weights, None, FLOATS, x.device)
    check_tensor("weights", weights, (x.shape[0], 1) if weights.ndim == 2 else (x.shape[0],))
    out_dtype = x.dtype if out_dtype is None else out_dtype
    if out_dtype not in FLOATS:
        raise TypeError(f"out_dtype must be one of {FLOATS}, got {out_dtype!r}")
    dtype = torch.float64 if torch.float64 in (x.dtype, weights.dtype) else torch.float32
    weights = weights.flatten().to(dtype)
    if choose_backend(backend, x.device, torch.promote_types(dtype, out_dtype)) == "triton":
        from moe_ref.kernels.ops import FusedMultiply

        return FusedMultiply.apply(x, weights, out_dtype)
    return ChunkedMultiply.apply(x, weights, out_dtype)


class ChunkedMultiply(torch.autograd.Function):
    """``(x.float() * w.float()).to(out_dtype)`` without ever holding all of ``x`` in fp32."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weights: Tensor, out_dtype: torch.dtype) -> Tensor:
        # Only the weights' gradient needs x.
        ctx.save_for_backward(x if ctx.needs_input_grad[1] else None, weights)
        ctx.x_dtype = x.dtype
        out = x.new_empty(x.shape, dtype=out_dtype)
        for rows in _chunks(x):
            out[rows] = at_least_fp32(x[rows]) * weights[rows, None]
        return out

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, Tensor | None, None]:
        x, weights = ctx.saved_tensors
        grad_x = grad.new_empty(grad.shape, dtype=ctx.x_dtype) if ctx.needs_input_grad[0] else None
        grad_weights = torch.empty_like(weights) if ctx.needs_input_grad[1] else None
        for rows in _chunks(grad):
            grad_rows = grad[rows].to(weights.dtype)
            if grad_x is not None:
                grad_x[rows] = grad_rows * weights[rows, None]
            if grad_weights is not None:
                grad_weights[rows] = (grad_rows * x[rows]).sum(dim=1)
        return grad_x, grad_weights, None


def _chunks(x: Tensor) -> list[slice]:
    step = max(1, CHUNK_ELEMENTS // max(1, x.shape[1]))
    return [slice(start, start + step) for start in range(0, x.shape[0], step)]
