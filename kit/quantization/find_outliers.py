"""`find_outliers`: each layer's largest weights and activations, which quantization must span."""

import math
from collections import defaultdict
from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import pandas as pd
import torch
from matplotlib.axes import Axes
from matplotlib.colors import LogNorm
from matplotlib.figure import Figure
from matplotlib.ticker import LogLocator, MaxNLocator, NullFormatter
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from kit.display.figures import figure_and_axes
from kit.display.summaries import Tabulated
from kit.errors import KitError, check_choice
from kit.model.changes import all_or_nothing
from kit.model.parts import layer_stack
from kit.model.quantized import scheme_of
from kit.model.run_once import run_once
from kit.model.tokens import TokenIds, as_sequences

Place = tuple[int, str]  # a layer's index, and a module's name inside it


@dataclass(frozen=True, repr=False)
class Outliers(Tabulated):
    """`table` has a row for each linear module of each layer.

    `weight` is the largest magnitude among its weights, divided by their root mean square.
    `activation` is the same for its inputs, and `channel` is the channel with the largest input.
    """

    table: pd.DataFrame

    def plot(self, which: str = "activation", *, ax: Axes | None = None) -> Figure:
        """A map of the column `which`, by layer and module."""
        check_choice("which", which, ("weight", "activation"))
        ratios = self.table[which].unstack("module", sort=False).T
        figure, ax = figure_and_axes(ax, 8.0, 3.2)
        norm = LogNorm()
        image = ax.imshow(ratios, cmap="magma", norm=norm, aspect="auto", interpolation="nearest")
        ax.set_yticks(range(len(ratios)), ratios.index, parse_math=False)
        ax.xaxis.set_major_locator(MaxNLocator(integer=True))
        ax.set(xlabel="layer", title=f"{which.capitalize()} outliers")
        ticks = LogLocator(subs=(1, 2, 5))
        label = "largest / root mean square"
        bar = figure.colorbar(image, ax=ax, label=label, format="{x:g}", ticks=ticks)
        bar.ax.yaxis.set_minor_formatter(NullFormatter())
        return figure


class _Input(NamedTuple):
    """What one call gave a linear module. `peaks` has the largest magnitude of each channel."""

    peaks: Tensor
    sum_of_squares: float
    size: int


@all_or_nothing
def find_outliers(model: nn.Module, input_ids: TokenIds) -> Outliers:
    """Find each linear module's largest weight, and its largest activation on `input_ids`.

    Both are given as multiples of the root mean square. A module that no token reaches has no row.

    Args:
        model: A model that is not quantized.
        input_ids: The tokens of one text or several.

    Returns:
        A result with `table` and `plot()`.

    Example:
        >>> outliers = kit.find_outliers(model, ids)
        >>> outliers.table.nlargest(3, "activation")
    """
    scheme = scheme_of(model)
    if scheme:
        raise KitError(
            f"This model is already quantized to {scheme}. "
            "Load the unquantized model to look for outliers."
        )
    sequences = as_sequences(model, input_ids)
    weight_ratios: dict[Place, float] = {}
    inputs: dict[Place, list[_Input]] = defaultdict(list)

    def measure(place: Place, linear: nn.Linear, args: tuple[Tensor]) -> None:
        x = args[0].flatten(0, -2).float()
        if not x.numel():  # an expert may get no token
            return
        inputs[place].append(_Input(x.abs().amax(dim=0).cpu(), float(x.square().sum()), x.numel()))
        if place not in weight_ratios:
            root_mean_square = linear.weight.float().square().mean().sqrt()
            weight_ratios[place] = float(linear.weight.abs().max() / root_mean_square)

    with ExitStack() as hooks:
        for place, linear in _linear_modules(model):
            hooks.enter_context(linear.register_forward_pre_hook(partial(measure, place)))
        # One at a time, since dynamic RoPE follows the longest sequence of a batch.
        for sequence in sequences:
            run_once(model, sequence)
    rows = {
        place: {"weight": weight_ratios[place], **_largest_input(calls)}
        for place, calls in inputs.items()
    }
    return Outliers(pd.DataFrame.from_dict(rows, "index").rename_axis(["layer", "module"]))


def _linear_modules(model: nn.Module) -> Iterator[tuple[Place, nn.Module]]:
    for index, layer in enumerate(layer_stack(model)):
        for name, module in layer.named_modules():
            if isinstance(module, nn.Linear | Conv1D):
                yield (index, name), module


def _largest_input(calls: list[_Input]) -> dict[str, float]:
    peaks = torch.stack([call.peaks for call in calls]).amax(dim=0)
    peak, channel = peaks.max(dim=0)
    mean_square = sum(call.sum_of_squares for call in calls) / sum(call.size for call in calls)
    return {"activation": float(peak / math.sqrt(mean_square)), "channel": int(channel)}
