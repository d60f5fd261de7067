"""Digests of what a measurement depends on: a model, its patches, and a user's code and values.

A digest is the same in every process, so it takes in no address, file name or line number. It
cannot see everything, such as a file that a function reads, or the inside of a library.
"""

import copyreg
import dis
import hashlib
import json
import sys
import sysconfig
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Set, ValuesView
from concurrent.futures import ThreadPoolExecutor
from dataclasses import fields, is_dataclass
from itertools import chain
from types import CellType, CodeType, FunctionType, MappingProxyType, MethodType, ModuleType

import torch
import transformers
from accelerate.utils import align_module_device
from torch import Tensor, nn
from transformers import PreTrainedTokenizerBase

import kit
from kit.kernels.user_functions import is_kernel
from kit.model.parts import find_outer
from kit.patches.passes import Passes
from kit.patches.patch import Patch

BYTES_AT_ONCE = 2**24
DEEPEST = 60  # references that are followed in a row
PLAIN = (type(None), bool, int, float, complex, str, bytes)
# The kit's own objects use these to note what has run, which changes no result.
TALLIES = (Counter, Passes)
NOT_SETTINGS = ("training", "name_or_path", "_name_or_path")
ADAPTER_SETTINGS = ("scaling", "_active_adapter", "_disable_adapters")  # of peft's layers


def versions() -> dict[str, str]:
    return {
        "kit": kit.__version__,
        "torch": str(torch.__version__),
        "transformers": transformers.__version__,
    }


class Fingerprints:
    """Digests of any values. One that refers to `model` or a module of it takes in only its name.

    Each object is read once, so make a new `Fingerprints` after anything has changed.
    """

    def __init__(self, model: nn.Module) -> None:
        self._model = model
        modules = [("wrapper", model), *find_outer(model).named_modules()]
        self._module_names = {id(module): name for name, module in modules}
        # By id. Holding the object keeps its id from being used again.
        self._known: dict[int, tuple[object, str]] = {}
        self._own_modules: list[ModuleType] = []  # the user's Python modules so far
        self.names: set[str] = set()  # of the attributes and globals in the users' code so far

    def of(self, *values: object) -> str:
        return self._digest(values, DEEPEST)

    def of_code(self, *values: object) -> str:
        """`of`, with whatever the code names in any Python module of the user's that it reaches.

        So the rest of such a file may change. This includes what earlier calls have reached.
        """
        digest = self.of(*values)
        while True:  # a module's functions may lead to further names and modules
            reached = len(self.names), len(self._own_modules)
            named = self.of([_picked(vars(one), sorted(self.names)) for one in self._own_modules])
            if reached == (len(self.names), len(self._own_modules)):
                return self.of(digest, named)

    def of_model(self) -> str:
        """Its weights and buffers, its config, each module's class and settings, the libraries."""
        config = find_outer(self._model).config
        settings = _without(config.to_dict(), NOT_SETTINGS)
        parts: list[object] = [versions(), settings, config._attn_implementation]
        for name, module in self._model.named_modules():
            with align_module_device(module):  # which fetches weights that are offloaded
                tensors = [*module.parameters(recurse=False), *module.buffers(recurse=False)]
                digests = [self.of(tensor) for tensor in tensors]
            parts.append([name, type(module), _settings(module), digests])
        return self.of_code(parts)

    def _digest(self, value: object, depth: int) -> str:
        if type(value) in PLAIN:
            return _hashed(repr(value))
        if isinstance(value, Tensor):
            return _tensor_digest(value)
        if id(value) in self._module_names:
            return _hashed(f"module {self._module_names[id(value)]}")
        if id(value) not in self._known:
            kind = type(value).__name__
            self._known[id(value)] = value, kind  # stands for it inside itself
            parts = self._parts(value) if depth else ()
            digests = [self._digest(part, depth - 1) for part in parts]
            if isinstance(value, set | frozenset):
                digests.sort()
            self._known[id(value)] = value, _hashed(" ".join([kind, *digests]))
        return self._known[id(value)][1]

    def _parts(self, value: object) -> Iterable[object]:
        """The values that make `value` what it is."""
        match value:
            case list() | tuple() | Set() | ValuesView():
                return [*_parts_of_subclass(value), *value]
            case dict() | MappingProxyType():
                return [*_parts_of_subclass(value), *chain.from_iterable(value.items())]
            case CodeType():
                return value.co_code, value.co_consts, value.co_names, value.co_varnames
            case FunctionType():
                return self._parts_of_function(value)
            case CellType():
                return [] if value == CellType() else [value.cell_contents]
            case MethodType() | staticmethod() | classmethod():
                return value.__func__, getattr(value, "__self__", None)
            case property():
                return [value.fget]
            case ModuleType():
                if not is_library(value.__name__):
                    self._own_modules.append(value)
                return [value.__name__]
            case type():
                return _parts_of_class(value)
            case PreTrainedTokenizerBase():
                return json.dumps(value.get_vocab(), sort_keys=True), value.special_tokens_map
            case Patch():
                return value.name, value._config, value._attributes, value._steps, value._kernels
        return _parts_of_instance(value)

    def _parts_of_function(self, function: FunctionType) -> Iterable[object]:
        code = function.__code__
        parts = [code, function.__defaults__, function.__kwdefaults__, function.__closure__]
        if is_library(function.__globals__.get("__name__", "")):
            return parts
        self.names.update(name for inner in _codes_in(code) for name in inner.co_names)
        return [*parts, vars(function), globals_of(function)]


