"""Making an edit of `sees` hold on every tile.

The kit's kernels skip the mask on tiles that their own `sees` shows whole, and never visit those
that it hides whole. An edit takes away the first shortcut, and must agree with the second.
"""

import torch
import triton
import triton.language as tl
from triton import JITFunction

from kit.errors import KitError
from kit.kernels.tiling import plan_walk, sees
from kit.kernels.triton_internals import interpreting, with_globals

SAMPLE_QUERIES = 64
SAMPLE_KEYS = 8192


@triton.jit
def walk_with_no_clear_tile(bounds, live, BLOCK_K: tl.constexpr):
    prefix_end, begin, _, _, end, key_stop = plan_walk(bounds, live, BLOCK_K)
    return prefix_end, begin, end, end, end, key_stop


@triton.jit
def no_query_sees_all(
    low, high, key, key_stop, spans, span_offset, q_len, k_len, window, prefix, CAUSAL: tl.constexpr
):
    return low, low


def masking_every_tile(callees: dict[str, JITFunction]) -> dict[str, JITFunction]:
    """The functions that a kernel calls, with those replaced that would find it clear tiles."""
    callees = dict(callees)
    if "plan_walk" in callees:
        planner = {"plan_walk": callees["plan_walk"]}
        callees["plan_walk"] = with_globals(walk_with_no_clear_tile, planner)
    if "queries_that_see_all" in callees:
        callees["queries_that_see_all"] = no_query_sees_all
    return callees


@triton.jit
def count_shown(count, marks, EDITED: tl.constexpr, QUERIES: tl.constexpr, KEYS: tl.constexpr):
    """Count the keys that `EDITED` shows and `sees` hides. `marks` is [QUERIES, 3], ascending."""
    rows = marks + 3 * tl.arange(0, QUERIES)
    bounds = tl.load(rows + 1), tl.load(rows + 2), tl.load(rows)
    keys = tl.arange(0, KEYS)
    shown = EDITED(bounds, keys) & ~sees(bounds, keys)
    tl.store(count, tl.sum(shown.to(tl.int32)))


def check_only_hides(edited: JITFunction) -> None:
    """Refuse an edit that shows a hidden key, on a sample of bounds at every scale."""
    generator = torch.Generator().manual_seed(0)
    shares = torch.rand(SAMPLE_QUERIES, 3, generator=generator, device="cpu")
    marks = (SAMPLE_KEYS**shares - 1).int().sort().values
    marks[::2, 0] = 0  # half of the queries have no prefix
    count = marks.new_zeros(1)
    try:
        with interpreting():
            count_shown[(1,)](count, marks, edited, SAMPLE_QUERIES, SAMPLE_KEYS)
    except Exception:  # a check or a call will report it, with the line
        return
    if count.item():
        raise KitError(
            "Your sees shows keys outside a query's bounds, but the kernels never visit the tiles "
            "there. Widen the bounds in visible_keys, and hide keys within them in sees."
        )
