"""Loading and storing an expert's sorted rows. The permutation happens as they are loaded.

A *span* is ``(first row, count)``. A block may be taller than its span: the rest loads as zeros
and is not stored, since those rows belong to the next expert.
"""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from moe_ref.kernels.launch import Descriptor
from moe_ref.kernels.numerics import round_to
from moe_ref.kernels.tiling import Target


def describe_rows(
    rows: Tensor | None, target: Target, height: int, width: int, halves: int = 1, at_once: int = 1
) -> Tensor | Descriptor | None:
    """Return the kernel's argument for ``rows``, ``[R, halves * W]``: a descriptor, or a pointer.

    A block is ``height`` by ``width``, taken from ``at_once`` of the halves. TMA clips a block
    only at the edges of a tensor, but a span ends in the middle. So the descriptor lists every
    window of ``height`` rows, and the kernel uses the window that ends where the span does.
    """
    if rows is None or not target.gpu.has_tma:
        return rows
    num_rows, stride = rows.shape
    shape = [num_rows - height + 1, halves, height, stride // halves]
    return Descriptor(rows, shape, [stride, shape[3], stride, 1], [1, at_once, height, width])


class SortedRows(NamedTuple):
    """A matrix of R sorted rows: ``data`` itself, or ``data[tokens]``."""

    data: Tensor
    tokens: Tensor | None = None

    def arguments(self, target: Target, height: int, width: int) -> tuple[object, Tensor | None]:
        """The first two arguments of ``load_rows``."""
        if self.tokens is None:
            return describe_rows(self.data, target, height, width), None
        return self.data, self.tokens


@triton.jit
def point_at(
    matrix_ptr: tl.tensor,
    rows: tl.tensor,
    real: tl.tensor,
    column: tl.tensor,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """Pointers to ``matrix[rows, column : column + BLOCK]``, and which of them are inside it."""
    columns = (column + tl.arange(0, BLOCK))[None, :]
    pointers = matrix_ptr + rows[:, None].to(tl.int64) * WIDTH + columns
    return pointers, real[:, None] & (columns < WIDTH)


@triton.jit
def _window(span: tl.tuple, HEIGHT: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """The window that ends with the span, and how many of its rows come before the span."""
    skip = -span[1] + HEIGHT
    return span[0] - skip, skip


@triton.jit
def _rows_of(span: tl.tuple, HEIGHT: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """A block's row numbers, and which of them are in the span."""
    return span[0] + tl.arange(0, HEIGHT), tl.arange(0, HEIGHT) < span[1]


@triton.jit
def load_rows(
    data: tl.tensor,  # a descriptor or a pointer
    tokens_ptr: tl.tensor | None,
    span: tl.tuple,
    column: tl.tensor,
    WIDTH: tl.constexpr,
    BLOCK_R: tl.constexpr,
    BLOCK_C: tl.constexpr,
    TRANSPOSE: tl.constexpr = False,
) -> tl.tensor:
    """A block of ``SortedRows``."""
    if isinstance(data, tl.tensor_descriptor):
        window, skip = _window(span, BLOCK_R)
        block = data.load([window, 0, skip, column]).reshape(BLOCK_R, BLOCK_C)
        return block.T if TRANSPOSE else block
    else:
        rows, real = _rows_of(span, BLOCK_R)
        if tokens_ptr is not None:
            rows = tl.load(tokens_ptr + rows)  # the table has spare entries at its end
        pointers, inside = point_at(data, rows, real, column, WIDTH, BLOCK_C)
        if TRANSPOSE:  # before Hopper, a block that is turned after loading is not fetched ahead
            pointers, inside = pointers.T, inside.T
        return tl.load(pointers, mask=inside, other=0.0)


@triton.jit
def store_rows(
    out: tl.tensor,  # a descriptor or a pointer
    span: tl.tuple,
    column: tl.tensor,
    tile: tl.tensor,
    WIDTH: tl.constexpr,
    half: tl.constexpr = 0,
    HALVES: tl.constexpr = 1,
) -> None:
    """Round an fp32 tile, and write its span's rows into one half of ``[R, HALVES, WIDTH]``."""
    if isinstance(out, tl.tensor_descriptor):
        window, skip = _window(span, tile.shape[0])
        out.store([window, half, skip, column], round_to(tile, out.dtype).reshape(out.block_shape))
    else:
        rows, real = _rows_of(span, tile.shape[0])
        rows = rows.to(tl.int64) * HALVES + half
        pointers, inside = point_at(out, rows, real, column, WIDTH, tile.shape[1])
        tl.store(pointers, round_to(tile, out.dtype.element_ty), mask=inside)


@triton.jit
def load_halves(
    data: tl.tensor,
    span: tl.tuple,
    column: tl.tensor,
    WIDTH: tl.constexpr,
    BLOCK_R: tl.constexpr,
    BLOCK_C: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """The same block of both halves of ``[R, 2, WIDTH]``. TMA fetches the two at once."""
    if isinstance(data, tl.tensor_descriptor):
        window, skip = _window(span, BLOCK_R)
        both = data.load([window, 0, skip, column]).reshape(2, BLOCK_R, BLOCK_C)
        return both.permute(1, 2, 0).split()
    else:
        rows, real = _rows_of(span, BLOCK_R)
        pointers, inside = point_at(data, 2 * rows.to(tl.int64), real, column, WIDTH, BLOCK_C)
        return tl.load(pointers, inside, 0.0), tl.load(pointers + WIDTH, inside, 0.0)


@triton.jit
def store_halves(
    out: tl.tensor,
    span: tl.tuple,
    column: tl.tensor,
    left: tl.tensor,
    right: tl.tensor,
    WIDTH: tl.constexpr,
) -> None:
    """The opposite of ``load_halves``."""
    if isinstance(out, tl.tensor_descriptor):
        window, skip = _window(span, left.shape[0])
        both = round_to(tl.join(left, right), out.dtype).permute(2, 0, 1)
        out.store([window, 0, skip, column], both.reshape(out.block_shape))
    else:
        store_rows(out, span, column, left, WIDTH, 0, 2)
        store_rows(out, span, column, right, WIDTH, 1, 2)
