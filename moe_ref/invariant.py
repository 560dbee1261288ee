"""Batch-invariant operations in plain PyTorch: a row's bits do not depend on the other rows.

Exact mode's reference backend is built on these. You can use them for the rest of a model too.
"""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from moe_ref._tensors import FLOATS, check_tensor, without_autocast

__all__ = ["in_tiles", "invariant_linear"]

_EXPONENT_BITS = 0x7FF << 52
_VECTOR = 32  # PyTorch's vectorised CPU loops take up to this many floats a step
_ONE_THREAD = 16384  # PyTorch splits a loop over more elements than this among threads


def invariant_linear(x: Tensor, weight: Tensor) -> Tensor:
    """Return ``x @ weight.T``, with each row bit-identical for any batch and number of threads.

    ``x`` is ``[T, D]`` and ``weight`` is ``[N, D]``, both bf16, fp16 or fp32. It costs three fp64
    matmuls. A row that holds an infinity gives NaN.
    """
    check_tensor("x", x, ("T", "D"), FLOATS[:3])
    check_tensor("weight", weight, ("N", x.shape[1]), (x.dtype,), x.device)
    return InvariantLinear.apply(x, weight, x.dtype, order_free_matmul)


def order_free_matmul(x: Tensor, weight: Tensor, out_dtype: torch.dtype = torch.float32) -> Tensor:
    """``x @ weight.T``, with the same bits however the library orders its sums.

    Each row is cut into two slices, short enough that D products of slices add up in fp64
    with no rounding at all. A sum that never rounds has only one answer.
    """
    bits = (53 - x.shape[1].bit_length()) // 2
    x_high, x_low = _two_slices(x.double(), bits)
    w_high, w_low = _two_slices(weight.double(), bits)
    total = x_high @ w_high.T + (x_high @ w_low.T + x_low @ w_high.T)
    total = total + 0.0  # the sign of a zero is the one thing that order could change
    return total.float().to(out_dtype)


def _two_slices(rows: Tensor, bits: int) -> tuple[Tensor, Tensor]:
    """The first and the next ``bits`` binary digits, counted from each row's largest value."""
    largest = rows.abs().amax(dim=1, keepdim=True).clamp(min=2.0**-200)
    unit = (largest.view(torch.int64) & _EXPONENT_BITS).view(torch.float64) * 2.0 ** (1 - bits)
    high = (rows / unit).round() * unit
    unit = unit * 2.0**-bits
    return high, ((rows - high) / unit).round() * unit


class InvariantLinear(torch.autograd.Function):
    """Run the given batch-invariant ``matmul`` in forward.

    Backward uses ordinary matmuls, because exact mode promises nothing about a gradient's bits.
    """

    @staticmethod
    def forward(
        ctx: Any, x: Tensor, weight: Tensor, out_dtype: torch.dtype, matmul: Callable[..., Tensor]
    ) -> Tensor:
        ctx.save_for_backward(x, weight)
        with without_autocast(x):
            return matmul(x, weight, out_dtype)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, Tensor | None, None, None]:
        x, weight = ctx.saved_tensors
        grad = grad.to(x.dtype)
        grad_x = grad @ weight if ctx.needs_input_grad[0] else None
        grad_weight = grad.T @ x if ctx.needs_input_grad[1] else None
        return grad_x, grad_weight, None, None


def in_tiles(fn: Callable[..., Any], first: Tensor, *others: Tensor | None) -> Any:
    """Apply a row-wise ``fn`` in tiles of a fixed size, so that no row depends on the batch size.

    ``fn`` gets the same rows of ``first`` and of each of ``others``, and returns a tensor or a
    tuple of tensors. It must not multiply matrices, and has to accept rows of zeros, which pad the
    last tile.

    Tiles are needed because a CPU processes most of a tensor with vector instructions and the
    remainder with scalar ones, whose ``exp`` differs in the last bit. A tile of 32 rows has no
    remainder. A long row gets a tile to itself, so every such row has the same remainder. A GPU
    needs no tiles, because it runs the same instructions on every element.
    """
    for each in others:
        if each is not None and len(each) != len(first):
            raise ValueError(
                f"each tensor in `others` must have {len(first)} rows, as `first` does, got "
                f"{len(each)}"
            )
    tensors = (first, *others)
    if first.device.type != "cpu" or len(first) == 0:
        return fn(*tensors)
    size = _VECTOR if _VECTOR * first[0].numel() <= _ONE_THREAD else 1
    count = -(-len(first) // size)
    columns = [[None] * count if each is None else _tiles(each, size) for each in tensors]
    results = [fn(*tile) for tile in zip(*columns, strict=True)]
    if isinstance(results[0], Tensor):
        return torch.cat(results)[: len(first)]
    return tuple(torch.cat(parts)[: len(first)] for parts in zip(*results, strict=True))


def _tiles(rows: Tensor, size: int) -> list[Any]:
    padding = (0, 0) * (rows.ndim - 1) + (0, -len(rows) % size)
    return list(F.pad(rows, padding).contiguous().split(size))
