"""`find_outliers`: the few large values that set a quantizer's grid for all the rest."""

from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from typing import Any

import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from torch import Tensor, nn

from kit.display import Tabulated
from kit.errors import KitError, check_choice
from kit.model.parts import blocks_of
from kit.model.tokens import as_batch, real_tokens
from kit.probes.forward_pass import run_once
from kit.quantization.report import scheme_of
from kit.views.quantization import plot_outliers


@dataclass(frozen=True, repr=False)
class Outliers(Tabulated):
    """A row for each linear layer of each block. `weight` and `activation` are the largest magnitude among its
    weights and its inputs, over their root mean square. `channel` is where that input is."""

    table: pd.DataFrame

    def plot(self, which: str = "activation", *, ax: Axes | None = None) -> Figure:
        ratios = self.table[check_choice("which", which, ("weight", "activation"))]
        return plot_outliers(ratios.unstack("module", sort=False), which, ax=ax)


def find_outliers(model: Any, input_ids: Any) -> Outliers:
    """Measure the weights of a float `model`, and what reaches them on `input_ids`."""
    if scheme := scheme_of(model):
        raise KitError(f"This model is already quantized to {scheme}. Load its floats again to look for outliers.")
    batch, rows = as_batch(model, input_ids), {}
    real = real_tokens(batch).flatten()

    def measure(key: tuple[int, str], linear: Any, args: tuple[Tensor]) -> None:
        x = args[0].flatten(0, -2)[real.to(args[0].device)]
        channel = int(x.abs().amax(dim=0).argmax())
        rows[key] = {"weight": _peak(linear.weight), "activation": _peak(x), "channel": channel}

    with ExitStack() as stack:
        for layer, block in enumerate(blocks_of(model)):
            for name, module in block.named_modules():
                if isinstance(module, nn.Linear):
                    stack.enter_context(module.register_forward_pre_hook(partial(measure, (layer, name))))
        run_once(model, batch)
    return Outliers(pd.DataFrame.from_dict(rows, "index").rename_axis(["layer", "module"]))


def _peak(values: Tensor) -> float:
    return float(values.abs().max() / values.float().square().mean().sqrt())
