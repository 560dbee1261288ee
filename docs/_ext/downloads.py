"""Offers each executed notebook for download, with its MyST turned into plain Markdown."""

import json
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import nbformat
from distribution import wheel_name
from execution import failures
from figures import FIGURES
from jupyter_cache import get_cache
from kernel_pictures import as_markdown
from markdown_it.renderer import RendererHTML
from myst_nb.core.variables import format_plain_text
from myst_parser.parsers.directives import parse_directive_text
from myst_parser.parsers.mdit import create_md_parser
from nbformat import NotebookNode
from scripts import as_myst
from sphinx.application import Sphinx
from sphinx.directives.code import LiteralInclude, LiteralIncludeReader
from sphinx.util import logging
from standalone import code_of, first_cell

logger = logging.getLogger(__name__)

# A role, or else a span of code, inside which nothing is a role.
_ROLE = re.compile(r"\{([\w:-]+)\}`([^`]+)`|(`+).+?\3", re.DOTALL)
_PAGE_LINK = re.compile(r"\[([^\]]+)\]\((?!\w+://)[^)\s]*(?:\.md|#)[^)\s]*\)")
_OPTIONS = re.compile(r"\A(?::[\w-]+:.*\n)+")
_CODE_ROLES = ("attr", "class", "data", "exc", "func", "meth", "mod", "obj")
_WRAPPERS = ("card", "container", "div", "grid", "grid-item", "grid-item-card", "tab-set", "table")
_ASIDES = ("admonition", "dropdown", "important", "note", "seealso", "tip", "warning")
_EXTRAS = {
    "finetune": r"(import|from) (peft|trl)",
    "hf": r"(import|from) transformers",
    "jax": r"(import|from) (moe_ref\.)?jax",
    "plots": r"(import|from) (matplotlib|moe_ref\.plots)",
}


@dataclass
class Page:
    """Turns the MyST of one page into the Markdown that Jupyter shows."""

    app: Sphinx
    name: str
    glued: dict[str, str]

    def __post_init__(self) -> None:
        self.parser = create_md_parser(self.app.env.myst_config, RendererHTML)

    def plain(self, text: str) -> str:
        tokens = self.parser.parse(text + "\n")
        lines, parts, done = text.splitlines(), [], 0
        for token in tokens:
            if token.type not in ("fence", "colon_fence", "myst_target", "myst_line_comment"):
                continue
            start, end = token.map
            parts.append(self._inline("\n".join(lines[done:start])))
            if directive := re.match(r"\{(.+?)\}(.*)", token.info.strip()):
                parts.append(self._directive(directive[1], directive[2].strip(), token.content))
            elif token.type == "fence":
                parts.append("\n".join(lines[start:end]))
            done = end
        parts.append(self._inline("\n".join(lines[done:])))
        return "\n\n".join(part.strip("\n") for part in parts if part.strip())

    def _directive(self, name: str, argument: str, content: str) -> str:
        body = _OPTIONS.sub("", content)
        if name == "literalinclude":
            options = parse_directive_text(LiteralInclude, argument, content).options
            _, path = self.app.env.relfn2path(argument, self.name)
            try:
                code, _ = LiteralIncludeReader(path, options, self.app.config).read()
            except (OSError, ValueError) as error:  # the file or the object is gone
                logger.warning("%s", error, location=self.name)
                return ""
            return _fence(options.get("language", "python"), code)
        if name == "example":
            return self.plain(as_myst(argument))
        if name == "mermaid":
            return _fence("mermaid", body)
        if name == "math":
            return f"$$\n{body.strip()}\n$$"
        if name == "kernel-picture":
            return f"{as_markdown(argument)}\n\n**Figure.** {self.plain(body)}"
        if name in FIGURES:
            return "*The web page has an interactive figure here.*"
        if name == "install":
            return "*The first cell says how to install the package.*"
        if name in _ASIDES:
            text = f"**{self._inline(argument) or name.title()}**\n\n{self.plain(body)}"
            return "\n".join(f"> {line}".rstrip() for line in text.splitlines())
        if name == "tab-item":
            return f"**{argument}**\n\n{self.plain(body)}"
        if name not in _WRAPPERS:
            self._unknown(f"directive {name}")
        return self.plain(body)

    def _inline(self, text: str) -> str:
        text = _ROLE.sub(
            lambda found: self._role(*found.group(1, 2)) if found[1] else found[0], text
        )
        return _PAGE_LINK.sub(r"\1", text)

    def _role(self, name: str, target: str) -> str:
        label = re.match(r"(.+?)\s*<.+>$", target, re.DOTALL)
        if name == "glue:text":
            key, _, spec = target.partition(":")
            if key in self.glued:
                return format_plain_text(self.glued[key], spec)
            if self.name not in failures(self.app.env):  # or it never got so far
                self._unknown(f"glued value {key}")
            return "?"
        if name == "doc":
            source, _ = self.app.env.relfn2path(target, self.name)
            title = self.app.env.titles.get(Path(source).as_posix())
            return f"*{label[1] if label else title.astext() if title else target}*"
        if name.removeprefix("py:") in _CODE_ROLES:
            short = target.rsplit(".", 1)[-1] if target.startswith("~") else target
            return f"`{label[1] if label else short}`"
        if name == "download":
            return f"`{label[1] if label else Path(target).name}` (linked from the web page)"
        if name not in ("term", "ref"):
            self._unknown(f"role {name}")
        return label[1] if label else target

    def _unknown(self, what: str) -> None:
        logger.warning(
            "docs/_ext/downloads.py has no plain form of the %s", what, location=self.name
        )


