"""Attention for a few queries on a long cache, after Flash-Decoding (Dao et al., 2023).

The time goes into reading K and V. So the query heads of one KV head share a tile and read them
once, and the keys are split over programs to occupy the whole GPU. A second kernel merges the
splits.
"""

from dataclasses import replace
from functools import cache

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
    padded,
    strides,
    table_arguments,
    tile_arguments,
)
from kit.kernels.launch import SETTINGS, choose_tiles, launch, multiprocessors, target_of
from kit.kernels.rotary import load_rotated
from kit.kernels.tile_sizes import Tiles
from kit.kernels.tiling import (
    attend_tile,
    finish_softmax,
    load_rows,
    plan_walk,
    sees,
    skip,
    start_from_sinks,
    start_softmax,
    store_rows,
    visible_keys,
)

PROGRAMS_PER_MULTIPROCESSOR = 2  # enough to hide the latency of memory
H100_MULTIPROCESSORS = 132  # assumed where there is no GPU


@triton.jit(do_not_specialize=(*PER_LENGTH, "splits"))
def decode_kernel(
    q, k, v, partial, partial_lse, q_strides, k_strides, v_strides, group, scale, splits,
    cos, sin, table_stride, table_rows,
    spans, span_batch_stride, span_head_stride, q_len, k_len, window, prefix,
    CAUSAL: tl.constexpr, PAIRS: tl.constexpr, ADJACENT: tl.constexpr, SCORE_MOD: tl.constexpr,
    HEAD_DIM: tl.constexpr, BLOCK_D: tl.constexpr, BLOCK_Q: tl.constexpr, BLOCK_K: tl.constexpr,
    V_DIM: tl.constexpr, BLOCK_V: tl.constexpr, softcap, sinks, extra, out, out_strides,
):  # fmt: skip
    """Grid: (row tiles * splits, KV heads, batch). A row is a (query, head in the group)."""
    split = tl.program_id(0) % splits
    kv_head = tl.program_id(1)
    batch = tl.program_id(2)
    rows = tl.program_id(0) // splits * BLOCK_Q + tl.arange(0, BLOCK_Q)
    queries = rows // group
    heads = kv_head * group + rows % group
    live = queries < q_len
    positions = tl.minimum(queries, q_len - 1) + (k_len - q_len)

    span_offset = batch.to(tl.int64) * span_batch_stride + heads * span_head_stride
    bounds = visible_keys(queries, live, spans, span_offset, q_len, k_len, window, prefix, CAUSAL)
    prefix_end, begin, _, _, end, key_stop = plan_walk(bounds, live, BLOCK_K)
    q_tile = load_rotated(
        q, q_strides, batch, heads, queries, live, cos, sin, table_stride, table_rows,
        PAIRS, ADJACENT, False, HEAD_DIM, BLOCK_D,
    )  # fmt: skip
    weighted, peak, total = start_softmax(BLOCK_Q, BLOCK_V)
    if sinks is not None:  # only the first split counts them
        peak, total = start_from_sinks(sinks, heads, live & (split == 0))

    # The splits share out the visible tiles only, since a static cache may be mostly empty.
    steps = prefix_end + (end - begin)
    for step in range(steps * split // splits, steps * (split + 1) // splits):
        keys = skip(step, prefix_end, begin) * BLOCK_K + tl.arange(0, BLOCK_K)
        k_tile = load_rows(k, k_strides, batch, kv_head, keys, keys < key_stop, HEAD_DIM, BLOCK_D)
        v_tile = load_rows(v, v_strides, batch, kv_head, keys, keys < key_stop, V_DIM, BLOCK_V)
        weighted, peak, total = attend_tile(
            weighted, peak, total, q_tile, k_tile, v_tile, scale, batch, heads[:, None], positions,
            tl.minimum(keys, k_len - 1), sees(bounds, keys), SCORE_MOD,
            softcap=softcap, extra=extra,
        )  # fmt: skip

    # `partial` is [B, H, Tq, splits, BLOCK_V], and `partial_lse` is [B, H, Tq, splits].
    out_tile, row_lse = finish_softmax(weighted, peak, total)
    batch_heads = batch.to(tl.int64) * tl.num_programs(1) * group + heads
    slots = (batch_heads * q_len + queries) * splits + split
    pointers = partial + slots[:, None] * BLOCK_V + tl.arange(0, BLOCK_V)[None, :]
    tl.store(pointers, out_tile, mask=live[:, None])
    tl.store(partial_lse + slots, row_lse, mask=live)
    if out is not None:  # there is one split, so nothing is left to merge
        store_rows(out, out_strides, batch, heads, queries, live, out_tile, V_DIM, BLOCK_V)


@triton.jit(do_not_specialize=(*PER_LENGTH, "splits"))
def merge_kernel(
    partial, partial_lse, out, out_strides, heads, q_len, splits,
    HEAD_DIM: tl.constexpr, BLOCK_D: tl.constexpr, BLOCK_ROWS: tl.constexpr,
    MAX_SPLITS: tl.constexpr, lse,
):  # fmt: skip
    """Grid: (row tiles, batch). A row is a (head, query).

    A softmax over the splits' log-sum-exps weighs their outputs.
    """
    rows = tl.program_id(0) * BLOCK_ROWS + tl.arange(0, BLOCK_ROWS)
    batch = tl.program_id(1)
    live = rows < heads * q_len
    split = tl.arange(0, MAX_SPLITS)[None, :]
    slots = (batch.to(tl.int64) * heads * q_len + rows)[:, None] * splits + split
    written = live[:, None] & (split < splits)

    split_lse = tl.load(partial_lse + slots, mask=written, other=float("-inf"))
    peak = tl.max(split_lse, 1)
    shift = tl.where(peak == float("-inf"), 0.0, peak)  # no split saw a key: avoid inf - inf
    weights = tl.exp2(split_lse - shift[:, None])
    offsets = slots[:, :, None] * BLOCK_D + tl.arange(0, BLOCK_D)[None, None, :]
    outputs = tl.load(partial + offsets, mask=written[:, :, None], other=0.0)
    weighted = tl.sum(outputs * weights[:, :, None], 1)
    merged, row_lse = finish_softmax(weighted, peak, tl.sum(weights, 1))

    head = rows // q_len
    queries = rows % q_len
    store_rows(out, out_strides, batch, head, queries, live, merged, HEAD_DIM, BLOCK_D)
    if lse is not None:
        tl.store(lse + batch.to(tl.int64) * heads * q_len + rows, row_lse, mask=live)


def launch_decode(
    q: Tensor, k: Tensor, v: Tensor, options: Options
) -> tuple[Tensor, Tensor | None]:
    """The output, and if `options` ask for it each query's base-2 log-sum-exp, fp32 [B, H, Tq]."""
    batch, heads, q_len, _ = q.shape
    _, kv_heads, k_len, v_dim = v.shape
    rows = q_len * heads // kv_heads
    tiles = _tiles_for(q, v, rows)
    row_tiles = cdiv(rows, tiles.queries)
    # The merge kernel's tile is [rows, splits]. The interpreter pays for each program.
    merge_rows, max_splits = (1, 64) if target_of(q) else (64, 4)
    wanted_splits = _splits_to_fill(q, programs=batch * kv_heads * row_tiles)
    splits = min(wanted_splits, max_splits, cdiv(k_len, tiles.keys))
    # A large batch needs no splits, and so no merge. A short cache still merges, or it would
    # compile another variant.
    direct = wanted_splits == 1 and not SETTINGS.get().edits.kernels

    block_v = padded(v_dim)
    partial = q.new_empty(batch, heads, q_len, splits, block_v, dtype=torch.float32)
    partial_lse = partial.new_empty(batch, heads, q_len, splits)
    out = empty_output(q, v)
    out_strides = strides(out)
    launch(
        decode_kernel, (row_tiles * splits, kv_heads, batch),
        q, k, v, partial, partial_lse, strides(q), strides(k), strides(v),
        splits=splits, sinks=options.sinks,
        out=out if direct else None, out_strides=out_strides if direct else None,
        **attention_arguments(q, v, options),
        **table_arguments(options.cos, options.sin, options.pairing),
        **tile_arguments(tiles),
    )  # fmt: skip
    if direct:
        lse = partial_lse[..., 0] if options.return_lse else None
        return out, lse

    lse = partial.new_empty((batch, heads, q_len)) if options.return_lse else None
    launch(
        merge_kernel, (cdiv(heads * q_len, merge_rows), batch),
        partial, partial_lse, out, out_strides, heads, q_len, splits,
        HEAD_DIM=v_dim, BLOCK_D=block_v, BLOCK_ROWS=merge_rows, MAX_SPLITS=max_splits, lse=lse,
    )  # fmt: skip
    return out, lse


def _splits_to_fill(q: Tensor, programs: int) -> int:
    """Into how many splits to cut each of so many `programs`, so that they fill the GPU."""
    count = multiprocessors(q.device) if q.is_cuda else H100_MULTIPROCESSORS
    return max(1, PROGRAMS_PER_MULTIPROCESSOR * count // programs)


def _tiles_for(q: Tensor, v: Tensor, rows: int) -> Tiles:
    """The table gives the most rows that a tile holds, so fewer `rows` get a smaller one."""
    tiles = choose_tiles("decode", q, v)
    if SETTINGS.get().tiles is None and padded(rows) < tiles.queries:
        return _with_queries(tiles, padded(rows))
    return tiles


@cache
def _with_queries(tiles: Tiles, queries: int) -> Tiles:
    return replace(tiles, queries=queries)
