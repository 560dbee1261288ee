"""Reading quantised weights, either inside a product with a few rows or into a whole tensor.

Unpacking has to keep up with the memory, which leaves about five instructions a weight. So the
codes are loaded as 32-bit words, and each integer operation works on two of them.
"""

import functools
import math
from dataclasses import dataclass

import torch
import triton
import triton.language as tl
from torch import Tensor

from moe_ref.kernels.launch import LaunchPlan
from moe_ref.kernels.layout import Layout, Tables
from moe_ref.kernels.numerics import INTERPRETED, dot, round_to
from moe_ref.kernels.rows import point_at
from moe_ref.kernels.tiling import Target, ceil_div
from moe_ref.weights import Quantized
from moe_ref.weights.formats import E4M3, E8M0, FORMATS

_SCALES = {E4M3: "e4m3", E8M0: "e8m0", torch.bfloat16: "bf16"}
_BLOCK_ROWS, _BLOCK_COLUMNS = 32, 256  # what one program of dequantize_kernel writes


@dataclass(frozen=True)
class Packing:
    """What a kernel is told at compile time about a ``Quantized`` of ``[E, height, depth]``."""

    code: str  # "e4m3", "e2m1" or "int4"
    per_word: int
    scale: str  # "e4m3", "e8m0", "bf16" or "float"
    height: int
    depth: int
    block_height: int
    block_depth: int
    step: int  # the columns that are loaded at once
    run: int  # among those, this many in a row are sure to share a scale


