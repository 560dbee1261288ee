"""Measures how far a chapter's assertions stand from failing, over many seeds.

    python -m checks.margins replay balancing --seeds 20

A claim that fails one time in twenty usually passes all eight variations. So this watches both
sides of every inequality in an assertion. For each that depends on the seed, it prints the mean
margin in standard deviations, and the sides in the closest run. Read both: the margin is too low
where a side can come near 0, and means nothing for a comparison that only counts, as in
`(x > 0).sum() == 3`.
"""

import argparse
import ast
import json
import math
import os
import statistics
import sys
from collections import Counter, defaultdict
from unittest import mock

import nbformat

from checks.variations import ROOT, shifting_seeds

sys.path.insert(0, str(ROOT / "docs" / "_ext"))
from notebooks import CHAPTERS, execute, read, report

FIRST_SHIFT = 100_000  # beyond those of the variations, which stay a fresh test
OPERATORS = {ast.Lt: "lt", ast.LtE: "le", ast.Gt: "gt", ast.GtE: "ge", ast.Eq: "eq"}
WATCHER = """
_closest, _failed = {}, set()


def _compare(claim, names, *sides):
    import functools, operator, numpy
    results = []
    for link, (name, left, right) in enumerate(zip(names, sides, sides[1:])):
        results.append(getattr(operator, name)(left, right))
        if name != "eq":
            ordered = (left, right) if name in ("lt", "le") else (right, left)
            plain = [each.tolist() if hasattr(each, "tolist") else each for each in ordered]
            key = f"{claim} [{link}]" if len(names) > 1 else claim
            pairs = [[float(a), float(b)] for a, b in numpy.broadcast(*plain)]
            _closest[key] = min([*pairs, _closest.get(key, pairs[0])], key=lambda p: p[1] - p[0])
    return functools.reduce(operator.and_, results)
"""
SUMMARY = "print(__import__('json').dumps([_closest, sorted(_failed)]))"


class _WatchComparisons(ast.NodeTransformer):
    def visit_Compare(self, node):
        claim, names = ast.unparse(node), [OPERATORS.get(type(op)) for op in node.ops]
        self.generic_visit(node)
        if None in names or set(names) == {"eq"}:
            return node
        sides = ", ".join(map(ast.unparse, [node.left, *node.comparators]))
        return ast.parse(f"_compare({claim!r}, {names}, {sides})", mode="eval").body


class _WatchAssertions(ast.NodeTransformer):
    def visit_Assert(self, node):
        """It notes its failure and goes on, so that the later ones are measured too."""
        claim, test = ast.unparse(node.test), ast.unparse(_WatchComparisons().visit(node.test))
        return ast.parse(f"if not ({test}): _failed.add({claim!r})").body[0]


def run(path, shift):
    """One run's ``[smaller side, larger side]`` by inequality, and the assertions that failed."""
    notebook = read(path)
    for cell in notebook.cells:
        if cell.cell_type == "code" and "assert " in cell.source:
            cell.source = ast.unparse(_WatchAssertions().visit(ast.parse(cell.source)))
    first, last = map(nbformat.v4.new_code_cell, (WATCHER, SUMMARY))
    notebook.cells = [first, *notebook.cells, last]
    notebook.metadata.source_map = [1, *notebook.metadata.source_map, 1]
    with mock.patch.dict(os.environ, shifting_seeds(shift)):
        failure = execute(notebook)
    return ({}, [report(path, failure)]) if failure else json.loads(last.outputs[0].text)


def margin(pairs):
    """The mean gap over its spread, or None if the seed does not move it.

    Positive sides are compared by their ratio, since errors and losses scatter by a factor.
    """
    scale = math.log if min(map(min, pairs)) > 0 else float
    gaps = [scale(large) - scale(small) for small, large in pairs]
    return statistics.mean(gaps) / statistics.stdev(gaps) if len(set(gaps)) > 1 else None


def measure(path, seeds):
    """Print a chapter's margins, the narrowest first. Return whether every run passed."""
    sides, failures = defaultdict(list), Counter()
    for seed in range(seeds):
        closest, failed = run(path, FIRST_SHIFT + 1000 * seed)
        failures.update(failed)
        for claim, pair in closest.items():
            sides[claim].append(pair)
    margins = {claim: found for claim in sides if (found := margin(sides[claim])) is not None}
    print(f"{path.stem}, {seeds} seeds")
    for claim in sorted(margins, key=margins.get):
        small, large = min(sides[claim], key=lambda pair: pair[1] - pair[0])
        print(f"{margins[claim]:7.1f} sd  closest {small:9.3g} < {large:<9.3g} {claim}")
    for claim, count in failures.items():
        print(f"failed {count} of {seeds} times: {claim}")
    sys.stdout.flush()
    return not failures


def main():
    parser = argparse.ArgumentParser(prog="python -m checks.margins", description=__doc__)
    parser.add_argument("chapters", nargs="+", choices=CHAPTERS, metavar="chapter")
    parser.add_argument("--seeds", type=int, default=12)
    arguments = parser.parse_args()
    if arguments.seeds < 2:
        parser.error(f"a spread needs at least 2 seeds, got {arguments.seeds}")
    passed = [measure(CHAPTERS[name], arguments.seeds) for name in arguments.chapters]
    return int(not all(passed))


if __name__ == "__main__":
    sys.exit(main())
