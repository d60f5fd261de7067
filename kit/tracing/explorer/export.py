"""The explorer as one HTML file, which needs neither Python nor a network."""

import base64
import os
from html import escape
from pathlib import Path
from typing import Any

import numpy as np

from kit.display.progress import progress
from kit.errors import KitError, as_list
from kit.tracing.explorer.front_end import saved_explorer
from kit.tracing.explorer.packets import (
    EXACT_TOKENS,
    about_packet,
    largest_packet,
    opening_controls,
    tile_packet,
)
from kit.writing import PathLike, replacing_file

# With no heads named, the file holds as many as have this many cells in all, which is under 2 MB.
DEFAULT_CELLS = 500_000
LARGEST_IN_A_HEAD = 2**15
STRIKING_SCORES = ["induction", "previous", "sink", "duplicate", "distance", "effect"]
PAGE = """<!DOCTYPE html>
<html lang="en"><head><meta charset="utf-8"><meta name="viewport" content="width=device-width">
<title>{title}</title><link rel="icon" href="data:,"><style>:root {{ color-scheme: light dark }}</style>
</head><body><h1 style="font: bold 16px system-ui; margin: 0 0 4px">{title}</h1>
<div id="explorer"></div><script>const element = document.getElementById("explorer");
{script}</script></body></html>
"""


def write_html(view: Any, path: PathLike, heads: object, title: str) -> Path:
    length, side = len(view.tokens), "change" if view.sides else ""
    chosen = _default_heads(view) if heads is None else _named_heads(view, heads)
    whole, count = (0, length - 1), min(16, max(4, LARGEST_IN_A_HEAD // length))
    with replacing_file(path) as staged:
        packets = [about_packet({side: view})]
        for layer, head in progress(chosen, desc="exporting", unit="head"):
            packets.append(
                tile_packet(view, "overview", side, layer, head, "max", whole, whole, EXACT_TOKENS)
            )
            if length > EXACT_TOKENS:
                packets.append(largest_packet(view, side, layer, head, count))
        has_opening = view.opening and tuple(view.opening[:2]) == chosen[0]
        opening = opening_controls(view, None if has_opening else chosen[0][0], chosen[0][1])
        encoded = [base64.b64encode(packet).decode() for packet in packets]
        script = saved_explorer(opening, encoded, _contents(view, len(chosen), count))
        staged.write_text(PAGE.format(title=escape(str(title)), script=script), "utf-8")
    return Path(os.path.expanduser(path))


def _named_heads(view: Any, heads: object) -> list[tuple[int, int]]:
    pairs = [as_list(pair) for pair in as_list(heads)]
    if len(pairs) == 2 and all(len(pair) == 1 for pair in pairs):
        pairs = [pairs[0] + pairs[1]]  # one pair, not in a list
    if not pairs or any(len(pair) != 2 for pair in pairs):
        raise KitError(
            f"heads must be a list of (layer, head) pairs, such as [(3, 6)]; got {heads!r}."
        )
    return list(dict.fromkeys(view.locate(*pair) for pair in pairs))


def _default_heads(view: Any) -> list[tuple[int, int]]:
    """The best head by each score, then the second best by each, and so on. That of the opening edge comes first."""
    names = [name for name in STRIKING_SCORES if name in view.labels]
    ranks = (
        view.scores()
        .set_index(["layer", "head"])[names]
        .abs()
        .rank(ascending=False, method="first")
    )
    ranks = ranks * len(names) + np.arange(len(names))
    if view.opening:
        ranks.loc[tuple(view.opening[:2])] = 0
    length = len(view.tokens)
    cells = length**2 if length <= EXACT_TOKENS else DEFAULT_CELLS // 2
    return ranks.min(axis=1).sort_values().index[: DEFAULT_CELLS // cells].tolist()


def _contents(view: Any, kept: int, count: int) -> str:
    """What the file holds, and what it leaves out."""
    total = len(view.scores())
    note = f"This file has maps for {kept:,} of {total:,} heads"
    note += "." if kept == total else ", marked with dots. The others were left out."
    if len(view.tokens) <= EXACT_TOKENS:
        note += " Every weight in them is exact."
    else:
        note += f" Each has a pooled map and every query's {count} largest weights. Smaller weights were left out."
    return note + " The two traces that this change compares were left out." * bool(view.sides)