def globals_of(function: FunctionType) -> dict[str, object]:
    """The globals that it reads. `at.layer` does not read a notebook's variable `layer`."""
    steps = chain.from_iterable(map(dis.get_instructions, _codes_in(function.__code__)))
    names = [step.argval for step in steps if step.opname in ("LOAD_GLOBAL", "LOAD_NAME")]
    return _picked(function.__globals__, names)


def _codes_in(code: CodeType) -> Iterator[CodeType]:
    """`code`, and that of the functions inside it."""
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _codes_in(constant)


def _parts_of_class(kind: type) -> list[object]:
    if is_library(kind.__module__):
        return [kind.__module__, kind.__qualname__]
    # Python adds entries of its own, such as line numbers, under names like those of `__call__`.
    members = {
        name: member
        for name, member in vars(kind).items()
        if isinstance(member, FunctionType) or not name.startswith(("__", "_abc_"))
    }
    return [kind.__bases__, members]


def _parts_of_subclass(container: object) -> list[object]:
    """What a container such as a named tuple has beside its items."""
    return [type(container), getattr(container, "__dict__", None)]


def _parts_of_instance(value: object) -> list[object]:
    kind = type(value)
    if is_dataclass(value) and kind.__module__.startswith("kit."):
        members = [getattr(value, field.name) for field in fields(value)]
        return [kind, *(member for member in members if not isinstance(member, TALLIES))]
    try:
        # A cached function or a Triton kernel also holds what it has computed or compiled.
        inner = getattr(value, "fn" if is_kernel(value) else "__wrapped__", None)
        if isinstance(inner, FunctionType) or is_kernel(inner):
            return [kind, inner]
        # Of anything else, what pickle would save.
        reduce = copyreg.dispatch_table.get(kind)
        reduced = reduce(value) if reduce else value.__reduce_ex__(4)
    except Exception:  # such as for an open file or a lock
        return [kind]
    return [kind, *(list(part) if isinstance(part, Iterator) else part for part in reduced)]


def is_library(module_name: str) -> bool:
    """Whether a module is the kit's or an installed one, and no notebook or file of the user's."""
    package = module_name.partition(".")[0]
    if package == "kit" or package in sys.stdlib_module_names:
        return True
    path = getattr(sys.modules.get(package), "__file__", None) or ""
    is_installed = path.startswith(sysconfig.get_path("purelib")) or "-packages" in path
    return is_installed and package != "__main__"


def _settings(module: nn.Module) -> dict[str, object]:
    attributes = _without(vars(module), NOT_SETTINGS)
    public = [name for name in sorted(attributes) if not name.startswith("_")]
    plain = [name for name in public if isinstance(attributes[name], (*PLAIN, Tensor))]
    return _picked(attributes, [*plain, *ADAPTER_SETTINGS])


def _picked(values: Mapping[str, object], names: Iterable[str]) -> dict[str, object]:
    return {name: values[name] for name in names if name in values}


def _without(values: Mapping[str, object], names: Iterable[str]) -> dict[str, object]:
    return _picked(values, sorted(values.keys() - set(names)))


def _tensor_digest(tensor: Tensor) -> str:
    """Of every byte. hashlib lets other threads run, so a large tensor is read on all cores."""
    description = f"{tensor.dtype} {list(tensor.shape)}"
    if tensor.is_meta or not tensor.numel():
        return _hashed(description)
    dense = tensor.data.to_dense().contiguous()
    # `flatten` would keep the stride of a single element, which a view as bytes refuses.
    data = dense.as_strided([dense.numel()], [1]).view(torch.uint8)
    if len(data) <= BYTES_AT_ONCE:
        return _hashed(description + _bytes_digest(data))
    with ThreadPoolExecutor(torch.get_num_threads()) as pool:
        return _hashed(description + "".join(pool.map(_bytes_digest, data.split(BYTES_AT_ONCE))))


def _bytes_digest(data: Tensor) -> str:
    return hashlib.sha256(data.cpu().numpy().data).hexdigest()


def _hashed(text: str) -> str:
    return hashlib.sha256(text.encode(errors="surrogatepass")).hexdigest()
