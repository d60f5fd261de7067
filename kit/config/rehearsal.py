"""A forward pass on the meta device, which shows what each layer caches and what its output depends on.

Configs say these things in as many ways as there are families, and a pass with no data costs milliseconds.
"""

from collections import defaultdict
from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves, tree_map_only
from transformers import DynamicCache

from kit.config.memory import LayerCache
from kit.config.overrides import per_layer_lists
from kit.config.skeleton import Skeleton, quietly, signature
from kit.errors import KitError


@dataclass(frozen=True)
class Rehearsal:
    rotates: tuple[bool, ...]
    caches: tuple[LayerCache, ...] | None  # None where they do not grow in step with the length
    is_chain: bool  # each block takes the output of the one before it, and nothing else from earlier ones


def rotary_modules(model: nn.Module) -> list[Any]:
    return [module for module in model.modules() if any(name.endswith("inv_freq") for name in module._buffers)]


def rehearse(skeleton: Skeleton) -> Rehearsal:
    """Raises a `KitError` for a model whose code needs the values of its tensors."""
    with quietly(), torch.inference_mode(False), torch.enable_grad(), torch.device("meta"):
        # Some models read the values of a mask, and others those of the token ids when they have no mask.
        for masked in (False, True):
            try:
                short, long = _Pass(skeleton), _Pass(skeleton)
                caches = short.run(1, masked=masked), long.run(2, masked=masked)
                break
            except Exception as error:  # the model's own code may raise anything
                if masked:
                    name = type(skeleton.model).__name__
                    raise KitError(f"{name} cannot run without its weights ({error!r:.120}).") from error
    rotates = tuple(long.rotates.get(index, False) for index in long.stand_ins)
    is_chain = long.is_chain and long.outputs.keys() == set(long.stand_ins)
    is_plain = all(type(cache) is DynamicCache for cache in caches) and "compressed" not in str(long.kinds)
    if not is_plain or any(getattr(layer, "compression_tails", None) for layer in caches[1].layers):
        return Rehearsal(rotates, None, is_chain)
    # A model that runs its blocks several times has more cache layers than blocks, and then none was skipped.
    indices = long.stand_ins + list(range(len(long.stand_ins), len(caches[1].layers)))
    layers = [(caches[0].layers[index], caches[1].layers[index]) for index in indices if index < len(caches[1].layers)]
    return Rehearsal(rotates, tuple(_measured(*pair) for pair in layers), is_chain)


class _Pass:
    """One pass, in which autograd's graph shows what each block read. Only two blocks of each kind really run."""

    def __init__(self, skeleton: Skeleton) -> None:
        self.skeleton, config, count = skeleton, skeleton.decoder.config, len(skeleton.blocks)
        lists = per_layer_lists(vars(config), count, slice(None)).values()
        self.kinds = [(signature(block), *(one[i] for one in lists)) for i, block in enumerate(skeleton.blocks)]
        alike, self.stand_ins = defaultdict[str, list[int]](list), []
        for index, kind in enumerate(map(repr, self.kinds)):
            alike[kind] += [index] if len(alike[kind]) < 2 or count != config.num_hidden_layers else []
            self.stand_ins.append(alike[kind][-1])
        self.outputs: dict[int, Any] = {}
        self.rotates: dict[int, bool] = {}
        self.tables: list[Tensor] = []
        self.last: Tensor | None = None
        self.is_chain = True

    def run(self, tokens: int, *, masked: bool) -> Any:
        """The cache after `tokens` tokens."""
        decoder, ids = self.skeleton.decoder, torch.zeros(1, tokens, dtype=torch.long)
        with ExitStack() as stack:
            for weight in decoder.parameters():
                stack.callback(weight.requires_grad_, weight.requires_grad)
                weight.requires_grad_(False)
            stack.enter_context(
                decoder.get_input_embeddings().register_forward_hook(lambda *call: _marked(call[2]).clone())
            )
            for module in rotary_modules(decoder):
                stack.enter_context(patch.object(module, "forward", partial(self._make_tables, module)))
            for module in decoder.modules():
                if "experts" in module._modules:  # which read the router's choices
                    stack.enter_context(patch.object(module.experts, "forward", lambda hidden, *_, **__: hidden))
            for index, block in enumerate(self.skeleton.blocks):
                stack.enter_context(patch.object(block, "forward", partial(self._run_block, index, block.forward)))
            output = decoder(input_ids=ids, attention_mask=torch.ones_like(ids) if masked else None, use_cache=True)
        return next((value for value in output.values() if hasattr(value, "layers")), None)

    def _make_tables(self, rotary: Any, *args: Any, **kwargs: Any) -> Any:
        """On the CPU, because dynamic scalings read the values of the positions."""
        with torch.device("cpu"):
            args, kwargs = tree_map_only(Tensor, lambda x: torch.zeros(x.shape, dtype=x.dtype), (args, kwargs))
            tables = type(rotary)(rotary.config)(*args, **kwargs)
        tables = tree_map_only(Tensor, lambda table: _marked(table.to("meta")), tables)
        self.tables += tree_leaves(tables)
        return tables

    def _run_block(self, index: int, forward: Any, *args: Any, **kwargs: Any) -> Any:
        given = args[0] if args else kwargs.pop("hidden_states")
        self.is_chain &= given.ndim == 3 and (self.last is None or given is self.last)
        if self.stand_ins[index] == index:
            self.outputs[index] = forward(hidden := _marked(given), *args[1:], **kwargs)
            read = {id(leaf) for leaf in _leaves(tree_leaves(self.outputs[index])[0])} - {id(hidden)}
            tables = set(map(id, self.tables))
            self.rotates[index], self.is_chain = bool(read & tables), self.is_chain and read <= tables
        output = self.outputs[self.stand_ins[index]]
        self.last = tree_leaves(output)[0]
        return output


def _marked(tensor: Tensor) -> Tensor:
    """A tensor like this one, with a past that starts here."""
    return tensor.detach().requires_grad_()


def _leaves(tensor: Tensor) -> Iterator[Tensor]:
    """The marked tensors that `tensor` was computed from."""
    waiting: list[Any] = [tensor.grad_fn]
    seen = set()
    while waiting:
        if (node := waiting.pop()) is not None and node not in seen:
            seen.add(node)
            waiting += [parent for parent, _ in node.next_functions]
            if hasattr(node, "variable"):
                yield node.variable


def _measured(after_one: Any, after_two: Any) -> LayerCache:
    def numbers(layer: Any, *, in_fp32: bool) -> int:
        held = [one for one in tree_leaves(vars(layer)) if isinstance(one, Tensor) and one.is_floating_point()]
        return sum(one.numel() for one in held if (one.dtype == torch.float32) == in_fp32)

    half, full = ([numbers(layer, in_fp32=flag) for layer in (after_one, after_two)] for flag in (False, True))
    per_token = half[1] - half[0] + full[1] - full[0]
    return LayerCache(
        per_token, getattr(after_two, "sliding_window", None), 2 * half[0] - half[1], 2 * full[0] - full[1]
    )
