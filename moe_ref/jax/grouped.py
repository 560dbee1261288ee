"""The grouped matmul: each group of sorted rows is multiplied by its own expert's weight.

There are two backends. ``"pallas"`` is the Hopper kernel in ``hopper.py``. ``"portable"`` runs on
any device, as a loop over tiles of rows that each belong to one expert. ``lax.ragged_dot`` computes
the same result, but on a CPU it multiplies every row by every expert.
"""

import warnings
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from moe_ref._checks import check_choice, check_type
from moe_ref.jax._arrays import (
    FLOATS,
    at_least_fp32,
    check_array,
    concrete,
    matmul_in_fp32,
    vary_together,
)
from moe_ref.jax.permutation import Plan, expert_of_tile

BACKENDS = ("auto", "pallas", "portable")
PALLAS_TILE = 128
_OLD_JAX = "it needs JAX 0.11 or newer, and so Python 3.12 or newer"


def grouped_linear(
    rows: Array, weight: Array, plan: Plan, bias: Array | None = None, *, backend: str = "auto"
) -> Array:
    """Apply a linear layer to each group of rows, using the weight of that group's expert.

    For the rows of expert ``e``, the result is ``rows @ weight[e].T + bias[e]``. The whole result
    has shape ``[R, N]``.

    The padding rows inside a group are multiplied like any other, so keep them finite. Rows past
    the last group give zeros and get zero gradient, whatever they hold.

    Args:
        rows: ``[R, D]``, as :func:`permute` lays them out.
        weight: ``[E, N, D]``. It is cast to the dtype of ``rows``.
        plan: The layout of ``rows``. PyTorch's version takes the group sizes, but traced sizes
            could not be checked for alignment.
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


def _check_plan(plan: Plan) -> None:
    """Catch a plan that was edited by hand. A plan made by :func:`plan` always passes."""
    check_type("plan", plan, Plan)
    sizes, num_rows = concrete(plan.group_sizes), len(plan.slot_of_row)
    if sizes is not None and (
        any(sizes < 0) or any(sizes % plan.alignment) or sum(sizes) > num_rows
    ):
        raise ValueError(
            f"plan.group_sizes must be multiples of the alignment {plan.alignment} that add up "
            f"to at most the {num_rows} rows, got {sizes.tolist()}"
        )


def choose_backend(backend: str, dtype: Any, tile: int = PALLAS_TILE) -> str:
    """Return ``"pallas"`` or ``"portable"``. Raise if a backend that was named cannot run."""
    check_choice("backend", backend, BACKENDS)
    if backend == "portable" or not (reason := _why_not_pallas(dtype, tile)):
        return "pallas" if backend == "auto" else backend
    if backend == "pallas":
        raise ValueError(f"backend='pallas' cannot run: {reason}")
    if reason.startswith(_OLD_JAX):  # warn only here, because the user can upgrade JAX
        warnings.warn(
            f"this GPU runs the slow portable loop in place of the Pallas kernel: {reason}. Pass "
            "backend='portable' to silence this warning",
            stacklevel=2,
        )
    return "portable"


def _why_not_pallas(dtype: Any, tile: int) -> str | None:
    if dtype not in (jnp.bfloat16, jnp.float16):
        return f"it takes bfloat16 or float16, got {dtype}"
    if tile % PALLAS_TILE:
        return f"it needs a plan whose alignment is a multiple of {PALLAS_TILE}, got {tile}"
    if not _has_hopper():
        return f"it needs a GPU of compute capability 9.0, got {jax.local_devices()[0].device_kind}"
    if jax.__version_info__ < (0, 11):
        return f"{_OLD_JAX}, got JAX {jax.__version__}"
    return None


def _has_hopper() -> bool:
    return getattr(jax.local_devices()[0], "compute_capability", None) == "9.0"


def choose_tile(backend: str, num_slots: int, num_experts: int) -> int:
    """Choose the number of rows in a tile.

    A taller tile makes more use of each weight that it loads, but a shorter one needs less padding.
    """
    if backend == "pallas":
        return PALLAS_TILE
    half_a_group = max(1, num_slots // (2 * num_experts))
    return min(128, 2 ** (half_a_group.bit_length() - 1))


def _run_on_backend(name: str, backend: str, *arrays: Array, **options: Any) -> Array:
    """Run the backend's version of ``"matmul"`` or ``"weight_grad"``."""
    loop = partial(portable_matmul if name == "matmul" else portable_weight_grad, **options)
    if backend == "portable":
        return loop(*arrays)
    from moe_ref.jax import hopper  # Pallas is slow to import

    # A process that has a GPU can still compile for its CPU.
    kernel = partial(getattr(hopper, name), **options)
    return lax.platform_dependent(*arrays, cuda=kernel, default=loop)


