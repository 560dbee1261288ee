"""The guide's pictures of tiles, against the package."""

import pytest
import tiles
import torch

pytest.importorskip("triton")


@pytest.mark.parametrize("height", tiles.HEIGHTS)
def test_the_figures_show_the_layout_that_the_package_makes(height, device, monkeypatch):
    from moe_ref.kernels import layout

    monkeypatch.setattr(layout, "TILE_ROWS", height)
    monkeypatch.setattr(layout, "_plans", layout._plans.__wrapped__)  # Cache no plan of it.
    ids = torch.tensor(tiles.LOGITS, device=device).topk(tiles.TOP_K).indices
    made = layout.make_layout(ids, 4)
    shown = tiles.six_tokens()
    table = made.tiles.view(-1, 4)[: made.num_tiles[0]].tolist()
    assert shown["tiles"][height] == [[e, row - layout.SPARE_ROWS, n] for e, row, n, _ in table]
    assert shown["tokens"] == made.token_of_row[layout.SPARE_ROWS :][:12].tolist()
