"""Runs the notebooks whose results are not in myst-nb's cache, several at a time.

Sphinx reads the other pages meanwhile, and each chapter once it has run.

One that fails does not stop the build. Its page is written with the outputs that it reached and a
notice, it runs again in the next build, and this build ends with its error.
"""

import atexit
import hashlib
import importlib.metadata
import os
import shutil
import sys
import time
from contextlib import suppress
from multiprocessing.pool import AsyncResult, ThreadPool
from pathlib import Path

from docutils import nodes
from jupyter_cache import get_cache
from jupyter_cache.base import CacheBundleIn
from myst_nb.core.read import create_nb_reader
from nbformat import NotebookNode
from notebooks import Failure, execute, report
from sphinx.application import Sphinx
from sphinx.environment import BuildEnvironment
from sphinx.util import logging
from standalone import ROOT, STORED

logger = logging.getLogger(__name__)
CACHES = ROOT / "_build" / "nbcache"
_LIBRARIES = ("flax", "jax", "matplotlib", "numpy", "optax", "torch", "transformers", "triton")
_VARIED = ("ATEN_CPU_CAPABILITY", "MKL_CBWR", "ONEDNN_MAX_CPU_ISA", "SEED_SHIFT", "XLA_FLAGS")
_runs: dict[str, AsyncResult] = {}  # by page, in the order in which they start


def cache_path() -> Path:
    """A folder named after all that a notebook's output depends on, apart from its own cells.

    Sphinx reads every page again when this setting changes, so no stale output survives.
    """
    patterns = ("moe_ref/**/*.py", "docs/_ext/prelude.py", "docs/_ext/standalone.py", *STORED)
    digest = hashlib.sha256()
    for path in sorted(path for pattern in patterns for path in ROOT.glob(pattern)):
        if path.is_file():
            digest.update(path.relative_to(ROOT).as_posix().encode() + path.read_bytes())
    versions = {(each.name, each.version) for each in importlib.metadata.distributions()}
    digest.update(repr(sorted(pair for pair in versions if pair[0] in _LIBRARIES)).encode())
    digest.update(repr([os.environ.get(name) for name in _VARIED]).encode())
    return CACHES / digest.hexdigest()[:12]


def failures(env: BuildEnvironment) -> dict[str, Failure]:
    """By page. Sphinx stores these with the environment, for the next build."""
    return vars(env).setdefault("notebook_failures", {})


def _timed(notebook: NotebookNode, timeout: int) -> tuple[NotebookNode, Failure | None, float]:
    start = time.monotonic()
    return notebook, execute(notebook, timeout), time.monotonic() - start


def _start(app: Sphinx, env: BuildEnvironment, pages: list[str]) -> None:
    folder = Path(app.config.nb_execution_cache_path)
    if folder.parent == CACHES:
        for stale in set(CACHES.glob("*")) - {folder}:
            shutil.rmtree(stale, ignore_errors=True)

    slow = [page for page in app.config.slow_notebooks if page in pages]
    # This pool's threads are daemons, so after Ctrl-C or a crash no more notebooks start.
    cache, pool = get_cache(folder), ThreadPool(app.config.notebook_jobs)
    failures(env).clear()
    for page in [*slow, *(page for page in pages if page not in slow)]:
        path = str(env.doc2path(page))
        text = Path(path).read_text(encoding="utf-8")
        if reader := create_nb_reader(path, env.myst_config, env.mystnb_config, text):
            notebook = reader.read(text)
            with suppress(KeyError):
                if cache.match_cache_notebook(notebook).data["passed"]:
                    continue
            _runs[page] = pool.apply_async(_timed, (notebook, app.config.nb_execution_timeout))
    pool.close()
    pages[:] = [*(page for page in pages if page not in _runs), *_runs]


def _wait(app: Sphinx, page: str, source: list[str]) -> None:
    """Put the page's outputs into the cache, just before myst-nb looks for them."""
    if page not in _runs:
        return
    notebook, failure, seconds = _runs.pop(page).get()
    logger.info("executed %s in %.0f s", page, seconds)
    if failure:
        logger.error("%s", failure.traceback or failure.cause, location=page)
        failures(app.env)[page] = failure
    # A failed run is cached too, or myst-nb would run the notebook again by itself.
    bundle = CacheBundleIn(
        notebook, page, data={"execution_seconds": seconds, "passed": not failure}
    )
    cache = get_cache(app.config.nb_execution_cache_path)
    cache.cache_notebook_bundle(bundle, check_validity=False, overwrite=True)


def _failed_last_time(app: Sphinx, env: BuildEnvironment, *changes: set[str]) -> list[str]:
    return sorted(failures(env).keys() & env.found_docs)


def _report(app: Sphinx, page: str) -> str:
    return report(Path(os.path.relpath(app.env.doc2path(page))), failures(app.env)[page])


def _add_notice(app: Sphinx, doctree: nodes.document) -> None:
    if app.env.docname not in failures(app.env):
        return
    explanation = (
        "Its cells stopped at the error below. The outputs after that point, and the numbers "
        "that the text takes from them, are missing, and its claims have not been checked."
    )
    notice = nodes.admonition(classes=["danger", "notebook-failed"])
    notice += nodes.title(text="This chapter failed when the site was built")
    notice += nodes.paragraph(text=explanation)
    notice += nodes.literal_block(text=_report(app, app.env.docname), language="text")
    title = doctree.next_node(nodes.title)
    (title.parent if title else doctree).insert(1 if title else 0, notice)


def _end_with_failures(app: Sphinx, error: Exception | None) -> None:
    if failures(app.env) and not error:
        app.statuscode = 1
        opening = f"\nThe site is in {os.path.relpath(app.outdir)}, but not every notebook ran."
        reports = [_report(app, page) for page in sorted(failures(app.env))]
        # At exit, so as to come after Sphinx's own last words.
        atexit.register(print, opening, *reports, sep="\n\n", file=sys.stderr)


def setup(app: Sphinx) -> dict[str, bool]:
    app.add_config_value("notebook_jobs", 2, "")
    app.add_config_value("slow_notebooks", [], "")
    app.connect("env-get-outdated", _failed_last_time)
    app.connect("env-before-read-docs", _start)
    app.connect("source-read", _wait)
    app.connect("doctree-read", _add_notice)
    app.connect("build-finished", _end_with_failures)
    return {"parallel_read_safe": False}
