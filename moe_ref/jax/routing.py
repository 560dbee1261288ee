"""The one router: logits, select, weigh."""

import jax.numpy as jnp
from jax import Array, lax

from moe_ref._checks import check_type
from moe_ref.config import RouterConfig
from moe_ref.jax._arrays import FLOATS, at_least_fp32, check_array, checked_ids, wide_matmul
from moe_ref.jax.balance import real_tokens
from moe_ref.jax.result import Routing
from moe_ref.jax.scoring import slot_weights
from moe_ref.jax.selection import select_by_expert, select_top_k


def router_logits(x: Array, weight: Array, bias: Array | None = None) -> Array:
    """Return ``x @ weight.T + bias``, ``[T, E]``, in fp32 (fp64 for fp64)."""
    check_array("weight", weight, ("E", "D"), FLOATS)
    check_array("x", x, ("T", weight.shape[1]), FLOATS)
    if x.dtype != weight.dtype:  # two bf16 operands stay as they are, for the tensor cores
        x = at_least_fp32(x)
    x = jnp.asarray(x)
    logits = wide_matmul(x, weight.astype(x.dtype).T)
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
    """Choose experts for each row of ``logits`` and weigh them.

    Args:
        logits: ``[T, E]``, the router's output.
        top_k: The slots of each token, K. Static under ``jit``, as is ``config``.
        config: The score, the selection and the normalisation.
        selection_bias: ``[E]``, added to the scores to select and never to weigh.
        token_mask: ``[T]``, true for real tokens. The others get empty slots.
        expert_ids: ``[T, K]``. Skip selection and weigh these: forced, replayed or hashed ids.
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
        raise ValueError("hash routing needs expert_ids, the tokens' rows of the table, got None")
    if expert_ids is None and config.selection_bias and selection_bias is None:
        raise ValueError("config.selection_bias=True needs a selection_bias array, got None")
