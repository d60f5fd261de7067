"""Figures of rotary frequencies. A `pairs` frame has a row for each RoPE pair, as `RopeSpec.table` gives."""

import math
from collections.abc import Mapping

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator
from matplotlib.transforms import ScaledTranslation

from kit.views.figures import GREY, colour, figure_and_axes, label_layers, legend


def plot_wavelengths(pairs: Mapping[str, pd.DataFrame], trained_length: int, *, ax: Axes | None = None) -> Figure:
    """Each pair's wavelength under each named scaling, against the trained length."""
    figure, ax = figure_and_axes(ax)
    _plot_by_pair(ax, pairs, "wavelength")
    ax.axhline(trained_length, color=GREY, linestyle="--", label=f"trained length ({trained_length:,})")
    first = next(iter(pairs.values()))
    if len(unfinished := first.index[~first["full_turn"]]):
        ax.axvspan(unfinished[0] - 0.5, unfinished[-1] + 0.5, color="0.9", label="no full rotation in training")
    ax.set(yscale="log", ylabel="wavelength (tokens)", title="The wavelength of each pair")
    legend_below(ax)
    return figure


def legend_below(ax: Axes) -> None:
    """Under the axis label, where it can cover no curve."""
    under = ax.transAxes + ScaledTranslation(0, -0.45, ax.figure.dpi_scale_trans)
    columns = 1 if max(map(len, ax.get_legend_handles_labels()[1]), default=0) > 26 else 2
    legend(ax, loc="upper center", bbox_to_anchor=(0.5, 0), bbox_transform=under, ncols=columns, frameon=False)


def _plot_by_pair(ax: Axes, pairs: Mapping[str, pd.DataFrame], column: str) -> None:
    for index, (label, frame) in enumerate(pairs.items()):
        ax.plot(frame.index, frame[column], marker="o", markersize=3, color=colour(index), label=label)
    ax.xaxis.set_major_locator(MaxNLocator(integer=True))
    ax.set_xlabel("RoPE dimension pair (fast to slow)")
    ax.grid(alpha=0.3)


def plot_stretch(pairs: Mapping[str, pd.DataFrame], *, ax: Axes | None = None) -> Figure:
    """What each scaling multiplies each pair's wavelength by."""
    figure, ax = figure_and_axes(ax)
    _plot_by_pair(ax, pairs, "stretch")
    ax.set(ylabel="wavelength / unscaled wavelength", title="How much each pair is slowed")
    legend_below(ax)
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
    legend_below(ax)
    return figure


def plot_distances(distances: pd.DataFrame, trained_length: int, *, ax: Axes | None = None) -> Figure:
    """`distances` has a row for each true distance and a column for each remapping, NaN where a key is hidden."""
    figure, ax = figure_and_axes(ax)
    furthest = distances.index[-1]
    top = 1.25 * max([trained_length, *distances.max()])
    ax.axhspan(trained_length, top, color="0.9", label="distances not seen in training")
    ax.plot([0, furthest], [0, furthest], color=GREY, linestyle=":", label="true distance")
    for index, (label, used) in enumerate(distances.items()):
        # A few sinks at the far end are too short a line to see.
        ax.plot(used.index, used, color=colour(index + 1), marker="o", markersize=4, markevery=[-1], label=label)
    ax.set(xlabel="true distance (tokens)", ylabel="distance used (tokens)", ylim=(0, top))
    ax.set_title("The distance that each remapping uses")
    ax.grid(alpha=0.3)
    legend_below(ax)
    return figure


def plot_fit_history(history: pd.DataFrame, best_step: int, *, ax: Axes | None = None) -> Figure:
    """The validation loss at each step of a fit that measured it. Step 0 is YaRN."""
    figure, ax = figure_and_axes(ax)
    losses = history["validation_loss"].dropna()
    ax.axhline(losses[0], color=colour(0), linestyle="--", label="yarn")
    ax.plot(losses.index, losses, marker="o", markersize=4, color=colour(1), label="fitted")
    ax.plot(
        best_step, losses[best_step], "o", markersize=11, fillstyle="none", color="black", label="the step that is kept"
    )
    ax.xaxis.set_major_locator(MaxNLocator(integer=True))
    ax.set(xlabel="step", ylabel="validation loss (nats)", title="Loss past the trained length")
    ax.grid(alpha=0.3)
    legend_below(ax)
    return figure


def plot_pair_scores(table: pd.DataFrame, title: str, *, ax: Axes | None = None) -> Figure:
    """One score by RoPE pair, as `PairScores.table` holds it."""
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
    ax.set(xlabel="RoPE dimension pair (fast to slow)", ylabel="part of the scaled score", title=title)
    legend(ax)
    return figure


def plot_pair_usage(usage: pd.DataFrame, *, ax: Axes | None = None) -> Figure:
    """`usage` has a row for each layer and a column for each pair. Each row is drawn as shares of its sum."""
    figure, ax = figure_and_axes(ax, 7.5, 3.4)
    image = ax.imshow(usage.div(usage.sum(axis=1), axis=0), cmap="magma_r", vmin=0, aspect="auto")
    label_layers(ax, usage.index)
    ax.set(xlabel="RoPE dimension pair (fast to slow)", title="Which pairs q and k use")
    figure.colorbar(image, ax=ax, label="share of the layer's |q| |k|")
    return figure
