"""`AttentionView`: the ways to look at the attention on one text."""

from collections.abc import Callable, Iterable
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from torch import Tensor

from kit.display.summaries import Summarized
from kit.tracing import view_plots
from kit.tracing.explorer.export import write_html
from kit.tracing.view_data import EVERYTHING, SCORE_LABELS, ViewData
from kit.writing import PathLike

if TYPE_CHECKING:
    from kit.tracing.explorer.widget import Explorer


class AttentionView(ViewData, Summarized):
    """Figures and an explorer for the attention on one text. `Trace.view` makes one."""

    def explore(
        self, layer: int | None = None, head: int = 0, *, score: str = "entropy"
    ) -> "Explorer":
        """A widget that links the grid of heads, one head's map and the shaded text."""
        from kit.tracing.explorer.widget import Explorer  # nothing else here needs anywidget

        return Explorer(self, layer, head, score)

    def to_html(
        self,
        path: PathLike,
        heads: Iterable[tuple[int, int]] | tuple[int, int] | None = None,
        *,
        title: str = "Attention explorer",
    ) -> Path:
        """Write the explorer as one file, with maps for `heads`: a list of (layer, head).

        By default it takes the heads with the highest scores, as many as fit in about 2 MB. For a
        text of over 384 tokens, each head keeps a pooled map and every query's largest weights.
        The page names the model and its patches, and says what it lacks.
        """
        return write_html(self, path, heads, title)

    def plot_heads(
        self,
        score: str | pd.DataFrame | pd.Series = "entropy",
        *,
        ax: Axes | None = None,
        cax: Axes | None = None,
    ) -> Figure:
        """Every head, coloured by a column of `head_scores`, or by a table of your own.

        Such a table has `layer` and `head`, as columns or as its index, and one column of numbers.
        `cax` takes the colour bar.
        """
        return view_plots.plot_heads(self, score, ax, cax)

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
        """One head's weights, pooled to fit the axes. Up to 40 tokens a side are labelled."""
        return view_plots.plot_map(self, layer, head, rows, cols, mode, log, ax, cax)

    def plot_query(self, layer: int, head: int, query: int, *, ax: Axes | None = None) -> Figure:
        """One query's weight on each key, with the strongest keys named."""
        return view_plots.plot_query(self, layer, head, query, ax)

    def plot_received(
        self, layer: int | None = None, *, mean: bool = False, ax: Axes | None = None
    ) -> Figure:
        """`Trace.received` for every head, or for those of one layer, with the top keys named."""
        return view_plots.plot_received(self, layer, mean, ax)

    def change_to(self, after: "AttentionView", pooled: Callable[..., Tensor]) -> "AttentionView":
        """`after` minus this view. Pooling does not commute with that, so the caller pools it."""

        def scores() -> pd.DataFrame:
            table = after.scores()
            table[list(SCORE_LABELS)] -= self.scores()[list(SCORE_LABELS)]
            return table

        def weights(*where: int | slice) -> Tensor:
            return after.weights(*where) - self.weights(*where)

        def received(*, mean: bool = False) -> pd.DataFrame:
            return after.received(mean=mean) - self.received(mean=mean)

        compared = f"Before: {self.caption}. After: {after.caption}."
        return replace(
            after,
            scores=scores,
            pooled=pooled,
            weights=weights,
            received=received,
            signed=True,
            sides={"before": self, "after": after},
            caption=f"The change is after minus before. {compared}",
        )

    def _summary(self) -> tuple[str, dict[str, str]]:
        subject = self.named("effects" if self.quantity == "effect" else "attention")
        return f"View of {subject} on {len(self.tokens):,} tokens", {
            "model": self.caption,
            "methods": "explore, to_html, plot_heads, plot_map, plot_query, plot_received, shade",
        }
