"""Device functions that the kernels share: rows, masks, the walk over keys, and online softmax.

Every mask reduces to three integers for each query. It sees the keys in [first, stop), and those in
[0, prefix_stop).
"""

import triton
import triton.language as tl

LOG2_E = tl.constexpr(1.4426950408889634)
FAR = tl.constexpr(2**30)  # past any token


@triton.jit
def row_pointers(x, strides, batch, head, tokens):
    """Where the rows x[batch, head, tokens] start. A long cache passes 2^31 elements."""
    start = x + batch.to(tl.int64) * strides[0] + head.to(tl.int64) * strides[1]
    return start + tokens.to(tl.int64) * strides[2]


@triton.jit
def load_rows(x, strides, batch, head, tokens, live, HEAD_DIM: tl.constexpr, BLOCK_D: tl.constexpr):
    """x[batch, head, tokens] as [tokens, BLOCK_D]: zero past the head size and where not `live`."""
    dims = tl.arange(0, BLOCK_D)[None, :]
    rows = row_pointers(x, strides, batch, head, tokens)[:, None]
    pointers = rows + dims.to(tl.int64) * strides[3]
    return tl.load(pointers, mask=live[:, None] & (dims < HEAD_DIM), other=0.0)


@triton.jit
def store_rows(
    x, strides, batch, head, tokens, live, tile, HEAD_DIM: tl.constexpr, BLOCK_D: tl.constexpr
):
    """Write the `live` rows of `tile` [tokens, BLOCK_D] to x[batch, head, tokens]."""
    dims = tl.arange(0, BLOCK_D)[None, :]
    rows = row_pointers(x, strides, batch, head, tokens)[:, None]
    pointers = rows + dims.to(tl.int64) * strides[3]
    tl.store(pointers, tile.to(x.dtype.element_ty), mask=live[:, None] & (dims < HEAD_DIM))


@triton.jit
def longest_first(group):
    """This program's tile of queries and its head, on a grid of (query tiles, heads, batch).

    The last queries see the most keys, so their tiles start first, for every head of a GQA group.
    Those heads then also read the same keys at about the same time.
    """
    tiles = tl.num_programs(0)
    member = tl.program_id(1) % group
    rank = member * tiles + tl.program_id(0)  # the order in which the group's programs start
    query_tile = tiles - 1 - rank // group
    first_head = tl.program_id(1) - member
    return query_tile, first_head + rank % group


@triton.jit
def visible_keys(
    queries, live, spans, span_offset, q_len, k_len, window, prefix, CAUSAL: tl.constexpr
):
    """(first, stop, prefix_stop) for each query. One that is not `live` sees nothing."""
    positions = queries + (k_len - q_len)
    stop = tl.where(live, k_len, 0)
    if CAUSAL:
        stop = tl.minimum(stop, tl.maximum(positions + 1, 0))
    first = tl.zeros_like(stop)
    prefix_stop = tl.zeros_like(stop)
    if prefix is not None:
        prefix_stop = tl.minimum(stop, prefix)
    if window is not None:
        first = tl.maximum(first, positions - window + 1)
    if spans is not None:
        span = spans + span_offset + 2 * queries
        first = tl.maximum(first, tl.minimum(tl.load(span, mask=live, other=0), k_len))
        stop = tl.minimum(stop, tl.maximum(tl.load(span + 1, mask=live, other=0), 0))
    return first, stop, prefix_stop


@triton.jit
def sees(bounds, keys):
    """The mask of one tile: [queries, keys]."""
    first, stop, prefix_stop = bounds
    keys = keys[None, :]
    return ((keys >= first[:, None]) & (keys < stop[:, None])) | (keys < prefix_stop[:, None])


