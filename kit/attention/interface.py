"""The attention function that patched models call, registered with transformers under the name "kit".

Registering changes no model. What a layer does is in the `AttentionState` on its attention module. With the default
one, this is SDPA in memory linear in length.
"""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from torch import Tensor, nn
from transformers import AttentionInterface, AttentionMaskInterface

from kit.attention.call import AttentionCall, Part, Step
from kit.attention.kernel_choice import KernelChoice
from kit.attention.masks import read_mask, span_mask
from kit.errors import KitError

IMPLEMENTATION = "kit"
STATE = "_kit"  # the one attribute that the kit adds to an attention module, and to a decoder
# Sparse attention passes the keys that it chose under one of these names.
CHOSEN_KEYS = ("indices", "block_indices")


@dataclass(frozen=True)
class AttentionState:
    """What the kit keeps on one attention module. An `observer` gets each call, and a function that runs it."""

    kernels: KernelChoice = field(default_factory=KernelChoice)
    steps: tuple[Step, ...] = ()  # in the order of their stages
    own_steps: tuple[Step, ...] = ()  # those of `steps` that belong to the model, and to no patch
    patched: bool = False
    observer: Callable[[AttentionCall, Callable[[], Tensor]], Tensor] | None = None


PLAIN = AttentionState()


def attention_state(module: nn.Module) -> AttentionState:
    return getattr(module, STATE, PLAIN)


@dataclass(frozen=True)
class PendingQuery:
    """Queries whose rotation is deferred to the attention kernel.

    It is no tensor on purpose: a model that touches Q after RoPE fails, and cannot compute on unrotated Q.
    """

    unrotated: Tensor
    cos: Tensor
    sin: Tensor


def attend(
    module: nn.Module, query: Tensor | PendingQuery, k: Tensor, v: Tensor, attention_mask: Tensor | None, **options: Any
) -> tuple[Tensor, None]:
    """Build the call, apply the layer's steps and run it. Like all such functions, it gives ([B, Tq, H, Dv], None)."""
    state = attention_state(module)
    kernels, steps, observer = state.kernels, state.steps, state.observer
    q = query.unrotated if isinstance(query, PendingQuery) else query
    call, rotation = build_call(module, q, k, v, attention_mask, options), {}
    with kernels.counting():
        if isinstance(query, PendingQuery):
            if kernels.fuses and not (steps or observer or call.fallback_reason):
                rotation = {"cos": query.cos, "sin": query.sin, "pairing": kernels.pairing}
            else:
                call = call.with_parts(q=kernels.rope(q, query.cos, query.sin).to(v.dtype))
        for step in steps:
            call = step(module, call)
        run = partial(call.run, kernels, **rotation)
        out = run() if observer is None else observer(call, run)
    return call.edit_output(out).transpose(1, 2).contiguous(), None


def build_call(
    module: nn.Module, q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, options: dict[str, Any]
) -> AttentionCall:
    """The call that the model itself asks for, from the arguments of transformers' attention interface."""
    if options.get("position_bias") is not None:
        raise KitError(f"{type(module).__name__} uses a position bias, which the kit's attention does not support.")
    if options.get("output_attentions"):
        raise KitError("A patched model does not build attention weights. Use kit.trace, or undo the patch.")
    seen = read_mask(mask, q.shape[2], k.shape[2])
    if chooses_keys(options) and seen.dense is None:  # with one, the model has already hidden the other keys
        raise KitError(f"{type(module).__name__} chooses its keys in a way that the kit's attention cannot follow.")
    causal = getattr(module, "is_causal", True) if options.get("is_causal") is None else options["is_causal"]
    return AttentionCall(
        parts=(Part(q.to(v.dtype), k.to(v.dtype), seen.spans),),  # under autocast, a norm may leave these in fp32
        v=v,
        scale=q.shape[-1] ** -0.5 if options.get("scaling") is None else options["scaling"],
        softcap=options.get("softcap"),
        sinks=options.get("s_aux", options.get("sinks")),
        causal=causal and seen.dense is None,
        dropout=options.get("dropout") or 0.0,
        dense_mask=seen.dense,
        q_start=seen.q_start,
        k_start=seen.k_start,
        origins=seen.origins,
        position_ids=options.get("position_ids"),
    )


def chooses_keys(options: dict[str, Any]) -> bool:
    return any(options.get(name) is not None for name in CHOSEN_KEYS)


AttentionInterface.register(IMPLEMENTATION, attend)
AttentionMaskInterface.register(IMPLEMENTATION, span_mask)
