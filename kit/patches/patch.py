"""`Patch`: a named set of changes to one model, and the rules for replacing and undoing it.

A patch is data: attributes to set, config values to change and steps for attention. It holds no closure, so a deep
copy of a patched model is an independent patched model. What is applied is recorded on the model's decoder alone.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, replace
from typing import Self

import torch
from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle
from transformers import PreTrainedModel
from transformers.cache_utils import Cache, DynamicLayer

from kit.attention.call import Step
from kit.attention.interface import (
    IMPLEMENTATION,
    NO_WEIGHTS,
    PATCHES_CHANGED,
    STATE,
    AttentionState,
    attention_state,
)
from kit.attention.kernel_choice import KernelChoice
from kit.display.summaries import Summarized
from kit.errors import KitError
from kit.internals import forward_slot, is_replica
from kit.model.changes import (
    ABSENT,
    Attribute,
    Bound,
    all_or_nothing,
    assign,
    edit_config,
    implementation_attributes,
    set_attributes,
)
from kit.model.parts import attention_modules, find_decoder, layer_stack, on_every_token
from kit.model.rope import exact_rope_attributes

APPLIED = "_kit_patches"  # the decoder's attribute, while it has any
SCALE_ROPE = "scale_rope"
REMAP_POSITIONS = "remap_positions"
USE_KERNELS = "use_kernels"
SHIFT_ATTENTION = "shift_attention"
ONE_OF_A_KIND = (SCALE_ROPE, REMAP_POSITIONS, USE_KERNELS, SHIFT_ATTENTION)
_PINNED: ContextVar[Sequence["Patch"]] = ContextVar("kit_pinned_patches", default=())


class Patch(Summarized):
    """An undoable change to one model. A model has at most one active patch of each `name`.

    `undo` returns the model to having no patch of that name. Leaving a `with` block brings back the patch
    that this one replaced.
    """

    def __init__(
        self,
        name: str,
        model: nn.Module,
        *,
        attributes: Sequence[Attribute] = (),
        config: Mapping[str, object] | None = None,
        steps: Sequence[tuple[nn.Module, Step]] = (),
        kernels: Sequence[tuple[nn.Module, KernelChoice]] = (),
        kit_attention: bool = False,
        unsaved: bool = False,
        details: Mapping[str, object] | None = None,
    ) -> None:
        """`steps` and `kernels` pair attention modules with what each runs. `unsaved` marks what no file can hold."""
        if not isinstance(name, str) or not name:
            raise KitError(f"name must be a string, and not empty; got {name!r}.")
        self.name = name
        self._model, self._decoder = model, find_decoder(model)
        self._attributes, self._config, self._steps, self._kernels = (
            attributes,
            config or {},
            steps,
            kernels,
        )
        self._kit_attention, self._unsaved = kit_attention or bool(steps or kernels), unsaved
        self._details = details or {}
        # A patch that changes something inside the layers does not reach any that are put in later.
        inside, changed = (
            set(layer_stack(model).modules()),
            [module for module, *_ in (*attributes, *steps, *kernels)],
        )
        self._made_for = (
            set(attention_modules(model).values()) if inside.intersection(changed) else set()
        )
        self._replaced: Patch | None = None
        self._to_bring_back: list[Patch | None] = []  # one for each `with` block that is open
        self._undone = self._has_run = False

    @property
    def active(self) -> bool:
        return _current(self._decoder, self.name) is self

    def undo(self) -> None:
        """Take the patch off. That does nothing if it is off already, or has been replaced."""
        if self in _PINNED.get():
            raise KitError(
                f"The active {self.name} applies to every row of a comparison, so a method cannot undo it."
            )
        if self.active:
            _swap(self._model, self.name, None)
        self._undone = True

    def __enter__(self) -> Self:
        if not self.active:
            self._apply()
        self._to_bring_back.append(self._replaced)
        return self

    def __exit__(self, *exception: object) -> None:
        earlier = self._to_bring_back.pop()
        _swap(self._model, self.name, None if earlier is None or earlier._undone else earlier)

    def _to_replace(self) -> "Patch | None":
        """The active patch of this name. If that is pinned, this one takes another name to stack on it."""
        earlier = _current(self._decoder, self.name)
        if earlier not in _PINNED.get() or isinstance(self, suspended):
            return earlier
        if self.name in ONE_OF_A_KIND:
            raise KitError(
                f"The model's active {self.name} applies to every row of a comparison, and a method "
                "cannot put a second one on top. Undo it first, and pass it as one of the methods."
            )
        self.name += " of the method"
        return self._to_replace()

    def _apply(self) -> Self:
        earlier = self._to_replace()
        if earlier is not None and len({type(earlier), type(self)} - {suspended}) > 1:
            raise KitError(
                f"Another kind of patch on this model is called {self.name!r}. Give yours another name."
            )
        _swap(self._model, self.name, self)
        self._replaced, self._undone = earlier, False
        if earlier is not None:
            earlier._replaced = (
                None  # or re-running a cell would build a chain of every patch so far
            )
        return self

    def _before_pass(
        self, mask: Tensor | None, positions: Tensor | None, *, checkpointed: bool
    ) -> None:
        """Called before each forward pass, with its attention mask and its positions if they are [B, T]."""

    def _before_backward(self) -> Callable[[], None]:
        """What to call before activation checkpointing runs the pass that has just ended again."""
        return lambda: None

    @property
    def _changes_results(self) -> bool:
        """The kit's own kernels do not."""
        return self.name != USE_KERNELS or self._unsaved

    def _summary(self) -> tuple[str, Mapping[str, object]]:
        return f"{self.name} ({'active' if self.active else 'not active'})", self._details


