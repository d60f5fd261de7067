"""`remap_positions`: keep short distances, and map long ones into the trained range."""

import math
from dataclasses import dataclass, replace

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
    """Splits a call into a near part, as it was, and a far part at other positions.

    Rotations add, so the far part rotates the model's own q and k by the change in position. A
    cache therefore keeps its ordinary keys. `windowed` says that the layer has a sliding window or
    chunks of its own.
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
        _check_supported(module, call)
        remapping = self.remapping
        (part,) = call.parts
        # Each query's own slot among the keys, and the keys that the model lets it see. All three
        # are [B or 1, H or 1, Tq].
        own = own_slots(call)[None, None]
        if part.spans is None:
            first, stop = torch.zeros_like(own), own + 1
        else:
            first, stop = part.spans.unbind(dim=-1)
        _check_positions(call, own, first, stop)
        if call.k.shape[2] <= remapping.window:
            return call

        origins = text_starts(call)
        near_start = (own - remapping.window + 1).clamp(first, stop)
        far_stop = near_start
        if remapping.kind == "sinks":
            far_stop = self._end_of_sinks(origins).clamp(first, near_start)
        near = replace(part, spans=_spans(near_start, stop))
        far = Part(*self._moved(call, own[0], origins), _spans(first, far_stop))
        if remapping.damping:
            excess = (far_stop - first) / (remapping.trained_length - remapping.window)
            far = replace(far, bias=-remapping.damping * excess.clamp(min=1).log())
        return replace(call, parts=(near, far))

    def _end_of_sinks(self, origins: Tensor) -> Tensor:
        """The slot after each text's first tokens, which the kind "sinks" keeps in view."""
        if not self.windowed:  # a cache that drops keys has kept these in its first slots
            origins = origins.clamp(min=0)
        return origins[:, None] + self.remapping.sinks

    def _moved(self, call: AttentionCall, own: Tensor, origins: Tensor) -> tuple[Tensor, Tensor]:
        """The far part's q and k."""
        layout = self.layer.heads.layout
        if layout is None:  # the layer rotates nothing
            return call.q, call.k
        frequencies = _frequencies(self.layer, call)
        queries = own - origins
        query_moves = self.remapping.far_query_positions(queries) - queries
        q = layout.rotate(call.q, query_moves[..., None] * frequencies)
        if self.remapping.kind == "sinks":
            return q, call.k

        count = call.k.shape[2]
        # Only a call with no cache can hold several texts in a row.
        key_origins = origins if count == q.shape[2] else origins[:, :1]
        keys = torch.arange(count, device=q.device) - key_origins
        key_moves = self.remapping.far_key_positions(keys) - keys
        return q, layout.rotate(call.k, key_moves[..., None] * frequencies)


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
    """Read past the trained length with no training, by mapping far distances into that range.

    A key is far if it is `window` or more tokens back. Nearer keys keep their true distance.

    Args:
        model: The model to patch. It must have a rotary embedding.
        kind: "rerope" puts all far keys at distance `window`. "leaky" divides the distance beyond
            the window by `factor`. "self_extend" gives each `group` of far tokens one position.
            "sinks" hides all far keys but the text's first few.
        window: By default half of the trained length, or for "sinks" all that the first tokens
            leave of it.
        factor: For "leaky". By default it is large enough for texts of `length` tokens.
        group: For "self_extend". By default it is large enough for texts of `length` tokens.
        sinks: For "sinks": how many of the text's first tokens stay in view, 4 by default.
        damping: At 1, far scores are lowered so that far keys together weigh no more than in
            training.
        length: The longest text to allow for, by default four times the trained length.
        alone: Undo any `scale_rope`. Otherwise the two stack.

    Returns:
        The active patch, whose `remapping` has the options that were given or chosen.

    Example:
        >>> with kit.remap_positions(model, "self_extend", window=16, group=4):
        ...     kit.perplexity(model, ids)
    """
    if alone:
        undo_named(model, SCALE_ROPE)
    options = {"factor": factor, "group": group, "sinks": sinks, "damping": damping}
    return remap_patch(model, kind, window=window, length=length, **options)._apply()


def remap_patch(
    model: nn.Module,
    kind: str,
    *,
    window: int | None = None,
    length: int | None = None,
    **options: object,
) -> RemapPatch:
    """The patch of `remap_positions`, checked but not applied until a `with` block enters it."""
    layers = attention_layers(model)
    name = type(find_decoder(model)).__name__
    rotating = [layer for layer in layers if layer.rope is not None]
    if not rotating:
        raise KitError(f"{name} has no rotary embedding, so it has no positions to remap.")
    trained_length = model_rope(model, rotating[0].heads.layer_type).trained_length
    remapping = new_remapping(trained_length, kind, window=window, length=length, **options)

    steps = []
    # "sinks" also hides keys, which matters to a layer that rotates nothing.
    for layer in layers if kind == "sinks" else rotating:
        own_window = layer.window
        if own_window is not None and own_window <= remapping.window:
            continue
        if layer.rope is not None and layer.heads.layout is None:
            raise KitError(
                f"{name} changes its queries after it rotates them, so their positions cannot be "
                "remapped."
            )
        steps.append((layer.attention, Remap(remapping, layer, own_window is not None)))
    if not steps:
        raise KitError(
            f"No layer of {name} with a rotary embedding sees further than {remapping.window:,} "
            "tokens, because of the model's own sliding window. So there is nothing to remap, "
            "unless you choose a smaller window."
        )

    reach = "any length" if math.isinf(remapping.reach) else f"{remapping.reach:,} tokens"
    details = {**remapping.options, "reach": reach}
    patch = RemapPatch(REMAP_POSITIONS, model, steps=steps, details=details)
    patch.remapping = remapping
    return patch


def active_remapping(model: nn.Module) -> Remapping | None:
    for patch in active_patches(model):
        if isinstance(patch, RemapPatch):
            return patch.remapping
    return None


def _check_supported(module: nn.Module, call: AttentionCall) -> None:
    if call.dense_mask is not None:
        raise KitError(
            f"remap_positions does not support a mask with holes or a custom 4-D mask. {NO_HOLES}."
        )
    if attention_state(module).kernels.own_rope is not None:
        raise KitError(
            "remap_positions rotates queries and keys further in the model's own way, so it cannot "
            "follow the rope= that was given to use_kernels. Undo one of the two patches."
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
    """[B or 1, 1, pairs]: this call's frequencies. Some scalings follow each row's length."""
    if not follows_length(layer.rope):
        lengths = [1]
    elif call.position_ids is None:
        lengths = [int(call.q_start) + call.q.shape[2]]
    else:
        lengths = (call.position_ids.amax(dim=-1) + 1).tolist()
    rows = [layer.frequencies(length).to(call.q.device) for length in lengths]
    return torch.stack(rows)[:, None]


def _spans(first: Tensor, stop: Tensor) -> Tensor:
    return torch.stack(torch.broadcast_tensors(first, stop), dim=-1).int()
