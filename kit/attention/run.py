"""Running an `AttentionCall`: on the kernels where they can take it, and otherwise a band of queries at a time.

Under a `mask_mod`, a band attends only to the tiles of keys that one of its queries can see.
"""

import functools
import itertools
from collections.abc import Callable
from typing import Any, cast

import torch
from torch import Tensor
from torch.nn.functional import dropout, pad
from torch.utils.checkpoint import checkpoint

from kit.attention.call import ALL, EDIT_CHANGED, AttentionCall, Band, Part, digest, grouped_product
from kit.attention.kernel_choice import KernelChoice
from kit.attention.texts import text_starts
from kit.errors import KitError
from kit.kernels.arguments import DECODE_QUERIES
from kit.kernels.sdpa import add_sinks, is_capturing, masked_sdpa, merge

TILE = 64  # keys
MOST_ROWS = {
    "cpu": 128,
    "cuda": 1024,
}  # in a fused band. A taller one sees more tiles, and needs fewer launches.
Check = Callable[[Tensor], Tensor]


def run(call: AttentionCall, kernels: KernelChoice, **rotation: object) -> Tensor:
    """The output [B, H, Tq, Dv], before `output_mods`. `rotation` has the tables for a deferred rotation of Q."""

    def attend(part: Part, **options: object) -> Any:
        options |= {"scale": call.scale, "softcap": call.softcap, "causal": call.causal}
        options |= {"spans": part.spans, "window": part.window, "prefix": part.prefix or None}
        starts = call.q_start + call.prefix, call.k_start
        return kernels.attention(
            part.q, part.k, call.v, starts, _origins_for(kernels, call), **options
        )

    if reason := call.fallback_reason:
        kernels.fall_back(reason)
        return _in_bands(call)
    if len(call.parts) == 1:
        return attend(call.parts[0], sinks=call.sinks, **rotation)
    results = []
    for part in call.parts:
        out, lse = attend(part, return_lse=True)
        results.append((out, lse if part.bias is None else lse + part.bias))
    merged = functools.reduce(merge, results)
    return (merged if call.sinks is None else add_sinks(merged, call.sinks))[0]


def _origins_for(kernels: KernelChoice, call: AttentionCall) -> Tensor | None:
    """Where each query's text starts in the whole sequence, if the user's own function needs that."""
    has_mask = isinstance(call.origins, Tensor)
    if not (kernels.goes_by_indices and has_mask) or call.prefix or torch.compiler.is_compiling():
        return None
    return text_starts(call) + call.k_start


def _in_bands(call: AttentionCall) -> Tensor:
    batch, heads, length, _ = call.q.shape
    if length <= DECODE_QUERIES:
        return _by_scores(call, call.band(), lambda x: x)
    extras = (call.softcap, call.sinks, call.dense_mask, call.parts[0].bias, *call.parts[1:])
    fused = not (call.score_mods or call.row_mods or call.dropout) and all(
        extra is None for extra in extras
    )
    step = call.rows_at_once(batch * heads)
    if fused:  # it holds no scores, and only a mask, which the sequences and the heads may share
        masks = _seen(call, call.band(range(1))).shape[:2].numel()
        step = min(call.rows_at_once(masks), MOST_ROWS.get(call.q.device.type, 512))
    bands = [call.band(range(length)[start : start + step]) for start in range(0, length, step)]
    rows = (
        _visible_parts(call, bands)
        if call.mask_mods and not is_capturing(call.q)
        else [[band] for band in bands]
    )
    attend = functools.partial(_by_fused_kernel if fused else _by_scores, call)
    # The widest band goes first, so that the allocator can fit each later one into the memory that it freed.
    outs = [
        torch.cat([_checkpointed(attend, band) for band in row], dim=1) for row in reversed(rows)
    ]
    return torch.cat(outs[::-1], dim=2)


