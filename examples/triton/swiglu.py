"""Step 4: each program computes matching columns of gate and up, and stores the activation.

This file only defines the kernel. examples/triton/check_steps.py runs it.
"""

import triton
import triton.language as tl


@triton.jit
def swiglu_kernel(
    x_ptr,  # [T, D]
    tokens_ptr,  # [R]
    w_ptr,  # [E, 2F, D]: F rows of gate, then F rows of up
    out_ptr,  # [R, F]
    tiles_ptr,  # [tiles, 3]
    F: tl.constexpr,
    D: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_D: tl.constexpr,
):
    tile = tiles_ptr + 3 * tl.program_id(1)
    expert, first, count = tl.load(tile), tl.load(tile + 1), tl.load(tile + 2)
    w_ptr += expert * 2 * F * D
    rows = first + tl.arange(0, BLOCK_M)[:, None]
    columns = tl.program_id(0) * BLOCK_N + tl.arange(0, BLOCK_N)[None, :]
    real = rows < first + count
    tokens = tl.load(tokens_ptr + rows, real, other=0)

    gate = tl.zeros((BLOCK_M, BLOCK_N), tl.float32)  # new
    up = tl.zeros((BLOCK_M, BLOCK_N), tl.float32)  # new
    for start in range(0, D, BLOCK_D):
        k = start + tl.arange(0, BLOCK_D)
        x = tl.load(x_ptr + tokens * D + k[None, :], real & (k[None, :] < D), other=0.0)
        w_gate, inside = w_ptr + columns * D + k[:, None], (columns < F) & (k[:, None] < D)
        gate = tl.dot(x, tl.load(w_gate, inside, other=0.0), gate)  # new
        up = tl.dot(x, tl.load(w_gate + F * D, inside, other=0.0), up)  # new
    a = gate * tl.sigmoid(gate) * up  # new
    tl.store(out_ptr + rows * F + columns, a, real & (columns < F))


def swiglu_matmul(x, tokens, w, tiles):
    """Return ``silu(gate) * up``, where gate and up are the halves of ``gather_matmul``."""
    F, D = w.shape[1] // 2, w.shape[2]
    out, grid = x.new_empty(len(tokens), F), (triton.cdiv(F, 128), len(tiles))
    swiglu_kernel[grid](x, tokens, w, out, tiles, F, D, 128, 128, 64, num_warps=8)
    return out
