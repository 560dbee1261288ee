"""A limit on the slots that one expert accepts."""

from dataclasses import replace
from typing import TypeVar

import torch
from torch import Tensor

from moe_ref._checks import check_choice, check_int, check_positive, check_type
from moe_ref._tensors import check_tensor
from moe_ref.config import _DROP_POLICIES
from moe_ref.routing.result import Routing

_Count = TypeVar("_Count", bound=int | Tensor)


def expert_capacity(
    num_tokens: _Count, top_k: int, num_experts: int, capacity_factor: float = 1.0
) -> _Count:
    """Return ``ceil(capacity_factor * T * K / E)``, reading the factor to six decimals.

    The result is at most ``T * K``, which is room for every slot.
    """
    if isinstance(num_tokens, Tensor):
        check_tensor("num_tokens", num_tokens, None, (torch.int64,))  # int32 would overflow
    elif not isinstance(num_tokens, torch.SymInt):
        check_int("num_tokens", num_tokens, minimum=0)
    check_int("top_k", top_k, minimum=1)
    check_int("num_experts", num_experts, minimum=1)
    check_positive("capacity_factor", capacity_factor)
    # In floats, 1.1 * 100 * 2 / 4 is a hair above 55, and would round up to 56.
    millionths = max(1, int(min(capacity_factor, num_experts) * 1e6 + 1e-3))
    divisor = num_experts * 1_000_000
    return (num_tokens * top_k * millionths + divisor - 1) // divisor  # type: ignore[return-value]


def drop_over_capacity(
    routing: Routing, capacity_factor: float, policy: str = "position"
) -> Routing:
    """Drop the slots that do not fit their expert. The other weights stay as they were.

    A full expert keeps the earliest tokens (``"position"``) or the largest weights
    (``"weight"``). Either way, the rest of the batch decides whether a slot is dropped. A token
    whose slots are all empty, as a masked token's are, does not count towards the capacity.
    """
    check_type("routing", routing, Routing)
    check_choice("policy", policy, _DROP_POLICIES)
    top_k, num_experts = routing.kept.shape[1], routing.logits.shape[1]
    num_tokens = (routing.expert_ids != num_experts).any(dim=-1).sum()
    capacity = expert_capacity(num_tokens, top_k, num_experts, capacity_factor)
    return keep_at_most(routing, capacity, policy)


def keep_at_most(routing: Routing, capacity: int | Tensor, policy: str) -> Routing:
    """Let each expert keep ``capacity`` slots."""
    ids = routing.kept_ids.flatten()
    position = torch.arange(ids.shape[0], device=ids.device)
    arrival = position
    if policy == "weight":
        arrival = routing.weights.flatten().argsort(descending=True, stable=True)
    # A stable sort lines the slots up in one queue per expert, in order of arrival.
    queued_ids, order = ids[arrival].sort(stable=True)
    place_in_queue = position - torch.searchsorted(queued_ids, queued_ids)
    fits = torch.zeros_like(ids, dtype=torch.bool)
    fits = fits.scatter(0, arrival[order], place_in_queue < capacity)

    kept = routing.kept & fits.view_as(routing.kept)
    return replace(routing, weights=routing.weights.masked_fill(~kept, 0), kept=kept)
