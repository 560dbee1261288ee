"""Sorting slots by expert, and back. ``permutation`` offers the same to users, with checks."""

from dataclasses import InitVar, dataclass
from typing import Any

import torch
from torch import Tensor

from moe_ref._tensors import (
    at_least_fp32,
    check_sizes,
    check_tensor,
    empty_if_out_of_range,
    values_are_readable,
)


@dataclass(frozen=True, eq=False)
class Plan:
    """Which of R sorted rows holds each slot. Build one with :func:`plan`.

    Slot ``k`` of token ``t`` has the number ``t * K + k``. In both maps, an index one past the
    end means "none". A plan made or edited by hand is checked, which is a host sync on a GPU.

    Attributes:
        row_of_slot: ``[T, K]``; R for an empty slot.
        slot_of_row: ``[R]``; ``T * K`` for a padding row.
        counts: ``[E]``, the slots of each expert.
        group_sizes: ``[E]``, the rows of each expert: ``counts`` rounded up to the alignment.
    """

    row_of_slot: Tensor
    slot_of_row: Tensor
    counts: Tensor
    group_sizes: Tensor
    _trusted: InitVar[bool] = False

    def __post_init__(self, _trusted: bool) -> None:
        if not _trusted:
            _check_layout(self)


def plan(expert_ids: Tensor, num_experts: int, alignment: int = 1) -> Plan:
    """Lay the slots out by expert, in token order. Pad each group to ``alignment`` rows."""
    ids = empty_if_out_of_range(expert_ids, num_experts).flatten()
    num_slots, device = ids.shape[0], ids.device
    num_rows = (num_slots + num_experts * (alignment - 1)) // alignment * alignment

    sorted_ids, slots = ids.sort(stable=True)  # empty slots have id E, so they come last
    first = torch.searchsorted(sorted_ids, torch.arange(num_experts + 1, device=device))
    counts = first[1:] - first[:-1]
    group_sizes = (counts + alignment - 1) // alignment * alignment

    # A slot's row is its place in the sort, plus the padding of all the groups before it.
    padding_before = torch.cat([counts.new_zeros(1), (group_sizes - counts).cumsum(0)])
    rows = torch.arange(num_slots, device=device) + padding_before[sorted_ids]
    rows = rows.masked_fill(sorted_ids == num_experts, num_rows)

    row_of_slot = torch.empty_like(rows).scatter(0, slots, rows)
    slot_of_row = rows.new_full((num_rows + 1,), num_slots).scatter(0, rows, slots)[:-1]
    return Plan(row_of_slot.view(expert_ids.shape), slot_of_row, counts, group_sizes, _trusted=True)


def permute(x: Tensor, plan: Plan) -> Tensor:
    """Copy each token to its rows: from ``[T, D]`` to ``[R, D]``."""
    top_k = plan.row_of_slot.shape[1]
    return _Gather.apply(x, plan.slot_of_row // max(top_k, 1), plan.row_of_slot)


def permute_slots(values: Tensor, plan: Plan) -> Tensor:
    """Move each slot's value to its row: from ``[T, K]`` to ``[R]``."""
    readers = plan.row_of_slot.reshape(-1, 1)
    return _Gather.apply(values.reshape(-1, 1), plan.slot_of_row, readers)[:, 0]


def unpermute(rows: Tensor, plan: Plan, weights: Tensor | None = None) -> Tensor:
    """Bring the rows back to their tokens: ``y[t] = sum_k weights[t, k] * row``."""
    slots_TKD = _Gather.apply(rows, plan.row_of_slot, plan.slot_of_row[:, None])
    if weights is not None:
        weights = weights.masked_fill(plan.row_of_slot == rows.shape[0], 0)
    return _sum_slots(slots_TKD, weights)


class _Gather(torch.autograd.Function):
    """``x[source]``, with a backward pass that is a gather too.

    Autograd's own backward would scatter-add, which a GPU does in a different order each run.
    ``readers[i]`` lists the outputs that read ``x[i]``, so their gradients add in a fixed order.
    """

    @staticmethod
    def forward(x: Tensor, source: Tensor, readers: Tensor) -> Tensor:
        return _take(x, source)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Tensor, ...], output: Tensor) -> None:
        _, _, readers = inputs
        ctx.save_for_backward(readers)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        (readers,) = ctx.saved_tensors
        return _sum_slots(_take(grad.flatten(0, -2), readers)), None, None


def _take(x: Tensor, index: Tensor) -> Tensor:
    """``x[index]``, where one past the end gives zeros."""
    if x.shape[0] == 0:
        return x.new_zeros(*index.shape, x.shape[1])
    taken = torch.embedding(x, index.clamp(max=x.shape[0] - 1))
    # Not in place: compiled by PyTorch 2.11, a Function that ends in place loses its gradient.
    return taken.where((index != x.shape[0])[..., None], x.new_zeros(()))


def _sum_slots(slots_TKD: Tensor, weights_TK: Tensor | None = None) -> Tensor:
    """The weighted sum over K, in slot order, in fp32, rounded once."""
    total_TD = at_least_fp32(slots_TKD.new_zeros(slots_TKD.shape[0], slots_TKD.shape[2]))
    for k, slot_TD in enumerate(slots_TKD.unbind(dim=1)):
        if weights_TK is not None:
            slot_TD = slot_TD * weights_TK[:, k, None].to(total_TD.dtype)
        total_TD = total_TD + slot_TD
    return total_TD.to(slots_TKD.dtype)


def _check_layout(plan: Plan) -> None:
    """Raise unless the two maps undo each other and each group's slots lead its rows."""
    check_tensor("row_of_slot", plan.row_of_slot, ("T", "K"), (torch.int64,))
    rows, slots, counts, sizes = plan.row_of_slot, plan.slot_of_row, plan.counts, plan.group_sizes
    check_tensor("slot_of_row", slots, ("R",), (torch.int64,), rows.device)
    check_tensor("counts", counts, ("E",), (torch.int64,), rows.device)
    check_tensor("group_sizes", sizes, counts.shape, (torch.int64,), rows.device)
    if not values_are_readable(rows):
        return
    check_sizes("group_sizes", sizes, len(slots), exact=False)
    by_slot = {(s, r) for s, r in enumerate(rows.flatten().tolist()) if r != len(slots)}
    by_row = {(s, r) for r, s in enumerate(slots.tolist()) if s != rows.numel()}
    if by_slot != by_row:
        slot, row = min(by_slot ^ by_row)
        raise ValueError(
            f"row_of_slot and slot_of_row must undo each other, got slot {slot} paired with "
            f"row {row} in only one of them"
        )
    groups = zip((sizes.cumsum(0) - sizes).tolist(), counts.tolist(), strict=True)
    filled = {start + i for start, count in groups for i in range(min(count, len(slots)))}
    if ((counts < 0) | (counts > sizes)).any() or filled != {row for _, row in by_row}:
        raise ValueError(
            f"counts must be the filled rows at the start of each of the groups "
            f"{sizes.tolist()}, got {counts.tolist()}"
        )
