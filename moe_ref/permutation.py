"""Local reordering: from token order to one group of rows per expert, and back."""

from dataclasses import InitVar, dataclass
from typing import Any, overload

import torch
from torch import Tensor

from moe_ref._checks import check_int, check_type
from moe_ref._tensors import (
    FLOATS,
    INTEGERS,
    at_least_fp32,
    check_expert_ids,
    check_sizes,
    check_tensor,
    empty_if_out_of_range,
    values_are_readable,
)

__all__ = ["Plan", "permute", "plan", "sort_chunks", "unpermute"]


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
    """Sort the slots of ``expert_ids`` (``[T, K]``) by expert, and record the row of each slot.

    Within an expert's group, the slots stay in token order. Each group is padded to a multiple of
    ``alignment`` rows. The number of rows, R, is large enough for any routing, so no shape
    depends on the ids and the CPU never waits for the GPU.

    For the same reason, the ids are checked only if they are on the CPU. On other devices, an id
    that is out of range counts as an empty slot.
    """
    check_tensor("expert_ids", expert_ids, ("T", "K"), INTEGERS)
    check_int("num_experts", num_experts, minimum=1)
    check_int("alignment", alignment, minimum=1)
    if expert_ids.device.type == "cpu":
        check_expert_ids(expert_ids, num_experts)
    return make_plan(expert_ids, num_experts, alignment)


def make_plan(expert_ids: Tensor, num_experts: int, alignment: int = 1) -> Plan:
    """Sort the slots by expert, and record which row each slot goes to.

    Within an expert's group, the slots stay in token order. Each group is padded to a multiple of
    ``alignment`` rows.
    """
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


@overload
def permute(x: Tensor, plan: Plan, weights: None = None) -> Tensor: ...
@overload
def permute(x: Tensor, plan: Plan, weights: Tensor) -> tuple[Tensor, Tensor]: ...
def permute(x: Tensor, plan: Plan, weights: Tensor | None = None) -> Tensor | tuple[Tensor, Tensor]:
    """Copy each token of ``x`` (``[T, D]``) to its rows, ``[R, D]``. Padding rows are zero.

    Given ``weights`` (``[T, K]``), also return them in row order, ``[R]``. The rows are not
    multiplied by them. Either do that yourself, or pass the weights to :func:`unpermute`.
    """
    _check_plan(plan, weights)
    num_tokens, top_k = plan.row_of_slot.shape
    check_tensor("x", x, (num_tokens, "D"), (*FLOATS, *INTEGERS, torch.bool), plan.counts.device)
    rows = _Gather.apply(x, plan.slot_of_row // max(top_k, 1), plan.row_of_slot)
    if weights is None:
        return rows
    readers = plan.row_of_slot.reshape(-1, 1)
    return rows, _Gather.apply(weights.reshape(-1, 1), plan.slot_of_row, readers)[:, 0]


def unpermute(rows: Tensor, plan: Plan, weights: Tensor | None = None) -> Tensor:
    """Bring ``rows`` (``[R, D]``) back to their tokens: ``y[t] = sum_k weights[t, k] * row``.

    The sum runs in slot order in fp32 and is rounded once. Padding rows are never read.
    """
    _check_plan(plan, weights)
    check_tensor("rows", rows, (plan.slot_of_row.shape[0], "D"), FLOATS, plan.row_of_slot.device)
    slots_TKD = _Gather.apply(rows, plan.row_of_slot, plan.slot_of_row[:, None])
    if weights is not None:
        weights = weights.masked_fill(plan.row_of_slot == rows.shape[0], 0)
    return _sum_slots(slots_TKD, weights)


def sort_chunks(
    rows: Tensor, chunk_sizes: Tensor, order: Tensor, *, validate: bool = True
) -> Tensor:
    """Cut ``rows`` (``[R, ...]``) into chunks and put chunk ``order[i]`` in place ``i``.

    After an all-to-all this turns (rank, expert) order into (expert, rank) order. To undo it,
    pass ``chunk_sizes[order]`` and ``order.argsort()``. The checks on sizes and order are a
    host sync on a GPU; ``validate=False`` skips them.
    """
    check_tensor("rows", rows, None)
    if rows.ndim == 0:
        raise ValueError("rows must have shape [R, ...], got []")
    check_tensor("chunk_sizes", chunk_sizes, ("N",), INTEGERS, rows.device)
    check_tensor("order", order, chunk_sizes.shape, INTEGERS, rows.device)
    sizes, order = chunk_sizes.long(), order.long()
    if validate and values_are_readable(rows):
        check_sizes("chunk_sizes", sizes, rows.shape[0], exact=True)
        if sorted(order.tolist()) != list(range(len(order))):
            raise ValueError(f"order must hold 0..{len(order) - 1} once each, got {order.tolist()}")
    shift = sizes.cumsum(0)[order] - sizes[order].cumsum(0)  # old end minus new end
    shift_R = shift.repeat_interleave(sizes[order], output_size=rows.shape[0])
    return rows.index_select(0, torch.arange(rows.shape[0], device=rows.device) + shift_R)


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


def _check_plan(plan: Plan, weights: Tensor | None) -> None:
    check_type("plan", plan, Plan)
    if weights is not None:
        check_tensor("weights", weights, plan.row_of_slot.shape, FLOATS, plan.row_of_slot.device)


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
            "row_of_slot and slot_of_row must be inverses of each other, but only one of them "
            f"pairs slot {slot} with row {row}"
        )
    groups = zip((sizes.cumsum(0) - sizes).tolist(), counts.tolist(), strict=True)
    filled = {start + i for start, count in groups for i in range(min(count, len(slots)))}
    if ((counts < 0) | (counts > sizes)).any() or filled != {row for _, row in by_row}:
        raise ValueError(
            "counts must give each group's number of filled rows, and those rows must come first "
            f"in the group; got {counts.tolist()} for group_sizes={sizes.tolist()}"
        )
