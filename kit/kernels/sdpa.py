"""The PyTorch backend of attention: SDPA, with masks built for one band of queries at a time."""

from functools import partial

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention
from torch.utils.checkpoint import checkpoint

from kit.kernels.reference import visible

BAND = 512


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
    return scaled_dot_product_attention(q, k, v, mask, is_causal=causal, scale=scale, enable_gqa=group > 1)
