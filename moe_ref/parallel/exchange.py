"""Dispatch sends tokens to the ranks that hold their experts, and combine brings the results back.

In shapes, P is the number of ranks and N the number of rows in a buffer that travels.
"""

from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable
from torch.distributed.device_mesh import DeviceMesh

from moe_ref._checks import check_choice, check_int, check_type
from moe_ref._tensors import (
    FLOATS,
    INTEGERS,
    check_expert_ids,
    check_tensor,
    empty_if_out_of_range,
)
from moe_ref.backends.exact_stages import fold_leaves
from moe_ref.fold import FOLD_DTYPES, check_partials
from moe_ref.parallel.collectives import (
    InFlight,
    all_gather,
    all_to_all,
    check_agreement,
    exchange_counts,
    expert_mesh,
)
from moe_ref.permutation import Plan, permute, unpermute

TRANSPORTS = ("all_to_all", "all_gather")


@dataclass(frozen=True, eq=False)
class SendPlan:
    """Which of T tokens go to each of P ranks, and where they sit in a send buffer of N rows.

    Attributes:
        row_PT: The buffer row of each token's copy for each rank; N if there is none.
        plan: The same mapping in the form that ``permute`` and ``unpermute`` take. Here a token
            has one slot for each rank that it goes to.
        send: The rows that go to each rank, and come back from it.
        receive: The rows that come from each rank, and go back to it.
        longest: The most tokens that any rank can have in a buffer.
    """

    row_PT: Tensor
    plan: Plan
    send: list[int]
    receive: list[int]
    longest: int


@dataclass(frozen=True, eq=False)
class Dispatch:
    """A dispatch that has started. :func:`dispatch` returns this, and :func:`combine` takes it.

    Attributes:
        send_sizes: The rows that this rank sends to each rank, padding included.
        receive_sizes: The rows that it receives from each.
        overflow: ``[T, K]``, true for the slots that ``capacity`` had no room for. They add
            nothing and get no gradient.
    """

    send_sizes: list[int]
    receive_sizes: list[int]
    overflow: Tensor
    _send_plan: SendPlan = field(repr=False)
    _group: Any = field(repr=False)
    _num_experts: int = field(repr=False)
    _sent: tuple[Tensor, Tensor] = field(repr=False)
    _arriving: list[InFlight] = field(repr=False)

    def wait(self) -> tuple[Tensor, Tensor, Tensor]:
        """Wait for the received rows, ``[N, D]``, and their ids and weights, ``[N, K]``.

        They are ready for :func:`~moe_ref.apply_experts` with this rank's experts. Id 0 is this
        rank's first expert, and a slot whose expert is on another rank is empty.
        """
        rows, weights, offset_ids = (each.wait() for each in self._arriving)
        rows, weights = _AttachReceived.apply(
            *self._sent, (rows, weights), self._send_plan, self._group
        )
        experts_here = self._num_experts // self._group.size()
        first_here = experts_here * self._group.rank()
        ids = offset_ids.long() + self._num_experts
        local_ids = empty_if_out_of_range(ids - first_here, experts_here)
        return rows, local_ids, weights.masked_fill(local_ids == experts_here, 0)


