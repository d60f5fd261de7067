"""What a comparison measures on its documents: losses, the baseline, and which tokens count."""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence

from kit.display.progress import progress
from kit.errors import warn_user
from kit.evaluation.loss import loss_by_position
from kit.model.lm_head import token_losses
from kit.model.rope import BY_LENGTH, rope_kinds
from kit.model.run_once import hidden_and_head
from kit.patches.edit_attention import numbering_texts

RECENT = "recent text only"  # the label of the baseline that reads no distant text


@dataclass(frozen=True)
class Losses:
    """Each is [documents, T - 1], and NaN past a document's end.

    `short` starts with the losses that the first `recent` tokens have when they run alone.
    """

    whole: Tensor
    short: Tensor


def measure(
    model: nn.Module, documents: Sequence[Tensor], recent: int, *, may_follow_length: bool = False
) -> Losses:
    """The losses of the model as it is.

    Dynamic scaling and longrope depend on the length of the text, and so may a user's patch.
    So each document runs alone, and for such a model its start runs once more.
    """

    def losses_of_first(length: int | None) -> Tensor:
        rows = []
        for number, ids in enumerate(documents):
            with numbering_texts(model, [number]):
                rows.append(loss_by_position(model, ids[:length])[0])
        return stack_losses(rows)

    whole = losses_of_first(None)
    follows_length = may_follow_length or not rope_kinds(model).isdisjoint(BY_LENGTH)
    if follows_length and whole.shape[1] >= recent:
        return Losses(whole, short=losses_of_first(recent))
    return Losses(whole, short=whole)


def measure_recent_text(
    model: nn.Module,
    documents: Sequence[Tensor],
    openings: Sequence[Tensor],
    window: int,
    unchanged: Losses,
) -> Losses:
    """The losses of the baseline, which reads each document in overlapping windows.

    Every window starts with its document's special tokens, `openings`. The first window is taken
    from the losses of the `unchanged` model.
    """
    rows = []
    for number, ids in enumerate(documents):
        first = unchanged.short[number, : min(window, len(ids)) - 1]
        with numbering_texts(model, [number]):
            later = later_windows(model, ids, openings[number], window)
        rows.append(torch.cat([first, *later]))
    return Losses(stack_losses(rows), unchanged.short)


@torch.no_grad()
def later_windows(model: nn.Module, ids: Tensor, opening: Tensor, window: int) -> list[Tensor]:
    """The losses of the last quarter of each window, so each token follows three quarters."""
    stride = max(window // 4, 1)
    losses = []
    for start in progress(range(window, len(ids), stride), desc=RECENT, unit="window"):
        stop = min(start + stride, len(ids))
        seen = torch.cat([opening, ids[stop - window + len(opening) : stop]])
        hidden, head = hidden_and_head(model, {"input_ids": seen[None]})
        targets = ids[start:stop]
        before_targets = hidden[0, -len(targets) - 1 : -1]
        losses.append(token_losses(head, before_targets, targets).cpu())
    return losses


def stack_losses(rows: Sequence[Tensor]) -> Tensor:
    """NaN marks a document's end. So a loss that is NaN becomes infinite, to stay in each mean."""
    rows = [row.cpu().nan_to_num(nan=torch.inf, posinf=torch.inf) for row in rows]
    return pad_sequence(rows, batch_first=True, padding_value=torch.nan)


def far_tokens(documents: Sequence[Tensor], recent: int) -> Tensor:
    """Bool [documents, T - 1], aligned with the losses.

    A far token ends three tokens whose latest earlier occurrence ended `recent` or more tokens
    before it. That follows the associative-recall slice of Arora et al. (2023).
    """
    far = torch.zeros(len(documents), max(map(len, documents)), dtype=torch.bool)
    for row, document in enumerate(documents):
        ids = document.tolist()
        latest_end: dict[tuple[int, ...], int] = {}
        for end in range(2, len(ids)):
            triple = tuple(ids[end - 2 : end + 1])
            if triple in latest_end and end - latest_end[triple] >= recent:
                far[row, end] = True
            latest_end[triple] = end
    return far[:, 1:]


def first_copies(documents: Sequence[Tensor]) -> Tensor:
    """Bool [documents]: False for a copy of an earlier document, which is no further evidence."""
    return torch.tensor(are_first([tuple(ids.tolist()) for ids in documents], "document"))


def are_first(contents: Sequence[Hashable], noun: str) -> list[bool]:
    """False for each of `contents` that equals an earlier one, with a warning about the first."""
    first_with: dict[Hashable, int] = {}
    originals = [first_with.setdefault(content, number) for number, content in enumerate(contents)]
    is_first = [original == number for number, original in enumerate(originals)]
    if not all(is_first):
        copy = is_first.index(False)
        warn_user(
            f"{noun.capitalize()} {copy} is a copy of {noun} {originals[copy]}. "
            f"Each {noun} is counted once."
        )
    return is_first
