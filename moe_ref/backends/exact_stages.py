"""Exact mode's stages. Each gives a token the same bits whatever else is in the batch.

A stage runs as a Triton kernel or in plain PyTorch, because only there do we decide the order of
every sum. ``grouped_mm`` may tile a matmul by its number of rows.
"""

from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

from moe_ref._tensors import empty_if_out_of_range
from moe_ref.backends.table import Call, choose, uses_kernels
from moe_ref.fold import fold
from moe_ref.grouped import loop_matmul
from moe_ref.invariant import InvariantLinear, in_tiles, order_free_matmul
from moe_ref.permutation import make_plan, permute, unpermute
from moe_ref.weights import ExpertWeights


def exact_linear(
    x: Tensor, weight: Tensor, backend: str = "auto", out_dtype: torch.dtype | None = None
) -> Tensor:
    """``x @ weight.T`` for ``[T, D]`` and ``[N, D]`` of one dtype."""
    if uses_kernels(backend, x.device, x.dtype):
        from moe_ref.kernels.ops import fixed_tile_matmul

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
    if choose(backend, Call.of(x, experts)) == "triton":
        from moe_ref.kernels.ops import fused_experts

        return fused_experts(x, expert_ids, weights, experts, contributors)

    num_experts = experts.num_experts
    ids_TK = empty_if_out_of_range(expert_ids, num_experts)
    plan = make_plan(ids_TK, num_experts)
    linear = partial(exact_linear, backend="reference")
    matmul = partial(loop_matmul, group_sizes=plan.group_sizes, linear=linear)
    tiled = partial(in_tiles, experts.activate)
    rows_RD = experts._replace(activation=tiled).run(permute(x, plan), matmul)

    leaves = []
    for contributor in range(contributors):
        elsewhere_TK = ids_TK // (num_experts // contributors) != contributor
        row_of_slot = plan.row_of_slot.masked_fill(elsewhere_TK, len(rows_RD))
        own_slots = replace(plan, row_of_slot=row_of_slot, _trusted=True)
        leaves.append(unpermute(rows_RD, own_slots, weights))
    return torch.stack(leaves)


def fold_leaves(leaves: Tensor, version: str, backend: str = "auto") -> Tensor:
    """Fold ``[C, T, D]``. Both backends give the same bits; the kernel reads each leaf once."""
    if uses_kernels(backend, leaves.device, leaves.dtype):
        from moe_ref.kernels.ops import FusedFold

        return FusedFold.apply(leaves, version)
    return fold(leaves, version)