def dispatch(
    x: Tensor,
    expert_ids: Tensor,
    weights: Tensor,
    num_experts: int,
    mesh: DeviceMesh,
    *,
    transport: str = "all_to_all",
    capacity: int | None = None,
    validate: bool = True,
) -> Dispatch:
    """Start sending each token to the ranks that hold its experts, and return before it arrives.

    Without a ``capacity``, it first waits for every rank's row counts, which is a host sync.

    Rank p of P holds experts ``p * E / P`` onwards. Every rank must make the call and run
    backward, even a rank that has no tokens. If the ranks differ in a width, a dtype, an option or
    the need for gradients, all of them raise. The exception is a GPU with a ``capacity`` whose
    settings have passed this check before: it stops with a device-side assertion.

    Args:
        x: ``[T, D]``. T may differ between ranks.
        expert_ids: ``[T, K]``, among all E experts. The id E marks an empty slot.
        weights: ``[T, K]``. They travel with the token; the experts' rank applies them.
        num_experts: The number of experts, E.
        mesh: Has one dimension, or one named ``"ep"``.
        transport: ``"all_to_all"`` sends a token once to each rank that it needs.
            ``"all_gather"`` sends every token to every rank, padded to the longest batch.
        capacity: Send exactly this many rows to each rank, so that shapes are static and the
            host waits only on the first call. The earliest tokens are sent, and the others are
            reported in ``overflow``.
        validate: Check the range of the ids, which is a host sync on a GPU.
    """
    group = expert_mesh(mesh).get_group()
    check_tensor("x", x, ("T", "D"), FLOATS)
    check_tensor("expert_ids", expert_ids, (len(x), "K"), INTEGERS, x.device)
    check_tensor("weights", weights, expert_ids.shape, FLOATS, x.device)
    check_transport(num_experts, group.size(), transport, capacity)
    if validate:
        check_expert_ids(expert_ids, num_experts)

    ids_TK, num_ranks = empty_if_out_of_range(expert_ids, num_experts), group.size()
    rank_TK = ids_TK // (num_experts // num_ranks)
    travels_PT, place_PT, overflow_TK = find_places(rank_TK, num_ranks, transport, capacity)
    sizes_P = travels_PT.sum(dim=1)
    settings = _settings(x, weights, num_experts, transport, capacity)
    if capacity is None:
        send, receive, longest = exchange_counts(sizes_P, len(x), settings, group)
    else:
        check_agreement(sizes_P, settings, group)
        longest = capacity
    if capacity is not None or transport == "all_gather":  # every buffer is padded to one size
        send, receive = [longest] * num_ranks, [longest] * num_ranks
        sizes_P = torch.full_like(sizes_P, longest)
    row_PT, plan = _plan_buffer(travels_PT, place_PT, sizes_P, sum(send), ids_TK.shape[1])

    # Padding rows are zeros. Send id - E, so that they decode to the empty id E.
    payload = (x.detach(), weights.detach(), (ids_TK - num_experts).int())
    if transport == "all_gather":
        arriving = [all_gather(each, longest, group) for each in payload]
    else:
        arriving = [all_to_all(permute(each, plan), send, receive, group) for each in payload]
    send_plan = SendPlan(row_PT, plan, send, receive, max(longest, 1))
    return Dispatch(
        send[:], receive[:], overflow_TK, send_plan, group, num_experts, (x, weights), arriving
    )


def combine(
    partials: Tensor, sent: Dispatch, *, fold: str | None = None, chunk_bytes: int = 2**28
) -> Tensor:
    """Send each row's result back to its token, and add up a token's results: ``[T, D]``.

    Args:
        partials: ``[N, D]``, already weighted: one result for each received row. A token's
            results are added in rank order, in fp32. With ``fold``, pass this rank's leaves as
            ``[C / P, N, D]``. They are added only once they reach the token's rank.
        sent: What :func:`dispatch` returned.
        fold: ``"v1"`` or ``"v3"``, to add the leaves in that fixed order, as exact mode does.
        chunk_bytes: Leaves travel a few columns at a time, in buffers of at most this size.
            It must be the same on every rank, and does not change the bits.
    """
    check_type("sent", sent, Dispatch)
    send_plan, device = sent._send_plan, sent.overflow.device
    if fold is None:
        check_tensor("partials", partials, (sum(send_plan.receive), "D"), FLOATS, device)
        return unpermute(_SendBack.apply(partials, send_plan, sent._group), send_plan.plan)
    check_choice("fold", fold, FOLD_DTYPES)
    check_int("chunk_bytes", chunk_bytes, minimum=1)
    check_tensor("partials", partials, ("C / P", sum(send_plan.receive), "D"), device=device)
    check_partials("partials", partials, fold)
    return _SendBackAndFold.apply(partials, send_plan, sent._group, fold, chunk_bytes)


def find_places(
    rank_TK: Tensor, num_ranks: int, transport: str, capacity: int | None
) -> tuple[Tensor, Tensor, Tensor]:
    """Line the tokens up in one queue for each rank.

    Return which tokens are sent to each rank, ``[P, T]``; each token's place in that rank's queue,
    ``[P, T]``; and which slots are dropped because their queue is full, ``[T, K]``.
    """
    num_tokens, device = len(rank_TK), rank_TK.device
    # A token with three experts on one rank is one entry here, so it travels once.
    needs_PT = torch.zeros(num_ranks + 1, num_tokens, dtype=torch.bool, device=device)
    needs_PT = needs_PT.scatter(0, rank_TK.T, True)[:-1]  # the spare row takes the empty slots
    if transport == "all_gather":
        place_PT = torch.arange(num_tokens, device=device).expand(num_ranks, -1)
    else:
        place_PT = needs_PT.cumsum(dim=1) - 1
    if capacity is None:
        return needs_PT, place_PT, torch.zeros_like(rank_TK, dtype=torch.bool)
    too_late_TK = place_PT.T.gather(1, rank_TK.clamp(max=num_ranks - 1)) >= capacity
    return needs_PT & (place_PT < capacity), place_PT, too_late_TK & (rank_TK < num_ranks)


