"""`Trace`: a pass's queries and keys, from which whatever is looked at is computed again."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, fields, replace
from functools import cached_property, partial

import numpy as np
import pandas as pd
import torch
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from torch import Tensor
from transformers import PreTrainedTokenizerBase

from kit.attention.call import AttentionCall
from kit.display.progress import progress
from kit.display.summaries import Summarized
from kit.errors import KitError, check_choice, check_index, check_integer
from kit.model.rope import RopeLayout
from kit.model.token_text import token_texts
from kit.model.tokens import texts_in
from kit.tracing.fused_call import FusedCall
from kit.tracing.head_scores import HeadScores, plot_entropy, score_heads
from kit.tracing.pair_scores import PairScores, pair_usage, plot_pair_usage, split_score
from kit.tracing.pooling import pool_bands
from kit.tracing.trace_file import write_fields
from kit.tracing.view import AttentionView
from kit.tracing.view_data import EVERYTHING
from kit.writing import PathLike

TINY = 1e-35
Selection = int | slice | list[int] | np.ndarray | Tensor


@dataclass(frozen=True, repr=False, eq=False)
class Trace(Summarized):
    """The attention of one pass. Indices are those of `input_ids` [B, T], padding included.

    The names of the fields, less the underscore, are part of the format of a saved trace.
    """

    input_ids: Tensor
    _real: Tensor
    _positions: Tensor
    _layers: Mapping[int, AttentionCall]
    _depth: int  # of the model, from which a negative layer counts
    # With frequencies [B, pairs], for each layer whose rotation is a plain one.
    _ropes: Mapping[int, tuple[RopeLayout, Tensor]]
    # With values=True, [B, H, T] for each layer.
    _norms: Mapping[int, Tensor] = field(default_factory=dict)
    _marks: tuple[Mapping[str, int], ...] = ()  # for each sequence
    _made_by: str = ""  # the model and its patches
    _shows_hidden: bool = False  # in a view: only a hidden key gives exactly 0

    @property
    def layers(self) -> list[int]:
        return list(self._layers)

    @property
    def num_heads(self) -> int:
        """Query heads in a layer: the largest number, where layers differ."""
        return max(map(self._heads_in, self._layers))

    def weights(
        self,
        layer: int,
        head: int,
        rows: Selection = EVERYTHING,
        cols: Selection = EVERYTHING,
        *,
        batch: int = 0,
        max_bytes: int = 2**31,
    ) -> Tensor:
        """Exact weights of queries `rows` on keys `cols`, in fp32 on the CPU.

        `rows` and `cols` are each a slice, a list or an index. A query that sees no key, as left
        padding does, gives zeros. Rows sum to less than 1 where a learned sink in the softmax or a
        tuned prefix takes the rest. A result above `max_bytes` is refused.
        """
        layer, head, batch = self._locate(layer, head, batch)
        queries, keys = self._indices("rows", rows), self._indices("cols", cols)
        _check_size(queries.numel(), keys.numel(), max_bytes)
        shape = queries.shape + keys.shape
        queries, keys = queries.flatten(), keys.flatten()
        out = torch.zeros(len(queries), len(keys))
        for start, band in self._bands(layer, head, batch, queries):
            reached = keys < band.shape[1]
            out[start : start + len(band), reached] = band.cpu()[:, keys[reached]].float()
        return out.view(shape)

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
        """A head's weights, reduced to at most [size, size] by the "max" or "mean" of each block.

        With `before`, this pools the change since that trace, and "max" keeps the largest change
        of either sign.
        """
        layer, head, batch = self._locate(layer, head, batch)
        if before is not None:
            self._check_comparable(before)
        queries, keys = self._region("rows", rows), self._region("cols", cols)
        size = check_integer("size", size, high=8192)
        mode = check_choice("mode", mode, ("max", "mean"))

        def bands() -> Iterator[tuple[int, Tensor]]:
            indices = torch.arange(queries.start, queries.stop)
            for start, band in self._bands(layer, head, batch, indices):
                if before is not None:
                    earlier = before._band(layer, head, batch, indices[start : start + len(band)])
                    band -= earlier.to(band.device)
                yield start, band[:, keys.start : keys.stop].float()

        return pool_bands(bands(), len(queries), len(keys), size, mode)

    def head_scores(self) -> pd.DataFrame:
        """A row for each (layer, head). Each score is a mean over the real queries it applies to.

        `entropy` is in nats and `distance` in tokens. The rest are weights: `sink` on the first
        real token, `previous` on the token before, `duplicate` on earlier copies of the query's
        token, and `induction` on the tokens after those copies. The last two are NaN for a text in
        which no token repeats. With `values=True`, they score each key's share of its row.
        """
        return self._scores.by_head.copy()

    def entropy_by_position(self) -> pd.DataFrame:
        """Entropy in nats by position (rows) and layer (columns): a mean over heads and texts."""
        return self._scores.entropy_by_position.copy()

    def received(
        self, *, batch: int = 0, mean: bool = False, rows: Selection = EVERYTHING
    ) -> pd.DataFrame:
        """The weight that each key (columns) receives in each (layer, head) of one sequence.

        `rows` picks the queries, of which only real ones count. The result is a sum, which favours
        early keys, since more queries come after them. `mean=True` divides by the number of those.
        """
        batch = check_index("batch", batch, len(self.input_ids))
        picked = torch.zeros(self._length, dtype=torch.bool)
        picked[self._indices("rows", rows)] = True
        if picked.all():
            if batch not in self._received_from_all:
                self._received_from_all[batch] = self._received_from(batch, picked)
            table = self._received_from_all[batch].copy()
        else:
            table = self._received_from(batch, picked)
        if not mean:
            return table
        queries_after = torch.ones(self._length)
        for row, text in self._texts:
            if row == batch:
                queries_after[text] = picked[text].float().flip(0).cumsum(dim=0).flip(0)
        return table / queries_after.clamp(min=1).numpy()

    def without_values(self) -> "Trace":
        """The plain weights of a trace made with `values=True`. The two share their memory."""
        return replace(self, _norms={})

    def save(self, path: PathLike) -> None:
        """Write the trace as one safetensors file, which `kit.load_trace` reads."""
        edited = [index for index, call in self._layers.items() if call.has_edited_weights]
        if edited:
            raise KitError(
                f"The weights of layers {edited} depend on a function given to edit_attention, "
                "which a file cannot store. Nothing was saved. Trace other layers, or export the "
                "weights with view().to_html(path)."
            )
        write_fields(path, {one.name.lstrip("_"): getattr(self, one.name) for one in fields(self)})

    def pair_scores(
        self, layer: int, head: int, query: int, key: int, *, batch: int = 0
    ) -> PairScores:
        """The score of one query on one key, split by RoPE pair and into content and position."""
        layer, head, batch = self._locate(layer, head, batch)
        query = check_index("query", query, self._length)
        key = check_index("key", key, self._length)
        layout, frequencies = self._rope(layer)
        distance = self._positions[batch, query] - self._positions[batch, key]
        angles = distance * frequencies[batch]
        table = split_score(self._layers[layer], layout, angles, batch, head, query, key)
        return PairScores(table, f"Layer {layer}, head {head}: query {query:,} on key {key:,}")

    def pair_usage(self) -> pd.DataFrame:
        """The most that each RoPE pair (columns) can add to a typical score, by layer (rows)."""
        usage = {}
        for layer in self._ropes or self.layers:  # if no layer rotates, `_rope` says so
            layout, frequencies = self._rope(layer)
            usage[layer] = pair_usage(self._layers[layer], layout, frequencies.shape[1], self._real)
        return pd.DataFrame(usage).T.rename_axis(index="layer", columns="pair")

    def plot_pair_usage(self, *, ax: Axes | None = None) -> Figure:
        """`pair_usage` as a heat map, with each layer's row as shares of its sum."""
        return plot_pair_usage(self.pair_usage(), ax=ax)

    def plot_entropy(self, *, ax: Axes | None = None) -> Figure:
        """`entropy_by_position` as a curve for each layer."""
        return plot_entropy(self.entropy_by_position(), ax=ax)

    def view(
        self,
        tokenizer: PreTrainedTokenizerBase | None = None,
        *,
        batch: int = 0,
        before: "Trace | None" = None,
    ) -> AttentionView:
        """Make the figures and the explorer for one sequence.

        With `before`, they show the change since that trace.
        """
        batch = check_index("batch", batch, len(self.input_ids))
        if before is not None:
            self._check_comparable(before)
            old = before.view(tokenizer, batch=batch)
            new = self.view(tokenizer, batch=batch)
            return old.change_to(new, partial(self.pooled, batch=batch, before=before))
        ids = self.input_ids[batch].tolist()
        tokens = [f"{i} " for i in ids] if tokenizer is None else token_texts(tokenizer, ids)
        shown = replace(self, _shows_hidden=True)
        return AttentionView(
            tokens=tokens,
            scores=self.head_scores,
            pooled=partial(shown.pooled, batch=batch),
            weights=partial(shown.weights, batch=batch),
            received=partial(self.received, batch=batch),
            depth=self._depth,
            marks=self._marks[batch] if self._marks else {},
            quantity="norm-scaled weight" if self._norms else "weight",
            caption=self._made_by,
            padding=(~self._real[batch]).nonzero()[:, 0].tolist(),
        )

    @cached_property
    def _scores(self) -> HeadScores:
        return score_heads(self._layers, self.input_ids, self._texts, self._norms)

    @cached_property
    def _received_from_all(self) -> dict[int, pd.DataFrame]:
        """The sums over all queries that have been asked for, by sequence."""
        return {}

    def _received_from(self, batch: int, picked: Tensor) -> pd.DataFrame:
        chosen = torch.zeros_like(self._real)
        chosen[batch] = picked & self._real[batch]
        totals = []
        with progress(total=len(self._every_head), unit="head") as bar:
            for layer in self._layers:
                for total in self._received_by_head(layer, batch, chosen):
                    totals.append(total)
                    bar.update()
        heads = pd.MultiIndex.from_tuples(self._every_head, names=["layer", "head"])
        return pd.DataFrame(torch.stack(totals).numpy(), heads).rename_axis(columns="key")

    def _received_by_head(self, layer: int, batch: int, chosen: Tensor) -> Iterator[Tensor]:
        """[T] for each head, on the CPU, from the queries that are `chosen` [B, T]."""
        call = self._layers[layer]
        if not isinstance(call, FusedCall):
            yield from self._received_in_bands(layer, batch, chosen)
            return
        totals = call.received(chosen[:, None].to(call.q.device))[batch]
        if self._norms:
            totals *= self._norms[layer][batch]
        yield from totals.cpu()

    def _received_in_bands(self, layer: int, batch: int, chosen: Tensor) -> Iterator[Tensor]:
        queries = chosen[batch].nonzero()[:, 0]
        for head in range(self._heads_in(layer)):
            total = torch.zeros(self._length, dtype=torch.float32)
            for _, band in self._bands(layer, head, batch, queries):
                total[: band.shape[1]] += band.sum(dim=0).cpu()
            yield total

    def _heads_in(self, layer: int) -> int:
        return self._layers[layer].q.shape[1]

    @property
    def _every_head(self) -> list[tuple[int, int]]:
        return [(layer, head) for layer in self._layers for head in range(self._heads_in(layer))]

    @property
    def _texts(self) -> list[tuple[int, Tensor]]:
        batch = {
            "input_ids": self.input_ids,
            "attention_mask": self._real,
            "position_ids": self._positions,
        }
        return texts_in(batch)

    @property
    def _length(self) -> int:
        return self.input_ids.shape[1]

    def _bands(
        self, layer: int, head: int, batch: int, queries: Tensor
    ) -> Iterator[tuple[int, Tensor]]:
        """The `_band` of each run of `queries`, with the index at which that run starts."""
        step = self._layers[layer].rows_to_read
        for start in range(0, len(queries), step):
            yield start, self._band(layer, head, batch, queries[start : start + step])

    def _band(self, layer: int, head: int, batch: int, queries: Tensor) -> Tensor:
        """The weights of `queries` on the keys up to the last of them, on the layer's device."""
        call = self._layers[layer]
        keys = int(queries.max()) + 1
        queries = queries.to(call.q.device)
        scores = call.scores(batch, slice(head, head + 1), queries)[0]
        band = self._from_scores(layer, head, queries, scores)[:, -keys:]
        if self._norms:
            band.mul_(self._norms[layer][batch, head, :keys])
        if self._shows_hidden:
            band.add_(TINY).masked_fill_(scores[:, -keys:].isneginf(), 0)
        return band

    def _from_scores(self, layer: int, head: int, queries: Tensor, scores: Tensor) -> Tensor:
        """What the trace shows for each score. An attribution shows effects instead."""
        return scores.softmax(dim=-1)

    def _locate(self, layer: int, head: int, batch: int) -> tuple[int, int, int]:
        layer = check_index("layer", layer, self._depth)
        if layer not in self._layers:
            raise KitError(f"This trace has layers {self.layers}, and not layer {layer}.")
        head = check_index("head", head, self._heads_in(layer))
        batch = check_index("batch", batch, len(self.input_ids))
        return layer, head, batch

    def _indices(self, name: str, selection: Selection) -> Tensor:
        try:
            return torch.arange(self._length)[selection]
        except (IndexError, TypeError, ValueError, RuntimeError) as error:
            raise KitError(
                f"{name}={selection!r} does not select from {self._length:,} tokens: {error}"
            ) from error

    def _region(self, name: str, selection: slice) -> range:
        is_contiguous = isinstance(selection, slice) and selection.step in (None, 1)
        if not is_contiguous or len(self._indices(name, selection)) == 0:
            raise KitError(
                f"{name} must be a slice, with no step, of the {self._length:,} tokens; "
                f"got {selection!r}."
            )
        return range(self._length)[selection]

    def _check_comparable(self, other: "Trace") -> None:
        same_heads = isinstance(other, Trace) and other._every_head == self._every_head
        if not (same_heads and other.input_ids.equal(self.input_ids)):
            raise KitError("before must be a trace of the same tokens, layers and heads.")
        if bool(other._norms) != bool(self._norms):
            raise KitError(
                "Only one of the two traces was made with values=True. Call its without_values()."
            )

    def _rope(self, layer: int) -> tuple[RopeLayout, Tensor]:
        if layer not in self._ropes:
            raise KitError(
                f"Layer {layer} has no rotary embedding that the kit can split into pairs, or has "
                "a rope= of yours."
            )
        return self._ropes[layer]

    def _summary(self) -> tuple[str, dict[str, str]]:
        title = "Attention trace"
        if self._norms:
            title += ", scaled by the norms of the values"
        size = sum(call.q.nbytes + call.k.nbytes for call in self._layers.values())
        rows = {"model": self._made_by} if self._made_by else {}
        rows["tokens"] = " x ".join(f"{count:,}" for count in self.input_ids.shape)
        rows["layers"] = f"{len(self._layers)}, of {self.num_heads} heads"
        rows["q and k"] = f"{size / 1e6:,.1f} MB"
        return title, rows


def _check_size(queries: int, keys: int, max_bytes: int) -> None:
    size = 4 * queries * keys
    if size > max_bytes:
        raise KitError(
            f"{queries:,} by {keys:,} weights take {size / 2**30:.3g} GiB, above max_bytes "
            f"({max_bytes / 2**30:.3g} GiB). Ask for fewer rows or cols, use pooled(), or raise "
            "max_bytes."
        )
