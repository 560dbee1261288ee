"""Arithmetic that gives the same answers on a GPU and in Triton's interpreter.

The interpreter stores bf16 as integers and computes on them as such. So every kernel casts
what it loads to fp32, and multiplies and rounds through the two helpers here.
"""

import triton
import triton.language as tl

from moe_ref._compat import allow_runtime_loop_bounds

INTERPRETED = tl.constexpr(bool(triton.knobs.runtime.interpret))


@triton.jit
def dot(a: tl.tensor, b: tl.tensor, acc: tl.tensor, PRECISION: tl.constexpr) -> tl.tensor:
    """``acc + a @ b``, accumulated in fp32."""
    if INTERPRETED:
        # In fp32, NumPy's sum depends on a row's place in the tile; a GPU's does not.
        a, b = a.to(tl.float32).to(tl.float64), b.to(tl.float32).to(tl.float64)
        return acc + tl.dot(a, b, out_dtype=tl.float64).to(tl.float32)
    else:
        return tl.dot(a, b, acc, input_precision=PRECISION)


@triton.jit
def round_to(x: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    """Round fp32 to the nearest ``dtype``, ties to even. The interpreter would truncate."""
    if INTERPRETED and dtype == tl.bfloat16:
        bits = x.to(tl.uint32, bitcast=True)
        bits = tl.where(x == x, (bits + 0x7FFF + ((bits >> 16) & 1)) >> 16, 0x7FC0)
        return bits.to(tl.uint16).to(tl.bfloat16, bitcast=True)
    elif INTERPRETED and dtype == tl.float8e4nv:  # a large term pushes the finer bits out
        power = (x.to(tl.uint32, bitcast=True) & 0x7F800000).to(tl.float32, bitcast=True)
        large = tl.maximum(power, 2.0**-6) * (1.5 * 2**20)
        return (x + large - large).to(dtype)
    else:
        return x.to(dtype)


if INTERPRETED and triton.__version__.startswith(("3.6.", "3.7.")):
    allow_runtime_loop_bounds()
