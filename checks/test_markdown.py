"""`llms.txt` and the Markdown pages, read back by a Markdown parser and compared with the HTML."""

import re
from html import unescape
from urllib.parse import urlsplit

import pytest
from markdown_it import MarkdownIt

from checks.conftest import SITE
from checks.test_site import PAGES

PARSER = MarkdownIt("commonmark").enable("table")


def parse(path):
    """The blocks of a Markdown file, and all that is inside its paragraphs and cells."""
    blocks = PARSER.parse(path.read_text(encoding="utf-8"))
    return blocks, [token for block in blocks for token in block.children or ()]


def targets(tokens):
    return [address for t in tokens if (address := t.attrs.get("href") or t.attrs.get("src"))]


def words(text):
    return " ".join(text.split())


def test_llms_txt_lists_every_page_once():
    blocks, inline = parse(SITE / "llms.txt")
    assert [block.type for block in blocks[:4:3]] == ["heading_open", "blockquote_open"]
    assert sorted(targets(inline)) == sorted(f"{name}.md" for name in PAGES)


@pytest.mark.parametrize("name", PAGES)
def test_the_markdown_holds_what_the_page_shows(name):
    html = (SITE / f"{name}.html").read_text(encoding="utf-8")
    article = re.search("<article.*</article>", html, re.DOTALL)[0]
    path = SITE / f"{name}.md"
    blocks, inline = parse(path)
    assert f'type="text/markdown" href="{path.name}"' in html

    # The cells, their outputs and the included source.
    listings = re.findall(r"<pre\b[^>]*>(.*?)</pre>", article, re.DOTALL)
    shown = [unescape(re.sub("</?span[^>]*>", "", code)).strip() for code in listings]
    assert [block.content.strip() for block in blocks if block.type == "fence"] == shown

    prose = words(" ".join(block.content for block in blocks if block.type == "inline"))
    numbers = re.findall(r'class="pasted-text">([^<]+)<', article)
    assert [number for number in numbers if words(unescape(number)) not in prose] == []
    formulas = re.findall(r'<span class="math[^>]*>\\\((.*?)\\\)</span>', article, re.DOTALL)
    assert [tex for tex in formulas if f"${words(unescape(tex))}$" not in prose] == []
    for tag, kind in [("<table", "table_open"), ("<img", "image")]:
        assert sum(token.type == kind for token in blocks + inline) == article.count(tag), tag

    assert [token.content for token in blocks + inline if token.type.startswith("html")] == []
    local = [link.path for link in map(urlsplit, targets(inline)) if link.path and not link.scheme]
    assert [link for link in local if not (path.parent / link).is_file()] == []
