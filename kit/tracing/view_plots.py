"""A view's figures: every head's score, one head's map, one query, and what each key receives."""

import math
from collections.abc import Mapping, Sequence
from functools import partial
from typing import TypedDict

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.axis import Axis
from matplotlib.colors import LogNorm, Normalize, SymLogNorm
from matplotlib.figure import Figure
from matplotlib.patches import Rectangle
from matplotlib.ticker import MaxNLocator

from kit.display.figures import GREY, MOST_LAYER_TICKS, colour, figure_and_axes, layer_map, legend
from kit.display.shaded_text import extremes, strongest, token_label
from kit.errors import KitError, check_index
from kit.tracing.view_data import ViewData

MOST_LABELS = 40
MOST_BLOCKS = 256
LOG_FLOOR = 1e-4
RECEIVED_RANGE = 1e3
KEYS_NAMED = 5


class Colours(TypedDict):
    cmap: str
    norm: Normalize


def colours_for(values: np.ndarray, signed: bool, log_floor: float | None = None) -> Colours:
    """A scale up to the largest of `values`. It is linear, or logarithmic from `log_floor` up."""
    peak = float(np.nan_to_num(np.abs(values)).max())
    if log_floor is None:
        peak = max(peak, 1e-9)
        norm = Normalize(-peak if signed else 0, peak)
    else:
        peak = max(peak, 10 * log_floor)
        norm = SymLogNorm(log_floor, vmin=-peak, vmax=peak) if signed else LogNorm(log_floor, peak)
    return Colours(cmap="RdBu_r" if signed else "magma_r", norm=norm)


def plot_heads(
    view: ViewData, score: str | pd.DataFrame | pd.Series, ax: Axes | None, cax: Axes | None
) -> Figure:
    if isinstance(score, str):
        score = view.checked_score(score)
        grid = view.scores().pivot(index="layer", columns="head", values=score)
        title = view.named(f"{score} score")
        label = view.named(view.labels[score])
        signed = view.signed
    else:
        title, grid = _as_grid(score)
        label = title
        signed = bool((grid < 0).any(axis=None))
    _, ax = figure_and_axes(ax, 5.0, 4.0)
    return layer_map(ax, grid, title, label, cax, **colours_for(grid.to_numpy(), signed))


def _as_grid(table: pd.DataFrame | pd.Series) -> tuple[str, pd.DataFrame]:
    """The name of a user's score, and its values by layer and head."""
    try:
        if "layer" in table.index.names:
            table = table.reset_index()
        (name,) = table.columns.difference(["layer", "head", "kv_head"], sort=False)
        grid = table.pivot(index="layer", columns="head", values=name).astype(float)
    except (AttributeError, KeyError, TypeError, ValueError) as error:
        got = list(getattr(table, "columns", [type(table).__name__]))
        raise KitError(
            "score must be the name of a score, or a table with a row for each head and the "
            f"columns layer, head and one of numbers; got {got}."
        ) from error
    title = "score" if name == 0 else str(name)  # pandas calls the column of an unnamed Series 0
    return title, grid


def outline_head(ax: Axes, row: int, head: int) -> None:
    """Draw a frame around one cell of the grid of heads."""
    corner = head - 0.5, row - 0.5
    ax.add_patch(Rectangle(corner, 1, 1, fill=False, color=colour(2), linewidth=2.5))


def plot_map(
    view: ViewData,
    layer: int,
    head: int,
    rows: slice,
    cols: slice,
    mode: str,
    log: bool,
    ax: Axes | None,
    cax: Axes | None,
) -> Figure:
    layer = check_index("layer", layer, view.depth)
    figure, ax = figure_and_axes(ax, 6.4, 5.2)
    # With more blocks than pixels, resampling could drop the one strong cell.
    pixels = int(0.7 * min(ax.bbox.width, ax.bbox.height))
    size = max(1, min(MOST_BLOCKS, pixels))
    blocks = np.asarray(view.pooled(layer, head, rows, cols, size=size, mode=mode))
    positions = range(len(view.tokens))
    queries, keys = positions[rows], positions[cols]
    tall, wide = math.ceil(len(queries) / size), math.ceil(len(keys) / size)
    left, top = keys.start - 0.5, queries.start - 0.5
    image = ax.imshow(
        np.maximum(blocks, LOG_FLOOR) if log and not view.signed else blocks,
        extent=(left, left + wide * blocks.shape[1], top + tall * blocks.shape[0], top),
        aspect="auto",
        interpolation="nearest",
        **colours_for(blocks, view.signed, LOG_FLOOR if log else None),
    )
    ax.set(xlim=(left, keys.stop - 0.5), ylim=(queries.stop - 0.5, top))
    ax.set_title(f"layer {layer}, head {head}")
    # Or the frame would cover the first key's column. This resets the ticks, so it comes first.
    ax.spines[:].set_position(("outward", 3))
    _label_axis(ax.xaxis, "key", view.tokens, keys, rotation=90)
    _label_axis(ax.yaxis, "query", view.tokens, queries, rotation=0)
    _draw_marks(ax, view.marks, keys, queries)
    pooling = "" if tall == wide == 1 else f" ({mode} of {tall} x {wide})"
    figure.colorbar(image, ax=ax, cax=cax, label=view.named(view.quantity) + pooling)
    return figure


