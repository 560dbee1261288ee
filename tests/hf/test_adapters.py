"""An adapter carries its selection biases, and without it the model is the base model."""

import copy
import errno
import functools
import inspect
import os
import pickle
import re
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

from moe_ref import BalanceConfig, hf
from moe_ref._models.transformers_block import BIAS_NAMES
from tests.hf.test_balancing import biases, peft, trainer, trl_trainer
from tests.tiny_models import (
    assert_near,
    every_family,
    has_experts_interface,
    lora,
    tiny,
    tiny_of_any_family,
    tokens,
    transformers,
)

IDS, FAMILY = tokens(2, 8), "glm4_moe"
EXPERTS = ["experts.gate_up_proj", "experts.down_proj"]
ATTENTION = {"target_modules": ["q_proj"], "target_parameters": None}


@torch.no_grad()
def logits(model):
    return model.eval()(input_ids=IDS, use_cache=False).logits


def balance(model, rate=0.3):
    """One bias update, which is large enough to change the routes."""
    with hf.Balancer(model, BalanceConfig(bias_rate=rate)) as balancer:
        model(input_ids=IDS, use_cache=False)
        balancer.step()
    return model


def lora_config(**options):
    options = {"target_modules": [], "target_parameters": EXPERTS} | options
    return peft.LoraConfig(r=2, init_lora_weights=False, **options)


def stored_biases(folder):
    weights = load_file(folder / "adapter_model.safetensors")
    return {key: value for key, value in weights.items() if key.endswith((*BIAS_NAMES, "n_bias"))}


def load_base(folder):
    return transformers.AutoModelForCausalLM.from_pretrained(folder)


def causal_model(family):
    model = tiny_of_any_family(family)
    if not has_experts_interface(model):
        pytest.skip("use_backend refuses a family outside the experts interface")
    if family == "diffusion_gemma":
        pytest.skip("balancing refuses a model that routes an encoder's and a decoder's tokens")
    return getattr(model, "thinker", model).requires_grad_(False)


def linear_layers(model):
    """The attention's projections and the shared expert's, in the last layer that has experts."""
    last = [name for name, module in model.named_modules() if hasattr(module, "has_gate")][-1]
    layer = re.match(r".*\.\d+\.", last)[0]
    names = (name for name, module in model.named_modules() if type(module) is torch.nn.Linear)
    return [n for n in names if n.startswith(layer) and re.search("attn|shared_expert", n)]


# PEFT 0.22 renames the keys of these families' adapters a second time, and so drops their weights.
MISREAD_BY_STOCK_PEFT = {"deepseek_ocr2", "laguna", "mistral_large4", "unlimited_ocr"}


@pytest.mark.parametrize("family", every_family())
def test_every_family_saves_reloads_switches_off_and_merges(family, tmp_path):
    model = hf.use_backend(causal_model(family))
    base, model = logits(model), lora(model, target_modules=linear_layers(model))
    has_biases = any(key.endswith(BIAS_NAMES) for key in model.state_dict())
    before, trained = logits(model), logits(balance(model, 0.3 if has_biases else 1e-3))
    assert torch.equal(before, trained) != has_biases
    with model.disable_adapter():
        assert torch.equal(logits(model), base)
        model.save_pretrained(tmp_path / "first")
    assert bool(stored_biases(tmp_path / "first")) == has_biases

    loaded = hf.use_backend(causal_model(family))
    loaded = peft.PeftModel.from_pretrained(loaded, tmp_path / "first")
    assert torch.equal(logits(loaded), trained)
    loaded.save_pretrained(tmp_path / "second")
    assert torch.equal(logits(loaded.unload()), base)
    if family not in MISREAD_BY_STOCK_PEFT:
        stock = peft.PeftModel.from_pretrained(causal_model(family), tmp_path / "second")
        assert_near(logits(stock), trained, 1e-3)
    assert_near(logits(model.merge_and_unload()), trained, 1e-3)

    native = hf.use_backend(causal_model(family))
    native.load_adapter(str(tmp_path / "second"))
    assert torch.equal(logits(native), trained)
    native.disable_adapters()
    assert torch.equal(logits(native), base)


@pytest.mark.parametrize("prepare", [hf.use_backend, hf.convert, lambda model: model])
def test_transformers_own_add_adapter_trains_and_saves_the_biases(prepare, tmp_path):
    model = prepare(tiny(FAMILY))
    base = logits(model)
    model.add_adapter(lora_config(**ATTENTION))
    run = trainer(model, tmp_path, hf.BalanceCallback(BalanceConfig(bias_rate=0.2)))
    run.train()
    run.save_model()
    trained, loaded = logits(model), prepare(tiny(FAMILY))
    assert len(stored_biases(tmp_path)) == 2
    assert_near(logits(peft.PeftModel.from_pretrained(tiny(FAMILY), tmp_path)), trained)
    loaded.load_adapter(str(tmp_path))
    assert_near(logits(loaded), trained)

    model.disable_adapters()
    assert torch.equal(logits(model), base)
    model.enable_adapters()
    assert torch.equal(logits(model), trained)
    model.delete_adapter("default")
    assert torch.equal(logits(model), base)


