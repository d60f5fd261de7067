"""KV caches that are written in place, where transformers' default is copied for each token."""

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

# A compiled step reads the empty slots too, and each size is another CUDA graph.
SLOTS_AT_ONCE = {"cpu": 128, "cuda": 1024}
DROPPED_AT_ONCE = 64  # so that the copy is made once in many steps

# What some families pass to a cache beside keys and values, such as cos and sin. None is needed.
CacheExtra = dict[str, Tensor] | Tensor | int | None


class PreallocatedLayer(DynamicLayer):
    """`keys` and `values` are views of the filled part of `buffers`, so no empty slot is read."""

    buffers: tuple[Tensor, ...] = ()

    def update(
        self, keys: Tensor, values: Tensor, *_: CacheExtra, **__: CacheExtra
    ) -> tuple[Tensor, Tensor]:
        if not self.is_initialized:
            self.lazy_initialization(keys, values)
            self.keys, self.values = keys[:, :, :0], values[:, :, :0]
        start = self.keys.shape[2]
        count = keys.shape[2]
        self.grow(count)
        self.keys.narrow(2, start, count).copy_(keys)
        self.values.narrow(2, start, count).copy_(values)
        return self.keys, self.values

    def grow(self, count: int) -> None:
        """Take in `count` more slots, which the caller then fills."""
        length = self.keys.shape[2] + count
        if not self.buffers or length > self.buffers[0].shape[2]:
            multiple = SLOTS_AT_ONCE.get(self.keys.device.type, SLOTS_AT_ONCE["cuda"])
            spare = -length % multiple
            padding = (0, 0, 0, count + spare)
            self.buffers = tuple(pad(x, padding).contiguous() for x in (self.keys, self.values))
        self.keys = self.buffers[0].narrow(2, 0, length)
        self.values = self.buffers[1].narrow(2, 0, length)

    def move_to(self, memory: tuple[Tensor, ...]) -> None:
        """Keep the buffers in the storage of `memory`, which grows if it is too small."""
        moved = []
        for buffer, home in zip(self.buffers, memory, strict=True):
            view = buffer.new_empty(0)
            view.set_(home.untyped_storage(), 0, buffer.shape, buffer.stride())
            moved.append(view.copy_(buffer))
        self.buffers = tuple(moved)
        self.grow(0)


def new_cache(config: PreTrainedConfig, *, keep_windows: bool = True) -> DynamicCache:
    """With `keep_windows`, a windowed layer keeps transformers' cache, which forgets old keys."""
    cache = DynamicCache(config=config)
    replaced = (DynamicLayer,) if keep_windows else (DynamicLayer, DynamicSlidingWindowLayer)
    cache.layers = [
        PreallocatedLayer() if type(layer) in replaced else layer for layer in cache.layers
    ]
    return cache


def own_cache_slots(model: nn.Module) -> list[Attribute]:
    """The attributes that number the layers afresh, if dropping or copying some has made it wrong.

    Two layers must not write to one slot, and transformers takes the text's length from slot 0.
    """
    modules = list(attention_modules(model).values())
    slots = [getattr(module, "layer_idx", None) for module in modules]
    has_other_layers = len(slots) < len(layer_stack(model)) or None in slots
    is_numbered_well = 0 in slots and len(set(slots)) == len(slots)
    if has_other_layers or is_numbered_well:
        return []

    repeats_a_module = len(set(modules)) < len(modules)
    layer_types = set(getattr(find_decoder(model).config, "layer_types", None) or ())
    if repeats_a_module or len(layer_types) > 1:
        raise KitError(
            f"The layers of this model have the cache slots {slots}. Renumber them, or pass "
            "use_cache=False."
        )
    return [(module, "layer_idx", index) for index, module in enumerate(modules)]


class SinkLayer(PreallocatedLayer):
    """Keeps each row's first `sinks` real tokens and at least its last `window`, so it stays small.

    To transformers' masks it looks like a sliding cache. The sinks take the first slots that are
    not padding.
    """

    def __init__(self, sinks: int, window: int, padding: Tensor) -> None:
        """`padding` [B] counts each row's tokens of left padding."""
        super().__init__()
        self.sinks = sinks
        self.window = window
        self.padding = padding
        self.dropped = 0

    def update(
        self, keys: Tensor, values: Tensor, *_: CacheExtra, **__: CacheExtra
    ) -> tuple[Tensor, Tensor]:
        everything = super().update(keys, values)
        surplus = self.keys.shape[2] - self.sinks - self.window
        if surplus >= DROPPED_AT_ONCE:
            self._drop(surplus)
        return everything

    def get_seq_length(self) -> int:
        return self.dropped + super().get_seq_length()

    def get_mask_sizes(self, query_length: int) -> tuple[int, int]:
        return super().get_seq_length() + query_length, self.dropped

    def _drop(self, count: int) -> None:
        """Each row loses `count` slots: its padding first, then the oldest keys after its sinks."""
        slots = torch.arange(self.keys.shape[2] - count, device=self.keys.device)
        padding_left = self.padding.to(slots.device)[:, None] - self.dropped
        padding_dropped = padding_left.clamp(min=0, max=count)
        shifts = torch.where(slots < self.sinks, padding_dropped, count)
        kept = (slots + shifts)[:, None, :, None]
        self.keys = self.keys.take_along_dim(kept, dim=2)
        self.values = self.values.take_along_dim(kept, dim=2)
        self.buffers = ()
        self.dropped += count


def bound_for_sinks(model: nn.Module, cache: Cache, prompt_mask: Tensor) -> None:
    """Make the empty `cache` drop the keys that `model` will not read again."""
    remapping = active_remapping(model)
    if remapping is None or remapping.kind != "sinks":
        return
    # An edit goes by each key's index in the whole sequence, which this cache does not keep.
    for layer in attention_layers(model):
        steps = attention_state(layer.attention).steps
        if any(step.stage in (Stage.QKV, Stage.SCORES) for step in steps):
            return
    padding = (prompt_mask == 0).sum(dim=1)
    for index, cached in enumerate(cache.layers):
        if type(cached) is PreallocatedLayer:
            cache.layers[index] = SinkLayer(remapping.sinks, remapping.window, padding)
