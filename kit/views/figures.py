"""What every figure shares. Figures are made without pyplot, so none leaks and none shows twice."""

import io
import math
from collections.abc import Sequence
from typing import Any, cast

from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

# Okabe and Ito's palette, which stays distinct under colour blindness.
COLOURS = ("#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#56B4E9", "#7F3C8D", "#8C6D31")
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


def figure_and_axes(ax: Axes | None, width: float = 7.5, height: float = 4.0) -> tuple[Figure, Axes]:
    """The user's axes and their figure, or a new pair."""
    ax = new_figure(width, height).add_subplot() if ax is None else ax
    return cast(Figure, ax.figure), ax


def colour(index: int) -> str:
    return COLOURS[index % len(COLOURS)]


def legend(ax: Axes, **options: Any) -> None:
    """A legend whose labels, which may be a user's, are not parsed as mathematics."""
    for text in ax.legend(fontsize="small", **options).get_texts():
        text.set_parse_math(False)


def label_layers(ax: Axes, layers: Sequence[int]) -> None:
    """Ticks for an image with a row for each of `layers` and numbered columns."""
    step = math.ceil(len(layers) / 16)
    ax.set_yticks(range(0, len(layers), step), map(str, layers[::step]))
    ax.set_ylabel("layer")
    ax.xaxis.set_major_locator(MaxNLocator(integer=True))
