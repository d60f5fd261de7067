"""Sums over attention weights, which are never stored: a walk over the tiles with the saved lse.

Each weight is exp(score - lse). At scores near 100,000, the rounding of lse alone would put a whole
row off by 1%. So `sum_rows` gives each row's total too, and `sum_columns` takes its inverse.

The programs that share a column add to it atomically. They do so in float64, so that their order
does not show in an fp32 result.
"""

import math
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor
from torch.nn.functional import pad

from kit.kernels.arguments import (
    PER_LENGTH,
    KernelArgument,
    Options,
    attention_arguments,
    cdiv,
    padded,
    strides,
    tile_arguments,
)
from kit.kernels.launch import choose_tiles, launch
from kit.kernels.reference import MINOR_WEIGHT
from kit.kernels.tiling import (
    LOG2_E,
    call_modifier,
    load_rows,
    longest_first,
    plan_walk,
    sees,
    skip,
    tanh,
    visible_keys,
)

MINOR = tl.constexpr(MINOR_WEIGHT)
LOWEST_LOG = tl.constexpr(-200.0)  # its weight is 0 too, and 0 * -inf would be NaN


@triton.jit
def log_weights(
    q_tile, k_tile, lse, scale, batch, head, positions, keys, visible,
    SCORE_MOD: tl.constexpr, softcap, extra,
):  # fmt: skip
    """The base-2 logarithms of a tile of weights. `visible` is None if it needs no mask."""
    scores = tl.dot(q_tile, tl.trans(k_tile), input_precision="ieee")
    if softcap is not None:
        scores = tanh(scores * (scale / softcap))
        scale = softcap
    if SCORE_MOD is not None:
        q_idx, kv_idx = positions[:, None], keys[None, :]
        scores = call_modifier(SCORE_MOD, scores * scale, batch, head, q_idx, kv_idx, extra)
        scale = 1.0
    logs = scores * (scale * LOG2_E) - lse[:, None]
    if SCORE_MOD is not None:
        logs = tl.maximum(logs, LOWEST_LOG)
    if visible is not None:
        logs = tl.where(visible, logs, LOWEST_LOG)
    return logs


@triton.jit
def sum_where(chosen, terms):
    return tl.sum(tl.where(chosen, terms, 0.0), 1)


@triton.jit
def store_each(tensors, rows, exists, sums):
    for index in tl.static_range(len(sums)):
        tl.store(tensors[index] + rows, sums[index], mask=exists)


