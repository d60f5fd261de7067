"""`Patch`: a named set of changes to one model, and the rules for replacing and undoing it.

A patch is data: attributes to set, config values to change and steps for attention. It holds no
closure, so a deep copy of a patched model is an independent patched model. What is applied is
recorded on the model's decoder alone.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Self

import torch
from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle
from transformers import PreTrainedModel
from transformers.cache_utils import Cache

from kit.attention.call import Step
from kit.attention.interface import (
    PATCHES_CHANGED,
)
from kit.attention.kernel_choice import KernelChoice
from kit.display.summaries import Summarized
from kit.errors import KitError
from kit.internals import is_replica
from kit.model.changes import (
    ABSENT,
    Attribute,
    all_or_nothing,
    assign,
    edit_config,
    set_attributes,
)
from kit.model.parts import attention_modules, find_decoder, layer_stack, on_every_token
from kit.model.rope import exact_rope_attributes
from kit.patches.attention_setup import attention_states, switch_attention, unpatch_copies
from kit.patches.config_record import OwnKeys, Record, keep_record
from kit.patches.guards import (
    check_cache_is_whole,
    check_no_new_layers,
    check_on_kit_attention,
    is_checkpointed,
)
from kit.patches.stated_length import stating

APPLIED = "_kit_patches"  # the decoder's attribute, while it has any
SCALE_ROPE = "scale_rope"
REMAP_POSITIONS = "remap_positions"
USE_KERNELS = "use_kernels"
SHIFT_ATTENTION = "shift_attention"
ONE_OF_A_KIND = (SCALE_ROPE, REMAP_POSITIONS, USE_KERNELS, SHIFT_ATTENTION)
_PINNED: ContextVar[Sequence["Patch"]] = ContextVar("kit_pinned_patches", default=())


class Patch(Summarized):
    """An undoable change to one model. A model has at most one active patch of each `name`.

    `undo` returns the model to having no patch of that name. Leaving a `with` block brings back
    the patch that this one replaced.

    `steps` and `kernels` pair attention modules with what each runs. `unsaved` marks a patch that
    no file can hold.
    """

    _length = 0  # of a patch that lets the model read further: the length that it then states

    def __init__(
        self,
        name: str,
        model: nn.Module,
        *,
        attributes: Sequence[Attribute] = (),
        config: Mapping[str, object] | None = None,
        steps: Sequence[tuple[nn.Module, Step]] = (),
        kernels: Sequence[tuple[nn.Module, KernelChoice]] = (),
        unsaved: bool = False,
        details: Mapping[str, object] | None = None,
    ) -> None:
        if not isinstance(name, str) or not name:
            raise KitError(f"name must be a string, and not empty; got {name!r}.")
        self.name = name
        self._model = model
        self._decoder = find_decoder(model)
        self._attributes = attributes
        self._config = {} if config is None else config
        self._steps = steps
        self._kernels = kernels
        self._unsaved = unsaved
        self._details = {} if details is None else details
        # A patch that changes something inside the layers misses any that are put in later.
        changed = {module for module, *_ in (*attributes, *steps, *kernels)}
        acts_in_layers = not changed.isdisjoint(layer_stack(model).modules())
        self._made_for = set(attention_modules(model).values()) if acts_in_layers else set()
        self._replaced: Patch | None = None
        self._to_bring_back: list[Patch | None] = []  # one for each `with` block that is open
        self._undone = False
        self._has_run = False

    @property
    def active(self) -> bool:
        return _current(self._decoder, self.name) is self

    def undo(self) -> None:
        """Take the patch off. That does nothing if it is off already, or has been replaced."""
        if self in _PINNED.get():
            raise KitError(
                f"The active {self.name} applies to every row of a comparison, so a method cannot "
                "undo it."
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
        if earlier is not None and earlier._undone:
            earlier = None
        _swap(self._model, self.name, earlier)

    def _to_replace(self) -> "Patch | None":
        """The active patch of this name. If that is pinned, this one is renamed to stack on it."""
        earlier = _current(self._decoder, self.name)
        if earlier not in _PINNED.get() or isinstance(self, suspended):
            return earlier
        if self.name in ONE_OF_A_KIND:
            raise KitError(
                f"The model's active {self.name} applies to every row of a comparison, and a "
                "method cannot put a second one on top. Undo it first, and pass it as one of the "
                "methods."
            )
        self.name += " of the method"
        return self._to_replace()

    def _apply(self) -> Self:
        earlier = self._to_replace()
        kinds = {type(patch) for patch in (earlier, self) if patch is not None}
        if len(kinds - {suspended}) > 1:
            raise KitError(
                f"Another kind of patch on this model is called {self.name!r}. Give yours another "
                "name."
            )
        _swap(self._model, self.name, self)
        self._replaced = earlier
        self._undone = False
        if earlier is not None:
            # Otherwise, re-running a cell would build a chain of every patch so far.
            earlier._replaced = None
        return self

    def _before_pass(
        self, mask: Tensor | None, positions: Tensor | None, *, checkpointed: bool
    ) -> None:
        """Called before each forward pass, with its mask and its positions if they are [B, T]."""

    def _before_backward(self) -> Callable[[], None]:
        """What to call before activation checkpointing repeats the pass that has just ended."""
        return lambda: None

    @property
    def _record(self) -> Record:
        """The config keys from which a load applies it again. Patches may share a key."""
        return {}

    @property
    def _needs_kit_attention(self) -> bool:
        return bool(self._steps or self._kernels)

    @property
    def _needs_whole_cache(self) -> bool:
        return any(getattr(step, "needs_whole_cache", False) for _, step in self._steps)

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


class LinearMemoryPatch(Patch):
    """Keeps `model` on the kit's attention, which holds no [T, T] scores, and does nothing else."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__("attention in linear memory", model)

    @property
    def _needs_kit_attention(self) -> bool:
        return True


