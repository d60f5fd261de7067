"""`explain_rope`: what scalings and remappings do to a rotary embedding, from its spec alone."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import TypeAlias

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from torch import nn
from transformers import PreTrainedConfig

from kit.config.read_spec import read_spec
from kit.config.spec import ModelSpec
from kit.display.figures import GREY, colour, draw_columns, figure_and_axes, finish, new_figure
from kit.display.summaries import Tabulated
from kit.errors import KitError, check_integer
from kit.evaluation.methods import Entries, RopeOptions, named_methods
from kit.model.layer_choice import chosen_layer_type
from kit.patches.scale_rope import checkpoint_rope
from kit.rope.plots import plot_stretch, plot_wavelengths
from kit.rope.remapping import REMAPPINGS, USUAL_REACH, Remapping, new_remapping
from kit.rope.spec import RopeSpec, scaled_rope
from kit.writing import PathLike

MOST_DISTANCES = 8192
DECAY_POINTS = 48

RopeSource: TypeAlias = (
    nn.Module | RopeSpec | ModelSpec | PreTrainedConfig | PathLike | Mapping[str, object]
)


@dataclass(frozen=True, repr=False)
class RopeExplanation(Tabulated):
    """`pairs` has a `RopeSpec.table` for each scaling, the unscaled one first. `table` sums up.

    `decay` is the score between a query and an identical key at each distance, if all pairs were
    used equally. `distances` has a column for each remapping: the distance that the last token
    uses for each true distance, or NaN where the key is hidden.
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

    def plot(self, *, ax: Sequence[Axes] | np.ndarray | None = None) -> Figure:
        """The three figures below, and the fourth if there is a remapping. `ax` has their axes."""
        plots = [self.plot_wavelengths, self.plot_stretch, self.plot_decay]
        if not self.distances.empty:
            plots.append(self.plot_distances)
        if ax is None and self.distances.empty:
            ax = new_figure(12.5, 4.3).subplots(1, 3)
        elif ax is None:
            ax = new_figure(10, 8).subplots(2, 2)
        axes = np.asarray(ax).ravel()
        if len(axes) != len(plots):
            raise KitError(f"ax must be {len(plots)} axes, one for each figure; got {len(axes)}.")
        figures = [plot(ax=one) for plot, one in zip(plots, axes, strict=True)]
        return figures[0]

    def plot_wavelengths(self, *, ax: Axes | None = None) -> Figure:
        return plot_wavelengths(self.pairs, self.trained_length, ax=ax)

    def plot_stretch(self, *, ax: Axes | None = None) -> Figure:
        return plot_stretch(self.pairs, ax=ax)

    def plot_decay(self, *, ax: Axes | None = None) -> Figure:
        _, ax = figure_and_axes(ax)
        draw_columns(ax, self.decay)
        ax.axvline(self.trained_length, color=GREY, linestyle="--")
        ax.set_xscale("log")
        ax.set(xlabel="distance (tokens)", ylabel="score / unscaled score at distance 0")
        return finish(ax, legend_below=True, title="How a matching key's score fades")

    def plot_distances(self, *, ax: Axes | None = None) -> Figure:
        _, ax = figure_and_axes(ax)
        furthest = self.distances.index[-1]
        top = 1.25 * max([self.trained_length, *self.distances.max()])
        ax.axhspan(self.trained_length, top, color="0.9", label="distances not seen in training")
        ax.plot([0, furthest], [0, furthest], color=GREY, linestyle=":", label="true distance")
        for index, (label, used) in enumerate(self.distances.items(), start=1):
            (line,) = ax.plot(used.index, used, color=colour(index), label=label)
            # A text's first few tokens, which "sinks" keeps, are too short a line to see.
            line.set(marker="o", markersize=4, markevery=[-1])
        ax.set(xlabel="true distance (tokens)", ylabel="distance used (tokens)", ylim=(0, top))
        return finish(ax, legend_below=True, title="The distance that each remapping uses")

    def _caption(self) -> str:
        unfinished = (~self.table["full_turn"]).sum()
        return (
            f"{unfinished} of {len(self.table)} pairs complete no full rotation in "
            f"{self.trained_length:,} tokens."
        )


