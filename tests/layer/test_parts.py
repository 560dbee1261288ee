"""The layer's parts can be replaced or wrapped: a user's router, adapters, hooks, subclasses."""

import copy
import sys
from collections import Counter
from dataclasses import replace

import pytest
import torch
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.testing import assert_close

from moe_ref import BalanceConfig, Exact, MoEConfig, MoELayer, RouterConfig, Routing, checkpoint
from moe_ref.testing import oracle_experts, relative_error
from tests.layer.harness import D, E, F, K, make_layer, step, tokens_for


class ReluRouter(nn.Module):
    """As little as a router can do: it ignores the mask and given ids."""

    def __init__(self, threshold=0.0):
        super().__init__()
        self.linear, self.threshold = nn.Linear(D, E, bias=False), threshold

    def forward(self, x, token_ids, token_mask, expert_ids):
        logits = self.linear(x).float() + 0.25  # so that padding picks experts too
        kept = logits > self.threshold
        return Routing(torch.arange(E, device=x.device).where(kept, E), logits.relu(), kept, logits)


class Returns(nn.Module):
    def __init__(self, change):
        super().__init__()
        self.inner, self.change = ReluRouter(), change

    def forward(self, *inputs):
        return self.change(self.inner(*inputs))


def with_router(router, backend="reference", device="cpu", **options):
    layer = make_layer(backend, **options)
    layer.router = router
    return layer.to(device)


def assert_same_step(actual, expected):
    assert_close(actual[0][:2], expected[0][:2])
    assert_close(list(actual[1].values()), list(expected[1].values()))


@pytest.mark.parametrize("threshold", [0.0, 0.8], ids=["most slots filled", "most slots empty"])
def test_a_users_router_trains_and_padding_counts_for_nothing(threshold, backend, device):
    layer = with_router(ReluRouter(threshold), backend, device)
    x, mask = torch.randn(9, D, device=device), torch.arange(9, device=device) % 4 != 1
    out, grads = step(layer, x.where(mask[:, None], torch.nan), token_mask=mask)

    plain = copy.deepcopy(layer)

    def by_hand(x):
        routing = plain.router(x[mask], None, None, None)
        y = oracle_experts(
            x[mask], routing.expert_ids, routing.weights, *plain.experts.parameters()
        )
        assert out.load.tolist() == routing.kept.sum(dim=0).tolist()
        return out._replace(output=y.new_zeros(9, D).index_put((mask,), y), aux_loss=0)

    expected, expected_grads = step(plain, x, by_hand)
    assert not out.routing.kept[~mask].any() and not out.routing.logits[~mask].any()
    assert relative_error(out.output, expected.output) < 1e-5
    assert max(relative_error(grads[name], expected_grads[name]) for name in grads) < 1e-5


def test_capacity_counts_the_configs_k_for_a_users_router():
    layer = with_router(ReluRouter(), capacity_factor=1.0)
    out = layer(torch.randn(20, D), token_mask=torch.arange(20) < 12)
    chosen = out.routing.expert_ids != E
    assert out.load.min() > 12 * K // E
    assert torch.equal(out.routing.kept, chosen & (chosen.cumsum(dim=0) <= 12 * K // E))
    assert not out.routing.weights[~out.routing.kept].any()


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpoint_with_a_users_router(reentrant):
    layer = with_router(ReluRouter(0.8), balance=BalanceConfig(aux_loss=0.1))
    x = torch.randn(7, D)
    recomputed = step(layer, x, lambda x: checkpoint(layer, x, use_reentrant=reentrant))
    assert_same_step(recomputed, step(layer, x))


def test_update_bias_moves_a_users_bias_or_names_it():
    load = torch.arange(E)
    with_router(ReluRouter()).update_bias(load)  # no bias is asked for, so there is nothing to do
    layer = with_router(ReluRouter())
    layer.config = replace(layer.config, router=RouterConfig(selection_bias=True))
    with pytest.raises(ValueError, match=r"needs layer.router.selection_bias.* got a ReluRouter"):
        layer.update_bias(load)
    layer.router.register_buffer("selection_bias", torch.zeros(E))
    layer.update_bias(load)
    assert layer.router.selection_bias.sign().tolist() == [1] * 4 + [-1] * 4


def test_a_router_that_ignores_given_ids_is_caught():
    with pytest.raises(ValueError, match="must use its fourth argument, expert_ids"):
        with_router(ReluRouter())(torch.randn(3, D), expert_ids=torch.full((3, E), 2))


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        (lambda r: (r.expert_ids, r.weights), TypeError, "must return a Routing, got tuple"),
        (lambda r: replace(r, weights=r.weights[:, :2]), ValueError, "router's weights must have"),
        (lambda r: replace(r, kept=r.kept.float()), TypeError, "router's kept must have dtype"),
        (lambda r: replace(r, logits=r.logits.T), ValueError, r"logits must have shape \[3, 8\]"),
        (lambda r: replace(r, expert_ids=r.expert_ids - 9), ValueError, "must lie in 0..7"),
    ],
)
def test_a_routers_mistakes_are_named(change, error, message):
    with pytest.raises(error, match=message):
        with_router(Returns(change))(torch.randn(3, D))


