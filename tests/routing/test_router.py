import math

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.testing import assert_close

from moe_ref import RouterConfig
from moe_ref.routing import route, router_logits, scores
from tests.oracles import oracle_route, oracle_scores

SCORES = ["softmax", "sigmoid", "sqrt_softplus"]
EXPERT_CHOICE = RouterConfig(selection="expert_choice", normalize=False)


@st.composite
def routers(draw):
    """A config, with an E and a K that fit it."""
    common = {"score": draw(st.sampled_from(SCORES)), "scale": draw(st.sampled_from([1.0, 2.5]))}
    groups, size = draw(st.integers(1, 4)), draw(st.integers(1, 5))
    if draw(st.integers(0, 3)) == 3:
        config = RouterConfig(selection="expert_choice", normalize=False, **common)
        return config, groups * size, draw(st.integers(1, groups * size))
    config = RouterConfig(
        normalize=draw(st.booleans()),
        selection_bias=draw(st.booleans()),
        num_groups=groups,
        top_groups=draw(st.integers(1, groups)),
        group_top_n=draw(st.integers(1, size)),
        **common,
    )
    return config, groups * size, draw(st.integers(1, config.top_groups * size))


@settings(max_examples=120)
@given(routers(), st.integers(0, 9), st.booleans(), st.booleans(), st.booleans())
def test_matches_a_per_token_loop(device, router, num_tokens, masked, forced, transposed):
    config, num_experts, top_k = router
    torch.manual_seed(num_tokens * num_experts + top_k)
    logits = 2 * torch.randn(num_tokens, num_experts, dtype=torch.float64)
    options = {}
    if config.selection_bias:
        options["selection_bias"] = torch.randn(num_experts) - 1
    if masked:
        options["token_mask"] = torch.rand(num_tokens) < 0.7
        logits[~options["token_mask"]] = torch.nan
    if forced and config.selection == "top_k":  # with repeats and empty slots
        options["expert_ids"] = torch.randint(num_experts + 1, (num_tokens, top_k))
    logits.requires_grad_()
    ids, weights = oracle_route(logits, top_k, config, **options)

    view = logits.T.contiguous().T if transposed else logits
    routing = route(view.to(device), top_k, config, **{k: v.to(device) for k, v in options.items()})
    assert_close(routing.expert_ids.cpu(), ids)
    assert_close(routing.kept.cpu(), ids != num_experts)
    assert_close(routing.weights.cpu(), weights, rtol=1e-12, atol=1e-12)
    grad = torch.randn_like(weights)
    expected = torch.zeros_like(logits)
    if weights.requires_grad:
        (expected,) = torch.autograd.grad(weights, logits, grad)
    (actual,) = torch.autograd.grad(routing.weights.cpu(), logits, grad)
    assert_close(actual, expected, rtol=1e-10, atol=1e-12)


@pytest.mark.parametrize("score", SCORES)
class TestEveryScore:
    def test_scores(self, score, device):
        logits = torch.tensor([-80.0, -41.0, -39.0, -5.0, 0.0, 1.5, 21.0, 39.0, 41.0]) / 2
        logits = logits if score == "softmax" else 2 * logits
        expected = oracle_scores(logits.double(), score).float()
        assert_close(scores(logits.to(device), score).cpu(), expected, rtol=1e-5, atol=0)

    @pytest.mark.parametrize("logit", [-50.0, -110.0, -1e8, -3e38, 3e38])
    def test_normalised_weights_sum_to_one_at_any_logit(self, score, logit, device):
        routing = route(torch.full((1, 8), logit, device=device), 2, RouterConfig(score))
        assert routing.weights.tolist() == [[0.5, 0.5]]

    @pytest.mark.parametrize("normalize", [False, True])
    @pytest.mark.parametrize("top_k", [2, 4])
    def test_finite_logits_give_finite_gradients(self, score, normalize, top_k, device):
        rows = [[1, 0, -110, -90], [-110, -120, -1e8, -3e38], [3e38, -3e38, 100, -40]]
        logits = torch.tensor(rows, device=device, requires_grad=True)
        weights = route(logits, top_k, RouterConfig(score, normalize=normalize)).weights
        weights.backward(torch.randn_like(weights))
        assert weights.isfinite().all() and logits.grad.isfinite().all()

    def test_saturated_scores_keep_the_order_of_the_logits(self, score, device):
        logits = torch.arange(8.0, device=device) + torch.tensor([[18], [-300]], device=device)
        assert route(logits, 2, RouterConfig(score)).expert_ids.tolist() == [[7, 6], [7, 6]]

    def test_expert_choice_ranks_scores_that_underflow(self, score, device):
        config = RouterConfig(score, "expert_choice", normalize=False)
        logits = torch.tensor([[0.0, -300.0], [0.0, -200.0]], device=device)
        assert route(logits, 1, config).expert_ids.tolist() == [[0, 2], [2, 1]]

    @pytest.mark.parametrize("groups", [1, 2])
    def test_bad_rows_get_distinct_experts_and_harm_no_other(self, score, groups, device):
        config = RouterConfig(score, num_groups=groups)
        logits = torch.randn(5, 8, device=device)
        logits[0], logits[1], logits[2], logits[3, 5] = math.nan, -math.nan, -math.inf, math.inf
        routing, alone = route(logits, 2, config), route(logits[4:], 2, config)
        assert all(len(set(ids) & set(range(8))) == 2 for ids in routing.expert_ids.tolist())
        assert_close(routing.expert_ids[4:], alone.expert_ids)
        assert_close(routing.weights[4:], alone.weights)


