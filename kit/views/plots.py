"""The static figures of the probes and the kernel checks. A `pairs` frame is one that `RopeSpec.table` gives."""

import math
import textwrap
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
import pandas as pd
from matplotlib import colormaps
from matplotlib.axes import Axes
from matplotlib.cm import ScalarMappable
from matplotlib.colors import LogNorm, Normalize
from matplotlib.figure import Figure
from matplotlib.ticker import LogLocator, MaxNLocator, NullFormatter, PercentFormatter

from kit.views.figures import (
    COLOURS,
    GREY,
    colour,
    draw_columns,
    figure_and_axes,
    finish,
    layer_map,
    legend,
    legend_on_top,
)

PAIR = "RoPE dimension pair (fast to slow)"
RECENT = "recent text only"  # the label of the baseline that reads no distant text
NOT_FINITE = "#0072B2"
CASES_SHOWN = 10


def plot_wavelengths(pairs: Mapping[str, pd.DataFrame], trained_length: int, *, ax: Axes | None = None) -> Figure:
    """Each pair's wavelength under each named scaling, against the trained length."""
    ax = _by_pair(ax, pairs, "wavelength", "The wavelength of each pair")
    ax.axhline(trained_length, color=GREY, linestyle="--", label=f"trained length ({trained_length:,})")
    first = next(iter(pairs.values()))
    if len(unfinished := first.index[~first["full_turn"]]):
        ax.axvspan(unfinished[0] - 0.5, unfinished[-1] + 0.5, color="0.9", label="no full rotation in training")
    return finish(ax, legend_below=True, yscale="log", ylabel="wavelength (tokens)")


def plot_stretch(pairs: Mapping[str, pd.DataFrame], *, ax: Axes | None = None) -> Figure:
    """What each scaling multiplies each pair's wavelength by."""
    ax = _by_pair(ax, pairs, "stretch", "How much each pair is slowed")
    return finish(ax, legend_below=True, ylabel="wavelength / unscaled wavelength")


def _by_pair(ax: Axes | None, pairs: Mapping[str, pd.DataFrame], column: str, title: str) -> Axes:
    _, ax = figure_and_axes(ax)
    draw_columns(ax, pd.DataFrame({label: frame[column] for label, frame in pairs.items()}), marker="o", markersize=3)
    ax.set(xlabel=PAIR, title=title)
    return ax


def plot_decay(decay: pd.DataFrame, trained_length: int, *, ax: Axes | None = None) -> Figure:
    """`decay` has a row for each distance and a column for each scaling."""
    _, ax = figure_and_axes(ax)
    draw_columns(ax, decay)
    ax.axvline(trained_length, color=GREY, linestyle="--")
    ax.set(xscale="log", xlabel="distance (tokens)", ylabel="score / unscaled score at distance 0")
    return finish(ax, legend_below=True, title="How a matching key's score fades")


def plot_distances(distances: pd.DataFrame, trained_length: int, *, ax: Axes | None = None) -> Figure:
    """`distances` has a row for each true distance and a column for each remapping, NaN where a key is hidden."""
    _, ax = figure_and_axes(ax)
    furthest = distances.index[-1]
    top = 1.25 * max([trained_length, *distances.max()])
    ax.axhspan(trained_length, top, color="0.9", label="distances not seen in training")
    ax.plot([0, furthest], [0, furthest], color=GREY, linestyle=":", label="true distance")
    for index, (label, used) in enumerate(distances.items()):
        # A few sinks at the far end are too short a line to see.
        ax.plot(used.index, used, color=colour(index + 1), marker="o", markersize=4, markevery=[-1], label=label)
    ax.set(xlabel="true distance (tokens)", ylabel="distance used (tokens)", ylim=(0, top))
    return finish(ax, legend_below=True, title="The distance that each remapping uses")


def plot_fit_history(history: pd.DataFrame, best_step: int, *, ax: Axes | None = None) -> Figure:
    """The validation loss at each step of a fit that measured it. Step 0 is YaRN."""
    _, ax = figure_and_axes(ax)
    losses = history["validation_loss"].dropna()
    ax.axhline(losses[0], color=colour(0), linestyle="--", label="yarn")
    ax.plot(losses.index, losses, marker="o", markersize=4, color=colour(1), label="fitted")
    ax.plot(best_step, losses[best_step], "ko", markersize=11, fillstyle="none", label="the step that is kept")
    ax.set(xlabel="step", ylabel="validation loss (nats)")
    return finish(ax, legend_below=True, title="Loss past the trained length")


def plot_pair_scores(table: pd.DataFrame, title: str, *, ax: Axes | None = None) -> Figure:
    """One score by RoPE pair, as `PairScores.table` holds it."""
    figure, ax = figure_and_axes(ax, 7.5, 3.4)
    places = np.arange(len(table))
    for index, part in enumerate(("content", "position")):
        label = f"{part}: {table[part].sum():.4g}"
        ax.bar(places + 0.4 * index - 0.2, table[part], 0.4, color=colour(index), label=label)
    ax.plot(places, table["score"], "k_", markersize=12, label=f"score: {table['score'].sum():.4g}")
    ax.axhline(0, color=GREY, linewidth=0.8)
    shown = sorted({*places[:: math.ceil(len(table) / 17)], places[-1]})
    ax.set_xticks(shown, map(str, table.index[shown]))
    ax.set(xlabel=PAIR, ylabel="part of the scaled score", title=title)
    legend(ax, loc="best")
    return figure


