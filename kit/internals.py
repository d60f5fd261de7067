"""Everything in the kit that relies on what transformers, torch or accelerate do not document.

`tests/test_internals.py` has a test for each name here, so an upgrade that breaks one says which.
The same for Triton is in `kernels/triton_internals`.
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
from dataclasses import dataclass
from functools import cache
from types import FunctionType, ModuleType
from typing import TypeVar

import torch
from accelerate.hooks import add_hook_to_module
from torch import Tensor, nn
from torch.autograd.graph import Node
from transformers import PreTrainedConfig, PreTrainedModel
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import WeightConverter, WeightRenaming, rename_source_key
from transformers.utils import logging

ModuleT = TypeVar("ModuleT", bound=nn.Module)
Hook = Callable[..., object]
HookTables = dict[str, OrderedDict[int, Hook]]  # by the name of the attribute that holds each

# A config's public setter would also switch the attention of a vision tower.
ATTENTION_KEY = "_attn_implementation_internal"
# Building a model changes process-wide state while it runs, torch's default dtype among it.
BUILDING = threading.RLock()
# If a module has this attribute, a call of the module goes straight to it, past any hooks.
DIRECT_CALL = "_compiled_call_impl"
# The config key that lm-evaluation-harness takes for a model's length, ahead of any other.
STATED_LENGTH = "n_positions"
# A hook from one of these packages is not a user's.
LIBRARIES = ("kit", "transformers", "peft", "accelerate", "deepspeed", "torch")
# The method by which nn.DataParallel copies a module.
REPLICATE = "_replicate_for_data_parallel"
# For a config's switch, the code which shows that a family always does what it would turn on.
ALWAYS_ON = {
    "use_qk_norm": "self.q_norm",
    "qk_norm": "self.q_norm",
    "attention_bias": "head_dim, bias=True",
}

# A config calls this method on the values that it is about to give out or save.
_BEFORE_SAVING = "_remove_keys_not_serialized"
_HOOK_TABLES = ("_forward_hooks", "_forward_pre_hooks")
_TABLES = [name for name, value in vars(nn.Module()).items() if isinstance(value, dict)]
# From a module's attributes, this picks the dicts of its children, parameters, buffers and hooks.
module_tables = operator.itemgetter(*_TABLES)


def own_attribute(module: nn.Module, name: str, default: object) -> object:
    """The attribute, child or buffer `name` of `module` itself, leaving out what its class has."""
    for table in (vars(module), module._modules, module._buffers):
        if name in table:
            return table[name]
    return default


def bare_copy(module: ModuleT) -> ModuleT:
    """A shallow copy that runs its class's `forward` and no hooks. Its children can be replaced."""
    twin = copy.copy(module)
    for name in ("forward", "_old_forward", "_hf_hook"):
        vars(twin).pop(name, None)
    vars(twin).update(no_hooks(), _modules=dict(module._modules))
    return twin


def is_replica(module: nn.Module) -> bool:
    return getattr(module, "_is_replica", False)


def is_partitioned(module: nn.Module) -> bool:
    """Whether DeepSpeed ZeRO-3 has spread the weights over ranks, so none can run them alone."""
    return any(hasattr(weight, "ds_id") for weight in module.parameters())


def forward_slot(module: nn.Module) -> str:
    """accelerate wraps `forward` to move weights, and keeps the real one in `_old_forward`."""
    return "_old_forward" if hasattr(module, "_hf_hook") else "forward"


def placed_like(old: nn.Module, new: ModuleT) -> ModuleT:
    """`new`, with any hook by which accelerate brought the inputs of `old` to their device."""
    return add_hook_to_module(new, old._hf_hook) if hasattr(old, "_hf_hook") else new


def has_hooks(module: nn.Module) -> bool:
    """Those that transformers leaves after a pass with `output_hidden_states` do not count."""
    hooks = (*module._forward_hooks.values(), *module._forward_pre_hooks.values())
    return any(_defined_in(hook) != "transformers.utils.output_capturing" for hook in hooks)


def has_users_hooks(module: nn.Module) -> bool:
    """Those that were registered for every module count too."""
    everywhere = nn.modules.module
    tables = (
        module._forward_hooks,
        module._forward_pre_hooks,
        everywhere._global_forward_hooks,
        everywhere._global_forward_pre_hooks,
    )
    return not all(is_library_code(hook) for table in tables for hook in table.values())


def no_hooks() -> HookTables:
    """The attributes of a module that has no forward hooks."""
    return {name: OrderedDict() for name in _HOOK_TABLES}


