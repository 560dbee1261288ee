"""Fail unless the tests that ran under coverage.py reached every ``raise`` in moe_ref."""

import ast
import sys
from pathlib import Path

from coverage import Coverage


def main():
    coverage = Coverage()
    coverage.load()  # so that running this check again gives the same answer
    coverage.combine()  # each process wrote a file of its own
    data, raises, missed = coverage.get_data(), 0, 0
    for path in sorted(Path("moe_ref").rglob("*.py")):
        reached = data.lines(str(path.resolve())) or ()
        for node in ast.walk(ast.parse(path.read_bytes())):
            if isinstance(node, ast.Raise):
                raises += 1
                if node.lineno not in reached:
                    missed += 1
                    print(f"{path}:{node.lineno}: no test reaches this raise")
    print(f"The tests reached {raises - missed} of {raises} raises.")
    return 1 if missed else 0


if __name__ == "__main__":
    sys.exit(main())
