"""The fused router picks what the readable one picks, with the same weights and gradients."""

import pytest
import torch

from moe_ref import MoEConfig, MoELayer, RouterConfig
from moe_ref.backends.fused_router import _fused_route
from moe_ref.routing import route
from moe_ref.testing import relative_error

pytest.importorskip("triton")
SCORES = ["softmax", "sigmoid", "sqrt_softplus"]


def check(logits, top_k, config, bias=None, mask=None):
    wide = logits.double().requires_grad_()
    expected = route(wide, top_k, config, selection_bias=bias, token_mask=mask)
    found = _fused_route(logits.requires_grad_(), top_k, config, bias, mask)
    assert torch.equal(found.expert_ids, expected.expert_ids)
    assert torch.equal(found.kept, expected.kept)
    grad = torch.randn_like(found.weights)
    found.weights.backward(grad)
    expected.weights.backward(grad.double())
    torch.testing.assert_close(found.weights.double(), expected.weights, rtol=1e-5, atol=1e-7)
    torch.testing.assert_close(logits.grad.double(), wide.grad, rtol=1e-4, atol=2e-6)


@pytest.mark.parametrize("score", SCORES)
@pytest.mark.parametrize("normalize", [True, False])
@pytest.mark.parametrize("groups", [1, 3])
def test_matches_the_readable_router_in_fp64(score, normalize, groups, device):
    config = RouterConfig(
        score, normalize=normalize, scale=2.5, num_groups=groups, top_groups=min(groups, 2)
    )
    logits, mask = 3 * torch.randn(37, 15, device=device), torch.rand(37, device=device) > 0.2
    bias = 0.1 * torch.randn(15, device=device) if normalize else None
    check(logits.where(mask[:, None], torch.nan), 4, config, bias, mask)


@pytest.mark.parametrize("score", SCORES)
def test_ties_saturation_and_underflow(score, device):
    rows = [[0.0] * 8, [-0.0, 0.0] * 4, [-50.0] * 8, [-110.0] * 8, [-1e8] * 8, range(18, 26)]
    rows.append([1.0, 2.0] + [-110.0] * 6)
    check(
        torch.tensor([list(row) for row in rows], device=device),
        2,
        RouterConfig(score, normalize=True),
    )


def test_a_negative_bias_does_not_let_an_excluded_group_in(device):
    config = RouterConfig("sigmoid", normalize=True, num_groups=2, top_groups=1)
    bias = torch.tensor([-2.0] * 4 + [-3.0] * 4, device=device)
    check(torch.zeros(1, 8, device=device), 2, config, bias)


@pytest.mark.parametrize("groups", [1, 4])
def test_logits_that_are_not_finite_still_give_distinct_experts(groups, device):
    config = RouterConfig(normalize=True, num_groups=groups, top_groups=min(groups, 2))
    logits = torch.randn(5, 8, device=device)
    logits[0], logits[1], logits[2, 5], logits[3, 6] = torch.nan, -torch.inf, torch.inf, -torch.nan
    found = _fused_route(logits, 2, config, None, None)
    assert all(0 <= a < 8 and 0 <= b < 8 and a != b for a, b in found.expert_ids.tolist())
    torch.testing.assert_close(found.weights[4], route(logits[4:], 2, config).weights[0])


@pytest.mark.parametrize(("tokens", "experts", "hidden"), [(0, 4, 8), (1, 5, 7), (150, 40, 136)])
def test_the_three_matmuls_match_fp64(tokens, experts, hidden, device):
    from moe_ref.kernels.ops import TensorCoreLogits

    shapes = [(tokens, hidden), (hidden, experts), (experts, tokens)]
    x, weight, grad = (torch.randn(shape, device=device).bfloat16() for shape in shapes)
    leaves = [x.requires_grad_(), weight.T.requires_grad_()]
    found, expected = TensorCoreLogits.apply(*leaves), leaves[0].double() @ leaves[1].double().T
    torch.testing.assert_close(found, expected.float())
    ours, theirs = (torch.autograd.grad(y, leaves, grad.T.to(y)) for y in (found, expected))
    torch.testing.assert_close(ours, theirs)


@pytest.mark.gpu
def test_tensor_core_logits_are_as_good_as_fp32(device):
    layer = MoELayer(MoEConfig(512, 24, 64, 2), device=device, dtype=torch.bfloat16)
    x = torch.randn(300, 512, device=device, dtype=torch.bfloat16, requires_grad=True)
    leaves, grad = (x, layer.router.weight), torch.randn(300, 64, device=device)
    with torch.autocast("cuda", torch.bfloat16):
        logits = layer.router(x).logits
    expected = x.double() @ layer.router.weight.double().T
    assert logits.dtype == torch.float32 and relative_error(logits, expected) < 1e-5
    ours, theirs = (torch.autograd.grad(y, leaves, grad.to(y)) for y in (logits, expected))
    assert max(map(relative_error, ours, theirs)) < 6e-3
