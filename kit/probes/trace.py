"""`trace`: keep a model's rotated queries and keys, and compute again whatever attention is looked at."""

import math
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property, partial
from typing import TYPE_CHECKING, Any

import pandas as pd
import torch
from torch import Tensor
from torch.nn.functional import pad

from kit.attention.call import AttentionCall
from kit.display import Summarized
from kit.errors import KitError, check_choice, check_index, check_integer
from kit.model import layers as model_layers
from kit.model.changes import all_or_nothing
from kit.model.token_text import token_texts
from kit.model.tokens import as_batch, real_tokens
from kit.probes.head_scores import score_heads
from kit.probes.pair_scores import PairScores, Rotation, pair_usage, split_score
from kit.probes.recording import record

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

    from kit.views.attention import AttentionView

EVERYTHING = slice(None)


@all_or_nothing
def trace(model: Any, input_ids: Any, *, layers: int | Iterable[int] | None = None) -> "Trace":
    """Run `model` once, with its patches, on token ids or a tokenizer's output. The model is left as it was.

    The trace keeps the attention calls that ran, so its weights follow every patch. Where a user's own attention
    function gives another output than those weights would, a warning names the layers.
    """
    batch = as_batch(model, input_ids)
    calls, rotations = record(model, batch, layers)
    depth = len(model_layers.layers(model))
    return Trace(batch["input_ids"].to("cpu", copy=True), real_tokens(batch).cpu(), calls, depth, rotations)


