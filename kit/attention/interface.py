"""The attention function that patched models call, registered with transformers as "kit".

Registering changes no model. What a layer does is in the `AttentionState` on its attention module.
With the default one, this is SDPA in memory linear in length.

transformers' masks reach it as the kernels' spans: two integers for each query, in place of a row.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor, nn
from transformers import AttentionInterface, AttentionMaskInterface
from transformers.masking_utils import causal_mask_function, prepare_padding_mask, sdpa_mask

from kit.attention.call import AttentionCall, Part, Step
from kit.attention.kernel_choice import KernelChoice, PendingQuery
from kit.attention.run import run
from kit.errors import KitError
from kit.internals import in_backward_pass

NO_WEIGHTS = "A patched model does not build attention weights. Use kit.trace, or undo the patch."
PATCHES_CHANGED = (
    "The model's patches have changed since the forward pass, which activation checkpointing now "
    "runs again. Call backward() under the same patches, inside the same `with` block."
)
ROWS_AT_ONCE = 512

# The columns that a span mask has for each query. The first three are indices in the whole
# sequence, which transformers tells no attention function. The last two are left out where the mask
# is plain causal.
QUERY = 0  # the query itself
FIRST_KEY = 1  # the first key, which is above 0 once a sliding cache has dropped some
ORIGIN = 2  # the row's first real token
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
    """The mask in the smallest form that holds it. The arguments are those of `sdpa_mask`.

    None is the plain causal mask over a whole sequence. A bool [B, 1, Tq, Tk] is a mask that spans
    cannot hold: one with holes, or not causal. Any other is int32 [B, 1, Tq, columns], with the
    columns above for each query, because a family's code may slice or move its mask and so needs
    one tensor. `read_mask` takes any of these apart.
    """
    is_causal = mask_function is causal_mask_function
    is_static = isinstance(q_offset, Tensor)  # such a cache also ends in empty slots
    ends_at_last_key = not is_static and q_offset + q_length == kv_offset + kv_length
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
    if is_causal:
        real = _real_keys(attention_mask, kv_length, kv_offset, device)
        first, stop, unbroken = _run_of(real[:, None])
        stop = torch.minimum(stop, causal_stop)
        fits = unbroken.all()
    else:  # a window, packed texts or an overlay
        first, stop, unbroken = _measure_runs(dense, q_length)
        fits = (unbroken & (stop <= causal_stop)).all()

    origins = torch.zeros_like(causal_stop)
    if attention_mask is not None:
        origins = attention_mask.byte().argmax(1, keepdim=True)
    columns = {
        QUERY: causal_stop - 1 + kv_offset,
        FIRST_KEY: torch.full_like(causal_stop, kv_offset),
        ORIGIN: origins,
        SPAN_START: torch.minimum(first, stop),
        SPAN_STOP: stop,
    }
    for_each_query = [column.expand(batch_size, q_length) for column in columns.values()]
    mask = torch.stack(for_each_query, dim=-1).int()[:, None]

    if torch.compiler.is_compiling():
        message = "A compiled model on the kit's attention cannot take a mask with holes."
        torch._assert_async(fits, message)
        return mask
    if not fits:
        return dense(0, q_length)
    if ends_at_last_key and ((first == 0) & (stop == causal_stop)).all():
        return mask[..., :SPAN_START] if kv_offset else None
    return mask


def read_mask(mask: Tensor | None, q_length: int, kv_length: int) -> Mask:
    """`mask` comes from `span_mask`, or is a user's own 4-D mask."""
    if mask is None:
        return Mask(None, None, kv_length - q_length)
    if mask.dtype != torch.int32:
        dense = mask[..., :kv_length].expand(-1, -1, q_length, -1)
        return Mask(None, dense, kv_length - q_length)
    spans = mask[..., SPAN_START:].contiguous() if mask.shape[3] > SPAN_START else None
    first = mask[:, 0, 0]
    return Mask(spans, None, first[0, QUERY], first[0, FIRST_KEY], first[:, ORIGIN])


def _real_keys(
    attention_mask: Tensor | None, kv_length: int, kv_offset: int, device: torch.device | str
) -> Tensor:
    """Bool [B or 1, Tk]: which of the call's keys are no padding."""
    if attention_mask is None:
        return torch.ones(1, kv_length, dtype=torch.bool, device=device)
    real = prepare_padding_mask(attention_mask, kv_length, kv_offset)
    return real[:, kv_offset : kv_offset + kv_length]


