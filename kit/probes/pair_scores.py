"""Queries and keys, split by RoPE pair."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING

import pandas as pd
import torch
from torch import Tensor

from kit.attention.call import AttentionCall
from kit.display import Tabulated
from kit.errors import KitError
from kit.kernels.reference import split_pairs
from kit.model.rotary import Layout

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

UNROTATED = "rest"


@dataclass(frozen=True)
class Rotation:
    """How one layer rotated its queries and keys in one forward pass."""

    positions: Tensor  # [B, T]
    frequencies: Tensor  # [B, pairs]: under dynamic scaling, each text has its own
    layout: Layout

    def as_complex(self, x: Tensor) -> Tensor:
        rotating = x[..., self.layout.offset :].float()
        return torch.complex(*split_pairs(rotating, self.frequencies.shape[1], self.layout.pairing)).cpu()

    def phase(self, batch: int, token: int) -> Tensor:
        """e^(i * angle) for each pair."""
        return torch.exp(1j * self.layout.sign * self.positions[batch, token] * self.frequencies[batch])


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

    def plot(self, *, ax: "Axes | None" = None) -> "Figure":
        from kit.views.rope import plot_pair_scores

        return plot_pair_scores(self.table, self.title, ax=ax)


def split_score(layer: AttentionCall, rotation: Rotation, batch: int, head: int, query: int, key: int) -> pd.DataFrame:
    if len(layer.parts) > 1:
        raise KitError("pair_scores cannot split the scores of a model whose positions are remapped.")
    q, k = layer.q[batch, head, query].float(), layer.k[batch, layer.kv_head(head), layer.prefix + key].float()
    product = rotation.as_complex(q) * rotation.as_complex(k).conj() * layer.scale
    turned = rotation.phase(batch, query) * rotation.phase(batch, key).conj()
    table = pd.DataFrame({"score": product.real.numpy(), "content": (product / turned).real.numpy()}, dtype=float)
    start, stop = rotation.layout.offset, rotation.layout.offset + 2 * len(product)
    if stop - start < len(q):
        table.loc[UNROTATED] = (q[:start] @ k[:start] + q[stop:] @ k[stop:]).item() * layer.scale
    return table.assign(position=table["score"] - table["content"]).rename_axis("pair")


def pair_usage(layers: Mapping[int, AttentionCall], rotations: Mapping[int, Rotation], real: Tensor) -> pd.DataFrame:
    """The most that each pair can add to a typical score: scale * mean |q| * mean |k|, averaged over heads."""

    def lengths(rotation: Rotation, x: Tensor) -> Tensor:
        return torch.stack([rotation.as_complex(head)[real].abs().mean(dim=0) for head in x.unbind(dim=1)])

    usage = {}
    for index, rotation in rotations.items():
        layer = layers[index]
        kv_heads = [layer.kv_head(head) for head in range(layer.q.shape[1])]
        products = lengths(rotation, layer.q) * lengths(rotation, layer.k[:, :, layer.prefix :])[kv_heads]
        usage[index] = pd.Series((layer.scale * products).mean(dim=0).numpy())
    return pd.DataFrame(usage).T.rename_axis(index="layer", columns="pair")
