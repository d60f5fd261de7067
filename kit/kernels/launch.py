"""Launching a Triton kernel, with the settings and the edited kernels that the workbench may give it."""

import importlib.util
import os
import shutil
import sysconfig
from collections import Counter
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field, replace
from functools import cache
from pathlib import Path
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from kit.errors import KitError, warn_user
from kit.kernels.tile_sizes import Tiles, look_up_tiles

NO_C_COMPILER = "Triton needs a C compiler (gcc, clang or the one named in CC) and Python's headers on this machine"
V_HEAD_SIZE = "a V head size of its own"
# An edited kernel may leave out these parameters. Each maps to the option that it cannot then serve, if any.
OPTIONAL_PARAMETERS = {
    "softcap": "softcap",
    "sinks": "sinks",
    "extra": "extra",
    "lse": "return_lse",
    "d_lse": "return_lse",
    "SCORE_MOD": "score_mod",
    "SCORE_MOD_GRAD": "score_mod_grad",
    "V_DIM": V_HEAD_SIZE,
    "BLOCK_V": None,
    "out": None,
    "out_strides": None,
}


# What a custom op gets by its index here. Entries stay, since a compiled graph may hold one for as long as it likes.
HANDLES: list[Any] = [None]
HAS_TRITON = importlib.util.find_spec("triton") is not None


def new_handle(value: object) -> int:
    HANDLES.append(value)
    return next(handle for handle in reversed(range(len(HANDLES))) if HANDLES[handle] is value)


class LacksOption(KitError):
    """An edited function was asked for an option that it has no parameter for."""

    def __init__(self, message: str, option: str = "") -> None:
        super().__init__(message)
        self.option = option


@dataclass(frozen=True, eq=False)
class Edits:
    functions: Mapping[str, Any] = field(default_factory=dict)  # as the user wrote them, by name
    kernels: Mapping[str, Any] = field(
        default_factory=dict
    )  # those that they reach, by the name of the launch
    tiles: Tiles | None = None
    decodes: bool = True  # whether the decode kernel has every edit that prefill has; if not, prefill serves for it
    differentiable: bool = (
        True  # whether the backward kernels can be trusted to match the forward one
    )
    handle: int = field(init=False)

    def __post_init__(self) -> None:
        object.__setattr__(self, "handle", new_handle(self))


NO_EDITS = Edits()


def arguments_for(edits: Edits, name: str, arguments: dict[str, object]) -> dict[str, object]:
    """`arguments`, less the optional ones that the edited kernel `name` lacks and this call does not need."""
    needed = {parameter for parameter, value in arguments.items() if value is not None}
    if arguments.get("V_DIM") == arguments["HEAD_DIM"]:
        needed.remove("V_DIM")
    takes = edits.kernels[name].arg_names
    lacking = [
        parameter
        for parameter in OPTIONAL_PARAMETERS
        if parameter in arguments and parameter not in takes
    ]
    _refuse(name, [parameter for parameter in lacking if parameter in needed])
    if name in ("prefill", "decode") and (inner_loop := edits.functions.get("attend_tile")):
        # With no score_mod, `extra` may be meant for the kernel alone.
        passed_on = needed & ({"softcap", "extra"} if "SCORE_MOD" in needed else {"softcap"})
        _refuse("attend_tile", sorted(passed_on - set(inner_loop.arg_names)))
    return {parameter: value for parameter, value in arguments.items() if parameter not in lacking}


def _refuse(function: str, parameters: list[str]) -> None:
    for parameter in parameters:
        if option := OPTIONAL_PARAMETERS[parameter]:
            raise LacksOption(
                f"The edited {function} has no {parameter} parameter, so it cannot run with {option}. "
                f'Make the same change in a new cell from workbench.edit("{function}"), which has it.',
                option,
            )