OPTIONS = {
    "shared_expert_size": 12,
    "capacity_factor": 1.0,
    "router": RouterConfig(selection_bias=True),
    "balance": BalanceConfig(aux_loss=0.3),
}


@pytest.mark.parametrize("name", ["router", "experts", "shared_expert"])
def test_a_wrapped_part_changes_nothing(name):
    layer = make_layer(**OPTIONS)
    x, mask = tokens_for(layer, 9), torch.arange(9) < 7
    inputs = {"token_mask": mask, "expert_ids": torch.randint(E, (9, K))}
    expected, wrapped = step(layer, x, **inputs), copy.deepcopy(layer)
    setattr(wrapped, name, checkpoint_wrapper(getattr(wrapped, name)))
    assert_same_step(step(wrapped, x, **inputs), expected)
    for each in (layer, wrapped):
        each.update_bias(expected[0].load)
    assert_close(wrapped.router.selection_bias, layer.router.selection_bias)
    assert "backend='reference'" in repr(wrapped)


@pytest.mark.parametrize("exact", [None, Exact(2, "v3")])
def test_weights_that_are_offloaded_between_calls(exact):
    accelerate = pytest.importorskip("accelerate")
    layer, x = MoELayer(MoEConfig(D, F, E, K, shared_expert_size=4), exact=exact), torch.randn(5, D)
    expected = layer(x).output
    accelerate.cpu_offload(layer, execution_device="cpu")
    assert layer.experts.down_proj.is_meta
    assert_close(layer(x).output, expected)


