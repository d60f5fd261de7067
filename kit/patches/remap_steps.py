"""The steps by which a remapping changes one layer's attention call."""

import math
from dataclasses import dataclass, replace
from functools import partial

import torch
from torch import Tensor, nn

from kit.attention.call import AttentionCall, Part, Stage
from kit.attention.interface import attention_state
from kit.attention.kernel_choice import NO_HOLES
from kit.attention.texts import own_slots, position_jumps, text_starts, with_text_indices
from kit.errors import KitError
from kit.kernels.sdpa import is_capturing
from kit.kernels.user_functions import name_of, needs_gradient
from kit.model.layers import Layer
from kit.model.rope import RopeLayout, follows_length
from kit.patches.passes import Passes
from kit.patches.position_checks import WholePass, watched_positions
from kit.rope.position_mod import (
    PositionAt,
    PositionMod,
    Positions,
    as_positions,
    check_finite,
    new_positions,
    position_at,
)


@dataclass(frozen=True)
class Remap:
    """Splits a call into a near part, as it was, and a far part at other positions.

    With a `window` of 0 there is only the far part. Rotations add, so that part rotates the
    model's own q and k by the change in position. A cache therefore keeps its ordinary keys.
    """

    position_mod: PositionMod
    window: int
    layer: Layer
    passes: Passes
    stage = Stage.POSITIONS
    needs_whole_cache = True

    @property
    def stays_eager(self) -> bool:
        return follows_length(self.layer.rope)

    def __call__(self, module: nn.Module, call: AttentionCall) -> AttentionCall:
        _check_supported(module, call)
        given = self.passes.current.position_ids
        if call.chunked and call.position_ids is None and given is not None:
            call = replace(call, position_ids=given.to(call.q.device))
        (part,) = call.parts
        # Each query's own slot among the keys, and the keys that the model lets it see. All three
        # are [B or 1, H or 1, Tq].
        own = own_slots(call)[None, None]
        if part.spans is None:
            first, stop = torch.zeros_like(own), own + 1
        else:
            first, stop = part.spans.unbind(dim=-1)
        _check_positions(call, own, first, stop)
        if call.k.shape[2] <= self.window:
            return call

        layout = self.layer.heads.layout
        far = part if layout is None else self._moved(call, layout)
        if far is None:
            return call
        if not self.window:
            return _with_parts(call, far)
        near_start = (own - self.window + 1).clamp(first, stop)
        near = replace(part, spans=_spans(near_start, stop))
        return _with_parts(call, near, replace(far, spans=_spans(first, near_start)))

    def _moved(self, call: AttentionCall, layout: RopeLayout) -> Part | None:
        """The call's part with its q and k at their new positions, or None if nothing moves."""
        text = with_text_indices(call, 0, 0).text
        q_pos, k_pos = as_positions(text.queries), as_positions(text.keys)
        frequencies = _frequencies(self.layer, call)
        heads, kv_heads = call.q.shape[1], call.k.shape[1]
        at = position_at(self.layer.index, heads, kv_heads, frequencies.shape[3], call.q.device)
        new_q_pos, new_k_pos = self._new_positions(call, q_pos, k_pos, at)
        if new_q_pos is q_pos and new_k_pos is k_pos:
            return None

        # The model may count from elsewhere, as from the start of a row's padding.
        offsets = as_positions(_model_positions(call)) - q_pos
        q_angles = _further_angles(q_pos + offsets, new_q_pos + offsets, frequencies)
        q = _rotated(call.q, q_angles, layout)
        if new_k_pos is k_pos:
            angles = q_angles.detach(), q_angles.new_zeros(1, 1, 1, 1)
            return replace(call.parts[0], q=q, angles=angles)

        if call.k.shape[2] > call.q.shape[2]:  # a row with a cache holds one text
            offsets = offsets[:, :, -1:]
        new_k_pos = _by_kv_head(new_k_pos, call.group)
        k_angles = _further_angles(k_pos + offsets, new_k_pos + offsets, frequencies)
        k = _rotated(_with_heads(call.k, k_angles.shape[1]), k_angles, layout)
        return replace(call.parts[0], q=q, k=k, angles=(q_angles.detach(), k_angles.detach()))

    def _new_positions(
        self, call: AttentionCall, q_pos: Tensor, k_pos: Tensor, at: PositionAt
    ) -> Positions:
        """Returning `q_pos` or `k_pos` itself says that those tokens stay as they are."""
        new_q_pos, new_k_pos = self.position_mod(q_pos, k_pos, at)
        assert isinstance(new_q_pos, Tensor) and isinstance(new_k_pos, Tensor)
        return new_q_pos, new_k_pos


