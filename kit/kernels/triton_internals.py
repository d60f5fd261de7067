"""All of the kit's use of Triton's internals: interpreting on demand, and compiling without a GPU.

TRITON_INTERPRET has to be set before triton is imported, which transformers does first, and it would turn
the compiler off for the whole process. So the interpreter is switched in around each launch instead.
"""

import ast
import copy
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from dataclasses import dataclass, field, replace
from functools import partial
from types import FunctionType, SimpleNamespace
from typing import Any
from unittest.mock import patch

import numpy as np
import torch
import triton
import triton.language as tl
from torch.utils._pytree import tree_leaves, tree_map
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource, make_backend
from triton.runtime import Autotuner, interpreter
from triton.runtime import OutOfResources as OutOfResources
from triton.runtime.jit import JITFunction, create_function_from_signature

from kit.errors import KitError

# The interpreter keeps its state in globals, and rewrites `triton.language` while it runs.
_LOCK = threading.RLock()
_BUILDER = interpreter.interpreter_builder
_COMPILED_RUN, _INTERPRETED_RUN = JITFunction.run, interpreter.InterpretedFunction.run
_TUNED_RUN = Autotuner.run


@dataclass(frozen=True)
class Launch:
    """One call of `kernel[grid](*args, **kwargs)`."""

    kernel: Any
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    config: str = ""  # of an autotuned kernel


@dataclass
class Coverage:
    """The Python functions behind the Triton functions that were interpreted, and the branches that ran.

    A branch is the file and line of its first statement. An autotuned kernel runs its config number `choice`, or its
    last, and adds to `tuned` that config's description and the number of configs that it has.
    """

    functions: set[Any] = field(default_factory=set)
    lines: set[tuple[str, int]] = field(default_factory=set)
    choice: int = 0
    tuned: dict[str, int] = field(default_factory=dict)


_COVERAGES: list[Coverage] = []


@contextmanager
def covering() -> Iterator[Coverage]:
    """Note what the interpreter runs inside the block."""
    with _LOCK:
        _COVERAGES.append(coverage := Coverage())
        try:
            yield coverage
        finally:
            _COVERAGES.pop()


@contextmanager
def _launching_through(run: Callable[..., Any], tune: Callable[..., object]) -> Iterator[None]:
    with (
        _LOCK,
        patch.object(JITFunction, "run", run),
        patch.object(
            interpreter.InterpretedFunction, "run", run
        ),  # the class under TRITON_INTERPRET
        patch.object(Autotuner, "run", tune),  # which would time its configs on a GPU
    ):
        yield


@contextmanager
def interpreting() -> Iterator[None]:
    """Inside the block, any `@triton.jit` kernel that is launched on CPU tensors is interpreted."""
    with _LOCK:
        rerouted = JITFunction.run is not _COMPILED_RUN  # by an outer block, which may be recording
        with nullcontext() if rerouted else _launching_through(_interpret, _run_one_config):
            yield


@contextmanager
def recording() -> Iterator[list[Launch]]:
    """Inside the block, launches are listed instead of run."""
    launches: list[Launch] = []

    def record(kernel: Any, *args: object, grid: object, warmup: bool, **kwargs: object) -> None:
        launches.append(Launch(kernel, args, kwargs))

    def record_each_config(tuner: Any, *args: object, **kwargs: object) -> None:
        for config in _configs(tuner, args, kwargs):
            _run_config(tuner, config, *args, **kwargs)
            launches[-1] = replace(launches[-1], config=_describe(config))

    with _launching_through(record, record_each_config):
        yield launches


def compile_launch(launch: Launch, target: str) -> Any:
    """Compile for "sm_90", "gfx942" or the like, with the types and alignment that the launch would give."""
    if target.startswith("sm_"):
        gpu = GPUTarget("cuda", int(target[3:]), 32)
    else:
        gpu = GPUTarget("hip", target, 64 if target.startswith("gfx9") else 32)
    kernel = launch.kernel
    if not isinstance(kernel, JITFunction):
        raise KitError(
            "TRITON_INTERPRET turns the compiler off. The kit does not need it: unset it and restart."
        )
    backend = make_backend(gpu)
    bind = create_function_from_signature(kernel.signature, kernel.params, backend)
    kwargs = {"enable_fp_fusion": True} | launch.kwargs  # the default, which Triton 3.9 warns about
    options, signature, constants, hints = kernel._pack_args(
        backend, kwargs, *bind(*launch.args, **kwargs)
    )
    source = ASTSource(kernel, signature, constants, hints)
    # Triton's cache ignores file names, so its table of lines could point into a cell of an earlier session.
    files = [function.fn.__code__.co_filename for function in functions_of(launch)]
    source.hash = partial(str, [source.hash(), *files])
    with _LOCK:
        return triton.compile(source, target=gpu, options=vars(options))


