"""Compiling a decode step layer by layer, for a CPU.

One layer compiles in a fraction of the time, and every layer like it runs the same code. A step of
a small model takes about as long in Python as in its products. So the products and the attention
become loops that the compiler joins into one C++ function for each layer, and later steps call that
function directly.
"""

import functools
from collections.abc import Callable, Iterable, Sequence
from contextvars import ContextVar
from dataclasses import dataclass
from typing import TypeAlias

import torch
from torch import Tensor, nn
from torch.nn.functional import linear, scaled_dot_product_attention
from transformers import PreTrainedModel
from transformers.cache_utils import Cache

from kit.attention.interface import attention_state
from kit.generation.cache import CacheExtra
from kit.generation.compiler import OPTIONS, FixedLayer, OnCompiled, call_or_compile
from kit.internals import has_hooks
from kit.model.changes import Attribute
from kit.model.parts import layer_stack

CPU_OPTIONS = {
    # A multiply and an add may fuse.
    "cpp.enable_floating_point_contract_flag": "fast",
    # A loop stays on one thread unless it is long enough to pay for starting more.
    "cpp.min_chunk_size": 8192,
}

Plain = Tensor | int | float | str | None
Argument: TypeAlias = Plain | tuple[Tensor, ...] | Cache  # of a layer
Output = Tensor | tuple[Tensor, ...]
Layout = tuple[torch.Size, tuple[int, ...], torch.dtype]
Graph = Callable[..., Sequence[Tensor]]


@dataclass
class _GraphCall:
    graph: Graph
    inputs: list[Argument]
    outputs: Sequence[Tensor]


# Each graph that runs adds itself.
_GRAPH_CALLS: ContextVar[list[_GraphCall]] = ContextVar("kit_graph_calls")


def compiled_layers(outer: PreTrainedModel, on_compiled: OnCompiled) -> list[Attribute]:
    """The attributes that compile each layer of `outer`, and its head."""
    attributes: list[Attribute] = []
    for index, module in enumerate([*layer_stack(outer), outer.get_output_embeddings()]):
        if _stays_eager(module):
            continue
        attributes.append((module, "forward", _CompiledForward(module, index, on_compiled)))
        # Any hooks that remain are transformers' own, which have nothing to collect in a step.
        hooked = [part for part in module.modules() if part._forward_hooks]
        attributes += [(part, "_forward_hooks", {}) for part in hooked]
    return attributes


def _stays_eager(module: nn.Module) -> bool:
    parts = list(module.modules())
    if "forward" in vars(module) or any(map(has_hooks, parts)):
        return True
    steps = [step for part in parts for step in attention_state(part).steps]
    return any(getattr(step, "stays_eager", False) for step in steps)


@dataclass(frozen=True)
class _Replay:
    """A graph that gives a module's result for any arguments of the same `form`."""

    form: list[Layout | Argument]
    graph: Graph
    inputs: list[Argument]
    leaf_of_input: dict[int, int]  # by index, for the inputs that are arguments and not weights

    def __call__(self, leaves: Sequence[Argument]) -> Tensor:
        for place, leaf in self.leaf_of_input.items():
            self.inputs[place] = leaves[leaf]
        return self.graph(*self.inputs)[0]


class _CompiledForward:
    """A module's `forward`, compiled, and replayed in the manner of a CUDA graph.

    torch.compile checks all of its assumptions at each call, which costs as much as a small layer
    does. Between the steps of one generation only the arguments can change, so a call with
    arguments of the same form skips the checks.
    """

    def __init__(self, module: nn.Module, index: int, on_compiled: OnCompiled) -> None:
        self.module = module
        self.index = index
        self.on_compiled = on_compiled
        self.replay: _Replay | None = None

    def __call__(self, *args: Argument, **given: Argument) -> Output:
        leaves = self._leaves((*args, *given.values()))
        form = [(x.shape, x.stride(), x.dtype) if isinstance(x, Tensor) else x for x in leaves]
        if self.replay is not None and self.replay.form == form:
            return self.replay(leaves)

        for leaf in leaves:
            if isinstance(leaf, Tensor) and _is_mask(leaf):
                torch._dynamo.maybe_mark_dynamic(leaf, 3)
        result, calls = self._run_with_checks(args, given)
        if calls:  # there is none if TORCH_COMPILE_DISABLE is set
            (call,) = calls
            self.replay = _replay_of(call, result, leaves, form)
        return result

    def _run_with_checks(
        self, args: Sequence[Argument], given: dict[str, Argument]
    ) -> tuple[Output, list[_GraphCall]]:
        own_args = tuple(map(self._for_graph, args))
        own_given = {name: self._for_graph(value) for name, value in given.items()}
        forward = functools.partial(_compiled_forward(), self.module, own_args, own_given)
        calls: list[_GraphCall] = []
        token = _GRAPH_CALLS.set(calls)
        try:
            return call_or_compile(forward, self.on_compiled), calls
        finally:
            _GRAPH_CALLS.reset(token)

    def _leaves(self, arguments: Iterable[Argument]) -> list[Argument]:
        """`arguments`, with each tuple and this layer's part of the cache spread out."""
        leaves: list[Argument] = []
        for value in arguments:
            if isinstance(value, Cache):
                layer = value.layers[self.index]
                leaves += (layer.keys, layer.values, layer.slot)
            elif type(value) is tuple:
                leaves += value
            else:
                leaves.append(value)
        return leaves

    def _for_graph(self, value: Argument) -> "Argument | _OwnCache":
        return _OwnCache(value.layers[self.index]) if isinstance(value, Cache) else value


