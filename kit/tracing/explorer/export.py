"""The explorer as one HTML file, which needs neither Python nor a network."""

import base64
import os
from collections.abc import Iterable
from html import escape
from pathlib import Path

import numpy as np

from kit.display.progress import progress
from kit.errors import KitError, as_list
from kit.tracing.explorer.controls import Controls, main_side, opening_controls
from kit.tracing.explorer.front_end import saved_explorer
from kit.tracing.explorer.packets import EXACT_TOKENS, Tile, about_packet, largest_packet
from kit.tracing.view_data import ViewData
from kit.writing import PathLike, replacing_file

# With no heads named, the file holds as many as have this many cells in all, which is under 2 MB.
DEFAULT_CELLS = 500_000
LARGEST_IN_A_HEAD = 2**15
STRIKING_SCORES = ["induction", "previous", "sink", "duplicate", "distance", "effect"]
PAGE = """<!DOCTYPE html>
<html lang="en"><head><meta charset="utf-8"><meta name="viewport" content="width=device-width">
<title>{title}</title><link rel="icon" href="data:,">
<style>:root {{ color-scheme: light dark }}</style>
</head><body><h1 style="font: bold 16px system-ui; margin: 0 0 4px">{title}</h1>
<div id="explorer"></div><script>const element = document.getElementById("explorer");
{script}</script></body></html>
"""
Head = tuple[int, int]  # with its layer first


def write_html(
    view: ViewData, path: PathLike, heads: Iterable[Head] | Head | None, title: str
) -> Path:
    chosen = _default_heads(view) if heads is None else _named_heads(view, heads)
    with replacing_file(path) as staged:
        packets = [base64.b64encode(packet).decode() for packet in _packets(view, chosen)]
        script = saved_explorer(_opening(view, chosen[0]), packets, _contents(view, len(chosen)))
        staged.write_text(PAGE.format(title=escape(str(title)), script=script), "utf-8")
    return Path(os.path.expanduser(path))


def _named_heads(view: ViewData, heads: Iterable[Head] | Head) -> list[Head]:
    pairs = [as_list(pair) for pair in as_list(heads)]
    if [len(pair) for pair in pairs] == [1, 1]:  # one pair, not in a list
        pairs = [pairs[0] + pairs[1]]
    if not pairs or any(len(pair) != 2 for pair in pairs):
        raise KitError(
            f"heads must be a list of (layer, head) pairs, such as [(3, 6)]; got {heads!r}."
        )
    return list(dict.fromkeys(view.locate(layer, head) for layer, head in pairs))


def _default_heads(view: ViewData) -> list[Head]:
    """That of the opening edge, then the best by each score, the second best by each, and so on."""
    names = [name for name in STRIKING_SCORES if name in view.labels]
    sizes = view.scores().set_index(["layer", "head"])[names].abs()
    ranks = sizes.rank(ascending=False, method="first")
    turns = ranks * len(names) + np.arange(len(names))
    if view.opening:
        turns.loc[(view.opening.layer, view.opening.head), :] = 0
    length = len(view.tokens)
    count = DEFAULT_CELLS // length**2 if length <= EXACT_TOKENS else 2
    return turns.min(axis=1).sort_values().index[:count].tolist()


def _packets(view: ViewData, heads: list[Head]) -> list[bytes]:
    side = main_side(view)
    whole = (0, len(view.tokens) - 1)
    packets = [about_packet({side: view})]
    for layer, head in progress(heads, desc="exporting", unit="head"):
        overview = Tile("overview", side, layer, head, "max", whole, whole)
        packets.append(overview.packet(view, blocks=EXACT_TOKENS))
        if len(view.tokens) > EXACT_TOKENS:
            packets.append(largest_packet(view, side, layer, head, _largest_kept(view)))
    return packets


def _largest_kept(view: ViewData) -> int:
    """How many of each query's weights a long text keeps."""
    return min(16, max(4, LARGEST_IN_A_HEAD // len(view.tokens)))


def _opening(view: ViewData, first: Head) -> Controls:
    """The file opens on its first head, and on the view's opening edge if that is in this head."""
    layer, head = first
    has_edge = view.opening is not None and (view.opening.layer, view.opening.head) == first
    return opening_controls(view, None if has_edge else layer, head)


def _contents(view: ViewData, kept: int) -> str:
    """What the file holds, and what it leaves out."""
    total = len(view.scores())
    note = f"This file has maps for {kept:,} of {total:,} heads"
    note += "." if kept == total else ", marked with dots. The others were left out."
    if len(view.tokens) <= EXACT_TOKENS:
        note += " Every weight in them is exact."
    else:
        note += f" Each has a pooled map and every query's {_largest_kept(view)} largest weights."
        note += " Smaller weights were left out."
    if view.sides:
        note += " The two traces that this change compares were left out."
    return note
