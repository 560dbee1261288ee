"""Each entry of the reference answers, and its example runs when pasted."""

import pkgutil

import pytest
from torch import Tensor

from moe_ref._checks import check_int
from tests.reference import bodies, faults, run_example

ENTRIES = bodies()
EXAMPLES = {name: body for name, body in ENTRIES.items() if ">>>" in body}


@pytest.mark.parametrize("name", ENTRIES)
def test_the_entry_answers(name):
    found = list(faults(name, pkgutil.resolve_name(name), ENTRIES))
    assert not found, "\n".join(found)


@pytest.mark.parametrize("name", EXAMPLES)
def test_the_example_runs_when_pasted(name):
    if report := run_example(EXAMPLES[name]):
        pytest.fail(report, pytrace=False)


@pytest.mark.parametrize(
    ("text", "report"),
    [
        (">>> 1 + 1\n3", "Expected"),
        (">>> torch.ones(())\ntensor(1.)", "NameError"),
        (">>> import torch\n>>> torch.rand(())\ntensor(0.4963)", "Expected"),  # as seed 0 gives
        (">>> open('README.md').close()", "FileNotFoundError"),
        (">>> if True:\n...     x = 1\n>>> x\n1", "indented block"),
        (">>> 1  # doctest: +SKIP\n2", "skip nothing"),
        (">>> 'TRITON_INTERPRET'\n1", "Expected"),
        (
            ">>> import socket\n>>> with socket.create_server(('127.0.0.1', 0)) as own:\n"
            "...     socket.create_connection(own.getsockname()).close()\n...",
            "no network",
        ),
    ],
)
def test_an_example_that_a_reader_could_not_run_is_found(text, report):
    assert report in run_example(text)


def repeat(x: Tensor, times: int) -> Tensor:
    """Repeat a vector.

    Args:
        times: N.
    """
    check_int("times", times, minimum=1)
    if x.ndim != 1:
        raise ValueError("x must be a vector")
    return x.repeat(times)


WHOLE = """\
:param x: ``[T]``.
:returns: ``[N * T]``.
:raises ValueError: For a matrix.

>>> from somewhere import repeat, torch
>>> repeat(torch.ones(1), 2)
tensor([1., 1.])
"""


@pytest.mark.parametrize(
    ("old", "new", "fault"),
    [
        (":param x: ``[T]``.", "", "x is not described"),
        (":param x: ``[T]``.", ":param x: A vector.", "x has no shape"),
        (":returns:", ":param y: Gone.\n:returns:", "y is no argument"),
        (":returns: ``[N * T]``.", "", "result is not described"),
        ("``[N * T]``", "More", "result has no shape"),
        (":raises ValueError:", ":raises KeyError:", "ValueError is raised"),
        (":raises ValueError: For a matrix.", "", "no error is listed"),
        (">>> repeat(", ">>> max(", "no example"),
        ("tensor([1., 1.])", "", "no example"),
    ],
)
def test_what_an_entry_lacks_is_found(old, new, fault):
    assert not list(faults("repeat", repeat, {"repeat": WHOLE}))
    assert fault in "\n".join(faults("repeat", repeat, {"repeat": WHOLE.replace(old, new)}))


def test_a_method_or_a_field_that_the_reference_lacks_is_found():
    name = "moe_ref.quantize.BlockScaled"
    assert list(faults(name, pkgutil.resolve_name(name), {name: ":members: values, scales"})) == [
        "the method dequantize needs an automethod entry",
        "the field block_size is not described",
    ]
