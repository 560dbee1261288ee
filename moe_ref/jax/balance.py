"""Each expert's load, and the router's auxiliary losses without their coefficients."""

import jax
import jax.numpy as jnp
from jax import Array

from moe_ref._checks import check_choice, check_int
from moe_ref.config import _SCORES
from moe_ref.jax._arrays import BOOL, FLOATS, INTEGERS, at_least_fp32, check_array, checked_ids
from moe_ref.jax.scoring import log_scores


def count_load(expert_ids: Array, num_experts: int) -> Array:
    """Count each expert's slots: ``[..., T, K]`` ids give ``[..., E]`` in int32."""
    check_int("num_experts", num_experts, minimum=1)
    ids = checked_ids(expert_ids, None, num_experts)
    if ids.ndim < 2:
        raise ValueError(f"expert_ids must have shape [..., T, K], got {list(ids.shape)}")
    return (ids[..., None] == jnp.arange(num_experts)).sum(axis=(-3, -2), dtype=jnp.int32)


def balance_loss(
    logits: Array, load: Array, *, score: str = "softmax", token_mask: Array | None = None
) -> Array:
    """Return ``E * sum_e f_e * p_e``: 1 for even routing, up to ``E / K`` for collapsed.

    ``f`` is each expert's share of ``load`` (``[E]``) and ``p`` its mean normalised score over
    the real rows of ``logits`` (``[T, E]``). Only ``p`` has a gradient. To balance over several
    microbatches or devices, pass the sum of their loads.
    """
    check_array("logits", logits, ("T", "E"), FLOATS)
    check_array("load", load, logits.shape[1:], INTEGERS)
    return _imbalance(logits, load, score, real_tokens(logits, token_mask))


def sequence_balance_loss(
    logits: Array, expert_ids: Array, *, score: str = "softmax", token_mask: Array | None = None
) -> Array:
    """The balance loss inside each sequence, averaged over those that have a real token.

    Args:
        logits: ``[B, S, E]``.
        expert_ids: ``[B, S, K]`` integers.
        score: ``"softmax"``, ``"sigmoid"`` or ``"sqrt_softplus"``.
        token_mask: ``[B, S]``, true for real tokens.
    """
    check_array("logits", logits, ("B", "S", "E"), FLOATS)
    num_experts, real_BS = logits.shape[-1], real_tokens(logits, token_mask)
    ids_BSK = checked_ids(expert_ids, (*logits.shape[:2], "K"), num_experts)
    load_BE = count_load(jnp.where(real_BS[..., None], ids_BSK, num_experts), num_experts)
    loss_B = _imbalance(logits, load_BE, score, real_BS)
    return loss_B.sum() / real_BS.any(axis=-1).sum().clip(min=1)


def z_loss(logits: Array, *, token_mask: Array | None = None) -> Array:
    """Return the mean of ``logsumexp(logits) ** 2`` over the real rows of ``[T, E]``."""
    check_array("logits", logits, ("T", "E"), FLOATS)
    real_T = real_tokens(logits, token_mask)
    z_T = jax.nn.logsumexp(jnp.where(real_T[:, None], at_least_fp32(logits), 0), axis=-1)
    return jnp.where(real_T, z_T**2, 0).sum() / real_T.sum().clip(min=1)


def _imbalance(logits: Array, load: Array, score: str, real: Array) -> Array:
    check_choice("score", score, _SCORES)
    real = real[..., None]
    # Select twice: first so that no NaN enters, then so that padding adds nothing.
    logits = jnp.where(real, at_least_fp32(logits), 0)
    probability = jnp.where(real, jax.nn.softmax(log_scores(logits, score)), 0)
    p = probability.sum(axis=-2) / real.sum(axis=-2).clip(min=1)
    counts = jnp.asarray(load, p.dtype)
    f = counts / counts.sum(axis=-1, keepdims=True).clip(min=1)
    return logits.shape[-1] * (f * p).sum(axis=-1)


def real_tokens(logits: Array, token_mask: Array | None) -> Array:
    if token_mask is None:
        return jnp.ones(logits.shape[:-1], bool)
    check_array("token_mask", token_mask, logits.shape[:-1], BOOL)
    return jnp.asarray(token_mask)
