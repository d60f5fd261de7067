"""The bytes that a model's weights and its cache take."""

import math
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

from kit.dtypes import bits_of

GROUP_SIZE, ROW_MULTIPLE = 32, 64  # what `kit.quantize` pads an int4 matrix to, by default
Shapes = Mapping[tuple[int, int], int]  # how many matrices there are of each [rows, width]


class LayerCache(NamedTuple):
    """The numbers that one layer caches for one sequence. Some recurrent states stay in fp32 whatever the dtype."""

    per_token: int
    most_tokens: int | None
    state: int
    fp32_state: int


class Weights(NamedTuple):
    total: int
    matrices: Shapes  # of the linear layers and the experts
    tables: Shapes  # the embedding and the head, counted once if they are tied


def weight_bytes(weights: Weights, dtype: Any) -> int:
    """Below 16 bits, this is what `kit.quantize` holds. It keeps the embedding and the head in int8."""
    if (bits := bits_of(dtype)) >= 16:
        return weights.total * bits // 8
    total = 2 * weights.total
    for shapes, packed in (
        (weights.matrices, _int8_bytes if bits == 8 else _int4_bytes),
        (weights.tables, _int8_bytes),
    ):
        total += sum(count * (packed(rows, width) - 2 * rows * width) for (rows, width), count in shapes.items())
    return total


def _int8_bytes(rows: int, width: int) -> int:
    """Each row has its scale in fp32 and in bf16."""
    return rows * (width + 6)


def _int4_bytes(rows: int, width: int) -> int:
    """Each row has an fp32 scale, and each group two bf16 numbers."""
    groups = math.ceil(rows / ROW_MULTIPLE) * ROW_MULTIPLE * math.ceil(width / GROUP_SIZE)
    return groups * (GROUP_SIZE // 2 + 4) + 4 * rows


def cache_bytes(layers: Iterable[LayerCache], length: int, dtype: Any) -> int:
    """For one sequence."""
    bits = bits_of(dtype)
    return sum(
        (layer.per_token * min(length, layer.most_tokens or length) + layer.state) * bits // 8 + layer.fp32_state * 4
        for layer in layers
    )
