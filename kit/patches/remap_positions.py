"""`remap_positions`: attention that keeps short distances, and maps long ones into the trained range."""

import math
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, nn

from kit.attention.call import AttentionCall, Part, Stage
from kit.attention.interface import attention_state
from kit.attention.kernel_choice import NO_HOLES
from kit.attention.texts import own_slots, position_jumps, text_starts
from kit.errors import KitError
from kit.model.changes import all_or_nothing
from kit.model.layers import Layer, attention_layers
from kit.model.parts import find_decoder
from kit.model.rope import follows_length, model_rope
from kit.patches.patch import REMAP_POSITIONS, SCALE_ROPE, Patch, active_patches, undo_named
from kit.rope.remapping import Remapping, new_remapping


@dataclass(frozen=True)
class Remap:
    """Splits a call into a near part, as it was, and a far part whose queries and keys are at other positions.

    Rotations add, so the far part rotates the model's own q and k by the change in position. A cache therefore keeps
    its ordinary keys. `windowed` says that the layer has a sliding window or chunks of its own.
    """

    remapping: Remapping
    layer: Layer
    windowed: bool
    stage = Stage.POSITIONS
    needs_whole_cache = True

    @property
    def stays_eager(self) -> bool:
        return follows_length(self.layer.rope)

    def __call__(self, module: nn.Module, call: AttentionCall) -> AttentionCall:
        remapping, (part,) = self.remapping, call.parts
        if call.dense_mask is not None:
            raise KitError(
                f"remap_positions does not support a mask with holes or a custom 4-D mask. {NO_HOLES}."
            )
        if attention_state(module).kernels.own_rope is not None:
            raise KitError(
                "remap_positions rotates queries and keys further in the model's own way, so it cannot "
                "follow the rope= that was given to use_kernels. Undo one of the two patches."
            )
        # Each query's own place among the keys, and the keys that the model lets it see: [B or 1, H or 1, Tq].
        own = own_slots(call)[None, None]
        first, stop = (own * 0, own + 1) if part.spans is None else part.spans.unbind(dim=-1)
        _check_positions(call, own, first, stop)
        origins = text_starts(call)
        if call.k.shape[2] <= remapping.window:
            return call

        edge = (own - remapping.window + 1).clamp(first, stop)
        far_stop = edge
        if remapping.kind == "sinks":
            # Unless the model's own window has passed them, dropped keys came after the sinks, which are kept first.
            far_stop = (
                (origins if self.windowed else origins.clamp(min=0))[:, None] + remapping.sinks
            ).clamp(first, edge)
        near = replace(part, spans=_spans(edge, stop))
        far = Part(*self._moved(call, own[0], origins), _spans(first, far_stop))
        if remapping.damping:
            excess = (far_stop - first) / (remapping.trained_length - remapping.window)
            far = replace(far, bias=-remapping.damping * excess.clamp(min=1).log())
        return replace(call, parts=(near, far))

    def _moved(self, call: AttentionCall, own: Tensor, origins: Tensor) -> tuple[Tensor, Tensor]:
        """The far part's q and k."""
        if (layout := self.layer.heads.layout) is None:  # the layer rotates nothing
            return call.q, call.k
        queries, frequencies = own - origins, _frequencies(self.layer, call)
        q = layout.rotate(
            call.q, (self.remapping.far_query_positions(queries) - queries)[..., None] * frequencies
        )
        if self.remapping.kind == "sinks":
            return q, call.k
        count = call.k.shape[2]  # Only a call with no cache can hold several texts in a row.
        keys = torch.arange(count, device=q.device) - (
            origins if count == q.shape[2] else origins[:, :1]
        )
        return q, layout.rotate(
            call.k, (self.remapping.far_key_positions(keys) - keys)[..., None] * frequencies
        )


class RemapPatch(Patch):
    """`remapping` has the options that were given or chosen."""

    remapping: Remapping


