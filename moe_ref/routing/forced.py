"""Forced routing: made-up expert ids with a known load, for benchmarks."""

import math

import torch
from torch import Tensor

from moe_ref._checks import check_int, check_non_negative, check_top_k

__all__ = ["forced_routing"]

_ROWS_AT_ONCE = 4096  # bounds the [rows, E] scratch of the skewed draw


def forced_routing(
    num_tokens: int,
    num_experts: int,
    top_k: int,
    *,
    skew: float = 0.0,
    seed: int = 0,
    device: torch.device | str | None = None,
) -> Tensor:
    """Make up a routing with even or skewed load, for tests and benchmarks.

    The result is ``[T, K]`` int64 expert ids, with K distinct experts for each token. Pass it to a
    layer as ``expert_ids=``. The ids then override the router's choice, whether that comes from
    top-k or from a hash table. The router still computes the weights.

    Args:
        num_tokens: The number of tokens, T.
        num_experts: The number of experts, E.
        top_k: The number of experts per token, K.
        skew: At 0, no two experts' loads differ by more than 1. Above 0, each token draws
            its experts without replacement, expert ``e`` with weight ``(e + 1) ** -skew``
            (Zipf's law). A large skew sends every token to the first K experts.
        seed: The same seed gives the same ids on every device. The global generator is not used.
        device: Where to put the result.
    """
    check_int("num_tokens", num_tokens, minimum=0)
    check_int("num_experts", num_experts, minimum=1)
    check_top_k(top_k, num_experts)
    check_non_negative("skew", skew)
    check_int("seed", seed, minimum=0)
    device = torch.get_default_device() if device is None else device
    with torch.device("cpu"):
        generator = torch.Generator().manual_seed(seed)
        if skew == 0:
            ids_TK = _deal(num_tokens, num_experts, top_k, generator)
        else:
            ids_TK = _draw(num_tokens, num_experts, top_k, skew, generator)
    return ids_TK.to(device)


def _deal(num_tokens: int, num_experts: int, top_k: int, generator: torch.Generator) -> Tensor:
    """Give every expert the same load, to within 1, by dealing from shuffled lists of the experts.

    Each shuffled list is repeated until it divides evenly into hands of K, so no token gets the
    same expert twice.
    """
    slots, slots_per_deal = num_tokens * top_k, math.lcm(num_experts, top_k)
    num_deals = math.ceil(slots / slots_per_deal)
    decks = torch.rand(num_deals, num_experts, generator=generator).argsort(dim=-1)
    hands_TK = decks.repeat(1, slots_per_deal // num_experts).view(-1, top_k)[:num_tokens]
    # Shuffle the tokens. Otherwise neighbours would never share an expert, as real tokens can.
    return hands_TK[torch.randperm(num_tokens, generator=generator)]


def _draw(
    num_tokens: int, num_experts: int, top_k: int, skew: float, generator: torch.Generator
) -> Tensor:
    """Adding Gumbel noise to log-weights and taking the top K samples without replacement."""
    log_weight_E = -skew * torch.arange(1, num_experts + 1).double().log()
    ids_TK = torch.empty(num_tokens, top_k, dtype=torch.int64)
    for rows in ids_TK.split(_ROWS_AT_ONCE):
        uniform = torch.rand(len(rows), num_experts, generator=generator, dtype=torch.float64)
        rows.copy_((log_weight_E - (-uniform.log()).log()).topk(top_k).indices)
    return ids_TK