def plot_pair_usage(usage: pd.DataFrame, *, ax: Axes | None = None) -> Figure:
    """`usage` has a row for each layer and a column for each pair. Each row is drawn as shares of its sum."""
    shares, (_, ax) = usage.div(usage.sum(axis=1), axis=0).rename_axis(columns=PAIR), figure_and_axes(ax, 7.5, 3.4)
    return layer_map(ax, shares, "Which pairs q and k use", "share of the layer's |q| |k|", cmap="magma_r", vmin=0)


def binned(frame: pd.DataFrame, bins: int) -> pd.DataFrame:
    """Means over runs of rows, indexed by the middle of each run."""
    groups = np.arange(len(frame)) * bins // len(frame)
    return frame.groupby(groups).mean().set_axis(frame.index.to_series().groupby(groups).mean())


def plot_losses(
    losses: Mapping[str, pd.DataFrame], trained_length: int, *, baseline: str | None = None, ax: Axes | None = None
) -> Figure:
    """Loss by position. Each frame has a row for each position and a column for each document.

    Some documents are harder for every method. A band is one standard error of what is left once that is taken out.
    """
    figure, ax = figure_and_axes(ax, 7.5, 4.2)
    frames = {label: binned(frame, 16) for label, frame in losses.items()}
    offsets = [frame.sub(frame.mean(axis=1), axis=0) for frame in frames.values()]
    shared = pd.concat(offsets).groupby(level=0).median() if len(frames) > 1 else 0
    for label, style in _styles(frames, baseline).items():
        mean, error = frames[label].mean(axis=1), (frames[label] - shared).sem(axis=1).reindex(frames[label].index)
        ax.plot(mean.index, mean, label=label, linewidth=1.2, **style)
        ax.fill_between(mean.index, mean - error, mean + error, color=style["color"], alpha=0.15, linewidth=0)
    ax.axvline(trained_length, color=GREY, linestyle="--", linewidth=1, label=f"{trained_length:,} tokens")
    documents = max((frame.shape[1] for frame in losses.values()), default=1)
    ax.set(xlabel="position (tokens)", ylabel="loss (nats)")
    ax.set_title("Loss by position" + f", {documents} documents" * (documents > 1), fontsize="medium")
    ax.xaxis.set_major_locator(MaxNLocator("auto", integer=True, steps=[1, 2, 4, 5, 10]))
    ax.grid(alpha=0.3)
    legend_on_top(ax)
    return figure


def plot_far(perplexities: pd.DataFrame, count: int, *, ax: Axes | None = None) -> Figure:
    """`perplexities` has a row for each method, with its perplexity and then the ends of its interval."""
    figure, ax = figure_and_axes(ax, 4.5, 1.2 + 0.4 * len(perplexities))
    for row, (label, style) in enumerate(_styles(perplexities.index, RECENT).items()):
        value, low, high = perplexities.loc[label]
        ax.plot([low, high], [row, row], value, row, "o", color=style["color"], markersize=4)
        place: dict[str, Any] = {"transform": ax.get_yaxis_transform(), "va": "bottom", "parse_math": False}
        ax.text(0.02, row - 0.12, f"{textwrap.shorten(label, 34)}: {value:.3g}", fontsize="x-small", **place)
    ax.axvline(perplexities.iloc[:, 0][RECENT], color="black", linestyle=":", linewidth=0.8)
    ax.set(xscale="log", xlabel="perplexity, with 95% interval", yticks=[], ylim=(len(perplexities) - 0.6, -0.8))
    ax.xaxis.set_major_formatter("{x:g}")
    ax.xaxis.set_minor_formatter(NullFormatter())
    ax.xaxis.set_major_locator(LogLocator(subs=(1, 3)))
    ax.set_title(f"{count:,} far tokens", fontsize="medium")
    return figure


def _styles(labels: Iterable[str], baseline: str | None) -> dict[str, dict[str, Any]]:
    """A colour for each label, and once those run out another kind of line. The baseline is last, black and dotted."""
    others = [label for label in labels if label != baseline]
    styles = {
        label: {"color": colour(index), "linestyle": ("-", "--", "-.")[index // len(COLOURS) % 3]}
        for index, label in enumerate(others)
    }
    return styles | {label: {"color": "black", "linestyle": ":"} for label in labels if label == baseline}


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
        ax.set_xticks(starts + channels / 2, [f"{row}, {head}" for row, head in np.ndindex(batch, heads)])
        ax.set_xlabel("channels of each (batch row, head)")
    label = "error / limit (grey: within it" + ("" if np.isfinite(panels).all() else "; blue: NaN") + ")"
    figure.colorbar(image, ax=ax, extend="min", label=label)
    return figure


def plot_margins(errors: pd.Series, *, ax: Axes | None = None) -> Figure:
    """`errors` has each case's largest error, in units of the allowed error. The largest ones are drawn as bars."""
    figure, ax = figure_and_axes(ax, 8.0, 4.2)
    closest = errors.nlargest(CASES_SHOWN).iloc[::-1]
    bars = ax.barh(range(len(closest)), closest, tick_label=[textwrap.fill(case, 62) for case in closest.index])
    ax.bar_label(bars, fmt="{:.0%}", padding=3)
    ax.axvline(1, color="black", linestyle="--", label="limit")
    ax.xaxis.set_major_formatter(PercentFormatter(1))
    ax.tick_params(axis="y", labelsize="x-small")
    ax.set(xlim=(0, 1.1), xlabel="largest error, as a share of the limit")
    ax.set_title(f"The {len(closest)} closest of {len(errors)} cases")
    ax.legend(loc="lower right")
    return figure
