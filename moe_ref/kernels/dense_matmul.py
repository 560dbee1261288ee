"""An ordinary matmul whose tiles do not depend on the number of tokens.

cuBLAS chooses its kernel by the size of the problem, and that costs us twice. With few rows it
splits the sum among programs, which changes a token's bits, so exact mode cannot use it. And for
each new size the host spends longer on the choice than on a whole layer, which the router would
pay three times on every step whose batch has a new length.
"""

import functools

import torch
import triton
import triton.language as tl
from torch import Tensor

from moe_ref._tensors import without_autocast
from moe_ref.kernels.launch import LaunchPlan, aligned
from moe_ref.kernels.numerics import dot, round_to
from moe_ref.kernels.tiling import ROUTER_TILES, Tiles, ceil_div, power_of_two

# With more logits than this, the GPU is the slower side, and cuBLAS's larger tiles win.
_FEW_LOGITS = 2**18


@triton.jit(do_not_specialize=["T"])
def dense_kernel(
    left_ptr: tl.tensor,  # [M, K]
    right_ptr: tl.tensor,  # [K, N]
    out_ptr: tl.tensor,  # [M, N]
    T: tl.tensor,
    M: tl.constexpr,  # One of M and K is None, and T takes its place.
    N: tl.constexpr,
    K: tl.constexpr,
    LEFT_STRIDES: tl.constexpr,
    RIGHT_STRIDES: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
) -> None:
    """One tile of ``left @ right``. A program takes the whole sum, in the same steps for any T."""
    COLUMN_BLOCKS: tl.constexpr = (N + BLOCK_N - 1) // BLOCK_N
    height, depth = T if M is None else M, T if K is None else K
    program = tl.program_id(0).to(tl.int64)
    rows = (program // COLUMN_BLOCKS * BLOCK_M + tl.arange(0, BLOCK_M))[:, None]
    columns = (program % COLUMN_BLOCKS * BLOCK_N + tl.arange(0, BLOCK_N))[None, :]

    total = tl.zeros((BLOCK_M, BLOCK_N), tl.float32)
    for start in range(0, depth, BLOCK_K):
        k = (start + tl.arange(0, BLOCK_K)).to(tl.int64)
        left = left_ptr + rows * LEFT_STRIDES[0] + k[None, :] * LEFT_STRIDES[1]
        right = right_ptr + k[:, None] * RIGHT_STRIDES[0] + columns * RIGHT_STRIDES[1]
        left = tl.load(left, mask=(rows < height) & (k[None, :] < depth), other=0.0)
        right = tl.load(right, mask=(k[:, None] < depth) & (columns < N), other=0.0)
        total = dot(left, right, total, "ieee")
    out = round_to(total, out_ptr.dtype.element_ty)
    tl.store(out_ptr + rows * N + columns, out, mask=(rows < height) & (columns < N))


class _Plan(LaunchPlan):
    """One of the three products of a linear layer: ``"forward"``, ``"dx"`` or ``"dweight"``."""

    def __init__(self, product: str, width: int, depth: int, tiles: Tiles) -> None:
        M, N, K, left_strides, right_strides = {
            "forward": (None, width, depth, (depth, 1), (1, depth)),  # x @ weight.T
            "dx": (None, depth, width, (width, 1), (depth, 1)),  # grad @ weight
            "dweight": (width, depth, None, (1, width), (depth, 1)),  # grad.T @ x
        }[product]
        self.tiles = tiles._replace(n=min(tiles.n, max(16, power_of_two(N))))
        strides = {"LEFT_STRIDES": left_strides, "RIGHT_STRIDES": right_strides}
        sizes = {"M": M, "N": N, "K": K, "BLOCK_K": self.tiles.k}
        super().__init__(dense_kernel, **sizes, **strides, **self.tiles.options())

    def fill(self, out: Tensor, left: Tensor, right: Tensor) -> Tensor:
        """``left`` has a row for each token. Both operands are given as they lie in memory."""
        height, width = out.shape
        grid = (ceil_div(height, self.tiles.m) * ceil_div(width, self.tiles.n), 1, 1)
        self.launch(grid, aligned(left), aligned(right), out, left.shape[0])
        return out


@functools.cache
def _exact_plan(
    device: torch.device, shape: torch.Size, dtype: torch.dtype, out_dtype: torch.dtype
) -> _Plan:
    width, depth = shape
    return _Plan("forward", width, depth, Tiles(128, 128, 128 // dtype.itemsize, warps=8, stages=3))


def empty_product(x: Tensor, weight: Tensor, out_dtype: torch.dtype = torch.float32) -> Tensor:
    return x.new_empty(x.shape[0], weight.shape[0], dtype=out_dtype)


def exact_product(x: Tensor, weight: Tensor, out_dtype: torch.dtype) -> Tensor:
    """Return ``x @ weight.T``, accumulated in fp32 and rounded once."""
    plan = _exact_plan(x.device, weight.shape, x.dtype, out_dtype)
    return plan.fill(empty_product(x, weight, out_dtype), x, weight)


@functools.cache
def _router_plan(device: torch.device, shape: torch.Size, product: str) -> _Plan:
    num_experts, hidden_size = shape
    return _Plan(product, num_experts, hidden_size, ROUTER_TILES[product])


def router_logits(x: Tensor, weight: Tensor) -> Tensor:
    """Return ``x @ weight.T`` in fp32. Both operands are bf16, so the products are exact."""
    if x.shape[0] * weight.shape[0] > _FEW_LOGITS:
        with without_autocast(x):
            return torch.mm(x, weight.T, out_dtype=torch.float32)
    return _router_plan(x.device, weight.shape, "forward").fill(empty_product(x, weight), x, weight)


def empty_router_grad(grad: Tensor, x: Tensor, weight: Tensor, product: str) -> Tensor:
    return x.new_empty(*(x.shape if product == "dx" else weight.shape))


def router_grad(grad: Tensor, x: Tensor, weight: Tensor, product: str) -> Tensor:
    """Return ``"dx"`` or ``"dweight"``, from the logits' gradient in bf16."""
    if grad.numel() > _FEW_LOGITS:
        return grad.mm(weight) if product == "dx" else grad.T.mm(x)
    out, right = empty_router_grad(grad, x, weight, product), weight if product == "dx" else x
    return _router_plan(x.device, weight.shape, product).fill(out, grad, right)
