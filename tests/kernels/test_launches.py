"""What the Triton backend launches and keeps, and its layout against the readable plan."""

from collections import Counter

import pytest
import torch

from moe_ref import Activation, apply_experts
from moe_ref.permutation import plan
from moe_ref.testing import oracle_experts, relative_error
from moe_ref.testing.cases import Case
from moe_ref.weights import ExpertWeights

triton = pytest.importorskip("triton")
from moe_ref.kernels import layout, ops, sorted_copy, tiling  # noqa: E402
from tests.kernels.test_plans import watch_launches  # noqa: E402


@pytest.fixture
def launches(monkeypatch):
    counts = Counter()

    def count(plan, grid, arguments):
        counts.update([plan.kernel.fn.__name__] * all(grid))

    watch_launches(monkeypatch, count)
    return counts


@pytest.mark.parametrize("few_slots", [0, 10**6])
@pytest.mark.parametrize(("tokens", "experts", "top_k"), [(1, 5, 1), (300, 3, 3), (40, 37, 8)])
def test_the_layout_is_the_readable_plan(tokens, experts, top_k, few_slots, device, monkeypatch):
    monkeypatch.setattr(layout, "_FEW_SLOTS", few_slots)
    monkeypatch.setattr(layout, "_plans", layout._plans.__wrapped__)  # Cache no plan of it.
    ids = torch.randint(experts + 1, (tokens, top_k), device=device)
    found = layout.make_layout(ids, experts)
    expected = plan(ids, experts)
    first, counts, real = layout.SPARE_ROWS, expected.counts.tolist(), ids.flatten() < experts
    used, slots = slice(first, first + sum(counts)), expected.slot_of_row[: sum(counts)]
    starts = [first + sum(counts[:e]) for e in range(experts + 1)]
    tiles = [
        [e, starts[e] + done, min(128, count - done)]
        for e, count in enumerate(counts)
        for done in range(0, count, 128)
    ]
    assert found.starts[: experts + 1].tolist() == starts
    assert found.slot_of_row[used].tolist() == slots.tolist()
    assert found.token_of_row[used].tolist() == (slots // top_k).tolist()
    row_of_slot = found.row_of_slot[: ids.numel()] - first
    assert row_of_slot[real].tolist() == expected.row_of_slot.flatten()[real].tolist()
    assert found.tiles.view(-1, 4)[: found.num_tiles[0], :3].tolist() == tiles
    assert found.busiest_first.tolist() == sorted(range(experts), key=lambda e: -counts[e])


@pytest.mark.parametrize(
    ("trained", "matmuls", "weight_grads"),
    [("x", 1, 0), ("weights", 0, 0), ("down_proj", 0, 1), ("gate_up_proj", 0, 1)],
)
def test_frozen_tensors_skip_their_kernels(trained, matmuls, weight_grads, launches, device):
    arguments = Case().build(torch.bfloat16, device)
    arguments[trained].requires_grad_()
    y = apply_experts(**arguments, backend="triton")
    launches.clear()
    y.sum().backward()
    assert (launches["matmul_kernel"], launches["weight_grad_kernel"]) == (matmuls, weight_grads)


@pytest.mark.parametrize("tokens", [1, 20])
def test_decoding_takes_three_launches_even_when_every_token_picks_one_expert(
    tokens, launches, device
):
    arguments = Case(num_experts=8, ids=((5, 2),) * tokens).build(torch.bfloat16, device)
    y = apply_experts(**arguments, backend="triton")
    assert launches == {"decode_kernel": 2, "combine_kernel": 1}
    assert relative_error(y, oracle_experts(**arguments)) < 6e-3


@pytest.mark.parametrize(
    "sizes",
    [
        (24576, 1536, 256, 128, 8),
        (16384, 2048, 768, 128, 8),
        (4096, 7168, 2048, 32, 8),
        (8192, 4096, 14336, 8, 2),
        (512, 2048, 768, 128, 8),
    ],
)
def test_backward_keeps_little_more_than_the_pre_activation(sizes):
    T, D, F, E, K = sizes
    shapes = [(T, D), (T, K), (T, K), (E, 2 * F, D), (E, D, F)]
    inputs = [torch.empty(shape, device="meta", dtype=torch.bfloat16) for shape in shapes]
    inputs[0].requires_grad_()
    inputs[1], kept = inputs[1].long(), []
    with torch.autograd.graph.saved_tensors_hooks(lambda t: kept.append(t) or t, lambda t: t):
        apply_experts(*inputs, backend="triton")
    kept_bytes = sum(t.nbytes for t in kept if all(t is not given for given in inputs))
    assert 1 < kept_bytes / (T * K * 2 * F * 2) <= 1.04


def test_transposed_weights_are_not_copied_and_get_transposed_gradients(device, monkeypatch):
    arguments = Case(layout="transposed").build(torch.bfloat16, device)
    leaves = [arguments[name].requires_grad_() for name in ("gate_up_proj", "down_proj")]
    copied, copy = [], torch.Tensor.copy_
    monkeypatch.setattr(torch.Tensor, "copy_", lambda t, s: copied.append(t.shape) or copy(t, s))
    grads = torch.autograd.grad(apply_experts(**arguments, backend="triton").sum(), leaves)
    assert [grad.stride() for grad in grads] == [leaf.stride() for leaf in leaves]
    assert not {leaf.shape for leaf in leaves} & set(copied)


@pytest.mark.parametrize("shared", [True, False])
def test_leaves_are_the_sums_over_each_slice_of_the_experts(shared, device):
    arguments = Case(bias=True).build(torch.float32, device)
    ids = arguments["expert_ids"]
    leaves = [t.requires_grad_() for t in arguments.values() if t.is_floating_point()]
    values = list(arguments.values())
    found = ops.fused_experts(*values[:3], ExpertWeights(*values[3:], Activation()), contributors=2)
    slices = [arguments | {"expert_ids": ids.where(ids // 2 == c, 4)} for c in range(2)]
    expected = torch.stack([oracle_experts(**part) for part in slices])
    grad = torch.randn(1 if shared else 2, 12, 32, device=device).expand(2, -1, -1)
    ours, theirs = (torch.autograd.grad(y, leaves, grad.to(y)) for y in (found, expected))
    assert max(map(relative_error, (found, *ours), (expected, *theirs))) < 1e-5


@pytest.mark.parametrize(("shared_kib", "wide"), [(99, False), (163, False), (227, True)])
def test_the_tiles_of_other_gpus_and_of_wide_experts(shared_kib, wide, device, monkeypatch):
    gpu = tiling.GPU.of(3, shared_kib * 1024, 90 if wide else 80)
    monkeypatch.setattr(tiling, "gpu_of", lambda _: gpu)
    monkeypatch.setattr(sorted_copy, "WIDE", 128 if wide else tiling.WIDE)
    arguments = Case(70, 264, 136, 2, 2).build(torch.bfloat16, device)
    leaves = [t.requires_grad_() for t in arguments.values() if t.is_floating_point()]
    found, expected = apply_experts(**arguments, backend="triton"), oracle_experts(**arguments)
    grad = torch.randn_like(found)
    ours, theirs = (torch.autograd.grad(y, leaves, grad.to(y)) for y in (found, expected))
    assert max(map(relative_error, (found, *ours), (expected, *theirs))) < 6e-3


def test_more_slots_than_row_numbers_are_refused():
    x, weight = torch.empty(2**28, 8, device="meta"), torch.empty(8, 8, 8, device="meta")
    with pytest.raises(ValueError, match=r"at most T \* K = 1073741824, got 2147483648"):
        apply_experts(x, x.long(), x, weight, weight, activation="relu", backend="triton")
