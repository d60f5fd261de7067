"""Running an `AttentionCall`: on the kernels if they can take it, and otherwise band by band.

Under a `mask_mod`, a band attends only to the tiles of keys that one of its queries can see.
"""

import functools
import itertools

import torch
from torch import Tensor
from torch.nn.functional import pad

from kit.attention.call import ALL, AttentionCall, Band
from kit.attention.kernel_choice import KernelChoice, PendingQuery
from kit.attention.kernel_parts import kernel_parts
from kit.kernels.arguments import DECODE_QUERIES, Attended
from kit.kernels.bands import add_sinks, attend_to_scores, in_bands, merge
from kit.kernels.sdpa import is_capturing, masked_sdpa
from kit.kernels.unchanged import Unchanged

TILE = 64  # keys
# The most queries in a fused band. A taller one sees more tiles, and needs fewer launches.
MOST_ROWS = {"cpu": 128, "cuda": 1024}


def run(call: AttentionCall, kernels: KernelChoice, pending: PendingQuery | None = None) -> Tensor:
    """The output [B, H, Tq, Dv], before `output_mods`. With `pending`, the kernel rotates Q."""
    reason = call.kernel_obstacle if kernels.translates else call.fallback_reason
    if reason is not None:
        kernels.fall_back(reason)
        return _without_kernels(call)
    if len(call.parts) == 1:
        return kernels.attention(call, pending)
    return run_with_lse(call, kernels)[0]


def run_with_lse(call: AttentionCall, kernels: KernelChoice) -> Attended:
    """The output and the log-sum-exp of a call that the kernels can take."""
    results = []
    for part in kernel_parts(call):
        out, lse = kernels.attention_with_lse(part, call.v)
        if part.bias is not None:
            lse = lse + part.bias
        results.append((out, lse))
    merged = functools.reduce(merge, results)
    if call.sinks is not None:
        merged = add_sinks(merged, call.sinks)
    return merged


def _without_kernels(call: AttentionCall) -> Tensor:
    batch, heads, length, _ = call.q.shape
    if length <= DECODE_QUERIES:
        return _by_scores(call, call.band(), Unchanged(enabled=False))
    if _is_only_masked(call):
        attend = _by_fused_kernel
        rows = _fused_rows(call)
    else:
        attend = _by_scores
        rows = call.rows_at_once(batch * heads)

    starts = range(0, length, rows)
    bands = [call.band(range(start, min(start + rows, length))) for start in starts]
    skips_tiles = bool(call.mask_mods) and not is_capturing(call.q)
    pieces = _visible_pieces(call, bands) if skips_tiles else [[band] for band in bands]
    recompute = torch.is_grad_enabled()
    checked = recompute and not torch.compiler.is_compiling()
    checks = [[Unchanged(checked) for _ in of_band] for of_band in pieces]

    def attend_from(_: Tensor, start: int) -> tuple[Tensor]:
        index = start // rows
        own = zip(pieces[index], checks[index], strict=True)
        return (torch.cat([attend(call, piece, check) for piece, check in own], dim=1),)

    (out,) = in_bands(attend_from, call.q, rows, recompute=recompute, may_be_random=True)
    return out


def _is_only_masked(call: AttentionCall) -> bool:
    """Whether a `mask_mod` is all that sets the call apart from SDPA, so that SDPA can run it."""
    if call.score_mods or call.row_mods or call.dropout or len(call.parts) > 1:
        return False
    others = (call.softcap, call.sinks, call.dense_mask, call.parts[0].bias)
    return all(other is None for other in others)


def _fused_rows(call: AttentionCall) -> int:
    """A fused band holds no scores, and only a mask, which sequences and heads may share."""
    masks = _seen(call, call.band(range(1))).shape[:2].numel()
    return min(call.rows_at_once(masks), MOST_ROWS.get(call.q.device.type, 512))


