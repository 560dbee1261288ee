"""Checks and dtype rules that every JAX stage shares."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from moe_ref._checks import check_shape

FLOATS = ("bfloat16", "float16", "float32", "float64")
INTEGERS = ("uint8", "uint16", "uint32", "int8", "int16", "int32", "int64")
BOOL = ("bool",)

Shape = Sequence[int | str]


def check_array(name: str, value: Any, shape: Shape | None, dtypes: Sequence[str] | None) -> None:
    """Check an array's type, dtype and shape, which are known even while it is traced.

    A string in ``shape`` stands for any size. ``None`` skips that check.
    """
    if not isinstance(value, Array | np.ndarray):
        raise TypeError(f"{name} must be a JAX or NumPy array, got {type(value).__name__}")
    if dtypes is not None and str(value.dtype) not in dtypes:
        raise TypeError(f"{name} must have dtype {' or '.join(dtypes)}, got {value.dtype}")
    if shape is not None:
        check_shape(name, value.shape, shape)


def concrete(array: Any) -> np.ndarray | None:
    """Copy an array to the host. Return ``None`` if it is traced, or partly in another process."""
    if isinstance(array, jax.core.Tracer) or not getattr(array, "is_fully_addressable", True):
        return None
    return np.asarray(array)


def checked_ids(expert_ids: Array, shape: Shape | None, num_experts: int) -> Array:
    """Return int32 ids. A bad id raises if it is concrete, and becomes empty if it is traced."""
    check_array("expert_ids", expert_ids, shape, INTEGERS)
    if (values := concrete(expert_ids)) is not None:
        bad = values[(values < 0) | (values > num_experts)]
        if len(bad):
            raise ValueError(
                f"expert_ids must lie in 0..{num_experts - 1}, or be {num_experts} for an empty "
                f"slot, got {bad[0]}"
            )
    return index_or_end(expert_ids, num_experts)


def index_or_end(index: Array, end: int) -> Array:
    """Replace each index outside ``0..end-1`` by ``end``, since JAX would wrap or clamp it."""
    index = jnp.asarray(index, None if index.dtype.itemsize > 2 else jnp.int32)
    return jnp.where((index >= 0) & (index < end), index, end).astype(jnp.int32)


def at_least_fp32(array: Array) -> Array:
    array = jnp.asarray(array)
    return array if array.dtype == jnp.float64 else array.astype(jnp.float32)


def matmul_in_fp32(a: Array, b: Array) -> Array:
    """Return ``a @ b`` in fp32, or in fp64 for fp64 operands.

    On a GPU, JAX would round fp32 operands to TF32. Here that happens only if the user has asked
    for it with ``jax_default_matmul_precision``.
    """
    chosen = jax.config.jax_default_matmul_precision  # type: ignore[attr-defined]
    dtype = jnp.float64 if a.dtype == jnp.float64 else jnp.float32
    return jnp.matmul(a, b, precision=None if chosen else "highest", preferred_element_type=dtype)


def vary_together(*arrays: Array) -> list[Array]:
    """Inside ``shard_map``, mark the arrays as varying over the same mesh axes.

    This cast is what makes backward sum a replicated weight's gradient over the devices. JAX's
    built-in operations insert it themselves, but a function with a custom backward pass does not.
    """
    varying = [jax.typeof(array).manual_axis_type.varying for array in arrays]
    every = frozenset().union(*varying)
    return [
        lax.pcast(array, tuple(sorted(every - own)), to="varying") if every - own else array
        for array, own in zip(arrays, varying, strict=True)
    ]


def real_tokens(logits: Array, token_mask: Array | None) -> Array:
    """Return the checked ``token_mask``, or a mask of all the tokens if there is none."""
    if token_mask is None:
        return jnp.ones(logits.shape[:-1], bool)
    check_array("token_mask", token_mask, logits.shape[:-1], BOOL)
    return jnp.asarray(token_mask)
