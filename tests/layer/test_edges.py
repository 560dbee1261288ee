"""Faults that a right result can hide: a write past a buffer, a layout guessed from a shape."""

from functools import partial

import pytest
import torch

from moe_ref import RouterConfig, apply_experts, bypass_routing
from moe_ref.testing import compare
from moe_ref.testing.cases import CASES, Case
from tests.layer.harness import E, make_layer, tokens_for

GUARD, MARK = 4096, 77


def problems(backend, case, device):
    function = partial(apply_experts, backend=backend)
    report = compare(function, case.build(torch.float32, device), str(case))
    return [item for item in report if item.problem]


@pytest.mark.parametrize(
    "case", [CASES["odd sizes"], Case(1, 6, 10)], ids=["odd groups", "one token"]
)
def test_no_kernel_writes_outside_its_buffers(case, device, monkeypatch):
    pytest.importorskip("triton")
    new_empty, guards = torch.Tensor.new_empty, []

    def guarded(tensor, *args, **kwargs):
        wanted = new_empty(tensor, *args, **kwargs)
        memory = wanted.new_full((wanted.numel() + 2 * GUARD,), MARK)
        guards.extend([memory[:GUARD], memory[-GUARD:]])
        return wanted.set_(memory.untyped_storage(), GUARD, wanted.shape, wanted.stride())

    monkeypatch.setattr(torch.Tensor, "new_empty", guarded)
    assert not problems("triton", case, device)
    assert guards and (torch.cat([guard.double() for guard in guards]) == MARK).all()


@pytest.mark.parametrize("expert_size", [8, 16], ids=["square gate_up_proj", "square down_proj"])
def test_square_weights_stored_transposed_and_interleaved(expert_size, backend, device):
    case = Case(3, 16, expert_size, layout="transposed", interleaved=True)
    assert not problems(backend, case, device)


def test_bypass_feeds_a_starved_expert_whose_infinities_reach_no_output(backend, device):
    layer = make_layer(backend, device, router=RouterConfig("sigmoid", selection_bias=True))
    layer.router.selection_bias[3], layer.experts.down_proj.data[3] = -1000, torch.inf
    x, seen = tokens_for(layer, 16), {}

    def observe(name, expert, projection, rows):
        seen[expert, projection] = len(rows)

    with torch.no_grad():
        plain = layer(x)
        with bypass_routing(layer, observe):
            bypassed = layer(x)
    assert plain.load[3] == 0 and plain.output.isfinite().all()
    assert torch.equal(bypassed.output, plain.output)
    assert [seen[expert, "down"] for expert in range(E)] == [16] * E
