"""A KV cache that is written in place. transformers' default copies all of itself for each token."""

from typing import Any

from torch import Tensor
from torch.nn.functional import pad
from transformers.cache_utils import DynamicCache, DynamicLayer, DynamicSlidingWindowLayer

SLOTS_AT_ONCE = {"cpu": 128, "cuda": 1024}  # a compiled step reads the empty ones, and each size is a CUDA graph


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
            self.buffers = tuple(pad(x, (0, 0, 0, spare)).contiguous() for x in (self.keys, self.values))
        self.keys, self.values = self.buffers[0].narrow(2, 0, length), self.buffers[1].narrow(2, 0, length)


def new_cache(config: Any, *, keep_windows: bool = True) -> Any:
    """A windowed layer keeps transformers' cache, which forgets old keys, unless `keep_windows` is off."""
    cache = DynamicCache(config=config)
    replaced = (DynamicLayer,) if keep_windows else (DynamicLayer, DynamicSlidingWindowLayer)
    cache.layers = [PreallocatedLayer() if type(layer) in replaced else layer for layer in cache.layers]
    return cache
