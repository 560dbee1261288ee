"""The controls on a router of the user's own, and on wrapped parts."""

import pytest
import torch
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper

import moe_ref
from moe_ref import MoEConfig, MoELayer, Routing
from moe_ref.control import calibrate, override_routing, record_routing, replay_routing
from tests.tiny_models import assert_near, footprint

E = 4


class ReluRouter(nn.Module):
    """A token takes every expert whose logit is positive: a slot for each, and maybe none."""

    def __init__(self):
        super().__init__()
        self.linear = nn.Linear(8, E)

    def select(self, logits):
        return torch.arange(E).where(logits > 0, E)

    def forward(self, x, token_ids, token_mask, expert_ids):
        logits = self.linear(x)
        ids = self.select(logits) if expert_ids is None else expert_ids
        weights = logits.sigmoid().gather(1, ids.clamp(max=E - 1)) * (ids < E)
        return Routing(ids, weights, ids < E, logits)


class TopKRouter(ReluRouter):
    top_k = 3  # not the config's

    def select(self, logits):
        return logits.topk(self.top_k).indices


def layer_with(router):
    layer = MoELayer(MoEConfig(8, 4, E, 2))
    layer.router = router
    return layer


@pytest.mark.parametrize("kind", [ReluRouter, TopKRouter])
@pytest.mark.parametrize("checkpointed", [False, True])
def test_record_and_replay(kind, checkpointed):
    old, new, x = layer_with(kind()), layer_with(kind()), torch.randn(2, 40, 8)
    nn.init.constant_(old.router.linear.bias, -0.1)
    x[0, 0] = 0  # so this token has no positive logit
    mask = torch.arange(40) < torch.tensor([[40], [33]])
    with record_routing(old) as trace:
        ids = old(x, token_mask=mask).routing.expert_ids
    assert torch.equal(trace.expert_ids[""], ids[mask.flatten()])
    assert (trace.expert_ids[""][0] == E).all() == (kind is ReluRouter)
    with replay_routing(new, trace):
        out = moe_ref.checkpoint(new, x, token_mask=mask) if checkpointed else new(x, None, mask)
    expected = new(x, token_mask=mask, expert_ids=ids).output
    assert torch.equal(out.output[mask], expected[mask])
    weight = new.router.linear.weight
    assert_near(*(torch.autograd.grad(y[mask].sum(), weight)[0] for y in (out.output, expected)))


def test_override_sets_top_k_or_names_it():
    layer, x = layer_with(TopKRouter()), torch.randn(5, 8)
    with override_routing(layer, "all"):
        assert layer(x).load.tolist() == [5] * E
    assert layer(x).load.sum() == 15
    model = nn.ModuleList([layer, layer_with(ReluRouter())])
    before = footprint(model)
    with pytest.raises(ValueError, match="int attribute `top_k`"), override_routing(model, 2):
        pass
    assert footprint(model) == before


def test_wrapped_parts():
    layer, x = MoELayer(MoEConfig(8, 4, E, 2)), torch.randn(5, 8)
    expected = calibrate(layer, [x], lambda each: each.hessians["down"], routing=3)[""].result
    layer.router, layer.experts = map(checkpoint_wrapper, (layer.router, layer.experts))
    found = calibrate(layer, [x], lambda each: each.hessians["down"], routing=3)[""].result
    assert torch.equal(found, expected)
    with record_routing(other := MoELayer(layer.config)) as trace:
        ids = other(x).routing.expert_ids
    with replay_routing(layer, trace):
        replayed = layer(x).output
    weight = layer.router.weight
    outputs = (replayed, layer(x, expert_ids=ids).output)
    assert_near(*(torch.autograd.grad(y.sum(), weight)[0] for y in outputs))
