"""Local reordering: from token order to one group of rows per expert, and back."""

from dataclasses import dataclass, field
from functools import partial
from typing import overload

import jax
import jax.numpy as jnp
from jax import Array, lax

from moe_ref._checks import check_int, check_type
from moe_ref.jax._arrays import (
    FLOATS,
    INTEGERS,
    at_least_fp32,
    check_array,
    checked_ids,
    concrete,
    vary_together,
)


@jax.tree_util.register_dataclass
@dataclass(frozen=True, eq=False)
class Plan:
    """Which of R sorted rows holds each slot. Build one with :func:`plan`. It is a pytree.

    Slot ``k`` of token ``t`` has the number ``t * K + k``. In both maps, an index one past the
    end means "none".

    Attributes:
        row_of_slot: ``[T, K]``; R for an empty slot.
        slot_of_row: ``[R]``; ``T * K`` for a padding row.
        counts: ``[E]``, the slots of each expert.
        group_sizes: ``[E]``, the rows of each expert: ``counts`` rounded up to the alignment.
        alignment: The rows in a tile. Static under ``jit``.
    """

    row_of_slot: Array
    slot_of_row: Array
    counts: Array
    group_sizes: Array
    alignment: int = field(metadata={"static": True})


def plan(expert_ids: Array, num_experts: int, alignment: int = 1) -> Plan:
    """Sort the slots of ``expert_ids`` (``[T, K]``) by expert, keeping token order within each.

    Each group is padded to whole tiles of ``alignment`` rows. R is the most that any routing
    could need, so no shape depends on the ids and one compilation serves them all.

    Caveat: the grouped matmul works a tile at a time, so the default of 1 is correct but slow.
    """
    check_int("num_experts", num_experts, minimum=1)
    check_int("alignment", alignment, minimum=1)
    ids = checked_ids(expert_ids, ("T", "K"), num_experts)
    return build_plan(ids, num_experts, alignment, max_slots=ids.size)


@partial(jax.jit, static_argnames=("num_experts", "alignment", "max_slots"))
def build_plan(ids_TK: Array, num_experts: int, alignment: int, max_slots: int) -> Plan:
    """Build the plan for ids that are already checked. At most ``max_slots`` are not empty."""
    most_padding = min(num_experts, max_slots) * (alignment - 1)
    num_rows = (max_slots + most_padding) // alignment * alignment

    position = jnp.arange(ids_TK.size, dtype=jnp.int32)
    sorted_ids, slots = lax.sort_key_val(ids_TK.ravel(), position)  # stable; empty slots last
    first = jnp.searchsorted(sorted_ids, jnp.arange(num_experts + 1), method="scan_unrolled")
    counts = jnp.diff(first)
    group_sizes = (counts + alignment - 1) // alignment * alignment

    # A slot's row is its place in the sort, plus the padding of all the groups before it.
    padding_before = jnp.cumulative_sum(group_sizes - counts, include_initial=True)
    rows = jnp.where(sorted_ids == num_experts, num_rows, position + padding_before[sorted_ids])

    row_of_slot = jnp.zeros_like(rows).at[slots].set(rows, unique_indices=True)
    slot_of_row = jnp.full(num_rows, ids_TK.size, jnp.int32).at[rows].set(slots, mode="drop")
    return Plan(row_of_slot.reshape(ids_TK.shape), slot_of_row, counts, group_sizes, alignment)


@overload
def permute(x: Array, plan: Plan, weights: None = None) -> Array: ...
@overload
def permute(x: Array, plan: Plan, weights: Array) -> tuple[Array, Array]: ...
def permute(x: Array, plan: Plan, weights: Array | None = None) -> Array | tuple[Array, Array]:
    """Copy each token of ``x`` (``[T, D]``) to its rows, ``[R, D]``. Padding rows are zero.

    Given ``weights`` (``[T, K]``), also return them in row order, ``[R]``. The rows are not
    multiplied by them. Either do that yourself, or pass the weights to :func:`unpermute`.
    """
    check_type("plan", plan, Plan)
    check_array("x", x, (len(plan.row_of_slot), "D"), None)
    rows_RD = _copy_to_rows(*vary_together(x, _token_of_row(plan), plan.row_of_slot))
    return rows_RD if weights is None else (rows_RD, _weight_of_row(weights, plan))


