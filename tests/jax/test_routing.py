"""The router on the inputs that have broken other libraries."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch

import moe_ref.jax as mj
from moe_ref import MoEConfig, RouterConfig, routing
from moe_ref.jax.routing import expert_capacity
from tests.jax.helpers import assert_close, normal, quick, twins

route = quick(mj.route, static_argnums=(1, 2))


@pytest.mark.parametrize(("num_experts", "top_k"), [(8, 2), (256, 8)])
def test_ties_and_non_finite_logits_give_pytorchs_ids(num_experts, top_k):
    values = np.array([0.0, -0.0, 1.0, -1.0, np.inf, -np.inf, np.nan, -np.nan], np.float32)
    picks = np.random.default_rng(0).integers(
        np.arange(800)[:, None] % 8 + 1, size=(800, num_experts)
    )
    logits = np.concatenate([values[picks], np.repeat(values[:, None], num_experts, axis=1)])
    # Default options: the compiler must not simplify the handling of -0.0 and NaN away.
    ids = jax.jit(lambda logits: mj.route(logits, top_k).expert_ids)(logits)
    np.testing.assert_array_equal(ids, routing.route(torch.tensor(logits), top_k).expert_ids)
    assert (np.asarray(ids)[-8:] == np.arange(top_k)).all()


def test_saturated_scores_do_not_tie():
    logits = np.arange(18, 26, dtype=np.float32)[None]
    assert route(logits, 2, RouterConfig("sigmoid")).expert_ids.tolist() == [[7, 6]]


@pytest.mark.parametrize("score", ["softmax", "sigmoid", "sqrt_softplus"])
@pytest.mark.parametrize("normalize", [True, False])
def test_finite_logits_give_finite_weights_and_gradients(score, normalize):
    logits = np.repeat(np.float32([[-50], [-90], [-110], [-1e8], [1e8], [0]]), 8, axis=1)
    logits[-1, 3] = -120

    def objective(logits):
        chosen = mj.route(logits, 2, RouterConfig(score, normalize=normalize))
        loss = mj.balance_loss(logits, mj.count_load(chosen.expert_ids, 8), score=score)
        return chosen.weights[:, 0].sum() + loss + mj.z_loss(logits), chosen.weights

    grad, weights = quick(jax.grad(objective, has_aux=True))(logits)
    assert np.isfinite(grad).all() and np.isfinite(weights).all()
    if normalize:
        assert_close(weights, np.full((6, 2), 0.5))


def test_an_excluded_group_loses_even_to_negative_scores():
    config = RouterConfig("sigmoid", normalize=False, selection_bias=True, num_groups=2)
    bias = np.float32([-2] * 4 + [-3] * 4)
    chosen = route(np.zeros((1, 8), np.float32), 2, config, selection_bias=bias)
    assert chosen.expert_ids.tolist() == [[0, 1]] and chosen.weights.tolist() == [[0.5, 0.5]]


def test_capacity_neither_rounds_up_nor_overflows():
    capacity = quick(expert_capacity, static_argnums=(1, 2, 3))
    assert capacity(np.ones(100, bool), 2, 4, 1.1) == 55
    assert capacity(np.arange(70_000) < 65_537, 8, 256, 1.25) == 2561


def test_the_balance_loss_is_1_when_even_and_e_when_collapsed():
    loss = quick(mj.balance_loss)
    assert_close(loss(np.zeros((4, 2), np.float32), np.array([2, 2])), 1.0)
    assert_close(loss(np.float32([[50, 0]] * 4), np.array([4, 0])), 2.0)


def test_traced_bad_ids_count_as_empty():
    config = MoEConfig(8, 4, 4, 2, router=RouterConfig(hash_vocab_size=10))
    params, x, moe = twins(config)[1], normal(5, 8), quick(mj.moe, static_argnums=2)

    out = moe(params, x, config, token_ids=np.array([-100, -1, 10, 999, 9]))
    assert not np.asarray(out.output)[:4].any() and np.asarray(out.output)[4].all()
    assert np.asarray(out.load).sum() == 2

    ids = np.array([[0, 1], [2, -1], [2, 9], [-5, 3], [4, 4]])
    bad, empty = (
        moe(params, x, config, expert_ids=i) for i in (ids, np.where(abs(ids) > 3, 4, ids % 5))
    )
    jax.tree.map(np.testing.assert_array_equal, bad, empty)
    assert bad.load.tolist() == [1, 1, 2, 1]


def test_narrow_ids_do_not_wrap_at_the_empty_id():
    load = quick(mj.count_load, static_argnums=1)(jnp.array([[255, 44]], jnp.uint8), 300)
    assert np.flatnonzero(load).tolist() == [44, 255]
