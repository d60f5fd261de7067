"""Figures of what quantization saves and costs."""

import pandas as pd
from matplotlib.axes import Axes
from matplotlib.colors import LogNorm
from matplotlib.figure import Figure
from matplotlib.ticker import LogLocator, MaxNLocator, NullFormatter, StrMethodFormatter

from kit.views.figures import GREY, colour, figure_and_axes, label_layers, legend

PLAIN = StrMethodFormatter("{x:g}")


def plot_tradeoff(table: pd.DataFrame, *, ax: Axes | None = None) -> Figure:
    """Speed against divergence. The first row is the float model."""
    figure, ax = figure_and_axes(ax, 8.0, 3.8)
    name = f"{table.index[0]}: {table['mb'].iloc[0]:,.0f} MB"
    ax.axhline(table["tokens_per_second"].iloc[0], color=GREY, linestyle="--", label=name)
    for index, (label, row) in enumerate(table.iloc[1:].iterrows()):
        name = f"{label}: {row['mb']:,.0f} MB"
        ax.scatter(max(row["kl"], 1e-9), row["tokens_per_second"], s=90, color=colour(index), label=name, zorder=2)
    ax.set(xscale="log", xlabel="KL divergence from the float model (nats)", ylabel="tokens a second")
    ax.set(ylim=(0, 1.15 * table["tokens_per_second"].max()), title="Speed and fidelity: the top left is best")
    ax.grid(alpha=0.3)
    legend(ax, loc="upper left", bbox_to_anchor=(1, 1))
    return figure


def plot_layer_errors(errors: pd.DataFrame, *, ax: Axes | None = None) -> Figure:
    """`errors` has a row for each layer and a column for each scheme."""
    figure, ax = figure_and_axes(ax, 8.0, 3.6)
    for index, label in enumerate(errors):
        ax.plot(errors.index, 100 * errors[label], color=colour(index), marker=".", label=label)
    ax.set(xlabel="layer", ylabel="relative error (%), mean of tokens", title="Error in each layer's output")
    ax.set_ylim(bottom=0)
    ax.xaxis.set_major_locator(MaxNLocator(integer=True))
    ax.grid(alpha=0.3)
    legend(ax, loc="upper left", bbox_to_anchor=(1, 1))
    return figure


def plot_head_shifts(shifts: pd.DataFrame, label: str, *, ax: Axes | None = None) -> Figure:
    """`shifts` has a row for each layer and a column for each head."""
    figure, ax = figure_and_axes(ax, 6.0, 4.2)
    image = ax.imshow(100 * shifts, cmap="magma", vmin=0, aspect="auto", interpolation="nearest")
    label_layers(ax, list(shifts.index))
    ax.set_xlabel("head")
    ax.set_title(f"Attention that moved under {label}", parse_math=False)
    figure.colorbar(image, ax=ax, label="weight on other keys (%), mean of queries")
    return figure


def plot_outliers(ratios: pd.DataFrame, which: str, *, ax: Axes | None = None) -> Figure:
    """`ratios` has a row for each layer and a column for each of its linear modules."""
    figure, ax = figure_and_axes(ax, 8.0, 3.2)
    image = ax.imshow(ratios.T, cmap="magma", norm=LogNorm(), aspect="auto", interpolation="nearest")
    ax.set_yticks(range(ratios.shape[1]), ratios.columns, parse_math=False)
    ax.xaxis.set_major_locator(MaxNLocator(integer=True))
    ax.set(xlabel="layer", title=f"{which.capitalize()} outliers")
    bar = figure.colorbar(
        image, ax=ax, label="largest / root mean square", format=PLAIN, ticks=LogLocator(subs=(1, 2, 5))
    )
    bar.ax.yaxis.set_minor_formatter(NullFormatter())
    return figure