def _measure_runs(
    dense: Callable[[int, int], Tensor], q_length: int
) -> tuple[Tensor, Tensor, Tensor]:
    """`_run_of` transformers' own mask, of which `dense(start, stop)` builds a band of rows."""
    runs = []
    for start in range(0, q_length, ROWS_AT_ONCE):
        rows = dense(start, min(start + ROWS_AT_ONCE, q_length))
        runs.append(_run_of(rows[:, 0]))
    first, stop, unbroken = (torch.cat(parts, dim=1) for parts in zip(*runs, strict=True))
    return first, stop, unbroken


def _run_of(seen: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """On the last axis: where True starts, where it stops if it is one run, and whether it is."""
    first = seen.byte().argmax(dim=-1)
    runs = (seen[..., 1:] & ~seen[..., :-1]).sum(dim=-1) + seen[..., 0]
    return first, first + seen.sum(dim=-1), runs <= 1


class ActivePatch(Protocol):
    """What attention needs to know of a `kit.Patch`."""

    _has_run: bool


@dataclass(frozen=True)
class AttentionState:
    """What the kit keeps on one attention module.

    An `observer` gets each call and a function that runs it, and returns the output after
    `call.edit_output`.
    """

    kernels: KernelChoice = field(default_factory=KernelChoice)
    steps: tuple[Step, ...] = ()  # in the order of their stages
    own_steps: tuple[Step, ...] = ()  # those of `steps` that belong to the model, and to no patch
    patches: tuple[ActivePatch, ...] = ()  # those that act on this module
    observer: Callable[[AttentionCall, Callable[[], Tensor]], Tensor] | None = None


PLAIN = AttentionState()


def attention_state(module: nn.Module) -> AttentionState:
    return getattr(module, STATE, PLAIN)


def attend(
    module: nn.Module,
    query: Tensor | PendingQuery,
    k: Tensor,
    v: Tensor,
    attention_mask: Tensor | None,
    **options: object,
) -> tuple[Tensor, None]:
    """Build the call, apply the layer's steps and run it.

    Like each of transformers' attention functions, it returns ([B, Tq, H, Dv], None).
    """
    state = attention_state(module)
    kernels = state.kernels
    is_recomputing = not torch.compiler.is_compiling() and in_backward_pass()
    if is_recomputing and not all(patch._has_run for patch in state.patches):
        raise KitError(PATCHES_CHANGED)

    pending = query if isinstance(query, PendingQuery) else None
    q = query.unrotated if isinstance(query, PendingQuery) else query
    call = build_call(module, q, k, v, attention_mask, options)
    with kernels.counting():
        if pending is not None and not _fuses_rotation(state, call):
            call = call.with_parts(q=kernels.rope(q, pending.cos, pending.sin).to(v.dtype))
            pending = None
        for step in state.steps:
            call = step(module, call)
        if state.observer is None:
            out = call.edit_output(run(call, kernels, pending))
        else:
            out = state.observer(call, partial(run, call, kernels))
    return out.transpose(1, 2).contiguous(), None


def _fuses_rotation(state: AttentionState, call: AttentionCall) -> bool:
    """Whether the attention kernel can rotate Q, because nothing else reads it."""
    return state.kernels.fuses and not (state.steps or state.observer or call.fallback_reason)


def build_call(
    module: nn.Module,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Tensor | None,
    options: Mapping[str, Any],
) -> AttentionCall:
    """The call that the model asks for. `options` are whatever keywords its family passes."""
    name = type(module).__name__
    if options.get("position_bias") is not None:
        raise KitError(f"{name} uses a position bias, which the kit's attention does not support.")
    if options.get("output_attentions"):
        raise KitError(NO_WEIGHTS)
    seen = read_mask(mask, q.shape[2], k.shape[2])
    # With a dense mask, the model has already hidden the keys that it did not choose.
    if chooses_keys(options) and seen.dense is None:
        raise KitError(f"{name} chooses its keys in a way that the kit's attention cannot follow.")

    causal = options.get("is_causal")
    if causal is None:
        causal = getattr(module, "is_causal", True)
    scale = options.get("scaling")
    if scale is None:
        scale = q.shape[-1] ** -0.5
    q, k = q.to(v.dtype), k.to(v.dtype)  # under autocast, a norm may leave these in fp32
    return AttentionCall(
        parts=(Part(q, k, seen.spans),),
        v=v,
        scale=scale,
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


def chooses_keys(options: Mapping[str, object]) -> bool:
    return any(options.get(name) is not None for name in CHOSEN_KEYS)


AttentionInterface.register(IMPLEMENTATION, attend)
AttentionMaskInterface.register(IMPLEMENTATION, span_mask)
