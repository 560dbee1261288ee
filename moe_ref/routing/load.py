"""How many tokens each expert got, and how even that is."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from moe_ref._checks import check_int
from moe_ref._tensors import (
    INTEGERS,
    check_expert_ids,
    check_tensor,
    empty_if_out_of_range,
    is_traced,
)


def count_load(expert_ids: Tensor, num_experts: int) -> Tensor:
    """Count the slots routed to each expert: ``[..., T, K]`` ids give ``[..., E]`` in int64.

    The ids are checked only if they are on the CPU, so that the CPU never waits for a GPU. On other
    devices, an id that is out of range counts as an empty slot.
    """
    check_tensor("expert_ids", expert_ids, None, INTEGERS)
    check_int("num_experts", num_experts, minimum=1)
    if expert_ids.ndim < 2:
        raise ValueError(f"expert_ids must have shape [..., T, K], got {list(expert_ids.shape)}")
    if expert_ids.device.type == "cpu":
        check_expert_ids(expert_ids, num_experts)
    return count_slots(empty_if_out_of_range(expert_ids, num_experts), num_experts)


def update_selection_bias(bias: Tensor, load: Tensor, rate: float) -> None:
    """``bias += rate * sign(mean - load)``, in place.

    The sign is computed in integers, so that an even load moves nothing. Entries of ``bias``
    beyond the E experts of ``load`` belong to identity experts, and stay as they are.
    """
    direction = (load.sum() - load.long() * len(load)).sign()
    bias[..., : len(load)] += rate * direction.to(bias)


def count_slots(expert_ids: Tensor, num_experts: int) -> Tensor:
    """:func:`count_load` of ids that are known to lie in ``0..E``."""
    if (
        expert_ids.is_cuda
        and expert_ids.ndim == 2
        and num_experts > 1
        and not is_traced(expert_ids)
    ):
        return torch.histc(expert_ids.long(), num_experts, 0, num_experts - 1)  # in one call
    ids = expert_ids.flatten(-2).long()
    counts = ids.new_zeros(*ids.shape[:-1], num_experts + 1)
    return counts.scatter_add_(-1, ids, torch.ones_like(ids))[..., :-1].contiguous()


@dataclass(frozen=True)
class LoadStats:
    """A summary of one load vector. With no tokens at all, the three ratios are 0.

    Attributes:
        max_over_mean: The busiest expert's load over the mean; 1 is even.
        entropy: Entropy of the load over ``log(E)``: 1 is even, 0 is a single expert.
        dead_experts: How many experts got nothing.
        dropped_share: The share of chosen slots that capacity dropped.
    """

    max_over_mean: float
    entropy: float
    dead_experts: int
    dropped_share: float


def load_stats(load: Tensor, kept: Tensor | int | None = None) -> LoadStats:
    """Summarise ``load`` (``[E]``) for logging. This reads the counts on the host.

    ``kept`` is ``Routing.kept``, or the number of kept slots summed over the same batches as
    ``load``. Without it, nothing counts as dropped.
    """
    check_tensor("load", load, ("E",), INTEGERS)
    counts = load.tolist()
    if not counts or min(counts) < 0:
        raise ValueError(f"load must hold a count of 0 or more for each expert, got {counts}")
    total, num_experts = sum(counts), len(counts)
    if isinstance(kept, Tensor):
        check_tensor("kept", kept, None, (torch.bool, *INTEGERS))
        kept = int(kept.sum())
    kept = total if kept is None else kept
    check_int("kept", kept, minimum=0)
    if kept > total:
        raise ValueError(f"kept must count at most the {total} slots in load, got {kept}")
    if total == 0:
        return LoadStats(0.0, 0.0, num_experts, 0.0)
    entropy = sum(count / total * math.log(total / count) for count in counts if count)
    return LoadStats(
        max_over_mean=max(counts) * num_experts / total,
        entropy=entropy / math.log(num_experts) if num_experts > 1 else 1.0,
        dead_experts=counts.count(0),
        dropped_share=(total - kept) / total,
    )
