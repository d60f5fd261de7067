"""`explain_rope`: what scalings and remappings do to a rotary embedding, from its spec alone."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import TypeAlias

import numpy as np
import pandas as pd
import torch
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from torch import nn
from transformers import PreTrainedConfig

from kit.config.read_spec import read_spec
from kit.config.spec import ModelSpec
from kit.display.figures import GREY, draw_columns, figure_and_axes, finish, new_figure
from kit.display.summaries import Tabulated
from kit.errors import KitError, check_choice, check_integer
from kit.evaluation.methods import Entries, RopeOptions, Scheme, named_methods
from kit.model.layer_choice import chosen_layer_type
from kit.model.parts import input_device
from kit.patches.scale_rope import checkpoint_rope
from kit.rope.plots import plot_stretch, plot_wavelengths
from kit.rope.position_mod import SIGNATURE
from kit.rope.remapping import REMAPPINGS, USUAL_REACH, Remapping, new_remapping
from kit.rope.spec import RopeSpec, scaled_rope
from kit.rope_tools.distances import Subject, plot_distances, plot_longest, used_distances
from kit.writing import PathLike

DECAY_POINTS = 48

RopeSource: TypeAlias = (
    nn.Module | RopeSpec | ModelSpec | PreTrainedConfig | PathLike | Mapping[str, object]
)


@dataclass(frozen=True, repr=False)
class RopeExplanation(Tabulated):
    """`pairs` has a `RopeSpec.table` for each scaling, the unscaled one first. `table` sums up.

    `decay` is the score between a query and an identical key at each distance, if all pairs were
    used equally. `distances` has a column for each remapping: the distance that the last token
    uses for each true distance, or NaN where the key is hidden. Where layers, heads or pairs
    differ, it has the longest. `longest` has a table for each `position_mod`: the longest distance
    that the last token uses in each (layer, head) and each pair (columns).
    """

    pairs: Mapping[str, pd.DataFrame]
    decay: pd.DataFrame
    trained_length: int
    distances: pd.DataFrame
    longest: Mapping[str, pd.DataFrame]
    _shortest: pd.DataFrame  # as `distances`

    @property
    def table(self) -> pd.DataFrame:
        (_, unscaled), *scaled = self.pairs.items()
        stretches = {f"stretch, {label}": frame["stretch"] for label, frame in scaled}
        return unscaled[["wavelength", "trained_turns", "full_turn"]].assign(**stretches)

    def plot(self, *, ax: Sequence[Axes] | np.ndarray | None = None) -> Figure:
        """The first three figures below, and those of any remappings. `ax` has their axes."""
        plots: list[Callable[..., Figure]] = [
            self.plot_wavelengths,
            self.plot_stretch,
            self.plot_decay,
        ]
        if not self.distances.empty:
            plots.append(self.plot_distances)
        plots += [partial(self.plot_longest, label) for label in self.longest]
        if ax is None and self.distances.empty:
            ax = new_figure(12.5, 4.3).subplots(1, 3)
        elif ax is None:
            rows = math.ceil(len(plots) / 2)
            figure = new_figure(10, 4 * rows)
            ax = [figure.add_subplot(rows, 2, index + 1) for index in range(len(plots))]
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
        """A curve for each remapping, and a band where layers, heads or pairs differ."""
        return plot_distances(self._shortest, self.distances, self.trained_length, ax=ax)

    def plot_longest(self, label: str | None = None, *, ax: Axes | None = None) -> Figure:
        """A heat map of `longest[label]`, by default the first, against the trained range."""
        if not self.longest:
            raise KitError("plot_longest needs a position_mod among the entries of explain_rope.")
        label = next(iter(self.longest)) if label is None else label
        table = self.longest[check_choice("label", label, self.longest)]
        return plot_longest(table, label, self.trained_length, self.distances.index[-1], ax=ax)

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
            remapping, a dict of keywords for `scale_rope` or `remap_positions`, a fit, a
            `position_mod`, or a (`position_mod`, window) pair.
        length: The length of text to look at, which a kind with no factor also reaches. The
            default is four times the trained length, or more if a scaling reaches further.
        layers: The layer type, where each has its own rotary embedding. The default is
            "full_attention".

    Example:
        >>> explained = kit.explain_rope(model, [("yarn", 4), "rerope"])
        >>> explained.table[["wavelength", "stretch, yarn x4"]]
        >>> figure = explained.plot_stretch()
        >>> def by_head(q_pos, k_pos, at):
        ...     return q_pos / (1 + at.head), k_pos / (1 + at.head)
        >>> figure = kit.explain_rope(model, [by_head]).plot_longest()
    """
    own = rope_in(source, layers)
    if length is not None:
        length = check_integer("length", length, low=2, high=2**31)
    reach = USUAL_REACH * own.trained_length if length is None else length

    ropes = {"unscaled": own.unscaled()}
    if own.kind != "default":
        ropes[f"own: {own.label}"] = own
    remappings: dict[str, Remapping | Scheme] = {}
    for label, options in _options_of(scalings, max(reach, own.trained_length), layers).items():
        if label in ropes:
            raise KitError(
                f"Every explanation has a column called {label!r}. Give your scaling another label."
            )
        if isinstance(options, Scheme):
            remappings[label] = options
        elif options["kind"] in REMAPPINGS:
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
    subject = Subject.of_rope(own)
    if any(isinstance(remapping, Scheme) for remapping in remappings.values()):
        subject = _subject_of(source, own, layers)
    used = used_distances(remappings, subject, reach)
    return RopeExplanation(
        pairs, decay, own.trained_length, used.longest, used.by_head_and_pair, used.shortest
    )


def _subject_of(source: RopeSource, rope: RopeSpec, layer_type: str | None) -> Subject:
    """The layers and heads of `source` that have `rope`."""
    if isinstance(source, RopeSpec):
        return Subject.of_rope(rope)
    spec = read_spec(source)
    wanted = spec.rope if layer_type is None else spec.ropes.get(layer_type)
    layers = {index: spec.layer(index) for index in spec.rotating_layers}
    windows = {index: one.sliding_window for index, one in layers.items() if one.rope == wanted}
    if not windows:
        raise KitError(
            f"These layers of this {spec.family} model do not rotate, so a position_mod has "
            "nothing to move."
        )
    return Subject(
        windows=windows,
        depth=spec.num_layers,
        heads=spec.num_heads,
        kv_heads=spec.num_kv_heads,
        pairs=rope.pairs,
        # A function's own tensors are most likely where the model is.
        device=input_device(source) if isinstance(source, nn.Module) else torch.device("cpu"),
    )


def _options_of(
    scalings: Entries, length: int, layers: str | None
) -> dict[str, RopeOptions | Scheme]:
    """The keywords of each scaling or remapping, which must be for the layers in question."""
    found: dict[str, RopeOptions | Scheme] = {}
    for label, method in named_methods(scalings, length).items():
        if isinstance(method, Scheme):
            found[label] = method
            continue
        if callable(method):
            raise KitError(
                f"explain_rope runs no model, so it cannot show what {label} does. "
                f"Pass a function {SIGNATURE}, or use compare_methods."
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
