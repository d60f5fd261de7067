"""Scanning a mask into the spans and the prefix by which the attention kernels skip tiles."""

from collections import deque
from collections.abc import Hashable
from contextlib import nullcontext
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor
from torch.nn.functional import pad

from kit.kernels.arguments import PER_LENGTH, Options, attention_arguments, cdiv
from kit.kernels.launch import SETTINGS, launch, triton_internals
from kit.kernels.tiling import FAR, plan_walk, visible_keys
from kit.kernels.translation.source import INDICES, Program
from kit.kernels.translation.values import Value

# A verdict on one query and one key. Any above these is the number of a mistake.
HIDDEN = 0
VISIBLE = 1
TILE = 64  # the side of the tiles that are counted for a summary
PREFIX_PAYS = 0.75  # if it leaves no more than this share of the keys to visit
LARGEST_KEPT = 2**22  # entries in the tables of a scan that is remembered
MASK_ARGUMENTS = ("spans", "span_batch_stride", "span_head_stride", "window", "prefix", "CAUSAL")


class Scan(NamedTuple):
    """The keys in `spans` and those before `prefix` include all that are visible."""

    spans: Tensor
    prefix: int
    has_holes: bool  # whether they include hidden ones too
    worst_verdict: int
    tiles: dict[str, int]  # how many there are in "all" of the unmasked call, and how many "seen"


@triton.jit(do_not_specialize=PER_LENGTH)
def scan_kernel(
    runs, spans, span_batch_stride, span_head_stride, q_len, k_len, window, prefix, extra,
    CAUSAL: tl.constexpr, VERDICT: tl.constexpr, BLOCK_Q: tl.constexpr, BLOCK_K: tl.constexpr,
):  # fmt: skip
    """Grid: (query tiles, heads, batch). It stores six numbers for each query:

        ....xxxx.......xxx..xxxx....     `count` is the number of visible keys, marked x,
            |   |      |        |        and `worst` the largest verdict.
        first   gap    resume   stop

    Tiles are [keys, queries], so that a query's keys lie in one thread.
    """
    head = tl.program_id(1)
    batch = tl.program_id(2)
    queries = tl.program_id(0) * BLOCK_Q + tl.arange(0, BLOCK_Q)
    live = queries < q_len
    positions = tl.minimum(queries, q_len - 1)[None, :] + (k_len - q_len)
    span_offset = batch.to(tl.int64) * span_batch_stride + head * span_head_stride
    bounds = visible_keys(queries, live, spans, span_offset, q_len, k_len, window, prefix, CAUSAL)
    low, high, prefix_stop = bounds
    prefix_end, begin, _, _, end, _ = plan_walk(bounds, live, BLOCK_K)

    first = tl.full([BLOCK_Q], FAR, tl.int32)
    gap, resume = first, first
    stop = tl.zeros([BLOCK_Q], tl.int32)
    count, worst = stop, stop
    for tile in range(tl.where(prefix_end > 0, 0, begin), end):
        keys = tile * BLOCK_K + tl.arange(0, BLOCK_K)[:, None]
        allowed = ((keys >= low[None, :]) & (keys < high[None, :])) | (keys < prefix_stop[None, :])
        verdict = VERDICT(batch, head, positions, tl.minimum(keys, k_len - 1), extra)
        verdict = tl.where(allowed, verdict, 0)
        seen = verdict == 1

        first = tl.minimum(first, tl.min(tl.where(seen, keys, FAR), 0))
        gap = tl.minimum(gap, tl.min(tl.where(~seen & (keys > first[None, :]), keys, FAR), 0))
        resume = tl.minimum(resume, tl.min(tl.where(seen & (keys > gap[None, :]), keys, FAR), 0))
        stop = tl.maximum(stop, tl.max(tl.where(seen, keys + 1, 0), 0))
        count += tl.sum(seen.to(tl.int32), 0)
        worst = tl.maximum(worst, tl.max(verdict, 0))

    row = runs + 6 * ((batch.to(tl.int64) * tl.num_programs(1) + head) * q_len + queries)
    found = (tl.minimum(first, stop), gap, resume, stop, count, worst)
    for column in tl.static_range(6):
        tl.store(row + column, found[column], mask=live)


# The layers of a model ask for the same scan: its settings, copies of its tensors, and its result.
_RECENT: deque[tuple[Hashable, list[Tensor], Scan]] = deque(maxlen=8)