@dataclass(frozen=True, repr=False, eq=False)
class Trace(Summarized):
    """The attention of one forward pass. Indices are those of `input_ids` [B, T], padding included."""

    input_ids: Tensor
    _real: Tensor
    _layers: Mapping[int, AttentionCall]
    _depth: int  # of the model, from which a negative layer counts
    _rotations: Mapping[int, Rotation]  # of the layers whose rotation the kit can split into pairs

    @property
    def layers(self) -> list[int]:
        return list(self._layers)

    @property
    def num_heads(self) -> int:
        return self._layers[self.layers[0]].q.shape[1]

    def weights(
        self,
        layer: int,
        head: int,
        rows: Any = EVERYTHING,
        cols: Any = EVERYTHING,
        *,
        batch: int = 0,
        max_bytes: int = 2**31,
    ) -> Tensor:
        """Exact weights of queries `rows` on keys `cols`, fp32 on the CPU. Each is a slice, a list or an index.

        A query that sees no key, as left padding does, gives zeros. What a row lacks of 1 goes to a tuned
        prefix. A result above `max_bytes` is refused.
        """
        recorded, head, batch = self._locate(layer, head, batch)
        queries, keys = self._indices("rows", rows), self._indices("cols", cols)
        if (size := 4 * queries.numel() * keys.numel()) > max_bytes:
            raise KitError(
                f"{queries.numel():,} by {keys.numel():,} weights take {size / 2**30:.3g} GiB, above max_bytes "
                f"({max_bytes / 2**30:.3g} GiB). Ask for fewer rows or cols, use pooled(), or raise max_bytes."
            )
        out, keys_flat = torch.zeros(queries.numel(), keys.numel()), keys.flatten()
        for start, band in recorded.bands(queries.flatten().to(recorded.q.device)):
            weights = recorded.weights(batch, head, band).cpu()
            reached = keys_flat < weights.shape[1]
            out[start : start + len(band), reached] = weights[:, keys_flat[reached]]
        return out.view(queries.shape + keys.shape)

    def pooled(
        self,
        layer: int,
        head: int,
        rows: slice = EVERYTHING,
        cols: slice = EVERYTHING,
        *,
        batch: int = 0,
        size: int = 256,
        mode: str = "max",
        before: "Trace | None" = None,
    ) -> Tensor:
        """The "max" or "mean" of the weights in blocks of ceil(extent / `size`) a side: at most [size, size].

        With `before`, this pools the change since that trace, and "max" keeps the largest change of either sign.
        """
        recorded, head, batch = self._locate(layer, head, batch)
        earlier = None if before is None else self._comparable(before)._locate(layer, head, batch)[0]
        queries, keys = self._region("rows", rows), self._region("cols", cols)
        size, mode = check_integer("size", size, high=8192), check_choice("mode", mode, ("max", "mean"))

        def bands() -> Iterator[tuple[int, Tensor]]:
            for start, band in recorded.bands(torch.arange(queries.start, queries.stop, device=recorded.q.device)):
                weights = recorded.weights(batch, head, band)
                if earlier is not None:
                    weights -= earlier.weights(batch, head, band.to(earlier.q.device)).to(weights.device)
                yield start, weights[:, keys.start : keys.stop]

        return pool_bands(bands(), len(queries), len(keys), size, mode)

    def head_scores(self) -> pd.DataFrame:
        """A row for each (layer, head). Each score is a mean over the real queries that it applies to.

        `entropy` is in nats and `distance` in tokens. The rest are weights: `sink` on the first real token,
        `previous` on the token before, `duplicate` on earlier copies of the query's token, and `induction` on
        the tokens after those copies. The last two are NaN for a text in which no token repeats.
        """
        return self._scored[0].copy()

    def entropy_by_position(self) -> pd.DataFrame:
        """Entropy in nats, with a row for each position and a column for each layer: a mean over heads and texts."""
        return self._scored[1].copy()

    def pair_scores(self, layer: int, head: int, query: int, key: int, *, batch: int = 0) -> PairScores:
        """The score of one query on one key, split by rotary pair and into content and position."""
        recorded, head, batch = self._locate(layer, head, batch)
        query, key = check_index("query", query, self._length), check_index("key", key, self._length)
        table = split_score(recorded, self._rotation(layer), batch, head, query, key)
        return PairScores(table, f"Layer {layer}, head {head}: query {query:,} on key {key:,}")

    def pair_usage(self) -> pd.DataFrame:
        """The most that each rotary pair (columns) can add to a typical score of each layer (rows)."""
        self._rotation(next(iter(self._rotations), self.layers[0]))
        return pair_usage(self._layers, self._rotations, self._real)

    def plot_pair_usage(self, *, ax: "Axes | None" = None) -> "Figure":
        from kit.views.rope import plot_pair_usage

        return plot_pair_usage(self.pair_usage(), ax=ax)

    def plot_entropy(self, *, ax: "Axes | None" = None) -> "Figure":
        from kit.views.curves import plot_entropy

        return plot_entropy(self.entropy_by_position(), ax=ax)

    def view(self, tokenizer: Any = None, *, batch: int = 0, before: "Trace | None" = None) -> "AttentionView":
        """Figures and the explorer for one text of the batch; with `before`, of the change since that trace."""
        from kit.views.attention import AttentionView

        batch = check_index("batch", batch, len(self.input_ids))
        ids = self.input_ids[batch].tolist()
        tokens = [f"{i} " for i in ids] if tokenizer is None else token_texts(tokenizer, ids)
        pooled = partial(self.pooled, batch=batch, before=before)
        if before is None:
            return AttentionView(tokens, self.head_scores, pooled, partial(self.weights, batch=batch), self._depth)
        old, new = self._comparable(before).view(tokenizer, batch=batch), self.view(tokenizer, batch=batch)
        return old.change_to(new, pooled)

    @cached_property
    def _scored(self) -> tuple[pd.DataFrame, pd.DataFrame]:
        return score_heads(self._layers, self.input_ids, self._real)

    @property
    def _length(self) -> int:
        return self.input_ids.shape[1]

    def _locate(self, layer: int, head: int, batch: int) -> tuple[AttentionCall, int, int]:
        if (layer := check_index("layer", layer, self._depth)) not in self._layers:
            raise KitError(f"This trace has layers {self.layers}, and not layer {layer}.")
        recorded = self._layers[layer]
        return recorded, check_index("head", head, self.num_heads), check_index("batch", batch, len(recorded.q))

    def _indices(self, name: str, selection: Any) -> Tensor:
        try:
            return torch.arange(self._length)[selection]
        except (IndexError, TypeError, ValueError, RuntimeError) as error:
            raise KitError(f"{name}={selection!r} does not select from {self._length:,} tokens: {error}") from error

    def _region(self, name: str, selection: Any) -> range:
        if not (isinstance(selection, slice) and selection.step in (None, 1) and len(self._indices(name, selection))):
            raise KitError(f"{name} must be a slice, with no step, of the {self._length:,} tokens; got {selection!r}.")
        return range(self._length)[selection]

    def _comparable(self, other: "Trace") -> "Trace":
        def outline(one: Trace) -> dict[int, Any]:
            return {index: layer.q.shape[:3] for index, layer in one._layers.items()}

        if not (isinstance(other, Trace) and outline(other) == outline(self) and other.input_ids.equal(self.input_ids)):
            raise KitError("before must be a trace of the same tokens, layers and heads.")
        return other

    def _rotation(self, layer: int) -> Rotation:
        if (rotation := self._rotations.get(layer % self._depth)) is None:
            raise KitError(f"Layer {layer} has no rotary embedding that the kit can split into pairs.")
        return rotation

    def _summary(self) -> tuple[str, dict[str, Any]]:
        recorded = list(self._layers.values())
        return "Attention trace", {
            "tokens": " x ".join(f"{size:,}" for size in self.input_ids.shape),
            "layers": f"{len(recorded)}, of {self.num_heads} heads",
            "q and k": f"{sum(layer.q.nbytes + layer.k.nbytes for layer in recorded) / 1e6:,.1f} MB",
        }


def pool_bands(bands: Iterable[tuple[int, Tensor]], height: int, width: int, size: int, mode: str) -> Tensor:
    """Pool a [height, width] map into at most [size, size] blocks, of which the last may be smaller.

    Each band is (its first row, its values), and may leave out trailing columns that are zero. "max" keeps
    the value of largest magnitude, so that a difference of two maps keeps its sign.
    """
    tall, wide = math.ceil(height / size), math.ceil(width / size)
    rows, columns = math.ceil(height / tall), math.ceil(width / wide)
    high, low = torch.zeros(2, rows, columns)
    for start, band in bands:
        used = math.ceil(band.shape[1] / wide)
        blocks = pad(band, (0, used * wide - band.shape[1])).view(len(band), used, wide)
        # Not `expand`: torch's fast path for such an index goes wrong when the source is narrower than the result.
        target = (torch.arange(start, start + len(band)) // tall)[:, None].repeat(1, used)
        if mode == "mean":
            high.scatter_add_(0, target, blocks.sum(dim=2).cpu())
        else:
            high.scatter_reduce_(0, target, blocks.amax(dim=2).cpu(), "amax")
            low.scatter_reduce_(0, target, blocks.amin(dim=2).cpu(), "amin")
    if mode == "mean":
        return high / torch.outer(
            torch.bincount(torch.arange(height) // tall), torch.bincount(torch.arange(width) // wide)
        )
    return torch.where(high >= -low, high, low)
