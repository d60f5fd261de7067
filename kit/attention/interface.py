"""The attention function that patched models call, registered with transformers under the name "kit".

Registering changes no model. What a layer does is in the `AttentionState` on its attention module. With the default
one, this is SDPA in memory linear in length.

transformers' masks reach it as the kernels' spans: two integers for each query, in place of a row.
"""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor, nn
from transformers import AttentionInterface, AttentionMaskInterface
from transformers.masking_utils import causal_mask_function, prepare_padding_mask, sdpa_mask

from kit.attention.call import AttentionCall, Part, Step
from kit.attention.kernel_choice import KernelChoice
from kit.attention.run import run
from kit.errors import KitError
from kit.internals import in_backward_pass

NO_WEIGHTS = "A patched model does not build attention weights. Use kit.trace, or undo the patch."
PATCHES_CHANGED = (
    "The model's patches have changed since the forward pass, which activation checkpointing now runs again. "
    "Call backward() under the same patches, inside the same `with` block."
)
ROWS_AT_ONCE = 512
# The columns that a span mask has for each query. The last two are left out where the mask is plain causal.
QUERY = 0  # the query's index in the whole sequence, which transformers tells no attention function
FIRST_KEY = (
    1  # the index there of the first key, which is above 0 once a sliding cache has dropped some
)
ORIGIN = 2  # the index there of the row's first real token
SPAN_START = 3  # among this call's keys, the first that the query sees
SPAN_STOP = 4  # and one past the last
IMPLEMENTATION = "kit"
STATE = "_kit"  # the one attribute that the kit adds to an attention module, and to a decoder
# Sparse attention passes the keys that it chose under one of these names.
CHOSEN_KEYS = ("indices", "block_indices")


class Mask(NamedTuple):
    """A mask taken apart. The fields mean what those of `Part` and `AttentionCall` do."""

    spans: Tensor | None
    dense: Tensor | None
    q_start: int | Tensor
    k_start: int | Tensor = 0
    origins: int | Tensor = 0


def span_mask(
    batch_size: int,
    q_length: int,
    kv_length: int,
    q_offset: int | Tensor = 0,
    kv_offset: int = 0,
    mask_function: Callable[..., Tensor] = causal_mask_function,
    attention_mask: Tensor | None = None,
    device: torch.device | str = "cpu",
    **options: object,
) -> Tensor | None:
    """The mask in the smallest form that holds it. The arguments are those of transformers' `sdpa_mask`.

    None is the plain causal mask over a whole sequence. A bool [B, 1, Tq, Tk] is a mask that spans cannot hold: one
    with holes, or not causal. Any other is int32 [B, 1, Tq, columns], with the columns above for each query, because
    a family's code may slice or move its mask and so needs one tensor. `read_mask` takes any of these apart.
    """
    is_causal = mask_function is causal_mask_function
    # A static cache counts in a tensor, and ends in empty slots.
    ends_at_last_key = (
        not isinstance(q_offset, Tensor) and q_offset + q_length == kv_offset + kv_length
    )
    if is_causal and ends_at_last_key and attention_mask is None and kv_offset == 0:
        return None

    def dense(start: int, stop: int) -> Tensor:
        return sdpa_mask(
            batch_size=batch_size,
            q_length=stop - start,
            kv_length=kv_length,
            q_offset=q_offset + start,
            kv_offset=kv_offset,
            mask_function=mask_function,
            attention_mask=attention_mask,
            device=device,
            **options | {"allow_is_causal_skip": False, "allow_is_bidirectional_skip": False},
        )

    causal_stop = torch.arange(1, q_length + 1, device=device) + (q_offset - kv_offset)
    if not is_causal:
        # A window, packed texts or an overlay: measure transformers' own mask, a band of rows at a time.
        starts = range(0, q_length, ROWS_AT_ONCE)
        runs = [
            _run_of(dense(start, min(start + ROWS_AT_ONCE, q_length))[:, 0]) for start in starts
        ]
        first, stop, unbroken = (torch.cat(parts, dim=1) for parts in zip(*runs, strict=True))
        fits = (unbroken & (stop <= causal_stop)).all()
    else:
        real = torch.ones(1, kv_length, dtype=torch.bool, device=device)
        if attention_mask is not None:
            real = prepare_padding_mask(attention_mask, kv_length, kv_offset)[
                :, kv_offset : kv_offset + kv_length
            ]
        first, stop, unbroken = _run_of(real[:, None])
        stop, fits = torch.minimum(stop, causal_stop), unbroken.all()
    columns = {
        QUERY: causal_stop - 1 + kv_offset,
        FIRST_KEY: torch.full_like(causal_stop, kv_offset),
        ORIGIN: causal_stop * 0
        if attention_mask is None
        else attention_mask.byte().argmax(1, keepdim=True),
        SPAN_START: torch.minimum(first, stop),
        SPAN_STOP: stop,
    }
    mask = torch.stack(
        [column.expand(batch_size, q_length) for column in columns.values()], dim=-1
    ).int()[:, None]

    if torch.compiler.is_compiling():
        torch._assert_async(
            fits, "A compiled model on the kit's attention cannot take a mask with holes."
        )
        return mask
    if not fits:
        return dense(0, q_length)
    if ends_at_last_key and ((first == 0) & (stop == causal_stop)).all():
        return mask[..., :SPAN_START] if kv_offset else None
    return mask


