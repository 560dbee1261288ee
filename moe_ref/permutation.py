"""Local reordering: from token order to one group of rows per expert, and back."""

from typing import overload

import torch
from torch import Tensor

import moe_ref.reorder as reorder
from moe_ref._checks import check_int, check_type
from moe_ref._tensors import (
    FLOATS,
    INTEGERS,
    check_expert_ids,
    check_sizes,
    check_tensor,
    values_are_readable,
)
from moe_ref.reorder import Plan

__all__ = ["Plan", "permute", "plan", "sort_chunks", "unpermute"]


def plan(expert_ids: Tensor, num_experts: int, alignment: int = 1) -> Plan:
    """Lay the slots of ``expert_ids`` (``[T, K]``) out by expert, keeping token order.

    Each group is padded to a multiple of ``alignment`` rows. R is the most that any routing
    could need, so no shape depends on the ids and the host never waits for a GPU. For that
    reason only ids on the CPU are checked; elsewhere one out of range counts as empty.
    """
    check_tensor("expert_ids", expert_ids, ("T", "K"), INTEGERS)
    check_int("num_experts", num_experts, minimum=1)
    check_int("alignment", alignment, minimum=1)
    if expert_ids.device.type == "cpu":
        check_expert_ids(expert_ids, num_experts)
    return reorder.plan(expert_ids, num_experts, alignment)


@overload
def permute(x: Tensor, plan: Plan, weights: None = None) -> Tensor: ...
@overload
def permute(x: Tensor, plan: Plan, weights: Tensor) -> tuple[Tensor, Tensor]: ...
def permute(x: Tensor, plan: Plan, weights: Tensor | None = None) -> Tensor | tuple[Tensor, Tensor]:
    """Copy each token of ``x`` (``[T, D]``) to its rows, ``[R, D]``. Padding rows are zero.

    Given ``weights`` (``[T, K]``), also return them in row order, ``[R]``. They are moved and
    not applied: multiply by them once, here or in :func:`unpermute`.
    """
    _check_plan(plan, weights)
    num_tokens = plan.row_of_slot.shape[0]
    check_tensor("x", x, (num_tokens, "D"), (*FLOATS, *INTEGERS, torch.bool), plan.counts.device)
    rows = reorder.permute(x, plan)
    return rows if weights is None else (rows, reorder.permute_slots(weights, plan))


def unpermute(rows: Tensor, plan: Plan, weights: Tensor | None = None) -> Tensor:
    """Bring ``rows`` (``[R, D]``) back to their tokens: ``y[t] = sum_k weights[t, k] * row``.

    The sum runs in slot order in fp32 and is rounded once. Padding rows are never read.
    """
    _check_plan(plan, weights)
    check_tensor("rows", rows, (plan.slot_of_row.shape[0], "D"), FLOATS, plan.row_of_slot.device)
    return reorder.unpermute(rows, plan, weights)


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


def _check_plan(plan: Plan, weights: Tensor | None) -> None:
    check_type("plan", plan, Plan)
    if weights is not None:
        check_tensor("weights", weights, plan.row_of_slot.shape, FLOATS, plan.row_of_slot.device)