@pytest.mark.parametrize("order", ["backend first", "adapter first", "callback only", "no files"])
def test_a_loaded_adapter_keeps_its_biases_when_trained_with_a_rate_of_0(order, tmp_path):
    tiny(FAMILY).save_pretrained(tmp_path / "base")
    balance(lora(tiny(FAMILY), task_type="CAUSAL_LM")).save_pretrained(tmp_path / "first")
    base = tiny(FAMILY) if order == "no files" else load_base(tmp_path / "base")
    base = hf.use_backend(base) if order == "backend first" else base
    model = peft.PeftModel.from_pretrained(base, tmp_path / "first", is_trainable=True)
    model = model if order == "callback only" else hf.use_backend(model)
    run = trainer(model, tmp_path / "second", hf.BalanceCallback(BalanceConfig(bias_rate=0)))
    run.train()
    run.save_model()
    expected = stored_biases(tmp_path / "first")
    assert len(expected) == 2
    torch.testing.assert_close(stored_biases(tmp_path / "second"), expected, rtol=0, atol=0)
    if order != "no files":  # there, stock PEFT has overwritten the only copy of the base's biases
        assert_near(logits(model.unload()), logits(tiny(FAMILY)))


def test_the_bases_biases_are_found_in_the_hubs_cache(tmp_path, monkeypatch):
    snapshot = tmp_path / "models--org--base" / "snapshots" / ("0" * 40)
    tiny(FAMILY).save_pretrained(snapshot)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    balance(lora(tiny(FAMILY))).save_pretrained(tmp_path / "adapter")
    base = transformers.AutoModelForCausalLM.from_pretrained("org/base", revision="0" * 40)
    model = hf.use_backend(peft.PeftModel.from_pretrained(base, tmp_path / "adapter"))
    assert_near(logits(model.unload()), logits(tiny(FAMILY)))


def test_an_adapter_without_biases_is_saved_without_any(tmp_path):
    """Inference servers refuse an adapter's file that holds anything but A and B."""
    tiny(FAMILY).save_pretrained(tmp_path / "base")
    new = hf.use_backend(peft.get_peft_model(tiny(FAMILY), peft.LoraConfig(**ATTENTION)))
    trained = hf.use_backend(lora(load_base(tmp_path / "base")))
    for model in (new, trained):
        balance(model, rate=0).save_pretrained(tmp_path / "adapter")
        assert not stored_biases(tmp_path / "adapter")


@pytest.mark.parametrize("prepare", [hf.use_backend, hf.convert])
def test_each_of_several_adapters_has_its_own_biases(prepare, tmp_path):
    model = lora(prepare(tiny(FAMILY)), **ATTENTION)
    expected, start = {}, copy.deepcopy(biases(model))
    for name, rate in (("default", 0.3), ("other", 0.1), ("plain", 0)):
        if name != "default":
            model.add_adapter(name, lora_config(**ATTENTION))
        model.set_adapter(name)
        torch.testing.assert_close(biases(model), start)
        expected[name] = logits(balance(model, rate))
    model.save_pretrained(tmp_path)
    loaded = peft.PeftModel.from_pretrained(prepare(tiny(FAMILY)), tmp_path)
    for name in ("other", "plain"):
        loaded.load_adapter(tmp_path / name, name)
    assert torch.equal(logits(loaded), expected["default"])  # loading does not activate
    for each in (model, loaded, pickle.loads(pickle.dumps(model))):
        for name in expected:
            each.set_adapter(name)
            assert torch.equal(logits(each), expected[name])

    # Changes to the biases add up, as those to the weights do.
    first, second = stored_biases(tmp_path), stored_biases(tmp_path / "other")
    model.base_model.set_adapter(["default", "other"])
    both = {key: first[key] + second[key] - start[key] for key in start}
    torch.testing.assert_close(biases(model), both)
    with pytest.raises(ValueError, match="exactly one adapter"):
        balance(model)
    model.add_weighted_adapter(["default", "other"], [0.25, 0.75], "mean", "cat")
    model.set_adapter("mean")
    mean = {key: 0.25 * first[key] + 0.75 * second[key] for key in start}
    torch.testing.assert_close(biases(model), mean)

    with pytest.raises(ValueError, match="needs other selection biases"):
        model.eval()(IDS, adapter_names=["mean", "plain"])
    model.set_adapter("plain")
    assert_near(model(IDS, adapter_names=["__base__", "plain"]).logits[1], expected["plain"][1])
    model.merge_adapter(["other"])
    assert_near(logits(model), expected["other"], 1e-4)
    model.unmerge_adapter()
    assert_near(logits(model), expected["plain"], 1e-4)
    model.delete_adapter("other")
    model.add_adapter("other", lora_config(**ATTENTION))
    model.set_adapter("other")
    torch.testing.assert_close(biases(model), start)

    # A merged model is a new base: the next adapter starts from its biases and leaves them.
    merged = model.merge_and_unload(adapter_names=["default"])
    assert_near(logits(merged), expected["default"], 1e-4)
    assert_near(logits(balance(lora(merged, **ATTENTION)).unload()), expected["default"], 1e-4)


