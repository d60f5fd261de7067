"""What scalings do to a rotary embedding, from its spec alone."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from kit.config.read_spec import read_spec
from kit.config.rope import RopeSpec
from kit.config.rope_scalings import named_scalings, scaled_rope
from kit.display import Tabulated
from kit.errors import check_integer
from kit.views import rope as views
from kit.views.figures import new_figure


@dataclass(frozen=True, repr=False)
class RopeExplanation(Tabulated):
    """`pairs` has a `RopeSpec.table` for each scaling, the unscaled one first, and `table` is their summary.

    `decay` is the score between a query and an identical key by distance, were every pair used alike.
    """

    pairs: Mapping[str, pd.DataFrame]
    decay: pd.DataFrame
    trained_length: int

    @property
    def table(self) -> pd.DataFrame:
        (_, unscaled), *scaled = self.pairs.items()
        stretches = {f"stretch, {label}": frame["stretch"] for label, frame in scaled}
        return unscaled[["wavelength", "trained_turns", "full_turn"]].assign(**stretches)

    def plot(self, *, ax: Any = None) -> Figure:
        """The three figures below, side by side. `ax` is three axes."""
        first, second, third = new_figure(12.5, 3.9).subplots(1, 3) if ax is None else ax
        self.plot_wavelengths(ax=first)
        self.plot_stretch(ax=second)
        return self.plot_decay(ax=third)

    def plot_wavelengths(self, *, ax: Axes | None = None) -> Figure:
        return views.plot_wavelengths(self.pairs, self.trained_length, ax=ax)

    def plot_stretch(self, *, ax: Axes | None = None) -> Figure:
        return views.plot_stretch(self.pairs, ax=ax)

    def plot_decay(self, *, ax: Axes | None = None) -> Figure:
        return views.plot_decay(self.decay, self.trained_length, ax=ax)

    def _caption(self) -> str:
        unfinished = (~self.table["full_turn"]).sum()
        return f"{unfinished} of {len(self.table)} pairs never finished a turn in {self.trained_length:,} tokens."


def explain_rope(source: Any, scalings: Any = (), *, length: int | None = None) -> RopeExplanation:
    """Compare `scalings`, as `compare_rope` takes them, on a spec or on anything that `read_spec` reads.

    `length` is the text length to look at, and to reach where a scaling has no factor. By default that is four
    times the trained length, or further if a scaling reaches further. No weights are needed.
    """
    own = rope_of(source)
    reach = 4 * own.trained_length if length is None else check_integer("length", length, low=2, high=2**31)
    named = named_scalings(scalings, max(reach, own.trained_length))
    ropes = {"unscaled": own.unscaled()} | ({} if own.kind == "default" else {f"own: {own.label}": own})
    ropes |= {label: scaled_rope(own, **options) for label, options in named.items()}
    furthest = length or max(reach, *(round(rope.factor * rope.trained_length) for rope in ropes.values()))

    pairs = {label: rope.table(length) for label, rope in ropes.items()}
    for frame in pairs.values():  # a new theta is a stretch too
        frame["stretch"] = frame["wavelength"] / pairs["unscaled"]["wavelength"]
    # Each point is the mean over a band of distances, or the fast pairs would alias into noise.
    edges = np.unique(np.geomspace(1, furthest, 48).round())
    middles, widths = (edges[1:] + edges[:-1] - 1) / 2, np.diff(edges)
    decay = {}
    for label, rope in ropes.items():
        speeds = pairs[label]["frequency"].to_numpy()[:, None]
        mean_cosine = np.cos(speeds * middles) * np.sin(speeds * widths / 2) / (widths * np.sin(speeds / 2))
        decay[label] = rope.attention_factor**2 * mean_cosine.mean(axis=0)
    return RopeExplanation(pairs, pd.DataFrame(decay, index=pd.Index(middles, name="distance")), own.trained_length)


def rope_of(source: Any) -> RopeSpec:
    if isinstance(source, RopeSpec):
        return source
    if hasattr(source, "modules"):
        from kit.patches.scale_rope import checkpoint_rope

        return checkpoint_rope(source)
    return read_spec(source).rope
