"""Copy the rows into expert order. For large experts this beats gathering inside the matmul."""

import functools

import triton
import triton.language as tl
from torch import Tensor

from moe_ref.kernels.launch import LaunchPlan
from moe_ref.kernels.layout import SPARE_ROWS, Layout, Tables
from moe_ref.kernels.rows import SortedRows, load_rows, point_at
from moe_ref.kernels.tiling import WIDE, Target, ceil_div

_BLOCK_R, _BLOCK_D = 8, 512


@triton.jit
def copy_kernel(
    x_ptr: tl.tensor,
    tokens_ptr: tl.tensor,
    out_ptr: tl.tensor,
    layout: Layout,
    E: tl.constexpr,
    D: tl.constexpr,
    FIRST: tl.constexpr,
    BLOCK_R: tl.constexpr,
    BLOCK_D: tl.constexpr,
) -> None:
    """``out = x[tokens]``, one band of columns at a time, so that the band stays in the L2."""
    row, column = FIRST + tl.program_id(0) * BLOCK_R, tl.program_id(1) * BLOCK_D
    count, lanes = tl.load(layout.starts + E) - row, tl.arange(0, BLOCK_R)
    block = load_rows(x_ptr, tokens_ptr, (row, count), column, D, BLOCK_R, BLOCK_D)
    pointers, inside = point_at(out_ptr, row + lanes, lanes < count, column, D, BLOCK_D)
    tl.store(pointers, block, mask=inside, eviction_policy="evict_first")


@functools.cache
def _plan(target: Target, num_experts: int, hidden_size: int) -> LaunchPlan:
    blocks = {"BLOCK_R": _BLOCK_R, "BLOCK_D": _BLOCK_D}
    return LaunchPlan(copy_kernel, E=num_experts, D=hidden_size, FIRST=SPARE_ROWS, **blocks)


def sorted_rows(
    x: Tensor, tokens: Tensor, layout: Tables, target: Target, width: int
) -> SortedRows:
    """Return ``x[tokens]``, for a matmul whose other operand has ``width`` columns.

    The more columns there are, the more tiles gather each row, until one sorted copy is cheaper.
    """
    if width < WIDE:
        return SortedRows(x, tokens)
    num_rows, hidden_size = layout.num_rows, x.shape[1]
    out = x.new_empty(num_rows, hidden_size)
    grid = (ceil_div(num_rows - SPARE_ROWS, _BLOCK_R), ceil_div(hidden_size, _BLOCK_D), 1)
    _plan(target, layout.num_experts, hidden_size).launch(grid, x, tokens, out, layout)
    return SortedRows(out)
