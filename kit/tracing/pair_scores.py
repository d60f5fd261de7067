"""Queries and keys, split by RoPE pair."""

import math
from dataclasses import dataclass

import numpy as np
import pandas as pd
import torch
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from torch import Tensor

from kit.attention.call import AttentionCall, Part
from kit.display.figures import GREY, colour, figure_and_axes, layer_map, legend
from kit.display.summaries import Tabulated
from kit.errors import KitError
from kit.kernels.reference import split_pairs
from kit.model.rope import RopeLayout
from kit.rope.plots import PAIR

UNROTATED = "rest"
DAMPING = "damping"
MOST_TICKS = 17


@dataclass(frozen=True, repr=False)
class PairScores(Tabulated):
    """One attention score, with a row for each RoPE pair, and "rest" for unrotated channels.

    `score` adds up to the scaled score. `content` is what a row would give with query and key at
    one position, and `position` is what their distance adds to that. Under a remapping, that is
    the distance which the pair used, and any `damping` has a row of its own.
    """

    table: pd.DataFrame
    title: str

    def _caption(self) -> str:
        return self.title

    def plot(self, *, ax: Axes | None = None) -> Figure:
        """Bars of content and position for each pair, with a mark at their sum."""
        table = self.table
        figure, ax = figure_and_axes(ax, 7.5, 3.4)
        places = np.arange(len(table))
        totals = {part: f"{part}: {table[part].sum():.4g}" for part in table}
        ax.bar(places - 0.2, table["content"], 0.4, color=colour(0), label=totals["content"])
        ax.bar(places + 0.2, table["position"], 0.4, color=colour(1), label=totals["position"])
        ax.plot(places, table["score"], "k_", markersize=12, label=totals["score"])
        ax.axhline(0, color=GREY, linewidth=0.8)
        step = math.ceil(len(table) / MOST_TICKS)
        ticks = sorted({*places[::step], places[-1]})
        ax.set_xticks(ticks, map(str, table.index[ticks]))
        ax.set(xlabel=PAIR, ylabel="part of the scaled score", title=self.title)
        legend(ax, loc="best")
        return figure


def split_score(
    call: AttentionCall,
    layout: RopeLayout,
    angles: Tensor,
    batch: int,
    head: int,
    query: int,
    key: int,
) -> pd.DataFrame:
    """The table of a `PairScores`.

    `angles` [pairs] is the model's own rotation of the query, minus that of the key.
    """
    if call.score_mods or call.row_mods:
        raise KitError(
            "pair_scores cannot split a score that a score_mod or a row_mod has changed."
        )
    pairs = len(angles)
    part = _part_with(call, batch, head, query, key)
    q = part.q[batch, head, query].float()
    k = part.k[batch, call.kv_head(head), call.prefix + key].float()
    if part.angles is not None:
        q_angles, k_angles = part.angles
        angles = angles + _entry(q_angles, batch, head, query)
        angles = angles - _entry(k_angles, batch, call.kv_head(head), key)
    product = _as_complex(q, layout, pairs) * _as_complex(k, layout, pairs).conj() * call.scale
    content = product * torch.exp(-1j * layout.sign * angles)
    columns = {"score": product.real.numpy(), "content": content.real.numpy()}
    table = pd.DataFrame(columns, dtype=float)
    if 2 * pairs < len(q):
        start, stop = layout.offset, layout.offset + 2 * pairs
        unrotated = q[:start] @ k[:start] + q[stop:] @ k[stop:]
        table.loc[UNROTATED] = unrotated.item() * call.scale
    if part.bias is not None:
        table.loc[DAMPING] = _entry(part.bias, batch, head, query).item(), 0.0
    table["position"] = table["score"] - table["content"]
    return table.rename_axis("pair")


def _part_with(call: AttentionCall, batch: int, head: int, query: int, key: int) -> Part:
    """The far part of a remapped call if the query reads the key there, and otherwise the first."""
    for far in call.parts[1:]:
        assert far.spans is not None
        first, stop = _entry(far.spans, batch, head, query).tolist()
        if not first <= call.prefix + key < stop:
            continue
        if far.angles is None:
            raise KitError(
                "This trace was saved without the positions of its far keys. Trace the model again."
            )
        return far
    return call.parts[0]


def _entry(x: Tensor, *indices: int) -> Tensor:
    """`x[indices]` on the CPU, where an axis of size 1 stands for every index."""
    for index in indices:
        x = x[index if len(x) > 1 else 0]
    return x.cpu()


def pair_usage(call: AttentionCall, layout: RopeLayout, pairs: int, real: Tensor) -> pd.Series:
    """The most that each pair can add to a typical score.

    That is scale * mean |q| * mean |k|, averaged over heads.
    """

    def mean_lengths(x: Tensor) -> Tensor:
        lengths = (_as_complex(head, layout, pairs).abs() for head in x.unbind(dim=1))
        return torch.stack([of_head[real].mean(dim=0) for of_head in lengths])

    kv_heads = [call.kv_head(head) for head in range(call.q.shape[1])]
    q_lengths = mean_lengths(call.q)
    k_lengths = mean_lengths(call.k[:, :, call.prefix :])[kv_heads]
    usage = call.scale * (q_lengths * k_lengths)
    return pd.Series(usage.mean(dim=0).numpy())


def _as_complex(x: Tensor, layout: RopeLayout, pairs: int) -> Tensor:
    real, imaginary = split_pairs(x[..., layout.offset :].float(), pairs, layout.pairing)
    return torch.complex(real, imaginary).cpu()


def plot_pair_usage(usage: pd.DataFrame, *, ax: Axes | None = None) -> Figure:
    """`usage` has a row for each layer and a column for each pair."""
    _, ax = figure_and_axes(ax, 7.5, 3.4)
    shares = usage.div(usage.sum(axis=1), axis=0).rename_axis(columns=PAIR)
    label = "share of the layer's |q| |k|"
    return layer_map(ax, shares, "Which pairs q and k use", label, cmap="magma_r", vmin=0)
