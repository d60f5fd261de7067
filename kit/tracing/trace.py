"""`trace`: keep a model's rotated queries and keys, and compute again whatever attention is looked at."""

import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, fields, replace
from functools import cached_property, partial
from typing import Any

import numpy as np
import pandas as pd
import torch
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from torch import Tensor, nn
from torch.nn.functional import pad
from transformers import PreTrainedTokenizerBase

from kit.attention.call import AttentionCall
from kit.attention.interface import attention_state
from kit.display.progress import progress
from kit.display.summaries import Summarized
from kit.errors import KitError, check_choice, check_index, check_integer
from kit.evaluation.provenance import model_caption
from kit.generation.result import Generation
from kit.model.changes import all_or_nothing, unobserved
from kit.model.layers import attention_layers
from kit.model.parts import find_decoder, layer_stack
from kit.model.rope import RopeLayout, rope_kinds
from kit.model.token_text import token_texts
from kit.model.tokens import as_batch, real_tokens, texts_in, token_positions, with_positions
from kit.rope.from_config import lengths_of
from kit.tracing.head_scores import plot_entropy, score_heads
from kit.tracing.pair_scores import PairScores, pair_usage, plot_pair_usage, split_score
from kit.tracing.recording import record
from kit.tracing.trace_file import read_fields, write_fields
from kit.tracing.view import EVERYTHING, AttentionView
from kit.writing import PathLike

TINY = 1e-35


@all_or_nothing
def trace(
    model: nn.Module,
    input_ids: Any,
    *,
    layers: int | Iterable[int] | None = None,
    values: bool = False,
) -> "Trace":
    """Run `model` once, with its patches, and keep what is needed to look at its attention.

    `input_ids` is token ids, a tokenizer's output, or a `Generation`, which is traced together with its prompt.
    The trace keeps the attention calls that ran, so its weights follow every patch. A user's own attention
    function is refused if it gives another output than those weights would. With `values=True`, each
    weight is multiplied by the norm of what its key adds to the layer's output. The model is left as it was.
    """
    wanted = attention_layers(model, layers)
    batch, generations = as_traced_batch(model, input_ids)
    calls, norms = record(model, batch, wanted, values=values, stops_early=layers is not None)
    return new_trace(model, batch, generations, calls, norms)


def as_traced_batch(model: nn.Module, input_ids: Any) -> tuple[dict[str, Tensor], list[Generation]]:
    """The model's inputs, and the generations that they come from, if they do."""
    items = input_ids if isinstance(input_ids, list | tuple) else [input_ids]
    generations = list(items) if all(isinstance(item, Generation) for item in items) else []
    batch = as_batch(model, [one.prompt_ids + one.token_ids for one in generations] or input_ids)
    _check_left_padding(model, batch)
    kinds, (trained, _) = rope_kinds(model), lengths_of(find_decoder(model).config)
    for one in generations:
        is_long = len(one.prompt_ids) + len(one.token_ids) > (trained or math.inf)
        if is_long and (
            "dynamic" in kinds or ("longrope" in kinds and len(one.prompt_ids) <= (trained or 0))
        ):
            raise KitError(
                "This model's RoPE frequencies changed while it generated, because they follow the "
                "length of the text, so no single pass has the weights that chose each token. For one "
                "pass with the last frequencies, pass generation.prompt_ids + generation.token_ids."
            )
    return batch, generations


def _check_left_padding(model: nn.Module, batch: Mapping[str, Tensor]) -> None:
    """Refuse it in a model whose learned positions cannot be made to skip it, as BART's cannot."""
    if real_tokens(batch)[:, 0].all() or "position_ids" in batch or rope_kinds(model):
        return
    decoder = find_decoder(model)
    ids = batch["input_ids"][real_tokens(batch)][None, :2].repeat(1, 2)
    padded = {"input_ids": pad(ids, (3, 0)), "attention_mask": pad(torch.ones_like(ids), (3, 0))}
    with unobserved(decoder):
        alone = decoder(input_ids=ids, use_cache=False)[0][0, -1].float()
        shifted = decoder(**with_positions(model, padded), use_cache=False)[0][0, -1].float()
    if (shifted - alone).norm() > max(1e-2, 16 * torch.finfo(decoder.dtype).eps) * alone.norm():
        raise KitError(
            f"Left padding shifts the positions of {type(decoder).__name__}. Pad on the right."
        )


