"""Which tokens travel to which rank, and where each sits in the buffer."""

from dataclasses import dataclass

import torch
from torch import Tensor

from moe_ref.reorder import Plan

TRANSPORTS = ("all_to_all", "all_gather")


@dataclass(frozen=True, eq=False)
class SendPlan:
    """The way to the experts and back, for T tokens, P ranks and a buffer of N rows.

    Attributes:
        row_PT: The buffer row of each token's copy for each rank; N if there is none.
        plan: The same for ``permute`` and ``unpermute``: a token's "slots" are its ranks.
        send: The rows that go to each rank, and come back from it.
        receive: The rows that come from each rank, and go back to it.
        longest: The most tokens that any rank can have in a buffer.
    """

    row_PT: Tensor
    plan: Plan
    send: list[int]
    receive: list[int]
    longest: int


def find_places(
    rank_TK: Tensor, num_ranks: int, transport: str, capacity: int | None
) -> tuple[Tensor, Tensor, Tensor]:
    """Queue the tokens for each rank: who travels, at which place, and which slots overflow."""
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


def lay_out(
    travels_PT: Tensor, place_PT: Tensor, sizes_P: Tensor, num_rows: int, top_k: int
) -> tuple[Tensor, Plan]:
    """Put the queues back to back in a buffer, with ``sizes_P`` rows for each."""
    start_P = sizes_P.cumsum(0) - sizes_P
    row_PT = torch.where(travels_PT, start_P[:, None] + place_PT, num_rows)
    # Sorted, a token's rows are in rank order. It has at most K of them.
    row_of_slot = row_PT.T.sort(dim=1).values[:, :top_k].contiguous()
    slots = torch.arange(row_of_slot.numel(), device=row_PT.device)
    slot_of_row = slots.new_full((num_rows + 1,), len(slots))
    slot_of_row = slot_of_row.scatter(0, row_of_slot.flatten(), slots)[:-1]
    return row_PT, Plan(row_of_slot, slot_of_row, travels_PT.sum(dim=1), sizes_P, _trusted=True)
