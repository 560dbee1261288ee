"""The programs that a release showed, unchanged, on this package: ``make test-released``.

Users have copied the scripts of ``examples/`` and the ``>>>`` examples of the reference and the
README, so those must keep working.
"""

import io
import os
import subprocess
import sys
import tarfile
import tempfile
from pathlib import Path

import pytest

from tests.reference import bodies, run_example

ROOT = Path(__file__).resolve().parents[1]
LATEST = "5dc4e63"
# A script of an earlier release stays here only if it uses the package as no later script does.
EARLIER_SCRIPTS = [("2361ca8", "examples/pytorch/gptq.py")]  # overrides a converted model's routing
SHORT_FORM = "# Quick check:"  # a long script gives the arguments of a short run after this


def check_out(release, folder):
    """Write a release's examples and documentation into a folder, without its package."""
    command = ["git", "archive", release, "examples", "docs/api", "README.md"]
    archive = subprocess.run(command, cwd=ROOT, capture_output=True)
    if archive.returncode:
        reason = f"this needs a clone with its full history: {archive.stderr.decode()}"
        pytest.fail(reason, pytrace=False)
    with tarfile.open(fileobj=io.BytesIO(archive.stdout)) as files:
        for file in filter(tarfile.TarInfo.isfile, files):
            (folder / file.name).parent.mkdir(parents=True, exist_ok=True)
            (folder / file.name).write_bytes(files.extractfile(file).read())


def programs_of(release):
    """The paths of the scripts that use the package, and the ``>>>`` examples by their entry."""
    with tempfile.TemporaryDirectory() as name:
        check_out(release, folder := Path(name))
        scripts = [
            path.relative_to(folder).as_posix()
            for path in sorted(folder.glob("examples/*/*.py"))
            if b"moe_ref" in path.read_bytes()
        ]
        texts = bodies(sorted(folder.glob("docs/api/*.md")))
        texts["README"] = (folder / "README.md").read_text(encoding="utf-8")
    return scripts, {name: text for name, text in texts.items() if ">>>" in text}


SCRIPTS, EXAMPLES = programs_of(LATEST)


@pytest.fixture(autouse=True)
def _this_package_on_one_thread(monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(ROOT), prepend=os.pathsep)
    monkeypatch.setenv("OMP_NUM_THREADS", "1")


@pytest.mark.parametrize(("release", "script"), [(LATEST, s) for s in SCRIPTS] + EARLIER_SCRIPTS)
def test_a_released_script_runs(release, script, tmp_path):
    check_out(release, tmp_path)
    lines = (tmp_path / script).read_text(encoding="utf-8").splitlines()
    short = next((line for line in lines if line.startswith(SHORT_FORM)), SHORT_FORM)
    command = [sys.executable, script, *short.removeprefix(SHORT_FORM).split()]
    result = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, timeout=600)
    assert result.returncode == 0, result.stdout + result.stderr
    assert result.stdout.strip()


def test_the_fine_tuning_benchmark_times_the_command_and_the_release():
    from benchmarks import one_card

    (case,) = one_card.run(["gpt-oss-20b"], small=True)["cases"].values()
    release = case["release"]
    # The release also adapts attention. Its rows are full, whereas chats leave some room.
    assert 0 < case["trained_parameters"] < release["trained_parameters"]
    assert case["plan"]["gib"]["adapters"] * 2**30 == 16 * release["trained_parameters"]
    assert release["tokens_per_second"] * release["step_ms"] / 1e3 == pytest.approx(32)
    assert 16 < round(case["tokens_per_second"] * case["step_ms"] / 1e3) <= 32


@pytest.mark.parametrize("name", EXAMPLES)
def test_a_released_example_prints_what_it_did(name):
    """An error keeps its type, but its message may be reworded."""
    if report := run_example(EXAMPLES[name], "IGNORE_EXCEPTION_DETAIL"):
        pytest.fail(report, pytrace=False)
