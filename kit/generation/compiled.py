"""`compile=True`: decode steps over a cache of fixed buffers, which is what a compiled graph needs.

The prompt is read without compiling. The cache's length is a symbol of the graph, so a new prompt
compiles nothing. On a GPU the whole step is one graph, replayed as a CUDA graph. A CPU compiles
layer by layer, as `compiled_layers.py` describes.
"""

import functools
from collections.abc import Callable
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn
from torch.nn.functional import pad
from transformers import PreTrainedModel
from transformers.cache_utils import Cache
from transformers.modeling_outputs import CausalLMOutputWithPast

from kit.errors import KitError
from kit.generation.cache import PreallocatedLayer
from kit.generation.compiled_layers import compiled_layers
from kit.generation.compiler import OPTIONS, FixedLayer, OnCompiled, call_or_compile
from kit.model.changes import Attribute, temporarily
from kit.model.parts import cache_keyword, find_outer, layer_stack

BY_LAYER = ("cpu",)  # the devices that compile one layer
GPU_OPTIONS = ("triton.cudagraphs", "assert_indirect_indexing")

Buffers = tuple[Tensor, ...]  # one layer's keys and values
# For each model, by a layer's index and device.
_CACHE_MEMORY: WeakKeyDictionary[nn.Module, dict[tuple[int, torch.device], Buffers]] = (
    WeakKeyDictionary()
)


def compiled_steps(model: nn.Module, cache: Cache, on_compiled: OnCompiled) -> list[Attribute]:
    """The attributes with which `model` runs compiled code for each step over `cache`."""
    outer = find_outer(model)
    is_dispatched = hasattr(outer, "_hf_hook")
    if is_dispatched or not all(isinstance(layer, PreallocatedLayer) for layer in cache.layers):
        raise KitError("compile=True needs a model on one device, with an ordinary KV cache.")
    stock = outer.forward
    keyword = cache_keyword(outer)
    by_layer = outer.device.type in BY_LAYER and len(cache.layers) == len(layer_stack(outer))
    layers = compiled_layers(outer, on_compiled) if by_layer else []

    def next_logits(ids: Tensor, positions: Tensor, mask: Tensor | None) -> Tensor:
        filled = cache.get_seq_length()
        buffers = _buffers_with_one_more_slot(outer, cache, share_memory=not by_layer)
        if mask is None:
            mask = ids.new_ones(len(ids), filled + 1)
        empty_slots = buffers[0][0].shape[2] - filled - 1
        mask = pad(mask.bool(), (0, empty_slots))
        torch._dynamo.mark_dynamic(mask, 1)
        inputs = (_as_column(ids), _as_column(positions), mask, buffers, ids.new_tensor(filled))
        if by_layer:
            with temporarily(layers):
                return _step(outer, keyword, *inputs)
        step = _compiled_step(ids.is_cuda)
        return call_or_compile(lambda: step(outer, keyword, *inputs), on_compiled)

    @functools.wraps(stock)  # `generate` reads its signature
    def forward(**given: Tensor) -> CausalLMOutputWithPast:
        if cache.get_seq_length() == 0 or given.get(keyword) is not cache:
            return stock(**given)
        logits = next_logits(given["input_ids"], given["position_ids"], given.get("attention_mask"))
        return CausalLMOutputWithPast(logits=logits, **{keyword: cache})

    return [(outer, "forward", forward)]


def _buffers_with_one_more_slot(
    outer: PreTrainedModel, cache: Cache, *, share_memory: bool
) -> list[Buffers]:
    for layer in cache.layers:
        layer.grow(1)
    is_marked = hasattr(cache.layers[0].buffers[0], "_dynamo_dynamic_indices")
    if not is_marked:  # so the buffers are new
        if share_memory:
            _move_to_shared_memory(outer, cache)
        for layer in cache.layers:
            _mark_for_graph(layer.buffers)
    return [layer.buffers for layer in cache.layers]


def _move_to_shared_memory(outer: PreTrainedModel, cache: Cache) -> None:
    """Every call's cache uses the same memory, since torch keeps a CUDA graph for each address."""
    memory = _CACHE_MEMORY.setdefault(outer, {})
    for index, layer in enumerate(cache.layers):
        empty = tuple(buffer.new_empty(0) for buffer in layer.buffers)
        layer.move_to(memory.setdefault((index, layer.keys.device), empty))


def _mark_for_graph(buffers: Buffers) -> None:
    for buffer in buffers:
        torch._dynamo.mark_dynamic(buffer, 2)
        if buffer.is_cuda:  # or a CUDA graph would not write to it
            torch._dynamo.mark_static_address(buffer, guard=False)


def _as_column(x: Tensor) -> Tensor:
    """A copy of `x` [B, 1], whose strides are the same at every step."""
    return x.flatten().clone()[:, None]


def _step(
    outer: PreTrainedModel,
    keyword: str,
    ids: Tensor,
    positions: Tensor,
    mask: Tensor,
    buffers: list[Buffers],
    slot: Tensor,
) -> Tensor:
    cache = Cache(layers=[FixedLayer(pair, slot) for pair in buffers])
    output = type(outer).forward(
        outer, ids, attention_mask=mask, position_ids=positions, use_cache=True, **{keyword: cache}
    )
    return output.logits


@functools.cache
def _compiled_step(on_gpu: bool) -> Callable[..., Tensor]:
    gpu_options = dict.fromkeys(GPU_OPTIONS, on_gpu)
    return torch.compile(_step, fullgraph=True, options={**OPTIONS, **gpu_options})
