"""Tile sizes: a fixed table, so that a new length never tunes or compiles again."""

from bisect import bisect_left
from dataclasses import dataclass
from functools import cache

from kit.errors import KitError, check_integer


@dataclass(frozen=True)
class Tiles:
    """A kernel's launch settings: its tile of `queries` by `keys`, its `warps`, and its pipeline's
    `stages`.
    """

    queries: int
    keys: int
    warps: int = 4
    stages: int = 2

    def __post_init__(self) -> None:
        for name, low, high in (("queries", 16, 512), ("keys", 16, 512), ("warps", 1, 32)):
            value = check_integer(name, getattr(self, name), low=low, high=high)
            if value.bit_count() != 1:
                raise KitError(f"{name} must be a power of two; got {value}.")
        check_integer("stages", self.stages, high=16)


# The interpreter pays by the tile, not by the element.
INTERPRETED = Tiles(128, 128)

HEAD_DIMS = (64, 128, 256)

# For each kernel and kind of GPU, the (queries, keys, warps, stages) at each of HEAD_DIMS.
#
# "small" is any GPU with under 163 KB of shared memory for a block. fp32 products run outside the
# matrix units, so one row serves every GPU. Before sm_80 all of Triton's do, so a T4 takes that row
# too, which fits its 64 KB. Decode takes fewer queries where it can.
#
# The sm_90 rows were timed on an H200 by `kit bench kernels`. The others were chosen by
# `kernel_report`: few instructions per MFLOP, and no spill inside the inner loop.
# fmt: off
TABLE = {
    ("prefill", "sm_100"):    ((128, 128, 8, 3), (128, 64, 8, 3),  (128, 64, 8, 2)),
    ("prefill", "sm_90"):     ((64, 64, 4, 3),   (128, 128, 8, 3), (128, 64, 8, 2)),
    ("prefill", "sm_80"):     ((128, 64, 4, 3),  (128, 64, 8, 3),  (64, 32, 4, 2)),
    ("prefill", "small"):     ((128, 64, 4, 3),  (128, 64, 8, 2),  (64, 32, 4, 2)),
    ("prefill", "fp32"):      ((32, 32, 8, 2),   (32, 16, 8, 2),   (16, 16, 8, 2)),
    ("decode", "sm_100"):     ((32, 64, 4, 3),   (32, 64, 4, 3),   (16, 32, 4, 3)),
    ("decode", "sm_90"):      ((64, 64, 4, 3),   (32, 64, 4, 3),   (16, 32, 4, 3)),
    ("decode", "sm_80"):      ((64, 64, 4, 3),   (32, 64, 4, 3),   (16, 32, 4, 3)),
    ("decode", "small"):      ((64, 64, 4, 3),   (32, 64, 4, 2),   (16, 32, 4, 2)),
    ("decode", "fp32"):       ((16, 32, 4, 2),   (16, 32, 8, 2),   (16, 16, 8, 2)),
    ("query_grad", "sm_100"): ((128, 64, 8, 3),  (128, 64, 8, 2),  (64, 32, 4, 2)),
    ("query_grad", "sm_90"):  ((64, 64, 4, 2),   (128, 64, 8, 3),  (128, 32, 8, 3)),
    ("query_grad", "sm_80"):  ((128, 64, 8, 3),  (128, 64, 8, 2),  (32, 16, 8, 2)),
    ("query_grad", "small"):  ((128, 64, 8, 3),  (128, 32, 8, 2),  (32, 16, 8, 2)),
    ("query_grad", "fp32"):   ((32, 16, 8, 2),   (16, 16, 8, 2),   (16, 16, 8, 1)),
    ("key_grad", "sm_100"):   ((64, 128, 8, 2),  (64, 128, 8, 2),  (16, 32, 8, 2)),
    ("key_grad", "sm_90"):    ((64, 64, 4, 2),   (64, 64, 4, 2),   (32, 64, 8, 2)),
    ("key_grad", "sm_80"):    ((64, 128, 8, 2),  (32, 128, 8, 2),  (16, 32, 8, 2)),
    ("key_grad", "small"):    ((64, 128, 8, 2),  (32, 128, 8, 2),  (16, 32, 8, 2)),
    ("key_grad", "fp32"):     ((16, 32, 8, 2),   (16, 16, 8, 2),   (16, 16, 8, 1)),
    ("statistics", "sm_100"): ((128, 64, 8, 3),  (128, 64, 8, 3),  (64, 32, 4, 2)),
    ("statistics", "sm_90"):  ((128, 64, 8, 3),  (128, 64, 8, 3),  (64, 32, 4, 2)),
    ("statistics", "sm_80"):  ((128, 64, 8, 3),  (128, 64, 8, 2),  (64, 32, 4, 2)),
    ("statistics", "small"):  ((128, 64, 8, 3),  (64, 32, 4, 2),   (32, 16, 4, 2)),
    ("statistics", "fp32"):   ((32, 16, 8, 2),   (16, 16, 8, 2),   (16, 16, 8, 1)),
}
# fmt: on
ROWS = {
    "sm_70": "fp32",
    "sm_75": "fp32",
    "sm_80": "sm_80",
    "sm_90": "sm_90",
    "sm_100": "sm_100",
    "sm_103": "sm_100",
}


@cache
def look_up_tiles(kernel: str, target: str | None, head_dim: int, element_size: int) -> Tiles:
    """The tiles of `kernel` on a GPU such as "sm_90", or in the interpreter for None."""
    if target is None:
        return INTERPRETED
    row = "fp32" if element_size == 4 else ROWS.get(target, "small")
    column = bisect_left(HEAD_DIMS, head_dim)
    return Tiles(*TABLE[kernel, row][column])


def key_grad_under_an_edit(
    target: str | None, head_dim: int, element_size: int, steps_per_score: int
) -> Tiles | None:
    """Other tiles for the one row whose loop already spills, so that an edit spills no more.

    They were chosen by `kernel_report`. ALiBi takes two steps for each score.
    """
    if target != "sm_90" or element_size == 4 or not 64 < head_dim <= 128:
        return None
    return Tiles(64, 128, 8, 2) if steps_per_score <= 2 else Tiles(32, 64, 4, 2)
