"""A few layers of Qwen3-30B-A3B in transformers, with its own experts and with ours.

The weights are random. Every figure is a median of wall time, with the variants taking turns.
"""

import copy
from functools import partial

import torch
from transformers import AutoModelForCausalLM, DynamicCache, Qwen3MoeConfig

from benchmarks.measure import race_by_the_clock
from moe_ref import hf, presets
from moe_ref.control import record_routing
from moe_ref.routing import load_stats

LAYERS = 4


def build(device, small, layers=LAYERS):
    # The class's other defaults are the published model's.
    config = Qwen3MoeConfig(num_hidden_layers=layers, head_dim=128, norm_topk_prob=True)
    if small:
        config.update({"hidden_size": 32, "moe_intermediate_size": 16, "vocab_size": 64})
    elif presets.from_transformers(config.to_dict()) != presets.QWEN3_30B_A3B:
        raise RuntimeError("transformers' defaults are no longer those of Qwen3-30B-A3B")
    with torch.device(device):
        return AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)


def twin(model, implementation="grouped_mm"):
    """The very same parameters in modules of its own, which can be changed apart from `model`."""
    other = copy.deepcopy(model, {id(parameter): parameter for parameter in model.parameters()})
    other.set_experts_implementation(implementation)
    return other


def time_each(variants, step, rounds):
    """Milliseconds of `step(model)` for each model in `variants`."""
    calls = {name: partial(step, model) for name, model in variants.items()}
    return race_by_the_clock(calls, steps=1, rounds=rounds)


def decoder_layer(model, variants, ids, rounds):
    x = model.model.embed_tokens(ids).detach().requires_grad_()
    positions = model.model.rotary_emb(x, torch.arange(ids.shape[1], device=ids.device)[None])
    upstream = torch.randn_like(x)

    def forward(model):
        return model.model.layers[0](x, position_embeddings=positions)

    def step(model):
        torch.autograd.grad(forward(model), [x, *model.model.layers[0].parameters()], upstream)

    with torch.no_grad():
        outputs = {name: forward(each).float() for name, each in variants.items()}
        with record_routing(model.model.layers[0]) as trace:
            forward(model)
    theirs = outputs["grouped_mm"]
    return {
        "ms": time_each(variants, step, rounds),
        "relative_difference": {
            name: ((y - theirs).norm() / theirs.norm()).item() for name, y in outputs.items()
        },
        "busiest_expert_over_mean": load_stats(trace.count_load()["mlp"]).max_over_mean,
    }


def training_step(variants, ids, rounds):
    # A rate of 0 does all of AdamW's work, and keeps the routing the same from step to step.
    optimizers = {  # twins share a head, and so an optimiser
        model.lm_head.weight: torch.optim.AdamW(model.parameters(), lr=0.0, fused=True)
        for model in variants.values()
    }

    def step(model):
        model(ids, labels=ids, use_cache=False).loss.backward()
        optimizers[model.lm_head.weight].step()
        optimizers[model.lm_head.weight].zero_grad()

    return {"ms": time_each(variants, step, rounds)}


@torch.inference_mode()
def decoding(variants, ids, rounds, steps=16):
    """A loop of our own, as some releases' `generate` swaps grouped_mm for batched_mm."""

    def step(model):
        inputs = {"use_cache": True}
        for position in range(steps):
            output = model(ids[:, position, None], **inputs)
            inputs |= {
                key: value for key, value in output.items() if isinstance(value, DynamicCache)
            }

    return {"ms": {name: ms / steps for name, ms in time_each(variants, step, rounds).items()}}


def run(small=False):
    """`small` takes toy sizes, to try the script on a CPU."""
    device, length, rounds = ("cpu", 16, 1) if small else ("cuda", 4096, 7)
    torch.manual_seed(0)
    model = build(device, small)
    variants = {
        "grouped_mm": twin(model),
        "use_backend": hf.use_backend(twin(model)),
        "convert": hf.convert(copy.deepcopy(model)),
    }
    to_decode = variants | {"batched_mm": twin(model, "batched_mm")}
    cases = {
        "decoder_layer": ((4, length), lambda ids: decoder_layer(model, variants, ids, rounds)),
        # The same tokens in shorter sequences, where attention takes less of the time.
        "decoder_layer_short": (
            (16, length // 4),
            lambda ids: decoder_layer(model, variants, ids, rounds),
        ),
        "training_step": ((2, length), lambda ids: training_step(variants, ids, rounds)),
        "decoding_1": ((1, 16), lambda ids: decoding(to_decode, ids, rounds)),
        "decoding_16": ((16, 16), lambda ids: decoding(to_decode, ids, rounds)),
    }
    results = {}
    for name, (shape, measure) in cases.items():
        ids = torch.randint(model.config.vocab_size, shape, device=device)
        results[name] = {"batch": shape} | measure(ids)
        print(name, results[name]["ms"], flush=True)
    about = f"Qwen3-30B-A3B with {LAYERS} layers, random bf16 weights, SDPA, not compiled"
    return {"model": about, "cases": results}
