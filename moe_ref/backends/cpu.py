"""Inference on a CPU: the arithmetic of the reference backend, with less memory traffic.

The reference runs each stage over all the rows, and so through main memory. Here an expert's
rows go through both projections while they are still in the cache.
"""

from torch import Tensor

from moe_ref._tensors import at_least_fp32
from moe_ref.reorder import plan
from moe_ref.weights.record import ExpertWeights, one_expert


def cpu_experts(x: Tensor, expert_ids: Tensor, weights: Tensor, experts: ExpertWeights) -> Tensor:
    total = at_least_fp32(x.new_zeros(x.shape))
    add_slots = _add_in_turn if len(x) == 1 else _add_sorted
    add_slots(total, x, expert_ids, weights.to(total.dtype), experts)
    return total.to(x.dtype)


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
    layout = plan(ids, experts.num_experts)
    num_rows, tokens = len(layout.slot_of_row), layout.slot_of_row // ids.shape[1]
    rows, start = x.new_empty(num_rows + 1, x.shape[1]), 0
    rows[num_rows] = 0  # what an empty slot reads
    for e, count in enumerate(layout.counts.tolist()):
        if count:
            group = slice(start, start := start + count)
            rows[group] = experts.run(x.index_select(0, tokens[group]), one_expert(e))

    # The sum of `unpermute`, without its [T, K, D] copy, which would take three times as long.
    weights = weights.masked_fill(layout.row_of_slot == num_rows, 0)
    for row_T, weight_T in zip(layout.row_of_slot.T, weights.T, strict=True):
        total += at_least_fp32(rows.index_select(0, row_T)).mul_(weight_T[:, None])
