"""`{grouped-tiles}`, the interactive figure that steps through a grouped matmul.

As in ``figures.py``, the package computes every number, and its script only draws.
"""

from typing import Any

from figures import FIGURES, LOGITS, WORDS, Figure
from sphinx.application import Sphinx

TOP_K, DEPTH, WIDTH, BLOCK_N, BLOCK_K = 2, 6, 4, 2, 2
HEIGHTS = (2, 4, 8)


def _plan() -> Any:
    import torch  # here, so that an unchanged build does not load it

    from moe_ref.permutation import plan
    from moe_ref.routing import route

    return plan(route(torch.tensor(LOGITS), TOP_K).expert_ids, len(LOGITS[0]))


def six_tokens() -> dict[str, Any]:
    """The guide's batch: each sorted row's token, and the table of tiles for each height."""
    from examples.triton.tiles import cut_into_tiles
    from moe_ref.plots import expert_color

    layout = _plan()
    return {
        "tokens": (layout.slot_of_row // TOP_K).tolist(),
        "tiles": {height: cut_into_tiles(layout.counts, height).tolist() for height in HEIGHTS},
        "colors": [expert_color(expert) for expert in range(len(layout.counts))],
    }


def grouped_tiles() -> dict[str, Any]:
    import torch

    from moe_ref.grouped import grouped_linear
    from moe_ref.permutation import permute

    layout, generator = _plan(), torch.Generator().manual_seed(0)
    x = torch.randint(3, (len(WORDS), DEPTH), generator=generator).float()
    w = torch.randint(3, (len(layout.counts), WIDTH, DEPTH), generator=generator).float()
    rows, ends = permute(x, layout), range(BLOCK_K, DEPTH + 1, BLOCK_K)
    sums = [grouped_linear(rows[:, :end], w[..., :end], layout.group_sizes) for end in ends]
    numbers = {"x": x, "weights": w.mT, "sums": torch.stack(sums)}  # the output after each k step
    sizes = {"words": WORDS, "blockN": BLOCK_N, "blockK": BLOCK_K}
    return six_tokens() | sizes | {name: each.int().tolist() for name, each in numbers.items()}


def _add_assets(app: Sphinx, name: str, _: str, context: dict[str, str], doctree: object) -> None:
    if 'data-figure="grouped-tiles"' in context.get("body", ""):
        app.add_css_file("tiles.css", priority=600)


def setup(app: Sphinx) -> dict[str, bool]:
    FIGURES["grouped-tiles"] = grouped_tiles
    app.add_directive("grouped-tiles", Figure)
    app.connect("html-page-context", _add_assets)
    return {"parallel_read_safe": True}
