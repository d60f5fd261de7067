"""`ablate_heads`: switching attention heads off."""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, replace

import pandas as pd
import torch
from torch import Tensor, nn

from kit.attention.call import AttentionCall, Stage
from kit.config.own_keys import ABLATIONS_KEY
from kit.errors import KitError, check_index
from kit.model.layers import attention_layers
from kit.model.parts import attention_modules, layer_stack
from kit.patches.config_record import Record
from kit.patches.patch import Patch


@dataclass(frozen=True)
class Ablation:
    heads: tuple[int, ...]
    stage = Stage.OUTPUT

    def __call__(self, module: nn.Module, call: AttentionCall) -> AttentionCall:
        return replace(call, output_mods=(*call.output_mods, self.zero_heads))

    def zero_heads(self, out: Tensor) -> Tensor:
        return out.index_fill(1, torch.tensor(self.heads, device=out.device), 0)


class AblationPatch(Patch):
    @property
    def _record(self) -> Record:
        """The layers have the numbers that they have now, also after some were dropped by hand."""
        layers = {module: index for index, module in attention_modules(self._decoder).items()}
        pairs = []
        for module, step in self._steps:
            if isinstance(step, Ablation) and module in layers:
                pairs += [[layers[module], head] for head in step.heads]
        return {ABLATIONS_KEY: {self.name: pairs}} if pairs else {}


def ablate_heads(
    model: nn.Module,
    heads: Iterable[tuple[int, int]] | pd.DataFrame | pd.Series,
    *,
    name: str = "ablate_heads",
) -> Patch:
    """Set the output of each (layer, head) to zero, ahead of the layer's output projection.

    Args:
        model: The model to patch.
        heads: A list of (layer, head) pairs, which may be empty, or rows of a table with `layer`
            and `head`, such as those of `trace.head_scores()`.
        name: A second call replaces the first, unless it has another name.

    Returns:
        The active patch. Undo it, or use it in a `with` block.

    Example:
        >>> with kit.ablate_heads(model, [(0, 1), (-1, 2)]):
        ...     kit.perplexity(model, ids)
    """
    asked = _heads_by_layer(heads, len(layer_stack(model)))
    layers = attention_layers(model, asked) if asked else []
    steps = []
    pairs = []
    for layer in layers:
        count = layer.heads.count
        chosen = sorted({check_index("head", head, count) for head in asked[layer.index]})
        steps.append((layer.attention, Ablation(tuple(chosen))))
        pairs += [f"({layer.index}, {head})" for head in chosen]
    details = {"(layer, head)": ", ".join(pairs) if pairs else "none"}
    return AblationPatch(name, model, steps=steps, details=details)._apply()


def _heads_by_layer(
    heads: Iterable[tuple[int, int]] | pd.DataFrame | pd.Series, depth: int
) -> dict[int, list[int]]:
    by_layer = defaultdict(list)
    try:
        pairs = _pairs_in(heads) if isinstance(heads, pd.DataFrame | pd.Series) else heads
        for layer, head in pairs:
            by_layer[check_index("layer", layer, depth)].append(head)
    except (TypeError, ValueError, KeyError) as error:
        raise KitError(
            f"heads must be a list of (layer, head) pairs, such as [(3, 6)]; got {heads!r:.200}."
        ) from error
    return by_layer


def _pairs_in(rows: pd.DataFrame | pd.Series) -> list[tuple[int, int]]:
    """A Series is either one row of a table, or a column that has the pairs as its index."""
    is_one_row = isinstance(rows, pd.Series) and "layer" in rows.index
    table = rows.to_frame().T if is_one_row else rows.reset_index()
    return list(table[["layer", "head"]].astype(int).itertuples(index=False))
