"""The answer that an attribution explains, and the metric that says how well a model gives it."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor, nn
from transformers import PreTrainedTokenizerBase

from kit.errors import KitError, check_integer
from kit.model.lm_head import logits_head, token_losses
from kit.model.token_text import lone_token_text
from kit.model.tokens import texts_in
from kit.tracing.description import Description
from kit.tracing.inputs import Inputs

TOKENS_NAMED = 12


@dataclass(frozen=True)
class Answer:
    """The tokens that are explained, their columns in `input_ids`, and any rival token."""

    ids: tuple[int, ...]
    places: tuple[int, ...]
    rival: int | None

    @property
    def start(self) -> int:
        return self.places[0]

    def metric(self, model: nn.Module, hidden: Tensor) -> Tensor:
        """In nats, from the model's final hidden states [1, T, hidden]."""
        own_head = logits_head(model)

        def head(rows: Tensor) -> Tensor:
            # A quantized head would take a lone row for a decode step, and round it.
            return own_head(torch.cat([rows, rows[:1]]))[:-1]

        before = hidden[0, [place - 1 for place in self.places]]
        if self.rival is None:
            targets = torch.tensor(self.ids, device=hidden.device)
            return -token_losses(head, before, targets).sum()
        logits = head(before)[0].float()
        return logits[self.ids[0]] - logits[self.rival]

    def in_words(self, tokenizer: PreTrainedTokenizerBase | None) -> str:
        answer = _name_tokens(self.ids, tokenizer)
        if self.rival is None:
            return answer
        return f"{answer} against {_name_tokens([self.rival], tokenizer)}"


def checked_answer(
    described: Description, inputs: Inputs, length: int | None, rival: int | None
) -> Answer:
    """The last `length` tokens of the only text: by default one, or all that was generated."""
    rows = inputs.batch["input_ids"]
    texts = texts_in(inputs.batch)
    count = max(len(texts), len(rows))
    if count > 1:
        raise KitError(f"attribute explains one text at a time; got {count}.")
    _, real = texts[0]
    if len(real) < 2:
        raise KitError(
            "attribute needs a text of at least two tokens: a prompt, and then the answer."
        )
    if length is None:
        length = len(inputs.generations[0].token_ids) if inputs.generations else 1
    length = check_integer("answer, a number of tokens,", length, high=len(real) - 1)
    places = real[-length:].tolist()
    ids = rows[0, places].tolist()
    if rival is not None:
        last_id = described.decoder.config.vocab_size - 1
        rival = check_integer("rival, a token id,", rival, low=0, high=last_id)
        if length > 1 or rival == ids[0]:
            raise KitError(
                "A rival is compared with an answer of one other token. Pass answer=1, and a "
                "different rival."
            )
    return Answer(tuple(ids), tuple(places), rival)


def _name_tokens(ids: Sequence[int], tokenizer: PreTrainedTokenizerBase | None) -> str:
    """Such as "' green' (token 4759)"."""
    shown = ids[:TOKENS_NAMED]
    more = " ..." if len(ids) > TOKENS_NAMED else ""
    noun = "token" if len(ids) == 1 else "tokens"
    numbers = f"{noun} {' '.join(map(str, shown))}{more}"
    if tokenizer is None:
        return numbers
    text = "".join(lone_token_text(tokenizer, token) for token in shown)
    return f"{text!r}{more} ({numbers})"
