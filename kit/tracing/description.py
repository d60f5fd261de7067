"""What a trace or an attribution needs to know of a model, looked up once for each call."""

from collections.abc import Iterable
from dataclasses import dataclass

from torch import nn
from transformers import PreTrainedModel

from kit.evaluation.provenance import model_caption
from kit.model.layers import Layer, attention_layers
from kit.model.parts import layer_stack
from kit.model.rope import rope_kinds
from kit.rope.from_config import lengths_of


@dataclass(frozen=True)
class Description:
    """A model as it is now, and those of its layers that are to be recorded."""

    model: nn.Module
    decoder: PreTrainedModel
    layers: list[Layer]
    depth: int  # how many layers the model has, with attention or without
    rope_kinds: set[str]  # such as {"yarn"}, and empty if nothing rotates
    trained_length: int | None
    caption: str  # the model's name and its patches


def describe(model: nn.Module, layers: int | Iterable[int] | None) -> Description:
    chosen = attention_layers(model, layers)
    decoder = chosen[0].decoder
    trained_length, _ = lengths_of(decoder.config)
    return Description(
        model=model,
        decoder=decoder,
        layers=chosen,
        depth=len(layer_stack(decoder)),
        rope_kinds=rope_kinds(model),
        trained_length=trained_length,
        caption=model_caption(model),
    )
