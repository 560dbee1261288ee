"""The canonical folds, with the same bits as PyTorch's.

Ordinary casts would not give those bits. XLA may remove a rounding if the value is then cast to a
more precise dtype, and on a CPU it flushes subnormal numbers to zero. So this file decodes each
operand from its bit pattern, and rounds each result with integer arithmetic, which XLA keeps.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from moe_ref.jax._arrays import check_array


def canonical_moe_fold_v1(partials: Array) -> Array:
    """Add ``partials`` (``[C, ...]``, bf16) as a tree of adjacent pairs, rounding at each node.

    An unpaired last contributor moves up a level unchanged. Backward gives every contributor
    the incoming gradient.
    """
    _check(partials, ("bfloat16",))
    return _as_a_sum(_bf16_tree, partials)


def canonical_moe_fold_fp64_v3(partials: Array) -> Array:
    """Add ``partials`` (bf16, fp16 or fp32) as a tree of pairs in fp64, and round once.

    It needs x64: ``jax.config.update("jax_enable_x64", True)``, or ``with jax.enable_x64():``
    around the outermost call.
    """
    _check(partials, ("bfloat16", "float16", "float32"))
    if jax.dtypes.canonicalize_dtype(jnp.float64) != jnp.float64:
        raise ValueError(
            "canonical_moe_fold_fp64_v3 adds in fp64 and needs jax_enable_x64=True, got False; "
            "set it with jax.config.update, or wrap the outermost call in jax.enable_x64()"
        )
    return _as_a_sum(_fp64_tree, partials)


def _check(partials: Array, dtypes: tuple[str, ...]) -> None:
    check_array("partials", partials, None, dtypes)
    if partials.ndim == 0 or len(partials) == 0:
        raise ValueError(
            f"partials must have shape [C, ...] with C at least 1, got {list(partials.shape)}"
        )


@partial(jax.custom_jvp, nondiff_argnums=(0,))
def _as_a_sum(fold: Callable[[Array], Array], partials: Array) -> Array:
    """Run ``fold`` with the derivative of a plain sum, since integer arithmetic has no gradient."""
    return fold(partials)


_as_a_sum.defjvp(lambda fold, primals, tangents: (_as_a_sum(fold, *primals), tangents[0].sum(0)))


def _tree(level: Array, add: Callable[[Array, Array], Array]) -> Array:
    while len(level) > 1:
        paired = len(level) // 2 * 2
        level = jnp.concatenate([add(level[0:paired:2], level[1:paired:2]), level[paired:]])
    return level[0]


@jax.jit
def _bf16_tree(partials: Array) -> Array:
    def add(left: Array, right: Array) -> Array:
        (a, a_exponent), (b, b_exponent) = _decode(left, jnp.float32), _decode(right, jnp.float32)
        top = jnp.maximum(a_exponent, b_exponent)
        total = _scale(a, a_exponent - top) + _scale(b, b_exponent - top)
        return _encode(total, top, jnp.bfloat16)

    return _tree(partials, add)


@jax.jit
def _fp64_tree(partials: Array) -> Array:
    return _encode(_tree(_scale(*_decode(partials, jnp.float64)), jnp.add), 0, partials.dtype)


def _bits(x: Array) -> Array:
    return lax.bitcast_convert_type(x, f"int{8 * x.dtype.itemsize}")


def _scale(x: Array, exponent: Array) -> Array:
    """``x * 2 ** exponent``, exactly. The exponent is clamped to the range of normal numbers."""
    info = jnp.finfo(x.dtype)
    field = jnp.clip(exponent - info.minexp + 1, 1, 2**info.nexp - 2).astype(_bits(x).dtype)
    return x * lax.bitcast_convert_type(field << info.nmant, x.dtype)


def _decode(x: Array, dtype: Any) -> tuple[Array, Array]:
    """Split ``x`` into ``whole * 2 ** exponent``. ``whole`` is an integer stored in ``dtype``."""
    info, bits = jnp.finfo(x.dtype), _bits(x).astype(jnp.int32)
    field, fraction = (bits >> info.nmant) % 2**info.nexp, bits % 2**info.nmant
    whole = jnp.where(field > 0, fraction + 2**info.nmant, fraction).astype(dtype)
    whole = jnp.where(field == 2**info.nexp - 1, jnp.where(fraction, jnp.nan, jnp.inf), whole)
    return jnp.where(bits < 0, -whole, whole), jnp.maximum(field, 1) - 1 + info.minexp - info.nmant


def _encode(x: Array, exponent: Array | int, dtype: Any) -> Array:
    """Round ``x * 2 ** exponent`` to ``dtype``: to nearest, ties to even."""
    source, info, integer = jnp.finfo(x.dtype), jnp.finfo(dtype), _bits(x).dtype
    leading = (_bits(abs(x)) >> source.nmant) + source.minexp - 1 + exponent
    leading = jnp.clip(leading, info.minexp, info.maxexp)
    whole = jnp.round(_scale(abs(x), exponent - leading + info.nmant)).astype(integer)
    # The leading 1 of `whole` carries into the exponent field, as does a rounding overflow.
    bits = jnp.where(x == 0, 0, ((leading - info.minexp) << info.nmant) + whole)
    bits = jnp.minimum(bits, (2**info.nexp - 1) << info.nmant)  # infinity
    bits = jnp.where(jnp.signbit(x), bits - 2 ** (info.bits - 1), bits)
    rounded = lax.bitcast_convert_type(bits.astype(f"int{info.bits}"), dtype)
    return jnp.where(jnp.isfinite(x), rounded, x.astype(dtype))
