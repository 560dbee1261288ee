"""Step 1: a single matmul, in which each program computes one tile of the output.

This file only defines the kernel. examples/triton/check_steps.py runs it.
"""

import triton
import triton.language as tl


@triton.jit
def tiled_kernel(
    x_ptr,  # [R, D]
    w_ptr,  # [N, D]
    out_ptr,  # [R, N]
    R,
    N: tl.constexpr,
    D: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_D: tl.constexpr,
):
    rows = tl.program_id(1).to(tl.int64) * BLOCK_M + tl.arange(0, BLOCK_M)[:, None]
    columns = tl.program_id(0) * BLOCK_N + tl.arange(0, BLOCK_N)[None, :]
    real = rows < R

    acc = tl.zeros((BLOCK_M, BLOCK_N), tl.float32)
    for start in range(0, D, BLOCK_D):
        k = start + tl.arange(0, BLOCK_D)
        x = tl.load(x_ptr + rows * D + k[None, :], real & (k[None, :] < D), other=0.0)
        w = tl.load(w_ptr + columns * D + k[:, None], (columns < N) & (k[:, None] < D), other=0.0)
        acc = tl.dot(x, w, acc)
    tl.store(out_ptr + rows * N + columns, acc, real & (columns < N))


def tiled_matmul(x, w, out, block_m=128, block_n=256):
    """Fill ``out`` with ``x @ w.T``."""
    (R, D), N = x.shape, len(w)
    grid = (triton.cdiv(N, block_n), triton.cdiv(R, block_m))
    warps = 8 if block_m >= 128 else 4
    tiled_kernel[grid](x, w, out, R, N, D, block_m, block_n, BLOCK_D=64, num_warps=warps)
