"""Perplexity against bytes: the experts in each packed format, and with some of them pruned."""

import torch

from benchmarks.granite.common import LENGTH, evaluate, load, sequences, texts, write
from moe_ref import hf
from moe_ref.weights import quantize
from moe_ref.weights.formats import FORMATS

SAMPLES, HELD_OUT, RANDOM_SEEDS = 8, 6, 3


def stacks(model):
    return [weight for name, weight in model.named_parameters() if ".experts." in name]


def bf16_bytes(model):
    return sum(2 * weight.numel() for weight in stacks(model))


def shrinking():
    first, second, code = texts()
    samples = sequences(first, SAMPLES)[:, 0]
    held_out = {"manual": sequences(second, HELD_OUT), "code": sequences(code, HELD_OUT)}
    references, rows = {name: {} for name in held_out}, []
    results = {"pruning_tokens": samples.numel(), "sequence_length": LENGTH, "rows": rows}

    def report(method, change, **settings):
        """``change`` alters a fresh model, and returns what its experts now take."""
        model = hf.use_backend(load())
        row = {"method": method, **settings, "expert_bytes": change(model, **settings)}
        for name, tokens in held_out.items():
            row[name] = evaluate(model, tokens, references[name])
        rows.append(row)
        write("shrinking", results)
        print(method, settings, [sum(row[name]["nll"]) / HELD_OUT for name in held_out], flush=True)

    def pack(model, format):
        size = 0
        for stack in stacks(model):
            stack.copy_((packed := quantize(stack, format)).dequantize())
            size += packed.nbytes
        return size

    def prune(model, keep, by, seed):
        torch.manual_seed(seed)
        hf.prune(model, [samples[:1, :8] if by == "random" else samples], keep, by=by)
        return bf16_bytes(model)

    report("original", bf16_bytes)
    for format in FORMATS:
        report("packed", pack, format=format)
    for keep in (0.75, 0.5):
        for by in ("saliency", "count", "random"):
            for seed in range(RANDOM_SEEDS if by == "random" else 1):
                report("pruned", prune, keep=keep, by=by, seed=seed)
