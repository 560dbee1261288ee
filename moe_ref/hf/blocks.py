"""From a transformers MoE block to an ``MoELayer``, and back into the model."""

import copy
import functools
from collections.abc import Mapping
from dataclasses import replace
from typing import Any, TypeVar

import torch
from torch import nn
from torch.nn.utils.parametrize import is_parametrized

from moe_ref._checks import check_choice, check_type
from moe_ref._compat import is_initialised, offload_hook
from moe_ref._on_import import on_import
from moe_ref.backends.choice import BACKENDS
from moe_ref.config import MoEConfig
from moe_ref.control.patching import unwrapped
from moe_ref.hf.activations import recognise
from moe_ref.hf.adapter import BlockAdapter, initialise, scheme_in_memory
from moe_ref.hf.checkpoint.block_state import State, fill, read_block
from moe_ref.hf.checkpoint.source import Source
from moe_ref.hf.foreign import guard_peft, guard_transformers
from moe_ref.hf.interface import is_interface_experts, is_sharded, router_outputs
from moe_ref.hf.padding import tell_of_padding
from moe_ref.layer import MoELayer
from moe_ref.presets.families import FAMILIES, family_config, text_model_keys
from moe_ref.routing import route
from moe_ref.routing.forced import forced_routing
from moe_ref.routing.hashing import check_table

Model = TypeVar("Model", bound=nn.Module)


def from_block(block: nn.Module, config: Any, *, backend: str = "auto") -> MoELayer:
    """Return an ``MoELayer`` with a copy of the block's weights, that computes the same function.

    Args:
        block: The router, the experts and the shared expert: ``model.model.layers[i].mlp``.
        config: The model's config, of a family in :func:`~moe_ref.presets.from_transformers`.
            For another family with the same keys, say what it computes with an ``MoEConfig``.
        backend: As for :class:`~moe_ref.MoELayer`.
    """
    check_type("block", block, nn.Module)
    if not _is_block(block):
        raise ValueError(
            f"block must hold `experts` that use transformers' experts interface, got "
            f"{type(block).__name__}"
        )
    _check_plain(block, "block")
    if not isinstance(config, MoEConfig):
        config = _layer_config(block, config)
        _check_router(block, config)
    return _build(block, config, backend, clone=True)


def convert(model: Model, *, backend: str = "auto") -> Model:
    """Replace every MoE block of a transformers model by an ``MoELayer``, and return the model.

    Parameters change their names and order, so never load the optimiser state of an unconverted
    model, as resuming its ``Trainer`` checkpoint does: it would land on other tensors. Make the
    optimiser and any adapter after converting. To fine-tune, prefer :func:`use_backend`.

    The model generates, trains, captures router logits and saves as before: its state dict keeps
    transformers' keys and layouts. Each layer is the block's ``.moe``. If any block cannot be
    converted, none is.
    """
    check_type("model", model, nn.Module)
    check_choice("backend", backend, BACKENDS)
    names = [name for name, module in model.named_modules() if name and _is_block(module)]
    if not names:
        raise ValueError(
            f"model must hold unconverted MoE blocks of one of {', '.join(FAMILIES)}; found none "
            f"in {type(model).__name__}. For one block, use from_block"
        )
    configs = {name: _checked_config(model.get_submodule(name), name) for name in names}
    for name, config in configs.items():  # one at a time, so that few weights exist twice
        block = model.get_submodule(name)
        model.set_submodule(name, BlockAdapter(block, _build(block, config, backend, clone=False)))
    for whole in (each for each in model.modules() if hasattr(each, "base_model_prefix")):
        adapters = [each for each in whole.modules() if isinstance(each, BlockAdapter)]
        if adapters and "layers" in dict(whole.named_children()):
            tell_of_padding(whole, adapters)
        if not all(map(is_initialised, adapters)):
            vars(whole)["initialize_weights"] = functools.partial(initialise, whole)
    return model


def _is_block(module: nn.Module) -> bool:
    experts = getattr(module, "experts", None)
    return isinstance(experts, nn.Module) and is_interface_experts(unwrapped(experts))


