"""Launching a Triton kernel, under the settings that the workbench and tests may change."""

import importlib.util
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, replace
from functools import cache
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from kit.errors import KitError
from kit.kernels.edits import NO_EDITS, Edits, arguments_for
from kit.kernels.tile_sizes import Tiles, look_up_tiles

HAS_TRITON = importlib.util.find_spec("triton") is not None


@dataclass(frozen=True)
class Settings:
    tiles: Tiles | None = None  # in place of the table's
    tiles_for: str | None = None  # the one kernel that gets `tiles`, if not all do
    target: str | None = None  # the GPU to choose tiles for, in place of the tensors' own
    edits: Edits = NO_EDITS
    counters: tuple[Counter[str], ...] = ()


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


def tally(name: str) -> None:
    if not torch.compiler.is_compiling():
        for counter in SETTINGS.get().counters:
            counter[name] += 1


@cache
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


def launch(kernel: Any, grid: tuple[int, ...], *args: Any, **kwargs: Any) -> None:
    """Run `kernel`: compiled if its first argument is on a GPU, and interpreted if not."""
    name = kernel.__name__.removesuffix("_kernel")
    edits = SETTINGS.get().edits
    if name in edits.kernels:
        kernel, kwargs, name = edits.kernels[name], arguments_for(edits, name, kwargs), f"edited {name}"
    with torch.cuda.device(args[0].device) if args[0].is_cuda else triton_internals().interpreting():
        kernel[grid](*args, **kwargs, enable_fp_fusion=True)
    tally(name)
