"""Routing launches to the interpreter or to a list, and running a grid on the CPU.

TRITON_INTERPRET has to be set before triton is imported, which transformers does first, and it
would turn the compiler off for the whole process. So launches are rerouted inside a block instead.
"""

import copy
import itertools
import operator
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import replace
from unittest.mock import patch

import numpy as np
import torch
import triton
import triton.language as tl
from torch.utils._pytree import tree_leaves
from triton.compiler import CompiledKernel
from triton.runtime import Autotuner
from triton.runtime.interpreter import InterpretedFunction, TensorHandle
from triton.runtime.jit import JITFunction
from triton.tools.tensor_descriptor import TensorDescriptor

from kit.errors import KitError
from kit.kernels.observer import Launch, NotInterpreted, Observer, Program
from kit.kernels.triton_internals import language
from kit.kernels.triton_internals.compiler import (
    LOCK,
    ArgumentType,
    Grid,
    Jitted,
    Unloaded,
    bind,
    compilable,
    compiler_is_off,
    posing_as,
)
from kit.kernels.triton_internals.language import BUILDER, SEMANTIC, StaticAssertion
from kit.kernels.triton_internals.memory import Memory

Run = Callable[..., "CompiledKernel | Unloaded | None"]

_COMPILED_RUN = JITFunction.run
_INTERPRETED_RUN = InterpretedFunction.run
_TUNED_RUN = Autotuner.run
_OBSERVERS: list[Observer] = []


@contextmanager
def interpreting() -> Iterator[None]:
    """Inside the block, any `@triton.jit` kernel that is launched on CPU tensors is interpreted."""
    with LOCK:
        rerouted = JITFunction.run is not _COMPILED_RUN  # by an outer block, which may be recording
        with nullcontext() if rerouted else _launching_through(_interpret, _run_tuned):
            yield


def running() -> AbstractContextManager[None]:
    """Inside the block, launches run, even if a block around it is only `recording` them."""
    return _launching_through(_interpret, _run_tuned)


@contextmanager
def observing(observer: Observer) -> Iterator[None]:
    """Tell `observer` of all that is interpreted inside the block."""
    with posing_as(observer.target):
        _OBSERVERS.append(observer)
        try:
            yield
        finally:
            _OBSERVERS.pop()


@contextmanager
def recording(target: str = "sm_90") -> Iterator[list[Launch]]:
    """Inside the block, launches are listed instead of run."""
    launches: list[Launch] = []

    def record(
        kernel: Jitted, *args: object, grid: Grid, warmup: bool, **kwargs: object
    ) -> Unloaded:
        launches.append(Launch(kernel, args, kwargs))
        return Unloaded(launches[-1], target)

    def record_each_config(tuner: Autotuner, *args: object, **kwargs: object) -> Unloaded:
        for config in _configs(tuner, args, kwargs):
            _TUNED_RUN(_limited_to(tuner, [config]), *args, **kwargs)
            launches[-1] = replace(launches[-1], config=_describe(config))
            tuner.best_config = config
        return Unloaded(launches[-1], target)

    with _launching_through(record, record_each_config):
        yield launches


@contextmanager
def _launching_through(run: Run, tune: Run) -> Iterator[None]:
    with (
        LOCK,
        patch.object(JITFunction, "run", run),
        patch.object(InterpretedFunction, "run", run),
        patch.object(Autotuner, "run", tune),  # which would time its configs on a GPU
    ):
        yield


def _observer() -> Observer:
    return _OBSERVERS[-1] if _OBSERVERS else Observer()


def _tensors_among(*arguments: object) -> list[torch.Tensor]:
    # A tensor descriptor and a reinterpreted tensor hold theirs as `base`.
    unwrapped = [getattr(x, "base", x) for x in tree_leaves(arguments)]
    return [x for x in unwrapped if isinstance(x, torch.Tensor)]


def _interpret(
    kernel: Jitted, *args: object, grid: Grid, warmup: bool, **kwargs: object
) -> CompiledKernel | Unloaded | None:
    tensors = _tensors_among(args, kwargs)
    if not all(x.is_cpu for x in tensors):
        run = _COMPILED_RUN if isinstance(kernel, JITFunction) else _INTERPRETED_RUN
        return run(kernel, *args, grid=grid, warmup=warmup, **kwargs)

    with LOCK:
        observer = _observer()
        launch = Launch(kernel, args, kwargs)
        for hook in kernel.pre_run_hooks:
            hook(*args, **kwargs)
        if not warmup:
            _run_grid(launch, grid, Memory(tensors), observer)
        return Unloaded(launch, observer.target)


