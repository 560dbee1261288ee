"""The grouped matmul as a plain loop over experts."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from moe_ref.weights.quantized import Quantized, matrix_of


def loop_matmul(
    rows: Tensor,
    weight: Tensor | Quantized,
    group_sizes: Tensor,
    linear: Callable[[Tensor, Tensor], Tensor] = F.linear,
) -> Tensor:
    """One matmul per expert. Idle experts get zero gradients, since ``unbind`` fills them in."""
    sizes = group_sizes.tolist()
    *groups, unused = rows.split([*sizes, len(rows) - sum(sizes)])
    stack = weight.unbind() if isinstance(weight, Tensor) else weight
    # With no rows at all, one empty product still ties the result to the inputs.
    busy = [expert for expert, size in enumerate(sizes) if size] or [0]
    products = [linear(groups[e], matrix_of(stack, e).to(rows.dtype)) for e in busy]
    return torch.cat([*products, products[0].new_zeros(len(unused), products[0].shape[1])])


# The loop's shapes depend on the routing, which torch.compile cannot trace. As an operator it
# is one node of known shape, so the rest of the layer compiles, once, for every routing.
@torch.library.custom_op("moe_ref::loop_matmul", mutates_args=())
def _opaque(rows: Tensor, weight: Tensor, group_sizes: Tensor) -> Tensor:
    return loop_matmul(rows, weight, group_sizes)


def traced_loop_matmul(rows: Tensor, weight: Tensor, group_sizes: Tensor) -> Tensor:
    return _opaque(rows, weight.to(rows.dtype), group_sizes)


@torch.library.custom_op("moe_ref::loop_weight_grad", mutates_args=())
def _weight_grad(grad: Tensor, rows: Tensor, group_sizes: Tensor) -> Tensor:
    sizes = group_sizes.tolist()
    pairs = zip(grad[: sum(sizes)].split(sizes), rows[: sum(sizes)].split(sizes), strict=True)
    return torch.stack([group_grad.T @ group for group_grad, group in pairs])


@_opaque.register_fake
def _matmul_shape(rows: Tensor, weight: Tensor, group_sizes: Tensor) -> Tensor:
    return rows.new_empty(rows.shape[0], weight.shape[1])


@_weight_grad.register_fake
def _weight_grad_shape(grad: Tensor, rows: Tensor, group_sizes: Tensor) -> Tensor:
    return rows.new_empty(group_sizes.shape[0], grad.shape[1], rows.shape[1])


def _save(ctx: Any, inputs: tuple[Tensor, ...], output: Tensor) -> None:
    ctx.save_for_backward(*inputs)


def _backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor, None]:
    rows, weight, sizes = ctx.saved_tensors
    return _opaque(grad, weight.mT, sizes), _weight_grad(grad, rows, sizes), None


_opaque.register_autograd(_backward, setup_context=_save)