def explain_rope(
    source: RopeSource,
    scalings: Entries = (),
    *,
    length: int | None = None,
    layers: str | None = None,
) -> RopeExplanation:
    """Show what scalings, fits and remappings do to a model's RoPE. No weights are needed.

    Args:
        source: A model, a spec, or anything that `read_spec` reads.
        scalings: A list, or a dict that labels its entries. An entry is a kind of scaling or
            remapping, a dict of keywords for `scale_rope` or `remap_positions`, or a fit.
        length: The length of text to look at, which a kind with no factor also reaches. The
            default is four times the trained length, or more if a scaling reaches further.
        layers: The layer type, where each has its own rotary embedding. The default is
            "full_attention".

    Example:
        >>> explained = kit.explain_rope(model, [("yarn", 4), "rerope"])
        >>> explained.table[["wavelength", "stretch, yarn x4"]]
        >>> figure = explained.plot_stretch()
    """
    own = rope_in(source, layers)
    if length is not None:
        length = check_integer("length", length, low=2, high=2**31)
    reach = USUAL_REACH * own.trained_length if length is None else length

    ropes = {"unscaled": own.unscaled()}
    if own.kind != "default":
        ropes[f"own: {own.label}"] = own
    remappings = {}
    for label, options in _options_of(scalings, max(reach, own.trained_length), layers).items():
        if label in ropes:
            raise KitError(
                f"Every explanation has a column called {label!r}. Give your scaling another label."
            )
        if options["kind"] in REMAPPINGS:
            remappings[label] = new_remapping(own.trained_length, **options)
        else:
            ropes[label] = scaled_rope(own, **options)
    if length is None:
        reach = max(reach, *(round(rope.factor * rope.trained_length) for rope in ropes.values()))

    pairs = {label: rope.table(length) for label, rope in ropes.items()}
    for frame in pairs.values():  # a new theta is a stretch too
        frame["stretch"] = frame["wavelength"] / pairs["unscaled"]["wavelength"]
    decay = pd.DataFrame(
        {label: _decay(rope, rope.frequencies(length), reach) for label, rope in ropes.items()}
    )
    return RopeExplanation(pairs, decay, own.trained_length, _distances(remappings, reach))


def _options_of(scalings: Entries, length: int, layers: str | None) -> dict[str, RopeOptions]:
    """The keywords of each scaling or remapping, which must be for the layers in question."""
    found = {}
    for label, method in named_methods(scalings, length).items():
        if callable(method):
            raise KitError(
                f"explain_rope runs no model, so it cannot show what {label} does. "
                "Use compare_methods."
            )
        asked = method.pop("layers", None)
        if asked not in (None, layers or "full_attention"):
            raise KitError(
                f"{label} scales the {asked!r} layers. "
                f"Pass layers={asked!r} to explain_rope as well."
            )
        found[label] = method
    return found


def _decay(rope: RopeSpec, frequencies: np.ndarray, length: int) -> pd.Series:
    """Each point is the mean over a band of distances, or the fast pairs would alias into noise."""
    edges = np.unique(np.geomspace(1, length, DECAY_POINTS).round())
    middles = (edges[1:] + edges[:-1] - 1) / 2
    widths = np.diff(edges)
    speeds = frequencies[:, None]
    sums = np.cos(speeds * middles) * np.sin(speeds * widths / 2) / np.sin(speeds / 2)
    mean_cosines = (sums / widths).mean(axis=0)
    return pd.Series(rope.attention_factor**2 * mean_cosines, pd.Index(middles, name="distance"))


def _distances(remappings: Mapping[str, Remapping], length: int) -> pd.DataFrame:
    """Every distance in a short text. In a long one, an even sample and each curve's corners."""
    sample = np.linspace(0, length - 1, min(length, MOST_DISTANCES)).round()
    corners = []
    for remapping in remappings.values():
        corners += [remapping.window - 1, remapping.window, length - remapping.sinks]
    true = np.union1d(sample, corners).astype(int)
    true = true[(true >= 0) & (true < length)]

    query = np.array(length - 1)
    used = {label: one.distances(query, query - true) for label, one in remappings.items()}
    return pd.DataFrame(used, index=pd.Index(true, name="distance"))


def rope_in(source: RopeSource, layer_type: str | None = None) -> RopeSpec:
    """The rotary embedding of `source` without `scale_rope`, by default of full attention."""
    if isinstance(source, RopeSpec):
        if layer_type is not None:
            raise KitError(
                "A RopeSpec is one rotary embedding, so layers= has nothing to choose. "
                "Leave it out."
            )
        return source
    if isinstance(source, nn.Module):
        return checkpoint_rope(source, layer_type)

    spec = read_spec(source)
    rope = spec.rope
    if layer_type is not None:
        rope = spec.ropes[chosen_layer_type(layer_type, spec.ropes)]
    if rope is None:
        message = f"This {spec.family} model has no rotary embedding that the kit can describe."
        if spec.ropes:
            message += f" Pass one of these as layers=: {', '.join(map(repr, spec.ropes))}."
        raise KitError(message)
    return rope
