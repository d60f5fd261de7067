"""A case that the user gives to `check`: a tuple of arguments."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map_only

from kit.devices import Device, dtype_name
from kit.errors import KitError
from kit.kernels.user_functions import name_of, run, without_backward
from kit.workbench.cases import Function, Inputs, floats_in


@dataclass(frozen=True, eq=False)
class GivenCase:
    """Unlike a `Case`, it needs no option that a function could lack, and it is never shrunk."""

    number: int
    args: Sequence[object]

    def __str__(self) -> str:
        return f"case {self.number}: {', '.join(map(_described, self.args))}"

    @property
    def dtype(self) -> torch.dtype:
        """The narrowest float type among the arguments."""
        dtypes = [x.dtype for x in floats_in(self.args)]
        return min(dtypes, key=lambda dtype: dtype.itemsize, default=torch.float32)

    def inputs(self, device: Device) -> Inputs:
        copies = tree_map_only(Tensor, partial(_copy, device=device), list(self.args))
        return Inputs(copies, {})

    def differentiated(self, inputs: Inputs) -> dict[str, Tensor]:
        """The arguments that require a gradient or, if none does, all the float tensors."""
        take_all = not any(x.requires_grad for x in floats_in(self.args))
        chosen: dict[str, Tensor] = {}
        for index, argument in enumerate(self.args):
            pairs = zip(floats_in(argument), floats_in(inputs.args[index]), strict=True)
            copies = [copy for given, copy in pairs if take_all or given.requires_grad]
            chosen |= _numbered(f"argument {index}", copies)
        if not chosen:
            raise KitError("gradients=True needs a tensor of floats among the arguments.")
        return chosen

    def outputs(self, function: Function, inputs: Inputs) -> dict[str, Tensor]:
        name = name_of(function)
        result = run(function, *inputs.args)
        outs = tree_leaves(result)
        if not outs or not all(isinstance(out, Tensor) for out in outs):
            raise KitError(f"{name} must return one or more tensors; got {type(result).__name__}.")
        if not any(out.requires_grad for out in outs):
            message = f"{name} has no backward pass. Give it one with torch.autograd.Function."
            outs = [without_backward(out, floats_in(inputs.args), message) for out in outs]
        return _numbered("output", outs)

    def lacking(self, *functions: Function) -> str:
        return ""

    def option_refusable_by(self, function: Function) -> str:
        return ""


def _numbered(name: str, tensors: list[Tensor]) -> dict[str, Tensor]:
    if len(tensors) == 1:
        return {name: tensors[0]}
    return {f"{name}[{index}]": x for index, x in enumerate(tensors)}


def _copy(x: Tensor, device: Device) -> Tensor:
    """With the same strides and offset, which `clone` and `to` keep only for dense tensors."""
    storage = x.new_empty(0).set_(x.untyped_storage()).to(device, copy=True)
    return storage.as_strided(x.shape, x.stride(), x.storage_offset()).detach()


def _described(argument: object) -> str:
    if not isinstance(argument, Tensor):
        return f"{argument!r:.40}"
    text = f"{dtype_name(argument.dtype)} {list(argument.shape)}"
    return text if argument.is_contiguous() else f"{text} with strides {argument.stride()}"
