"""`AttentionCall`: all that one layer attends with. The model runs it, and a trace keeps it.

B is the batch, H the query heads, Hkv the key and value heads, Tq the queries, Tk the keys and D
the head size.
"""

import functools
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, replace
from enum import IntEnum
from typing import NamedTuple, Protocol, TypedDict, Unpack

import torch
from torch import Tensor, nn

from kit.kernels.bands import capped_scores
from kit.kernels.dispatch import without_autocast
from kit.kernels.reference import visible

# A band of scores this size stays in a CPU's cache through the several passes over it.
SCORES_AT_ONCE = {"cpu": 2**20, "cuda": 2**26}
FEWEST_ROWS = 64  # in a band
FEWEST_READ = 8  # a product with fewer rows sums in another order, and so rounds otherwise
ALL = slice(None)


@dataclass(frozen=True)
class Part:
    """Rotated queries and keys, and which keys each query sees, in the terms of the kernels."""

    q: Tensor  # [B, H, Tq, D]
    k: Tensor  # [B, Hkv, Tk, D]
    spans: Tensor | None = None
    window: int | None = None  # counts back from the last key, even a static cache's empty one
    prefix: int = 0
    bias: Tensor | None = None  # [B or 1, H or 1, Tq]: added to all of a query's scores here
    # How much further than the model a remapping has rotated q, and the text's k. Each broadcasts
    # to [B, heads, T, pairs]. They are only a record, for `pair_scores`.
    angles: tuple[Tensor, Tensor] | None = None


class PartChanges(TypedDict, total=False):
    q: Tensor
    k: Tensor
    spans: Tensor | None
    window: int | None
    prefix: int
    bias: Tensor | None


@dataclass(frozen=True)
class At:
    """Where an edit is applied. The index tensors broadcast against scores [B, H, rows, keys].

    `q_idx` and `kv_idx` count from each text's first real token. `kv_head` is each query head's
    KV head, except in a `qkv_mod`, where it is [1, Hkv, 1, 1] for k and v.
    """

    layer: int
    batch: Tensor
    head: Tensor
    q_idx: Tensor
    kv_idx: Tensor
    kv_head: Tensor


class Band(NamedTuple):
    """A piece of a call's scores. `heads` is `ALL`, or heads that share their keys."""

    batch: slice
    heads: slice
    queries: Tensor
    keys: slice | Tensor  # ascending, and starting with any tuned prefix
    past_keys: int = 0  # so many of the first keys are known to come before all of the queries


class TextIndices(NamedTuple):
    """Each token's index in its own text, and how many of the first tokens peft has tuned."""

    queries: Tensor  # [B or 1, Tq]
    keys: Tensor  # [B or 1, Tk], leaving out the call's `prefix`
    tuned_queries: int
    tuned_keys: int


class RowMod(Protocol):
    def __call__(self, scores: Tensor, at: At) -> Tensor: ...

    def unchecked(self) -> "RowMod":
        """The same edit, without the check for leaks that it has passed."""


