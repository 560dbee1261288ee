"""Make each ``raise`` in moe_ref note that it ran.

The package is rewritten as it is imported: ``raise error`` becomes ``raise note(name, error)``.
Nothing is traced, so code that does not raise runs as fast as ever. Python imports a module of
this name at start-up, so with this folder on ``PYTHONPATH`` it reaches subprocesses and ranks too.

coverage.py would need less code, but before Python 3.12 it has to trace every line of every
library, which slows these tests by 15 to 60%. It also writes its data when a process exits, and
``run_ranks`` kills its ranks.
"""

import ast
import builtins
import os
import sys
from collections import Counter
from importlib.machinery import PathFinder, SourceFileLoader

LOG = "EVERY_RAISE_LOG"  # the environment variable that names the file of notes


def find_raises(tree, module):
    """Every ``raise`` in a module, under a name such as ``moe_ref.config:from_dict:2``."""
    found, counts = {}, Counter()

    def visit(parent, function):
        for node in ast.iter_child_nodes(parent):
            if isinstance(node, ast.Raise):
                counts[function] += 1
                found[f"{module}:{function}:{counts[function]}"] = node
            elif not isinstance(node, ast.expr):
                visit(node, node.name if isinstance(node, ast.FunctionDef) else function)

    visit(tree, "<module>")
    return found


class Loader(SourceFileLoader):
    """Neither reads nor writes ``.pyc`` files, so the rewritten code never outlives the run."""

    def get_code(self, name):
        tree = ast.parse(self.get_source(name), self.path)
        for label, node in find_raises(tree, name).items():
            arguments = [ast.Constant(label), *filter(None, [node.exc])]
            node.exc = ast.Call(ast.Name("__note_raise__", ast.Load()), arguments, [])
            ast.fix_missing_locations(node)
        return compile(tree, self.path, "exec", dont_inherit=True)


class Finder:
    @staticmethod
    def find_spec(name, path=None, target=None):
        if name.partition(".")[0] != "moe_ref":
            return None
        spec = PathFinder.find_spec(name, path, target)
        if spec and spec.origin and "raise" in spec.loader.get_source(name):
            spec.loader = Loader(name, spec.origin)
        return spec


def install(log):
    def note(label, *error):
        # Written at once, because ranks are killed and run no exit handler.
        with open(log, "a", encoding="utf-8") as notes:
            notes.write(f"{label}\n")
        return error[0] if error else sys.exception()  # a bare `raise`

    builtins.__note_raise__ = note
    sys.meta_path.insert(0, Finder)


if __name__ == "sitecustomize" and LOG in os.environ:
    install(os.environ[LOG])
