"""Attention for a few queries on a long cache, after Flash-Decoding (Dao et al., 2023).

The time goes into reading K and V. So the query heads of one KV head share a tile and read them once, and
the keys are split over programs to occupy the whole chip. A second kernel merges the splits.
"""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from kit.kernels.arguments import PER_LENGTH, head_arguments, strides, tile_arguments
from kit.kernels.launch import choose_tiles, launch, target_of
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


@triton.jit(do_not_specialize=(*PER_LENGTH, "splits"))
def decode_kernel(
    q, k, v, partial, partial_lse, q_strides, k_strides, v_strides, group, scale, splits,
    cos, sin, table_stride, table_rows,
    spans, span_batch_stride, span_head_stride, q_len, k_len, window, prefix,
    CAUSAL: tl.constexpr, PAIRS: tl.constexpr, ADJACENT: tl.constexpr, SCORE_MOD: tl.constexpr,
    HEAD_DIM: tl.constexpr, BLOCK_D: tl.constexpr, BLOCK_Q: tl.constexpr, BLOCK_K: tl.constexpr,
):  # fmt: skip
    """Grid: (row tiles * splits, KV heads, batch). A row is a (query, head in the group)."""
    split, kv_head, batch = tl.program_id(0) % splits, tl.program_id(1), tl.program_id(2)
    rows = tl.program_id(0) // splits * BLOCK_Q + tl.arange(0, BLOCK_Q)
    queries, heads = rows // group, kv_head * group + rows % group
    live = queries < q_len

    span_offset = batch.to(tl.int64) * span_batch_stride + heads * span_head_stride
    bounds = visible_keys(queries, live, spans, span_offset, q_len, k_len, window, prefix, CAUSAL)
    prefix_end, begin, _, _, end, key_stop = plan_walk(bounds, live, BLOCK_K)
    q_tile = load_rotated(
        q, q_strides, batch, heads, queries, live, cos, sin, table_stride, table_rows,
        PAIRS, ADJACENT, False, HEAD_DIM, BLOCK_D,
    )  # fmt: skip
    weighted, peak, total = start_softmax(BLOCK_Q, BLOCK_D)

    # The splits share the visible tiles, not the cache's length: a static cache may be mostly empty.
    steps = prefix_end + (end - begin)
    for step in range(steps * split // splits, steps * (split + 1) // splits):
        keys = skip(step, prefix_end, begin) * BLOCK_K + tl.arange(0, BLOCK_K)
        k_tile = load_rows(k, k_strides, batch, kv_head, keys, keys < key_stop, HEAD_DIM, BLOCK_D)
        v_tile = load_rows(v, v_strides, batch, kv_head, keys, keys < key_stop, HEAD_DIM, BLOCK_D)
        weighted, peak, total = attend_tile(
            weighted, peak, total, q_tile, k_tile, v_tile, scale,
            batch, heads[:, None], queries + (k_len - q_len), keys, sees(bounds, keys), SCORE_MOD,
        )  # fmt: skip

    out_tile, row_lse = finish_softmax(weighted, peak, total)
    slots = ((batch.to(tl.int64) * tl.num_programs(1) * group + heads) * q_len + queries) * splits + split
    tl.store(partial + slots[:, None] * BLOCK_D + tl.arange(0, BLOCK_D)[None, :], out_tile, mask=live[:, None])
    tl.store(partial_lse + slots, row_lse, mask=live)


@triton.jit(do_not_specialize=(*PER_LENGTH, "splits"))
def merge_kernel(
    partial, partial_lse, out, out_strides, heads, q_len, splits,
    HEAD_DIM: tl.constexpr, BLOCK_D: tl.constexpr, BLOCK_ROWS: tl.constexpr, MAX_SPLITS: tl.constexpr,
):  # fmt: skip
    """Grid: (tiles of (head, query) rows, batch). A softmax over the splits' log-sum-exps weighs their outputs."""
    rows, batch = tl.program_id(0) * BLOCK_ROWS + tl.arange(0, BLOCK_ROWS), tl.program_id(1)
    live = rows < heads * q_len
    split = tl.arange(0, MAX_SPLITS)[None, :]
    slots = (batch.to(tl.int64) * heads * q_len + rows)[:, None] * splits + split
    written = live[:, None] & (split < splits)

    lse = tl.load(partial_lse + slots, mask=written, other=float("-inf"))
    peak = tl.max(lse, 1)
    weights = tl.exp2(lse - tl.where(peak == float("-inf"), 0.0, peak)[:, None])
    offsets = slots[:, :, None] * BLOCK_D + tl.arange(0, BLOCK_D)[None, None, :]
    outputs = tl.load(partial + offsets, mask=written[:, :, None], other=0.0)
    merged, _ = finish_softmax(tl.sum(outputs * weights[:, :, None], 1), peak, tl.sum(weights, 1))
    store_rows(out, out_strides, batch, rows // q_len, rows % q_len, live, merged, HEAD_DIM, BLOCK_D)


def suits_decode(q: Tensor, k: Tensor) -> bool:
    """Whether the queries are too few to fill prefill's tiles: one token, or one packed tile of rows."""
    return q.shape[2] == 1 or q.shape[2] * (q.shape[1] // k.shape[1]) <= 16


def launch_decode(
    q: Tensor, k: Tensor, v: Tensor, scale: float, tables: dict[str, Any], mask: dict[str, Any], score_mod: Any
) -> Tensor:
    batch, heads, q_len, _ = q.shape
    kv_heads, k_len = k.shape[1:3]
    tiles, head = choose_tiles("decode", q), head_arguments(q)
    row_tiles = triton.cdiv(q_len * heads // kv_heads, tiles.queries)
    merge_rows, max_splits = (1, 64) if target_of(q) else (64, 4)
    splits = min(max_splits, triton.cdiv(k_len, tiles.keys))
    if q.is_cuda:  # two programs to a multiprocessor are enough to hide the latency of memory
        processors = torch.cuda.get_device_properties(q.device).multi_processor_count
        splits = min(splits, max(1, 2 * processors // (batch * kv_heads * row_tiles)))

    partial = q.new_empty((batch, heads, q_len, splits, head["BLOCK_D"]), dtype=torch.float32)
    partial_lse = partial.new_empty(partial.shape[:-1])
    out = torch.empty_like(q)
    launch(
        decode_kernel, (row_tiles * splits, kv_heads, batch),
        q, k, v, partial, partial_lse, strides(q), strides(k), strides(v), heads // kv_heads, scale, splits,
        **tables, **mask, **head, **tile_arguments(tiles), SCORE_MOD=score_mod,
    )  # fmt: skip
    launch(
        merge_kernel, (triton.cdiv(heads * q_len, merge_rows), batch),
        partial, partial_lse, out, strides(out), heads, q_len, splits,
        **head, BLOCK_ROWS=merge_rows, MAX_SPLITS=max_splits,
    )  # fmt: skip
    return out
