"""Reading a module that follows transformers' experts interface, without importing it."""

from typing import Any

from torch import Tensor, nn

from moe_ref._compat import experts_activation, tensors_in
from moe_ref.config import Activation
from moe_ref.weights import ExpertWeights, LowRank
from moe_ref.weights.parameter import PackedWeight, unwrap

# During a call, an experts module may hold LoRA's (a, b, scale) for a weight's name under this one.
ADAPTERS = "_moe_ref_adapters"


def is_interface_experts(module: nn.Module) -> bool:
    # Its own attributes: a wrapper passes on those of what it wraps.
    return {"has_gate", "is_transposed"} <= vars(module).keys() and hasattr(module, "down_proj")


def expert_weights(experts: Any, known: tuple[Activation, bool] | None = None) -> ExpertWeights:
    """Views of the module's weights, with its own activation unless that is a ``known`` one."""
    name = "gate_up_proj" if experts.has_gate else "up_proj"
    first, down = getattr(experts, name), experts.down_proj
    first, down = (_projection(weight, experts.is_transposed) for weight in (first, down))
    if adapters := vars(experts).get(ADAPTERS):
        first = LowRank(first, *adapters[name]) if name in adapters else first
        down = LowRank(down, *adapters["down_proj"]) if "down_proj" in adapters else down
    first_bias = getattr(experts, f"{name}_bias") if experts.has_bias else None
    down_bias = experts.down_proj_bias if experts.has_bias else None
    activation, interleaved = known or (experts_activation(experts), False)
    return ExpertWeights(first, down, first_bias, down_bias, activation, interleaved)


def _projection(weight: Tensor, transposed: bool) -> Any:
    if isinstance(weight, PackedWeight):
        return unwrap(weight)
    return weight.mT if transposed else weight


def is_sharded(tensor: object) -> bool:
    return hasattr(tensor, "placements")  # a DTensor, without importing torch.distributed


def router_outputs(output: Any) -> list[Tensor]:
    """What a router returned, as logits, weights, ids. Granite's once had them the other way."""
    tensors = tensors_in(output)
    return tensors if tensors[0].is_floating_point() else tensors[::-1]
