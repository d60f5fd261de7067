"""Calling a user's function in place of a kernel."""

import inspect
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Protocol, TypeVar

import torch
from torch import Tensor

from kit.errors import KitError
from kit.kernels.arguments import Attended
from kit.kernels.launch import HAS_TRITON, triton_internals

Result = TypeVar("Result")


class FunctionName(str):
    """The name of `function`, from which a result can reach its source."""

    function: Callable[..., object]


def name_of(function: Callable[..., object]) -> str:
    """The name of a function, of the one inside a `partial`, or of a callable's class."""
    inner = getattr(function, "func", function)
    name = FunctionName(getattr(inner, "__name__", type(function).__name__))
    name.function = function
    return name


def parameters_of(function: Callable[..., object]) -> Mapping[str, inspect.Parameter]:
    """The parameters of a function, or of a module's `forward`."""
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
    function: Callable[..., object], tensors: Sequence[Tensor], options: Mapping[str, object]
) -> Tensor | Attended:
    """Call `function`, interpreting any Triton kernel that it launches on a CPU, and check it.

    `tensors` are (q, k, v) or (x, cos, sin). With `return_lse` among `options`, the result is
    (out, lse).
    """
    with interpreting_on_cpu(tensors[0]):
        result = function(*tensors, **options)
    outs = _checked_outputs(function, result, tensors, bool(options.get("return_lse")))

    inputs = [x for x in (*tensors, options.get("sinks")) if isinstance(x, Tensor)]
    message = f"{name_of(function)} has no backward pass, so it cannot train."
    outs = [out if out.requires_grad else without_backward(out, inputs, message) for out in outs]
    return (outs[0], outs[1]) if len(outs) == 2 else outs[0]


def _checked_outputs(
    function: Callable[..., object], result: object, tensors: Sequence[Tensor], with_lse: bool
) -> list[Tensor]:
    """The tensors in `result`, if their shapes are those that the kit's kernel would give."""
    *rows, size = tensors[0].shape
    if tensors[-1].ndim == 4:  # it is V, and no table
        size = tensors[-1].shape[3]
    shape = [*rows, size]
    if with_lse:
        shapes = [shape, rows]
        wanted = f"(out, lse) of shapes {shape} and {rows} for return_lse=True"
    else:
        shapes = [shape]
        wanted = f"a tensor of shape {shape}"

    outs = list(result) if with_lse and isinstance(result, tuple) else [result]
    got = [list(out.shape) if isinstance(out, Tensor) else type(out).__name__ for out in outs]
    if got != shapes:
        described = " and ".join(map(str, got))
        raise KitError(f"{name_of(function)} must return {wanted}; got {described}.")
    return [out for out in outs if isinstance(out, Tensor)]


def run(fn: Callable[..., Result], /, *args: object, **kwargs: object) -> Result:
    """Call `fn`, and interpret any Triton kernel that it launches on CPU tensors. On a GPU's, they
    run as usual.

    In the interpreter, an autotuned kernel takes its first config, and an address outside the
    launch's tensors raises an error. For a backward pass that launches kernels, use
    `workbench.run(loss.backward)`.

    Args:
        fn: A function that launches kernels, or `kernel[grid]`.
        *args: Its arguments.
        **kwargs: Its keyword arguments.

    Returns:
        What `fn` returns.

    Example:
        >>> from kit.kernels.rotary import launch_rope  # yours goes here
        >>> x, angles = torch.randn(1, 2, 8, 16), torch.randn(1, 8, 8)
        >>> kit.workbench.run(launch_rope, x, angles.cos(), angles.sin(), "halves", False).shape
        torch.Size([1, 2, 8, 16])
    """
    if is_kernel(fn):
        raise KitError(
            "A Triton kernel needs a grid. Pass kernel[grid], or a function that launches the "
            "kernel."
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
    """`out`, made to raise if it is differentiated.

    Left detached, it would give wrong gradients in silence.
    """
    return _NoBackward.apply(message, out, *inputs) if needs_gradient(*inputs) else out


class _Context(Protocol):
    message: str


class _NoBackward(torch.autograd.Function):
    @staticmethod
    def forward(ctx: _Context, message: str, out: Tensor, *inputs: Tensor) -> Tensor:
        ctx.message = message
        return out.clone()

    @staticmethod
    def backward(ctx: _Context, *gradients: Tensor) -> None:
        raise KitError(ctx.message)
