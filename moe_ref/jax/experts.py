"""The experts: two grouped matmuls with an activation between them.

:func:`apply_experts` is the whole block, from tokens to tokens. :func:`grouped_mlp` and
:func:`activate` are its stages, for rows that you have sorted yourself.
"""

from collections.abc import Callable
from functools import partial

import jax
import jax.numpy as jnp
from jax import Array

from moe_ref._checks import check_choice, check_type
from moe_ref.config import Activation
from moe_ref.jax._arrays import FLOATS, at_least_fp32, check_array, checked_ids
from moe_ref.jax.grouped import BACKENDS, choose_backend, choose_tile, grouped_linear
from moe_ref.jax.permutation import Plan, build_plan, permute, unpermute

ActivationLike = str | Activation | Callable[[Array], Array]


def apply_experts(
    x: Array,
    expert_ids: Array,
    weights: Array,
    gate_up_proj: Array,
    down_proj: Array,
    *,
    activation: ActivationLike = "swiglu",
    gate_up_bias: Array | None = None,
    down_bias: Array | None = None,
    interleaved: bool = False,
    backend: str = "auto",
) -> Array:
    """Return ``y[t] = sum_k weights[t, k] * expert[expert_ids[t, k]](x[t])``, ``[T, D]``.

    The experts compute in the dtype of ``x``, and their parameters are cast to it.

    Args:
        x: ``[T, D]``.
        expert_ids: ``[T, K]`` integers. The id E marks an empty slot; repeats add up. An id
            outside ``0..E`` raises if it is concrete, and counts as empty if it is traced.
        weights: ``[T, K]``, in any float dtype.
        gate_up_proj: ``[E, 2F, D]``, gate rows first; ``[E, F, D]`` for an ungated activation.
        down_proj: ``[E, D, F]``.
        activation: A name, an :class:`~moe_ref.Activation`, or a callable from the first
            projection to ``[..., F]``.
        gate_up_bias: ``[E, 2F]``, or ``[E, F]``.
        down_bias: ``[E, D]``.
        interleaved: Gate and up alternate in ``gate_up_proj`` and its bias, gate first.
        backend: ``"auto"``, ``"pallas"`` or ``"portable"``; see :func:`moe`.
    """
    activation = activation if callable(activation) else Activation.of(activation)
    check_type("interleaved", interleaved, bool)
    check_choice("backend", backend, BACKENDS)
    parameters = (gate_up_proj, down_proj, gate_up_bias, down_bias)
    _check_parameters(x, *parameters, activation)
    ids = checked_ids(expert_ids, (len(x), "K"), len(down_proj))
    check_array("weights", weights, ids.shape, FLOATS)
    return run_experts(x, ids, weights, parameters, activation, backend, ids.size, interleaved)


@partial(jax.jit, static_argnames=("activation", "interleaved", "backend", "max_slots"))
def run_experts(
    x_TD: Array,
    ids_TK: Array,
    weights_TK: Array,
    parameters: tuple[Array, Array, Array | None, Array | None],
    activation: ActivationLike,
    backend: str,
    max_slots: int,
    interleaved: bool = False,
) -> Array:
    """Sort the slots by expert, run both projections, and add up each token's results.

    The arguments are already checked. ``max_slots`` is an upper bound on the number of slots that
    are not empty, and sets the size of the sorted buffer.
    """
    gate_up_proj, down_proj, gate_up_bias, down_bias = parameters
    num_experts, dtype = len(down_proj), x_TD.dtype
    backend = choose_backend(backend, dtype)
    layout = build_plan(
        ids_TK, num_experts, choose_tile(backend, max_slots, num_experts), max_slots
    )
    real_R1 = (layout.slot_of_row < ids_TK.size)[:, None]
    linear = partial(grouped_linear, plan=layout, backend=backend)

    # The down projection is linear, so the routing weight can be applied before it. Backward then
    # does not need the [R, D] outputs. jax.checkpoint saves only h, and recomputes the activation.
    @jax.checkpoint
    def weighted_activation(h: Array, weight_R1: Array) -> Array:
        # On padding rows, a custom activation or its gradient might not be finite.
        h = jnp.where(real_R1, h, 0)
        a = activate(h, activation, interleaved=interleaved)
        check_array("the activation's result", a, (len(h), down_proj.shape[2]), FLOATS)
        return jnp.where(real_R1, at_least_fp32(a) * weight_R1, 0).astype(dtype)

    rows_RD, weight_R = permute(x_TD, layout, weights_TK)
    a_RF = weighted_activation(linear(rows_RD, gate_up_proj, bias=gate_up_bias), weight_R[:, None])
    out_RD = linear(a_RF, down_proj)
    if down_bias is not None:
        out_RD = out_RD + linear(weight_R[:, None].astype(dtype), down_bias[..., None])
    return unpermute(out_RD, layout)