class suspended(Patch):
    """For a `with` block, inside which `model` has no patch called `name`."""

    def __init__(self, model: nn.Module, name: str) -> None:
        super().__init__(name, model)

    @property
    def _changes_results(self) -> bool:
        return False


@dataclass(frozen=True)
class Undo:
    attributes: Sequence[Attribute]
    config: Mapping[str, object]


@dataclass(frozen=True)
class Applied:
    """A model's active patches, with what undoes each one and what undoes the settings that they share."""

    patches: Mapping[str, tuple[Patch, Undo]]
    undo_shared: Sequence[Attribute]
    guards: Sequence[RemovableHandle]
    own_implementation: (
        str | None
    )  # while the model is on the kit's attention, the implementation that it had before


def _applied(model: nn.Module) -> Applied | None:
    return getattr(find_decoder(model), APPLIED, None)


def active_patches(model: nn.Module) -> list[Patch]:
    """List the patches on `model`, oldest first. A patch that replaced another takes its place in the list."""
    applied = _applied(model)
    return [] if applied is None else [patch for patch, _ in applied.patches.values()]


def undo_named(model: nn.Module, name: str | None) -> None:
    for patch in active_patches(model):
        if patch.name == name:
            patch.undo()


@contextmanager
def pinning(model: nn.Module) -> Iterator[None]:
    """Inside the block, no new patch replaces one that is active now: it stacks, or it is refused."""
    token = _PINNED.set([patch for patch in active_patches(model) if patch._changes_results])
    try:
        yield
    finally:
        _PINNED.reset(token)


@contextmanager
def only(model: nn.Module, patches: Sequence[Patch]) -> Iterator[None]:
    """Inside the block, `model` has just these patches, in this order. Use it inside `all_or_nothing`."""
    before = active_patches(model)
    _swap_all(model, patches)
    try:
        yield
    finally:
        _swap_all(model, before)


def _swap_all(model: nn.Module, patches: Sequence[Patch]) -> None:
    for patch in active_patches(model):
        _swap(model, patch.name, None)
    for patch in patches:
        _swap(model, patch.name, patch)


def _current(decoder: nn.Module, name: str) -> Patch | None:
    return next((patch for patch in active_patches(decoder) if patch.name == name), None)


@all_or_nothing
def _swap(model: nn.Module, name: str, new: Patch | None) -> None:
    """Make `new` the model's patch of that name."""
    decoder = find_decoder(model)
    before = _applied(decoder)
    patches = dict(before.patches) if before else {}
    if before:
        for guard in before.guards:
            guard.remove()
        set_attributes(before.undo_shared)
        _unpatch_copies(decoder)
    if name in patches:
        set_attributes(patches[name][1].attributes)
        edit_config(model, patches[name][1].config)
    if new is None:
        patches.pop(name, None)
    else:
        old_values = {key: getattr(decoder.config, key, ABSENT) for key in new._config}
        patches[name] = new, Undo(set_attributes(new._attributes), old_values)
        edit_config(model, new._config)

    active = [patch for patch, _ in patches.values()]
    own = _switch_attention(model, before.own_implementation if before else None, active)
    if not active:
        assign(decoder, APPLIED, ABSENT)
        return
    undo_shared = set_attributes([*_attention_states(active), *exact_rope_attributes(decoder)])
    guards = [decoder.register_forward_pre_hook(_before_a_patched_pass, with_kwargs=True)]
    guards += [decoder.register_forward_hook(_after_a_patched_pass)]
    assign(decoder, APPLIED, Applied(patches, undo_shared, guards, own))


def _attention_states(patches: list[Patch]) -> list[Attribute]:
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


