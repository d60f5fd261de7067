"""The gradients of attention. One program sums and stores each, so runs repeat exactly.

With weights P, recomputed from the saved log-sum-exp, and delta = rowsum(O * dO) - d_lse:

    dV = P^T dO      dS = P * (dO V^T - delta)      dQ = scale * dS K      dK = scale * dS^T Q

A soft cap or a score_mod multiplies dS by its slope. Q arrives rotated, because every key tile
reads it again and would repeat a fused rotation.
"""

import math

import torch
import triton
import triton.language as tl
from torch import Tensor

from kit.kernels.arguments import (
    PER_LENGTH,
    Options,
    attention_arguments,
    cdiv,
    strides,
    tile_arguments,
)
from kit.kernels.launch import SETTINGS, choose_tiles, launch, target_of
from kit.kernels.tile_sizes import Tiles, key_grad_under_an_edit
from kit.kernels.tiling import (
    FAR,
    LOG2_E,
    call_modifier,
    load_rows,
    longest_first,
    plan_walk,
    sees,
    skip,
    store_rows,
    tanh,
    visible_keys,
)


@triton.jit
def recompute_weights(
    scores, lse, scale, batch, head, positions, keys, visible,
    SCORE_MOD: tl.constexpr, SCORE_MOD_GRAD: tl.constexpr, softcap, extra,
):  # fmt: skip
    """A tile of P from its unscaled `scores`, and d(final score) / d(scaled score).

    The tile may lie either way round: `lse`, `positions` and `keys` arrive ready to broadcast.
    """
    slope = 1.0
    if softcap is not None:
        scores = tanh(scores * (scale / softcap))
        scale = softcap
        slope = 1 - scores * scores
    if SCORE_MOD is not None:
        slope *= call_modifier(SCORE_MOD_GRAD, scores * scale, batch, head, positions, keys, extra)
        scores = call_modifier(SCORE_MOD, scores * scale, batch, head, positions, keys, extra)
        scale = 1.0
        # A modifier may hide a key with -inf. Its slope there may be anything, unless it is one
        # number for the whole tile.
        if len(slope.shape) > 0:
            slope = tl.where(scores == float("-inf"), 0.0, slope)
    exponents = scores * (scale * LOG2_E) - lse
    if visible is not None:
        exponents = tl.where(visible, exponents, float("-inf"))
        if SCORE_MOD is not None:
            slope = tl.where(visible, slope, 0.0)
    return tl.exp2(exponents), slope


