"""Figures of rotary frequencies. A `pairs` frame has a row for each rotary pair, as `RopeSpec.table` gives."""

import math
from collections.abc import Mapping

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from kit.views.figures import GREY, colour, figure_and_axes, label_layers, legend


def plot_wavelengths(pairs: Mapping[str, pd.DataFrame], trained_length: int, *, ax: Axes | None = None) -> Figure:
    """Each pair's wavelength under each named scaling, against the trained length."""
    figure, ax = figure_and_axes(ax)
    _plot_by_pair(ax, pairs, "wavelength")
    ax.axhline(trained_length, color=GREY, linestyle="--", label=f"trained length ({trained_length:,})")
    first = next(iter(pairs.values()))
    if len(unfinished := first.index[~first["full_turn"]]):
        ax.axvspan(unfinished[0] - 0.5, unfinished[-1] + 0.5, color="0.9", label="no full turn in training")
    ax.set(yscale="log", ylabel="wavelength (tokens)", title="How far each pair goes in one turn")
    legend(ax, loc="upper left")
    return figure


def _plot_by_pair(ax: Axes, pairs: Mapping[str, pd.DataFrame], column: str) -> None:
    for index, (label, frame) in enumerate(pairs.items()):
        ax.plot(frame.index, frame[column], marker="o", markersize=3, color=colour(index), label=label)
    ax.xaxis.set_major_locator(MaxNLocator(integer=True))
    ax.set_xlabel("rotary pair (fast to slow)")
    ax.grid(alpha=0.3)


def plot_stretch(pairs: Mapping[str, pd.DataFrame], *, ax: Axes | None = None) -> Figure:
    """What each scaling multiplies each pair's wavelength by."""
    figure, ax = figure_and_axes(ax)
    _plot_by_pair(ax, pairs, "stretch")
    ax.set(ylabel="wavelength / unscaled wavelength", title="How much each pair is slowed")
    legend(ax, loc="upper left")
    return figure


def plot_decay(decay: pd.DataFrame, trained_length: int, *, ax: Axes | None = None) -> Figure:
    """`decay` has a row for each distance and a column for each scaling."""
    figure, ax = figure_and_axes(ax)
    for index, label in enumerate(decay):
        ax.plot(decay.index, decay[label], color=colour(index), label=label)
    ax.axvline(trained_length, color=GREY, linestyle="--")
    ax.set(xscale="log", xlabel="distance (tokens)", ylabel="score / unscaled score at distance 0")
    ax.set_title("How a matching key's score fades")
    ax.grid(alpha=0.3)
    legend(ax, loc="lower left")
    return figure


def plot_pair_scores(table: pd.DataFrame, title: str, *, ax: Axes | None = None) -> Figure:
    """One score by rotary pair, as `PairScores.table` holds it."""
    figure, ax = figure_and_axes(ax, 7.5, 3.4)
    places = np.arange(len(table))
    for index, part in enumerate(("content", "position")):
        ax.bar(
            places + 0.4 * index - 0.2, table[part], 0.4, color=colour(index), label=f"{part}: {table[part].sum():.4g}"
        )
    ax.plot(places, table["score"], "k_", markersize=12, label=f"score: {table['score'].sum():.4g}")
    ax.axhline(0, color=GREY, linewidth=0.8)
    shown = sorted({*places[:: math.ceil(len(table) / 17)], places[-1]})
    ax.set_xticks(shown, map(str, table.index[shown]))
    ax.set(xlabel="rotary pair (fast to slow)", ylabel="part of the scaled score", title=title)
    legend(ax)
    return figure


def plot_pair_usage(usage: pd.DataFrame, *, ax: Axes | None = None) -> Figure:
    """`usage` has a row for each layer and a column for each pair. Each row is drawn as shares of its sum."""
    figure, ax = figure_and_axes(ax, 7.5, 3.4)
    image = ax.imshow(usage.div(usage.sum(axis=1), axis=0), cmap="magma_r", vmin=0, aspect="auto")
    label_layers(ax, usage.index)
    ax.set(xlabel="rotary pair (fast to slow)", title="Which pairs q and k use")
    figure.colorbar(image, ax=ax, label="share of the layer's |q| |k|")
    return figure
