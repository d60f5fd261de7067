"""Attention for many queries, after FlashAttention-2 (Dao, 2023), with Q's rotation fused in.

A program loads its tile of Q once, so rotating it there is nearly free. K is read by every query
tile, and so arrives rotated.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from kit.kernels.arguments import (
    PER_LENGTH,
    Options,
    attention_arguments,
    cdiv,
    empty_output,
    strides,
    table_arguments,
    tile_arguments,
)
from kit.kernels.launch import SETTINGS, choose_tiles, launch
from kit.kernels.rotary import launch_rope, load_rotated
from kit.kernels.tiling import (
    attend_tile,
    finish_softmax,
    load_rows,
    longest_first,
    plan_walk,
    sees,
    skip,
    start_from_sinks,
    start_softmax,
    store_rows,
    visible_keys,
)

# A rotated tile of Q stays in registers. Beyond this size, that makes the compiler wait for each
# wgmma in turn.
WIDEST_FUSED_HEAD = 128


@triton.jit(do_not_specialize=PER_LENGTH)
def prefill_kernel(
    q, k, v, out, lse, q_strides, k_strides, v_strides, out_strides, group, scale,
    cos, sin, table_stride, table_rows,
    spans, span_batch_stride, span_head_stride, q_len, k_len, window, prefix,
    CAUSAL: tl.constexpr, PAIRS: tl.constexpr, ADJACENT: tl.constexpr, SCORE_MOD: tl.constexpr,
    HEAD_DIM: tl.constexpr, BLOCK_D: tl.constexpr, BLOCK_Q: tl.constexpr, BLOCK_K: tl.constexpr,
    V_DIM: tl.constexpr, BLOCK_V: tl.constexpr, softcap, sinks, extra,
):  # fmt: skip
    """Grid: (query tiles, heads, batch)."""
    query_tile, head = longest_first(group)
    batch = tl.program_id(2)
    kv_head = head // group
    queries = query_tile * BLOCK_Q + tl.arange(0, BLOCK_Q)
    live = queries < q_len
    # A score_mod may look up a table, so its positions and keys never pass the last key.
    positions = tl.minimum(queries, q_len - 1) + (k_len - q_len)

    span_offset = batch.to(tl.int64) * span_batch_stride + head * span_head_stride
    bounds = visible_keys(queries, live, spans, span_offset, q_len, k_len, window, prefix, CAUSAL)
    prefix_end, begin, clear_begin, clear_end, end, key_stop = plan_walk(bounds, live, BLOCK_K)
    q_tile = load_rotated(
        q, q_strides, batch, head, queries, live, cos, sin, table_stride, table_rows,
        PAIRS, ADJACENT, False, HEAD_DIM, BLOCK_D,
    )  # fmt: skip
    weighted, peak, total = start_softmax(BLOCK_Q, BLOCK_V)
    if sinks is not None:
        peak, total = start_from_sinks(sinks, head, live)

    # Prefix and edge tiles come first, so that the masks' registers are free for the long loop.
    edges = prefix_end + (clear_begin - begin) + (end - clear_end)
    for step in range(edges):
        tile = skip(skip(step, prefix_end, begin), clear_begin, clear_end)
        keys = tile * BLOCK_K + tl.arange(0, BLOCK_K)
        k_tile = load_rows(k, k_strides, batch, kv_head, keys, keys < key_stop, HEAD_DIM, BLOCK_D)
        v_tile = load_rows(v, v_strides, batch, kv_head, keys, keys < key_stop, V_DIM, BLOCK_V)
        weighted, peak, total = attend_tile(
            weighted, peak, total, q_tile, k_tile, v_tile, scale, batch, head, positions,
            tl.minimum(keys, k_len - 1), sees(bounds, keys), SCORE_MOD,
            softcap=softcap, extra=extra,
        )  # fmt: skip

    # The counter is 64-bit, so the compiler steps the pointers on and does not compute them anew.
    every_key = tl.full([BLOCK_K], True, tl.int1)
    first_clear_key = clear_begin.to(tl.int64) * BLOCK_K
    clear_stop = clear_end.to(tl.int64) * BLOCK_K
    for start in range(first_clear_key, clear_stop, BLOCK_K):
        keys = start + tl.arange(0, BLOCK_K).to(tl.int64)
        k_tile = load_rows(k, k_strides, batch, kv_head, keys, every_key, HEAD_DIM, BLOCK_D)
        v_tile = load_rows(v, v_strides, batch, kv_head, keys, every_key, V_DIM, BLOCK_V)
        weighted, peak, total = attend_tile(
            weighted, peak, total, q_tile, k_tile, v_tile, scale, batch, head, positions,
            keys.to(tl.int32), None, SCORE_MOD, softcap=softcap, extra=extra,
        )  # fmt: skip

    out_tile, row_lse = finish_softmax(weighted, peak, total)
    store_rows(out, out_strides, batch, head, queries, live, out_tile, V_DIM, BLOCK_V)
    first_row = (batch.to(tl.int64) * tl.num_programs(1) + head) * q_len
    tl.store(lse + first_row + queries, row_lse, mask=live)


def launch_prefill(q: Tensor, k: Tensor, v: Tensor, options: Options) -> tuple[Tensor, Tensor]:
    """The output, and each query's base-2 log-sum-exp, fp32 [B, H, Tq]."""
    batch, heads, q_len, head_dim = q.shape
    cos, sin = options.cos, options.sin
    # An edited kernel always gets the tables, since the edit may be in its rotation.
    rotates_first = head_dim > WIDEST_FUSED_HEAD and not SETTINGS.get().edits.kernels
    if rotates_first and cos is not None and sin is not None:
        q = launch_rope(q, cos, sin, options.pairing, inverse=False)
        cos = sin = None

    tiles = choose_tiles("prefill", q, v)
    out = empty_output(q, v)
    lse = q.new_empty((batch, heads, q_len), dtype=torch.float32)
    launch(
        prefill_kernel, (cdiv(q_len, tiles.queries), heads, batch),
        q, k, v, out, lse, strides(q), strides(k), strides(v), strides(out), sinks=options.sinks,
        **attention_arguments(q, v, options),
        **table_arguments(cos, sin, options.pairing),
        **tile_arguments(tiles),
    )  # fmt: skip
    return out, lse
