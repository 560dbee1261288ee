"""The canonical folds as one kernel: each leaf is read once, and the tree stays in registers."""

import triton
import triton.language as tl
from torch import Tensor

from moe_ref.kernels.launch import launch
from moe_ref.kernels.numerics import INTERPRETED, round_to
from moe_ref.kernels.tiling import ceil_div, power_of_two


@triton.jit
def _to_fp32(x: tl.tensor) -> tl.tensor:
    if INTERPRETED and x.dtype == tl.bfloat16:  # its own cast gets subnormals wrong
        return (x.to(tl.uint16, bitcast=True).to(tl.uint32) << 16).to(tl.float32, bitcast=True)
    else:
        return x.to(tl.float32)


@triton.jit
def _subtree(
    leaf_ptr: tl.tensor,
    stride: tl.tensor,
    mask: tl.tensor,
    COUNT: tl.constexpr,
    ROOM: tl.constexpr,  # the power of two that the subtree would hold if it were full
    FP64: tl.constexpr,
) -> tl.tensor:
    """The sum of ``COUNT`` leaves. The recursion is unrolled when the kernel is compiled."""
    HALF: tl.constexpr = ROOM // 2
    if COUNT == 1:
        total = _to_fp32(tl.load(leaf_ptr, mask=mask, other=0.0))
        if FP64:
            total = total.to(tl.float64)
    elif COUNT <= HALF:  # unpaired, so it moves up unchanged
        total = _subtree(leaf_ptr, stride, mask, COUNT, HALF, FP64)
    else:
        left = _subtree(leaf_ptr, stride, mask, HALF, HALF, FP64)
        total = left + _subtree(leaf_ptr + HALF * stride, stride, mask, COUNT - HALF, HALF, FP64)
        if not FP64:
            total = _to_fp32(round_to(total, tl.bfloat16))
    return total


@triton.jit
def _round_to_odd(value: tl.tensor) -> tl.tensor:
    """fp64 to fp32 in such a way that rounding again to 16 bits equals rounding once."""
    nearest = value.to(tl.float32)
    back = nearest.to(tl.float64)
    cut = nearest.to(tl.int32, bitcast=True) - (tl.abs(back) > tl.abs(value)).to(tl.int32)
    return (cut | (back != value).to(tl.int32)).to(tl.float32, bitcast=True)


@triton.jit
def fold_kernel(
    leaves_ptr: tl.tensor,  # [C, T, D]
    out_ptr: tl.tensor,  # [T, D]
    leaf_stride: tl.tensor,
    token_stride: tl.tensor,
    D: tl.tensor,
    C: tl.constexpr,
    ROOM: tl.constexpr,
    FP64: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """Fold one block of columns of one token: v3 if ``FP64``, otherwise v1."""
    program, blocks = tl.program_id(0).to(tl.int64), tl.cdiv(D, BLOCK)
    token, columns = program // blocks, program % blocks * BLOCK + tl.arange(0, BLOCK)
    first_ptr = leaves_ptr + token * token_stride + columns
    total = _subtree(first_ptr, tl.cast(leaf_stride, tl.int64), columns < D, C, ROOM, FP64)
    dtype: tl.constexpr = out_ptr.dtype.element_ty
    if FP64:
        total = total.to(tl.float32) if dtype == tl.float32 else _round_to_odd(total)
    tl.store(out_ptr + token * D + columns, round_to(total, dtype), mask=columns < D)


def empty_sum(leaves: Tensor, version: str) -> Tensor:
    return leaves.new_empty(leaves.shape[1:])


def forward(leaves: Tensor, version: str) -> Tensor:
    """Fold ``[C, T, D]`` to ``[T, D]``, with the bits of ``moe_ref.fold``."""
    (contributors, num_tokens, width), out = leaves.shape, empty_sum(leaves, version)
    if out.numel():
        leaves = leaves if leaves.stride(2) == 1 else leaves.contiguous()
        block = min(1024, power_of_two(width))
        launch(
            fold_kernel,
            (num_tokens * ceil_div(width, block),),
            leaves,
            out,
            leaves.stride(0),
            leaves.stride(1),
            width,
            C=contributors,
            ROOM=power_of_two(contributors),
            FP64=version == "v3",
            BLOCK=block,
        )
    return out
