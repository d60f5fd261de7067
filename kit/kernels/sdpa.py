"""The PyTorch backend of attention, in memory linear in length.

A call that needs a mask is cut into bands of queries. A band goes to SDPA where that is enough.
SDPA has no soft cap, and its kernels give no gradient for their log-sum-exp, so the other calls
compute the band's scores themselves.
"""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad, scaled_dot_product_attention

from kit.kernels.arguments import DECODE_QUERIES, Attended, Options
from kit.kernels.bands import add_sinks, attend_to_scores, capped_scores, in_bands, merge
from kit.kernels.launch import capability
from kit.kernels.reference import visible
from kit.kernels.user_functions import needs_gradient

BAND = 512  # queries
SHORTEST_BLOCKS = 32  # the average block length above which one call for each block beats a mask
SCORES_AT_ONCE = {"cpu": 2**21, "cuda": 2**26}  # on a CPU, few enough to stay in its cache
ALIGNMENT = 8  # of head sizes and of a mask's rows, in CUDA's fused kernels
HAS_FLASH = torch.backends.cuda.is_flash_attention_available()  # Windows builds lack it
_cpu_flash = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu
_cuda_efficient = torch.ops.aten._scaled_dot_product_efficient_attention


class Band(NamedTuple):
    """Some consecutive queries of a call."""

    q: Tensor
    position: int  # of the first
    options: Options  # with the spans of these queries alone
    cpu_spans: Tensor | None  # a copy of those, where that was worth a wait for the device


KeyRange = tuple[int, int]  # the first key, and one past the last
AttendBand = Callable[[Band, Tensor, Tensor], tuple[Tensor, ...]]  # it also gets all of K and V
Softmax = Callable[[Tensor, Tensor, Tensor, Tensor | None, Options], Attended]  # q, k, v, a mask


def sdpa_attention(
    q: Tensor, k: Tensor, v: Tensor, options: Options
) -> tuple[Tensor, Tensor | None]:
    """The output for a rotated `q`, and its log-sum-exp if `options` ask for it."""
    v_dim = v.shape[3]
    needs_lse = options.return_lse or options.sinks is not None
    if options.softcap is None and not needs_lse:
        out = _fused(*_for_fused_kernels(q, k, v), options)
        return out[..., :v_dim], None

    can_fuse = has_fused_kernel(q.device, q.dtype) and not needs_gradient(q, k, v)
    if options.softcap is None and can_fuse:
        out, lse = _fused_with_lse(*_for_fused_kernels(q, k, v), options)
        out = out[..., :v_dim]
    else:
        out, lse = _unfused(q, k, v, options)
    if options.sinks is not None:
        out, lse = add_sinks((out, lse), options.sinks)
    return out.to(q.dtype), lse


def masked_sdpa(q: Tensor, k: Tensor, v: Tensor, seen: Tensor, scale: float) -> Tensor:
    """Fused attention under the bool mask `seen` [B or 1, H or 1, Tq, Tk].

    A query that sees no key gives zeros.
    """
    blind = ~seen.any(dim=-1, keepdim=True)
    out = _sdpa(*_for_fused_kernels(q, k, v), scale, mask=seen | blind)
    return out[..., : v.shape[3]].masked_fill(blind, 0)


def has_fused_kernel(device: torch.device, dtype: torch.dtype) -> bool:
    """Whether SDPA has a kernel whose memory is linear in length.

    On MPS it has one only for a few queries.
    """
    if device.type == "cuda":
        return dtype != torch.float64 and (dtype != torch.bfloat16 or capability(device) >= 80)
    return device.type in ("cpu", "meta")


def fuses_grouped_heads(x: Tensor) -> bool:
    """Whether such a kernel takes heads like `x` that share their keys."""
    if not x.is_cuda:
        return x.is_cpu
    # On CUDA, only flash attention does.
    suits_flash = x.element_size() == 2 and x.shape[-1] <= 192
    return suits_flash and capability(x.device) >= 80 and HAS_FLASH


def is_capturing(x: Tensor) -> bool:
    """Whether a graph is being recorded, in which no value can be read back from the device."""
    return torch.compiler.is_compiling() or (x.is_cuda and torch.cuda.is_current_stream_capturing())


