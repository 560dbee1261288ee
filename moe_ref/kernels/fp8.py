"""The forward pass on FP8 tensor cores, which multiply twice as fast as in bf16.

Both operands have to be FP8, so each row is rounded too, with one scale for the whole row. That
scale needs all of the row, and a tile has only some columns. So the activation is not fused into
the first projection, but into the pass that rounds its result.
"""

import functools
from dataclasses import replace
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from moe_ref.config import Activation
from moe_ref.kernels.activation import curve, gated
from moe_ref.kernels.blocks import (
    Geometry,
    MatmulPlan,
    geometry,
    load_weight,
    locate,
    multiply,
    split_columns,
)
from moe_ref.kernels.combine import combine
from moe_ref.kernels.dequantize import (
    Storage,
    as_fp32,
    load_scales,
    packing,
    scale_at,
    scale_pointers,
    storage,
)
from moe_ref.kernels.inputs import Inputs, Linear
from moe_ref.kernels.launch import LaunchPlan
from moe_ref.kernels.layout import SPARE_ROWS, Layout, Tables, read_tile, sort_slots
from moe_ref.kernels.numerics import dot, round_to
from moe_ref.kernels.rows import describe_rows, load_rows, store_rows
from moe_ref.kernels.tiling import Target, fp8_tiles, power_of_two
from moe_ref.weights.formats import E4M3


