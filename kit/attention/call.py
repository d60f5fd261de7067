"""`AttentionCall`: everything that one layer attends with. The model runs this value, and a trace keeps it.

B is the batch, H the query heads, Hkv the key and value heads, Tq the queries, Tk the keys and D the head size.
"""

import functools
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from enum import IntEnum
from typing import Any, Protocol

import torch
from torch import Tensor, nn
from torch.nn.functional import dropout
from torch.utils.checkpoint import checkpoint

from kit.attention.kernel_choice import KernelChoice
from kit.kernels.dispatch import without_autocast
from kit.kernels.reference import visible
from kit.kernels.sdpa import add_sinks, merge

# A band of scores this size stays in a CPU's cache through the several passes over it.
SCORES_AT_ONCE = {"cpu": 2**20, "cuda": 2**26}
FEWEST_ROWS = 64
ALL = slice(None)


@dataclass(frozen=True)
class Part:
    """Rotated queries and keys, and which keys each query sees, as `kernels.attention` takes them."""

    q: Tensor  # [B, H, Tq, D]
    k: Tensor  # [B, Hkv, Tk, D]
    spans: Tensor | None = None
    window: int | None = None  # counts back from the last key, which in a static cache is an empty slot
    prefix: int = 0
    bias: Tensor | None = None  # [B or 1, H or 1, Tq]: added to all of a query's scores in this part


