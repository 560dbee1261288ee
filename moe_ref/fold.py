"""The canonical folds: sums with a fixed order of additions and fixed points of rounding.

The bits that a version gives never change. A sum with other bits would be a new version.
"""

from typing import Any

import torch
from torch import Tensor

from moe_ref._tensors import check_tensor

__all__ = ["canonical_moe_fold_fp64_v3", "canonical_moe_fold_v1"]

FOLD_DTYPES = {"v1": (torch.bfloat16,), "v3": (torch.bfloat16, torch.float16, torch.float32)}
# The fp64 copy of the leaves is made this many elements at a time (32 MiB).
CHUNK_ELEMENTS = 2**22


def canonical_moe_fold_v1(partials: Tensor) -> Tensor:
    """Sum ``partials`` (``[C, ...]``, bf16) over C as a tree, rounding to bf16 at every node.

    Each level adds adjacent pairs, and an unpaired last entry moves up unchanged. The bits are
    the same under ``torch.compile``. Backward gives each contributor the incoming gradient.
    """
    check_partials("partials", partials, "v1")
    return fold(partials, "v1")


def canonical_moe_fold_fp64_v3(partials: Tensor) -> Tensor:
    """Sum ``partials`` (``[C, ...]``; bf16, fp16 or fp32) over C in fp64, and round once.

    The order of the additions is that of :func:`canonical_moe_fold_v1`.
    """
    check_partials("partials", partials, "v3")
    return fold(partials, "v3")


def add_pairs(partials: Tensor) -> Tensor:
    """Add adjacent pairs, level by level. Each ``+`` rounds to the dtype of ``partials``."""
    level = list(partials.unbind())
    while len(level) > 1:
        unpaired = level[-1:] if len(level) % 2 else []
        level = [level[i] + level[i + 1] for i in range(0, len(level) - 1, 2)] + unpaired
    return level[0]


def round_once(total: Tensor, dtype: torch.dtype) -> Tensor:
    """Round fp64 to ``dtype``. PyTorch's own cast to 16 bits goes through fp32 and rounds twice."""
    nearest = total.float()
    if dtype == torch.float32:
        return nearest
    # Round to odd: cut towards zero, and set the last bit if anything was cut. The second
    # rounding can then no longer mistake a value beside a tie for the tie itself.
    cut = nearest.view(torch.int32) - (nearest.double().abs() > total.abs()).int()
    return (cut | (nearest.double() != total).int()).view(torch.float32).to(dtype)


def _fold(partials: Tensor, version: str) -> Tensor:
    if version == "v1":
        return add_pairs(partials).clone(memory_format=torch.contiguous_format)
    chunks = partials[..., None].flatten(1).split(max(1, CHUNK_ELEMENTS // len(partials)), dim=1)
    sums = [round_once(add_pairs(chunk.double()), partials.dtype) for chunk in chunks]
    return torch.cat(sums).view(partials.shape[1:])


# torch.compile would keep the sums in fp32 and skip the roundings, so hide them in a custom op.
_opaque_fold = torch.library.custom_op("moe_ref::fold", _fold, mutates_args=())
_opaque_fold.register_fake(lambda partials, version: partials.new_empty(partials.shape[1:]))


class _Fold(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, partials: Tensor, version: str) -> Tensor:
        ctx.shape = partials.shape
        return (_opaque_fold if torch.compiler.is_compiling() else _fold)(partials, version)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return grad.expand(ctx.shape), None


def fold(partials: Tensor, version: str) -> Tensor:
    """Run the fold ``"v1"`` or ``"v3"`` on partials that are already checked."""
    return _Fold.apply(partials, version)


def check_partials(name: str, partials: Tensor, version: str) -> None:
    check_tensor(f"{name} of fold {version}", partials, None, FOLD_DTYPES[version])
    if partials.ndim == 0 or partials.shape[0] == 0:
        raise ValueError(f"{name} must have shape [C, ...] with C >= 1, got {list(partials.shape)}")
