"""What a model's patches share: the kit's attention function, and each layer's state for it."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Protocol

from torch import nn

from kit.attention.call import Step
from kit.attention.interface import (
    IMPLEMENTATION,
    STATE,
    ActivePatch,
    AttentionState,
    attention_state,
)
from kit.attention.kernel_choice import KernelChoice
from kit.internals import forward_slot
from kit.model.changes import (
    ABSENT,
    Attribute,
    Bound,
    assign,
    implementation_attributes,
    set_attributes,
)
from kit.model.parts import attention_modules, find_decoder


class AttentionPatch(ActivePatch, Protocol):
    """A `kit.Patch` pairs attention modules with what each is to run."""

    _steps: Sequence[tuple[nn.Module, Step]]
    _kernels: Sequence[tuple[nn.Module, KernelChoice]]


def attention_states(patches: Sequence[AttentionPatch]) -> list[Attribute]:
    """The state of each attention module that `patches` act on."""
    states: dict[nn.Module, AttentionState] = {}
    for patch in patches:
        for module, kernels in patch._kernels:
            state = states.get(module, attention_state(module))
            states[module] = replace(state, kernels=kernels, patches=(*state.patches, patch))
        for module, step in patch._steps:
            state = states.get(module, attention_state(module))
            steps = sorted((*state.steps, step), key=lambda step: step.stage)
            states[module] = replace(state, steps=tuple(steps), patches=(*state.patches, patch))
    return [(module, STATE, state) for module, state in states.items()]


def unpatch_copies(decoder: nn.Module) -> None:
    """A deep copy of a patched layer has the patch's changes too, which no patch can undo."""
    for module in attention_modules(decoder).values():
        state = attention_state(module)
        if not state.patches:
            continue
        own = state.own_steps
        assign(module, STATE, AttentionState(steps=own, own_steps=own) if own else ABSENT)
        slot = forward_slot(module)
        if isinstance(vars(module).get(slot), Bound):
            original = ABSENT if slot == "forward" else type(module).forward.__get__(module)
            assign(module, slot, original)


def switch_attention(model: nn.Module, own: str | None, *, needed: bool) -> str | None:
    """Keep `model` on the kit's attention for as long as that is `needed`.

    `own` is the implementation to go back to, or None if the model has not been switched. The
    result is its new value. An implementation that the user has set in the meantime stays.
    """
    current = find_decoder(model).config._attn_implementation
    if needed:
        if own is None or current == IMPLEMENTATION:
            set_attributes(implementation_attributes(model, IMPLEMENTATION))
        return current if own is None else own
    if own is not None and current == IMPLEMENTATION:
        set_attributes(implementation_attributes(model, own))
    return None
