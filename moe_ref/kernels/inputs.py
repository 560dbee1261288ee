"""The experts' inputs on their way to the kernels.

Autograd sees only the tensors among a function's arguments, and an operator takes only tensors
and plain values. So ``flatten`` takes the inputs apart, and ``unflatten`` puts them together again
behind those two, laid out in memory as the kernels read them.
"""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from moe_ref._tensors import cast
from moe_ref.config import Activation
from moe_ref.kernels.blocks import is_transposed
from moe_ref.kernels.launch import aligned
from moe_ref.weights import ExpertWeights, LowRank, Projection, Quantized

# The flat list of tensors, by name and axes. H holds 2F or F, and r is an adapter's rank.
TENSORS = {
    "x": "TD",
    "expert_ids": "TK",
    "weights": "TK",
    "gate_up": "EHD",  # the codes, if it is quantised
    "gate_up_bias": "EH",
    "gate_up_a": "ErD",
    "gate_up_b": "EHr",
    "gate_up_scales": "",
    "gate_up_row_scales": "",
    "down": "EDF",
    "down_bias": "ED",
    "down_a": "ErF",
    "down_b": "EDr",
    "down_scales": "",
    "down_row_scales": "",
}
# The plain values that go with the tensors. A limit of 0 and an empty format stand for None.
OPTIONS_SCHEMA = (
    "int contributors, str activation, float limit, float alpha, float up_offset, "
    "bool interleaved, str gate_up_format, int[] gate_up_block, str down_format, int[] down_block"
)


class Linear(NamedTuple):
    """One projection of every expert: ``x @ (weight + b @ a).T + bias``."""

    weight: Tensor | Quantized  # A quantised weight is dequantised for one kernel at a time.
    bias: Tensor | None
    a: Tensor | None  # LoRA's factors, with the scale taken into a
    b: Tensor | None


class Inputs(NamedTuple):
    x: Tensor
    expert_ids: Tensor
    weights: Tensor
    gate_up: Linear
    down: Linear
    activation: Activation
    interleaved: bool
    contributors: int  # exact mode's C, which makes the output [C, T, D]; otherwise 0


def flatten(
    x: Tensor, expert_ids: Tensor, weights: Tensor, experts: ExpertWeights, contributors: int = 0
) -> tuple[list[Any], tuple[Any, ...]]:
    """Return the ``TENSORS``, cast to the dtype of ``x``, and the options."""
    gate_up, gate_up_storage = _flatten_linear(experts.gate_up, experts.gate_up_bias, x.dtype)
    down, down_storage = _flatten_linear(experts.down, experts.down_bias, x.dtype)
    tensors = [x, expert_ids, weights, *gate_up, *down]
    _, hidden_size, expert_size = experts.down.shape
    if hidden_size % 8 or expert_size % 8:
        tensors = _pad_sizes(tensors, hidden_size, expert_size, experts.interleaved)
    act: Any = experts.activation  # The backend has checked that this is an Activation.
    activation = (act.name, act.limit or 0.0, act.alpha, act.up_offset, experts.interleaved)
    return tensors, (contributors, *activation, *gate_up_storage, *down_storage)


def _flatten_linear(
    weight: Projection, bias: Tensor | None, dtype: torch.dtype
) -> tuple[list[Tensor | None], tuple[str, Sequence[int]]]:
    a = b = None
    if isinstance(weight, LowRank):
        a, b = weight.a if weight.scale == 1 else weight.a * weight.scale, weight.b
        if more := -a.shape[1] % 8:  # A row of B has to fill a multiple of 16 bytes.
            a, b = F.pad(a, (0, 0, 0, more)), F.pad(b, (0, more))
        weight, a, b = weight.base, cast(a, dtype), cast(b, dtype)
    if bias is not None:
        bias = cast(bias, dtype)
    if isinstance(weight, Quantized):
        tensors = [weight.codes, bias, a, b, weight.scales, weight.row_scales]
        return tensors, (weight.format, weight.block)
    return [cast(weight, dtype), bias, a, b, None, None], ("", (0, 0))


