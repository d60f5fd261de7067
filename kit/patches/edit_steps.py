"""The steps by which a user's functions join one layer's attention call."""

from collections import Counter
from dataclasses import dataclass, replace
from functools import partial

import torch
from torch import Tensor, nn

from kit.attention.call import At, AttentionCall, Stage
from kit.attention.kernel_choice import NO_HOLES, KernelChoice
from kit.attention.run import run
from kit.attention.texts import with_text_indices
from kit.errors import KitError
from kit.kernels.sdpa import is_capturing
from kit.patches.passes import Passes, numbered
from kit.patches.scalar_mods import ScalarMod
from kit.patches.tensor_mods import TensorMod

STAGES = {
    "qkv_mod": Stage.QKV,
    "score_mod": Stage.SCORES,
    "mask_mod": Stage.SCORES,
    "row_mod": Stage.SCORES,
    "output_mod": Stage.OUTPUT,
}


@dataclass(frozen=True)
class Edit:
    """One of a user's functions in one layer."""

    mod: ScalarMod | TensorMod
    layer: int
    passes: Passes
    tiles: Counter[str]
    # Compiled code would read past the end of a table, and skip a function's side effects.
    stays_eager = True
    needs_whole_cache = True

    @property
    def stage(self) -> Stage:
        return STAGES[self.mod.role]

    def __call__(self, module: nn.Module, call: AttentionCall) -> AttentionCall:
        call = self._with_indices(call)
        call = replace(call, witnesses=(*call.witnesses, partial(self.passes.witness, self.layer)))
        numbers = self.passes.text_numbers
        if isinstance(self.mod, ScalarMod):
            mod = Numbered(self.mod, numbers)
            if self.mod.role == "score_mod":
                return replace(call, score_mods=(*call.score_mods, mod.scores))
            counters = (*call.tile_counters, self.tiles)
            return replace(call, mask_mods=(*call.mask_mods, mod.mask), tile_counters=counters)
        if self.mod.role == "row_mod":
            return replace(call, row_mods=(*call.row_mods, RowEdit(self.mod, numbers)))
        if self.mod.role == "output_mod":
            edit = partial(_edit_output, self.mod, numbers, call)
            return replace(call, output_mods=(*call.output_mods, edit))
        return _edit_qkv(self.mod, numbers, call)

    def _with_indices(self, call: AttentionCall) -> AttentionCall:
        current = self.passes.current
        keys = call.k.shape[2] - call.prefix
        has_cache = call.q.shape[2] < keys
        # Such a mask does not say where a cache's keys lie. Behind tuned tokens, the pass does.
        has_every_key = current.mask is not None and current.mask.shape[1] == keys
        keys_are_lost = call.dense_mask is not None and has_cache and not has_every_key
        if keys_are_lost and self.stage != Stage.OUTPUT:
            raise KitError(
                "edit_attention does not support a KV cache together with a mask with holes. "
                f"{NO_HOLES}."
            )
        if call.chunked and call.position_ids is None and current.position_ids is not None:
            call = replace(call, position_ids=current.position_ids.to(call.q.device))
        if call.indices is None:
            call = with_text_indices(call, current.tuned, current.origins)
        return replace(call, layer=self.layer)


@dataclass(frozen=True)
class Numbered:
    """`mod` as a call takes it. `numbers` are those of `Passes.text_numbers`."""

    mod: ScalarMod
    numbers: Tensor | None

    def scores(self, scores: Tensor, at: At) -> Tensor:
        return self.mod([scores], _renumbered(at, self.numbers))

    def mask(self, at: At) -> Tensor:
        return self.mod([], _renumbered(at, self.numbers))


@dataclass(frozen=True)
class RowEdit:
    mod: TensorMod
    numbers: Tensor | None

    def __call__(self, scores: Tensor, at: At) -> Tensor:
        def weights(edited: Tensor) -> Tensor:
            return edited.masked_fill(scores.isneginf(), -torch.inf).softmax(dim=-1)

        return self.mod([scores], _renumbered(at, self.numbers), weights)[0]

    def unchecked(self) -> "RowEdit":
        return replace(self, mod=replace(self.mod, reads_ahead=True))


def _renumbered(at: At, numbers: Tensor | None) -> At:
    return replace(at, batch=numbered(numbers, at.batch))


def _edit_output(
    mod: TensorMod, numbers: Tensor | None, call: AttentionCall, out: Tensor
) -> Tensor:
    tuned = call.text.tuned_queries
    at = _renumbered(call.at(call.band()), numbers)
    at = replace(at, q_idx=at.q_idx[:, :, tuned:])
    (edited,) = mod([out[:, :, tuned:]], at, lambda x: x)
    return _behind(out, tuned, edited)


def _edit_qkv(mod: TensorMod, numbers: Tensor | None, call: AttentionCall) -> AttentionCall:
    if call.q.shape[2] < call.k.shape[2] and not is_capturing(call.q):
        # A static cache ends in empty slots.
        filled = int(call.q_start - call.k_start) + call.q.shape[2]
        call = call.with_parts(k=call.k[:, :, :filled])
        call = replace(call, v=call.v[:, :, :filled])
    queries, keys = call.text.tuned_queries, call.text.tuned_keys

    def with_edited(q: Tensor, k: Tensor, v: Tensor) -> AttentionCall:
        rotated = call.with_parts(q=_behind(call.q, queries, q), k=_behind(call.k, keys, k))
        return replace(rotated, v=_behind(call.v, keys, v))

    def attended(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        return run(replace(with_edited(q, k, v), dropout=0.0), KernelChoice())[:, :, queries:]

    at = _renumbered(call.at(call.band()), numbers)
    kv_head = torch.arange(call.k.shape[1], device=call.k.device).view(1, -1, 1, 1)
    at = replace(at, q_idx=at.q_idx[:, :, queries:], kv_idx=at.kv_idx[..., keys:], kv_head=kv_head)
    text = [call.q[:, :, queries:], call.k[:, :, keys:], call.v[:, :, keys:]]
    return with_edited(*mod(text, at, attended))


def _behind(x: Tensor, tuned: int, edited: Tensor) -> Tensor:
    """The first `tuned` tokens of `x`, which no edit gets, and then `edited`."""
    return torch.cat([x[:, :, :tuned], edited], dim=2) if tuned else edited