def _unpatch_copies(decoder: nn.Module) -> None:
    """A deep copy of a patched layer has the patch's changes too, and no patch knows how to undo them."""
    for module in attention_modules(decoder).values():
        if (state := attention_state(module)).patches:
            own = state.own_steps
            assign(module, STATE, AttentionState(steps=own, own_steps=own) if own else ABSENT)
            if isinstance(vars(module).get(slot := forward_slot(module)), Bound):
                assign(
                    module,
                    slot,
                    ABSENT if slot == "forward" else type(module).forward.__get__(module),
                )


def _switch_attention(model: nn.Module, own: str | None, patches: list[Patch]) -> str | None:
    """Keep `model` on the kit's attention for as long as a patch needs it. Returns the new `own_implementation`."""
    current = find_decoder(model).config._attn_implementation
    if any(patch._kit_attention for patch in patches):
        if own is None or current == IMPLEMENTATION:
            set_attributes(implementation_attributes(model, IMPLEMENTATION))
        return own or current
    if own is not None and current == IMPLEMENTATION:
        set_attributes(implementation_attributes(model, own))
    return None


def _before_a_patched_pass(
    decoder: PreTrainedModel, args: object, kwargs: dict[str, object]
) -> object:
    """Refuse a pass that a patch would not reach, because of a change that was made by hand since."""
    if torch.compiler.is_compiling():
        return on_every_token(decoder, args, kwargs)
    patches, current = active_patches(decoder), decoder.config._attn_implementation
    checkpointed = _is_checkpointed(decoder) and not is_replica(decoder)
    mask, positions = (_if_2d(kwargs.get(name)) for name in ("attention_mask", "position_ids"))
    cache = next((value for value in kwargs.values() if isinstance(value, Cache)), None)
    for patch in patches:
        patch._has_run = True
        patch._before_pass(mask, positions, checkpointed=checkpointed)
        if cache is not None and any(
            getattr(step, "needs_whole_cache", False) for _, step in patch._steps
        ):
            _check_cache_is_whole(patch.name, cache, mask, positions)
    if not is_replica(decoder):
        modules = attention_modules(decoder) if any(patch._made_for for patch in patches) else {}
        for patch in (patch for patch in patches if patch._made_for):
            if new := [index for index, module in modules.items() if module not in patch._made_for]:
                raise KitError(
                    f"Layer {new[0]} was put in after {patch.name}. Apply that patch again, or undo it."
                )
    if not (names := " and ".join([patch.name for patch in patches if patch._kit_attention])):
        return None
    if current != IMPLEMENTATION:
        raise KitError(
            f"The attention implementation was switched to {current!r} under {names}. Undo the patch first."
        )
    if kwargs.get("output_attentions"):  # some families do not pass it on to their attention
        raise KitError(NO_WEIGHTS)
    return on_every_token(decoder, args, kwargs)


def _if_2d(x: object) -> Tensor | None:
    return x if isinstance(x, Tensor) and x.ndim == 2 else None


def _check_cache_is_whole(
    name: str, cache: Cache, mask: Tensor | None, positions: Tensor | None
) -> None:
    """Refuse a cache that keys were evicted from, since the indices of the others are lost."""
    layers = [layer for layer in getattr(cache, "layers", ()) if isinstance(layer, DynamicLayer)]
    lengths = {layer.get_seq_length() for layer in layers} - {0}
    if not lengths:
        return
    runs_ahead = False
    if positions is not None:
        last_slot = min(lengths) + positions.shape[1] - 1
        padding = 0 if mask is None else (mask == 0).sum(dim=1)
        # Positions either count the padding or skip it.
        runs_ahead = bool(
            ((positions[:, -1] > last_slot - padding) & (positions[:, -1] != last_slot)).any()
        )
    if runs_ahead or len(lengths) > 1:
        raise KitError(
            "The KV cache holds fewer tokens than the text so far, as it does after keys are evicted "
            f"from it, so {name} cannot know where its keys stand. Keep the whole cache, and hide "
            "keys with a mask_mod."
        )


def _is_checkpointed(decoder: nn.Module) -> bool:
    return decoder.training and any(
        getattr(one, "gradient_checkpointing", False) for one in decoder.modules()
    )


def _after_a_patched_pass(decoder: PreTrainedModel, _: object, output: Sequence[Tensor]) -> None:
    """Refuse a backward pass that would run the layers again under other patches."""
    if torch.compiler.is_compiling() or not (_is_checkpointed(decoder) and output[0].requires_grad):
        return
    patches = active_patches(decoder)
    preparations = [patch._before_backward() for patch in patches]

    def before_backward(_: Tensor) -> None:
        if active_patches(decoder) != patches:
            raise KitError(PATCHES_CHANGED)
        for prepare in preparations:
            prepare()

    output[0].register_hook(before_backward)
