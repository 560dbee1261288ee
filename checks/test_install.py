"""The package as users get it: installed far from the checkout. ``make test-install`` runs this.

Each environment is a new one. PyTorch is linked into it from the running Python, which saves
downloading gigabytes again, and pip resolves the rest.
"""

import json
import os
import re
import shutil
import subprocess
import sys
import sysconfig
import tarfile
import venv
from html import unescape
from importlib.metadata import Distribution, distribution
from pathlib import Path

import nbformat
import pytest
from packaging.requirements import Requirement

ROOT = Path(__file__).resolve().parents[1]
SITE = Path(os.environ.get("SITE", ROOT / "_build" / "html")).resolve()
INHERITED = ("PYTHONPATH", "TRITON_INTERPRET", "VIRTUAL_ENV")


class Environment:
    def __init__(self, folder):
        venv.create(folder / "venv", symlinks=True)
        self.work, self.bin = folder / "work", folder / "venv" / "bin"
        self.work.mkdir()
        self.packages = Path(sysconfig.get_path("purelib", "venv", {"base": self.bin.parent}))
        self.linked = set()
        self.link(["torch"])

    def install(self, *arguments):
        pip("--python", self.bin / "python", "install", "--no-compile", *arguments)

    def link(self, requirements, extras=()):
        """Share these packages and their dependencies, less Triton, with the running Python."""
        for needed in map(Requirement, requirements or ()):
            wanted = (
                not needed.marker or needed.marker.evaluate({"extra": e}) for e in ("", *extras)
            )
            key = (needed.name, *sorted(needed.extras))
            if needed.name == "triton" or key in self.linked or not any(wanted):
                continue
            self.linked.add(key)
            found = distribution(needed.name)
            for top in {file.parts[0] for file in found.files} - {"..", "__pycache__"}:
                if not (self.packages / top).exists():
                    (self.packages / top).symlink_to(found.locate_file(top))
            self.link(found.requires, needed.extras)

    def start(self, program, *arguments):
        env = {name: value for name, value in os.environ.items() if name not in INHERITED}
        env |= {"HF_HUB_OFFLINE": "1", "JUPYTER_DATA_DIR": str(self.work)}
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
        return subprocess.Popen([self.bin / program, *arguments], cwd=self.work, env=env, **pipes)

    def run(self, program, *arguments, fails=False):
        with self.start(program, *arguments) as process:
            printed, errors = process.communicate()
        assert bool(process.returncode) == fails, printed + errors
        return errors if fails else printed


def pip(*arguments):
    subprocess.run([sys.executable, "-m", "pip", "--quiet", *arguments], check=True)


@pytest.fixture(scope="session")
def wheel():
    """The one that the site offers, which is made from its source archive."""
    (found,) = SITE.glob("dist/*.whl")
    return found


def with_only(wheel, folder, extras=()):
    """The wheel and what it declares for these extras, but no Triton, as on a Mac."""
    environment = Environment(folder)
    environment.install("--no-deps", "--ignore-installed", wheel)
    installed = Distribution.at(next(environment.packages.glob("moe_ref-*.dist-info")))
    others = [each for each in installed.requires if not each.startswith("moe_ref")]
    environment.link(others, extras)
    return environment


@pytest.fixture(scope="session")
def bare(wheel, tmp_path_factory):
    return with_only(wheel, tmp_path_factory.mktemp("bare"))


def for_a_reader(folder, url):
    environment = Environment(folder)
    environment.install(f"moe_ref[plots] @ {url}", "ipykernel", "nbclient")
    yield environment
    shutil.rmtree(folder)  # Triton makes it large


@pytest.fixture(scope="session")
def from_wheel(wheel, tmp_path_factory):
    yield from for_a_reader(tmp_path_factory.mktemp("wheel"), wheel.as_uri())


@pytest.fixture(scope="session")
def from_git(tmp_path_factory):
    """The last commit, without what is uncommitted."""
    if not (ROOT / ".git").exists():
        pytest.skip("this copy is not a git checkout")
    url = ROOT.as_uri().replace("file://", "git+file://localhost")  # older pips want a host
    yield from for_a_reader(tmp_path_factory.mktemp("git"), url)


@pytest.fixture(params=["bare", "from_wheel", "from_git"])
def installed(request):
    return request.getfixturevalue(request.param)


def test_the_wheel_is_whole_and_alone(bare):
    def files(folder):
        found = (path for path in (folder / "moe_ref").rglob("*") if path.is_file())
        return {path.relative_to(folder) for path in found if path.suffix != ".pyc"}

    assert files(bare.packages) == files(ROOT)
    code = "import importlib.util, sys; print(*filter(importlib.util.find_spec, sys.argv[1:]))"
    names = ["torch", "triton", "jax", "transformers", "matplotlib", "myst_nb", "benchmarks"]
    assert bare.run("python", "-c", code, *names).split() == ["torch"]


