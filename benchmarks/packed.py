"""Packed experts against our own bf16 path and the peers: decoding, and a step of LoRA."""

import itertools
from functools import partial

import torch

from benchmarks import peers, peers_lora, peers_packed
from benchmarks.measure import capture, forward_backward, peak_mib, race, race_by_the_clock
from benchmarks.shapes import GPT_OSS, QWEN3, make_inputs
from benchmarks.turns import in_turns
from moe_ref import apply_experts
from moe_ref.testing import relative_error
from moe_ref.weights import LowRank, quantize
from moe_ref.weights.formats import FORMATS

DECODED, TRAINED, RANK, STEPS = 16, 8192, 16, 8
SHAPES = [shape._replace(tokens=TRAINED) for shape in (QWEN3, GPT_OSS)]
DECODING_PEERS = {
    "fp8_row": {"scaled_grouped_mm": peers_packed.scaled_grouped_mm},
    "mxfp4": {"triton_kernels": peers_packed.triton_kernels},
}
TRAINING_PEERS = {"mxfp4": {"Unsloth": peers_lora.unsloth_mxfp4}}
# Of the difference from our bf16 path. The last two round the activations to FP8 too.
LIMITS = {"packed": 0.01, "triton_kernels": 0.01, "Unsloth": 0.02}
LIMITS |= {"scaled_grouped_mm": 0.1, "triton_fp8": 0.1}


def packed_inputs(shape, format):
    """The inputs, and both projections: packed, and the very same values in bf16."""
    (x, ids, weights, *projections), grad = make_inputs(shape)
    packed = [quantize(each, format) for each in projections]
    forms = {"bf16": [each.dequantize(torch.bfloat16) for each in packed], "packed": packed}
    return (x, ids, weights), grad, forms


def ours(projections, backend="auto"):
    """The block on these projections, with LoRA if it is given A and B for both."""

    def block(x, ids, weights, *factors):
        both = map(LowRank, projections, factors[0::2], factors[1::2]) if factors else projections
        return apply_experts(x, ids, weights, *both, backend=backend, validate=False)

    return block


def differences(calls, limits):
    """Each call's largest difference from "bf16". A second call takes its launch plans."""
    for _ in range(2):
        expected = calls["bf16"]()
        found = {
            name: max(map(relative_error, call(), expected))
            for name, call in calls.items()
            if name != "bf16"
        }
        if not all(error < limits[name] for name, error in found.items()):
            raise RuntimeError(f"the differences from bf16 experts are {found}")
    return found


def _decoding(shape, x, weights, blocks):
    """Several steps, each with a routing of its own, so that no weight stays in the cache."""
    scores = torch.rand(STEPS, DECODED, shape.num_experts, generator=torch.manual_seed(0))
    routings = scores.topk(shape.top_k).indices.to(x.device).unbind()
    x, weights = x[:DECODED].detach(), weights[:DECODED].detach()

    def steps(block):
        return [block(x, ids, weights) for ids in routings]

    return {name: partial(steps, block) for name, block in blocks.items()}


def _training(inputs, grad, projections, blocks):
    torch.manual_seed(0)
    sizes = [((E, RANK, k), (E, n, RANK)) for E, n, k in (each.shape for each in projections)]
    factors = [grad.new_empty(size).normal_(std=0.02).requires_grad_() for size in sum(sizes, ())]
    step = partial(forward_backward, inputs=(*inputs, *factors), grad=grad)
    return {name: partial(step, block) for name, block in blocks.items()}


def _prepare(case):
    (shape, format), (inputs, grad, forms) = case, packed_inputs(*case)
    blocks = {name: ours(projections) for name, projections in forms.items()}
    to_decode, missing = peers.installed(DECODING_PEERS.get(format, {}), *forms["packed"])
    to_train, also_missing = peers.installed(TRAINING_PEERS.get(format, {}), *forms["packed"])
    decoding = _decoding(shape, *inputs[::2], blocks | to_decode)
    training = _training(inputs, grad, forms["packed"], blocks | to_train)
    decoded, trained = differences(decoding, LIMITS), differences(training, LIMITS)
    about = {
        "difference": max(decoded.pop("packed"), trained.pop("packed")),
        "peer_differences": decoded | trained,
        "left_out": missing | also_missing,
        "weights_mib": {name: sum(w.nbytes for w in both) / 2**20 for name, both in forms.items()},
    }
    return decoding, training, about


def _us_a_step(times):
    return {name: 1e3 * ms / STEPS for name, ms in times.items()}


def _time(case, prepared):
    (shape, format), (decoding, training, about) = case, prepared
    graphs = {name: capture(call) for name, call in decoding.items()}
    row = {
        "eager_us": _us_a_step(race_by_the_clock(decoding, steps=10)),
        "graph_us": _us_a_step(race_by_the_clock(graphs, steps=10)),
        "lora_ms": race(training, sample_ms=60),
        "lora_peak_mib": {name: peak_mib(call) for name, call in training.items()},
    }
    print(shape.name, format, row, flush=True)
    return {"shape": shape.name, "format": format} | about | row


def run():
    rows = in_turns(list(itertools.product(SHAPES, FORMATS)), _prepare, _time)
    sizes = {"decoded_tokens": DECODED, "trained_tokens": TRAINED, "rank": RANK}
    return sizes | {"rows": rows, "versions": peers.versions("vllm", "unsloth_zoo")}
