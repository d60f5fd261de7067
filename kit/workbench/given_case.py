"""A case that the user gives to `check`: a tuple of arguments."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map_only

from kit.devices import Device, dtype_name
from kit.errors import KitError
from kit.kernels.user_functions import name_of, run, without_backward


@dataclass(frozen=True, eq=False)
class GivenCase:
    """Unlike a `Case`, it needs no option that a function could lack, and it is never shrunk."""

    number: int
    args: Sequence[object]
    extensions: Sequence[str] = ()

    def __str__(self) -> str:
        return f"case {self.number}: {', '.join(map(_described, self.args))}"

    @property
    def dtype(self) -> torch.dtype:
        """The narrowest float type among the arguments."""
        return min(
            (x.dtype for x in floats_in(self.args)),
            key=lambda dtype: dtype.itemsize,
            default=torch.float32,
        )

    def lacking(self, *functions: Callable[..., object]) -> str:
        return ""

    option_refusable_by = lacking

    def inputs(self, device: Device) -> tuple[list[Any], dict[str, Any]]:
        return tree_map_only(Tensor, partial(_copy, device=device), list(self.args)), {}

    def differentiated(self, args: list[Any], options: dict[str, Any]) -> dict[str, Tensor]:
        """The arguments that require a gradient or, if none does, all those that are float tensors."""
        chosen: dict[str, Tensor] = {}
        marked = any(x.requires_grad for x in floats_in(self.args))
        for index, (given, copy) in enumerate(zip(self.args, args, strict=True)):
            tensors = [
                y
                for x, y in zip(floats_in(given), floats_in(copy), strict=True)
                if x.requires_grad == marked
            ]
            chosen |= _numbered(f"argument {index}", tensors)
        if not chosen:
            raise KitError("gradients=True needs a tensor of floats among the arguments.")
        return chosen

    def outputs(
        self, function: Callable[..., object], args: list[Any], options: dict[str, Any]
    ) -> dict[str, Tensor]:
        outs = tree_leaves(result := run(function, *args))
        if not (outs and all(isinstance(out, Tensor) for out in outs)):
            raise KitError(
                f"{name_of(function)} must return one or more tensors; got {type(result).__name__}."
            )
        message = (
            f"{name_of(function)} has no backward pass. Give it one with torch.autograd.Function."
        )
        if not any(out.requires_grad for out in outs):
            outs = [without_backward(out, floats_in(args), message) for out in outs]
        return _numbered("output", outs)


def floats_in(values: object) -> list[Tensor]:
    return [x for x in tree_leaves(values) if isinstance(x, Tensor) and x.is_floating_point()]


def _numbered(name: str, tensors: list[Tensor]) -> dict[str, Tensor]:
    return {f"{name}[{index}]" if len(tensors) > 1 else name: x for index, x in enumerate(tensors)}


def _copy(x: Tensor, device: Device) -> Tensor:
    """With the same strides and offset, which `clone` and `to` keep only for dense tensors."""
    storage = x.new_empty(0).set_(x.untyped_storage()).to(device, copy=True)
    return storage.as_strided(x.shape, x.stride(), x.storage_offset()).detach()


def _described(x: object) -> str:
    if not isinstance(x, Tensor):
        return f"{x!r:.40}"
    return f"{dtype_name(x.dtype)} {list(x.shape)}" + (
        "" if x.is_contiguous() else f" with strides {x.stride()}"
    )
