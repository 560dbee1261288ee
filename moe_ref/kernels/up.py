"""The first projection, with the permutation before it and the activation after it fused in.

Tokens are gathered as they are loaded, so no sorted copy of ``x`` is written. One accumulator
holds a block of gate columns beside the matching up columns, so the activation finds both in
registers.
"""

import functools

import triton
import triton.language as tl
from torch import Tensor

from moe_ref.config import Activation
from moe_ref.kernels.activation import curve, gated
from moe_ref.kernels.blocks import (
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
from moe_ref.kernels.tiling import Target, widest_tiles


@triton.jit
def up_kernel(
    x: tl.tensor,  # [T, D]
    tokens_ptr: tl.tensor | None,  # [R]
    weight: tl.tensor,  # [E, 2F, D]
    lora_rows: tl.tensor | None,  # [R, r]
    lora_weight: tl.tensor | None,  # [E, 2F, r]
    bias_ptr: tl.tensor | None,  # [E, 2, F]
    h_out: tl.tensor | None,  # [R, 2, F], kept for backward
    a_out: tl.tensor,  # [R, F]
    layout: Layout,
    FORM: tl.constexpr,
    LORA: tl.constexpr,
    F: tl.constexpr,
    ACT: tl.constexpr,
    INTERLEAVED: tl.constexpr,
    FLATTEN: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
) -> None:
    """``h = x[token] @ weight[expert].T + bias`` and ``a = activation(h)``."""
    HALF: tl.constexpr = BLOCK_N // 2
    BLOCK_F: tl.constexpr = HALF if ACT.gated else BLOCK_N
    COLUMN_TILES: tl.constexpr = (F + BLOCK_F - 1) // BLOCK_F
    row_tiles = tl.load(layout.num_tiles)
    num_tiles = row_tiles * COLUMN_TILES
    for tile in tl.range(tl.program_id(0), num_tiles, tl.num_programs(0), flatten=FLATTEN):
        m, n = locate(tile, row_tiles, COLUMN_TILES)
        expert, span = read_tile(layout, m)
        column = n * BLOCK_F
        weight_row = 2 * column if INTERLEAVED else column

        h = tl.zeros((BLOCK_M, BLOCK_N), tl.float32)
        h = multiply(h, x, tokens_ptr, span, weight, expert, weight_row, FORM)
        if LORA is not None:
            h = multiply(h, lora_rows, None, span, lora_weight, expert, weight_row, LORA)

        halves = h.reshape(BLOCK_M, HALF, 2).split() if INTERLEAVED else split_columns(h, 2)
        if ACT.gated:
            gate = _finish(halves[0], bias_ptr, h_out, expert, span, column, F, 0, 2)
            up = _finish(halves[1], bias_ptr, h_out, expert, span, column, F, 1, 2)
            store_rows(a_out, span, column, gated(gate, up, ACT)[0], F)
        else:
            for i in tl.static_range(2):
                z = _finish(halves[i], bias_ptr, h_out, expert, span, column + i * HALF, F, 0, 1)
                store_rows(a_out, span, column + i * HALF, curve(z, ACT)[0], F)


@triton.jit
def _finish(
    h: tl.tensor,
    bias_ptr: tl.tensor | None,
    h_out: tl.tensor | None,
    expert: tl.tensor,
    span: tl.tuple,
    column: tl.tensor,
    F: tl.constexpr,
    half: tl.constexpr,  # 0 for the gate, 1 for up
    HALVES: tl.constexpr,
) -> tl.tensor:
    """Add the bias to half a tile, and keep the result for backward."""
    if bias_ptr is not None:
        columns = column + tl.arange(0, h.shape[1])
        bias_ptr += (expert * HALVES + half) * F
        h += tl.load(bias_ptr + columns, mask=columns < F, other=0.0).to(tl.float32)[None, :]
    if h_out is not None:
        store_rows(h_out, span, column, h, F, half, HALVES)
    return h


@functools.cache
def _plan(
    target: Target,
    weight: Geometry,
    lora_weight: Geometry | None,
    gathers: bool,
    activation: Activation,
    interleaved: bool,
    has_bias: bool,
    saves_h: bool,
) -> MatmulPlan:
    (_, width, _), _ = weight
    halves = 2 if activation.gated and not interleaved else 1  # Interleaved rows load as one run.
    return MatmulPlan(
        up_kernel,
        target,
        widest_tiles(target, width, adapted=lora_weight is not None),
        weight,
        halves,
        LORA=adapter_form(lora_weight, target, halves),
        F=width // 2 if activation.gated else width,
        ACT=activation,
        INTERLEAVED=interleaved,
        FLATTEN=target.gpu.has_tma and not gathers and lora_weight is None,
    )


def up_projection(
    x: SortedRows,
    weight: Tensor,
    layout: Tables,
    target: Target,
    adapter: Adapter,
    bias: Tensor | None,
    h_out: Tensor | None,
    activation: Activation,
    interleaved: bool,
) -> Tensor:
    """Return ``a`` (``[R, F]``), and fill ``h_out`` (``[R, 2F]``, gate first) if there is one."""
    lora, gathers = geometry(adapter.weight), x.tokens is not None
    has_bias, saves_h = bias is not None, h_out is not None
    plan = _plan(
        target, geometry(weight), lora, gathers, activation, interleaved, has_bias, saves_h
    )
    tiles, halves = plan.tiles, 2 if activation.gated else 1
    a = weight.new_empty(layout.num_rows, weight.shape[1] // halves)
    if bias is not None and interleaved:
        bias = bias.unflatten(1, (-1, 2)).mT.contiguous()
    plan.launch(
        plan.grid(layout),
        *x.arguments(target, tiles.m, tiles.k),
        plan.describe_weight(weight),
        *adapter,
        bias,
        describe_rows(h_out, target, tiles.m, tiles.n // 2, halves),
        describe_rows(a, target, tiles.m, tiles.n // 2),
        layout,
    )
    return a
