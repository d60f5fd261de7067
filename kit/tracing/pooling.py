"""Pooling a head's map into blocks, from one band of its rows at a time."""

import math
from collections.abc import Callable, Iterable, Sequence

import torch
from torch import Tensor
from torch.nn.functional import pad


def pool_bands(
    bands: Iterable[tuple[int, Tensor]], height: int, width: int, size: int, mode: str
) -> Tensor:
    """Pool a [height, width] map into at most [size, size] blocks. The last ones may be smaller.

    Each band is its first row and its values, and may leave out trailing columns that are zero.
    "max" keeps the value of largest magnitude, so that a difference of two maps keeps its sign.
    """
    tall, wide = math.ceil(height / size), math.ceil(width / size)
    block_heights = torch.bincount(torch.arange(height) // tall)
    block_widths = torch.bincount(torch.arange(width) // wide)
    shape = len(block_heights), len(block_widths)
    total, high, low = torch.zeros(3, *shape)
    for start, band in bands:
        cuts = range(tall - start % tall, len(band), tall)
        runs = band.tensor_split(list(cuts))
        top = start // tall
        here = slice(top, top + len(runs)), slice(math.ceil(band.shape[1] / wide))
        if mode == "mean":
            total[here] += _pool_runs(runs, wide, torch.sum)
        else:
            high[here] = high[here].maximum(_pool_runs(runs, wide, torch.amax))
            low[here] = low[here].minimum(_pool_runs(runs, wide, torch.amin))
    if mode == "mean":
        return total / torch.outer(block_heights, block_widths)
    return torch.where(high >= -low, high, low)


def _pool_runs(runs: Sequence[Tensor], wide: int, reduce: Callable[..., Tensor]) -> Tensor:
    """[runs, blocks] on the CPU: each run of rows, reduced in blocks of `wide` columns."""
    # Rows go first: that runs along memory, and leaves little for the slower pooling of columns.
    rows = torch.stack([reduce(run, dim=0) for run in runs])
    blocks = math.ceil(rows.shape[1] / wide)
    rows = pad(rows, (0, blocks * wide - rows.shape[1]))
    return reduce(rows.view(len(rows), blocks, wide), dim=2).cpu()
