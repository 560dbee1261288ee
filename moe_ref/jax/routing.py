"""The router: it scores the experts, selects some for each token, and weighs them.

:func:`route` is the whole of it. Kinds of router differ only in the ``select_`` function that picks
the expert ids. :func:`drop_over_capacity` can then limit how many slots each expert accepts.
"""

from dataclasses import dataclass, replace

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from moe_ref._checks import check_choice, check_positive, check_type
from moe_ref.config import _DROP_POLICIES, _SCORES, RouterConfig
from moe_ref.jax._arrays import (
    FLOATS,
    at_least_fp32,
    check_array,
    checked_ids,
    concrete,
    index_or_end,
    matmul_in_fp32,
    real_tokens,
)


@jax.tree_util.register_dataclass
@dataclass(frozen=True, eq=False)
class Routing:
    """Where each of T tokens goes. Read the fields by name: more may be added.

    Attributes:
        expert_ids: ``[T, K]`` int32, the chosen experts, dropped slots included. The best comes
            first, unless the ids were overridden or hashed. A masked token has the empty id E.
            Expert choice gives ``[T, E]``, in which slot ``e`` holds ``e`` or is empty.
        weights: ``[T, K]`` in fp32 (fp64 for fp64 input); 0 wherever ``kept`` is false.
        kept: ``[T, K]``, true for the slots that reach an expert.
        logits: ``[T, E]`` in the dtype of ``weights``; 0 for a masked token.
    """

    expert_ids: Array
    weights: Array
    kept: Array
    logits: Array

    @property
    def kept_ids(self) -> Array:
        """``expert_ids`` with the dropped slots emptied, which is what the experts are given."""
        return jnp.where(self.kept, self.expert_ids, self.logits.shape[-1])


def router_logits(x: Array, weight: Array, bias: Array | None = None) -> Array:
    """Return ``x @ weight.T + bias``, ``[T, E]``, in fp32 (fp64 for fp64)."""
    check_array("weight", weight, ("E", "D"), FLOATS)
    check_array("x", x, ("T", weight.shape[1]), FLOATS)
    if x.dtype != weight.dtype:  # two bf16 operands stay as they are, for the tensor cores
        x = at_least_fp32(x)
    x = jnp.asarray(x)
    logits = matmul_in_fp32(x, weight.astype(x.dtype).T)
    if bias is not None:
        check_array("bias", bias, weight.shape[:1], FLOATS)
        logits = logits + bias.astype(logits.dtype)
    return logits


def route(
    logits: Array,
    top_k: int,
    config: RouterConfig = RouterConfig(),
    *,
    selection_bias: Array | None = None,
    token_mask: Array | None = None,
    expert_ids: Array | None = None,
) -> Routing:
    """Choose each token's experts from its ``logits``, and compute their routing weights.

    Args:
        logits: ``[T, E]``, the router's output.
        top_k: The number of experts per token, K. Static under ``jit``, as is ``config``.
        config: The score, the selection and the normalisation.
        selection_bias: ``[E]``. It is added to the scores only for choosing the experts.
        token_mask: ``[T]``, true for real tokens. The others get empty slots.
        expert_ids: ``[T, K]``. Forced, replayed or hashed ids, which replace the selection.
            An id outside ``0..E`` raises if it is concrete, and counts as empty if it is traced.
    """
    _check_arguments(logits, top_k, config, selection_bias, expert_ids)
    num_tokens, num_experts = logits.shape
    real_T = real_tokens(logits, token_mask)
    logits = jnp.where(real_T[:, None], at_least_fp32(logits), 0)

    if expert_ids is not None:
        shape = (num_tokens, slots_per_token(config, top_k, num_experts))
        ids = checked_ids(expert_ids, shape, num_experts)
    elif config.selection == "expert_choice":
        ids = select_by_expert(lax.stop_gradient(logits), top_k, config, real_T)
    else:
        ids = select_top_k(lax.stop_gradient(logits), top_k, config, selection_bias)
    ids = jnp.where(real_T[:, None], ids, num_experts)

    return Routing(ids, slot_weights(logits, ids, config), ids != num_experts, logits)


