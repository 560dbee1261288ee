"""Finding out which of our activations a transformers experts module computes, if any.

No flag tells us, because clamps and offsets are written in a private method. So the module's own
function is run on values from tiny to huge, and we use an activation only if it gives the same
numbers.
"""

import functools
import itertools
import math
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn

from moe_ref._compat import experts_activation
from moe_ref._models.transformers_block import expert_weights
from moe_ref.activations import activate
from moe_ref.config import Activation

_LIMITS, _ALPHAS = ("limit", "swiglu_limit"), ("alpha", "swiglu_alpha")
ACTIVATION_SETTINGS = (*_LIMITS, *_ALPHAS)


@torch.no_grad()
def recognise_activation(experts: Any) -> tuple[Activation, bool] | None:
    """Return the activation and whether gate and up are interleaved; ``None`` if unknown."""
    if _has_state(experts):
        return None
    weights, interleaved = expert_weights(experts), experts.has_gate and not experts.is_concatenated
    theirs = experts_activation(experts)
    for activation in _candidates(experts):
        ours = functools.partial(activate, activation=activation, interleaved=interleaved)
        if same_function(ours, lambda h: theirs(h[0])[None], weights.gate_up.shape[1]):
            return activation, interleaved
    return None


def same_function(ours: Callable[[Tensor], Tensor], theirs: Callable[..., Any], width: int) -> bool:
    """Compare two functions on rows of ``width`` random values.

    Small values tell GELU from its approximations, and large values reveal a clamp.
    """
    rows = max(16, 4096 // width)
    x = torch.randn(1, rows, width, generator=torch.Generator().manual_seed(0), device="cpu")
    x = x.double() * torch.logspace(-1, 4, rows, device="cpu")[:, None]
    expected, actual = ours(x), theirs(x.clone())
    if not isinstance(actual, Tensor) or actual.shape != expected.shape:
        return False
    return bool(((actual - expected).norm(dim=-1) <= 1e-6 * expected.norm(dim=-1) + 1e-8).all())


def _has_state(experts: nn.Module) -> bool:
    """An activation that learns, or draws random numbers, could match now and differ later."""
    tensors = itertools.chain(experts.named_parameters(), experts.named_buffers())
    known = ("gate_up_proj", "up_proj", "down_proj", "post_expert_norm")
    return any(not name.startswith(known) for name, _ in tensors) or any(
        isinstance(module, nn.Dropout | nn.RReLU) for module in experts.modules()
    )


def _candidates(experts: Any) -> Iterator[Activation]:
    if not experts.has_gate:
        yield from map(Activation, ("relu2", "gelu", "relu"))
        return
    yield Activation("geglu")
    limits = [None, *_positive_settings(experts, _LIMITS)]
    alphas = [1.0, *_positive_settings(experts, _ALPHAS)]
    # Candidates with a limit come first, so that a limit too large for the probe is not lost.
    for limit, alpha, offset in itertools.product(reversed(limits), alphas, (0.0, 1.0)):
        yield Activation("swiglu", limit, alpha, offset)


def _positive_settings(experts: Any, names: tuple[str, ...]) -> list[float]:
    values = (getattr(experts, name, None) for name in names)
    return [float(v) for v in values if isinstance(v, int | float) and 0 < v < math.inf]
