"""Step 2: the matmuls of all the experts in one launch.

This file only defines the kernel. examples/triton/check_steps.py runs it.
"""

import triton
import triton.language as tl


@triton.jit
def grouped_kernel(
    x_ptr,  # [R, D], sorted by expert
    w_ptr,  # [E, N, D]
    out_ptr,  # [R, N]
    tiles_ptr,  # [tiles, 3]
    N: tl.constexpr,
    D: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_D: tl.constexpr,
):
    tile = tiles_ptr + 3 * tl.program_id(1)  # new
    expert, first, count = tl.load(tile), tl.load(tile + 1), tl.load(tile + 2)  # new
    w_ptr += expert * N * D  # new
    rows = first + tl.arange(0, BLOCK_M)[:, None]  # new
    columns = tl.program_id(0) * BLOCK_N + tl.arange(0, BLOCK_N)[None, :]
    real = rows < first + count  # new

    acc = tl.zeros((BLOCK_M, BLOCK_N), tl.float32)
    for start in range(0, D, BLOCK_D):
        k = start + tl.arange(0, BLOCK_D)
        x = tl.load(x_ptr + rows * D + k[None, :], real & (k[None, :] < D), other=0.0)
        w = tl.load(w_ptr + columns * D + k[:, None], (columns < N) & (k[:, None] < D), other=0.0)
        acc = tl.dot(x, w, acc)
    tl.store(out_ptr + rows * N + columns, acc, real & (columns < N))


def grouped_matmul(x, w, tiles):
    """Multiply each sorted row of ``x`` by its expert's ``w[expert].T``."""
    _, N, D = w.shape
    out, grid = x.new_empty(len(x), N), (triton.cdiv(N, 256), len(tiles))
    grouped_kernel[grid](x, w, out, tiles, N, D, 128, 256, 64, num_warps=8)
    return out