def compiler_is_off() -> bool:
    return triton.knobs.runtime.interpret


def is_jitted(function: Any) -> bool:
    return isinstance(function, JITFunction | interpreter.InterpretedFunction)


def functions_of(launch: Launch) -> list[Any]:
    """The kernel of `launch`, the Triton functions among its arguments, and all those that these call by name."""
    found = [
        value
        for value in (launch.kernel, *launch.args, *launch.kwargs.values())
        if is_jitted(value)
    ]
    for function in found:  # the list grows as it is read
        named = map(function.fn.__globals__.get, function.fn.__code__.co_names)
        found += [
            value
            for value in named
            if is_jitted(value) and not any(value is known for known in found)
        ]
    return found


def with_globals(function: Any, changes: dict[str, object]) -> Any:
    """A copy of a `@triton.jit` function that sees its globals as they are now, with `changes`."""
    plain = function.fn
    twin = FunctionType(
        plain.__code__, plain.__globals__ | changes, None, plain.__defaults__, plain.__closure__
    )
    twin.__annotations__ = plain.__annotations__
    return triton.jit(twin, do_not_specialize=getattr(function, "do_not_specialize", None))


def disassemblers() -> tuple[str, str]:
    """The paths of cuobjdump and nvdisasm, which come with Triton."""
    return triton.knobs.nvidia.cuobjdump.path, triton.knobs.nvidia.nvdisasm.path


def _is_on_gpu(*arguments: object) -> bool:
    return any(x.is_cuda for x in _tensors_among(arguments))


def _tensors_among(arguments: object) -> list[torch.Tensor]:
    unwrapped = [
        getattr(x, "base", x) for x in tree_leaves(arguments)
    ]  # a tensor descriptor holds its tensor
    return [x for x in unwrapped if isinstance(x, torch.Tensor)]


def _interpret(kernel: Any, *args: object, grid: object, warmup: bool, **kwargs: object) -> Any:
    if _is_on_gpu(args, kwargs) and isinstance(kernel, JITFunction):
        return _COMPILED_RUN(kernel, *args, grid=grid, warmup=warmup, **kwargs)
    with _LOCK, ExitStack() as stack:
        widen = stack.enter_context(_widening_bfloat16())
        # Both namespaces are rewritten once here. Triton would do it at each call of a device function,
        # slowly and with no undo, which breaks the next compilation.
        stack.callback(
            interpreter._patch_lang(
                SimpleNamespace(__globals__={"tl": tl, "core": tl.core})
            ).restore
        )
        stack.enter_context(patch.object(interpreter, "_patch_lang", _keep_language))
        stack.enter_context(patch.object(JITFunction, "__call__", _call_device_function))
        stack.enter_context(patch.object(_BUILDER, "create_dot", _checked_dot))
        # The overflow checks are computed and then ignored, which doubles the time.
        stack.enter_context(
            patch.object(_BUILDER, "options", replace(_BUILDER.options, sanitize_overflow=False))
        )
        # Triton 3.6 converts a loop bound in a way that NumPy 2.4 refuses.
        stack.enter_context(
            patch.object(tl.tensor, "__index__", lambda self: int(self.handle.data.item()))
        )
        stack.enter_context(
            np.errstate(all="ignore")
        )  # as on a GPU, masked lanes may overflow unseen
        args, kwargs = tree_map(widen, (args, kwargs))
        stack.enter_context(_staying_inside(_tensors_among((args, kwargs))))
        return _INTERPRETED_RUN(_interpreted(kernel), *args, grid=grid, warmup=warmup, **kwargs)


def _run_one_config(tuner: Any, *args: object, **kwargs: object) -> Any:
    if _is_on_gpu(args, kwargs) and not compiler_is_off():
        return _TUNED_RUN(tuner, *args, **kwargs)
    configs, coverage = _configs(tuner, args, kwargs), _COVERAGES[-1] if _COVERAGES else Coverage()
    tuner.best_config = configs[min(coverage.choice, len(configs) - 1)]
    coverage.tuned[_describe(tuner.best_config)] = len(configs)
    return _run_config(tuner, tuner.best_config, *args, **kwargs)


def _configs(
    tuner: Any, args: tuple[object, ...], kwargs: dict[str, object]
) -> list[triton.Config]:
    """Those that a GPU would time for these arguments."""
    tuner.nargs = dict(zip(tuner.arg_names, args, strict=False))
    try:
        return tuner.prune_configs(kwargs)
    finally:
        tuner.nargs = None


