from functools import partial

import pytest
import torch
import torch.utils.checkpoint
from torch.testing import assert_close

from moe_ref import BalanceConfig, checkpoint
from tests.layer.harness import (
    E,
    K,
    check_against_oracle,
    make_layer,
    step,
    tokens_for,
    tokens_with_logits,
)

OPTIONS = {
    "shared_expert_size": 12,
    "capacity_factor": 1.0,
    "balance": BalanceConfig(aux_loss=0.3, seq_aux_loss=0.5, z_loss=0.07),
}


@pytest.fixture(params=[False, True], ids=["non-reentrant", "reentrant"])
def recomputed(request):
    return partial(checkpoint, use_reentrant=request.param)


def assert_same_step(actual, expected):
    (out, grads), (expected_out, expected_grads) = actual, expected
    assert_close((*out[:2], out.load), (*expected_out[:2], expected_out.load), rtol=0, atol=0)
    assert_close(grads, expected_grads)


def test_matches_the_oracle(recomputed, backend, device):
    layer = make_layer(backend, device, **OPTIONS)
    x, mask = tokens_for(layer, 2, 4), torch.ones(2, 4, dtype=torch.bool, device=device)
    x[1, 3], mask[1, 3] = torch.nan, False
    check_against_oracle(layer, x, partial(recomputed, layer), token_mask=mask)


@pytest.mark.parametrize("num_tokens", [0, 5])
def test_forced_ids_and_empty_batches(recomputed, num_tokens):
    layer = make_layer(**OPTIONS)
    x, ids = tokens_for(layer, 1, num_tokens), torch.randint(E + 1, (1, num_tokens, K))
    check_against_oracle(layer, x, partial(recomputed, layer), expert_ids=ids)


def test_a_token_forced_to_no_expert_adds_no_capacity(recomputed):
    """Four tokens give each expert room for one slot, where five would give two."""
    layer, ids = make_layer(**OPTIONS), torch.tensor([[[0, 1], [E, E], [0, 2], [3, E], [4, 5]]])
    x = tokens_for(layer, 1, 5)
    out, _ = check_against_oracle(layer, x, partial(recomputed, layer), expert_ids=ids)
    assert out.routing.kept[:, 0].tolist() == [True, False, False, True, True]


def test_recomputes_under_the_same_autocast(recomputed, device):
    layer = make_layer("grouped_mm", device, **OPTIONS)
    x, mixed = tokens_for(layer, 6), torch.autocast(device.type, torch.bfloat16)
    expected = step(layer, x, mixed(layer.forward))
    assert_same_step(step(layer, x, mixed(partial(recomputed, layer))), expected)


def test_the_aux_loss_alone_trains_the_router(recomputed, backend, device):
    layer = make_layer(backend, device, **OPTIONS)
    x = tokens_for(layer, 8) + 1
    (expected,) = torch.autograd.grad(layer(x).aux_loss, layer.router.weight)
    out = recomputed(layer, x)
    (0 * out.output.sum() + out.aux_loss).backward()
    assert expected.norm() > 0.01
    assert_close(layer.router.weight.grad, expected)


def test_experts_learn_when_nothing_before_them_does(recomputed):
    layer = make_layer(**OPTIONS)
    layer.router.requires_grad_(False)
    x = tokens_for(layer, 5)
    (expected,) = torch.autograd.grad(layer(x).output.sum(), layer.experts.down_proj)
    recomputed(layer, x).output.sum().backward()
    assert_close(layer.experts.down_proj.grad, expected)


def test_backward_uses_the_first_routing_when_a_near_tie_flips(recomputed, backend, device):
    layer = make_layer(backend, device)
    x = tokens_with_logits(layer, torch.tensor([[0, 1e-7, 1] + [-1] * 5]))
    expected = step(layer, x)

    def flip_after_forward(x):
        out = recomputed(layer, x)
        layer.router.weight.data[1, 1] = -1
        return out

    out, grads = step(layer, x, flip_after_forward)
    assert (out.routing.expert_ids.tolist(), layer.router(x).expert_ids.tolist()) == (
        [[2, 1]],
        [[2, 0]],
    )
    for name in ("experts.gate_up_proj", "experts.down_proj", "router.weight"):
        assert_close(grads[name], expected[1][name])


def test_routes_once_and_runs_the_experts_twice(recomputed):
    layer, calls = make_layer(**OPTIONS), []
    for name, module in layer.named_children():
        module.register_forward_pre_hook(lambda *_, name=name: calls.append(name))
    step(layer, tokens_for(layer, 8), partial(recomputed, layer))
    assert calls == ["router", *["shared_expert", "experts"] * 2]


def test_saves_a_fraction_of_the_activations(recomputed):
    layer = make_layer(**OPTIONS)
    x = tokens_for(layer, 256).requires_grad_()

    def saved_bytes(call):
        sizes = {}

        def pack(tensor):
            sizes[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
            return tensor.detach()

        with torch.autograd.graph.saved_tensors_hooks(pack, lambda tensor: tensor):
            call(x)
        return sum(sizes.values())

    assert saved_bytes(partial(recomputed, layer)) < saved_bytes(layer) / 4


@pytest.mark.filterwarnings("error")
def test_without_gradients_it_is_the_plain_layer(recomputed):
    layer = make_layer(**OPTIONS)
    x = tokens_for(layer, 5)
    with torch.inference_mode():
        assert_close(recomputed(layer, x)[:2], layer(x)[:2], rtol=0, atol=0)


def test_under_the_callers_own_checkpoint(backend, device):
    layer = make_layer(backend, device, **OPTIONS)
    call = partial(torch.utils.checkpoint.checkpoint, layer, use_reentrant=False)
    check_against_oracle(layer, tokens_for(layer, 2, 4), call)


def test_bad_input():
    layer = make_layer()
    x = tokens_for(layer, 3)
    with pytest.raises(TypeError, match="layer must be of type MoELayer"):
        checkpoint(layer.experts, x)
    with pytest.raises(TypeError, match="use_reentrant must be of type bool, got None"):
        checkpoint(layer, x, use_reentrant=None)
    with pytest.raises(ValueError, match="x must have shape"):
        checkpoint(layer, x[:, 1:])
