"""The dark versions of the plots."""

from io import BytesIO

import numpy as np
import pytest
from PIL import Image, ImageColor

from checks.conftest import ROOT


@pytest.fixture
def darken(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "docs" / "_ext")
    from dark_plots import darken

    return lambda color: darken(Image.new("RGB", (1, 1), color)).getpixel((0, 0))


def test_paper_vanishes_and_ink_turns_light(darken):
    assert darken("white")[3] == 0
    assert min(darken("black")) > 200


@pytest.mark.parametrize("expert", range(7))  # the eighth is a grey
def test_an_expert_keeps_its_colour(darken, expert):
    from moe_ref.plots import expert_color

    color = np.array(ImageColor.getrgb(expert_color(expert)))
    assert darken(tuple(color)) == pytest.approx((*color, 255), abs=1)
    tint = (0.6 * color + 0.4 * 255).round().astype(int)  # as drawn with alpha=0.6
    assert darken(tuple(tint)) == pytest.approx((*color, 0.6 * 255), abs=4)


def test_a_plot_follows_the_theme(visit):
    def brightness():
        plot = page.locator(".cell_output img").first
        plot.evaluate("plot => plot.decode()")
        return np.median(Image.open(BytesIO(plot.screenshot())).convert("L"))

    page = visit("moe/quickstart", scheme="dark")
    assert brightness() < 50 and page.errors == []
    page.evaluate("document.documentElement.dataset.theme = 'light'")  # as the theme's button does
    assert brightness() > 240