def _run_grid(launch: Launch, grid: Grid, memory: Memory, observer: Observer) -> None:
    kernel = compilable(launch.kernel)
    if kernel.is_gluon():
        raise NotInterpreted("a Gluon kernel")
    given, specialization, options = bind(launch, observer.target)
    sizes = _three_sizes(grid(given) if callable(grid) else grid)
    observer.launches.append(launch)
    observer.launching(sizes)

    debug = bool(options.get("debug", kernel.debug)) or triton.knobs.runtime.debug
    # As on a GPU, masked lanes may overflow unseen.
    with BUILDER.running(sizes, memory, observer, debug), np.errstate(all="ignore"):
        arguments = {
            name: _argument(value, kind)
            for (name, value), (kind, _) in zip(given.items(), specialization, strict=True)
        }
        function = language.interpreted(launch.kernel)
        for z, y, x in itertools.product(*map(range, reversed(sizes))):
            BUILDER.set_grid_idx(x, y, z)
            observer.starting((x, y, z))
            function(**arguments)


def _three_sizes(grid: Sequence[int]) -> Program:
    if not 1 <= len(grid) <= 3:
        raise KitError(f"A grid has one to three sizes; got {grid}.")
    x, y, z, *_ = *map(operator.index, grid), 1, 1
    return x, y, z


def _argument(value: object, kind: ArgumentType) -> object:
    """A launch's argument as the kernel gets it."""
    if isinstance(kind, tuple) and isinstance(value, tuple):
        return language.same_kind_of_tuple(value, map(_argument, value, kind))
    if kind == "constexpr":
        return language.plain(value)
    if isinstance(value, TensorDescriptor):
        return _descriptor(value)
    dtype = tl.str_to_ty(kind, None)
    if not dtype.is_ptr():
        return SEMANTIC.scalar_constant(value, dtype)
    address = value.data_ptr() if hasattr(value, "data_ptr") else value
    return tl.tensor(TensorHandle(np.array([address], np.uint64), dtype), dtype)


def _descriptor(given: TensorDescriptor) -> tl.tensor_descriptor:
    base = _argument(given.base, triton.runtime.jit.mangle_type(given.base))
    layout = given.shape, given.strides, given.block_shape
    descriptor = SEMANTIC.make_tensor_descriptor(base, *layout, given.padding)
    descriptor.handle.round_f32_to_tf32 = getattr(given, "round_f32_to_tf32", False)
    return descriptor


def _run_tuned(tuner: Autotuner, *args: object, **kwargs: object) -> Unloaded | None:
    """Run the config that the observer chooses, or the next that passes its `tl.static_assert`."""
    if not all(x.is_cpu for x in _tensors_among(args, kwargs)) and not compiler_is_off():
        return _TUNED_RUN(tuner, *args, **kwargs)
    observer = _observer()
    configs = _configs(tuner, args, kwargs)
    tuning = observer.tuning([_describe(config) for config in configs])
    while True:
        tuning.chosen = tuning.left[min(observer.choice, len(tuning.left) - 1)]
        tuner.best_config = configs[tuning.chosen]
        tried = tuning.left if observer.tunes else [tuning.chosen]
        twin = _limited_to(tuner, [configs[index] for index in tried])
        twin.cache = observer.tuned_keys.setdefault(id(tuner), {})
        earlier = len(observer.launches)
        try:
            return _TUNED_RUN(twin, *args, **kwargs)
        except StaticAssertion:
            if len(tuning.left) == 1:
                raise
            tuning.left.remove(tuning.chosen)
            del observer.launches[earlier:]
        finally:
            tuning.launch = next(iter(observer.launches[earlier:]), None)


def _configs(
    tuner: Autotuner, args: tuple[object, ...], kwargs: dict[str, object]
) -> list[triton.Config]:
    """Those that a GPU would time for these arguments."""
    if len(tuner.configs) == 1:
        return tuner.configs
    tuner.nargs = dict(zip(tuner.arg_names, args, strict=False))
    try:
        return list(tuner.prune_configs(kwargs))
    finally:
        tuner.nargs = None


def _limited_to(tuner: Autotuner, configs: list[triton.Config]) -> Autotuner:
    """A copy that has only `configs`. If they are several it runs each once, and the first wins."""
    twin = copy.copy(tuner)
    twin.configs = configs
    twin.early_config_prune = twin.perf_model = None
    twin.cache_results = False
    twin.do_bench = _run_once
    return twin


def _run_once(run: Callable[[], None], quantiles: Sequence[float]) -> list[float]:
    run()
    return [0.0] * len(quantiles)


def _describe(config: triton.Config) -> str:
    settings = config.kwargs | {"num_warps": config.num_warps, "num_stages": config.num_stages}
    return ", ".join(f"{name}={value}" for name, value in settings.items())
