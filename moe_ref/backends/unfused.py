"""The expert block in plain PyTorch: the backends ``reference``, ``grouped_mm`` and ``cpu``."""

from functools import partial

from torch import Tensor

from moe_ref._tensors import at_least_fp32, compute_dtype
from moe_ref.grouped import matmul_for
from moe_ref.permutation import make_plan, permute, unpermute
from moe_ref.weights.expert_weights import ExpertWeights, one_expert


def unfused_experts(
    x: Tensor, expert_ids: Tensor, weights: Tensor, experts: ExpertWeights, grouped_mm: bool = False
) -> Tensor:
    """The expert block in its four stages: plan, permute, grouped MLP, unpermute."""
    plan = make_plan(expert_ids, experts.num_experts)
    rows_RD = permute(x.to(compute_dtype(x)), plan)
    rows_RD = experts.run(rows_RD, matmul_for(plan.group_sizes, grouped_mm))
    return unpermute(rows_RD, plan, weights).to(x.dtype)


grouped_mm_experts = partial(unfused_experts, grouped_mm=True)


def cpu_experts(x: Tensor, expert_ids: Tensor, weights: Tensor, experts: ExpertWeights) -> Tensor:
    """Inference on a CPU, with the arithmetic of ``unfused_experts`` and less memory traffic.

    That function runs each stage over all the rows, and so through main memory. Here an expert's
    rows go through both projections while they are still in the cache.
    """
    tokens = x.to(compute_dtype(x))
    total = at_least_fp32(tokens.new_zeros(x.shape))
    add_slots = _add_in_turn if len(x) == 1 else _add_sorted
    add_slots(total, tokens, expert_ids, weights.to(total.dtype), experts)
    return total.to(tokens.dtype).to(x.dtype)


def _add_in_turn(
    total: Tensor, x: Tensor, ids: Tensor, weights: Tensor, experts: ExpertWeights
) -> None:
    """For one token, sorting its K slots would take a quarter of the time."""
    for e, weight in zip(ids.tolist()[0], weights.unbind(dim=1), strict=True):
        if 0 <= e < experts.num_experts:
            total += experts.run(x, one_expert(e)) * weight


def _add_sorted(
    total: Tensor, x: Tensor, ids: Tensor, weights: Tensor, experts: ExpertWeights
) -> None:
    plan = make_plan(ids, experts.num_experts)
    num_rows, tokens = len(plan.slot_of_row), plan.slot_of_row // ids.shape[1]
    rows, start = x.new_empty(num_rows + 1, x.shape[1]), 0
    rows[num_rows] = 0  # An empty slot reads this row.
    for e, count in enumerate(plan.counts.tolist()):
        if count:
            group = slice(start, start := start + count)
            rows[group] = experts.run(x.index_select(0, tokens[group]), one_expert(e))

    # The sum of `unpermute`, without its [T, K, D] copy, which would take three times as long.
    weights = weights.masked_fill(plan.row_of_slot == num_rows, 0)
    for row_T, weight_T in zip(plan.row_of_slot.T, weights.T, strict=True):
        total += at_least_fp32(rows.index_select(0, row_T)).mul_(weight_T[:, None])