def _checkpointed(attend: Callable[[Band, Check], Tensor], band: Band) -> Tensor:
    """If they were saved for the backward pass, the bands' masks and weights would add up to [Tq, Tk]."""
    digests = []

    def check(x: Tensor) -> Tensor:
        digests.append(digest(x))
        if len(digests) > 1 and not digests[0].equal(digests.pop()):
            raise KitError(EDIT_CHANGED)
        return x

    if not torch.is_grad_enabled():
        return attend(band, lambda x: x)
    return checkpoint(
        attend, band, (lambda x: x) if torch.compiler.is_compiling() else check, use_reentrant=False
    )


def _by_scores(call: AttentionCall, band: Band, check: Check) -> Tensor:
    v, scores = call.of_keys(call.v, band), check(call.band_scores(band))
    if call.sinks is not None:
        weights = call.with_sink(scores, band.heads).softmax(dim=-1)[..., 1:]
        return grouped_product(dropout(weights, call.dropout).to(v.dtype), v)
    # A query that sees no key puts its weight on the first, which is quicker than adding a column for that.
    first_is_hidden = scores[..., :1].isneginf()
    scores[..., :1].masked_fill_(first_is_hidden, torch.finfo(scores.dtype).min)
    weights = scores.softmax(dim=-1)
    out = grouped_product(dropout(weights, call.dropout).to(v.dtype), v)
    return out.masked_fill(first_is_hidden & (weights[..., :1] > 0), 0)


def _by_fused_kernel(call: AttentionCall, band: Band, check: Check) -> Tensor:
    k, v = (call.of_keys(x, band) for x in (call.k, call.v))
    return masked_sdpa(
        call.q[:, band.heads, band.queries], k, v, check(_seen(call, band)), call.scale
    )


def _seen(call: AttentionCall, band: Band) -> Tensor:
    return call.seen_by_edits(band) & call.seen_by_model(call.parts[0], band)


def _visible_parts(call: AttentionCall, bands: list[Band]) -> list[list[Band]]:
    """Each band, split into runs of heads that see the same tiles, with the keys of those tiles alone."""
    heads, device = call.q.shape[1], call.q.device
    tiles = [_visible_tiles(call, band) for band in bands]
    on_cpu = (
        torch.cat([one.flatten() for one in tiles]).cpu().split([one.numel() for one in tiles])
    )  # the one wait
    rows = []
    for band, seen, copy in zip(bands, tiles, on_cpu, strict=True):
        patterns, row = copy.view(seen.shape).tolist(), []
        runs = [ALL]
        if patterns.count(patterns[0]) < len(patterns):
            kinds = [(call.kv_head(head), patterns[head]) for head in range(heads)]
            groups = itertools.groupby(range(heads), kinds.__getitem__)
            runs = [slice(run[0], run[-1] + 1) for run in (list(group) for _, group in groups)]
        for run in runs:
            pattern = patterns[run][0]
            chosen = (~seen[run][0]).byte().argsort(stable=True)[: max(sum(pattern), 1)]
            keys = (chosen[:, None] * TILE + torch.arange(TILE, device=device)).flatten()
            beyond = (
                -cast(slice, band.keys).stop % TILE if pattern[-1] or len(pattern) == 1 else 0
            )  # of the last tile
            row.append(
                band
                if all(pattern) and run == ALL
                else Band(ALL, run, band.queries, keys[: len(keys) - beyond])
            )
        for counter in call.tile_counters:
            counter.update(all=heads * seen.shape[1], seen=int(copy.sum()) * heads // len(seen))
        rows.append(row)
    return rows


def _visible_tiles(call: AttentionCall, band: Band) -> Tensor:
    """Bool [H or 1, tiles]: whether any of the band's queries, in any sequence, sees a key of each tile."""
    seen = call.seen_by_edits(band)
    if len(call.parts) == 1 and call.parts[0].spans is not None:
        seen = seen & call.seen_by_model(call.parts[0], band)
    keys = (
        seen.view(torch.uint8)
        .amax(dim=(0, 1, 2) if call.row_mods else (0, 2))
        .reshape(-1, seen.shape[3])
    )
    return pad(keys, (0, -keys.shape[1] % TILE)).view(len(keys), -1, TILE).amax(dim=2).bool()
