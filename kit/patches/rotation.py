"""Putting the kit's rotary kernel in the place of a family's own rotation.

transformers has no hook between the projections and the rotation. So an attention module gets a
copy of its own `forward` that looks up `apply_rotary_pos_emb` in a private namespace. The class is
not touched.
"""

from collections.abc import Iterable
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from kit.attention.interface import PendingQuery
from kit.attention.kernel_choice import KernelChoice
from kit.errors import KitError
from kit.internals import forward_slot, forward_with_globals, rope_functions
from kit.kernels import reference
from kit.model.changes import Attribute, forward_attributes
from kit.model.layers import Layer
from kit.model.rope import rebuilt, rope_tables, weight_pairing

ROTATE = "apply_rotary_pos_emb"


@dataclass(frozen=True)
class Rotation:
    """How the kernel stands in for a family's function."""

    pairing: str
    stride: int  # from one pair's column in the model's cos and sin to the next
    fused: bool = False  # whether Q is rotated later, inside the attention kernel


def kernel_rotation(layer: Layer) -> Rotation | None:
    """How the kernel can rotate as `layer` does, or None if it cannot."""
    rotate = rope_functions(layer.attention).get(ROTATE)
    if layer.rope is None or rotate is None:
        return None
    pairs = len(layer.frequencies())
    layer_type = layer.heads.layer_type
    probe = torch.linspace(1, 2, 2 * pairs).view(1, 1, 1, -1)
    try:
        pairing = weight_pairing(layer.decoder, layer.rope, layer_type)
        cos, sin = rope_tables(rebuilt(layer.rope), layer_type, 3)
        rotated, _ = rotate(probe, probe, cos, sin)
    except (KitError, TypeError, ValueError, RuntimeError):
        return None  # it takes other arguments, such as one tensor at a time
    strides = (1, 2) if cos.shape[-1] == 2 * pairs else (1,)
    for stride in strides:
        columns = slice(0, pairs * stride, stride)
        ours = reference.rope(probe, cos[..., columns], sin[..., columns], pairing=pairing)
        if torch.allclose(rotated, ours, atol=1e-4):
            return Rotation(pairing, stride)
    return None


def rotation_attributes(
    layers: Iterable[Layer], chosen: KernelChoice, rotation: Rotation
) -> list[Attribute]:
    """The attributes that make those of `layers` that rotate do so on the `chosen` kernels."""
    attributes = []
    for layer in layers:
        if layer.rope is None:
            continue
        _check_forward_is_free(layer.attention)
        columns = slice(0, len(layer.frequencies()) * rotation.stride, rotation.stride)
        forward = RotatingForward(type(layer.attention), chosen, columns, rotation.fused)
        attributes += forward_attributes(layer.attention, forward)
    return attributes


def _check_forward_is_free(module: nn.Module) -> None:
    current = vars(module).get(forward_slot(module))
    is_untouched = current is None or getattr(current, "__func__", None) is type(module).forward
    is_ours = isinstance(getattr(current, "function", None), RotatingForward)
    if not (is_untouched or is_ours):
        raise KitError(
            f"Something else has replaced the forward of this {type(module).__name__}. Undo that "
            "first."
        )


State = tuple[type[nn.Module], KernelChoice, slice, bool]


class RotatingForward:
    """An attention class's `forward`, whose rotation runs on the kernel."""

    def __init__(
        self, module_class: type[nn.Module], chosen: KernelChoice, columns: slice, fused: bool
    ) -> None:
        self.__setstate__((module_class, chosen, columns, fused))

    def __call__(self, module: nn.Module, *args: object, **kwargs: object) -> object:
        return self.forward(module, *args, **kwargs)

    def _rotate(
        self, q: Tensor, k: Tensor, cos: Tensor, sin: Tensor
    ) -> tuple[PendingQuery | Tensor, Tensor]:
        cos, sin = cos[..., self.columns], sin[..., self.columns]
        with self.chosen.counting():
            query = PendingQuery(q, cos, sin) if self.fused else self.chosen.rope(q, cos, sin)
            return query, self.chosen.rope(k, cos, sin)

    # A copy must build its own function, or it would rotate with the original's kernels.
    def __getstate__(self) -> State:
        return self.module_class, self.chosen, self.columns, self.fused

    def __setstate__(self, state: State) -> None:
        self.module_class, self.chosen, self.columns, self.fused = state
        self.forward = forward_with_globals(self.module_class, **{ROTATE: self._rotate})
