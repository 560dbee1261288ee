"""Opens the built guide from disk, in headless Chromium with no network."""

import os
import shutil
from pathlib import Path

import pytest
from playwright.sync_api import sync_playwright

ROOT = Path(__file__).resolve().parents[1]
SITE = Path(os.environ.get("SITE", ROOT / "_build" / "html")).resolve()
DESKTOP, PHONE = {"width": 1280, "height": 800}, {"width": 390, "height": 740}
NO_NETWORK = ["--host-resolver-rules=MAP * ~NOTFOUND", "--disable-quic"]
BROWSERS = (
    "chromium",
    "google-chrome",
    "chromium-browser",
    "/Applications/Google Chrome.app/Contents/MacOS/Google Chrome",
)
PATIENCE_MS = 60_000  # spent only when something is wrong


@pytest.fixture(scope="session")
def browser():
    assert (SITE / "index.html").exists(), f"{SITE} has no guide; run `make html` first"
    path = os.environ.get("CHROMIUM") or next(filter(shutil.which, BROWSERS), "")
    assert shutil.which(path), "install Chromium or Chrome, or set CHROMIUM to its path"
    assert (SITE / "_static" / "tex-svg-full.js").exists(), "an offline site is built with npm"
    arguments = [*NO_NETWORK, "--disable-gpu"]
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=shutil.which(path), args=arguments)


@pytest.fixture(scope="session")
def visit(browser):
    """Opens a page from disk. Its ``errors`` are all that the console showed.

    There is one tab for all, because a new one costs more than a page does.
    """
    page = browser.new_page(offline=True, reduced_motion="reduce")
    page.set_default_timeout(PATIENCE_MS)
    page.errors = errors = []
    page.on("console", lambda message: message.type == "error" and errors.append(message.text))
    page.on("pageerror", lambda error: errors.append(str(error)))
    page.on("requestfailed", lambda request: errors.append(f"cannot load {request.url}"))

    def open_page(name, site=SITE, viewport=DESKTOP, scheme="light", query=""):
        # Leave the last page first, or it is laid out once more and its late errors count here.
        page.goto("about:blank")
        page.set_viewport_size(viewport)
        page.emulate_media(color_scheme=scheme)
        errors.clear()
        page.goto(f"{(site / f'{name}.html').as_uri()}?{query}")
        page.evaluate("() => window.MathJax?.startup?.promise.then(() => null)")
        page.wait_for_function(
            """() => !window.mermaid || [...document.querySelectorAll('.mermaid')]
                .every(diagram => diagram.querySelector(
                    ':scope > svg[aria-roledescription], svg[aria-roledescription=error]'))"""
        )
        return page

    return open_page
