"""Triton functions and their launches as values, and compiling one for a GPU that is not there."""

import re
import subprocess
import tempfile
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from functools import cached_property, partial
from types import FunctionType
from typing import NamedTuple, TypeAlias
from unittest.mock import patch

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource, CompiledKernel, make_backend
from triton.compiler.errors import CompileTimeAssertionFailure
from triton.runtime import _allocation, driver
from triton.runtime.errors import PTXASError
from triton.runtime.interpreter import InterpretedFunction
from triton.runtime.jit import JITFunction, create_function_from_signature

from kit.errors import KitError
from kit.kernels.observer import Launch, NotInterpreted

# What `@triton.jit` makes. It is the second under TRITON_INTERPRET.
Jitted: TypeAlias = JITFunction | InterpretedFunction
Grid = Sequence[int] | Callable[[dict[str, object]], Sequence[int]]
ArgumentType: TypeAlias = "str | tuple[ArgumentType, ...]"  # such as "*bf16" or "constexpr"

# Launches are rerouted for the whole process, and the interpreter runs one kernel at a time.
LOCK = threading.RLock()


class Bound(NamedTuple):
    """A launch's arguments by name, the type and the alignment of each, and its other keywords."""

    arguments: dict[str, object]
    specialization: list[tuple[ArgumentType, object]]
    options: dict[str, object]


def bind(launch: Launch, target: str) -> Bound:
    """The arguments as the compiler sees them. An integer that is 1, for one, is a constant."""
    kernel = compilable(launch.kernel)
    binders = vars(kernel).setdefault("_kit_binders", {})
    if target not in binders:
        backend = make_backend(_gpu_named(target))
        binders[target] = create_function_from_signature(kernel.signature, kernel.params, backend)
    kwargs = {"enable_fp_fusion": True} | launch.kwargs  # the default, which Triton 3.9 warns about
    return Bound(*binders[target](*launch.args, **kwargs))


def variant_of(launch: Launch, target: str) -> tuple[FunctionType, str]:
    """It is the same for launches that compile to the same kernel."""
    _, specialization, options = bind(launch, target)
    return launch.kernel.fn, repr((specialization, options))


def compile_launch(launch: Launch, target: str) -> CompiledKernel:
    """Compile for "sm_90", "gfx942" or the like, with the types and alignment of the launch."""
    kernel = launch.kernel
    if not isinstance(kernel, JITFunction):
        raise KitError(
            "TRITON_INTERPRET turns the compiler off. The kit does not need it: unset it and "
            "restart."
        )
    gpu = _gpu_named(target)
    bound = bind(launch, target)
    kwargs = launch.kwargs | bound.options
    options, signature, constants, hints = kernel._pack_args(make_backend(gpu), kwargs, *bound)
    source = ASTSource(kernel, signature, constants, hints)
    # Triton's cache ignores file names, so its table of lines could point into a cell that an
    # earlier process ran.
    files = [function.fn.__code__.co_filename for function in functions_of(launch)]
    source.hash = partial(str, [source.hash(), *files])
    with posing_as(target):
        return triton.compile(source, target=gpu, options=vars(options))


@contextmanager
def posing_as(target: str) -> Iterator[None]:
    """With no GPU, code inside the block that asks Triton which one it is on is told `target`."""
    posing = patch.object(driver, "_active", _NoDriver(target))
    with LOCK, nullcontext() if torch.cuda.is_available() else posing:
        yield


class _NoDriver:
    def __init__(self, target: str) -> None:
        self.get_current_target = partial(_gpu_named, target)

    def __getattr__(self, name: str) -> object:
        if name.startswith("_"):
            raise AttributeError(name)
        raise NotInterpreted(f"a launcher that asks the GPU's driver for {name}")


def _gpu_named(target: str) -> GPUTarget:
    if target.startswith("sm_"):
        return GPUTarget("cuda", int(target.removeprefix("sm_")), 32)
    warp_size = 64 if target.startswith("gfx9") else 32
    return GPUTarget("hip", target, warp_size)


class Unloaded:
    """What a launch or a `warmup` returns with no GPU. It compiles when it is first looked at."""

    def __init__(self, launch: Launch, target: str) -> None:
        self._launch = launch
        self._target = target

    @cached_property
    def _compiled(self) -> CompiledKernel:
        return compile_launch(self._launch, self._target)

    def __getattr__(self, name: str) -> object:
        if name.startswith("_"):  # a notebook looks for such methods to show a value
            raise AttributeError(name)
        return getattr(self._compiled, name)

    def __getitem__(self, grid: Grid) -> Callable[..., object]:
        """It takes every argument by position, and keeps the options that it was compiled with."""
        return partial(self._launch.kernel[grid], **bind(self._launch, self._target).options)

    def _init_handles(self) -> None:
        """On a GPU this loads the kernel, and launchers call it before they read `n_regs`."""

    @property
    def n_regs(self) -> int:
        return self._usage("REG")

    @property
    def n_spills(self) -> int:
        return self._usage("STACK") // 4

    def _usage(self, resource: str) -> int:
        cuobjdump, _ = disassemblers()
        with tempfile.NamedTemporaryFile(suffix=".cubin") as cubin:
            cubin.write(self._compiled.asm["cubin"])
            cubin.flush()
            usage = subprocess.check_output([cuobjdump, "-res-usage", cubin.name], text=True)
        return int(re.findall(rf"{resource}:(\d+)", usage)[0])


def rules_out_config(error: BaseException | None) -> bool:
    """Whether the autotuner passes over a config that raises this as it compiles."""
    return isinstance(error, CompileTimeAssertionFailure | PTXASError)


def lacks_allocator(compiled: CompiledKernel) -> bool:
    """Whether the kernel needs scratch memory, and `triton.set_allocator` has not been called."""
    needs_one = getattr(compiled.metadata, "global_scratch_size", 0) > 0
    return needs_one and isinstance(_allocation._allocator.get(), _allocation.NullAllocator)


def compiler_is_off() -> bool:
    return triton.knobs.runtime.interpret


def disassemblers() -> tuple[str, str]:
    """The paths of cuobjdump and nvdisasm, which come with Triton."""
    return triton.knobs.nvidia.cuobjdump.path, triton.knobs.nvidia.nvdisasm.path


def is_jitted(value: object) -> bool:
    return isinstance(value, Jitted)


def compilable(function: Jitted) -> JITFunction:
    """`function`, or what `@triton.jit` would have made of it without TRITON_INTERPRET."""
    if isinstance(function, JITFunction):
        return function
    if "_kit_compilable" not in vars(function):
        function._kit_compilable = JITFunction(function.fn, **function.kwargs)
    return function._kit_compilable


def functions_of(launch: Launch) -> list[Jitted]:
    """The kernel of `launch`, the Triton functions among its arguments, and all that these call."""
    given = (launch.kernel, *launch.args, *launch.kwargs.values())
    found: list[Jitted] = list(filter(is_jitted, given))
    for function in found:  # the list grows as it is read
        for name in function.fn.__code__.co_names:
            value = function.fn.__globals__.get(name)
            if is_jitted(value) and not any(value is known for known in found):
                found.append(value)
    return found


def with_globals(function: Jitted, changes: dict[str, Jitted]) -> Jitted:
    """A copy of a `@triton.jit` function that sees its globals as they are now, with `changes`."""
    plain = function.fn
    namespace = plain.__globals__ | changes
    twin = FunctionType(plain.__code__, namespace, None, plain.__defaults__, plain.__closure__)
    twin.__annotations__ = plain.__annotations__
    return triton.jit(twin, do_not_specialize=getattr(function, "do_not_specialize", None))
