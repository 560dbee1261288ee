"""The forward pass on FP8 tensor cores, which multiply twice as fast as in bf16.

Both operands have to be FP8, so each row is rounded too, with one scale for the whole row. That
scale needs all of the row, and a tile has only some columns. So the activation is not fused into
the first projection, but into the pass that rounds its result.
"""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from moe_ref.kernels.activation import curve, gated
from moe_ref.kernels.blocks import describe_weight, load_weight, locate, multiply, split_columns
from moe_ref.kernels.combine import combine
from moe_ref.kernels.hardware import ceil_div, power_of_two
from moe_ref.kernels.launch import launch
from moe_ref.kernels.layout import SPARE_ROWS, Layout, make_layout, read_tile
from moe_ref.kernels.numerics import dot, round_to
from moe_ref.kernels.packed import as_fp32, describe_packed, load_scales, scale_at
from moe_ref.kernels.passes import Inputs, Options
from moe_ref.kernels.rows import describe_rows, load_rows, store_rows
from moe_ref.kernels.tiling import Target, fp8_tiles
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


def forward(inputs: Inputs, options: Options, target: Target) -> Tensor:
    """Round, project, activate and round, project, combine. Both projections are FP8."""
    x, ids, weights, gate_up, down, gate_up_bias, down_bias = inputs[:7]
    num_experts, hidden_size, expert_size = down.shape
    layout = make_layout(ids, num_experts)

    def room_for(width: int) -> tuple[tuple[Tensor, Tensor], dict[str, Any]]:
        codes = x.new_empty(layout.num_rows, width, dtype=E4M3)
        scales = x.new_empty(layout.num_rows, dtype=torch.float32)
        block = power_of_two(width)  # a program holds a whole row
        sizes = {"WIDTH": width, "BLOCK": block, "num_warps": min(16, max(1, block // 512))}
        return (codes, scales), sizes | {"E": num_experts}

    rows, sizes = room_for(hidden_size)
    launch(round_tokens_kernel, (len(x),), x, ids, *rows, layout, K=ids.shape[1], **sizes)
    h = _project(*rows, gate_up, gate_up_bias, x, layout, target)
    rows, sizes = room_for(expert_size)
    sizes |= {"FIRST": SPARE_ROWS, "ACT": options.activation, "INTERLEAVED": options.interleaved}
    launch(round_activation_kernel, (ids.numel(),), h, *rows, layout, **sizes)
    del h
    out = _project(*rows, down, down_bias, x, layout, target)
    return combine(out, ids, layout.row_of_slot, weights, num_experts)


def _project(
    codes: Tensor,
    scales: Tensor,
    weight: Any,  # a Quantized
    bias: Tensor | None,
    like: Tensor,
    layout: Layout,
    target: Target,
) -> Tensor:
    _, width, depth = weight.shape
    in_blocks = weight.block[1] < depth
    tiles, out = fp8_tiles(target, in_blocks), like.new_empty(layout.num_rows, width)
    described, form = describe_weight(weight.codes, target._replace(precision="tf32"), tiles)
    _, *weight_scales, packing = describe_packed(weight, tiles.k)
    launch(
        fp8_matmul_kernel,
        tiles.grid(target, layout.most_tiles * ceil_div(width, tiles.n)),
        describe_rows(codes, target, tiles.m, tiles.k),
        scales,
        described,
        *weight_scales,
        None if bias is None else bias.contiguous(),
        describe_rows(out, target, tiles.m, tiles.n // tiles.parts),
        layout,
        FORM=form,
        P=packing,
        FLATTEN=target.card.copy_engine and not in_blocks,
        PARTS=tiles.parts,
        **tiles.options(),
    )
    return out
