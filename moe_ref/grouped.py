"""Matrix products in which each group of rows has a weight of its own.

The rows are already sorted by expert. A product is either a plain loop over the experts, or one
call to PyTorch's ``grouped_mm``.
"""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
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
from moe_ref.weights.expert_weights import ExpertWeights, Matmul, check_projection, project
from moe_ref.weights.formats import FORMATS
from moe_ref.weights.parameter import as_projection
from moe_ref.weights.quantized import Quantized, matrix_of

__all__ = ["grouped_linear", "grouped_mlp"]

_MAX_CUDA_GROUPS = 1023


def grouped_linear(
    rows: Tensor,
    weight: Tensor,
    group_sizes: Tensor,
    bias: Tensor | None = None,
    *,
    backend: str = "reference",
    validate: bool = True,
) -> Tensor:
    """Apply a linear layer to each group of rows, using the weight of that group's expert.

    For the rows of expert ``e``, the result is ``rows @ weight[e].T + bias[e]``. The whole result
    has shape ``[R, N]``.

    Args:
        rows: ``[R, D]``, the groups back to back. Rows past the last group give zeros and
            get zero gradient, whatever they hold.
        weight: ``[E, N, D]``.
        group_sizes: ``[E]`` integers, the number of rows in each expert's group.
        bias: ``[E, N]``.
        backend: ``"reference"``, a loop that reads the sizes on the host, or ``"grouped_mm"``.
        validate: Check ``group_sizes``, which makes the CPU wait for the GPU. Sizes that come
            from :func:`~moe_ref.permutation.plan` need no check.
    """
    check_tensor("rows", rows, ("R", "D"), FLOATS)
    dtypes = weight_dtypes(rows)
    weight = as_projection(weight)
    check_projection("weight", weight, ("E", "N", rows.shape[1]), dtypes, rows.device)
    if bias is not None:
        check_tensor("bias", bias, weight.shape[:2], dtypes, rows.device)
    rows = rows.to(compute_dtype(rows))
    _check_groups(rows, group_sizes, weight.shape[0], backend, validate)
    return project(rows, weight, bias, matmul_for(group_sizes, backend == "grouped_mm"))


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
    return experts.run(rows, matmul_for(group_sizes, backend == "grouped_mm"))


def _check_groups(
    rows: Tensor, group_sizes: Tensor, num_experts: int, backend: str, validate: bool
) -> None:
    check_choice("backend", backend, ("reference", "grouped_mm"))
    check_tensor("group_sizes", group_sizes, (num_experts,), INTEGERS, rows.device)
    if validate and values_are_readable(group_sizes):
        check_sizes("group_sizes", group_sizes, rows.shape[0], exact=False)
    reason = why_not_grouped_mm(rows.device, rows.dtype, num_experts)
    if backend == "grouped_mm" and reason:
        raise ValueError(f"backend='grouped_mm' cannot run: {reason}")


def matmul_for(group_sizes: Tensor, grouped_mm: bool) -> Matmul:
    """Return the matmul for groups of these sizes, by ``grouped_mm`` or else by the loop."""

    def matmul(rows: Tensor, weight: Tensor | Quantized) -> Tensor:
        if isinstance(weight, Quantized):
            parts = (weight.codes, weight.scales, weight.row_scales, weight.format, *weight.block)
            return _quantized_matmul(rows, group_sizes, *parts, grouped_mm, False)
        # PyTorch can trace grouped_mm only in bf16 on a GPU.
        if is_traced(rows) and not (grouped_mm and rows.is_cuda and rows.dtype == torch.bfloat16):
            return _loop_op(rows, weight.to(rows.dtype), group_sizes)
        return (native_matmul if grouped_mm else loop_matmul)(rows, weight, group_sizes)

    return matmul


def loop_matmul(
    rows: Tensor,
    weight: Tensor | Quantized,
    group_sizes: Tensor,
    linear: Callable[[Tensor, Tensor], Tensor] = F.linear,
) -> Tensor:
    """Multiply each expert's group of rows by that expert's weight, with one matmul per expert.

    An expert with no rows is skipped. It still gets a gradient of zeros, because the backward pass
    of ``unbind`` fills in zeros for the matrices that were not used.
    """
    sizes = group_sizes.tolist()
    *groups, unused = rows.split([*sizes, len(rows) - sum(sizes)])
    stack = weight.unbind() if isinstance(weight, Tensor) else weight
    # With no rows at all, one empty product still ties the result to the inputs.
    busy = [expert for expert, size in enumerate(sizes) if size] or [0]
    products = [linear(groups[e], matrix_of(stack, e).to(rows.dtype)) for e in busy]
    return torch.cat([*products, products[0].new_zeros(len(unused), products[0].shape[1])])


def why_not_grouped_mm(device: torch.device, dtype: torch.dtype, num_experts: int) -> str | None:
    if dtype == torch.float64:
        return f"it takes bf16, fp16 or fp32, got {dtype}"
    if device.type not in ("cpu", "cuda", "meta"):
        return f"it needs a CPU or CUDA device, got {device}"
    if device.type == "cuda" and num_experts > _MAX_CUDA_GROUPS:
        return f"it takes at most {_MAX_CUDA_GROUPS} experts on CUDA, got {num_experts}"
    return None


