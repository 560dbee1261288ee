"""Quantise a transformers MoE's experts to 4 bits with GPTQ, one layer at a time.

    python gptq.py ibm-granite/granite-3.1-1b-a400m-instruct --routing bypass --layers 6

With no model it takes a tiny random one, so that it runs anywhere. The weights are rounded to the
4-bit grid but stay in floating point: the bit layout depends on the serving engine.
GPTQ is from Frantar et al., 2022 (https://arxiv.org/abs/2210.17323).
"""

import argparse
import pydoc_data.topics
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, GraniteMoeConfig

from moe_ref.control import calibrate, record_routing

LEVELS = 15  # 4 bits
GROUP = 128  # input columns that share a scale and a zero point


def fit_grid(group):
    """Return the function that rounds to 16 even steps between each row's extremes."""
    low = group.amin(dim=-1, keepdim=True).clamp(max=0)
    step = ((group.amax(dim=-1, keepdim=True).clamp(min=0) - low) / LEVELS).clamp(min=1e-12)
    zero = (-low / step).round()
    return lambda w: (((w / step).round() + zero).clamp(0, LEVELS) - zero) * step


def round_to_nearest(weight):
    groups = weight.float().split(GROUP, dim=-1)
    return torch.cat([fit_grid(group)(group) for group in groups], dim=-1)


def gptq(weight, hessian, damping=0.01):
    """Round `weight` [out, in] column by column; later columns make up for each one's error."""
    w = weight.float().mT.contiguous().clone().mT  # a copy in which columns are contiguous
    ridge = (damping * hessian.diagonal().mean()).clamp(min=1e-12)
    inverse = torch.linalg.inv(hessian + ridge * torch.eye(len(hessian), device=w.device))
    # Row i of this factor says how the columns after i best absorb an error in column i.
    spread = torch.linalg.cholesky((inverse + inverse.T) / 2, upper=True).float()
    spread = spread / spread.diagonal()[:, None]
    for start in range(0, w.shape[1], GROUP):
        stop = min(start + GROUP, w.shape[1])
        to_grid, errors = fit_grid(w[:, start:stop]), torch.empty_like(w[:, start:stop])
        for i in range(start, stop):
            rounded = to_grid(w[:, i : i + 1])
            errors[:, i - start, None] = error = w[:, i : i + 1] - rounded
            w[:, i : i + 1] = rounded
            w[:, i + 1 : stop].addmm_(error, spread[i : i + 1, i + 1 : stop], alpha=-1)
        w[:, stop:].addmm_(errors, spread[start:stop, stop:], alpha=-1)  # the rest, in one matmul
    return w


def quantize_layer(layer):
    """Use GPTQ where an expert saw enough rows, and plain rounding for a starved expert."""
    for projection, weights in layer.weights.items():
        for expert, weight in enumerate(weights):
            starved, hessian = expert in layer.starved, layer.hessians[projection][expert]
            weight.copy_(round_to_nearest(weight) if starved else gptq(weight, hessian))


def load(name, text):
    if name:
        model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
        return model, AutoTokenizer.from_pretrained(name)(text, verbose=False).input_ids
    sizes = {"hidden_size": 64, "intermediate_size": 32, "num_attention_heads": 2}
    config = GraniteMoeConfig(vocab_size=256, num_hidden_layers=2, **sizes)
    return AutoModelForCausalLM.from_config(config).eval(), list(text.encode())


@torch.no_grad()
def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("model", nargs="?", help="a hub name or a folder")
    parser.add_argument("--routing", default="native", help="native, bypass, all, or a number")
    parser.add_argument("--layers", type=int, help="quantise only the first few")
    parser.add_argument("--sequences", type=int, default=8, help="of 256 tokens, to calibrate on")
    parser.add_argument("--save", metavar="FOLDER", help="write the quantised model here")
    args = parser.parse_args()
    if args.save and (Path(args.save).is_file() or any(Path(args.save).glob("*"))):
        parser.error(f"--save must be a new or empty folder, so that no model is lost: {args.save}")

    torch.manual_seed(0)
    model, tokens = load(args.model, "\n".join(pydoc_data.topics.topics.values()))
    sequences = torch.tensor(tokens[: len(tokens) // 256 * 256]).view(-1, 1, 256)
    held_out, batches = sequences[-1], list(sequences[:-1][: args.sequences])
    routing = int(args.routing) if args.routing.isdigit() else args.routing
    with record_routing(model) as trace:
        before = model(held_out).logits
    names = list(trace.expert_ids)[: args.layers]

    def finish(layer):
        quantize_layer(layer)
        print(f"{layer.name}: {layer.rows.min()} to {layer.rows.max()} rows an expert;", end=" ")
        print(f"starved: {layer.starved or 'none'}")

    calibrate(model, batches, finish, routing=routing, layers=names)
    error = (model(held_out).logits - before).norm() / before.norm()
    print(f"relative error of the held-out logits: {error:.4f}")
    if args.save:
        model.save_pretrained(args.save)
        if args.model:
            AutoTokenizer.from_pretrained(args.model).save_pretrained(args.save)


if __name__ == "__main__":
    main()
