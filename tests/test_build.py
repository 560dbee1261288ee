"""The guide's build, with the real conf.py, on a few tiny pages of which some fail."""

import os
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import nbformat
import pytest
from distribution import install_text

ROOT = Path(__file__).parents[1]
CONF = f"""
import runpy
globals().update(runpy.run_path({str(ROOT / "conf.py")!r}))
extensions.remove("offline")  # which runs npm
html_static_path, nb_execution_cache_path = [], "cache"
build_distribution, repository_address = False, "https://example.org/moe_ref"
"""
HEADER = "---\nfile_format: mystnb\nkernelspec: {name: python3}\n---\n\n# Title\n"
PAGES = {
    "good": ['print(6 * 7, stored("docs/data/granite_memory.json")["command"])'],
    "wrong": ["few = 4.22\nprint(few * 2)", "many = 1.69\nassert few < many", "print(few * 3)"],
    "warns": ["import warnings\nwarnings.warn('mind the gap')"],
}


def write_page(folder, name, cells):
    text = HEADER + "".join(f"\n```{{code-cell}}\n{code}\n```\n" for code in cells)
    (folder / "docs" / f"{name}.md").write_text(text)


def build(folder):
    command = [sys.executable, "-m", "sphinx", "-c", ".", "-W", "--keep-going", "docs", "site"]
    output = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    return subprocess.run(command, cwd=folder, env=os.environ | {"NO_COLOR": "1"}, **output)


@pytest.fixture(scope="module")
def builds(tmp_path_factory):
    """The log, the exit status and the pages: at first, with nothing changed, and once mended."""
    folder = tmp_path_factory.mktemp("guide")
    (folder / "conf.py").write_text(CONF)
    (folder / "docs").mkdir()
    index = "# Index\n\n```{install}\n```\n\n```{toctree}\n:glob:\n*\n```\n"
    (folder / "docs" / "index.md").write_text(index)
    for name, cells in PAGES.items():
        write_page(folder, name, cells)
    with open(folder / "docs" / "warns.md", "a") as page:
        page.write("\n```{literalinclude} ../conf.py\n:pyobject: renamed\n```\n")

    results = {}
    for stage in ("first", "again", "mended"):
        if stage == "again":
            (folder / "docs" / "warns.md").unlink()
        if stage == "mended":
            write_page(folder, "wrong", [code.replace("<", ">") for code in PAGES["wrong"]])
        results[stage] = done = build(folder)
        done.pages = {page.stem: page.read_text("utf-8") for page in folder.glob("site/*.html")}
        done.site = folder / "site"
    return results


def test_a_failure_leaves_a_site(builds):
    pages, notice = builds["first"].pages, "This chapter failed"
    assert "42 python" in pages["good"] and notice not in pages["good"] + pages["index"]
    assert notice in pages["wrong"] and "assert few &lt; many" in pages["wrong"]
    assert "8.44" in pages["wrong"] and "12.66" not in pages["wrong"]
    assert notice in pages["warns"] and "mind the gap" in pages["warns"]


@pytest.mark.parametrize("stage", ["first", "again"])
def test_a_failed_build_ends_with_the_page_the_cell_and_the_assertion(builds, stage):
    assert builds[stage].returncode == 1
    assert [line.strip() for line in builds[stage].stdout.splitlines()[-4:]][::2] == [
        "docs/wrong.md:13: the cell that starts here failed",
        "assert few < many",
    ]
    assert builds[stage].stdout.endswith("AssertionError\n")
    assert "To report this error" not in builds[stage].stdout  # as Sphinx says when it crashes


def test_only_what_failed_runs_again(builds):
    assert "executed good" in builds["first"].stdout
    assert "executed wrong" in builds["again"].stdout
    assert "executed good" not in builds["again"].stdout


def test_a_mended_page_builds(builds):
    assert builds["mended"].returncode == 0, builds["mended"].stdout
    page = builds["mended"].pages["wrong"]
    assert "12.66" in page and "This chapter failed" not in page


def test_every_page_links_a_known_repository(builds):
    pages, link = builds["mended"].pages, 'href="https://example.org/moe_ref"'
    assert pages["index"].count(link) > pages["good"].count(link) > 0


def test_a_download_leaves_the_working_folder_to_the_reader(builds, tmp_path):
    notebook = nbformat.read(builds["mended"].site / "_sources" / "good.ipynb", as_version=4)
    cells = [cell.source for cell in notebook.cells if cell.cell_type == "code"]
    script = "\n".join([*cells, "open('mine.pt', 'w').close()"])
    assert subprocess.check_output([sys.executable, "-c", script], cwd=tmp_path).count(b"42 python")
    assert [path.name for path in tmp_path.iterdir()] == ["mine.pt"]


@pytest.mark.parametrize("address", ["https://example.org/team/moe_ref", ""])
def test_the_site_names_the_repository_only_if_it_is_set(address):
    config = SimpleNamespace(project="moe_ref", release="1.0", repository_address=address)
    text = install_text(config, "moe/quickstart")
    assert f"<{address}>" in text if address else "clone" not in text
