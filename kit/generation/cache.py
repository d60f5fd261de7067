"""KV caches that are written in place. transformers' default copies all of itself for each token."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import pad
from transformers import Cache, PreTrainedConfig
from transformers.cache_utils import DynamicCache, DynamicLayer, DynamicSlidingWindowLayer

from kit.attention.call import Stage
from kit.attention.interface import attention_state
from kit.errors import KitError
from kit.model.changes import Attribute
from kit.model.layers import attention_layers
from kit.model.parts import attention_modules, find_decoder, layer_stack
from kit.patches.remap_positions import active_remapping

SLOTS_AT_ONCE = {
    "cpu": 128,
    "cuda": 1024,
}  # a compiled step reads the empty ones, and each size is a CUDA graph
DROPPED_AT_ONCE = 64  # so that the copy is made once in many steps


class PreallocatedLayer(DynamicLayer):
    """`keys` and `values` are views of the filled part of `buffers`, so attention never reads an empty slot."""

    buffers: tuple[Tensor, ...] = ()

    def update(self, keys: Tensor, values: Tensor, *_: Any, **__: Any) -> tuple[Tensor, Tensor]:
        if not self.is_initialized:
            self.lazy_initialization(keys, values)
            self.keys, self.values = keys[:, :, :0], values[:, :, :0]
        start, count = self.keys.shape[2], keys.shape[2]
        self.grow(count)
        self.keys.narrow(2, start, count).copy_(keys)
        self.values.narrow(2, start, count).copy_(values)
        return self.keys, self.values

    def grow(self, count: int) -> None:
        """Take in `count` more slots, which the caller then fills."""
        length = self.keys.shape[2] + count
        if not self.buffers or length > self.buffers[0].shape[2]:
            spare = count + -length % SLOTS_AT_ONCE.get(self.keys.device.type, 1024)
            self.buffers = tuple(
                pad(x, (0, 0, 0, spare)).contiguous() for x in (self.keys, self.values)
            )
        self.keys, self.values = (
            self.buffers[0].narrow(2, 0, length),
            self.buffers[1].narrow(2, 0, length),
        )

    def move_to(self, memory: tuple[Tensor, ...]) -> None:
        """Keep the buffers in the storage of `memory`, which grows if it is too small."""
        pairs = zip(self.buffers, map(Tensor.untyped_storage, memory), strict=True)
        self.buffers = tuple(
            x.new_empty(0).set_(home, 0, x.shape, x.stride()).copy_(x) for x, home in pairs
        )
        self.grow(0)


def new_cache(config: PreTrainedConfig, *, keep_windows: bool = True) -> DynamicCache:
    """A windowed layer keeps transformers' cache, which forgets old keys, unless `keep_windows` is off."""
    cache = DynamicCache(config=config)
    replaced = (DynamicLayer,) if keep_windows else (DynamicLayer, DynamicSlidingWindowLayer)
    cache.layers = [
        PreallocatedLayer() if type(layer) in replaced else layer for layer in cache.layers
    ]
    return cache


def own_cache_slots(model: nn.Module) -> list[Attribute]:
    """The attributes that number the layers afresh, if dropping or copying some has left their cache slots wrong.

    Two layers must not write to one slot, and transformers takes the length of the text from slot 0.
    """
    modules, config = list(attention_modules(model).values()), find_decoder(model).config
    slots = [getattr(module, "layer_idx", None) for module in modules]
    if (
        len(slots) < len(layer_stack(model))
        or None in slots
        or (0 in slots and len(set(slots)) == len(slots))
    ):
        return []
    if len(set(modules)) < len(modules) or len(set(getattr(config, "layer_types", None) or ())) > 1:
        raise KitError(
            f"The layers of this model have the cache slots {slots}. Renumber them, or pass use_cache=False."
        )
    return [(module, "layer_idx", index) for index, module in enumerate(modules)]


class SinkLayer(PreallocatedLayer):
    """Keeps each row's first `sinks` real tokens, and at least the last `window`, so its size does not grow.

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


def bound_for_sinks(model: nn.Module, cache: Cache, attention_mask: Tensor) -> None:
    """Make the empty `cache` drop the keys that `model` will not read again. `attention_mask` is the prompt's."""
    if (remapping := active_remapping(model)) is None or remapping.kind != "sinks":
        return
    padding = (attention_mask == 0).sum(dim=1)
    layers = attention_layers(model)
    # An edit goes by each key's index in the whole sequence, which this cache does not keep.
    steps = (step for layer in layers for step in attention_state(layer.attention).steps)
    if any(step.stage in (Stage.QKV, Stage.SCORES) for step in steps):
        return
    for index, layer in enumerate(cache.layers):
        if type(layer) is PreallocatedLayer:
            cache.layers[index] = SinkLayer(remapping.sinks, remapping.window, padding)
