"""Parameters: how they start, how they cross to PyTorch and back, and the bias update."""

import subprocess
import sys
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import safetensors.numpy
import safetensors.torch
import torch

import moe_ref.jax as mj
from moe_ref import BalanceConfig, MoEConfig, MoELayer, RouterConfig, presets
from tests.jax.helpers import normal, quick, twins

BIASED = MoEConfig(
    *(32, 24, 4, 2),
    linear_bias=True,
    shared_expert_size=40,
    shared_expert_gate=True,
    router=RouterConfig(logit_bias=True, selection_bias=True),
)
HASHED = MoEConfig(32, 24, 4, 2, "relu2", router=RouterConfig(hash_vocab_size=10))


@pytest.mark.parametrize(("config", "dtype"), [(BIASED, "bfloat16"), (HASHED, "float32")])
def test_weights_go_to_pytorch_and_back_through_a_file(config, dtype, tmp_path):
    params = mj.init(jax.random.key(0), config, dtype)
    safetensors.numpy.save_file(mj.to_state_dict(params), tmp_path / "layer")
    state = safetensors.torch.load_file(tmp_path / "layer")
    layer = MoELayer(config, dtype=getattr(torch, dtype))
    for name, fresh in layer.state_dict().items():
        assert state[name].dtype == fresh.dtype
        if name.endswith(("bias", "table")):
            assert torch.equal(state[name], fresh)
        else:  # uniform within 1 / sqrt(fan_in), like PyTorch's own
            scaled = state[name].float() * fresh.shape[-1] ** 0.5
            assert scaled.abs().max() <= 1.01 and abs(scaled.std() - 3**-0.5) < 0.15
            assert len(scaled.flatten(0, -2).unique(dim=0)) == fresh.shape[:-1].numel()
    layer.load_state_dict(state)

    back = mj.from_state_dict(layer.state_dict(), config)
    for tensor in layer.state_dict().values():
        tensor.zero_()  # the parameters are copies, and must not notice
    assert back.keys() == params.keys()
    for name, value in params.items():
        assert back[name].dtype == value.dtype
        assert np.asarray(back[name]).tobytes() == np.asarray(value).tobytes()


def test_init_needs_little_more_memory_than_its_result():
    draw = jax.jit(lambda key: mj.init(key, presets.DEEPSEEK_V3, jnp.bfloat16))
    memory = draw.lower(jax.random.key(0)).compile().memory_analysis()
    assert memory.temp_size_in_bytes < 0.1 * memory.output_size_in_bytes


def test_a_selection_bias_is_loaded_as_fp32():
    arrays = {name: value.astype(jnp.bfloat16) for name, value in twins(BIASED)[1].items()}
    assert mj.from_state_dict(arrays, BIASED)["router.selection_bias"].dtype == jnp.float32


def test_top_1_learns_by_default_and_warns_if_it_is_told_to_normalise():
    stuck = MoEConfig(4, 4, 4, 1, router=RouterConfig(normalize=True))
    with pytest.warns(UserWarning, match="cannot learn"):
        jax.eval_shape(lambda: mj.init(jax.random.key(0), stuck))
    config, x = MoEConfig(4, 4, 4, 1), normal(6, 4)
    layer, params = twins(config)
    grads = quick(jax.grad(lambda params: mj.moe(params, x, config).output.sum()))(params)
    layer(torch.tensor(x)).output.sum().backward()
    assert layer.router.weight.grad.norm() > 0.01
    np.testing.assert_allclose(grads["router.weight"], layer.router.weight.grad, atol=1e-5)
    weights = quick(lambda logits: mj.route(logits, 1).weights)(x)
    np.testing.assert_allclose(weights[:, 0], torch.tensor(x).softmax(1).amax(1), atol=1e-6)


def test_a_bias_rate_without_a_selection_bias_raises():
    config = MoEConfig(4, 4, 4, 2, balance=BalanceConfig(bias_rate=0.01))
    with pytest.raises(ValueError, match="selection_bias=True"):
        mj.update_bias({}, np.arange(4), config)
    assert mj.update_bias({}, np.arange(4), MoEConfig(4, 4, 4, 2)) == {}


@pytest.mark.parametrize(
    "load", [[3, 3, 3, 3], [0, 9, 3, 0], [3, 3, 3, 4], [0] * 4, [2**30, 2**30 + 1, 2**30, 2**30]]
)
def test_bias_update_matches_pytorch(load):
    layer, params = twins(BIASED)
    _, buffers = mj.split_buffers(params)
    updated = quick(mj.update_bias, static_argnums=2)(buffers, np.array(load), BIASED)
    layer.update_bias(torch.tensor(load))
    np.testing.assert_array_equal(updated["router.selection_bias"], layer.router.selection_bias)


def test_a_layer_with_no_bias_has_nothing_to_update():
    params = twins(HASHED)[1]
    updated = mj.update_bias(params, np.arange(4), HASHED)
    assert updated.keys() == params.keys() and all(updated[k] is params[k] for k in params)


def python(code):
    root = Path(mj.__file__).parents[2]
    return subprocess.run([sys.executable, "-c", code], cwd=root, capture_output=True, text=True)


def test_the_twin_never_imports_torch():
    result = python(
        "import sys, jax, moe_ref, moe_ref.jax as mj\n"
        "config, x = moe_ref.MoEConfig(8, 4, 4, 2), jax.ShapeDtypeStruct((3, 8), 'float32')\n"
        "jax.eval_shape(lambda x: mj.moe(mj.init(jax.random.key(0), config), x, config), x)\n"
        "print('torch' in sys.modules)"
    )
    assert result.stdout.strip() == "False", result.stderr


def test_without_jax_the_error_names_the_extra():
    result = python("import sys; sys.modules['jax'] = None; import moe_ref.jax")
    assert 'pip install "moe_ref[jax]"' in result.stderr
