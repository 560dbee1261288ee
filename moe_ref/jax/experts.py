"""The whole expert block as one function."""

from functools import partial

import jax
import jax.numpy as jnp
from jax import Array

from moe_ref._checks import check_choice, check_type
from moe_ref.config import Activation
from moe_ref.jax._arrays import FLOATS, at_least_fp32, check_array, checked_ids
from moe_ref.jax.activations import ActivationLike, activate
from moe_ref.jax.backends import BACKENDS, choose_backend, choose_tile
from moe_ref.jax.grouped import grouped_linear
from moe_ref.jax.permutation import lay_out, permute, unpermute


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
    """Plan, permute, project twice, unpermute. At most ``max_slots`` ids are not empty."""
    gate_up_proj, down_proj, gate_up_bias, down_bias = parameters
    num_experts, dtype = len(down_proj), x_TD.dtype
    backend = choose_backend(backend, dtype)
    layout = lay_out(ids_TK, num_experts, choose_tile(backend, max_slots, num_experts), max_slots)
    real_R1 = (layout.slot_of_row < ids_TK.size)[:, None]
    linear = partial(grouped_linear, plan=layout, backend=backend)

    # The down projection is linear, so the routing weight may go in before it. Backward then
    # has no use for the [R, D] outputs, and the checkpoint keeps h and nothing made from it.
    @jax.checkpoint
    def weighted_activation(h: Array, weight_R1: Array) -> Array:
        h = jnp.where(real_R1, h, 0)  # a callable may not be finite on padding, in either pass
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
