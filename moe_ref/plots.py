"""Load and routing plots, and the guide's style. Needs ``pip install "moe_ref[plots]"``."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from moe_ref._checks import check_int

try:
    import matplotlib as mpl
    import matplotlib.pyplot as plt
    from matplotlib.axes import Axes
    from matplotlib.patches import Rectangle
    from matplotlib.rcsetup import cycler
    from matplotlib.ticker import MaxNLocator, PercentFormatter
except ImportError as error:
    raise ImportError('moe_ref.plots needs matplotlib: pip install "moe_ref[plots]"') from error

__all__ = ["expert_color", "plot_load", "plot_load_history", "plot_routing", "use_style"]

# Okabe and Ito's palette, which colour-blind readers can tell apart, with grey for its black.
_COLORS = ("#0072B2", "#E69F00", "#009E73", "#CC79A7", "#56B4E9", "#D55E00", "#F0E442", "#777777")
# plot_routing draws a rectangle for each slot. Well before this many, they are too small to see.
_MAX_SLOTS = 4096
_MAX_LABELLED = 16  # on a wider or taller grid, the printed weights would not fit their cells


def plot_load(load: Any, *, ax: Axes | None = None) -> Axes:
    """Draw a bar for each expert and a dashed line at even load.

    Args:
        load: ``[E]`` counts, such as ``MoEOutput.load``.
        ax: The axes to draw on, which are returned. By default those of a new figure.
    """
    counts = _as_array("load", load, ("E",))
    ax = plt.subplots()[1] if ax is None else ax
    experts = range(len(counts))
    ax.bar(experts, counts, color=[expert_color(expert) for expert in experts])
    ax.axhline(counts.mean(), color="black", linestyle="--", linewidth=1)
    ax.xaxis.set_major_locator(MaxNLocator("auto", integer=True, min_n_ticks=1))
    ax.set(xlabel="expert", ylabel="tokens", xlim=(-0.6, len(counts) - 0.4))
    return ax


def plot_load_history(loads: Any, *, ax: Axes | None = None) -> Axes:
    """Stack each expert's share of the load against the step, with expert 0 at the bottom.

    Even routing gives bands of equal height. If routing collapses, a few bands fill the plot.

    Args:
        loads: ``[steps, E]`` counts, or a list with one ``load`` for each step.
        ax: The axes to draw on, which are returned. By default those of a new figure.
    """
    counts = _as_array("loads", loads, ("steps", "E"))
    totals = counts.sum(axis=1, keepdims=True)
    shares = counts / np.where(totals > 0, totals, 1)
    ax = plt.subplots()[1] if ax is None else ax
    # Step i fills the interval from i to i + 1, so that a single step shows too.
    bands = np.vstack([shares, shares[-1:]]).T
    colors = [expert_color(expert) for expert in range(len(bands))]
    ax.stackplot(np.arange(len(shares) + 1), bands, colors=colors, step="post", linewidth=0)
    ax.yaxis.set_major_formatter(PercentFormatter(1))
    ax.set(xlabel="step", ylabel="share of the load", xlim=(0, len(shares)), ylim=(0, 1))
    return ax


def plot_routing(
    expert_ids: Any,
    weights: Any,
    num_experts: int,
    *,
    tokens: Sequence[str] | None = None,
    ax: Axes | None = None,
) -> Axes:
    """Draw a grid of tokens by experts, in which a chosen cell is shaded by its weight.

    Empty slots stay blank and repeats add up. A grid of up to 16 by 16 prints the weights too.

    Args:
        expert_ids: ``[T, K]``, at most 4,096 slots. ``Routing.kept_ids`` leaves out dropped slots.
        weights: ``[T, K]``.
        num_experts: The number of experts, E.
        tokens: A label for each token, shown as plain text.
        ax: The axes to draw on, which are returned. By default those of a new figure.
    """
    check_int("num_experts", num_experts, minimum=1)
    cells, num_tokens = _cells(expert_ids, weights, num_experts)
    if tokens is not None and len(tokens) != num_tokens:
        raise ValueError(f"tokens must hold {num_tokens} labels, got {len(tokens)}")

    ax = plt.subplots()[1] if ax is None else ax
    heaviest = max([1.0, *cells.values()])
    for (token, expert), weight in cells.items():
        shade = (expert_color(expert), 0.2 + 0.6 * weight / heaviest)
        ax.add_patch(Rectangle((expert - 0.46, token - 0.44), 0.92, 0.88, facecolor=shade))
        if max(num_tokens, num_experts) <= _MAX_LABELLED:
            ax.text(expert, token, f"{weight:.2f}", ha="center", va="center")
    ax.xaxis.set_major_locator(MaxNLocator("auto", integer=True, min_n_ticks=1))
    if tokens is None:
        ax.yaxis.set_major_locator(MaxNLocator("auto", integer=True, min_n_ticks=1))
    else:
        ax.set_yticks(range(num_tokens), [str(token) for token in tokens], parse_math=False)
    ax.set(xlabel="expert", xlim=(-0.5, num_experts - 0.5))
    ax.set(ylabel="token", ylim=(num_tokens - 0.5, -0.5))
    return ax


def _cells(
    expert_ids: Any, weights: Any, num_experts: int
) -> tuple[dict[tuple[int, int], float], int]:
    """Return the weight of each chosen pair of token and expert, and the number of tokens."""
    ids = _as_array("expert_ids", expert_ids, ("T", "K"))
    if ids.size > _MAX_SLOTS:
        raise ValueError(
            f"expert_ids must hold at most {_MAX_SLOTS} slots, got {ids.size}; draw a slice"
        )
    if len(bad := ids[(ids > num_experts) | (ids % 1 != 0)]):
        raise ValueError(f"expert_ids must be integers in 0..{num_experts}, got {bad[0]:g}")
    values = _as_array("weights", weights, ("T", "K"))
    if values.shape != ids.shape:
        raise ValueError(f"weights must have shape {list(ids.shape)}, got {list(values.shape)}")
    cells: dict[tuple[int, int], float] = {}
    for token, slot in np.argwhere(ids < num_experts):
        cell = (int(token), int(ids[token, slot]))
        cells[cell] = cells.get(cell, 0.0) + values[token, slot]
    return cells, len(ids)


def expert_color(expert: int) -> str:
    """Return the colour that every plot uses for this expert, as ``#rrggbb``.

    The first eight experts have a fixed palette. For later experts, the hue advances by the golden
    angle each time, so that neighbouring experts look different.
    """
    check_int("expert", expert, minimum=0)
    if expert < len(_COLORS):
        return _COLORS[expert]
    return mpl.colors.to_hex(tuple(mpl.colors.hsv_to_rgb((expert * 0.618034 % 1, 0.55, 0.8))))


def use_style() -> None:
    """Change matplotlib's global defaults to the style of the guide's figures."""
    mpl.rcParams.update(
        {
            "figure.figsize": (7.2, 3.2),
            "figure.dpi": 130,
            "figure.facecolor": "white",  # stays legible on a dark page
            "figure.constrained_layout.use": True,
            "axes.prop_cycle": cycler(color=_COLORS),
            "axes.spines.top": False,
            "axes.spines.right": False,
            "axes.titlesize": 10,
            "font.size": 9,
            "legend.frameon": False,
        }
    )


def _as_array(name: str, values: Any, shape: tuple[str, ...]) -> NDArray[np.float64]:
    """Copy ``values`` to the host. ``shape`` names its axes, none of which may be empty."""
    wanted = f"[{', '.join(shape)}]"
    try:
        array = np.array(_as_lists(values), dtype=np.float64)
    except (TypeError, ValueError) as error:
        raise TypeError(f"{name} must be numbers of shape {wanted}, got {values!r:.80}") from error
    if array.ndim != len(shape) or array.size == 0:
        raise ValueError(f"{name} must have a non-empty shape {wanted}, got {list(array.shape)}")
    if len(bad := array[~np.isfinite(array) | (array < 0)]):
        raise ValueError(f"{name} must be finite and at least 0, got {bad[0]:g}")
    return array


def _as_lists(values: Any) -> Any:
    # Unlike numpy(), tolist() works for a tensor that is on a GPU, is in bf16 or has a gradient.
    if isinstance(values, list | tuple):
        return [_as_lists(value) for value in values]
    return values.tolist() if hasattr(values, "tolist") else values
