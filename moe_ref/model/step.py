"""The gradient of one training step."""

import torch
import torch.nn.functional as F
from torch import Tensor

from moe_ref._checks import check_int, check_non_negative
from moe_ref._tensors import INTEGERS, at_least_fp32, check_tensor
from moe_ref.model.config import ModelConfig
from moe_ref.model.transformer import Transformer


def accumulate_gradients(
    model: Transformer, batch: Tensor, microbatches: int = 1, *, mtp_weight: float = 0.3
) -> tuple[Tensor, Tensor]:
    """Add the gradient of one batch to the parameters' ``.grad``, a microbatch at a time.

    The loss is the next-token cross-entropy, plus ``aux_loss``, plus the weighted
    multi-token-prediction loss. On a GPU the forward pass runs under bf16 autocast.

    Args:
        model: A whole model.
        batch: ``[B, S + 1]`` token ids, as from :func:`sample_batch`.
        microbatches: Into how many equal parts to cut the B sequences.
        mtp_weight: The weight of the multi-token-prediction loss, if the model has that layer.

    Returns:
        The mean next-token cross-entropy, and the ``[L, E]`` loads of the whole batch.
    """
    _check_arguments(model, batch, microbatches, mtp_weight)
    losses, loads = [], []
    for tokens in batch.long().chunk(microbatches):
        with torch.autocast("cuda", torch.bfloat16, enabled=batch.is_cuda):
            out = model(tokens[:, :-1])
        next_token_loss = cross_entropy(out.logits, tokens[:, 1:])
        loss = next_token_loss + out.aux_loss
        if out.mtp_logits is not None:
            loss = loss + mtp_weight * cross_entropy(out.mtp_logits, tokens[:, 2:])
        # Divide every term. An aux loss added after the division would grow with microbatches.
        (loss / microbatches).backward()
        losses.append(next_token_loss.detach())
        loads.append(out.loads)
    return torch.stack(losses).mean(), torch.stack(loads).sum(dim=0)


def cross_entropy(logits_BSV: Tensor, targets_BS: Tensor) -> Tensor:
    return F.cross_entropy(at_least_fp32(logits_BSV).flatten(0, 1), targets_BS.flatten())


def _check_arguments(
    model: Transformer, batch: Tensor, microbatches: int, mtp_weight: float
) -> None:
    if not isinstance(getattr(model, "config", None), ModelConfig):  # a compiled one passes
        raise TypeError(f"model must be a moe_ref.model.Transformer, got {type(model).__name__}")
    check_tensor("batch", batch, ("B", "S"), INTEGERS)
    check_int("microbatches", microbatches, minimum=1)
    check_non_negative("mtp_weight", mtp_weight)
    if len(batch) == 0 or len(batch) % microbatches:
        raise ValueError(
            f"microbatches must cut the {len(batch)} sequences into equal, non-empty parts, "
            f"got {microbatches}"
        )
    if batch.shape[1] < (shortest := 2 + model.config.multi_token_prediction):
        raise ValueError(f"batch must have at least {shortest} tokens a row, got {batch.shape[1]}")
    if model.embedding is None or model.head is None:
        raise ValueError("model must be whole (stage=None), got one pipeline stage")