@dataclass(frozen=True)
class Undo:
    attributes: Sequence[Attribute]
    config: Mapping[str, object]


@dataclass(frozen=True)
class Applied:
    """A model's active patches, with what undoes each one and the settings that they share."""

    patches: Mapping[str, tuple[Patch, Undo]] = field(default_factory=dict)
    undo_shared: Sequence[Attribute] = ()
    hooks: Sequence[RemovableHandle] = ()
    # While the model is on the kit's attention, the implementation that it had before.
    own_implementation: str | None = None
    own_keys: OwnKeys | None = None
    undo_length: Mapping[str, object] = field(default_factory=dict)  # config values


def _applied(model: nn.Module) -> Applied:
    return getattr(find_decoder(model), APPLIED, Applied())


def active_patches(model: nn.Module) -> list[Patch]:
    """List the patches on `model`, oldest first.

    A patch that replaced another takes its place in the list.

    Args:
        model: A transformers model, or a peft wrapper around one.

    Example:
        >>> patch = kit.scale_rope(model, "yarn", factor=4)
        >>> [patch.name for patch in kit.active_patches(model)]
        ['scale_rope']
        >>> for patch in kit.active_patches(model):
        ...     patch.undo()
    """
    return [patch for patch, _ in _applied(model).patches.values()]


def record_of(patches: Sequence[Patch]) -> Record:
    """The `_record` of all `patches` together. It has no key that would be empty."""
    record: dict[str, dict[str, object]] = {}
    for patch in patches:
        for key, values in patch._record.items():
            record.setdefault(key, {}).update(values)
    return record


def undo_named(model: nn.Module, name: str) -> None:
    patch = _current(model, name)
    if patch is not None:
        patch.undo()


@contextmanager
def pinning(model: nn.Module) -> Iterator[None]:
    """Inside the block, no new patch replaces one that is active now: it stacks, or is refused."""
    token = _PINNED.set([patch for patch in active_patches(model) if patch._changes_results])
    try:
        yield
    finally:
        _PINNED.reset(token)