def native_matmul(rows: Tensor, weight: Tensor, group_sizes: Tensor) -> Tensor:
    """All experts in one call to PyTorch's ``grouped_mm``, with its limits worked around.

    PyTorch has a kernel for bf16 on sm_90 and sm_100, which leaves the sizes on the device.
    Anywhere else the call copies them to the host, and loops.
    """
    weight = weight.to(rows.dtype)
    num_rows, (_, out_size, in_size) = rows.shape[0], weight.shape
    if num_rows == 0:
        return rows @ weight[0].T
    # grouped_mm needs every row of every matrix to start on a 16-byte boundary.
    multiple = 16 // rows.element_size()
    in_padding, out_padding = -in_size % multiple, -out_size % multiple
    if in_padding or out_padding:
        rows, weight = F.pad(rows, (0, in_padding)), F.pad(weight, (0, in_padding, 0, out_padding))
    if not _is_dense(weight):
        weight = weight.clone(memory_format=torch.contiguous_format)

    # It never writes the rows past the last group. Selecting on both sides clears them, in
    # the output and in the gradient.
    ends = group_sizes.cumsum(0, dtype=torch.int32)
    in_a_group = torch.arange(num_rows, device=rows.device)[:, None] < ends[-1]
    out = F.grouped_mm(_row_major(rows.where(in_a_group, 0)), weight.mT, offs=ends)
    return _row_major(out.where(in_a_group, 0))[:, :out_size]


def _row_major(matrix: Tensor) -> Tensor:
    """Unlike ``contiguous``, this also sets the stride of a single row, and of the gradient."""
    return matrix.flatten().view(matrix.shape)


def _is_dense(weight: Tensor) -> bool:
    aligned = torch.compiler.is_compiling() or weight.data_ptr() % 16 == 0
    return aligned and (weight.is_contiguous() or weight.mT.is_contiguous())


# The loop's shapes depend on the routing, which torch.compile cannot trace. As an operator it
# is one node of known shape, so the rest of the layer compiles, once, for every routing.
@torch.library.custom_op("moe_ref::loop_matmul", mutates_args=())
def _loop_op(rows: Tensor, weight: Tensor, group_sizes: Tensor) -> Tensor:
    return loop_matmul(rows, weight, group_sizes)


@torch.library.custom_op("moe_ref::loop_weight_grad", mutates_args=())
def _weight_grad(grad: Tensor, rows: Tensor, group_sizes: Tensor) -> Tensor:
    sizes = group_sizes.tolist()
    pairs = zip(grad[: sum(sizes)].split(sizes), rows[: sum(sizes)].split(sizes), strict=True)
    return torch.stack([group_grad.T @ group for group_grad, group in pairs])


@_loop_op.register_fake
def _matmul_shape(rows: Tensor, weight: Tensor, group_sizes: Tensor) -> Tensor:
    return rows.new_empty(rows.shape[0], weight.shape[1])


@_weight_grad.register_fake
def _weight_grad_shape(grad: Tensor, rows: Tensor, group_sizes: Tensor) -> Tensor:
    return rows.new_empty(group_sizes.shape[0], grad.shape[1], rows.shape[1])


def _save_for_loop(ctx: Any, inputs: tuple[Tensor, ...], output: Tensor) -> None:
    ctx.save_for_backward(*inputs)


def _loop_backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor, None]:
    rows, weight, sizes = ctx.saved_tensors
    return _loop_op(grad, weight.mT, sizes), _weight_grad(grad, rows, sizes), None


_loop_op.register_autograd(_loop_backward, setup_context=_save_for_loop)


# Quantised weights are dequantised for a product and then freed, in backward again. That happens
# inside one operator, so that neither autograd nor torch.compile can keep the large copy.
@torch.library.custom_op("moe_ref::quantized_matmul", mutates_args=())
def _quantized_matmul(
    rows: Tensor,
    group_sizes: Tensor,
    codes: Tensor,
    scales: Tensor,
    row_scales: Tensor | None,
    format: str,
    height: int,
    width: int,
    grouped_mm: bool,
    backward: bool,  # rows @ weight, and not rows @ weight.T
) -> Tensor:
    weight = Quantized(format, codes, scales, (height, width), row_scales, _trusted=True)
    if grouped_mm:
        stack = weight.dequantize(rows.dtype)
        return native_matmul(rows, stack.mT if backward else stack, group_sizes).contiguous()
    return loop_matmul(rows, weight, group_sizes, torch.matmul if backward else F.linear)


@_quantized_matmul.register_fake
def _quantized_shape(rows: Tensor, group_sizes: Tensor, codes: Tensor, *rest: Any) -> Tensor:
    _, _, format, _, _, _, backward = rest
    in_size = codes.shape[2] * 8 // FORMATS[format].bits
    return rows.new_empty(rows.shape[0], in_size if backward else codes.shape[1])


def _save_for_quantized(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    _, group_sizes, codes, scales, row_scales, *ctx.options, ctx.was_backward = inputs
    ctx.save_for_backward(group_sizes, codes, scales, row_scales)


def _quantized_backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    drows = _quantized_matmul(grad, *ctx.saved_tensors, *ctx.options, not ctx.was_backward)
    return drows, *[None] * 9


_quantized_matmul.register_autograd(_quantized_backward, setup_context=_save_for_quantized)
