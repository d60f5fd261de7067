"""A call's parts as the Triton kernels take them, with its `score_mods` and `mask_mods` folded in.

The kernels count key slots, and an edit counts each text's tokens. The step from one to the other
is written here in PyTorch, and is translated along with the user's functions.
"""

import functools
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from kit.attention.call import At, AttentionCall, Part
from kit.kernels.arguments import Options
from kit.kernels.launch import HAS_TRITON
from kit.kernels.user_functions import needs_gradient

if HAS_TRITON:
    from kit.kernels.translation.fuse import fuse

Locate = Callable[[Tensor, Tensor, Tensor, Tensor], At]  # from batch, head, position and key


class KernelPart(NamedTuple):
    q: Tensor
    k: Tensor
    options: Options  # with no learned sinks, which belong to the whole call
    bias: Tensor | None  # the part's own, unless the `score_mod` in `options` adds it


def kernel_parts(call: AttentionCall, derivative: bool = False) -> list[KernelPart]:
    """One for each of `call.parts`, or an `Untranslatable` error.

    A `score_mod` comes with its derivative if the call needs gradients, or with `derivative`.
    """
    return [_kernel_part(call, part, derivative) for part in call.parts]


def _kernel_part(call: AttentionCall, part: Part, derivative: bool) -> KernelPart:
    options = Options(
        spans=part.spans,
        cos=None,
        sin=None,
        sinks=None,
        pairing="halves",
        causal=call.causal,
        window=part.window,
        prefix=part.prefix,
        scale=call.scale,
        softcap=call.softcap,
        return_lse=False,
    )
    if not (call.score_mods or call.mask_mods):
        return KernelPart(part.q, part.k, options, part.bias)

    locate = _locator(call)
    score_mod = _score_mod(call, part.bias, locate) if call.score_mods else None
    mask_mod = _mask_mod(call, locate) if call.mask_mods else None
    derivative = derivative or needs_gradient(part.q, part.k, call.v, call.sinks)
    options, tiles = fuse(part.q, part.k, options, score_mod, mask_mod, derivative)
    for counter in call.tile_counters:
        counter.update(tiles)
    return KernelPart(part.q, part.k, options, None if call.score_mods else part.bias)


def _locator(call: AttentionCall) -> Locate:
    """With no mask from the model and no tuned tokens, a token's index is its slot."""
    heads_to_a_kv_head = call.group * call.kv_copies

    def by_slot(batch: Tensor, head: Tensor, position: Tensor, key: Tensor) -> At:
        return At(call.layer, batch, head, position, key, head // heads_to_a_kv_head)

    if not isinstance(call.origins, Tensor) and not call.tuned_keys:
        return by_slot

    queries, keys = (x.int().expand(len(call.q), -1) for x in (call.text.queries, call.text.keys))
    last = int(queries.max())

    def by_table(batch: Tensor, head: Tensor, position: Tensor, key: Tensor) -> At:
        # The clamps change no index. They tell the translation how large one can be.
        q_idx = queries[batch, _query(call, position)].clamp(0, last)
        kv_idx = keys[batch, (key - call.prefix).clamp(min=0)].clamp(0, last)
        return by_slot(batch, head, q_idx.long(), kv_idx.long())

    return by_table


def _query(call: AttentionCall, position: Tensor) -> Tensor:
    return (position - (call.k.shape[2] - call.q.shape[2])).clamp(min=0)


def _score_mod(call: AttentionCall, bias: Tensor | None, locate: Locate) -> Callable[..., Tensor]:
    def score_mod(
        score: Tensor, batch: Tensor, head: Tensor, position: Tensor, key: Tensor
    ) -> Tensor:
        if bias is not None:
            score = score + bias.expand(call.q.shape[:3])[batch, head, _query(call, position)]
        at = locate(batch, head, position, key)
        edited = score.clone()  # a function may work in place
        for mod in call.score_mods:
            edited = mod(edited, at).float()
        return torch.where(key < call.tuned_keys, score, edited) if call.tuned_keys else edited

    return score_mod


def _mask_mod(call: AttentionCall, locate: Locate) -> Callable[..., Tensor]:
    def mask_mod(batch: Tensor, head: Tensor, position: Tensor, key: Tensor) -> Tensor:
        at = locate(batch, head, position, key)
        seen = functools.reduce(torch.logical_and, [mod(at) for mod in call.mask_mods])
        return seen | (key < call.tuned_keys) if call.tuned_keys else seen

    return mask_mod
