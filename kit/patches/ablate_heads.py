"""`ablate_heads`: switching attention heads off."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Any

from torch import nn

from kit.attention.call import AttentionCall, Stage
from kit.errors import KitError, check_index
from kit.model.layers import attention_layers, layers
from kit.patches.patch import Patch, check_name


@dataclass(frozen=True)
class Ablation:
    heads: tuple[int, ...]
    stage = Stage.OUTPUT

    def __call__(self, module: nn.Module, call: AttentionCall) -> AttentionCall:
        return replace(call, ablated=call.ablated + self.heads)


def ablate_heads(model: Any, heads: Iterable[tuple[int, int]], *, name: str = "ablate_heads") -> Patch:
    """Set the output of each (layer, head) to zero, ahead of the layer's output projection.

    A second call replaces the first, unless it has another `name`.
    """
    depth = len(layers(model))
    try:
        asked = [(check_index("layer", layer, depth), head) for layer, head in heads]
    except (TypeError, ValueError) as error:
        raise KitError(f"heads must be a list of (layer, head) pairs, such as [(3, 6)]; got {heads!r}.") from error
    if not asked:
        raise KitError("heads is empty, so there is nothing to ablate.")
    steps, pairs = [], []
    for layer in attention_layers(model, [index for index, _ in asked]):
        count = getattr(layer.heads, "count", layer.decoder.config.num_attention_heads)
        chosen = sorted({check_index("head", head, count) for index, head in asked if index == layer.index})
        steps.append((layer.attention, Ablation(tuple(chosen))))
        pairs += [str((layer.index, head)) for head in chosen]
    details = {"(layer, head)": ", ".join(pairs)}
    return Patch(check_name(name), model, steps=steps, unsaved=True, details=details)._apply()
