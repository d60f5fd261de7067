"""`ablate_heads`: switching attention heads off."""

from collections.abc import Iterable
from dataclasses import dataclass, replace

import pandas as pd
import torch
from torch import Tensor, nn

from kit.attention.call import AttentionCall, Stage
from kit.errors import KitError, check_index
from kit.model.layers import attention_layers
from kit.model.parts import layer_stack
from kit.patches.patch import Patch


@dataclass(frozen=True)
class Ablation:
    heads: tuple[int, ...]
    stage = Stage.OUTPUT

    def __call__(self, module: nn.Module, call: AttentionCall) -> AttentionCall:
        return replace(call, output_mods=(*call.output_mods, self.zero_heads))

    def zero_heads(self, out: Tensor) -> Tensor:
        return out.index_fill(1, torch.tensor(self.heads, device=out.device), 0)


def ablate_heads(
    model: nn.Module, heads: Iterable[tuple[int, int]] | pd.DataFrame, *, name: str = "ablate_heads"
) -> Patch:
    """Set the output of each (layer, head) to zero, ahead of the layer's output projection.

    `heads` is a list of pairs, which may be empty, or rows of a table with `layer` and `head`, such as those of
    `trace.head_scores()`. A second call replaces the first, unless it has another `name`.
    """
    depth = len(layer_stack(model))
    try:
        if isinstance(heads, pd.DataFrame | pd.Series):
            is_one_row = isinstance(heads, pd.Series) and "layer" in heads.index
            table = heads.to_frame().T if is_one_row else heads.reset_index()
            heads = table[["layer", "head"]].astype(int).to_numpy().tolist()
        asked = [(check_index("layer", layer, depth), head) for layer, head in heads]
    except (TypeError, ValueError, KeyError) as error:
        raise KitError(
            f"heads must be a list of (layer, head) pairs, such as [(3, 6)]; got {heads!r:.200}."
        ) from error
    steps, pairs = [], []
    for layer in attention_layers(model, [index for index, _ in asked]) if asked else ():
        chosen = sorted(
            {
                check_index("head", head, layer.heads.count)
                for index, head in asked
                if index == layer.index
            }
        )
        steps.append((layer.attention, Ablation(tuple(chosen))))
        pairs += [str((layer.index, head)) for head in chosen]
    details = {"(layer, head)": ", ".join(pairs) or "none"}
    return Patch(name, model, steps=steps, unsaved=True, details=details)._apply()
