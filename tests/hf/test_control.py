"""Replay, override and calibration on models that keep their own routers."""

import copy

import pytest
import torch

from moe_ref import hf
from moe_ref.control import (
    RoutingTrace,
    calibrate,
    override_routing,
    record_routing,
    replay_routing,
)
from tests.control.test_calibration import BATCHES, check
from tests.control.test_replay import recorded, same_ids
from tests.tiny_models import (
    CHECKPOINTING_RENAMED,
    COMMON,
    FAMILIES,
    MORE_FAMILIES,
    QWEN,
    assert_all_near,
    assert_near,
    footprint,
    gradients,
    lora,
    randomise,
    tiny,
    tokens,
    transformers,
)

pytestmark = CHECKPOINTING_RENAMED
IDS, MASK = tokens(2, 6), torch.arange(6) < torch.tensor([[6], [4]])


def run(model):
    out = model(IDS, attention_mask=MASK, labels=IDS.where(MASK, -100), use_cache=False)
    out.loss.backward()
    return out.logits[MASK], gradients(model)


@pytest.mark.parametrize("family", FAMILIES)
def test_foreign_ids_are_weighed_as_our_own_router_weighs_them(family):
    model, converted = hf.use_backend(tiny(family)), hf.convert(tiny(family))
    trace = recorded(tiny(family, seed=1), IDS, attention_mask=MASK)
    with replay_routing(model, trace), replay_routing(converted, trace):
        (logits, actual), (reference, expected) = run(model), run(converted)
    assert_near(logits, reference)
    routers = [name for name in expected if name.endswith("moe.router.weight")]
    for name in routers:
        theirs = (name.replace("moe.router", each) for each in ("gate", "router"))
        assert_near(next(actual[key] for key in theirs if key in actual), expected[name], 1e-4)
    assert len(routers) == 2


@pytest.mark.parametrize("family", MORE_FAMILIES)
def test_whole_models_that_cannot_be_converted(family):
    model = hf.use_backend(tiny(family))
    logits, expected = run(model)
    before = footprint(model)
    with replay_routing(model, recorded(model, IDS, attention_mask=MASK)):
        again, actual = run(model)
    assert torch.equal(again, logits)
    assert_all_near(actual, expected)

    trace = recorded(tiny(family, seed=1), IDS, attention_mask=MASK)
    with replay_routing(model, trace):
        same_ids(recorded(model, IDS, attention_mask=MASK), trace)
    wide = {"num_experts_per_tok": 6, "top_k_experts": 6, "n_group": 1, "topk_group": 1}
    with override_routing(model, 6):  # more than its groups hold
        assert_near(run(model)[0], run(tiny(family, **wide))[0])
    for routing in ("native", "bypass", "all"):
        check(model, BATCHES[:1], routing)
    assert footprint(model) == before


def test_an_expert_outside_the_routers_groups_keeps_its_weight():
    grouped, free = tiny("deepseek_v2"), tiny("deepseek_v2", topk_method="greedy")
    with replay_routing(grouped, recorded(free, IDS, attention_mask=MASK)):
        replayed = run(grouped)[0]
    assert_near(replayed, run(free)[0])
    assert (replayed - run(grouped)[0]).abs().max() > 1e-2


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpoints_are_recomputed_under_replay_and_override_after_the_block(reentrant):
    plain, model = (hf.use_backend(tiny("deepseek_v3")).train() for _ in range(2))
    model.gradient_checkpointing_enable({"use_reentrant": reentrant})
    traces = [recorded(tiny("deepseek_v3", seed, num_experts_per_tok=4), IDS) for seed in (1, 2)]
    for each in (plain, model):
        loss = 0
        for weight, trace in enumerate(traces, start=1):
            with override_routing(each, 4), replay_routing(each, trace):
                loss = loss + weight * each(IDS, labels=IDS, use_cache=False).loss
        loss.backward()
    assert_all_near(gradients(model), gradients(plain))


def test_samples_replay_packed_and_a_packed_row_replays_as_recorded():
    model, other, ids = hf.use_backend(tiny("qwen3_moe")), tiny("qwen3_moe", seed=1), tokens(4, 6)
    trace = recorded(other, ids)
    with replay_routing(model, trace):
        expected = model(ids).logits
    packed = {"input_ids": ids.view(2, 12), "position_ids": torch.arange(12)[None] % 6}
    with replay_routing(model, trace):
        assert_near(model(**packed, use_cache=False).logits.view_as(expected), expected)
    by_row = recorded(other, **packed, use_cache=False)
    with replay_routing(model, by_row):
        same_ids(recorded(model, **packed, use_cache=False), by_row)
    packed["position_ids"] = torch.tensor([[*range(5), *range(7)]])
    with (
        pytest.raises(ValueError, match="6 tokens in sample 1, got 7"),
        replay_routing(model, trace),
    ):
        model(**packed)


def test_a_trace_passes_between_a_model_and_its_peft_model():
    trace = recorded(tiny("mixtral", seed=1), IDS, attention_mask=MASK)
    model = lora(hf.use_backend(tiny("mixtral")), task_type="CAUSAL_LM")
    with replay_routing(model, trace):
        same_ids(recorded(model, IDS, attention_mask=MASK), trace)
    old = {f"base_model.model.{name}": ids for name, ids in trace.expert_ids.items()}
    with replay_routing(model, RoutingTrace(old, dict.fromkeys(old, 8), trace.lengths)):
        same_ids(recorded(model, IDS, attention_mask=MASK), trace)


