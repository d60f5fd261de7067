"""Queries and keys, split by RoPE pair."""

import math
from dataclasses import dataclass

import numpy as np
import pandas as pd
import torch
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from torch import Tensor

from kit.attention.call import AttentionCall
from kit.display.figures import GREY, colour, figure_and_axes, layer_map, legend
from kit.display.summaries import Tabulated
from kit.errors import KitError
from kit.kernels.reference import split_pairs
from kit.model.rope import RopeLayout
from kit.rope.plots import PAIR

UNROTATED = "rest"


@dataclass(frozen=True, repr=False)
class PairScores(Tabulated):
    """One attention score, with a row for each RoPE pair and one, "rest", for channels that do not rotate.

    `score` adds up to the scaled score. `content` is what a row would give with query and key at one
    position, and `position` is what their distance adds to that.
    """

    table: pd.DataFrame
    title: str

    def _caption(self) -> str:
        return self.title

    def plot(self, *, ax: Axes | None = None) -> Figure:
        return plot_pair_scores(self.table, self.title, ax=ax)


def split_score(
    call: AttentionCall, layout: RopeLayout, angles: Tensor, at: tuple[int, int, int, int]
) -> pd.DataFrame:
    """`at` is the batch, head, query and key. `angles` [pairs] is the query's rotation minus the key's."""
    if len(call.parts) > 1:
        raise KitError(
            "pair_scores cannot split the scores of a model whose positions are remapped."
        )
    if call.score_mods or call.row_mods:
        raise KitError(
            "pair_scores cannot split a score that a score_mod or a row_mod has changed."
        )
    (batch, head, query, key), pairs = at, len(angles)
    q, k = (
        call.q[batch, head, query].float(),
        call.k[batch, call.kv_head(head), call.prefix + key].float(),
    )
    product = _as_complex(q, layout, pairs) * _as_complex(k, layout, pairs).conj() * call.scale
    content = product * torch.exp(-1j * layout.sign * angles)
    table = pd.DataFrame(
        {"score": product.real.numpy(), "content": content.real.numpy()}, dtype=float
    )
    start, stop = layout.offset, layout.offset + 2 * pairs
    if stop - start < len(q):
        table.loc[UNROTATED] = (q[:start] @ k[:start] + q[stop:] @ k[stop:]).item() * call.scale
    return table.assign(position=table["score"] - table["content"]).rename_axis("pair")


def pair_usage(call: AttentionCall, layout: RopeLayout, pairs: int, real: Tensor) -> pd.Series:
    """The most that each pair can add to a typical score: scale * mean |q| * mean |k|, averaged over heads."""

    def lengths(x: Tensor) -> Tensor:
        return torch.stack(
            [_as_complex(head, layout, pairs)[real].abs().mean(dim=0) for head in x.unbind(dim=1)]
        )

    kv_heads = [call.kv_head(head) for head in range(call.q.shape[1])]
    products = lengths(call.q) * lengths(call.k[:, :, call.prefix :])[kv_heads]
    return pd.Series((call.scale * products).mean(dim=0).numpy())


def _as_complex(x: Tensor, layout: RopeLayout, pairs: int) -> Tensor:
    return torch.complex(*split_pairs(x[..., layout.offset :].float(), pairs, layout.pairing)).cpu()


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
    shares, (_, ax) = (
        usage.div(usage.sum(axis=1), axis=0).rename_axis(columns=PAIR),
        figure_and_axes(ax, 7.5, 3.4),
    )
    return layer_map(
        ax,
        shares,
        "Which pairs q and k use",
        "share of the layer's |q| |k|",
        cmap="magma_r",
        vmin=0,
    )
