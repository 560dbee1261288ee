"""Each expert's load, and the router's auxiliary losses without their coefficients."""

import jax
import jax.numpy as jnp
from jax import Array

from moe_ref._checks import check_choice, check_int
from moe_ref.config import _SCORES
from moe_ref.jax._arrays import (
    FLOATS,
    INTEGERS,
    at_least_fp32,
    check_array,
    checked_ids,
    real_tokens,
)
from moe_ref.jax.routing import log_scores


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
    """Return ``E * sum_e f_e * p_e``, which is 1 for even routing and ``E / K`` at worst.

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
    # Mask the logits so that NaN in padding cannot reach the gradient. Then mask the
    # probabilities, so that padding adds nothing to their mean.
    logits = jnp.where(real, at_least_fp32(logits), 0)
    probability = jnp.where(real, jax.nn.softmax(log_scores(logits, score)), 0)
    p = probability.sum(axis=-2) / real.sum(axis=-2).clip(min=1)
    counts = jnp.asarray(load, p.dtype)
    f = counts / counts.sum(axis=-1, keepdims=True).clip(min=1)
    return logits.shape[-1] * (f * p).sum(axis=-1)
