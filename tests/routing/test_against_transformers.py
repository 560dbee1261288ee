"""Our one router, in several configs, against the routers of as many models."""

from types import SimpleNamespace

import pytest
import torch
from torch.testing import assert_close

from moe_ref import RouterConfig
from moe_ref.routing import balance_loss, count_load, route, router_logits

TOP_K, EXPERTS, HIDDEN = 3, 16, 12
THEIR_CONFIG = {
    "hidden_size": HIDDEN,
    "num_experts": EXPERTS,
    "num_local_experts": EXPERTS,
    "n_routed_experts": EXPERTS,
    "num_experts_per_tok": TOP_K,
    "routed_scaling_factor": 2.5,
    "n_group": 4,
    "topk_group": 2,
    "topk_method": "group_limited_greedy",
    "scoring_func": "sqrtsoftplus",
}
GROUPS = {"scale": 2.5, "num_groups": 4, "top_groups": 2}
ROUTERS = {
    "mixtral.MixtralTopKRouter": RouterConfig(),
    "qwen3_moe.Qwen3MoeTopKRouter": RouterConfig(normalize=False),
    "gpt_oss.GptOssTopKRouter": RouterConfig(logit_bias=True),
    "deepseek_v2.DeepseekV2TopkRouter": RouterConfig(normalize=False, group_top_n=1, **GROUPS),
    "deepseek_v3.DeepseekV3TopkRouter": RouterConfig(
        "sigmoid", normalize=True, selection_bias=True, **GROUPS
    ),
    "deepseek_v4.DeepseekV4TopKRouter": RouterConfig(
        "sqrt_softplus", selection_bias=True, scale=2.5
    ),
}


def modeling(model):
    return pytest.importorskip(f"transformers.models.{model}.modeling_{model}")


@pytest.mark.parametrize("name", ROUTERS)
def test_weights_and_gradients(name):
    model, class_name = name.split(".")
    config = ROUTERS[name]
    if not hasattr(modeling(model), class_name):
        pytest.skip(f"this release of transformers has no {class_name}")
    their_config = SimpleNamespace(**THEIR_CONFIG, norm_topk_prob=config.normalize)
    theirs = getattr(modeling(model), class_name)(their_config)
    for tensor in theirs.state_dict().values():
        tensor.normal_(std=0.5)
    x = torch.randn(40, HIDDEN, requires_grad=True)

    _, their_weights, their_ids = theirs(x)
    logits = router_logits(x, theirs.weight, getattr(theirs, "bias", None))
    bias = getattr(theirs, "e_score_correction_bias", None)
    ours = route(logits, TOP_K, config, selection_bias=bias)

    # Some of theirs leave a token's slots unordered, so compare by expert.
    expected = torch.zeros(40, EXPERTS).scatter(1, their_ids, their_weights)
    actual = torch.zeros(40, EXPERTS).scatter(1, ours.expert_ids, ours.weights)
    assert_close(actual, expected)
    inputs, grad = (x, *theirs.parameters()), torch.randn_like(expected)
    assert_close(*(torch.autograd.grad(dense, inputs, grad) for dense in (actual, expected)))


def test_their_balance_loss_is_k_times_ours():
    logits = torch.randn(20, EXPERTS, requires_grad=True)
    mask = torch.rand(20) < 0.7
    theirs = modeling("mixtral").load_balancing_loss_func((logits,), EXPERTS, TOP_K, mask[None])
    load = count_load(route(logits, TOP_K, token_mask=mask).expert_ids, EXPERTS)
    ours = TOP_K * balance_loss(logits, load, token_mask=mask)
    assert_close(ours, theirs)
    assert_close(torch.autograd.grad(ours, logits), torch.autograd.grad(theirs, logits))
