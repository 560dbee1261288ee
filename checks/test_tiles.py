"""The figure that steps through a grouped matmul, used by keyboard and by finger."""

import numpy as np

from checks.conftest import PHONE
from checks.test_site import enter_figure, faults, press

TOKENS = [0, 2, 3, 4, 5, 0, 1, 4, 3, 1, 2, 5]  # worked by hand from the guide's logits
EXPERTS = [0] * 5 + [1] * 3 + [2] + [3] * 3


def shown(page, name):
    """The numbers on the screen. A cell that is still empty is NaN."""
    rows = page.locator(f".matrices .{name} tr").evaluate_all(
        "rows => rows.map(row => [...row.querySelectorAll('td')].map(cell => cell.textContent))"
    )
    return np.array([[float(text or "nan") for text in row] for row in rows])


def test_the_keyboard_steps_through_every_tile(visit):
    page = visit("moe/grouped-matmul")
    assert "(0, 2) has expert 1, rows 5 to 7 and columns 0 to 1" in enter_figure(page)
    assert "“The”, “cat”, “the”, and so far holds the sum over k = 0 to 1." in press(page)
    x, w = shown(page, "x"), shown(page, "w")
    assert (shown(page, "out")[5:8, :2] == x[[0, 1, 4], :2] @ w[:2, :2]).all()

    assert "stores the sum over k = 0 to 5" in press(page, "Tab", "End", "Shift+Tab", "Home")
    weights, filled = {}, []
    for _ in range(10):
        weights[int(page.locator(".matrices .w .title").inner_text()[2])] = shown(page, "w")
        filled.append(np.isfinite(shown(page, "out")).sum())
        said = press(page, "ArrowRight")
    assert np.diff([0, *filled]).tolist() == [8, 8, 2, 2, 6, 6, 2, 2, 6, 6]
    expected = [x[token] @ weights[expert] for token, expert in zip(TOKENS, EXPERTS, strict=True)]
    assert (shown(page, "out") == expected).all()

    assert "10 programs, 40% of the lanes" in said
    said = press(page, "Tab", "Tab", "ArrowRight")
    assert "(1, 3) has expert 3" in said and "8 programs, 63% of the lanes" in said
    assert faults(page) == {}


def test_a_tap_picks_a_tile(visit):
    page = visit("moe/grouped-matmul")
    page.set_viewport_size(PHONE)
    page.locator(".matrices .out tr").nth(4).locator("td").last.click()
    assert "(1, 1) has expert 0, row 4 and columns 2 to 3. It gathers “mat”," in press(page)
