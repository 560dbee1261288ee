"""Step 3: each program gathers its own tokens, so no sorted copy of them is needed.

This file only defines the kernel. examples/triton/check_steps.py runs it.
"""

import triton
import triton.language as tl


@triton.jit
def gather_kernel(
    x_ptr,  # [T, D], not sorted
    tokens_ptr,  # [R]: the token of each sorted row
    w_ptr,  # [E, N, D]
    out_ptr,  # [R, N]
    tiles_ptr,  # [tiles, 3]
    N: tl.constexpr,
    D: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_D: tl.constexpr,
):
    tile = tiles_ptr + 3 * tl.program_id(1)
    expert, first, count = tl.load(tile), tl.load(tile + 1), tl.load(tile + 2)
    w_ptr += expert * N * D
    rows = first + tl.arange(0, BLOCK_M)[:, None]
    columns = tl.program_id(0) * BLOCK_N + tl.arange(0, BLOCK_N)[None, :]
    real = rows < first + count
    tokens = tl.load(tokens_ptr + rows, real, other=0)  # new

    acc = tl.zeros((BLOCK_M, BLOCK_N), tl.float32)
    for start in range(0, D, BLOCK_D):
        k = start + tl.arange(0, BLOCK_D)
        x = tl.load(x_ptr + tokens * D + k[None, :], real & (k[None, :] < D), other=0.0)  # new
        w = tl.load(w_ptr + columns * D + k[:, None], (columns < N) & (k[:, None] < D), other=0.0)
        acc = tl.dot(x, w, acc)
    tl.store(out_ptr + rows * N + columns, acc, real & (columns < N))


def gather_matmul(x, tokens, w, tiles):
    """Compute ``grouped_matmul(x[tokens], w, tiles)`` without building ``x[tokens]``."""
    _, N, D = w.shape
    out, grid = x.new_empty(len(tokens), N), (triton.cdiv(N, 256), len(tiles))
    gather_kernel[grid](x, tokens, w, out, tiles, N, D, 128, 256, 64, num_warps=8)
    return out
