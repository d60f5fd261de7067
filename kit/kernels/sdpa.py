"""The PyTorch backend of attention. It takes one band of queries at a time, so memory is linear in length.

A band goes to SDPA where that is enough. SDPA has no soft cap, and its kernels give no gradient for their
log-sum-exp, so the other calls compute the band's scores themselves.
"""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad, scaled_dot_product_attention
from torch.utils.checkpoint import checkpoint

from kit.kernels.arguments import DECODE_QUERIES, Options
from kit.kernels.launch import capability
from kit.kernels.reference import visible
from kit.kernels.user_functions import needs_gradient

Attended = tuple[Tensor, Tensor]  # the output [B, H, Tq, Dv], and its log-sum-exp [B, H, Tq]
BAND = 512
SHORTEST_BLOCKS = 32  # the average block length above which one call for each block beats a mask
SCORES_AT_ONCE = {"cpu": 2**21, "cuda": 2**26}  # on a CPU, few enough to stay in its cache
_cpu_flash = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu
_cuda_efficient = torch.ops.aten._scaled_dot_product_efficient_attention
HAS_FLASH = torch.backends.cuda.is_flash_attention_available()  # Windows builds lack it
ALIGNMENT = 8  # of head sizes and of a mask's rows, in CUDA's fused kernels
Softmax = Callable[
    [Tensor, Tensor, Tensor, Tensor | None, Options], Attended
]  # the fourth is a mask


class Band(NamedTuple):
    position: int  # of its first query
    spans: (
        Tensor | None
    )  # a copy of its spans on the CPU, where that was worth a wait for the device


AttendBand = Callable[[Tensor, Tensor, Tensor, Band, Options], tuple[Tensor, ...]]


def has_fused_kernel(device: torch.device, dtype: torch.dtype) -> bool:
    """Whether SDPA has a kernel whose memory is linear in length. On MPS it has one only for a few queries."""
    if device.type == "cuda":
        return dtype != torch.float64 and (dtype != torch.bfloat16 or capability(device) >= 80)
    return device.type in ("cpu", "meta")


def fuses_grouped_heads(x: Tensor) -> bool:
    """Whether such a kernel takes heads like `x` that share their keys. On CUDA, only flash attention does."""
    if x.is_cuda:
        return (
            x.element_size() == 2
            and x.shape[-1] <= 192
            and capability(x.device) >= 80
            and HAS_FLASH
        )
    return x.is_cpu


