"""Groups of kernel arguments that several launchers pass in the same way.

Triton compiles a variant for each integer that is or is not a multiple of 16. So whatever follows the
length goes in an argument named in `PER_LENGTH`, which the kernels tell Triton to leave alone.
"""

from typing import Any

import torch
from torch import Tensor

from kit.kernels.tile_sizes import Tiles

PER_LENGTH = ("q_len", "k_len", "window", "prefix", "table_rows", "span_batch_stride", "span_head_stride")


def strides(x: Tensor) -> tuple[int, ...]:
    """The strides of `x`, with 0 for an axis of size 1 so that it broadcasts."""
    return tuple(0 if size == 1 else stride for size, stride in zip(x.shape, x.stride(), strict=True))


def head_arguments(x: Tensor) -> dict[str, int]:
    head_dim = x.shape[-1]
    return {"HEAD_DIM": head_dim, "BLOCK_D": max(16, 1 << (head_dim - 1).bit_length())}


def tile_arguments(tiles: Tiles) -> dict[str, int]:
    return {"BLOCK_Q": tiles.queries, "BLOCK_K": tiles.keys, "num_warps": tiles.warps, "num_stages": tiles.stages}


def table_arguments(cos: Tensor | None, sin: Tensor | None, pairing: str) -> dict[str, Any]:
    """The tables as rows of equal stride: token t of batch row b is row b * table_rows + t."""
    if cos is None or sin is None:
        return {"cos": None, "sin": None, "table_stride": 0, "table_rows": 0, "PAIRS": 0, "ADJACENT": False}
    batch, tokens, pairs = cos.shape
    cos, sin = cos.reshape(-1, pairs), sin.reshape(-1, pairs)
    if cos.stride() != sin.stride() or cos.stride(1) != 1:
        cos, sin = cos.contiguous(), sin.contiguous()
    return {
        "cos": cos,
        "sin": sin,
        "table_stride": cos.stride(0),
        "table_rows": tokens if batch > 1 else 0,
        "PAIRS": pairs,
        "ADJACENT": pairing == "adjacent",
    }


def mask_arguments(
    q: Tensor, k: Tensor, spans: Tensor | None, causal: bool, window: int | None, prefix: int
) -> dict[str, Any]:
    """What `visible_keys` needs. An argument that is None compiles away."""
    if spans is not None:
        if spans.dtype != torch.int32:
            spans = spans.clamp(0, k.shape[2]).int()
        spans = spans.contiguous()
    batch_stride, head_stride = (0, 0) if spans is None else strides(spans)[:2]
    return {
        "spans": spans,
        "span_batch_stride": batch_stride,
        "span_head_stride": head_stride,
        "q_len": q.shape[2],
        "k_len": k.shape[2],
        "window": window,
        "prefix": prefix or None,
        "CAUSAL": causal,
    }
