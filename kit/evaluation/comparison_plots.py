"""The figures of a comparison: loss by position, and the perplexity of far tokens."""

import textwrap
from collections.abc import Collection, Mapping
from typing import TypedDict

import numpy as np
import pandas as pd
import torch
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import LogLocator, MaxNLocator, NullFormatter
from torch import Tensor

from kit.display.figures import COLOURS, GREY, binned, colour, figure_and_axes, legend_on_top
from kit.errors import KitError, check_integer
from kit.evaluation.measure import RECENT

POINTS = 16  # on each curve
LINE_STYLES = ("-", "--", "-.")


class _Style(TypedDict):
    color: str
    linestyle: str


def plot_losses(
    losses: Mapping[str, Tensor], trained_length: int, *, ax: Axes | None = None
) -> Figure:
    """Plot loss against position, with a curve for each of several `loss_by_position` results.

    With several documents, each curve has a band of one standard error.

    Args:
        losses: A dict from each curve's label to its losses, [T - 1] or [documents, T - 1].
        trained_length: The position to mark with a dashed line.
        ax: The axes to draw on. The default is a new figure.

    Example:
        >>> losses = {"unscaled": kit.loss_by_position(model, ids)}
        >>> with kit.scale_rope(model, "linear", factor=4):
        ...     losses["linear"] = kit.loss_by_position(model, ids)
        >>> figure = kit.plot_losses(losses, model.config.max_position_embeddings)
    """
    values = list(losses.values()) if isinstance(losses, Mapping) else []
    if not values or not all(isinstance(value, Tensor) for value in values):
        raise KitError(
            'losses must be a dict such as {"yarn": kit.loss_by_position(model, input_ids)}.'
        )
    trained_length = check_integer("trained_length", trained_length)
    frames = {str(label): by_position(one) for label, one in losses.items()}
    return draw_losses(frames, trained_length, ax=ax)


def plot_ranges(table: pd.DataFrame, trained_length: int, *, ax: Axes | None = None) -> Figure:
    """Loss by position from a table's `ppl a-b` columns, with a point in the middle of each."""
    ranges = table.filter(regex=r"^ppl \d+-\d+$")
    edges = [name.removeprefix("ppl ").split("-") for name in ranges]
    middles = [(int(start) + int(stop)) / 2 for start, stop in edges]
    frames = {label: np.log(row).set_axis(middles).to_frame() for label, row in ranges.iterrows()}
    return draw_losses(frames, trained_length, ax=ax, marker="o")


def by_position(losses: Tensor) -> pd.DataFrame:
    """`losses` with a row for each position, and a column for each document."""
    columns = torch.atleast_2d(losses).T.cpu().numpy()
    return pd.DataFrame(columns, index=range(1, len(columns) + 1))


def draw_losses(
    losses: Mapping[str, pd.DataFrame],
    trained_length: int,
    *,
    ax: Axes | None = None,
    marker: str = "",
) -> Figure:
    """Loss by position, from the frames of `by_position`."""
    figure, ax = figure_and_axes(ax, 7.5, 4.2)
    frames = {label: binned(frame, POINTS) for label, frame in losses.items()}
    difficulty = _difficulty(frames.values()) if len(frames) > 1 else 0
    for label, style in styles_of(frames).items():
        mean = frames[label].mean(axis=1)
        with np.errstate(invalid="ignore"):  # an infinite loss gets no band
            error = (frames[label] - difficulty).sem(axis=1).reindex(mean.index)
        low, high = mean - error, mean + error
        ax.plot(mean.index, mean, label=in_legend(label), linewidth=1.2, marker=marker, **style)
        ax.fill_between(mean.index, low, high, color=style["color"], alpha=0.15, linewidth=0)
    mark = f"{trained_length:,} tokens"
    ax.axvline(trained_length, color=GREY, linestyle="--", linewidth=1, label=mark)

    title = "Loss by position"
    documents = max(frame.shape[1] for frame in frames.values())
    if documents > 1:
        title += f", {documents} documents"
    ax.set_title(title, fontsize="medium")
    ax.set(xlabel="position (tokens)", ylabel="loss (nats)")
    ax.xaxis.set_major_locator(MaxNLocator("auto", integer=True, steps=[1, 2, 4, 5, 10]))
    ax.grid(alpha=0.3)
    legend_on_top(ax)
    return figure


def _difficulty(frames: Collection[pd.DataFrame]) -> pd.DataFrame:
    """How much harder each document is for every method, which a band should not show as error."""
    offsets = [frame.sub(frame.mean(axis=1), axis=0) for frame in frames]
    return pd.concat(offsets).groupby(level=0).median()


def plot_far(perplexities: pd.DataFrame, count: int, *, ax: Axes | None = None) -> Figure:
    """`perplexities` has a row for each method: its perplexity, and the ends of its interval."""
    figure, ax = figure_and_axes(ax, 4.5, 1.2 + 0.4 * len(perplexities))
    for row, (label, style) in enumerate(styles_of(perplexities.index).items()):
        value, low, high = perplexities.loc[label]
        ax.plot([low, high], [row, row], color=style["color"])
        ax.plot(value, row, "o", color=style["color"], markersize=4)
        ax.text(
            0.02,
            row - 0.12,
            f"{textwrap.shorten(label, 34)}: {value:.3g}",
            transform=ax.get_yaxis_transform(),
            va="bottom",
            fontsize="x-small",
            parse_math=False,
        )
    baseline, _, _ = perplexities.loc[RECENT]
    ax.axvline(baseline, color="black", linestyle=":", linewidth=0.8)

    ax.set_title(f"{count:,} far tokens", fontsize="medium")
    ax.set(xscale="log", xlabel="perplexity, with 95% interval")
    ax.set(yticks=[], ylim=(len(perplexities) - 0.6, -0.8))
    ax.xaxis.set_major_formatter("{x:g}")
    ax.xaxis.set_minor_formatter(NullFormatter())
    ax.xaxis.set_major_locator(LogLocator(subs=(1, 3)))
    return figure


def in_legend(label: str) -> str:
    """matplotlib leaves out a label that starts with an underscore, as a function's name may."""
    return f" {label}" if label.startswith("_") else label


def styles_of(labels: Collection[str]) -> dict[str, _Style]:
    """A colour for each label, and once those run out another kind of line, baseline last."""
    styles: dict[str, _Style] = {}
    methods = [label for label in labels if label != RECENT]
    for index, label in enumerate(methods):
        line_style = LINE_STYLES[index // len(COLOURS) % len(LINE_STYLES)]
        styles[label] = {"color": colour(index), "linestyle": line_style}
    if RECENT in labels:
        styles[RECENT] = {"color": "black", "linestyle": ":"}
    return styles
