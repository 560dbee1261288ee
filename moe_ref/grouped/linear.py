"""The experts' two projections over rows that are already sorted by expert."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from moe_ref._checks import check_choice
from moe_ref._tensors import (
    FLOATS,
    INTEGERS,
    check_sizes,
    check_tensor,
    compute_dtype,
    is_traced,
    values_are_readable,
    weight_dtypes,
)
from moe_ref.activations import ActivationLike, read_activation
from moe_ref.grouped.loop import loop_matmul, traced_loop_matmul
from moe_ref.grouped.native import native_matmul, why_not_native
from moe_ref.grouped.packed import packed_matmul
from moe_ref.weights import Quantized
from moe_ref.weights.record import ExpertWeights, Matmul, check_projection, project


def grouped_linear(
    rows: Tensor,
    weight: Tensor,
    group_sizes: Tensor,
    bias: Tensor | None = None,
    *,
    backend: str = "reference",
    validate: bool = True,
) -> Tensor:
    """Return ``rows[group e] @ weight[e].T + bias[e]`` for every group, as ``[R, N]``.

    Args:
        rows: ``[R, D]``, the groups back to back. Rows past the last group give zeros and
            get zero gradient, whatever they hold.
        weight: ``[E, N, D]``.
        group_sizes: ``[E]`` integers.
        bias: ``[E, N]``.
        backend: ``"reference"``, a loop that reads the sizes on the host, or ``"grouped_mm"``.
        validate: Check the sizes, which is a host sync on a GPU. A plan's need no check.
    """
    check_tensor("rows", rows, ("R", "D"), FLOATS)
    dtypes = weight_dtypes(rows)
    check_projection("weight", weight, ("E", "N", rows.shape[1]), dtypes, rows.device)
    if bias is not None:
        check_tensor("bias", bias, weight.shape[:2], dtypes, rows.device)
    rows = rows.to(compute_dtype(rows))
    _check_groups(rows, group_sizes, weight.shape[0], backend, validate)
    matmul = matmul_for(rows, group_sizes, backend, packed=not isinstance(weight, Tensor))
    return project(rows, weight, bias, matmul)


def grouped_mlp(
    rows: Tensor,
    gate_up_proj: Tensor,
    down_proj: Tensor,
    group_sizes: Tensor,
    *,
    activation: ActivationLike = "swiglu",
    gate_up_bias: Tensor | None = None,
    down_bias: Tensor | None = None,
    interleaved: bool = False,
    backend: str = "reference",
    validate: bool = True,
) -> Tensor:
    """Run each group of ``rows`` (``[R, D]``) through its expert: project, activate, project.

    ``gate_up_proj`` is ``[E, 2F, D]`` (``[E, F, D]`` if ungated) and ``down_proj`` is
    ``[E, D, F]``.
    """
    activation = read_activation(activation, interleaved)
    experts = ExpertWeights(
        gate_up_proj, down_proj, gate_up_bias, down_bias, activation, interleaved
    )
    check_tensor("rows", rows, ("R", "D"), FLOATS)
    experts.check(rows, out_size="D")
    rows = rows.to(compute_dtype(rows))
    _check_groups(rows, group_sizes, experts.num_experts, backend, validate)
    return experts.run(rows, matmul_for(rows, group_sizes, backend, len(experts.packed) > 0))


def matmul_for(rows: Tensor, group_sizes: Tensor, backend: str, packed: bool) -> Matmul:
    """The grouped matmul for rows like these, and weights that may be ``packed``."""
    native = backend == "grouped_mm"
    dense: Callable[..., Tensor] = native_matmul if native else loop_matmul
    # PyTorch traces grouped_mm only in bf16 on a GPU.
    if is_traced(rows) and not (native and rows.is_cuda and rows.dtype == torch.bfloat16):
        dense = traced_loop_matmul

    def either(rows: Tensor, weight: Tensor | Quantized) -> Tensor:
        if isinstance(weight, Quantized):
            return packed_matmul(rows, weight, group_sizes, native)
        return dense(rows, weight, group_sizes)

    return either if packed else partial(dense, group_sizes=group_sizes)


def _check_groups(
    rows: Tensor, group_sizes: Tensor, num_experts: int, backend: str, validate: bool
) -> None:
    check_choice("backend", backend, ("reference", "grouped_mm"))
    check_tensor("group_sizes", group_sizes, (num_experts,), INTEGERS, rows.device)
    if validate and values_are_readable(group_sizes):
        check_sizes("group_sizes", group_sizes, rows.shape[0], exact=False)
    if backend == "grouped_mm" and (reason := why_not_native(rows.device, rows.dtype, num_experts)):
        raise ValueError(f"backend='grouped_mm' cannot run: {reason}")