def _pad_sizes(
    tensors: list[Any], hidden_size: int, expert_size: int, interleaved: bool
) -> list[Any]:
    """Pad D and F with zeros to multiples of 8, so that rows start on 16-byte boundaries.

    This copies the weights. Published models never need it, and quantised weights cannot have it.
    """

    def pad(tensor: Tensor, axes: str) -> Tensor:
        for axis, letter in enumerate(axes):
            if letter in "DFH":
                size = hidden_size if letter == "D" else expert_size
                pairs = 2 if letter == "H" and interleaved else 1
                runs = tensor.movedim(axis, -1).unflatten(-1, (-1, pairs * size))
                tensor = F.pad(runs, (0, pairs * (-size % 8))).flatten(-2).movedim(-1, axis)
        return tensor.contiguous()

    with_axes = zip(tensors, TENSORS.values(), strict=True)
    return [None if tensor is None else pad(tensor, axes) for tensor, axes in with_axes]


def unflatten(
    tensors: Sequence[Any],
    contributors: int,
    activation: str,
    limit: float,
    alpha: float,
    up_offset: float,
    interleaved: bool,
    gate_up_format: str,
    gate_up_block: Sequence[int],
    down_format: str,
    down_block: Sequence[int],
) -> Inputs:
    """Undo :func:`flatten`. A tensor is copied only if the kernels cannot read it as it lies."""
    x, expert_ids, weights, *parameters = tensors
    half = len(parameters) // 2
    return Inputs(
        aligned(x),
        aligned(expert_ids),
        aligned(weights),
        _unflatten_linear(parameters[:half], gate_up_format, gate_up_block),
        _unflatten_linear(parameters[half:], down_format, down_block),
        _activation(activation, limit, alpha, up_offset),
        interleaved,
        contributors,
    )


@functools.cache
def _activation(name: str, limit: float, alpha: float, up_offset: float) -> Activation:
    return Activation(name, float(limit) or None, float(alpha), float(up_offset))


def _unflatten_linear(tensors: list[Any], format: str, block: Sequence[int]) -> Linear:
    weight, bias, a, b, scales, row_scales = tensors
    bias = None if bias is None else aligned(bias)
    if a is not None:
        a, b = _addressable(a), _addressable(b)
    if not format:
        return Linear(_addressable(weight), bias, a, b)
    height, width = block
    row_scales = None if row_scales is None else aligned(row_scales)
    parts = (aligned(weight), aligned(scales), (height, width), row_scales)
    return Linear(Quantized(format, *parts, _trusted=True), bias, a, b)


def _addressable(weight: Tensor) -> Tensor:
    """Copy a weight unless its rows, or its columns, start on 16-byte boundaries.

    One expert's elements must also lie less than 2**31 apart, as offsets in a matrix are int32.
    """
    (expert_stride, outer, inner), (_, lines, length) = weight.stride(), weight.shape
    if outer == 1:  # The weight is stored transposed, so its lines in memory are its columns.
        outer, inner, lines = inner, outer, length
    size = weight.element_size()
    on_boundaries = (weight.data_ptr() | expert_stride * size | outer * size) % 16 == 0
    if on_boundaries and inner == 1 and expert_stride and 0 < outer * lines < 2**31:
        return weight
    if is_transposed(weight):  # The copy stays transposed, and so does its gradient.
        return empty_grad(weight).copy_(weight)
    return weight.clone(memory_format=torch.contiguous_format)


def empty_grad(like: Tensor) -> Tensor:
    """A transposed weight gets a transposed gradient, or autograd would copy it."""
    if like.ndim == 3 and is_transposed(like) and like.stride(-1) != 0:
        _, height, width = like.shape
        return like.new_empty_strided(like.shape, (height * width, 1, height))
    return like.new_empty(*like.shape)
