"""`shift_attention`: LongLoRA's shifted sparse attention (Chen et al., 2023), strictly causal."""

from dataclasses import dataclass
from fractions import Fraction

import numpy as np
import torch
from matplotlib.axes import Axes
from matplotlib.colors import ListedColormap
from matplotlib.figure import Figure
from matplotlib.patches import Rectangle
from torch import Tensor, nn

from kit.attention.call import AttentionCall, Stage
from kit.attention.kernel_choice import NO_HOLES
from kit.display.figures import colour, figure_and_axes, legend
from kit.errors import KitError, check_integer, check_number
from kit.kernels.reference import visible
from kit.model.layers import attention_layers
from kit.patches.patch import SHIFT_ATTENTION, Patch


@dataclass(frozen=True)
class Shift:
    ratio: float
    stage = Stage.MASK

    def __call__(self, module: nn.Module, call: AttentionCall) -> AttentionCall:
        if not module.training:
            return call
        _, heads, length, _ = call.q.shape
        if call.dense_mask is not None:
            raise KitError(f"shift_attention does not support a mask with holes. {NO_HOLES}.")
        if length != call.k.shape[2]:
            raise KitError(
                "shift_attention does not support a KV cache. To generate, call model.eval()."
            )
        positions = torch.arange(length, device=call.q.device)
        spans = shifted_spans(call.parts[0].spans, positions, heads, self.ratio)
        return call.with_parts(spans=spans)


class ShiftPatch(Patch):
    group_ratio: float

    def mask(self, length: int) -> torch.Tensor:
        """Bool [2, length, length]: the keys that the lower and the upper half of the heads see."""
        positions = torch.arange(check_integer("length", length, high=4096))
        spans = shifted_spans(None, positions, 2, self.group_ratio)
        return visible(positions, positions, spans=spans)[0]

    def plot(self, length: int = 32, *, ax: Axes | None = None) -> Figure:
        return plot_shifted_mask(self.mask(length).numpy(), ax=ax)


def shift_attention(model: nn.Module, *, group_ratio: float = 0.25) -> ShiftPatch:
    """Train with LongLoRA's sparse attention, in which a token sees only its own group.

    The groups of the upper half of the heads start half a group later, which carries information
    across. Eval mode keeps full attention.

    Args:
        model: The model to patch.
        group_ratio: The size of a group, as a share of each text's length.

    Returns:
        The active patch, whose `plot` draws the groups.

    Example:
        >>> with kit.shift_attention(model, group_ratio=0.25):
        ...     model.train()(ids, labels=ids).loss.backward()
        >>> model = model.eval()
    """
    ratio = check_number("group_ratio", group_ratio, above=0, high=1)
    steps = [(layer.attention, Shift(ratio)) for layer in attention_layers(model)]
    details = {"groups": f"{ratio:g} of each sequence, in train mode"}
    patch = ShiftPatch(SHIFT_ATTENTION, model, steps=steps, details=details)
    patch.group_ratio = ratio
    return patch._apply()


def shifted_spans(spans: Tensor | None, positions: Tensor, heads: int, ratio: float) -> Tensor:
    """`spans`, cut to each query's group: int32 [B or 1, heads, T, 2].

    Padding and packing change no text's groups. The published method rolls the sequence, which lets
    the first tokens see the last. Here they are a short group.
    """
    if spans is None:
        stop = positions[None] + 1
        first = torch.zeros_like(stop)
    else:
        first, stop = spans[:, 0].unbind(dim=-1)
    real = (first <= positions) & (positions < stop)
    starts_a_text = real & (first == positions)  # such a token sees only itself
    origin = (positions * starts_a_text).cummax(dim=1).values
    length = torch.zeros_like(origin).scatter_add_(1, origin, real.long()).gather(1, origin)

    # In whole numbers, since fp32 is too coarse and MPS has no float64.
    share = Fraction(ratio).limit_denominator()
    size = (length * share.numerator // share.denominator).clamp(min=1)[:, None]
    is_shifted = torch.arange(heads, device=positions.device) >= heads // 2
    shift = is_shifted[:, None] * (size // 2)
    group_start = positions - (positions - origin[:, None] - shift) % size

    stop = torch.where(real, stop, 0)[:, None].expand_as(group_start)
    start = torch.maximum(group_start, first[:, None]).minimum(stop)
    return torch.stack([start, stop], dim=-1).int()


def plot_shifted_mask(mask: np.ndarray, *, ax: Axes | None = None) -> Figure:
    """`mask` is bool [2, queries, keys], for the lower and the upper half of the heads."""
    figure, ax = figure_and_axes(ax, 6.4, 4.0)
    shades = {
        "skipped": "0.88",
        "lower half of the heads": colour(5),
        "upper half": colour(4),
        "all heads": colour(2),
    }
    kinds = np.ma.masked_array(mask[0] + 2 * mask[1], ~np.tri(mask.shape[1], dtype=bool))
    colours = ListedColormap(list(shades.values()))
    ax.imshow(kinds, cmap=colours, vmin=-0.5, vmax=3.5, interpolation="nearest")
    ax.set(xlabel="key position", ylabel="query position", title="Who sees which key")
    handles = [Rectangle((0, 0), 1, 1, color=shade, label=label) for label, shade in shades.items()]
    legend(ax, handles=handles[::-1], loc="upper right")
    return figure