def _run_config(tuner: Any, config: triton.Config, /, *args: object, **kwargs: object) -> Any:
    (tuner := copy.copy(tuner)).configs = [config]  # with only one, it times nothing
    return _TUNED_RUN(tuner, *args, **kwargs)


def _describe(config: triton.Config) -> str:
    settings = config.kwargs | {"num_warps": config.num_warps, "num_stages": config.num_stages}
    return ", ".join(f"{name}={value}" for name, value in settings.items())


def _keep_language(_: Any) -> Any:
    return SimpleNamespace(restore=lambda: None)


def _interpreted(kernel: Any) -> Any:
    if _COVERAGES and not str(kernel.fn.__module__).startswith("triton."):
        _COVERAGES[-1].functions.add(kernel.fn)
    if "_kit_interpreted" not in vars(kernel):
        kernel._kit_interpreted = interpreter.InterpretedFunction(kernel.fn)
        kernel._kit_interpreted.rewriter.ast_transformer = _MarkingBranches(
            kernel._kit_interpreted.rewriter
        )
    return kernel._kit_interpreted


class _MarkingBranches(interpreter.ASTTransformer):
    """The interpreter's rewrite, with a call at the start of each branch. A trace function would triple the time."""

    def __init__(self, rewriter: Any) -> None:
        self.rewriter = rewriter
        rewriter.fn.__globals__["_kit_entered"] = _entered

    def mark(self, node: ast.If | ast.For | ast.While) -> ast.AST:
        self.generic_visit(node)
        for block in filter(None, (node.body, node.orelse)):
            place = (
                self.rewriter.fn.__code__.co_filename,
                self.rewriter.def_file_lineno + block[0].lineno - 1,
            )
            block.insert(0, ast.parse(f"_kit_entered({place!r})").body[0])
        return node

    visit_If = visit_For = visit_While = mark


def _entered(place: tuple[str, int]) -> None:
    if _COVERAGES:
        _COVERAGES[-1].lines.add(place)


def _call_device_function(function: Any, *args: object, **kwargs: object) -> Any:
    return _interpreted(function).rewrite()(*args, **kwargs)


def _checked_dot(a: Any, b: Any, *rest: object) -> Any:
    if tl.bfloat16 in (a.dtype.scalar, b.dtype.scalar):
        raise KitError(
            "Triton's interpreter gets tl.dot wrong in bfloat16. Cast to an input's dtype, not to tl.bfloat16."
        )
    return type(_BUILDER).create_dot(_BUILDER, a, b, *rest)


@contextmanager
def _staying_inside(tensors: list[torch.Tensor]) -> Iterator[None]:
    """Refuse a load or store outside the launch's tensors. The interpreter would do it, and end the process."""
    storages = [x.untyped_storage() for x in tensors]
    extents = [(storage.data_ptr(), storage.data_ptr() + storage.nbytes()) for storage in storages]

    def guarded(method: str, verb: str, *, pointers: int, mask: int) -> Any:
        def access(*args: Any) -> Any:
            addresses = args[pointers].data
            if (live := addresses[np.broadcast_to(args[mask].data, addresses.shape) != 0]).size:
                low, high = int(live.min()), int(live.max())
                if not any(start <= low and high < stop for start, stop in extents):
                    raise KitError(
                        f"The kernel {verb} outside its tensors. Look for a missing mask or a wrong stride."
                    )
            return getattr(type(_BUILDER), method)(_BUILDER, *args)

        return patch.object(_BUILDER, method, access)

    with (
        guarded("create_masked_load", "reads", pointers=0, mask=1),
        guarded("create_masked_store", "writes", pointers=0, mask=2),
        guarded("create_atomic_rmw", "writes", pointers=1, mask=3),
    ):
        yield


@contextmanager
def _widening_bfloat16() -> Iterator[Callable[[object], object]]:
    """Give a function that swaps a bf16 tensor for an fp32 twin, and write the twins back afterwards.

    NumPy has no bf16, and the interpreter computes garbage in it. A twin covers the whole storage, so that
    strides and aliasing stay as they were.
    """
    twins: dict[int, tuple[torch.Tensor, torch.Tensor]] = {}

    def widen(x: Any) -> Any:
        if not isinstance(x, torch.Tensor) or x.dtype != torch.bfloat16:
            return x
        storage = x.untyped_storage()
        if storage.data_ptr() not in twins:
            whole = torch.empty(0, dtype=x.dtype).set_(storage)
            twins[storage.data_ptr()] = whole, whole.float()
        return twins[storage.data_ptr()][1].as_strided(x.shape, x.stride(), x.storage_offset())

    yield widen
    for whole, twin in twins.values():
        whole.copy_(twin)
