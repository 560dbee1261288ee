"""The ``moe-ref`` command."""

import argparse
import importlib
import json
import sys
from collections.abc import Callable, Sequence

from rich.console import Console

from moe_ref import __version__
from moe_ref.presets import MODEL_CONFIGS
from moe_ref.presets.quantization import BYTES_PER_WEIGHT

__all__ = ["main"]

MAX_TOKENS = 10_000_000


def main(argv: Sequence[str] | None = None) -> int:
    """Run the command, and return its exit status. A failure is one line on standard error."""
    args = _parser().parse_args(argv)
    try:
        # Imported late, so that `plan` and `--help` do not wait for PyTorch.
        command = importlib.import_module(f"moe_ref.cli.{args.module}")
        result = command.run(args)
        if args.json:
            print(json.dumps(result, indent=2))
        else:
            command.show(result, Console(markup=False, emoji=False, highlight=False))
    except KeyboardInterrupt:
        return 130
    except Exception as error:  # other libraries' loaders raise errors of any type
        if args.traceback:
            raise
        print(f"moe-ref: error: {_one_line(error)}", file=sys.stderr)
        return 1
    return 0


def _one_line(error: Exception) -> str:
    text = str(error)
    if isinstance(error, OSError) and error.filename:
        text = f"{error.filename}: {error.strerror}"
    elif not isinstance(error, ValueError | TypeError | OSError | ImportError):
        text = f"{type(error).__name__}: {text}"
    text = " ".join("".join(c if c.isprintable() else " " for c in text).split())
    return text if len(text) <= 500 else text[:497] + "..."


def _count(most: int) -> Callable[[str], int]:
    def count(text: str) -> int:
        if not 1 <= int(text) <= most:
            raise argparse.ArgumentTypeError(f"must be from 1 to {most}, got {text}")
        return int(text)

    return count


def _gib(text: str) -> float:
    if not 0 < float(text) < 2**20:
        raise argparse.ArgumentTypeError(f"must be a GPU's memory in GiB, got {text}")
    return float(text)


def _parser() -> argparse.ArgumentParser:
    common = argparse.ArgumentParser(add_help=False)
    common.add_argument(
        "--ep",
        type=_count(2**14),
        metavar="RANKS",
        help="the number of expert-parallel ranks (GPUs) that share the experts (default: the "
        "largest number up to 8 that divides the number of experts; 1 for a LoRA estimate)",
    )
    common.add_argument("--json", action="store_true", help="print JSON instead of tables")
    common.add_argument(
        "--traceback",
        action="store_true",
        help="if the command fails, print the full Python traceback",
    )

    parser = argparse.ArgumentParser(
        prog="moe-ref",
        description="Inspect the routing of Mixture-of-Experts (MoE) models, and estimate their "
        "memory and compute.",
    )
    parser.add_argument("--version", action="version", version=f"moe-ref {__version__}")
    commands = parser.add_subparsers(title="commands", required=True, metavar="{inspect,plan}")

    about = "run a text through a model, and report how many tokens each expert receives"
    inspect = commands.add_parser("inspect", parents=[common], help=about, description=about)
    inspect.set_defaults(module="inspection")
    add = inspect.add_argument
    add(
        "model",
        metavar="MODEL",
        help="a model or a PEFT adapter: its name on the Hugging Face Hub, or its folder",
    )
    add("--text", required=True, metavar="FILE", help="the text file to run through the model")
    add("--encoding", help="the text's encoding, such as cp1252 or utf-16 (default: utf-8)")
    add(
        "--out",
        default="moe-report.html",
        metavar="FILE",
        help="where to write the HTML report (default: %(default)s)",
    )
    add(
        "--max-tokens",
        type=_count(MAX_TOKENS),
        default=8192,
        metavar="N",
        help=f"read at most this many tokens (default: %(default)s; at most {MAX_TOKENS})",
    )
    add(
        "--window",
        type=_count(2**17),
        default=512,
        metavar="N",
        help="the number of tokens in each forward pass; no context carries over between passes "
        "(default: %(default)s)",
    )
    add("--device", help="the PyTorch device to run on (default: cuda if available, otherwise cpu)")
    add(
        "--dtype",
        choices=("auto", "bfloat16", "float16", "float32"),
        default="auto",
        help="the dtype of the weights (default: the checkpoint's)",
    )

    about = (
        "estimate the parameters, FLOPs, memory and communication of a model's MoE layers from "
        "its config.json, without loading weights"
    )
    plan = commands.add_parser("plan", parents=[common], help=about, description=about)
    plan.set_defaults(module="planning")
    add = plan.add_argument
    add(
        "model",
        metavar="CONFIG_OR_MODEL",
        help="a config.json, a folder that holds one, a model's name on the Hugging Face Hub, or "
        f"one of these presets: {', '.join(MODEL_CONFIGS)}",
    )
    add(
        "--tokens",
        type=_count(2**30),
        default=4096,
        metavar="N",
        help="the number of tokens that each rank processes in one step (default: %(default)s)",
    )
    add(
        "--dtype",
        choices=("float8", "bfloat16", "float16", "float32"),
        default="bfloat16",
        help="the dtype of weights and activations (default: %(default)s)",
    )
    add(
        "--training",
        action="store_true",
        help="estimate full training instead of inference: add the backward pass, gradients and "
        "Adam's state",
    )
    add(
        "--quantize",
        choices=list(BYTES_PER_WEIGHT),
        help="assume that the routed experts are quantised to this format (default: the "
        "checkpoint's format)",
    )
    add(
        "--lora",
        type=_count(2**12),
        metavar="RANK",
        help="estimate the memory needed to fine-tune the whole model on one GPU, with LoRA "
        "adapters of this rank",
    )
    add(
        "--card",
        type=_gib,
        metavar="GIB",
        help="say whether LoRA fine-tuning fits on a GPU with this many GiB of memory (the LoRA "
        "rank is 4 unless you pass --lora)",
    )
    add(
        "--length",
        type=_count(2**30),
        metavar="N",
        help="the sequence length for the LoRA estimate (default: the same as --tokens)",
    )
    return parser
