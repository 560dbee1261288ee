"""The router of a layer: the fused kernel where it applies, the readable one elsewhere."""

import torch
from torch import Tensor

from moe_ref.backends.table import uses_kernels
from moe_ref.config import RouterConfig
from moe_ref.routing import Routing, route, router_logits
from moe_ref.routing.result import with_no_drops


def route_tokens(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    top_k: int,
    config: RouterConfig,
    selection_bias: Tensor | None,
    token_mask: Tensor | None,
    expert_ids: Tensor | None,
    backend: str,
) -> Routing:
    """``route(router_logits(x, weight, bias), ...)``, on inputs that the layer has checked."""
    fused = uses_kernels(backend, x.device, x.dtype)
    # The kernel selects by top-k. Given ids (forced, replayed or hashed) have nothing to select.
    selects = fused and expert_ids is None and config.selection == "top_k"
    if fused and x.is_cuda and x.dtype == weight.dtype == torch.bfloat16:
        from moe_ref.kernels.ops import TensorCoreLogits, fused_top_k

        if selects and bias is None and token_mask is None:
            found = fused_top_k(x.contiguous(), weight, selection_bias, top_k, config)
            return with_no_drops(Routing(*found))
        logits = TensorCoreLogits.apply(x.contiguous(), weight)
        logits = logits if bias is None else logits + bias
    else:
        logits = router_logits(x, weight, bias)

    if selects:
        return _fused_route(logits, top_k, config, selection_bias, token_mask)
    return route(
        logits,
        top_k,
        config,
        selection_bias=selection_bias,
        token_mask=token_mask,
        expert_ids=expert_ids,
    )


def _fused_route(
    logits: Tensor,
    top_k: int,
    config: RouterConfig,
    selection_bias: Tensor | None,
    token_mask: Tensor | None,
) -> Routing:
    from moe_ref.kernels.ops import fused_top_k

    if token_mask is not None:
        logits = logits.where(token_mask[:, None], 0)
    ids, weights, kept = fused_top_k(logits, None, selection_bias, top_k, config)
    if token_mask is not None:
        kept = kept & token_mask[:, None]
        ids, weights = ids.where(kept, logits.shape[1]), weights.where(kept, 0)
    return with_no_drops(Routing(ids, weights, kept, logits))
