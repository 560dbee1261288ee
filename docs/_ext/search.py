"""Collects the text that `search.js` searches: each section, term, documented object and error.

Sphinx's own search needs every word of a query on one page, so a pasted error or a symptom in the
reader's own words often finds nothing. Its scorer hook cannot help, because it only reorders the
pages that were found.
"""

import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from docutils import nodes
from sphinx import addnodes
from sphinx.application import Sphinx

Entry = dict[str, Any]
_UNREAD = (
    nodes.raw,
    nodes.comment,
    nodes.math_block,
    nodes.title,
    nodes.target,
    nodes.system_message,
    nodes.thead,  # a table's header would make a snippet that says nothing
)
_PROSE = (nodes.paragraph, nodes.caption, nodes.row)
_CODE = (nodes.literal_block, nodes.doctest_block, addnodes.desc_signature)


def _text(node: nodes.Node) -> str:
    if isinstance(node, nodes.row):
        return " — ".join(filter(None, map(_text, node.children)))
    text = node.astext()
    for markup in node.findall(nodes.raw):
        text = text.replace(markup.astext(), "")
    for formula in node.findall(nodes.math):
        if "\\" in formula.astext():  # a snippet is not typeset
            text = text.replace(formula.astext(), "…")
    return " ".join(text.split())


def _heading(node: nodes.Node) -> tuple[str, str] | None:
    """The anchor and the title of a node that is an entry of its own."""
    if isinstance(node, nodes.section):
        return node["ids"][0], _text(node[0])
    if isinstance(node, addnodes.desc) and node[0]["ids"]:
        return node[0]["ids"][0], node[0]["ids"][0]
    if isinstance(node, nodes.definition_list_item) and node[0]["ids"]:
        return node[0]["ids"][0], _text(node[0])
    return None


def entries(node: nodes.Element, entry: Entry) -> Iterator[Entry]:
    """The entries below a node. The text that belongs to none of them is added to ``entry``."""
    for child in node.children:
        if isinstance(child, nodes.definition_list_item) and "fixed" in child:  # from errors.py
            message = {"message": _text(child[0]), "fixed": child["fixed"]}
            yield {"anchor": child[0]["ids"][0], "reference": child["reference"], **message}
        elif heading := _heading(child):
            inner = {"anchor": heading[0], "title": heading[1], "prose": [], "code": []}
            yield inner
            yield from entries(child, inner)
        elif isinstance(child, _PROSE):
            entry["prose"].append(_text(child))
        elif isinstance(child, _CODE):  # an indented line continues the one before
            for line in re.split(r"\n(?=\S)", child.astext()):
                is_error = "output" in child["classes"] and re.match(r"\w+Error: ", line)
                entry["prose" if is_error else "code"].append(" ".join(line.split()))
        elif isinstance(child, nodes.Element) and not isinstance(child, _UNREAD):
            yield from entries(child, entry)


def _stored(app: Sphinx, page: str) -> Path:
    """A page's entries outlive the build, because the next one may not write that page."""
    return Path(app.doctreedir, f"{page}.search.json")


def _collect(app: Sphinx, doctree: nodes.document, page: str) -> None:
    app.env.metadata[page]["no-search"] = True  # Sphinx need not index it too
    found = list(entries(doctree, {"prose": [], "code": []}))
    _stored(app, page).write_text(json.dumps(found), encoding="utf-8")


def _write(app: Sphinx, error: Exception | None) -> None:
    if error:
        return
    pages = {
        page: json.loads(_stored(app, page).read_bytes()) for page in sorted(app.env.found_docs)
    }
    script = f"const PAGES = {json.dumps(pages, separators=(',', ':'))};\n"
    Path(app.outdir, "_static", "search-entries.js").write_text(script, encoding="utf-8")


def setup(app: Sphinx) -> dict[str, bool]:
    app.connect("doctree-resolved", _collect)
    app.connect("build-finished", _write)
    return {"parallel_read_safe": True}