@triton.jit(do_not_specialize=PER_LENGTH)
def query_grad_kernel(
    q, k, v, out, d_out, d_q, lse, delta,
    q_strides, k_strides, v_strides, out_strides, d_out_strides, d_q_strides, group, scale,
    spans, span_batch_stride, span_head_stride, q_len, k_len, window, prefix, CAUSAL: tl.constexpr,
    HEAD_DIM: tl.constexpr, BLOCK_D: tl.constexpr, BLOCK_Q: tl.constexpr, BLOCK_K: tl.constexpr,
    V_DIM: tl.constexpr, BLOCK_V: tl.constexpr, SCORE_MOD: tl.constexpr,
    SCORE_MOD_GRAD: tl.constexpr, softcap, extra, d_lse,
):  # fmt: skip
    """Grid: (query tiles, heads, batch), walking the keys as prefill did. Also stores delta."""
    query_tile, head = longest_first(group)
    batch = tl.program_id(2)
    kv_head = head // group
    queries = query_tile * BLOCK_Q + tl.arange(0, BLOCK_Q)
    live = queries < q_len
    positions = tl.minimum(queries, q_len - 1) + (k_len - q_len)
    span_offset = batch.to(tl.int64) * span_batch_stride + head * span_head_stride
    bounds = visible_keys(queries, live, spans, span_offset, q_len, k_len, window, prefix, CAUSAL)
    prefix_end, begin, clear_begin, clear_end, end, key_stop = plan_walk(bounds, live, BLOCK_K)

    q_tile = load_rows(q, q_strides, batch, head, queries, live, HEAD_DIM, BLOCK_D)
    out_tile = load_rows(out, out_strides, batch, head, queries, live, V_DIM, BLOCK_V)
    d_out_tile = load_rows(d_out, d_out_strides, batch, head, queries, live, V_DIM, BLOCK_V)
    rows = (batch.to(tl.int64) * tl.num_programs(1) + head) * q_len + queries
    row_lse = tl.load(lse + rows, mask=live, other=0.0)
    row_delta = tl.sum(out_tile.to(tl.float32) * d_out_tile.to(tl.float32), 1)
    if d_lse is not None:
        row_delta -= tl.load(d_lse + rows, mask=live, other=0.0)
    tl.store(delta + rows, row_delta, mask=live)

    d_q_tile = tl.zeros([BLOCK_Q, BLOCK_D], tl.float32)
    edges = prefix_end + (clear_begin - begin) + (end - clear_end)
    # This unrolls into two loops: over the tiles that need a mask, and then over the clear ones.
    for CLEAR in tl.static_range(2):
        for step in range(clear_end - clear_begin if CLEAR else edges):
            edge_tile = skip(skip(step, prefix_end, begin), clear_begin, clear_end)
            tile = clear_begin + step if CLEAR else edge_tile
            keys = tile * BLOCK_K + tl.arange(0, BLOCK_K)
            loaded = tl.full([BLOCK_K], True, tl.int1) if CLEAR else keys < key_stop
            k_tile = load_rows(k, k_strides, batch, kv_head, keys, loaded, HEAD_DIM, BLOCK_D)
            v_tile = load_rows(v, v_strides, batch, kv_head, keys, loaded, V_DIM, BLOCK_V)

            kv_idx = keys if CLEAR else tl.minimum(keys, k_len - 1)
            scores = tl.dot(q_tile, tl.trans(k_tile), input_precision="ieee")
            weights, slope = recompute_weights(
                scores, row_lse[:, None], scale,
                batch, head, positions[:, None], kv_idx[None, :],
                None if CLEAR else sees(bounds, keys),
                SCORE_MOD, SCORE_MOD_GRAD, softcap, extra,
            )  # fmt: skip
            d_weights = tl.dot(d_out_tile, tl.trans(v_tile), input_precision="ieee")
            d_scores = weights * (d_weights - row_delta[:, None]) * slope
            d_q_tile = tl.dot(d_scores.to(k_tile.dtype), k_tile, d_q_tile, input_precision="ieee")
    store_rows(d_q, d_q_strides, batch, head, queries, live, d_q_tile * scale, HEAD_DIM, BLOCK_D)


@triton.jit
def queries_that_see(
    key, key_stop, spans, span_offset, q_len, k_len, window, prefix, CAUSAL: tl.constexpr
):
    """The first and one past the last query that sees any of keys [key, key_stop).

    Spans have no inverse, so this scans them: one cheap step for every 1,024 queries.
    """
    low = tl.full([], FAR, tl.int32)
    high = tl.full([], 0, tl.int32)
    for start in range(0, q_len, 1024):
        queries = start + tl.arange(0, 1024)
        first, stop, prefix_stop = visible_keys(
            queries, queries < q_len, spans, span_offset, q_len, k_len, window, prefix, CAUSAL
        )
        touches = (tl.maximum(first, key) < tl.minimum(stop, key_stop)) | (key < prefix_stop)
        low = tl.minimum(low, tl.min(tl.where(touches, queries, FAR)))
        high = tl.maximum(high, tl.max(tl.where(touches, queries + 1, 0)))
    return low, high


