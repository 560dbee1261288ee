"""``moe-ref inspect``: where a model sends the tokens of a text."""

import argparse
import itertools
import math
import os
import sys
from collections import defaultdict
from collections.abc import Iterator
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import torch
from rich.console import Console
from rich.progress import MofNCompleteColumn, Progress
from rich.table import Table
from torch import Tensor

from moe_ref._io import import_extra, stream_text, write_whole
from moe_ref.cli.common import choose_ranks, printable
from moe_ref.cli.report import findings, render
from moe_ref.cli.text import load_tokenizer, start_tokens, stream_tokens
from moe_ref.control.calibration import default_min_rows
from moe_ref.control.layers import LayerRun, RoutedLayer, find_layers
from moe_ref.hf import use_backend
from moe_ref.hf.checkpoint.whole_model import Loader
from moe_ref.routing import count_load, load_stats

SHOWN_TOKENS = 8192  # the report colours this many; the counts cover all
HOT = 2  # times an even share
FAIR_SAMPLE = 30  # tokens in an even share; chance then moves a count by under a fifth


def run(args: argparse.Namespace) -> dict[str, Any]:
    # What can fail in a moment comes first; the weights may take minutes.
    report, device = _report_path(args), _device(args.device)
    pieces = stream_text(args.text, args.encoding, "name its encoding, as in --encoding cp1252")
    if not (start := next(pieces, "")):
        raise ValueError(f"{args.text} must hold some text, got an empty file")
    logging = import_extra("transformers").logging
    logging.set_verbosity_error()
    if not sys.stderr.isatty():
        logging.disable_progress_bar()
    loader = Loader(args.model)
    ranks = choose_ranks(args.ep, {layer.num_experts for layer in find_layers(loader.skeleton())})
    tokenizer = load_tokenizer(loader.name, loader.config)
    ids, words, truncated = _take(stream_tokens(itertools.chain([start], pieces), tokenizer), args)

    dtype = None if args.dtype == "auto" else getattr(torch, args.dtype)
    model = use_backend(loader.model(None, dtype, device))
    loads, choices = _count(model, ids, start_tokens(tokenizer), args.window)
    even_share = min(ids_TK.shape[1] / len(loads[name]) for name, ids_TK in choices.items())
    min_rows = default_min_rows(len(ids))
    result = {
        "format_version": 1,
        "model": args.model,
        "text": args.text,
        "tokens": len(ids),
        "truncated": truncated,
        "tokens_to_judge": math.ceil(FAIR_SAMPLE / even_share),
        "ep": ranks,
        "hot_from": HOT,
        "starved_below": min_rows,
        "report": str(report),
        "layers": [_summary(name, load, ranks, min_rows) for name, load in loads.items()],
    }
    page = render(result, words, [ids_TK.tolist() for ids_TK in choices.values()])
    write_whole(report, page.encode("utf-8", errors="replace"))
    return result


def _report_path(args: argparse.Namespace) -> Path:
    path = Path(args.out).expanduser()
    if path.is_dir() or not path.parent.is_dir():
        raise ValueError(f"--out must be a file in a folder that exists, got {args.out}")
    if path.exists() and path.samefile(args.text):
        raise ValueError(f"--out must not be the text itself, got {args.out}")
    is_device = path.exists() and not path.is_file()
    if not os.access(path if is_device else path.resolve().parent, os.W_OK):
        raise ValueError(f"--out must be in a folder that can be written, got {args.out}")
    return path


def _device(name: str | None) -> torch.device:
    try:
        return torch.empty(
            0, device=name or ("cuda" if torch.cuda.is_available() else "cpu")
        ).device
    except (RuntimeError, AssertionError) as error:
        raise ValueError(f"--device must be one that PyTorch has, got {name}: {error}") from error


def _take(
    tokens: Iterator[tuple[int, str]], args: argparse.Namespace
) -> tuple[Tensor, list[str], bool]:
    """Read up to the limit. Return the ids, the first tokens' text, and whether more follows."""
    ids: list[int] = []
    words: list[str] = []
    for token, word in itertools.islice(tokens, args.max_tokens):
        ids.append(token)
        if len(words) < SHOWN_TOKENS:
            words.append(word)
    if not ids:
        raise ValueError(f"{args.text} must hold some text, got no tokens")
    return torch.tensor(ids), words, next(tokens, None) is not None


