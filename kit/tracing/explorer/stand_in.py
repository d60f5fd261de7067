"""What stands for the explorer in a saved notebook: a picture, and a script that draws the same view."""

import base64
import math
import textwrap
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd
from matplotlib import patches

from kit.display.figures import as_png, colour, layer_map, new_figure
from kit.display.pictures import PICTURE_WIDTH
from kit.display.shaded_text import token_label
from kit.tracing.explorer.front_end import saved_explorer
from kit.tracing.explorer.packets import CLOSE_UP, EDGE_SCORE, unpack

WIDGET_ID = "kit.views.explorer.Explorer"  # Saved notebooks hold this string, so it never changes.
PACKETS = ("about", "overview", "detail", "row", "column", "edge")
NOTE = "This view was saved with the notebook. Run the cell to see other heads, and exact weights anywhere."
TRUST = "This is a picture of the saved view. Trust the notebook, or run its cell, to bring the explorer to life."


def explorer_stand_in(state: Mapping[str, Any], buffers: Mapping[str, str]) -> list[dict[str, str]]:
    packets = [buffers[kind] for kind in PACKETS if buffers.get(kind)]
    picture = saved_picture(state["view"], [base64.b64decode(packet) for packet in packets])
    return [
        {
            "image/png": base64.b64encode(picture).decode(),
            "text/plain": "A saved view of the explorer.",
        },
        {"application/javascript": saved_explorer(state["view"], packets, NOTE), "text/plain": ""},
    ]


def saved_picture(view: Mapping[str, Any], packets: Sequence[bytes]) -> bytes:
    """A PNG of an explorer whose controls are at `view`, drawn from its packets alone."""
    found = {header["kind"]: (header, values) for header, values in map(unpack, packets)}
    (about, scores), figure = found["about"], new_figure(PICTURE_WIDTH / 90, 4.4)
    heads, weights = figure.subplots(1, 2, width_ratios=[1, 2])
    side, change = about["sides"].index(view["side"]), "change in " * (view["side"] == "change")

    def colours(values: np.ndarray) -> dict[str, Any]:
        peak, signed = max(np.nan_to_num(np.abs(values)).max(), 1e-9), change or about.get("signed")
        return {
            "cmap": "RdBu_r" if signed else "magma_r",
            "vmin": -peak if signed else 0,
            "vmax": peak,
        }

    name, shape = view["score"], (len(about["layers"]), about["heads"])
    if name == EDGE_SCORE:
        values = found["edge"][1] if "edge" in found else np.full(shape, np.nan)
    else:
        values = scores.reshape(len(about["sides"]), len(about["scores"]), -1)[
            side, list(about["scores"]).index(name)
        ]
    grid = pd.DataFrame(values.reshape(shape), about["layers"]).rename_axis(columns="head")
    layer_map(heads, grid, "heads", change + about["scores"].get(name, name), **colours(values))
    corner = view["head"] - 0.5, about["layers"].index(view["layer"]) - 0.5
    heads.add_patch(patches.Rectangle(corner, 1, 1, fill=False, color=colour(2), linewidth=2.5))

    tiles = [found[kind] for kind in ("overview", "detail") if kind in found]
    region = ("side", "layer", "head", "rows", "cols")
    if tiles := [
        one
        for one in tiles
        if one[0]["kind"] == "overview" or all(one[0][key] == view[key] for key in region)
    ]:
        (tile, values), (top, bottom), (left, right) = tiles[-1], view["rows"], view["cols"]
        rows, cols = (
            np.arange(a, b + 1, max(1, (b - a) // 1024)) for a, b in ((top, bottom), (left, right))
        )
        blocks = values.reshape(
            -1, math.ceil((tile["cols"][1] + 1 - tile["cols"][0]) / tile["wide"])
        )
        blocks = blocks[(rows - tile["rows"][0]) // tile["tall"]][
            :, (cols - tile["cols"][0]) // tile["wide"]
        ]
        extent = left - 0.5, right + 0.5, bottom + 0.5, top - 0.5
        image = weights.imshow(
            blocks, extent=extent, aspect="auto", interpolation="nearest", **colours(blocks)
        )
        figure.colorbar(image, ax=weights, label=change + about["quantity"])
        for axis, shown, rotation in ((weights.xaxis, cols, 90), (weights.yaxis, rows, 0)):
            if len(shown) <= CLOSE_UP:
                labels = [token_label(about["tokens"][index], 10) for index in shown]
                axis.set_ticks(shown, labels, fontsize=6, rotation=rotation, parse_math=False)
        weights.set(xlabel=f"keys {left:,} to {right:,}", ylabel=f"queries {top:,} to {bottom:,}")
    weights.set_title(f"layer {view['layer']}, head {view['head']}")
    figure.suptitle(
        textwrap.shorten(about.get("captions", [""] * 3)[side], 140),
        fontsize="small",
        parse_math=False,
    )
    figure.supxlabel(TRUST, fontsize="small")
    return as_png(figure)
