"""Holding `tl.multiple_of`, `tl.max_contiguous` and `tl.max_constancy` to the values they describe.

The compiler trusts them, and moves 16 bytes at once where they allow it.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from kit.errors import KitError
from kit.kernels.observer import Access, Hint
from kit.workbench.source_lines import Line

VECTOR_BYTES = 16
TRUSTED = "The compiler trusts it, so a GPU would load or store at wrong addresses"


class RaggedEdge(NamedTuple):
    """Offsets that are called contiguous, but wrap round to 0 or stop at the end of a tensor.

    Most matmuls do this. It does harm only where one vector would span the break.
    """

    steps: np.ndarray  # from each offset to the next
    lane: int  # the first after the break
    line: Line

    def check(self, access: Access) -> None:
        if self.lane * access.itemsize % VECTOR_BYTES == 0:
            return
        for axis, size in enumerate(access.pointers.shape):
            if size != len(self.steps) + 1:
                continue
            rows = _rows(access.pointers, axis)
            is_along_it = np.array_equal(np.diff(rows[0]), self.steps * access.itemsize)
            is_aligned = not (rows[:, 0] % VECTOR_BYTES).any()
            if is_along_it and is_aligned and _rows(access.live, axis)[:, self.lane].any():
                raise KitError(
                    f"A tl.max_contiguous is false from lane {self.lane} on. {TRUSTED}.\n"
                    f"  at {self.line}"
                )


def check_hint(
    hint: Hint, values: np.ndarray, claims: Sequence[int], step: int, line: Line
) -> list[RaggedEdge]:
    """Raise if the hint is false, unless only later accesses can show whether that matters."""
    if len(claims) != values.ndim:
        raise KitError(f"tl.{hint} needs one number for each dimension; got {list(claims)}.")
    if hint == "multiple_of":
        _check_multiples(values.astype(np.int64), claims, step)
        return []

    edges = []
    for axis, claim in enumerate(claims):
        rows = _rows(values, axis)
        steps = np.diff(rows)
        within_a_group = np.arange(1, rows.shape[1]) % claim != 0
        breaks = within_a_group & (steps != (step if hint == "max_contiguous" else 0))
        if not breaks.any():
            continue
        row, lane = np.argwhere(breaks)[0]
        at_an_edge = (rows[:, 1:] == 0) | (steps == 0)
        if hint == "max_constancy" or (breaks & ~at_an_edge).any() or rows[row, 0] % claim:
            raise KitError(
                f"tl.{hint} promises groups of {claim}, but {rows[row, lane]} is followed by "
                f"{rows[row, lane + 1]}. {TRUSTED}."
            )
        edges.append(RaggedEdge(steps[row] // step, int(lane) + 1, line))
    return edges


def _check_multiples(values: np.ndarray, claims: Sequence[int], step: int) -> None:
    """The hint speaks only of the first value of each contiguous run."""
    follows = np.zeros(values.shape, bool)
    along_runs = []
    for axis, claim in enumerate(claims):
        steps = np.diff(values, axis=axis, prepend=values.take([0], axis) - 2 * step)
        follows |= (steps == step) | (steps == 0)
        if (steps == step).any():
            along_runs.append(claim)
    claim = max(along_runs or claims)
    false = values[~follows & (values % claim != 0)]
    if false.size:
        raise KitError(
            f"tl.multiple_of promises a multiple of {claim}, but a value is {false[0] % claim} "
            f"past one. {TRUSTED}."
        )


def _rows(tile: np.ndarray, axis: int) -> np.ndarray:
    return np.moveaxis(tile, axis, -1).reshape(-1, tile.shape[axis]).astype(np.int64)
