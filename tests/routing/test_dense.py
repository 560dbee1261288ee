import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.testing import assert_close

from moe_ref.routing import route, to_compact, to_dense


@given(st.integers(0, 6), st.integers(1, 5), st.integers(1, 4))
def test_to_dense_matches_a_loop(device, num_tokens, num_experts, top_k):
    torch.manual_seed(num_tokens + top_k)
    ids = torch.randint(num_experts + 1, (num_tokens, top_k), dtype=torch.int16)
    weights = torch.randn(num_tokens, top_k).masked_fill(ids == num_experts, torch.nan)
    expected = torch.zeros(num_tokens, num_experts)
    for t, k in (ids != num_experts).nonzero().tolist():
        expected[t, int(ids[t, k])] += weights[t, k]
    routing_map, dense = to_dense(ids.to(device), weights.to(device), num_experts)
    assert_close((routing_map.cpu(), dense.cpu()), (expected != 0, expected), rtol=0, atol=0)


@pytest.mark.parametrize("num_tokens", [0, 7])
def test_round_trip(num_tokens, device):
    mask = torch.arange(num_tokens, device=device) != 2
    routing = route(torch.randn(num_tokens, 6, device=device), 3, token_mask=mask)
    compact = to_compact(*to_dense(routing.expert_ids, routing.weights, 6), 3)
    assert_close(compact, (routing.expert_ids, routing.weights), rtol=0, atol=0)


def test_the_map_and_not_the_weight_says_who_is_chosen():
    routing_map = torch.tensor([[False, True, True, False]])
    ids, weights = to_compact(routing_map, torch.tensor([[9.0, -1.0, 0.0, torch.nan]]), 3)
    assert (ids.tolist(), weights.tolist()) == ([[2, 1, 4]], [[0, -1, 0]])
    assert_close(to_dense(ids, weights, 4)[0], routing_map)


def test_gradients():
    ids = torch.tensor([[1, 1], [3, 0], [2, 0]])
    weights = torch.rand(3, 2, dtype=torch.float64, requires_grad=True)
    assert torch.autograd.gradcheck(lambda w: to_dense(ids, w, 3)[1], weights)
    assert torch.autograd.gradcheck(lambda w: to_compact(*to_dense(ids, w, 3), 2)[1], weights)


def test_a_row_that_does_not_fit_raises_or_unchecked_keeps_its_heaviest():
    dense = torch.ones(1, 3, dtype=torch.bool), torch.tensor([[1.0, 3.0, 2.0]])
    with pytest.raises(ValueError, match=r"top_k must be at least 3, .* got 2"):
        to_compact(*dense, 2)
    assert to_compact(*dense, 2, validate=False)[0].tolist() == [[1, 2]]


def test_a_bad_id_raises_or_unchecked_is_empty():
    compact = torch.tensor([[-1, 0, 7]]), torch.ones(1, 3)
    with pytest.raises(ValueError, match=r"expert_ids must lie in 0\.\.1.*got -1"):
        to_dense(*compact, 2)
    assert to_dense(*compact, 2, validate=False)[1].tolist() == [[1, 0]]


def test_bad_input():
    with pytest.raises(ValueError, match="top_k must be at most num_experts=3, got 4"):
        to_compact(torch.ones(1, 3, dtype=torch.bool), torch.ones(1, 3), 4)
    with pytest.raises(TypeError, match=r"routing_map must have dtype torch\.bool"):
        to_compact(torch.ones(1, 3), torch.ones(1, 3), 2)
    with pytest.raises(ValueError, match=r"weights must have shape \[1, 2\], got \[1, 3\]"):
        to_dense(torch.tensor([[0, 1]]), torch.ones(1, 3), 3)
