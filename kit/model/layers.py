"""`layers`: the one description of a live model, which every patch, probe and training function uses."""

import functools
import inspect
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

from torch import nn
from transformers import DynamicCache

from kit.config.rope import RopeSpec
from kit.errors import KitError, as_list, check_index
from kit.model.parts import find_decoder
from kit.model.rotary import Rotary
from kit.model.survey import Heads, Survey, survey


@dataclass(frozen=True, eq=False)
class Layer:
    """One layer of a text decoder. `index` is the model's own number for it.

    `attention` is None where the layer has none that goes through transformers' attention interface, as in a
    hybrid's Mamba or linear layers. `heads`, `rotary` and `rope` run the model on a few tokens, once.
    """

    index: int
    block: Any
    attention: Any
    decoder: Any = field(repr=False)
    _attentions: Mapping[int, nn.Module] = field(repr=False)  # of every layer that has one

    @property
    def window(self) -> int | None:
        """The size of the layer's sliding window or chunks."""
        cached = DynamicCache(config=self.decoder.config).layers
        return getattr(cached[self.index], "sliding_window", None) if self.index < len(cached) else None

    @functools.cached_property
    def heads(self) -> Heads | None:
        return survey(self.decoder, self._attentions).heads.get(self.index)

    @property
    def rotary(self) -> Rotary | None:
        """The rotary embedding that this layer's queries and keys go through, or None in a NoPE layer."""
        if (heads := self.heads) is None or heads.rotary is None:
            return None
        return Rotary(self.decoder, *heads.rotary)

    @property
    def rope(self) -> RopeSpec | None:
        if (rotary := self.rotary) is None or (heads := self.heads) is None:
            return None
        return rotary.spec(heads.layout.pairing if heads.layout else "halves")


def layers(model: Any) -> list[Layer]:
    """Every layer of the text decoder in `model`, which may be inside peft's or a multimodal wrapper."""
    decoder = find_decoder(model)
    count = getattr(decoder.config, "num_hidden_layers", None)
    if not (stacks := list(_stacks(decoder))):
        raise KitError(f"{type(decoder).__name__} has no list of layers.")
    blocks = next((stack for stack in stacks if len(stack) == count), stacks[0])
    found = {index: module for index, module in enumerate(map(_self_attention, blocks)) if module is not None}
    return [Layer(index, block, found.get(index), decoder, found) for index, block in enumerate(blocks)]


def blocks_of(model: Any) -> list[Any]:
    return [layer.block for layer in layers(model)]


def attention_layers(model: Any, chosen: int | Iterable[int] | None = None) -> list[Layer]:
    """The `chosen` layers in order, by default all that have attention. A negative index counts from the end.

    This refuses a model that cannot run on the kit's attention.
    """
    if obstacle := surveyed(model).obstacle:
        raise KitError(obstacle)
    every = layers(model)
    attending = [layer.index for layer in every if layer.attention is not None]
    indices = attending if chosen is None else sorted({check_index("layer", i, len(every)) for i in as_list(chosen)})
    if not indices:
        raise KitError("layers is empty, so there is nothing to act on. Pass None for all of them.")
    if lacking := sorted(set(indices) - set(attending)):
        raise KitError(f"Layer {lacking[0]} has no attention. The layers that have it are {attending}.")
    return [every[index] for index in indices]


def surveyed(model: Any) -> Survey:
    first = layers(model)[0]
    return survey(first.decoder, first._attentions)


def live_rope(model: Any, layer_type: str | None = None) -> RopeSpec:
    """The rotary embedding that `model` has now. Where it has one for each layer type, that of full attention."""
    rotary, known = Rotary.of(model, layer_type), surveyed(model).heads.values()
    return rotary.spec(next((heads.layout.pairing for heads in known if heads.layout), "halves"))


def _stacks(decoder: nn.Module) -> Iterator[nn.ModuleList]:
    """The lists of layers inside `decoder`, outermost first."""
    level = [decoder]
    while level := [child for module in level for child in module.children()]:
        yield from (
            module for module in level if isinstance(module, nn.ModuleList) and len(module) and module[0]._modules
        )
        level = [module for module in level if not isinstance(module, nn.ModuleList)]


def _self_attention(block: nn.Module) -> nn.Module | None:
    """A layer may also attend to an encoder or over earlier layers, neither of which is causal."""
    return max(filter(_attends, block.modules()), key=lambda module: getattr(module, "is_causal", True), default=None)


def _attends(module: nn.Module) -> bool:
    return any(_calls_the_interface(vars(base).get("forward")) for base in type(module).__mro__[:-2])


@functools.cache
def _calls_the_interface(forward: Any) -> bool:
    return inspect.isfunction(forward) and "ALL_ATTENTION_FUNCTIONS" in inspect.unwrap(forward).__code__.co_names
