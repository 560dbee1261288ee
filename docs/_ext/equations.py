r"""Cuts displayed maths at each `\qquad`, so that equations on one line can wrap on a phone."""

import re

from docutils import nodes
from sphinx.application import Sphinx

_OPENS, _CLOSES = ("{", r"\begin", r"\left"), ("}", r"\end", r"\right")


def parts(latex: str) -> list[str]:
    r"""What stands between the `\qquad`s that are inside no group."""
    found, depth = [""], 0
    for token in re.findall(r"\\[a-zA-Z]+|\\?.", latex, re.DOTALL):
        depth += (token in _OPENS) - (token in _CLOSES)
        if token == r"\qquad" and depth == 0:
            found.append("")
        else:
            found[-1] += token
    return [part.strip() for part in found if part.strip()]


def _cut(app: Sphinx, doctree: nodes.document) -> None:
    for block in list(doctree.findall(nodes.math_block)):
        equations = parts(block.astext())
        arranged = block.get("label") or block.get("nowrap") or r"\\" in block.astext()
        if len(equations) > 1 and not arranged:
            blocks = [nodes.math_block(each, each, **block.attributes) for each in equations]
            block.replace_self(nodes.container("", *blocks, classes=["equations"], is_div=True))


def setup(app: Sphinx) -> dict[str, bool]:
    app.connect("doctree-read", _cut)
    return {"parallel_read_safe": True}