def test_each_update_goes_to_the_adapter_that_is_active_then():
    model = lora(tiny(FAMILY), **ATTENTION)
    model.add_adapter("other", lora_config(**ATTENTION))
    start, seen = copy.deepcopy(biases(model)), {}
    with hf.Balancer(model, BalanceConfig(bias_rate=0.3)) as balancer:
        for name in ("default", "other"):
            model.set_adapter(name)
            before = logits(model)
            model(IDS)
            balancer.step()
            seen[name] = logits(model)
            assert not torch.equal(seen[name], before)
    model.set_adapter("default")
    assert torch.equal(logits(model), seen["default"])
    with model.disable_adapter():
        torch.testing.assert_close(biases(model), start, rtol=0, atol=0)


def test_pefts_state_dict_functions_carry_the_biases():
    model, other = balance(lora(tiny(FAMILY))), lora(hf.use_backend(tiny(FAMILY)), seed=5)
    peft.set_peft_model_state_dict(other, peft.get_peft_model_state_dict(model))
    assert_near(logits(other), logits(model))
    assert_near(logits(other.unload()), logits(tiny(FAMILY)))


@pytest.mark.parametrize(
    ("family", "options"),
    [
        (FAMILY, {"modules_to_save": ["mlp.gate"]}),
        ("minimax_m2", {"modules_to_save": ["mlp.gate"]}),  # its bias is outside the router
        (FAMILY, {"target_parameters": [*EXPERTS, "mlp.gate.weight"]}),
    ],
)
def test_a_router_that_is_trained_too(family, options, tmp_path):
    base, model = (
        logits(hf.use_backend(tiny(family))),
        lora(hf.use_backend(tiny(family)), **options),
    )
    before, trained = logits(model), logits(balance(model))
    assert not torch.equal(before, trained)
    model.save_pretrained(tmp_path)
    assert_near(logits(peft.PeftModel.from_pretrained(tiny(family), tmp_path)), trained, 1e-4)
    loaded = peft.PeftModel.from_pretrained(hf.use_backend(tiny(family)), tmp_path)
    (native := hf.use_backend(tiny(family))).load_adapter(str(tmp_path))
    assert torch.equal(logits(loaded), trained)
    # In transformers 5.17, load_adapter leaves out every module of `modules_to_save`.
    loads_copies = "adapter_state_dict_load_map" in inspect.getsource(native.load_adapter)
    if loads_copies or "modules_to_save" not in options:
        assert torch.equal(logits(native), trained)
    with model.disable_adapter():
        assert torch.equal(logits(model), base)
    assert torch.equal(logits(loaded.unload()), base)
    assert_near(logits(model.merge_and_unload()), trained, 1e-4)


def test_a_bf16_base_keeps_its_dtype_and_the_adapter_its_small_steps(tmp_path):
    model = balance(lora(hf.use_backend(tiny(FAMILY).bfloat16())), rate=1e-4)
    model.save_pretrained(tmp_path)
    loaded = peft.PeftModel.from_pretrained(hf.use_backend(tiny(FAMILY).bfloat16()), tmp_path)
    with torch.inference_mode(), loaded.disable_adapter():
        assert {bias.dtype for bias in biases(loaded).values()} == {torch.bfloat16}
    torch.testing.assert_close(biases(loaded), biases(model), rtol=0, atol=0)
    balance(loaded)  # the biases have not become inference tensors


def test_a_pissa_adapter_that_is_saved_as_plain_lora(tmp_path):
    config = peft.LoraConfig(r=2, init_lora_weights="pissa", **ATTENTION)
    model = peft.get_peft_model(hf.use_backend(tiny(FAMILY)), config)
    config.init_lora_weights = True
    model.save_pretrained(start := str(tmp_path / "start"))
    trained = logits(balance(model))
    model.save_pretrained(tmp_path, path_initial_model_for_weight_conversion=start)
    assert_near(logits(peft.PeftModel.from_pretrained(tiny(FAMILY), tmp_path)), trained, 1e-4)


