"""Between compact ``[T, K]`` routing and the dense ``[T, E]`` map that other libraries use."""

import torch
import torch.nn.functional as F
from torch import Tensor

from moe_ref._checks import check_int, check_top_k
from moe_ref._tensors import (
    FLOATS,
    INTEGERS,
    check_expert_ids,
    check_tensor,
    empty_if_out_of_range,
    values_are_readable,
)
from moe_ref.routing.selection import best


def to_dense(
    expert_ids: Tensor, weights: Tensor, num_experts: int, *, validate: bool = True
) -> tuple[Tensor, Tensor]:
    """Convert ``[T, K]`` expert ids and weights to a boolean routing map and weights, ``[T, E]``.

    If a token has the same expert in several slots, the weights of those slots are added.
    """
    check_int("num_experts", num_experts, minimum=1)
    check_tensor("expert_ids", expert_ids, ("T", "K"), INTEGERS)
    check_tensor("weights", weights, expert_ids.shape, FLOATS, expert_ids.device)
    if validate:
        check_expert_ids(expert_ids, num_experts)
    ids = empty_if_out_of_range(expert_ids, num_experts)
    dense = weights.new_zeros(ids.shape[0], num_experts + 1)  # the last column takes empty slots
    for slot in range(ids.shape[1]):  # one at a time, so that repeats add in slot order
        dense = dense.scatter_add(1, ids[:, slot, None], weights[:, slot, None])
    routing_map = torch.zeros_like(dense, dtype=torch.bool).scatter(1, ids, True)
    return routing_map[:, :-1], dense[:, :-1]


def to_compact(
    routing_map: Tensor, weights: Tensor, top_k: int, *, validate: bool = True
) -> tuple[Tensor, Tensor]:
    """Convert a ``[T, E]`` routing map and its weights to expert ids and weights, both ``[T, K]``.

    Each token's experts are ordered from the largest weight to the smallest. If a token has fewer
    than ``top_k`` experts, its other slots get the empty id E and a weight of 0. A token with more
    than ``top_k`` experts raises an error. With ``validate=False``, such a token keeps the experts
    with the largest weights instead.
    """
    check_tensor("routing_map", routing_map, ("T", "E"), (torch.bool,))
    check_tensor("weights", weights, routing_map.shape, FLOATS, routing_map.device)
    num_tokens, num_experts = routing_map.shape
    check_top_k(top_k, num_experts)
    if validate and num_tokens and values_are_readable(routing_map):
        most = int(routing_map.sum(dim=-1).max())
        if most > top_k:
            raise ValueError(
                f"top_k must be at least {most}, the most experts that any token has in "
                f"routing_map, got {top_k}"
            )
    ids = best(weights.detach().masked_fill(~routing_map, -torch.inf), top_k)
    ids = ids.where(routing_map.gather(1, ids), num_experts)
    return ids, F.pad(weights, (0, 1)).gather(1, ids)
