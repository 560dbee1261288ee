"""The Triton backend as a differentiable function."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.autograd.function import once_differentiable

from moe_ref._compat import take_saved_tensors
from moe_ref.kernels.decode import are_few
from moe_ref.kernels.experts_op import backward_op, flatten, forward_op, fp8_forward, pack
from moe_ref.kernels.passes import Inputs, Options
from moe_ref.weights import ExpertWeights, LowRank, Projection, Quantized

# Row numbers are int32, with room to spare. Offsets into the rows are 64-bit.
_MAX_SLOTS = 2**30


def run_kernels(
    x: Tensor,
    expert_ids: Tensor,
    weights: Tensor,
    experts: ExpertWeights,
    contributors: int = 0,
    in_fp8: bool = False,
) -> Tensor:
    """``apply_experts`` on checked inputs. With ``contributors``, exact mode's ``[C, T, D]``."""
    if (num_slots := expert_ids.numel()) > _MAX_SLOTS:
        raise ValueError(f"backend='triton' takes at most T * K = {_MAX_SLOTS}, got {num_slots}")
    gate_up, *gate_up_lora = _factors(experts.gate_up)
    down, *down_lora = _factors(experts.down)
    given = (gate_up, down, experts.gate_up_bias, experts.down_bias, *gate_up_lora, *down_lora)
    cast: list[Any] = [
        p.to(x.dtype) if isinstance(p, Tensor) and p.dtype != x.dtype else p for p in given
    ]
    inputs = Inputs(x, expert_ids, weights, *cast)
    _, hidden_size, expert_size = down.shape
    if hidden_size % 8 or expert_size % 8:
        inputs = _pad_sizes(inputs, experts.interleaved)

    chosen = Options(experts.activation, experts.interleaved, contributors)  # type: ignore[arg-type]
    if in_fp8 and not are_few(expert_ids, down.shape[0]):  # a few tokens only wait for the weights
        return fp8_forward(inputs, chosen)
    options, (tensors, packing) = pack(chosen), flatten(inputs)
    if torch.is_grad_enabled() and any(t is not None and t.requires_grad for t in tensors):
        y = _FusedExperts.apply((*options, packing), *tensors)
    else:
        (y,) = forward_op(tensors, False, *options, packing)
    return y[..., :hidden_size].clone() if hidden_size % 8 else y


class _FusedExperts(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, options: Any, *inputs: Any) -> Tensor:
        name, numbers, interleaved, contributors, packing = ctx.options = options
        y, *kept = forward_op(list(inputs), True, name, numbers, interleaved, contributors, packing)
        ctx.save_for_backward(*inputs, *kept)
        return y

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        needed = list(ctx.needs_input_grad[1:])
        # That list is the only reference to h, which can then be freed halfway.
        found = backward_op([*take_saved_tensors(ctx), dy], needed, *ctx.options)
        return None, *[found[sum(needed[:i])] if need else None for i, need in enumerate(needed)]


def _factors(weight: Projection) -> tuple[Tensor | Quantized, Tensor | None, Tensor | None]:
    """W, A and B, with the scale taken into A and the rank padded to 16 bytes."""
    if not isinstance(weight, LowRank):
        return weight, None, None
    a, b = weight.a if weight.scale == 1 else weight.a * weight.scale, weight.b
    if more := -a.shape[1] % 8:
        a, b = F.pad(a, (0, 0, 0, more)), F.pad(b, (0, more))
    return weight.base, a, b


def _pad_sizes(inputs: Inputs, interleaved: bool) -> Inputs:
    """Pad D and F with zeros to multiples of 8, so that rows start on 16-byte boundaries.

    This copies the weights. Published models never need it.
    """
    _, hidden_size, expert_size = inputs.down.shape

    def pad(tensor: Any, axes: str) -> Any:  # "H" is an axis that holds F or 2F
        for axis, letter in enumerate(axes):
            if tensor is not None and letter in "DFH":
                size = hidden_size if letter == "D" else expert_size
                pairs = 2 if letter == "H" and interleaved else 1
                runs = tensor.movedim(axis, -1).unflatten(-1, (-1, pairs * size))
                tensor = F.pad(runs, (0, pairs * (-size % 8))).flatten(-2).movedim(-1, axis)
        return None if tensor is None else tensor.contiguous()

    shapes = ("TD", "TK", "TK", "EHD", "EDF", "EH", "ED", "ErD", "EHr", "ErF", "EDr")
    return Inputs(*[pad(tensor, axes) for tensor, axes in zip(inputs, shapes, strict=True)])
