"""Figures of a rotary embedding. A `pairs` frame is one that `RopeSpec.table` gives."""

from collections.abc import Mapping

import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from kit.display.figures import GREY, draw_columns, figure_and_axes, finish

PAIR = "RoPE dimension pair (fast to slow)"


def plot_wavelengths(
    pairs: Mapping[str, pd.DataFrame], trained_length: int, *, ax: Axes | None = None
) -> Figure:
    """Each pair's wavelength under each named scaling, against the trained length."""
    ax = _by_pair(ax, pairs, "wavelength", "The wavelength of each pair")
    label = f"trained length ({trained_length:,})"
    ax.axhline(trained_length, color=GREY, linestyle="--", label=label)
    first = next(iter(pairs.values()))
    unfinished = first.index[~first["full_turn"]]
    if not unfinished.empty:
        edges = (unfinished[0] - 0.5, unfinished[-1] + 0.5)
        ax.axvspan(*edges, color="0.9", label="no full rotation in training")
    return finish(ax, legend_below=True, yscale="log", ylabel="wavelength (tokens)")


def plot_stretch(pairs: Mapping[str, pd.DataFrame], *, ax: Axes | None = None) -> Figure:
    """What each scaling multiplies each pair's wavelength by."""
    ax = _by_pair(ax, pairs, "stretch", "How much each pair is slowed")
    return finish(ax, legend_below=True, ylabel="wavelength / unscaled wavelength")


def _by_pair(ax: Axes | None, pairs: Mapping[str, pd.DataFrame], column: str, title: str) -> Axes:
    _, ax = figure_and_axes(ax)
    lines = pd.DataFrame({label: frame[column] for label, frame in pairs.items()})
    draw_columns(ax, lines, marker="o", markersize=3)
    ax.set(xlabel=PAIR, title=title)
    return ax
