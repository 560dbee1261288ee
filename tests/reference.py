"""The reference's entries, as the site prints them: a docstring, then the body of its directive."""

import ast
import code
import dataclasses
import doctest
import inspect
import os
import re
import socket
import subprocess
import sys
import tempfile
import textwrap
from pathlib import Path

import matplotlib.pyplot as plt
import pytest
import torch
from sphinx.ext.napoleon import Config, GoogleDocstring

PAGES = sorted((Path(__file__).parents[1] / "docs/api").glob("*.md"))
DIRECTIVE = re.compile(
    r"^\.\. auto(?:function|class|method|exception|module):: (\S+)\n((?: .*\n|\n)*)", re.M
)
SHAPE = re.compile(r"``\[|shape|scalar")
READ_AT_START_UP = re.compile("jax_num_cpu_devices|TRITON_INTERPRET")


def bodies(pages=PAGES):
    """The full name of each entry, and what its page adds to the docstring."""
    found = DIRECTIVE.findall("".join(page.read_text(encoding="utf-8") for page in pages))
    return {name: textwrap.dedent(body) for name, body in found}


def faults(name, value, entries):
    """What the entry fails to answer."""
    doc = GoogleDocstring(inspect.getdoc(value) or "", Config(napoleon_use_ivar=True))
    text = f"{doc}\n\n{entries[name]}"
    if ">>>" in str(doc):
        yield "the example belongs on the page, not in the docstring"
    if inspect.isclass(value):
        yield from _missing_methods(name, value, entries)
    if inspect.ismodule(value) or (inspect.isclass(value) and issubclass(value, BaseException)):
        return
    signature = inspect.signature(value)
    arguments = {n: p for n, p in signature.parameters.items() if n != "self" and n[0] != "_"}
    described = _fields(text, "param")
    if _is_record(value) and not described:  # a result, which is read and not built
        members = re.findall(r"\w+", _fields(text, "members").get("", ""))
        for field in sorted(arguments.keys() - {*_fields(text, "ivar"), *members}):
            yield f"the field {field} is not described"
        return

    for argument in sorted(described.keys() - arguments.keys()):
        yield f"{argument} is no argument"
    for argument, parameter in arguments.items():
        if not described.get(argument):
            yield f"the argument {argument} is not described"
        elif _is_array(parameter.annotation) and not SHAPE.search(described[argument]):
            yield f"the argument {argument} has no shape"
    if not inspect.isclass(value) and signature.return_annotation not in (None, "None"):
        if not (result := _fields(text, "returns").get("")):
            yield "the result is not described"
        elif _is_array(signature.return_annotation) and not SHAPE.search(result):
            yield "the result has no shape"
    yield from _missing_errors(value, _fields(text, "raises"))
    yield from _missing_example(name, entries)


def _fields(text, kind):
    """``:param x: words`` as ``{"x": "words"}``."""
    found = re.findall(rf"^:{kind} ?([^:\n]*):(.*(?:\n +\S.*)*)", text, re.M)
    return {key.lstrip("\\*"): words.strip() for key, words in found}


def _is_record(value):
    return dataclasses.is_dataclass(value) or hasattr(value, "_fields")


def _is_array(annotation):
    return re.search(
        r"\b(Tensor|Array(Like)?)\b", re.sub(r"(Callable|Mapping|dict)\[.*", "", str(annotation))
    )


def _missing_methods(name, kind, entries):
    inherited = {member for base in kind.__bases__ for member in dir(base)} - {"forward"}
    for member in sorted(vars(kind).keys() - inherited):
        value = getattr(kind, member)
        is_method = inspect.isfunction(value) or inspect.ismethod(value)
        if is_method and member[0] != "_" and f"{name}.{member}" not in entries:
            yield f"the method {member} needs an automethod entry"


def _missing_errors(value, listed):
    """This sees what the function raises itself, and that it calls a check."""
    if inspect.isclass(value):
        value = getattr(value, "__post_init__", None if _is_record(value) else value.__init__)
    if not (inspect.isfunction(value) or inspect.ismethod(value)):
        return
    nodes = list(ast.walk(ast.parse(textwrap.dedent(inspect.getsource(value)))))
    calls = [node.exc for node in nodes if isinstance(node, ast.Raise)]
    raised = {ast.unparse(call.func) for call in calls if isinstance(call, ast.Call)}
    for error in sorted(raised - {error.rpartition(".")[2] for error in listed}):
        if error[0].isupper():
            yield f"{error} is raised and not listed"
    called = [ast.unparse(node.func) for node in nodes if isinstance(node, ast.Call)]
    if not listed and any(re.search(r"\b_?check_", each) for each in called):
        yield "the arguments are checked, and no error is listed"


def _missing_example(name, entries):
    """The example is the entry's own, its class's, or one that it points to."""
    owner, _, short = name.rpartition(".")
    pointed = re.findall(r"example of\s+:\w+:`~?([\w.]+)`", entries[name])
    texts = [entries.get(each, "") for each in (name, owner, *pointed)]
    use = r"\b(model|layer)\(" if short == "forward" else rf"\b{short}[(,)]"
    for steps in map(doctest.DocTestParser().get_examples, texts):
        calls = [step.source for step in steps if not step.source.startswith(("from", "import"))]
        if re.search(use, "".join(calls)) and any(step.want for step in steps):
            return
    yield "no example calls it and shows a result"


def can_be_pasted(text):
    """The prompt, unlike doctest, needs a bare ``...`` line to end an indented block."""
    errors, console = [], code.InteractiveConsole()
    console.runcode = lambda compiled: None
    console.showsyntaxerror = lambda *_, **__: errors.append(True)
    unfinished = [console.push(line) for line in re.findall(r"^(?:>>>|\.\.\.) ?(.*)", text, re.M)]
    return not errors and not unfinished[-1]


def run_example(text, *options):
    """Run an example with no names, files, seed or network, and return what went wrong.

    ``options`` are the names of doctest's option flags.
    """
    if not can_be_pasted(text) or "+SKIP" in text:
        return "end each indented block with a line of `...`, and skip nothing"
    with tempfile.TemporaryDirectory() as folder, pytest.MonkeyPatch.context() as patch:
        patch.chdir(folder)
        patch.setattr(socket, "getaddrinfo", _no_network)
        patch.delenv("SEED_SHIFT", raising=False)  # an example prints what its own seed gives
        run = _run_in_new_process if READ_AT_START_UP.search(text) else _run_in_this_process
        return run(text, options)


def _no_network(host, *_, **__):
    raise OSError(f"an example needs no network, and this one asked for {host}")


def _run_in_new_process(text, options):
    Path("example.txt").write_text(text, encoding="utf-8")
    env = os.environ | {"JAX_PLATFORMS": "cpu", "TRITON_INTERPRET": "0"}
    command = [sys.executable, "-m", "doctest", *(f"-o{name}" for name in options), "example.txt"]
    done = subprocess.run(command, env=env, capture_output=True, text=True)
    return done.stdout + done.stderr if done.returncode else ""


def _run_in_this_process(text, options):
    report, flags = [], sum(getattr(doctest, name) for name in options)
    example = doctest.DocTestParser().get_doctest(text, {"__name__": "__main__"}, "", None, 0)
    torch.manual_seed(271828)  # not the 0 of other tests, which an example could lean on
    with plt.rc_context():
        doctest.DocTestRunner(verbose=False, optionflags=flags).run(example, out=report.append)
    plt.close("all")
    return "".join(report)
