"""Switching attention heads off."""

from collections.abc import Iterable
from typing import Any

from kit.errors import KitError, check_index
from kit.model.parts import attention_layers, find_decoder
from kit.patches.patch import Patch


def ablate_heads(model: Any, heads: Iterable[tuple[int, int]]) -> Patch:
    """Set the output of each (layer, head) to zero, ahead of the layer's output projection."""
    modules, count = attention_layers(model), find_decoder(model).config.num_attention_heads
    try:
        chosen = sorted({(check_index("layer", i, len(modules)), check_index("head", h, count)) for i, h in heads})
    except (TypeError, ValueError) as error:
        raise KitError(f"heads must be a list of (layer, head) pairs, such as [(3, 6)]; got {heads!r}.") from error
    if not chosen:
        raise KitError("heads is empty, so there is nothing to ablate.")
    attributes = [
        (modules[layer], "_kit_ablated", [head for i, head in chosen if i == layer]) for layer in dict(chosen)
    ]
    details = {"(layer, head)": ", ".join(map(str, chosen))}
    return Patch("ablate_heads", model, attributes=attributes, kit_attention=True, details=details)._apply()
