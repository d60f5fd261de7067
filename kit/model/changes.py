"""Changing a live model safely: against Ctrl-C, other threads, copying, pickling and `nn.DataParallel`."""

import copy
import functools
import inspect
import itertools
import operator
import threading
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar, cast
from weakref import WeakKeyDictionary

import torch
from torch import nn

from kit.model.parts import decoder_path, find_decoder, forward_slot

Function = TypeVar("Function", bound=Callable[..., Any])
Attribute = tuple[nn.Module, str, Any]
ABSENT: Any = ...  # stands for no attribute, and survives copying and pickling as itself
_LOCKS: WeakKeyDictionary[nn.Module, Any] = WeakKeyDictionary()
# The dicts in which a module keeps its children, parameters, buffers and hooks.
_module_tables = operator.itemgetter(*(name for name, value in vars(nn.Module()).items() if isinstance(value, dict)))


def all_or_nothing(function: Function) -> Function:
    """Decorate a function whose first parameter is `model`, so that an error or Ctrl-C leaves the model as it was.

    That covers each module's attributes, children, parameters, buffers and hooks, but not writes into a tensor or a
    config. Threads take turns: only one is inside such a function for a given model.
    """

    @functools.wraps(function)
    def guarded(model: Any, *args: Any, **kwargs: Any) -> Any:
        with _LOCKS.setdefault(find_decoder(model), threading.RLock()):
            restore = snapshot(model)
            try:
                return function(model, *args, **kwargs)
            except BaseException:
                restore()
                raise

    return cast(Function, guarded)


def snapshot(model: nn.Module) -> Callable[[], None]:
    """A function that puts back the present state of `model`. No tensor is copied."""
    attributes = list(map(vars, model.modules()))
    tables = [*attributes, *itertools.chain.from_iterable(map(_module_tables, attributes))]
    filled = list(filter(None, tables))  # most tables of hooks are empty
    contents = list(map(dict, filled))
    weights = [weight for table in attributes for weight in table["_parameters"].values() if weight is not None]
    states = [(weight.data, weight.requires_grad) for weight in weights]
    grad_enabled = torch.is_grad_enabled()

    def restore() -> None:
        clear = map(operator.methodcaller("clear"), tables)
        refill = map(operator.call, map(operator.attrgetter("update"), filled), contents)
        # Python handles signals between bytecodes, so a second Ctrl-C cannot cut this one call short.
        deque(itertools.chain(clear, refill), maxlen=0)
        for weight, (data, requires_grad) in zip(weights, states, strict=True):
            if weight.dtype != data.dtype:  # `module.float()` swaps the data inside a parameter
                weight.data = data
            weight.requires_grad = requires_grad
        torch.set_grad_enabled(grad_enabled)

    return restore


def assign(owner: Any, name: str, value: Any) -> None:
    if value is not ABSENT:
        setattr(owner, name, value)
    elif name in vars(owner):
        delattr(owner, name)


class temporarily:
    """Plain attributes that modules have only inside the block. Use it inside an `all_or_nothing` function."""

    def __init__(self, attributes: Sequence[Attribute]) -> None:
        self.attributes = attributes
        self.before = [vars(module).get(name, ABSENT) for module, name, _ in attributes]

    def __enter__(self) -> None:
        for module, name, value in self.attributes:
            vars(module)[name] = value

    def __exit__(self, *exception: object) -> None:
        for (module, name, _), value in zip(self.attributes, self.before, strict=True):
            if value is ABSENT:
                vars(module).pop(name, None)
            else:
                vars(module)[name] = value


def edited_config(config: Any, changes: Mapping[str, Any]) -> Any:
    config = copy.deepcopy(config)
    for key, value in changes.items():
        assign(config, key, copy.deepcopy(value))
    return config


def edit_config(model: nn.Module, changes: Mapping[str, Any], *, outer: bool = False) -> None:
    """Give `model` an edited copy of its config. The object that it has may belong to other models too.

    In a multimodal model the changes go to the text decoder's config, or with `outer` to the one around it.
    """
    if changes:
        copies: dict[int, Any] = {}  # by the id of the original, so that a wrapper's config holds the decoder's new one
        configs = copy.deepcopy([part.config for part in decoder_path(model)], copies)
        for key, value in changes.items():
            assign(configs[0 if outer else -1], key, copy.deepcopy(value))
        for module in model.modules():
            if "config" in vars(module) and id(module.config) in copies:
                module.config = copies[id(module.config)]


@dataclass(frozen=True, eq=False, repr=False)
class Bound:
    """`function` as a method of one module. Unlike a bound method, it can be pickled."""

    function: Callable[..., Any]
    module: nn.Module

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self.function(self.module, *args, **kwargs)

    @property
    def __signature__(self) -> inspect.Signature:  # `Trainer` and `generate` read that of `forward`
        return inspect.signature(type(self.module).forward.__get__(self.module))


def forward_attributes(module: nn.Module, function: Callable[..., Any]) -> list[Attribute]:
    """The attributes that make `function(module, ...)` the forward of `module`, and of its copies and replicas."""
    return [
        (module, forward_slot(module), Bound(function, module)),
        (module, "_replicate_for_data_parallel", Bound(_replicate, module)),
    ]


def replace_forward(module: nn.Module, function: Callable[..., Any]) -> None:
    for attribute in forward_attributes(module, function):
        setattr(*attribute)


def replace_method(module: nn.Module, name: str, function: Callable[..., Any]) -> None:
    """As `replace_forward`, for any other method."""
    vars(module).update({name: Bound(function, module), "_replicate_for_data_parallel": Bound(_replicate, module)})


def _replicate(module: nn.Module) -> nn.Module:
    """`nn.DataParallel` copies a module's attributes, so without this a replica would run the original."""
    replica = type(module)._replicate_for_data_parallel(module)
    for name, value in vars(module).items():
        if isinstance(value, Bound) and value.module is module:
            setattr(replica, name, type(value)(value.function, replica))
    return replica
