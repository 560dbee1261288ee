"""replay_routing: fixed ids, live weights."""

import copy
import functools
import gc

import pytest
import torch
from torch.distributed._composable import checkpoint as composable_checkpoint
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.utils.checkpoint import checkpoint

from moe_ref import MoEConfig, MoELayer, RouterConfig, hf
from moe_ref.control import RoutingTrace, recomputation, record_routing, replay_routing
from moe_ref.model import ModelConfig, Transformer
from tests.tiny_models import CHECKPOINTING_RENAMED, assert_near, footprint, tiny, tokens

pytestmark = CHECKPOINTING_RENAMED
CONFIG = MoEConfig(hidden_size=8, expert_size=4, num_experts=4, top_k=2)


def recorded(model, *args, **kwargs):
    with record_routing(model) as trace:
        model(*args, **kwargs)
    return trace


def same_ids(first, second):
    torch.testing.assert_close(first.expert_ids, second.expert_ids, rtol=0, atol=0)


def gradients(model):
    flat = torch.cat([p.grad.flatten() for p in model.parameters() if p.grad is not None])
    model.zero_grad()
    return flat


@pytest.mark.parametrize(
    "router",
    [
        RouterConfig(),
        RouterConfig("sigmoid", selection_bias=True, num_groups=2, top_groups=1),
        RouterConfig(selection="expert_choice", normalize=False),
    ],
)
def test_replay_is_the_expert_ids_argument_and_the_router_learns(router):
    config, x = MoEConfig(8, 4, 4, 2, router=router), torch.randn(2, 9, 8)
    old, new = MoELayer(config), MoELayer(config)
    trace = recorded(old, x)
    assert not torch.equal(new(x).routing.expert_ids, trace.expert_ids[""])
    with replay_routing(new, trace):
        replayed = new(x)
    forced = new(x, expert_ids=old(x).routing.expert_ids)
    assert torch.equal(replayed.output, forced.output)
    ours, expected = (
        torch.autograd.grad(out.output.square().sum(), new.router.weight)[0]
        for out in (replayed, forced)
    )
    assert torch.equal(ours, expected) and ours.abs().sum() > 0


@pytest.mark.parametrize("family", ["deepseek_v3", "deepseek_v4", "gpt_oss"])
def test_a_stock_sampler_is_replayed_in_a_trainer_that_pads_and_batches_otherwise(family):
    sampler, trainer = tiny(family), hf.convert(tiny(family, seed=1))
    mask = torch.tensor([[1, 1, 1, 1], [0, 0, 1, 1]])
    with record_routing(sampler) as trace:
        text = sampler.generate(tokens(2, 4) * mask, attention_mask=mask, max_new_tokens=3)
    right_padded = torch.stack([text[1].roll(-2), text[0]])
    with replay_routing(trainer, trace.select([1, 0])):
        used = recorded(
            trainer, right_padded, attention_mask=torch.arange(7) < torch.tensor([[5], [7]])
        )
    for index in (0, 1):
        for name, ids in trace.sample(index).items():
            # The last token was never run by the sampler, so it routes freely.
            assert torch.equal(used.sample(1 - index)[name][:-1], ids)
            assert (used.sample(1 - index)[name][-1] < 8).all()


def test_microbatches_take_samples_in_order_and_start_again():
    model, ids = hf.convert(tiny("mixtral")), tokens(4, 5)
    trace = recorded(tiny("mixtral", seed=1), ids)
    with record_routing(model) as used, replay_routing(model, trace):
        for part in (ids[:1], ids[1:], ids):
            model(part)
    same_ids(used, trace.select([0, 1, 2, 3] * 2))


def test_replay_through_generate_repeats_the_run():
    model, prompt = hf.convert(tiny("qwen3_moe")), tokens(2, 4)
    with record_routing(model) as trace:
        text = model.generate(prompt, max_new_tokens=4)
    for layer in model.model.layers:  # turn the choice upside down, and keep the weights
        layer.mlp.moe.router.selection_bias = -100 * torch.arange(8.0)
    assert not torch.equal(model.generate(prompt, max_new_tokens=4), text)
    with replay_routing(model, trace):
        assert torch.equal(model.generate(prompt, max_new_tokens=4), text)


