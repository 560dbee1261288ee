"""`prune`, against scores computed by hand and against what stock transformers loads."""

import copy

import pytest
import torch
import torch.nn.functional as F

from moe_ref import hf
from tests.tiny_models import FAMILIES, MORE_FAMILIES, assert_near, lora, tiny, tokens, transformers

BATCHES = [tokens(2, 12), {"input_ids": tokens(1, 9, seed=1)}]
ALL = {name: each for name, each in (FAMILIES | MORE_FAMILIES).items() if name != "deepseek_v4"}


@pytest.mark.parametrize("family", ALL)
def test_everything_follows_the_experts_and_stock_transformers_loads_it(family, tmp_path):
    grouped = "n_group" in ALL[family]
    model = tiny(family, **({"n_group": 2, "topk_group": 1} if grouped else {}))
    before = copy.deepcopy(model.state_dict())
    kept = hf.prune(model, BATCHES, keep=0.75)
    assert all(len(ids) == 6 and (not grouped or ids[2] < 4 <= ids[3]) for ids in kept.values())
    for key, tensor in model.state_dict().items():
        ids = next((ids for name, ids in kept.items() if key.startswith(f"{name}.")), None)
        assert tensor.equal(before[key] if tensor.shape == before[key].shape else before[key][ids])

    model.save_pretrained(tmp_path)
    loaded, report = transformers.AutoModelForCausalLM.from_pretrained(
        tmp_path, output_loading_info=True
    )
    assert not any(report.values())
    assert_near(loaded(tokens(2, 7)).logits, model(tokens(2, 7)).logits)


def test_a_loaded_model_equals_the_original_with_those_experts_barred_and_trains(tmp_path):
    original = tiny("mixtral")
    original.save_pretrained(tmp_path)  # a module for each expert
    model = hf.use_backend(type(original).from_pretrained(tmp_path)).train()
    for name, ids in hf.prune(model, iter(BATCHES), keep=0.5).items():
        gate = original.get_submodule(name).gate
        barred = torch.full((8,), -torch.inf).index_fill(0, torch.tensor(ids), 0)

        def route(x, gate=gate, barred=barred):
            best = (logits := F.linear(x, gate.weight, barred)).topk(3)
            return logits, best.values.softmax(dim=-1), best.indices

        gate.forward = route
    assert model.training
    output = model(ids := tokens(2, 7), labels=ids, output_router_logits=True)
    assert_near(output.logits, original(ids).logits)
    output.loss.backward()
    model.save_pretrained(tmp_path / "pruned")
    assert_near(type(model).from_pretrained(tmp_path / "pruned")(ids).logits, output.logits)


@pytest.mark.parametrize("by", ["saliency", "count"])
def test_it_keeps_the_best_by_a_loop_over_the_real_tokens(by):
    model, ids = tiny("olmoe", num_experts=16), tokens(2, 40)
    experts, terms = model.model.layers[1].mlp.experts, [[] for _ in range(16)]

    def note(_, args):
        for x, chosen, weights in zip(*args, strict=True):
            for e, weight in zip(chosen, weights, strict=True):
                gate, up = (experts.gate_up_proj[e] @ x).chunk(2)
                terms[e].append(weight * (experts.down_proj[e] @ (F.silu(gate) * up)).norm())

    with experts.register_forward_pre_hook(note), torch.no_grad():
        model(ids[:, :10])
    scores = [len(each) if by == "count" else sum(each) / max(len(each), 1) for each in terms]
    batch = {"input_ids": ids, "attention_mask": (torch.arange(40) < 10).expand(2, 40)}
    for count in (4, 8, 12):
        kept = hf.prune(copy.deepcopy(model), [batch], count / 16, by=by)["model.layers.1.mlp"]
        assert kept == sorted(sorted(range(16), key=lambda e: -scores[e])[:count])


def test_random_follows_the_seed_and_keeping_all_changes_nothing():
    def kept(seed, keep=0.5):
        model, _ = tiny("olmoe"), torch.manual_seed(seed)
        return hf.prune(model, BATCHES, keep, by="random")

    assert kept(0) == kept(0) != kept(1)
    assert list(kept(0, keep=1).values()) == [list(range(8))] * 2


def changed(model, change):
    with torch.no_grad():
        change(model.model.layers[1].mlp)
    return model


@pytest.mark.parametrize(
    ("build", "options", "error", "message"),
    [
        (lambda: tiny("olmoe"), {"keep": 6}, ValueError, "keep must be a fraction"),
        (lambda: tiny("olmoe"), {"keep": 0.25}, ValueError, "at least 3 experts in each of 1"),
        (lambda: tiny("glm4_moe"), {"keep": 0.5}, ValueError, "at least 2 experts in each of 4"),
        (lambda: tiny("olmoe"), {"by": "size"}, ValueError, "by must be one of"),
        (lambda: tiny("olmoe"), {"batches": BATCHES[0]}, TypeError, "got one Tensor"),
        (lambda: tiny("olmoe"), {"batches": []}, ValueError, "must send tokens"),
        (lambda: tiny("deepseek_v4"), {}, ValueError, "no hash routing"),
        (lambda: hf.convert(tiny("olmoe")), {}, TypeError, "not wrapped or converted"),
        (lambda: lora(tiny("olmoe")), {}, TypeError, "merge any adapters"),
        (lambda: lora(tiny("olmoe")).get_base_model(), {}, ValueError, "merge any adapters"),
        (lambda: changed(tiny("olmoe"), lambda mlp: mlp.to("meta")), {}, ValueError, "in memory"),
        (
            lambda: changed(tiny("olmoe"), lambda mlp: mlp.experts.down_proj.fill_(torch.inf)),
            {},
            ValueError,
            "must be finite",
        ),
        (
            lambda: changed(
                tiny("olmoe"), lambda mlp: setattr(mlp.experts.config, "num_experts", 7)
            ),
            {},
            ValueError,
            r"goes from \[8, 32\] to \[7, 32\]",
        ),
    ],
)
def test_what_is_refused_is_left_unchanged(build, options, error, message):
    model = build()
    before = model.config.to_dict(), [tensor.shape for tensor in model.state_dict().values()]
    with pytest.raises(error, match=message):
        hf.prune(model, **{"batches": BATCHES} | options)
    assert before == (model.config.to_dict(), [t.shape for t in model.state_dict().values()])
