"""`find_outliers`: the largest weights and activations of each layer, which set its quantization grid."""

import math
from collections import defaultdict
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from typing import Any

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


@dataclass(frozen=True, repr=False)
class Outliers(Tabulated):
    """`table` has a row for each linear module of each layer.

    `weight` is the largest magnitude among its weights, divided by their root mean square. `activation` is the same
    for its inputs, and `channel` is the channel that holds the largest input.
    """

    table: pd.DataFrame

    def plot(self, which: str = "activation", *, ax: Axes | None = None) -> Figure:
        ratios = self.table[check_choice("which", which, ("weight", "activation"))]
        return plot_outliers(ratios.unstack("module", sort=False), which, ax=ax)


@all_or_nothing
def find_outliers(model: nn.Module, input_ids: TokenIds) -> Outliers:
    """Find the largest weights of an unquantized `model`, and the largest activations on `input_ids`."""
    if scheme := scheme_of(model):
        raise KitError(
            f"This model is already quantized to {scheme}. Load the unquantized model to look for outliers."
        )
    sequences = as_sequences(model, input_ids)
    weights: dict[tuple[int, str], float] = {}
    inputs: dict[tuple[int, str], list[tuple[Tensor, float, int]]] = defaultdict(list)

    def measure(key: tuple[int, str], linear: Any, args: tuple[Tensor]) -> None:
        if (x := args[0].flatten(0, -2).float()).numel():  # an expert may get no token
            inputs[key].append((x.abs().amax(dim=0).cpu(), float(x.square().sum()), x.numel()))
            if key not in weights:
                weights[key] = float(
                    linear.weight.abs().max() / linear.weight.float().square().mean().sqrt()
                )

    with ExitStack() as stack:
        for index, layer in enumerate(layer_stack(model)):
            for name, module in layer.named_modules():
                if isinstance(module, nn.Linear | Conv1D):
                    stack.enter_context(
                        module.register_forward_pre_hook(partial(measure, (index, name)))
                    )
        for (
            sequence
        ) in sequences:  # alone, since dynamic RoPE follows the longest sequence of a batch
            run_once(model, sequence)
    rows = {}
    for key, calls in inputs.items():
        peaks, squares, counts = zip(*calls, strict=True)
        peak, channel = torch.stack(peaks).amax(dim=0).max(dim=0)
        activation = float(peak / math.sqrt(sum(squares) / sum(counts)))
        rows[key] = {"weight": weights[key], "activation": activation, "channel": int(channel)}
    return Outliers(pd.DataFrame.from_dict(rows, "index").rename_axis(["layer", "module"]))


def plot_outliers(ratios: pd.DataFrame, which: str, *, ax: Axes | None = None) -> Figure:
    """`ratios` has a row for each layer and a column for each of its linear modules."""
    figure, ax = figure_and_axes(ax, 8.0, 3.2)
    image = ax.imshow(
        ratios.T, cmap="magma", norm=LogNorm(), aspect="auto", interpolation="nearest"
    )
    ax.set_yticks(range(ratios.shape[1]), ratios.columns, parse_math=False)
    ax.xaxis.set_major_locator(MaxNLocator(integer=True))
    ax.set(xlabel="layer", title=f"{which.capitalize()} outliers")
    ticks = LogLocator(subs=(1, 2, 5))
    bar = figure.colorbar(
        image, ax=ax, label="largest / root mean square", format="{x:g}", ticks=ticks
    )
    bar.ax.yaxis.set_minor_formatter(NullFormatter())
    return figure
