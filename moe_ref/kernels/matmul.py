"""The plain grouped matmul: the second projection forward, and the first one backward.

One program stays on each SM and takes every n-th tile. Flattening the two loops lets it
load the next tile's first blocks while it finishes this one.
"""

import functools

import triton
import triton.language as tl
from torch import Tensor

from moe_ref.kernels.blocks import (
    NO_ADAPTER,
    Adapter,
    Geometry,
    MatmulPlan,
    adapter_form,
    geometry,
    locate,
    multiply,
    split_columns,
)
from moe_ref.kernels.layout import Layout, Tables, read_tile
from moe_ref.kernels.rows import SortedRows, describe_rows, store_rows
from moe_ref.kernels.tiling import Target, matmul_tiles


@triton.jit
def matmul_kernel(
    rows: tl.tensor,  # [R, K]
    tokens_ptr: tl.tensor | None,
    weight: tl.tensor,  # [E, N, K]
    lora_rows: tl.tensor | None,  # [R, r]
    lora_weight: tl.tensor | None,  # [E, N, r]
    bias_ptr: tl.tensor | None,  # [E, N]
    out: tl.tensor,  # [R, N]
    layout: Layout,
    FORM: tl.constexpr,
    LORA: tl.constexpr,
    FLATTEN: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    PARTS: tl.constexpr,
) -> None:
    """``out = rows @ weight[expert].T + bias[expert]``."""
    N: tl.constexpr = FORM.width
    COLUMN_TILES: tl.constexpr = (N + BLOCK_N - 1) // BLOCK_N
    row_tiles = tl.load(layout.num_tiles)
    num_tiles = row_tiles * COLUMN_TILES
    for tile in tl.range(tl.program_id(0), num_tiles, tl.num_programs(0), flatten=FLATTEN):
        m, n = locate(tile, row_tiles, COLUMN_TILES)
        expert, span = read_tile(layout, m)
        column = n * BLOCK_N

        acc = tl.zeros((BLOCK_M, BLOCK_N), tl.float32)
        acc = multiply(acc, rows, tokens_ptr, span, weight, expert, column, FORM)
        if LORA is not None:
            acc = multiply(acc, lora_rows, None, span, lora_weight, expert, column, LORA)

        if bias_ptr is not None:
            columns = column + tl.arange(0, BLOCK_N)
            bias = tl.load(bias_ptr + expert * N + columns, mask=columns < N, other=0.0)
            acc += bias.to(tl.float32)[None, :]
        parts = split_columns(acc, PARTS)
        for i in tl.static_range(PARTS):
            store_rows(out, span, column + i * (BLOCK_N // PARTS), parts[i], N)


@functools.cache
def _plan(
    target: Target, weight: Geometry, lora_weight: Geometry | None, gathers: bool, has_bias: bool
) -> MatmulPlan:
    (_, width, depth), _ = weight
    tiles = matmul_tiles(target, width, depth, adapted=lora_weight is not None)
    return MatmulPlan(
        matmul_kernel,
        target,
        tiles,
        weight,
        LORA=adapter_form(lora_weight, target),
        FLATTEN=target.gpu.has_tma and not gathers and lora_weight is None,
        PARTS=tiles.parts,
    )


def grouped_matmul(
    rows: SortedRows,
    weight: Tensor,
    layout: Tables,
    target: Target,
    adapter: Adapter = NO_ADAPTER,
    bias: Tensor | None = None,
    transposed: bool = False,
) -> Tensor:
    """Multiply ``rows`` (``[R, K]``) by their experts' ``weight`` (``[E, N, K]``).

    If it is ``transposed``, the weight is ``[E, K, N]``.
    """
    gathers, has_bias = rows.tokens is not None, bias is not None
    plan = _plan(target, geometry(weight, transposed), geometry(adapter.weight), gathers, has_bias)
    tiles, out = plan.tiles, weight.new_empty(layout.num_rows, plan.width)
    plan.launch(
        plan.grid(layout),
        *rows.arguments(target, tiles.m, tiles.k),
        plan.describe_weight(weight),
        *adapter,
        bias,
        describe_rows(out, target, tiles.m, tiles.n // tiles.parts),
        layout,
    )
    return out
