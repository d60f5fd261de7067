"""The figures of a comparison of answers: accuracy by method, and against a column."""

import statistics
import textwrap

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from kit.display.figures import figure_and_axes, legend_on_top
from kit.evaluation.comparison_plots import in_legend, styles_of

MARKERS = "osD^vPX<>*"  # which tell methods apart in black and white
MOST_TICKS = 8
SPREAD = 0.3  # of the gap between two values, over which the methods stand side by side
LONGEST_LABEL = 16
CHARACTERS_AN_INCH = 13  # of tick labels
AXIS = "accuracy, with 95% interval"


def plot_by_method(
    table: pd.DataFrame, limits: tuple[float, float], note: str, *, ax: Axes | None = None
) -> Figure:
    """`table` has a row for each method. `limits` is the range of scores."""
    figure, ax = figure_and_axes(ax, 5.5, 1.2 + 0.4 * len(table))
    for row, (label, style) in enumerate(styles_of(table.index).items()):
        one = table.loc[[label]]
        marker = MARKERS[row % len(MARKERS)]
        ax.errorbar(one["accuracy"], [row], xerr=_errors(one), fmt=marker, color=style["color"])
    labels = [textwrap.fill(label, LONGEST_LABEL) for label in table.index]
    ax.set_yticks(range(len(table)), labels, fontsize="small", parse_math=False)
    ax.set(xlabel=AXIS, xlim=_with_margin(limits), ylim=(len(table) - 0.5, -0.5))
    ax.set_title(_questions(table) + note, fontsize="medium")
    ax.grid(axis="x", alpha=0.3)
    return figure


def plot_by_column(
    table: pd.DataFrame, limits: tuple[float, float], note: str, *, ax: Axes | None = None
) -> Figure:
    """`table` has a row for each method and value. Lines join the values if they are numbers."""
    figure, ax = figure_and_axes(ax, 5.5, 3.8)
    values = table.index.unique(level=1)
    are_numbers = pd.api.types.is_any_real_numeric_dtype(values)
    if are_numbers:
        values = values.sort_values()
    places = _places(values) if are_numbers else np.arange(len(values))
    styles = styles_of(table.index.unique(level=0))
    gap = np.ptp(places) / (len(places) - 1) if len(places) > 1 else 1
    shifts = (np.arange(len(styles)) - (len(styles) - 1) / 2) * SPREAD * gap / len(styles)

    for index, (label, style) in enumerate(styles.items()):
        own = table.loc[label].reindex(values)
        x = places + shifts[index]
        ax.vlines(x, own["low"], own["high"], color=style["color"], linewidth=1, alpha=0.5)
        ax.plot(
            x,
            own["accuracy"],
            label=in_legend(label),
            color=style["color"],
            linestyle=style["linestyle"] if are_numbers else "none",
            linewidth=1.2,
            marker=MARKERS[index % len(MARKERS)],
            markersize=4.5,
        )

    ticks = _spread_out(places) if are_numbers else list(range(len(values)))
    names = [_number(value) if are_numbers else textwrap.fill(str(value), 26) for value in values]
    names = [names[tick] for tick in ticks]
    ax.set_xticks(places[ticks], names, parse_math=False)
    if len(names) * (max(map(len, names)) + 1) > CHARACTERS_AN_INCH * ax.bbox.width / figure.dpi:
        for name in ax.get_xticklabels():
            name.set(rotation=35, ha="right", rotation_mode="anchor")
    ax.set_xlabel(str(values.name), parse_math=False)
    ax.set(ylabel=AXIS, ylim=_with_margin(limits))
    ax.set(xlim=(places[0] - gap / 2, places[-1] + gap / 2), yticks=np.linspace(*limits, 5))
    ax.set_title(f"{_questions(table)} for each point{note}", fontsize="medium")
    ax.grid(axis="y", alpha=0.3)
    legend_on_top(ax)
    return figure


def medians_of_neighbours(values: pd.Series) -> pd.Series:
    """Each number as the median of those that one point of a figure can stand for."""
    distinct = pd.Index(values.unique()).sort_values()
    starts = distinct[_spread_out(_places(distinct))]
    groups = starts.searchsorted(values, side="right")
    return values.groupby(groups).transform(statistics.median_low)


def _number(value: float) -> str:
    return f"{value:,.0f}" if abs(value) >= 1000 else f"{value:.3g}"


def _places(values: pd.Index) -> np.ndarray:
    """Sorted numbers on a linear or a logarithmic axis, whichever spaces them more evenly."""
    linear = values.to_numpy(float)
    if len(linear) < 3 or linear[0] <= 0:
        return linear
    return min(linear, np.log(linear), key=lambda places: np.diff(places).max() / np.ptp(places))


def _spread_out(places: np.ndarray) -> list[int]:
    """The indices of some of `places`, far enough apart for a label each."""
    chosen = [0]
    for index, place in enumerate(places):
        if place - places[chosen[-1]] > np.ptp(places) / (MOST_TICKS + 1):
            chosen.append(index)
    return chosen


def _errors(table: pd.DataFrame) -> list[pd.Series]:
    return [table["accuracy"] - table["low"], table["high"] - table["accuracy"]]


def _with_margin(limits: tuple[float, float]) -> tuple[float, float]:
    low, high = limits
    margin = 0.04 * (high - low)
    return low - margin, high + margin


def _questions(table: pd.DataFrame) -> str:
    fewest, most = table["questions"].min(), table["questions"].max()
    if fewest != most:
        return f"{fewest:,} to {most:,} questions"
    return "1 question" if most == 1 else f"{most:,} questions"
