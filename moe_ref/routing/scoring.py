"""Scores of logits, and the weights of the chosen experts."""

import torch
import torch.nn.functional as F
from torch import Tensor

from moe_ref._checks import check_choice
from moe_ref._tensors import FLOATS, at_least_fp32, check_tensor
from moe_ref.config import _SCORES, RouterConfig


def scores(logits: Tensor, score: str = "softmax") -> Tensor:
    """Return the positive score of every expert, ``[..., E]``, in fp32 (fp64 for fp64)."""
    check_tensor("logits", logits, None, FLOATS)
    check_choice("score", score, _SCORES)
    logits = at_least_fp32(logits)
    if score == "softmax":
        return logits.softmax(dim=-1)
    if score == "sigmoid":
        return logits.sigmoid()
    return log_scores(logits, score).exp()  # sqrt itself has an infinite slope at 0


def log_scores(logits: Tensor, score: str) -> Tensor:
    """The logarithm of each score, up to a constant per token. Finite where scores underflow."""
    if score == "softmax":
        return logits
    if score == "sigmoid":
        return F.logsigmoid(logits)
    # Below -40, softplus(z) equals exp(z) even in fp64, so its logarithm is z.
    softplus = F.softplus(logits.clamp(min=-40), threshold=40)
    return 0.5 * torch.where(logits < -40, logits, softplus.log())


def slot_weights(logits_TE: Tensor, ids_TK: Tensor, config: RouterConfig) -> Tensor:
    """Weigh each slot by its expert's unbiased score. An empty slot weighs 0."""
    empty_TK = ids_TK == logits_TE.shape[-1]
    if config._normalizes(ids_TK.shape[-1]):
        # s / sum(s) is softmax(log s), and the second form cannot give 0 / 0.
        log_TK = log_scores(_pick(logits_TE, ids_TK), config.score)
        left_out_TK = empty_TK & ~empty_TK.all(dim=-1, keepdim=True)
        weights_TK = log_TK.masked_fill(left_out_TK, -torch.inf).softmax(dim=-1)
    else:
        weights_TK = _pick(scores(logits_TE, config.score), ids_TK)
    return (weights_TK * config.scale).masked_fill(empty_TK, 0)


def _pick(values_TE: Tensor, ids_TK: Tensor) -> Tensor:
    """``values[t, ids[t, k]]``; a spare column of zeros serves the empty id."""
    return F.pad(values_TE, (0, 1)).gather(-1, ids_TK)
