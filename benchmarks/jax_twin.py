"""Time the JAX expert block against the compiled PyTorch baseline, on one GPU.

Both frameworks get the same bf16 arrays and the same routing. A sample is the wall time of ten
calls in a row, and the contestants take turns, so that they share the GPU's temperature.

`as_experts_grow` asks another question, on a CPU: what do more experts cost, at fixed T * K?
"""

import os
import statistics
import time
from functools import partial

os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # leave memory for PyTorch

import jax
import jax.numpy as jnp
import numpy as np
import torch

import moe_ref.jax as mj
from benchmarks import baseline as plain
from moe_ref import MoEConfig
from moe_ref.jax.grouped import choose_backend, choose_tile

QWEN3 = {"T": 16384, "D": 2048, "F": 768, "E": 128, "K": 8}
SMALL = {"T": 8192, "D": 256, "F": 128, "K": 2}


def take_turns(contestants, wait, clock, rounds, calls):
    """The median milliseconds a call of each contestant."""
    samples = {name: [] for name in contestants}
    for _ in range(rounds + 1):
        for name, call in contestants.items():
            began = clock()
            for _ in range(calls):
                result = call()
            wait(result)
            samples[name].append(1000 * (clock() - began) / calls)
    return {name: round(statistics.median(times[1:]), 3) for name, times in samples.items()}


def with_gradients(block):
    """Compile ``block`` to return its output and the gradients of all its float inputs."""

    def both(dy, x, ids, *rest):
        y, backward = jax.vjp(lambda x, *rest: block(x, ids, *rest), x, *rest)
        return y, *backward(dy)

    return jax.jit(both)


def against_pytorch():
    if jax.default_backend() != "gpu":
        raise ImportError('JAX sees no GPU; install "jax[cuda13]"')
    T, D, F, E, K = QWEN3.values()
    torch.manual_seed(0)
    x, dy, gate_up_proj, down_proj, router_weight = (
        (torch.randn(shape, device="cuda") / fan_in**0.5).bfloat16()
        for shape, fan_in in [
            *(((T, D), 1), ((T, D), 1)),
            *(((E, 2 * F, D), D), ((E, D, F), F), ((E, D), D)),
        ]
    )
    logits, ids = torch.randn(T, E, device="cuda").topk(K)
    tensors = [x, ids, logits.softmax(dim=-1), gate_up_proj, down_proj]
    dy_jax, *arrays = (jnp.from_dlpack(t if t is not ids else t.int()) for t in (dy, *tensors))
    leaves = [t.requires_grad_() for t in tensors if t is not ids]
    baseline = plain.compiled(plain.baseline)

    def torch_both():
        y = baseline(*tensors)
        return y, *torch.autograd.grad(y, leaves, dy)

    config = MoEConfig(hidden_size=D, expert_size=F, num_experts=E, top_k=K)
    params = {"router.weight": jnp.from_dlpack(router_weight)}
    params |= {"experts.gate_up_proj": arrays[3], "experts.down_proj": arrays[4]}
    jax_both = with_gradients(mj.apply_experts)
    layer_both = with_gradients(lambda x, _, params: mj.moe(params, x, config).output)

    def difference(ours, theirs):
        ours, theirs = torch.from_dlpack(ours).float(), theirs.detach().float()
        return round(float((ours - theirs).norm() / theirs.norm()), 5)

    names = ["y", "dx", "dweights", "dgate_up_proj", "ddown_proj"]
    ours = jax.block_until_ready(jax_both(dy_jax, *arrays))
    differences = dict(zip(names, map(difference, ours, torch_both()), strict=True))
    if not all(value < 1e-2 for value in differences.values()):
        raise RuntimeError(f"JAX and PyTorch disagree, so there is nothing to time: {differences}")

    def wait(result):
        jax.block_until_ready(result)
        torch.cuda.synchronize()

    jax_forward = jax.jit(mj.apply_experts)
    contestants = {
        "jax forward": lambda: jax_forward(*arrays),
        "pytorch forward": lambda: baseline(*tensors),
        "jax forward + backward": lambda: jax_both(dy_jax, *arrays),
        "pytorch forward + backward": torch_both,
        "jax forward + backward, with the router": lambda: layer_both(dy_jax, *arrays[:2], params),
    }
    ms = take_turns(contestants, wait, time.perf_counter, rounds=9, calls=10)
    return {
        "shape": QWEN3,
        "backend": choose_backend("auto", jnp.bfloat16),
        "relative_difference": differences,
        "milliseconds": ms,
        "jax_over_pytorch": round(
            ms["jax forward + backward"] / ms["pytorch forward + backward"], 3
        ),
    }


def ragged_dot_block(x, ids, weights, gate_up_proj, down_proj):
    """The expert block as most JAX code writes it."""
    order = ids.ravel().argsort()
    sizes = mj.count_load(ids, len(down_proj))
    h = jax.lax.ragged_dot(x[order // ids.shape[1]], gate_up_proj.mT, sizes)
    rows = jax.lax.ragged_dot(mj.activate(h), down_proj.mT, sizes)
    return (rows[order.argsort()].reshape(*ids.shape, -1) * weights[..., None]).sum(axis=1)


@jax.default_device("cpu")
def as_experts_grow():
    T, D, F, K = SMALL.values()
    rng, inputs = np.random.default_rng(0), {}
    for E in (8, 16, 32, 64):
        dy, x, *rest = (
            jnp.asarray(rng.normal(size=shape) / shape[-1] ** 0.5, jnp.float32)
            for shape in [(T, D), (T, D), (T, K), (E, 2 * F, D), (E, D, F)]
        )
        inputs[E] = dy, x, jnp.asarray(rng.random((T, E)).argsort()[:, :K]), *rest

    def measure(block, rounds):
        contestants = {E: partial(with_gradients(block), *inputs[E]) for E in inputs}
        # Processor time, which other work on the machine disturbs far less than wall time.
        ms = take_turns(contestants, jax.block_until_ready, time.process_time, rounds, calls=1)
        return list(ms.values())

    ms = {"tiles": measure(mj.apply_experts, 7), "ragged_dot": measure(ragged_dot_block, 1)}
    return {
        "shape": SMALL,
        "num_experts": list(inputs),
        "tile": [choose_tile("portable", T * K, E) for E in inputs],
        "cpu_milliseconds": ms,
    }
