"""`explain_rope`: what scalings and remappings do to a rotary embedding, from its spec alone."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from torch import nn

from kit.config.read_spec import read_spec
from kit.display.figures import GREY, colour, draw_columns, figure_and_axes, finish, new_figure
from kit.display.summaries import Tabulated
from kit.errors import KitError, check_integer
from kit.evaluation.methods import named_methods
from kit.model.layer_choice import chosen_layer_type
from kit.patches.scale_rope import checkpoint_rope
from kit.rope.plots import plot_stretch, plot_wavelengths
from kit.rope.remapping import REMAPPINGS, Remapping, new_remapping
from kit.rope.spec import RopeSpec, scaled_rope

MOST_DISTANCES = 8192


@dataclass(frozen=True, repr=False)
class RopeExplanation(Tabulated):
    """`pairs` has a `RopeSpec.table` for each scaling, the unscaled one first, and `table` is their summary.

    `decay` is the score between a query and an identical key at each distance, if all pairs were used equally.
    `distances` has a column for each remapping: the distance that the last token uses for each true distance, or
    NaN where the key is hidden.
    """

    pairs: Mapping[str, pd.DataFrame]
    decay: pd.DataFrame
    trained_length: int
    distances: pd.DataFrame

    @property
    def table(self) -> pd.DataFrame:
        (_, unscaled), *scaled = self.pairs.items()
        stretches = {f"stretch, {label}": frame["stretch"] for label, frame in scaled}
        return unscaled[["wavelength", "trained_turns", "full_turn"]].assign(**stretches)

    def plot(self, *, ax: Any = None) -> Figure:
        """The first three figures below, and the fourth if there is a remapping. `ax` has axes for each."""
        parts = [self.plot_wavelengths, self.plot_stretch, self.plot_decay]
        if self.distances.empty:
            ax = new_figure(12.5, 4.3).subplots(1, 3) if ax is None else ax
        else:
            ax, parts = (
                new_figure(10, 8).subplots(2, 2) if ax is None else ax,
                [*parts, self.plot_distances],
            )
        if len(axes := np.ravel(ax)) != len(parts):
            raise KitError(f"ax must be {len(parts)} axes, one for each figure; got {len(axes)}.")
        figures = [plot(ax=one) for plot, one in zip(parts, axes, strict=True)]
        return figures[0]

    def plot_wavelengths(self, *, ax: Axes | None = None) -> Figure:
        return plot_wavelengths(self.pairs, self.trained_length, ax=ax)

    def plot_stretch(self, *, ax: Axes | None = None) -> Figure:
        return plot_stretch(self.pairs, ax=ax)

    def plot_decay(self, *, ax: Axes | None = None) -> Figure:
        return plot_decay(self.decay, self.trained_length, ax=ax)

    def plot_distances(self, *, ax: Axes | None = None) -> Figure:
        return plot_distances(self.distances, self.trained_length, ax=ax)

    def _caption(self) -> str:
        unfinished = (~self.table["full_turn"]).sum()
        return f"{unfinished} of {len(self.table)} pairs complete no full rotation in {self.trained_length:,} tokens."


def explain_rope(
    source: object, scalings: object = (), *, length: int | None = None, layers: str | None = None
) -> RopeExplanation:
    """Show what scalings, fits and remappings do to the RoPE of a model, a spec, or anything that `read_spec` reads.

    `scalings` is as for `compare_methods`. `length` is the text length to look at, and to reach where a scaling has no
    factor. By default that is four times the trained length, or more if a scaling reaches further. Where each layer
    type has its own rotary embedding, `layers` names the type, by default "full_attention". No weights are needed.
    """
    own = rope_in(source, layers)
    reach = (
        4 * own.trained_length
        if length is None
        else check_integer("length", length, low=2, high=2**31)
    )
    ropes = {"unscaled": own.unscaled()} | (
        {} if own.kind == "default" else {f"own: {own.label}": own}
    )
    remappings = {}
    for label, options in named_methods(scalings, max(reach, own.trained_length)).items():
        if not isinstance(options, dict):
            raise KitError(
                f"explain_rope runs no model, so it cannot show what {label} does. Use compare_methods."
            )
        if label in ropes:
            raise KitError(
                f"Every explanation has a column called {label!r}. Give your scaling another label."
            )
        if (asked := options.pop("layers", None)) not in (None, layers or "full_attention"):
            raise KitError(
                f"{label} scales the {asked!r} layers. Pass layers={asked!r} to explain_rope as well."
            )
        if options["kind"] in REMAPPINGS:
            remappings[label] = new_remapping(own.trained_length, **options)
        else:
            ropes[label] = scaled_rope(own, **options)
    furthest = length or max(
        reach, *(round(rope.factor * rope.trained_length) for rope in ropes.values())
    )

    pairs = {label: rope.table(length) for label, rope in ropes.items()}
    for frame in pairs.values():  # a new theta is a stretch too
        frame["stretch"] = frame["wavelength"] / pairs["unscaled"]["wavelength"]
    # Each point is the mean over a band of distances, or the fast pairs would alias into noise.
    edges = np.unique(np.geomspace(1, furthest, 48).round())
    middles, widths = (edges[1:] + edges[:-1] - 1) / 2, np.diff(edges)
    decay = {}
    for label, rope in ropes.items():
        speeds = pairs[label]["frequency"].to_numpy()[:, None]
        mean_cosine = (
            np.cos(speeds * middles) * np.sin(speeds * widths / 2) / (widths * np.sin(speeds / 2))
        )
        decay[label] = rope.attention_factor**2 * mean_cosine.mean(axis=0)
    decays = pd.DataFrame(decay, index=pd.Index(middles, name="distance"))
    return RopeExplanation(pairs, decays, own.trained_length, _distances(remappings, furthest))


def _distances(remappings: Mapping[str, Remapping], length: int) -> pd.DataFrame:
    """Every distance in a short text. In a long one, an even sample and the places where a remapping changes."""
    corners = [
        at for one in remappings.values() for at in (one.window - 1, one.window, length - one.sinks)
    ]
    true = np.union1d(
        np.linspace(0, length - 1, min(length, MOST_DISTANCES)).round(), corners
    ).astype(int)
    true = true[(true >= 0) & (true < length)]
    used = {
        label: one.distances(np.array(length - 1), length - 1 - true)
        for label, one in remappings.items()
    }
    return pd.DataFrame(used, index=pd.Index(true, name="distance"))


def rope_in(source: object, layer_type: str | None = None) -> RopeSpec:
    """The rotary embedding of `source` without `scale_rope`, by default that of the full-attention layers."""
    if isinstance(source, RopeSpec):
        if layer_type is not None:
            raise KitError(
                "A RopeSpec is one rotary embedding, so layers= has nothing to choose. Leave it out."
            )
        return source
    if isinstance(source, nn.Module):
        return checkpoint_rope(source, layer_type)
    spec = read_spec(source)
    rope = (
        spec.rope
        if layer_type is None
        else spec.ropes.get(chosen_layer_type(layer_type, spec.ropes))
    )
    if rope is None:
        others = (
            f" Pass one of these as layers=: {', '.join(map(repr, spec.ropes))}."
            if spec.ropes
            else ""
        )
        raise KitError(
            f"This {spec.family} model has no rotary embedding that the kit can describe.{others}"
        )
    return rope


def plot_decay(decay: pd.DataFrame, trained_length: int, *, ax: Axes | None = None) -> Figure:
    """`decay` has a row for each distance and a column for each scaling."""
    _, ax = figure_and_axes(ax)
    draw_columns(ax, decay)
    ax.axvline(trained_length, color=GREY, linestyle="--")
    ax.set(xscale="log", xlabel="distance (tokens)", ylabel="score / unscaled score at distance 0")
    return finish(ax, legend_below=True, title="How a matching key's score fades")


def plot_distances(
    distances: pd.DataFrame, trained_length: int, *, ax: Axes | None = None
) -> Figure:
    """`distances` has a row for each true distance and a column for each remapping, NaN where a key is hidden."""
    _, ax = figure_and_axes(ax)
    furthest = distances.index[-1]
    top = 1.25 * max([trained_length, *distances.max()])
    ax.axhspan(trained_length, top, color="0.9", label="distances not seen in training")
    ax.plot([0, furthest], [0, furthest], color=GREY, linestyle=":", label="true distance")
    for index, (label, used) in enumerate(distances.items()):
        # A few sinks at the far end are too short a line to see.
        ax.plot(
            used.index,
            used,
            color=colour(index + 1),
            marker="o",
            markersize=4,
            markevery=[-1],
            label=label,
        )
    ax.set(xlabel="true distance (tokens)", ylabel="distance used (tokens)", ylim=(0, top))
    return finish(ax, legend_below=True, title="The distance that each remapping uses")
