"""Builds the wheel and the source archive into the site. `{install}` links them."""

import re
import shutil
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from docutils import nodes
from sphinx.application import Sphinx
from sphinx.config import Config
from sphinx.environment import BuildEnvironment
from sphinx.util import logging
from sphinx.util.docutils import SphinxDirective
from standalone import ROOT

logger = logging.getLogger(__name__)
FOLDER = "dist"  # within the site


def wheel_name(config: Config) -> str:
    return f"{config.project}-{config.release}-py3-none-any.whl"


def install_text(config: Config, page: str) -> str:
    folder, wheel = "../" * page.count("/") + FOLDER, wheel_name(config)
    source = f"{config.project}-{config.release}"
    text = f"""\
Download <a href="{folder}/{wheel}" download>the wheel</a> and install it, with
Python 3.11 or newer:

```console
$ pip install "./{wheel}[plots]"
```

`[plots]` is an optional extra that installs matplotlib. The other extras are `jax` for the JAX
version of the layer, `hf` for transformers models, and `finetune` for fine-tuning. To install
several extras, separate them with commas, as in `[plots,hf]`.
<a href="{folder}/{source}.tar.gz" download>The source archive</a> also has the examples, the tests
and this guide.
"""
    if address := config.repository_address:
        text += f"Or clone the repository, <{address}>.\n"
    return text


class Install(SphinxDirective):
    def run(self) -> list[nodes.Node]:
        self.env.note_dependency(__file__)
        return self.parse_text_to_nodes(install_text(self.config, self.env.docname))


def _copy_sources(target: Path) -> None:
    """Setuptools would write into the checkout, and pack what an earlier build left there."""
    manifest = (ROOT / "MANIFEST.in").read_text(encoding="utf-8")
    for folder in re.findall(r"^graft (.+)", manifest, re.MULTILINE):
        shutil.copytree(ROOT / folder, target / folder)
    for file in filter(Path.is_file, ROOT.iterdir()):
        shutil.copy(file, target)


def _build(output: Path) -> subprocess.CompletedProcess[str]:
    shutil.rmtree(output, ignore_errors=True)
    with tempfile.TemporaryDirectory() as folder:
        _copy_sources(Path(folder))
        # This makes the wheel from the archive, so the archive is known to be whole.
        command = [sys.executable, "-m", "build", "--no-isolation", "--outdir", output, folder]
        return subprocess.run(command, cwd=folder, capture_output=True, text=True)


def _start(app: Sphinx, env: BuildEnvironment) -> None:
    """Once the notebooks have run, Sphinx writes on one core, and another is free for this."""
    if not app.config.build_distribution:
        return
    building = ThreadPoolExecutor(1).submit(_build, Path(app.outdir, FOLDER))

    def finish(app: Sphinx, error: Exception | None) -> None:
        if (done := building.result()).returncode:
            logger.error("the wheel could not be built:\n%s", done.stdout + done.stderr)
            app.statuscode = 1

    app.connect("build-finished", finish, priority=900)


def _link_repository(app: Sphinx, config: Config) -> None:
    if address := config.repository_address:
        link = {"name": "Repository", "url": address, "icon": "fa-solid fa-code-branch"}
        config.html_theme_options["icon_links"] = [link]


def setup(app: Sphinx) -> dict[str, bool]:
    app.add_config_value("repository_address", "", "env")
    app.add_config_value("build_distribution", True, "")
    app.add_directive("install", Install)
    app.connect("config-inited", _link_repository)
    app.connect("env-updated", _start)
    return {"parallel_read_safe": True}
