"""`compile=True`: decode steps over a cache of fixed buffers, which is what a compiled graph needs.

The prompt is read without compiling. The cache's length is a symbol of the graph, so a new prompt compiles nothing.
On a GPU the whole step is one graph, replayed as a CUDA graph.

A CPU compiles one layer, in a fraction of the time, and every layer like it runs the same code. A step of a small model
takes about as long in Python as in its products. So the products and the attention become loops that the compiler
joins into one C++ function for each layer, and later steps call that function directly.
"""

import functools
import time
from collections.abc import Callable
from contextvars import ContextVar
from functools import cache
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn
from torch.nn.functional import linear, pad, scaled_dot_product_attention
from transformers import PreTrainedModel
from transformers.cache_utils import Cache, StaticLayer
from transformers.modeling_outputs import CausalLMOutputWithPast

from kit.attention.interface import attention_state
from kit.display.progress import passing_note
from kit.errors import KitError
from kit.generation.cache import PreallocatedLayer
from kit.internals import has_hooks
from kit.model.changes import Attribute, temporarily
from kit.model.parts import cache_keyword, find_outer, layer_stack

BY_LAYER = ("cpu",)  # the devices that compile one layer
MOST_GRAPHS = 256  # in a process: one for each kind of layer, set of patches and batch size
OPTIONS = {
    "emulate_precision_casts": True,  # casts to bf16 round as they do without compiling
    "size_asserts": False,  # these repeat the graph's guards
    "assert_indirect_indexing": False,  # torch 2.11 writes bad C++ for the check, so a CPU compiles no user's edit
}
GPU_OPTIONS = ("triton.cudagraphs", "assert_indirect_indexing")
# Let a multiply and an add fuse, and keep a loop on one thread unless it is long enough to pay for starting more.
CPU_OPTIONS = {"cpp.enable_floating_point_contract_flag": "fast", "cpp.min_chunk_size": 8192}
# Each graph that runs appends (its compiled function, its inputs, its outputs).
_GRAPH_CALLS: ContextVar[list[tuple[Any, ...]]] = ContextVar("kit_graph_calls")
_CACHE_MEMORY: WeakKeyDictionary[nn.Module, dict[object, tuple[Tensor, ...]]] = WeakKeyDictionary()


class _FixedLayer(StaticLayer):
    """A `PreallocatedLayer` as a graph needs it: whole buffers, and the next slot in a tensor."""

    def __init__(self, buffers: tuple[Tensor, ...], slot: Tensor) -> None:
        (self.keys, self.values), self.slot, self.is_initialized = buffers, slot, True

    def update(self, keys: Tensor, values: Tensor, *_: Any, **__: Any) -> tuple[Tensor, Tensor]:
        return self.keys.index_copy_(2, self.slot[None], keys), self.values.index_copy_(
            2, self.slot[None], values
        )

    def get_seq_length(self) -> Tensor:
        return self.slot

    def get_mask_sizes(self, *_: Any) -> tuple[int, int]:
        return self.keys.shape[2], 0


def compiled_steps(
    model: nn.Module, cache: Cache, on_compiled: Callable[[float], None]
) -> list[Attribute]:
    """The attributes for decoding over `cache`. `on_compiled` is told the seconds that compiling took."""
    outer = find_outer(model)
    if not all(isinstance(layer, PreallocatedLayer) for layer in cache.layers) or hasattr(
        outer, "_hf_hook"
    ):
        raise KitError("compile=True needs a model on one device, with an ordinary KV cache.")
    stock, keyword = outer.forward, cache_keyword(outer)
    by_layer = outer.device.type in BY_LAYER and len(cache.layers) == len(layer_stack(outer))
    layers = compiled_layers(outer, on_compiled) if by_layer else []

    @functools.wraps(stock)  # `generate` reads its signature
    def forward(**given: Any) -> Any:
        if not (filled := cache.get_seq_length()) or id(given.get(keyword)) != id(cache):
            return stock(**given)
        ids, mask = given["input_ids"], given.get("attention_mask")
        for layer in cache.layers:
            layer.grow(1)
        if not by_layer and not hasattr(cache.layers[0].buffers[0], "_dynamo_dynamic_indices"):
            for layer, memory in zip(cache.layers, _memory_for(outer, cache), strict=True):
                layer.move_to(memory)
        buffers = [layer.buffers for layer in cache.layers]
        mask = ids.new_ones(len(ids), filled + 1) if mask is None else mask
        mask = pad(mask.bool(), (0, buffers[0][0].shape[2] - filled - 1))
        if not hasattr(buffers[0][0], "_dynamo_dynamic_indices"):
            for buffer in (buffer for pair in buffers for buffer in pair):
                torch._dynamo.mark_dynamic(buffer, 2)
                if buffer.is_cuda:  # or a CUDA graph would not write to it
                    torch._dynamo.mark_static_address(buffer, guard=False)
        torch._dynamo.mark_dynamic(mask, 1)
        ids, positions = (
            x.flatten().clone()[:, None] for x in (ids, given["position_ids"])
        )  # fixed strides
        arguments = outer, keyword, ids, positions, mask, buffers, ids.new_tensor(filled)
        with temporarily(layers):
            logits = (
                _step(*arguments)
                if by_layer
                else call_or_compile(_compiled(ids.is_cuda), on_compiled, *arguments)
            )
        return CausalLMOutputWithPast(logits=logits, **{keyword: cache})

    return [(outer, "forward", forward)]


