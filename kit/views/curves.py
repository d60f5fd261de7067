"""Figures of a quantity along a text: loss, entropy and passkey retrieval."""

from collections.abc import Mapping

import numpy as np
import pandas as pd
from matplotlib import colormaps
from matplotlib.axes import Axes
from matplotlib.cm import ScalarMappable
from matplotlib.colors import Normalize
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from kit.views.figures import GREY, colour, figure_and_axes, finish, legend

RECENT = "recent text only"  # the label of the baseline that reads no distant text


def binned(frame: pd.DataFrame, bins: int) -> pd.DataFrame:
    """Means over runs of rows, indexed by the middle of each run."""
    groups = np.arange(len(frame)) * bins // len(frame)
    return frame.groupby(groups).mean().set_axis(frame.index.to_series().groupby(groups).mean())


def plot_losses(
    losses: Mapping[str, pd.DataFrame], trained_length: int, *, baseline: str | None = None, ax: Axes | None = None
) -> Figure:
    """Loss by position. Each frame has a row for each position and a column for each document."""
    _, ax = figure_and_axes(ax, 9.0, 4.2)
    for index, (label, frame) in enumerate((label, frame) for label, frame in losses.items() if label != baseline):
        _plot_band(ax, binned(frame, 16), label, colour(index), "-")
    if baseline is not None and baseline in losses:
        _plot_band(ax, binned(losses[baseline], 16), baseline, "black", ":")
    ax.axvline(trained_length, color=GREY, linestyle="--", linewidth=1, label="trained length")
    documents = max((frame.shape[1] for frame in losses.values()), default=1)
    title = "Loss by position" + (f": mean and range of {documents} documents" if documents > 1 else "")
    return finish(ax, xlabel="position (tokens)", ylabel="loss (nats)", title=title)


def _plot_band(ax: Axes, frame: pd.DataFrame, label: str, shade: str, style: str) -> None:
    ax.plot(frame.index, frame.mean(axis=1), color=shade, linestyle=style, label=label)
    ax.fill_between(frame.index, frame.min(axis=1), frame.max(axis=1), color=shade, alpha=0.13, linewidth=0)


def plot_entropy(entropy: pd.DataFrame, *, ax: Axes | None = None) -> Figure:
    """`entropy` has a row for each position and a column for each layer."""
    figure, ax = figure_and_axes(ax)
    layers = ScalarMappable(Normalize(entropy.columns.min() - 0.5, entropy.columns.max() + 0.5), colormaps["viridis"])
    means = binned(entropy, 48)
    for layer in entropy:
        ax.plot(means.index, means[layer], color=layers.to_rgba(layer))
    ax.plot(means.index, np.log(means.index + 1), color=GREY, linestyle=":", label="uniform attention")
    ax.set(xlabel="query position (tokens)", ylabel="entropy (nats), mean of heads", title="How widely heads attend")
    figure.colorbar(layers, ax=ax, label="layer", ticks=MaxNLocator(integer=True))
    legend(ax, loc="upper left")
    return figure


def plot_passkey(table: pd.DataFrame, *, ax: Axes | None = None) -> Figure:
    """Accuracy by length and depth, with the control in the first column and the counts in the cells."""
    figure, ax = figure_and_axes(ax, 6.4, 3.4)
    cells = table.set_index(["depth", "control", "length"]).unstack(["control", "length"])
    columns = sorted(cells["accuracy"].columns, key=lambda column: (not column[0], column[1]))
    accuracy, correct, trials = (cells[name][columns].to_numpy() for name in ("accuracy", "correct", "trials"))
    image = ax.imshow(accuracy, cmap="viridis", vmin=0, vmax=1, aspect="auto")
    for (row, column), share in np.ndenumerate(accuracy):
        count = f"{correct[row, column]:.0f}/{trials[row, column]:.0f}"
        ax.text(column, row, count, ha="center", va="center", color="white" if share < 0.6 else "black")
    ax.axvline(0.5, color="white", linewidth=4)
    ax.set_xticks(range(len(columns)), [f"{length:,}" + "\ncontrol" * control for control, length in columns])
    ax.set_yticks(range(len(cells)), [f"{depth:.0%}" for depth in cells.index])
    ax.set(xlabel="prompt length (tokens)", ylabel="depth of the key", title="Passkey retrieval")
    figure.colorbar(image, ax=ax, label="accuracy")
    return figure