@torch.inference_mode()
def _count(
    model: Any, ids: Tensor, start: list[int], window: int
) -> tuple[dict[str, Tensor], dict[str, Tensor]]:
    """Each layer's load, and the ``[T, K]`` experts of the first tokens, heaviest first."""
    if (highest := int(ids.max())) >= (rows := len(model.get_input_embeddings().weight)):
        raise ValueError(f"the tokenizer must fit the model's {rows} tokens, got the id {highest}")
    loads: dict[str, Tensor] = {}
    choices: dict[str, list[Tensor]] = defaultdict(list)
    latest: dict[str, Tensor] = {}

    def note(layer: RoutedLayer, run: LayerRun) -> None:
        chosen, weights = run.chosen_TK[len(start) :], run.weights_TK[len(start) :]
        if not weights.isfinite().all():  # top-k of NaN still gives ids, which mean nothing
            raise ValueError(
                f"the routing weights of {layer.name} must be finite, got NaN or infinity in "
                f"{model.dtype}; try --dtype float32"
            )
        loads[layer.name] = loads.get(layer.name, 0) + count_load(chosen, layer.num_experts).cpu()
        latest[layer.name] = chosen.gather(1, weights.argsort(dim=1, descending=True, stable=True))

    console = Console(stderr=True)
    columns = (*Progress.get_default_columns(), MofNCompleteColumn())
    with ExitStack() as stack:
        bar = stack.enter_context(
            Progress(*columns, console=console, disable=not console.is_terminal)
        )
        task = bar.add_task("Routing tokens", total=len(ids))
        for layer in find_layers(model):
            stack.enter_context(layer.watched(note))
        for number, chunk in enumerate(ids.split(window)):
            inputs = torch.cat([chunk.new_tensor(start), chunk])[None].to(model.device)
            model.base_model(input_ids=inputs, use_cache=False)  # the head is not needed
            if number * window < SHOWN_TOKENS:
                for name, ids_TK in latest.items():
                    choices[name].append(ids_TK.cpu())
            bar.advance(task, len(chunk))
    return loads, {name: torch.cat(parts)[:SHOWN_TOKENS] for name, parts in choices.items()}


def _summary(name: str, load: Tensor, ranks: int, min_rows: int) -> dict[str, Any]:
    stats, rank_load = load_stats(load), load.view(ranks, -1).sum(dim=1)
    busiest_first = load.argsort(descending=True, stable=True).tolist()
    return {
        "name": name,
        "load": load.tolist(),
        "max_over_mean": stats.max_over_mean,
        "entropy": stats.entropy,
        "hot": [e for e in busiest_first if load[e] * len(load) >= HOT * load.sum() > 0],
        "idle": (load == 0).nonzero().flatten().tolist(),
        "starved": (load < min_rows).nonzero().flatten().tolist(),
        "rank_load": rank_load.tolist(),
        "rank_max_over_mean": load_stats(rank_load).max_over_mean,
    }


def show(result: dict[str, Any], console: Console) -> None:
    cut = " (stopped at --max-tokens; the text goes on)" if result["truncated"] else ""
    console.print(printable(f"{result['model']}: {result['tokens']} tokens{cut}"), soft_wrap=True)
    table = Table(box=None, pad_edge=False)
    table.add_column("layer", overflow="fold")
    for title in ("fewest", "most", "most /\nmean", f"busiest of\n{result['ep']} ranks"):
        table.add_column(title, justify="right")
    table.add_column("starved")
    for layer in result["layers"]:
        starved = " ".join(map(str, layer["starved"][:4])) or "-"
        if len(layer["starved"]) > 4:
            starved += f" +{len(layer['starved']) - 4}"
        counts = (str(pick(layer["load"])) for pick in (min, max))
        ratios = (f"{layer[key]:.2f}x" for key in ("max_over_mean", "rank_max_over_mean"))
        table.add_row(layer["name"], *counts, *ratios, starved)
    console.print(table)
    for sentence in findings(result):
        console.print(printable(sentence))
    console.print(printable(f"Report: {result['report']}"), soft_wrap=True)
