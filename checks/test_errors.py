"""The page of error messages, and the search's way from a pasted error to its entry."""

import re
import textwrap
import traceback

import pytest

from checks.conftest import PHONE, ROOT
from checks.test_search import search

ENTRY_FOR = """errors => errors.map(error => {
    show(error);
    return document.querySelector('#search-error a')?.getAttribute('href') ?? null;
})"""


@pytest.fixture(scope="module")
def listed(visit):
    """The text of each entry by its link, with a NUL in place of each value."""
    return visit("errors").evaluate(
        r"""Object.fromEntries([...document.querySelectorAll('.errors dt')].map(term => [
            `errors.html#${term.id}`,
            [...term.childNodes].map(it => it.tagName === 'EM' ? '\0' : it.textContent).join(''),
        ]))"""
    )


def describes(entry, error):
    return re.match(".*".join(map(re.escape, entry.split("\0"))), error, re.DOTALL)


def test_every_error_that_a_chapter_provokes_finds_its_entry(visit, listed):
    outputs = visit("moe/constraints").locator(".cell_output pre").all_text_contents()
    errors = re.findall(r"^\w+Error: .*(?:\n .*)*", "\n".join(outputs), re.MULTILINE)
    links = visit("search").evaluate(ENTRY_FOR, errors)
    missed = {
        error: link
        for error, link in zip(errors, links, strict=True)
        if not (link and describes(listed[link], " ".join(error.split())))
    }
    assert len(errors) > 30 and missed == {}


def test_every_entry_is_found_with_values_filled_in(visit, listed):
    errors = [entry.replace("\0", "(3, 'blocks.7')") for entry in listed.values()]
    links = visit("search").evaluate(ENTRY_FOR, errors)
    assert len(listed) > 200
    assert {own: link for own, link in zip(listed, links, strict=True) if own != link} == {}


def test_a_whole_traceback_leads_to_the_entry_and_on_to_the_guide(visit):
    from moe_ref import MoEConfig, RouterConfig

    with pytest.raises(ValueError) as caught:
        MoEConfig(2048, 768, num_experts=96, top_k=8, router=RouterConfig(num_groups=7))
    *frames, error = traceback.format_exception(caught.value)
    wrapped = f"{error[:30]}\n{error[30:]}"  # a narrow terminal breaks lines inside words
    page = search(visit, "".join([*frames, wrapped]))
    page.set_viewport_size(PHONE)
    page.locator("#search-error a").click()
    assert "num_groups must divide" in page.locator("dt:target").inner_text()
    links = page.locator("dt:target + dd a").evaluate_all("all => all.map(a => a.href)")
    assert "/moe/" in links[0] and links[1].endswith("/api/layer.html#moe_ref.RouterConfig")


def test_another_librarys_error_is_not_claimed(visit):
    errors = [
        "RuntimeError: mat1 and mat2 shapes cannot be multiplied (8x512 and 2048x64)",
        "RuntimeError: Expected all tensors to be on the same device, but got cuda:0 and cpu",
        "ModuleNotFoundError: No module named 'triton'",
        "top_k",
    ]
    assert visit("search").evaluate(ENTRY_FOR, errors) == [None] * len(errors)


def test_a_new_raise_is_listed(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "docs" / "_ext")
    from errors import messages

    source = """
        ADVICE = "use fewer"
        def spread(ranks, layer):
            raise ValueError(f"{layer.name!r} cannot use {ranks * 2} ranks; " + ADVICE)
        def stack(shape):
            message = f"cannot stack {shape}"
            raise TypeError(message)
    """
    (tmp_path / "parallel").mkdir()
    (tmp_path / "parallel" / "new.py").write_text(textwrap.dedent(source))
    message, by_variable = messages(tmp_path)
    assert "".join(message.parts) == "⟨name⟩ cannot use … ranks; use fewer"
    assert (message.kind, message.subject.title) == ("ValueError", "Expert parallelism")
    assert "".join(by_variable.parts) == "cannot stack ⟨shape⟩"
