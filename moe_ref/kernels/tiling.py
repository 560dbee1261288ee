"""Tile sizes, by rules on the card and the layer's sizes. Nothing is tuned at run time.

Decoding apart, no forward rule looks at the number of tokens, so a token gets the same bits in any
batch. The rules were measured on Hopper. Other cards get small tiles that fit their shared memory.
"""

import functools
from typing import NamedTuple

import torch
from torch import Tensor

from moe_ref.kernels.hardware import Card, card, power_of_two

# From this many columns on, a matmul is faster on a sorted copy of its rows than gathering them.
WIDE = 2048
# Up to this many rows an expert, writing a weight's gradient takes longer than computing it.
SHORT_SUM = 384


class Target(NamedTuple):
    """What the tiles are chosen for."""

    card: Card
    element_size: int
    precision: str  # how ``tl.dot`` multiplies fp32

    @staticmethod
    def of(x: Tensor, exact: bool = False, backward: bool = False) -> "Target":
        gpu, precision = card(x.device), "tf32"
        if x.dtype == torch.float32:
            if torch.backends.cuda.matmul.fp32_precision != "tf32":
                # Cut into three bf16 pieces each, six products on the tensor cores are as accurate
                # as fp32's own, and several times as fast.
                precision = "ieee" if exact else "bf16x6"
            elif backward and gpu.capability == 90:
                precision = "bf16x3"  # finer than TF32, which Hopper cannot read transposed
        return Target(gpu, x.element_size(), precision)


class Tiles(NamedTuple):
    """One program computes ``m x n`` outputs, ``k`` terms of the sum at a time."""

    m: int
    n: int
    k: int
    warps: int
    stages: int  # loads in flight; each holds (m + n) * k elements of shared memory
    parts: int = 2  # the output leaves in this many slices, which take less shared memory
    programs: int = 1  # on each processor; with two, one multiplies while the other stores

    def options(self) -> dict[str, int]:
        return {
            "BLOCK_M": self.m,
            "BLOCK_N": self.n,
            "num_warps": self.warps,
            "num_stages": self.stages,
        }

    def grid(self, target: Target, num_tiles: int) -> tuple[int]:
        return (min(num_tiles, self.programs * target.card.processors),)


_TWINS = Tiles(128, 128, 64, warps=4, stages=3, programs=2)


def _is_tuned(target: Target) -> bool:
    return target.card.capability == 90 and target.element_size == 2


def _widest(target: Target, width: int, adapted: bool = False) -> Tiles:
    """The widest tile that fits has the most arithmetic for each byte that it loads."""
    roomy = target.card.shared_memory >= 160 * 1024
    if _is_tuned(target):
        tiles = Tiles(128, 256, 64, warps=8, stages=3 if adapted else 4)
    elif target.element_size == 2:
        tiles = Tiles(128, 128, 64 if roomy else 32, warps=8, stages=3 if roomy else 4, programs=2)
    elif target.card.capability == 90 and target.precision != "ieee":
        tiles = Tiles(128, 128, 32, warps=8, stages=3)
    else:
        tiles = Tiles(128, 64, 32 if roomy else 16, warps=8, stages=3, programs=2)
    return tiles._replace(n=min(tiles.n, max(64, power_of_two(width))))


@functools.cache
def up_tiles(target: Target, width: int, adapted: bool) -> Tiles:
    return _widest(target, width, adapted)


@functools.cache
def matmul_tiles(target: Target, width: int, depth: int, adapted: bool) -> Tiles:
    if width <= 64:  # an adapter's rank: all the time goes to reading the rows
        n, k = max(16, power_of_two(width)), 128 // target.element_size
        return Tiles(128, n, k, warps=4 if n == 16 else 8, stages=3, parts=1, programs=2)
    if depth <= 256 and _is_tuned(target):  # a short sum: much of the time is the store
        return _TWINS
    return _widest(target, width, adapted)


@functools.cache
def down_backward_tiles(target: Target, width: int, adapted: bool) -> Tiles:
    tiles = _widest(target, width, adapted)
    # Narrow parts, or the activation's derivative would spill registers.
    part = 64 if _is_tuned(target) and target.card.copy_engine else 32
    return tiles._replace(parts=max(2, tiles.n // part))


@functools.cache
def weight_grad_tiles(
    target: Target, width: int, gathers: tuple[bool, bool]
) -> tuple[Tiles, Tiles]:
    """For short sums, and for long ones. ``gathers`` says which of the two operands does."""
    # A gather reads other rows at every step. Their indices take half of the stages.
    long = _widest(target, width)
    long = long._replace(stages=2 * long.stages - 1) if any(gathers) else long
    if not _is_tuned(target):
        return long, long
    # Three programs on a processor hide each other's stores, and a gather of the wider operand.
    short = Tiles(128, min(128, long.n), 32, warps=4, stages=5 if any(gathers) else 3, programs=3)
    return short, short if gathers[1] else long


def decode_tiles(target: Target, bits: int, slots_each: float) -> Tiles:
    """For weights of this many bits, which are read once for every ``m`` slots of an expert."""
    if bits > 8:
        return Tiles(16, 64, 256 // target.element_size, warps=4, stages=4)
    if target.element_size == 4:
        return Tiles(16, 64, 512 // bits, warps=4, stages=3)
    m = 8 if slots_each <= 4 else 16
    if bits == 4:  # unpacking takes long, and more programs keep the loads going meanwhile
        return Tiles(m, 64, 256, warps=4, stages=3, programs=4)
    return Tiles(m, 64, 128, warps=4, stages=4)


def fp8_tiles(target: Target, in_blocks: bool) -> Tiles:
    """Scales in blocks need a second accumulator, which leaves room for half the columns."""
    if target.card.capability != 90:
        return Tiles(128, 128, 128, warps=8, stages=3, parts=4)
    if in_blocks:
        return Tiles(128, 128, 128, warps=8, stages=4)
    return Tiles(128, 256, 128, warps=8, stages=4 if target.element_size == 2 else 3, parts=4)