def test_the_source_archive_holds_the_project():
    if not (ROOT / ".git").exists():
        pytest.skip("this copy is not a git checkout")
    tracked = subprocess.check_output(["git", "ls-files"], cwd=ROOT, text=True).splitlines()
    with tarfile.open(*SITE.glob("dist/*.tar.gz")) as archive:
        packed = {name.partition("/")[2] for name in archive.getnames()}
    assert {name for name in tracked if not name.startswith(".git")} <= packed
    assert not [name for name in packed if re.search(r"__pycache__|^_build|^\.venv", name)]


def test_the_install_line_on_the_site_works(wheel, tmp_path):
    page = unescape(re.sub("<.*?>", "", (SITE / "index.html").read_text(encoding="utf-8")))
    (argument,) = re.findall(r'pip install "(.+)"', page)
    shutil.copy(wheel, tmp_path)
    command = [sys.executable, "-m", "pip", "install", "--dry-run", "--no-deps", "-I", argument]
    assert "Would install moe_ref" in subprocess.check_output(command, cwd=tmp_path, text=True)


def test_the_readmes_first_example(installed):
    readme = (ROOT / "README.md").read_text(encoding="utf-8")
    example = re.search(r"```pycon\n(.*?)```", readme, re.DOTALL)[1]
    (installed.work / "example.txt").write_text(example, encoding="utf-8")
    report = installed.run("python", "-m", "doctest", "-v", "-o", "ELLIPSIS", "example.txt")
    assert re.search(r"^[1-9]\d* passed", report, re.MULTILINE)


def test_plan(installed):
    config = {
        "model_type": "mixtral",
        "hidden_size": 4096,
        "intermediate_size": 14336,
        "num_hidden_layers": 32,
        "num_local_experts": 8,
        "num_experts_per_tok": 2,
    }
    (installed.work / "config.json").write_text(json.dumps(config))
    assert "45.1" in installed.run("moe-ref", "plan", "config.json", "--ep", "8")  # billions


def test_the_finetune_extra_is_enough_for_the_three_commands(wheel, tmp_path):
    from tests.finetune.toys import chat, save_model, write_jsonl

    user = with_only(wheel, tmp_path, ["hf", "finetune"])
    save_model(user.work / "model")
    write_jsonl(user.work / "chats.jsonl", [{"messages": chat("Q", "R")}] * 4)
    user.run("moe-ref", "finetune", "model", "chats.jsonl", "--out", "adapter", "--lr", "0.01")
    user.run("moe-ref", "merge", "adapter", "--out", "merged")
    ask = ("--prompt", "Q", "--max-tokens", "8")
    assert user.run("moe-ref", "chat", "adapter", *ask) == user.run(
        "moe-ref", "chat", "merged", *ask
    )


LAYER = "import torch, moe_ref; moe_ref.MoELayer(moe_ref.MoEConfig(8, 4, 4, 2), 'triton')"
MISSING = [
    (["python", "-c", "import moe_ref.jax"], '"moe_ref[jax]"'),
    (["python", "-c", "import moe_ref.plots"], '"moe_ref[plots]"'),
    (["python", "-c", f"{LAYER}(torch.ones(1, 8))"], "triton"),
    (
        ["python", "-c", "import torch, moe_ref.hf; moe_ref.hf.use_backend(torch.nn.Module())"],
        '"moe_ref[hf]"',
    ),
    (["moe-ref", "inspect", ".", "--text", "text.txt"], '"moe_ref[hf]"'),
    (["moe-ref", "finetune", ".", "text.txt"], '"moe_ref[finetune]"'),
    (["moe-ref", "chat", "."], '"moe_ref[hf]"'),
    (["moe-ref", "plan", "owner/model"], '"moe_ref[hf]"'),
]


@pytest.mark.parametrize(("command", "needed"), MISSING)
def test_a_missing_feature_says_what_to_install(bare, command, needed):
    (bare.work / "text.txt").write_text("The cat sat on the mat")
    assert f"pip install {needed}" in bare.run(*command, fails=True).splitlines()[-1]


@pytest.mark.parametrize(
    ("source", "chapter"), [("from_wheel", "experts"), ("from_git", "fused-multiply")]
)
def test_a_downloaded_notebook(request, source, chapter):
    """Both read a stored result, and the second runs a kernel."""
    reader = request.getfixturevalue(source)
    download = reader.work / f"{chapter}.ipynb"
    notebook = nbformat.read(SITE / "_sources" / "moe" / download.name, as_version=4)
    notebook.cells.append(nbformat.v4.new_code_cell('torch.save(x, "mine.pt")'))
    nbformat.write(notebook, download)
    main = "from nbclient.cli import main; main()"
    reader.run("python", "-c", main, "--output=again", download)

    def figures(path):
        cells = json.loads(Path(path).read_text(encoding="utf-8"))["cells"]
        outputs = [output for cell in cells for output in cell.get("outputs", ())]
        return sum("image/png" in output.get("data", ()) for output in outputs)

    assert figures(reader.work / "again.ipynb") == figures(download) > 0
    assert (reader.work / "mine.pt").exists()  # what a reader saves outlives the kernel
