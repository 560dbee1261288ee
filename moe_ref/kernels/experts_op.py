"""The passes as operators. An operator takes only tensors and plain values."""

import functools
import itertools
from typing import Any

import torch
from torch import Tensor

from moe_ref.config import Activation
from moe_ref.kernels import fp8, passes
from moe_ref.kernels.blocks import is_transposed
from moe_ref.kernels.decode import are_few
from moe_ref.kernels.launch import taped
from moe_ref.kernels.layout import Layout, empty_tables, fill_layout, make_layout, rows_for
from moe_ref.kernels.operators import operator
from moe_ref.kernels.passes import Inputs, Options
from moe_ref.kernels.tiling import Target
from moe_ref.weights import Quantized
from moe_ref.weights.formats import FORMATS

_FORMAT_NAMES = tuple(FORMATS)
_NUM_INPUTS = len(Inputs._fields)


def pack(options: Options) -> tuple[str, list[float], bool, int]:
    activation = options.activation
    numbers = [activation.limit or 0.0, activation.alpha, activation.up_offset]
    return activation.name, numbers, options.interleaved, options.contributors


@functools.cache
def _activation(name: str, limit: float, alpha: float, up_offset: float) -> Activation:
    return Activation(name, float(limit) or None, float(alpha), float(up_offset))


def flatten(inputs: Inputs) -> tuple[list[Any], list[int]]:
    """A packed weight's codes take its place, and its two scales go to the end.

    The numbers are four for each such weight: its place, its format and its block.
    """
    tensors: list[Any] = list(inputs)
    packing: list[int] = []
    for place in (3, 4):
        if isinstance(weight := tensors[place], Quantized):
            tensors[place] = weight.codes
            tensors += [weight.scales, weight.row_scales]
            packing += [place, _FORMAT_NAMES.index(weight.format), *weight.block]
    return tensors, packing


def _inputs(tensors: list[Any], packing: tuple[int, ...]) -> Inputs:
    """Undo :func:`flatten`, and lay each tensor out as the kernels read it."""
    inputs, scales = tensors[:_NUM_INPUTS], map(_dense, tensors[_NUM_INPUTS:])
    for start in range(0, len(packing), 4):
        place, format, height, width = packing[start : start + 4]
        parts = (_dense(inputs[place]), next(scales), (height, width), next(scales))
        inputs[place] = Quantized(_FORMAT_NAMES[format], *parts)
    weights = [_addressable(p) if torch.is_tensor(p) and p.ndim == 3 else p for p in inputs[3:]]
    return Inputs(*[each.contiguous() for each in inputs[:3]], *weights)


def _dense(tensor: Any) -> Any:
    if tensor is None or (tensor.is_contiguous() and tensor.storage_offset() % 4 == 0):
        return tensor
    return tensor.clone(memory_format=torch.contiguous_format)


def _addressable(weight: Tensor) -> Tensor:
    """Copy a weight only if its rows, or its columns, do not start on 16-byte boundaries.

    Or if one expert's are 2**31 elements apart: offsets inside a matrix are int32.
    """
    (experts, outer, inner), (_, lines, length) = weight.stride(), weight.shape
    if outer == 1:
        outer, inner, lines = inner, outer, length
    size = weight.element_size()
    aligned = (weight.data_ptr() | experts * size | outer * size) % 16 == 0
    if aligned and inner == 1 and experts and 0 < outer * lines < 2**31:
        return weight
    if is_transposed(weight):  # so is its gradient
        return passes.empty_grad(weight).copy_(weight)
    return weight.clone(memory_format=torch.contiguous_format)


def _kept_for_backward(inputs: Inputs) -> list[Tensor]:
    """The layout's tables, and ``h``."""
    (num_experts, width, _), ids = inputs.gate_up.shape, inputs.expert_ids
    return [empty_tables(ids, num_experts), inputs.x.new_empty(rows_for(ids), width)]


def _forward_shapes(
    tensors: list[Any], train: bool, name: str, numbers: Any, interleaved: bool, C: int, *_: Any
) -> list[Tensor]:
    inputs = Inputs(*tensors[:_NUM_INPUTS])
    y = inputs.x.new_empty((C, *inputs.x.shape) if C else inputs.x.shape)
    return [y, *_kept_for_backward(inputs)] if train else [y]


@operator("experts_forward", _forward_shapes)
def forward_op(
    tensors: list[Tensor | None],
    train: bool,
    name: str,
    numbers: list[float],
    interleaved: bool,
    contributors: int,
    packing: list[int],
) -> list[Tensor]:
    """From the ``Inputs`` to the output, and to ``train`` also what backward needs."""
    if (x := tensors[0]) is None or x.numel() == 0:
        return _forward_shapes(tensors, train, name, numbers, interleaved, contributors)
    options = Options(_activation(name, *numbers), interleaved, contributors)
    return _forward(tensors, tuple(packing), train, options, Target.of(x, exact=contributors > 0))


@taped
def _forward(
    tensors: list[Any], packing: Any, train: bool, options: Options, target: Target
) -> list[Tensor]:
    inputs = _inputs(tensors, packing)
    ids, num_experts = inputs.expert_ids, inputs.down.shape[0]
    if train:
        tables, h = _kept_for_backward(inputs)
        layout = fill_layout(tables, ids, num_experts)
        return [passes.forward(inputs, options, layout, target, h), tables, h]
    few = are_few(ids, num_experts) and not options.contributors  # exact mode has one tiling
    if few and inputs.gate_up_a is None and inputs.down_a is None:
        return [passes.decode(inputs, options, target)]
    return [passes.forward(inputs, options, make_layout(ids, num_experts), target, None)]


def fp8_forward(inputs: Inputs, options: Options) -> Tensor:
    """Eager and without gradients, so it needs no operator."""
    with torch.cuda.device_of(inputs.x):
        tensors, packing = flatten(inputs)
        return fp8.forward(_inputs(tensors, tuple(packing)), options, Target.of(inputs.x))


def _backward_shapes(tensors: list[Any], needed: list[bool], *options: Any) -> list[Tensor]:
    return [passes.empty_grad(like) for like, need in zip(tensors, needed, strict=False) if need]


@operator("experts_backward", _backward_shapes)
def backward_op(
    tensors: list[Tensor | None],
    needed: list[bool],
    name: str,
    numbers: list[float],
    interleaved: bool,
    contributors: int,
    packing: list[int],
) -> list[Tensor]:
    """From the ``Inputs``, the tables, ``h`` and ``dy`` to the gradients that are ``needed``."""
    if (x := tensors[0]) is None or x.numel() == 0:
        return [grad.zero_() for grad in _backward_shapes(tensors, needed)]
    options = Options(_activation(name, *numbers), interleaved, contributors)
    target = Target.of(x, backward=True)
    return _backward(tensors, tuple(packing), tuple(needed), options, target)


@taped
def _backward(
    tensors: list[Any], packing: Any, needed: tuple[bool, ...], options: Options, target: Target
) -> list[Tensor]:
    dy, kept, tables = tensors.pop(), [tensors.pop()], tensors.pop()
    inputs, names = _inputs(tensors, packing), list(itertools.compress(Inputs._fields, needed))
    layout = Layout.inside(tables, inputs.expert_ids, inputs.down.shape[0])
    grads = passes.backward(dy, inputs, options, layout, target, kept, names)
    return [grads[name] for name in names]
