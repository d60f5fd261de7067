"""Changing a live model safely, through Ctrl-C, threads, copies, pickles and `nn.DataParallel`."""

import copy
import functools
import inspect
import itertools
import operator
import threading
from collections import deque
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack
from contextvars import ContextVar, copy_context
from dataclasses import dataclass, replace
from typing import TypeVar, cast
from weakref import WeakKeyDictionary

import torch
from torch import nn
from transformers import PreTrainedConfig

from kit.attention.interface import STATE, AttentionState
from kit.internals import (
    ATTENTION_KEY,
    REPLICATE,
    STATED_LENGTH,
    forward_slot,
    module_tables,
    own_attribute,
    own_hooks,
)
from kit.model.parts import decoder_path, find_decoder

Function = TypeVar("Function", bound=Callable[..., object])
Attribute = tuple[nn.Module, str, object]
NewArguments = tuple[tuple[object, ...], dict[str, object]]
ABSENT = ...  # stands for no attribute, and survives copying and pickling as itself
_LOCKS: WeakKeyDictionary[nn.Module, AbstractContextManager[bool]] = WeakKeyDictionary()
_GUARDED: ContextVar[tuple[nn.Module, ...]] = ContextVar("kit_guarded_decoders", default=())


def all_or_nothing(function: Function) -> Function:
    """Decorate a function of `model`, so that an error or Ctrl-C leaves the model as it was.

    That covers each module's attributes, children, parameters, buffers and hooks, but not writes
    into a tensor or a config. Only the outermost such call takes a snapshot, so code that catches
    an inner call's interrupt needs its own. Threads take turns: only one is inside such a function
    for a given model.
    """

    @functools.wraps(function)
    def guarded(model: nn.Module, *args: object, **kwargs: object) -> object:
        decoder = find_decoder(model)
        if decoder in _GUARDED.get():
            return function(model, *args, **kwargs)
        context = copy_context()  # so that no interrupt can leave the mark behind
        context.run(_GUARDED.set, (*_GUARDED.get(), decoder))
        with _LOCKS.setdefault(decoder, threading.RLock()):
            restore = snapshot(model)
            configs = _configs_in(model)
            try:
                result = context.run(function, model, *args, **kwargs)
                _put_back_if_equal(configs)
                return result
            except BaseException:
                restore()
                raise

    return cast(Function, guarded)


def snapshot(model: nn.Module) -> Callable[[], None]:
    """A function that puts back the present state of `model`. No tensor is copied."""
    attributes = list(map(vars, model.modules()))
    tables = [*attributes, *itertools.chain.from_iterable(map(module_tables, attributes))]
    filled = list(filter(None, tables))  # most tables of hooks are empty
    contents = list(map(dict, filled))
    parameters = (weight for table in attributes for weight in table["_parameters"].values())
    weights = [weight for weight in parameters if weight is not None]
    states = [(weight.data, weight.requires_grad) for weight in weights]
    grad_enabled = torch.is_grad_enabled()

    def restore() -> None:
        clear = map(operator.methodcaller("clear"), tables)
        refill = map(operator.call, map(operator.attrgetter("update"), filled), contents)
        # Python handles signals between bytecodes, so a second Ctrl-C cannot cut this call short.
        deque(itertools.chain(clear, refill), maxlen=0)
        for weight, (data, requires_grad) in zip(weights, states, strict=True):
            if weight.dtype != data.dtype:  # `module.float()` swaps the data inside a parameter
                weight.data = data
            if weight.requires_grad != requires_grad:
                # A weight that was made in inference mode can take this only there.
                with torch.inference_mode(weight.is_inference()):
                    weight.requires_grad = requires_grad
        torch.set_grad_enabled(grad_enabled)

    return restore


def assign(owner: object, name: str, value: object) -> None:
    """Set an attribute, or delete it if `value` is `ABSENT`."""
    if value is not ABSENT:
        setattr(owner, name, value)
    elif name in vars(owner):
        delattr(owner, name)


def set_attributes(attributes: Sequence[Attribute]) -> list[Attribute]:
    """Set `attributes`, and return those that take the change back."""
    before = [(module, name, own_attribute(module, name, ABSENT)) for module, name, _ in attributes]
    for attribute in attributes:
        assign(*attribute)
    return before


class temporarily:
    """Attributes that modules have only inside the block. Use it inside `all_or_nothing`."""

    def __init__(self, attributes: Sequence[Attribute]) -> None:
        self.attributes = attributes

    def __enter__(self) -> None:
        self.before = set_attributes(self.attributes)

    def __exit__(self, *exception: object) -> None:
        set_attributes(self.before)


def edited_config(config: PreTrainedConfig, changes: Mapping[str, object]) -> PreTrainedConfig:
    config = copy.deepcopy(config)
    for key, value in changes.items():
        assign(config, key, copy.deepcopy(value))
    return config


