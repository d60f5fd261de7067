"""Everything in the kit that relies on how transformers, torch or accelerate work inside, beyond what they document.

`tests/test_internals.py` has a test for each name here, so an upgrade that breaks one says which. The same for Triton
is in `kernels/triton_internals.py`.
"""

import copy
import importlib
import inspect
import operator
import re
import sys
import threading
from collections import OrderedDict
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from functools import cache
from types import FunctionType, ModuleType
from typing import Any

import torch
from accelerate.hooks import add_hook_to_module
from torch import Tensor, nn
from transformers import PreTrainedConfig, PreTrainedModel
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import WeightConverter, WeightRenaming, rename_source_key
from transformers.utils import logging

ATTENTION_KEY = "_attn_implementation_internal"  # a config's public setter would also switch a vision tower's attention
# Building a model changes process-wide state while it runs, torch's default dtype among it.
BUILDING = threading.RLock()
LIBRARIES = ("kit", "transformers", "peft", "accelerate", "deepspeed", "torch")
REPLICATE = "_replicate_for_data_parallel"  # the method by which nn.DataParallel copies a module
# From a module's attributes, this picks the dicts that hold its children, parameters, buffers and hooks.
module_tables = operator.itemgetter(
    *(name for name, value in vars(nn.Module()).items() if isinstance(value, dict))
)


def own_attribute(module: nn.Module, name: str, default: object) -> object:
    """The attribute, child or buffer that `module` itself has under `name`, leaving out what its class has."""
    return vars(module).get(name, module._modules.get(name, module._buffers.get(name, default)))


def forward_slot(module: nn.Module) -> str:
    """accelerate wraps `forward` to move weights, and keeps the real one in `_old_forward`."""
    return "_old_forward" if hasattr(module, "_hf_hook") else "forward"


def placed_like(old: nn.Module, new: nn.Module) -> Any:
    """`new`, which takes the place of `old`, with the hook by which accelerate brings the inputs to its device."""
    return add_hook_to_module(new, old._hf_hook) if hasattr(old, "_hf_hook") else new


def has_hooks(module: nn.Module) -> bool:
    """The hooks that transformers leaves behind after a pass with `output_hidden_states` do not count."""
    hooks = (*module._forward_hooks.values(), *module._forward_pre_hooks.values())
    return any(
        getattr(hook, "__module__", None) != "transformers.utils.output_capturing" for hook in hooks
    )


def own_hooks(module: nn.Module) -> dict[str, OrderedDict[int, object]]:
    """The attributes that leave `module` with the forward hooks of the kit and its libraries, and none of a user's."""

    def is_own(hook: object) -> bool:
        return (
            str(getattr(getattr(hook, "func", hook), "__module__", "")).split(".")[0] in LIBRARIES
        )

    tables = {name: vars(module)[name].items() for name in no_hooks()}
    return {
        name: OrderedDict(item for item in table if is_own(item[1]))
        for name, table in tables.items()
        if table
    }


def in_backward_pass() -> bool:
    return torch._C._current_graph_task_id() != -1


def saving_finite_tensors(needed: bool = True) -> AbstractContextManager[object]:
    """For a `with` block, inside which autograd saves a huge number in place of each infinity.

    A hidden key has a score of -inf and a gradient of 0, and their product would be NaN.
    """
    if not (needed and torch.is_grad_enabled()) or torch.compiler.is_compiling():
        return nullcontext()
    # Only the innermost hooks apply, so those of activation checkpointing are called from here.
    pack, unpack = torch._C._autograd._top_saved_tensors_default_hooks(True) or (Tensor.detach,) * 2

    def pack_finite(x: Tensor) -> object:
        if not x.is_floating_point():
            return pack(x)
        huge = torch.finfo(x.dtype).max ** 0.5 / 2  # so that its square is finite too
        return pack(x.detach().nan_to_num(0, huge, -huge))

    return torch.autograd.graph.saved_tensors_hooks(pack_finite, unpack)


def calling_peft_model() -> nn.Module | None:
    """The peft model whose `forward` or `generate` is running. peft tells the model inside it nothing."""
    frame = inspect.currentframe()
    while frame is not None:
        if frame.f_globals.get("__name__") == "peft.peft_model" and frame.f_code.co_name in (
            "forward",
            "generate",
        ):
            return frame.f_locals["self"]
        frame = frame.f_back
    return None


def tuned_tokens(model: nn.Module | None) -> int:
    """How many tokens a peft model's tuned prompt or prefix puts ahead of each text."""
    count = getattr(getattr(model, "active_peft_config", None), "num_virtual_tokens", None)
    return count if count and not getattr(model, "_adapters_disabled", False) else 0


def no_hooks() -> dict[str, OrderedDict[int, object]]:
    """The attributes of a module that has no forward hooks."""
    return {"_forward_hooks": OrderedDict(), "_forward_pre_hooks": OrderedDict()}


def bare_copy(module: nn.Module) -> Any:
    """A shallow copy that runs its class's `forward` and no hooks, and whose children can be replaced."""
    twin = copy.copy(module)
    for name in ("forward", "_old_forward", "_hf_hook"):
        vars(twin).pop(name, None)
    vars(twin).update(no_hooks(), _modules=dict(module._modules))
    return twin


def is_replica(module: nn.Module) -> bool:
    return getattr(module, "_is_replica", False)


def is_partitioned(module: nn.Module) -> bool:
    """Whether DeepSpeed ZeRO-3 has spread the weights over ranks, so that one rank cannot run the module alone."""
    return any(hasattr(weight, "ds_id") for weight in module.parameters())


