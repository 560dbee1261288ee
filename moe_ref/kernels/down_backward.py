"""Backward through the weighted sum, the second projection and the activation, in one kernel.

With ``da = dy[token] @ down_proj[expert]``, not yet weighted:

    d weight = sum(da * a)        dh = weight * da * activation'(h)

So the experts' outputs, the largest tensor of the forward pass, are never needed again, and
``a`` is recomputed from ``h``. The kernel also writes ``weight * a`` for the weight gradient.
"""

import functools

import torch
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
from moe_ref.kernels.rows import (
    SortedRows,
    describe_rows,
    load_halves,
    load_rows,
    store_halves,
    store_rows,
)
from moe_ref.kernels.tiling import Target, down_backward_tiles


@triton.jit
def down_backward_kernel(
    dy: tl.tensor,  # [T, D]
    tokens_ptr: tl.tensor | None,  # [R]
    down_proj: tl.tensor,  # [E, F, D], a transposed view
    lora_rows: tl.tensor | None,  # [R, r]
    lora_weight: tl.tensor | None,  # [E, F, r]
    h: tl.tensor,  # [R, 2, F]
    weights_ptr: tl.tensor,  # [T * K]
    dh_out: tl.tensor,  # [R, 2, F], or [R, F, 2] if interleaved
    weighted_a_out: tl.tensor | None,  # [R, F]
    dweights_ptr: tl.tensor,  # [T * K, COLUMN_TILES]: partial sums
    layout: Layout,
    FORM: tl.constexpr,
    LORA: tl.constexpr,
    ACT: tl.constexpr,
    INTERLEAVED: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    PARTS: tl.constexpr,
) -> None:
    """``dh``, ``weight * a`` and each tile's share of ``sum(da * a)``."""
    F: tl.constexpr = FORM.width
    COLUMN_TILES: tl.constexpr = (F + BLOCK_N - 1) // BLOCK_N
    row_tiles = tl.load(layout.num_tiles)
    for tile in range(tl.program_id(0), row_tiles * COLUMN_TILES, tl.num_programs(0)):
        m, n = locate(tile, row_tiles, COLUMN_TILES)
        expert, span = read_tile(layout, m)
        real = tl.arange(0, BLOCK_M) < span[1]
        slots = tl.load(layout.slot_of_row + span[0] + tl.arange(0, BLOCK_M), mask=real, other=0)
        weights = tl.load(weights_ptr + slots, mask=real, other=0.0).to(tl.float32)[:, None]

        acc = tl.zeros((BLOCK_M, BLOCK_N), tl.float32)
        acc = multiply(acc, dy, tokens_ptr, span, down_proj, expert, n * BLOCK_N, FORM)
        if LORA is not None:
            acc = multiply(acc, lora_rows, None, span, lora_weight, expert, n * BLOCK_N, LORA)

        # A real loop, not an unrolled one, so that h is loaded ahead of the part that needs it.
        parts, dweights = split_columns(acc, PARTS), tl.zeros((BLOCK_M,), tl.float32)
        for i in tl.range(PARTS, num_stages=PARTS - 1):
            da, column = _pick(parts, i), n * BLOCK_N + i * (BLOCK_N // PARTS)
            a = _through_activation(weights * da, h, dh_out, span, column, F, ACT, INTERLEAVED)
            dweights += tl.sum(da * a, axis=1)
            if weighted_a_out is not None:
                # Mentioning da keeps this in da's register layout. Otherwise the compiler
                # computes the whole activation a second time, in another layout.
                store_rows(weighted_a_out, span, column, tl.where(da == da, weights * a, da), F)
        tl.store(dweights_ptr + slots.to(tl.int64) * COLUMN_TILES + n, dweights, mask=real)


@triton.jit
def _pick(parts: tl.tuple, i: tl.tensor) -> tl.tensor:
    """``parts[i]``. Registers have no addresses, so a run-time index has to select."""
    part = parts[0]
    for j in tl.static_range(1, len(parts)):
        part = tl.where(i == j, parts[j], part)
    return part


@triton.jit
def _through_activation(
    grad: tl.tensor,
    h: tl.tensor,
    dh_out: tl.tensor,
    span: tl.tuple,
    column: tl.tensor,
    F: tl.constexpr,
    ACT: tl.constexpr,
    INTERLEAVED: tl.constexpr,
) -> tl.tensor:
    """Store ``dh = grad * activation'(h)``, and return ``a = activation(h)``."""
    HEIGHT: tl.constexpr = grad.shape[0]
    WIDTH: tl.constexpr = grad.shape[1]
    if ACT.gated:
        gate, up = load_halves(h, span, column, F, HEIGHT, WIDTH)
        a, along_gate, along_up = gated(gate.to(tl.float32), up.to(tl.float32), ACT)
        if INTERLEAVED:
            pairs = tl.join(grad * along_gate, grad * along_up).reshape(HEIGHT, 2 * WIDTH)
            store_rows(dh_out, span, 2 * column, pairs, 2 * F)
        else:
            store_halves(dh_out, span, column, grad * along_gate, grad * along_up, F)
    else:
        a, slope = curve(load_rows(h, None, span, column, F, HEIGHT, WIDTH).to(tl.float32), ACT)
        store_rows(dh_out, span, column, grad * slope, F)
    return a


@functools.cache
def _plan(
    target: Target,
    weight: Geometry,
    lora_weight: Geometry | None,
    activation: Activation,
    interleaved: bool,
    gathers: bool,
    need_weighted_a: bool,
) -> MatmulPlan:
    (_, expert_size, _), _ = weight
    tiles = down_backward_tiles(target, expert_size, adapted=lora_weight is not None)
    return MatmulPlan(
        down_backward_kernel,
        target,
        tiles,
        weight,
        LORA=adapter_form(lora_weight, target),
        ACT=activation,
        INTERLEAVED=interleaved,
        PARTS=tiles.parts,
    )


def down_backward(
    dy: SortedRows,
    down_proj: Tensor,  # [E, D, F]
    layout: Tables,
    target: Target,
    adapter: Adapter,
    h: Tensor,
    weights: Tensor,
    activation: Activation,
    interleaved: bool,
    need_weighted_a: bool,
) -> tuple[Tensor, Tensor | None, Tensor]:
    """Return ``dh`` (``[R, 2F]``), ``weights * a`` (``[R, F]``) and the weights' gradient."""
    weight = geometry(down_proj, transposed=True)
    lora, gathers = geometry(adapter.weight), dy.tokens is not None
    plan = _plan(target, weight, lora, activation, interleaved, gathers, need_weighted_a)
    tiles, halves = plan.tiles, 2 if activation.gated else 1
    part = tiles.n // tiles.parts
    dweights = weights.new_zeros(*weights.shape, plan.column_tiles, dtype=torch.float32)
    dh = h.new_empty(*h.shape)
    weighted_a = h.new_empty(layout.num_rows, down_proj.shape[2]) if need_weighted_a else None
    if interleaved:
        dh_out = describe_rows(dh, target, tiles.m, 2 * part)
    else:
        dh_out = describe_rows(dh, target, tiles.m, part, halves, at_once=halves)
    plan.launch(
        plan.grid(layout),
        *dy.arguments(target, tiles.m, tiles.k),
        plan.describe_weight(down_proj),
        *adapter,
        describe_rows(h, target, tiles.m, part, halves, at_once=halves),
        weights,
        dh_out,
        describe_rows(weighted_a, target, tiles.m, part),
        dweights,
        layout,
    )
    return dh, weighted_a, dweights.sum(dim=-1)
