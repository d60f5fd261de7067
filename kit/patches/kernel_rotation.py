"""Putting a model's rotation on the kit's kernel.

transformers has no hook between the projections and the rotation. So an attention module gets a copy of its own
`forward` that looks up `apply_rotary_pos_emb` in a private namespace. The class is not touched.
"""

import inspect
import itertools
from dataclasses import dataclass
from types import FunctionType
from typing import Any

import torch
from torch import Tensor, nn

from kit.attention.interface import PendingQuery
from kit.attention.kernel_choice import KernelChoice
from kit.errors import KitError
from kit.kernels import reference
from kit.kernels.dispatch import PAIRINGS
from kit.model.layers import Layer
from kit.model.parts import forward_slot

ROTATE = "apply_rotary_pos_emb"


@dataclass(frozen=True)
class Convention:
    """How a family's rotary function pairs channels, and how far apart the pairs' columns are in its tables."""

    pairing: str
    stride: int

    def columns(self, pairs: int) -> slice:
        return slice(0, pairs * self.stride, self.stride)


def find_convention(layer: Layer) -> Convention | None:
    """Call the family's own functions on a probe. None means that the kernel cannot stand in for them."""
    plain, rotary = _plain_forward(type(layer.attention)), layer.rotary
    if rotary is None or ROTATE not in plain.__code__.co_names:
        return None
    probe = torch.linspace(1, 2, 2 * rotary.pairs).expand(1, 1, 3, -1)
    try:
        cos, sin = rotary.tables(torch.tensor([[1, 2, 3]]))
        rotated, _ = plain.__globals__[ROTATE](probe, probe, cos, sin)
    except (TypeError, ValueError, RuntimeError):  # it takes other arguments, such as one tensor at a time
        return None
    strides = (1, 2) if cos.shape[-1] == 2 * rotary.pairs else (1,)
    for convention in itertools.starmap(Convention, itertools.product(PAIRINGS, strides)):
        ours = (table[..., convention.columns(rotary.pairs)] for table in (cos, sin))
        if torch.allclose(rotated, reference.rope(probe, *ours, pairing=convention.pairing), atol=1e-4):
            return convention
    return None


class RotatingForward:
    """An attention class's `forward`, with a rotary function that calls the kernel. `defer` leaves Q pending."""

    def __init__(self, module: nn.Module, chosen: KernelChoice, columns: slice, defer: bool) -> None:
        current = vars(module).get(forward_slot(module))
        untouched = current is None or getattr(current, "__func__", None) is type(module).forward
        if not untouched and not isinstance(getattr(current, "function", None), RotatingForward):
            raise KitError(f"Something else has replaced the forward of this {type(module).__name__}. Undo that first.")
        self.__setstate__((type(module), chosen, columns, defer))

    def __call__(self, module: nn.Module, *args: Any, **kwargs: Any) -> Any:
        return self.forward(module, *args, **kwargs)

    def _rotate(self, q: Tensor, k: Tensor, cos: Tensor, sin: Tensor) -> tuple[PendingQuery | Tensor, Tensor]:
        cos, sin = cos[..., self.columns], sin[..., self.columns]
        with self.chosen.counting():
            query = PendingQuery(q, cos, sin) if self.defer else self.chosen.rope(q, cos, sin)
            return query, self.chosen.rope(k, cos, sin)

    # A copy must build its own function, or it would rotate with the original's kernels.
    def __getstate__(self) -> tuple[Any, ...]:
        return self.module_class, self.chosen, self.columns, self.defer

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        self.module_class, self.chosen, self.columns, self.defer = state
        plain = _plain_forward(self.module_class)
        namespace = plain.__globals__ | {ROTATE: self._rotate}
        del namespace["__name__"]  # or torch.compile would look the globals up in the module of that name
        self.forward = FunctionType(plain.__code__, namespace, plain.__name__, plain.__defaults__, plain.__closure__)
        self.forward.__kwdefaults__ = plain.__kwdefaults__


def _plain_forward(module_class: Any) -> Any:
    return inspect.unwrap(module_class.forward)