@pytest.mark.parametrize("row", [[0.0] * 8, [0.0] * 300, [-0.0, 0.0] * 2, [-0.0, 0.0] * 150])
@pytest.mark.parametrize("groups", [1, 2])
def test_ties_go_to_the_lowest_id(row, groups, device):
    routing = route(torch.tensor([row], device=device), 2, RouterConfig(num_groups=groups))
    assert routing.expert_ids.tolist() == [[0, 1]]


def test_negative_biased_scores_still_beat_excluded_groups():
    config = RouterConfig("sigmoid", normalize=False, selection_bias=True, num_groups=2)
    bias = torch.tensor([-2.0] * 4 + [-3.0] * 4)
    routing = route(torch.zeros(1, 8), 2, config, selection_bias=bias)
    assert (routing.expert_ids.tolist(), routing.weights.tolist()) == ([[0, 1]], [[0.5, 0.5]])


@pytest.mark.parametrize(("group_top_n", "ids"), [(1, [0, 1]), (2, [2, 3])])
def test_a_group_scores_the_sum_of_its_best_n(group_top_n, ids):
    config = RouterConfig("sigmoid", num_groups=2, group_top_n=group_top_n)
    assert route(torch.tensor([[3.0, -3.0, 1.0, 1.0]]), 2, config).expert_ids.tolist() == [ids]


def test_the_selection_bias_gets_no_gradient():
    bias, logits = torch.randn(4, requires_grad=True), torch.randn(3, 4, requires_grad=True)
    route(logits, 2, selection_bias=bias).weights[:, 0].sum().backward()
    assert bias.grad is None and logits.grad.any()


def test_expert_choice_is_not_causal():
    logits = torch.tensor([[1.0, 0.0], [0.0, 1.0]])
    assert route(logits, 1, EXPERT_CHOICE).expert_ids[0].tolist() == [0, 2]
    logits[1, 0] = 5.0  # only the later token changes
    assert route(logits, 1, EXPERT_CHOICE).expert_ids[0].tolist() == [2, 1]


def test_expert_choice_replays_its_own_ids():
    first = route(torch.randn(6, 4), 2, EXPERT_CHOICE)
    logits = torch.randn(6, 4)
    replayed = route(logits, 2, EXPERT_CHOICE, expert_ids=first.expert_ids)
    assert_close(replayed.weights, logits.softmax(-1) * first.kept)


@pytest.mark.parametrize("bad", [-1, 5, 9])
def test_an_id_out_of_range_raises_or_unchecked_is_empty(bad, device):
    logits, ids = torch.zeros(1, 4, device=device), torch.tensor([[2, bad]], device=device)
    with pytest.raises(ValueError, match=f"expert_ids must lie in 0..3, or be 4 .*got {bad}"):
        route(logits, 2, expert_ids=ids)
    routing = route(logits, 2, expert_ids=ids, validate=False)
    assert (routing.expert_ids.tolist(), routing.weights.tolist()) == ([[2, 4]], [[1, 0]])


@pytest.mark.parametrize("dtype", [torch.int16, torch.int32, torch.int64])
def test_ids_out_is_filled_in_place_and_free_at_once(dtype, device):
    logits = torch.randn(5, 8, device=device, requires_grad=True)
    mask = torch.tensor([True, True, False, True, True], device=device)
    buffer = torch.full((7, 2), -7, dtype=dtype, device=device)
    ids_out = buffer[1:6]
    expected = route(logits, 2, token_mask=mask)
    routing = route(logits, 2, token_mask=mask, ids_out=ids_out)
    assert routing.expert_ids is ids_out
    assert buffer.tolist() == [[-7, -7], *expected.expert_ids.tolist(), [-7, -7]]
    assert routing.kept_ids.tolist() == expected.kept_ids.tolist()
    buffer.zero_()
    assert_close(*(torch.autograd.grad(r.weights[:, 0].sum(), logits) for r in (routing, expected)))