@triton.jit
def plan_walk(bounds, live, BLOCK_K: tl.constexpr):
    """Which key tiles a tile of queries visits. In tiles along the keys:

        | prefix |  never visited  | edge |   clear   | edge |  never visited  |
        0   prefix_end          begin  clear_begin  clear_end  end

    Every query sees all of a clear tile, so only prefix and edge tiles need a mask.
    Returns those five marks, and one past the last key that any query sees.
    """
    first, stop, prefix_stop = bounds
    last_key = tl.max(tl.where(first < stop, stop, 0))
    last_prefix_key = tl.max(prefix_stop)
    prefix_end = tl.cdiv(last_prefix_key, BLOCK_K)

    first_key = tl.min(tl.where(first < stop, first, FAR))
    begin = tl.maximum(first_key // BLOCK_K, prefix_end)
    end = tl.maximum(tl.cdiv(last_key, BLOCK_K), begin)

    latest_first = tl.max(tl.where(live, first, 0))
    clear_begin = tl.minimum(tl.maximum(tl.cdiv(latest_first, BLOCK_K), begin), end)
    earliest_stop = tl.min(tl.where(live, stop, FAR))
    clear_end = tl.minimum(tl.maximum(earliest_stop // BLOCK_K, clear_begin), end)
    return prefix_end, begin, clear_begin, clear_end, end, tl.maximum(last_key, last_prefix_key)


@triton.jit
def skip(tile, start, stop):
    """Step over tiles [start, stop), so that one loop can walk ranges that are apart."""
    return tile + tl.where(tile >= start, stop - start, 0)


@triton.jit
def start_softmax(BLOCK_Q: tl.constexpr, BLOCK_D: tl.constexpr):
    """The running softmax of `attend_tile`, before any key."""
    weighted = tl.zeros([BLOCK_Q, BLOCK_D], tl.float32)
    peak = tl.full([BLOCK_Q], float("-inf"), tl.float32)
    total = tl.zeros([BLOCK_Q], tl.float32)
    return weighted, peak, total


@triton.jit
def start_from_sinks(sinks, heads, counts):
    """`peak` and `total` after one key whose score is the head's learned sink, and whose value is
    zero. It joins the softmax of the queries where `counts` is true.
    """
    score = tl.load(sinks + heads).to(tl.float32) * LOG2_E
    peak = tl.where(counts, score, float("-inf"))
    total = counts.to(tl.float32)
    return peak, total


@triton.jit
def tanh(x):
    """1 - 2 / (1 + e^2x), or a series near zero. There that form cancels, and a large soft cap
    would magnify the loss.
    """
    square = x * x
    series = x + x * square * (-1 / 3 + square * (2 / 15 - square * (17 / 315)))
    return tl.where(square < 0.04, series, 1 - 2 / (1 + tl.exp2(x * (2 * LOG2_E))))


@triton.jit
def call_modifier(MODIFIER: tl.constexpr, scores, batch, heads, positions, keys, extra):
    """Call a score_mod or its derivative, which takes `extra` only if the call has any."""
    if extra is None:
        result = MODIFIER(scores, batch, heads, positions, keys)
    else:
        result = MODIFIER(scores, batch, heads, positions, keys, extra)
    return result


@triton.jit
def attend_tile(
    weighted, peak, total, q_tile, k_tile, v_tile, scale, batch, heads, positions, keys, visible,
    SCORE_MOD: tl.constexpr, softcap=None, extra=None,
):  # fmt: skip
    """Fold one tile of keys into a running softmax (Milakov and Gimelshein, 2018), in base 2.

    For each query, `peak` is the largest score so far, `total` the sum of 2^(score - peak), and
    `weighted` that sum over the values. All are fp32. `visible` is None for a tile that needs no
    mask. `scale` is applied last, where it joins the subtraction of the peak in one instruction.
    """
    scores = tl.dot(q_tile, tl.trans(k_tile), input_precision="ieee")
    if softcap is not None:
        scores = tanh(scores * (scale / softcap))
        scale = softcap
    if SCORE_MOD is not None:
        q_idx, kv_idx = positions[:, None], keys[None, :]
        scores = call_modifier(SCORE_MOD, scores * scale, batch, heads, q_idx, kv_idx, extra)
        scale = 1.0
    to_base2 = scale * LOG2_E
    if visible is not None:
        scores = tl.where(visible, scores, float("-inf"))

    largest = tl.max(scores, 1)
    if SCORE_MOD is None:
        new_peak = tl.maximum(peak, largest * to_base2)
        shift = tl.where(new_peak == float("-inf"), 0.0, new_peak)  # no key yet: avoid inf - inf
        weights = tl.exp2(scores * to_base2 - shift[:, None])
    else:
        # A modifier may hide keys with -1e30. A GPU rounds the peak and not the product, and their
        # difference would overflow. So a row of such scores is left in its base, which is exact.
        factor = tl.where(largest < -(2.0**26), 1.0, to_base2)
        new_peak = tl.maximum(peak, largest * factor)
        shift = tl.maximum(new_peak, -3.4028234e38)
        weights = tl.exp2(scores * factor[:, None] - shift[:, None])
    decay = tl.exp2(peak - shift)
    total = total * decay + tl.sum(weights, 1)
    weighted = tl.dot(
        weights.to(v_tile.dtype), v_tile, weighted * decay[:, None], input_precision="ieee"
    )
    return weighted, new_peak, total


@triton.jit
def finish_softmax(weighted, peak, total):
    """The output and the base-2 log-sum-exp: zeros and -inf for a query that saw no key."""
    total = tl.where(total == 0.0, 1.0, total)
    return weighted * (1.0 / total)[:, None], peak + tl.log2(total)
