"""What the explorer's front end draws from, in a widget or in an exported file.

A packet is deflated bytes: the length of a JSON header as a little-endian uint32, the header, and
float32 values. The header's `kind` says what the values are:

- "about": the heads' scores, [side, score, layer, head]. Its header has the tokens.
- "overview", "detail", "row" and "column": a tile of one head's map, in blocks of `tall` by `wide`
  tokens, over the queries `rows` and the keys `cols`. Each of those is a first and a last index.
- "edge": the value of one `query` on one `key` in every head, [layer, head].
- "largest": the keys of each query's `count` largest weights, then the weights, [2, query, count].

Outside a change, a value is exactly 0 only where the key is hidden.
"""

import itertools
import json
import math
import zlib
from collections.abc import Mapping
from dataclasses import asdict, dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from kit.tracing.view_data import ViewData

# A tile with at most so many tokens a side is exact. The map is never narrower in pixels.
EXACT_TOKENS = 384
POOLED_BLOCKS = 256
WEIGHTS_AT_ONCE = 2**22
Header = dict[str, Any]  # JSON, whose keys depend on its kind


class Packet(NamedTuple):
    header: Header
    values: np.ndarray


@dataclass(frozen=True)
class Tile:
    """Which part of which map a packet holds."""

    kind: str
    side: str
    layer: int
    head: int
    mode: str
    rows: tuple[int, int]
    cols: tuple[int, int]

    def packet(self, view: ViewData, blocks: int = POOLED_BLOCKS) -> bytes:
        """Exact if the tile is small, a row or a column. Others have at most `blocks` a side."""
        queries, keys = as_slice(self.rows), as_slice(self.cols)
        height, width = queries.stop - queries.start, keys.stop - keys.start
        if self.kind in ("row", "column") or max(height, width) <= EXACT_TOKENS:
            tall = wide = 1
            values = np.asarray(view.weights(self.layer, self.head, queries, keys))
        else:
            tall, wide = math.ceil(height / blocks), math.ceil(width / blocks)
            pooled = view.pooled(self.layer, self.head, queries, keys, size=blocks, mode=self.mode)
            values = _rounded(np.asarray(pooled))
        return _pack(asdict(self) | {"tall": tall, "wide": wide}, values)


@dataclass(frozen=True)
class EdgeInEveryHead:
    side: str
    query: int
    key: int
    kind: str = "edge"

    def packet(self, view: ViewData) -> bytes:
        heads = view.scores()[["layer", "head"]]
        values = [float(view.weights(*head, self.query, self.key)) for head in heads.to_numpy()]
        grid = heads.assign(value=values).pivot(index="layer", columns="head", values="value")
        return _pack(asdict(self), grid)


def about_packet(sides: Mapping[str, ViewData]) -> bytes:
    view = next(iter(sides.values()))
    table = view.scores()
    layers = table["layer"].unique().tolist()
    heads = table["head"].nunique()
    header = {
        "kind": "about",
        "tokens": list(view.tokens),
        "marks": dict(view.marks),
        "quantity": view.quantity,
        "sides": list(sides),
        "signed": view.signed and not view.sides,
        "padding": list(view.padding),
        "captions": [side.caption for side in sides.values()],
        "scores": dict(view.labels),
        "layers": layers,
        "heads": heads,
    }
    # A layer with fewer heads gets NaN for the rest.
    grid = list(itertools.product(layers, range(heads)))
    scores = []
    for side in sides.values():
        by_head = side.scores().set_index(["layer", "head"]).reindex(grid)
        scores.append(by_head[list(view.labels)].to_numpy().T)
    return _pack(header, scores)


def largest_packet(view: ViewData, side: str, layer: int, head: int, count: int) -> bytes:
    length = len(view.tokens)
    step = max(1, WEIGHTS_AT_ONCE // length)
    bands = []
    for start in range(0, length, step):
        stop = start + step
        weights = view.weights(layer, head, slice(start, stop), slice(max(count, stop)))
        keys = weights.abs().topk(count).indices
        bands.append(np.stack([keys, weights.gather(1, keys)]))
    header = {"kind": "largest", "side": side, "layer": layer, "head": head, "count": count}
    return _pack(header, np.concatenate(bands, axis=1))


def as_slice(ends: tuple[int, int]) -> slice:
    first, last = ends
    return slice(first, last + 1)


def _rounded(values: np.ndarray) -> np.ndarray:
    """Keep 8 significant bits, which halves a packet. A pooled block shows only two digits."""
    fractions, exponents = np.frexp(values)
    return np.ldexp(np.round(fractions * 256) / 256, exponents)


def _pack(header: Header, values: ArrayLike) -> bytes:
    text = json.dumps(header, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 4)  # a Float32Array starts at a multiple of 4
    size = len(text).to_bytes(4, "little")
    floats = np.asarray(values, dtype="<f4").tobytes()
    return zlib.compress(size + text + floats, level=4)


def unpack(packet: bytes) -> Packet:
    data = zlib.decompress(packet)
    end = 4 + int.from_bytes(data[:4], "little")
    return Packet(json.loads(data[4:end]), np.frombuffer(data[end:], "<f4"))