def test_converting_keeps_an_attention_adapters_biases():
    model = balance(lora(tiny(FAMILY), **ATTENTION))
    trained = logits(model)
    assert_near(logits(hf.convert(model)), trained)
    assert_near(logits(model.unload()), logits(tiny(FAMILY)))


@pytest.mark.parametrize("starts_trained", [False, True])
def test_dpos_reference_is_the_initial_policy_throughout(starts_trained, tmp_path):
    model, more = hf.use_backend(tiny(FAMILY)), {}
    if starts_trained:  # TRL then copies the adapter, and otherwise turns it off
        model = balance(lora(model, task_type="CAUSAL_LM"))
    else:
        more["peft_config"] = peft.LoraConfig(task_type="CAUSAL_LM", **ATTENTION)
    initial, config = logits(model), BalanceConfig(bias_rate=0.2)
    run = trl_trainer("DPO", model, tmp_path, config, more, learning_rate=0.0)
    run.train()
    assert not torch.equal(logits(run.model), initial)
    use_adapter = pytest.importorskip("trl.trainer.utils").use_adapter
    with use_adapter(run.model, "ref" if starts_trained else None):
        assert torch.equal(logits(run.model), initial)


def test_a_sharded_bf16_bias_is_refused():
    model = tiny(FAMILY).bfloat16()
    model.model.layers[0].mlp.gate.e_score_correction_bias.placements = ()  # as a DTensor has
    with pytest.raises(ValueError, match="sharded selection bias must be fp32"):
        balance(model)


def test_what_is_refused_changes_nothing(tmp_path):
    lora(hf.convert(tiny(FAMILY))).save_pretrained(tmp_path / "converted")
    balance(lora(tiny(FAMILY))).save_pretrained(tmp_path / "cut")
    weights = load_file(path := tmp_path / "cut" / "adapter_model.safetensors")
    save_file(weights | {k: v[:4] for k, v in stored_biases(tmp_path / "cut").items()}, path)
    model = hf.use_backend(tiny(FAMILY))
    for load in (functools.partial(peft.PeftModel.from_pretrained, model), model.load_adapter):
        for folder, cause in (("converted", "on a converted model"), ("cut", r"shape \[8\]")):
            with pytest.raises(ValueError, match=cause):
                load(str(tmp_path / folder))
    torch.testing.assert_close(model.state_dict(), tiny(FAMILY).state_dict(), rtol=0, atol=0)

    prompt = peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=2)
    with pytest.raises(ValueError, match="with prompt tuning, set bias_rate=0"):
        balance(peft.get_peft_model(model, prompt))


def files_in(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@pytest.mark.parametrize("is_native", [False, True])
def test_a_save_that_fails_or_is_killed_leaves_a_whole_adapter(is_native, tmp_path, monkeypatch):
    model, folder = hf.use_backend(tiny(FAMILY)), tmp_path / "adapter"
    model = (model.add_adapter(lora_config()) or model) if is_native else lora(model)
    old = logits(balance(model))
    model.save_pretrained(folder)
    new, before = logits(balance(model)), files_in(folder)

    def full_disk(config, path, **_):
        open(os.path.join(path, "adapter_config.json"), "w").close()
        raise error

    with monkeypatch.context() as patch:
        patch.setattr(peft.LoraConfig, "save_pretrained", full_disk)
        for error in (OSError(errno.ENOSPC, "full"), KeyboardInterrupt()):
            with pytest.raises(type(error)):
                model.save_pretrained(folder)
            assert files_in(folder) == before

    # A kill leaves the folder as it is at that moment, so we copy it around every write and rename.
    def copying(function):
        def call(*args, **kwargs):
            copies.append(shutil.copytree(folder, tmp_path / str(len(copies))))
            function(*args, **kwargs)
            copies.append(shutil.copytree(folder, tmp_path / str(len(copies))))

        return call

    copies = []
    with monkeypatch.context() as patch:
        patch.setattr(peft.LoraConfig, "save_pretrained", copying(peft.LoraConfig.save_pretrained))
        patch.setattr(os, "replace", copying(os.replace))
        model.save_pretrained(folder)
    found = [
        logits(peft.PeftModel.from_pretrained(hf.use_backend(tiny(FAMILY)), c)) for c in copies
    ]
    assert torch.equal(found[0], old) and torch.equal(found[-1], new) and not torch.equal(old, new)
    assert all(torch.equal(each, old) or torch.equal(each, new) for each in found)


def test_a_pickled_adapter_replaces_an_older_one_in_safetensors(tmp_path):
    model = lora(hf.use_backend(tiny(FAMILY)))
    model.save_pretrained(tmp_path)
    balance(model).save_pretrained(tmp_path, safe_serialization=False)
    assert_near(logits(peft.PeftModel.from_pretrained(tiny(FAMILY), tmp_path)), logits(model))
