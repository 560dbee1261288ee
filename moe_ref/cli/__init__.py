"""The ``moe-ref`` command."""

import importlib
import io
import json
import sys
from collections.abc import Sequence

from rich.console import Console

from moe_ref.cli.arguments import make_parser

__all__ = ["main"]


def main(argv: Sequence[str] | None = None) -> int:
    """Run the command, and return its exit status. A failure is one line on standard error."""
    args = make_parser().parse_args(argv)
    if isinstance(sys.stdout, io.TextIOWrapper):  # A user's text may not fit the output's encoding.
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        # Imported late, so that `plan` and `--help` do not wait for PyTorch.
        command = importlib.import_module(f"moe_ref.cli.{args.module}")
        result = command.run(args)
        if result is None:  # the command has printed its output as it went
            return 0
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
