"""What stands for the explorer in a saved notebook: a picture, and a script that draws the view."""

import base64
import math
import textwrap
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import pandas as pd
from matplotlib.axes import Axes

from kit.display.figures import DPI, as_png, layer_map, new_figure
from kit.display.pictures import PICTURE_WIDTH
from kit.display.saved_notebook import JsonObject
from kit.display.shaded_text import token_label
from kit.tracing.explorer.controls import CLOSE_UP, EDGE_SCORE, Controls
from kit.tracing.explorer.front_end import saved_explorer
from kit.tracing.explorer.packets import Header, Packet, unpack
from kit.tracing.view_plots import Colours, colours_for, outline_head

WIDGET_ID = "kit.views.explorer.Explorer"  # Saved notebooks hold this string, so it never changes.
PACKETS = ("about", "overview", "detail", "row", "column", "edge")
SAMPLES = 1024  # of a long axis, which is more than the picture has pixels
NOTE = (
    "This view was saved with the notebook. Run the cell to see other heads, and exact weights "
    "anywhere."
)
TRUST = (
    "This is a picture of the saved view. Trust the notebook, or run its cell, to bring the "
    "explorer to life."
)


def explorer_stand_in(state: JsonObject, buffers: Mapping[str, str]) -> list[dict[str, str]]:
    controls = state["view"]
    packets = [buffers[kind] for kind in PACKETS if buffers.get(kind)]
    picture = saved_picture(controls, [base64.b64decode(packet) for packet in packets])
    encoded = base64.b64encode(picture).decode()
    return [
        {"image/png": encoded, "text/plain": "A saved view of the explorer."},
        {"application/javascript": saved_explorer(controls, packets, NOTE), "text/plain": ""},
    ]


def saved_picture(controls: Controls, packets: Sequence[bytes]) -> bytes:
    """A PNG of an explorer, drawn from its controls and its packets alone."""
    saved = _SavedView(controls, {one.header["kind"]: one for one in map(unpack, packets)})
    figure = new_figure(PICTURE_WIDTH / DPI, 4.4)
    heads, weights = figure.subplots(1, 2, width_ratios=[1, 2])
    saved.draw_heads(heads)
    saved.draw_map(weights)
    figure.suptitle(textwrap.shorten(saved.caption, 140), fontsize="small", parse_math=False)
    figure.supxlabel(TRUST, fontsize="small")
    return as_png(figure)


@dataclass(frozen=True)
class _SavedView:
    """An older notebook's "about" has no `captions` and no `signed`."""

    controls: Controls
    packets: Mapping[str, Packet]  # by kind

    @property
    def about(self) -> Header:
        return self.packets["about"].header

    @property
    def side(self) -> int:
        return self.about["sides"].index(self.controls["side"])

    @property
    def caption(self) -> str:
        return self.about["captions"][self.side] if "captions" in self.about else ""

    def draw_heads(self, ax: Axes) -> None:
        layers = self.about["layers"]
        values = self._head_values()
        grid = pd.DataFrame(values, layers).rename_axis(columns="head")
        score = self.controls["score"]
        label = self._named(self.about["scores"].get(score, score))
        layer_map(ax, grid, "heads", label, **self._colours(values))
        outline_head(ax, layers.index(self.controls["layer"]), self.controls["head"])

    def draw_map(self, ax: Axes) -> None:
        ax.set_title(f"layer {self.controls['layer']}, head {self.controls['head']}")
        tile = self._sharpest_tile()
        if tile is None:
            return
        top, bottom = self.controls["rows"]
        left, right = self.controls["cols"]
        queries, keys = _samples(top, bottom), _samples(left, right)
        values = _values_at(tile, queries, keys)
        extent = left - 0.5, right + 0.5, bottom + 0.5, top - 0.5
        colours = self._colours(values)
        image = ax.imshow(values, extent=extent, aspect="auto", interpolation="nearest", **colours)
        ax.figure.colorbar(image, ax=ax, label=self._named(self.about["quantity"]))
        for axis, shown, rotation in ((ax.xaxis, keys, 90), (ax.yaxis, queries, 0)):
            if len(shown) <= CLOSE_UP:
                labels = [token_label(self.about["tokens"][index], 10) for index in shown]
                axis.set_ticks(shown, labels, fontsize=6, rotation=rotation, parse_math=False)
        ax.set(xlabel=f"keys {left:,} to {right:,}", ylabel=f"queries {top:,} to {bottom:,}")

    def _head_values(self) -> np.ndarray:
        """[layers, heads]"""
        shape = len(self.about["layers"]), self.about["heads"]
        score = self.controls["score"]
        if score != EDGE_SCORE:
            names = list(self.about["scores"])
            scores = self.packets["about"].values.reshape(-1, len(names), *shape)
            return scores[self.side, names.index(score)]
        if "edge" in self.packets:
            return self.packets["edge"].values.reshape(shape)
        return np.full(shape, np.nan)

    def _sharpest_tile(self) -> Packet | None:
        """The detail, unless it is left over from another part of the map, or else the overview."""
        detail = self.packets.get("detail")
        place = ("side", "layer", "head", "rows", "cols")
        if detail and all(detail.header[name] == self.controls.get(name) for name in place):
            return detail
        return self.packets.get("overview")

    def _named(self, quantity: str) -> str:
        return f"change in {quantity}" if self.controls["side"] == "change" else quantity

    def _colours(self, values: np.ndarray) -> Colours:
        signed = self.controls["side"] == "change" or self.about.get("signed", False)
        return colours_for(values, signed)


def _samples(first: int, last: int) -> np.ndarray:
    step = max(1, (last - first) // SAMPLES)
    return np.arange(first, last + 1, step)


def _values_at(tile: Packet, queries: np.ndarray, keys: np.ndarray) -> np.ndarray:
    """[queries, keys]: the value of the block in which each cell lies."""
    top, _ = tile.header["rows"]
    left, right = tile.header["cols"]
    tall, wide = tile.header["tall"], tile.header["wide"]
    blocks = tile.values.reshape(-1, math.ceil((right + 1 - left) / wide))
    return blocks[np.ix_((queries - top) // tall, (keys - left) // wide)]
