"""The router's auxiliary losses, and their weighted sum."""

from collections.abc import Callable

import torch
from torch import Tensor

from moe_ref._checks import check_choice
from moe_ref._tensors import FLOATS, INTEGERS, at_least_fp32, check_tensor
from moe_ref.config import _SCORES, BalanceConfig
from moe_ref.routing.load import count_load
from moe_ref.routing.scoring import log_scores


def balance_loss(
    logits: Tensor, load: Tensor, *, score: str = "softmax", token_mask: Tensor | None = None
) -> Tensor:
    """Return ``E * sum_e f_e * p_e``, which is 1 for even routing and ``E / K`` at worst.

    ``f`` is each expert's share of ``load`` (``[E]``) and ``p`` its mean normalised score over
    the real rows of ``logits`` (``[T, E]``). Only ``p`` has a gradient. To balance over several
    microbatches or ranks, pass the sum of their loads. The parts' losses, each weighted by its
    share of the real tokens, then add up to the loss of the whole batch.
    """
    check_tensor("logits", logits, ("T", "E"), FLOATS)
    check_tensor("load", load, logits.shape[1:], INTEGERS, logits.device)
    return _imbalance(logits, load, score, _real_tokens(logits, token_mask))


def sequence_balance_loss(
    logits: Tensor, expert_ids: Tensor, *, score: str = "softmax", token_mask: Tensor | None = None
) -> Tensor:
    """The balance loss inside each sequence, averaged over those that have a real token.

    Args:
        logits: ``[B, S, E]``.
        expert_ids: ``[B, S, K]`` integers.
        score: ``"softmax"``, ``"sigmoid"`` or ``"sqrt_softplus"``.
        token_mask: ``[B, S]``, true for real tokens.
    """
    check_tensor("logits", logits, ("B", "S", "E"), FLOATS)
    check_tensor("expert_ids", expert_ids, (*logits.shape[:2], "K"), INTEGERS, logits.device)
    num_experts = logits.shape[-1]
    real_BS = _real_tokens(logits, token_mask)
    load_BE = count_load(expert_ids.long().where(real_BS[..., None], num_experts), num_experts)
    loss_B = _imbalance(logits, load_BE, score, real_BS)
    return loss_B.sum() / real_BS.any(dim=-1).sum().clamp(min=1)


def z_loss(logits: Tensor, *, token_mask: Tensor | None = None) -> Tensor:
    """Return the mean of ``logsumexp(logits) ** 2`` over the real rows of ``[T, E]``."""
    check_tensor("logits", logits, ("T", "E"), FLOATS)
    real_T = _real_tokens(logits, token_mask)
    z_T = at_least_fp32(logits).where(real_T[:, None], 0).logsumexp(dim=-1)
    return z_T.square().where(real_T, 0).sum() / real_T.sum().clamp(min=1)


def auxiliary_loss(
    config: BalanceConfig,
    logits_TE: Tensor,
    expert_ids_TK: Tensor,
    load: Tensor,
    *,
    score: str,
    token_mask: Tensor | None,
    by_sequence: Callable[[Tensor], Tensor],
) -> Tensor:
    """The three losses above for one call of a layer, weighted by ``config`` and added up.

    ``by_sequence`` arranges a ``[T, ...]`` tensor as ``[B, S, ...]``. Logits beyond the E experts
    of ``load`` belong to identity experts, which cost nothing and so are not balanced.
    """
    loss = logits_TE.new_zeros(())
    num_experts = load.shape[0]
    balanced_TE = logits_TE if logits_TE.shape[1] == num_experts else logits_TE[:, :num_experts]
    if config.aux_loss:
        loss = loss + config.aux_loss * balance_loss(
            balanced_TE, load, score=score, token_mask=token_mask
        )
    if config.seq_aux_loss:
        loss = loss + config.seq_aux_loss * sequence_balance_loss(
            by_sequence(balanced_TE),
            by_sequence(expert_ids_TK),
            score=score,
            token_mask=None if token_mask is None else by_sequence(token_mask),
        )
    if config.z_loss:
        loss = loss + config.z_loss * z_loss(logits_TE, token_mask=token_mask)
    return loss


def _imbalance(logits: Tensor, load: Tensor, score: str, real: Tensor) -> Tensor:
    check_choice("score", score, _SCORES)
    real = real[..., None]
    # Select twice: first so that no NaN enters, then so that padding adds nothing.
    logits = at_least_fp32(logits).where(real, 0)
    probability = log_scores(logits, score).softmax(dim=-1).where(real, 0)
    p = probability.sum(dim=-2) / real.sum(dim=-2).clamp(min=1)
    f = load.to(p.dtype) / load.sum(dim=-1, keepdim=True).clamp(min=1)
    return logits.shape[-1] * (f * p).sum(dim=-1)


def _real_tokens(logits: Tensor, token_mask: Tensor | None) -> Tensor:
    if token_mask is None:
        return logits.new_ones(logits.shape[:-1], dtype=torch.bool)
    check_tensor("token_mask", token_mask, logits.shape[:-1], (torch.bool,), logits.device)
    return token_mask
