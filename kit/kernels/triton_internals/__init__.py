"""All of the kit's use of Triton's internals: interpreting on demand, and compiling with no GPU.

TRITON_INTERPRET has to be set before triton is imported, which transformers does first, and it
would turn the compiler off for the whole process. So the interpreter is switched in around each
launch instead.
"""

import ast
import copy
import threading
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from dataclasses import dataclass, field, replace
from functools import partial
from types import FunctionType, SimpleNamespace
from typing import TypeAlias
from unittest.mock import patch

import numpy as np
import torch
import triton
import triton.language as tl
from torch.utils._pytree import tree_leaves, tree_map
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource, CompiledKernel, make_backend
from triton.runtime import Autotuner, interpreter
from triton.runtime import OutOfResources as OutOfResources
from triton.runtime.interpreter import TensorHandle
from triton.runtime.jit import JITFunction, create_function_from_signature

from kit.errors import KitError
from kit.kernels.arguments import KernelArgument

# What `@triton.jit` makes. It is the second under TRITON_INTERPRET.
Jitted: TypeAlias = JITFunction | interpreter.InterpretedFunction
Grid = tuple[int, ...] | Callable[..., tuple[int, ...]]
Run = Callable[..., "CompiledKernel | None"]

# The interpreter keeps its state in globals, and rewrites `triton.language` while it runs.
_LOCK = threading.RLock()
_BUILDER = interpreter.interpreter_builder
_COMPILED_RUN = JITFunction.run
_INTERPRETED_RUN = interpreter.InterpretedFunction.run
_TUNED_RUN = Autotuner.run


@dataclass(frozen=True)
class Launch:
    """One call of `kernel[grid](*args, **kwargs)`."""

    kernel: Jitted
    args: tuple[KernelArgument, ...]
    kwargs: dict[str, KernelArgument]
    config: str = ""  # of an autotuned kernel


@dataclass
class Coverage:
    """The Python functions behind the interpreted Triton functions, and the branches that ran.

    A branch is the file and line of its first statement. An autotuned kernel runs its config number
    `choice`, or its last, and adds to `tuned` that config's description and the number of configs
    that it has.
    """

    functions: set[FunctionType] = field(default_factory=set)
    lines: set[tuple[str, int]] = field(default_factory=set)
    choice: int = 0
    tuned: dict[str, int] = field(default_factory=dict)


_COVERAGES: list[Coverage] = []


@contextmanager
def covering() -> Iterator[Coverage]:
    """Note what the interpreter runs inside the block."""
    coverage = Coverage()
    with _LOCK:
        _COVERAGES.append(coverage)
        try:
            yield coverage
        finally:
            _COVERAGES.pop()