@contextmanager
def only(model: nn.Module, patches: Sequence[Patch]) -> Iterator[None]:
    """Inside the block, `model` has just these patches, in order. Use it in `all_or_nothing`."""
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
    if before.patches:
        _undo_shared(decoder, before)
        edit_config(model, before.undo_length)

    patches = dict(before.patches)
    if name in patches:
        _, undo = patches[name]
        set_attributes(undo.attributes)
        edit_config(model, undo.config)
    if new is None:
        patches.pop(name, None)
    else:
        old_values = {key: getattr(decoder.config, key, ABSENT) for key in new._config}
        patches[name] = new, Undo(set_attributes(new._attributes), old_values)
        edit_config(model, new._config)

    active = [patch for patch, _ in patches.values()]
    needed = any(patch._needs_kit_attention for patch in active)
    own_implementation = switch_attention(model, before.own_implementation, needed=needed)
    own_keys = keep_record(model, record_of(active), before.own_keys)
    if not active:
        assign(decoder, APPLIED, ABSENT)
        return
    undo_length = _state_length(model, active)
    undo_shared = set_attributes([*attention_states(active), *exact_rope_attributes(decoder)])
    hooks = [
        decoder.register_forward_pre_hook(_before_a_patched_pass, with_kwargs=True),
        decoder.register_forward_hook(_after_a_patched_pass),
    ]
    applied = Applied(patches, undo_shared, hooks, own_implementation, own_keys, undo_length)
    assign(decoder, APPLIED, applied)


def _state_length(model: nn.Module, patches: Sequence[Patch]) -> dict[str, object]:
    """State the longest length of `patches`, and return the config values that take that back."""
    config = find_decoder(model).config
    length = max(patch._length for patch in patches)
    changes = stating(config, length) if length else {}
    edit_config(model, changes)
    return {key: vars(config).get(key, ABSENT) for key in changes}


def _undo_shared(decoder: PreTrainedModel, applied: Applied) -> None:
    for hook in applied.hooks:
        hook.remove()
    set_attributes(applied.undo_shared)
    unpatch_copies(decoder)


def _before_a_patched_pass(
    decoder: PreTrainedModel, args: object, kwargs: dict[str, object]
) -> tuple[object, dict[str, object]] | None:
    """Tell each patch of the pass, and refuse one that a change by hand keeps from a patch."""
    if torch.compiler.is_compiling():
        return on_every_token(decoder, args, kwargs)
    patches = active_patches(decoder)
    checkpointed = is_checkpointed(decoder) and not is_replica(decoder)
    mask = _if_2d(kwargs.get("attention_mask"))
    positions = _if_2d(kwargs.get("position_ids"))
    cache = next((value for value in kwargs.values() if isinstance(value, Cache)), None)
    for patch in patches:
        patch._has_run = True
        patch._before_pass(mask, positions, checkpointed=checkpointed)
        if cache is not None and patch._needs_whole_cache:
            check_cache_is_whole(patch.name, cache, mask, positions)

    in_layers = [patch for patch in patches if patch._made_for]
    if in_layers and not is_replica(decoder):
        modules = attention_modules(decoder)
        for patch in in_layers:
            check_no_new_layers(patch.name, patch._made_for, modules)

    names = [patch.name for patch in patches if patch._needs_kit_attention]
    if not names:
        return None
    check_on_kit_attention(names, decoder, kwargs)
    return on_every_token(decoder, args, kwargs)


def _if_2d(x: object) -> Tensor | None:
    return x if isinstance(x, Tensor) and x.ndim == 2 else None


def _after_a_patched_pass(decoder: PreTrainedModel, _: object, output: Sequence[Tensor]) -> None:
    """Refuse a backward pass that would run the layers again under other patches."""
    if torch.compiler.is_compiling() or not (is_checkpointed(decoder) and output[0].requires_grad):
        return
    patches = active_patches(decoder)
    preparations = [patch._before_backward() for patch in patches]

    def before_backward(_: Tensor) -> None:
        if active_patches(decoder) != patches:
            raise KitError(PATCHES_CHANGED)
        for prepare in preparations:
            prepare()

    output[0].register_hook(before_backward)
