"""Figures of attention: every head's score, one head's map, and one query's weights."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.colors import LogNorm, Normalize, SymLogNorm
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from kit.display.figures import GREY, SCORE_LABELS, colour, figure_and_axes, layer_map, legend
from kit.display.shaded_text import ShadedText, strongest, token_label
from kit.display.summaries import Summarized
from kit.errors import KitError, check_choice, check_index
from kit.writing import PathLike

if TYPE_CHECKING:
    from kit.tracing.explorer.widget import Explorer

MOST_LABELS = 40
MOST_BLOCKS = 256
LOG_FLOOR = 1e-4
RECEIVED_RANGE = 1e3
EVERYTHING = slice(None)


@dataclass(frozen=True, repr=False, eq=False)
class AttentionView(Summarized):
    """Ways to look at the attention on one text. `Trace.view` makes one.

    The callbacks have the signatures of `Trace.head_scores`, `pooled`, `weights` and `received`. A view of a
    change holds the two views that it compares in `sides`. `marks` names positions, such as the end of a prompt,
    and `quantity` names what `weights` gives.
    """

    tokens: Sequence[str]
    scores: Callable[[], pd.DataFrame]
    pooled: Callable[..., Any]
    weights: Callable[..., Any]
    depth: int  # of the model, from which a negative layer counts
    sides: Mapping[str, "AttentionView"] = field(default_factory=dict)
    marks: Mapping[str, int] = field(default_factory=dict)
    quantity: str = "weight"
    received: Callable[..., pd.DataFrame] = field(kw_only=True)
    labels: Mapping[str, str] = field(
        default_factory=SCORE_LABELS.copy
    )  # of the columns of `scores`
    signed: bool = False
    caption: str = ""  # the model and its patches
    padding: Sequence[int] = ()
    opening: Sequence[int] | None = (
        None  # the layer, head, query and key at which the explorer opens
    )

    def change_to(self, after: "AttentionView", pooled: Callable[..., object]) -> "AttentionView":
        """`after` minus this view. Pooling does not commute with that, so the caller pools the difference."""

        def scores() -> pd.DataFrame:
            table, old = after.scores(), self.scores()
            return table.assign(**{score: table[score] - old[score] for score in SCORE_LABELS})

        def weights(*where: Any) -> Any:
            return after.weights(*where) - self.weights(*where)

        def received(**options: object) -> pd.DataFrame:
            return after.received(**options) - self.received(**options)

        sides = {"before": self, "after": after}
        change = replace(
            after, scores=scores, pooled=pooled, weights=weights, received=received, sides=sides
        )
        caption = (
            f"The change is after minus before. Before: {self.caption}. After: {after.caption}."
        )
        return replace(change, signed=True, caption=caption)

    def locate(self, layer: int, head: int) -> tuple[int, int]:
        """A layer and head of this view, checked. Negative numbers count from the model's last."""
        scores, layer = self.scores(), check_index("layer", layer, self.depth)
        if layer not in (layers := scores["layer"].unique().tolist()):
            raise KitError(f"This trace has layers {layers}, and not layer {layer}.")
        return layer, check_index("head", head, int((scores["layer"] == layer).sum()))

    def checked_score(self, score: str, *others: str) -> str:
        """The default, "entropy", stands for the first score in a view of effects, which has no entropy."""
        return (
            next(iter(self.labels))
            if score == "entropy"
            else check_choice("score", score, [*self.labels, *others])
        )

    def explore(
        self, layer: int | None = None, head: int = 0, *, score: str = "entropy"
    ) -> "Explorer":
        """A widget that links the grid of heads, one head's map and the shaded text."""
        from kit.tracing.explorer.widget import Explorer

        return Explorer(self, layer, head, score)

    def to_html(
        self, path: PathLike, heads: object = None, *, title: str = "Attention explorer"
    ) -> Path:
        """Write the explorer as one file, with maps for `heads`: a list of (layer, head).

        By default it takes the heads with the highest scores, as many as fit in about 2 MB. For a text of over
        384 tokens, each head keeps a pooled map and every query's largest weights. The page names the model and its
        patches, and says what it lacks.
        """
        from kit.tracing.explorer.export import write_html

        return write_html(self, path, heads, title)

    def plot_heads(
        self,
        score: str | pd.DataFrame | pd.Series = "entropy",
        *,
        ax: Axes | None = None,
        cax: Axes | None = None,
    ) -> Figure:
        """Every head, coloured by a column of `head_scores`, or by a table of your own. `cax` takes the colour bar.

        Such a table has `layer` and `head`, as columns or as its index, and one column of numbers.
        """
        if isinstance(score, str):
            score = self.checked_score(score)
            grid = self.scores().pivot(index="layer", columns="head", values=score)
            title, label, signed = (
                self._named(f"{score} score"),
                self._named(self.labels[score]),
                self.signed,
            )
        else:
            title, grid = _as_grid(score)
            label, signed = title, bool((grid < 0).any(axis=None))
        colours = replace(self, signed=signed)._colours(
            np.nan_to_num(grid.abs().to_numpy()).max(), log=False
        )
        return layer_map(figure_and_axes(ax, 5.0, 4.0)[1], grid, title, label, cax, **colours)

    def plot_map(
        self,
        layer: int,
        head: int,
        rows: slice = EVERYTHING,
        cols: slice = EVERYTHING,
        *,
        mode: str = "max",
        log: bool = False,
        ax: Axes | None = None,
        cax: Axes | None = None,
    ) -> Figure:
        """One head's weights, pooled to fit the axes. Tokens are labelled when there are 40 or fewer."""
        layer = check_index("layer", layer, self.depth)
        figure, ax = figure_and_axes(ax, 6.4, 5.2)
        # With more blocks than pixels, resampling could drop the one strong cell.
        size = max(1, min(MOST_BLOCKS, int(0.7 * min(ax.bbox.width, ax.bbox.height))))
        blocks = np.asarray(self.pooled(layer, head, rows, cols, size=size, mode=mode))
        queries, keys = range(len(self.tokens))[rows], range(len(self.tokens))[cols]
        tall, wide = math.ceil(len(queries) / size), math.ceil(len(keys) / size)
        left, top = keys.start - 0.5, queries.start - 0.5
        image = ax.imshow(
            np.maximum(blocks, LOG_FLOOR) if log and not self.signed else blocks,
            extent=(left, left + wide * blocks.shape[1], top + tall * blocks.shape[0], top),
            aspect="auto",
            interpolation="nearest",
            **self._colours(np.abs(blocks).max(), log),
        )
        ax.set(
            xlim=(left, keys.stop - 0.5),
            ylim=(queries.stop - 0.5, top),
            title=f"layer {layer}, head {head}",
        )
        # Or the frame would cover a sink in the first column. This resets the ticks, so it comes before them.
        ax.spines[:].set_position(("outward", 3))
        for axis, name, shown, rotation in (
            (ax.xaxis, "key", keys, 90),
            (ax.yaxis, "query", queries, 0),
        ):
            if len(shown) <= MOST_LABELS:
                labels = [token_label(self.tokens[index]) for index in shown]
                axis.set_ticks(shown, labels, fontsize=7, rotation=rotation, parse_math=False)
                axis.set_label_text(f"{name} (tokens {shown[0]:,} to {shown[-1]:,})")
            else:
                axis.set_major_locator(MaxNLocator(5, integer=True))
                axis.set_label_text(f"{name} position")
        self._draw_marks(ax, keys, queries)
        pooling = "" if tall == wide == 1 else f" ({mode} of {tall} x {wide})"
        figure.colorbar(image, ax=ax, cax=cax, label=self._named(self.quantity) + pooling)
        return figure

    def plot_query(self, layer: int, head: int, query: int, *, ax: Axes | None = None) -> Figure:
        """One query's weight on each key, with the strongest keys named."""
        layer, text = check_index("layer", layer, self.depth), self.shade(layer, head, query)
        figure, ax = figure_and_axes(ax, 7.5, 3.0)
        ax.plot(text.weights, drawstyle="steps-mid", linewidth=0.8, color="0.4")
        for rank, key in enumerate(strongest(text.weights)):
            ax.plot(
                key,
                text.weights[key],
                "o",
                color=colour(rank),
                label=f"{key:,} {token_label(self.tokens[key])}",
            )
        if strongest(text.weights):
            legend(ax, title="strongest keys")
        title = f"layer {layer}, head {head}, query {len(text.tokens) - 1:,} {token_label(text.tokens[-1])}"
        ax.set_title(title, parse_math=False)
        ax.set(xlabel="key position", ylabel=self._named(self.quantity))
        self._draw_marks(ax, range(len(text.tokens)))
        return figure

    def plot_received(
        self, layer: int | None = None, *, mean: bool = False, ax: Axes | None = None
    ) -> Figure:
        """`Trace.received` for every head, or for those of one layer. The keys that receive most are named."""
        table = self.received(mean=mean)
        table = table if layer is None else table.loc[[self.locate(layer, 0)[0]]]
        figure, ax = figure_and_axes(
            ax, 9.0, 1.0 + max(3.2, len(table) / 80)
        )  # a pixel or more for each head
        # Keys that share a pixel show the largest of their values.
        keys = table.shape[1]
        wide = math.ceil(keys / max(1, int(0.6 * ax.bbox.width)))
        high, low = (
            pool.reduceat(table.to_numpy(), range(0, keys, wide), axis=1)
            for pool in (np.maximum, np.minimum)
        )
        blocks = np.where(high >= -low, high, low)
        peak = max(float(np.abs(blocks).max()), 1e-9)
        image = ax.imshow(
            blocks if self.signed else np.maximum(blocks, peak / RECEIVED_RANGE),
            extent=(-0.5, wide * blocks.shape[1] - 0.5, len(table) - 0.5, -0.5),
            aspect="auto",
            interpolation="nearest",
            **self._colours(peak, log=True, floor=peak / RECEIVED_RANGE),
        )
        overall = table.mean().to_numpy()
        for rank, key in enumerate(np.argsort(-np.abs(overall), kind="stable")[:5]):
            label = f"{token_label(self.tokens[key])} at {key:,}: {overall[key]:.3g}"
            above: dict[str, Any] = {"transform": ax.get_xaxis_transform(), "clip_on": False}
            ax.plot(key, 1.02, "v", color=colour(rank), label=label, **above)
        legend(ax, title="top keys\n(mean of heads)")
        layers = table.index.get_level_values("layer")
        if layers.nunique() > 1:
            starts = np.flatnonzero(~layers.duplicated())[:: math.ceil(layers.nunique() / 16)]
            ax.set_yticks(starts, map(str, layers[starts]))
        else:
            ax.yaxis.set_major_locator(MaxNLocator(integer=True))
        rows = (
            "layer, with a row for each head"
            if layers.nunique() > 1
            else f"head of layer {layers[0]}"
        )
        ax.set(xlim=(-0.5, keys - 0.5), xlabel="key position", ylabel=rows)
        ax.xaxis.set_major_locator(MaxNLocator(integer=True))
        ax.set_title("Attention that each key receives", pad=14)
        ax.spines[["left"]].set_visible(False)  # it would cover a sink in the first column
        self._draw_marks(ax, range(keys))
        label = self._named(f"{'mean' if mean else 'total'} {self.quantity}")
        figure.colorbar(image, cax=ax.inset_axes((1.03, 0, 0.025, 0.4)), label=label)
        return figure

    def shade(self, layer: int, head: int, query: int) -> ShadedText:
        """The text up to `query`, shaded by the weight that it gives each token."""
        stop = check_index("query", query, len(self.tokens)) + 1
        return ShadedText(
            self.tokens[:stop], np.asarray(self.weights(layer, head, stop - 1, slice(stop)))
        )

    def _draw_marks(self, ax: Axes, keys: range, queries: range = range(0)) -> None:
        line: dict[str, Any] = {"color": GREY, "linestyle": "--", "linewidth": 0.8}
        text: dict[str, Any] = {"color": GREY, "fontsize": "x-small", "ha": "right"}
        for name, position in self.marks.items():
            if position in keys[1:]:
                ax.axvline(position - 0.5, **line)
            if position in queries[1:]:
                ax.axhline(position - 0.5, **line)
                ax.text(
                    0.99,
                    position - 0.5,
                    name,
                    transform=ax.get_yaxis_transform(),
                    va="bottom",
                    **text,
                )
            elif position in keys[1:]:
                ax.text(
                    position - 0.5,
                    0.98,
                    name,
                    transform=ax.get_xaxis_transform(),
                    va="top",
                    rotation=90,
                    **text,
                )

    def _named(self, quantity: str) -> str:
        return f"change in {quantity}" if self.sides else quantity

    def _colours(self, peak: float, log: bool, floor: float = LOG_FLOOR) -> dict[str, Any]:
        peak = max(float(peak), 10 * floor if log else 1e-9)
        if self.signed:
            signed = SymLogNorm(floor, vmin=-peak, vmax=peak) if log else Normalize(-peak, peak)
            return {"cmap": "RdBu_r", "norm": signed}
        return {"cmap": "magma_r", "norm": LogNorm(floor, peak) if log else Normalize(0, peak)}

    def _summary(self) -> tuple[str, dict[str, object]]:
        subject = self._named("effects" if self.quantity == "effect" else "attention")
        title = f"View of {subject} on {len(self.tokens):,} tokens"
        return title, {
            "model": self.caption,
            "methods": "explore, to_html, plot_heads, plot_map, plot_query, plot_received, shade",
        }


def _as_grid(table: Any) -> tuple[str, pd.DataFrame]:
    """The name of a user's score, and its values by layer and head."""
    try:
        table = table.reset_index() if "layer" in table.index.names else table
        (name,) = table.columns.difference(["layer", "head", "kv_head"], sort=False)
        return "score" if name == 0 else str(name), table.pivot(
            index="layer", columns="head", values=name
        ).astype(float)
    except (AttributeError, KeyError, TypeError, ValueError) as error:
        raise KitError(
            "score must be the name of a score, or a table with a row for each head and the columns layer, head and "
            f"one of numbers; got {list(getattr(table, 'columns', [type(table).__name__]))}."
        ) from error
