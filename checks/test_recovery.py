"""The figure in which load collapses and recovers, by keyboard and by finger, against new runs."""

import pytest

from checks.conftest import PHONE, ROOT
from checks.test_site import enter_figure, faults, press


@pytest.fixture(scope="module")
def runs():
    with pytest.MonkeyPatch.context() as patch:
        patch.syspath_prepend(ROOT / "docs" / "_ext")
        import recovery
    return recovery.train_all()


def assert_shows(page, loads, step):
    load = loads[step].tolist()
    assert page.locator(".explorer .columns b").all_inner_texts() == [*map(str, load)]
    assert f"At step {step}," in press(page)
    assert f"{round(max(load) * len(load) / sum(load), 2):.2f} times the mean" in press(page)
    assert f"no token: {load.count(0)}." in press(page)


def test_the_keyboard_changes_the_cure_its_rate_and_the_step(visit, runs):
    page = visit("moe/balancing")
    assert "with aux loss 0.1," in enter_figure(page)
    assert_shows(page, runs["aux loss/0.1"], 69)
    assert "with selection bias 0.01," in press(page, "ArrowRight", "Tab", "ArrowLeft")
    assert_shows(page, runs["selection bias/0.01"], 69)
    assert "with no balancing," in press(page, "Tab", "Home", "ArrowRight")  # not cured yet
    assert_shows(page, runs["none"], 1)
    press(page, "End", "Shift+Tab", "Shift+Tab", "ArrowLeft", "ArrowLeft")
    press(page, "Tab", "ArrowLeft")  # no cure has no rate, so Tab goes to the step
    assert_shows(page, runs["none"], 68)
    assert faults(page) == {}


def test_on_a_phone_each_band_is_as_high_as_its_load(visit, runs):
    page = visit("moe/balancing", viewport=PHONE)
    page.locator(".explorer [name=cure][value='selection bias']").click()
    page.locator(".explorer [name=rate][value='1']").click()
    loads = runs["selection bias/1"]
    assert_shows(page, loads, 69)
    page.locator(".explorer .bands").evaluate("bands => bands.scrollIntoView({block: 'center'})")
    painted = page.locator(".explorer .bands").evaluate(
        """(bands, across) => {
            const { x, y, width, height } = bands.getBoundingClientRect();
            const layers = [...bands.children].reverse();
            const at = (up) => document.elementFromPoint(x + across * width, y + (1 - up) * height);
            return Array.from({ length: 100 }, (_, i) => layers.indexOf(at((i + 0.5) / 100)));
        }""",
        50.5 / len(loads),
    )
    shares = (100 * loads[50] / loads[50].sum()).tolist()
    assert [painted.count(expert) for expert in range(8)] == pytest.approx(shares, abs=2)
