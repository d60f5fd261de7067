"""What a view's figures and its explorer draw from.

The Jupyter server imports this, to draw the explorers of a saved notebook. So it needs no torch.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
import pandas as pd

from kit.display.shaded_text import ShadedText
from kit.errors import KitError, check_choice, check_index

if TYPE_CHECKING:
    from torch import Tensor

EVERYTHING = slice(None)
SCORE_LABELS = {
    "entropy": "entropy (nats)",
    "distance": "distance (tokens)",
    "sink": "weight on the first token",
    "previous": "weight on the previous token",
    "duplicate": "weight on earlier copies",
    "induction": "weight after earlier copies",
}


class Edge(NamedTuple):
    layer: int
    head: int
    query: int
    key: int


@dataclass(frozen=True, repr=False, eq=False)
class ViewData:
    """The attention on one text, or its change, or its effects.

    The functions have the signatures of `Trace.head_scores`, `pooled`, `weights` and `received`.
    """

    tokens: Sequence[str]
    scores: Callable[[], pd.DataFrame]
    pooled: Callable[..., "Tensor"]
    weights: Callable[..., "Tensor"]
    received: Callable[..., pd.DataFrame]
    depth: int  # of the model, from which a negative layer counts
    quantity: str = "weight"  # what `weights` gives
    signed: bool = False  # whether that can be negative
    labels: Mapping[str, str] = field(default_factory=SCORE_LABELS.copy)  # of the scores
    sides: Mapping[str, "ViewData"] = field(default_factory=dict)  # that a change compares
    marks: Mapping[str, int] = field(default_factory=dict)  # places, such as the end of a prompt
    caption: str = ""  # the model and its patches
    padding: Sequence[int] = ()
    opening: Edge | None = None  # where the explorer opens

    def shade(self, layer: int, head: int, query: int) -> ShadedText:
        """The text up to `query`, shaded by the weight that it gives each token."""
        query = check_index("query", query, len(self.tokens))
        seen = slice(query + 1)
        return ShadedText(self.tokens[seen], np.asarray(self.weights(layer, head, query, seen)))

    def locate(self, layer: int, head: int) -> tuple[int, int]:
        """A layer and head of this view, checked. Negative numbers count from the model's last."""
        layer = check_index("layer", layer, self.depth)
        layer_of_head = self.scores()["layer"]
        layers = layer_of_head.unique().tolist()
        if layer not in layers:
            raise KitError(f"This trace has layers {layers}, and not layer {layer}.")
        heads = int((layer_of_head == layer).sum())
        return layer, check_index("head", head, heads)

    def checked_score(self, score: str, *others: str) -> str:
        """The default, "entropy", stands for the first score in a view that has no entropy."""
        if score == "entropy":
            return next(iter(self.labels))
        return check_choice("score", score, [*self.labels, *others])

    def named(self, quantity: str) -> str:
        """`quantity` as a label, which says so if this view shows a change."""
        return f"change in {quantity}" if self.sides else quantity
