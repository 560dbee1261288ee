"""``Trainer`` resumes a run and loads its best model whole, or refuses before the first step."""

import copy
import json

import pytest
import torch

from moe_ref import BalanceConfig, hf
from tests.hf.test_adapters import ATTENTION, logits, lora_config, stored_biases
from tests.hf.test_balancing import biases, trainer
from tests.tiny_models import (
    assert_all_near,
    every_family,
    has_experts_interface,
    lora,
    tiny,
    tiny_of_any_family,
    transformers,
)

# Four steps, with a checkpoint after each. A fused optimiser would crash on a wrong state.
ADAM = {"optim": "adamw_torch", "learning_rate": 1e-2, "gradient_accumulation_steps": 1}
EVERY_STEP = ADAM | {"save_strategy": "steps", "save_steps": 1}


@pytest.fixture(autouse=True)
def without_garbage_collection(monkeypatch):
    monkeypatch.setattr("gc.collect", lambda: 0)  # Trainer's calls take most of these tests' time


def run_of(model, folder, **changes):
    callback = hf.BalanceCallback(BalanceConfig(bias_rate=0.1 if biases(model) else 0))
    return trainer(model, folder, callback, **EVERY_STEP | changes)


def stock_run_of(model, folder):
    return trainer(model, folder, transformers.TrainerCallback(), **EVERY_STEP)


def assert_same_weights(model, other):
    torch.testing.assert_close(dict(model.state_dict()), dict(other.state_dict()), rtol=0, atol=0)


@pytest.mark.parametrize("family", every_family())
def test_every_family_loads_every_tensor_of_its_checkpoint(family, tmp_path):
    saved = tiny_of_any_family(family)
    if not has_experts_interface(saved):
        pytest.skip("use_backend refuses a family outside the experts interface")
    model = hf.use_backend(copy.deepcopy(saved))
    for tensor in model.state_dict().values():
        tensor.fill_(1 if tensor.dtype == torch.bool else 3)
    parameters = list(map(id, model.parameters()))
    saved.save_pretrained(tmp_path, max_shard_size="100KB")  # which splits stacks of experts
    stock_run_of(model, tmp_path)._load_from_checkpoint(str(tmp_path))
    assert_same_weights(model, saved)
    assert list(map(id, model.parameters())) == parameters


def with_native_adapter(model):
    torch.manual_seed(0)
    model.add_adapter(lora_config())
    return model


WAYS = {
    "mixtral": lambda: hf.use_backend(tiny("mixtral")),
    "granite": lambda: hf.use_backend(tiny("granitemoe")),
    "callback only": lambda: tiny("minimax_m2"),
    "converted": lambda: hf.convert(tiny("glm4_moe")),
    "converted gpt-oss": lambda: hf.convert(tiny("gpt_oss")),
    "PEFT": lambda: lora(hf.use_backend(tiny("glm4_moe")), task_type="CAUSAL_LM"),
    "PEFT, callback only": lambda: lora(tiny("glm4_moe"), task_type="CAUSAL_LM"),
    "add_adapter": lambda: with_native_adapter(hf.use_backend(tiny("glm4_moe"))),
}


@pytest.mark.parametrize("way", WAYS)
def test_a_resumed_run_and_the_best_model_are_exact(way, tmp_path):
    class Snapshots(transformers.TrainerCallback):
        def on_save(self, args, state, control, model, **_):
            at_step[state.global_step] = copy.deepcopy(model.state_dict())

    def worse_and_worse(prediction):
        return {"score": -len(at_step)}

    at_step, best = {}, {"load_best_model_at_end": True, "metric_for_best_model": "score"}
    best |= {"eval_strategy": "steps", "eval_steps": 1, "label_names": ["labels"]}
    whole = run_of(WAYS[way](), tmp_path, more={"compute_metrics": worse_and_worse}, **best)
    whole.add_callback(Snapshots())
    whole.train()
    torch.testing.assert_close(whole.model.state_dict(), at_step[1], rtol=0, atol=0)
    resumed = run_of(WAYS[way](), tmp_path / "again", save_strategy="no")
    resumed.train(resume_from_checkpoint=str(tmp_path / "checkpoint-2"))
    torch.testing.assert_close(resumed.model.state_dict(), at_step[4], rtol=0, atol=0)


