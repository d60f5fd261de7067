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
    """Draw `errors`, which are in units of the allowed error.

    They are [rows, columns], or [B, H, T, D] with a panel for each head.
    """
    figure, ax = figure_and_axes(ax, 7.0, 3.8)
    if errors.ndim == 2:
        ax.set(xlabel="column", ylabel="row")
    else:
        ax.set(xlabel="channel", ylabel="token")
    ax.set_title(textwrap.fill(f"Error in the {quantity}: {case}", 60))

    errors = np.array(errors, ndmin=4)
    batch, heads, tokens, channels = errors.shape
    panels = errors.transpose(2, 0, 1, 3).reshape(tokens, -1)
    finite = np.isfinite(panels)
    image = ax.imshow(
        np.maximum(panels, 1e-3),  # a log scale has no place for zero
        cmap=colormaps["YlOrRd"].with_extremes(under="0.93", bad=NOT_FINITE),
        norm=LogNorm(1, panels[finite].max(initial=10)),
        aspect="auto",
        interpolation="nearest",
    )
    for axis in (ax.xaxis, ax.yaxis):
        axis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))

    if batch * heads > 1:
        starts = np.arange(batch * heads) * channels - 0.5
        names = [f"{row}, {head}" for row, head in np.ndindex(batch, heads)]
        ax.vlines(starts[1:], -0.5, tokens - 0.5, color="black", linewidth=0.8)
        ax.set_xticks(starts + channels / 2, names)
        ax.set_xlabel("channels of each (batch row, head)")

    colours = "grey: within it" if finite.all() else "grey: within it; blue: NaN"
    figure.colorbar(image, ax=ax, extend="min", label=f"error / limit ({colours})")
    return figure


def plot_margins(errors: pd.Series, *, ax: Axes | None = None) -> Figure:
    """Draw the largest of `errors`, which has each case's worst in units of the allowed error."""
    figure, ax = figure_and_axes(ax, 8.0, 4.2)
    closest = errors.nlargest(CASES_SHOWN).iloc[::-1]
    names = [textwrap.fill(case, 62) for case in closest.index]
    bars = ax.barh(range(len(closest)), closest, tick_label=names)
    ax.bar_label(bars, fmt="{:.0%}", padding=3)
    ax.axvline(1, color="black", linestyle="--", label="limit")
    ax.xaxis.set_major_formatter(PercentFormatter(1))
    ax.tick_params(axis="y", labelsize="x-small")
    ax.set(xlim=(0, 1.1), xlabel="largest error, as a share of the limit")
    ax.set_title(f"The {len(closest)} closest of {len(errors)} cases")
    ax.legend(loc="lower right")
    return figure
