"""Attention for many queries, after FlashAttention-2 (Dao, 2023), with the rotation of Q fused in.

A program loads its tile of Q once, so rotating it there is nearly free. K is read by every query tile,
and so arrives rotated.
"""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from kit.kernels.arguments import PER_LENGTH, head_arguments, strides, tile_arguments
from kit.kernels.launch import choose_tiles, launch
from kit.kernels.rotary import load_rotated
from kit.kernels.tiling import (
    attend_tile,
    finish_softmax,
    load_rows,
    plan_walk,
    sees,
    skip,
    start_softmax,
    store_rows,
    visible_keys,
)


@triton.jit(do_not_specialize=PER_LENGTH)
def prefill_kernel(
    q, k, v, out, lse, q_strides, k_strides, v_strides, out_strides, group, scale,
    cos, sin, table_stride, table_rows,
    spans, span_batch_stride, span_head_stride, q_len, k_len, window, prefix,
    CAUSAL: tl.constexpr, PAIRS: tl.constexpr, ADJACENT: tl.constexpr, SCORE_MOD: tl.constexpr,
    HEAD_DIM: tl.constexpr, BLOCK_D: tl.constexpr, BLOCK_Q: tl.constexpr, BLOCK_K: tl.constexpr,
):  # fmt: skip
    """Grid: (query tiles, heads, batch). The last queries see the most keys, so their tiles start first."""
    queries = (tl.num_programs(0) - 1 - tl.program_id(0)) * BLOCK_Q + tl.arange(0, BLOCK_Q)
    head, batch = tl.program_id(1), tl.program_id(2)
    kv_head = head // group
    live = queries < q_len
    positions = queries + (k_len - q_len)

    span_offset = batch.to(tl.int64) * span_batch_stride + head * span_head_stride
    bounds = visible_keys(queries, live, spans, span_offset, q_len, k_len, window, prefix, CAUSAL)
    prefix_end, begin, clear_begin, clear_end, end, key_stop = plan_walk(bounds, live, BLOCK_K)
    q_tile = load_rotated(
        q, q_strides, batch, head, queries, live, cos, sin, table_stride, table_rows,
        PAIRS, ADJACENT, False, HEAD_DIM, BLOCK_D,
    )  # fmt: skip
    weighted, peak, total = start_softmax(BLOCK_Q, BLOCK_D)

    # Prefix and edge tiles come first, so that the masks' registers are free for the long loop.
    for step in range(prefix_end + (clear_begin - begin) + (end - clear_end)):
        keys = skip(skip(step, prefix_end, begin), clear_begin, clear_end) * BLOCK_K + tl.arange(0, BLOCK_K)
        k_tile = load_rows(k, k_strides, batch, kv_head, keys, keys < key_stop, HEAD_DIM, BLOCK_D)
        v_tile = load_rows(v, v_strides, batch, kv_head, keys, keys < key_stop, HEAD_DIM, BLOCK_D)
        weighted, peak, total = attend_tile(
            weighted, peak, total, q_tile, k_tile, v_tile, scale, batch, head, positions, keys,
            sees(bounds, keys), SCORE_MOD,
        )  # fmt: skip

    every_key = tl.full([BLOCK_K], True, tl.int1)
    for tile in range(clear_begin, clear_end):
        keys = tile * BLOCK_K + tl.arange(0, BLOCK_K)
        k_tile = load_rows(k, k_strides, batch, kv_head, keys, every_key, HEAD_DIM, BLOCK_D)
        v_tile = load_rows(v, v_strides, batch, kv_head, keys, every_key, HEAD_DIM, BLOCK_D)
        weighted, peak, total = attend_tile(
            weighted, peak, total, q_tile, k_tile, v_tile, scale, batch, head, positions, keys, None, SCORE_MOD
        )  # fmt: skip

    out_tile, row_lse = finish_softmax(weighted, peak, total)
    store_rows(out, out_strides, batch, head, queries, live, out_tile, HEAD_DIM, BLOCK_D)
    tl.store(lse + (batch.to(tl.int64) * tl.num_programs(1) + head) * q_len + queries, row_lse, mask=live)


def launch_prefill(
    q: Tensor, k: Tensor, v: Tensor, scale: float, tables: dict[str, Any], mask: dict[str, Any], score_mod: Any
) -> tuple[Tensor, Tensor]:
    """The output, and for the backward pass each query's base-2 log-sum-exp, fp32 [B, H, Tq]."""
    batch, heads, q_len, _ = q.shape
    tiles = choose_tiles("prefill", q)
    out = torch.empty_like(q)
    lse = q.new_empty((batch, heads, q_len), dtype=torch.float32)
    launch(
        prefill_kernel, (triton.cdiv(q_len, tiles.queries), heads, batch),
        q, k, v, out, lse, strides(q), strides(k), strides(v), strides(out), heads // k.shape[1], scale,
        **tables, **mask, **head_arguments(q), **tile_arguments(tiles), SCORE_MOD=score_mod,
    )  # fmt: skip
    return out, lse