# If JAX differentiated the loop itself, it would add up a whole [E, N, D] gradient for every tile.
# So the gradients are written by hand. Those of `matmul` and `_weight_grad` are again calls of
# `matmul` and `_weight_grad`, which gives derivatives of any order.


@partial(jax.custom_vjp, nondiff_argnums=(0, 1, 2))
def matmul(backend: str, tile: int, transpose: bool, x: Array, w: Array, sizes: Array) -> Array:
    """``x[group e] @ w[e]``, or ``@ w[e].T``."""
    return _run_on_backend("matmul", backend, x, w, sizes, tile=tile, transpose=transpose)


@partial(jax.custom_vjp, nondiff_argnums=(0, 1))
def _weight_grad(backend: str, tile: int, left: Array, right: Array, sizes: Array) -> Array:
    """``left[group e].T @ right[group e]`` for every e."""
    return _run_on_backend("weight_grad", backend, left, right, sizes, tile=tile)


def _matmul_backward(backend: str, tile: int, transpose: bool, saved: Any, dy: Array) -> Any:
    x, w, sizes = saved
    dx = matmul(backend, tile, not transpose, dy, w, sizes)
    dw = _weight_grad(backend, tile, *((dy, x) if transpose else (x, dy)), sizes)
    return dx, dw, None


def _weight_grad_backward(backend: str, tile: int, saved: Any, dw: Array) -> Any:
    left, right, sizes = saved
    d_left = matmul(backend, tile, True, right, dw, sizes)
    return d_left, matmul(backend, tile, False, left, dw, sizes), None


matmul.defvjp(lambda *args: (matmul(*args), args[-3:]), _matmul_backward)
_weight_grad.defvjp(lambda *args: (_weight_grad(*args), args[-3:]), _weight_grad_backward)


def portable_matmul(
    rows: Array, weight: Array, group_sizes: Array, tile: int, transpose: bool
) -> Array:
    """``rows[group e] @ weight[e]``, or ``@ weight[e].T``. Unused tiles are skipped."""
    width = weight.shape[1 if transpose else 2]

    def multiply(block: Array, expert: Array) -> Array:
        matrix = weight[expert].T if transpose else weight[expert]
        return matmul_in_fp32(block, matrix).astype(rows.dtype)

    def skip(block: Array, expert: Array) -> Array:
        return jnp.zeros_like(block, shape=(tile, width))

    def one_tile(job: tuple[Array, Array]) -> Array:
        block, expert = job
        return lax.cond(expert < len(weight), multiply, skip, block, expert)

    blocks = rows.reshape(len(rows) // tile, tile, rows.shape[1])
    experts = expert_of_tile(group_sizes, len(rows), tile)
    return lax.map(one_tile, (blocks, experts)).reshape(len(rows), width)


def portable_weight_grad(left: Array, right: Array, group_sizes: Array, tile: int) -> Array:
    """``left[group e].T @ right[group e]`` for every e, summed tile by tile in fp32."""

    def add_tile(index: Array, total: Array) -> Array:
        a, b = (lax.dynamic_slice_in_dim(side, index * tile, tile) for side in (left, right))
        return total + matmul_in_fp32(a.T, b)

    def one_expert(span: tuple[Array, Array]) -> Array:
        zeros = at_least_fp32(jnp.zeros_like(left, shape=(left.shape[1], right.shape[1])))
        return lax.fori_loop(*span, add_tile, zeros).astype(left.dtype)

    ends = group_sizes.cumsum()
    return lax.map(one_expert, ((ends - group_sizes) // tile, ends // tile))
