"""Starting an MoE layer from a trained dense MLP."""

import copy
import functools
import itertools
from collections.abc import Iterator
from typing import cast

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from moe_ref._checks import check_type
from moe_ref.activations import activate
from moe_ref.config import Activation, MoEConfig, RouterConfig
from moe_ref.hf.activation_probe import same_function
from moe_ref.layer import MoELayer
from moe_ref.layer.experts import Experts

Projection = tuple[Tensor, Tensor]  # weight and bias


@torch.no_grad()
def upcycle(mlp: nn.Module, num_experts: int, top_k: int, *, backend: str = "auto") -> MoELayer:
    """Return a layer whose experts are all copies of ``mlp``, with a new random router.

    A token's weights sum to 1, so the output equals the MLP's, whichever experts it picks.

    Args:
        mlp: Two or three linear layers around one of our activations, under any names. Their
            roles are found by running the MLP. If no expert can compute the same function, this
            raises.
        num_experts: The number of experts, E.
        top_k: The number of experts per token, K. It must be at least 2.
        backend: As for :class:`~moe_ref.MoELayer`.
    """
    check_type("mlp", mlp, nn.Module)
    if top_k == 1:
        raise ValueError(
            "top_k must be at least 2 to upcycle, got 1; a token's only routing weight would "
            "always be 1, so the router would get no gradient"
        )
    activation, first, down = _identify(copy.deepcopy(mlp).to("cpu", torch.float64).eval())
    biased = any(linear.bias is not None for linear in _linears(mlp))
    hidden_size, expert_size = down[0].shape
    sizes, router = (hidden_size, expert_size, num_experts, top_k), RouterConfig(normalize=True)
    config = MoEConfig(*sizes, activation, linear_bias=biased, router=router)
    like = _linears(mlp)[0].weight
    layer = MoELayer(config, backend, device=like.device, dtype=like.dtype)
    values = (first[0], down[0], first[1], down[1])
    for stack, value in zip(cast(Experts, layer.experts).tensors(), values, strict=True):
        if stack is not None:
            stack.copy_(value.to(like))
    return layer.train(mlp.training)


def _linears(mlp: nn.Module) -> list[nn.Linear]:
    return [module for module in mlp.modules() if isinstance(module, nn.Linear)]


def _identify(mlp: nn.Module) -> tuple[Activation, Projection, Projection]:
    for activation, first, down in _candidate_experts(_linears(mlp)):
        if same_function(functools.partial(_expert, activation, first, down), mlp, len(down[0])):
            return activation, first, down
    raise ValueError(
        "mlp must be two or three nn.Linear layers around SwiGLU, GeGLU, exact GELU, ReLU or "
        f"squared ReLU, and nothing else; this {type(mlp).__name__} computes a different function"
    )


def _expert(activation: Activation, first: Projection, down: Projection, x: Tensor) -> Tensor:
    return F.linear(activate(F.linear(x, *first), activation), *down)


def _candidate_experts(
    linears: list[nn.Linear],
) -> Iterator[tuple[Activation, Projection, Projection]]:
    """Every assignment of these layers to gate, up and down that fits, with each activation."""
    for *firsts, last in itertools.permutations(linears) if len(linears) in (2, 3) else ():
        if all(linear.in_features == last.out_features for linear in firsts):
            weights, biases = zip(*map(_projection, firsts), strict=True)
            first = torch.cat(weights), torch.cat(biases)
            names = {1: ("gelu", "relu", "relu2"), 2: ("swiglu", "geglu")}
            for halves, options in names.items():
                if len(first[0]) == halves * last.in_features:
                    yield from ((Activation(name), first, _projection(last)) for name in options)


def _projection(linear: nn.Linear) -> Projection:
    zeros = linear.weight.new_zeros(linear.out_features)
    return linear.weight, zeros if linear.bias is None else linear.bias
