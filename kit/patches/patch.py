"""`Patch`: a named set of changes to one model, and the rules for replacing and undoing it.

A patch is data: attributes to set, config values to change and steps for attention. It holds no closure, so a deep
copy of a patched model is an independent patched model. What is applied is recorded on the model's decoder alone.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Self

from torch import nn

from kit.attention.call import Step
from kit.attention.interface import IMPLEMENTATION
from kit.display import Summarized
from kit.errors import KitError
from kit.model.changes import ABSENT, Attribute, all_or_nothing, assign, edit_config
from kit.model.parts import find_decoder
from kit.model.rotary import exact_rotary_attributes, rotary_modules

ATTENTION_KEY = "_attn_implementation_internal"  # the public setter would also switch a vision tower's attention
FIXED_NAMES = ("use_kernels", "scale_rope", "shift_attention", "remap_positions", "probe", "generate")


class Patch(Summarized):
    """An undoable change to one model. A model has at most one active patch of each `name`.

    `undo` returns the model to having no patch of that name. Leaving a `with` block brings back the patch
    that this one replaced.
    """

    def __init__(
        self,
        name: str,
        model: Any,
        *,
        attributes: Sequence[Attribute] = (),
        config: Mapping[str, Any] | None = None,
        steps: Sequence[tuple[nn.Module, Step]] = (),
        kit_attention: bool = False,
        unsaved: bool = False,
        details: Mapping[str, Any] | None = None,
    ) -> None:
        """`steps` pairs attention modules with a step for each. `unsaved` marks a change that no file can hold."""
        self.name = name
        self._model, self._decoder = model, find_decoder(model)
        self._attributes, self._config, self._steps = attributes, config or {}, steps
        self._kit_attention, self._unsaved, self._details = kit_attention or bool(steps), unsaved, details or {}
        self._replaced: Patch | None = None
        self._to_bring_back: list[Patch | None] = []  # one for each `with` block that is open
        self._undone = False

    @property
    def active(self) -> bool:
        return _current(self._decoder, self.name) is self

    def undo(self) -> None:
        """Take the patch off. That does nothing if it is off already, or has been replaced."""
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

    def _apply(self) -> Self:
        earlier = _current(self._decoder, self.name)
        _swap(self._model, self.name, self)
        self._replaced, self._undone = earlier, False
        if earlier is not None:
            earlier._replaced = None  # or re-running a cell would build a chain of every patch so far
        return self

    def _summary(self) -> tuple[str, Mapping[str, Any]]:
        return f"{self.name} ({'active' if self.active else 'not active'})", self._details


def active_patches(model: Any) -> list[Patch]:
    """List the patches on `model`, oldest first. A patch that replaced another takes its place in the list."""
    return [patch for patch, _ in _state(find_decoder(model)).patches.values()]


def suspended(model: Any, name: str) -> Patch:
    """For a `with` block, inside which `model` has no patch called `name`."""
    return Patch(name, model)


def check_name(name: Any) -> str:
    """Check a name that a user gives a patch so that it stacks with others."""
    if not isinstance(name, str) or not name or name in FIXED_NAMES:
        raise KitError(f"name must be a string other than {', '.join(map(repr, FIXED_NAMES))}; got {name!r}.")
    return name


@dataclass(frozen=True)
class _Changes:
    attributes: Sequence[Attribute] = ()
    config: Mapping[str, Any] = field(default_factory=dict)

    def make(self, model: nn.Module) -> "_Changes":
        """Change `model`, and return the changes that take it back."""
        config = find_decoder(model).config
        opposite = _Changes(
            [(module, name, _own_value(module, name)) for module, name, _ in self.attributes],
            {key: getattr(config, key, ABSENT) for key in self.config},
        )
        for attribute in self.attributes:
            assign(*attribute)
        edit_config(model, self.config)
        return opposite


@dataclass(frozen=True)
class _State:
    """The active patches, with the changes that undo each one and those that undo the settings that they share."""

    patches: Mapping[str, tuple[Patch, _Changes]] = field(default_factory=dict)
    undo_shared: _Changes = _Changes()
    route: tuple[str, Any] | None = None  # while on the kit's attention: the one before, and the hook that guards it


def _state(decoder: nn.Module) -> _State:
    return vars(decoder).get("_kit_patches") or _State()


def _current(decoder: nn.Module, name: str) -> Patch | None:
    return _state(decoder).patches.get(name, (None,))[0]


def _own_value(module: nn.Module, name: str) -> Any:
    return vars(module).get(name, module._modules.get(name, module._buffers.get(name, ABSENT)))


@all_or_nothing
def _swap(model: nn.Module, name: str, new: Patch | None) -> None:
    """Make `new` the model's patch of that name."""
    decoder = find_decoder(model)
    state = _state(decoder)
    patches = dict(state.patches)
    state.undo_shared.make(model)
    if name in patches:
        patches[name][1].make(model)
    if new is None:
        patches.pop(name, None)
    else:
        patches[name] = new, _Changes(new._attributes, new._config).make(model)
    active = [patch for patch, _ in patches.values()]
    undo_shared = _Changes(_shared_attributes(decoder, active)).make(model)
    route = _route(model, state.route, needed=any(patch._kit_attention for patch in active))
    assign(decoder, "_kit_patches", _State(patches, undo_shared, route) if patches else ABSENT)


def _shared_attributes(decoder: nn.Module, patches: list[Patch]) -> list[Attribute]:
    """Each layer's steps in their order, and exact rotary angles for as long as there is any patch."""
    steps: dict[nn.Module, list[Step]] = {}
    for module, step in (pair for patch in patches for pair in patch._steps):
        steps.setdefault(module, [*getattr(module, "_kit_steps", ())]).append(step)
    ordered = [(module, "_kit_steps", sorted(its, key=lambda step: step.stage)) for module, its in steps.items()]
    rotaries = rotary_modules(decoder).values() if patches else ()
    return [*ordered, *(attribute for module in rotaries for attribute in exact_rotary_attributes(module))]


def _route(model: nn.Module, route: tuple[str, Any] | None, *, needed: bool) -> tuple[str, Any] | None:
    """Keep `model` on the kit's attention function for exactly as long as some patch needs it."""
    decoder = find_decoder(model)
    current = decoder.config._attn_implementation
    if needed and route is None:
        edit_config(model, {ATTENTION_KEY: IMPLEMENTATION})
        return current, decoder.register_forward_pre_hook(_refuse_other_attention)
    if not needed and route is not None:
        if current == IMPLEMENTATION:
            edit_config(model, {ATTENTION_KEY: route[0]})
        route[1].remove()
    return route if needed else None


def _refuse_other_attention(decoder: Any, _: Any) -> None:
    if (current := decoder.config._attn_implementation) != IMPLEMENTATION:
        names = " and ".join(patch.name for patch in active_patches(decoder) if patch._kit_attention)
        raise KitError(f"The attention implementation was switched to {current!r} under {names}. Undo the patch first.")