def _memory_for(outer: PreTrainedModel, cache: Cache) -> list[tuple[Tensor, ...]]:
    """Memory that every call's cache shares. torch records and keeps a new CUDA graph for each new address."""
    kept = _CACHE_MEMORY.setdefault(outer, {})
    return [
        kept.setdefault((index, layer.keys.device), tuple(x.new_empty(0) for x in layer.buffers))
        for index, layer in enumerate(cache.layers)
    ]


def _step(
    outer: PreTrainedModel,
    keyword: str,
    ids: Tensor,
    positions: Tensor,
    mask: Tensor,
    buffers: list[Any],
    slot: Tensor,
) -> Tensor:
    cache = {keyword: Cache(layers=[_FixedLayer(pair, slot) for pair in buffers])}
    return (
        type(outer)
        .forward(outer, ids, attention_mask=mask, position_ids=positions, use_cache=True, **cache)
        .logits
    )


@functools.cache
def _compiled(on_gpu: bool) -> Callable[..., Tensor]:
    return torch.compile(
        _step, fullgraph=True, options=OPTIONS | dict.fromkeys(GPU_OPTIONS, on_gpu)
    )


def compiled_layers(
    outer: PreTrainedModel, on_compiled: Callable[[float], None]
) -> list[Attribute]:
    """The attributes that compile each layer of `outer`, and its head, for steps over a cache of fixed buffers."""
    attributes: list[Attribute] = []
    for index, module in enumerate([*layer_stack(outer), outer.get_output_embeddings()]):
        steps = (step for part in module.modules() for step in attention_state(part).steps)
        stays_eager = any(getattr(step, "stays_eager", False) for step in steps) or any(
            map(has_hooks, module.modules())
        )
        if "forward" not in vars(module) and not stays_eager:
            attributes.append((module, "forward", _CompiledForward(module, index, on_compiled)))
            # Any hooks that remain are transformers' own, which have nothing to collect in a step.
            attributes += [
                (part, "_forward_hooks", {}) for part in module.modules() if part._forward_hooks
            ]
    return attributes


class _CompiledForward:
    """A module's `forward`, compiled, and replayed in the manner of a CUDA graph.

    torch.compile checks all of its assumptions at each call, which costs as much as a small layer does. Between the
    steps of one generation only the arguments can change, so a call with arguments of the same form skips the checks.
    """

    def __init__(self, module: nn.Module, index: int, on_compiled: Callable[[float], None]) -> None:
        self.module, self.index, self.on_compiled = module, index, on_compiled
        self.form: list[Any] | None = None  # of the arguments that `function` may be replayed with
        self.function: Any = None
        self.inputs: list[Any] = []
        self.places: list[
            tuple[int, int]
        ] = []  # for each of `inputs` that is an argument: its index, and its leaf's

    def __call__(self, *args: Any, **given: Any) -> Any:
        leaves = self._leaves((*args, *given.values()))
        form = [(x.shape, x.stride(), x.dtype) if isinstance(x, Tensor) else x for x in leaves]
        if form == self.form:
            for place, leaf in self.places:
                self.inputs[place] = leaves[leaf]
            return self.function(*self.inputs)[0]

        for mask in (
            x for x in leaves if isinstance(x, Tensor) and x.ndim == 4 and x.shape[1:3] == (1, 1)
        ):
            torch._dynamo.maybe_mark_dynamic(mask, 3)
        args, given = (
            tuple(map(self._for_graph, args)),
            {name: self._for_graph(x) for name, x in given.items()},
        )
        calls: list[tuple[Any, ...]] = []
        token = _GRAPH_CALLS.set(calls)
        try:
            result = call_or_compile(
                _compiled_forward(), self.on_compiled, self.module, args, given
            )
        finally:
            _GRAPH_CALLS.reset(token)
        if not calls:  # TORCH_COMPILE_DISABLE is set
            return result
        ((self.function, self.inputs, outputs),) = calls
        sources = {id(x): leaf for leaf, x in enumerate(leaves) if isinstance(x, Tensor)}
        self.places = [
            (place, sources[id(x)]) for place, x in enumerate(self.inputs) if id(x) in sources
        ]
        # A replay would skip whatever else the call did, such as adding to a dict that the layers share.
        plain = all(isinstance(x, Tensor | int | float | str | None) for x in leaves)
        self.form = form if plain and len(outputs) == 1 and outputs[0] is result else None
        return result

    def _leaves(self, values: tuple[Any, ...]) -> list[object]:
        leaves: list[Any] = []
        for value in values:
            if isinstance(value, Cache):
                layer = value.layers[self.index]
                value = layer.keys, layer.values, layer.slot
            leaves += value if type(value) is tuple else [value]
        return leaves

    def _for_graph(self, value: Any) -> Any:
        return _OwnCache(value.layers[self.index]) if isinstance(value, Cache) else value


