"""Quantise a transformers MoE's experts to 4 bits with GPTQ, one layer at a time.

    python gptq.py ibm-granite/granite-3.1-1b-a400m-instruct --routing bypass --layers 6

The script calibrates on Python's manual. If you give no model, it uses a tiny random model, which
needs no download. Each serving engine has its own bit layout for 4-bit weights, so the script only
rounds the weights to 4-bit values. It keeps them in floating point, and the model gets no smaller.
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
    """Return a function that rounds to 16 evenly spaced values, which span each row's range."""
    low = group.amin(dim=-1, keepdim=True).clamp(max=0)
    step = ((group.amax(dim=-1, keepdim=True).clamp(min=0) - low) / LEVELS).clamp(min=1e-12)
    zero = (-low / step).round()
    return lambda w: (((w / step).round() + zero).clamp(0, LEVELS) - zero) * step


def round_to_nearest(weight):
    groups = weight.float().split(GROUP, dim=-1)
    return torch.cat([fit_grid(group)(group) for group in groups], dim=-1)


def gptq(weight, hessian, damping=0.01):
    """Round `weight` [out, in] column by column, and adjust later columns to offset the error."""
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
    """Quantise each expert with GPTQ, or with plain rounding if it received too few tokens."""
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
    parser.add_argument("model", nargs="?", help="a name on the Hugging Face Hub, or a folder")
    parser.add_argument(
        "--routing",
        default="native",
        help="which tokens an expert is calibrated on: 'native' uses the tokens that are routed to "
        "it, and 'bypass' uses every token without changing the model's output; a number, or "
        "'all', makes the router choose that many experts for each token (default: %(default)s)",
    )
    parser.add_argument(
        "--layers", type=int, metavar="N", help="quantise only the first N layers (default: all)"
    )
    parser.add_argument(
        "--sequences",
        type=int,
        default=8,
        metavar="N",
        help="calibrate on N sequences of 256 tokens (default: %(default)s)",
    )
    parser.add_argument(
        "--save", metavar="FOLDER", help="save the rounded model in this new or empty folder"
    )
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
