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


def plot_memory(
    table: pd.DataFrame, length: int, memory_gb: float, title: str, *, ax: Axes | None = None
) -> Figure:
    """A bar for each row of `MemoryEstimate.table`, joined with its `lengths`."""
    figure, ax = figure_and_axes(ax, 8.5, 1.6 + 0.3 * len(table))
    rows = range(len(table))
    hatch = ["///" if past else "" for past in table["max_length"] < length]
    ax.barh(rows, table["weights_gb"], color=colour(0), hatch=hatch)
    bars = ax.barh(rows, table["cache_gb"], left=table["weights_gb"], color=colour(4), hatch=hatch)
    totals = [
        f"{total:,.1f}" + ("" if fits else ", too large")
        for total, fits in table[["total_gb", "fits"]].to_numpy()
    ]
    ax.bar_label(bars, totals, padding=3, fontsize="small", bbox={"color": "white", "pad": 0})
    line = ax.axvline(memory_gb, color=GREY, linestyle="--", label="memory")
    ax.set_yticks(
        rows,
        [label if len(label) < 40 else "..." + label[-36:] for label in table.index],
        parse_math=False,
    )
    ax.set(xlabel="GB", xlim=(0, 1.3 * max(table["total_gb"].max(), memory_gb)), title=title)
    ax.invert_yaxis()
    longest = [
        "any" if tokens == LONGEST else f"{tokens:,}" if tokens else "none"
        for tokens in table["longest"]
    ]
    ax.secondary_yaxis("right", ylabel="most tokens that fit").set_yticks(rows, longest)
    past = Patch(facecolor="white", hatch="///", label="past its length limit")
    handles = [
        Patch(color=colour(0), label="weights"),
        Patch(color=colour(4), label="KV cache"),
        line,
    ]
    handles += [past] * any(hatch)
    legend_under(ax, handles=handles, ncols=4)
    return figure


class MemoryPanel(Panel):
    """`controls` holds each setting under the name that `plot` takes it by."""

    def __init__(
        self, plot: Callable[..., Figure], length: int, dtype: str, batch: int, memory_gb: float
    ) -> None:
        super().__init__(self._redraw)
        dtypes = list(dict.fromkeys(["float32", "bfloat16", "int8", "int4", dtype]))
        self._plot = plot
        self.controls = {
            "length": widgets.BoundedIntText(
                length, min=1, max=LONGEST, description="tokens", **compact(170)
            ),
            "dtype": widgets.Dropdown(
                options=dtypes, value=dtype, description="weights", **compact(160)
            ),
            "batch": widgets.BoundedIntText(
                batch, min=1, max=2**20, description="batch", **compact(120)
            ),
            "memory_gb": widgets.BoundedFloatText(
                memory_gb,
                min=0,
                max=max(1e6, math.ceil(memory_gb)),
                description="memory (GB)",
                **compact(180),
            ),
        }
        self.picture = widgets.Image(format="png", layout={"width": "765px", "max_width": "100%"})
        self.follow(*self.controls.values())
        self.show(row(*self.controls.values(), self.status), self.picture)
        self._redraw()

    def _redraw(self) -> None:
        figure = self._plot(**{name: control.value for name, control in self.controls.items()})
        self.picture.value = self.snapshot.value = as_png(figure)
