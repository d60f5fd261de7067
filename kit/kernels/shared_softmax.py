"""Joining attention results over separate keys into the result of one softmax over all of them."""

import torch
from torch import Tensor

Attended = tuple[Tensor, Tensor]  # the output [B, H, Tq, Dv], and its log-sum-exp [B, H, Tq]


def merge(first: Attended, second: Attended) -> Attended:
    """Join two results of `attention(..., return_lse=True)` for the same queries.

    A query that saw no key in either gives zeros and -inf, with finite gradients.
    """
    (first_out, first_lse), (second_out, second_lse) = first, second
    empty = first_lse.isneginf() & second_lse.isneginf()
    first_lse = first_lse.masked_fill(empty, 0)  # -inf minus -inf is NaN
    lead = (first_lse - second_lse)[..., None]
    out = torch.addcmul(first_out * lead.sigmoid(), second_out, (-lead).sigmoid())
    return out.to(first_out.dtype), torch.logaddexp(first_lse, second_lse).masked_fill(empty, -torch.inf)


def add_sinks(attended: Attended, sinks: Tensor) -> Attended:
    """Let a logit for each head [H] join the softmax. A sink acts as one more key, whose value is zero."""
    out, lse = attended
    return merge(attended, (out.new_zeros(()), sinks.to(lse.dtype)[:, None]))
