"""`compile=True` on a CPU: one layer is compiled, and every layer like it runs the same code.

A step of a small model takes about as long in Python as in its products. So the products and the attention become
loops that the compiler joins into one C++ function for each layer, and later steps call that function directly.
"""

from collections.abc import Callable
from contextvars import ContextVar
from functools import cache
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import linear, scaled_dot_product_attention
from transformers.cache_utils import Cache

from kit.generation.compiling import OPTIONS, call_or_compile
from kit.model.changes import Attribute
from kit.model.layers import blocks_of
from kit.model.parts import has_hooks

# Let a multiply and an add fuse, and keep a loop on one thread unless it is long enough to pay for starting more.
CPU_OPTIONS = {"cpp.enable_floating_point_contract_flag": "fast", "cpp.min_chunk_size": 8192}
# Each graph that runs appends (its compiled function, its inputs, its outputs).
_GRAPH_CALLS: ContextVar[list[tuple[Any, ...]]] = ContextVar("kit_graph_calls")


def compiled_layers(outer: Any, on_compiled: Callable[[float], None]) -> list[Attribute]:
    """The attributes that compile each layer of `outer`, and its head, for steps over a cache of fixed buffers."""
    attributes: list[Attribute] = []
    for index, module in enumerate([*blocks_of(outer), outer.get_output_embeddings()]):
        if "forward" not in vars(module) and not any(map(has_hooks, module.modules())):
            attributes.append((module, "forward", _CompiledForward(module, index, on_compiled)))
            # Any hooks that remain are transformers' own, which have nothing to collect in a step.
            attributes += [(part, "_forward_hooks", {}) for part in module.modules() if part._forward_hooks]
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
        self.places: list[tuple[int, int]] = []  # for each of `inputs` that is an argument: its index, and its leaf's

    def __call__(self, *args: Any, **given: Any) -> Any:
        leaves = self._leaves((*args, *given.values()))
        form = [(x.shape, x.stride(), x.dtype) if isinstance(x, Tensor) else x for x in leaves]
        if form == self.form:
            for place, leaf in self.places:
                self.inputs[place] = leaves[leaf]
            return self.function(*self.inputs)[0]

        for mask in (x for x in leaves if isinstance(x, Tensor) and x.ndim == 4 and x.shape[1:3] == (1, 1)):
            torch._dynamo.maybe_mark_dynamic(mask, 3)
        args, given = tuple(map(self._for_graph, args)), {name: self._for_graph(x) for name, x in given.items()}
        calls: list[tuple[Any, ...]] = []
        token = _GRAPH_CALLS.set(calls)
        try:
            result = call_or_compile(_compiled_forward(), self.on_compiled, self.module, args, given)
        finally:
            _GRAPH_CALLS.reset(token)
        if not calls:  # TORCH_COMPILE_DISABLE is set
            return result
        ((self.function, self.inputs, outputs),) = calls
        sources = {id(x): leaf for leaf, x in enumerate(leaves) if isinstance(x, Tensor)}
        self.places = [(place, sources[id(x)]) for place, x in enumerate(self.inputs) if id(x) in sources]
        # A replay would skip whatever else the call did, such as adding to a dict that the layers share.
        plain = all(isinstance(x, Tensor | int | float | str | None) for x in leaves)
        self.form = form if plain and len(outputs) == 1 and outputs[0] is result else None
        return result

    def _leaves(self, values: tuple[Any, ...]) -> list[Any]:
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

    def get_seq_length(self, *_: Any, **__: Any) -> Tensor:
        return self.layer.get_seq_length()


@cache
def _compiled_forward() -> Callable[..., Any]:
    def forward(module: nn.Module, args: tuple[Any, ...], given: dict[str, Any]) -> Any:
        return type(module).forward(module, *args, **given)

    return torch.compile(forward, fullgraph=True, dynamic=False, backend=_compile_as_loops)


def _compile_as_loops(graph: torch.fx.GraphModule, examples: list[Any]) -> Callable[..., Any]:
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
    query: Tensor, key: Tensor, value: Tensor, attn_mask: Tensor | None = None, *args: Any, **options: Any
) -> Tensor:
    """SDPA for one query under a boolean mask. The loops read grouped keys in place, where SDPA may need a copy."""
    if args or query.shape[2] != 1 or attn_mask is None or attn_mask.dtype != torch.bool:
        return scaled_dot_product_attention(query, key, value, attn_mask, *args, **options)
    exact, group = torch.promote_types(query.dtype, torch.float32), query.shape[1] // key.shape[1]
    k, v = (x.to(exact).repeat_interleave(group, dim=1) for x in (key, value))
    scores = (query.to(exact) * k).sum(dim=-1) * (options.get("scale") or query.shape[-1] ** -0.5)
    weights = scores.masked_fill(~attn_mask[:, :, 0], -torch.inf).softmax(dim=-1)
    return (weights[..., None] * v).sum(dim=2, keepdim=True).to(query.dtype)
