"""What every figure shares. Figures are made without pyplot, so none leaks and none shows twice."""

import io
import math
import textwrap
from typing import Any, cast

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure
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
SCORE_LABELS = {
    "entropy": "entropy (nats)",
    "distance": "distance (tokens)",
    "sink": "weight on the first token",
    "previous": "weight on the previous token",
    "duplicate": "weight on earlier copies",
    "induction": "weight after earlier copies",
}


class NotebookFigure(Figure):
    """A figure that shows itself as a cell's result, whatever matplotlib's backend."""

    def _repr_png_(self) -> bytes:
        return as_png(self)


def as_png(figure: Figure) -> bytes:
    buffer = io.BytesIO()
    figure.savefig(buffer, format="png")
    return buffer.getvalue()


def new_figure(width: float, height: float) -> NotebookFigure:
    return NotebookFigure(figsize=(width, height), dpi=90, layout="constrained")


def figure_and_axes(
    ax: Axes | None, width: float = 7.5, height: float = 4.0
) -> tuple[Figure, Axes]:
    """The user's axes and their figure, or a new pair."""
    ax = new_figure(width, height).add_subplot() if ax is None else ax
    return cast(Figure, ax.figure), ax


def colour(index: int) -> str:
    return COLOURS[index % len(COLOURS)]


def legend(ax: Axes, **options: Any) -> None:
    """A legend, by default to the right. Its labels, which may be a user's, are not parsed as mathematics."""
    place: dict[str, Any] = (
        {} if "loc" in options else {"loc": "upper left", "bbox_to_anchor": (1, 1)}
    )
    for text in ax.legend(**{"fontsize": "small"} | place | options).get_texts():
        text.set_parse_math(False)


def legend_under(ax: Axes, **options: object) -> None:
    under = ax.transAxes + ScaledTranslation(0, -0.45, ax.figure.dpi_scale_trans)
    legend(
        ax,
        loc="upper center",
        bbox_to_anchor=(0.5, 0),
        bbox_transform=under,
        frameon=False,
        **options,
    )


def legend_on_top(ax: Axes) -> None:
    """A legend inside the axes, in room that is made for it above the curves. No layout can then cut it off."""
    handles, labels = ax.get_legend_handles_labels()
    points = 72 * ax.bbox.width / ax.figure.dpi
    size = 6 if points < 260 else 8
    labels = [textwrap.fill(label, max(int(points / size / 0.65) - 6, 10)) for label in labels]
    longest = max(len(line) for label in labels for line in label.splitlines() or [""])
    columns = max(1, int(points / (size * (0.58 * longest + 4))))
    options = {
        "loc": "upper left",
        "ncols": columns,
        "fontsize": size,
        "columnspacing": 1,
        "handlelength": 1.6,
    }
    legend(ax, handles=handles, labels=labels, **options)
    share = cast(Any, ax.get_legend()).get_window_extent().height / ax.bbox.height
    low, high = ax.get_ylim()
    ax.set_ylim(low, low + (high - low) / (1 - min(share + 0.04, 0.6)))


def finish(ax: Axes, *, legend_below: bool = False, **settings: object) -> Figure:
    """Give a plot of curves its `settings`, a grid, and a legend that covers no curve: to the right, or below."""
    ax.set(**settings)
    ax.grid(alpha=0.3)
    if ax.get_xscale() == "linear":  # positions, pairs, layers and steps are whole numbers
        ax.xaxis.set_major_locator(MaxNLocator("auto", integer=True, steps=[1, 2, 5, 10]))
    if legend_below:
        legend_under(
            ax, ncols=1 if max(map(len, ax.get_legend_handles_labels()[1]), default=0) > 26 else 2
        )
    else:
        legend(ax)
    return cast(Figure, ax.figure)


def draw_columns(ax: Axes, table: pd.DataFrame, **style: Any) -> None:
    """A curve for each column."""
    for index, (label, values) in enumerate(table.items()):
        ax.plot(table.index, values, color=colour(index), label=label, **style)


def layer_map(
    ax: Axes, table: pd.DataFrame, title: str, label: str, cax: Axes | None = None, **colours: Any
) -> Figure:
    """A heat map with a row for each layer and numbered columns, and its colour bar."""
    image, step = (
        ax.imshow(table, aspect="auto", interpolation="nearest", **colours),
        math.ceil(len(table) / 16),
    )
    ax.set_yticks(range(0, len(table), step), map(str, table.index[::step]))
    ax.xaxis.set_major_locator(MaxNLocator(integer=True))
    ax.set(xlabel=table.columns.name, ylabel="layer")
    ax.set_title(title, parse_math=False)
    ax.figure.colorbar(image, ax=ax, cax=cax).set_label(label, parse_math=False)
    return cast(Figure, ax.figure)


def binned(frame: pd.DataFrame, bins: int) -> pd.DataFrame:
    """Means over runs of rows, indexed by the middle of each run."""
    groups = np.arange(len(frame)) * bins // len(frame)
    return frame.groupby(groups).mean().set_axis(frame.index.to_series().groupby(groups).mean())