@dataclass(frozen=True)
class AttentionCall:
    """One softmax over one or more `parts`. They have the same Tq and Tk, and a query sees a key in at most one."""

    parts: tuple[Part, ...]
    v: Tensor  # [B, Hkv, Tk, Dv]
    scale: float
    softcap: float | None = None
    sinks: Tensor | None = None  # [H]
    causal: bool = True
    dropout: float = 0.0
    dense_mask: Tensor | None = None  # bool, or floats to add: [B or 1, H or 1, Tq, Tk], where spans cannot hold it
    prefix: int = 0  # how many tuned keys come ahead of the text's
    q_start: int | Tensor = 0  # the index in the whole sequence of the first query
    k_start: int | Tensor = 0  # and of the text's first key, which is above 0 once a sliding cache has dropped some
    origins: int | Tensor = 0  # and of each row's first real token, [B]
    position_ids: Tensor | None = None  # the queries' own, in the families that pass them to attention
    score_mods: tuple[Callable[..., Tensor], ...] = ()
    mask_mods: tuple[Callable[..., Tensor], ...] = ()
    output_mods: tuple[Callable[[Tensor], Tensor], ...] = ()  # each takes and returns [B, H, Tq, Dv]

    @property
    def q(self) -> Tensor:
        return self.parts[0].q

    @property
    def k(self) -> Tensor:
        return self.parts[0].k

    def kv_head(self, head: int) -> int:
        return head // (self.q.shape[1] // self.k.shape[1])

    def with_parts(self, **changes: Any) -> "AttentionCall":
        """The same call, with `changes` made to every part."""
        return replace(self, parts=tuple(replace(part, **changes) for part in self.parts))

    @property
    def fallback_reason(self) -> str | None:
        """What keeps this call from the kernels, if anything does."""
        if self.dense_mask is not None:
            return "a mask with holes or a custom 4-D mask"
        if self.dropout:
            return "attention dropout"
        return "edit_attention" if self.score_mods or self.mask_mods else None

    def run(self, kernels: KernelChoice, **rotation: object) -> Tensor:
        """The output [B, H, Tq, Dv], before `output_mods`. `rotation` has the tables for a deferred rotation of Q."""
        if reason := self.fallback_reason:
            kernels.fall_back(reason)
            return self._run_in_bands()
        if len(self.parts) == 1:
            return self._attend(kernels, self.parts[0], sinks=self.sinks, **rotation)
        results = []
        for part in self.parts:
            out, lse = self._attend(kernels, part, return_lse=True)
            results.append((out, lse if part.bias is None else lse + part.bias))
        merged = functools.reduce(merge, results)
        return (merged if self.sinks is None else add_sinks(merged, self.sinks))[0]

    def edit_output(self, out: Tensor) -> Tensor:
        for output_mod in self.output_mods:
            out = output_mod(out)
        return out

    def bands(self, queries: Tensor) -> Iterator[tuple[int, Tensor]]:
        """`queries` in runs small enough to score at once for one head, each with its offset."""
        step = self._rows_at_once(1)
        for start in range(0, len(queries), step):
            yield start, queries[start : start + step]

    def scores(self, batch: int, head: int, queries: Tensor) -> Tensor:
        """The fp32 input of the softmax for one head's `queries`, with -inf where a key is hidden.

        The last columns are the text's keys, up to the last of `queries`. A sink and a tuned prefix come before them.
        """
        rows = range(int(queries.min()), int(queries.max()) + 1)
        return self._scores(slice(batch, batch + 1), slice(head, head + 1), queries, rows)[0, 0]

    def weights(self, batch: int, head: int, queries: Tensor) -> Tensor:
        """The softmax of `scores`, on the text's keys only. A query that sees no key gives zeros."""
        keys = self._keys_reached(int(queries.max()) + 1) - self.prefix
        return self.scores(batch, head, queries).softmax(dim=-1)[:, -keys:]

    def _attend(self, kernels: KernelChoice, part: Part, **options: object) -> Any:
        options |= {"scale": self.scale, "softcap": self.softcap, "causal": self.causal}
        options |= {"spans": part.spans, "window": part.window, "prefix": part.prefix or None}
        return kernels.attention(part.q, part.k, self.v, (self.q_start + self.prefix, self.k_start), **options)

    def _rows_at_once(self, heads: int) -> int:
        return max(FEWEST_ROWS, SCORES_AT_ONCE.get(self.q.device.type, 2**22) // (heads * self.k.shape[2]))

    def _keys_reached(self, queries: int) -> int:
        """How many keys the first so many `queries` can see between them."""
        return self.k.shape[2] - (self.q.shape[2] - queries if self.causal else 0)

    def _run_in_bands(self) -> Tensor:
        def attend(rows: range) -> Tensor:
            queries, keys = torch.arange(rows.start, rows.stop, device=self.q.device), self._keys_reached(rows.stop)
            weights = self._scores(ALL, ALL, queries, rows).softmax(dim=-1)[..., -keys:]
            return _grouped_product(dropout(weights, self.dropout).to(self.v.dtype), self.v[:, :, :keys])

        batch, heads, length, _ = self.q.shape
        if length == 1 or length <= (step := self._rows_at_once(batch * heads)):
            return attend(range(length))
        # Saved for the backward pass, the bands' weights would add up to [Tq, Tk].
        run = functools.partial(checkpoint, attend, use_reentrant=False) if torch.is_grad_enabled() else attend
        # The widest band goes first, so that the allocator can fit each later one into the memory that it freed.
        bands = [run(range(length)[start : start + step]) for start in reversed(range(0, length, step))]
        return torch.cat(bands[::-1], dim=2)

    def _scores(self, batch: slice, heads: slice, queries: Tensor, rows: range) -> Tensor:
        """[batch, heads, queries, columns], for all heads or for one. `queries` lie within `rows`."""
        with without_autocast(self.q):
            by_part = (self._part_scores(part, batch, heads, queries, rows) for part in self.parts)
            scores = functools.reduce(torch.maximum, by_part)
        if self.dense_mask is not None:
            mask = _pick(self.dense_mask, batch, heads)[:, :, queries, : scores.shape[3]]
            scores = scores.masked_fill(~mask, -torch.inf) if mask.dtype == torch.bool else scores + mask
        if self.sinks is None and self.fallback_reason is None and all(part.spans is None for part in self.parts):
            return scores
        # A sink is one more key. Without one, this column takes the weight of a query that sees no key.
        lowest = scores.new_full((1,), torch.finfo(scores.dtype).min)
        sink = lowest if self.sinks is None else self.sinks[heads].to(scores.dtype)
        return torch.cat([sink[:, None, None].expand(*scores.shape[:3], 1), scores], dim=-1)

    def _part_scores(self, part: Part, batch: slice, heads: slice, queries: Tensor, rows: range) -> Tensor:
        kv_heads = ALL if heads == ALL else slice(self.kv_head(heads.start), self.kv_head(heads.start) + 1)
        exact, stop = torch.promote_types(part.q.dtype, torch.float32), self._keys_reached(rows.stop)
        q, k = part.q[batch, heads, queries].to(exact), part.k[batch, kv_heads, :stop].to(exact)
        scores = _grouped_product(q, k.mT).mul_(self.scale)
        if self.softcap is not None:
            scores = (scores / self.softcap).tanh() * self.softcap
        if part.bias is not None:
            scores = scores + _pick(part.bias, batch, heads)[:, :, queries, None]
        if self.score_mods or self.mask_mods:
            scores = self._edited(scores, batch, heads, queries)

        # Only keys that some query may not see need a mask: for plain causal attention, one small square.
        past = part.k.shape[2] - part.q.shape[2]
        start = past + rows.start if self.causal and part.spans is None and part.window is None else 0
        spans = None if part.spans is None else _pick(part.spans, batch, heads)[:, :, queries]
        keys = torch.arange(start, stop, device=q.device)
        seen = visible(queries + past, keys, causal=self.causal, window=part.window, spans=spans, prefix=part.prefix)
        scores[..., start:].masked_fill_(~seen, -torch.inf)
        return scores

    def _edited(self, scores: Tensor, batch: slice, heads: slice, queries: Tensor) -> Tensor:
        """`scores` after the user's modifiers, which a tuned prefix is exempt from."""
        arange = functools.partial(torch.arange, device=scores.device)
        keys = arange(scores.shape[3]) - self.prefix
        # A static cache's empty slots are hidden anyway, and their indices could overrun a user's table.
        key_indices = (keys.clamp(min=0) + self.k_start).clamp(max=self.q_start + self.q.shape[2] - 1)
        indices = (
            arange(self.q.shape[0])[batch].view(-1, 1, 1, 1),
            arange(self.q.shape[1])[heads].view(1, -1, 1, 1),
            (queries + self.q_start).view(1, 1, -1, 1),
            key_indices.view(1, 1, 1, -1),
        )
        edited = scores.clone() if self.prefix else scores  # a modifier may work in place
        for score_mod in self.score_mods:
            edited = score_mod(edited, *indices).to(scores.dtype)
        for mask_mod in self.mask_mods:
            edited = torch.where(mask_mod(*indices), edited, -torch.inf)
        return torch.where(keys < 0, scores, edited)


class Stage(IntEnum):
    """The order in which a layer's steps apply, whichever patch came first."""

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


def _pick(x: Tensor, batch: slice, heads: slice) -> Tensor:
    """A part of `x` [B or 1, H or 1, ...]."""
    return x[batch if x.shape[0] > 1 else ALL, heads if x.shape[1] > 1 else ALL]


def _grouped_product(x: Tensor, y: Tensor) -> Tensor:
    """`x` [B, H, rows, n] times `y` [B, Hkv, n, m], with no copy of `y` for each head of its group."""
    batch, heads, rows, size = x.shape
    return (x.reshape(batch, y.shape[1], -1, size) @ y).view(batch, heads, rows, -1)
