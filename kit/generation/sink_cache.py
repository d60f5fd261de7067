"""The KV cache of a model whose positions are remapped with "sinks". Its size does not grow with the text."""

from typing import Any

import torch
from torch import Tensor

from kit.attention.call import Stage
from kit.generation.cache import PreallocatedLayer
from kit.model.layers import attention_layers
from kit.patches.remap_positions import active_remapping

DROPPED_AT_ONCE = 64  # so that the copy is made once in many steps


class SinkLayer(PreallocatedLayer):
    """Keeps each row's first `sinks` real tokens, and at least the last `window`.

    To transformers' masks it looks like a sliding cache. The sinks take the first slots that are not padding.
    """

    def __init__(self, sinks: int, window: int, padding: Tensor) -> None:
        """`padding` [B] counts each row's tokens of left padding."""
        super().__init__()
        self.sinks, self.window, self.padding, self.dropped = sinks, window, padding, 0

    def update(self, keys: Tensor, values: Tensor, *_: Any, **__: Any) -> tuple[Tensor, Tensor]:
        everything = super().update(keys, values)
        if (surplus := self.keys.shape[2] - self.sinks - self.window) >= DROPPED_AT_ONCE:
            self._drop(surplus)
        return everything

    def get_seq_length(self) -> int:
        return self.dropped + super().get_seq_length()

    def get_mask_sizes(self, query_length: int) -> tuple[int, int]:
        return super().get_seq_length() + query_length, self.dropped

    def _drop(self, count: int) -> None:
        """Each row loses `count` slots: its padding first, and then the oldest keys after its sinks."""
        slots = torch.arange(self.keys.shape[2] - count, device=self.keys.device)
        first_real = (self.padding.to(slots.device)[:, None] - self.dropped).clamp(min=0, max=count)
        kept = (slots + torch.where(slots < self.sinks, first_real, count))[:, None, :, None]
        self.keys, self.values = (x.take_along_dim(kept, dim=2) for x in (self.keys, self.values))
        self.buffers, self.dropped = (), self.dropped + count


def bound_for_sinks(model: Any, cache: Any, attention_mask: Tensor) -> None:
    """Make the empty `cache` drop the keys that `model` will not read again. `attention_mask` is the prompt's."""
    if (remapping := active_remapping(model)) is None or remapping.kind != "sinks":
        return
    padding = (attention_mask == 0).sum(dim=1)
    layers = attention_layers(model)
    # An edit goes by each key's index in the whole sequence, which this cache does not keep.
    if any(step.stage == Stage.SCORES for layer in layers for step in getattr(layer.attention, "_kit_steps", ())):
        return
    for index, layer in enumerate(cache.layers):
        if type(layer) is PreallocatedLayer:
            cache.layers[index] = SinkLayer(remapping.sinks, remapping.window, padding)
