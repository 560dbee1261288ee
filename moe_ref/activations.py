"""The nonlinearity between an expert's two projections."""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

from moe_ref._checks import check_type
from moe_ref._tensors import FLOATS, at_least_fp32, check_tensor
from moe_ref.config import Activation

__all__ = ["activate"]

ActivationLike = str | Activation | Callable[[Tensor], Tensor]


def activate(
    h: Tensor, activation: ActivationLike = "swiglu", *, interleaved: bool = False
) -> Tensor:
    """Map the first projection ``h`` (``[..., 2F]`` if gated, else ``[..., F]``) to ``[..., F]``.

    The gate is the first half of ``h``, or its even columns if ``interleaved``. The arithmetic
    is fp32, rounded once. A callable gets ``h`` as it is and does its own splitting.
    """
    check_tensor("h", h, None, FLOATS)
    activation = read_activation(activation, interleaved)
    if not callable(activation) and activation.gated and (h.ndim == 0 or h.shape[-1] % 2):
        raise ValueError(f"h must have shape [..., 2F] for {activation.name}, got {list(h.shape)}")
    return activation(h) if callable(activation) else apply_activation(h, activation, interleaved)


def apply_activation(h: Tensor, activation: Activation, interleaved: bool = False) -> Tensor:
    if not activation.gated:
        return _ungated(at_least_fp32(h), activation).to(h.dtype)
    wide = at_least_fp32(h)
    gate, up = wide.unflatten(-1, (-1, 2)).unbind(-1) if interleaved else wide.chunk(2, dim=-1)
    return _gated(gate, up, activation).to(h.dtype)


def _gated(gate: Tensor, up: Tensor, activation: Activation) -> Tensor:
    if activation.name == "geglu":
        return F.gelu(gate) * up
    if activation.limit is not None:
        gate = gate.clamp(max=activation.limit)
        up = up.clamp(-activation.limit, activation.limit)
    if activation.up_offset:
        up = up + activation.up_offset
    if activation.alpha != 1:
        return gate * torch.sigmoid(activation.alpha * gate) * up
    return F.silu(gate) * up


def _ungated(h: Tensor, activation: Activation) -> Tensor:
    if activation.name == "gelu":
        return F.gelu(h)
    return F.relu(h).square() if activation.name == "relu2" else F.relu(h)


def read_activation(
    activation: ActivationLike, interleaved: bool
) -> Activation | Callable[[Tensor], Tensor]:
    """Turn a name into an :class:`Activation`, and check that it suits the layout."""
    check_type("interleaved", interleaved, bool)
    found = activation if callable(activation) else Activation.of(activation)
    if interleaved and (callable(found) or not found.gated):
        raise ValueError(
            f"interleaved=True needs 'swiglu' or 'geglu' (a callable splits its own input), "
            f"got activation={activation!r}"
        )
    return found