@triton.jit
def queries_that_see_all(
    low, high, key, key_stop, spans, span_offset, q_len, k_len, window, prefix, CAUSAL: tl.constexpr
):
    """The range of queries in [low, high) that see all of keys [key, key_stop).

    It is empty if such queries form no range.
    """
    clear_low, clear_high = high, low
    count = tl.zeros_like(low)
    for start in range(low, high, 1024):
        queries = start + tl.arange(0, 1024)
        first, stop, _ = visible_keys(
            queries, queries < high, spans, span_offset, q_len, k_len, window, prefix, CAUSAL
        )
        clear = (first <= key) & (key_stop <= stop) & (queries < high)
        clear_low = tl.minimum(clear_low, tl.min(tl.where(clear, queries, FAR)))
        clear_high = tl.maximum(clear_high, tl.max(tl.where(clear, queries + 1, 0)))
        count += tl.sum(clear.to(tl.int32))
    is_range = count == clear_high - clear_low
    return clear_low, tl.where(is_range, clear_high, clear_low)


@triton.jit(do_not_specialize=PER_LENGTH)
def key_grad_kernel(
    q, k, v, d_out, d_k, d_v, lse, delta,
    q_strides, k_strides, v_strides, d_out_strides, d_k_strides, d_v_strides, group, scale,
    spans, span_batch_stride, span_head_stride, q_len, k_len, window, prefix, CAUSAL: tl.constexpr,
    HEAD_DIM: tl.constexpr, BLOCK_D: tl.constexpr, BLOCK_Q: tl.constexpr, BLOCK_K: tl.constexpr,
    V_DIM: tl.constexpr, BLOCK_V: tl.constexpr, SCORE_MOD: tl.constexpr,
    SCORE_MOD_GRAD: tl.constexpr, softcap, extra,
):  # fmt: skip
    """Grid: (key tiles, KV heads, batch).

    Scores are [keys, queries] here, so that no result needs a transpose.
    """
    # The first keys are seen by the most queries, so their tiles start first, for every head.
    rank = tl.program_id(1) * tl.num_programs(0) + tl.program_id(0)
    key = rank // tl.num_programs(1) * BLOCK_K
    kv_head = rank % tl.num_programs(1)
    batch = tl.program_id(2)
    keys = key + tl.arange(0, BLOCK_K)
    exists = keys < k_len
    k_tile = load_rows(k, k_strides, batch, kv_head, keys, exists, HEAD_DIM, BLOCK_D)
    v_tile = load_rows(v, v_strides, batch, kv_head, keys, exists, V_DIM, BLOCK_V)
    d_k_tile = tl.zeros([BLOCK_K, BLOCK_D], tl.float32)
    d_v_tile = tl.zeros([BLOCK_K, BLOCK_V], tl.float32)

    for head in range(kv_head * group, (kv_head + 1) * group):
        span_offset = batch.to(tl.int64) * span_batch_stride + head * span_head_stride
        first_row = (batch.to(tl.int64) * tl.num_programs(1) * group + head) * q_len
        low, high = queries_that_see(
            key, key + BLOCK_K, spans, span_offset, q_len, k_len, window, prefix, CAUSAL
        )
        clear_low, clear_high = queries_that_see_all(
            low, high, key, key + BLOCK_K, spans, span_offset, q_len, k_len, window, prefix, CAUSAL
        )
        # Tiles of queries are counted from `low`.
        tiles = tl.cdiv(tl.maximum(high - low, 0), BLOCK_Q)
        clear_begin = tl.cdiv(clear_low - low, BLOCK_Q)
        clear_tiles = tl.maximum((clear_high - low) // BLOCK_Q - clear_begin, 0)

        # This unrolls into two loops: over the tiles that need a mask, and then the clear ones.
        for CLEAR in tl.static_range(2):
            for step in range(clear_tiles if CLEAR else tiles - clear_tiles):
                edge_tile = skip(step, clear_begin, clear_begin + clear_tiles)
                tile = clear_begin + step if CLEAR else edge_tile
                queries = low + tile * BLOCK_Q + tl.arange(0, BLOCK_Q)
                live = tl.full([BLOCK_Q], True, tl.int1) if CLEAR else queries < high
                bounds = visible_keys(
                    queries, live, spans, span_offset, q_len, k_len, window, prefix, CAUSAL
                )
                q_tile = load_rows(q, q_strides, batch, head, queries, live, HEAD_DIM, BLOCK_D)
                d_out_tile = load_rows(
                    d_out, d_out_strides, batch, head, queries, live, V_DIM, BLOCK_V
                )
                row_lse = tl.load(lse + first_row + queries, mask=live, other=0.0)
                row_delta = tl.load(delta + first_row + queries, mask=live, other=0.0)

                positions = (queries if CLEAR else tl.minimum(queries, q_len - 1)) + (k_len - q_len)
                scores = tl.dot(k_tile, tl.trans(q_tile), input_precision="ieee")
                weights, slope = recompute_weights(
                    scores, row_lse[None, :], scale,
                    batch, head, positions[None, :], tl.minimum(keys, k_len - 1)[:, None],
                    None if CLEAR else tl.trans(sees(bounds, keys)),
                    SCORE_MOD, SCORE_MOD_GRAD, softcap, extra,
                )  # fmt: skip
                narrow_weights = weights.to(q_tile.dtype)
                d_v_tile = tl.dot(narrow_weights, d_out_tile, d_v_tile, input_precision="ieee")

                d_weights = tl.dot(v_tile, tl.trans(d_out_tile), input_precision="ieee")
                d_scores = weights * (d_weights - row_delta[None, :]) * slope
                if not CLEAR:  # a masked key, such as an unused slot of a cache, may hold NaN
                    d_scores = tl.where(tl.trans(sees(bounds, keys)), d_scores, 0.0)
                narrow_d_scores = d_scores.to(q_tile.dtype)
                d_k_tile = tl.dot(narrow_d_scores, q_tile, d_k_tile, input_precision="ieee")

    store_rows(d_k, d_k_strides, batch, kv_head, keys, exists, d_k_tile * scale, HEAD_DIM, BLOCK_D)
    store_rows(d_v, d_v_strides, batch, kv_head, keys, exists, d_v_tile, V_DIM, BLOCK_V)


def launch_backward(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    out: Tensor,
    lse: Tensor,
    d_out: Tensor,
    d_lse: Tensor | None,
    options: Options,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """The gradients of a rotated `q`, of `k` and of `v`, and delta. `lse` is in base 2."""
    batch, heads, q_len, _ = q.shape
    kv_heads, k_len = k.shape[1:3]
    d_q, d_k, d_v, delta = (torch.empty_like(x) for x in (q, k, v, lse))
    shared = attention_arguments(q, v, options) | {"SCORE_MOD_GRAD": options.score_mod_grad}
    if options.score_mod is not None:  # it may hide all of a query's keys: avoid inf - inf
        lse = lse.masked_fill(lse.isneginf(), 0)
    if d_lse is not None:
        d_lse = (d_lse / math.log(2)).contiguous()

    tiles = choose_tiles("query_grad", q, v)
    tensors = (q, k, v, out, d_out, d_q)
    launch(
        query_grad_kernel, (cdiv(q_len, tiles.queries), heads, batch),
        *tensors, lse, delta, *map(strides, tensors), d_lse=d_lse,
        **shared, **tile_arguments(tiles),
    )  # fmt: skip

    tiles = _key_grad_tiles(q, v, options)
    tensors = (q, k, v, d_out, d_k, d_v)
    launch(
        key_grad_kernel, (cdiv(k_len, tiles.keys), kv_heads, batch),
        *tensors, lse, delta, *map(strides, tensors),
        **shared, **tile_arguments(tiles),
    )  # fmt: skip
    return d_q, d_k, d_v, delta


def _key_grad_tiles(q: Tensor, v: Tensor, options: Options) -> Tiles:
    """A translated edit says how much it does to each score, and may get tiles of its own."""
    tiles = choose_tiles("key_grad", q, v)
    steps = getattr(getattr(options.score_mod, "fn", None), "steps_per_score", None)
    if steps is None or SETTINGS.get().tiles is not None:
        return tiles
    head_dim = max(q.shape[3], v.shape[3])
    return key_grad_under_an_edit(target_of(q), head_dim, q.itemsize, steps) or tiles
