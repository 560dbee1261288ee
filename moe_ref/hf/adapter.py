"""An ``MoELayer`` that looks, to a transformers model, like the block that it replaced."""

from collections.abc import Iterable
from contextlib import nullcontext
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from moe_ref._compat import copy_forward_hooks, has_forward_hooks, is_initialised, mark_initialised
from moe_ref.hf.balancing import has_losses
from moe_ref.hf.checkpoint.block_state import read_block, write_block
from moe_ref.hf.checkpoint.source import Source
from moe_ref.hf.padding import without_padding
from moe_ref.layer import MoELayer


def scheme_in_memory(block: Any) -> str:
    if not block.experts.is_concatenated:
        return "gpt_oss"
    return "fused_transposed" if block.experts.is_transposed else "fused"


class BlockAdapter(nn.Module):
    """Keeps the block's arguments, return type, router-logit capture and saved keys."""

    attention_mask: Tensor | None = None  # of the call that is about to reach the block

    def __init__(self, block: Any, layer: MoELayer) -> None:
        super().__init__()
        self._router_name = "gate" if hasattr(block, "gate") else "router"
        self._shared_name = "shared_expert" if hasattr(block, "shared_expert") else "shared_experts"
        self._scheme, self._their_keys = scheme_in_memory(block), set(block.state_dict())
        self._returns_weights = block.experts.config.model_type == "gpt_oss"
        self.jitter_noise = getattr(block, "jitter_noise", 0.0)
        self.moe = layer
        self.router_output = _hollow_copy(getattr(block, self._router_name))
        self.register_state_dict_post_hook(_save_as_theirs)
        self.register_load_state_dict_pre_hook(_load_as_ours)
        self.train(block.training)
        for module in self.modules():  # transformers knows none of them: see `initialise`
            mark_initialised(module, module is not self or not block.experts.down_proj.is_meta)

    def forward(
        self, hidden_states: Tensor, input_ids: Tensor | None = None
    ) -> Tensor | tuple[Tensor, Tensor]:
        balance, mask = self.moe.config.balance, self.attention_mask
        if has_losses(balance) and self.training and not has_forward_hooks(self.moe):
            raise ValueError(
                f"nothing would add a converted layer's aux_loss to the model's loss, got "
                f"{balance} in its config; give that to hf.BalanceCallback or hf.Balancer instead"
            )
        if self.training and self.jitter_noise > 0:
            low, high = 1 - self.jitter_noise, 1 + self.jitter_noise
            hidden_states = hidden_states * torch.empty_like(hidden_states).uniform_(low, high)
        masked: Any = nullcontext()
        if mask is not None:
            self.attention_mask = None
            masked = self.moe.register_forward_hook(partial(without_padding, mask), prepend=True)
        with masked:
            output, _, routing, _ = self.moe(hidden_states, token_ids=input_ids)
        self.router_output(routing.logits, routing.weights, routing.expert_ids)
        return (output, routing.weights.to(output.dtype)) if self._returns_weights else output


def initialise(model: Any) -> None:
    """``initialize_weights`` of a model that was converted on the meta device."""
    std = model.config.get_text_config().initializer_range
    for block in model.modules():
        if isinstance(block, BlockAdapter) and not is_initialised(block):
            block.moe.router.reset_parameters()  # type: ignore[operator]
            for name, weight in block.moe.named_parameters():
                nn.init.normal_(weight, std=0 if name.endswith("bias") else std)
    type(model).initialize_weights(model)


def _hollow_copy(router: nn.Module) -> nn.Module:
    """A module of the router's class, with its hooks but no weights, that returns its arguments.

    transformers captures router logits by hooking the modules of that class.
    """
    hollow = type(router).__new__(type(router))
    nn.Module.__init__(hollow)
    copy_forward_hooks(router, hollow)
    vars(hollow)["forward"] = _return_arguments
    return hollow


def _return_arguments(*arguments: Tensor) -> tuple[Tensor, ...]:
    return arguments


def _pop_under(state_dict: dict[str, Any], prefix: str) -> dict[str, Any]:
    keys = [key for key in state_dict if key.startswith(prefix)]
    return {key.removeprefix(prefix): state_dict.pop(key) for key in keys}


def _is_adapted(adapter: BlockAdapter) -> bool:
    """PEFT finds its weights by their paths, so a layer with adapters keeps its own keys."""
    return any(hasattr(module, "base_layer") for module in adapter.moe.modules())


def _save_as_theirs(adapter: Any, state_dict: dict[str, Any], prefix: str, _: Any) -> None:
    if _is_adapted(adapter):
        return
    ours = _pop_under(state_dict, f"{prefix}moe.")
    theirs = write_block(ours, adapter._router_name, adapter._shared_name, adapter._scheme)
    state_dict.update({prefix + key: value for key, value in theirs.items()})


def refuse_foreign_keys(adapter: BlockAdapter, keys: Iterable[str], prefix: str) -> None:
    """Raise on an adapter's weight for a module that the block had before conversion."""
    for key in keys:
        _, found, rest = key.partition(prefix)
        if found and not rest.startswith("moe.") and rest not in adapter._their_keys:
            raise ValueError(
                f"an adapter for a converted model must have been made on one, got {key!r}; load "
                "it onto the unconverted model, and merge it there or run it with use_backend"
            )


def _load_as_ours(adapter: Any, state_dict: dict[str, Any], prefix: str, *args: Any) -> None:
    _, _, missing, unexpected, _ = args
    refuse_foreign_keys(adapter, (key for key in state_dict if ".lora_" in key), prefix)
    if _is_adapted(adapter):
        return
    given, theirs = _pop_under(state_dict, prefix), adapter.state_dict()
    missing.extend(prefix + key for key in theirs if key not in given)
    unexpected.extend(prefix + key for key in given if key not in theirs)
    # A shard of a checkpoint may hold only one half of a tensor of ours: the other stays as it is.
    is_part = any(key not in given for key in theirs)
    for key in theirs.keys() & given.keys():
        theirs[key] = given[key].to(theirs[key].device) if is_part else given[key]
    ours = read_block(
        Source(theirs, theirs.__getitem__, prefix), adapter.moe.config, adapter._scheme
    )
    state_dict.update({f"{prefix}moe.{key}": value for key, value in ours.items()})