@triton.jit
def _decode(words: tl.tensor, n: tl.constexpr, P: tl.constexpr, DTYPE: tl.constexpr) -> tl.tensor:
    """The value of the n-th code in each half of each word: ``[rows, words, 2]``.

    A code's sign, exponent and mantissa move to where bf16 has them. That leaves it too small by
    the difference between the exponents' biases. E4M3's NaN, which no quantiser writes, reads 480.
    """
    if P.code == "e4m3":
        high = words << (8 - 8 * n)
        bits = (high & 0x80008000) | (high >> 4 & 0x07F007F0)
    elif P.code == "e2m1":  # the multiplication makes two copies, shifted by 12 and by 6
        nibbles = words >> (n // 2 * 8) & (0x000F000F << n % 2 * 4)
        bits = nibbles * (0x1040 >> n % 2 * 4) & 0x81C081C0
    else:  # in the bf16 number 128, the last bit counts ones
        bits = (words >> 4 * n & 0x000F000F) | 0x43004300
    if tl.float32 == DTYPE:
        values = tl.join(bits << 16, bits & 0xFFFF0000).to(DTYPE, bitcast=True)
    else:
        values = tl.join(bits, bits >> 16).to(tl.uint16).to(DTYPE, bitcast=True)
    if P.code == "int4":
        return values - (128 + 8)
    else:
        return values * (2.0**120 if P.code == "e4m3" else 2.0**126)


@triton.jit
def _load_words(
    words_ptr: tl.tensor, expert: tl.tensor, rows: tl.tensor, k: tl.tensor, P: tl.constexpr
) -> tl.tensor:
    ALL: tl.constexpr = P.depth // P.per_word
    STEP: tl.constexpr = P.step // P.per_word
    places = (tl.multiple_of(k // P.per_word, STEP) + tl.arange(0, STEP))[None, :]
    words_ptr += (expert.to(tl.int64) * P.height + rows[:, None]) * ALL
    words = tl.load(words_ptr + places, mask=(rows[:, None] < P.height) & (places < ALL), other=0)
    return words.to(tl.uint32, bitcast=True)


@triton.jit
def load_scales(
    scales_ptr: tl.tensor, expert: tl.tensor, rows: tl.tensor, k: tl.tensor, P: tl.constexpr
) -> tl.tensor:
    """The scale of each run of the columns from ``k`` on, as it is stored."""
    DOWN: tl.constexpr = (P.height + P.block_height - 1) // P.block_height
    ACROSS: tl.constexpr = (P.depth + P.block_depth - 1) // P.block_depth
    runs = k // P.run + tl.arange(0, P.step // P.run)
    blocks = (runs if P.run == P.block_depth else runs * P.run // P.block_depth)[None, :]
    scales_ptr += expert.to(tl.int64) * (DOWN * ACROSS) + (rows // P.block_height * ACROSS)[:, None]
    return tl.load(
        scales_ptr + blocks, mask=(rows[:, None] < P.height) & (blocks < ACROSS), other=0
    )


@triton.jit
def scale_at(
    scales_ptr: tl.tensor, expert: tl.tensor, row: tl.tensor, k: tl.tensor, P: tl.constexpr
) -> tl.tensor:
    """The scale of one weight, in fp32. Past the end of the row, it is 0."""
    DOWN: tl.constexpr = (P.height + P.block_height - 1) // P.block_height
    ACROSS: tl.constexpr = (P.depth + P.block_depth - 1) // P.block_depth
    block = (expert * DOWN + row // P.block_height) * ACROSS + k // P.block_depth
    return as_fp32(tl.load(scales_ptr + block, mask=k < P.depth, other=0), P)


@triton.jit
def as_fp32(scales: tl.tensor, P: tl.constexpr) -> tl.tensor:
    if P.scale == "e8m0":  # an fp32's exponent; the least of them is a subnormal
        return tl.maximum(scales.to(tl.int32) << 23, 1 << 22).to(tl.float32, bitcast=True)
    elif P.scale == "e4m3":
        bits = scales.to(tl.uint32)
        return (bits >> 7 << 31 | (bits & 127) << 20).to(tl.float32, bitcast=True) * 2.0**120
    else:
        return scales.to(tl.float32)


@triton.jit
def _scaled(values: tl.tensor, scales: tl.tensor) -> tl.tensor:
    """Each row of ``values``, cut into runs, times ``[rows, runs]``."""
    runs = values.reshape(scales.shape[0], scales.shape[1], values.numel // scales.numel)
    return (runs * scales.to(values.dtype)[:, :, None]).reshape(values.shape)


@triton.jit
def _deal(x: tl.tensor, HANDS: tl.constexpr) -> tuple[tl.tensor, ...]:
    """``x[:, n::HANDS]`` for each n, of 2 or 4."""
    even, odd = x.reshape(x.shape[0], x.shape[1] // 2, 2).split()
    if HANDS == 2:
        return even, odd
    else:
        evens, odds = _deal(even, 2), _deal(odd, 2)
        return evens[0], odds[0], evens[1], odds[1]


@triton.jit
def quantized_product(
    x_ptr: tl.tensor,
    inputs: tl.tensor,  # a few rows of x
    real: tl.tensor,
    words_ptr: tl.tensor,
    scales_ptr: tl.tensor,
    expert: tl.tensor,
    rows: tl.tensor,
    row_scales_ptr: tl.tensor | None,
    P: tl.constexpr,
    PRECISION: tl.constexpr,
) -> tl.tensor:
    """``x[inputs] @ weight[expert, rows].T``.

    A sum can be taken in any order. So the codes stay in the order in which they come out of the
    words, and the columns of x, which are far fewer, are dealt out to match. The weights are the
    left operand, the only one that Hopper's tensor cores take straight from registers.
    """
    DTYPE: tl.constexpr = x_ptr.dtype.element_ty
    LATE: tl.constexpr = P.run == P.step  # one scale for the step: apply it to the product
    # bf16 multiplies two numbers an instruction. It holds every code, but not every scale.
    NARROW: tl.constexpr = tl.bfloat16 == DTYPE and not INTERPRETED and (LATE or P.scale != "float")
    total = tl.zeros((rows.shape[0], inputs.shape[0]), tl.float32)
    following = load_scales(scales_ptr, expert, rows, 0, P)
    for k in range(0, P.depth, P.step):
        # Triton prefetches only large, aligned loads, so the scales are prefetched by hand.
        scales = as_fp32(following, P)
        following = load_scales(scales_ptr, expert, rows, k + P.step, P)
        words = _load_words(words_ptr, expert, rows, k, P)
        pointers, inside = point_at(x_ptr, inputs, real, k, P.depth, P.step)
        hands = _deal(tl.load(pointers, mask=inside, other=0.0), P.per_word // 2)
        product = tl.zeros_like(total) if LATE else total
        for n in tl.static_range(P.per_word // 2):
            w = _decode(words, n, P, tl.bfloat16 if NARROW else tl.float32)
            w = round_to(w if LATE else _scaled(w, scales), DTYPE)
            product = dot(w.reshape(w.shape[0], 2 * w.shape[1]), hands[n].T, product, PRECISION)
        total = total + product * scales if LATE else product
    if row_scales_ptr is not None:
        total *= tl.load(row_scales_ptr + expert * P.height + rows, mask=rows < P.height)[:, None]
    return total.T


@triton.jit
def dequantize_kernel(
    words_ptr: tl.tensor,
    scales_ptr: tl.tensor,
    row_scales_ptr: tl.tensor | None,
    layout: Layout,
    out_ptr: tl.tensor,  # [E, height, depth]
    P: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """``Quantized.dequantize``, bit for bit, but an expert that has no rows is left out."""
    k, expert = tl.program_id(0) * P.step, tl.program_id(2)
    rows, columns = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK), k + tl.arange(0, P.step)
    if tl.load(layout.starts + expert) < tl.load(layout.starts + expert + 1):
        words = _load_words(words_ptr, expert, rows, k, P)
        scales = as_fp32(load_scales(scales_ptr, expert, rows, k, P), P)
        lines, real = (expert.to(tl.int64) * P.height + rows)[:, None], rows[:, None] < P.height
        if row_scales_ptr is not None:
            scales *= tl.load(row_scales_ptr + lines, mask=real)
        first, second = _decode(words, 0, P, tl.float32), _decode(words, 1, P, tl.float32)
        if P.per_word == 8:
            first = tl.join(first, _decode(words, 2, P, tl.float32))
            second = tl.join(second, _decode(words, 3, P, tl.float32))
        w = _scaled(tl.join(first, second).reshape(BLOCK, P.step), scales)
        pointers, inside = out_ptr + lines * P.depth + columns, real & (columns < P.depth)
        tl.store(pointers, round_to(w, out_ptr.dtype.element_ty), mask=inside)


# All that a plan needs to know of a quantised weight: its format, shape and block, the dtype of
# its scales, and whether it has row scales.
Storage = tuple[str, torch.Size, tuple[int, int], torch.dtype, bool]


def storage(weight: Quantized) -> Storage:
    has_row_scales = weight.row_scales is not None
    return weight.format, weight.shape, weight.block, weight.scales.dtype, has_row_scales


def packing(weight: Storage, step: int) -> Packing:
    """The constant ``P``, for a kernel that loads ``step`` columns at once."""
    name, (_, height, depth), (block_height, block_depth), scale_dtype, _ = weight
    format, scale = FORMATS[name], _SCALES.get(scale_dtype, "float")
    run = step if block_depth >= depth else math.gcd(step, block_depth)
    block = (block_height, block_depth)
    return Packing(format.code, 32 // format.bits, scale, height, depth, *block, step, run)


def scale_pointers(weight: Quantized) -> tuple[Tensor, Tensor | None]:
    """The two kinds of scales. Those of 8 bits go as bytes, since not every GPU has an FP8 type."""
    scales = weight.scales
    return scales.view(torch.uint8) if scales.element_size() == 1 else scales, weight.row_scales


@functools.cache
def _plan(target: Target, weight: Storage) -> LaunchPlan:
    return LaunchPlan(
        dequantize_kernel, P=packing(weight, _BLOCK_COLUMNS), BLOCK=_BLOCK_ROWS, num_warps=4
    )


def dequantized(weight: Tensor | Quantized, layout: Tables, target: Target) -> Tensor:
    """Return an ordinary weight in the target's dtype, which the tiled kernels can read."""
    if not isinstance(weight, Quantized):
        return weight
    num_experts, height, depth = shape = weight.shape
    out, words = weight.codes.new_empty(shape, dtype=target.dtype), weight.codes.view(torch.int32)
    grid = (ceil_div(depth, _BLOCK_COLUMNS), ceil_div(height, _BLOCK_ROWS), num_experts)
    _plan(target, storage(weight)).launch(grid, words, *scale_pointers(weight), layout, out)
    return out
