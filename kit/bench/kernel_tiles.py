"""Timing each attention kernel with other tiles than the table's, so that one run on a GPU settles the table."""

from collections.abc import Mapping, Sequence
from dataclasses import astuple
from functools import partial
from typing import Any

import pandas as pd

from kit.bench.kernel_baselines import kit_attention
from kit.bench.kernel_work import attention_work, check_and_time
from kit.display import progress
from kit.kernels.launch import choose_tiles, launch_settings
from kit.kernels.tile_sizes import HEAD_DIMS, Tiles
from kit.workbench.inputs import random_heads

# (queries, keys, warps, stages). The table's own tiles are always tried as well.
# fmt: off
CANDIDATES = {
    "prefill": [(128, 128, 8, 3), (128, 128, 8, 2), (128, 64, 8, 3), (128, 64, 8, 2), (128, 64, 4, 3), (64, 64, 4, 3),
                (64, 32, 4, 2)],
    "decode": [(16, 128, 4, 3), (16, 64, 4, 3), (16, 64, 4, 2), (16, 32, 4, 3), (16, 64, 8, 3)],
    "query_grad": [(128, 64, 8, 3), (128, 64, 8, 2), (128, 32, 8, 3), (64, 64, 4, 2), (64, 32, 4, 2)],
    "key_grad": [(64, 128, 8, 2), (32, 128, 8, 3), (32, 128, 8, 2), (64, 64, 4, 2), (32, 64, 4, 2), (32, 64, 8, 2)],
}
# fmt: on
TOKENS = {"prefill": 4096, "decode": 32_768, "query_grad": 4096, "key_grad": 4096}
METHOD = (
    "Tiles are (queries, keys, warps, stages), timed at 4,096 tokens, or 32,768 for decode. "
    "A backward kernel's time is that of the whole backward pass, with the other kernel on the table's tiles."
)


def time_tiles(heads: Mapping[str, Any], head_dims: Sequence[int] = HEAD_DIMS) -> pd.DataFrame:
    """A row for each kernel, head size and candidate. One that is wrong or does not fit has a note and no time."""
    rows = []
    for kernel, head_dim in progress([(kernel, size) for kernel in CANDIDATES for size in head_dims], desc="tiles"):
        q, k, v = random_heads(TOKENS[kernel], queries=1 if kernel == "decode" else None, head_dim=head_dim, **heads)
        work = attention_work(q, k, v, backward=kernel.endswith("grad"))
        ours = choose_tiles(kernel, q, v)
        if kernel == "decode":  # one query of each head needs no more rows than this
            ours = Tiles(16, ours.keys, ours.warps, ours.stages)
        for tiles in dict.fromkeys([ours, *(Tiles(*sizes) for sizes in CANDIDATES[kernel])]):
            with launch_settings(tiles=tiles, tiles_for=kernel):
                timing = check_and_time(work, partial(kit_attention, "triton"), graphed=kernel == "decode")
            rows.append(
                {"kernel": kernel, "head_dim": head_dim, "tiles": str(astuple(tiles)), "in table": tiles == ours}
                | timing
            )
    return pd.DataFrame(rows)


def best_tiles(times: pd.DataFrame) -> pd.DataFrame:
    """The fastest tiles of each kernel and head size, beside those in the table."""
    keys = ["kernel", "head_dim"]
    best = times.dropna(subset="ms").sort_values("ms").drop_duplicates(keys)[[*keys, "tiles", "ms"]]
    both = times.loc[times["in table"], [*keys, "tiles", "ms"]].merge(best, on=keys, suffixes=(" now", " best"))
    return both.assign(speedup=both["ms now"] / both["ms best"])