@triton.jit
def _to_fp8(values: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """A row's codes, and the scale that makes the largest of them 448."""
    scale = tl.maximum(tl.max(tl.abs(values)), 2.0**-100) / 448
    return round_to(values * (1 / scale), tl.float8e4nv), scale


@triton.jit
def round_tokens_kernel(
    x_ptr: tl.tensor,  # [T, WIDTH]
    ids_ptr: tl.tensor,  # [T, K]
    codes_ptr: tl.tensor,  # [R, WIDTH]
    scales_ptr: tl.tensor,  # [R]
    layout: Layout,
    E: tl.constexpr,
    K: tl.constexpr,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """Round one token, and copy it to its K rows."""
    token, columns = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK)
    x = tl.load(x_ptr + token * WIDTH + columns, mask=columns < WIDTH, other=0.0)
    codes, scale = _to_fp8(x.to(tl.float32))
    for k in range(K):
        expert = tl.load(ids_ptr + token * K + k).to(tl.int64)
        if (expert >= 0) & (expert < E):
            row = tl.load(layout.row_of_slot + token * K + k).to(tl.int64)
            tl.store(codes_ptr + row * WIDTH + columns, codes, mask=columns < WIDTH)
            tl.store(scales_ptr + row, scale)


@triton.jit
def round_activation_kernel(
    h_ptr: tl.tensor,  # [R, 2 * WIDTH], or [R, WIDTH] if ungated
    codes_ptr: tl.tensor,
    scales_ptr: tl.tensor,
    layout: Layout,
    E: tl.constexpr,
    FIRST: tl.constexpr,
    ACT: tl.constexpr,
    INTERLEAVED: tl.constexpr,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """Activate one row, and round it."""
    row, columns = FIRST + tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK)
    if row < tl.load(layout.starts + E):
        inside = columns < WIDTH
        if ACT.gated:
            gate_ptr = h_ptr + row * 2 * WIDTH + (2 * columns if INTERLEAVED else columns)
            gate = tl.load(gate_ptr, mask=inside, other=0.0)
            up = tl.load(gate_ptr + (1 if INTERLEAVED else WIDTH), mask=inside, other=0.0)
            a = gated(gate.to(tl.float32), up.to(tl.float32), ACT)[0]
        else:
            h = tl.load(h_ptr + row * WIDTH + columns, mask=inside, other=0.0)
            a = curve(h.to(tl.float32), ACT)[0]
        codes, scale = _to_fp8(a)
        tl.store(codes_ptr + row * WIDTH + columns, codes, mask=inside)
        tl.store(scales_ptr + row, scale)


@triton.jit
def fp8_matmul_kernel(
    rows: tl.tensor,  # [R, K]
    of_rows_ptr: tl.tensor,  # [R], their scales
    weight: tl.tensor,  # [E, N, K]
    scales_ptr: tl.tensor,
    row_scales_ptr: tl.tensor | None,
    bias_ptr: tl.tensor | None,  # [E, N]
    out: tl.tensor,  # [R, N]
    layout: Layout,
    FORM: tl.constexpr,
    P: tl.constexpr,
    FLATTEN: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    PARTS: tl.constexpr,
) -> None:
    """``matmul_kernel`` on codes. A scale that is the same along the sum is applied after it."""
    N: tl.constexpr = FORM.width
    COLUMN_TILES: tl.constexpr = (N + BLOCK_N - 1) // BLOCK_N
    IN_BLOCKS: tl.constexpr = P.block_depth < P.depth
    row_tiles = tl.load(layout.num_tiles)
    num_tiles = row_tiles * COLUMN_TILES
    for tile in tl.range(tl.program_id(0), num_tiles, tl.num_programs(0), flatten=FLATTEN):
        m, n = locate(tile, row_tiles, COLUMN_TILES)
        expert, span = read_tile(layout, m)
        column = n * BLOCK_N

        acc = tl.zeros((BLOCK_M, BLOCK_N), tl.float32)
        if IN_BLOCKS:  # each step has a scale of its own, and the tensor cores wait for it
            following = scale_at(scales_ptr, expert, column, 0, P)
            for k in range(0, FORM.depth, FORM.step):
                scale, following = following, scale_at(scales_ptr, expert, column, k + FORM.step, P)
                left = load_rows(rows, None, span, k, FORM.depth, BLOCK_M, FORM.step)
                right = load_weight(weight, expert, column, k, BLOCK_N, FORM)
                acc += scale * dot(left, right, tl.zeros_like(acc), "tf32")
        else:
            acc = multiply(acc, rows, None, span, weight, expert, column, FORM)

        lanes, parts = tl.arange(0, BLOCK_M), split_columns(acc, PARTS)
        of_rows = tl.load(of_rows_ptr + span[0] + lanes, mask=lanes < span[1], other=0.0)
        for i in tl.static_range(PARTS):
            first = column + i * (BLOCK_N // PARTS)
            columns, part = first + tl.arange(0, BLOCK_N // PARTS), parts[i] * of_rows[:, None]
            places, inside = (expert * N + columns)[None, :], columns[None, :] < N
            if not IN_BLOCKS:
                part *= as_fp32(load_scales(scales_ptr, expert, columns, 0, P), P).T
            if row_scales_ptr is not None:
                part *= tl.load(row_scales_ptr + places, mask=inside, other=0.0)
            if bias_ptr is not None:
                part += tl.load(bias_ptr + places, mask=inside, other=0.0).to(tl.float32)
            store_rows(out, span, first, part, N)


def forward(inputs: Inputs) -> Tensor:
    """Round, project, activate and round, project, combine. Both projections are FP8."""
    x, expert_ids, weights, gate_up, down, activation, interleaved, _ = inputs
    (num_experts, hidden_size, expert_size), top_k = down.weight.shape, expert_ids.shape[1]
    target = Target.of(x, expert_ids.dtype, weights.dtype)
    round_tokens, round_activation = _rounding_plans(
        target, num_experts, hidden_size, expert_size, top_k, activation, interleaved
    )
    layout = sort_slots(expert_ids, num_experts, target)
    scales = x.new_empty(layout.num_rows, dtype=torch.float32)

    codes = x.new_empty(layout.num_rows, hidden_size, dtype=E4M3)
    round_tokens.launch((len(x), 1, 1), x, expert_ids, codes, scales, layout)
    h = _project(codes, scales, gate_up, layout, target)

    codes = x.new_empty(layout.num_rows, expert_size, dtype=E4M3)
    round_activation.launch((expert_ids.numel(), 1, 1), h, codes, scales, layout)
    del h
    rows = _project(codes, scales, down, layout, target)
    return combine(rows, expert_ids, weights, layout, target, num_experts)


@functools.cache
def _rounding_plans(
    target: Target,
    num_experts: int,
    hidden_size: int,
    expert_size: int,
    top_k: int,
    activation: Activation,
    interleaved: bool,
) -> tuple[LaunchPlan, LaunchPlan]:
    def sizes(width: int) -> dict[str, int]:
        block = power_of_two(width)  # A program holds a whole row.
        warps = min(16, max(1, block // 512))
        return {"E": num_experts, "WIDTH": width, "BLOCK": block, "num_warps": warps}

    activating = {"FIRST": SPARE_ROWS, "ACT": activation, "INTERLEAVED": interleaved}
    return (
        LaunchPlan(round_tokens_kernel, K=top_k, **sizes(hidden_size)),
        LaunchPlan(round_activation_kernel, **activating, **sizes(expert_size)),
    )


@functools.cache
def _matmul_plan(target: Target, codes: Geometry, weight: Storage, has_bias: bool) -> MatmulPlan:
    _, (_, _, depth), (_, block_depth), _, _ = weight
    in_blocks = block_depth < depth
    tiles = fp8_tiles(target, in_blocks)
    return MatmulPlan(
        fp8_matmul_kernel,
        replace(target, precision="tf32"),
        tiles,
        codes,
        P=packing(weight, tiles.k),
        FLATTEN=target.gpu.has_tma and not in_blocks,
        PARTS=tiles.parts,
    )


def _project(
    codes: Tensor,
    scales: Tensor,
    projection: Linear,
    layout: Tables,
    target: Target,
) -> Tensor:
    weight: Any = projection.weight  # The backend has checked that this is a Quantized.
    plan = _matmul_plan(
        target, geometry(weight.codes), storage(weight), projection.bias is not None
    )
    tiles, out = plan.tiles, codes.new_empty(layout.num_rows, weight.shape[1], dtype=target.dtype)
    plan.launch(
        plan.grid(layout),
        describe_rows(codes, target, tiles.m, tiles.k),
        scales,
        plan.describe_weight(weight.codes),
        *scale_pointers(weight),
        projection.bias,
        describe_rows(out, target, tiles.m, tiles.n // tiles.parts),
        layout,
    )
    return out
