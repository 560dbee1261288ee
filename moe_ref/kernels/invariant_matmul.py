"""A matmul whose tiles do not depend on the number of rows, for exact mode.

A library picks its tiles by the size of the problem, and with few rows it splits the sum over D
among programs. Here one program takes the whole sum, in the same steps for any batch.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from moe_ref.kernels.launch import launch
from moe_ref.kernels.numerics import dot, round_to
from moe_ref.kernels.tiling import ceil_div, power_of_two


@triton.jit(do_not_specialize=["T"])
def dense_kernel(
    x_ptr: tl.tensor,  # [T, D]
    weight_ptr: tl.tensor,  # [N, D]
    out_ptr: tl.tensor,  # [T, N]
    T: tl.tensor,
    N: tl.constexpr,
    D: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
) -> None:
    """One tile of ``x @ weight.T``. Neighbouring programs share their rows of ``x``."""
    COLUMN_BLOCKS: tl.constexpr = (N + BLOCK_N - 1) // BLOCK_N
    program = tl.program_id(0).to(tl.int64)
    rows = (program // COLUMN_BLOCKS * BLOCK_M + tl.arange(0, BLOCK_M))[:, None]
    columns = (program % COLUMN_BLOCKS * BLOCK_N + tl.arange(0, BLOCK_N))[None, :]

    total = tl.zeros((BLOCK_M, BLOCK_N), tl.float32)
    for start in range(0, D, BLOCK_K):
        k = start + tl.arange(0, BLOCK_K)
        x = tl.load(x_ptr + rows * D + k[None, :], mask=(rows < T) & (k[None, :] < D), other=0.0)
        inside = (columns < N) & (k[:, None] < D)
        weight = tl.load(weight_ptr + columns * D + k[:, None], mask=inside, other=0.0)
        total = dot(x, weight, total, "ieee")
    out = round_to(total, out_ptr.dtype.element_ty)
    tl.store(out_ptr + rows * N + columns, out, mask=(rows < T) & (columns < N))


def empty_product(x: Tensor, weight: Tensor, out_dtype: torch.dtype) -> Tensor:
    return x.new_empty(x.shape[0], weight.shape[0], dtype=out_dtype)


def product(x: Tensor, weight: Tensor, out_dtype: torch.dtype) -> Tensor:
    """Return ``x @ weight.T``, accumulated in fp32 and rounded once."""
    out, (width, hidden_size) = empty_product(x, weight, out_dtype), weight.shape
    block_m, block_n = 128, min(128, max(16, power_of_two(width)))
    if out.numel():
        launch(
            dense_kernel,
            (ceil_div(len(x), block_m) * ceil_div(width, block_n),),
            x.contiguous(),
            weight.contiguous(),
            out,
            len(x),
            N=width,
            D=hidden_size,
            BLOCK_M=block_m,
            BLOCK_N=block_n,
            BLOCK_K=128 // x.element_size(),
            num_warps=8,
            num_stages=3,
        )
    return out