def _is_mask(x: Tensor) -> bool:
    """A step's mask is [B, 1, 1, slots]."""
    return x.ndim == 4 and x.shape[1:3] == (1, 1)


def _replay_of(
    call: _GraphCall, result: Output, leaves: list[Argument], form: list[Layout | Argument]
) -> _Replay | None:
    """None if the module did more than run its graph, such as add to a dict that layers share."""
    is_plain = all(isinstance(leaf, Plain) for leaf in leaves)
    if not is_plain or len(call.outputs) != 1 or call.outputs[0] is not result:
        return None
    indices = {id(leaf): index for index, leaf in enumerate(leaves) if isinstance(leaf, Tensor)}
    leaf_of_input = {
        place: indices[id(value)] for place, value in enumerate(call.inputs) if id(value) in indices
    }
    return _Replay(form, call.graph, call.inputs, leaf_of_input)


class _OwnCache:
    """One layer's part of the cache. It ignores the layer's number, so layers can share a graph."""

    def __init__(self, layer: FixedLayer) -> None:
        self.layer = layer

    def update(
        self, keys: Tensor, values: Tensor, *_: CacheExtra, **__: CacheExtra
    ) -> tuple[Tensor, Tensor]:
        return self.layer.update(keys, values)

    def get_seq_length(self, layer_idx: int = 0) -> Tensor:
        return self.layer.get_seq_length()


@functools.cache
def _compiled_forward() -> Callable[..., Output]:
    def forward(
        module: nn.Module, args: tuple[Argument, ...], given: dict[str, Argument]
    ) -> Output:
        return type(module).forward(module, *args, **given)

    return torch.compile(forward, fullgraph=True, dynamic=False, backend=_compile_as_loops)


def _compile_as_loops(traced: torch.fx.GraphModule, examples: list[Tensor]) -> Graph:
    as_loops = {linear: _linear_as_loop, scaled_dot_product_attention: _attention_as_loops}
    for node in traced.graph.nodes:
        node.target = as_loops.get(node.target, node.target)
    traced.recompile()
    graph = torch._inductor.compile(traced, list(examples), OPTIONS | CPU_OPTIONS)

    def run(*inputs: Argument) -> Sequence[Tensor]:
        outputs = graph(*inputs)
        _GRAPH_CALLS.get().append(_GraphCall(graph, list(inputs), outputs))
        return outputs

    return run


def _linear_as_loop(input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """For several rows, a library's matrix product is faster."""
    if input.numel() != input.shape[-1]:
        return linear(input, weight, bias)
    exact = torch.promote_types(input.dtype, torch.float32)
    out = (input.to(exact)[..., None, :] * weight.to(exact)).sum(dim=-1)
    if bias is not None:
        out = out + bias
    return out.to(input.dtype)


def _attention_as_loops(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor:
    """SDPA for one query under a boolean mask. Loops read grouped keys in place, with no copy."""
    is_one_plain_query = query.shape[2] == 1 and not dropout_p and not is_causal
    if not is_one_plain_query or attn_mask is None or attn_mask.dtype != torch.bool:
        return scaled_dot_product_attention(
            query, key, value, attn_mask, dropout_p, is_causal, scale=scale, enable_gqa=enable_gqa
        )
    if scale is None:
        scale = query.shape[-1] ** -0.5
    exact = torch.promote_types(query.dtype, torch.float32)
    group = query.shape[1] // key.shape[1]
    k, v = (x.to(exact).repeat_interleave(group, dim=1) for x in (key, value))
    scores = (query.to(exact) * k).sum(dim=-1) * scale
    weights = scores.masked_fill(~attn_mask[:, :, 0], -torch.inf).softmax(dim=-1)
    return (weights[..., None] * v).sum(dim=2, keepdim=True).to(query.dtype)
