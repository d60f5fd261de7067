"""Tile sizes: a fixed table, so that a new length never tunes or compiles again."""

from dataclasses import dataclass
from functools import cache

from kit.errors import KitError, check_integer


@dataclass(frozen=True)
class Tiles:
    """A program's tile of `queries` by `keys`, its warps, and the depth of its load pipeline."""

    queries: int
    keys: int
    warps: int = 4
    stages: int = 2

    def __post_init__(self) -> None:
        for name, low, high in (("queries", 16, 512), ("keys", 16, 512), ("warps", 1, 32)):
            if check_integer(name, getattr(self, name), low=low, high=high).bit_count() != 1:
                raise KitError(f"{name} must be a power of two; got {getattr(self, name)}.")
        check_integer("stages", self.stages, high=16)


# The interpreter pays by the tile, not by the element.
INTERPRETED = Tiles(128, 128)

HEAD_DIMS = (64, 128, 256)

# (kernel, chip) -> tiles for each of HEAD_DIMS. "small" is any chip with under 163 KB of shared memory to
# a block. fp32 products run outside the matrix units, where one row serves every chip.
# fmt: off
TABLE = {
    ("prefill", "sm_90"):      (Tiles(128, 128, 8, 3), Tiles(128, 64, 8, 3), Tiles(64, 32, 8, 2)),
    ("prefill", "sm_80"):      (Tiles(128, 64, 8, 3), Tiles(128, 32, 8, 3), Tiles(64, 32, 8, 2)),
    ("prefill", "small"):      (Tiles(128, 64, 8, 3), Tiles(128, 32, 8, 3), Tiles(32, 32, 4, 2)),
    ("prefill", "fp32"):       (Tiles(32, 32, 8, 2),  Tiles(32, 16, 8, 2),  Tiles(16, 16, 8, 2)),
    ("decode", "sm_90"):       (Tiles(16, 64, 4, 3),  Tiles(16, 64, 4, 3),  Tiles(16, 32, 4, 3)),
    ("decode", "sm_80"):       (Tiles(16, 64, 4, 3),  Tiles(16, 64, 4, 3),  Tiles(16, 32, 4, 3)),
    ("decode", "small"):       (Tiles(16, 64, 4, 3),  Tiles(16, 64, 4, 2),  Tiles(16, 32, 4, 2)),
    ("decode", "fp32"):        (Tiles(16, 32, 4, 2),  Tiles(16, 32, 8, 2),  Tiles(16, 16, 8, 2)),
    ("query_grad", "sm_90"):   (Tiles(128, 64, 8, 3), Tiles(128, 32, 8, 3), Tiles(64, 16, 8, 2)),
    ("query_grad", "sm_80"):   (Tiles(64, 32, 4, 3),  Tiles(64, 32, 8, 2),  Tiles(32, 16, 8, 2)),
    ("query_grad", "small"):   (Tiles(64, 32, 4, 3),  Tiles(64, 32, 8, 2),  Tiles(32, 16, 8, 2)),
    ("query_grad", "fp32"):    (Tiles(32, 16, 8, 2),  Tiles(16, 16, 8, 2),  Tiles(16, 16, 8, 1)),
    ("key_grad", "sm_90"):     (Tiles(32, 128, 8, 3), Tiles(32, 128, 8, 2), Tiles(16, 32, 8, 2)),
    ("key_grad", "sm_80"):     (Tiles(32, 64, 4, 2),  Tiles(32, 64, 8, 2),  Tiles(16, 32, 8, 2)),
    ("key_grad", "small"):     (Tiles(32, 64, 4, 2),  Tiles(32, 64, 8, 2),  Tiles(16, 32, 8, 2)),
    ("key_grad", "fp32"):      (Tiles(16, 32, 8, 2),  Tiles(16, 16, 8, 2),  Tiles(16, 16, 8, 1)),
}
# fmt: on


@cache
def look_up_tiles(kernel: str, target: str | None, head_dim: int, element_size: int) -> Tiles:
    """The tiles of `kernel` on a chip such as "sm_90", or in the interpreter for None."""
    if target is None:
        return INTERPRETED
    chip = "fp32" if element_size == 4 else target if target in ("sm_80", "sm_90") else "small"
    return next(tiles for size, tiles in zip(HEAD_DIMS, TABLE[kernel, chip], strict=True) if head_dim <= size)
