"""The figures of a comparison: loss by position, and the perplexity of far tokens."""

import textwrap
from collections.abc import Iterable, Mapping
from typing import Any

import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import LogLocator, MaxNLocator, NullFormatter

from kit.display.figures import COLOURS, GREY, binned, colour, figure_and_axes, legend_on_top

RECENT = "recent text only"  # the label of the baseline that reads no distant text


def draw_losses(
    losses: Mapping[str, pd.DataFrame],
    trained_length: int,
    *,
    baseline: str | None = None,
    ax: Axes | None = None,
) -> Figure:
    """Loss by position. Each frame has a row for each position and a column for each document.

    Some documents are harder for every method. A band is one standard error of what is left once that is taken out.
    """
    figure, ax = figure_and_axes(ax, 7.5, 4.2)
    frames = {label: binned(frame, 16) for label, frame in losses.items()}
    offsets = [frame.sub(frame.mean(axis=1), axis=0) for frame in frames.values()]
    shared = pd.concat(offsets).groupby(level=0).median() if len(frames) > 1 else 0
    for label, style in _styles(frames, baseline).items():
        mean, error = (
            frames[label].mean(axis=1),
            (frames[label] - shared).sem(axis=1).reindex(frames[label].index),
        )
        ax.plot(mean.index, mean, label=label, linewidth=1.2, **style)
        ax.fill_between(
            mean.index, mean - error, mean + error, color=style["color"], alpha=0.15, linewidth=0
        )
    ax.axvline(
        trained_length, color=GREY, linestyle="--", linewidth=1, label=f"{trained_length:,} tokens"
    )
    documents = max((frame.shape[1] for frame in losses.values()), default=1)
    ax.set(xlabel="position (tokens)", ylabel="loss (nats)")
    ax.set_title(
        "Loss by position" + f", {documents} documents" * (documents > 1), fontsize="medium"
    )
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
        place: dict[str, Any] = {
            "transform": ax.get_yaxis_transform(),
            "va": "bottom",
            "parse_math": False,
        }
        ax.text(
            0.02,
            row - 0.12,
            f"{textwrap.shorten(label, 34)}: {value:.3g}",
            fontsize="x-small",
            **place,
        )
    ax.axvline(perplexities.iloc[:, 0][RECENT], color="black", linestyle=":", linewidth=0.8)
    ax.set(
        xscale="log",
        xlabel="perplexity, with 95% interval",
        yticks=[],
        ylim=(len(perplexities) - 0.6, -0.8),
    )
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
    return styles | {
        label: {"color": "black", "linestyle": ":"} for label in labels if label == baseline
    }