@triton.jit(do_not_specialize=PER_LENGTH)
def statistics_kernel(
    q, k, lse, by_row, q_strides, k_strides, group, scale,
    spans, span_batch_stride, span_head_stride, q_len, k_len, window, prefix, CAUSAL: tl.constexpr,
    HEAD_DIM: tl.constexpr, BLOCK_D: tl.constexpr, BLOCK_Q: tl.constexpr, BLOCK_K: tl.constexpr,
    V_DIM: tl.constexpr, BLOCK_V: tl.constexpr, SCORE_MOD: tl.constexpr, softcap, extra,
    tokens=None, tokens_before=None, starts=None, key_logs=None, key_stride=None,
    v=None, d_out=None, v_strides=None, d_out_strides=None, v_group=None,
    by_column=None, factors=None, means=None,
):  # fmt: skip
    """Grid: (query tiles, heads, batch). The arguments that are None compile away, with their sums.

    `by_row` is a tuple with a [B, H, Tq] for each sum.
    """
    query_tile, head = longest_first(group)
    batch = tl.program_id(2)
    queries = query_tile * BLOCK_Q + tl.arange(0, BLOCK_Q)
    exists = queries < q_len
    positions = tl.minimum(queries, q_len - 1) + (k_len - q_len)
    head_number = batch.to(tl.int64) * tl.num_programs(1) + head
    rows = head_number * q_len + queries
    row_lse = tl.load(lse + rows, mask=exists, other=float("-inf"))
    live = row_lse != float("-inf")

    span_offset = batch.to(tl.int64) * span_batch_stride + head * span_head_stride
    bounds = visible_keys(queries, live, spans, span_offset, q_len, k_len, window, prefix, CAUSAL)
    # A row that is left out would add to the columns of a clear tile, so it leaves none clear.
    every_row = tl.full([BLOCK_Q], True, tl.int1)
    prefix_end, begin, clear_begin, clear_end, end, key_stop = plan_walk(bounds, every_row, BLOCK_K)

    q_tile = load_rows(q, q_strides, batch, head, queries, live, HEAD_DIM, BLOCK_D)
    if tokens is not None:
        first_token = batch.to(tl.int64) * key_stride
        own_tokens = tl.load(tokens + first_token + positions)[:, None]
        own_starts = tl.load(starts + first_token + positions)[:, None]
        # The long loop never meets a text's first token, the query, or the token before it.
        past_starts = tl.max(own_starts) // BLOCK_K + 1
        clear_begin = tl.minimum(tl.maximum(clear_begin, past_starts), end)
        before_previous = tl.maximum(tl.min(positions) - 1, 0) // BLOCK_K
        clear_end = tl.maximum(tl.minimum(clear_end, before_previous), clear_begin)
    if d_out is not None:
        v_head = head // v_group  # a remapping may have given K more heads than V has
        d_out_tile = load_rows(d_out, d_out_strides, batch, head, queries, live, V_DIM, BLOCK_V)
    if by_column is not None:
        row_factors = tl.load(factors + rows, mask=live, other=0.0)[:, None]
    if means is not None:
        row_means = tl.load(means + rows, mask=live, other=0.0)[:, None]

    zeros = tl.zeros([BLOCK_Q], tl.float32)
    total, log_sum, distance, gain = zeros, zeros, zeros, zeros
    first, previous, duplicate, induction = zeros, zeros, zeros, zeros
    bound, minor_weight, minor_gradient = zeros, zeros, zeros
    edges = prefix_end + (clear_begin - begin) + (end - clear_end)
    # This unrolls into two loops: over the tiles that need a mask, and then over the clear ones.
    for CLEAR in tl.static_range(2):
        for step in range(clear_end - clear_begin if CLEAR else edges):
            edge_tile = skip(skip(step, prefix_end, begin), clear_begin, clear_end)
            tile = clear_begin + step if CLEAR else edge_tile
            keys = tile * BLOCK_K + tl.arange(0, BLOCK_K)
            loaded = tl.full([BLOCK_K], True, tl.int1) if CLEAR else keys < key_stop
            k_tile = load_rows(k, k_strides, batch, head // group, keys, loaded, HEAD_DIM, BLOCK_D)
            logs = log_weights(
                q_tile, k_tile, row_lse, scale, batch, head, positions,
                keys if CLEAR else tl.minimum(keys, k_len - 1),
                None if CLEAR else sees(bounds, keys), SCORE_MOD, softcap, extra,
            )  # fmt: skip
            if key_logs is not None:
                own_logs = key_logs + head_number * key_stride
                logs += tl.load(own_logs + keys, mask=loaded, other=0.0)[None, :]
            weights = tl.exp2(logs)
            if d_out is not None:
                v_tile = load_rows(v, v_strides, batch, v_head, keys, loaded, V_DIM, BLOCK_V)
                gains = tl.dot(d_out_tile, tl.trans(v_tile), input_precision="ieee")

            if by_column is None:
                total += tl.sum(weights, 1)
                if d_out is not None:
                    gain += tl.sum(weights * gains, 1)
            else:
                weights *= row_factors
                terms = weights
                if d_out is not None:
                    terms = weights * (gains - row_means)
                    minor = weights <= MINOR
                    # Up to MINOR, the chord 1 + A / (1 - MINOR) lies above 1 / (1 - A).
                    sizes = tl.abs(terms) * (1 + weights * (1 / (1 - MINOR)))
                    bound = tl.maximum(bound, tl.max(tl.where(minor, sizes, 0.0), 1))
                    minor_weight += sum_where(minor, weights)
                    minor_gradient += sum_where(minor, terms)
                columns = by_column + head_number * k_len + keys
                tl.atomic_add(columns, tl.sum(terms, 0).to(tl.float64), mask=loaded, sem="relaxed")

            if tokens is not None:
                log_sum += tl.sum(weights * logs, 1)
                back = positions.to(tl.float32)[:, None] - keys.to(tl.float32)[None, :]
                key_tokens = tl.load(tokens + first_token + keys, mask=loaded, other=-1)
                before_keys = tl.load(tokens_before + first_token + keys, mask=loaded, other=-1)
                is_copy = key_tokens[None, :] == own_tokens
                if not CLEAR:
                    weights = tl.where(keys[None, :] >= own_starts, weights, 0.0)
                    first += sum_where(keys[None, :] == own_starts, weights)
                    previous += sum_where(back == 1, weights)
                    is_copy &= back > 0
                distance += tl.sum(weights * back, 1)
                duplicate += sum_where(is_copy, weights)
                induction += sum_where(before_keys[None, :] == own_tokens, weights)

    if tokens is not None:
        sums = (total, log_sum / LOG2_E, distance, first, previous, duplicate, induction)
        store_each(by_row, rows, exists, sums)
    elif by_column is None:
        store_each(by_row, rows, exists, (total, gain))
    else:
        store_each(by_row, rows, exists, (bound, minor_weight, minor_gradient))


class Weights(NamedTuple):
    """The weights of one attention call. A query whose `lse` is -inf is left out, at no cost."""

    q: Tensor
    k: Tensor
    lse: Tensor  # [B, H, Tq]. It may be that of a softmax over more keys than these.
    options: Options


class Gains(NamedTuple):
    """The gain of query i from key j is d_out[i] . v[j]."""

    v: Tensor  # [B, Hkv, Tk, Dv]
    d_out: Tensor  # [B, H, Tq, Dv]


def sum_rows(weights: Weights, gains: Gains | None = None) -> Tensor:
    """[2, B, H, Tq]: the sum of each row's weights, and that of the weights times any `gains`."""
    return _launch(weights, 2, gains)


def sum_for_heads(
    weights: Weights, tokens: Tensor, starts: Tensor, norms: Tensor | None = None
) -> Tensor:
    """`reference.sums_for_heads`. Each weight is first multiplied by any `norms` [B, H, Tk]."""
    slots = torch.arange(tokens.shape[1], device=tokens.device)
    tokens_before = pad(tokens, (1, -1)).masked_fill(slots <= starts, -1)
    tables = {"tokens": tokens, "tokens_before": tokens_before, "starts": starts}
    tables = {name: table.int() for name, table in tables.items()}
    if norms is not None:
        tables["key_logs"] = norms.float().log2().clamp(min=LOWEST_LOG.value)
    # With rows that start at multiples of 16, a thread can load two entries at once.
    spare = -len(slots) % 16
    aligned = {name: pad(table, (0, spare)).contiguous() for name, table in tables.items()}
    return _launch(weights, 7, None, key_stride=len(slots) + spare, **aligned)


def sum_columns(weights: Weights, factors: Tensor) -> Tensor:
    """[B, H, Tk]: the sum of each column's weights, times their rows' `factors` [B, H, Tq]."""
    by_column = _empty_columns(weights)
    _launch(weights, 3, None, by_column=by_column, factors=factors.contiguous())
    return by_column.float()


def sum_for_edges(
    weights: Weights, factors: Tensor, gains: Gains, means: Tensor
) -> tuple[Tensor, Tensor]:
    """`reference.sums_for_edges`, for the weights times their rows' `factors` [B, H, Tq]."""
    by_column = _empty_columns(weights)
    of_rows = {"factors": factors.contiguous(), "means": means.contiguous()}
    by_row = _launch(weights, 3, gains, by_column=by_column, **of_rows)
    return by_row, by_column.float()


def _empty_columns(weights: Weights) -> Tensor:
    return weights.q.new_zeros((*weights.q.shape[:2], weights.k.shape[2]), dtype=torch.float64)


def _launch(weights: Weights, sums: int, gains: Gains | None, **tables: Tensor | int) -> Tensor:
    q, k, lse, options = weights
    batch, heads, q_len, _ = q.shape
    arguments: dict[str, KernelArgument | tuple[int, ...]] = {**attention_arguments(q, k, options)}
    if gains is not None:
        v, d_out = gains
        arguments |= {"v": v, "v_strides": strides(v), "v_group": heads // v.shape[1]}
        arguments |= {"d_out": d_out, "d_out_strides": strides(d_out)}
        arguments |= {"V_DIM": v.shape[3], "BLOCK_V": padded(v.shape[3])}
    tiles = choose_tiles("statistics", q, k if gains is None else gains.v)
    base2_lse = (lse / math.log(2)).contiguous()
    by_row = tuple(torch.empty_like(base2_lse) for _ in range(sums))
    launch(
        statistics_kernel, (cdiv(q_len, tiles.queries), heads, batch),
        q, k, base2_lse, by_row, strides(q), strides(k),
        **arguments, **tables, **tile_arguments(tiles),
    )  # fmt: skip
    return torch.stack(by_row)
