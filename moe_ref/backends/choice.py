"""The table of backends, and which one runs. One that cannot says why."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from moe_ref._checks import check_choice
from moe_ref.activations import ActivationLike
from moe_ref.backends.cpu import cpu_experts
from moe_ref.backends.fused import fused_experts, triton_is_fast, why_not_triton
from moe_ref.backends.unfused import unfused_experts
from moe_ref.grouped.native import why_not_native
from moe_ref.weights import ExpertWeights
from moe_ref.weights.formats import FORMATS


class Packed(NamedTuple):
    """A ``Quantized`` without its tensors."""

    format: str
    shape: tuple[int, ...]
    block: tuple[int, int]


class Call(NamedTuple):
    """All that the choice depends on."""

    device: torch.device
    dtype: torch.dtype
    num_experts: int
    activation: ActivationLike
    gradients: bool  # autograd is recording, or the call is being traced
    packed: tuple[Packed, ...] = ()
    adapted: bool = False  # a projection is a LowRank


class Backend(NamedTuple):
    run: Callable[[Tensor, Tensor, Tensor, ExpertWeights], Tensor]  # x, ids, weights, experts
    why_not: Callable[[Call], str | None]
    suits: Callable[[Call], bool]  # whether "auto" should take it, given that it can run


def _why_not_fused(call: Call) -> str | None:
    if callable(call.activation):
        return f"it fuses only the named activations, got activation={call.activation!r}"
    # Other weights are padded to sizes that the kernels take, but packed ones cannot be.
    for _, (_, *sizes), (_, block_width) in call.packed:
        if any(size % 8 for size in (*sizes, block_width)):
            return (
                "it takes packed weights whose sizes and blocks are multiples of 8, got "
                f"{sizes} in blocks of {block_width} columns"
            )
    return why_not_triton(call.device, call.dtype)


def _why_not_fp8(call: Call) -> str | None:
    if call.gradients or call.adapted:
        return "it is for eager calls under torch.no_grad(), with no adapters"
    if len(call.packed) < 2 or any(FORMATS[each.format].bits != 8 for each in call.packed):
        return f"both projections must be packed in FP8, got {[p.format for p in call.packed]}"
    for _, (_, _, depth), (height, width) in call.packed:
        if depth % 16 or (width < depth and (height % 128 or width % 128)):
            return (
                "it takes rows of a multiple of 16 weights, with one scale each or in blocks of "
                f"multiples of 128, got {depth} in blocks of {height} x {width}"
            )
    return _why_not_fused(call) or why_not_triton(call.device, call.dtype, (8, 9))


def _why_not_cpu(call: Call) -> str | None:
    if call.device.type != "cpu":
        return f"it needs a CPU, got device {call.device}"
    return "it is for eager calls under torch.no_grad()" if call.gradients else None


# "auto" takes the first that suits the call and can run it.
TABLE = {
    "triton": Backend(
        fused_experts, _why_not_fused, suits=lambda call: triton_is_fast(call.device, call.dtype)
    ),
    "triton_fp8": Backend(  # it rounds the activations, so only its name selects it
        partial(fused_experts, in_fp8=True), _why_not_fp8, suits=lambda call: False
    ),
    "grouped_mm": Backend(
        partial(unfused_experts, backend="grouped_mm"),
        why_not=lambda call: why_not_native(call.device, call.dtype, call.num_experts),
        suits=lambda call: call.device.type == "cuda",  # a CPU's loop does not skip idle experts
    ),
    "cpu": Backend(cpu_experts, _why_not_cpu, suits=lambda call: not callable(call.activation)),
    "reference": Backend(
        partial(unfused_experts, backend="reference"),
        why_not=lambda call: None,
        suits=lambda call: True,
    ),
}
BACKENDS = ("auto", *TABLE)


def choose_backend(
    backend: str,
    device: torch.device | str,
    dtype: torch.dtype,
    num_experts: int = 1,
    activation: ActivationLike = "swiglu",
    *,
    gradients: bool = True,
) -> str:
    """Return the backend that :func:`~moe_ref.apply_experts` would run.

    ``"auto"`` takes the fastest that can run, and never Triton's interpreter. Any other name
    comes back unchanged, or raises with the reason why it cannot run. ``gradients=False`` asks
    about an eager call under ``torch.no_grad()``.
    """
    check_choice("backend", backend, BACKENDS)
    return choose(backend, Call(torch.device(device), dtype, num_experts, activation, gradients))


def choose(backend: str, call: Call) -> str:
    if backend == "auto":
        return next(name for name, it in TABLE.items() if it.suits(call) and not it.why_not(call))
    if reason := TABLE[backend].why_not(call):
        raise ValueError(f"backend={backend!r} cannot run: {reason}")
    return backend