def read_mask(mask: Tensor | None, q_length: int, kv_length: int) -> Mask:
    """`mask` comes from `span_mask`, or is a user's own 4-D mask."""
    if mask is None or mask.dtype != torch.int32:
        dense = None if mask is None else mask[..., :kv_length].expand(-1, -1, q_length, -1)
        return Mask(None, dense, kv_length - q_length)
    spans = mask[..., SPAN_START:].contiguous() if mask.shape[3] > SPAN_START else None
    first = mask[:, 0, 0]
    return Mask(spans, None, first[0, QUERY], first[0, FIRST_KEY], first[:, ORIGIN])


def _run_of(seen: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Along the last axis: where True starts, where it stops if it is one run, and whether it is."""
    first = seen.byte().argmax(dim=-1)
    runs = (seen[..., 1:] & ~seen[..., :-1]).sum(dim=-1) + seen[..., 0]
    return first, first + seen.sum(dim=-1), runs <= 1


class ActivePatch(Protocol):
    """What attention needs to know of a `kit.Patch`."""

    _has_run: bool


@dataclass(frozen=True)
class AttentionState:
    """What the kit keeps on one attention module.

    An `observer` gets each call and a function that runs it, and returns the output after `call.edit_output`.
    """

    kernels: KernelChoice = field(default_factory=KernelChoice)
    steps: tuple[Step, ...] = ()  # in the order of their stages
    own_steps: tuple[Step, ...] = ()  # those of `steps` that belong to the model, and to no patch
    patches: tuple[ActivePatch, ...] = ()  # those that act on this module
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
    module: nn.Module,
    query: Tensor | PendingQuery,
    k: Tensor,
    v: Tensor,
    attention_mask: Tensor | None,
    **options: object,
) -> tuple[Tensor, None]:
    """Build the call, apply the layer's steps and run it. Like all such functions, it gives ([B, Tq, H, Dv], None)."""
    state = attention_state(module)
    kernels, steps, observer = state.kernels, state.steps, state.observer
    if (
        not torch.compiler.is_compiling()
        and in_backward_pass()
        and not all(patch._has_run for patch in state.patches)
    ):
        raise KitError(PATCHES_CHANGED)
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
        attended = partial(run, call, kernels, **rotation)
        out = call.edit_output(attended()) if observer is None else observer(call, attended)
    return out.transpose(1, 2).contiguous(), None


def build_call(
    module: nn.Module, q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, options: dict[str, Any]
) -> AttentionCall:
    """The call that the model itself asks for, from the arguments of transformers' attention interface."""
    if options.get("position_bias") is not None:
        raise KitError(
            f"{type(module).__name__} uses a position bias, which the kit's attention does not support."
        )
    if options.get("output_attentions"):
        raise KitError(NO_WEIGHTS)
    seen = read_mask(mask, q.shape[2], k.shape[2])
    if (
        chooses_keys(options) and seen.dense is None
    ):  # with one, the model has already hidden the other keys
        raise KitError(
            f"{type(module).__name__} chooses its keys in a way that the kit's attention cannot follow."
        )
    causal = (
        getattr(module, "is_causal", True)
        if options.get("is_causal") is None
        else options["is_causal"]
    )
    return AttentionCall(
        parts=(
            Part(q.to(v.dtype), k.to(v.dtype), seen.spans),
        ),  # under autocast, a norm may leave these in fp32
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
        model_spans=seen.spans,
        chunked=_is_chunked(module),
    )


def _is_chunked(module: nn.Module) -> bool:
    config = getattr(module, "config", None)
    if not getattr(config, "attention_chunk_size", None):
        return False
    types = getattr(config, "layer_types", None)
    return not types or types[module.layer_idx] == "chunked_attention"


def chooses_keys(options: dict[str, object]) -> bool:
    return any(options.get(name) is not None for name in CHOSEN_KEYS)


AttentionInterface.register(IMPLEMENTATION, attend)
AttentionMaskInterface.register(IMPLEMENTATION, span_mask)
