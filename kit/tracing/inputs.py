"""The texts of a trace or an attribution: checked, and with the places that figures mark."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.functional import pad

from kit.errors import KitError
from kit.generation.result import Generation
from kit.model.changes import unobserved
from kit.model.tokens import (
    TokenIds,
    as_batch,
    check_columns_do_not_matter,
    real_tokens,
    with_positions,
)
from kit.tracing.description import Description

Traceable = TokenIds | Generation | Sequence[Generation]


@dataclass(frozen=True)
class Inputs:
    """A model's keyword arguments, each [B, T], and the generations they come from, if they do."""

    batch: Mapping[str, Tensor]
    generations: list[Generation]

    def marks(self, trained_length: int | None) -> tuple[dict[str, int], ...]:
        """For each row, the first token after its prompt, and the first past the trained length."""
        real = real_tokens(self.batch)
        positions = self.batch.get("position_ids", real.cumsum(dim=1) - 1)
        too_far = real & (positions >= (trained_length or torch.inf))
        marks: list[dict[str, int]] = [{} for _ in real]
        for row, beyond in enumerate(too_far):
            if self.generations:
                marks[row]["prompt ends"] = len(self.generations[row].prompt_ids)
            if beyond.any():
                marks[row]["trained length"] = int(beyond.byte().argmax())
        return tuple(marks)


def checked_inputs(described: Description, input_ids: Traceable) -> Inputs:
    items = input_ids if isinstance(input_ids, list | tuple) else [input_ids]
    generations = [item for item in items if isinstance(item, Generation)]
    if generations and len(generations) == len(items):
        input_ids = [one.prompt_ids + one.token_ids for one in generations]
    batch = as_batch(described.model, input_ids)
    _check_left_padding(described, batch)
    check_columns_do_not_matter(described.model, batch)
    if any(_changed_frequencies(described, one) for one in generations):
        raise KitError(
            "This model's RoPE frequencies changed while it generated, because they follow the "
            "length of the text, so no single pass has the weights that chose each token. For one "
            "pass with the last frequencies, pass generation.prompt_ids + generation.token_ids."
        )
    return Inputs(batch, generations)


def _changed_frequencies(described: Description, generation: Generation) -> bool:
    """Past the trained length, dynamic scaling changes them at each token, and longrope once."""
    trained = described.trained_length
    prompt = len(generation.prompt_ids)
    if not trained or prompt + len(generation.token_ids) <= trained:
        return False
    if "dynamic" in described.rope_kinds:
        return True
    return "longrope" in described.rope_kinds and prompt <= trained


def _check_left_padding(described: Description, batch: Mapping[str, Tensor]) -> None:
    """Refuse it in a model whose learned positions cannot be made to skip it, as BART's cannot."""
    real = real_tokens(batch)
    if real[:, 0].all() or "position_ids" in batch or described.rope_kinds:
        return
    decoder = described.decoder
    ids = batch["input_ids"][real][None, :2].repeat(1, 2)
    padded = {"input_ids": pad(ids, (3, 0)), "attention_mask": pad(torch.ones_like(ids), (3, 0))}

    def last_state(inputs: Mapping[str, Tensor]) -> Tensor:
        return decoder(**inputs, use_cache=False)[0][0, -1].float()

    with unobserved(decoder):
        alone = last_state({"input_ids": ids})
        shifted = last_state(with_positions(decoder, padded))
    rounding = max(1e-2, 16 * torch.finfo(decoder.dtype).eps)
    if (shifted - alone).norm() > rounding * alone.norm():
        raise KitError(
            f"Left padding shifts the positions of {type(decoder).__name__}. Pad on the right."
        )
