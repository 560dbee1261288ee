"""Both projections for a handful of tokens, where the only cost is reading the weights.

There is no layout. Every program reads all the ids, takes the n-th expert that they mention, and
streams a thin slice of its weights once, past all the slots that chose it. Thin slices put
every SM to work even for one token.
"""

import functools

import torch
import triton
import triton.language as tl
from torch import Tensor

from moe_ref.config import Activation
from moe_ref.kernels.activation import curve, gated
from moe_ref.kernels.dequantize import Storage, packing, quantized_product, scale_pointers, storage
from moe_ref.kernels.launch import LaunchPlan
from moe_ref.kernels.layout import load_ids
from moe_ref.kernels.numerics import dot, round_to
from moe_ref.kernels.rows import point_at
from moe_ref.kernels.tiling import Target, ceil_div, decode_tiles, power_of_two
from moe_ref.weights import Quantized
from moe_ref.weights.formats import FORMATS

MAX_SLOTS = 512


def are_few(expert_ids: Tensor, num_experts: int) -> bool:
    """Whether to decode. With more slots for each expert, the tiled kernels are just as fast."""
    return expert_ids.numel() <= min(MAX_SLOTS, 8 * num_experts)


@triton.jit
def _nth_expert(ids: tl.tensor, real: tl.tensor, n: tl.tensor, BLOCK_E: tl.constexpr) -> tl.tensor:
    """The n-th distinct id, counting from 0; ``BLOCK_E`` if there are not that many."""
    used = tl.histogram(ids, BLOCK_E, mask=real) > 0
    return tl.sum((tl.cumsum(used.to(tl.int32), 0) <= n).to(tl.int32))


