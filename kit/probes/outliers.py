"""`find_outliers`: the few large values that set a quantizer's grid for all the rest."""

import math
from collections import defaultdict
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from typing import Any

import pandas as pd
import torch
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from kit.display import Tabulated
from kit.errors import KitError, check_choice
from kit.model.changes import all_or_nothing
from kit.model.parts import layer_stack
from kit.model.tokens import as_sequences
from kit.probes.loss import run_once
from kit.quantization.report import scheme_of
from kit.views.quantization import plot_outliers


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
def find_outliers(model: Any, input_ids: Any) -> Outliers:
    """Find the largest weights of an unquantized `model`, and the largest activations on `input_ids`."""
    if scheme := scheme_of(model):
        raise KitError(f"This model is already quantized to {scheme}. Load the unquantized model to look for outliers.")
    sequences = as_sequences(model, input_ids)
    weights: dict[tuple[int, str], float] = {}
    inputs: dict[tuple[int, str], list[tuple[Tensor, float, int]]] = defaultdict(list)

    def measure(key: tuple[int, str], linear: Any, args: tuple[Tensor]) -> None:
        if (x := args[0].flatten(0, -2).float()).numel():  # an expert may get no token
            inputs[key].append((x.abs().amax(dim=0).cpu(), float(x.square().sum()), x.numel()))
            if key not in weights:
                weights[key] = float(linear.weight.abs().max() / linear.weight.float().square().mean().sqrt())

    with ExitStack() as stack:
        for layer, block in enumerate(layer_stack(model)):
            for name, module in block.named_modules():
                if isinstance(module, nn.Linear | Conv1D):
                    stack.enter_context(module.register_forward_pre_hook(partial(measure, (layer, name))))
        for sequence in sequences:  # alone, since dynamic RoPE follows the longest sequence of a batch
            run_once(model, sequence)
    rows = {}
    for key, calls in inputs.items():
        peaks, squares, counts = zip(*calls, strict=True)
        peak, channel = torch.stack(peaks).amax(dim=0).max(dim=0)
        activation = float(peak / math.sqrt(sum(squares) / sum(counts)))
        rows[key] = {"weight": weights[key], "activation": activation, "channel": int(channel)}
    return Outliers(pd.DataFrame.from_dict(rows, "index").rename_axis(["layer", "module"]))
