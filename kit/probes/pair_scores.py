"""Queries and keys, taken apart by rotary pair."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING

import pandas as pd
import torch
from torch import Tensor

from kit.attention.call import RecordedLayer
from kit.display import Tabulated
from kit.kernels.reference import split_pairs

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

UNROTATED = "rest"


@dataclass(frozen=True)
class Rotation:
    """The rotary tables that one forward pass used."""

    cos: Tensor  # [B or 1, T, R/2]
    sin: Tensor
    pairing: str

    @property
    def pairs(self) -> int:
        return self.cos.shape[-1]

    def as_complex(self, x: Tensor) -> Tensor:
        return torch.complex(*split_pairs(x.float(), self.pairs, self.pairing)).cpu()

    def phase(self, batch: int, token: int) -> Tensor:
        """e^(i * angle) for each pair."""
        row = batch if len(self.cos) > 1 else 0
        return torch.complex(self.cos[row, token].float(), self.sin[row, token].float()).sgn().cpu()


@dataclass(frozen=True, repr=False)
class PairScores(Tabulated):
    """One attention score, with a row for each rotary pair and one, "rest", for channels that do not rotate.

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


def split_score(layer: RecordedLayer, rotation: Rotation, batch: int, head: int, query: int, key: int) -> pd.DataFrame:
    q, k = layer.q[batch, head, query].float(), layer.k[batch, layer.kv_head(head), layer.prefix + key].float()
    product = rotation.as_complex(q) * rotation.as_complex(k).conj() * layer.scale
    turned = rotation.phase(batch, query) * rotation.phase(batch, key).conj()
    table = pd.DataFrame({"score": product.real.numpy(), "content": (product / turned).real.numpy()}, dtype=float)
    if (width := 2 * rotation.pairs) < len(q):
        table.loc[UNROTATED] = (q[width:] @ k[width:]).item() * layer.scale
    return table.assign(position=table["score"] - table["content"]).rename_axis("pair")


def pair_usage(layers: Mapping[int, RecordedLayer], rotation: Rotation, real: Tensor) -> pd.DataFrame:
    """The most that each pair can add to a typical score: scale * mean |q| * mean |k|, averaged over heads."""

    def lengths(x: Tensor) -> Tensor:
        return torch.stack([rotation.as_complex(head)[real].abs().mean(dim=0) for head in x.unbind(dim=1)])

    usage = {}
    for index, layer in layers.items():
        kv_heads = [layer.kv_head(head) for head in range(layer.q.shape[1])]
        usage[index] = (
            (layer.scale * lengths(layer.q) * lengths(layer.k[:, :, layer.prefix :])[kv_heads]).mean(dim=0).numpy()
        )
    return pd.DataFrame(usage).T.rename_axis(index="layer", columns="pair")