@triton.jit(do_not_specialize=["num_slots"])
def decode_kernel(
    x_ptr: tl.tensor,  # [T, DEPTH] for the first projection, [T * K, DEPTH] for the second
    ids_ptr: tl.tensor,  # [T * K]
    weight_ptr: tl.tensor,  # [E, N or 2N, DEPTH]
    scales_ptr: tl.tensor | None,  # these two and PACKING are for a quantised weight
    row_scales_ptr: tl.tensor | None,
    bias_ptr: tl.tensor | None,  # [E, N or 2N]
    out_ptr: tl.tensor,  # [T * K, N]
    num_slots: tl.tensor,
    STRIDES: tl.constexpr,
    PACKING: tl.constexpr,
    E: tl.constexpr,
    N: tl.constexpr,
    DEPTH: tl.constexpr,
    SLOTS_PER_INPUT: tl.constexpr,
    ACT: tl.constexpr,  # None for the second projection
    HALVES: tl.constexpr,
    INTERLEAVED: tl.constexpr,
    PRECISION: tl.constexpr,
    BLOCK_SLOTS: tl.constexpr,
    BLOCK_E: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
) -> None:
    all_slots = tl.arange(0, BLOCK_SLOTS)
    ids, real = load_ids(ids_ptr, all_slots, num_slots, E)
    expert = _nth_expert(ids, real, tl.program_id(1), BLOCK_E)
    mine = (real & (ids == expert)).to(tl.int32)
    count, seen = tl.sum(mine), tl.cumsum(mine, 0)

    # Lanes alternate between a gate row and its up row.
    lanes = tl.program_id(0) * BLOCK_N + tl.arange(0, BLOCK_N)
    weight_rows = lanes if INTERLEAVED else lanes // HALVES + lanes % HALVES * N
    in_range = lanes < HALVES * N

    for done in range(0, count, BLOCK_M):
        ranks = done + tl.arange(0, BLOCK_M)
        slots = tl.sum((seen[None, :] <= ranks[:, None]).to(tl.int32), axis=1)
        inputs, filled = slots // SLOTS_PER_INPUT, ranks < count
        if PACKING is not None:
            weight = (weight_ptr, scales_ptr, expert, weight_rows, row_scales_ptr)
            h = quantized_product(x_ptr, inputs, filled, *weight, PACKING, PRECISION)
        else:
            starts = expert.to(tl.int64) * STRIDES[0] + weight_rows.to(tl.int64) * STRIDES[1]
            h = tl.zeros((BLOCK_M, BLOCK_N), tl.float32)
            for k in range(0, DEPTH, BLOCK_K):
                depths = (k + tl.arange(0, BLOCK_K))[:, None]
                offsets = starts[None, :] + depths.to(tl.int64) * STRIDES[2]
                w = tl.load(weight_ptr + offsets, in_range[None, :] & (depths < DEPTH), other=0.0)
                pointers, inside = point_at(x_ptr, inputs, filled, k, DEPTH, BLOCK_K)
                h = dot(tl.load(pointers, mask=inside, other=0.0), w, h, PRECISION)

        if bias_ptr is not None:
            bias = tl.load(bias_ptr + expert * HALVES * N + weight_rows, mask=in_range, other=0.0)
            h += bias.to(tl.float32)[None, :]
        if HALVES == 2:
            gate, up = h.reshape(BLOCK_M, BLOCK_N // 2, 2).split()
            out = gated(gate, up, ACT)[0]
        else:
            out = h if ACT is None else curve(h, ACT)[0]
        columns = tl.program_id(0) * out.shape[1] + tl.arange(0, out.shape[1])
        tl.store(
            out_ptr + slots[:, None] * N + columns[None, :],
            round_to(out, out_ptr.dtype.element_ty),
            mask=(ranks[:, None] < count) & (columns[None, :] < N),
        )


@functools.cache
def _plan(
    target: Target,
    shape: torch.Size,
    strides: tuple[int, ...] | None,  # of an ordinary weight
    quantized: Storage | None,  # of a quantised one
    slots_per_input: int,
    activation: Activation | None,
    interleaved: bool,
    block_slots: int,
    crowded: bool,
    has_bias: bool,
) -> LaunchPlan:
    num_experts, width, depth = shape
    halves = 2 if activation is not None and activation.gated else 1
    bits = 8 * target.element_size if quantized is None else FORMATS[quantized[0]].bits
    tiles = decode_tiles(target, bits, crowded)
    return LaunchPlan(
        decode_kernel,
        STRIDES=strides,
        PACKING=None if quantized is None else packing(quantized, tiles.k),
        E=num_experts,
        N=width // halves,
        DEPTH=depth,
        SLOTS_PER_INPUT=slots_per_input,
        ACT=activation,
        HALVES=halves,
        INTERLEAVED=interleaved,
        PRECISION=target.precision,
        BLOCK_SLOTS=block_slots,
        BLOCK_E=max(32, power_of_two(num_experts)),
        BLOCK_K=tiles.k,
        # An SM has 65,536 registers for all its programs.
        maxnreg=65536 // (32 * tiles.warps * tiles.programs) if tiles.programs > 1 else None,
        **tiles.options(),
    )


def decode_projection(
    x: Tensor,
    expert_ids: Tensor,
    weight: Tensor | Quantized,
    bias: Tensor | None,
    target: Target,
    activation: Activation | None = None,
    interleaved: bool = False,
) -> Tensor:
    """Project tokens (with an ``activation``) or slots (without). One row per slot comes back."""
    shape, num_slots = weight.shape, expert_ids.numel()
    num_experts, width, _ = shape
    pointers: tuple[Tensor | None, ...]
    if isinstance(weight, Quantized):
        strides, quantized = None, storage(weight)
        pointers = (weight.codes.view(torch.int32), *scale_pointers(weight))
    else:
        strides, quantized = weight.stride(), None
        pointers = (weight, None, None)
    plan = _plan(
        target,
        shape,
        strides,
        quantized,
        1 if activation is None else expert_ids.shape[1],
        activation,
        interleaved,
        block_slots=128 if num_slots <= 128 else MAX_SLOTS,
        crowded=num_slots > 4 * num_experts,
        has_bias=bias is not None,
    )
    out = x.new_empty(num_slots, plan.constants["N"])
    grid = (ceil_div(width, plan.constants["BLOCK_N"]), min(num_slots, num_experts), 1)
    plan.launch(grid, x, expert_ids, *pointers, bias, out, num_slots)
    return out
