"""Puts MathJax, Mermaid and MiniSearch into the site, so that it reads with no network.

They come from npm, once. Without npm the pages load them from a CDN.
"""

import json
import subprocess
import tarfile
import tempfile
from pathlib import Path

from sphinx.application import Sphinx
from sphinx.config import Config
from sphinx.util import logging

logger = logging.getLogger(__name__)
VENDOR = Path(__file__).resolve().parents[2] / "_build" / "vendor"
MINISEARCH = ("minisearch@7.2.0", "dist/umd/index.js")
FILES = {  # by their names in the site
    "tex-svg-full.js": ("mathjax@3.2.2", "es5/tex-svg-full.js"),
    "mermaid.tiny.js": ("@mermaid-js/tiny@11.17.2", "dist/mermaid.tiny.js"),
    "minisearch.js": MINISEARCH,
    "minisearch.LICENSE.txt": (MINISEARCH[0], "LICENSE.txt"),
}


def _fetch(name: str, package: str, member: str) -> bool:
    target = VENDOR / name
    if target.exists():
        return True
    try:
        with tempfile.TemporaryDirectory() as folder:
            command = ["npm", "pack", package, "--fetch-retries=0"]
            subprocess.run(command, cwd=folder, check=True, capture_output=True, timeout=120)
            with tarfile.open(next(Path(folder).glob("*.tgz"))) as archive:
                script = archive.extractfile(f"package/{member}").read()
    except (OSError, subprocess.SubprocessError):
        logger.info("npm could not fetch %s; the pages will load it from a CDN", package)
        return False
    VENDOR.mkdir(parents=True, exist_ok=True)
    partial = target.with_suffix(".part")
    partial.write_bytes(script)
    partial.replace(target)
    return True


def _use_local_copies(app: Sphinx, config: Config) -> None:
    if not all(_fetch(name, *source) for name, source in FILES.items()):
        config.html_context["minisearch"] = "https://cdn.jsdelivr.net/npm/" + "/".join(MINISEARCH)
        return
    config.html_context["minisearch"] = "_static/minisearch.js"
    config.html_static_path.append(str(VENDOR))
    config.mathjax_path = "tex-svg-full.js"
    # Browsers refuse module files on file:// pages, so load a plain script and alias it.
    config.mermaid_use_local = "/mermaid"
    # The search page and the indexes start Mermaid too, with nothing to draw.
    alias = "export default globalThis.mermaid || {initialize() {}}"
    shim = {"imports": {"/mermaid": f"data:text/javascript,{alias}"}}
    app.add_js_file(None, body=json.dumps(shim), type="importmap", priority=100)
    app.connect("html-page-context", _add_mermaid)


def _add_mermaid(app: Sphinx, name: str, _: str, context: dict[str, str], doctree: object) -> None:
    if 'class="mermaid"' in context.get("body", ""):  # 2.6 MB, so only where it is needed
        app.add_js_file("mermaid.tiny.js", priority=101)


def setup(app: Sphinx) -> dict[str, bool]:
    app.connect("config-inited", _use_local_copies)
    return {"parallel_read_safe": True}