def _check_plain(block: nn.Module, name: str) -> None:
    """The layer takes the block's weights, and would lose whatever surrounds them."""
    for module in block.modules():
        faults = {
            "offloaded": offload_hook(module) is not None,
            "sharded": any(map(is_sharded, module.parameters(recurse=False))),
            "wrapped, as by an adapter": unwrapped(module) is not module,
            "parametrised": is_parametrized(module),
        }
        for fault in filter(faults.get, faults):
            raise ValueError(
                f"{name} must hold plain weights, got a {type(module).__name__} that is {fault}; "
                "convert first, or take use_backend, which keeps the model's modules"
            )


@torch.no_grad()
def _check_router(block: Any, config: MoEConfig) -> None:
    """A router keeps its own copy of the config's settings, and either may have been edited.

    So run it, with small random weights in place of its own, beside the one that we would build.
    """
    probe = copy.copy(block.gate if hasattr(block, "gate") else block.router)
    generator, table = torch.Generator().manual_seed(0), getattr(probe, "tid2eid", None)
    with torch.device("cpu"), torch.autocast("cpu", enabled=False):
        draw = functools.partial(torch.randn, generator=generator, dtype=torch.float32)
        x, tokens = draw(64, config.hidden_size), torch.arange(64)
        weight = draw(config.num_experts, config.hidden_size) / config.hidden_size**0.5
        zeros = x.new_zeros(config.num_experts)
        ids = None if table is None else forced_routing(64, config.num_experts, config.top_k)
        vars(probe).update(weight=weight, bias=zeros, e_score_correction_bias=zeros, tid2eid=ids)
        inputs = (x,) if ids is None else (x, tokens)
        _, weights, chosen = router_outputs(type(probe).forward(probe, *inputs))
        bias = zeros if config.router.selection_bias else None
        ours = route(x @ weight.T, config.top_k, config.router, selection_bias=bias, expert_ids=ids)
        by_expert = x.new_zeros(64, config.num_experts).scatter
        gaps = by_expert(1, chosen, weights.float()) - by_expert(1, ours.expert_ids, ours.weights)
    if (gaps.abs().amax(dim=1) > 1e-4).sum() > 1:  # one token may have met a tie
        raise ValueError(
            f"{type(probe).__name__} must route as the model's config says, with top_k="
            f"{config.top_k} and {config.router}; one of the two was changed after loading"
        )


def _layer_config(block: Any, model_config: Any) -> MoEConfig:
    values = model_config.to_dict() if hasattr(model_config, "to_dict") else model_config
    check_type("config", values, Mapping)
    hashed = hasattr(getattr(block, "gate", None), "tid2eid")
    config = family_config(text_model_keys(values), hashed)
    # Some releases fix the clamp in code, whatever the config says, so ask the module itself.
    if (known := recognise(block.experts)) is None:
        raise ValueError(
            f"the activation of {type(block.experts).__name__} must be one that MoEConfig can "
            "name; use_backend runs any activation"
        )
    return replace(config, activation=known[0])


def _checked_config(block: Any, name: str) -> MoEConfig:
    """Everything that could fail, tried on shapes alone."""
    _check_plain(block, name)
    config = _layer_config(block, block.experts.config)
    tensors = block.state_dict()
    source = Source(tensors, lambda key: tensors[key].to("meta"), f"{name}.")
    read_block(source, config, scheme_in_memory(block))
    if (vocab_size := config.router.hash_vocab_size) is not None:
        check_table(block.gate.tid2eid, vocab_size, config.num_experts, config.top_k)
    _check_router(block, config)
    return config


def _build(block: nn.Module, config: MoEConfig, backend: str, clone: bool) -> MoELayer:
    tensors = block.state_dict(keep_vars=True)
    with torch.inference_mode(False), torch.enable_grad():  # to see which results need a gradient
        state = read_block(
            Source(tensors, tensors.__getitem__, ""), config, scheme_in_memory(block)
        )
        trained = {key: value.requires_grad for key, value in state.items()}
        layer = MoELayer(config, backend, device="meta")
        fill(layer, _copies(state) if clone else state)
    for key, parameter in layer.named_parameters():
        parameter.requires_grad_(trained[key])
    return layer.train(block.training)


def _copies(state: State) -> State:
    return {key: value.detach().clone() for key, value in state.items()}


on_import("peft.peft_model", guard_peft)
on_import("transformers.integrations.peft", guard_transformers)
