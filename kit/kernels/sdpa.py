"""The PyTorch backend of attention: SDPA, with masks built for one band of queries at a time."""

from functools import partial

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention
from torch.utils.checkpoint import checkpoint

from kit.kernels.reference import visible

BAND = 512
SHORTEST_BLOCKS = 32  # on average, for a call each to beat a mask


def sdpa_attention(
    q: Tensor, k: Tensor, v: Tensor, spans: Tensor | None, causal: bool, window: int | None, prefix: int, scale: float
) -> Tensor:
    """Attention on a rotated `q`, in memory linear in length, forward and backward."""
    q_len, k_len = q.shape[2], k.shape[2]
    # SDPA leaves its fused kernels for a quadratic one unless channels are adjacent in memory.
    q, k, v = (x if x.stride(-1) == 1 else x.contiguous() for x in (q, k, v))
    if spans is None and (window is None or window >= k_len):
        if not causal or q_len == 1:
            return _sdpa(q, k, v, scale)
        if q_len == k_len:  # SDPA's own causal mask aligns top-left, so it serves only a square
            return _sdpa(q, k, v, scale, causal=True)
    blockwise = causal and window is None and not prefix and BAND < q_len == k_len and not _capturing(q)
    if blockwise and spans is not None and (out := _attend_blocks(q, k, v, spans, scale)) is not None:
        return out

    bands = []
    for start in range(0, q_len, BAND):
        rows = slice(start, start + BAND)
        attend = partial(
            _attend_band,
            position=start + k_len - q_len,
            spans=None if spans is None else spans[:, :, rows],
            causal=causal,
            window=window,
            prefix=prefix,
            scale=scale,
        )
        if q_len > BAND and torch.is_grad_enabled():
            # Saved for the backward pass, the bands' masks would add up to [Tq, Tk].
            attend = partial(checkpoint, attend, use_reentrant=False, preserve_rng_state=False)
        bands.append(attend(q[:, :, rows], k, v))
    return bands[0] if len(bands) == 1 else torch.cat(bands, dim=2)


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
        patterns, counts = row.unique_consecutive(return_counts=True, dim=0)  # runs of heads with the same blocks
        runs = [tensors] if len(row) == 1 else zip(*(x.split(counts.tolist(), dim=1) for x in tensors), strict=True)
        outs = []
        for pattern, run in zip(patterns, runs, strict=True):
            sizes = pattern.nonzero()[:, 0].diff(append=torch.tensor([length])).tolist()
            blocks = zip(*(x.split(sizes, dim=2) for x in run), strict=True)
            outs.append(torch.cat([_sdpa(bq, bk, bv, scale, causal=True) for bq, bk, bv in blocks], dim=2))
        rows.append(torch.cat(outs, dim=1))
    return torch.cat(rows).masked_fill(blind[..., None], 0)


def _attend_band(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    position: int,
    spans: Tensor | None,
    causal: bool,
    window: int | None,
    prefix: int,
    scale: float,
) -> Tensor:
    """Attend from queries that start at `position`, reading only the keys that they might see."""
    rows = q.shape[2]
    first = 0 if window is None else max(position - window + 1, 0)
    stop = max(position + rows, 1) if causal else k.shape[2]
    # Reading the spans waits for the device, which a decode step or a captured graph cannot afford.
    if spans is not None and rows > 1 and not _capturing(q):
        first = max(first, int(spans[..., 0].min()))
        stop = min(stop, max(int(spans[..., 1].max()), prefix, 1))
    first = min(first, stop - 1)

    keys = torch.arange(first, stop, device=q.device)
    if (sinks := min(prefix, first)) > 0:
        keys = torch.cat([torch.arange(sinks, device=q.device), keys])
        k, v = k[:, :, keys], v[:, :, keys]
    else:
        k, v = k[:, :, first:stop], v[:, :, first:stop]
    positions = torch.arange(position, position + rows, device=q.device)
    seen = visible(positions, keys, causal=causal, window=window, spans=spans, prefix=prefix)
    blind = ~seen.any(dim=-1, keepdim=True)
    return _sdpa(q, k, v, scale, mask=seen | blind).masked_fill(blind, 0)


def _capturing(x: Tensor) -> bool:
    return torch.compiler.is_compiling() or (x.is_cuda and torch.cuda.is_current_stream_capturing())


def _sdpa(q: Tensor, k: Tensor, v: Tensor, scale: float, *, mask: Tensor | None = None, causal: bool = False) -> Tensor:
    group = q.shape[1] // k.shape[1]
    if group > 1 and q.is_cuda and (mask is not None or q.element_size() > 2):
        # The one CUDA kernel that takes masks and fp32 has no grouped heads.
        k, v, group = k.repeat_interleave(group, dim=1), v.repeat_interleave(group, dim=1), 1
    if group > 1:  # a branch, since under torch.compile the comparison may be a symbol and no bool
        return scaled_dot_product_attention(q, k, v, mask, is_causal=causal, scale=scale, enable_gqa=True)
    return scaled_dot_product_attention(q, k, v, mask, is_causal=causal, scale=scale)