def _label_axis(axis: Axis, name: str, tokens: Sequence[str], shown: range, rotation: int) -> None:
    if len(shown) <= MOST_LABELS:
        labels = [token_label(tokens[index]) for index in shown]
        axis.set_ticks(shown, labels, fontsize=7, rotation=rotation, parse_math=False)
        axis.set_label_text(f"{name} (tokens {shown[0]:,} to {shown[-1]:,})")
    else:
        axis.set_major_locator(MaxNLocator(5, integer=True))
        axis.set_label_text(f"{name} position")


def plot_query(view: ViewData, layer: int, head: int, query: int, ax: Axes | None) -> Figure:
    layer = check_index("layer", layer, view.depth)
    query = check_index("query", query, len(view.tokens))
    weights = view.shade(layer, head, query).weights
    figure, ax = figure_and_axes(ax, 7.5, 3.0)
    ax.plot(weights, drawstyle="steps-mid", linewidth=0.8, color="0.4")
    keys = strongest(weights, KEYS_NAMED)
    for rank, key in enumerate(keys):
        label = f"{key:,} {token_label(view.tokens[key])}"
        ax.plot(key, weights[key], "o", color=colour(rank), label=label)
    if keys:
        legend(ax, title="strongest keys")
    title = f"layer {layer}, head {head}, query {query:,} {token_label(view.tokens[query])}"
    ax.set_title(title, parse_math=False)
    ax.set(xlabel="key position", ylabel=view.named(view.quantity))
    _draw_marks(ax, view.marks, range(query + 1))
    return figure


def plot_received(view: ViewData, layer: int | None, mean: bool, ax: Axes | None) -> Figure:
    table = view.received(mean=mean)
    if layer is not None:
        layer, _ = view.locate(layer, 0)
        table = table.loc[[layer]]
    heads, keys = table.shape
    height = 1.0 + max(3.2, heads / 80)  # a pixel or more for each head
    figure, ax = figure_and_axes(ax, 9.0, height)
    # Keys that share a pixel show the largest of their values.
    pixels = max(1, int(0.6 * ax.bbox.width))
    wide = math.ceil(keys / pixels)
    blocks = extremes(table.to_numpy(), range(0, keys, wide))
    floor = max(float(np.abs(blocks).max()), 1e-9) / RECEIVED_RANGE
    image = ax.imshow(
        blocks if view.signed else np.maximum(blocks, floor),
        extent=(-0.5, wide * blocks.shape[1] - 0.5, heads - 0.5, -0.5),
        aspect="auto",
        interpolation="nearest",
        **colours_for(blocks, view.signed, floor),
    )
    _name_top_keys(ax, view.tokens, table.mean().to_numpy())
    _label_heads(ax, table.index.get_level_values("layer"))
    ax.set(xlim=(-0.5, keys - 0.5), xlabel="key position")
    ax.xaxis.set_major_locator(MaxNLocator(integer=True))
    ax.set_title("Attention that each key receives", pad=14)
    ax.spines[["left"]].set_visible(False)  # it would cover the first key's column
    _draw_marks(ax, view.marks, range(keys))
    label = view.named(f"{'mean' if mean else 'total'} {view.quantity}")
    figure.colorbar(image, cax=ax.inset_axes((1.03, 0, 0.025, 0.4)), label=label)
    return figure


def _name_top_keys(ax: Axes, tokens: Sequence[str], received: np.ndarray) -> None:
    top_keys = np.argsort(-np.abs(received), kind="stable")[:KEYS_NAMED]
    above = ax.get_xaxis_transform()
    for rank, key in enumerate(top_keys):
        label = f"{token_label(tokens[key])} at {key:,}: {received[key]:.3g}"
        ax.plot(key, 1.02, "v", color=colour(rank), label=label, transform=above, clip_on=False)
    legend(ax, title="top keys\n(mean of heads)")


def _label_heads(ax: Axes, layer_of_row: pd.Index) -> None:
    starts = np.flatnonzero(~layer_of_row.duplicated())
    if len(starts) == 1:
        ax.yaxis.set_major_locator(MaxNLocator(integer=True))
        ax.set_ylabel(f"head of layer {layer_of_row[0]}")
        return
    ticks = starts[:: math.ceil(len(starts) / MOST_LAYER_TICKS)]
    ax.set_yticks(ticks, map(str, layer_of_row[ticks]))
    ax.set_ylabel("layer, with a row for each head")


def _draw_marks(ax: Axes, marks: Mapping[str, int], keys: range, queries: range = range(0)) -> None:
    """A dashed line before each marked position that is in view, with its name."""
    write = partial(ax.text, color=GREY, fontsize="x-small", ha="right")
    for name, position in marks.items():
        edge = position - 0.5
        if position in keys[1:]:
            ax.axvline(edge, color=GREY, linestyle="--", linewidth=0.8)
        if position in queries[1:]:
            ax.axhline(edge, color=GREY, linestyle="--", linewidth=0.8)
            write(0.99, edge, name, transform=ax.get_yaxis_transform(), va="bottom")
        elif position in keys[1:]:
            write(edge, 0.98, name, transform=ax.get_xaxis_transform(), va="top", rotation=90)
