"""Collects the text that `search.js` ranks: each section, glossary term and documented object.

Sphinx's own search needs every word of a query on one page, so a pasted error or a symptom in the
reader's own words often finds nothing. Its scorer hook cannot help, because it only reorders the
pages that were found.
"""

import ast
import json
import re
from collections import Counter, defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from docutils import nodes
from sphinx import addnodes
from sphinx.application import Sphinx
from standalone import ROOT

Entry = dict[str, Any]
ERRORS_PAGE = "moe/constraints"  # for a message from a module that the reference does not show
_UNREAD = (
    nodes.raw,
    nodes.comment,
    nodes.math_block,
    nodes.title,
    nodes.target,
    nodes.system_message,
)
_PROSE = (nodes.paragraph, nodes.caption, nodes.row)
_CODE = (nodes.literal_block, nodes.doctest_block, addnodes.desc_signature)


def _text(node: nodes.Node) -> str:
    if isinstance(node, nodes.row):
        return " | ".join(map(_text, node.children))
    text = node.astext()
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
        if heading := _heading(child):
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


def messages(node: ast.AST) -> Iterator[str]:
    """The sentences in some code, other than docstrings. A value that is filled in shows as "…"."""
    if isinstance(node, ast.JoinedStr | ast.Constant):
        parts = getattr(node, "values", [node])
        text = "".join(str(part.value) if isinstance(part, ast.Constant) else "…" for part in parts)
        if len(text.split()) >= 4 and "\n" not in text:
            yield text
    elif not (isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant)):
        for child in ast.iter_child_nodes(node):
            yield from messages(child)


def _package_messages(app: Sphinx) -> Iterator[tuple[str, Entry]]:
    """Each on the page of its function or class, or else the page that shows most of its folder."""
    documented = {
        (".jax." in name, name.rpartition(".")[2]): found
        for name, found in app.env.domains.python_domain.objects.items()
        if found.objtype in ("class", "function")
    }
    said, pages = [], defaultdict(Counter)
    for path in sorted(path.relative_to(ROOT) for path in ROOT.glob("moe_ref/**/*.py")):
        for node in ast.parse((ROOT / path).read_text(encoding="utf-8")).body:
            if found := documented.get(("jax" in path.parts, getattr(node, "name", None))):
                pages[path][found.docname] += 1
                pages[path.parent][found.docname] += 1
            said += [(path, found, text) for text in messages(node)]
    pages[Path("moe_ref")].clear()  # these modules serve the whole package
    for path, found, text in said:
        if found:
            page, anchor, source = found.docname, found.node_id, found.node_id
        else:
            nearby = pages[path] or pages[path.parent] or {ERRORS_PAGE: 1}
            page, anchor, source = max(nearby, key=nearby.get), "", path.as_posix()
        yield page, {"anchor": anchor, "title": f"A message from {source}", "message": text}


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
    for page, entry in _package_messages(app):
        pages.get(page, []).append(entry)
    script = f"const PAGES = {json.dumps(pages, separators=(',', ':'))};\n"
    Path(app.outdir, "_static", "search-entries.js").write_text(script, encoding="utf-8")


def setup(app: Sphinx) -> dict[str, bool]:
    app.connect("doctree-resolved", _collect)
    app.connect("build-finished", _write)
    return {"parallel_read_safe": True}
