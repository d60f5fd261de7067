"""Weights and cache against a device's memory: a figure, and a widget around it."""

import math
from collections.abc import Callable

import ipywidgets as widgets
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.patches import Patch

from kit.display.figures import GREY, as_png, colour, figure_and_axes, legend_under
from kit.display.widgets import Panel, compact, row

LONGEST = 2**31
LARGEST_BATCH = 2**20
HATCH = "///"


def plot_memory(
    table: pd.DataFrame, length: int, memory_gb: float, title: str, *, ax: Axes | None = None
) -> Figure:
    """A bar for each row of `MemoryEstimate.table`, joined with its `lengths`."""
    figure, ax = figure_and_axes(ax, 8.5, 1.6 + 0.3 * len(table))
    rows = range(len(table))
    weights = table["weights_gb"]
    hatches = [HATCH if is_past else "" for is_past in table["max_length"] < length]
    ax.barh(rows, weights, color=colour(0), hatch=hatches)
    bars = ax.barh(rows, table["cache_gb"], left=weights, color=colour(4), hatch=hatches)
    totals = list(map(_total_label, table["total_gb"], table["fits"]))
    ax.bar_label(bars, totals, padding=3, fontsize="small", bbox={"color": "white", "pad": 0})
    limit = ax.axvline(memory_gb, color=GREY, linestyle="--", label="memory")

    widest = max(table["total_gb"].max(), memory_gb)
    ax.set(xlabel="GB", xlim=(0, 1.3 * widest), title=title)
    ax.set_yticks(rows, [_shortened(label) for label in table.index], parse_math=False)
    ax.invert_yaxis()
    right = ax.secondary_yaxis("right", ylabel="most tokens that fit")
    right.set_yticks(rows, [_tokens_label(tokens) for tokens in table["longest"]])

    handles = [
        Patch(color=colour(0), label="weights"),
        Patch(color=colour(4), label="KV cache"),
        limit,
    ]
    if any(hatches):
        handles.append(Patch(facecolor="white", hatch=HATCH, label="past its length limit"))
    legend_under(ax, handles=handles, ncols=4)
    return figure


def _total_label(total_gb: float, fits: bool) -> str:
    return f"{total_gb:,.1f}" if fits else f"{total_gb:,.1f}, too large"


def _tokens_label(tokens: int) -> str:
    return {0: "none", LONGEST: "any"}.get(tokens, f"{tokens:,}")


def _shortened(label: str) -> str:
    return label if len(label) < 40 else "..." + label[-36:]


class MemoryPanel(Panel):
    """`controls` holds each setting under the name that `plot` takes it by."""

    def __init__(
        self, plot: Callable[..., Figure], length: int, dtype: str, batch: int, memory_gb: float
    ) -> None:
        super().__init__(self._redraw)
        self._plot = plot
        dtypes = list(dict.fromkeys(["float32", "bfloat16", "int8", "int4", dtype]))
        most_memory = max(1e6, math.ceil(memory_gb))
        self.controls = {
            "length": widgets.BoundedIntText(
                length, min=1, max=LONGEST, description="tokens", **compact(170)
            ),
            "dtype": widgets.Dropdown(
                options=dtypes, value=dtype, description="weights", **compact(160)
            ),
            "batch": widgets.BoundedIntText(
                batch, min=1, max=LARGEST_BATCH, description="batch", **compact(120)
            ),
            "memory_gb": widgets.BoundedFloatText(
                memory_gb, min=0, max=most_memory, description="memory (GB)", **compact(180)
            ),
        }
        self.picture = widgets.Image(format="png", layout={"width": "765px", "max_width": "100%"})
        self.follow(*self.controls.values())
        self.show(row(*self.controls.values(), self.status), self.picture)
        self._redraw()

    def _redraw(self) -> None:
        settings = {name: control.value for name, control in self.controls.items()}
        picture = as_png(self._plot(**settings))
        self.picture.value = picture
        self.snapshot.value = picture