def uses_attention_interface(module: nn.Module) -> bool:
    """Whether the module's `forward`, or that of a base class, looks up transformers' attention function."""
    bases = type(module).__mro__[:-2]  # all but nn.Module and object
    return any(_looks_up_attention(vars(base).get("forward")) for base in bases)


@cache
def _looks_up_attention(forward: object) -> bool:
    """Cached, because a patched model asks about each of its modules before every pass."""
    return (
        inspect.isfunction(forward)
        and "ALL_ATTENTION_FUNCTIONS" in inspect.unwrap(forward).__code__.co_names
    )


def rope_functions(module: nn.Module) -> dict[str, Callable[..., Any]]:
    """The functions of its family's file that the `forward` of `module` may call to rotate queries and keys."""
    forward = inspect.unwrap(type(module).forward)
    names = (name for name in forward.__code__.co_names if "rot" in name)
    return {
        name: forward.__globals__[name] for name in names if callable(forward.__globals__.get(name))
    }


def forward_with_globals(module_class: type[nn.Module], **replacements: object) -> FunctionType:
    """A copy of the class's `forward` that finds `replacements` in place of its file's own globals."""
    plain = inspect.unwrap(module_class.forward)
    namespace = plain.__globals__ | replacements
    del namespace[
        "__name__"
    ]  # or torch.compile would look the globals up in the module of that name
    forward = FunctionType(
        plain.__code__, namespace, plain.__name__, plain.__defaults__, plain.__closure__
    )
    forward.__kwdefaults__ = plain.__kwdefaults__
    return forward


def eager_attention(module: nn.Module) -> Callable[..., tuple[Tensor, Tensor]] | None:
    """The family's own attention function, which transformers does not register under any name."""
    return getattr(sys.modules[type(module).__module__], "eager_attention_forward", None)


def modeling_module(config_class: type) -> ModuleType | None:
    """The Python module with the model classes for a config class."""
    try:
        return importlib.import_module(
            config_class.__module__.replace(".configuration_", ".modeling_")
        )
    except ImportError:
        return None


@cache
def keys_in_source(config_class: type[PreTrainedConfig]) -> frozenset[str]:
    """The config keys that a family's code mentions, and the switches for what it always does.

    A config's declared fields are not enough: Qwen2, for one, follows a `head_dim` that its config does not declare.
    """
    modules = (sys.modules[config_class.__module__], modeling_module(config_class))
    code = "".join(inspect.getsource(module) for module in modules if module)
    mentioned = {
        attribute or string
        for attribute, string in re.findall(r'(?:config|self)\.(\w+)|"(\w+)"', code)
    }
    always_on = {
        "use_qk_norm": "self.q_norm",
        "qk_norm": "self.q_norm",
        "attention_bias": "head_dim, bias=True",
    }
    return frozenset(mentioned | {key for key, sign in always_on.items() if sign in code})


def graph_leaves(tensor: Tensor) -> Iterator[Tensor]:
    """The leaves of the autograd graph that `tensor` was computed from."""
    waiting: list[Any] = [tensor.grad_fn]
    seen = set()
    while waiting:
        if (node := waiting.pop()) is not None and node not in seen:
            seen.add(node)
            waiting += [parent for parent, _ in node.next_functions]
            if hasattr(node, "variable"):
                yield node.variable


def renamer(model: PreTrainedModel) -> Callable[[str], tuple[str, bool]]:
    """From a tensor's saved name to the one that `from_pretrained` gives it, and whether it is fused or reshaped."""
    transforms, expected = get_model_conversion_mapping(model), model.state_dict()
    renames = [one for one in transforms if isinstance(one, WeightRenaming)]
    converters = [one for one in transforms if isinstance(one, WeightConverter)]

    def rename(name: str) -> tuple[str, bool]:
        new, converter = rename_source_key(
            name, renames, converters, model.base_model_prefix, expected
        )
        return (
            (name, False)
            if new not in expected and name in expected
            else (new, converter is not None)
        )

    return rename


def stays_in_fp32(model: PreTrainedModel, name: str) -> bool:
    """Whether the model's class keeps this weight in fp32 although the model has a half type."""
    return any(
        re.search(pattern.replace("*", ".*"), name)
        for pattern in model._get_dtype_plan(model.config.dtype)
    )


def skip_loading(module: nn.Module) -> None:
    """Take the weights out of a part of an empty model, so that `from_pretrained` neither reads nor makes them."""
    for part in module.modules():
        vars(part).update(
            _parameters={}, _non_persistent_buffers_set=set(part._buffers), _is_hf_initialized=True
        )


def editing_subclass(model_class: Any, edit: Callable[[PreTrainedModel], None]) -> Any:
    """A subclass whose `from_pretrained` calls `edit` on the empty model, before it loads any weight."""

    def __init__(self: PreTrainedModel, config: PreTrainedConfig) -> None:
        model_class.__init__(self, config)
        edit(self)

    # transformers renames a checkpoint's tensors only for a class with the original's name and module.
    return type(
        model_class.__name__,
        (model_class,),
        {"__init__": __init__, "__module__": model_class.__module__},
    )


@contextmanager
def quietly() -> Iterator[None]:
    """Switch off transformers' advice and reports, and its progress bars, which it leaves behind in a notebook."""
    with BUILDING, ExitStack() as stack:
        stack.callback(logging.set_verbosity, logging.get_verbosity())
        logging.set_verbosity_error()
        if logging.is_progress_bar_enabled():
            stack.callback(logging.enable_progress_bar)
            logging.disable_progress_bar()
        yield
