"""Calling a user's function in place of a kernel."""

import inspect
from collections.abc import Callable, Iterable, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor

from kit.errors import KitError
from kit.kernels.launch import HAS_TRITON, triton_internals


def name_of(function: Any) -> str:
    return getattr(getattr(function, "func", function), "__name__", type(function).__name__)


def accepted(function: Callable[..., Any], keywords: Iterable[str]) -> frozenset[str]:
    """Those of `keywords` that `function` takes."""
    if not callable(function):
        raise KitError(f"Expected a function with the signature of a kernel; got {function!r}.")
    parameters = inspect.signature(getattr(function, "forward", function)).parameters
    if any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values()):
        return frozenset(keywords)
    return frozenset(keywords) & parameters.keys()


def call_foreign(function: Callable[..., Any], tensors: Sequence[Tensor], options: dict[str, Any]) -> Tensor:
    """Call `function`, interpreting any Triton kernel that it launches on a CPU, and check what it returns."""
    with interpreting_on_cpu(tensors[0]):
        out = function(*tensors, **options)
    if not isinstance(out, Tensor) or out.shape != tensors[0].shape:
        got = list(out.shape) if isinstance(out, Tensor) else type(out).__name__
        raise KitError(f"{name_of(function)} must return a tensor of shape {list(tensors[0].shape)}; got {got}.")
    if out.requires_grad:
        return out
    return without_backward(out, tensors, f"{name_of(function)} has no backward pass, so it cannot train.")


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