@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("backward", ["inside", "after", "after two blocks"])
def test_checkpointing_recomputes_with_the_replayed_ids(reentrant, backward):
    plain, ids = hf.convert(tiny("mixtral")).train(), tokens(1, 6).repeat(2, 1)
    # The same text twice with different routes: only their order tells the two runs apart.
    parts = [recorded(tiny("mixtral", seed=seed), ids[:1]) for seed in (1, 2)]
    both = {key: torch.cat([part.expert_ids[key] for part in parts]) for key in parts[0].expert_ids}
    trace = RoutingTrace(both, parts[0].num_experts, torch.tensor([6, 6]))
    model = copy.deepcopy(plain)
    model.gradient_checkpointing_enable({"use_reentrant": reentrant})
    model(ids)
    before = footprint(model)

    def loss_of(model, row):
        return (1 + row) * model(ids[row, None], labels=ids[row, None], use_cache=False).loss

    with replay_routing(plain, trace):
        (loss_of(plain, 0) + loss_of(plain, 1)).backward()
    if backward == "after two blocks":
        loss = 0
        for row, part in enumerate(parts):
            with replay_routing(model, part):
                loss = loss + loss_of(model, row)
    else:
        with replay_routing(model, trace):
            loss = loss_of(model, 0) + loss_of(model, 1)
            if backward == "inside":
                loss.backward()
    if backward != "inside":
        loss.backward()
    assert_near(gradients(model), gradients(plain))
    assert footprint(model) == before


@pytest.mark.parametrize("recompute", ["moe", "full"])
@pytest.mark.parametrize("reentrant", [False, True])
def test_our_transformers_recomputation(recompute, reentrant):
    config, ids = ModelConfig(48, 2, 2, CONFIG), tokens(2, 6)
    plain, trace = Transformer(config), recorded(Transformer(config), ids)
    model = Transformer(config, recompute=recompute, use_reentrant=reentrant)
    model.load_state_dict(plain.state_dict())
    for each in (plain, model):
        with replay_routing(each, trace):
            loss = each(ids).logits.square().mean()
        loss.backward()
    assert_near(gradients(model), gradients(plain))


def equal_inputs_with_other_ids():
    layer, x = MoELayer(CONFIG), torch.randn(5, 8, requires_grad=True)
    ids = [torch.rand(5, 4).argsort()[:, :2] for _ in range(3)]
    return layer, x, ids, RoutingTrace({"": torch.cat(ids)}, {"": 4}, torch.tensor([5, 5, 5]))


@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("order", [(0, 1, 2), (2, 1, 0), (1, 0, 2)])
def test_equal_inputs_are_told_apart_in_any_order_of_backward(reentrant, order):
    layer, x, ids, trace = equal_inputs_with_other_ids()
    for index, each in enumerate(ids):
        ((index + 1) * layer(x, expert_ids=each).output.square().sum()).backward()
    expected = gradients(layer)
    with replay_routing(layer, trace):
        ys = [checkpoint(lambda x: layer(x).output, x, use_reentrant=reentrant) for _ in ids]
        for index in order:
            ((index + 1) * ys[index].square().sum()).backward()
    assert_near(gradients(layer), expected)


def gradients_with_ids(layer, x, ids):
    """The gradients of `weighted` over plain calls that are given `ids`."""
    weighted([layer(x, expert_ids=each).output for each in ids]).backward()
    return gradients(layer)


def weighted(ys):
    return sum((index + 1) * y.square().sum() for index, y in enumerate(ys))


@pytest.mark.parametrize("outer", [False, True])
@pytest.mark.parametrize("inner", [None, False, True])
@pytest.mark.filterwarnings("ignore:None of the inputs have requires_grad")
def test_equal_inputs_within_one_checkpoint_and_in_nested_ones(outer, inner):
    layer, x, ids, trace = equal_inputs_with_other_ids()
    expected = gradients_with_ids(layer, x, ids)

    def once(x):
        return layer(x).output

    def thrice(x):
        run = once if inner is None else functools.partial(checkpoint, once, use_reentrant=inner)
        return weighted([run(x) for _ in ids])

    with replay_routing(layer, trace):
        loss = checkpoint(thrice, x, use_reentrant=outer)
    for _ in range(2):  # each backward pass recomputes
        loss.backward(retain_graph=True)
        assert_near(gradients(layer), expected)


@pytest.mark.parametrize("reentrant", [False, True])
def test_replayed_and_free_calls_share_a_backward_pass(reentrant):
    layer, x, ids, trace = equal_inputs_with_other_ids()
    own = layer(x).routing.expert_ids
    expected = gradients_with_ids(layer, x, [own, *ids, own])

    def run():
        return checkpoint(lambda x: layer(x).output, x, use_reentrant=reentrant)

    before = run()
    with replay_routing(layer, trace):
        inside = [run() for _ in ids]
    weighted([before, *inside, run()]).backward()
    assert_near(gradients(layer), expected)


