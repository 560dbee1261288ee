"""A reader of the chapters on kernels meets no helper, constant or table that is not explained."""

import ast
import builtins
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

CHAPTERS = Path(__file__).parents[1] / "docs" / "moe"
KERNEL_CHAPTERS = [
    "fused-multiply",
    "grouped-matmul",
    "fused-experts",
    "fused-backward",
    "launch-overhead",
]
LISTING = r"\{literalinclude\} (\S+)\n:pyobject: (\w+)|:load: (\S+)"


def listings(page):
    for path, name, whole_file in re.findall(LISTING, page):
        module = ast.parse((CHAPTERS / (path or whole_file)).read_text(encoding="utf-8"))
        yield from (
            n for n in module.body if isinstance(n, ast.FunctionDef) and name in ("", n.name)
        )


def needs_explaining(function):
    """What it calls, the constants that it is given, and the fields that it reads of a layout."""
    nodes = list(ast.walk(function))
    names = [node for node in nodes if isinstance(node, ast.Name)]
    constants = {n.id for n in names if n.id.isupper() and len(n.id) > 1}  # T, D, ... are sizes
    constants -= {n.id for n in names if isinstance(n.ctx, ast.Store)}
    calls = {getattr(n.func, "id", None) for n in nodes if isinstance(n, ast.Call)}
    fields = set(re.findall(r"\blayout\.(\w+)", ast.unparse(function)))
    return (constants | calls | fields) - {None, *dir(builtins)}


def unexplained(page):
    functions = list(listings(page))
    assert functions
    prose = re.sub(r"^```.*?^```$", "", page, flags=re.MULTILINE | re.DOTALL)
    named = set(re.findall(r"\w+", " ".join(re.findall(r"`([^`]+)`", prose))))
    return set().union(*map(needs_explaining, functions)) - named - {f.name for f in functions}


@pytest.mark.parametrize("name", KERNEL_CHAPTERS)
def test_every_name_in_a_listing_is_shown_or_explained(name):
    assert not unexplained((CHAPTERS / f"{name}.md").read_text(encoding="utf-8"))


@pytest.mark.parametrize("name", ["split_columns", "FLATTEN", "row_of_slot"])
def test_a_name_that_the_prose_lacks_is_found(name):
    page = (CHAPTERS / "fused-experts.md").read_text(encoding="utf-8")
    assert unexplained(page.replace(name, "it")) == {name}


def test_the_first_cell_says_to_restart_if_an_optimiser_has_imported_triton():
    pytest.importorskip("triton")
    pages = [(CHAPTERS / f"{name}.md").read_text(encoding="utf-8") for name in KERNEL_CHAPTERS]
    (cell,) = {re.search(r"```\{code-cell\}\n(.*?)```", page, re.DOTALL)[1] for page in pages}
    earlier = "import torch; torch.optim.AdamW(torch.nn.Linear(1, 1).parameters())\n"
    env = os.environ | {"CUDA_VISIBLE_DEVICES": ""}
    env.pop("TRITON_INTERPRET", None)
    command = [sys.executable, "-c", earlier + cell]
    done = subprocess.run(command, env=env, capture_output=True, text=True)
    assert "Restart Python" in done.stderr.splitlines()[-1]