@pytest.mark.filterwarnings("ignore::UserWarning:peft.*")
def test_peft_adapters_get_the_gradients_of_the_merged_weights(backend, device):
    peft = pytest.importorskip("peft")
    plain = make_layer(backend, device)
    names = ["experts.gate_up_proj", "experts.down_proj"]
    config = peft.LoraConfig(
        r=2, target_modules=[], target_parameters=names, init_lora_weights=False
    )
    adapted, x = peft.get_peft_model(copy.deepcopy(plain), config), tokens_for(plain, 6)
    out, grads = step(adapted, x)

    wrappers = [each for each in adapted.modules() if hasattr(each, "parameter_name")]
    deltas = {f"experts.{w.parameter_name}": w.get_delta_weight("default") for w in wrappers}
    merged = {name: plain.get_parameter(name).detach() + deltas[name] for name in names}
    expected = step(adapted, x, lambda x: torch.func.functional_call(plain, merged, x))
    assert sum(grad is not None for grad in grads.values()) == 5
    assert relative_error(out.output, plain(x).output) > 0.01
    assert_close((out.output, grads), (expected[0].output, expected[1]), rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("exact", [None, Exact(2, "v3")])
@pytest.mark.parametrize(
    "name",
    [
        "router.weight",
        "experts.down_proj",
        "shared_expert.gate_up_proj",
        "shared_expert.gate.weight",
    ],
)
def test_a_parametrisation_counts(name, exact):
    config = MoEConfig(D, F, E, K, shared_expert_size=4, shared_expert_gate=True)
    layer, x = MoELayer(config, exact=exact), torch.randn(5, D)
    changed = {name: layer.get_parameter(name).sigmoid()}
    expected = torch.func.functional_call(layer, changed, x).output
    owner, _, leaf = name.rpartition(".")
    nn.utils.parametrize.register_parametrization(layer.get_submodule(owner), leaf, nn.Sigmoid())
    assert_close(layer(x).output, expected)


def test_exact_mode_refuses_a_gate_that_it_would_skip():
    config = MoEConfig(D, F, E, K, shared_expert_size=4, shared_expert_gate=True)
    layer = MoELayer(config, exact=Exact(2, "v3"))
    layer.shared_expert.gate = nn.Sequential(layer.shared_expert.gate)
    with pytest.raises(TypeError, match=r"needs shared_expert.gate to be an nn.Linear.*Sequential"):
        layer(torch.randn(5, D))


def test_a_subclass_that_overrides_forward_can_be_recomputed():
    class Doubled(MoELayer):
        def forward(self, x, token_ids=None, token_mask=None, expert_ids=None):
            return super().forward(2 * x, token_ids, token_mask, expert_ids)

    layer, x, calls = Doubled(MoEConfig(D, F, E, K)), torch.randn(5, D), []
    expected = step(layer, x)
    layer.experts.register_forward_pre_hook(lambda *_: calls.append(1))
    assert_same_step(step(layer, x, lambda x: checkpoint(layer, x)), expected)
    assert len(calls) == 2


def test_dropout_around_the_experts_is_repeated_in_the_recompute():
    class WithDropout(nn.Module):
        def __init__(self, inner):
            super().__init__()
            self.inner = inner

        def forward(self, x, *slots):
            return self.inner(nn.functional.dropout(x), *slots)

    layer, x, steps = make_layer(), torch.randn(5, D), []
    layer.experts = WithDropout(layer.experts)
    for call in (layer, lambda x: checkpoint(layer, x)):
        torch.manual_seed(1)
        steps.append(step(layer, x, call))
    assert_same_step(*steps)


def test_expert_choice_keeps_about_what_top_k_keeps():
    def kept_bytes(router):
        layer, sizes = MoELayer(MoEConfig(128, 128, 64, 2, router=router)), {}

        def pack(tensor):
            sizes[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
            return tensor.detach()

        with torch.autograd.graph.saved_tensors_hooks(pack, lambda tensor: tensor):
            held = layer(torch.randn(1024, 128, requires_grad=True))  # noqa: F841
        return sum(sizes.values()) - sum(weight.nbytes for weight in layer.parameters())

    by_expert = RouterConfig(selection="expert_choice", normalize=False)
    assert kept_bytes(by_expert) < 1.5 * kept_bytes(RouterConfig(normalize=False))


def package_calls(call):
    """For each call of a function of the package: the names of those above it, and its locals."""
    calls = []

    def note(frame, event, _):
        if event == "call" and frame.f_globals["__name__"].startswith("moe_ref"):
            arguments, path = dict(frame.f_locals), []
            while frame is not None:
                if frame.f_globals["__name__"].startswith("moe_ref"):
                    path.insert(0, frame.f_code.co_name)
                frame = frame.f_back
            calls.append((path, arguments))

    sys.setprofile(note)
    try:
        call()
    finally:
        sys.setprofile(None)
    return calls


def test_the_matmul_is_a_short_way_down_and_nothing_is_checked_behind_the_door():
    layer = MoELayer(MoEConfig(hidden_size=8, expert_size=4, num_experts=3, top_k=2))
    calls = package_calls(lambda: layer(torch.randn(7, 8)))
    (way,) = {tuple(path[1:]) for path, _ in calls if path[-1] == "loop_matmul"}
    assert len(way) <= 7, way
    checks = [(path, found["name"]) for path, found in calls if path[-1] == "check_tensor"]
    assert checks and not [each for each in checks if "run_experts" in each[0]]
    assert Counter(name for _, name in checks)["down_proj"] <= 1
