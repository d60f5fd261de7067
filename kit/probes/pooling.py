"""Pooling a map of weights that arrives a band of rows at a time."""

import math
from collections.abc import Callable, Iterable, Sequence

import torch
from torch import Tensor
from torch.nn.functional import pad


def pool_bands(bands: Iterable[tuple[int, Tensor]], height: int, width: int, size: int, mode: str) -> Tensor:
    """Pool a [height, width] map into at most [size, size] blocks, of which the last may be smaller.

    Each band is (its first row, its values), and may leave out trailing columns that are zero. "max" keeps
    the value of largest magnitude, so that a difference of two maps keeps its sign.
    """
    tall, wide = math.ceil(height / size), math.ceil(width / size)
    rows, columns = math.ceil(height / tall), math.ceil(width / wide)
    high, low = torch.zeros(2, rows, columns)
    for start, band in bands:
        # Rows are pooled first: that runs along memory, and leaves little for the slower pooling of columns.
        runs = band.tensor_split(list(range(tall - start % tall, len(band), tall)))
        used = math.ceil(band.shape[1] / wide)
        here = slice(start // tall, start // tall + len(runs)), slice(used)
        if mode == "mean":
            high[here] += _pool_runs(runs, used, wide, torch.sum)
        else:
            high[here] = high[here].maximum(_pool_runs(runs, used, wide, torch.amax))
            low[here] = low[here].minimum(_pool_runs(runs, used, wide, torch.amin))
    if mode == "mean":
        return high / torch.outer(
            torch.bincount(torch.arange(height) // tall), torch.bincount(torch.arange(width) // wide)
        )
    return torch.where(high >= -low, high, low)


def _pool_runs(runs: Sequence[Tensor], used: int, wide: int, reduce: Callable[..., Tensor]) -> Tensor:
    """[len(runs), used] on the CPU: each run of rows reduced in blocks of `wide` columns."""
    rows = torch.stack([reduce(run, dim=0) for run in runs])
    return reduce(pad(rows, (0, used * wide - rows.shape[1])).view(len(rows), used, wide), dim=2).cpu()
