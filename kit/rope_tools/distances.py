"""The distances that the last token of a text uses under each remapping, and their figures."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass

import numpy as np
import pandas as pd
import torch
from matplotlib.axes import Axes
from matplotlib.colors import TwoSlopeNorm
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator
from torch import Tensor

from kit.display.figures import GREY, MOST_LAYER_TICKS, colour, figure_and_axes, finish
from kit.errors import KitError
from kit.evaluation.methods import Scheme
from kit.kernels.user_functions import name_of
from kit.patches.position_checks import watched_positions
from kit.rope.plots import PAIR
from kit.rope.position_mod import (
    PositionAt,
    PositionMod,
    Positions,
    as_positions,
    check_finite,
    check_signature,
    layer_windows,
    new_positions,
    position_at,
)
from kit.rope.remapping import Remapping
from kit.rope.spec import RopeSpec

MOST_DISTANCES = 8192
MOST_POSITIONS = 2**28  # over all heads and pairs, for a function that must get every key


@dataclass(frozen=True)
class Subject:
    """What a `position_mod` can tell apart in a model of `depth` layers."""

    windows: Mapping[int, int | None]  # the layers to look at, each with its own sliding window
    depth: int
    heads: int
    kv_heads: int
    pairs: int
    device: torch.device

    @classmethod
    def of_rope(cls, rope: RopeSpec) -> "Subject":
        """A rotary embedding alone stands for one layer with one head."""
        return cls({0: None}, 1, 1, 1, rope.pairs, torch.device("cpu"))


@dataclass(frozen=True)
class UsedDistances:
    """The frames have a row for each true distance, and a column for each remapping."""

    shortest: pd.DataFrame  # over layers, heads and pairs
    longest: pd.DataFrame
    # For each user's function: the longest in each (layer, head) and pair, whichever its sign.
    by_head_and_pair: dict[str, pd.DataFrame]


def used_distances(
    remappings: Mapping[str, Remapping | Scheme], subject: Subject, length: int
) -> UsedDistances:
    windows = {label: _windows(one, subject.depth) for label, one in remappings.items()}
    corners = [window for of_layers in windows.values() for window in of_layers]
    corners += [length - one.sinks for one in remappings.values() if isinstance(one, Remapping)]
    corners += [window for window in subject.windows.values() if window]
    true = _sample(length, corners)
    shortest = pd.DataFrame(index=pd.Index(true, name="distance"))
    longest = shortest.copy()
    by_head_and_pair = {}
    for label, remapping in remappings.items():
        if isinstance(remapping, Remapping):
            shortest[label] = longest[label] = _of_a_kind(remapping, subject, true)
            continue
        check_signature(remapping.position_mod)
        lows, highs, tables = {}, {}, {}
        for layer, used in _by_layer(remapping.position_mod, windows[label], subject, true):
            lows[layer] = pd.Series(used.amin(dim=(0, 2)).numpy())
            highs[layer] = pd.Series(used.amax(dim=(0, 2)).numpy())
            sizes = used.abs().amax(dim=1).expand(subject.heads, subject.pairs)
            tables[layer] = pd.DataFrame(sizes.contiguous().numpy())
        # A layer's own window ends its series early.
        shortest[label] = pd.DataFrame(lows, range(len(true))).min(axis=1).to_numpy()
        longest[label] = pd.DataFrame(highs, range(len(true))).max(axis=1).to_numpy()
        table = pd.concat(tables, names=["layer", "head"])
        by_head_and_pair[label] = table.rename_axis(columns="pair")
    return UsedDistances(shortest, longest, by_head_and_pair)


def _windows(remapping: Remapping | Scheme, depth: int) -> list[int]:
    if isinstance(remapping, Remapping):
        return [remapping.window]
    window = remapping.options.get("window")
    return layer_windows(0 if window is None else window, depth)


def _sample(length: int, corners: list[int]) -> np.ndarray:
    """Every distance in a short text. In a long one, an even sample and both sides of a corner."""
    even = np.linspace(0, length - 1, min(length, MOST_DISTANCES)).round()
    true = np.union1d(even, [corner - step for corner in corners for step in (0, 1)]).astype(int)
    return true[(true >= 0) & (true < length)]


def _of_a_kind(remapping: Remapping, subject: Subject, true: np.ndarray) -> np.ndarray:
    """A built-in kind is the same in every layer, head and pair. A hidden key gets NaN."""
    used = _in_layer(remapping, remapping.window, 0, subject, true).flatten().numpy()
    if remapping.kind != "sinks":
        return used
    keys = true[-1] - true
    return np.where((true >= remapping.window) & (keys >= remapping.sinks), np.nan, used)


def _by_layer(
    function: PositionMod, windows: list[int], subject: Subject, true: np.ndarray
) -> Iterator[tuple[int, Tensor]]:
    """Each layer's `_in_layer`, for the distances that its own sliding window lets it see."""
    for layer, own_window in subject.windows.items():
        used = _in_layer(function, windows[layer], layer, subject, true)
        seen = len(true) if own_window is None else int(np.searchsorted(true, own_window))
        yield layer, used[:, :seen]