def test_traces_that_a_stock_router_cannot_take():
    model = tiny("mixtral")
    trace = recorded(model, IDS)
    trace.expert_ids["model.layers.0.mlp"][3, 1] = 8
    with pytest.raises(ValueError, match="slots or none"), replay_routing(model, trace):
        model(IDS)
    trace = recorded(tiny("mixtral", num_experts_per_tok=2), IDS)
    with pytest.raises(ValueError, match="must have 3 slots"), replay_routing(model, trace):
        model(IDS)
    with pytest.raises(ValueError, match="at most num_experts=8"), override_routing(model, 9):
        pass


@pytest.mark.parametrize("on_backend", [False, True])
def test_calibration_sees_the_adapters(on_backend):
    model = lora(hf.use_backend(tiny("gpt_oss")) if on_backend else tiny("gpt_oss"))
    merged = copy.deepcopy(model).merge_and_unload()
    ours, expected = (calibrate(m, BATCHES, lambda e: e.hessians["down"]) for m in (model, merged))
    assert ours.keys() == expected.keys()
    for name in expected:
        assert_near(ours[name].result, expected[name].result)


@pytest.mark.parametrize("whole_layers", [False, True])
def test_weights_that_are_offloaded_to_memory(whole_layers):
    model, expected = tiny("mixtral"), tiny("mixtral")
    together = ["MixtralDecoderLayer"] if whole_layers else None
    pytest.importorskip("accelerate").cpu_offload(model, "cpu", preload_module_classes=together)

    def halve(layer):  # into new memory, as when the weights are loaded to a GPU
        model.get_submodule(layer.name).experts.down_proj.data = layer.weights["down"] / 2

    if whole_layers:
        with pytest.raises(ValueError, match="only a module around them loads"):
            calibrate(model, BATCHES, halve)
    else:
        calibrate(model, BATCHES, halve)
        calibrate(expected, BATCHES, lambda layer: layer.weights["down"].div_(2))
    assert_near(model(IDS).logits, expected(IDS).logits)


@pytest.mark.parametrize("family", ["qwen2_moe", "gpt_oss"])
def test_a_layer_on_disk_is_calibrated_and_keeps_its_changes(family, tmp_path):
    pytest.importorskip("accelerate")
    model = tiny(family)
    model.save_pretrained(tmp_path / "model")
    saved = (tmp_path / "model/model.safetensors").read_bytes()
    names = [f"model.{name}" for name, _ in model.model.named_children() if name != "layers"]
    places = dict.fromkeys([*names, "lm_head", "model.layers.0"], "cpu") | {
        "model.layers.1": "disk"
    }
    offloaded = transformers.AutoModelForCausalLM.from_pretrained(
        tmp_path / "model", device_map=places, offload_folder=tmp_path / "offload"
    )
    hf.use_backend(offloaded)
    assert offloaded.model.layers[1].mlp.experts.down_proj.is_meta

    def round_down(layer):
        layer.weights["down"].copy_(layer.weights["down"].round(decimals=1))
        return layer.hessians["down"]

    ours, expected = (calibrate(each, BATCHES, round_down) for each in (offloaded, model))
    assert_near(ours["model.layers.1.mlp"].result, expected["model.layers.1.mlp"].result)
    with pytest.raises(ValueError, match="that is offloaded"):
        hf.convert(offloaded)
    assert_near(offloaded(IDS).logits, model(IDS).logits)
    assert (tmp_path / "model/model.safetensors").read_bytes() == saved


def test_diffusion_gemma_whose_encoder_and_decoder_see_other_tokens():
    def build(seed=0, **changes):
        text = COMMON | QWEN | {"top_k_experts": 3, "head_dim": 8, "global_head_dim": 8} | changes
        vision = {"model_type": "gemma4_vision", "hidden_size": 8, "num_hidden_layers": 0}
        config = transformers.DiffusionGemmaConfig(
            text_config=text, vision_config=vision | {"position_embedding_size": 4}, canvas_length=6
        )
        return randomise(transformers.DiffusionGemmaForBlockDiffusion(config), seed).eval()

    def run(model):
        out = model(IDS, attention_mask=MASK, decoder_input_ids=tokens(2, 6, seed=1))
        out.logits.square().mean().backward()
        return out.logits, gradients(model)

    if not hasattr(transformers, "DiffusionGemmaConfig"):
        pytest.skip("this release of transformers lacks the family")
    model, other = hf.use_backend(build()), build(seed=1)
    (logits, expected), (reference, theirs) = run(model), run(build())
    assert_near(logits, reference, 1e-4)
    assert_all_near(expected, theirs, 1e-3)
    with override_routing(model, 5):
        assert_near(run(model)[0], run(build(top_k_experts=5))[0], 1e-4)
    with pytest.raises(ValueError, match="pass the encoder or the decoder"), record_routing(model):
        run(model)  # the canvas has the prompt's shape, but not its padding

    for name, real in (("model.encoder", 10), ("model.decoder", 12)):
        part = model.get_submodule(name)
        with record_routing(part) as own, record_routing(other.get_submodule(name)) as foreign:
            run(model), run(other)
        with replay_routing(part, own):
            again, actual = run(model)
        assert torch.equal(again, logits) and own.lengths.sum() == real
        assert_all_near(actual, expected)
        with replay_routing(part, foreign), record_routing(part) as used:
            assert not torch.equal(run(model)[0], logits)
        same_ids(used, foreign)
