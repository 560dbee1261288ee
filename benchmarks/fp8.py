"""Forward on FP8 weights with many tokens: widened to bf16, and on the FP8 tensor cores."""

import itertools

from benchmarks.measure import forward, race
from benchmarks.packed import LIMITS, differences, ours, packed_inputs
from benchmarks.peers_packed import scaled_grouped_mm
from benchmarks.shapes import DEEPSEEK, QWEN3
from benchmarks.turns import in_turns


def _prepare(case):
    inputs, _, forms = packed_inputs(*case)
    blocks = {name: ours(projections) for name, projections in forms.items()}
    blocks["triton_fp8"] = ours(forms["packed"], backend="triton_fp8")
    if case[1] == "fp8_row":  # it takes no block scales on an H100
        blocks["scaled_grouped_mm"] = scaled_grouped_mm(*forms["packed"])
    calls = {name: lambda block=block: [forward(block, inputs)] for name, block in blocks.items()}
    return calls, differences(calls, LIMITS)


def _time(case, prepared):
    (shape, format), (calls, errors) = case, prepared
    row = {"ms": race(calls), "error": errors}
    print(shape.name, format, row, flush=True)
    return {"shape": shape.name, "tokens": shape.tokens, "format": format} | row


def run():
    cases = itertools.product((DEEPSEEK, QWEN3), ("fp8_row", "fp8_block"))
    return {"rows": in_turns(list(cases), _prepare, _time)}