@dataclass(frozen=True)
class OwnRemap(Remap):
    """A `Remap` by a user's function, which is checked in every pass."""

    reads_ahead: bool

    @property
    def stays_eager(self) -> bool:
        """Compiled code would read past the end of a table, and skip a function's side effects."""
        return True

    def __call__(self, module: nn.Module, call: AttentionCall) -> AttentionCall:
        witness = partial(self.passes.witness, self.layer.index)
        return super().__call__(module, replace(call, witnesses=(*call.witnesses, witness)))

    def _new_positions(
        self, call: AttentionCall, q_pos: Tensor, k_pos: Tensor, at: PositionAt
    ) -> Positions:
        if call.q.shape[2] == 1 and is_capturing(call.q):
            return new_positions(self.position_mod, q_pos, k_pos, at, len(call.q))
        return self._checked_positions(call, q_pos, k_pos, at)

    @torch.compiler.disable(reason="the kit checks what a position_mod returns")
    def _checked_positions(
        self, call: AttentionCall, q_pos: Tensor, k_pos: Tensor, at: PositionAt
    ) -> Positions:
        arguments = self.position_mod, q_pos, k_pos, at, len(call.q)
        queries = [] if self.reads_ahead else _queries_to_check(call)
        if queries:
            positions, is_causal = watched_positions(*arguments)
        else:
            positions, is_causal = new_positions(*arguments), True
        check_finite(self.position_mod, positions, at.layer)
        if not is_causal:
            whole = WholePass(*arguments, cached=int(call.q_start - call.k_start))
            is_causal = whole.agrees_with_decoding(queries)
        if not is_causal:
            raise KitError(
                f"The position_mod {name_of(self.position_mod)} lets later tokens, padding or "
                f"other texts move a token in layer {at.layer}, so this pass would differ from "
                "decoding its text alone, with one query and the keys up to it. The usual cause is "
                "a use of the tensors' length, or a max, mean or sum along the tokens. Place each "
                "token by its own position, and draw noise with torch.rand_like. If you mean to "
                "read ahead, pass reads_ahead=True."
            )
        new_q_pos, new_k_pos = positions
        if needs_gradient(new_q_pos, new_k_pos):
            return new_q_pos, new_k_pos
        stays = (new_q_pos == q_pos).all() & (new_k_pos == k_pos).all()
        return (q_pos, k_pos) if stays else (new_q_pos, new_k_pos)


@dataclass(frozen=True)
class OnlySinks:
    """Hides every far key but the first `count` of its text.

    `windowed` says that the layer has a sliding window or chunks of its own.
    """

    count: int
    windowed: bool
    stage = Stage.POSITIONS

    def __call__(self, module: nn.Module, call: AttentionCall) -> AttentionCall:
        near, far = call.parts[0], call.parts[-1]
        if far is near or far.spans is None:
            return call
        origins = text_starts(call)
        if not self.windowed:  # a cache that drops keys has kept the sinks in its first slots
            origins = origins.clamp(min=0)
        first, stop = far.spans.unbind(dim=-1)
        end_of_sinks = (origins[:, None] + self.count).clamp(first, stop)
        return replace(call, parts=(near, replace(far, spans=_spans(first, end_of_sinks))))


@dataclass(frozen=True)
class Damping:
    """Lowers the far scores of a query that has more far keys than any had in training."""

    strength: float
    trained_far_keys: int
    stage = Stage.POSITIONS

    def __call__(self, module: nn.Module, call: AttentionCall) -> AttentionCall:
        near, far = call.parts[0], call.parts[-1]
        if far is near or far.spans is None:
            return call
        first, stop = far.spans.unbind(dim=-1)
        excess = (stop - first) / self.trained_far_keys
        bias = -self.strength * excess.clamp(min=1).log()
        return replace(call, parts=(near, replace(far, bias=bias)))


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


def _queries_to_check(call: AttentionCall) -> list[int]:
    """A decoding step has nothing ahead of it, but its cache may have dropped the first keys."""
    last = call.q.shape[2] - 1
    if last == 0:
        return [0] if call.k_start else []
    return sorted({min(2, last - 1), last // 2, last - 1})


def _model_positions(call: AttentionCall) -> Tensor:
    """[B or 1, Tq]: the positions at which the model has rotated the queries."""
    if call.position_ids is not None and call.position_ids.ndim == 2:
        return call.position_ids
    return (own_slots(call) + call.k_start)[None]


def _frequencies(layer: Layer, call: AttentionCall) -> Tensor:
    """fp32 [B or 1, 1, 1, pairs]: this call's frequencies. Some scalings follow a row's length."""
    lengths = [1]
    if follows_length(layer.rope):
        lengths = (_model_positions(call).amax(dim=-1) + 1).tolist()
    rows = [layer.frequencies(length).to(call.q.device) for length in lengths]
    return torch.stack(rows)[:, None, None]


def _further_angles(old: Tensor, new: Tensor, frequencies: Tensor) -> Tensor:
    """The fp32 angles that take a token from position `old`, where the model put it, to `new`.

    The model rounds its own angles to fp32, by up to 0.004 at 128,000 tokens. This takes that back.
    """
    applied = old.float() * frequencies
    return (new * frequencies - applied).remainder(math.tau).float()


def _rotated(x: Tensor, angles: Tensor, layout: RopeLayout) -> Tensor:
    """`angles` is [B or 1, H or 1, T, pairs]. `rotate` shares angles along one axis: a new one."""
    return layout.rotate(x[:, None], angles)[:, 0]


def _by_kv_head(k_pos: Tensor, group: int) -> Tensor:
    """`k_pos` for each KV head, if the `group` query heads of each agree on it.

    Heads that need gradients stay apart, since each has its own even while their values agree.
    """
    if k_pos.shape[1] == 1 or group == 1 or needs_gradient(k_pos) or is_capturing(k_pos):
        return k_pos
    grouped = k_pos.unflatten(1, (-1, group))
    return grouped[:, :, 0] if (grouped == grouped[:, :, :1]).all() else k_pos


def _with_heads(x: Tensor, heads: int) -> Tensor:
    """K or V with at least so many `heads`."""
    return x.repeat_interleave(heads // x.shape[1], dim=1) if heads > x.shape[1] else x


def _with_parts(call: AttentionCall, *parts: Part) -> AttentionCall:
    """`call` with these `parts`. If the last has a K for each query head, all else must follow."""
    heads = parts[-1].k.shape[1]
    return replace(
        call,
        parts=tuple(replace(part, k=_with_heads(part.k, heads)) for part in parts),
        v=_with_heads(call.v, heads),
        kv_copies=heads // call.k.shape[1],
    )


def _spans(first: Tensor, stop: Tensor) -> Tensor:
    return torch.stack(torch.broadcast_tensors(first, stop), dim=-1).int()
