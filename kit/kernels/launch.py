"""Launching a Triton kernel, with the settings and the edits that the workbench may give it."""

import importlib.util
import os
import shutil
import sysconfig
from collections import Counter
from collections.abc import Hashable, Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field, replace
from functools import cache, partial
from pathlib import Path
from types import ModuleType
from typing import TYPE_CHECKING, Any, TypedDict, Unpack

import torch
from torch import Tensor

from kit.errors import KitError, warn_user
from kit.kernels.tile_sizes import Tiles, look_up_tiles

if TYPE_CHECKING:
    from triton import JITFunction

HAS_TRITON = importlib.util.find_spec("triton") is not None
NO_C_COMPILER = (
    "Triton needs a C compiler (gcc, clang or the one named in CC) and Python's headers on this "
    "machine"
)

# A custom op takes only tensors and numbers, so any other value reaches it as an index into this
# list. Entries stay, since a compiled graph may hold an index for as long as it likes.
HANDLES: list[Any] = [None]
# The variants of kernels that did not fit their GPU with the table's stages, and how many do fit.
_STAGES_THAT_FIT: dict[tuple[Hashable, ...], int] = {}


def new_handle(value: "Edits | JITFunction") -> int:
    HANDLES.append(value)
    # Another thread may have appended since, so the last entry need not be this one.
    return next(handle for handle in reversed(range(len(HANDLES))) if HANDLES[handle] is value)


@dataclass(frozen=True, eq=False)
class Edits:
    """A user's versions of the kit's Triton functions.

    Attributes:
        functions: The functions as the user wrote them, by name.
        kernels: Each kernel that they reach, rebuilt around them, by the name of its launch.
        tiles: Tiles to use in place of the table's.
        decodes: Whether the decode kernel has every edit that prefill has. If not, prefill
            serves decode steps too.
        differentiable: Whether the backward kernels can be trusted to match the forward one.
        handle: The index of these edits in `HANDLES`.
    """

    functions: Mapping[str, "JITFunction"] = field(default_factory=dict)
    kernels: Mapping[str, "JITFunction"] = field(default_factory=dict)
    tiles: Tiles | None = None
    decodes: bool = True
    differentiable: bool = True
    handle: int = field(init=False)

    def __post_init__(self) -> None:
        object.__setattr__(self, "handle", new_handle(self))


NO_EDITS = Edits()


@dataclass(frozen=True)
class Settings:
    tiles: Tiles | None = None  # in place of the table's
    tiles_for: str | None = None  # the one kernel that gets `tiles`, if not all do
    target: str | None = None  # the GPU to choose tiles for, in place of the tensors' own
    edits: Edits = NO_EDITS
    counters: tuple[Counter[str], ...] = ()  # see `count_launches`
    edited: set[str] | None = None  # see `noting_edits`


class _Changes(TypedDict, total=False):
    tiles: Tiles | None
    tiles_for: str | None
    target: str | None
    edits: Edits
    counters: tuple[Counter[str], ...]
    edited: set[str] | None


DEFAULT_SETTINGS = Settings()
SETTINGS = ContextVar("kit_launch_settings", default=DEFAULT_SETTINGS)


@contextmanager
def launch_settings(**changes: Unpack[_Changes]) -> Iterator[None]:
    """Change fields of `Settings` for this thread, inside the block."""
    token = SETTINGS.set(replace(SETTINGS.get(), **changes))
    try:
        yield
    finally:
        SETTINGS.reset(token)


@contextmanager
def count_launches(counter: Counter[str] | None = None) -> Iterator[Counter[str]]:
    """Count what runs inside the block: Triton kernels by name, and PyTorch calls as "torch ...".

    Blocks may be nested, and a launch then counts in each of them.

    Args:
        counter: A `Counter` to add to. By default the block gets a new one.

    Example:
        >>> q, k, v = torch.randn(3, 1, 2, 8, 16)
        >>> with kit.kernels.count_launches() as launches:
        ...     out = kit.kernels.attention(q, k, v)
        >>> launches
        Counter({'torch attention': 1})
    """
    if counter is None:
        counter = Counter()
    with launch_settings(counters=(*SETTINGS.get().counters, counter)):
        yield counter


@contextmanager
def noting_edits() -> Iterator[set[str]]:
    """Collect the names of the edited functions behind whatever is launched inside the block."""
    names: set[str] = set()
    with launch_settings(edited=names):
        yield names


def tally(name: str) -> None:
    """Count one launch in each open `count_launches` block."""
    if not torch.compiler.is_compiling():
        for counter in SETTINGS.get().counters:
            counter[name] += 1