def own_hooks(module: nn.Module) -> HookTables:
    """The attributes that leave `module` only the forward hooks of the kit and its libraries."""
    tables = {}
    for name in _HOOK_TABLES:
        hooks = vars(module)[name]
        if hooks:
            keys = [key for key in hooks if is_library_code(hooks[key])]
            tables[name] = OrderedDict((key, hooks[key]) for key in keys)
    return tables


def is_library_code(function: Hook) -> bool:
    function = getattr(function, "func", function)  # of a partial
    return _defined_in(function).partition(".")[0] in LIBRARIES


def _defined_in(function: Hook) -> str:
    return str(getattr(function, "__module__", ""))


def skipping_autograd() -> AbstractContextManager[None]:
    """For a `with` block that is as quick as `torch.inference_mode`, and makes ordinary tensors."""
    return torch._C._AutoDispatchBelowADInplaceOrView()


def in_backward_pass() -> bool:
    return torch._C._current_graph_task_id() != -1


def saving_finite_tensors(needed: bool = True) -> AbstractContextManager[None]:
    """For a `with` block, inside which autograd saves a huge number in place of each infinity.

    A hidden key has a score of -inf and a gradient of 0, and their product would be NaN.
    """
    if not needed or not torch.is_grad_enabled() or torch.compiler.is_compiling():
        return nullcontext()
    # Only the innermost hooks apply, so those of activation checkpointing are called from here.
    outer_hooks = torch._C._autograd._top_saved_tensors_default_hooks(True)
    pack, unpack = outer_hooks or (Tensor.detach, Tensor.detach)

    def pack_finite(x: Tensor) -> object:
        if not x.is_floating_point():
            return pack(x)
        huge = torch.finfo(x.dtype).max ** 0.5 / 2  # so that its square is finite too
        return pack(x.detach().nan_to_num(0, huge, -huge))

    return torch.autograd.graph.saved_tensors_hooks(pack_finite, unpack)


def graph_leaves(tensor: Tensor) -> Iterator[Tensor]:
    """The leaves of the autograd graph that `tensor` was computed from."""
    waiting: list[Node | None] = [tensor.grad_fn]
    seen = set()
    while waiting:
        node = waiting.pop()
        if node is None or node in seen:
            continue
        seen.add(node)
        waiting += [parent for parent, _ in node.next_functions]
        if hasattr(node, "variable"):
            yield node.variable


def calling_peft_model() -> nn.Module | None:
    """The peft model whose `forward` or `generate` is running. peft tells its base nothing."""
    frame = inspect.currentframe()
    while frame is not None:
        is_in_peft = frame.f_globals.get("__name__") == "peft.peft_model"
        if is_in_peft and frame.f_code.co_name in ("forward", "generate"):
            return frame.f_locals["self"]
        frame = frame.f_back
    return None


def tuned_tokens(model: nn.Module | None) -> int:
    """How many tokens a peft model's tuned prompt or prefix puts ahead of each text."""
    if getattr(model, "_adapters_disabled", False):
        return 0
    config = getattr(model, "active_peft_config", None)
    return getattr(config, "num_virtual_tokens", None) or 0


def uses_attention_interface(module: nn.Module) -> bool:
    """Whether the module's `forward`, or a base's, looks up transformers' attention function."""
    bases = type(module).__mro__[:-2]  # all but nn.Module and object
    return any(_looks_up_attention(vars(base).get("forward")) for base in bases)


@cache
def _looks_up_attention(forward: object) -> bool:
    """Cached, because a patched model asks about each of its modules before every pass."""
    if not inspect.isfunction(forward):
        return False
    return "ALL_ATTENTION_FUNCTIONS" in inspect.unwrap(forward).__code__.co_names


def rope_functions(module: nn.Module) -> dict[str, FunctionType]:
    """The functions of its file that the module's `forward` may call to rotate queries and keys."""
    forward = inspect.unwrap(type(module).forward)
    names = [name for name in forward.__code__.co_names if "rot" in name]
    namespace = forward.__globals__
    return {name: namespace[name] for name in names if callable(namespace.get(name))}


def forward_with_globals(module_class: type[nn.Module], **replacements: object) -> FunctionType:
    """A copy of the class's `forward` that finds `replacements` in place of its file's globals."""
    plain = inspect.unwrap(module_class.forward)
    namespace = plain.__globals__ | replacements
    # With a name, torch.compile would look the globals up in the module of that name.
    del namespace["__name__"]
    forward = FunctionType(
        plain.__code__, namespace, plain.__name__, plain.__defaults__, plain.__closure__
    )
    forward.__kwdefaults__ = plain.__kwdefaults__
    return forward