def sdpa_attention(
    q: Tensor, k: Tensor, v: Tensor, options: Options
) -> tuple[Tensor, Tensor | None]:
    """The output for a rotated `q`, and its log-sum-exp if `options` ask for it."""
    needs_lse, fused = (
        options.return_lse or options.sinks is not None,
        has_fused_kernel(q.device, q.dtype),
    )
    if options.softcap is not None or (needs_lse and (needs_gradient(q, k, v) or not fused)):
        scores_in_a_row = q.shape[0] * q.shape[1] * k.shape[2]
        rows = min(max(SCORES_AT_ONCE.get(q.device.type, 2**24) // scores_in_a_row, 32), BAND)
        widened = [x.to(torch.promote_types(x.dtype, torch.float32)) for x in (q, k, v)]
        out, lse = _in_bands(partial(_band_with_lse, _by_scores), rows, widened, options)
    elif needs_lse:
        out, lse = _fused_with_lse(*_for_fused_kernels(q, k, v), options)
    else:
        return _fused(*_for_fused_kernels(q, k, v), options)[..., : v.shape[3]], None
    out = out[..., : v.shape[3]]
    if options.sinks is not None:
        out, lse = add_sinks((out, lse), options.sinks)
    return out.to(q.dtype), lse


def merge(first: Attended, second: Attended) -> Attended:
    """Join two results of `attention(..., return_lse=True)` for the same queries.

    A query that saw no key in either gives zeros and -inf, with finite gradients.
    """
    (first_out, first_lse), (second_out, second_lse) = first, second
    empty = first_lse.isneginf() & second_lse.isneginf()
    first_lse = first_lse.masked_fill(empty, 0)  # -inf minus -inf is NaN
    lead = (first_lse - second_lse)[..., None]
    out = torch.addcmul(first_out * lead.sigmoid(), second_out, (-lead).sigmoid())
    return out.to(first_out.dtype), torch.logaddexp(first_lse, second_lse).masked_fill(
        empty, -torch.inf
    )


def add_sinks(attended: Attended, sinks: Tensor) -> Attended:
    """Let a logit for each head [H] join the softmax. A sink acts as one more key, whose value is zero."""
    out, lse = attended
    return merge(attended, (out.new_zeros(()), sinks.to(lse.dtype)[:, None]))


def masked_sdpa(q: Tensor, k: Tensor, v: Tensor, seen: Tensor, scale: float) -> Tensor:
    """Fused attention under the bool mask `seen` [B or 1, H or 1, Tq, Tk]. A query that sees no key gives zeros."""
    blind = ~seen.any(dim=-1, keepdim=True)
    return _sdpa(*_for_fused_kernels(q, k, v), scale, mask=seen | blind)[
        ..., : v.shape[3]
    ].masked_fill(blind, 0)


def _for_fused_kernels(q: Tensor, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """SDPA falls back to a quadratic kernel unless all heads have one size, with channels adjacent in memory."""
    size = max(q.shape[3], v.shape[3])
    size += -size % ALIGNMENT if q.is_cuda else 0
    q, k, v = (x if x.shape[3] == size else pad(x, (0, size - x.shape[3])) for x in (q, k, v))
    q, k, v = (x if x.stride(3) == 1 else x.contiguous() for x in (q, k, v))
    return q, k, v


def _fused(q: Tensor, k: Tensor, v: Tensor, options: Options) -> Tensor:
    if not has_fused_kernel(q.device, q.dtype):
        return _in_bands(_band_by_sdpa, BAND, [q, k, v], options)[0]
    if _needs_no_mask(q, k, options):
        return _sdpa(q, k, v, options.scale, causal=options.causal and q.shape[2] > 1)
    if (
        options.spans is not None
        and options.causal
        and options.window is None
        and not options.prefix
    ):
        worth_looking = BAND < q.shape[2] == k.shape[2] and not is_capturing(q)
        if (
            worth_looking
            and (out := _attend_blocks(q, k, v, options.spans, options.scale)) is not None
        ):
            return out
    return _in_bands(_band_by_sdpa, _fused_rows(q), [q, k, v], options)[0]


def _fused_with_lse(q: Tensor, k: Tensor, v: Tensor, options: Options) -> tuple[Tensor, ...]:
    if _needs_no_mask(q, k, options):
        return _by_fused_kernel(q, k, v, None, options, causal=options.causal and q.shape[2] > 1)
    return _in_bands(partial(_band_with_lse, _by_fused_kernel), _fused_rows(q), [q, k, v], options)


def _fused_rows(q: Tensor) -> int:
    """A GPU takes taller bands, since it pays for each launch."""
    return BAND if q.is_cpu else 2 * BAND


def _needs_no_mask(q: Tensor, k: Tensor, options: Options) -> bool:
    """SDPA's own causal mask aligns top-left, so it serves only a square. A single query needs none."""
    if options.spans is not None or (options.window is not None and options.window < k.shape[2]):
        return False
    return not options.causal or q.shape[2] == 1 or q.shape[2] == k.shape[2]


def _attend_blocks(q: Tensor, k: Tensor, v: Tensor, spans: Tensor, scale: float) -> Tensor | None:
    """If the spans cut the text into long causal blocks, as packing and shifted groups do, attend to each unmasked."""
    (first, stop), (_, heads, length, _) = spans.unbind(dim=-1), q.shape
    positions = torch.arange(length, device=q.device)
    blind = (first >= stop) | (first > positions)
    starts = torch.where(blind, ~blind.roll(1, dims=-1), first == positions) | (positions == 0)
    block_start = (positions * starts).cummax(dim=-1).values
    fits = blind | ((first == block_start) & (stop > positions))
    if not fits.all() or starts.sum(dim=-1).max() > length // SHORTEST_BLOCKS:
        return None

    if starts.shape[1] > 1:
        k, v = (x.repeat_interleave(heads // x.shape[1], dim=1) for x in (k, v))
    rows = []
    for row, *tensors in zip(starts.cpu(), *(x.chunk(len(starts)) for x in (q, k, v)), strict=True):
        patterns, counts = row.unique_consecutive(
            return_counts=True, dim=0
        )  # runs of heads with the same blocks
        runs = (
            [tensors]
            if len(row) == 1
            else zip(*(x.split(counts.tolist(), dim=1) for x in tensors), strict=True)
        )
        outs = []
        for pattern, run in zip(patterns, runs, strict=True):
            sizes = pattern.nonzero()[:, 0].diff(append=torch.tensor([length])).tolist()
            blocks = zip(*(x.split(sizes, dim=2) for x in run), strict=True)
            outs.append(
                torch.cat([_sdpa(bq, bk, bv, scale, causal=True) for bq, bk, bv in blocks], dim=2)
            )
        rows.append(torch.cat(outs, dim=1))
    return torch.cat(rows).masked_fill(blind[..., None], 0)


def _in_bands(
    attend: AttendBand, rows: int, heads: list[Tensor], options: Options
) -> tuple[Tensor, ...]:
    """Call `attend` on `rows` queries at a time, with their own spans, and join the results."""
    q, k, v = heads
    # Reading a value waits for the device, which a decode step or a captured graph cannot afford.
    may_wait = q.shape[2] > DECODE_QUERIES and not is_capturing(q)
    on_cpu = options.spans.cpu() if options.spans is not None and may_wait else None
    if q.shape[2] <= rows:
        return attend(q, k, v, Band(k.shape[2] - q.shape[2], on_cpu), options)
    if needs_gradient(q, k, v):
        # If they were saved for the backward pass, the bands' masks and scores would add up to [Tq, Tk].
        attend = partial(checkpoint, attend, use_reentrant=False, preserve_rng_state=False)
    bands = []
    # The widest band goes first, so that the allocator can fit each later one into the memory that it freed.
    for index, queries in reversed(list(enumerate(q.split(rows, dim=2)))):
        start = index * rows
        spans, copy = (
            None if x is None else x[:, :, start : start + rows] for x in (options.spans, on_cpu)
        )
        bands.append(
            attend(
                queries,
                k,
                v,
                Band(start + k.shape[2] - q.shape[2], copy),
                options._replace(spans=spans),
            )
        )
    return tuple(torch.cat(pieces, dim=2) for pieces in zip(*bands[::-1], strict=True))


def _band_by_sdpa(q: Tensor, k: Tensor, v: Tensor, band: Band, options: Options) -> tuple[Tensor]:
    k, v, seen, blind = _select_keys(q, k, v, band, options, _reachable_keys(q, k, band, options))
    return (_sdpa(q, k, v, options.scale, mask=seen).masked_fill(blind, 0),)


def _band_with_lse(
    attend: Softmax, q: Tensor, k: Tensor, v: Tensor, band: Band, options: Options
) -> Attended:
    """The keys that every query sees need no mask, so if they are many they get a call of their own."""
    *prefix, (first, stop) = edges = _reachable_keys(q, k, band, options)
    clear_first, clear_stop = _keys_seen_by_all(q, k, band, options)
    parts = []
    if clear_stop - clear_first >= BAND:
        parts.append(
            attend(
                q, k[:, :, clear_first:clear_stop], v[:, :, clear_first:clear_stop], None, options
            )
        )
        edges = [
            (start, end)
            for start, end in (*prefix, (first, clear_first), (clear_stop, stop))
            if start < end
        ]
    if edges:
        k, v, seen, blind = _select_keys(q, k, v, band, options, edges)
        out, lse = attend(q, k, v, seen, options)
        parts.append((out.masked_fill(blind, 0), lse.masked_fill(blind[..., 0], -torch.inf)))
    return parts[0] if len(parts) == 1 else merge(*parts)


def _by_scores(q: Tensor, k: Tensor, v: Tensor, seen: Tensor | None, options: Options) -> Attended:
    by_kv_head, by_head = (
        (*k.shape[:2], -1),
        (*q.shape[:3], -1),
    )  # a group's heads share one product
    scaled = q * (options.scale / (options.softcap or 1))
    scores = scaled.reshape(*by_kv_head, q.shape[3]) @ k.mT
    if options.softcap is not None:
        scores = options.softcap * scores.tanh_()
    if seen is not None:
        scores = torch.where(seen, scores.view(by_head), -torch.inf).reshape(scores.shape)
    peak = scores.detach().amax(dim=-1, keepdim=True)
    weights = scores.sub_(peak).exp_()
    total = weights.sum(dim=-1, keepdim=True)
    return (weights @ v / total).view(by_head), (peak + total.log()).view(q.shape[:3])


def _by_fused_kernel(
    q: Tensor, k: Tensor, v: Tensor, seen: Tensor | None, options: Options, causal: bool = False
) -> Attended:
    """SDPA's own kernels, called by name because SDPA drops their log-sum-exp."""
    mask = None if seen is None else torch.where(seen, 0, -torch.inf).to(q.dtype)
    if q.is_cpu:
        return _cpu_flash(q, k, v, is_causal=causal, attn_mask=mask, scale=options.scale)
    if mask is not None:
        mask = pad(mask, (0, -k.shape[2] % ALIGNMENT))[..., : k.shape[2]].expand(*q.shape[:3], -1)
    k, v = (
        x[:, :, None].expand(-1, -1, q.shape[1] // x.shape[1], -1, -1).flatten(1, 2) for x in (k, v)
    )
    out, lse, *_ = _cuda_efficient(q, k, v, mask, True, is_causal=causal, scale=options.scale)
    return out, lse[..., : q.shape[2]]  # it is padded to a whole tile


def _reachable_keys(q: Tensor, k: Tensor, band: Band, options: Options) -> list[tuple[int, int]]:
    """Ranges that hold at least one key, and every key that the band's queries might see."""
    first = 0 if options.window is None else max(band.position - options.window + 1, 0)
    stop = max(band.position + q.shape[2], 1) if options.causal else k.shape[2]
    if band.spans is not None:
        first = max(first, int(band.spans[..., 0].min()))
        stop = min(stop, max(int(band.spans[..., 1].max()), options.prefix, 1))
    first = min(first, stop - 1)
    return (
        [(0, min(options.prefix, first)), (first, stop)]
        if options.prefix and first
        else [(first, stop)]
    )


def _keys_seen_by_all(q: Tensor, k: Tensor, band: Band, options: Options) -> tuple[int, int]:
    """A range, which may be empty, of keys that each of the band's queries sees."""
    first = 0 if options.window is None else max(band.position + q.shape[2] - options.window, 0)
    stop = band.position + 1 if options.causal else k.shape[2]
    if options.spans is None:
        return first, stop
    if band.spans is None:
        return 0, 0
    return max(first, int(band.spans[..., 0].max())), min(stop, int(band.spans[..., 1].min()))


def _select_keys(
    q: Tensor, k: Tensor, v: Tensor, band: Band, options: Options, ranges: list[tuple[int, int]]
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """The keys and values in `ranges`, their mask, and which queries see none of them.

    The mask shows every key to such a query, which keeps its softmax finite. The caller must discard its result.
    """
    keys = torch.cat([torch.arange(start, stop, device=q.device) for start, stop in ranges])
    chosen = slice(*ranges[0]) if len(ranges) == 1 else keys
    positions = torch.arange(band.position, band.position + q.shape[2], device=q.device)
    seen = visible(
        positions,
        keys,
        causal=options.causal,
        window=options.window,
        spans=options.spans,
        prefix=options.prefix,
    )
    blind = ~seen.any(dim=-1, keepdim=True)
    return k[:, :, chosen], v[:, :, chosen], seen | blind, blind


def is_capturing(x: Tensor) -> bool:
    return torch.compiler.is_compiling() or (x.is_cuda and torch.cuda.is_current_stream_capturing())


def _sdpa(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    scale: float,
    *,
    mask: Tensor | None = None,
    causal: bool = False,
) -> Tensor:
    group = q.shape[1] // k.shape[1]
    if group > 1 and q.is_cuda and (mask is not None or not fuses_grouped_heads(q)):
        k, v, group = k.repeat_interleave(group, dim=1), v.repeat_interleave(group, dim=1), 1
    if group > 1:  # a branch, since under torch.compile the comparison may be a symbol and no bool
        return scaled_dot_product_attention(
            q, k, v, mask, is_causal=causal, scale=scale, enable_gqa=True
        )
    return scaled_dot_product_attention(q, k, v, mask, is_causal=causal, scale=scale)
