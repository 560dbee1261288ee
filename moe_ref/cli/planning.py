"""``moe-ref plan``: the cost model, from a config."""

import argparse
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

from rich.console import Console
from rich.table import Table

from moe_ref import cost
from moe_ref._io import open_model
from moe_ref.cli.common import choose_ranks, printable
from moe_ref.cli.one_card import lora_run
from moe_ref.config import Activation
from moe_ref.presets.models import MODELS
from moe_ref.presets.outline import Outline, outline
from moe_ref.presets.quantization import (
    BYTES_PER_WEIGHT,
    Settings,
    read_settings,
    stated_block,
    stated_format,
)

_BYTES = {"float8": 1, "bfloat16": 2, "float16": 2, "float32": 4}
_ADAM_BYTES = 12  # the cost model's default
_RANK = 4


def run(args: argparse.Namespace) -> dict[str, Any]:
    if args.model in MODELS and not Path(args.model).exists():
        values, settings = MODELS[args.model], {}
    else:
        values, locate = open_model(args.model)
        settings = read_settings(values, locate)
    model = outline(values)
    config, layers = model.config, model.moe_layers
    ranks = choose_ranks(args.ep, {config.num_experts})
    batches = sorted({1, 16, 256, ranks * args.tokens})
    step = {"ranks": ranks, "tokens": args.tokens, "training": args.training}
    step["bytes_per_value"] = _BYTES[args.dtype]
    plan: dict[str, Any] = {
        "format_version": 1,
        "model_type": model.model_type,
        "known_family": model.known_family,
        "layers": model.all_layers,
        "moe_layers": layers,
        "unread_keys": model.unread_keys,
        "hidden_size": model.hidden_size,
        "latent_size": model.latent_size,
        "expert_size": config.expert_size,
        "num_experts": config.num_experts,
        "top_k": config.top_k,
        "shared_expert_size": config.shared_expert_size,
        "gated": Activation.of(config.activation).gated,
        "ep": ranks,
        "tokens_per_rank": args.tokens,
        "dtype": args.dtype,
        "training": args.training,
        "parameters": asdict(cost.count_parameters(config, layers)),
        "flops_per_token": cost.flops_per_token(config, layers, training=args.training),
        "memory_bytes_per_rank": asdict(cost.memory_per_rank(config, layers, **step)),
        "wire_bytes_per_rank": asdict(cost.wire_bytes(config, layers, **step)),
        "ranks_per_token": cost.ranks_per_token(config, ranks),
        "experts_touched": {str(n): cost.experts_touched(config, n) for n in batches},
    }
    if plan["latent_size"]:
        _add_full_width_parts(plan, model)
    _count_as_stored(plan, model, settings, args)
    if args.lora or args.card:
        rank, each = args.lora or _RANK, plan["bytes_per_expert_weight"]
        tokens = {"tokens": args.tokens, "length": min(args.length or args.tokens, args.tokens)}
        plan["lora"] = lora_run(values, model, each, _BYTES[args.dtype], rank, args.card, **tokens)
    return plan


def _count_as_stored(
    plan: dict[str, Any], model: Outline, settings: Settings, args: argparse.Namespace
) -> None:
    """The routed experts take the bytes of their format, unless they are trained in full."""
    try:
        format = stated_format(settings)
    except ValueError:
        if args.lora or args.card:
            raise
        format = None
    if settings and not format and not args.quantize:
        plan["unread_keys"] = sorted([*plan["unread_keys"], "quantization_config"])
    if args.quantize and format not in (None, args.quantize):
        raise ValueError(f"--quantize must be {format}, as the model is, got {args.quantize}")
    format, wide = format or args.quantize, _BYTES[args.dtype]
    each = BYTES_PER_WEIGHT[format] if format else wide
    if format == "int4":
        each = 1 / 2 + 2 / stated_block(settings, format, model.config.expert_size)[1]
    plan.update(expert_format=format, bytes_per_expert_weight=each)
    if not args.training:
        unbiased = cost.count_parameters(replace(model.config, linear_bias=False), model.moe_layers)
        for part in ("weights", "total"):
            plan["memory_bytes_per_rank"][part] += round(
                (each - wide) * unbiased.routed / plan["ep"]
            )


