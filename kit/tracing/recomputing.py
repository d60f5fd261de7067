"""Running layers again in an attribution's backward pass, in place of keeping their graphs."""

from collections.abc import Callable
from functools import partial

from torch import nn
from torch.utils.checkpoint import checkpoint
from transformers.modeling_layers import GradientCheckpointingLayer

from kit.attention.interface import attention_state
from kit.internals import forward_slot, has_hooks
from kit.model.changes import Attribute, forward_attributes
from kit.model.parts import hidden_dtype, layer_stack
from kit.patches.edit_steps import Edit
from kit.patches.remap_steps import OwnRemap
from kit.patches.tensor_mods import TensorMod
from kit.tracing.description import Description

# A layer's graph holds about so many numbers for each token and each unit of the hidden size.
GRAPH_WIDTH = 17
LARGEST_GRAPH = 2**30  # bytes


def recomputing(described: Description, tokens: int) -> list[Attribute]:
    """The attributes that make layers run again, if that lowers the peak by enough to matter.

    It does once their graphs would outgrow the model's weights, or `LARGEST_GRAPH`.
    """
    model = described.model
    # No graph starts before the first chosen layer, and the last layer's is needed at once.
    layers = list(layer_stack(model))[described.layers[0].index : -1]
    layers = [layer for layer in layers if _can_run_again(layer)]
    numbers = len(layers) * tokens * described.decoder.config.hidden_size * GRAPH_WIDTH
    weights = sum(weight.nbytes for weight in model.parameters())
    if numbers * hidden_dtype(model).itemsize <= min(weights, LARGEST_GRAPH):
        return []
    attributes = []
    for layer in layers:
        forward = getattr(layer, forward_slot(layer))
        attributes += forward_attributes(layer, partial(_checkpointed, forward))
    return attributes


def _can_run_again(layer: nn.Module) -> bool:
    is_offloaded = any(weight.is_meta for weight in layer.parameters())
    runs_once = is_offloaded or any(map(_shows_tensors_to_user, layer.modules()))
    return isinstance(layer, GradientCheckpointingLayer) and not runs_once


def _shows_tensors_to_user(module: nn.Module) -> bool:
    """Such a function may keep what it is given, or draw noise, so it must be called only once."""
    steps = attention_state(module).steps
    users = [step.mod if isinstance(step, Edit) else step for step in steps]
    return has_hooks(module) or any(isinstance(one, TensorMod | OwnRemap) for one in users)


def _checkpointed(
    forward: Callable[..., object], _: nn.Module, /, *args: object, **kwargs: object
) -> object:
    return checkpoint(partial(forward, **kwargs), *args, use_reentrant=False)
