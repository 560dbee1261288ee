"""calibrate, against Hessians gathered from whole forward passes in fp64."""

import copy
import runpy
import threading
import weakref
from contextlib import nullcontext
from pathlib import Path

import pytest
import torch
from torch import nn

from moe_ref import MoEConfig, MoELayer, RouterConfig
from moe_ref.control import bypass_routing, calibrate, calibration, override_routing, record_routing
from moe_ref.model import ModelConfig, Transformer
from tests.tiny_models import assert_near, footprint, tiny, tokens

CONFIG = MoEConfig(hidden_size=8, expert_size=4, num_experts=4, top_k=2, shared_expert_size=6)
BATCHES = [
    {"input_ids": tokens(2, 6), "attention_mask": torch.arange(6) < torch.tensor([[6], [4]])},
    {"input_ids": tokens(1, 9, seed=1)},
]


def check(model, batches, routing, **options):
    seen = {}

    def observer(name, expert, projection, rows):
        seen.setdefault((name, expert, projection), []).append(rows.double())

    wider = nullcontext() if routing in ("native", "bypass") else override_routing(model, routing)
    with wider, record_routing(model) as trace, bypass_routing(model, observer):
        for batch in batches:
            model(**batch) if isinstance(batch, dict) else model(batch)
    reports = calibrate(model, batches, lambda layer: layer, routing=routing, **options)
    assert list(reports) == list(trace.expert_ids)
    for (name, expert, projection), parts in seen.items():
        rows, layer = torch.cat(parts), reports[name].result
        assert reports[name].tokens == len(rows)
        if expert == "shared":
            assert_near(layer.shared_hessians[projection], rows.T @ rows)
            continue
        if routing != "bypass":
            rows = rows[(trace.expert_ids[name] == expert).any(-1)]
        assert layer.rows[expert] == len(rows)
        assert_near(layer.hessians[projection][expert], rows.T @ rows)
        assert layer.weights[projection].shape[2] == rows.shape[1]


@pytest.mark.parametrize("family", ["deepseek_v3", "deepseek_v4", "gpt_oss"])
@pytest.mark.parametrize("routing", ["native", "bypass", 5])
def test_transformers_models(family, routing):
    model = tiny(family, **({"sliding_window": 3} if family == "gpt_oss" else {}))
    check(model, BATCHES, routing)


class SkipConnections(nn.Module):
    """The model, not its blocks, adds the residual, and does so in place."""

    def __init__(self):
        super().__init__()
        self.layers = nn.ModuleList(MoELayer(CONFIG) for _ in range(3))

    def forward(self, x):
        for layer in self.layers:
            x = layer(x).output.add_(x)
        return x


@pytest.mark.parametrize("wait", [True, False])
def test_our_own_models(wait):
    options = {"wait_for_layer_completion": wait}
    check(SkipConnections(), [torch.randn(2, 5, 8), torch.randn(1, 3, 8)], "native", **options)
    model = Transformer(ModelConfig(48, 3, 2, CONFIG, num_dense_layers=1))
    check(model, [tokens(2, 5), tokens(1, 7)], "all", **options)


def test_a_layer_outside_the_list_of_blocks():
    model = Transformer(ModelConfig(48, 2, 2, CONFIG, multi_token_prediction=True))
    reports = calibrate(model, [(tokens(2, 5), None)])
    assert [report.tokens for report in reports.values()] == [10, 10, 8]


def test_a_starved_expert_is_reported_and_bypass_feeds_it():
    router = RouterConfig(normalize=False, selection_bias=True)
    layer, x = MoELayer(MoEConfig(8, 4, 4, 1, router=router)), [torch.randn(16, 8)]
    layer.router.selection_bias[3] = -1000
    native = calibrate(layer, x, lambda layer: layer.hessians["down"])[""]
    assert native.starved == [3] and native.rows.sum() == 16 and not native.result[3].any()
    assert calibrate(layer, x, min_rows=17)[""].starved == [0, 1, 2, 3]
    bypass = calibrate(layer, x, routing="bypass", min_rows=16)[""]
    assert bypass.starved == [] and bypass.rows.tolist() == [16] * 4


def test_dropped_slots_are_not_rows():
    layer, x = MoELayer(MoEConfig(8, 4, 4, 2, capacity_factor=0.5)), torch.randn(16, 8)
    assert calibrate(layer, [x])[""].rows.sum() == layer(x).routing.kept.sum() < 32


def halve(layer):
    layer.weights["down"].mul_(0.5)
    return layer.hessians["gate_up"].clone()


