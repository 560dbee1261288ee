"""Publishes each page as Markdown beside its HTML, and lists them all in `llms.txt`.

markdownify converts the finished HTML, which already holds the outputs, the included source and
the numbers from the run. So nothing is run or read twice. This file teaches it Sphinx's markup.
"""

import re
from pathlib import Path
from typing import Any

from bs4 import BeautifulSoup, Tag
from markdownify import ATX, MarkdownConverter
from sphinx.application import Sphinx

_CONTROLS = ".headerlink, .viewcode-link, .toctree-wrapper, .cell summary, script, style"
_LANGUAGES = {"ipython3": "python", "default": "python", "myst-ansi": "text", "none": "text"}


class Converter(MarkdownConverter):
    """``convert_TAG`` takes an element, the Markdown of its children, and its ancestors' tags."""

    def convert_pre(self, element: Tag, text: str, parent_tags: set[str]) -> str:
        classes = " ".join(name for each in [element, *element.parents] for name in _classes(each))
        found = re.search(r"^(mermaid)|highlight-(\S+)", classes)
        language = found[found.lastindex] if found else ""
        code = element.get_text().strip("\n").rstrip()
        code = code.lstrip() if language == "mermaid" else code
        ticks = "`" * max([3, *(len(run) + 1 for run in re.findall("`+", code))])
        label = "Output:\n\n" if "cell_output" in classes else ""
        return f"\n\n{label}{ticks}{_LANGUAGES.get(language, language)}\n{code}\n{ticks}\n\n"

    def convert_span(self, element: Tag, text: str, parent_tags: set[str]) -> str:
        return f"${_tex(element)}$" if "math" in _classes(element) else text

    def convert_div(self, element: Tag, text: str, parent_tags: set[str]) -> str:
        if "math" in _classes(element):
            text = f"$$\n{_tex(element)}\n$$"
        elif {"explorer", "cover"} & set(_classes(element)):
            text = "*The web page draws a figure here.*"
        return super().convert_div(element, text, parent_tags)

    def convert_svg(self, element: Tag, text: str, parent_tags: set[str]) -> str:
        description = element.get("aria-label")
        return f"\n\n*Picture: {description}*\n\n" if description else ""

    def convert_label(self, element: Tag, text: str, parent_tags: set[str]) -> str:
        return f"\n\n**{text.strip()}**\n\n"  # the name of a tab, or the title of a fold

    convert_summary = convert_label

    def convert_dt(self, element: Tag, text: str, parent_tags: set[str]) -> str:
        if "sig" in _classes(element):
            return f"\n\n### `{element.get_text().strip()}`\n\n"
        return self.convert_label(element, text, parent_tags)

    def convert_dd(self, element: Tag, text: str, parent_tags: set[str]) -> str:
        return f"\n\n{text.strip()}\n\n"  # Markdown has no definition lists

    def convert_td(self, element: Tag, text: str, parent_tags: set[str]) -> str:
        return super().convert_td(element, text.replace("|", r"\|"), parent_tags)

    convert_th = convert_td

    def escape(self, text: str, parent_tags: set[str]) -> str:
        return re.sub(r"\*|<(?=\w)", r"\\\g<0>", text)


def _classes(element: Tag) -> list[str]:
    return element.get("class") or []


def _tex(element: Tag) -> str:
    return re.sub(r"^\\[(\[]|\\[)\]]$", "", element.get_text().strip()).strip()


def as_markdown(html: str) -> str:
    # Highlighting puts every token of code in a span. Parsing those would take most of the time.
    html = re.sub(r"(?s)<pre>.*?</pre>", lambda code: re.sub("</?span[^>]*>", "", code[0]), html)
    soup = BeautifulSoup(html, "html.parser")
    for link in soup.select("a:has(> .viewcode-link)") + soup.select(_CONTROLS):
        link.extract()
    for link in soup.select("a.internal[href]"):
        link["href"] = re.sub(r"\.html(?=#|$)", ".md", link["href"])
        del link["title"]
    return Converter(heading_style=ATX, bullets="-").convert_soup(soup) + "\n"


def _write_page(app: Sphinx, name: str, _: str, context: dict[str, Any], doctree: Any) -> None:
    if doctree is None:  # the search page, an index or a listing of source
        return
    target = Path(app.outdir, f"{name}.md")
    target.parent.mkdir(parents=True, exist_ok=True)
    target.write_text(as_markdown(context["body"]), encoding="utf-8")
    context["metatags"] += f'<link rel="alternate" type="text/markdown" href="{target.name}">'
    # The theme's download menu would offer the MyST source, which has no outputs and no numbers.
    for group in context["header_buttons"]:
        for button in group.get("buttons", ()):
            if button["label"] == "download-source-button":
                button.update(url=target.name, tooltip="This page as Markdown, with its outputs")


def _opening(app: Sphinx, name: str) -> str:
    """The page's first paragraph, without its links."""
    blocks = Path(app.outdir, f"{name}.md").read_text(encoding="utf-8").split("\n\n")
    paragraph = next((block for block in blocks if re.match(r"[\w\[*]|`[^`]", block)), "")
    return re.sub(r"\[([^\]]+)\]\([^)]+\)", r"\1", " ".join(paragraph.split()))


def _write_index(app: Sphinx, error: Exception | None) -> None:
    """Write the table of contents in the format of https://llmstxt.org."""
    if error:
        return

    def items(name: str) -> list[str]:
        item = f"- [{app.env.titles[name].astext()}]({name}.md): {_opening(app, name)}"
        below = app.env.toctree_includes.get(name, [])
        return [item.rstrip(": "), *(line for each in below for line in items(each))]

    root = app.config.root_doc
    home = f"- [{app.env.titles[root].astext()}]({root}.md)"
    lines = [f"# {app.config.project}", "", f"> {_opening(app, root)}", "", "## Home", "", home]
    for toctree in app.env.get_doctree(root).findall(lambda node: node.tagname == "toctree"):
        lines += ["", f"## {toctree['caption'] or 'Pages'}", ""]
        lines += [line for name in toctree["includefiles"] for line in items(name)]
    Path(app.outdir, "llms.txt").write_text("\n".join(lines) + "\n", encoding="utf-8")


def setup(app: Sphinx) -> dict[str, bool]:
    app.connect("html-page-context", _write_page, priority=600)  # after the theme makes its menu
    app.connect("build-finished", _write_index)
    return {"parallel_read_safe": True}