def _for_fused_kernels(q: Tensor, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """SDPA takes a quadratic kernel unless all heads have one size, and adjacent channels."""
    size = max(q.shape[3], v.shape[3])
    if q.is_cuda:
        size += -size % ALIGNMENT

    def fit(x: Tensor) -> Tensor:
        if x.shape[3] != size:
            x = pad(x, (0, size - x.shape[3]))
        return x if x.stride(3) == 1 else x.contiguous()

    return fit(q), fit(k), fit(v)


def _fused(q: Tensor, k: Tensor, v: Tensor, options: Options) -> Tensor:
    if not has_fused_kernel(q.device, q.dtype):
        return _each_band(_band_by_sdpa, BAND, q, k, v, options)[0]
    if _needs_no_mask(q, k, options):
        return _sdpa(q, k, v, options.scale, causal=options.causal and q.shape[2] > 1)
    if options.spans is not None and _may_have_blocks(q, k, options):
        out = _attend_blocks(q, k, v, options.spans, options.scale)
        if out is not None:
            return out
    return _each_band(_band_by_sdpa, _fused_rows(q), q, k, v, options)[0]


def _fused_with_lse(q: Tensor, k: Tensor, v: Tensor, options: Options) -> tuple[Tensor, ...]:
    if _needs_no_mask(q, k, options):
        return _by_fused_kernel(q, k, v, None, options, causal=options.causal and q.shape[2] > 1)
    attend = partial(_band_with_lse, _by_fused_kernel)
    return _each_band(attend, _fused_rows(q), q, k, v, options)


def _unfused(q: Tensor, k: Tensor, v: Tensor, options: Options) -> tuple[Tensor, ...]:
    """The output and the log-sum-exp from explicit scores, in fp32 or better."""
    scores_in_a_row = q.shape[0] * q.shape[1] * k.shape[2]
    rows_that_fit = SCORES_AT_ONCE.get(q.device.type, 2**24) // scores_in_a_row
    rows = min(max(rows_that_fit, 32), BAND)
    exact = torch.promote_types(q.dtype, torch.float32)
    q, k, v = (x.to(exact) for x in (q, k, v))
    return _each_band(partial(_band_with_lse, _by_scores), rows, q, k, v, options)


def _fused_rows(q: Tensor) -> int:
    """A GPU takes taller bands, since it pays for each launch."""
    return BAND if q.is_cpu else 2 * BAND


def _needs_no_mask(q: Tensor, k: Tensor, options: Options) -> bool:
    q_len, k_len = q.shape[2], k.shape[2]
    if options.spans is not None or (options.window is not None and options.window < k_len):
        return False
    # SDPA's own causal mask aligns top-left, so it serves only a square. One query needs none.
    return not options.causal or q_len == 1 or q_len == k_len


def _may_have_blocks(q: Tensor, k: Tensor, options: Options) -> bool:
    """Whether it is worth a wait for the device to look for causal blocks in the spans."""
    only_causal = options.causal and options.window is None and not options.prefix
    return only_causal and BAND < q.shape[2] == k.shape[2] and not is_capturing(q)


def _attend_blocks(q: Tensor, k: Tensor, v: Tensor, spans: Tensor, scale: float) -> Tensor | None:
    """Attend to each causal block with no mask, if the spans cut the text into long ones.

    Packing and shifted groups do that. For any other spans the result is None.
    """
    length = q.shape[2]
    first, stop = spans.unbind(dim=-1)
    positions = torch.arange(length, device=q.device)
    blind = (first >= stop) | (first > positions)
    # A run of queries that see nothing counts as a block too, and its output is dropped.
    follows_blind = blind.roll(1, dims=-1)
    starts = torch.where(blind, ~follows_blind, first == positions) | (positions == 0)
    block_start = (positions * starts).cummax(dim=-1).values
    fits = blind | ((first == block_start) & (stop > positions))
    if not fits.all() or starts.sum(dim=-1).max() > length // SHORTEST_BLOCKS:
        return None

    if starts.shape[1] > 1:  # the heads of a GQA group may differ in their blocks
        k, v = (x.repeat_interleave(q.shape[1] // x.shape[1], dim=1) for x in (k, v))
    qs, ks, vs = (x.chunk(len(starts)) for x in (q, k, v))
    sequences = zip(qs, ks, vs, starts.cpu(), strict=True)
    outs = [_attend_blocks_by_head(*sequence, scale) for sequence in sequences]
    return torch.cat(outs).masked_fill(blind[..., None], 0)


def _attend_blocks_by_head(q: Tensor, k: Tensor, v: Tensor, starts: Tensor, scale: float) -> Tensor:
    """`starts` [H or 1, T] marks where blocks start. Neighbouring heads that agree go together."""
    if len(starts) == 1:
        return _attend_each_block(q, k, v, starts[0], scale)
    patterns, counts = starts.unique_consecutive(return_counts=True, dim=0)
    qs, ks, vs = (x.split(counts.tolist(), dim=1) for x in (q, k, v))
    runs = zip(qs, ks, vs, patterns, strict=True)
    return torch.cat([_attend_each_block(*run, scale) for run in runs], dim=1)


def _attend_each_block(q: Tensor, k: Tensor, v: Tensor, starts: Tensor, scale: float) -> Tensor:
    end = torch.tensor([q.shape[2]])
    sizes = starts.nonzero()[:, 0].diff(append=end).tolist()
    qs, ks, vs = (x.split(sizes, dim=2) for x in (q, k, v))
    blocks = zip(qs, ks, vs, strict=True)
    return torch.cat([_sdpa(*block, scale, causal=True) for block in blocks], dim=2)


def _each_band(
    attend: AttendBand, rows: int, q: Tensor, k: Tensor, v: Tensor, options: Options
) -> tuple[Tensor, ...]:
    """Call `attend` on `rows` queries at a time, with their own position and spans."""
    q_len, k_len = q.shape[2], k.shape[2]
    # Reading a value waits for the device, which a decode step or a captured graph cannot afford.
    may_wait = q_len > DECODE_QUERIES and not is_capturing(q)
    cpu_spans = options.spans.cpu() if options.spans is not None and may_wait else None

    def attend_from(queries: Tensor, start: int) -> tuple[Tensor, ...]:
        def own(spans: Tensor | None) -> Tensor | None:
            return None if spans is None else spans[:, :, start : start + rows]

        own_options = options._replace(spans=own(options.spans))
        band = Band(queries, start + k_len - q_len, own_options, own(cpu_spans))
        return attend(band, k, v)

    return in_bands(attend_from, q, rows, recompute=q_len > rows and needs_gradient(q, k, v))


def _band_by_sdpa(band: Band, k: Tensor, v: Tensor) -> tuple[Tensor]:
    k, v, seen, blind = _select_keys(band, k, v, _reachable_keys(band, k.shape[2]))
    out = _sdpa(band.q, k, v, band.options.scale, mask=seen)
    return (out.masked_fill(blind, 0),)


def _band_with_lse(attend: Softmax, band: Band, k: Tensor, v: Tensor) -> Attended:
    """The keys that every query sees need no mask, so if they are many they get their own call."""
    masked = _reachable_keys(band, k.shape[2])
    clear_first, clear_stop = _keys_seen_by_all(band, k.shape[2])
    parts = []
    if clear_stop - clear_first >= BAND:
        clear = slice(clear_first, clear_stop)
        parts.append(attend(band.q, k[:, :, clear], v[:, :, clear], None, band.options))
        *prefix, (first, stop) = masked
        edges = [*prefix, (first, clear_first), (clear_stop, stop)]
        masked = [(start, end) for start, end in edges if start < end]
    if masked:
        k, v, seen, blind = _select_keys(band, k, v, masked)
        out, lse = attend(band.q, k, v, seen, band.options)
        parts.append((out.masked_fill(blind, 0), lse.masked_fill(blind[..., 0], -torch.inf)))
    return parts[0] if len(parts) == 1 else merge(*parts)


def _reachable_keys(band: Band, k_len: int) -> list[KeyRange]:
    """Ranges that hold at least one key, and every key that the band's queries might see."""
    window, prefix = band.options.window, band.options.prefix
    first = 0 if window is None else max(band.position - window + 1, 0)
    stop = max(band.position + band.q.shape[2], 1) if band.options.causal else k_len
    if band.cpu_spans is not None:
        earliest_first = int(band.cpu_spans[..., 0].min())
        latest_stop = int(band.cpu_spans[..., 1].max())
        first = max(first, earliest_first)
        stop = min(stop, max(latest_stop, prefix, 1))
    first = min(first, stop - 1)
    if prefix and first:
        return [(0, min(prefix, first)), (first, stop)]
    return [(first, stop)]


def _keys_seen_by_all(band: Band, k_len: int) -> KeyRange:
    """A range, which may be empty, of keys that each of the band's queries sees."""
    window = band.options.window
    first = 0 if window is None else max(band.position + band.q.shape[2] - window, 0)
    stop = band.position + 1 if band.options.causal else k_len
    if band.options.spans is None:
        return first, stop
    if band.cpu_spans is None:
        return 0, 0
    latest_first = int(band.cpu_spans[..., 0].max())
    earliest_stop = int(band.cpu_spans[..., 1].min())
    return max(first, latest_first), min(stop, earliest_stop)


def _select_keys(
    band: Band, k: Tensor, v: Tensor, ranges: list[KeyRange]
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """The keys and values in `ranges`, their mask, and which queries see none of them.

    The mask shows every key to such a query, which keeps its softmax finite. The caller must
    discard its result.
    """
    keys = torch.cat([torch.arange(start, stop, device=k.device) for start, stop in ranges])
    positions = torch.arange(band.position, band.position + band.q.shape[2], device=k.device)
    seen = visible(
        positions,
        keys,
        causal=band.options.causal,
        window=band.options.window,
        spans=band.options.spans,
        prefix=band.options.prefix,
    )
    blind = ~seen.any(dim=-1, keepdim=True)
    chosen = slice(*ranges[0]) if len(ranges) == 1 else keys  # a slice copies nothing
    return k[:, :, chosen], v[:, :, chosen], seen | blind, blind


def _by_scores(q: Tensor, k: Tensor, v: Tensor, seen: Tensor | None, options: Options) -> Attended:
    scores = capped_scores(q, k, options.scale, options.softcap)
    if seen is not None:
        scores = torch.where(seen, scores, -torch.inf)
    return attend_to_scores(scores, v)


def _by_fused_kernel(
    q: Tensor, k: Tensor, v: Tensor, seen: Tensor | None, options: Options, causal: bool = False
) -> Attended:
    """SDPA's own kernels, called by name because SDPA drops their log-sum-exp."""
    mask = None if seen is None else torch.where(seen, 0, -torch.inf).to(q.dtype)
    if q.is_cpu:
        return _cpu_flash(q, k, v, is_causal=causal, attn_mask=mask, scale=options.scale)
    if mask is not None:
        k_len = k.shape[2]
        aligned = pad(mask, (0, -k_len % ALIGNMENT))[..., :k_len]
        mask = aligned.expand(*q.shape[:3], -1)
    group = q.shape[1] // k.shape[1]
    k, v = (x[:, :, None].expand(-1, -1, group, -1, -1).flatten(1, 2) for x in (k, v))
    out, lse, *_ = _cuda_efficient(q, k, v, mask, True, is_causal=causal, scale=options.scale)
    return out, lse[..., : q.shape[2]]  # it is padded to a whole tile


def _sdpa(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    scale: float,
    *,
    mask: Tensor | None = None,
    causal: bool = False,
) -> Tensor:
    attend = partial(scaled_dot_product_attention, is_causal=causal, scale=scale)
    group = q.shape[1] // k.shape[1]
    if group == 1:
        return attend(q, k, v, mask)
    if q.is_cuda and (mask is not None or not fuses_grouped_heads(q)):
        k, v = (x.repeat_interleave(group, dim=1) for x in (k, v))
        return attend(q, k, v, mask)
    return attend(q, k, v, mask, enable_gqa=True)