def _by_scores(call: AttentionCall, band: Band, unchanged: Unchanged) -> Tensor:
    scores = call.band_scores(band)
    unchanged.check(scores)
    attended = attend_to_scores(scores, call.of_keys(call.v, band), call.dropout)
    if call.sinks is not None:
        attended = add_sinks(attended, call.sinks[band.heads])
    return attended[0]


def _by_fused_kernel(call: AttentionCall, band: Band, unchanged: Unchanged) -> Tensor:
    seen = _seen(call, band)
    unchanged.check(seen)
    q = call.q[:, band.heads, band.queries]
    k, v = (call.of_keys(x, band) for x in (call.k, call.v))
    return masked_sdpa(q, k, v, seen, call.scale)


def _seen(call: AttentionCall, band: Band) -> Tensor:
    return call.seen_by_edits(band) & call.seen_by_model(call.parts[0], band)


def _visible_pieces(call: AttentionCall, bands: list[Band]) -> list[list[Band]]:
    """Each band, split into runs of heads that see the same tiles, with those tiles' keys alone."""
    heads = call.q.shape[1]
    tiles = [_visible_tiles(call, band) for band in bands]
    pieces = []
    for band, seen, seen_on_cpu in zip(bands, tiles, _copy_to_cpu(tiles), strict=True):
        patterns = seen_on_cpu.tolist()
        runs = _runs_of_heads(call, patterns)
        pieces.append([_piece(band, run, seen[run][0], patterns[run][0]) for run in runs])
        for counter in call.tile_counters:
            counter["all"] += heads * seen.shape[1]
            counter["seen"] += int(seen_on_cpu.sum()) * heads // len(seen)
    return pieces


def _visible_tiles(call: AttentionCall, band: Band) -> Tensor:
    """Bool [H or 1, tiles]: whether a query of the band, in any sequence, sees into each tile."""
    seen = call.seen_by_edits(band)
    if len(call.parts) == 1 and call.parts[0].spans is not None:
        seen = seen & call.seen_by_model(call.parts[0], band)
    axes = (0, 1, 2) if call.row_mods else (0, 2)  # a row_mod gets all heads at once
    keys = seen.view(torch.uint8).amax(dim=axes).reshape(-1, seen.shape[3])
    whole_tiles = pad(keys, (0, -keys.shape[1] % TILE))
    return whole_tiles.view(len(keys), -1, TILE).amax(dim=2).bool()


def _copy_to_cpu(tensors: list[Tensor]) -> list[Tensor]:
    """Copy them all with one wait for the device."""
    joined = torch.cat([x.flatten() for x in tensors]).cpu()
    copies = joined.split([x.numel() for x in tensors])
    return [copy.view(x.shape) for copy, x in zip(copies, tensors, strict=True)]


def _runs_of_heads(call: AttentionCall, patterns: list[list[bool]]) -> list[slice]:
    """All heads if they see the same tiles, and otherwise the runs that share tiles and keys."""
    if all(pattern == patterns[0] for pattern in patterns):
        return [ALL]

    def kind(head: int) -> tuple[int, list[bool]]:
        return call.kv_head(head), patterns[head]

    runs = [list(run) for _, run in itertools.groupby(range(len(patterns)), kind)]
    return [slice(run[0], run[-1] + 1) for run in runs]


def _piece(band: Band, heads: slice, seen: Tensor, pattern: list[bool]) -> Band:
    """`band` for `heads`, with the keys of the tiles that are `seen`, or else of the first tile.

    `pattern` has the values of `seen`, so that nothing here waits for the device.
    """
    if heads == ALL and all(pattern):
        return band
    seen_first = (~seen).byte().argsort(stable=True)
    tiles = seen_first[: max(sum(pattern), 1)]
    keys = (tiles[:, None] * TILE + torch.arange(TILE, device=seen.device)).flatten()
    has_last_tile = pattern[-1] or len(pattern) == 1
    if has_last_tile:
        assert isinstance(band.keys, slice)
        overhang = -band.keys.stop % TILE
        keys = keys[: len(keys) - overhang]
    return Band(ALL, heads, band.queries, keys)