def new_trace(
    model: nn.Module,
    batch: Mapping[str, Tensor],
    generations: list[Generation],
    calls: Mapping[int, AttentionCall],
    norms: Mapping[int, Tensor],
) -> "Trace":
    ropes = {}
    positions = (
        token_positions(with_positions(model, batch))
        .to("cpu", copy=True)
        .expand_as(batch["input_ids"])
    )
    for layer in attention_layers(model, calls):
        has_own_rope = attention_state(layer.attention).kernels.own_rope is not None
        if layer.heads.layout is not None and not has_own_rope:
            # Under dynamic scaling, each text has frequencies of its own.
            frequencies = [layer.frequencies(int(row.max()) + 1).cpu() for row in positions]
            ropes[layer.index] = layer.heads.layout, torch.stack(frequencies)
    ids, depth = batch["input_ids"].to("cpu", copy=True), len(layer_stack(model))
    marks = _find_marks(model, batch, generations)
    return Trace(
        ids,
        real_tokens(batch).cpu(),
        positions,
        calls,
        depth,
        ropes,
        norms,
        marks,
        model_caption(model),
    )


def load_trace(path: PathLike) -> "Trace":
    """Read a file that `trace.save` wrote, onto the CPU. It needs no model."""
    saved = read_fields(path)
    return Trace(saved.pop("input_ids"), **{f"_{name}": value for name, value in saved.items()})


