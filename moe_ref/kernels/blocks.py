"""What the matmul kernels share: the order of tiles, the loop that computes one, and the plan."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from moe_ref.kernels.launch import Descriptor, LaunchPlan
from moe_ref.kernels.layout import Tables
from moe_ref.kernels.numerics import dot
from moe_ref.kernels.rows import load_rows
from moe_ref.kernels.tiling import Target, Tiles, ceil_div, power_of_two


@dataclass(frozen=True)
class Form:
    """What a kernel is told at compile time about a weight ``[E, halves * width, depth]``."""

    width: int
    depth: int
    halves: int  # 2: a block is half gate rows, and half the up rows that go with them
    expert_stride: int
    width_stride: int
    depth_stride: int
    step: int  # terms of the sum in one block
    precision: str


@triton.jit
def locate(
    tile: tl.tensor, row_tiles: tl.tensor, COLUMN_TILES: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """Walk down ``GROUP`` rows of tiles before moving right, so that neighbours share the L2."""
    GROUP: tl.constexpr = 8
    first_row = tile // (GROUP * COLUMN_TILES) * GROUP
    height = tl.minimum(row_tiles - first_row, GROUP)
    within = tile % (GROUP * COLUMN_TILES)
    return first_row + within % height, within // height


@triton.jit
def multiply(
    acc: tl.tensor,  # [BLOCK_M, BLOCK_N], fp32
    rows: tl.tensor,
    tokens_ptr: tl.tensor | None,
    span: tl.tuple,
    weight: tl.tensor,
    expert: tl.tensor,
    column: tl.tensor,
    FORM: tl.constexpr,
) -> tl.tensor:
    """``acc + rows[span] @ weight[expert, column : column + BLOCK_N].T``."""
    PRECISION: tl.constexpr = FORM.precision
    for k in range(0, FORM.depth, FORM.step):
        left = load_rows(rows, tokens_ptr, span, k, FORM.depth, acc.shape[0], FORM.step)
        right = load_weight(weight, expert, column, k, acc.shape[1], FORM)
        acc = dot(left, right, acc, PRECISION)
    return acc


@triton.jit
def load_weight(
    weight: tl.tensor,  # a descriptor or a pointer
    expert: tl.tensor,
    n: tl.tensor,
    k: tl.tensor,
    BLOCK_N: tl.constexpr,
    FORM: tl.constexpr,
) -> tl.tensor:
    """The ``[step, BLOCK_N]`` block of ``weight[expert].T`` whose corner is ``[k, n]``."""
    if not isinstance(weight, tl.tensor_descriptor):
        EACH: tl.constexpr = BLOCK_N // FORM.halves
        lanes, depths = tl.arange(0, BLOCK_N)[None, :], k + tl.arange(0, FORM.step)[:, None]
        columns = n + lanes % EACH
        offsets = (columns + lanes // EACH * FORM.width) * FORM.width_stride
        weight += expert.to(tl.int64) * FORM.expert_stride
        inside = (columns < FORM.width) & (depths < FORM.depth)
        return tl.load(weight + (offsets + depths * FORM.depth_stride), mask=inside, other=0.0)
    elif FORM.depth_stride == 1:
        return weight.load([expert, 0, n, k]).reshape(BLOCK_N, FORM.step).T
    elif FORM.halves == 1:
        return weight.load([expert, k, n]).reshape(FORM.step, BLOCK_N)
    else:
        return weight.load([expert, k, 0, n]).reshape(FORM.step, BLOCK_N)


@triton.jit
def split_columns(tile: tl.tensor, PARTS: tl.constexpr) -> tuple[tl.tensor, ...]:
    """Cut a tile into a power of two of slices, left to right. This only renames registers."""
    if PARTS == 1:
        return (tile,)
    else:
        left, right = tile.reshape(tile.shape[0], 2, tile.shape[1] // 2).permute(0, 2, 1).split()
        return split_columns(left, PARTS // 2) + split_columns(right, PARTS // 2)


def is_transposed(weight: Tensor) -> bool:
    return weight.stride(-1) != 1 and weight.stride(-2) == 1


class Adapter(NamedTuple):
    """LoRA as a few more terms of the sum: ``[x, x A^T] @ [W, B]^T``. Both are None without it."""

    rows: Tensor | None  # x A^T, [R, r]
    weight: Tensor | None  # B, [E, N, r]


NO_ADAPTER = Adapter(None, None)

# A weight's shape and strides, which are all that a plan needs to know of it.
Geometry = tuple[tuple[int, ...], tuple[int, ...]]


def geometry(weight: Tensor | None, transposed: bool = False) -> Any:
    """With ``transposed``, the geometry of ``weight.mT``, without the cost of making that view."""
    if weight is None:
        return None
    if not transposed:
        return weight.shape, weight.stride()
    (experts, height, width), (expert_stride, outer, inner) = weight.shape, weight.stride()
    return (experts, width, height), (expert_stride, inner, outer)


def _form(weight: Geometry, halves: int, step: int, precision: str) -> Form:
    (_, width, depth), (expert_stride, width_stride, depth_stride) = weight
    strides = (expert_stride, width_stride, depth_stride)
    return Form(width // halves, depth, halves, *strides, step, precision)


def adapter_form(weight: Geometry | None, target: Target, halves: int = 1) -> Form | None:
    """The ``FORM`` of an adapter's B, for a second, short ``multiply`` that goes by pointers."""
    if weight is None:
        return None
    (_, _, rank), _ = weight
    return _form(weight, halves, min(32, max(16, power_of_two(rank))), target.precision)


class MatmulPlan(LaunchPlan):
    """The plan of a kernel that multiplies tiles of sorted rows by their experts' weights."""

    def __init__(
        self,
        kernel: Any,
        target: Target,
        tiles: Tiles,
        weight: Geometry,
        halves: int = 1,
        **constants: Any,
    ) -> None:
        form = _form(weight, halves, tiles.k, target.precision)
        super().__init__(kernel, FORM=form, **tiles.options(), **constants)
        (num_experts, width, _), _ = weight
        self.tiles, self.width, self.column_tiles = tiles, width, ceil_div(width, tiles.n)
        self.most_programs = tiles.programs * target.gpu.sms
        self.weight_blocks = _blocks(num_experts, form, tiles) if target.gpu.has_tma else None

    def grid(self, layout: Tables) -> tuple[int, int, int]:
        """The kernel is persistent, so it has no more programs than fit on the GPU at once."""
        return (min(layout.most_tiles * self.column_tiles, self.most_programs), 1, 1)

    def describe_weight(self, weight: Tensor) -> Tensor | Descriptor:
        """Return the ``weight`` argument of ``multiply``."""
        return weight if self.weight_blocks is None else Descriptor(weight, *self.weight_blocks)


def _blocks(num_experts: int, form: Form, tiles: Tiles) -> list[list[int]]:
    """The shape, the strides and the block of a weight's descriptor."""
    # Each axis is (size, stride, block). They are listed in the order in which they lie in memory.
    expert = (num_experts, form.expert_stride, 1)
    half = (form.halves, form.width * form.width_stride, form.halves)
    width = (form.width, form.width_stride, tiles.n // form.halves)
    depth = (form.depth, form.depth_stride, tiles.k)
    if form.depth_stride == 1:
        axes = [expert, half, width, depth]
    else:
        axes = [expert, depth, width] if form.halves == 1 else [expert, depth, half, width]
    return [list(each) for each in zip(*axes, strict=True)]