@dataclass(frozen=True)
class Settings:
    tiles: Tiles | None = None  # in place of the table's
    tiles_for: str | None = None  # the one kernel that gets `tiles`, if not all do
    target: str | None = None  # the GPU to choose tiles for, in place of the tensors' own
    edits: Edits = NO_EDITS
    counters: tuple[Counter[str], ...] = ()
    edited: set[str] | None = None  # see `noting_edits`


SETTINGS: ContextVar[Settings] = ContextVar("kit_launch_settings", default=Settings())  # noqa: B039 (frozen)


@contextmanager
def launch_settings(**changes: Any) -> Iterator[None]:
    """Change fields of `Settings` for this thread, inside the block."""
    token = SETTINGS.set(replace(SETTINGS.get(), **changes))
    try:
        yield
    finally:
        SETTINGS.reset(token)


@contextmanager
def count_launches(counter: Counter[str] | None = None) -> Iterator[Counter[str]]:
    """Count what runs inside the block: Triton kernels by name, and PyTorch calls as "torch ..."."""
    counter = Counter() if counter is None else counter
    with launch_settings(counters=(*SETTINGS.get().counters, counter)):
        yield counter


@contextmanager
def noting_edits() -> Iterator[set[str]]:
    """Collect the names of the edited functions behind whatever is launched inside the block."""
    with launch_settings(edited=(names := set[str]())):
        yield names


def tally(name: str) -> None:
    if not torch.compiler.is_compiling():
        for counter in SETTINGS.get().counters:
            counter[name] += 1


@torch.compiler.assume_constant_result
def capability(device: torch.device) -> int:
    """90 for sm_90."""
    major, minor = torch.cuda.get_device_capability(device)
    return 10 * major + minor


@cache
def multiprocessors(device: torch.device) -> int:
    return torch.cuda.get_device_properties(device).multi_processor_count


def target_of(x: Tensor) -> str | None:
    """The GPU that a launch on `x` is meant for, or None for the interpreter."""
    if (target := SETTINGS.get().target) is not None or not x.is_cuda:
        return target
    return f"sm_{capability(x.device)}"


def choose_tiles(kernel: str, q: Tensor, v: Tensor) -> Tiles:
    settings = SETTINGS.get()
    if settings.tiles is not None and settings.tiles_for in (None, kernel):
        return settings.tiles
    return look_up_tiles(kernel, target_of(q), max(q.shape[3], v.shape[3]), q.itemsize)


def triton_internals() -> ModuleType:
    if not HAS_TRITON:
        raise KitError("This needs triton, which is not installed (it exists for Linux only).")
    return importlib.import_module("kit.kernels.triton_internals")


def launch(kernel: Any, grid: tuple[int, ...], *args: Any, **kwargs: object) -> None:
    """Run `kernel`: compiled if its first argument is on a GPU, and interpreted if not."""
    name = kernel.__name__.removesuffix("_kernel")
    edits = SETTINGS.get().edits
    if name in edits.kernels:
        kernel, kwargs, name = (
            edits.kernels[name],
            arguments_for(edits, name, kwargs),
            f"edited {name}",
        )
        if (edited := SETTINGS.get().edited) is not None:
            edited.update(edits.functions)
    with (
        torch.cuda.device(args[0].device) if args[0].is_cuda else triton_internals().interpreting()
    ):
        kernel[grid](*args, **kwargs, enable_fp_fusion=True)
    tally(name)


@torch.compiler.assume_constant_result
def lacks_c_compiler(warn: bool = False) -> bool:
    """Triton builds a small C extension at its first launch on a GPU. With `warn`, a lack is reported once."""
    return _lacks_c_compiler(os.environ.get("CC"), os.environ.get("PATH"), warn)


@cache
def _lacks_c_compiler(chosen: str | None, path: str | None, warn: bool) -> bool:
    found = any(
        shutil.which(name, path=path) for name in ([chosen] if chosen else ["gcc", "clang"])
    )
    lacks = not (found and Path(sysconfig.get_config_h_filename()).exists())
    if lacks and warn:
        warn_user(f'backend="auto" uses PyTorch, because {NO_C_COMPILER}.')
    return lacks