@dataclass(frozen=True, repr=False, eq=False)
class Trace(Summarized):
    """The attention of one forward pass. Indices are those of `input_ids` [B, T], padding included."""

    input_ids: Tensor
    _real: Tensor
    _positions: Tensor
    _layers: Mapping[int, AttentionCall]
    _depth: int  # of the model, from which a negative layer counts
    _ropes: Mapping[
        int, tuple[RopeLayout, Tensor]
    ]  # with frequencies [B, pairs], where a layer's rotation is plain
    _norms: Mapping[int, Tensor] = field(
        default_factory=dict
    )  # with values=True: [B, H, T] for each layer
    _marks: tuple[Mapping[str, int], ...] = ()  # for each sequence
    _made_by: str = ""  # the model and its patches
    _shows_hidden: bool = False  # in a view: only a hidden key gives exactly 0

    @property
    def layers(self) -> list[int]:
        return list(self._layers)

    @property
    def num_heads(self) -> int:
        """Query heads in a layer: the largest number, where layers differ."""
        return max(call.q.shape[1] for call in self._layers.values())

    def weights(
        self,
        layer: int,
        head: int,
        rows: Any = EVERYTHING,
        cols: object = EVERYTHING,
        *,
        batch: int = 0,
        max_bytes: int = 2**31,
    ) -> Tensor:
        """Exact weights of queries `rows` on keys `cols`, fp32 on the CPU. Each is a slice, a list or an index.

        A query that sees no key, as left padding does, gives zeros. Rows sum to less than 1 where a learned sink
        or a tuned prefix takes the rest. A result above `max_bytes` is refused.
        """
        where = self._locate(layer, head, batch)
        queries, keys = self._indices("rows", rows), self._indices("cols", cols)
        if (size := 4 * queries.numel() * keys.numel()) > max_bytes:
            raise KitError(
                f"{queries.numel():,} by {keys.numel():,} weights take {size / 2**30:.3g} GiB, above max_bytes "
                f"({max_bytes / 2**30:.3g} GiB). Ask for fewer rows or cols, use pooled(), or raise max_bytes."
            )
        out, keys_flat = torch.zeros(queries.numel(), keys.numel()), keys.flatten()
        for start, weights in self._bands(*where, queries.flatten()):
            reached = keys_flat < weights.shape[1]
            out[start : start + len(weights), reached] = weights.cpu()[
                :, keys_flat[reached]
            ].float()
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
        """A head's weights, reduced to at most [size, size] by taking the "max" or the "mean" of each block.

        With `before`, this pools the change since that trace, and "max" keeps the largest change of either sign.
        """
        where, earlier = (
            self._locate(layer, head, batch),
            None if before is None else self._comparable(before),
        )
        queries, keys = self._region("rows", rows), self._region("cols", cols)
        size, mode = (
            check_integer("size", size, high=8192),
            check_choice("mode", mode, ("max", "mean")),
        )

        def bands() -> Iterator[tuple[int, Tensor]]:
            indices = torch.arange(queries.start, queries.stop)
            for start, weights in self._bands(*where, indices):
                if earlier is not None:
                    weights -= earlier._band(*where, indices[start : start + len(weights)]).to(
                        weights.device
                    )
                yield start, weights[:, keys.start : keys.stop].float()

        return pool_bands(bands(), len(queries), len(keys), size, mode)

    def head_scores(self) -> pd.DataFrame:
        """A row for each (layer, head). Each score is a mean over the real queries that it applies to.

        `entropy` is in nats and `distance` in tokens. The rest are weights: `sink` on the first real token,
        `previous` on the token before, `duplicate` on earlier copies of the query's token, and `induction` on
        the tokens after those copies. The last two are NaN for a text in which no token repeats.
        With `values=True`, they score each key's share of its row.
        """
        return self._scored[0].copy()

    def entropy_by_position(self) -> pd.DataFrame:
        """Entropy in nats, with a row for each position and a column for each layer: a mean over heads and batch."""
        return self._scored[1].copy()

    def received(
        self, *, batch: int = 0, mean: bool = False, rows: Any = EVERYTHING
    ) -> pd.DataFrame:
        """The weight that each key (columns) receives from one sequence's real queries, in each (layer, head).

        `rows` picks the queries. The result is a sum, which favours early keys, since more queries come after them.
        `mean=True` divides by the number of those queries.
        """
        batch, counts = check_index("batch", batch, len(self.input_ids)), torch.zeros(self._length)
        counts[self._indices("rows", rows)] = 1
        queries = (counts * self._real[batch]).nonzero()[:, 0]
        if (table := self._received.get(batch) if counts.all() else None) is None:
            totals = {}
            for layer, head in progress(self._every_head, unit="head"):
                totals[layer, head] = total = np.zeros(self._length, np.float32)
                for _, weights in self._bands(layer, head, batch, queries):
                    total[: weights.shape[1]] += weights.sum(dim=0).cpu().numpy()
            table = pd.DataFrame(totals).T.rename_axis(index=["layer", "head"], columns="key")
        if counts.all():
            self._received[batch] = table
        for text in (indices for row, indices in self._texts if row == batch):
            counts[text] = counts[text].flip(0).cumsum(dim=0).flip(0)
        return table / counts.clamp(min=1).numpy() if mean else table.copy()

    def without_values(self) -> "Trace":
        """The plain weights of a trace that was made with `values=True`. The two share their memory."""
        return replace(self, _norms={})

    def save(self, path: PathLike) -> None:
        """Write the trace as one safetensors file, which `kit.load_trace` reads."""
        if edited := [index for index, call in self._layers.items() if call.has_edited_weights]:
            raise KitError(
                f"The weights of layers {edited} depend on a function given to edit_attention, which a file cannot "
                "store. Nothing was saved. Trace other layers, or export the weights with view().to_html(path)."
            )
        write_fields(path, {one.name.lstrip("_"): getattr(self, one.name) for one in fields(self)})

    def pair_scores(
        self, layer: int, head: int, query: int, key: int, *, batch: int = 0
    ) -> PairScores:
        """The score of one query on one key, split by RoPE pair and into content and position."""
        layer, head, batch = self._locate(layer, head, batch)
        query, key = (
            check_index("query", query, self._length),
            check_index("key", key, self._length),
        )
        (layout, frequencies), distance = (
            self._rope(layer),
            self._positions[batch, query] - self._positions[batch, key],
        )
        table = split_score(
            self._layers[layer], layout, distance * frequencies[batch], (batch, head, query, key)
        )
        return PairScores(table, f"Layer {layer}, head {head}: query {query:,} on key {key:,}")

    def pair_usage(self) -> pd.DataFrame:
        """The most that each RoPE pair (columns) can add to a typical score of each layer (rows)."""
        usage = {}
        for layer in self._ropes or self.layers:
            layout, frequencies = self._rope(layer)
            usage[layer] = pair_usage(self._layers[layer], layout, frequencies.shape[1], self._real)
        return pd.DataFrame(usage).T.rename_axis(index="layer", columns="pair")

    def plot_pair_usage(self, *, ax: Axes | None = None) -> Figure:
        return plot_pair_usage(self.pair_usage(), ax=ax)

    def plot_entropy(self, *, ax: Axes | None = None) -> Figure:
        return plot_entropy(self.entropy_by_position(), ax=ax)

    def view(
        self,
        tokenizer: PreTrainedTokenizerBase | None = None,
        *,
        batch: int = 0,
        before: "Trace | None" = None,
    ) -> AttentionView:
        """Make the figures and the explorer for one sequence. With `before`, they show the change since that trace."""
        batch = check_index("batch", batch, len(self.input_ids))
        ids = self.input_ids[batch].tolist()
        tokens = [f"{i} " for i in ids] if tokenizer is None else token_texts(tokenizer, ids)
        if before is not None:
            old, new = (
                self._comparable(before).view(tokenizer, batch=batch),
                self.view(tokenizer, batch=batch),
            )
            return old.change_to(new, partial(self.pooled, batch=batch, before=before))
        shown = replace(self, _shows_hidden=True)
        return AttentionView(
            tokens,
            self.head_scores,
            partial(shown.pooled, batch=batch),
            partial(shown.weights, batch=batch),
            self._depth,
            marks=self._marks[batch] if self._marks else {},
            quantity="norm-scaled weight" if self._norms else "weight",
            received=partial(self.received, batch=batch),
            caption=self._made_by,
            padding=(~self._real[batch]).nonzero()[:, 0].tolist(),
        )

    @cached_property
    def _scored(self) -> tuple[pd.DataFrame, pd.DataFrame]:
        return score_heads(self._layers, self.input_ids, self._texts, self._norms)

    @cached_property
    def _received(self) -> dict[int, pd.DataFrame]:
        return {}

    @property
    def _every_head(self) -> list[tuple[int, int]]:
        return [
            (layer, head) for layer, call in self._layers.items() for head in range(call.q.shape[1])
        ]

    @property
    def _texts(self) -> list[tuple[int, Tensor]]:
        return texts_in(
            {
                "input_ids": self.input_ids,
                "attention_mask": self._real,
                "position_ids": self._positions,
            }
        )

    @property
    def _length(self) -> int:
        return self.input_ids.shape[1]

    def _locate(self, layer: int, head: int, batch: int) -> tuple[int, int, int]:
        if (layer := check_index("layer", layer, self._depth)) not in self._layers:
            raise KitError(f"This trace has layers {self.layers}, and not layer {layer}.")
        heads = self._layers[layer].q.shape[1]
        return (
            layer,
            check_index("head", head, heads),
            check_index("batch", batch, len(self.input_ids)),
        )

    def _bands(
        self, layer: int, head: int, batch: int, queries: Tensor
    ) -> Iterator[tuple[int, Tensor]]:
        for start in range(0, len(queries), step := self._layers[layer].rows_to_read):
            yield start, self._band(layer, head, batch, queries[start : start + step])

    def _band(self, layer: int, head: int, batch: int, queries: Tensor) -> Tensor:
        """The weights of `queries` on the keys up to the last of them, on the layer's device."""
        call, keys = self._layers[layer], int(queries.max()) + 1
        scores = call.scores(batch, slice(head, head + 1), queries := queries.to(call.q.device))[0]
        values = self._from_scores(layer, head, queries, scores)[:, -keys:]
        values = values.mul_(self._norms[layer][batch, head, :keys]) if self._norms else values
        return (
            values.add_(TINY).masked_fill_(scores[:, -keys:].isneginf(), 0)
            if self._shows_hidden
            else values
        )

    def _from_scores(self, layer: int, head: int, queries: Tensor, scores: Tensor) -> Tensor:
        return scores.softmax(dim=-1)

    def _indices(self, name: str, selection: Any) -> Tensor:
        try:
            return torch.arange(self._length)[selection]
        except (IndexError, TypeError, ValueError, RuntimeError) as error:
            raise KitError(
                f"{name}={selection!r} does not select from {self._length:,} tokens: {error}"
            ) from error

    def _region(self, name: str, selection: object) -> range:
        if not (
            isinstance(selection, slice)
            and selection.step in (None, 1)
            and len(self._indices(name, selection))
        ):
            raise KitError(
                f"{name} must be a slice, with no step, of the {self._length:,} tokens; got {selection!r}."
            )
        return range(self._length)[selection]

    def _comparable(self, other: "Trace") -> "Trace":
        def outline(one: Trace) -> dict[int, object]:
            return {index: layer.q.shape[:3] for index, layer in one._layers.items()}

        if not (
            isinstance(other, Trace)
            and outline(other) == outline(self)
            and other.input_ids.equal(self.input_ids)
        ):
            raise KitError("before must be a trace of the same tokens, layers and heads.")
        if bool(other._norms) != bool(self._norms):
            raise KitError(
                "Only one of the two traces was made with values=True. Call its without_values()."
            )
        return other

    def _rope(self, layer: int) -> tuple[RopeLayout, Tensor]:
        if layer not in self._ropes:
            raise KitError(
                f"Layer {layer} has no rotary embedding that the kit can split into pairs, or has a rope= of yours."
            )
        return self._ropes[layer]

    def _summary(self) -> tuple[str, dict[str, object]]:
        recorded = list(self._layers.values())
        return "Attention trace" + ", scaled by the norms of the values" * bool(self._norms), {
            **({"model": self._made_by} if self._made_by else {}),
            "tokens": " x ".join(f"{size:,}" for size in self.input_ids.shape),
            "layers": f"{len(recorded)}, of {self.num_heads} heads",
            "q and k": f"{sum(layer.q.nbytes + layer.k.nbytes for layer in recorded) / 1e6:,.1f} MB",
        }


