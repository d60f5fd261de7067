"""The bytes that a model's weights and its cache take."""

import math
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

from kit.config.rehearsal import LayerCache
from kit.dtypes import bits_of

GROUP_SIZE = 32  # the default of `kit.quantize`
Shapes = Mapping[tuple[int, int], int]  # how many matrices there are of each [rows, width]


class Weights(NamedTuple):
    total: int
    matrices: Shapes  # of the linear layers and the experts
    tables: Shapes  # the embedding and the head, counted once if they are tied


def weight_bytes(weights: Weights, dtype: Any) -> int:
    """As `kit.quantize` holds them: an fp32 scale for each row and, in int4, two bf16 numbers for each group."""
    if (bits := bits_of(dtype)) >= 16:
        return weights.total * bits // 8

    def packed(shapes: Shapes, bits: int) -> int:
        def row_bytes(width: int) -> int:
            return 4 + (width if bits == 8 else math.ceil(width / GROUP_SIZE) * (GROUP_SIZE // 2 + 4))

        return sum(count * rows * (row_bytes(width) - 2 * width) for (rows, width), count in shapes.items())

    return 2 * weights.total + packed(weights.matrices, bits) + packed(weights.tables, 8)


def cache_bytes(layers: Iterable[LayerCache], length: int, dtype: Any) -> int:
    """For one sequence."""
    bits = bits_of(dtype)
    return sum(
        (layer.per_token * min(length, layer.most_tokens or length) + layer.state) * bits // 8 + layer.fp32_state * 4
        for layer in layers
    )
