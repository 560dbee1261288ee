"""Our expert block behind transformers' experts interface."""

import functools
from collections.abc import Callable
from types import ModuleType
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor, nn

from moe_ref._checks import check_choice, check_type
from moe_ref._compat import activation_parts, post_expert_norm, select_experts_implementation
from moe_ref._io import import_extra
from moe_ref._on_import import on_import
from moe_ref._tensors import FLOATS, at_least_fp32, autocast_dtype
from moe_ref.backends.choice import BACKENDS
from moe_ref.backends.experts import run_experts
from moe_ref.config import Activation
from moe_ref.hf.activations import SETTINGS, recognise
from moe_ref.hf.interface import expert_weights, is_interface_experts
from moe_ref.hf.lora import keep_adapters_apart

Model = TypeVar("Model", bound=nn.Module)


def use_backend(model: Model, backend: str = "auto") -> Model:
    """Make a transformers model run its experts on :func:`~moe_ref.apply_experts`, and return it.

    The model keeps its modules, routers, weights and checkpoints. PEFT's adapters on the experts,
    added before or after, run as :class:`~moe_ref.weights.LowRank` projections. An activation that
    the fused kernels do not know runs unfused, through the model's own function;
    ``backend="triton"`` refuses it. To go back, call
    ``model.set_experts_implementation("grouped_mm")``.
    """
    check_type("model", model, nn.Module)
    check_choice("backend", backend, BACKENDS)
    import_extra("transformers.integrations.moe")
    found: list[Any] = [module for module in model.modules() if is_interface_experts(module)]
    if not found:
        raise ValueError(
            f"model must use transformers' experts interface, but {type(model).__name__} would "
            "never call it. Dense and converted models, Llama 4, DBRX and Switch do not"
        )
    for experts in found:
        _check_experts(experts, backend)
    for experts in found:
        select_experts_implementation(experts, _name(backend))
    return model


def experts_forward(
    experts: Any, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor, *, backend: str
) -> Tensor:
    """What transformers calls in place of an experts module's own ``forward``."""
    weights = expert_weights(experts, _known_activation(experts))  # views, not copies
    x = hidden_states
    if x.dtype != (dtype := experts.down_proj.dtype) and not autocast_dtype(x):
        x = x.to(dtype)
    # The model made these inputs, so they go unchecked. Its sentinel id is our empty one.
    run = _norm_then_weigh(experts) if vars(experts).get("has_post_expert_norm") else run_experts
    y = run(x, top_k_index, top_k_weights, weights, backend)
    return y if y.dtype == hidden_states.dtype else y.to(hidden_states.dtype)


def _norm_then_weigh(experts: Any) -> Callable[..., Tensor]:
    """A norm stands between an expert and its weight, so each slot runs as a token of its own."""

    def run(x: Tensor, ids_TK: Tensor, weights_TK: Tensor, *how: Any) -> Tensor:
        num_experts, ids_R = len(experts.down_proj), ids_TK.flatten()
        rows_RD = x[:, None].expand(-1, ids_TK.shape[1], -1).flatten(0, 1)
        rows_RD = run_experts(rows_RD, ids_R[:, None], weights_TK.new_ones(len(ids_R), 1), *how)
        rows_RD = post_expert_norm(experts, rows_RD, ids_R.clamp(0, num_experts - 1))
        used_TK = (ids_TK >= 0) & (ids_TK < num_experts)
        slots_TKD = at_least_fp32(rows_RD).unflatten(0, ids_TK.shape).where(used_TK[..., None], 0)
        return (slots_TKD * weights_TK.where(used_TK, 0)[..., None]).sum(dim=1)

    return run


class _Recognised(NamedTuple):
    """Kept on the module. So a process that unpickles the model imports, and registers, us."""

    settings: tuple[Any, ...]
    activation: tuple[Activation, bool] | None


def _known_activation(experts: Any) -> tuple[Activation, bool] | None:
    """Recognise the activation once, and again if one of its settings is changed."""
    last = getattr(experts, "_moe_ref_recognised", None)
    if not torch.compiler.is_compiling():
        settings = (*activation_parts(experts), *map(vars(experts).get, SETTINGS))
        if last is None or last.settings != settings:
            last = experts._moe_ref_recognised = _Recognised(settings, recognise(experts))
    return None if last is None else last.activation


def _check_experts(experts: Any, backend: str) -> None:
    if (dtype := experts.down_proj.dtype) not in FLOATS:
        raise TypeError(
            f"the experts' dtype must be one of {FLOATS}, got {dtype}; read a quantised "
            "checkpoint with load_model"
        )
    if _known_activation(experts) is None and backend == "triton":
        raise ValueError(
            f"backend='triton' cannot run: the activation of {type(experts).__name__} is not one "
            "that it fuses. backend='auto' runs it unfused"
        )


def _name(backend: str) -> str:
    return "moe_ref" if backend == "auto" else f"moe_ref_{backend}"


def _register(moe: ModuleType) -> None:
    for backend in BACKENDS:
        forward = functools.partial(experts_forward, backend=backend)
        moe.ExpertsInterface.register(_name(backend), forward)


on_import("transformers.integrations.moe", _register)
on_import("peft.tuners.lora.layer", keep_adapters_apart)