def _check_parameters(
    x: Array,
    gate_up_proj: Array,
    down_proj: Array,
    gate_up_bias: Array | None,
    down_bias: Array | None,
    activation: ActivationLike,
) -> None:
    check_array("x", x, ("T", "D"), FLOATS)
    check_array("down_proj", down_proj, ("E", x.shape[1], "F"), FLOATS)
    if down_proj.size == 0:
        raise ValueError(f"E, D and F must be at least 1, got down_proj {list(down_proj.shape)}")
    num_experts, hidden_size, expert_size = down_proj.shape
    width: int | str = "N"
    if isinstance(activation, Activation):
        width = 2 * expert_size if activation.gated else expert_size
    check_array("gate_up_proj", gate_up_proj, (num_experts, width, hidden_size), FLOATS)
    if gate_up_bias is not None:
        check_array("gate_up_bias", gate_up_bias, gate_up_proj.shape[:2], FLOATS)
    if down_bias is not None:
        check_array("down_bias", down_bias, (num_experts, hidden_size), FLOATS)


def grouped_mlp(
    rows: Array,
    gate_up_proj: Array,
    down_proj: Array,
    plan: Plan,
    *,
    activation: ActivationLike = "swiglu",
    gate_up_bias: Array | None = None,
    down_bias: Array | None = None,
    interleaved: bool = False,
    backend: str = "auto",
) -> Array:
    """Run each group of ``rows`` (``[R, D]``) through its expert: project, activate, project.

    ``gate_up_proj`` is ``[E, 2F, D]`` (``[E, F, D]`` if ungated) and ``down_proj`` is
    ``[E, D, F]``.
    """
    h = grouped_linear(rows, gate_up_proj, plan, gate_up_bias, backend=backend)
    a = activate(h, activation, interleaved=interleaved)
    check_array("down_proj", down_proj, (len(gate_up_proj), "D", a.shape[-1]), FLOATS)
    return grouped_linear(a, down_proj, plan, down_bias, backend=backend)


def activate(
    h: Array, activation: ActivationLike = "swiglu", *, interleaved: bool = False
) -> Array:
    """Map the first projection ``h`` (``[..., 2F]`` if gated, else ``[..., F]``) to ``[..., F]``.

    The gate is the first half of ``h``, or its even columns if ``interleaved``. The arithmetic
    is fp32, rounded once. A callable receives ``h`` unchanged, and must split it itself.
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
        # jnp.clip would halve the gradient of a value that is exactly on the limit.
        gate = jnp.where(gate > limit, limit, gate)
        up = jnp.where(abs(up) > limit, limit * jnp.sign(up), up)
    return gate * jax.nn.sigmoid(activation.alpha * gate) * (up + activation.up_offset)


def _ungated(h: Array, activation: Activation) -> Array:
    if activation.name == "gelu":
        return jax.nn.gelu(h, approximate=False)  # JAX's default is the tanh approximation
    return jax.nn.relu(h) ** 2 if activation.name == "relu2" else jax.nn.relu(h)