@contextmanager
def _launching_through(run: Run, tune: Run) -> Iterator[None]:
    with (
        _LOCK,
        patch.object(JITFunction, "run", run),
        patch.object(interpreter.InterpretedFunction, "run", run),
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

    def record(
        kernel: Jitted, *args: KernelArgument, grid: Grid, warmup: bool, **kwargs: KernelArgument
    ) -> None:
        launches.append(Launch(kernel, args, kwargs))

    def record_each_config(tuner: Autotuner, *args: object, **kwargs: object) -> None:
        for config in _configs(tuner, args, kwargs):
            _run_config(tuner, config, *args, **kwargs)
            launches[-1] = replace(launches[-1], config=_describe(config))

    with _launching_through(record, record_each_config):
        yield launches


def compile_launch(launch: Launch, target: str) -> CompiledKernel:
    """Compile for "sm_90", "gfx942" or the like, with the types and alignment of the launch."""
    kernel = launch.kernel
    if not isinstance(kernel, JITFunction):
        raise KitError(
            "TRITON_INTERPRET turns the compiler off. The kit does not need it: unset it and "
            "restart."
        )
    gpu = _gpu_named(target)
    backend = make_backend(gpu)
    bind = create_function_from_signature(kernel.signature, kernel.params, backend)
    kwargs = {"enable_fp_fusion": True} | launch.kwargs  # the default, which Triton 3.9 warns about
    bound = bind(*launch.args, **kwargs)
    options, signature, constants, hints = kernel._pack_args(backend, kwargs, *bound)
    source = ASTSource(kernel, signature, constants, hints)
    # Triton's cache ignores file names, so its table of lines could point into a cell that an
    # earlier process ran.
    files = [function.fn.__code__.co_filename for function in functions_of(launch)]
    source.hash = partial(str, [source.hash(), *files])
    with _LOCK:
        return triton.compile(source, target=gpu, options=vars(options))


def _gpu_named(target: str) -> GPUTarget:
    if target.startswith("sm_"):
        return GPUTarget("cuda", int(target.removeprefix("sm_")), 32)
    warp_size = 64 if target.startswith("gfx9") else 32
    return GPUTarget("hip", target, warp_size)


def compiler_is_off() -> bool:
    return triton.knobs.runtime.interpret


def is_jitted(value: object) -> bool:
    return isinstance(value, Jitted)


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


def disassemblers() -> tuple[str, str]:
    """The paths of cuobjdump and nvdisasm, which come with Triton."""
    return triton.knobs.nvidia.cuobjdump.path, triton.knobs.nvidia.nvdisasm.path


def _is_on_gpu(*arguments: object) -> bool:
    return any(x.is_cuda for x in _tensors_among(arguments))


def _tensors_among(arguments: object) -> list[torch.Tensor]:
    # A tensor descriptor holds its tensor as `base`.
    unwrapped = [getattr(x, "base", x) for x in tree_leaves(arguments)]
    return [x for x in unwrapped if isinstance(x, torch.Tensor)]


def _interpret(kernel: Jitted, *args: object, **kwargs: object) -> CompiledKernel | None:
    if _is_on_gpu(args, kwargs) and isinstance(kernel, JITFunction):
        return _COMPILED_RUN(kernel, *args, **kwargs)
    with _LOCK, _widening_bfloat16() as widen, _adapted_interpreter():
        args, kwargs = tree_map(widen, (args, kwargs))
        with _staying_inside(_tensors_among((args, kwargs))):
            return _INTERPRETED_RUN(_interpreted(kernel), *args, **kwargs)


@contextmanager
def _adapted_interpreter() -> Iterator[None]:
    """Make the interpreter quicker, and let it leave the compiler in working order."""
    with ExitStack() as stack:
        # Both namespaces are rewritten once here. Triton would do it at each call of a device
        # function, slowly and with no undo, which breaks the next compilation.
        uses_both = SimpleNamespace(__globals__={"tl": tl, "core": tl.core})
        stack.callback(interpreter._patch_lang(uses_both).restore)
        stack.enter_context(patch.object(interpreter, "_patch_lang", _keep_language))
        stack.enter_context(patch.object(JITFunction, "__call__", _call_device_function))
        stack.enter_context(patch.object(_BUILDER, "create_dot", _checked_dot))
        # The overflow checks are computed and then ignored, which doubles the time.
        unchecked = replace(_BUILDER.options, sanitize_overflow=False)
        stack.enter_context(patch.object(_BUILDER, "options", unchecked))
        stack.enter_context(patch.object(tl.tensor, "__index__", _loop_bound))
        # As on a GPU, masked lanes may overflow unseen.
        stack.enter_context(np.errstate(all="ignore"))
        yield


def _loop_bound(x: tl.tensor) -> int:
    """Triton 3.6 converts a loop bound in a way that NumPy 2.4 refuses."""
    return int(x.handle.data.item())


def _run_one_config(tuner: Autotuner, *args: object, **kwargs: object) -> CompiledKernel | None:
    if _is_on_gpu(args, kwargs) and not compiler_is_off():
        return _TUNED_RUN(tuner, *args, **kwargs)
    configs = _configs(tuner, args, kwargs)
    coverage = _COVERAGES[-1] if _COVERAGES else Coverage()
    tuner.best_config = configs[min(coverage.choice, len(configs) - 1)]
    coverage.tuned[_describe(tuner.best_config)] = len(configs)
    return _run_config(tuner, tuner.best_config, *args, **kwargs)


def _configs(
    tuner: Autotuner, args: tuple[object, ...], kwargs: dict[str, object]
) -> list[triton.Config]:
    """Those that a GPU would time for these arguments."""
    tuner.nargs = dict(zip(tuner.arg_names, args, strict=False))
    try:
        return tuner.prune_configs(kwargs)
    finally:
        tuner.nargs = None


def _run_config(
    tuner: Autotuner, config: triton.Config, /, *args: object, **kwargs: object
) -> CompiledKernel | None:
    tuner = copy.copy(tuner)
    tuner.configs = [config]  # with only one, it times nothing
    return _TUNED_RUN(tuner, *args, **kwargs)


def _describe(config: triton.Config) -> str:
    settings = config.kwargs | {"num_warps": config.num_warps, "num_stages": config.num_stages}
    return ", ".join(f"{name}={value}" for name, value in settings.items())


def _keep_language(_: FunctionType) -> SimpleNamespace:
    return SimpleNamespace(restore=lambda: None)


def _interpreted(kernel: Jitted) -> interpreter.InterpretedFunction:
    if _COVERAGES and not str(kernel.fn.__module__).startswith("triton."):
        _COVERAGES[-1].functions.add(kernel.fn)
    if "_kit_interpreted" not in vars(kernel):
        twin = interpreter.InterpretedFunction(kernel.fn)
        twin.rewriter.ast_transformer = _MarkingBranches(twin.rewriter)
        kernel._kit_interpreted = twin
    return kernel._kit_interpreted


class _MarkingBranches(interpreter.ASTTransformer):
    """The interpreter's rewrite, with a call at the start of each branch.

    A trace function would triple the time.
    """

    def __init__(self, rewriter: interpreter.FunctionRewriter) -> None:
        self.rewriter = rewriter
        rewriter.fn.__globals__["_kit_entered"] = _entered

    def mark(self, node: ast.If | ast.For | ast.While) -> ast.AST:
        self.generic_visit(node)
        file = self.rewriter.fn.__code__.co_filename
        for block in filter(None, (node.body, node.orelse)):
            line = self.rewriter.def_file_lineno + block[0].lineno - 1
            block.insert(0, ast.parse(f"_kit_entered({(file, line)!r})").body[0])
        return node

    visit_If = visit_For = visit_While = mark


def _entered(place: tuple[str, int]) -> None:
    if _COVERAGES:
        _COVERAGES[-1].lines.add(place)


def _call_device_function(
    function: JITFunction, *args: object, **kwargs: object
) -> tl.tensor | tuple[tl.tensor, ...] | None:
    return _interpreted(function).rewrite()(*args, **kwargs)


def _checked_dot(a: TensorHandle, b: TensorHandle, *rest: object) -> TensorHandle:
    if tl.bfloat16 in (a.dtype.scalar, b.dtype.scalar):
        raise KitError(
            "Triton's interpreter gets tl.dot wrong in bfloat16. Cast to an input's dtype, not to "
            "tl.bfloat16."
        )
    return type(_BUILDER).create_dot(_BUILDER, a, b, *rest)


@contextmanager
def _staying_inside(tensors: list[torch.Tensor]) -> Iterator[None]:
    """Refuse a load or store outside `tensors`, with which the interpreter would crash."""
    storages = [x.untyped_storage() for x in tensors]
    extents = [(storage.data_ptr(), storage.data_ptr() + storage.nbytes()) for storage in storages]

    def is_inside(pointers: TensorHandle, mask: TensorHandle) -> bool:
        live = pointers.data[np.broadcast_to(mask.data, pointers.data.shape) != 0]
        if live.size == 0:
            return True
        low, high = int(live.min()), int(live.max())
        return any(start <= low and high < stop for start, stop in extents)

    def guarded(method: str, verb: str, *, pointers: int, mask: int) -> AbstractContextManager:
        """`pointers` and `mask` say which of the method's arguments those are."""

        def access(*args: TensorHandle) -> TensorHandle | None:
            if not is_inside(args[pointers], args[mask]):
                raise KitError(
                    f"The kernel {verb} outside its tensors. Look for a missing mask or a wrong "
                    "stride."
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
def _widening_bfloat16() -> Iterator[Callable[[KernelArgument], KernelArgument]]:
    """Give a function that swaps a bf16 tensor for an fp32 twin, and write the twins back after.

    NumPy has no bf16, and the interpreter computes garbage in it. A twin covers the whole storage,
    so that strides and aliasing stay as they were.
    """
    twins: dict[int, tuple[torch.Tensor, torch.Tensor]] = {}

    def widen(x: KernelArgument) -> KernelArgument:
        if not isinstance(x, torch.Tensor) or x.dtype != torch.bfloat16:
            return x
        storage = x.untyped_storage()
        if storage.data_ptr() not in twins:
            whole = torch.empty(0, dtype=x.dtype).set_(storage)
            twins[storage.data_ptr()] = whole, whole.float()
        _, twin = twins[storage.data_ptr()]
        return twin.as_strided(x.shape, x.stride(), x.storage_offset())

    yield widen
    for whole, twin in twins.values():
        whole.copy_(twin)
