"""transformers' attention masks, as the kernels' spans: two integers for each query, in place of a row."""

from collections.abc import Callable
from enum import IntEnum
from typing import NamedTuple

import torch
from torch import Tensor
from transformers.masking_utils import causal_mask_function, prepare_padding_mask, sdpa_mask

ROWS_AT_ONCE = 512


class Column(IntEnum):
    """What a span mask holds for each query. The span is left out where the mask is plain causal."""

    QUERY = 0  # the query's index in the whole sequence, which transformers tells no attention function
    FIRST_KEY = 1  # the index there of the first key, which is above 0 once a sliding cache has dropped some
    ORIGIN = 2  # the index there of the row's first real token
    SPAN_START = 3  # among this call's keys, the first that the query sees
    SPAN_STOP = 4  # and one past the last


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
    with holes, or not causal. Any other is int32 [B, 1, Tq, columns], with a row of `Column`s for each query, because
    a family's code may slice or move its mask and so needs one tensor. `read_mask` takes any of these apart.
    """
    is_causal = mask_function is causal_mask_function
    # A static cache counts in a tensor, and ends in empty slots.
    ends_at_last_key = not isinstance(q_offset, Tensor) and q_offset + q_length == kv_offset + kv_length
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
        runs = [_run_of(dense(start, min(start + ROWS_AT_ONCE, q_length))[:, 0]) for start in starts]
        first, stop, unbroken = (torch.cat(parts, dim=1) for parts in zip(*runs, strict=True))
        fits = (unbroken & (stop <= causal_stop)).all()
    else:
        real = torch.ones(1, kv_length, dtype=torch.bool, device=device)
        if attention_mask is not None:
            real = prepare_padding_mask(attention_mask, kv_length, kv_offset)[:, kv_offset : kv_offset + kv_length]
        first, stop, unbroken = _run_of(real[:, None])
        stop, fits = torch.minimum(stop, causal_stop), unbroken.all()
    columns = {
        Column.QUERY: causal_stop - 1 + kv_offset,
        Column.FIRST_KEY: torch.full_like(causal_stop, kv_offset),
        Column.ORIGIN: causal_stop * 0 if attention_mask is None else attention_mask.byte().argmax(1, keepdim=True),
        Column.SPAN_START: torch.minimum(first, stop),
        Column.SPAN_STOP: stop,
    }
    mask = torch.stack([columns[column].expand(batch_size, q_length) for column in Column], dim=-1).int()[:, None]

    if torch.compiler.is_compiling():
        torch._assert_async(fits, "A compiled model on the kit's attention cannot take a mask with holes.")
        return mask
    if not fits:
        return dense(0, q_length)
    if ends_at_last_key and ((first == 0) & (stop == causal_stop)).all():
        return mask[..., : Column.SPAN_START] if kv_offset else None
    return mask


def read_mask(mask: Tensor | None, q_length: int, kv_length: int) -> Mask:
    """`mask` comes from `span_mask`, or is a user's own 4-D mask."""
    if mask is None or mask.dtype != torch.int32:
        dense = None if mask is None else mask[..., :kv_length].expand(-1, -1, q_length, -1)
        return Mask(None, dense, kv_length - q_length)
    spans = mask[..., Column.SPAN_START :].contiguous() if mask.shape[3] == len(Column) else None
    first = mask[:, 0, 0]
    return Mask(spans, None, first[0, Column.QUERY], first[0, Column.FIRST_KEY], first[:, Column.ORIGIN])


def _run_of(seen: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Along the last axis: where True starts, where it stops if it is one run, and whether it is."""
    first = seen.byte().argmax(dim=-1)
    runs = (seen[..., 1:] & ~seen[..., :-1]).sum(dim=-1) + seen[..., 0]
    return first, first + seen.sum(dim=-1), runs <= 1