def _find_marks(
    model: nn.Module, batch: Mapping[str, Tensor], generations: list[Generation]
) -> tuple[dict[str, int], ...]:
    """For each text, the index of the first token after its prompt, and of the first past the trained length."""
    real, (trained, _) = real_tokens(batch), lengths_of(find_decoder(model).config)
    positions = batch.get("position_ids", real.cumsum(dim=1) - 1)
    marks: list[dict[str, int]] = [{} for _ in real]
    for row, beyond in enumerate(real & (positions >= (trained or torch.inf))):
        if generations:
            marks[row]["prompt ends"] = len(generations[row].prompt_ids)
        if beyond.any():
            marks[row]["trained length"] = int(beyond.byte().argmax())
    return tuple(marks)


def pool_bands(
    bands: Iterable[tuple[int, Tensor]], height: int, width: int, size: int, mode: str
) -> Tensor:
    """Pool a [height, width] map into at most [size, size] blocks, of which the last may be smaller.

    Each band is (its first row, its values), and may leave out trailing columns that are zero. "max" keeps
    the value of largest magnitude, so that a difference of two maps keeps its sign.
    """
    tall, wide = math.ceil(height / size), math.ceil(width / size)
    rows, columns = math.ceil(height / tall), math.ceil(width / wide)
    high, low = torch.zeros(2, rows, columns)
    for start, band in bands:
        # Rows are pooled first: that runs along memory, and leaves little for the slower pooling of columns.
        runs = band.tensor_split(list(range(tall - start % tall, len(band), tall)))
        used = math.ceil(band.shape[1] / wide)
        here = slice(start // tall, start // tall + len(runs)), slice(used)
        if mode == "mean":
            high[here] += _pool_runs(runs, used, wide, torch.sum)
        else:
            high[here] = high[here].maximum(_pool_runs(runs, used, wide, torch.amax))
            low[here] = low[here].minimum(_pool_runs(runs, used, wide, torch.amin))
    if mode == "mean":
        return high / torch.outer(
            torch.bincount(torch.arange(height) // tall),
            torch.bincount(torch.arange(width) // wide),
        )
    return torch.where(high >= -low, high, low)


def _pool_runs(
    runs: Sequence[Tensor], used: int, wide: int, reduce: Callable[..., Tensor]
) -> Tensor:
    """[len(runs), used] on the CPU: each run of rows reduced in blocks of `wide` columns."""
    rows = torch.stack([reduce(run, dim=0) for run in runs])
    return reduce(
        pad(rows, (0, used * wide - rows.shape[1])).view(len(rows), used, wide), dim=2
    ).cpu()
