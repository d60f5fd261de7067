"""`compile=True`: a whole decode step as one graph, which a GPU replays as a CUDA graph.

The prompt is read without it. The cache's length is a symbol of the graph, so a new prompt compiles nothing.
"""

import functools
import time
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad
from transformers.cache_utils import Cache, StaticLayer
from transformers.modeling_outputs import CausalLMOutputWithPast

from kit.display import passing_note
from kit.errors import KitError
from kit.generation.cache import PreallocatedLayer
from kit.model.parts import cache_keyword, find_outer
from kit.patches.patch import Patch

MOST_GRAPHS = 64  # in a process: one for each model, set of patches and batch size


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


def compiled_steps(model: Any, cache: Any, on_compiled: Callable[[float], None]) -> Patch:
    """A patch, not yet applied, for decoding over `cache`. `on_compiled` is told the seconds that compiling took."""
    outer = find_outer(model)
    if not all(isinstance(layer, PreallocatedLayer) for layer in cache.layers) or hasattr(outer, "_hf_hook"):
        raise KitError("compile=True needs a model on one device, with an ordinary KV cache.")
    stock, keyword = outer.forward, cache_keyword(outer)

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
        logits = _run(on_compiled, outer, keyword, ids, positions, mask, buffers, ids.new_tensor(filled))
        return CausalLMOutputWithPast(logits=logits, **{keyword: cache})

    return Patch("compiled steps", model, attributes=[(outer, "forward", forward)])


def _step(
    outer: Any, keyword: str, ids: Tensor, positions: Tensor, mask: Tensor, buffers: list[Any], slot: Tensor
) -> Tensor:
    cache = {keyword: Cache(layers=[_FixedLayer(pair, slot) for pair in buffers])}
    return type(outer).forward(outer, ids, attention_mask=mask, position_ids=positions, use_cache=True, **cache).logits


@functools.cache
def _compiled(on_gpu: bool) -> Callable[..., Tensor]:
    # Casts to bf16 must round as they do without compiling. The checks of shapes repeat the graph's guards.
    options: dict[str, Any] = {"emulate_precision_casts": True, "size_asserts": False, "triton.cudagraphs": on_gpu}
    options["assert_indirect_indexing"] = False  # every index is in range, and torch 2.11 writes bad C++ for the check
    return torch.compile(_step, fullgraph=True, options=options)


def _run(on_compiled: Callable[[float], None], outer: Any, keyword: str, ids: Tensor, *rest: Any) -> Tensor:
    step = _compiled(ids.is_cuda)
    try:
        with torch.compiler.set_stance("fail_on_recompile"):
            return step(outer, keyword, ids, *rest)
    except RuntimeError as error:
        if "fail_on_recompile" not in str(error):
            raise
    start = time.perf_counter()
    with (
        passing_note("Compiling the decode step, once for this model. That takes a minute or two."),
        torch._dynamo.config.patch(recompile_limit=MOST_GRAPHS),
    ):
        try:
            logits = step(outer, keyword, ids, *rest)
        except torch._dynamo.exc.TorchDynamoException as error:
            raise KitError(
                f"This model's decode step cannot be compiled: {str(error).strip().splitlines()[0]}. Dynamic RoPE, "
                "routed experts and a missing C++ compiler are the usual causes. Leave compile off."
            ) from error
    on_compiled(time.perf_counter() - start)
    return logits
