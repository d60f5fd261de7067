"""What every figure shares. Figures are made without pyplot, so none leaks and none shows twice."""

import io
import math
import textwrap
from typing import Any, cast

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.legend import Legend
from matplotlib.ticker import MaxNLocator
from matplotlib.transforms import ScaledTranslation

# Okabe and Ito's palette, which stays distinct under colour blindness, and four more.
COLOURS = (
    "#0072B2",
    "#D55E00",
    "#009E73",
    "#CC79A7",
    "#E69F00",
    "#56B4E9",
    "#7F3C8D",
    "#8C6D31",
    "#999999",
    "#B2182B",
)
GREY = "#555555"
DPI = 90
MOST_LAYER_TICKS = 16


class NotebookFigure(Figure):
    """A figure that shows itself as a cell's result, whatever matplotlib's backend."""

    def _repr_png_(self) -> bytes:
        return as_png(self)


def as_png(figure: Figure) -> bytes:
    buffer = io.BytesIO()
    figure.savefig(buffer, format="png")
    return buffer.getvalue()


def new_figure(width: float, height: float) -> NotebookFigure:
    return NotebookFigure(figsize=(width, height), dpi=DPI, layout="constrained")


def figure_and_axes(
    ax: Axes | None, width: float = 7.5, height: float = 4.0
) -> tuple[Figure, Axes]:
    """The user's axes and their figure, or a new pair."""
    if ax is None:
        ax = new_figure(width, height).add_subplot()
    return _figure_of(ax), ax


def _figure_of(ax: Axes) -> Figure:
    """A subfigure passes for a figure here."""
    return cast(Figure, ax.figure)


def colour(index: int) -> str:
    return COLOURS[index % len(COLOURS)]


def legend(ax: Axes, **options: Any) -> Legend:
    """A legend with matplotlib's `options`, by default to the right.

    Its labels, which may be a user's, are not parsed as mathematics.
    """
    options.setdefault("fontsize", "small")
    if "loc" not in options:
        options["loc"] = "upper left"
        options.setdefault("bbox_to_anchor", (1, 1))
    drawn = ax.legend(**options)
    for text in drawn.get_texts():
        text.set_parse_math(False)
    return drawn


def legend_under(ax: Axes, **options: Any) -> None:
    under = ax.transAxes + ScaledTranslation(0, -0.45, ax.figure.dpi_scale_trans)
    place = {"loc": "upper center", "bbox_to_anchor": (0.5, 0), "bbox_transform": under}
    legend(ax, frameon=False, **place, **options)


def legend_on_top(ax: Axes) -> None:
    """A legend inside the axes, in room made for it above the curves. No layout can cut it off."""
    handles, labels = ax.get_legend_handles_labels()
    width = 72 * ax.bbox.width / ax.figure.dpi  # in points
    font_size = 6 if width < 260 else 8
    line_length = max(int(width / font_size / 0.65) - 6, 10)
    labels = [textwrap.fill(label, line_length) for label in labels]
    longest = max((len(line) for label in labels for line in label.splitlines()), default=0)
    column_width = font_size * (0.58 * longest + 4)
    drawn = legend(
        ax,
        handles=handles,
        labels=labels,
        loc="upper left",
        ncols=max(1, int(width / column_width)),
        fontsize=font_size,
        columnspacing=1,
        handlelength=1.6,
    )
    share = min(drawn.get_window_extent().height / ax.bbox.height + 0.04, 0.6)
    low, high = ax.get_ylim()
    ax.set_ylim(low, low + (high - low) / (1 - share))


def finish(ax: Axes, *, legend_below: bool = False, **settings: Any) -> Figure:
    """Give a plot of curves its `settings`, a grid, and a legend to the right or below."""
    ax.set(**settings)
    ax.grid(alpha=0.3)
    if ax.get_xscale() == "linear":  # positions, pairs, layers and steps are whole numbers
        ax.xaxis.set_major_locator(MaxNLocator("auto", integer=True, steps=[1, 2, 5, 10]))
    if legend_below:
        _, labels = ax.get_legend_handles_labels()
        longest = max(map(len, labels), default=0)
        legend_under(ax, ncols=1 if longest > 26 else 2)
    else:
        legend(ax)
    return _figure_of(ax)


def draw_columns(ax: Axes, table: pd.DataFrame, **style: Any) -> None:
    """A curve for each column."""
    for index, (label, values) in enumerate(table.items()):
        ax.plot(table.index, values, color=colour(index), label=label, **style)


def layer_map(
    ax: Axes, table: pd.DataFrame, title: str, label: str, cax: Axes | None = None, **colours: Any
) -> Figure:
    """A heat map with a row for each layer and numbered columns, and its colour bar."""
    image = ax.imshow(table, aspect="auto", interpolation="nearest", **colours)
    step = math.ceil(len(table) / MOST_LAYER_TICKS)
    ax.set_yticks(range(0, len(table), step), map(str, table.index[::step]))
    ax.xaxis.set_major_locator(MaxNLocator(integer=True))
    ax.set(xlabel=table.columns.name, ylabel="layer")
    ax.set_title(title, parse_math=False)
    bar = ax.figure.colorbar(image, ax=ax, cax=cax)
    bar.set_label(label, parse_math=False)
    return _figure_of(ax)


def binned(frame: pd.DataFrame, bins: int) -> pd.DataFrame:
    """Means over runs of rows, indexed by the middle of each run."""
    runs = np.arange(len(frame)) * bins // len(frame)
    middles = frame.index.to_series().groupby(runs).mean()
    return frame.groupby(runs).mean().set_axis(middles)
