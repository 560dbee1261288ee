"""The whole layer as a user calls it: eager, with default arguments, in wall-clock time.

Four residual layers are stacked, and backward runs on PyTorch's own thread. The baseline is the
same layer in plain PyTorch. At a fixed length it is compiled for that length. When the length
varies, it is compiled with `torch.compile`'s default, which switches to dynamic shapes.
"""

import itertools
import random
from functools import partial

import torch

from benchmarks.baseline import baseline_layer, compiled
from benchmarks.measure import peak_mib, race_by_the_clock
from benchmarks.shapes import EVERYDAY, VARYING
from benchmarks.turns import in_turns
from moe_ref import MoEConfig, MoELayer
from moe_ref.testing import relative_error

LAYERS, STEPS, ROUNDS = 4, 15, 7
BF16 = {"device": "cuda", "dtype": torch.bfloat16}


def _lengths(tokens):
    """Every length within a quarter of `tokens`, shuffled in pairs whose mean is `tokens`."""
    offsets = random.Random(0).sample(range(1, tokens // 4 + 1), tokens // 4)
    return [tokens + sign * offset for offset in offsets for sign in (1, -1)]


def _stack(layers, weights, lengths, hidden_size):
    """`(forward, forward + backward)`. Each call of either takes the next of the `lengths`."""
    x, grad = torch.randn(2, max(lengths), hidden_size, **BF16)
    batches = [(x[None, :n].clone().requires_grad_(), grad[None, :n].clone()) for n in lengths]
    batches = itertools.cycle(batches)

    def run(y):
        for layer in layers:
            y = y + layer(y)
        return y

    def train():
        x, grad = next(batches)
        torch.autograd.grad(run(x), [x, *weights], grad)

    return torch.no_grad()(lambda: run(next(batches)[0])), train


def _steps(shape, varying, baseline, num_layers):
    """`{name: (forward, forward + backward)}`, on one set of weights."""
    torch.manual_seed(0)
    layers = [MoELayer(MoEConfig(*shape[2:]), **BF16) for _ in range(num_layers)]
    ours = [lambda x, layer=layer: layer(x).output for layer in layers]
    theirs = [partial(baseline, shape.top_k, *layer.parameters()) for layer in layers]
    # A near-tie may fall the other way for a token, which then differs wholly.
    x = torch.randn(1, shape.tokens, shape.hidden_size, **BF16, requires_grad=True)
    if not (error := relative_error(ours[0](x), theirs[0](x))) < 5e-2:
        raise RuntimeError(f"the layer and the baseline differ by {error:.3g}")

    fixed = [shape.tokens]
    lengths = _lengths(shape.tokens) if varying else fixed
    contestants = {"moe_ref": (ours, lengths), "baseline": (theirs, lengths)}
    if varying:
        contestants["moe_ref, fixed length"] = (ours, fixed)
    weights = [weight for layer in layers for weight in layer.parameters()]
    return {
        name: _stack(stack, weights, lengths, shape.hidden_size)
        for name, (stack, lengths) in contestants.items()
    }


def _compile(case):
    shape, varying = case
    baseline = torch.compile(baseline_layer) if varying else compiled(baseline_layer)
    for steps in _steps(shape, varying, baseline, num_layers=2).values():
        for step in steps * 3:
            step()
    return baseline


def _time(case, baseline):
    shape, varying = case
    steps = _steps(shape, varying, baseline, LAYERS)
    rows = {name: {"peak_mib": peak_mib(train)} for name, (_, train) in steps.items()}
    for index, key in enumerate(("forward_ms", "both_ms")):
        calls = {name: each[index] for name, each in steps.items()}
        for name, ms in race_by_the_clock(calls, STEPS, ROUNDS).items():
            rows[name][key] = ms / LAYERS
    shown = (f"{name} {row['forward_ms']:.3f} / {row['both_ms']:.3f}" for name, row in rows.items())
    print(f"{shape.name:14} T={shape.tokens:<5}", *shown, sep="  ", flush=True)
    return shape._asdict() | {"contestants": rows}


def run():
    # No length comes twice while it is timed, so nothing can be remembered from an earlier step.
    assert all(len(_lengths(shape.tokens)) > 2 * ROUNDS * (STEPS + 1) for shape in VARYING)
    cases = [(shape, False) for shape in EVERYDAY] + [(shape, True) for shape in VARYING]
    rows = in_turns(cases, _compile, _time)
    return {"layers": LAYERS, "shapes": rows[: len(EVERYDAY)], "varying": rows[len(EVERYDAY) :]}