@torch.inference_mode(False)
def scan(q: Tensor, k: Tensor, options: Options, verdict: Value) -> Scan:
    """Find the keys that `options` allow, and on which the `verdict` is `VISIBLE`."""
    program = Program([verdict], options.extra)
    function = program.function("verdict", INDICES, verdict)
    shared = attention_arguments(q, k, options)
    arguments = {name: shared[name] for name in MASK_ARGUMENTS}
    shape = _shape_of_result(q, options, verdict)

    numbers = tuple(map(tuple, program.numbers.values()))
    limits = options.causal, options.window, options.prefix, options.spans is None
    settings = function.fn, numbers, limits, shape, k.shape[2], q.device
    tensors = program.tables if options.spans is None else [*program.tables, options.spans]
    for earlier_settings, copies, result in list(_RECENT):
        if earlier_settings == settings and all(map(_same, copies, tensors)):
            return result

    batch, heads, q_len = shape
    runs = q.new_empty((*shape, 6), dtype=torch.int32)
    block_q = 128 if q_len > 16 else 16
    block_k = 4096 // block_q if q.is_cuda else 512
    # A compile report needs the result too, to know which variant of attention would run.
    may_be_recording = q.is_cpu or SETTINGS.get().target is not None
    with triton_internals().running() if may_be_recording else nullcontext():
        launch(
            scan_kernel, (cdiv(q_len, block_q), heads, batch), runs, **arguments,
            q_len=q_len, k_len=k.shape[2], extra=program.extra(q.device), VERDICT=function,
            BLOCK_Q=block_q, BLOCK_K=block_k,
        )  # fmt: skip
    result = _planned(runs, k.shape[2], options.causal)
    # A user's own Triton function may read globals that have changed by the next call.
    if not program.callees and sum(x.numel() for x in tensors) <= LARGEST_KEPT:
        _RECENT.appendleft((settings, [x.clone() for x in tensors], result))
    return result


def _shape_of_result(q: Tensor, options: Options, verdict: Value) -> tuple[int, int, int]:
    """[B or 1, H or 1, Tq]: a mask that all heads or all sequences share is scanned once."""
    batch, heads = (1, 1) if options.spans is None else options.spans.shape[:2]
    if "batch" in verdict.reads:
        batch = q.shape[0]
    if "head" in verdict.reads:
        heads = q.shape[1]
    return batch, heads, q.shape[2]


def _same(old: Tensor, new: Tensor) -> bool:
    return old.dtype == new.dtype and old.device == new.device and old.equal(new)


def _planned(runs: Tensor, k_len: int, causal: bool) -> Scan:
    """One span from each query's first key to its last, or a prefix for its first run of keys."""
    first, gap, resume, stop, count, worst = runs.unbind(dim=-1)
    q_len = runs.shape[2]
    reach = torch.full_like(stop, k_len)  # one past the last key that an unmasked query sees
    if causal:
        reach = (reach - torch.arange(q_len - 1, -1, -1, device=runs.device)).clamp(min=0)

    visited = stop - first
    is_broken = count < visited
    prefix = int(torch.where(is_broken, gap, 0).max())
    if prefix:
        later = torch.where(is_broken, resume, first)
        with_prefix = reach.clamp(max=prefix) + (stop - later.clamp(min=prefix)).clamp(min=0)
        if (with_prefix == count).all() or with_prefix.sum() <= PREFIX_PAYS * visited.sum():
            first, visited = later, with_prefix
        else:
            prefix = 0

    tiles = {
        "all": _tiles(torch.zeros_like(reach), reach, 0),
        "seen": _tiles(first, stop, prefix),
    }
    spans = torch.stack([first, stop], dim=-1)
    return Scan(spans, prefix, bool((visited != count).any()), int(worst.max()), tiles)


def _tiles(first: Tensor, stop: Tensor, prefix: int) -> int:
    """How many tiles of keys the tiles of queries visit."""

    def by_tile(x: Tensor, filler: int) -> Tensor:
        filled = pad(x.where(first < stop, filler), (0, -x.shape[2] % TILE), value=filler)
        return filled.unflatten(2, (-1, TILE))

    prefix_end = cdiv(prefix, TILE)
    begin = (by_tile(first, FAR.value).amin(dim=3) // TILE).clamp(min=prefix_end)
    end = (by_tile(stop, 0).amax(dim=3) + TILE - 1) // TILE
    return int((end.clamp(max=prefix_end) + (end - begin).clamp(min=0)).sum())
