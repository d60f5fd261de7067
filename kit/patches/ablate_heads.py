"""`ablate_heads`: switching attention heads off."""

from collections.abc import Iterable
from dataclasses import dataclass, replace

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


def ablate_heads(model: nn.Module, heads: Iterable[tuple[int, int]], *, name: str = "ablate_heads") -> Patch:
    """Set the output of each (layer, head) to zero, ahead of the layer's output projection.

    A second call replaces the first, unless it has another `name`.
    """
    depth = len(layer_stack(model))
    try:
        asked = [(check_index("layer", layer, depth), head) for layer, head in heads]
    except (TypeError, ValueError) as error:
        raise KitError(f"heads must be a list of (layer, head) pairs, such as [(3, 6)]; got {heads!r}.") from error
    if not asked:
        raise KitError("heads is empty, so there is nothing to ablate.")
    steps, pairs = [], []
    for layer in attention_layers(model, [index for index, _ in asked]):
        chosen = sorted({check_index("head", head, layer.heads.count) for index, head in asked if index == layer.index})
        steps.append((layer.attention, Ablation(tuple(chosen))))
        pairs += [str((layer.index, head)) for head in chosen]
    details = {"(layer, head)": ", ".join(pairs)}
    return Patch(name, model, steps=steps, unsaved=True, details=details)._apply()
