"""Pruning, merging, dequantising and upcycling leave everything as it was if they fail."""

import contextlib
import copy
import io
import signal
import tempfile

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from moe_ref import hf
from moe_ref.hf import pruning
from moe_ref.weights.parameter import PackedWeight
from tests.hf.test_quantized_model import IDS, quantized
from tests.tiny_models import (
    assert_near,
    every_family,
    has_experts_interface,
    lora,
    tiny,
    tiny_of_any_family,
)


class Failing(TorchDispatchMode):
    """Count the operators that make or change values, and fail at one of them."""

    def __init__(self, at=None, error=KeyboardInterrupt, only=""):
        super().__init__()
        self.at, self.error, self.only, self.count = at, error, only, 0

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if not op.is_view and self.only in op.name():
            self.count += 1
            if self.count == self.at:
                raise self.error("injected")
        return op(*args, **(kwargs or {}))


def snapshot(model):
    def describe(value):
        if isinstance(value, dict):
            return {key: id(each) for key, each in value.items()}
        if hasattr(value, "sub_configs"):
            return id(value), repr(vars(value))
        return copy.copy(value) if isinstance(value, list) else id(value)

    tensors = [t.codes if isinstance(t, PackedWeight) else t for t in model.state_dict().values()]
    attributes = [{k: describe(v) for k, v in vars(m).items()} for m in model.modules()]
    return attributes, [(t.shape, t.numpy().tobytes()) for t in tensors]


def assert_unchanged_by_failures(model, change, steps, only=""):
    """Fail at some evenly spaced operators, which include the last one."""
    other = copy.deepcopy(model)
    with Failing(only=only) as counter:
        change(other)
    before = snapshot(model)
    assert counter.count
    for n, at in enumerate(range(counter.count, 0, -max(1, counter.count // steps))[:steps]):
        error = (KeyboardInterrupt, torch.OutOfMemoryError)[n % 2]
        with pytest.raises(error, match="injected"), Failing(at, error, only):
            change(model)
        assert snapshot(model) == before


def merge(model):
    return model.merge_and_unload()


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("family", every_family())
def test_a_failure_at_the_last_step_in_every_family(family, monkeypatch):
    model = quantized(tiny_of_any_family(family))
    assert_unchanged_by_failures(model, lambda m: m.dequantize(), 1, "new_empty")
    adapted = lora(model)
    before = snapshot(adapted)
    for method in (adapted.merge_and_unload, adapted.merge_adapter):
        with pytest.raises(RuntimeError, match=r"call model.dequantize\(\) first"):
            method()
    assert snapshot(adapted) == before
    adapted.dequantize()
    assert_unchanged_by_failures(adapted, merge, 1, "add_")

    # Scoring changes nothing, and the test below interrupts it.
    model = adapted.unload()
    assert has_experts_interface(model)
    monkeypatch.setattr(
        pruning,
        "_score",
        lambda _, layers, *rest: ({e.name: torch.rand(e.num_experts) for e in layers}, 1),
    )
    before = snapshot(model)
    with pytest.raises((KeyboardInterrupt, ValueError)), Failing(4, only="index_select"):
        hf.prune(model, [IDS], 0.5)
    assert snapshot(model) == before


@pytest.mark.parametrize(
    ("build", "change"),
    [
        (lambda: tiny("gpt_oss"), lambda model: hf.prune(model, [IDS], 0.5)),
        (lambda: quantized(tiny("gpt_oss")), lambda model: model.dequantize()),
        (lambda: lora(hf.use_backend(tiny("olmoe")), target_modules=["q_proj"]), merge),
        (
            lambda: lora(hf.use_backend(tiny("gpt_oss"))),
            lambda model: model.merge_and_unload(safe_merge=True),
        ),
        (lambda: tiny("llama").model.layers[0].mlp, lambda mlp: hf.upcycle(mlp, 4, 2)),
    ],
)
def test_a_failure_at_any_step(build, change):
    assert_unchanged_by_failures(build(), change, steps=12)


def test_pruning_leaves_a_model_that_shares_the_config_alone():
    model = tiny("olmoe")
    other = type(model)(model.config)
    before = snapshot(other)
    hf.prune(model, [IDS], 0.5)
    assert snapshot(other) == before and model.config.num_experts == 4
    assert model.model.layers[0].mlp.experts.config is model.config


def test_an_adapter_on_attention_merges_into_a_quantised_model():
    model = lora(quantized(tiny("olmoe")), target_modules=["q_proj"], target_parameters=None)
    expected = model(IDS).logits
    assert_near(model.merge_and_unload()(IDS).logits, expected)


def test_a_ctrl_c_in_merge_adapter_leaves_nothing_merged(monkeypatch):
    model = lora(hf.use_backend(tiny("olmoe")), target_modules=["q_proj"])
    expected, experts = model(IDS).logits, model.get_base_model().model.layers[1].mlp.experts
    original = experts.merge
    monkeypatch.setattr(
        experts,
        "merge",
        lambda **options: signal.raise_signal(signal.SIGINT) or original(**options),
    )
    with contextlib.ExitStack() as stack:
        previous = signal.signal(signal.SIGINT, signal.default_int_handler)
        stack.callback(signal.signal, signal.SIGINT, previous)
        with pytest.raises(KeyboardInterrupt):
            model.merge_adapter()
    assert not any(getattr(module, "merged_adapters", None) for module in model.modules())
    assert_near(model(IDS).logits, expected)


def test_a_full_disk_stops_a_merge_before_it_begins(monkeypatch):
    class Full(io.BytesIO):
        def write(self, data):
            raise OSError(28, "No space left on device")

    model = lora(hf.use_backend(tiny("olmoe")))
    before = snapshot(model)
    monkeypatch.setattr(tempfile, "TemporaryFile", Full)
    with pytest.raises(OSError, match="set TMPDIR"):
        model.merge_and_unload()
    assert snapshot(model) == before
