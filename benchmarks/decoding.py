"""A few tokens on the Qwen3 shape, where the time goes to reading weights and to launches."""

import statistics
from functools import partial

import torch

from benchmarks.accuracy import exact_results
from benchmarks.experts import OUR_ERROR_LIMIT, ours
from benchmarks.measure import capture, race, race_by_the_clock
from benchmarks.peers import transformers_experts
from benchmarks.shapes import QWEN3, make_inputs
from moe_ref.testing import relative_error

STEPS = 16  # at T=1 the steps use each of the 128 experts once: 1.2 GB against 50 MB of L2


def copy_bandwidth():
    """Bytes read plus bytes written per second, in a large copy."""
    source = torch.randn(2**28, device="cuda")
    target = torch.empty_like(source)
    return 2 * source.nbytes / race({"copy": lambda: target.copy_(source)})["copy"] * 1e3


def _routings(tokens):
    experts, top_k = QWEN3.num_experts, QWEN3.top_k
    if tokens == 1:
        return torch.randperm(experts, device="cuda").view(STEPS, 1, top_k).unbind()
    return torch.rand(STEPS, tokens, experts, device="cuda").topk(top_k).indices.unbind()


def _decode(tokens, contestants):
    inputs, grad = make_inputs(QWEN3._replace(tokens=tokens))
    expected = exact_results(inputs, grad)[0]
    (x, _, *rest), routings = inputs, _routings(tokens)
    touched = statistics.mean(len(ids.unique()) for ids in routings)
    row = {"tokens": tokens, "touched_bytes": touched * (rest[1][0].nbytes + rest[2][0].nbytes)}

    def steps(function):
        for ids in routings:
            function(x, ids, *rest)

    with torch.no_grad():
        if (error := relative_error(ours(*inputs), expected)) > OUR_ERROR_LIMIT:
            raise RuntimeError(f"decoding {tokens} tokens has a relative error of {error}")
        calls = {name: partial(steps, function) for name, function in contestants.items()}
        for name, ms in race_by_the_clock(calls, steps=1, rounds=15).items():
            row[name] = {"eager_us": 1e3 * ms / STEPS}
        replayed = race_by_the_clock({"graph": capture(calls["moe_ref"])}, steps=1, rounds=15)
        row["moe_ref"]["graph_us"] = 1e3 * replayed["graph"] / STEPS
    return row


def run():
    torch.manual_seed(0)
    contestants = {"moe_ref": ours, "transformers": transformers_experts()}
    rows = [_decode(tokens, contestants) for tokens in (1, 16, 64)]
    return {"copy_bytes_per_s": copy_bandwidth(), "rows": rows}
