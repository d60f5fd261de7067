"""`compile=True`: decode steps over a cache of fixed buffers, which is what a compiled graph needs.

On a GPU the whole step is one graph, replayed as a CUDA graph. A CPU compiles one layer, in a fraction of the time.
The prompt is read without compiling. The cache's length is a symbol of the graph, so a new prompt compiles nothing.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad
from transformers.cache_utils import Cache, StaticLayer
from transformers.modeling_outputs import CausalLMOutputWithPast

from kit.errors import KitError
from kit.generation.cache import PreallocatedLayer
from kit.generation.compiled_layers import compiled_layers
from kit.generation.compiling import OPTIONS, call_or_compile
from kit.model.changes import Attribute, temporarily
from kit.model.layers import blocks_of
from kit.model.parts import cache_keyword, find_outer

BY_LAYER = ("cpu",)  # the devices that compile one layer


class _FixedLayer(StaticLayer):
    """A `PreallocatedLayer` as a graph needs it: whole buffers, and the next slot in a tensor."""

    def __init__(self, buffers: tuple[Tensor, ...], slot: Tensor) -> None:
        (self.keys, self.values), self.slot, self.is_initialized = buffers, slot, True

    def update(self, keys: Tensor, values: Tensor, *_: Any, **__: Any) -> tuple[Tensor, Tensor]:
        return self.keys.index_copy_(2, self.slot[None], keys), self.values.index_copy_(2, self.slot[None], values)

    def get_seq_length(self) -> Tensor:
        return self.slot

    def get_mask_sizes(self, *_: Any) -> tuple[int, int]:
        return self.keys.shape[2], 0


def compiled_steps(model: Any, cache: Any, on_compiled: Callable[[float], None]) -> list[Attribute]:
    """The attributes for decoding over `cache`. `on_compiled` is told the seconds that compiling took."""
    outer = find_outer(model)
    if not all(isinstance(layer, PreallocatedLayer) for layer in cache.layers) or hasattr(outer, "_hf_hook"):
        raise KitError("compile=True needs a model on one device, with an ordinary KV cache.")
    stock, keyword = outer.forward, cache_keyword(outer)
    by_layer = outer.device.type in BY_LAYER and len(cache.layers) == len(blocks_of(outer))
    layers = compiled_layers(outer, on_compiled) if by_layer else []

    @functools.wraps(stock)  # `generate` reads its signature
    def forward(**given: Any) -> Any:
        if not (filled := cache.get_seq_length()) or id(given.get(keyword)) != id(cache):
            return stock(**given)
        ids, mask = given["input_ids"], given.get("attention_mask")
        for layer in cache.layers:
            layer.grow(1)
        buffers = [layer.buffers for layer in cache.layers]
        mask = ids.new_ones(len(ids), filled + 1) if mask is None else mask
        mask = pad(mask.bool(), (0, buffers[0][0].shape[2] - filled - 1))
        if not hasattr(buffers[0][0], "_dynamo_dynamic_indices"):
            for buffer in (buffer for pair in buffers for buffer in pair):
                torch._dynamo.mark_dynamic(buffer, 2)
                if buffer.is_cuda:  # or a CUDA graph would not write to it
                    torch._dynamo.mark_static_address(buffer, guard=False)
        torch._dynamo.mark_dynamic(mask, 1)
        ids, positions = (x.flatten().clone()[:, None] for x in (ids, given["position_ids"]))  # fixed strides
        arguments = outer, keyword, ids, positions, mask, buffers, ids.new_tensor(filled)
        with temporarily(layers):
            logits = _step(*arguments) if by_layer else call_or_compile(_compiled(ids.is_cuda), on_compiled, *arguments)
        return CausalLMOutputWithPast(logits=logits, **{keyword: cache})

    return [(outer, "forward", forward)]


def _step(
    outer: Any, keyword: str, ids: Tensor, positions: Tensor, mask: Tensor, buffers: list[Any], slot: Tensor
) -> Tensor:
    cache = {keyword: Cache(layers=[_FixedLayer(pair, slot) for pair in buffers])}
    return type(outer).forward(outer, ids, attention_mask=mask, position_ids=positions, use_cache=True, **cache).logits


@functools.cache
def _compiled(on_gpu: bool) -> Callable[..., Tensor]:
    return torch.compile(_step, fullgraph=True, options=OPTIONS | {"triton.cudagraphs": on_gpu})
