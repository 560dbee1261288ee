"""Keeping padding out of the load and the loss that a converted model's layers return.

A block is given only its rows. So the mask travels from the model's call as one more keyword, which
a gradient checkpoint keeps for its second run, and is taken out at the attention before the block.
"""

import functools
from typing import Any

from torch import Tensor, nn

from moe_ref._compat import has_forward_hooks
from moe_ref.control.patching import by_name
from moe_ref.layer import MoELayer, MoEOutput
from moe_ref.routing import count_load
from moe_ref.routing.losses import auxiliary_loss

_KEYWORD = "moe_ref_attention_mask"


def tell_of_padding(model: Any, blocks: list[Any]) -> None:
    """``model`` is the one whose ``layers`` hold the blocks."""
    model.register_forward_pre_hook(functools.partial(_send, blocks), with_kwargs=True)
    for layer in model.layers:
        receive = functools.partial(_receive, [each for each in layer.children() if each in blocks])
        layer.self_attn.register_forward_pre_hook(receive, with_kwargs=True)


def _send(blocks: list[Any], model: nn.Module, args: Any, kwargs: Any) -> Any:
    if any(has_forward_hooks(block.moe) for block in blocks):  # else nobody sees the load
        mask = by_name(model.forward, args, kwargs).get("attention_mask")
        if isinstance(mask, Tensor) and mask.ndim == 2:
            return args, kwargs | {_KEYWORD: mask}
    return None


def _receive(blocks: list[Any], attention: nn.Module, args: Any, kwargs: Any) -> Any:
    if _KEYWORD not in kwargs:
        return None
    for block in blocks:
        block.attention_mask = kwargs[_KEYWORD]
    return args, {name: value for name, value in kwargs.items() if name != _KEYWORD}


def without_padding(mask: Tensor, layer: MoELayer, args: Any, out: MoEOutput) -> MoEOutput:
    """A forward hook. Padding keeps its output, as transformers may take a loss from it."""
    x, empty = args[0], layer.config.num_experts
    real_T = (mask[:, -x.shape[1] :] != 0).flatten().to(x.device)
    ids_TK = out.routing.expert_ids.where(real_T[:, None], empty)
    load = count_load(ids_TK, empty)
    loss = auxiliary_loss(
        layer.config.balance,
        out.routing.logits,
        ids_TK,
        load,
        score=layer.config.router.score,
        token_mask=real_T,
        by_sequence=lambda rows: rows.unflatten(0, x.shape[:2]),
    )
    return out._replace(load=load, aux_loss=loss)