def slots_per_token(config: RouterConfig, top_k: int, num_experts: int) -> int:
    return num_experts if config.selection == "expert_choice" else top_k


def _check_arguments(
    logits: Array,
    top_k: int,
    config: RouterConfig,
    selection_bias: Array | None,
    expert_ids: Array | None,
) -> None:
    check_array("logits", logits, ("T", "E"), FLOATS)
    check_type("config", config, RouterConfig)
    config._check_fits(logits.shape[1], top_k)
    if selection_bias is not None:
        check_array("selection_bias", selection_bias, logits.shape[1:], ("float32", "float64"))
        if config.selection == "expert_choice":
            raise ValueError("expert choice needs selection_bias=None, got an array")
    if expert_ids is None and config.hash_vocab_size is not None:
        raise ValueError("hash routing needs expert_ids, got None; pass hash_table[token_ids]")
    if expert_ids is None and config.selection_bias and selection_bias is None:
        raise ValueError("config.selection_bias=True needs a selection_bias array, got None")


def scores(logits: Array, score: str = "softmax") -> Array:
    """Return the positive score of every expert, ``[..., E]``, in fp32 (fp64 for fp64)."""
    check_array("logits", logits, None, FLOATS)
    check_choice("score", score, _SCORES)
    logits = at_least_fp32(logits)
    if score == "softmax":
        return jax.nn.softmax(logits)
    if score == "sigmoid":
        return jax.nn.sigmoid(logits)
    return jnp.exp(log_scores(logits, score))  # sqrt itself has an infinite slope at 0


def log_scores(logits: Array, score: str) -> Array:
    """The logarithm of each score, up to a constant per token. Finite where scores underflow."""
    if score == "softmax":
        return logits
    if score == "sigmoid":
        return jax.nn.log_sigmoid(logits)
    # Below -40, softplus(z) equals exp(z) even in fp64, so its logarithm is z.
    tiny = logits < -40
    return 0.5 * jnp.where(tiny, logits, jnp.log(jax.nn.softplus(jnp.where(tiny, 0, logits))))


def slot_weights(logits_TE: Array, ids_TK: Array, config: RouterConfig) -> Array:
    """Weigh each slot by its expert's score, without the selection bias. An empty slot gets 0."""
    empty_TK = ids_TK == logits_TE.shape[-1]
    if config._normalizes(ids_TK.shape[-1]):
        # s / sum(s) is softmax(log s), and the second form cannot give 0 / 0.
        log_TK = log_scores(_values_at(logits_TE, ids_TK), config.score)
        left_out_TK = empty_TK & ~empty_TK.all(axis=-1, keepdims=True)
        weights_TK = jax.nn.softmax(jnp.where(left_out_TK, -jnp.inf, log_TK))
    else:
        weights_TK = _values_at(scores(logits_TE, config.score), ids_TK)
    return jnp.where(empty_TK, 0, weights_TK * config.scale)


def _values_at(values_TE: Array, ids_TK: Array) -> Array:
    """Return ``values[t, ids[t, k]]``, or 0 for an empty slot.

    This uses a mask, because the backward pass of indexing adds repeated ids in no fixed order.
    """
    chosen_TKE = ids_TK[..., None] == jnp.arange(values_TE.shape[-1])
    return jnp.where(chosen_TKE, values_TE[:, None], 0).sum(axis=-1)


def top_indices(values: Array, count: int) -> Array:
    """Indices of the largest values, best first, with ties to the lowest index."""
    # top_k tells -0.0 from 0.0, and ranks a NaN by its sign bit. PyTorch does neither.
    values = jnp.where(values == 0, 0, jnp.where(jnp.isnan(values), jnp.nan, values))
    return lax.top_k(values, count)[1]


def select_top_k(logits_TE: Array, top_k: int, config: RouterConfig, bias_E: Array | None) -> Array:
    """Each token picks its ``top_k`` best experts, within its best groups if there are any."""
    limited = config.top_groups < config.num_groups
    if bias_E is None and not limited:
        # The scores have the same order as the logits, but large logits round to equal scores.
        return top_indices(logits_TE, top_k)
    ranking_TE = scores(logits_TE, config.score)
    if bias_E is not None:
        ranking_TE = ranking_TE + bias_E
    if limited:
        ranking_TE = keep_best_groups(ranking_TE, config)
    return top_indices(ranking_TE, top_k)