def _plan_buffer(
    travels_PT: Tensor, place_PT: Tensor, sizes_P: Tensor, num_rows: int, top_k: int
) -> tuple[Tensor, Plan]:
    """Put the queues back to back in a buffer, with ``sizes_P`` rows for each."""
    start_P = sizes_P.cumsum(0) - sizes_P
    row_PT = torch.where(travels_PT, start_P[:, None] + place_PT, num_rows)
    # Sorting puts a token's rows in rank order, with the unused entries last. At most K are used.
    row_of_slot = row_PT.T.sort(dim=1).values[:, :top_k].contiguous()
    slots = torch.arange(row_of_slot.numel(), device=row_PT.device)
    slot_of_row = slots.new_full((num_rows + 1,), len(slots))
    slot_of_row = slot_of_row.scatter(0, row_of_slot.flatten(), slots)[:-1]
    return row_PT, Plan(row_of_slot, slot_of_row, travels_PT.sum(dim=1), sizes_P, _trusted=True)


def check_transport(num_experts: int, num_ranks: int, transport: str, capacity: int | None) -> None:
    check_int("num_experts", num_experts, minimum=1)
    check_choice("transport", transport, TRANSPORTS)
    if capacity is not None:
        check_int("capacity", capacity, minimum=1)
    if num_experts % num_ranks:
        raise ValueError(
            f"num_experts must be a multiple of the {num_ranks} ranks that share them, "
            f"got {num_experts}"
        )


def _settings(
    x: Tensor, weights: Tensor, num_experts: int, transport: str, capacity: int | None
) -> dict[str, Any]:
    backward = torch.is_grad_enabled() and (x.requires_grad or weights.requires_grad)
    return {
        "the width and dtype of x": (x.shape[1], x.dtype),
        "the width and dtype of weights": (weights.shape[1], weights.dtype),
        "num_experts": num_experts,
        "transport": transport,
        "capacity": capacity,
        "whether x or weights needs a gradient": backward,
    }


class _AttachReceived(torch.autograd.Function):
    """Make the received rows depend, for autograd, on the tokens that were sent.

    Forward moves nothing, because :func:`dispatch` already has. Backward is a combine: it sends
    each row's gradient back to its token's rank, and adds up each token's gradients.
    """

    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        weights: Tensor,
        received: tuple[Tensor, Tensor],
        send_plan: SendPlan,
        group: Any,
    ) -> tuple[Tensor, Tensor]:
        ctx.send_plan, ctx.group = send_plan, group
        return received[0].detach(), received[1].detach()

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        send_plan = ctx.send_plan
        returning = [
            all_to_all(grad, send_plan.receive, send_plan.send, ctx.group) for grad in grads
        ]
        grad_x, grad_weights = (unpermute(each.wait(), send_plan.plan) for each in returning)
        return grad_x, grad_weights, None, None, None


class _SendBack(torch.autograd.Function):
    """Send results to their tokens' ranks. Backward is the same all-to-all with sizes swapped."""

    @staticmethod
    def forward(ctx: Any, partials: Tensor, send_plan: SendPlan, group: Any) -> Tensor:
        ctx.send_plan, ctx.group = send_plan, group
        return all_to_all(partials, send_plan.receive, send_plan.send, group).wait()

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        return (
            all_to_all(grad, ctx.send_plan.send, ctx.send_plan.receive, ctx.group).wait(),
            None,
            None,
        )


class _SendBackAndFold(torch.autograd.Function):
    """Exact mode's combine: send the leaves back, order them by contributor, and then fold them."""

    @staticmethod
    def forward(
        ctx: Any, leaves: Tensor, send_plan: SendPlan, group: Any, fold: str, chunk_bytes: int
    ) -> Tensor:
        ctx.send_plan, ctx.group, ctx.shape = send_plan, group, leaves.shape
        column_bytes = send_plan.longest * group.size() * len(leaves) * leaves.element_size()
        sums = []
        for chunk in leaves.split(max(1, chunk_bytes // column_bytes), dim=2):
            back = all_to_all(
                chunk.transpose(0, 1), send_plan.receive, send_plan.send, group
            ).wait()
            # A rank that a token did not visit contributes +0, as it would have computed.
            back = torch.cat([back, back.new_zeros(1, *back.shape[1:])])
            leaves_TCD = back[send_plan.row_PT.T].flatten(1, 2)  # P ranks of C / P leaves each
            sums.append(fold_leaves(leaves_TCD.transpose(0, 1), fold))
        return torch.cat(sums, dim=1)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        # All of a token's leaves get the same gradient, so one copy travels.
        send_plan = ctx.send_plan
        rows = all_to_all(
            permute(grad, send_plan.plan), send_plan.send, send_plan.receive, ctx.group
        ).wait()
        return rows.expand(ctx.shape), None, None, None, None