def _add_full_width_parts(plan: dict[str, Any], model: Outline) -> None:
    """Only the routed experts are narrow. Widen the rest, and add the projections in and out."""
    parameters, layers = plan["parameters"], model.moe_layers
    wide = cost.count_parameters(replace(model.config, hidden_size=model.hidden_size), layers)
    latent = 2 * layers * model.hidden_size * model.config.hidden_size
    added = wide.router + wide.shared + latent - parameters["router"] - parameters["shared"]
    totals = {key: parameters.pop(key) + added for key in ("total", "active")}
    parameters.update(router=wide.router, shared=wide.shared, latent=latent, **totals)

    # Every token uses the added weights, and every rank holds them.
    plan["flops_per_token"] += added * (6 if plan["training"] else 2)
    size = _BYTES[plan["dtype"]]
    state = {"gradients": size, "optimizer": _ADAM_BYTES} if plan["training"] else {}
    for part, each in {"weights": size, **state}.items():
        plan["memory_bytes_per_rank"][part] += added * each
        plan["memory_bytes_per_rank"]["total"] += added * each


def show(plan: dict[str, Any], console: Console) -> None:
    console.print(
        printable(
            "{model_type}: {moe_layers} of {layers} layers are MoE; D={hidden_size}, "
            "F={expert_size}, E={num_experts}, K={top_k}".format(**plan)
        )
    )
    if plan["latent_size"]:
        console.print(f"The routed experts work in a latent space of width {plan['latent_size']}.")
    mode = "training" if plan["training"] else "inference"
    console.print(
        f"EP={plan['ep']}, {plan['tokens_per_rank']} tokens a rank, {plan['dtype']}, {mode}"
    )
    sections = {
        "parameters": {key: _short(n) for key, n in plan["parameters"].items()},
        "compute": {"a token": _short(plan["flops_per_token"], "FLOP")},
        "memory, each rank": _bytes(plan["memory_bytes_per_rank"]),
        "sent, each rank and step": _bytes(plan["wire_bytes_per_rank"]),
        "ranks reached": {"by a token": f"{plan['ranks_per_token']:.2f}"},
        "experts read in a layer": {
            f"decoding {n}": f"{count:.1f}" for n, count in plan["experts_touched"].items()
        },
    }
    if lora := plan.get("lora"):
        sections[f"LoRA of rank {lora['rank']}, one card"] = _bytes(lora["bytes"])
    table = Table("", "", "", show_header=False)
    table.columns[2].justify = "right"
    for title, rows in sections.items():
        for number, row in enumerate(rows.items()):
            table.add_row("" if number else title, *row)
        table.add_section()
    console.print(table)
    console.print("MoE layers only, without attention or embeddings; even routing.")
    if plan["expert_format"] and not plan["training"]:
        each = plan["bytes_per_expert_weight"]
        console.print(
            f"The routed experts are {plan['expert_format']}: {8 * each:.3g} bits a weight."
        )
    if lora:
        _show_verdict(lora, console)
    if not plan["known_family"]:
        kind = "gated" if plan["gated"] else "ungated"
        console.print(
            f"This family has no preset. Read from common keys, as above: {kind} experts, "
            f"and a shared expert of width {plan['shared_expert_size']}."
        )
    if unread := ", ".join(plan["unread_keys"]):
        console.print(printable(f"Warning: these keys may matter, and were not used: {unread}"))


def _show_verdict(lora: dict[str, Any], console: Console) -> None:
    needed = f"LoRA on the whole model needs about {lora['bytes']['total'] / 2**30:.1f} GiB"
    if lora["card_gib"] is not None:
        needed += (
            f", so it {'fits' if lora['fits'] else 'does not fit'} in {lora['card_gib']:g} GiB"
        )
    console.print(f"{needed}.")


def _bytes(parts: dict[str, int]) -> dict[str, str]:
    shown = {key: n for key, n in parts.items() if key == "total" or (n and key != "busiest")}
    return {key: _short(n, "B") for key, n in shown.items()}


def _short(value: float, unit: str = "") -> str:
    prefixes = ("", "k", "M", "G", "T", "P") if unit else ("", "thousand", "million", "billion")
    power = min(len(prefixes) - 1, (len(str(int(value))) - 1) // 3)
    return f"{value / 1000**power:.4g} {prefixes[power]}{unit}".strip()
