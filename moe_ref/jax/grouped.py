"""The experts' two projections over rows that are already sorted by expert."""

import jax.numpy as jnp
from jax import Array

from moe_ref._checks import check_type
from moe_ref.jax._arrays import FLOATS, check_array, concrete, vary_together
from moe_ref.jax.activations import ActivationLike, activate
from moe_ref.jax.backends import choose_backend, matmul
from moe_ref.jax.permutation import Plan


def grouped_linear(
    rows: Array, weight: Array, plan: Plan, bias: Array | None = None, *, backend: str = "auto"
) -> Array:
    """Return ``rows[group e] @ weight[e].T + bias[e]`` for every group, as ``[R, N]``.

    Caveat: the padding rows inside a group are multiplied like any other, so keep them finite.
    Rows past the last group give zeros and get zero gradient, whatever they hold.

    Args:
        rows: ``[R, D]``, as :func:`permute` lays them out.
        weight: ``[E, N, D]``. It is cast to the dtype of ``rows``.
        plan: The layout. It stands in for group sizes, because traced sizes could not be
            checked for alignment.
        bias: ``[E, N]``.
        backend: ``"auto"``, ``"portable"`` or ``"pallas"``, which needs a Hopper GPU, 16-bit
            rows and an alignment that is a multiple of 128.
    """
    _check_plan(plan)
    check_array("rows", rows, (len(plan.slot_of_row), "D"), FLOATS)
    check_array("weight", weight, (len(plan.group_sizes), "N", rows.shape[1]), FLOATS)
    rows = jnp.asarray(rows)
    backend = choose_backend(backend, rows.dtype, plan.alignment)
    if len(rows) == 0:
        out = jnp.zeros_like(rows, shape=(0, weight.shape[1]))
    else:
        operands = vary_together(rows, jnp.asarray(weight, rows.dtype), plan.group_sizes)
        out = matmul(backend, plan.alignment, True, *operands)
    if bias is not None:
        check_array("bias", bias, weight.shape[:2], FLOATS)
        # A bias is a weight whose input is 1. Indexing it by row would scatter-add in backward.
        ones = jnp.ones((len(rows), 1), rows.dtype)
        out = out + grouped_linear(ones, bias[..., None], plan, backend=backend)
    return out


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


def _check_plan(plan: Plan) -> None:
    """A plan's own sizes always pass. This catches one that was edited by hand."""
    check_type("plan", plan, Plan)
    sizes, num_rows = concrete(plan.group_sizes), len(plan.slot_of_row)
    if sizes is not None and (
        any(sizes < 0) or any(sizes % plan.alignment) or sum(sizes) > num_rows
    ):
        raise ValueError(
            f"plan.group_sizes must be multiples of the alignment {plan.alignment} that add up "
            f"to at most the {num_rows} rows, got {sizes.tolist()}"
        )
