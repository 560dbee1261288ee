"""The grouped matmul as a Pallas kernel for Hopper GPUs (H100, H200).

Every group is a whole number of 128-row tiles, so a block of the output has one expert and
needs no mask. The forward pass and both gradients are then the same kernel: each block of the
output is a sum of products of blocks, and only the addresses differ.

One program runs on each SM and takes output blocks in turn. One of its three warpgroups copies
operands into shared memory, four steps ahead. The other two multiply, 64 rows each.
"""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from moe_ref.jax._arrays import vary_together
from moe_ref.jax.permutation import expert_of_tile

TILE = 128  # rows of an output block
# Each step multiplies this much of the inner dimension: 128 bytes, the width of the swizzle.
_STEP = 64
# The output is stored in squares of this size, which leaves shared memory for the four stages.
_PIECE = 64
_STAGES = 4
_SWIZZLED = (plgpu.TilingTransform((8, 64)), plgpu.SwizzleTransform(128))

Ref = Any


class _Job(NamedTuple):
    """``out = a @ b``, over the steps ``first`` to ``first + steps`` of the inner dimension."""

    a: Ref
    b: Ref
    out: Ref
    first: Array | int
    steps: Array


def matmul(rows: Array, weight: Array, group_sizes: Array, tile: int, transpose: bool) -> Array:
    """``rows[group e] @ weight[e]``, or ``@ weight[e].T``. Unused tiles take no steps."""
    wanted = weight.shape[1 if transpose else 2]
    rows, weight = _padded(rows, axes=(1,)), _padded(weight, axes=(1, 2))
    width, num_experts = weight.shape[1 if transpose else 2], len(weight)

    def locate(group: Array, i: Array, j: Any, experts: Ref, a: Ref, b: Ref, out: Ref) -> _Job:
        expert, block = experts[i], pl.ds(i * TILE, TILE)
        steps = jnp.where(expert < num_experts, a.shape[1] // _STEP, 0)
        b = b.at[jnp.minimum(expert, num_experts - 1)]
        return _Job(
            a.at[block], b.at[j] if transpose else b.at[:, j], out.at[0, block, j], 0, steps
        )

    experts = expert_of_tile(group_sizes, len(rows), TILE)
    out = _launch(locate, (1, len(rows), width), False, transpose, experts, rows, weight)
    return out[0, :, :wanted]


def weight_grad(left: Array, right: Array, group_sizes: Array, tile: int) -> Array:
    """``left[group e].T @ right[group e]`` for every e. An idle expert gets zeros."""
    height, width = left.shape[1], right.shape[1]
    left, right = _padded(left, axes=(1,)), _padded(right, axes=(1,))

    def locate(expert: Array, i: Array, j: Any, starts: Ref, a: Ref, b: Ref, out: Ref) -> _Job:
        first, block = starts[expert], pl.ds(i * TILE, TILE)
        steps = starts[expert + 1] - first
        return _Job(a.at[:, block], b.at[:, j], out.at[expert, block, j], first, steps)

    starts = jnp.cumulative_sum(group_sizes // _STEP, include_initial=True)
    shape = (len(group_sizes), left.shape[1], right.shape[1])
    return _launch(locate, shape, True, False, starts, left, right)[:, :height, :width]


def _padded(array: Array, axes: tuple[int, ...]) -> Array:
    """Zero-pad to whole blocks. Sizes that are multiples of 128 need no copy."""
    padding = [(0, -size % TILE if axis in axes else 0) for axis, size in enumerate(array.shape)]
    return jnp.pad(array, padding)


def _launch(
    locate: Callable[..., _Job],
    shape: tuple[int, int, int],
    transpose_a: bool,
    transpose_b: bool,
    table: Array,
    a: Array,
    b: Array,
) -> Array:
    """Compute an array of ``shape``. ``locate`` returns the operands of each of its blocks."""
    columns = 256 if shape[2] % 256 == 0 else 128
    blocks = (shape[1] // TILE, shape[2] // columns)
    pipeline = partial(_pipeline, columns, transpose_a, transpose_b)

    def grouped_matmul(*refs: Ref) -> None:
        def work(buffers: Any, staging: Ref) -> None:
            @plgpu.nd_loop((shape[0], blocks[0] * blocks[1]), collective_axes="sm")
            def _(loop: Any) -> None:
                # Blocks that run at the same time are neighbours, so they share the L2 cache.
                i, j = plgpu.planar_snake(loop.index[1], blocks, 1, 8)
                job = locate(loop.index[0], i, pl.ds(j * columns, columns), *refs)
                pipeline(job, staging)(job.a, job.b, allocations=buffers)

            plgpu.wait_smem_to_gmem(0)

        any_job = _Job(refs[1], refs[2], refs[3], 0, jnp.int32(0))
        buffers = pipeline(any_job, None).get_allocations(any_job.a, any_job.b)
        staging = plgpu.SMEM((2, 2, _PIECE, _PIECE), a.dtype, transforms=_SWIZZLED)
        pl.run_scoped(work, buffers, staging, collective_axes="warpgroup")

    out = plgpu.kernel(
        grouped_matmul,
        out_type=jax.ShapeDtypeStruct(shape, a.dtype),
        grid=(_num_sms(),),
        grid_names=("sm",),
        num_threads=3,
        thread_name="warpgroup",
        compiler_params=plgpu.CompilerParams(lowering_semantics=plgpu.LoweringSemantics.Warpgroup),
    )(table.astype(jnp.int32), a, b)
    return vary_together(out, a)[0]


def _pipeline(columns: int, transpose_a: bool, transpose_b: bool, job: _Job, staging: Ref) -> Any:
    """Build the pipeline that computes one output block.

    The copies of the next block's operands start while this block is being stored.
    """
    warpgroup = lax.axis_index("warpgroup")
    own_rows = pl.ds(warpgroup * _PIECE, _PIECE)

    def blocks_of(size: int, inner_is_rows: bool) -> Any:
        if inner_is_rows:
            return plgpu.BlockSpec(
                (_STEP, size), lambda k: (job.first + k, 0), transforms=_SWIZZLED
            )
        return plgpu.BlockSpec((size, _STEP), lambda k: (0, job.first + k), transforms=_SWIZZLED)

    def multiply(step: Any, a: Ref, b: Ref, total: Ref) -> Ref:
        a = a.at[:, own_rows].transpose((1, 0)) if transpose_a else a.at[own_rows]
        plgpu.wgmma(total, a, b.transpose((1, 0)) if transpose_b else b)
        plgpu.wgmma_wait(0)  # the other warpgroup keeps the tensor cores busy meanwhile
        return total

    def compute(run_steps: Callable[[Ref], Ref]) -> None:
        def accumulate(total: Ref) -> None:
            run_steps(total)
            _store(total[...].astype(job.out.dtype), job.out.at[own_rows], staging.at[warpgroup])

        pl.run_scoped(accumulate, plgpu.WGMMAAccumulatorRef((_PIECE, columns), jnp.float32))

    return plgpu.emit_pipeline_warp_specialized(
        multiply,
        grid=(job.steps,),
        in_specs=[blocks_of(TILE, transpose_a), blocks_of(columns, not transpose_b)],
        max_concurrent_steps=_STAGES,
        memory_registers=40,
        num_compute_wgs=2,
        wg_axis="warpgroup",
        compute_context=compute,
    )


def _store(values: Array, out: Ref, staging: Ref) -> None:
    """Write a block to global memory, filling one staging buffer while the other is copied out."""
    for piece, start in enumerate(range(0, values.shape[1], _PIECE)):
        plgpu.wait_smem_to_gmem(1, wait_read_only=True)
        staging[piece % 2] = values[:, start : start + _PIECE]
        plgpu.commit_smem()
        plgpu.copy_smem_to_gmem(staging.at[piece % 2], out.at[:, start : start + _PIECE])


def _num_sms() -> int:
    return int(getattr(jax.local_devices()[0], "core_count", 132))
