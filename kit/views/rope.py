"""Figures of rotary frequencies. A `pairs` frame has a row for each RoPE pair, as `RopeSpec.table` gives."""

import math
from collections.abc import Mapping

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from kit.views.figures import GREY, colour, draw_columns, figure_and_axes, finish, layer_map, legend

PAIR = "RoPE dimension pair (fast to slow)"


def plot_wavelengths(pairs: Mapping[str, pd.DataFrame], trained_length: int, *, ax: Axes | None = None) -> Figure:
    """Each pair's wavelength under each named scaling, against the trained length."""
    ax = _by_pair(ax, pairs, "wavelength", "The wavelength of each pair")
    ax.axhline(trained_length, color=GREY, linestyle="--", label=f"trained length ({trained_length:,})")
    first = next(iter(pairs.values()))
    if len(unfinished := first.index[~first["full_turn"]]):
        ax.axvspan(unfinished[0] - 0.5, unfinished[-1] + 0.5, color="0.9", label="no full rotation in training")
    return finish(ax, legend_below=True, yscale="log", ylabel="wavelength (tokens)")


def plot_stretch(pairs: Mapping[str, pd.DataFrame], *, ax: Axes | None = None) -> Figure:
    """What each scaling multiplies each pair's wavelength by."""
    ax = _by_pair(ax, pairs, "stretch", "How much each pair is slowed")
    return finish(ax, legend_below=True, ylabel="wavelength / unscaled wavelength")


def _by_pair(ax: Axes | None, pairs: Mapping[str, pd.DataFrame], column: str, title: str) -> Axes:
    _, ax = figure_and_axes(ax)
    draw_columns(ax, pd.DataFrame({label: frame[column] for label, frame in pairs.items()}), marker="o", markersize=3)
    ax.set(xlabel=PAIR, title=title)
    return ax


def plot_decay(decay: pd.DataFrame, trained_length: int, *, ax: Axes | None = None) -> Figure:
    """`decay` has a row for each distance and a column for each scaling."""
    _, ax = figure_and_axes(ax)
    draw_columns(ax, decay)
    ax.axvline(trained_length, color=GREY, linestyle="--")
    ax.set(xscale="log", xlabel="distance (tokens)", ylabel="score / unscaled score at distance 0")
    return finish(ax, legend_below=True, title="How a matching key's score fades")


def plot_distances(distances: pd.DataFrame, trained_length: int, *, ax: Axes | None = None) -> Figure:
    """`distances` has a row for each true distance and a column for each remapping, NaN where a key is hidden."""
    _, ax = figure_and_axes(ax)
    furthest = distances.index[-1]
    top = 1.25 * max([trained_length, *distances.max()])
    ax.axhspan(trained_length, top, color="0.9", label="distances not seen in training")
    ax.plot([0, furthest], [0, furthest], color=GREY, linestyle=":", label="true distance")
    for index, (label, used) in enumerate(distances.items()):
        # A few sinks at the far end are too short a line to see.
        ax.plot(used.index, used, color=colour(index + 1), marker="o", markersize=4, markevery=[-1], label=label)
    ax.set(xlabel="true distance (tokens)", ylabel="distance used (tokens)", ylim=(0, top))
    return finish(ax, legend_below=True, title="The distance that each remapping uses")


def plot_fit_history(history: pd.DataFrame, best_step: int, *, ax: Axes | None = None) -> Figure:
    """The validation loss at each step of a fit that measured it. Step 0 is YaRN."""
    _, ax = figure_and_axes(ax)
    losses = history["validation_loss"].dropna()
    ax.axhline(losses[0], color=colour(0), linestyle="--", label="yarn")
    ax.plot(losses.index, losses, marker="o", markersize=4, color=colour(1), label="fitted")
    ax.plot(best_step, losses[best_step], "ko", markersize=11, fillstyle="none", label="the step that is kept")
    ax.set(xlabel="step", ylabel="validation loss (nats)")
    return finish(ax, legend_below=True, title="Loss past the trained length")


def plot_pair_scores(table: pd.DataFrame, title: str, *, ax: Axes | None = None) -> Figure:
    """One score by RoPE pair, as `PairScores.table` holds it."""
    figure, ax = figure_and_axes(ax, 7.5, 3.4)
    places = np.arange(len(table))
    for index, part in enumerate(("content", "position")):
        label = f"{part}: {table[part].sum():.4g}"
        ax.bar(places + 0.4 * index - 0.2, table[part], 0.4, color=colour(index), label=label)
    ax.plot(places, table["score"], "k_", markersize=12, label=f"score: {table['score'].sum():.4g}")
    ax.axhline(0, color=GREY, linewidth=0.8)
    shown = sorted({*places[:: math.ceil(len(table) / 17)], places[-1]})
    ax.set_xticks(shown, map(str, table.index[shown]))
    ax.set(xlabel=PAIR, ylabel="part of the scaled score", title=title)
    legend(ax, loc="best")
    return figure


def plot_pair_usage(usage: pd.DataFrame, *, ax: Axes | None = None) -> Figure:
    """`usage` has a row for each layer and a column for each pair. Each row is drawn as shares of its sum."""
    shares, (_, ax) = usage.div(usage.sum(axis=1), axis=0).rename_axis(columns=PAIR), figure_and_axes(ax, 7.5, 3.4)
    return layer_map(ax, shares, "Which pairs q and k use", "share of the layer's |q| |k|", cmap="magma_r", vmin=0)