def test_a_quantised_model_resumes_its_other_weights(tmp_path):
    tiny("qwen3_moe", moe_intermediate_size=32).save_pretrained(tmp_path / "base")
    runs = [run_of(hf.load_model(tmp_path / "base", "fp8_block"), tmp_path) for _ in range(2)]
    runs[0].train()
    with pytest.raises(ValueError, match="float8_e4m3fn"):  # codes mean nothing without scales
        run_of(hf.load_model(tmp_path / "base"), tmp_path).train(str(tmp_path / "checkpoint-2"))
    runs[1].train(str(tmp_path / "checkpoint-2"))
    assert torch.equal(logits(runs[0].model), logits(runs[1].model))


@pytest.mark.parametrize("asked_by", ["a later callback", "on_step_begin", "on_step_end"])
def test_a_checkpoint_that_comes_unannounced_has_its_own_steps_biases(asked_by, tmp_path):
    """``enable_jit_checkpoint`` saves from inside an event, as these callbacks do."""

    def ask(args, state, control, **_):
        if state.global_step == 3 and asked_by == "a later callback":
            control.should_save = True
        elif state.global_step == 3:
            whole._save_checkpoint(whole.model, None)

    whole, callback = run_of(WAYS["PEFT"](), tmp_path, save_steps=2), transformers.TrainerCallback()
    setattr(callback, asked_by if asked_by.startswith("on_") else "on_step_end", ask)
    position = 99 if asked_by == "a later callback" else 0
    whole.callback_handler.callbacks.insert(position, callback)
    whole.train()
    third = tmp_path / "checkpoint-3"
    state = json.loads((third / "trainer_state.json").read_text())["stateful_callbacks"]
    assert list(state["moe_ref.selection_biases"].values()) == [
        [bias.tolist()] for bias in stored_biases(third).values()
    ]
    resumed = run_of(WAYS["PEFT"](), tmp_path / "again")
    resumed.train(str(third))
    assert_same_weights(resumed.model, whole.model)


@pytest.mark.parametrize("family", ["qwen3_moe", "mixtral", "gpt_oss", "glm4_moe"])
def test_an_optimiser_state_never_crosses_a_conversion_wrongly(family, tmp_path):
    def build(converted):
        return hf.convert(tiny(family)) if converted else tiny(family)

    for converted in (False, True):
        whole = stock_run_of(build(converted), folder := tmp_path / str(converted))
        whole.args.max_steps, whole.args.save_steps = 2, 1
        whole.train()
        others = [build(not converted), *([hf.use_backend(tiny(family))] if converted else [])]
        for model in others:
            resumed = stock_run_of(model, tmp_path / "again")
            resumed.args.max_steps = 2
            try:
                resumed.train(str(folder / "checkpoint-1"))
            except ValueError as error:
                is_stock = converted and model is others[0]  # none of our code acts on it
                assert ("number of parameter groups" if is_stock else "hf.convert") in str(error)
                assert resumed.state.global_step == 1
            else:  # some families' parameters keep their order and their shapes
                assert_all_near(model.state_dict(), whole.model.state_dict(), 1e-3)


def test_an_attention_adapter_resumes_across_a_conversion(tmp_path):
    def build(prepare):
        return lora(prepare(tiny("glm4_moe")), task_type="CAUSAL_LM", **ATTENTION)

    whole, resumed = (run_of(build(each), tmp_path) for each in (hf.convert, hf.use_backend))
    whole.train()
    resumed.train(str(tmp_path / "checkpoint-2"))
    assert_all_near(resumed.model.state_dict(), whole.model.state_dict(), 1e-3)


def test_a_checkpoint_that_does_not_fit_changes_nothing(tmp_path):
    run_of(WAYS["mixtral"](), tmp_path, max_steps=1).train()
    run_of(WAYS["add_adapter"](), tmp_path / "adapter", max_steps=1).train()
    (attention := hf.use_backend(tiny("glm4_moe"))).add_adapter(lora_config(**ATTENTION))
    cases = [
        (hf.use_backend(tiny("mixtral", num_hidden_layers=3)), "", "lacks the model's"),
        (hf.use_backend(tiny("mixtral", num_local_experts=4)), "", r"has \[8, 32\]"),
        (WAYS["add_adapter"](), "", "holds none"),
        (attention, "adapter", "must adapt the same weights"),
    ]
    for model, folder, cause in cases:
        before = copy.deepcopy(model)
        with pytest.raises(ValueError, match=cause):
            run_of(model, tmp_path).train(str(tmp_path / folder / "checkpoint-1"))
        assert_same_weights(model, before)
