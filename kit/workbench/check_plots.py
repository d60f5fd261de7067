"""The figures of a kernel's check: where it is wrong, and how near it comes to the limit."""

import textwrap

import numpy as np
import pandas as pd
from matplotlib import colormaps
from matplotlib.axes import Axes
from matplotlib.colors import LogNorm
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator, PercentFormatter

from kit.display.figures import figure_and_axes

NOT_FINITE = "#0072B2"
CASES_SHOWN = 10


def plot_errors(errors: np.ndarray, quantity: str, case: str, *, ax: Axes | None = None) -> Figure:
    """`errors` [B, H, T, D] is in units of the allowed error. Each head is a panel. It may be [rows, columns] too."""
    figure, ax = figure_and_axes(ax, 7.0, 3.8)
    across, down = ("column", "row") if errors.ndim == 2 else ("channel", "token")
    errors = np.array(errors, ndmin=4)
    batch, heads, tokens, channels = errors.shape
    panels = errors.transpose(2, 0, 1, 3).reshape(tokens, -1)
    image = ax.imshow(
        np.maximum(panels, 1e-3),
        cmap=colormaps["YlOrRd"].with_extremes(under="0.93", bad=NOT_FINITE),
        norm=LogNorm(1, panels[np.isfinite(panels)].max(initial=10)),
        aspect="auto",
        interpolation="nearest",
    )
    for axis in (ax.xaxis, ax.yaxis):
        axis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
    ax.set(xlabel=across, ylabel=down, title=textwrap.fill(f"Error in the {quantity}: {case}", 60))
    if batch * heads > 1:
        starts = np.arange(batch * heads) * channels - 0.5
        ax.vlines(starts[1:], -0.5, tokens - 0.5, color="black", linewidth=0.8)
        ax.set_xticks(
            starts + channels / 2, [f"{row}, {head}" for row, head in np.ndindex(batch, heads)]
        )
        ax.set_xlabel("channels of each (batch row, head)")
    label = (
        "error / limit (grey: within it"
        + ("" if np.isfinite(panels).all() else "; blue: NaN")
        + ")"
    )
    figure.colorbar(image, ax=ax, extend="min", label=label)
    return figure


def plot_margins(errors: pd.Series, *, ax: Axes | None = None) -> Figure:
    """`errors` has each case's largest error, in units of the allowed error. The largest ones are drawn as bars."""
    figure, ax = figure_and_axes(ax, 8.0, 4.2)
    closest = errors.nlargest(CASES_SHOWN).iloc[::-1]
    bars = ax.barh(
        range(len(closest)), closest, tick_label=[textwrap.fill(case, 62) for case in closest.index]
    )
    ax.bar_label(bars, fmt="{:.0%}", padding=3)
    ax.axvline(1, color="black", linestyle="--", label="limit")
    ax.xaxis.set_major_formatter(PercentFormatter(1))
    ax.tick_params(axis="y", labelsize="x-small")
    ax.set(xlim=(0, 1.1), xlabel="largest error, as a share of the limit")
    ax.set_title(f"The {len(closest)} closest of {len(errors)} cases")
    ax.legend(loc="lower right")
    return figure
