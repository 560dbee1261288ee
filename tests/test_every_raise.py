"""The check of raises on a toy package: it sees into workers and subprocesses, and it can fail."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

pytest.importorskip("coverage")
ROOT = Path(__file__).parents[1]
PACKAGE = """\
def in_a_worker():
    raise ValueError(
        "on several lines"
    )

def in_a_subprocess():
    try:
        1 / 0
    except ZeroDivisionError:
        raise

def in_a_rank():
    raise KeyError from None

def never(bad):
    if bad:
        raise TypeError
"""
TESTS = """\
import multiprocessing, os, subprocess, sys, threading
import pytest
import moe_ref

def test_worker():
    pytest.raises(ValueError, moe_ref.in_a_worker)
    moe_ref.never(False)

def test_subprocess(tmp_path):
    command = [sys.executable, "-c", "import moe_ref; moe_ref.in_a_subprocess()"]
    assert b"ZeroDivisionError" in subprocess.run(command, capture_output=True, cwd=tmp_path).stderr

def rank():
    try:
        moe_ref.in_a_rank()
    finally:  # as in run_ranks, a second thread ends the process
        (watcher := threading.Thread(target=os._exit, args=(1,))).start()
        watcher.join()

def test_rank():
    process = multiprocessing.get_context("forkserver").Process(target=rank)
    process.start()
    process.join()
"""


@pytest.mark.parametrize("has_unreached", [True, False])
def test_the_check_fails_only_if_a_raise_is_unreached(has_unreached, tmp_path):
    (tmp_path / "moe_ref").mkdir()
    package = PACKAGE if has_unreached else PACKAGE.replace("raise TypeError", "pass")
    (tmp_path / "moe_ref/__init__.py").write_text(package)
    (tmp_path / "test_toy.py").write_text(TESTS)
    shutil.copy(ROOT / "pyproject.toml", tmp_path)
    # This test may itself run under coverage.py, or in a worker.
    env = {k: v for k, v in os.environ.items() if not k.startswith(("PYTEST_", "COVERAGE_"))}
    env |= {"PYTHONPATH": str(tmp_path), "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}

    def python(*arguments):
        command = [sys.executable, *arguments]
        return subprocess.run(command, cwd=tmp_path, env=env, capture_output=True, text=True)

    tests = python("-m", "coverage", "run", "-m", "pytest", "-p", "xdist", "-n1", "test_toy.py")
    assert "3 passed" in tests.stdout, tests.stdout + tests.stderr
    check = python(ROOT / "checks/every_raise.py")
    assert f"reached 3 of {3 + has_unreached} raises" in check.stdout
    assert ("__init__.py:17: no test reaches this raise" in check.stdout) == has_unreached
    assert check.returncode == has_unreached
