"""The Pallas kernel: lowered and interpreted on any machine, and run on a Hopper GPU."""

import warnings
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental.pallas import mosaic_gpu as plgpu

import moe_ref.jax as mj
from moe_ref import BalanceConfig, MoEConfig
from moe_ref.jax import grouped, hopper
from tests.jax.helpers import layer_of, normal, run_torch, twins, with_gradients

needs_0_11 = pytest.mark.skipif(jax.__version_info__ < (0, 11), reason="needs JAX 0.11")
CONFIG = MoEConfig(256, 128, 8, 2, balance=BalanceConfig(aux_loss=0.1))
AWKWARD = MoEConfig(72, 200, 5, 3, "geglu", linear_bias=True)


@pytest.fixture
def on_hopper():
    if jax.__version_info__ < (0, 11) or not grouped._has_hopper():
        pytest.skip("needs JAX 0.11 and a Hopper GPU")


def relative_error(actual, expected):
    actual, expected = np.asarray(actual, np.float64), np.asarray(expected, np.float64)
    return np.linalg.norm(actual - expected) / np.linalg.norm(expected)


def test_the_kernel_says_why_it_cannot_run(monkeypatch):
    monkeypatch.setattr(grouped, "_has_hopper", lambda: False)
    assert grouped.choose_backend("auto", jnp.bfloat16) == "portable"
    with pytest.raises(ValueError, match=r"needs a GPU of compute capability 9\.0"):
        grouped.choose_backend("pallas", jnp.bfloat16)
    monkeypatch.setattr(grouped, "_has_hopper", lambda: True)
    monkeypatch.setattr(jax, "__version_info__", (0, 10, 2))
    with pytest.raises(ValueError, match=r"needs JAX 0\.11 or newer"):
        grouped.choose_backend("pallas", jnp.bfloat16)
    with pytest.warns(UserWarning, match=r"slow portable loop.* Python 3\.12"):
        x = jax.ShapeDtypeStruct((3, 256), jnp.bfloat16)
        jax.eval_shape(lambda x: mj.moe(mj.init(jax.random.key(0), CONFIG), x, CONFIG), x)
    with warnings.catch_warnings(action="error"):
        assert grouped.choose_backend("portable", jnp.bfloat16) == "portable"
        assert grouped.choose_backend("auto", jnp.float32) == "portable"
    monkeypatch.setattr(jax, "__version_info__", (0, 11, 0))
    assert grouped.choose_backend("auto", jnp.bfloat16) == "pallas"
    assert grouped.choose_backend("portable", jnp.bfloat16) == "portable"


def test_forward_and_backward_lower_to_six_kernels(monkeypatch):
    monkeypatch.setattr(grouped, "_why_not_pallas", lambda dtype, tile: None)
    x = normal(37, 256).astype(jnp.bfloat16)
    traced = jax.jit(with_gradients(layer_of(CONFIG, backend="pallas"))).trace(
        twins(CONFIG)[1], x, x
    )
    assert traced.lower(lowering_platforms=("cuda",)).as_text().count("@mosaic_gpu") == 6
    assert "mosaic_gpu" not in traced.lower(lowering_platforms=("cpu",)).as_text()


def check_the_three_products(sizes, depth, width, dtype):
    """Against NumPy. Unused rows and the weights of idle experts hold NaN.

    Small integers add up exactly in fp32, in any order, so every bit has to agree.
    """
    sizes, used, rng = np.array(sizes), sum(sizes), np.random.default_rng(0)
    shapes = [(used + 128, depth), (used + 128, width), (len(sizes), width, depth)]
    x, dy, w = (rng.integers(-7, 8, shape, np.int8).astype(dtype) for shape in shapes)
    x[used:], dy[used:], w[sizes == 0] = np.nan, np.nan, np.nan

    y, dx, dw = (np.zeros(array.shape, np.float32) for array in (dy, x, w))
    for e in np.flatnonzero(sizes):
        rows = slice(sizes[:e].sum(), sizes[: e + 1].sum())
        x_e, dy_e, w_e = (array.astype(np.float32) for array in (x[rows], dy[rows], w[e]))
        y[rows], dx[rows], dw[e] = x_e @ w_e.T, dy_e @ w_e, dy_e.T @ x_e

    for kernel, operands, expected in [
        (partial(hopper.matmul, transpose=True), (x, w), y),
        (partial(hopper.matmul, transpose=False), (dy, w), dx),
        (hopper.weight_grad, (dy, x), dw),
    ]:
        actual = np.asarray(jax.jit(partial(kernel, tile=128))(*operands, sizes), np.float32)
        np.testing.assert_array_equal(actual, expected.astype(dtype).astype(np.float32))


@needs_0_11
def test_the_interpreted_kernel_matches_numpy(monkeypatch):
    monkeypatch.setattr(hopper, "_num_sms", lambda: 2)
    with jax.default_device(jax.devices("cpu")[0]), plgpu.force_gpu_interpret_mode():
        check_the_three_products([256, 0, 128], 100, 256, jnp.bfloat16)


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("sizes", "depth", "width", "dtype"),
    [([0, 128, 0, 12800, 384, 0] * 2, 768, 2560, jnp.bfloat16), ([256, 0], 6, 330, jnp.float16)],
)
def test_the_kernel_matches_numpy(on_hopper, sizes, depth, width, dtype):
    check_the_three_products(sizes, depth, width, dtype)


def bf16_twins(config):
    layer = twins(config)[0].bfloat16()
    return mj.from_state_dict(layer.state_dict(), config), layer.float()


def assert_near_pytorch(actual, layer, x):
    (out, grads), wide = actual, x.astype(np.float32)
    expected, expected_grads = run_torch(layer, wide, wide)
    np.testing.assert_array_equal(out.routing.expert_ids, expected.routing.expert_ids)
    assert relative_error(out.output, expected.output.detach()) < 1e-2
    for name, grad in grads.items():
        assert relative_error(grad, expected_grads[name]) < 1e-2, name


@pytest.mark.gpu
def test_the_layer_on_the_kernel_is_right_and_repeatable(on_hopper):
    (params, layer), x = bf16_twins(AWKWARD), normal(1000, 72).astype(jnp.bfloat16)
    run = jax.jit(with_gradients(layer_of(AWKWARD, backend="pallas")))
    first = run(params, x, x)
    assert_near_pytorch(first, layer, x)
    for _ in range(10):
        for ours, again in zip(*map(jax.tree.leaves, (first, run(params, x, x))), strict=True):
            assert np.asarray(ours).tobytes() == np.asarray(again).tobytes()


@pytest.mark.gpu
def test_the_kernel_under_vmap_and_checkpoint(on_hopper):
    (params, layer), xs = bf16_twins(CONFIG), normal(2, 300, 256).astype(jnp.bfloat16)
    run = with_gradients(jax.checkpoint(layer_of(CONFIG, backend="pallas")))
    results = jax.jit(jax.vmap(run, (None, 0, 0)))(params, xs, xs)
    for i, x in enumerate(xs):
        assert_near_pytorch(jax.tree.map(lambda leaf, i=i: np.asarray(leaf)[i], results), layer, x)


@pytest.mark.gpu
def test_the_kernel_under_shard_map(on_hopper):
    (params, layer), x = bf16_twins(CONFIG), normal(300, 256).astype(jnp.bfloat16)
    mesh = jax.make_mesh((1,), ("expert",), (jax.sharding.AxisType.Auto,))
    run = with_gradients(lambda *a: mj.expert_parallel_moe(*a, CONFIG, mesh, backend="pallas")[0])
    assert_near_pytorch(jax.jit(run)(params, x, x), layer, x)