@torch.compiler.assume_constant_result
def capability(device: torch.device) -> int:
    """90 for sm_90."""
    return _capability(device)


@cache
def _capability(device: torch.device) -> int:
    major, minor = torch.cuda.get_device_capability(device)
    return 10 * major + minor


@cache
def multiprocessors(device: torch.device) -> int:
    return torch.cuda.get_device_properties(device).multi_processor_count


def target_of(x: Tensor) -> str | None:
    """The GPU that a launch on `x` is meant for, or None for the interpreter."""
    target = SETTINGS.get().target
    if target is None and x.is_cuda:
        return f"sm_{capability(x.device)}"
    return target


def choose_tiles(kernel: str, q: Tensor, v: Tensor) -> Tiles:
    settings = SETTINGS.get()
    if settings.tiles is not None and settings.tiles_for in (None, kernel):
        return settings.tiles
    head_dim = max(q.shape[3], v.shape[3])
    return look_up_tiles(kernel, target_of(q), head_dim, q.itemsize)


def triton_internals() -> ModuleType:
    """The module of that name. It imports Triton, so it is loaded only when it is needed."""
    if not HAS_TRITON:
        raise KitError("This needs triton, which is not installed (it exists for Linux only).")
    return importlib.import_module("kit.kernels.triton_internals")


def launch(
    kernel: "JITFunction", grid: tuple[int, ...], first: Tensor, /, *args: object, **kwargs: object
) -> None:
    """Run `kernel` or its edit: compiled if its `first` argument is on a GPU, else interpreted."""
    settings = SETTINGS.get()
    name = kernel.__name__.removesuffix("_kernel")
    if name in settings.edits.kernels:
        kernel = settings.edits.kernels[name]
        name = f"edited {name}"
        if settings.edited is not None:
            settings.edited.update(settings.edits.functions)
    with torch.cuda.device(first.device) if first.is_cuda else triton_internals().interpreting():
        run = partial(kernel[grid], first, *args, **kwargs, enable_fp_fusion=True)
        stages = kwargs.get("num_stages")
        # Tiles that were asked for run as they are, or a sweep would time others in their name.
        if isinstance(stages, int) and settings.tiles is None:
            _run_with_stages_that_fit(run, stages, _variant(kernel, first, kwargs), name)
        else:
            run()
    tally(name)


def _variant(
    kernel: "JITFunction", first: Tensor, kwargs: Mapping[str, object]
) -> tuple[Hashable, ...]:
    """What decides how much shared memory a launch needs, apart from its stages."""
    score_mod = getattr(kwargs.get("SCORE_MOD"), "fn", None)
    sizes = map(kwargs.get, ("BLOCK_Q", "BLOCK_K", "BLOCK_D", "BLOCK_V"))
    return kernel.fn, score_mod, first.device, first.dtype, *sizes


def _run_with_stages_that_fit(
    run: partial[object], stages: int, variant: tuple[Hashable, ...], name: str
) -> None:
    """Each stage buffers all that the loop loads, and a score_mod's table adds a tile to that."""
    stages = _STAGES_THAT_FIT.get(variant, stages)
    while True:
        try:
            run(num_stages=stages)
            return
        except triton_internals().OutOfResources as error:  # it is raised before anything runs
            if stages == 1:
                raise KitError(
                    f"The {name} kernel does not fit this GPU even with one stage: it needs "
                    f"{error.required:,} of {error.name}, and the limit is {error.limit:,}. Read "
                    "fewer tables in the score_mod, or pass smaller tiles to attention_with."
                ) from error
        stages -= 1
        _STAGES_THAT_FIT[variant] = stages


@torch.compiler.assume_constant_result
def lacks_c_compiler(warn: bool = False) -> bool:
    """Whether Triton cannot build the small C extension of its first launch on a GPU.

    With `warn`, a lack is reported once.
    """
    return _lacks_c_compiler(os.environ.get("CC"), os.environ.get("PATH"), warn)


@cache
def _lacks_c_compiler(chosen: str | None, path: str | None, warn: bool) -> bool:
    compilers = [chosen] if chosen else ["gcc", "clang"]
    has_compiler = any(shutil.which(name, path=path) for name in compilers)
    has_headers = Path(sysconfig.get_config_h_filename()).exists()
    if has_compiler and has_headers:
        return False
    if warn:
        warn_user(f'backend="auto" uses PyTorch, because {NO_C_COMPILER}.')
    return True
