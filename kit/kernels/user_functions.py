"""Calling a user's function in place of a kernel."""

import inspect
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any, TypeVar

import torch
from torch import Tensor

from kit.errors import KitError
from kit.kernels.launch import HAS_TRITON, triton_internals

Result = TypeVar("Result")


def name_of(function: Callable[..., object]) -> str:
    return getattr(getattr(function, "func", function), "__name__", type(function).__name__)


def parameters_of(function: Callable[..., object]) -> Mapping[str, inspect.Parameter]:
    return inspect.signature(getattr(function, "forward", function)).parameters


def accepted(function: Callable[..., object], keywords: Iterable[str]) -> frozenset[str]:
    """Those of `keywords` that `function` takes."""
    if not callable(function):
        raise KitError(f"Expected a function with the signature of a kernel; got {function!r}.")
    parameters = parameters_of(function)
    if any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values()):
        return frozenset(keywords)
    return frozenset(keywords) & parameters.keys()


def call_foreign(
    function: Callable[..., Any], tensors: Sequence[Tensor], options: dict[str, Any]
) -> Any:
    """Call `function`, interpreting any Triton kernel that it launches on a CPU, and check what it returns.

    `tensors` are (q, k, v) or (x, cos, sin). With `return_lse` among `options`, the result is (out, lse).
    """
    with interpreting_on_cpu(tensors[0]):
        result = function(*tensors, **options)
    rows, last = list(tensors[0].shape[:-1]), tensors[-1]
    shapes = [[*rows, (last if last.ndim == 4 else tensors[0]).shape[-1]]] + [rows] * bool(
        options.get("return_lse")
    )
    outs = list(result) if len(shapes) == 2 and isinstance(result, tuple) else [result]
    if (
        got := [list(out.shape) if isinstance(out, Tensor) else type(out).__name__ for out in outs]
    ) != shapes:
        wanted = (
            "a tensor of shape {}"
            if len(shapes) == 1
            else "(out, lse) of shapes {} and {} for return_lse=True"
        )
        raise KitError(
            f"{name_of(function)} must return {wanted.format(*shapes)}; got {' and '.join(map(str, got))}."
        )
    inputs = [x for x in (*tensors, options.get("sinks")) if x is not None]
    message = f"{name_of(function)} has no backward pass, so it cannot train."
    outs = [out if out.requires_grad else without_backward(out, inputs, message) for out in outs]
    return tuple(outs) if len(outs) == 2 else outs[0]


def run(fn: Callable[..., Result], /, *args: object, **kwargs: object) -> Result:
    """Call `fn`, and interpret any Triton kernel that it launches on CPU tensors. On a GPU's, they run as usual.

    `fn` is a function that launches kernels, or `kernel[grid]`. In the interpreter, an autotuned kernel takes its
    first config, and an address outside the launch's tensors raises an error. For a backward pass that launches
    kernels, use `workbench.run(loss.backward)`.
    """
    if is_kernel(fn):
        raise KitError(
            "A Triton kernel needs a grid. Pass kernel[grid], or a function that launches the kernel."
        )
    with triton_internals().interpreting() if HAS_TRITON else nullcontext():
        return fn(*args, **kwargs)


def is_kernel(function: object) -> bool:
    """Whether it is launched as `function[grid](...)`, with or without autotuning."""
    return hasattr(function, "run") and hasattr(function, "__getitem__")


def interpreting_on_cpu(x: Tensor) -> AbstractContextManager[None]:
    if not HAS_TRITON or x.device.type != "cpu" or torch.compiler.is_compiling():
        return nullcontext()
    return triton_internals().interpreting()


def needs_gradient(*tensors: Tensor | None) -> bool:
    return torch.is_grad_enabled() and any(x is not None and x.requires_grad for x in tensors)


def without_backward(out: Tensor, inputs: Sequence[Tensor], message: str) -> Tensor:
    """`out`, made to raise if it is differentiated. Left detached, it would give wrong gradients in silence."""
    return _NoBackward.apply(message, out, *inputs) if needs_gradient(*inputs) else out


class _NoBackward(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, message: str, out: Tensor, *inputs: Tensor) -> Tensor:
        ctx.message = message
        return out.clone()

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> None:
        raise KitError(ctx.message)
