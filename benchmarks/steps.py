"""Time the kernels of examples/triton, for the guide's chapter on the grouped matmul.

``shapes`` times the first projection and the activation, from unsorted tokens, after each step.
The sort and the table of tiles are made beforehand, for every contestant. ``tiles`` times one
plain matmul as its tile grows. All is in bf16, and each result is checked before it is timed.
"""

from functools import partial

import torch
import torch.nn.functional as F

from benchmarks.grouping import check, random
from benchmarks.measure import race
from benchmarks.shapes import QWEN3, make_inputs
from examples.triton.gather import gather_matmul
from examples.triton.grouped import grouped_matmul
from examples.triton.swiglu import swiglu_matmul
from examples.triton.tiled import tiled_matmul
from examples.triton.tiles import cut_into_tiles
from moe_ref import Activation
from moe_ref.kernels.blocks import NO_ADAPTER
from moe_ref.kernels.layout import SPARE_ROWS, sort_slots
from moe_ref.kernels.sorted_copy import sorted_rows
from moe_ref.kernels.tiling import Target
from moe_ref.kernels.up import up_projection

SHAPES = [QWEN3, QWEN3._replace(tokens=512)]
TILES = [(16, 16), (32, 32), (64, 64), (128, 128), (128, 256)]


def swiglu(h):
    gate, up = h.chunk(2, dim=-1)
    return F.silu(gate) * up


def contestants(x, expert_ids, weight):
    """Calls that each return the activations of the sorted rows."""
    slots = expert_ids.flatten()
    tokens = slots.argsort(stable=True) // expert_ids.shape[1]
    counts = slots.bincount(minlength=len(weight))
    sizes, ends = counts.tolist(), counts.cumsum(0, dtype=torch.int32)
    tiles, target = cut_into_tiles(counts), Target.of(x, expert_ids.dtype)
    layout = sort_slots(expert_ids, len(weight), target)

    def one_by_one(matmul):
        h = x.new_empty(len(tokens), weight.shape[1])
        for group in zip(x[tokens].split(sizes), weight, h.split(sizes), strict=True):
            matmul(*group)
        return swiglu(h)

    def package():
        rows = sorted_rows(x, layout.memory, layout, target, weight.shape[1])
        options = {"adapter": NO_ADAPTER, "bias": None, "h_out": None, "interleaved": False}
        a = up_projection(rows, weight, layout, target, activation=Activation(), **options)
        return a[SPARE_ROWS : SPARE_ROWS + len(tokens)]

    return {
        "torch.mm": partial(one_by_one, lambda rows, w, out: torch.mm(rows, w.T, out=out)),
        "grouped_mm": lambda: swiglu(F.grouped_mm(x[tokens], weight.mT, offs=ends)),
        "tiled": partial(one_by_one, tiled_matmul),
        "grouped": lambda: swiglu(grouped_matmul(x[tokens], weight, tiles)),
        "gather": lambda: swiglu(gather_matmul(x, tokens, weight, tiles)),
        "swiglu": lambda: swiglu_matmul(x, tokens, weight, tiles),
        "moe_ref": package,
    }


def time_steps(shape):
    (x, expert_ids, _, weight, _), _ = make_inputs(shape)
    expected = contestants(x.float(), expert_ids, weight.float())["torch.mm"]()
    calls = contestants(x, expert_ids, weight)
    for name, call in calls.items():
        check(name, call(), expected)
    return shape._asdict() | {"ms": race(calls)}


def time_tiles():
    rows, depth, width = QWEN3.tokens, QWEN3.hidden_size, 2 * QWEN3.expert_size
    x, w = random(rows, depth), random(width, depth, fan_in=depth)
    out, expected = x.new_empty(rows, width), x.float() @ w.float().T
    calls = {f"{m} x {n}": partial(tiled_matmul, x, w, out, m, n) for m, n in TILES}
    calls["torch.mm"] = partial(torch.mm, x, w.T, out=out)
    for name, call in calls.items():
        out.zero_()
        call()
        check(name, out, expected)
    return {"rows": rows, "depth": depth, "width": width, "ms": race(calls)}


@torch.no_grad()
def run():
    torch.manual_seed(0)
    return {"shapes": [time_steps(shape) for shape in SHAPES], "tiles": time_tiles()}
