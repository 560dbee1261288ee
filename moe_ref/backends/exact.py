"""Exact mode's stages. Each gives a token the same bits whatever else is in the batch."""

from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

from moe_ref._tensors import compute_dtype, empty_if_out_of_range
from moe_ref.backends.choice import choose_backend
from moe_ref.config import Exact, MoEConfig
from moe_ref.fold import FOLD_DTYPES, fold
from moe_ref.grouped.loop import loop_matmul
from moe_ref.invariant import InvariantLinear, in_tiles, order_free_matmul
from moe_ref.reorder import permute, plan, unpermute
from moe_ref.weights import ExpertWeights


def check_exact(exact: Exact, config: MoEConfig, backend: str) -> None:
    """Refuse whatever would let one token's result depend on another."""
    if config.num_experts % exact.contributors:
        raise ValueError(
            f"contributors must divide num_experts={config.num_experts}, got {exact.contributors}"
        )
    if config.capacity_factor is not None:
        raise ValueError(
            "exact mode needs capacity_factor=None, since a drop depends on the other tokens, "
            f"got {config.capacity_factor}"
        )
    if config.router.selection != "top_k":
        raise ValueError(
            "exact mode needs selection='top_k', since an expert's choice depends on the other "
            f"tokens, got {config.router.selection!r}"
        )
    if backend not in ("auto", "triton", "reference"):
        raise ValueError(
            "exact mode needs backend 'auto', 'triton' or 'reference', since the library may "
            f"tile a matmul by its number of rows, got {backend!r}"
        )


def exact_backend(backend: str, device: torch.device, dtype: torch.dtype) -> str:
    """``"triton"`` or ``"reference"``: the two whose order of summation is in our hands."""
    return "triton" if choose_backend(backend, device, dtype) == "triton" else "reference"


def exact_dtype(x: Tensor, exact: Exact) -> torch.dtype:
    """The dtype of the leaves: that of ``x``, or autocast's."""
    dtype = compute_dtype(x)
    if dtype not in FOLD_DTYPES[exact.fold]:
        takes = "; ".join(f"{name!r} takes {list(kinds)}" for name, kinds in FOLD_DTYPES.items())
        raise TypeError(
            f"x must have a dtype that fold={exact.fold!r} takes ({takes}), got {dtype}"
        )
    return dtype


def exact_linear(
    x: Tensor, weight: Tensor, backend: str = "auto", out_dtype: torch.dtype | None = None
) -> Tensor:
    """``x @ weight.T`` for ``[T, D]`` and ``[N, D]`` of one dtype."""
    if exact_backend(backend, x.device, x.dtype) == "triton":
        from moe_ref.kernels.dense import fixed_tile_matmul

        return InvariantLinear.apply(x, weight, out_dtype or x.dtype, fixed_tile_matmul)
    return InvariantLinear.apply(x, weight, out_dtype or x.dtype, order_free_matmul)


def expert_leaves(
    x: Tensor,
    expert_ids: Tensor,
    weights: Tensor,
    experts: ExpertWeights,
    contributors: int,
    backend: str,
) -> Tensor:
    """``[C, T, D]``: for each slice of the experts, the sum of a token's weighted slots there."""
    if exact_backend(backend, x.device, x.dtype) == "triton":
        from moe_ref.kernels.ops import run_kernels

        return run_kernels(x, expert_ids, weights, experts, contributors)

    num_experts = experts.num_experts
    ids_TK = empty_if_out_of_range(expert_ids, num_experts)
    layout = plan(ids_TK, num_experts)
    linear = partial(exact_linear, backend="reference")
    matmul = partial(loop_matmul, group_sizes=layout.group_sizes, linear=linear)
    tiled = partial(in_tiles, experts.activate)
    rows_RD = experts._replace(activation=tiled).run(permute(x, layout), matmul)

    leaves = []
    for contributor in range(contributors):
        elsewhere_TK = ids_TK // (num_experts // contributors) != contributor
        row_of_slot = layout.row_of_slot.masked_fill(elsewhere_TK, len(rows_RD))
        own_slots = replace(layout, row_of_slot=row_of_slot, _trusted=True)
        leaves.append(unpermute(rows_RD, own_slots, weights))
    return torch.stack(leaves)


def fold_leaves(leaves: Tensor, version: str, backend: str = "auto") -> Tensor:
    """Fold ``[C, T, D]``. Both backends give the same bits; the kernel reads each leaf once."""
    if exact_backend(backend, leaves.device, leaves.dtype) == "triton":
        from moe_ref.kernels.fold import fused_fold

        return fused_fold(leaves, version)
    return fold(leaves, version)
