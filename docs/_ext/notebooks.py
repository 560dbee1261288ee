"""Reads and runs a chapter, with no Sphinx. As a script, it prints the outputs of those named:

python docs/_ext/notebooks.py routing balancing
"""

import argparse
import base64
import copy
import os
import re
import resource
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path

from myst_nb.core.read import read_myst_markdown_notebook
from nbclient import NotebookClient
from nbclient.exceptions import CellExecutionError, CellTimeoutError, DeadKernelError
from nbformat import NotebookNode
from standalone import ROOT, first_cell
from traitlets.config import Config

CHAPTERS = {
    path.stem: path
    for path in sorted(ROOT.glob("docs/moe/*.md"))
    if b"{code-cell}" in path.read_bytes()
}
# On one CPU thread, a machine gives the same numbers every time.
_KERNEL_ENV = {"CUDA_VISIBLE_DEVICES": "", "JAX_PLATFORMS": "cpu", "OMP_NUM_THREADS": "1"}
_KERNEL_OPTIONS = [
    "--InteractiveShell.xmode=Plain",
    # The garbage collector would take a tenth of the time that PyTorch needs to load.
    "--IPKernelApp.exec_lines=__import__('gc').set_threshold(100_000)",
]
_COLORS = re.compile(r"\x1b\[[\d;]*m")


@dataclass
class Failure:
    """Where a notebook stopped. ``cause`` is the statement and its error, in a few lines."""

    line: int  # of the page, where the cell starts
    cause: str
    traceback: str = ""


def read(path: Path) -> NotebookNode:
    text = path.read_text(encoding="utf-8")
    return read_myst_markdown_notebook(text, add_source_map=True, path=path)


def shown_cells(notebook: NotebookNode) -> list[NotebookNode]:
    """The code that a reader can copy from the web page, folded or not."""
    return [
        cell
        for cell in notebook.cells
        if cell.cell_type == "code"
        and not {"remove-cell", "remove-input"} & set(cell.metadata.get("tags", ()))
    ]


def execute(notebook: NotebookNode, timeout: int = 600, pasted: bool = False) -> Failure | None:
    """Run a notebook in an empty folder, and fill in its outputs as far as it gets.

    It runs as its download would or, if ``pasted``, as the code on its web page would.
    """
    notebook.metadata.language_info = {"name": "python", "pygments_lexer": "ipython3"}
    starts = dict(zip(map(id, notebook.cells), notebook.metadata.source_map, strict=True))
    running = copy.copy(notebook)  # the same cells, in a list of its own
    running.cells = shown_cells(notebook) if pasted else [first_cell(notebook), *notebook.cells]
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "moe_ref").symlink_to(ROOT / "moe_ref")
        (work := Path(folder, "empty")).mkdir()
        inherited = filter(None, os.environ.get("PYTHONPATH", "").split(os.pathsep))
        path = [folder, *(each for each in inherited if Path(each).resolve() != ROOT)]
        env = os.environ | _KERNEL_ENV | {"PYTHONPATH": os.pathsep.join(path), "TMPDIR": folder}
        env.pop("TRITON_INTERPRET", None)  # a reader will not have set it
        # Socket files, because two kernels that start together can pick the same TCP port.
        config = Config(KernelManager={"transport": "ipc", "ip": f"{folder}/kernel"})
        client = NotebookClient(
            running, config=config, timeout=timeout, extra_arguments=_KERNEL_OPTIONS
        )
        client.record_timing = False
        # PyTorch takes a second to exit, and the kernel's temporary files go with the folder.
        client.shutdown_kernel = "immediate"
        with client.setup_kernel(cwd=work, env=env):
            for index, cell in enumerate(running.cells):
                line = starts.get(id(cell), 1)
                if problem := _run_cell(client, cell, index):
                    return Failure(line, *problem)
                warned = [o.text for o in cell.get("outputs", ()) if o.get("name") == "stderr"]
                if warned and not pasted:  # only the set-up cell silences those of libraries
                    return Failure(line, "It wrote to stderr:\n" + "".join(warned).rstrip())
    return None


def _run_cell(client: NotebookClient, cell: NotebookNode, index: int) -> tuple[str, str] | None:
    """The cause and the traceback, if the cell fails."""
    try:
        client.execute_cell(cell, index, execution_count=client.code_cells_executed + 1)
    except CellExecutionError as error:
        frames = [_COLORS.sub("", frame).rstrip() for frame in cell.outputs[-1].traceback]
        in_cells = [frame for frame in frames if re.match(r"\s*Cell In", frame)]
        message = f"{error.ename}: {_COLORS.sub('', error.evalue)}".strip(": \n").splitlines()
        return "\n".join([*in_cells, *message[:8]]), "\n".join(frames)
    except CellTimeoutError:
        return f"The cell was stopped after {client.timeout} s.", ""
    except DeadKernelError:
        return "The Python process died.", ""
    return None


def report(path: Path, failure: Failure) -> str:
    return f"{path}:{failure.line}: the cell that starts here failed\n{failure.cause}"


def cpu_seconds() -> float:
    """Of the kernels that have ended so far."""
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    return usage.ru_utime + usage.ru_stime


def _show(notebook: NotebookNode, name: str) -> None:
    for cell, start in zip(notebook.cells, notebook.metadata.source_map, strict=True):
        for output in cell.get("outputs", ()):
            data, quoted = output.get("data", {}), output.get("metadata", {}).get("scrapbook")
            if quoted:
                text = f"{quoted['name']} = {data[quoted['mime_prefix'] + 'text/plain']}"
            elif "image/png" in data:
                text = ROOT / "_build" / "figures" / f"{name}-{start}.png"
                text.parent.mkdir(parents=True, exist_ok=True)
                text.write_bytes(base64.b64decode(data["image/png"]))
            else:
                text = output.get("text", data.get("text/plain", "")).rstrip()
            print(f"[line {start}] {text}")


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("chapters", nargs="+", choices=CHAPTERS, metavar="chapter")
    parser.add_argument("--pasted", action="store_true", help="run only the code that is shown")
    arguments, failed = parser.parse_args(), False
    for name in arguments.chapters:
        notebook, before = read(CHAPTERS[name]), cpu_seconds()
        failure = execute(notebook, pasted=arguments.pasted)
        _show(notebook, name)
        if failure:
            print(failure.traceback, report(CHAPTERS[name].relative_to(ROOT), failure), sep="\n")
        outcome = "failed" if failure else "passed"
        print(f"{name} {outcome} in {cpu_seconds() - before:.0f} CPU seconds", flush=True)
        failed = failed or failure is not None
    return int(failed)


if __name__ == "__main__":
    sys.exit(main())
