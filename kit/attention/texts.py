"""Where each text starts in a call whose rows are padded or packed, and its tokens' indices."""

from dataclasses import replace

import torch
from torch import Tensor

from kit.attention.call import AttentionCall, TextIndices

HIDING_BIAS = -1e4  # in a mask of floats, this or less hides a key


def own_slots(call: AttentionCall) -> Tensor:
    """[Tq]: each query's own place among the text's keys."""
    return torch.arange(call.q.shape[2], device=call.q.device) + (call.q_start - call.k_start)


def text_starts(call: AttentionCall) -> Tensor:
    """[B or 1, Tq]: where among the keys each query's text starts.

    It is negative once a cache has dropped that key. A packed text starts at a token from which
    on no query sees an earlier key.
    """
    own = own_slots(call)
    origins = torch.as_tensor(call.origins - call.k_start, device=own.device).view(-1, 1)
    first_seen = _first_seen_keys(call) if len(own) > 1 else None
    if first_seen is None:
        return origins.expand(-1, len(own))
    earliest_from_here = first_seen.flip(1).cummin(dim=1).values.flip(1)
    is_start = earliest_from_here >= own
    if call.chunked:  # a chunk starts in the same way, so only the positions tell them apart
        is_start = is_start & position_jumps(call)
    return torch.where(is_start & (first_seen == own), own, origins).cummax(dim=1).values


def position_jumps(call: AttentionCall) -> Tensor:
    """Bool [B or 1, Tq]: where the call's `position_ids`, if it has any, do not rise by 1."""
    positions = call.position_ids
    if positions is None or positions.ndim != 2:
        return torch.zeros(1, call.q.shape[2], dtype=torch.bool, device=call.q.device)
    return positions.diff(prepend=positions[:, :1] - 1) != 1


def with_text_indices(call: AttentionCall, tuned: int, origins: int | Tensor) -> AttentionCall:
    """`call`, with each token's index in its own text. Left padding and tuned tokens get 0.

    The sequence opens with `tuned` tokens that peft has put there. No row's text starts before
    its entry in `origins`.
    """
    device = call.q.device
    earliest = torch.as_tensor(origins, device=device).view(-1, 1) - call.k_start
    starts = torch.maximum(text_starts(call), earliest)
    queries = (own_slots(call) - starts).clamp(min=0)
    key_count = call.k.shape[2] - call.prefix
    if key_count == call.q.shape[2]:
        keys = queries
    else:  # a row with a cache holds one text
        keys = (torch.arange(key_count, device=device) - starts[:, -1:]).clamp(min=0)
        # A static cache's empty slots are hidden, and their indices could overrun a user's table.
        keys = torch.minimum(keys, queries[:, -1:])
    tuned_queries = tuned_keys = 0
    if tuned:  # reading these waits for the device
        tuned_queries = max(tuned - int(call.q_start), 0)
        tuned_keys = max(tuned - int(call.k_start), 0)
    return replace(call, indices=TextIndices(queries, keys, tuned_queries, tuned_keys))


def _first_seen_keys(call: AttentionCall) -> Tensor | None:
    """[B or 1, Tq]: the first key that the model shows each query, or Tk if it shows none."""
    if call.dense_mask is not None:
        mask = call.dense_mask[..., call.prefix :]
        if mask.dtype != torch.bool:
            mask = mask > HIDING_BIAS
        seen = mask.any(dim=1)
        return torch.where(seen.any(dim=2), seen.byte().argmax(dim=2), call.k.shape[2])
    if call.model_spans is None:
        return None
    first, stop = call.model_spans[:, 0].long().unbind(dim=-1)
    return torch.where(first < stop, first, call.k.shape[2])