def test_ids_out_must_hold_the_empty_id_too():
    ids_out = torch.empty(1, 1, dtype=torch.int16)
    assert route(torch.arange(32767.0)[None], 1, ids_out=ids_out).expert_ids.item() == 32766
    with pytest.raises(
        ValueError, match=r"can hold 32768, the id of an empty slot, got torch\.int16"
    ):
        route(torch.zeros(1, 32768), 1, ids_out=ids_out)


@pytest.mark.parametrize("autocast", [False, True])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32, torch.float64])
def test_logits_are_never_rounded_below_fp32(dtype, autocast, device):
    x, weight, bias = (torch.randn(s, device=device).to(dtype) for s in [(5, 32), (4, 32), (4,)])
    with torch.autocast(device.type, torch.bfloat16, enabled=autocast):
        routing = route(router_logits(x, weight, bias), 2)
    wide = torch.promote_types(dtype, torch.float32)
    assert_close(routing.logits, (x.double() @ weight.double().T + bias).to(wide))
    assert routing.weights.dtype == wide


@pytest.mark.parametrize("config", [RouterConfig(num_groups=2), EXPERT_CHOICE])
def test_no_host_sync(config):
    logits = torch.empty(5, 8, device="meta", requires_grad=True)
    routing = route(logits, 2, config, token_mask=torch.empty(5, dtype=torch.bool, device="meta"))
    routing.weights.sum().backward()
    assert logits.grad.shape == (5, 8)


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"logits": [[0.0]]}, TypeError, "logits must be a torch.Tensor, got list"),
        ({"logits": torch.zeros(4)}, ValueError, r"logits must have shape \[T, E\], got \[4\]"),
        ({"logits": torch.zeros(3, 4).long()}, TypeError, "logits must have dtype .*int64"),
        ({"top_k": 5}, ValueError, "top_k must be at most num_experts=4, got 5"),
        ({"config": "sigmoid"}, TypeError, "config must be of type RouterConfig, got 'sigmoid'"),
        ({"config": RouterConfig(num_groups=3)}, ValueError, "num_groups must divide"),
        ({"config": RouterConfig(selection_bias=True)}, ValueError, "needs a selection_bias"),
        ({"config": RouterConfig(hash_vocab_size=9)}, ValueError, "hash routing needs expert_ids"),
        ({"selection_bias": torch.zeros(3)}, ValueError, r"selection_bias .*\[4\], got \[3\]"),
        ({"selection_bias": torch.zeros(4).bfloat16()}, TypeError, "selection_bias .*bfloat16"),
        (
            {"config": EXPERT_CHOICE, "selection_bias": torch.zeros(4)},
            ValueError,
            "expert choice needs selection_bias=None",
        ),
        ({"token_mask": torch.ones(3)}, TypeError, "token_mask must have dtype torch.bool"),
        ({"token_mask": torch.ones(2).bool()}, ValueError, r"token_mask .*\[3\], got \[2\]"),
        ({"expert_ids": torch.zeros(3, 2)}, TypeError, "expert_ids must have dtype"),
        ({"expert_ids": torch.zeros(3, 1).long()}, ValueError, r"expert_ids .*\[3, 2\], got"),
        ({"ids_out": torch.zeros(3, 2).byte()}, TypeError, "ids_out must have dtype .*uint8"),
        ({"ids_out": torch.zeros(4, 2).int()}, ValueError, r"ids_out .*\[3, 2\], got \[4, 2\]"),
        ({"ids_out": torch.zeros(2, 3).int().T}, ValueError, "ids_out must be contiguous"),
        ({"ids_out": torch.zeros(3, 2).int().to("meta")}, ValueError, "ids_out must be on cpu"),
    ],
)
def test_bad_input_to_route(arguments, error, message):
    with pytest.raises(error, match=message):
        route(**{"logits": torch.zeros(3, 4), "top_k": 2} | arguments)


def test_bad_input_to_logits_and_scores():
    with pytest.raises(ValueError, match=r"x must have shape \[T, 8\], got \[3, 7\]"):
        router_logits(torch.zeros(3, 7), torch.zeros(4, 8))
    with pytest.raises(ValueError, match=r"bias must have shape \[4\], got \[1\]"):
        router_logits(torch.zeros(3, 8), torch.zeros(4, 8), torch.zeros(1))
    with pytest.raises(ValueError, match=r"score must be one of .*got 'relu'"):
        scores(torch.zeros(3, 4), "relu")
