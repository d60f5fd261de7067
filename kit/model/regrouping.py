"""Running packed texts apart, and texts of very different lengths with little padding."""

from collections import defaultdict
from collections.abc import Mapping
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from kit.model.tokens import real_tokens, restarts, texts_in

MOST_PADDING = 2  # a batch may have up to this many times its real tokens


class Span(NamedTuple):
    row: int
    start: int
    stop: int


class Group(NamedTuple):
    """A batch to run, and the row and column of the user's batch where each of its rows starts."""

    batch: dict[str, Tensor]
    rows: Tensor
    starts: Tensor


def regrouped(batch: Mapping[str, Tensor], *, may_pad: bool) -> list[Group]:
    """The batches to run in place of `batch`, with one text to a row and padding on the right."""
    real = real_tokens(batch)
    whole = {name: x.expand_as(real) for name, x in batch.items()}
    spans = [Span(row, int(text[0]), int(text[-1]) + 1) for row, text in texts_in(batch)]
    is_compact = real.numel() <= MOST_PADDING * real.sum() if may_pad else real.all()
    if is_compact and not restarts(batch).any():
        return [_group(whole, spans)]
    alike = defaultdict(list)
    for span in spans:
        length = span.stop - span.start
        if length > 1:  # a single token has no loss
            # Lengths of one bit length differ by less than a factor of 2.
            alike[length.bit_length() if may_pad else length].append(span)
    whole["attention_mask"] = real.long()
    return [_group(whole, spans) for spans in alike.values()]


def _group(whole: Mapping[str, Tensor], spans: list[Span]) -> Group:
    batch = {
        name: pad_sequence([x[row, start:stop] for row, start, stop in spans], batch_first=True)
        for name, x in whole.items()
    }
    rows, starts, _ = torch.tensor(spans, device=whole["input_ids"].device).T
    return Group(batch, rows, starts)
