"""`LowRank` projections on every backend, against the oracle on the merged weights."""

from functools import partial

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from moe_ref import apply_experts
from moe_ref.testing import oracle_experts, relative_error
from moe_ref.testing.cases import CASES, Case
from moe_ref.weights import LowRank

BOTH = ("gate_up_proj", "down_proj")


def adapt(arguments, names=BOTH, rank=4, dtype=None):
    """The arguments with adapters, the same with the weights merged, and the adapters' tensors."""
    adapted, merged, factors = dict(arguments), dict(arguments), []
    for name in names:
        base = arguments[name]
        (experts, height, width), like = base.shape, {"device": base.device}
        a = torch.randn(experts, rank, width, **like) * width**-0.5
        b = torch.randn(height, rank, experts, **like).permute(2, 0, 1) / rank  # PEFT's layout
        a, b = (each.to(dtype or base.dtype).requires_grad_() for each in (a, b))
        adapted[name] = LowRank(base, a, b, scale=1.5)
        merged[name] = base.double() + 1.5 * b.double() @ a.double()
        factors += [a, b]
    return adapted, merged, factors


def worst_error(adapted, merged, leaves, backend):
    found, expected = apply_experts(**adapted, backend=backend), oracle_experts(**merged)
    grad = torch.randn_like(found)
    ours, theirs = (torch.autograd.grad(y, leaves, grad.to(y)) for y in (found, expected))
    with torch.no_grad():
        inferred = apply_experts(**adapted, backend="auto" if backend == "reference" else backend)
    return max(map(relative_error, (found, inferred, *ours), (expected, expected, *theirs)))


@pytest.mark.parametrize(
    ("case", "names", "rank"),
    [
        ("empty slots", BOTH, 4),
        ("several tiles", BOTH, 40),
        ("gpt-oss", BOTH, 16),
        ("odd sizes", BOTH, 3),
        ("relu2", BOTH[:1], 1),
        ("idle experts", BOTH[1:], 8),
    ],
)
def test_outputs_and_every_gradient(case, names, rank, backend, device):
    arguments = CASES[case].build(torch.float32, device)
    tensors = [t for t in arguments.values() if torch.is_tensor(t) and t.is_floating_point()]
    leaves = [t.requires_grad_() for t in tensors]
    adapted, merged, factors = adapt(arguments, names, rank)
    assert worst_error(adapted, merged, leaves + factors, backend) < 1e-5


@pytest.mark.parametrize("trained", range(4))
def test_one_fp32_adapter_trains_on_frozen_bf16_experts(trained, backend, device):
    adapted, merged, factors = adapt(Case().build(torch.bfloat16, device), dtype=torch.float32)
    leaf = factors.pop(trained)
    for frozen in factors:
        frozen.requires_grad_(False)
    assert worst_error(adapted, merged, [leaf], backend) < 1.2e-2


def is_in(view, tensor):
    return view.untyped_storage().data_ptr() == tensor.untyped_storage().data_ptr()


def test_neither_the_merged_weight_nor_a_frozen_gradient_is_made(backend, device):
    arguments = Case(hidden_size=64, expert_size=40).build(torch.float32, device)
    adapted, _, factors = adapt(arguments, rank=8)
    bases, made = [arguments[name] for name in BOTH], set()

    class Watch(TorchDispatchMode):
        def __torch_dispatch__(self, op, types, args=(), kwargs=None):
            out = op(*args, **kwargs or {})
            if torch.is_tensor(out) and out.ndim > 1 and not any(map(partial(is_in, out), bases)):
                made.add(tuple(sorted(out.shape[-2:])))
            return out

    with Watch():
        torch.autograd.grad(apply_experts(**adapted, backend=backend).sum(), factors)
    assert (8, 64) in made and not made & {tuple(sorted(base.shape[1:])) for base in bases}


def test_it_compiles_whole(backend, device):
    adapted, _, factors = adapt(Case().build(torch.float32, device))

    def run():
        return apply_experts(**adapted, backend=backend)

    torch.compiler.reset()
    traced = torch.compile(run, backend="aot_eager", fullgraph=True)
    outputs = (call() for call in (run, run, traced))  # The second call finds its launch plans.
    eager, _, compiled = ([y, *torch.autograd.grad(y.sum(), factors)] for y in outputs)
    assert max(map(relative_error, compiled, eager)) < 1e-5


@pytest.mark.parametrize(
    ("shapes", "scale", "error", "message"),
    [
        ([(2, 3), (2, 1, 5), (2, 3, 1)], 1, ValueError, r"base must have shape \[E, out, in\]"),
        ([(2, 3, 5), (2, 5, 1), (2, 3, 1)], 1, ValueError, r"a must have shape \[2, r, 5\]"),
        ([(2, 3, 5), (2, 1, 5), (2, 3, 2)], 1, ValueError, r"b must have shape \[2, 3, 1\]"),
        ([(2, 3, 5), (2, 0, 5), (2, 3, 0)], 1, ValueError, "`a` must have a rank of at least 1"),
        ([(2, 3, 5), (2, 1, 5), (2, 3, 1)], "2", TypeError, "scale must be a number"),
    ],
)
def test_bad_input(shapes, scale, error, message):
    with pytest.raises(error, match=message):
        LowRank(*map(torch.zeros, shapes), scale)
