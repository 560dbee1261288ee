"""The nonlinearity between an expert's two projections."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array

from moe_ref._checks import check_type
from moe_ref.config import Activation
from moe_ref.jax._arrays import FLOATS, at_least_fp32, check_array

ActivationLike = str | Activation | Callable[[Array], Array]


def activate(
    h: Array, activation: ActivationLike = "swiglu", *, interleaved: bool = False
) -> Array:
    """Map the first projection ``h`` (``[..., 2F]`` if gated, else ``[..., F]``) to ``[..., F]``.

    The gate is the first half of ``h``, or its even columns if ``interleaved``. The arithmetic
    is fp32, rounded once. A callable gets ``h`` as it is and does its own splitting.
    """
    check_array("h", h, None, FLOATS)
    check_type("interleaved", interleaved, bool)
    if interleaved and (callable(activation) or not Activation.of(activation).gated):
        raise ValueError(
            f"interleaved=True needs 'swiglu' or 'geglu' (a callable splits its own input), "
            f"got activation={activation!r}"
        )
    if callable(activation):
        return activation(h)
    activation, h = Activation.of(activation), jnp.asarray(h)
    if not activation.gated:
        return _ungated(at_least_fp32(h), activation).astype(h.dtype)
    if h.ndim == 0 or h.shape[-1] % 2:
        raise ValueError(f"h must have shape [..., 2F] for {activation.name}, got {list(h.shape)}")
    gate, up = (h[..., 0::2], h[..., 1::2]) if interleaved else jnp.split(h, 2, axis=-1)
    return _gated(at_least_fp32(gate), at_least_fp32(up), activation).astype(h.dtype)


def _gated(gate: Array, up: Array, activation: Activation) -> Array:
    if activation.name == "geglu":
        return jax.nn.gelu(gate, approximate=False) * up
    if (limit := activation.limit) is not None:
        # Not jnp.clip, which halves the gradient of a value that is exactly on the limit.
        gate = jnp.where(gate > limit, limit, gate)
        up = jnp.where(abs(up) > limit, limit * jnp.sign(up), up)
    return gate * jax.nn.sigmoid(activation.alpha * gate) * (up + activation.up_offset)


def _ungated(h: Array, activation: Activation) -> Array:
    if activation.name == "gelu":
        return jax.nn.gelu(h, approximate=False)  # JAX's default is the tanh approximation
    return jax.nn.relu(h) ** 2 if activation.name == "relu2" else jax.nn.relu(h)
