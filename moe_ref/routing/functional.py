"""The one router: logits, select, weigh."""

import torch
import torch.nn.functional as F
from torch import Tensor

from moe_ref._checks import check_type
from moe_ref._tensors import (
    FLOATS,
    INTEGERS,
    at_least_fp32,
    check_expert_ids,
    check_tensor,
    empty_if_out_of_range,
    without_autocast,
)
from moe_ref.config import RouterConfig
from moe_ref.routing.result import Routing
from moe_ref.routing.scoring import slot_weights
from moe_ref.routing.selection import select_by_expert, select_top_k


def router_logits(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """Return ``x @ weight.T + bias``, ``[T, E]``, in fp32 (fp64 for fp64), under autocast too."""
    check_tensor("weight", weight, ("E", "D"), FLOATS)
    check_tensor("x", x, ("T", weight.shape[1]), FLOATS, weight.device)
    if bias is not None:
        check_tensor("bias", bias, weight.shape[:1], FLOATS, weight.device)
    with without_autocast(x):
        x = at_least_fp32(x)
        return F.linear(x, weight.to(x.dtype), None if bias is None else bias.to(x.dtype))


def route(
    logits: Tensor,
    top_k: int,
    config: RouterConfig = RouterConfig(),
    *,
    selection_bias: Tensor | None = None,
    token_mask: Tensor | None = None,
    expert_ids: Tensor | None = None,
    ids_out: Tensor | None = None,
    validate: bool = True,
) -> Routing:
    """Choose each token's experts from its ``logits``, and compute their routing weights.

    Args:
        logits: ``[T, E]``, the router's output.
        top_k: The number of experts per token, K.
        config: The score, the selection and the normalisation.
        selection_bias: ``[E]``. It is added to the scores only for choosing the experts.
        token_mask: ``[T]``, true for real tokens. The others get empty slots.
        expert_ids: ``[T, K]``. Use these experts instead of choosing any, and only compute their
            weights. Forced, replayed and hash routing all work this way.
        ids_out: A contiguous ``[T, K]`` buffer (int16, int32 or int64) to fill and return as
            the ids. Backward does not read it, so it may be reused at once.
        validate: Check the range of ``expert_ids``, which is a host sync on a GPU.
    """
    _check_arguments(logits, top_k, config, selection_bias, token_mask, expert_ids, ids_out)
    num_experts = logits.shape[1]
    logits = at_least_fp32(logits)
    if token_mask is not None:
        logits = logits.masked_fill(~token_mask[:, None], 0)

    if expert_ids is not None:
        if validate:
            check_expert_ids(expert_ids, num_experts)
        ids = empty_if_out_of_range(expert_ids, num_experts)
    elif config.selection == "expert_choice":
        ids = select_by_expert(logits.detach(), top_k, config, token_mask)
    else:
        ids = select_top_k(logits.detach(), top_k, config, selection_bias)
    if token_mask is not None:
        ids = ids.masked_fill(~token_mask[:, None], num_experts)

    weights = slot_weights(logits, ids, config)
    kept = ids != num_experts
    return Routing(ids if ids_out is None else ids_out.copy_(ids), weights, kept, logits)


def _check_arguments(
    logits: Tensor,
    top_k: int,
    config: RouterConfig,
    selection_bias: Tensor | None,
    token_mask: Tensor | None,
    expert_ids: Tensor | None,
    ids_out: Tensor | None,
) -> None:
    check_tensor("logits", logits, ("T", "E"), FLOATS)
    check_type("config", config, RouterConfig)
    (num_tokens, num_experts), device = logits.shape, logits.device
    config._check_fits(num_experts, top_k)
    by_expert = config.selection == "expert_choice"
    ids_shape = (num_tokens, num_experts if by_expert else top_k)
    if selection_bias is not None:
        wide = (torch.float32, torch.float64)
        check_tensor("selection_bias", selection_bias, (num_experts,), wide, device)
        if by_expert:
            raise ValueError("expert choice needs selection_bias=None, got a tensor")
    if token_mask is not None:
        check_tensor("token_mask", token_mask, (num_tokens,), (torch.bool,), device)
    if expert_ids is not None:
        check_tensor("expert_ids", expert_ids, ids_shape, INTEGERS, device)
    elif config.hash_vocab_size is not None:
        raise ValueError("hash routing needs expert_ids, got None; pass hash_table[token_ids]")
    elif config.selection_bias and selection_bias is None:
        raise ValueError("config.selection_bias=True needs a selection_bias tensor, got None")
    if ids_out is not None:
        _check_ids_out(ids_out, ids_shape, num_experts, device)


def _check_ids_out(
    ids_out: Tensor, shape: tuple[int, int], num_experts: int, device: torch.device
) -> None:
    check_tensor("ids_out", ids_out, shape, (torch.int16, torch.int32, torch.int64), device)
    if num_experts > torch.iinfo(ids_out.dtype).max:
        raise ValueError(
            f"ids_out must have a dtype that can hold {num_experts}, the id of an empty slot, got "
            f"{ids_out.dtype}"
        )
    if not ids_out.is_contiguous():
        raise ValueError(f"ids_out must be contiguous, got strides {ids_out.stride()}")
