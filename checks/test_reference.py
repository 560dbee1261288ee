"""The reference in a browser: its source links, and what its copy buttons give."""

import re

import pytest

from checks.conftest import PHONE, ROOT
from checks.test_site import faults

PAGES = {f"api/{page.stem}": page.read_text("utf-8") for page in ROOT.glob("docs/api/*.md")}
WITH_ENTRIES = sorted(name for name, text in PAGES.items() if ".. auto" in text)

COPY_EACH = """buttons => {
    const copied = [];
    document.execCommand = () => copied.push(document.activeElement.value);
    buttons.forEach(button => button.click());
    return copied;
}"""

# A comma or a closing bracket that starts a line, and so is left of the text before it.
STRANDED = """signatures => signatures.filter(signature => {
    const walker = document.createTreeWalker(signature, NodeFilter.SHOW_TEXT);
    const range = document.createRange();
    let before;
    while (walker.nextNode()) {
        range.selectNode(walker.currentNode);
        const lines = [...range.getClientRects()];
        const closes = /^[,)]\\s*$/.test(walker.currentNode.data);
        if (closes && lines[0].right <= before.right) return true;
        before = lines.at(-1) ?? before;
    }
}).map(signature => signature.id)"""


@pytest.mark.parametrize("name", WITH_ENTRIES)
def test_each_entry_links_to_its_source_and_copies_its_example(visit, name):
    """test_page checks that the links lead somewhere."""
    page = visit(name)
    linked = page.locator(".sig:has(.viewcode-link)").evaluate_all("all => all.map(it => it.id)")
    assert set(re.findall(r"^\.\. auto(?!module)\w+:: (\S+)", PAGES[name], re.M)) <= set(linked)

    page.wait_for_selector(".doctest .copybtn", state="attached")
    copied = page.locator(".doctest .copybtn").evaluate_all(COPY_EACH)
    code = re.findall(r"^ +(?:>>>|\.\.\.) (.+)", PAGES[name], re.M)
    assert [line for text in copied for line in text.splitlines() if line] == code


@pytest.mark.parametrize("name", WITH_ENTRIES)
def test_no_line_of_a_signature_starts_with_punctuation(visit, name):
    assert visit(name, viewport=PHONE).locator(".sig").evaluate_all(STRANDED) == []


def test_a_source_page_leads_back_and_fits_a_phone(visit):
    page = visit("api/hashing", viewport=PHONE)
    page.locator('[id="moe_ref.routing.hashing.balanced_table"] .viewcode-link').click()
    assert "def balanced_table(" in page.locator(":target").inner_text()
    assert faults(page) == {}
    page.locator(":target .viewcode-back").click()
    assert "balanced_table" in page.locator(".sig:target").inner_text()
