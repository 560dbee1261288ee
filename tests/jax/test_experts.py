"""Permutation and the grouped experts, against PyTorch's stages and an fp64 per-token loop."""

from functools import partial

import jax
import jax.extend
import jax.numpy as jnp
import numpy as np
import pytest
import torch

import moe_ref.jax as mj
from moe_ref import Activation, activations, permutation
from moe_ref.jax.grouped import choose_tile
from moe_ref.testing import oracle_experts
from tests.jax.helpers import assert_close, normal, quick

T, D, F, E, K = 19, 6, 10, 5, 3


def inputs(seed=0):
    """With repeats, empty slots that weigh NaN, and an idle expert whose weights are NaN."""
    ids = np.random.default_rng(seed).choice([0, 0, 0, 1, 3, 4, E], size=(T, K))
    shapes = [(E, 2 * F, D), (E, D, F), (E, 2 * F), (E, D)]
    parameters = [normal(*shape, seed=seed) / 3 for shape in shapes]
    for parameter in parameters:
        parameter[2] = np.nan
    return ids, [normal(T, D), np.where(ids == E, np.nan, normal(T, K)), *parameters]


def in_one_call(ids, x, weights, gate_up, down, gate_up_bias, down_bias, **options):
    biases = {"gate_up_bias": gate_up_bias, "down_bias": down_bias}
    return mj.apply_experts(x, ids, weights, gate_up, down, **biases, **options)


def in_stages(alignment, ids, x, weights, gate_up, down, gate_up_bias, down_bias, **options):
    layout = mj.plan(ids, E, alignment)
    biases = {"gate_up_bias": gate_up_bias, "down_bias": down_bias}
    rows = mj.grouped_mlp(mj.permute(x, layout), gate_up, down, layout, **biases, **options)
    return mj.unpermute(rows, layout, weights)


@pytest.mark.parametrize(
    ("block", "interleaved"),
    [(in_one_call, True), (partial(in_stages, 1), False), (partial(in_stages, 12), True)],
)
def test_experts_match_the_per_token_loop(block, interleaved):
    @quick
    def run(ids, arrays, dy):
        y, backward = jax.vjp(partial(block, ids, interleaved=interleaved), *arrays)
        return y, *backward(dy)

    for seed in range(5):
        (ids, arrays), dy = inputs(seed), normal(T, D, seed=1)
        leaves = [torch.tensor(array).nan_to_num().double().requires_grad_() for array in arrays]
        x, weights, gate_up, down, gate_up_bias, down_bias = leaves
        y = oracle_experts(
            *(x, torch.tensor(ids), weights, gate_up, down),
            gate_up_bias=gate_up_bias,
            down_bias=down_bias,
            interleaved=interleaved,
        )
        expected = y, *torch.autograd.grad(y, leaves, torch.tensor(dy).double())
        for ours, theirs in zip(run(ids, arrays, dy), expected, strict=True):
            assert_close(ours, theirs)


@pytest.mark.parametrize("alignment", [1, 4])
def test_the_layout_is_pytorchs(alignment):
    ids, (x, weights, *_) = inputs()

    @quick
    def run(ids, x, weights):
        layout = mj.plan(ids, E, alignment)
        return layout, *mj.permute(x, layout, weights)

    layout, *moved = run(ids, x, weights)
    expected = permutation.plan(torch.tensor(ids), E, alignment)
    for name in ("row_of_slot", "slot_of_row", "counts", "group_sizes"):
        np.testing.assert_array_equal(getattr(layout, name), getattr(expected, name))
    expected_moved = permutation.permute(torch.tensor(x), expected, torch.tensor(weights))
    for ours, theirs in zip(moved, expected_moved, strict=True):
        np.testing.assert_array_equal(ours, theirs)


def test_rows_past_the_last_group_are_never_read():
    rows, weight = np.full((8, 4), np.nan, np.float32), normal(2, 3, 4)
    rows[:5] = 1

    @quick
    def run(rows, weight):
        layout = mj.plan(np.array([[0, 0, 1, 1, 1, 2, 2, 2]]), 2)
        y, backward = jax.vjp(lambda *args: mj.grouped_linear(*args, layout), rows, weight)
        return y, *backward(rows[:, :3])

    y, d_rows, d_weight = map(np.asarray, run(rows, weight))
    assert not y[5:].any() and not d_rows[5:].any()
    assert (d_weight[0] == 2).all() and (d_weight[1] == 3).all()


def test_a_callable_that_is_infinite_at_zero_never_sees_padding_gradients():
    ids, (x, weights, gate_up, down, *_) = inputs()

    def total(gate_up):
        return mj.apply_experts(x, ids, weights, gate_up, down, activation=reciprocal).sum()

    def reciprocal(h):
        return 1 / h[:, :F]

    value, grad = quick(jax.value_and_grad(total))(gate_up)
    assert np.isfinite(value) and np.isfinite(grad).all()


def test_slots_add_in_fp32_forward_and_backward():
    rows = jnp.array([256] + [1] * 7, jnp.bfloat16)[:, None]

    @jax.jit
    def run(rows):
        layout = mj.plan(np.arange(8)[None], 8)
        return mj.unpermute(rows, layout), *jax.vjp(lambda x: mj.permute(x, layout), rows[:1])[1](
            rows
        )

    assert [total.item() for total in run(rows)] == [264, 264]  # adding in bf16 gives 256


def test_the_gradient_on_the_limit_is_pytorchs():
    activation, h = Activation("swiglu", limit=2.0), np.float32([[2, 2, 3, 2, -2, 3]])
    tensor = torch.tensor(h, requires_grad=True)
    activations.activate(tensor, activation).sum().backward()
    assert_close(quick(jax.grad(lambda h: mj.activate(h, activation).sum()))(h), tensor.grad)


def test_sort_chunks_is_pytorchs():
    rows, sizes, order = normal(9, 2), np.array([2, 0, 4, 3]), np.array([2, 0, 3, 1])
    expected = permutation.sort_chunks(*map(torch.tensor, (rows, sizes, order)))
    np.testing.assert_array_equal(quick(mj.sort_chunks)(rows, sizes, order), expected)


def flops(jaxpr):
    """The arithmetic of a forward pass's matmuls, as if no tile were skipped."""
    total = 0
    for equation in jaxpr.eqns:
        assert "ragged" not in equation.primitive.name
        if equation.primitive.name == "dot_general":
            total += 2 * equation.outvars[0].aval.size * equation.invars[0].aval.shape[-1]
        inner = sum(map(flops, jax.extend.core.jaxprs_in_params(equation.params)))
        total += equation.params.get("length", 1) * inner
    return total


@pytest.mark.parametrize("num_experts", [8, 64])
def test_the_arithmetic_does_not_grow_with_the_experts(num_experts):
    tokens, shape = 8192, jax.ShapeDtypeStruct
    arguments = [
        shape((tokens, D), "float32"),
        *(shape((tokens, K), dtype) for dtype in ("int32", "float32")),
        *(shape((num_experts, *matrix), "float32") for matrix in [(2 * F, D), (D, F)]),
    ]
    needed = 2 * tokens * K * 3 * D * F
    assert needed <= flops(jax.make_jaxpr(mj.apply_experts)(*arguments).jaxpr) < 1.35 * needed


@pytest.mark.parametrize("num_slots", [0, 1, 100, 5000, 10**6])
def test_padding_is_at_most_half_the_slots(num_slots):
    assert 0 <= 64 * (choose_tile("portable", num_slots, 64) - 1) <= num_slots / 2