@torch.no_grad()
def _in_layer(
    function: PositionMod, window: int, layer: int, subject: Subject, true: np.ndarray
) -> Tensor:
    """[H or 1, distances, pairs or 1] on the CPU. `true` ends with the distance to token 0."""
    keys = torch.tensor(true[-1] - true, device=subject.device).flip(0)
    k_pos = as_positions(keys[None])
    q_pos = k_pos[:, :, -1:]
    at = position_at(layer, subject.heads, subject.kv_heads, subject.pairs, subject.device)
    positions, is_for_each_token = watched_positions(function, q_pos, k_pos, at)
    if not is_for_each_token:
        positions = _from_every_key(function, keys, at)
    check_finite(function, positions, layer)
    new_q_pos, new_k_pos = positions
    used = torch.where(q_pos - k_pos < window, q_pos - k_pos, new_q_pos - new_k_pos)
    return used[0].flip(1).cpu()


def _from_every_key(function: PositionMod, keys: Tensor, at: PositionAt) -> Positions:
    """The positions of the last token and of `keys`, under a function that may use the others."""
    length = int(keys[-1]) + 1
    longest = MOST_POSITIONS // (at.head.numel() * at.pair.numel())
    if length > longest:
        raise KitError(
            f"{name_of(function)} may use more than each token's own position, so it must get the "
            f"whole text. Pass a length= of at most {longest:,}."
        )
    k_pos = as_positions(torch.arange(length, device=keys.device)[None])
    new_q_pos, new_k_pos = new_positions(function, k_pos[:, :, -1:], k_pos, at)
    return new_q_pos, new_k_pos[:, :, keys]


def plot_distances(
    shortest: pd.DataFrame, longest: pd.DataFrame, trained_length: int, *, ax: Axes | None = None
) -> Figure:
    _, ax = figure_and_axes(ax)
    furthest = longest.index[-1]
    top = 1.25 * max([trained_length, *longest.max()])
    bottom = min([0, *shortest.min()])
    ax.axhspan(trained_length, top, color="0.9", label="distances not seen in training")
    ax.plot([0, furthest], [0, furthest], color=GREY, linestyle=":", label="true distance")
    for index, (label, used) in enumerate(longest.items(), start=1):
        (line,) = ax.plot(used.index, used, color=colour(index), label=label)
        # A text's first few tokens, which "sinks" keeps, are too short a line to see.
        line.set(marker="o", markersize=4, markevery=[-1])
        if not used.equals(shortest[label]):
            ax.fill_between(used.index, shortest[label], used, color=colour(index), alpha=0.2)
    ax.set(xlabel="true distance (tokens)", ylabel="distance used (tokens)", ylim=(bottom, top))
    return finish(ax, legend_below=True, title="The distance that each remapping uses")


def plot_longest(
    table: pd.DataFrame, label: str, trained_length: int, furthest: int, *, ax: Axes | None = None
) -> Figure:
    """`table` is one of `by_head_and_pair`. Blue is within the trained range, and red beyond it."""
    figure, ax = figure_and_axes(ax, 6.0, 4.5)
    top = max(table.max(axis=None), furthest, trained_length + 1)
    norm = TwoSlopeNorm(trained_length, vmin=0, vmax=top)
    image = ax.imshow(table, aspect="auto", interpolation="nearest", cmap="RdBu_r", norm=norm)

    layers = table.index.unique("layer")
    heads = len(table) // len(layers)
    starts = np.arange(len(layers)) * heads - 0.5
    step = math.ceil(len(layers) / MOST_LAYER_TICKS)
    ax.set_yticks(starts[::step] + heads / 2, map(str, layers[::step]))
    ax.hlines(starts[step::step], *ax.get_xlim(), color="white", linewidth=1)
    ax.xaxis.set_major_locator(MaxNLocator(integer=True))
    ax.set(xlabel=PAIR, ylabel=f"layer, with a row for each of {heads} heads")
    ax.set_title(label, parse_math=False)

    bar = figure.colorbar(image, ax=ax, label="longest distance used (tokens)")
    ticks = {0: "0", trained_length: f"{trained_length:,}\ntrained", top: f"{top:,.0f}"}
    bar.set_ticks(list(ticks), labels=list(ticks.values()))
    return figure