class _OwnCache:
    """One layer's part of the cache. It ignores the layer's number, which would give each layer a graph of its own."""

    def __init__(self, layer: Any) -> None:
        self.layer = layer

    def update(self, keys: Tensor, values: Tensor, *_: Any, **__: Any) -> tuple[Tensor, Tensor]:
        return self.layer.update(keys, values)

    def get_seq_length(self, *_: Any, **__: object) -> Tensor:
        return self.layer.get_seq_length()


@cache
def _compiled_forward() -> Callable[..., object]:
    def forward(module: nn.Module, args: tuple[Any, ...], given: dict[str, object]) -> Any:
        return type(module).forward(module, *args, **given)

    return torch.compile(forward, fullgraph=True, dynamic=False, backend=_compile_as_loops)


def _compile_as_loops(graph: torch.fx.GraphModule, examples: list[Any]) -> Callable[..., object]:
    as_loops = {linear: _linear_as_loop, scaled_dot_product_attention: _attention_as_loops}
    for node in graph.graph.nodes:
        node.target = as_loops.get(node.target, node.target)
    graph.recompile()
    function = torch._inductor.compile(graph, examples, OPTIONS | CPU_OPTIONS)

    def run(*inputs: Any) -> Any:
        outputs = function(*inputs)
        _GRAPH_CALLS.get().append((function, list(inputs), outputs))
        return outputs

    return run


def _linear_as_loop(input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """For several rows, a library's matrix product is faster."""
    if input.numel() != input.shape[-1]:
        return linear(input, weight, bias)
    exact = torch.promote_types(input.dtype, torch.float32)
    out = (input.to(exact)[..., None, :] * weight.to(exact)).sum(dim=-1)
    return (out if bias is None else out + bias).to(input.dtype)


def _attention_as_loops(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    *args: Any,
    **options: Any,
) -> Tensor:
    """SDPA for one query under a boolean mask. The loops read grouped keys in place, where SDPA may need a copy."""
    if args or query.shape[2] != 1 or attn_mask is None or attn_mask.dtype != torch.bool:
        return scaled_dot_product_attention(query, key, value, attn_mask, *args, **options)
    exact, group = torch.promote_types(query.dtype, torch.float32), query.shape[1] // key.shape[1]
    k, v = (x.to(exact).repeat_interleave(group, dim=1) for x in (key, value))
    scores = (query.to(exact) * k).sum(dim=-1) * (options.get("scale") or query.shape[-1] ** -0.5)
    weights = scores.masked_fill(~attn_mask[:, :, 0], -torch.inf).softmax(dim=-1)
    return (weights[..., None] * v).sum(dim=2, keepdim=True).to(query.dtype)


def call_or_compile(
    compiled: Callable[..., Any], on_compiled: Callable[[float], None], *args: object
) -> Any:
    """Call `compiled`. If that needs a new graph, `on_compiled` is told the seconds that it took."""
    try:
        with torch.compiler.set_stance("fail_on_recompile"):
            return compiled(*args)
    except RuntimeError as error:
        if "fail_on_recompile" not in str(error):
            raise
    start = time.perf_counter()
    with (
        passing_note("Compiling the decode step. This happens once for each model."),
        torch._dynamo.config.patch(recompile_limit=MOST_GRAPHS),
    ):
        try:
            result = compiled(*args)
        except torch.OutOfMemoryError:
            raise
        except RuntimeError as error:  # the compiler's own errors share no narrower class
            raise KitError(
                f"This model's decode step cannot be compiled: {str(error).strip().splitlines()[0]}. The usual causes "
                "are quantized experts, a missing compiler and, on a GPU, dynamic RoPE or no Triton. Leave compile off."
            ) from error
    on_compiled(time.perf_counter() - start)
    return result