def unpermute(rows: Array, plan: Plan, weights: Array | None = None) -> Array:
    """Bring ``rows`` (``[R, D]``) back to their tokens: ``y[t] = sum_k weights[t, k] * row``.

    The sum runs in slot order in fp32 and is rounded once. Padding rows are never read.
    """
    check_type("plan", plan, Plan)
    check_array("rows", rows, (len(plan.slot_of_row), "D"), FLOATS)
    terms = rows = jnp.asarray(rows)
    if weights is not None:
        terms = at_least_fp32(rows) * _weight_of_row(weights, plan)[:, None]
    return _sum_rows(*vary_together(terms, _token_of_row(plan), plan.row_of_slot)).astype(
        rows.dtype
    )


def sort_chunks(rows: Array, chunk_sizes: Array, order: Array) -> Array:
    """Cut ``rows`` (``[R, ...]``) into chunks and put chunk ``order[i]`` in place ``i``.

    To undo it, pass ``chunk_sizes[order]`` and ``order.argsort()``.

    Caveat: traced sizes and orders cannot be checked, and wrong ones give wrong rows.
    """
    check_array("rows", rows, ("R",) * max(1, getattr(rows, "ndim", 1)), None)
    check_array("chunk_sizes", chunk_sizes, ("N",), INTEGERS)
    check_array("order", order, chunk_sizes.shape, INTEGERS)
    sizes, places = concrete(chunk_sizes), concrete(order)
    if sizes is not None and ((sizes < 0).any() or sizes.sum() != len(rows)):
        raise ValueError(
            f"chunk_sizes must be 0 or more and add up to the {len(rows)} rows, "
            f"got {sizes.tolist()}"
        )
    if places is not None and sorted(places.tolist()) != list(range(len(order))):
        raise ValueError(f"order must hold 0..{len(order) - 1} once each, got {places.tolist()}")
    ends = jnp.asarray(chunk_sizes, jnp.int32).cumsum()
    chunk_of_row = jnp.searchsorted(ends, jnp.arange(len(rows)), side="right")
    return jnp.asarray(rows)[jnp.argsort(jnp.argsort(order)[chunk_of_row], stable=True)]


def expert_of_tile(group_sizes: Array, num_rows: int, tile: int) -> Array:
    """The expert that owns each tile of rows; E for the tiles after the last group."""
    starts = jnp.arange(0, num_rows, tile)
    return jnp.searchsorted(group_sizes.cumsum(), starts, side="right", method="compare_all")


def _token_of_row(plan: Plan) -> Array:
    return plan.slot_of_row // max(plan.row_of_slot.shape[1], 1)


def _weight_of_row(weights: Array, plan: Plan) -> Array:
    check_array("weights", weights, plan.row_of_slot.shape, FLOATS)
    readers = plan.row_of_slot.reshape(-1, 1)
    return _copy_to_rows(*vary_together(weights.reshape(-1, 1), plan.slot_of_row, readers))[:, 0]


# The next two functions are each other's backward pass, and both are gathers. JAX would
# differentiate a gather into a scatter-add, which a GPU adds in a different order on each run.


@jax.custom_vjp
def _copy_to_rows(x_TD: Array, source_R: Array, readers_TK: Array) -> Array:
    """Return ``x[source]``. Backward uses ``readers[t]``, the rows that are copies of ``x[t]``."""
    return _take(x_TD, source_R)


@jax.custom_vjp
def _sum_rows(rows_RD: Array, source_R: Array, readers_TK: Array) -> Array:
    """The sum of each token's rows, in slot order, in fp32, rounded once."""

    def add_slot(total_TD: Array, rows_T: Array) -> tuple[Array, None]:
        return total_TD + _take(rows_RD, rows_T), None

    zeros_TD = at_least_fp32(jnp.zeros_like(rows_RD, shape=(len(readers_TK), rows_RD.shape[1])))
    return lax.scan(add_slot, zeros_TD, readers_TK.T, unroll=16)[0].astype(rows_RD.dtype)


_copy_to_rows.defvjp(
    lambda x, *maps: (_copy_to_rows(x, *maps), maps),
    lambda maps, g: (_sum_rows(g, *maps), None, None),
)
_sum_rows.defvjp(
    lambda x, *maps: (_sum_rows(x, *maps), maps),
    lambda maps, g: (_copy_to_rows(g, *maps), None, None),
)


def _take(x: Array, index: Array) -> Array:
    """``x[index]``, where one past the end gives zeros."""
    if len(x) == 0:
        return jnp.zeros_like(x, shape=(len(index), x.shape[1]))
    return jnp.take(x, index, axis=0, mode="fill", fill_value=0)