@all_or_nothing
def remap_positions(
    model: nn.Module,
    kind: str,
    *,
    window: int | None = None,
    factor: float | None = None,
    group: int | None = None,
    sinks: int | None = None,
    damping: float = 0.0,
    length: int | None = None,
    alone: bool = False,
) -> RemapPatch:
    """Read past the trained length with no training, by mapping distances of `window` or more into the trained range.

    "rerope" puts all far keys at distance `window`. "leaky" divides the distance beyond the window by `factor`, and
    "self_extend" gives each `group` of far tokens one position. "sinks" hides all far keys but the first `sinks`
    of the text, 4 by default. `damping=1` lowers far scores so that far keys together weigh no more than in training.

    By default `window` is half of the trained length, or for "sinks" all that the sinks leave of it. `factor` and
    `group` are by default large enough for texts of `length` tokens, or of four times the trained length.
    A remapping and a scaling stack, unless `alone=True` undoes the scaling.
    """
    options = {"factor": factor, "group": group, "sinks": sinks, "damping": damping}
    undo_named(model, SCALE_ROPE if alone else None)
    return remap_patch(model, kind, window=window, length=length, **options)._apply()


def remap_patch(model: nn.Module, kind: str, **options: Any) -> RemapPatch:
    """The patch of `remap_positions`, checked but not applied until a `with` block enters it."""
    layers, name = attention_layers(model), type(find_decoder(model)).__name__
    if (first := next((layer for layer in layers if layer.rope), None)) is None:
        raise KitError(f"{name} has no rotary embedding, so it has no positions to remap.")
    remapping, steps = (
        new_remapping(model_rope(model, first.heads.layer_type).trained_length, kind, **options),
        [],
    )
    for layer in layers:
        window = layer.window
        if (window or math.inf) <= remapping.window or (layer.rope is None and kind != "sinks"):
            continue
        if layer.rope is not None and layer.heads.layout is None:
            raise KitError(
                f"{name} changes its queries after it rotates them, so their positions cannot be remapped."
            )
        steps.append((layer.attention, Remap(remapping, layer, window is not None)))
    if not steps:
        raise KitError(
            f"No layer of {name} with a rotary embedding sees further than {remapping.window:,} tokens, because of "
            "the model's own sliding window. So there is nothing to remap, unless you choose a smaller window."
        )
    details = remapping.options | {
        "reach": f"{remapping.reach:,} tokens".replace("inf tokens", "any length")
    }
    patch = RemapPatch(REMAP_POSITIONS, model, steps=steps, details=details)
    patch.remapping = remapping
    return patch


def active_remapping(model: nn.Module) -> Remapping | None:
    return next(
        (patch.remapping for patch in active_patches(model) if isinstance(patch, RemapPatch)), None
    )


def _check_positions(call: AttentionCall, own: Tensor, first: Tensor, stop: Tensor) -> None:
    if call.q.shape[2] == 1 or torch.compiler.is_compiling():
        return
    sees_earlier = ((first < own) & (own < stop)).any(dim=1)
    if (position_jumps(call) & sees_earlier).any():
        raise KitError(
            "remap_positions needs position_ids that rise by 1 within each text. Leave them out."
        )


def _frequencies(layer: Layer, call: AttentionCall) -> Tensor:
    """[B or 1, 1, pairs]: the frequencies of this call, which under some scalings follow the length of each row."""
    lengths = [1]
    if follows_length(layer.rope):
        given = call.position_ids
        lengths = (
            [int(call.q_start) + call.q.shape[2]]
            if given is None
            else (given.amax(dim=-1) + 1).tolist()
        )
    return torch.stack([layer.frequencies(length).to(call.q.device) for length in lengths])[:, None]


def _spans(first: Tensor, stop: Tensor) -> Tensor:
    return torch.stack(torch.broadcast_tensors(first, stop), dim=-1).int()
