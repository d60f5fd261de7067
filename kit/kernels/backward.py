"""The gradients of attention. Each is summed by the one program that stores it, so runs repeat exactly.

With weights P, recomputed from the saved log-sum-exp, and delta = rowsum(O * dO):

    dV = P^T dO      dS = P * (dO V^T - delta)      dQ = scale * dS K      dK = scale * dS^T Q

Q arrives rotated: every key tile reads it again, which is when fusing a rotation stops paying.
"""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from kit.kernels.arguments import PER_LENGTH, head_arguments, strides, tile_arguments
from kit.kernels.launch import choose_tiles, launch
from kit.kernels.tiling import FAR, LOG2_E, load_rows, plan_walk, sees, skip, store_rows, visible_keys


@triton.jit(do_not_specialize=PER_LENGTH)
def query_grad_kernel(
    q, k, v, out, d_out, d_q, lse, delta,
    q_strides, k_strides, v_strides, out_strides, d_out_strides, d_q_strides, group, scale,
    spans, span_batch_stride, span_head_stride, q_len, k_len, window, prefix, CAUSAL: tl.constexpr,
    HEAD_DIM: tl.constexpr, BLOCK_D: tl.constexpr, BLOCK_Q: tl.constexpr, BLOCK_K: tl.constexpr,
):  # fmt: skip
    """Grid: (query tiles, heads, batch), walking the keys as prefill did. Also stores delta."""
    queries = (tl.num_programs(0) - 1 - tl.program_id(0)) * BLOCK_Q + tl.arange(0, BLOCK_Q)
    head, batch = tl.program_id(1), tl.program_id(2)
    live = queries < q_len
    span_offset = batch.to(tl.int64) * span_batch_stride + head * span_head_stride
    bounds = visible_keys(queries, live, spans, span_offset, q_len, k_len, window, prefix, CAUSAL)
    prefix_end, begin, _, _, end, key_stop = plan_walk(bounds, live, BLOCK_K)

    q_tile = load_rows(q, q_strides, batch, head, queries, live, HEAD_DIM, BLOCK_D)
    out_tile = load_rows(out, out_strides, batch, head, queries, live, HEAD_DIM, BLOCK_D)
    d_out_tile = load_rows(d_out, d_out_strides, batch, head, queries, live, HEAD_DIM, BLOCK_D)
    rows = (batch.to(tl.int64) * tl.num_programs(1) + head) * q_len + queries
    row_lse = tl.load(lse + rows, mask=live, other=0.0)
    row_delta = tl.sum(out_tile.to(tl.float32) * d_out_tile.to(tl.float32), 1)
    tl.store(delta + rows, row_delta, mask=live)

    d_q_tile = tl.zeros([BLOCK_Q, BLOCK_D], tl.float32)
    for step in range(prefix_end + (end - begin)):
        keys = skip(step, prefix_end, begin) * BLOCK_K + tl.arange(0, BLOCK_K)
        k_tile = load_rows(k, k_strides, batch, head // group, keys, keys < key_stop, HEAD_DIM, BLOCK_D)
        v_tile = load_rows(v, v_strides, batch, head // group, keys, keys < key_stop, HEAD_DIM, BLOCK_D)
        scores = tl.dot(q_tile, tl.trans(k_tile), input_precision="ieee") * (scale * LOG2_E)
        weights = tl.exp2(tl.where(sees(bounds, keys), scores - row_lse[:, None], float("-inf")))
        d_weights = tl.dot(d_out_tile, tl.trans(v_tile), input_precision="ieee")
        d_scores = weights * (d_weights - row_delta[:, None])
        d_q_tile = tl.dot(d_scores.to(k_tile.dtype), k_tile, d_q_tile, input_precision="ieee")
    store_rows(d_q, d_q_strides, batch, head, queries, live, d_q_tile * scale, HEAD_DIM, BLOCK_D)


@triton.jit
def queries_that_see(key, key_stop, spans, span_offset, q_len, k_len, window, prefix, CAUSAL: tl.constexpr):
    """The first and one past the last query that sees any of keys [key, key_stop).

    Spans have no inverse, so this scans them: one cheap step for every 1,024 queries.
    """
    low, high = tl.full([], FAR, tl.int32), tl.full([], 0, tl.int32)
    for start in range(0, q_len, 1024):
        queries = start + tl.arange(0, 1024)
        first, stop, prefix_stop = visible_keys(
            queries, queries < q_len, spans, span_offset, q_len, k_len, window, prefix, CAUSAL
        )
        touches = (tl.maximum(first, key) < tl.minimum(stop, key_stop)) | (key < prefix_stop)
        low = tl.minimum(low, tl.min(tl.where(touches, queries, FAR)))
        high = tl.maximum(high, tl.max(tl.where(touches, queries + 1, 0)))
    return low, high


@triton.jit(do_not_specialize=PER_LENGTH)
def key_grad_kernel(
    q, k, v, d_out, d_k, d_v, lse, delta,
    q_strides, k_strides, v_strides, d_out_strides, d_k_strides, d_v_strides, group, scale,
    spans, span_batch_stride, span_head_stride, q_len, k_len, window, prefix, CAUSAL: tl.constexpr,
    HEAD_DIM: tl.constexpr, BLOCK_D: tl.constexpr, BLOCK_Q: tl.constexpr, BLOCK_K: tl.constexpr,
):  # fmt: skip
    """Grid: (key tiles, KV heads, batch). Tiles are [keys, queries], so that no result needs a transpose."""
    key, kv_head, batch = tl.program_id(0) * BLOCK_K, tl.program_id(1), tl.program_id(2)
    keys = key + tl.arange(0, BLOCK_K)
    k_tile = load_rows(k, k_strides, batch, kv_head, keys, keys < k_len, HEAD_DIM, BLOCK_D)
    v_tile = load_rows(v, v_strides, batch, kv_head, keys, keys < k_len, HEAD_DIM, BLOCK_D)
    d_k_tile = tl.zeros([BLOCK_K, BLOCK_D], tl.float32)
    d_v_tile = tl.zeros([BLOCK_K, BLOCK_D], tl.float32)

    for member in range(group):
        head = kv_head * group + member
        span_offset = batch.to(tl.int64) * span_batch_stride + head * span_head_stride
        first_row = (batch.to(tl.int64) * tl.num_programs(1) * group + head) * q_len
        low, high = queries_that_see(key, key + BLOCK_K, spans, span_offset, q_len, k_len, window, prefix, CAUSAL)
        for start in range(low, high, BLOCK_Q):
            queries = start + tl.arange(0, BLOCK_Q)
            live = queries < high
            bounds = visible_keys(queries, live, spans, span_offset, q_len, k_len, window, prefix, CAUSAL)
            q_tile = load_rows(q, q_strides, batch, head, queries, live, HEAD_DIM, BLOCK_D)
            d_out_tile = load_rows(d_out, d_out_strides, batch, head, queries, live, HEAD_DIM, BLOCK_D)
            row_lse = tl.load(lse + first_row + queries, mask=live, other=0.0)
            row_delta = tl.load(delta + first_row + queries, mask=live, other=0.0)

            visible = tl.trans(sees(bounds, keys))
            scores = tl.dot(k_tile, tl.trans(q_tile), input_precision="ieee") * (scale * LOG2_E)
            weights = tl.exp2(tl.where(visible, scores - row_lse[None, :], float("-inf")))
            d_v_tile = tl.dot(weights.to(q_tile.dtype), d_out_tile, d_v_tile, input_precision="ieee")
            d_weights = tl.dot(v_tile, tl.trans(d_out_tile), input_precision="ieee")
            d_scores = tl.where(visible, weights * (d_weights - row_delta[None, :]), 0.0)
            d_k_tile = tl.dot(d_scores.to(q_tile.dtype), q_tile, d_k_tile, input_precision="ieee")

    store_rows(d_k, d_k_strides, batch, kv_head, keys, keys < k_len, d_k_tile * scale, HEAD_DIM, BLOCK_D)
    store_rows(d_v, d_v_strides, batch, kv_head, keys, keys < k_len, d_v_tile, HEAD_DIM, BLOCK_D)


def launch_backward(
    q: Tensor, k: Tensor, v: Tensor, out: Tensor, lse: Tensor, d_out: Tensor, scale: float, mask: dict[str, Any]
) -> tuple[Tensor, Tensor, Tensor]:
    """Gradients for a rotated `q`, and for `k` and `v`."""
    batch, heads, q_len, _ = q.shape
    kv_heads, k_len = k.shape[1:3]
    d_q, d_k, d_v, delta = (torch.empty_like(x) for x in (q, k, v, lse))
    shared = {"group": heads // kv_heads, "scale": scale, **mask, **head_arguments(q)}

    tiles, tensors = choose_tiles("query_grad", q), (q, k, v, out, d_out, d_q)
    launch(
        query_grad_kernel, (triton.cdiv(q_len, tiles.queries), heads, batch),
        *tensors, lse, delta, *map(strides, tensors), **shared, **tile_arguments(tiles),
    )  # fmt: skip
    tiles, tensors = choose_tiles("key_grad", q), (q, k, v, d_out, d_k, d_v)
    launch(
        key_grad_kernel, (triton.cdiv(k_len, tiles.keys), kv_heads, batch),
        *tensors, lse, delta, *map(strides, tensors), **shared, **tile_arguments(tiles),
    )  # fmt: skip
    return d_q, d_k, d_v
