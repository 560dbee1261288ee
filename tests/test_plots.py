import importlib
import sys

import matplotlib as mpl
import matplotlib.pyplot as plt
import numpy as np
import pytest
import torch
from matplotlib.colors import to_hex
from matplotlib.figure import Figure

from moe_ref.plots import expert_color, plot_load, plot_load_history, plot_routing, use_style


@pytest.fixture(autouse=True)
def _headless():
    mpl.use("agg")
    yield
    plt.close("all")


@pytest.mark.parametrize(
    "convert",
    [list, np.array, torch.tensor, lambda v: torch.tensor(v).bfloat16().requires_grad_()],
)
def test_load_has_a_bar_per_expert_and_a_line_at_the_mean(convert):
    ax = plot_load(convert([5, 3, 0, 4]))
    assert [bar.get_height() for bar in ax.patches] == [5, 3, 0, 4]
    assert [to_hex(bar.get_facecolor()) for bar in ax.patches] == [
        to_hex(expert_color(expert)) for expert in range(4)
    ]
    assert list(ax.lines[0].get_ydata()) == [3, 3]


def test_history_stacks_shares_and_leaves_an_empty_step_blank(device):
    loads = [torch.tensor(load, device=device) for load in ([1, 3], [0, 0], [30, 10])]
    bands = [band.get_paths()[0] for band in plot_load_history(loads).collections]

    def experts_at(step, height):
        return [e for e, band in enumerate(bands) if band.contains_point((step + 0.5, height))]

    assert [experts_at(0, height) for height in (0.24, 0.26, 0.99)] == [[0], [1], [1]]
    assert experts_at(1, 0.5) == []
    assert [experts_at(2, height) for height in (0.74, 0.76)] == [[0], [1]]


def test_routing_adds_repeats_and_skips_empty_slots():
    ax = plot_routing([[2, 0], [1, 1], [3, 3]], [[0.75, 0.25], [0.5, 0.1], [0, 0]], 3)
    printed = {text.get_position(): text.get_text() for text in ax.texts}
    assert printed == {(2, 0): "0.75", (0, 0): "0.25", (1, 1): "0.60"}
    assert np.allclose([cell.get_center() for cell in ax.patches], list(printed))
    heavy, light, _ = (cell.get_facecolor() for cell in ax.patches)
    assert to_hex(heavy) == to_hex(expert_color(2)) and heavy[3] > light[3]


def test_a_large_grid_prints_no_numbers_and_takes_scaled_weights():
    ax = plot_routing([[63]], [[2.5]], 64)
    assert len(ax.patches) == 1 and not ax.texts


def test_token_labels_stay_text():
    tokens = [r"$\notacommand$", "<b>"]
    ax = plot_routing([[0], [1]], [[1.0], [1.0]], 2, tokens=tokens)
    ax.figure.canvas.draw()  # as maths, the first label would raise here
    assert [label.get_text() for label in ax.get_yticklabels()] == tokens


def test_routing_draws_on_axes_that_share_their_labels():
    axes = Figure().subplots(1, 2, sharey=True)
    for ax in axes:
        plot_routing([[0], [1]], [[1.0], [1.0]], 2, tokens=["a", "b"], ax=ax)
    assert [label.get_text() for label in axes[0].get_yticklabels()] == ["a", "b"]


def test_given_axes_are_used_and_no_figure_is_opened():
    a, b, c = Figure().subplots(1, 3)
    assert plot_load([1], ax=a) is a
    assert plot_load_history([[1]], ax=b) is b
    assert plot_routing([[0]], [[1]], 1, ax=c) is c
    assert not plt.get_fignums()


@pytest.mark.parametrize(
    ("call", "kind", "message"),
    [
        (lambda: plot_load([[1, 2]]), ValueError, r"load .* shape \[E\], got \[1, 2\]"),
        (lambda: plot_load([]), ValueError, r"load .* non-empty .* got \[0\]"),
        (lambda: plot_load([1, -2]), ValueError, "load .* at least 0, got -2"),
        (lambda: plot_load([float("nan")]), ValueError, "load must be finite .* got nan"),
        (lambda: plot_load({"a": 1}), TypeError, "load must be numbers"),
        (lambda: plot_load_history([[1, 2], [3]]), TypeError, r"loads .* \[steps, E\]"),
        (lambda: plot_routing([[5]], [[1]], 4), ValueError, r"expert_ids .* 0\.\.4, got 5"),
        (lambda: plot_routing([[0.5]], [[1]], 4), ValueError, "expert_ids .* got 0.5"),
        (lambda: plot_routing([[0]], [[1, 1]], 4), ValueError, r"weights .* \[1, 1\], got"),
        (lambda: plot_routing([[0]], [[1]], 4, tokens="ab"), ValueError, "1 labels, got 2"),
        (lambda: plot_routing([[0]] * 4097, [[1]] * 4097, 4), ValueError, "4096 slots, got 4097"),
        (lambda: expert_color(-1), ValueError, "expert must be at least 0, got -1"),
    ],
)
def test_bad_input_is_named_before_a_figure_opens(call, kind, message):
    with pytest.raises(kind, match=message):
        call()
    assert not plt.get_fignums()


def test_each_of_many_experts_has_its_own_colour():
    assert len({expert_color(expert).lower() for expert in range(256)}) == 256


def test_style_cycles_through_the_experts_colours():
    with mpl.rc_context():
        use_style()
        ax = Figure().subplots()
        colors = [ax.plot([0])[0].get_color() for _ in range(8)]
    assert colors == [expert_color(expert) for expert in range(8)]


def test_missing_matplotlib_names_the_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "matplotlib", None)
    monkeypatch.delitem(sys.modules, "moe_ref.plots")
    with pytest.raises(ImportError, match=r"moe_ref\[plots\]"):
        importlib.import_module("moe_ref.plots")