def keep_best_groups(ranking_TE: Array, config: RouterConfig) -> Array:
    """Rule out the experts that are outside a token's ``top_groups`` best groups."""
    num_tokens, num_experts = ranking_TE.shape
    group_size = num_experts // config.num_groups
    ranking_TGN = ranking_TE.reshape(num_tokens, config.num_groups, group_size)
    group_score_TG = lax.top_k(ranking_TGN, config.group_top_n)[0].sum(axis=-1)
    group_E = jnp.arange(num_experts) // group_size
    allowed_TE = (top_indices(group_score_TG, config.top_groups)[..., None] == group_E).any(axis=1)
    # Masking with 0 would not do, because a score plus its bias can be negative.
    return jnp.where(allowed_TE, ranking_TE, -jnp.inf)


def select_by_expert(logits_TE: Array, top_k: int, config: RouterConfig, real_T: Array) -> Array:
    """Each expert picks its ``ceil(T * K / E)`` best tokens. Returns ids ``[T, E]``."""
    num_tokens, num_experts = logits_TE.shape
    # Rank in log space, where small scores do not underflow into ties. Sigmoid and softplus keep
    # the order of the logits; softmax compares within a token first.
    ranking_TE = jax.nn.log_softmax(logits_TE) if config.score == "softmax" else logits_TE
    ranking_TE = jnp.where(real_T[:, None], ranking_TE, -jnp.inf)
    place_TE = top_indices(ranking_TE.T, num_tokens).argsort(axis=-1).T
    quota = expert_capacity(real_T, top_k, num_experts)
    return jnp.where(place_TE < quota, jnp.arange(num_experts, dtype=jnp.int32), num_experts)


def select_by_table(table_VK: Array, token_ids: Array, num_experts: int) -> Array:
    """Hash routing: each token's row of the table. An unknown token gets empty slots."""
    rows = index_or_end(token_ids, len(table_VK))
    return jnp.take(table_VK, rows, axis=0, mode="fill", fill_value=num_experts)


def check_token_ids(token_ids: Array | None, token_mask: Array | None, vocab_size: int) -> None:
    """Raise if a real token has no row in the table. Traced values cannot be checked."""
    if token_ids is None:
        raise ValueError("hash routing needs token_ids, one for each token, got None")
    ids, real = concrete(token_ids), np.True_ if token_mask is None else concrete(token_mask)
    if ids is not None and real is not None:
        bad = ids[((ids < 0) | (ids >= vocab_size)) & real]
        if len(bad):
            raise ValueError(
                f"token_ids must lie in 0..{vocab_size - 1} on unmasked rows, got {bad[0]}"
            )


def expert_capacity(real_T: Array, top_k: int, num_experts: int, factor: float = 1.0) -> Array:
    """``ceil(factor * n * K / E)`` for n real tokens, reading the factor to six decimals."""
    # In floats, ceil(1.1 * 100 * 2 / 4) is 56, not 55. Integer millionths are exact, but overflow
    # JAX's int32. So make a table for every possible n in NumPy, and index it with the traced n.
    millionths = max(1, int(min(factor, num_experts) * 1e6 + 1e-3))
    slots = np.arange(len(real_T) + 1, dtype=np.int64) * top_k
    capacities = -(-slots * millionths // (num_experts * 1_000_000))
    return jnp.asarray(capacities, jnp.int32)[real_T.sum()]


def drop_over_capacity(
    routing: Routing, capacity_factor: float, policy: str = "position"
) -> Routing:
    """Drop the slots that do not fit their expert. The other weights stay as they were.

    A full expert keeps the earliest tokens (``"position"``) or the largest weights
    (``"weight"``). Either way, the rest of the batch decides whether a slot is dropped. A token
    whose slots are all empty, as a masked token's are, does not count towards the capacity.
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
    """Drop the slots where ``fits_TK`` is false."""
    kept = routing.kept & fits_TK
    return replace(routing, weights=jnp.where(kept, routing.weights, 0), kept=kept)
