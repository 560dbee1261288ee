"""Dispatch sends tokens to the ranks that hold their experts; combine brings the results back."""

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
from moe_ref.backends.exact import fold_leaves
from moe_ref.fold import FOLD_DTYPES, check_partials
from moe_ref.parallel.collectives import InFlight, all_gather, all_to_all, expert_mesh
from moe_ref.parallel.handshake import check_agreement, exchange_counts
from moe_ref.parallel.send_plan import TRANSPORTS, SendPlan, find_places, lay_out
from moe_ref.reorder import permute, unpermute


@dataclass(frozen=True, eq=False)
class Dispatch:
    """Tokens on their way. :func:`dispatch` returns this, and :func:`combine` takes it.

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
        """Return the rows that came, ``[N, D]``, with their ids and weights, ``[N, K]``.

        They are ready for :func:`~moe_ref.apply_experts` with this rank's experts: ids count
        from its first expert, and the slots of other ranks are empty.
        """
        rows, weights, offset_ids = (each.wait() for each in self._arriving)
        rows, weights = _Arrive.apply(*self._sent, (rows, weights), self._send_plan, self._group)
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

    Rank p of P holds experts ``p * E / P`` onwards. Every rank must make the call, with no
    tokens if it has none, and likewise run backward. Ranks that differ in a width, a dtype, an
    option or the need for gradients raise. With a capacity, a GPU that has sent the same settings
    before stops with a device-side assertion instead.

    Args:
        x: ``[T, D]``. T may differ between ranks.
        expert_ids: ``[T, K]``, among all E experts. The id E marks an empty slot.
        weights: ``[T, K]``. They travel with the token; the experts' rank applies them.
        num_experts: The number of experts, E.
        mesh: Has one dimension, or one named ``"ep"``.
        transport: ``"all_to_all"`` sends a token once to each rank that it needs.
            ``"all_gather"`` sends every token to every rank, padded to the longest batch.
        capacity: Send exactly this many rows to each rank, so that shapes are static and the
            host waits only on the first call. Later tokens overflow.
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
    row_PT, plan = lay_out(travels_PT, place_PT, sizes_P, sum(send), ids_TK.shape[1])

    # Padding rows are zeros, so ids travel less E: a zero then stands for the empty id.
    cargo = (x.detach(), weights.detach(), (ids_TK - num_experts).int())
    if transport == "all_gather":
        arriving = [all_gather(each, longest, group) for each in cargo]
    else:
        arriving = [all_to_all(permute(each, plan), send, receive, group) for each in cargo]
    send_plan = SendPlan(row_PT, plan, send, receive, max(longest, 1))
    return Dispatch(
        send[:], receive[:], overflow_TK, send_plan, group, num_experts, (x, weights), arriving
    )


def combine(
    partials: Tensor, sent: Dispatch, *, fold: str | None = None, chunk_bytes: int = 2**28
) -> Tensor:
    """Send each row's result back to its token, and add up a token's results: ``[T, D]``.

    Args:
        partials: ``[N, D]``, already weighted: one result for each row that ``sent`` brought.
            They are added in rank order, in fp32. With ``fold``, ``[C / P, N, D]``: this
            rank's leaves, which travel unfolded.
        sent: What :func:`dispatch` returned.
        fold: ``"v1"`` or ``"v3"``, to add the leaves in that fixed order, as exact mode does.
        chunk_bytes: Leaves travel a few columns at a time, in buffers of at most this size.
            It must be the same on every rank, and does not change the bits.
    """
    check_type("sent", sent, Dispatch)
    send_plan, device = sent._send_plan, sent.overflow.device
    if fold is None:
        check_tensor("partials", partials, (sum(send_plan.receive), "D"), FLOATS, device)
        return unpermute(_Return.apply(partials, send_plan, sent._group), send_plan.plan)
    check_choice("fold", fold, FOLD_DTYPES)
    check_int("chunk_bytes", chunk_bytes, minimum=1)
    check_tensor("partials", partials, ("C / P", sum(send_plan.receive), "D"), device=device)
    check_partials("partials", partials, fold)
    return _ReturnAndFold.apply(partials, send_plan, sent._group, fold, chunk_bytes)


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


class _Arrive(torch.autograd.Function):
    """Ties the rows that came to the tokens that left. Backward of a dispatch is a combine."""

    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        weights: Tensor,
        came: tuple[Tensor, Tensor],
        send_plan: SendPlan,
        group: Any,
    ) -> tuple[Tensor, Tensor]:
        ctx.send_plan, ctx.group = send_plan, group
        return came[0].detach(), came[1].detach()

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        send_plan = ctx.send_plan
        returning = [
            all_to_all(grad, send_plan.receive, send_plan.send, ctx.group) for grad in grads
        ]
        grad_x, grad_weights = (unpermute(each.wait(), send_plan.plan) for each in returning)
        return grad_x, grad_weights, None, None, None


class _Return(torch.autograd.Function):
    """The way back. Backward of an all-to-all is the all-to-all with its sizes swapped."""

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


class _ReturnAndFold(torch.autograd.Function):
    """Exact mode's way back: move the leaves, line them up by contributor, and only then add."""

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
