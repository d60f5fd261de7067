"""Attention in plain PyTorch, on one band of queries at a time, so that memory is linear in length.

The PyTorch backend and a model's edited attention both run on these pieces.
"""

import math
from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from kit.kernels.arguments import Attended

LOG2_E = math.log2(math.e)


def in_bands(
    attend: Callable[[Tensor, int], tuple[Tensor, ...]],
    q: Tensor,
    rows: int,
    *,
    recompute: bool,
    may_be_random: bool = False,
) -> tuple[Tensor, ...]:
    """Call `attend(queries, start)` on `rows` queries of `q` at a time, and join each result.

    With `recompute`, the backward pass runs each band again. If they were saved for it, the bands'
    masks and weights would add up to [Tq, Tk].
    """
    if recompute:
        attend = partial(checkpoint, attend, use_reentrant=False, preserve_rng_state=may_be_random)
    if q.shape[2] <= rows:
        return attend(q, 0)
    bands = list(enumerate(q.split(rows, dim=2)))
    # The last band is the widest. It goes first, so that the allocator can fit each of the others
    # into the memory that it freed.
    results = [attend(queries, index * rows) for index, queries in reversed(bands)]
    return tuple(torch.cat(pieces, dim=2) for pieces in zip(*results[::-1], strict=True))


def capped_scores(q: Tensor, k: Tensor, scale: float, softcap: float | None) -> Tensor:
    """The scores [B, H, queries, keys] after the scale and any soft cap, in fp32 or better."""
    exact = torch.promote_types(q.dtype, torch.float32)
    q, k = q.to(exact), k.to(exact)
    if softcap is None:
        return grouped_product(q * scale, k.mT)
    return softcap * grouped_product(q * (scale / softcap), k.mT).tanh()


def attend_to_scores(scores: Tensor, v: Tensor, dropout: float = 0.0) -> Attended:
    """softmax(scores) v in the dtype of `v`, and the log-sum-exp. `scores` is overwritten.

    A query whose scores are all -inf gives zeros and -inf.
    """
    peak = scores.detach().amax(dim=-1, keepdim=True)
    blind = peak.isneginf()
    shifted = scores.sub_(peak.masked_fill(blind, 0))
    # On a CPU, exp is several times slower wherever it underflows, and exp2 is not.
    powers = shifted.mul_(LOG2_E).exp2_()
    total = powers.sum(dim=-1, keepdim=True).masked_fill(blind, 1)
    weights = torch.nn.functional.dropout(powers / total, dropout)
    lse = peak + total.log()
    return grouped_product(weights.to(v.dtype), v), lse[..., 0]


def grouped_product(x: Tensor, y: Tensor) -> Tensor:
    """`x` [B, H, rows, n] times `y` [B, Hkv, n, m], with no copy of `y` for each head of `x`."""
    batch, heads, rows, size = x.shape
    by_kv_head = x.reshape(batch, y.shape[1], -1, size)
    return (by_kv_head @ y).view(batch, heads, rows, -1)


def merge(first: Attended, second: Attended) -> Attended:
    """Join two results of `attention(..., return_lse=True)` for the same queries.

    The result is that of one softmax over both sets of keys. A query that saw no key in either
    gives zeros and -inf, with finite gradients. Pass any `sinks` to only one of the two calls.

    Args:
        first: The output [B, H, Tq, Dv] and the log-sum-exp [B, H, Tq] for one set of keys.
        second: The same for another set.

    Returns:
        `(out, lse)`, which can be merged again.

    Example:
        >>> q, k, v = torch.randn(3, 1, 2, 32, 16)
        >>> halves = [
        ...     kit.kernels.attention(q, keys, values, causal=False, return_lse=True)
        ...     for keys, values in zip(k.chunk(2, dim=2), v.chunk(2, dim=2))
        ... ]
        >>> out, lse = kit.kernels.merge(*halves)
        >>> torch.allclose(out, kit.kernels.attention(q, k, v, causal=False), atol=1e-5)
        True
    """
    first_out, first_lse = first
    second_out, second_lse = second
    empty = first_lse.isneginf() & second_lse.isneginf()
    first_lse = first_lse.masked_fill(empty, 0)  # -inf minus -inf is NaN
    lead = (first_lse - second_lse)[..., None]
    out = torch.addcmul(first_out * lead.sigmoid(), second_out, (-lead).sigmoid())
    lse = torch.logaddexp(first_lse, second_lse).masked_fill(empty, -torch.inf)
    return out.to(first_out.dtype), lse


def add_sinks(attended: Attended, sinks: Tensor) -> Attended:
    """Let a learned logit for each head [H] join the softmax, as one more key of value zero."""
    out, lse = attended
    sink = (out.new_zeros(()), sinks.to(lse.dtype)[:, None])
    return merge(attended, sink)
