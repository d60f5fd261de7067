"""Running packed texts apart, and texts of very different lengths in batches that hold little padding."""

from collections.abc import Mapping
from dataclasses import dataclass, replace

import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence

from kit.attention.call import AttentionCall, Source, Stage
from kit.attention.interface import STATE, attention_state
from kit.model.changes import Attribute
from kit.model.parts import attention_modules
from kit.model.tokens import position_limit, real_tokens, restarts, texts_in, token_positions, with_positions

MOST_PADDING = 2  # a batch may have up to this many times its real tokens
Group = tuple[dict[str, Tensor], Source | None]


def regrouped(model: nn.Module, batch: Mapping[str, Tensor]) -> list[Group]:
    """The batches to run in place of `batch`, each with where its sequences come from. Often that is `batch` alone."""
    real = real_tokens(batch)
    if not restarts(batch).any() and real.numel() <= MOST_PADDING * real.sum():
        return [(dict(batch), None)]
    whole = with_positions(model, batch) | {"attention_mask": real.long()}
    if "position_ids" in whole or position_limit(model):
        whole["position_ids"] = token_positions(whole).expand_as(real)
    spans = [(row, int(text[0]), int(text[-1]) + 1) for row, text in texts_in(batch) if len(text) > 1]
    groups: list[Group] = []
    # Lengths of one bit length differ by less than a factor of 2.
    for bits in {(stop - start).bit_length() for _, start, stop in spans}:
        alike = [(row, start, stop) for row, start, stop in spans if (stop - start).bit_length() == bits]
        group = {
            name: pad_sequence([x[row, a:b] for row, a, b in alike], batch_first=True) for name, x in whole.items()
        }
        rows, starts, _ = torch.tensor(alike, device=real.device).T
        groups.append((group, Source(rows, starts, real.shape[1])))
    return groups


@dataclass(frozen=True)
class FromSource:
    source: Source
    stage = Stage.SOURCE

    def __call__(self, module: nn.Module, call: AttentionCall) -> AttentionCall:
        return replace(call, source=self.source)


def source_attributes(model: nn.Module, source: Source | None) -> list[Attribute]:
    """The attributes by which a user's edits still get the indices of the user's own batch."""
    states = {one: attention_state(one) for one in attention_modules(model).values()}
    return [
        (module, STATE, replace(state, steps=(FromSource(source), *state.steps)))
        for module, state in states.items()
        if state.steps and source is not None
    ]
