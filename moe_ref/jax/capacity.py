"""A limit on the slots that one expert accepts."""

from dataclasses import replace

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from moe_ref._checks import check_choice, check_positive, check_type
from moe_ref.config import _DROP_POLICIES
from moe_ref.jax.result import Routing


def expert_capacity(real_T: Array, top_k: int, num_experts: int, factor: float = 1.0) -> Array:
    """``ceil(factor * n * K / E)`` for n real tokens, reading the factor to six decimals."""
    # In floats, 1.1 * 100 * 2 / 4 would round up to 56, and in millionths it overflows int32.
    # So work it out on the host for every possible n, and look the traced n up.
    millionths = max(1, int(min(factor, num_experts) * 1e6 + 1e-3))
    slots = np.arange(len(real_T) + 1, dtype=np.int64) * top_k
    capacities = -(-slots * millionths // (num_experts * 1_000_000))
    return jnp.asarray(capacities, jnp.int32)[real_T.sum()]


def drop_over_capacity(
    routing: Routing, capacity_factor: float, policy: str = "position"
) -> Routing:
    """Drop the slots that do not fit their expert. The other weights stay as they were.

    A full expert keeps the earliest tokens (``"position"``) or the largest weights
    (``"weight"``). Either way a token's fate depends on the rest of the batch. A token whose slots
    are all empty, as a masked token's are, does not count towards the capacity.
    """
    check_type("routing", routing, Routing)
    check_positive("capacity_factor", capacity_factor)
    check_choice("policy", policy, _DROP_POLICIES)
    top_k, num_experts = routing.kept.shape[1], routing.logits.shape[1]
    real_T = (routing.expert_ids != num_experts).any(axis=-1)
    capacity = expert_capacity(real_T, top_k, num_experts, capacity_factor)

    ids = routing.kept_ids.ravel()
    arrival = position = jnp.arange(len(ids))
    if policy == "weight":
        arrival = jnp.argsort(routing.weights.ravel(), descending=True, stable=True)
    # A stable sort lines the slots up in one queue per expert, in order of arrival.
    queued_ids, slots = lax.sort_key_val(ids[arrival], arrival)
    first = jnp.searchsorted(queued_ids, jnp.arange(num_experts + 1), method="scan_unrolled")
    fits = jnp.zeros_like(ids, bool).at[slots].set(position - first[queued_ids] < capacity)
    return keep_only(routing, fits.reshape(routing.kept.shape))


def keep_only(routing: Routing, fits_TK: Array) -> Routing:
    kept = routing.kept & fits_TK
    return replace(routing, weights=jnp.where(kept, routing.weights, 0), kept=kept)
