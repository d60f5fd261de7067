"""Device functions that the editor puts between an edit and the kit's kernels, so that the two fit."""

from typing import Any

import triton
import triton.language as tl

from kit.kernels.tiling import attend_tile
from kit.kernels.triton_internals import with_globals

TAKES_SOFTCAP, TAKES_EXTRA = tl.constexpr(False), tl.constexpr(False)


@triton.jit
def attend_tile_with_fewer_options(
    weighted, peak, total, q, k, v, scale, batch, heads, positions, keys, visible,
    SCORE_MOD: tl.constexpr, softcap=None, extra=None,
):  # fmt: skip
    """Calls an edited `attend_tile` that lacks `softcap`, `extra` or both. A call that needs them is refused."""
    if TAKES_SOFTCAP:
        state = attend_tile(
            weighted,
            peak,
            total,
            q,
            k,
            v,
            scale,
            batch,
            heads,
            positions,
            keys,
            visible,
            SCORE_MOD,
            softcap=softcap,
        )
    elif TAKES_EXTRA:
        state = attend_tile(
            weighted,
            peak,
            total,
            q,
            k,
            v,
            scale,
            batch,
            heads,
            positions,
            keys,
            visible,
            SCORE_MOD,
            extra=extra,
        )
    else:
        state = attend_tile(
            weighted, peak, total, q, k, v, scale, batch, heads, positions, keys, visible, SCORE_MOD
        )
    return state


def fit_attend_tile(edited: Any) -> Any:
    takes = {
        f"TAKES_{name.upper()}": tl.constexpr(name in edited.arg_names)
        for name in ("softcap", "extra")
    }
    return with_globals(attend_tile_with_fewer_options, {"attend_tile": edited, **takes})


@triton.jit
def no_query_sees_all(
    low, high, key, key_stop, spans, span_offset, q_len, k_len, window, prefix, CAUSAL: tl.constexpr
):
    """Stands in for `queries_that_see_all` when `sees` is edited, since that mask may hide keys in any tile."""
    return low, low