def test_finish_changes_the_model_and_later_layers_see_that_only_on_request():
    model, last = tiny("gpt_oss"), "model.layers.1.mlp"
    untouched = calibrate(copy.deepcopy(model), BATCHES, lambda layer: layer.hessians["gate_up"])
    for wait in (True, False):
        twin = copy.deepcopy(model)
        reports = calibrate(twin, BATCHES, halve, wait_for_layer_completion=wait)
        assert torch.equal(reports[last].result, untouched[last].result)
    assert torch.equal(
        2 * twin.get_submodule(last).experts.down_proj, model.get_submodule(last).experts.down_proj
    )
    propagated = calibrate(model, BATCHES, halve, propagate_error=True)[last].result
    assert torch.equal(propagated, calibrate(twin, BATCHES, halve, layers=[last])[last].result)
    assert not torch.equal(propagated, untouched[last].result)


@pytest.mark.parametrize(("wait", "most_alive"), [(True, 1), (False, 2)])
def test_how_many_layers_hessians_are_alive_at_once(wait, most_alive, monkeypatch):
    storages, counts, started = {}, [], threading.Semaphore(0)
    add = calibration._Sums.add

    def counting_add(sums, name, *rest):
        add(sums, name, *rest)
        if name not in storages:
            storages[name] = weakref.ref(sums.routed[name]["gate_up"].untyped_storage())
            counts.append(sum(storage() is not None for storage in storages.values()))
            if len(storages) > 1:
                started.release()

    def finish(layer):
        if not wait and layer.name != "layers.2":
            assert started.acquire(timeout=60)  # the next layer starts while this one is unfinished

    monkeypatch.setattr(calibration._Sums, "add", counting_add)
    calibrate(SkipConnections(), [torch.randn(4, 8)], finish, wait_for_layer_completion=wait)
    assert max(counts) == most_alive


@pytest.mark.parametrize("wait", [True, False])
def test_an_error_in_finish_comes_out_and_the_model_is_restored(wait):
    model = SkipConnections()
    model.layers[1].eval()
    before = footprint(model)
    with pytest.raises(ZeroDivisionError):
        options = {"routing": 3, "wait_for_layer_completion": wait}
        calibrate(model, [torch.randn(4, 8)], lambda _: 1 / 0, **options)
    assert footprint(model) == before


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"batches": []}, "at least 1 batch"),
        ({"batches": torch.zeros(2, 8)}, "a list of batches"),
        ({"finish": 3}, "finish must be callable"),
        ({"routing": "override"}, "'native', 'bypass', 'all'"),
        ({"layers": ["layers.9"]}, "names among"),
        ({"min_rows": -1}, "min_rows"),
        ({"propagate_error": True, "wait_for_layer_completion": False}, "needs wait_for_layer"),
    ],
)
def test_bad_arguments(options, message):
    with pytest.raises((ValueError, TypeError), match=message):
        calibrate(SkipConnections(), **{"batches": [torch.zeros(2, 8)]} | options)


def test_blocks_that_run_twice_or_never():
    model, batches = SkipConnections(), [torch.randn(2, 8)]
    model.spare = MoELayer(CONFIG)
    with pytest.raises(ValueError, match=r"\['spare'\] never ran"):
        calibrate(model, batches, layers=["spare"])
    model.layers[1] = model.layers[0]
    with pytest.raises(ValueError, match="must run once"):
        calibrate(model, batches)


@pytest.fixture(scope="module")
def example():
    return runpy.run_path(str(Path(__file__).parents[2] / "examples/pytorch/gptq.py"))


@pytest.mark.finding
def test_the_gptq_example_equals_the_textbook_update(example):
    """Round a column, then solve for the later columns that best undo the error so far."""
    weight, x = torch.randn(3, 140), torch.randn(400, 140) @ torch.randn(140, 140)
    hessian = x.T @ x
    damped = (hessian + 0.01 * hessian.diagonal().mean() * torch.eye(140)).double()
    w = weight.double().clone()
    for i in range(140):
        if i % 128 == 0:
            to_grid = example["fit_grid"](w[:, i : i + 128])
        w[:, i : i + 1] = to_grid(w[:, i : i + 1])
        done, rest = slice(0, i + 1), slice(i + 1, None)
        pull = (weight - w)[:, done] @ damped[done, rest]
        w[:, rest] = weight[:, rest] + torch.linalg.solve(damped[rest, rest], pull.T).T
    ours, nearest = example["gptq"](weight, hessian), example["round_to_nearest"](weight)
    assert_near(ours, w, 1e-4)
    assert ((ours - weight) @ x.T).norm() < 0.9 * ((nearest - weight) @ x.T).norm()
    assert all(len(row.unique()) <= 16 for row in ours[:, :128])


def test_the_gptq_example_rounds_starved_experts(example):
    router = RouterConfig(selection_bias=True)
    layer = MoELayer(MoEConfig(32, 24, 4, 2, router=router))
    layer.router.selection_bias[3] = -1000
    nearest = example["round_to_nearest"](layer.experts.down_proj.detach())
    calibrate(layer, [torch.randn(64, 32)], example["quantize_layer"])
    same = [torch.equal(a, b) for a, b in zip(layer.experts.down_proj, nearest, strict=True)]
    assert same == [False, False, False, True]