def _fence(language: str, code: str) -> str:
    ticks = "`" * max([3, *(len(run) + 1 for run in re.findall("`+", code))])
    return "\n".join([ticks + language, code.strip("\n"), ticks])


def _glued(app: Sphinx, name: str) -> dict[str, str]:
    """The values that a page quotes in its prose, which myst-nb keeps beside the notebook."""
    path = _executed(app, name).with_suffix(".glue.json")
    outputs = json.loads(path.read_text(encoding="utf-8")) if path.exists() else {}
    return {key: output["data"]["text/plain"] for key, output in outputs.items()}


def _needs(app: Sphinx, code: str) -> str:
    extras = ",".join(name for name, pattern in _EXTRAS.items() if re.search(pattern, code))
    others = [name for name in ("flax", "optax") if re.search(rf"(import|from) {name}", code)]
    wheel = f"./{wheel_name(app.config)}" + (f"[{extras}]" if extras else "")
    command = " ".join([f'pip install "{wheel}"', *others])
    text = f"*A chapter of the moe_ref guide. Get the wheel from its home page, then* `{command}`"
    address = app.config.repository_address
    return f"{text}\n\n*The source is at* <{address}>." if address else text


def for_download(app: Sphinx, name: str, notebook: NotebookNode) -> NotebookNode:
    page, cells = Page(app, name, _glued(app, name)), []
    for cell in notebook.cells:
        caption = cell.metadata.get("mystnb", {}).get("figure", {}).get("caption")
        tags = set(cell.metadata.get("tags", ()))
        folded = tags & {"hide-cell", "hide-input", "remove-cell", "remove-input"}
        cell.metadata = {"jupyter": {"source_hidden": True}} if folded else {}
        if "hide-cell" in tags:  # a solution, whose output would give it away
            cell.metadata["jupyter"]["outputs_hidden"] = True
        if cell.cell_type == "markdown":
            cell.source = page.plain(cell.source)
        else:  # what was handed to the prose is there already
            cell.outputs = [o for o in cell.outputs if "scrapbook" not in o.get("metadata", ())]
        cells.append(cell)
        if caption:
            cells.append(nbformat.v4.new_markdown_cell(f"**Figure.** {page.plain(caption)}"))

    needs = nbformat.v4.new_markdown_cell(_needs(app, code_of(notebook)))
    cells = [needs, first_cell(notebook), *cells]
    for number, cell in enumerate(cells):
        cell.id = f"cell-{number}"  # the default is random, and would change with every build
    kernel = {"name": "python3", "display_name": "Python 3", "language": "python"}
    metadata = {"kernelspec": kernel, "language_info": {"name": "python"}}
    return nbformat.v4.new_notebook(cells=cells, metadata=metadata)


def _executed(app: Sphinx, name: str) -> Path:
    return Path(app.env.mystnb_config.output_folder, f"{name}.ipynb")


def _offer(app: Sphinx, name: str, _: str, context: dict[str, Any], doctree: Any) -> None:
    if _executed(app, name).exists():
        context["ipynb_source"] = f"{name}.ipynb"  # the theme's download menu looks for this


def _write_all(app: Sphinx, error: Exception | None) -> None:
    cache = get_cache(app.config.nb_execution_cache_path)
    for name in () if error else sorted(app.env.found_docs):
        if _executed(app, name).exists():
            # myst-nb leaves the outputs in its cache.
            _, run = cache.merge_match_into_notebook(nbformat.read(_executed(app, name), 4))
            notebook = for_download(app, name, run)
            target = Path(app.outdir, "_sources", f"{name}.ipynb")
            target.parent.mkdir(parents=True, exist_ok=True)
            nbformat.write(notebook, target)


def setup(app: Sphinx) -> dict[str, bool]:
    app.connect("html-page-context", _offer, priority=400)
    app.connect("build-finished", _write_all)
    return {"parallel_read_safe": True}
