"""The real experts and blocks of every family that the installed transformers has."""

import importlib
import inspect
import re
from pathlib import Path

import pytest
import torch

from moe_ref import BalanceConfig, hf
from moe_ref.control import override_routing, record_routing, replay_routing
from tests.tiny_models import (
    assert_all_near,
    assert_near,
    every_family,
    gradients,
    has_experts_interface,
    tiny_of_any_family,
    transformers,
)

E, D, SIZE = 4, 16, 12
SOURCES = {
    f"transformers.models.{path.parent.name}.{path.stem}": text
    for path in sorted(Path(transformers.__file__).parent.glob("models/*/modeling_*.py"))
    if "\n@use_experts_implementation" in (text := path.read_text("utf-8"))
}
CLASSES = [
    (module, name)
    for module, text in SOURCES.items()
    for name in re.findall(r"\n@use_experts_implementation.*\nclass (\w+)", text)
]
# Gemma's decoder layers hold their router and experts themselves; test_control.py runs those.
BLOCKS = [
    (module, name)
    for module, text in SOURCES.items()
    for part in text.split("\nclass ")
    if "self.experts(" in part and not (name := part.partition("(")[0]).endswith("TextLayer")
    if name != "Gemma4TextDecoderLayer"
]


class AnyConfig:
    """Small sizes under whatever names a family gives them, and clamps low enough to bite."""

    _experts_implementation = "eager"
    moe_latent_size = None
    swiglu_limits, limit_after_act = (1.5,), True

    def __getattr__(self, name):
        rules = {
            "_act|activation": "silu",
            "limit|softcap": 1.5,
            "alpha": 1.3,
            "eps": 1e-6,
            "intermediate|ffn|expert_dim": SIZE,
            "hidden_size": D,
            "experts": E,
        }
        for pattern, value in rules.items():
            if re.search(pattern, name):
                return value
        raise AttributeError(name)


class AnyBlockConfig(AnyConfig):
    """Also a router, with groups and every option that changes its weights."""

    def __init__(self):
        self.mlp_layer_types, self.topk_method = ["moe"], "group_limited_greedy"
        self.shared_expert_combination_strategy, self.swiglu_limits_shared = "sum", (1.5,)
        self.per_layer_config = [self]
        self.scoring_func = self.expert_selection_fn = self.router_scoring_func = "sigmoid"

    def __getattr__(self, name):
        rules = {
            "per_tok|top_?k$|top_k_|moe_k": 2,
            "shared_experts|topk_group": 1,
            "n_group|num_group|zero_expert": 2,
            "jitter|dropout|mlp_bias|use_bias|router_bias": 0,
            "norm_topk|use_expert_bias|enable|renormalize": True,
            "scal(e|ing)|multiplier": 1.7,
            "norm_min": 1e-9,
        }
        found = (value for pattern, value in rules.items() if re.search(pattern, name))
        return value if (value := next(found, None)) is not None else super().__getattr__(name)


def test_the_search_finds_the_families():
    assert len(CLASSES) > 50 and "GptOssExperts" in [name for _, name in CLASSES]
    assert len(BLOCKS) > 50


def test_nearly_every_family_has_a_tiny_model():
    usable, skipped = [], []
    for family in every_family():
        try:
            usable += [family] * has_experts_interface(tiny_of_any_family(family))
        except pytest.skip.Exception as reason:
            skipped.append(str(reason))
    assert len(skipped) <= 5, skipped
    assert len(usable) > 55 and {"mixtral", "gpt_oss", "qwen3_vl_moe", "kimi_k25"} <= set(usable)


@pytest.mark.parametrize(("module", "name"), CLASSES, ids=[name for _, name in CLASSES])
def test_outputs_and_gradients_equal_the_familys_own_loop(module, name):
    kind = getattr(importlib.import_module(module), name)
    by_layer = "layer_idx" in inspect.signature(kind).parameters
    experts = kind(AnyConfig(), layer_idx=0) if by_layer else kind(AnyConfig())
    for parameter in experts.parameters():
        parameter.data.normal_(std=0.5)
    x, weights = torch.randn(7, D, requires_grad=True), torch.rand(7, 2, requires_grad=True)
    ids, upstream = torch.rand(7, E).argsort()[:, :2], torch.randn(7, D)
    theirs, ours = experts(x, ids, weights), hf.use_backend(experts)(x, ids, weights)
    assert_near(ours, theirs)
    inputs = (x, weights, *experts.parameters())
    gradients = (torch.autograd.grad(y, inputs, upstream) for y in (ours, theirs))
    for pair in zip(*gradients, strict=True):
        assert_near(*pair)


def build_block(module, name, seed):
    kind, config = getattr(importlib.import_module(module), name), AnyBlockConfig()
    extra = {"layer_idx": 0, "intermediate_size": SIZE, "layer_config": config}
    block = kind(
        config, **{k: v for k, v in extra.items() if k in inspect.signature(kind).parameters}
    )
    generator = torch.Generator().manual_seed(seed)
    for key, tensor in block.state_dict().items():
        tensor.normal_(std=0.05 if "bias" in key else 0.5, generator=generator)
    return hf.use_backend(block.eval())


@pytest.mark.parametrize(("module", "name"), BLOCKS, ids=[name for _, name in BLOCKS])
def test_every_router_is_replayed_overridden_and_balanced(module, name):
    block, other = (build_block(module, name, seed) for seed in (0, 1))
    x = torch.randn(1, 24, D)

    def run(block):
        with record_routing(block) as trace:
            y = block(x)
        y = y[0] if isinstance(y, tuple) else y
        y.square().sum().backward()
        return trace, y, gradients(block)

    (own, y, expected), foreign = run(block), run(other)[0]
    if name == "PhimoeSparseMoeBlock":  # two rounds of argmax, which weigh only what they choose
        for manager in (replay_routing(block, own), override_routing(block, 3)):
            with pytest.raises(ValueError, match="cannot be replayed or overridden"), manager:
                block(x)
        return
    with replay_routing(block, own):
        _, again, actual = run(block)
    assert torch.equal(again, y)
    assert_all_near(actual, expected)

    with replay_routing(block, foreign):
        used, moved, actual = run(block)
    assert torch.equal(used.expert_ids[""], foreign.expert_ids[""]) and not torch.equal(moved, y)
    routers = [key for key in expected if key.startswith(("gate.", "router."))]
    assert routers and all(actual[key].any() for key in routers)

    with override_routing(block, "all"):
        wide = run(block)[0].expert_ids[""]
    assert wide.shape == (24, E) and all(
        len(set(row) - {E}) == E - row.count(E) for row in wide.tolist()
    )

    with hf.Balancer(block, BalanceConfig(aux_loss=1.0)) as balancer:
        block(x)
        balancer.loss().backward()
        assert torch.equal(balancer.step()[""], own.count_load()[""])
    assert any(gradient.any() for gradient in gradients(block).values())
