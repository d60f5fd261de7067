"""Noticing that a user's function gives another result when it is called again."""

from dataclasses import dataclass

import torch
from torch import Tensor

from kit.errors import KitError

SCRAMBLER = 2_654_435_761  # the prime nearest to 2**32 over the golden ratio
EDIT_CHANGED = (
    "A function that edits attention or remaps positions no longer returns what it did in the "
    "forward pass. It draws random numbers, or reads a variable or a tensor that has changed "
    "since. Bind the value when you make the function, as in "
    "`lambda b, h, q, k, window=window: q - k < window`. For a tensor, bind "
    "`table=table.detach().clone()`, and draw any noise beforehand into such a table."
)


@dataclass
class Unchanged:
    """Checks that a band's edits give in the backward pass what they gave in the forward pass."""

    enabled: bool
    first_digest: Tensor | None = None

    def check(self, edited: Tensor) -> None:
        if not self.enabled:
            return
        if self.first_digest is None:
            self.first_digest = digest(edited)
        elif not self.first_digest.equal(digest(edited)):
            raise KitError(EDIT_CHANGED)


def digest(scores: Tensor) -> Tensor:
    """A checksum of each [rows, keys] in a mask or in scores, to tell whether an edit has changed.

    Each row and column has a scrambled weight, so that entries which trade places change it too.
    """
    bits = scores if scores.dtype == torch.bool else scores.detach().view(torch.int32)
    by_row = (bits * _scrambled(bits.shape[-1], bits.device)).sum(dim=-1)
    return (by_row * _scrambled(bits.shape[-2], bits.device)).sum(dim=-1)


def _scrambled(count: int, device: torch.device) -> Tensor:
    """`count` odd numbers below 2**31, with no linear relation among them."""
    numbers = torch.arange(1, count + 1, device=device)
    for _ in range(3):
        numbers = (numbers ^ (numbers >> 13)) * SCRAMBLER % 2**31
    return numbers | 1
