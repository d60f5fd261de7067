"""Queries and keys, split by RoPE pair."""

from dataclasses import dataclass

import pandas as pd
import torch
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from torch import Tensor

from kit.attention.call import AttentionCall
from kit.display import Tabulated
from kit.errors import KitError
from kit.kernels.reference import split_pairs
from kit.model.rope import RopeLayout
from kit.views.plots import plot_pair_scores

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


def split_score(call: AttentionCall, layout: RopeLayout, angles: Tensor, at: tuple[int, int, int, int]) -> pd.DataFrame:
    """`at` is the batch, head, query and key. `angles` [pairs] is the query's rotation minus the key's."""
    if len(call.parts) > 1:
        raise KitError("pair_scores cannot split the scores of a model whose positions are remapped.")
    if call.score_mods or call.row_mods:
        raise KitError("pair_scores cannot split a score that a score_mod or a row_mod has changed.")
    (batch, head, query, key), pairs = at, len(angles)
    q, k = call.q[batch, head, query].float(), call.k[batch, call.kv_head(head), call.prefix + key].float()
    product = _as_complex(q, layout, pairs) * _as_complex(k, layout, pairs).conj() * call.scale
    content = product * torch.exp(-1j * layout.sign * angles)
    table = pd.DataFrame({"score": product.real.numpy(), "content": content.real.numpy()}, dtype=float)
    start, stop = layout.offset, layout.offset + 2 * pairs
    if stop - start < len(q):
        table.loc[UNROTATED] = (q[:start] @ k[:start] + q[stop:] @ k[stop:]).item() * call.scale
    return table.assign(position=table["score"] - table["content"]).rename_axis("pair")


def pair_usage(call: AttentionCall, layout: RopeLayout, pairs: int, real: Tensor) -> pd.Series:
    """The most that each pair can add to a typical score: scale * mean |q| * mean |k|, averaged over heads."""

    def lengths(x: Tensor) -> Tensor:
        return torch.stack([_as_complex(head, layout, pairs)[real].abs().mean(dim=0) for head in x.unbind(dim=1)])

    kv_heads = [call.kv_head(head) for head in range(call.q.shape[1])]
    products = lengths(call.q) * lengths(call.k[:, :, call.prefix :])[kv_heads]
    return pd.Series((call.scale * products).mean(dim=0).numpy())


def _as_complex(x: Tensor, layout: RopeLayout, pairs: int) -> Tensor:
    return torch.complex(*split_pairs(x[..., layout.offset :].float(), pairs, layout.pairing)).cpu()
