"""Pooling a map of weights that arrives a band of rows at a time."""

import math
from collections.abc import Iterable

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
        used = math.ceil(band.shape[1] / wide)
        blocks = pad(band, (0, used * wide - band.shape[1])).view(len(band), used, wide)
        # Not `expand`: torch's fast path for such an index goes wrong when the source is narrower than the result.
        target = (torch.arange(start, start + len(band)) // tall)[:, None].repeat(1, used)
        if mode == "mean":
            high.scatter_add_(0, target, blocks.sum(dim=2).cpu())
        else:
            high.scatter_reduce_(0, target, blocks.amax(dim=2).cpu(), "amax")
            low.scatter_reduce_(0, target, blocks.amin(dim=2).cpu(), "amin")
    if mode == "mean":
        return high / torch.outer(
            torch.bincount(torch.arange(height) // tall), torch.bincount(torch.arange(width) // wide)
        )
    return torch.where(high >= -low, high, low)
