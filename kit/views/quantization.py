"""Figures of what quantization saves and costs."""

import pandas as pd
from matplotlib.axes import Axes
from matplotlib.colors import LogNorm
from matplotlib.figure import Figure
from matplotlib.ticker import LogLocator, MaxNLocator, NullFormatter

from kit.views.figures import GREY, colour, draw_columns, figure_and_axes, finish, layer_map


def plot_tradeoff(table: pd.DataFrame, *, ax: Axes | None = None) -> Figure:
    """Speed against divergence. The first row is the float model."""
    _, ax = figure_and_axes(ax, 8.0, 3.8)
    name = f"{table.index[0]}: {table['mb'].iloc[0]:,.0f} MB"
    ax.axhline(table["tokens_per_second"].iloc[0], color=GREY, linestyle="--", label=name)
    for index, (label, row) in enumerate(table.iloc[1:].iterrows()):
        name = f"{label}: {row['mb']:,.0f} MB"
        ax.scatter(max(row["kl"], 1e-9), row["tokens_per_second"], s=90, color=colour(index), label=name, zorder=2)
    ax.set(xscale="log", xlabel="KL divergence from the float model (nats)", ylabel="tokens a second")
    return finish(
        ax, ylim=(0, 1.15 * table["tokens_per_second"].max()), title="Speed and fidelity: the top left is best"
    )


def plot_layer_errors(errors: pd.DataFrame, *, ax: Axes | None = None) -> Figure:
    """`errors` has a row for each layer and a column for each scheme."""
    _, ax = figure_and_axes(ax, 8.0, 3.6)
    draw_columns(ax, 100 * errors, marker=".")
    ax.set(xlabel="layer", ylabel="relative error (%), mean of tokens", ylim=(0, None))
    return finish(ax, title="Error in each layer's output")


def plot_head_shifts(shifts: pd.DataFrame, label: str, *, ax: Axes | None = None) -> Figure:
    """`shifts` has a row for each layer and a column for each head."""
    title, (_, ax) = f"Attention that moved under {label}", figure_and_axes(ax, 6.0, 4.2)
    return layer_map(ax, 100 * shifts, title, "weight on other keys (%), mean of queries", cmap="magma", vmin=0)


def plot_outliers(ratios: pd.DataFrame, which: str, *, ax: Axes | None = None) -> Figure:
    """`ratios` has a row for each layer and a column for each of its linear modules."""
    figure, ax = figure_and_axes(ax, 8.0, 3.2)
    image = ax.imshow(ratios.T, cmap="magma", norm=LogNorm(), aspect="auto", interpolation="nearest")
    ax.set_yticks(range(ratios.shape[1]), ratios.columns, parse_math=False)
    ax.xaxis.set_major_locator(MaxNLocator(integer=True))
    ax.set(xlabel="layer", title=f"{which.capitalize()} outliers")
    ticks = LogLocator(subs=(1, 2, 5))
    bar = figure.colorbar(image, ax=ax, label="largest / root mean square", format="{x:g}", ticks=ticks)
    bar.ax.yaxis.set_minor_formatter(NullFormatter())
    return figure
