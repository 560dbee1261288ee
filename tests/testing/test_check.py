"""A checker is worth what it catches, so most of these plant a bug in a correct backend."""

import itertools
import math
import pickle
from dataclasses import replace
from functools import partial

import pytest
import torch

from moe_ref import Activation, apply_experts
from moe_ref.testing import BackendMismatch, check_backend, oracle_experts, relative_error

correct = partial(apply_experts, backend="reference")
calls = itertools.count()


def with_gradient(tensor, change):
    """The same values, whose gradient goes through ``change``."""
    tensor = tensor.view_as(tensor)
    if tensor.requires_grad:
        tensor.register_hook(change)
    return tensor


def swaps_gate_and_up(x, ids, w, up, down):
    return correct(x, ids, w, up.roll(up.shape[1] // 2, dims=1), down)


def guesses_the_layout(x, ids, w, up, down):
    return correct(x, ids, w, up.mT if up.shape[1] == x.shape[1] else up, down)


def ignores_strides(x, ids, w, up, down):
    return correct(x, ids, w, up, down.as_strided(down.shape, down.contiguous().stride()))


def clamps_the_empty_id(x, ids, w, up, down):
    return correct(x, ids.clamp(max=len(up) - 1), w, up, down)


def masks_by_multiplying(x, ids, w, up, down):
    return correct(x, ids.clamp(max=len(up) - 1), w * (ids < len(up)), up, down)


def counts_a_repeat_once(x, ids, w, up, down):
    return correct(x, ids, w * (ids.diff(prepend=ids[:, :1] - 1) != 0), up, down)


def stops_after_one_tile(x, ids, w, up, down):
    return correct(x, ids, w, up, down) * (torch.arange(len(x)) < 128)[:, None]


def loses_one_element(x, ids, w, up, down):
    y = correct(x, ids, w, up, down)
    typical = y.abs().flatten().median(dim=0).indices
    return y.flatten().index_fill(0, typical, 0).view_as(y)


def ignores_interleaving(*tensors, interleaved):
    return correct(*tensors)


def ignores_the_clamp(*tensors, activation):
    return correct(*tensors, activation=replace(activation, limit=None))


def approximates_gelu(*tensors, activation):
    return correct(*tensors, activation=partial(torch.nn.functional.gelu, approximate="tanh"))


def detaches_a_bias(*tensors, gate_up_bias, down_bias):
    return correct(*tensors, gate_up_bias=gate_up_bias, down_bias=down_bias.detach())


def detaches_the_weights(x, ids, w, up, down):
    return correct(x, ids, w.detach(), up, down)


def doubles_a_gradient(x, ids, w, up, down):
    return correct(x, ids, w, up, with_gradient(down, lambda grad: 2 * grad))


def leaves_dust_in_idle_experts(x, ids, w, up, down):
    return correct(x, ids, w, with_gradient(up, lambda grad: grad + 1e-30), down)


def cuts_the_graph_when_empty(x, *rest):
    return correct(x, *rest) if len(x) else torch.zeros_like(x)


def differs_in_inference(*tensors):
    return correct(*tensors) * (1 if torch.is_grad_enabled() else 1.001)


def adds_in_any_order(*tensors):
    return correct(*tensors) * (1 + next(calls) % 3 * 2**-22)


def overwrites_the_ids(x, ids, w, up, down):
    y = correct(x, ids.clone(), w, up, down)
    ids.copy_(ids.sort().values)
    return y


def returns_fp32(*tensors):
    return correct(*tensors).float()


def forgets_to_return(*tensors):
    correct(*tensors)


def takes_no_options(*tensors):
    return correct(*tensors)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize(
    ("bug", "case", "tensor", "problem"),
    [
        (swaps_gate_and_up, "plain", "output", "relative error"),
        (guesses_the_layout, "square gate_up_proj", "output", "relative error"),
        (ignores_strides, "transposed weights", "output", "relative error"),
        (clamps_the_empty_id, "empty slots", "output", "relative error"),
        (masks_by_multiplying, "NaN that no slot uses", "output", "holds NaN"),
        (counts_a_repeat_once, "repeated ids", "output", "relative error"),
        (stops_after_one_tile, "odd sizes", "output", "relative error"),
        (ignores_interleaving, "interleaved", "output", "relative error"),
        (ignores_the_clamp, "clamped swiglu", "output", "relative error"),
        (detaches_a_bias, "biases", "grad down_bias", "is None"),
        (leaves_dust_in_idle_experts, "idle experts", "grad gate_up_proj", "not exactly 0"),
        (cuts_the_graph_when_empty, "no tokens", "grad down_proj", "is None"),
        (overwrites_the_ids, "plain", "expert_ids", "was overwritten"),
        (forgets_to_return, "plain", "output", "is None, not a tensor"),
        (takes_no_options, "geglu", "call", "raised TypeError"),
    ],
)
def test_names_the_case_and_the_tensor(bug, case, tensor, problem, dtype):
    with pytest.raises(BackendMismatch, match=f"{case}: {tensor}: .*{problem}"):
        check_backend(bug, dtype=dtype, cases=[case])


@pytest.mark.parametrize(
    ("bug", "dtype", "case", "message"),
    [
        (loses_one_element, torch.bfloat16, "several tiles", r"element \[\d+, \d+\] is 0, not"),
        (returns_fp32, torch.bfloat16, "plain", r"is torch.float32 \[12, 32\], not torch.bfloat16"),
        (approximates_gelu, torch.float32, "gelu", "relative error"),
        (adds_in_any_order, torch.float32, "plain", "a second run gave other bits"),
    ],
)
def test_catches_small_faults(bug, dtype, case, message):
    with pytest.raises(BackendMismatch, match=f"{case}: output: {message}"):
        check_backend(bug, dtype=dtype, cases=[case])


@pytest.mark.parametrize(
    ("bug", "tensor"),
    [
        (doubles_a_gradient, "grad down_proj"),
        (detaches_the_weights, "grad weights"),
        (differs_in_inference, "output without autograd"),
    ],
)
def test_blames_nothing_else(bug, tensor):
    with pytest.raises(BackendMismatch) as caught:
        check_backend(bug, cases=["plain"])
    assert [(item.case, item.tensor) for item in caught.value.failures] == [("plain", tensor)]
    assert str(pickle.loads(pickle.dumps(caught.value))) == str(caught.value)


def test_by_default_every_case_runs_and_only_the_guilty_one_fails():
    def rejects_one_token(x, *rest, **options):
        if len(x) == 1:
            raise RuntimeError("too few rows")
        return correct(x, *rest, **options)

    with pytest.raises(BackendMismatch) as caught:
        check_backend(rejects_one_token)
    assert str(caught.value).splitlines()[1:] == [
        "  one token: call: raised RuntimeError: too few rows"
    ]


def test_a_kernel_with_no_backward_can_pass():
    report = check_backend(torch.no_grad()(correct), cases="plain", gradients=False)
    assert [(item.tensor, item.problem) for item in report] == [("output without autograd", None)]


def test_gradients_are_checked_even_under_no_grad():
    with torch.no_grad(), pytest.raises(BackendMismatch) as caught:
        check_backend(doubles_a_gradient, cases=["plain"])
    assert [item.tensor for item in caught.value.failures] == ["grad down_proj"]


def test_the_oracle_by_hand():
    x, ids, weights = torch.tensor([[2.0]]), torch.tensor([[1, 2]]), torch.tensor([[0.5, 9.0]])
    up, down = torch.tensor([[[0.0], [0.0]], [[1.0], [-3.0]]]), torch.full((2, 1, 1), 10.0)
    biases = {"gate_up_bias": torch.ones(2, 2), "down_bias": torch.full((2, 1), 7.0)}
    activation = Activation(limit=4.0, alpha=2.0, up_offset=1.0)
    y = oracle_experts(x, ids, weights, up, down, activation=activation, **biases)
    assert y.item() == pytest.approx(0.5 * (10 * 3 / (1 + math.exp(-6)) * (-4 + 1) + 7))


@pytest.mark.parametrize(
    ("actual", "expected", "error"),
    [([3, 5], [3, 4], 0.2), ([0], [0], 0), ([1], [0], math.inf), ([math.nan], [1], math.inf)],
)
def test_relative_error(actual, expected, error):
    assert relative_error(torch.tensor(actual), torch.tensor(expected)) == error


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"fn": "triton"}, TypeError, "fn must be callable, got 'triton'"),
        ({"dtype": torch.int8}, TypeError, "dtype must be one of .*got torch.int8"),
        ({"cases": []}, ValueError, "cases must name at least one case"),
        ({"cases": ["easy"]}, ValueError, "cases must be one of 'plain', .*got 'easy'"),
    ],
)
def test_bad_input(arguments, error, message):
    with pytest.raises(error, match=message):
        check_backend(**{"fn": correct} | arguments)


@pytest.mark.parametrize("shapes", [((5, 1), (5,)), ((5,), (5, 1)), ((), (5,)), ((5,), ())])
def test_relative_error_does_not_broadcast(shapes):
    with pytest.raises(ValueError, match="actual must have shape"):
        relative_error(*map(torch.ones, shapes))