@pytest.mark.parametrize("reentrant", [False, True])
def test_a_replay_inside_a_checkpoint(reentrant):
    layer, x, ids, trace = equal_inputs_with_other_ids()
    expected = gradients_with_ids(layer, x, ids)

    def replayed(x):
        with replay_routing(layer, trace):
            return weighted([layer(x).output for _ in ids])

    checkpoint(replayed, x, use_reentrant=reentrant).backward()
    assert_near(gradients(layer), expected)


@pytest.mark.parametrize("wrap", [checkpoint_wrapper, composable_checkpoint])
def test_the_checkpoints_of_torch_distributed(wrap):
    layer, x, ids, trace = equal_inputs_with_other_ids()
    expected = gradients_with_ids(layer, x, ids)
    model = wrap(torch.nn.Sequential(layer))
    renamed = RoutingTrace({"0": trace.expert_ids[""]}, {"0": 4}, trace.lengths)
    with replay_routing(model, renamed):
        loss = weighted([model(x).output for _ in ids])
    loss.backward()
    assert_near(gradients(layer), expected)


def test_the_ids_of_a_checkpoint_are_freed_with_its_graph():
    layer, x, _, trace = equal_inputs_with_other_ids()
    gc.collect()
    before = len(recomputation._FIRST_RUNS)
    with replay_routing(layer, trace):
        ys = [checkpoint(lambda x: layer(x).output, x, use_reentrant=n > 0) for n in range(3)]
        assert len(recomputation._FIRST_RUNS) == before + 3
        del ys
        gc.collect()
        assert len(recomputation._FIRST_RUNS) == before


def test_a_recomputation_of_an_unknown_kind_is_refused():
    layer, x = MoELayer(CONFIG), torch.randn(5, 8, requires_grad=True)
    with replay_routing(layer, recorded(MoELayer(CONFIG), x)):
        y = layer(x).output
    loss = y.exp().sum()
    y.grad_fn.register_hook(lambda *_: layer(x) and None)
    with pytest.raises(RuntimeError, match="cannot tell which forward pass"):
        loss.backward()


def test_a_checkpoint_from_before_the_block_is_left_alone():
    layer, x, other = MoELayer(CONFIG), torch.randn(6, 8, requires_grad=True), torch.randn(3, 8)
    (expected,) = torch.autograd.grad(layer(x).output.sum(), x)
    y = checkpoint(lambda x: layer(x).output, x, use_reentrant=False)
    with replay_routing(layer, recorded(MoELayer(CONFIG), other)):
        layer(other)
        assert torch.equal(torch.autograd.grad(y.sum(), x)[0], expected)


def test_a_backward_pass_that_fails_leaves_nothing_behind():
    layer, x = MoELayer(CONFIG), torch.randn(3, 8, requires_grad=True)
    before = footprint(layer)
    x.register_hook(lambda _: 1 / 0)
    with replay_routing(layer, recorded(layer, x)):
        loss = layer(x).output.sum()
    with pytest.raises(ZeroDivisionError):
        loss.backward()
    gc.collect()
    assert footprint(layer) == before


@pytest.mark.parametrize(
    ("changes", "text", "message"),
    [
        ({"num_hidden_layers": 3}, tokens(2, 5), "8 experts in the model, got no experts"),
        ({"num_hidden_layers": 1}, tokens(2, 5), "no experts in the model, got 8"),
        ({"num_local_experts": 4}, tokens(2, 5), "4 experts in the model, got 8"),
        ({"num_experts_per_tok": 2}, tokens(2, 5), "must have 2 slots per token"),
        ({}, tokens(3, 5), "2 samples left, got a batch of 3"),
        ({}, tokens(2, 5)[:1], "2 samples, but only 1"),
        ({}, tokens(2, 6), "5 tokens in sample 0, got 6"),
        ({}, tokens(2, 5)[:, :4], "5 tokens in sample 0, got 4"),
        ({}, tokens(2, 5).flip(0), r"token \d+ at position 0 of sample 0"),
    ],
)
def test_a_trace_that_does_not_fit_raises(changes, text, message):
    trace, model = recorded(tiny("mixtral"), tokens(2, 5)), hf.convert(tiny("mixtral", **changes))
    with pytest.raises(ValueError, match=message), replay_routing(model, trace):
        model(text)


def test_a_run_that_the_trace_lacks():
    model, ids = tiny("mixtral"), tokens(1, 3)
    model.model.layers[1] = model.model.layers[0]
    trace = RoutingTrace({}, {"model.layers.0.mlp": 8}, torch.tensor([3]))
    with pytest.raises(ValueError, match=r"no record of .*#2"), replay_routing(model, trace):
        model(ids, use_cache=False)
