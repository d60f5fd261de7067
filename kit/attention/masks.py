"""transformers' attention masks, as the kernels' spans: two integers for each query, in place of a row."""

from typing import Any

import torch
from torch import Tensor
from transformers.masking_utils import causal_mask_function, prepare_padding_mask, sdpa_mask

ROWS_AT_ONCE = 512


def span_mask(
    batch_size: int,
    q_length: int,
    kv_length: int,
    q_offset: Any = 0,
    kv_offset: int = 0,
    mask_function: Any = causal_mask_function,
    attention_mask: Tensor | None = None,
    device: Any = "cpu",
    **options: Any,
) -> Tensor | None:
    """The mask in the smallest form that holds it. The arguments are those of transformers' `sdpa_mask`.

    None is the plain causal mask over a whole sequence. A bool [B, 1, Tq, Tk] is a mask that spans cannot hold: one
    with holes, or not causal. Any other is int32 [B, 1, 2 + Tq, 2]. Its first row says where the queries and the keys
    start in the sequence, and its second where the text does, which transformers tells no attention function. The
    rest are each query's first and one-past-last key, and are left out where the mask is plain causal. `read_mask`
    and `read_origins` take it apart.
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
    spans = torch.stack([torch.minimum(first, stop), stop], dim=-1).expand(batch_size, -1, -1)
    header = torch.stack([causal_stop[0] - 1 + kv_offset, torch.full_like(causal_stop[0], kv_offset)])
    origins = header.new_zeros(1) if attention_mask is None else attention_mask.byte().argmax(dim=1)
    mask = torch.cat([*(x.expand(batch_size, 1, 2) for x in (header, origins[:, None, None])), spans], dim=1).int()[
        :, None
    ]

    if torch.compiler.is_compiling():
        torch._assert_async(fits, "A compiled model on the kit's attention cannot take a mask with holes.")
        return mask
    if not fits:
        return dense(0, q_length)
    if ends_at_last_key and ((first == 0) & (stop == causal_stop)).all():
        return mask[:, :, :2] if kv_offset else None
    return mask


def read_mask(mask: Tensor | None, q_length: int, kv_length: int) -> tuple[Tensor | None, Tensor | None, Any, Any]:
    """(spans, dense mask, index of the first query, index of the first key), from `span_mask` or from a user."""
    if mask is None or mask.dtype != torch.int32:
        dense = None if mask is None else mask[..., :kv_length].expand(-1, -1, q_length, -1)
        return None, dense, kv_length - q_length, 0
    return mask[:, :, 2:] if mask.shape[2] > 2 else None, None, mask[0, 0, 0, 0], mask[0, 0, 0, 1]


def read_origins(mask: Tensor | None) -> Tensor | int:
    """The index in the whole sequence of each row's first real token: [B], or 0 for all rows."""
    return 0 if mask is None or mask.dtype != torch.int32 else mask[:, 0, 1, 0]


def _run_of(seen: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Along the last axis: where True starts, where it stops if it is one run, and whether it is."""
    first = seen.byte().argmax(dim=-1)
    runs = (seen[..., 1:] & ~seen[..., :-1]).sum(dim=-1) + seen[..., 0]
    return first, first + seen.sum(dim=-1), runs <= 1
