"""What the explorer's front end draws from, in a widget or in an exported file.

A packet is deflated bytes: the length of a JSON header as a little-endian uint32, the header, and float32 values.
The header's `kind` says what the values are:

- "about": the heads' scores, [side, score, layer, head]. Its header has the tokens.
- "overview", "detail", "row" and "column": a tile of one head's map, in blocks of `tall` by `wide` tokens, over
  the queries `rows` and the keys `cols`. Each of those two is a first and a last index.
- "edge": the value of one `query` on one `key` in every head, [layer, head].
- "largest": the keys of each query's `count` largest weights, and then those weights, [2, query, count].

Outside a change, a value is exactly 0 only where the key is hidden. In this module, `view` is an `AttentionView`.
"""

import itertools
import json
import math
import zlib
from collections.abc import Mapping
from typing import Any

import numpy as np

# A tile with at most this many tokens a side is exact. The map is never narrower than this in pixels.
EXACT_TOKENS = 384
POOLED_BLOCKS = 256
CLOSE_UP = 32
EDGE_SCORE = "query on key"
WEIGHTS_AT_ONCE = 2**22


def about_packet(sides: Mapping[str, Any]) -> bytes:
    view, tables = next(iter(sides.values())), [side.scores() for side in sides.values()]
    layers, heads = tables[0]["layer"].unique().tolist(), tables[0]["head"].nunique()
    grid = list(
        itertools.product(layers, range(heads))
    )  # a layer with fewer heads gets NaN for the rest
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
    scores = [
        table.set_index(["layer", "head"]).reindex(grid)[list(view.labels)].to_numpy().T
        for table in tables
    ]
    return _pack(header, scores)


def tile_packet(
    view: Any,
    kind: str,
    side: str,
    layer: int,
    head: int,
    mode: str,
    rows: tuple[int, int],
    cols: tuple[int, int],
    blocks: int = POOLED_BLOCKS,
) -> bytes:
    """A tile that is exact if it is small, a row or a column, and otherwise pooled into at most `blocks` a side."""
    queries, keys = slice(rows[0], rows[1] + 1), slice(cols[0], cols[1] + 1)
    height, width = queries.stop - queries.start, keys.stop - keys.start
    if kind in ("row", "column") or max(height, width) <= EXACT_TOKENS:
        tall, wide, values = 1, 1, np.asarray(view.weights(layer, head, queries, keys))
    else:
        tall, wide = math.ceil(height / blocks), math.ceil(width / blocks)
        values = _rounded(
            np.asarray(view.pooled(layer, head, queries, keys, size=blocks, mode=mode))
        )
    header = {"kind": kind, "side": side, "layer": layer, "head": head, "mode": mode}
    return _pack(header | {"rows": rows, "cols": cols, "tall": tall, "wide": wide}, values)


def edge_packet(view: Any, kind: str, side: str, query: int, key: int) -> bytes:
    heads = view.scores()[["layer", "head"]]
    values = heads.assign(
        value=[float(view.weights(layer, head, query, key)) for layer, head in heads.to_numpy()]
    )
    grid = values.pivot(index="layer", columns="head", values="value")
    return _pack({"kind": kind, "side": side, "query": query, "key": key}, grid)


def opening_controls(
    view: Any, layer: int | None, head: int, score: str = "entropy"
) -> dict[str, Any]:
    """The value of each of the explorer's controls at first."""
    last = len(view.tokens) - 1
    query, key, rows, cols = last, 0, [0, last], [0, last]
    if layer is None and view.opening:
        layer, head, query, key = view.opening
        starts = (
            max(0, min(centre - CLOSE_UP // 2, last + 1 - CLOSE_UP)) for centre in (query, key)
        )
        rows, cols = ([start, min(start + CLOSE_UP - 1, last)] for start in starts)
    layer, head = view.locate(view.scores()["layer"].iloc[0] if layer is None else layer, head)
    score = view.checked_score(score, EDGE_SCORE)
    controls = {
        "side": "change" if view.sides else "",
        "score": score,
        "layer": layer,
        "head": head,
        "mode": "max",
    }
    return controls | {
        "log_scale": False,
        "query": query,
        "key": key,
        "shade": "row",
        "rows": rows,
        "cols": cols,
    }


def largest_packet(view: Any, side: str, layer: int, head: int, count: int) -> bytes:
    length = len(view.tokens)
    step, bands = max(1, WEIGHTS_AT_ONCE // length), []
    for start in range(0, length, step):
        weights = view.weights(
            layer, head, slice(start, start + step), slice(max(count, start + step))
        )
        keys = weights.abs().topk(count).indices
        bands.append(np.stack([keys, weights.gather(1, keys)]))
    header = {"kind": "largest", "side": side, "layer": layer, "head": head, "count": count}
    return _pack(header, np.concatenate(bands, axis=1))


def _rounded(values: np.ndarray) -> np.ndarray:
    """Keep 8 significant bits, which halves a packet. A pooled block shows only two digits."""
    fractions, exponents = np.frexp(values)
    return np.ldexp(np.round(fractions * 256) / 256, exponents)


def unpack(packet: bytes) -> tuple[dict[str, Any], np.ndarray]:
    data = zlib.decompress(packet)
    end = 4 + int.from_bytes(data[:4], "little")
    return json.loads(data[4:end]), np.frombuffer(data[end:], "<f4")


def _pack(header: Mapping[str, object], values: object) -> bytes:
    text = json.dumps(header, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 4)  # a Float32Array starts at a multiple of 4
    return zlib.compress(
        len(text).to_bytes(4, "little") + text + np.asarray(values, dtype="<f4").tobytes(), level=4
    )