def eager_attention(module: nn.Module) -> Callable[..., tuple[Tensor, Tensor]] | None:
    """The family's own attention function, which transformers does not register under any name."""
    return getattr(sys.modules[type(module).__module__], "eager_attention_forward", None)


def modeling_module(config_class: type[PreTrainedConfig]) -> ModuleType | None:
    """The Python module with the model classes for a config class."""
    name = config_class.__module__.replace(".configuration_", ".modeling_")
    try:
        return importlib.import_module(name)
    except ImportError:
        return None


@cache
def keys_in_source(config_class: type[PreTrainedConfig]) -> frozenset[str]:
    """The config keys that a family's code mentions, and the switches for what it always does.

    A config's declared fields are not enough: Qwen2, for one, follows a `head_dim` that its config
    does not declare.
    """
    modules = (sys.modules[config_class.__module__], modeling_module(config_class))
    code = "".join(inspect.getsource(module) for module in modules if module)
    mentions = re.findall(r'(?:config|self)\.(\w+)|"(\w+)"', code)
    mentioned = {attribute or string for attribute, string in mentions}
    switches = {key for key, sign in ALWAYS_ON.items() if sign in code}
    return frozenset(mentioned | switches)


def unsaved_setting(config: PreTrainedConfig, key: str, value: object) -> dict[str, object]:
    """The attributes that give `config` one setting that its `to_dict` and its file do not show."""
    own = {key: vars(config)[key]} if key in vars(config) else {}
    return {key: value, _BEFORE_SAVING: vars(config).get(_BEFORE_SAVING, _Withheld(key, own))}


@dataclass(frozen=True)
class _Withheld:
    """Takes the place of a config's `_BEFORE_SAVING`. `own` has any value that `key` had before."""

    key: str
    own: dict[str, object]

    def __call__(self, values: dict[str, object]) -> None:
        if values.pop(_BEFORE_SAVING, None) is not None:
            values.pop(self.key, None)
            values.update(self.own)
        getattr(PreTrainedConfig(), _BEFORE_SAVING)(values)


def renamer(model: PreTrainedModel) -> Callable[[str], tuple[str, bool]]:
    """A function from a tensor's saved name to the one that `from_pretrained` gives it.

    It also says whether the tensor is fused or reshaped on the way.
    """
    transforms = get_model_conversion_mapping(model)
    renames = [one for one in transforms if isinstance(one, WeightRenaming)]
    converters = [one for one in transforms if isinstance(one, WeightConverter)]
    expected = model.state_dict()
    prefix = model.base_model_prefix

    def rename(name: str) -> tuple[str, bool]:
        new, converter = rename_source_key(name, renames, converters, prefix, expected)
        if new not in expected and name in expected:
            return name, False
        return new, converter is not None

    return rename


def stays_in_fp32(model: PreTrainedModel, name: str) -> bool:
    """Whether the model's class keeps this weight in fp32 although the model has a half type."""
    patterns = model._get_dtype_plan(model.config.dtype)
    return any(re.search(pattern.replace("*", ".*"), name) for pattern in patterns)


def skip_loading(module: nn.Module) -> None:
    """Take the weights out of an empty module, so `from_pretrained` neither reads nor makes any."""
    for part in module.modules():
        vars(part).update(
            _parameters={}, _non_persistent_buffers_set=set(part._buffers), _is_hf_initialized=True
        )


def editing_subclass(
    model_class: type[PreTrainedModel], edit: Callable[[PreTrainedModel], None]
) -> type[PreTrainedModel]:
    """A subclass whose `from_pretrained` calls `edit` on the empty model, before it loads it."""

    def __init__(self: PreTrainedModel, config: PreTrainedConfig) -> None:
        model_class.__init__(self, config)
        edit(self)

    # transformers renames a checkpoint's tensors only for a class of the same name and module.
    members = {"__init__": __init__, "__module__": model_class.__module__}
    return type(model_class.__name__, (model_class,), members)


@contextmanager
def quietly() -> Iterator[None]:
    """Switch off transformers' advice and reports, and its progress bars, which stay in a cell."""
    with BUILDING, ExitStack() as stack:
        stack.callback(logging.set_verbosity, logging.get_verbosity())
        logging.set_verbosity_error()
        if logging.is_progress_bar_enabled():
            stack.callback(logging.enable_progress_bar)
            logging.disable_progress_bar()
        yield
