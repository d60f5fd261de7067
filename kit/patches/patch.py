"""`Patch`: a named set of changes to one model, and the rules for replacing and undoing it.

A patch is data (attributes to set, config values to change) and holds no closure, so a deep copy of a
patched model is an independent patched model.
"""

import copy
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, Self

from torch import nn

from kit.attention.interface import IMPLEMENTATION
from kit.display import Summarized
from kit.errors import KitError
from kit.model.parts import attention_layers, find_decoder

ABSENT: Any = ...  # survives copying and pickling as itself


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
        attributes: Sequence[tuple[nn.Module, str, Any]] = (),
        config: Mapping[str, Any] | None = None,
        kit_attention: bool = False,
        details: Mapping[str, Any] | None = None,
    ) -> None:
        self.name = name
        self._model, self._decoder = model, find_decoder(model)
        self._attributes, self._config = attributes, config or {}
        self._kit_attention, self._details = kit_attention, details or {}
        self._old_attributes: list[tuple[nn.Module, str, Any]] = []
        self._old_config: dict[str, Any] = {}
        self._replaced: Patch | None = None
        self._undone = False

    @property
    def active(self) -> bool:
        return _registry(self._decoder).get(self.name) is self

    def undo(self) -> None:
        """Take the patch off. That does nothing if it is off already, or has been replaced."""
        self._undone = True
        if self.active:
            _swap(self, None, on_failure=None)

    def __enter__(self) -> Self:
        return self if self.active else self._apply()

    def __exit__(self, *exception: object) -> None:
        earlier = None if self._replaced is None or self._replaced._undone else self._replaced
        _swap(_registry(self._decoder).get(self.name), earlier, on_failure=earlier)

    def _apply(self) -> Self:
        self._replaced, self._undone = _registry(self._decoder).get(self.name), False
        _swap(self._replaced, self, on_failure=self._replaced)
        return self

    def _install(self) -> None:
        self._decoder._kit_patches = _registry(self._decoder) | {self.name: self}
        self._old_config = {key: getattr(self._decoder.config, key, ABSENT) for key in self._config}
        self._old_attributes = [
            (module, name, vars(module).get(name, module._modules.get(name, ABSENT)))
            for module, name, _ in self._attributes
        ]
        self._write(self._attributes, self._config)

    def _remove(self) -> None:
        """Safe at any point of an interrupted `_install`, and safe twice."""
        if self.active:
            self._decoder._kit_patches = {n: p for n, p in _registry(self._decoder).items() if p is not self}
        self._write(self._old_attributes, self._old_config)
        self._old_attributes, self._old_config = [], {}
        if not _registry(self._decoder):
            _assign(self._decoder, "_kit_patches", ABSENT)

    def _write(self, attributes: Sequence[tuple[nn.Module, str, Any]], config: Mapping[str, Any]) -> None:
        for module, name, value in attributes:
            _assign(module, name, value)
        edit_config(self._model, config)
        _sync_attention(self._model)

    def _summary(self) -> tuple[str, Mapping[str, Any]]:
        return f"{self.name} ({'active' if self.active else 'not active'})", self._details


def active_patches(model: Any) -> list[Patch]:
    """The patches on `model`, oldest first."""
    return list(_registry(find_decoder(model)).values())


@contextmanager
def suspended(model: Any, name: str) -> Iterator[None]:
    """Inside the block, `model` has no patch called `name`."""
    with Patch(name, model):
        yield


def edited_config(config: Any, changes: Mapping[str, Any]) -> Any:
    config = copy.deepcopy(config)
    for key, value in changes.items():
        _assign(config, key, copy.deepcopy(value))
    return config


def _registry(decoder: nn.Module) -> dict[str, Patch]:
    return vars(decoder).get("_kit_patches", {})


def _swap(old: Patch | None, new: Patch | None, *, on_failure: Patch | None) -> None:
    """Put `new` in the place of `old`. An error or an interrupt leaves `on_failure` there, and never half a patch."""
    try:
        if old is not None:
            old._remove()
        if new is not None:
            new._install()
    except BaseException:
        for patch in filter(None, (new, old)):
            patch._remove()
        if on_failure is not None:
            on_failure._install()
        raise


def _assign(owner: Any, name: str, value: Any) -> None:
    if value is not ABSENT:
        setattr(owner, name, value)
    elif name in vars(owner):
        delattr(owner, name)


def edit_config(model: nn.Module, changes: Mapping[str, Any]) -> None:
    """Give `model` an edited copy of its config. The object that it has may belong to other models too."""
    if changes:
        old = find_decoder(model).config
        new = edited_config(old, changes)
        for module in model.modules():
            if vars(module).get("config") is old:
                module.config = new


def _sync_attention(model: nn.Module) -> None:
    """Keep `model` on the kit's attention function for exactly as long as some patch needs it."""
    decoder = find_decoder(model)
    needed = any(patch._kit_attention for patch in _registry(decoder).values())
    current = decoder.config._attn_implementation
    if needed and "_kit_route" not in vars(decoder):
        attention_layers(model)  # refuses a model that would not call the function
        decoder._kit_route = current, decoder.register_forward_pre_hook(_refuse_other_attention)
        edit_config(model, {"_attn_implementation": IMPLEMENTATION})
    elif not needed and "_kit_route" in vars(decoder):
        previous, hook = decoder._kit_route
        if current == IMPLEMENTATION:
            edit_config(model, {"_attn_implementation": previous})
        hook.remove()
        del decoder._kit_route


def _refuse_other_attention(decoder: Any, _: Any) -> None:
    if (current := decoder.config._attn_implementation) != IMPLEMENTATION:
        names = " and ".join(patch.name for patch in _registry(decoder).values() if patch._kit_attention)
        raise KitError(f"The attention implementation was switched to {current!r} under {names}. Undo the patch first.")