def config_attributes(
    model: nn.Module, changes: Mapping[str, object], *, outer: bool = False
) -> list[Attribute]:
    """The attributes that give `model` an edited copy of its config, which others may share.

    In a multimodal model the changes go to the text decoder's config, or with `outer` to the one
    around it.
    """
    if not changes:
        return []
    # One deep copy of them all, so that a wrapper's new config holds the decoder's new one.
    copies_by_id: dict[int, object] = {}
    configs = copy.deepcopy([part.config for part in decoder_path(model)], copies_by_id)
    edited = configs[0] if outer else configs[-1]
    for key, value in changes.items():
        assign(edited, key, copy.deepcopy(value))
    return [
        (module, "config", copies_by_id[id(old)])
        for module, old in _configs_in(model).items()
        if id(old) in copies_by_id
    ]


def edit_config(model: nn.Module, changes: Mapping[str, object], *, outer: bool = False) -> None:
    set_attributes(config_attributes(model, changes, outer=outer))


def implementation_attributes(model: nn.Module, implementation: str) -> list[Attribute]:
    """The attributes that switch the decoder's attention function.

    They also reach a copied layer, which has a config of its own.
    """
    decoder = find_decoder(model)
    change = {ATTENTION_KEY: implementation}
    attributes = config_attributes(model, change)
    for module, config in _configs_in(decoder).items():
        if type(config) is type(decoder.config) and config is not decoder.config:
            attributes.append((module, "config", edited_config(config, change)))
    return attributes


def _configs_in(model: nn.Module) -> dict[nn.Module, PreTrainedConfig]:
    return {module: module.config for module in model.modules() if "config" in vars(module)}


def _put_back_if_equal(configs: Mapping[nn.Module, PreTrainedConfig]) -> None:
    """An undone change leaves equal copies of `configs`, but the user may hold the originals."""
    replaced = {module: old for module, old in configs.items() if module.config is not old}
    # Most modules share one config, and comparing it once is enough.
    pairs = {id(old): (old, module.config) for module, old in replaced.items()}
    if all(_are_equal(old, new) for old, new in pairs.values()):
        set_attributes([(module, "config", old) for module, old in replaced.items()])


def _are_equal(old: PreTrainedConfig, new: PreTrainedConfig) -> bool:
    unsaved_keys = ("_attn_implementation", STATED_LENGTH)
    if any(getattr(old, key, None) != getattr(new, key, None) for key in unsaved_keys):
        return False
    return old.to_dict() == new.to_dict()


@dataclass(frozen=True, eq=False, repr=False)
class Bound:
    """`function` as a method of one module. Unlike a bound method, it can be pickled."""

    function: Callable[..., object]
    module: nn.Module

    def __call__(self, *args: object, **kwargs: object) -> object:
        return self.function(self.module, *args, **kwargs)

    @property
    def __signature__(self) -> inspect.Signature:  # `Trainer` and `generate` read that of `forward`
        return inspect.signature(type(self.module).forward.__get__(self.module))


def forward_attributes(module: nn.Module, function: Callable[..., object]) -> list[Attribute]:
    """The attributes that make `function(module, ...)` the forward of `module` and its replicas."""
    return [
        (module, forward_slot(module), Bound(function, module)),
        (module, REPLICATE, Bound(_replicate, module)),
    ]


def replace_forward(module: nn.Module, function: Callable[..., object]) -> None:
    for attribute in forward_attributes(module, function):
        setattr(*attribute)


def replace_method(module: nn.Module, name: str, function: Callable[..., object]) -> None:
    """As `replace_forward`, for any other method."""
    vars(module).update({name: Bound(function, module), REPLICATE: Bound(_replicate, module)})


def _replicate(module: nn.Module) -> nn.Module:
    """`nn.DataParallel` copies attributes, so without this a replica would run the original."""
    replica = getattr(type(module), REPLICATE)(module)
    for name, value in vars(module).items():
        if isinstance(value, Bound) and value.module is module:
            setattr(replica, name, type(value)(value.function, replica))
    return replica


def entered(*contexts: AbstractContextManager[object]) -> ExitStack:
    """For a `with` block, inside which all of `contexts` are entered."""
    with ExitStack() as stack:
        for context in contexts:
            stack.enter_context(context)
        return stack.pop_all()


def evaluating(model: nn.Module) -> ExitStack:
    """No dropout and no gradients inside the block. Each module then gets its own mode back."""
    modes = [(module, "training", False) for module in model.modules() if module.training]
    return entered(temporarily(modes), torch.no_grad())


def unobserved(model: nn.Module) -> ExitStack:
    """As `evaluating`, for a pass on made-up tokens, which no user's hook or edit may see."""
    attributes: list[Attribute] = []
    for module in model.modules():
        attributes += [(module, name, hooks) for name, hooks in own_hooks(module).items()]
        state = vars(module).get(STATE)
        if isinstance(state, AttentionState):
            attributes.append((module, STATE, replace(state, steps=state.own_steps)))
    return entered(temporarily(attributes), evaluating(model))


def pre_hooks(modules: Iterable[nn.Module], hook: Callable[..., NewArguments | None]) -> ExitStack:
    """For a `with` block, in which `hook(module, args, kwargs)` runs before each of `modules`."""
    handles = (module.register_forward_pre_hook(hook, with_kwargs=True) for module in modules)
    return entered(*handles)


def post_hooks(modules: Iterable[nn.Module], hook: Callable[..., object]) -> ExitStack:
    """For a `with` block, in which `hook(module, args, output)` runs after each of `modules`."""
    handles = (module.register_forward_hook(hook) for module in modules)
    return entered(*handles)
