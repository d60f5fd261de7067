"""`shift_attention`: LongLoRA's shifted sparse attention (Chen et al., 2023), made strictly causal."""

from typing import TYPE_CHECKING, Any

import torch

from kit.attention.masks import shifted_spans
from kit.errors import check_integer, check_number
from kit.kernels.reference import visible
from kit.model.parts import attention_layers
from kit.patches.patch import Patch

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure


class ShiftPatch(Patch):
    group_ratio: float

    def mask(self, length: int) -> torch.Tensor:
        """Bool [2, length, length]: the keys that the lower and the upper half of the heads see."""
        positions = torch.arange(check_integer("length", length, high=4096))
        return visible(positions, positions, spans=shifted_spans(None, positions, 2, self.group_ratio))[0]

    def plot(self, length: int = 32, *, ax: "Axes | None" = None) -> "Figure":
        from kit.views.attention import plot_shifted_mask

        return plot_shifted_mask(self.mask(length).numpy(), ax=ax)


def shift_attention(model: Any, *, group_ratio: float = 0.25) -> ShiftPatch:
    """In train mode, let each token see only the earlier ones of its group, which is `group_ratio` of its text.

    The groups of the upper half of the heads start half a group later, which carries information across. Eval mode
    keeps full attention.
    """
    ratio = check_number("group_ratio", group_ratio, above=0, high=1)
    attributes = [(module, "_kit_group_ratio", ratio) for module in attention_layers(model)]
    details = {"groups": f"{ratio:g} of each text, in train mode"}
    patch = ShiftPatch("shift_attention", model, attributes=attributes, kit_attention=True, details=details)
    patch.group_ratio = ratio
    return patch._apply()