@dataclass(frozen=True)
class AttentionCall:
    """One softmax over one or more `parts`.

    They have the same Tq and Tk, and a query sees a key in at most one of them.
    """

    parts: tuple[Part, ...]
    v: Tensor  # [B, Hkv, Tk, Dv]
    scale: float
    softcap: float | None = None
    sinks: Tensor | None = None  # [H]: learned logits that join the softmax
    causal: bool = True
    dropout: float = 0.0
    # A mask that spans cannot hold, [B or 1, H or 1, Tq, Tk]: bool, or floats to add.
    dense_mask: Tensor | None = None
    prefix: int = 0  # how many tuned keys come ahead of the text's
    kv_copies: int = 1  # how often K and V hold each of the model's KV heads

    # Indices in the whole sequence.
    q_start: int | Tensor = 0  # of the first query
    k_start: int | Tensor = 0  # of the text's first key: above 0 once a sliding cache drops some
    origins: int | Tensor = 0  # of each row's first real token, [B]

    position_ids: Tensor | None = None  # the queries', in the families that pass them to attention
    model_spans: Tensor | None = None  # the spans as the model gave them, before any step
    chunked: bool = False  # whether the model's mask starts afresh every so many tokens

    # What a user's edits add.
    layer: int = 0
    indices: TextIndices | None = None
    score_mods: tuple[Callable[[Tensor, At], Tensor], ...] = ()
    mask_mods: tuple[Callable[[At], Tensor], ...] = ()
    row_mods: tuple[RowMod, ...] = ()
    output_mods: tuple[Callable[[Tensor], Tensor], ...] = ()  # from and to [B, H, Tq, Dv]
    tile_counters: tuple[Counter[str], ...] = ()
    witnesses: tuple[Callable[[Tensor], None], ...] = ()  # each is shown the final output

    @property
    def q(self) -> Tensor:
        return self.parts[0].q

    @property
    def k(self) -> Tensor:
        return self.parts[0].k

    @property
    def text(self) -> TextIndices:
        """`indices`, which only a call with a user's edit has."""
        assert self.indices is not None
        return self.indices

    @property
    def tuned_keys(self) -> int:
        """How many of the first keys belong to a tuned prefix or prompt. No edit touches them."""
        return self.prefix + self.text.tuned_keys

    @property
    def group(self) -> int:
        """How many query heads share a KV head."""
        return self.q.shape[1] // self.k.shape[1]

    def kv_head(self, head: int) -> int:
        """Its place in this call's K and V. The model's own number is that over `kv_copies`."""
        return head // self.group

    def with_parts(self, **changes: Unpack[PartChanges]) -> "AttentionCall":
        """The same call, with `changes` made to every part."""
        return replace(self, parts=tuple(replace(part, **changes) for part in self.parts))

    @property
    def has_edited_weights(self) -> bool:
        return bool(self.score_mods or self.mask_mods or self.row_mods)

    @property
    def kernel_obstacle(self) -> str | None:
        """What keeps this call from the Triton kernels, even with its edits translated."""
        if self.dense_mask is not None:
            return "a mask with holes or a custom 4-D mask"
        if self.dropout:
            return "attention dropout"
        return "edit_attention with a row_mod" if self.row_mods else None

    @property
    def fallback_reason(self) -> str | None:
        """What keeps this call from kernels that take no edits, if anything does."""
        return self.kernel_obstacle or ("edit_attention" if self.has_edited_weights else None)

    @property
    def head_groups(self) -> list[slice]:
        """The heads to score together. A `row_mod` always gets all of them."""
        if self.row_mods:
            return [ALL]
        return [slice(head, head + 1) for head in range(self.q.shape[1])]

    def edit_output(self, out: Tensor) -> Tensor:
        for output_mod in self.output_mods:
            out = output_mod(out)
        for witness in self.witnesses:
            witness(out)
        return out

    def rows_at_once(self, heads: int) -> int:
        """How many queries a band may have, if it holds the scores of so many `heads`."""
        scores = SCORES_AT_ONCE.get(self.q.device.type, 2**22)
        return max(FEWEST_ROWS, scores // (heads * self.k.shape[2]))

    @property
    def rows_to_read(self) -> int:
        """How many queries `scores` should be asked for at once."""
        batch, heads = self.q.shape[:2]
        return self.rows_at_once(batch * heads if self.row_mods else 1)

    def scores(self, batch: int, heads: slice, queries: Tensor) -> Tensor:
        """The fp32 input of the softmax, [heads, queries, columns], with -inf for a hidden key.

        `heads` is one head, or one of `head_groups`. The last columns are the text's keys, up to
        the last of `queries`. A learned sink and a tuned prefix come before them.
        """
        if len(queries) < FEWEST_READ and not self.row_mods:
            repeated = queries.repeat(FEWEST_READ)[:FEWEST_READ]
            return AttentionCall.scores(self, batch, heads, repeated)[:, : len(queries)]
        rows = range(int(queries.min()), int(queries.max()) + 1)
        band = self.band(rows)._replace(queries=queries)
        if self.row_mods:
            return self.with_sink(self.band_scores(band), ALL)[batch, heads]
        band = band._replace(batch=slice(batch, batch + 1), heads=heads)
        return self.with_sink(self.band_scores(band), heads)[0]

    def band(self, rows: range | None = None) -> Band:
        """`rows`, or all queries, in every sequence and head, with the keys that they may reach."""
        start, stop = (0, self.q.shape[2]) if rows is None else (rows.start, rows.stop)
        queries = torch.arange(start, stop, device=self.q.device)
        keys = slice(0, self._keys_reached(stop))
        return Band(ALL, ALL, queries, keys, past_keys=self._keys_reached(start))

    def of_keys(self, x: Tensor, band: Band) -> Tensor:
        """The band's part of K or V."""
        if band.heads == ALL:
            return x[band.batch, :, band.keys]
        kv_head = self.kv_head(band.heads.start or 0)
        return x[band.batch, kv_head : kv_head + 1, band.keys]

    def at(self, band: Band) -> At:
        """The band's indices. A tuned prefix, which has none, takes that of the first key."""
        arange = functools.partial(torch.arange, device=self.q.device)
        batch = arange(self.q.shape[0])[band.batch].view(-1, 1, 1, 1)
        head = arange(self.q.shape[1])[band.heads].view(1, -1, 1, 1)
        rows = band.batch if len(self.text.queries) > 1 else ALL
        keys = (self._key_indices(band) - self.prefix).clamp(min=0)
        q_idx = self.text.queries[rows, None, band.queries, None]
        kv_idx = self.text.keys[rows, None, None, keys]
        kv_head = head // (self.group * self.kv_copies)
        return At(self.layer, batch, head, q_idx, kv_idx, kv_head)

    def seen_by_model(self, part: Part, band: Band, first: int = 0) -> Tensor:
        """Which of the band's keys, from `first` on, the model lets each query see.

        The result is [B or 1, H or 1, rows, keys].
        """
        spans = None if part.spans is None else _pick(part.spans, band)
        positions = band.queries + (part.k.shape[2] - part.q.shape[2])
        keys = self._key_indices(band)[first:]
        return visible(
            positions, keys, causal=self.causal, window=part.window, spans=spans, prefix=part.prefix
        )

    def seen_by_edits(self, band: Band) -> Tensor:
        """Which of the band's keys no `mask_mod` hides: [B or 1, H or 1, rows or 1, keys]."""
        at = self.at(band)
        seen = functools.reduce(torch.logical_and, [mask_mod(at) for mask_mod in self.mask_mods])
        if self.tuned_keys:
            seen = seen | (self._key_indices(band) < self.tuned_keys)
        every_key = (1, 1, 1, at.kv_idx.shape[3])
        return seen.expand(torch.broadcast_shapes(seen.shape, every_key))

    def band_scores(self, band: Band) -> Tensor:
        """fp32 [batch, heads, queries, keys] after every edit, with -inf where a key is hidden."""
        with without_autocast(self.q):
            by_part = (self._part_scores(part, band) for part in self.parts)
            scores = functools.reduce(torch.maximum, by_part)
        if self.mask_mods:
            scores = scores.masked_fill_(~self.seen_by_edits(band), -torch.inf)
        if self.dense_mask is not None:
            scores = _masked(scores, _pick(self.dense_mask, band)[..., band.keys])
        return self._with_edited_rows(scores, band) if self.row_mods else scores

    def with_sink(self, scores: Tensor, heads: slice) -> Tensor:
        """`scores` behind a column for the learned sink.

        A call with no sinks gets that column too if a query might see no key, to take its weight.
        """
        has_spans = any(part.spans is not None for part in self.parts)
        if self.sinks is not None:
            sink = self.sinks[heads].to(scores.dtype)
        elif has_spans or self.fallback_reason is not None:
            sink = scores.new_full((1,), torch.finfo(scores.dtype).min)
        else:
            return scores
        column = sink[:, None, None].expand(*scores.shape[:3], 1)
        return torch.cat([column, scores], dim=-1)

    def _keys_reached(self, queries: int) -> int:
        """How many keys the first so many `queries` can see between them."""
        later_queries = self.q.shape[2] - queries
        return self.k.shape[2] - later_queries if self.causal else self.k.shape[2]

    def _key_indices(self, band: Band) -> Tensor:
        return torch.arange(self.k.shape[2], device=self.q.device)[band.keys]

    def _part_scores(self, part: Part, band: Band) -> Tensor:
        q = part.q[band.batch, band.heads, band.queries]
        scores = capped_scores(q, self.of_keys(part.k, band), self.scale, self.softcap)
        if part.bias is not None:
            scores = scores + _pick(part.bias, band)[..., None]
        if self.score_mods:
            scores = self._edited(scores, band)
        # Only the keys that some query may not see need a mask. For plain causal attention, that is
        # one small square.
        first = band.past_keys if part.spans is None and part.window is None else 0
        scores[..., first:].masked_fill_(~self.seen_by_model(part, band, first), -torch.inf)
        return scores

    def _edited(self, scores: Tensor, band: Band) -> Tensor:
        """`scores` after each `score_mod`. The result may be written to."""
        at = self.at(band)
        tuned = self._tuned_keys_in(band)
        on_tuned = scores[..., :tuned].clone()  # a function may work in place
        for score_mod in self.score_mods:
            edited = score_mod(scores, at).to(scores.dtype).expand_as(scores)
            scores = edited.clone() if edited.requires_grad else edited.contiguous()
        return torch.cat([on_tuned, scores[..., tuned:]], dim=-1) if tuned else scores

    def _with_edited_rows(self, scores: Tensor, band: Band) -> Tensor:
        tuned = self._tuned_keys_in(band)
        if tuned == scores.shape[-1]:
            return scores
        text = scores[..., tuned:]
        for row_mod in self.row_mods:
            at = self.at(band)
            edited = row_mod(text, replace(at, kv_idx=at.kv_idx[..., tuned:]))
            text = edited.masked_fill(text.isneginf(), -torch.inf)
        return torch.cat([scores[..., :tuned], text], dim=-1) if tuned else text

    def _tuned_keys_in(self, band: Band) -> int:
        if not self.text.tuned_keys:
            return self.prefix  # every query sees these, so no band leaves them out
        return int((self._key_indices(band) < self.tuned_keys).sum())


class Stage(IntEnum):
    """The order in which a layer's steps apply, whichever patch came first."""

    QKV = 0
    MASK = 1
    POSITIONS = 2
    PREFIX = 3
    SCORES = 4
    OUTPUT = 5


class Step(Protocol):
    """A method of attention: a small frozen dataclass that turns one layer's call into another."""

    @property
    def stage(self) -> Stage: ...

    def __call__(self, module: nn.Module, call: AttentionCall) -> AttentionCall: ...


def _pick(x: Tensor, band: Band) -> Tensor:
    """The band's part of `x` [B or 1, H or 1, Tq, ...]."""
    batch = band.batch if x.shape[0] > 1 else ALL
    heads = band.heads if x.shape[1] > 1 else ALL
    return x[batch, heads, band.queries]


def _masked(scores: Tensor, mask: Tensor) -> Tensor:
    """`mask` is bool, or floats to add."""
    return scores.masked_fill(~mask, -torch.inf) if mask.dtype == torch.bool else scores + mask
