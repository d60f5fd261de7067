"""The attention function that patched models call, registered with transformers under the name "kit".

Registering changes no model. Patches hang three things on a layer's attention module: `_kit_kernels`, `_kit_steps`
and `_kit_observer`. With none of them, this is SDPA in memory linear in length.
"""

from dataclasses import dataclass
from functools import partial
from typing import Any

from torch import Tensor
from transformers import AttentionInterface, AttentionMaskInterface

from kit.attention.call import AttentionCall, Part
from kit.attention.kernel_choice import KernelChoice
from kit.attention.masks import read_mask, read_origins, span_mask
from kit.errors import KitError

IMPLEMENTATION = "kit"
PLAIN = KernelChoice()
# Sparse attention passes the keys that it chose under one of these names.
CHOSEN_KEYS = ("indices", "block_indices")


@dataclass(frozen=True)
class PendingQuery:
    """Queries whose rotation is left to the attention kernel.

    It is no tensor on purpose: a model that touches Q after RoPE fails, and cannot compute on unrotated Q.
    """

    unrotated: Tensor
    cos: Tensor
    sin: Tensor


def attend(
    module: Any, query: Tensor | PendingQuery, k: Tensor, v: Tensor, attention_mask: Tensor | None, **options: Any
) -> tuple[Tensor, None]:
    """transformers' attention interface: builds the call, applies the layer's steps, and runs it.

    It returns ([B, Tq, H, Dv], None). An observer gets the call, and a function that runs it.
    """
    kernels: KernelChoice = getattr(module, "_kit_kernels", PLAIN)
    steps, observer = getattr(module, "_kit_steps", ()), getattr(module, "_kit_observer", None)
    q = query.unrotated if isinstance(query, PendingQuery) else query
    call, rotation = build_call(module, q, k, v, attention_mask, options), {}
    with kernels.counting():
        if isinstance(query, PendingQuery):
            if kernels.fuses and not (steps or observer or call.obstacle):
                rotation = {"cos": query.cos, "sin": query.sin, "pairing": kernels.pairing}
            else:
                call = call.with_parts(q=kernels.rope(q, query.cos, query.sin).to(v.dtype))
        for step in steps:
            call = step(module, call)
        run = partial(call.run, kernels, **rotation)
        out = run() if observer is None else observer(call, run)
    return out.transpose(1, 2).contiguous(), None


def build_call(
    module: Any, q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, options: dict[str, Any]
) -> AttentionCall:
    """The call that the model itself asks for, from the arguments of transformers' attention interface."""
    if options.get("position_bias") is not None:
        raise KitError(f"{type(module).__name__} uses a position bias, which the kit's attention does not support.")
    if options.get("output_attentions"):
        raise KitError("A patched model does not build attention weights. Use kit.trace, or undo the patch.")
    spans, dense_mask, q_start, k_start = read_mask(mask, q.shape[2], k.shape[2])
    if chooses_keys(options) and dense_mask is None:  # with one, the model has already hidden the other keys
        raise KitError(f"{type(module).__name__} chooses its keys in a way that the kit's attention cannot follow.")
    causal = getattr(module, "is_causal", True) if options.get("is_causal") is None else options["is_causal"]
    return AttentionCall(
        parts=(Part(q.to(v.dtype), k.to(v.dtype), spans),),  # under autocast, a norm may leave these in fp32
        v=v,
        scale=q.shape[-1] ** -0.5 if options.get("scaling") is None else options["scaling"],
        softcap=options.get("softcap"),
        sinks=options.get("s_aux", options.get("sinks")),
        causal=causal and dense_mask is None,
        dropout=options.get("dropout") or 0.0,
        dense_mask=dense_mask,
        q_start=q_start,
        k_start=k_start,
        origins=read_origins(mask),
        position_ids=options.get("position_ids"),
    )


def chooses_keys(options: dict[str, Any]) -> bool:
    return any(options.get(name) is not None for name in CHOSEN_KEYS)


AttentionInterface.register(IMPLEMENTATION, attend)
AttentionMaskInterface.register(IMPLEMENTATION, span_mask)
