"""Following a generation step by step: each row's tokens, its text, and whether it has ended."""

import time
from collections.abc import Callable
from dataclasses import dataclass, field

import torch
from torch import Tensor, nn
from tqdm import tqdm
from transformers import PreTrainedTokenizerBase
from transformers.utils import ModelOutput

from kit.generation.arguments import Endings, StepScores
from kit.generation.choices import Choice
from kit.generation.result import Generation
from kit.model.token_text import lone_token_text, with_leading_space

RUNNERS_UP = 4


@dataclass
class Row:
    """One prompt, and what has been added to it so far."""

    prompt: list[int]
    continues_text: bool  # and is not a reply in a chat, so a leading space belongs to it
    tokens: list[int] = field(default_factory=list)
    # For each token, its id and those of its runners-up, with their probabilities.
    candidates: list[dict[int, float]] = field(default_factory=list)
    seconds: float = 0.0
    finish: str | None = None


class Watcher:
    """Called by transformers after each step. Keeps the tokens, and says which rows are done."""

    def __init__(
        self,
        tokenizer: PreTrainedTokenizerBase,
        rows: list[Row],
        endings: Endings,
        show: Callable[[str], None] | None,
        bar: tqdm,
    ) -> None:
        self._tokenizer = tokenizer
        self._rows = rows
        self._endings = endings
        self._show = show
        self._bar = bar
        self._width = max(len(row.prompt) for row in rows)
        self._added_in_stops = _added_tokens_in(tokenizer, endings.strings)
        self._probabilities: dict[int, Tensor] = {}  # [B, vocabulary], by step
        self._model_has_run = False
        self._start = time.perf_counter()

    def note_pass(self, module: nn.Module, args: tuple[Tensor, ...], output: ModelOutput) -> None:
        """A forward hook for the model."""
        self._model_has_run = True

    def note_scores(self, input_ids: Tensor, scores: Tensor) -> Tensor:
        """A logits processor that changes nothing."""
        self._probabilities[input_ids.shape[1] - self._width] = scores.softmax(dim=-1)
        return scores

    def discount(self, seconds: float) -> None:
        """Leave `seconds` out of the speed."""
        self._start += seconds

    def is_running_at(self, step: int) -> bool:
        return any(row.finish is None and len(row.tokens) == step for row in self._rows)

    def __call__(self, input_ids: Tensor, scores: StepScores, **_: object) -> Tensor:
        told_to_stop = input_ids.new_zeros(len(input_ids), dtype=torch.bool)
        # In speculative decoding, transformers 5.17 also asks about the unchecked guess.
        if not self._model_has_run:
            return told_to_stop
        self._model_has_run = False
        for criterion in self._endings.criteria:
            told_to_stop |= criterion(input_ids, scores)

        generated = input_ids[:, self._width :].tolist()
        for index, must_stop in enumerate(told_to_stop.tolist()):
            self._catch_up(index, generated[index], must_stop)
        self._probabilities.clear()
        if self._show is not None:
            self._show(self._settled_text(self._rows[0]))
        self._bar.update()
        done = [row.finish is not None for row in self._rows]
        return torch.tensor(done, device=input_ids.device)

    def results(self, most_tokens: int) -> list[Generation]:
        return [self._result(row, most_tokens) for row in self._rows]

    def _catch_up(self, index: int, generated: list[int], must_stop: bool) -> None:
        """A step of speculative decoding adds several tokens."""
        row = self._rows[index]
        while row.finish is None and len(row.tokens) < len(generated):
            step = len(row.tokens)
            self._take(row, generated[step], self._probabilities[step][index])
        if must_stop and row.finish is None:
            row.finish = "stop"

    def _take(self, row: Row, token: int, probabilities: Tensor) -> None:
        row.tokens.append(token)
        row.candidates.append(_candidates(token, probabilities))
        row.seconds = time.perf_counter() - self._start
        if self._endings.strings and self._first_stop_in(self._decode(row)) is not None:
            row.finish = "stop"
        elif token in self._endings.eos:
            row.finish = "eos"

    def _result(self, row: Row, most_tokens: int) -> Generation:
        finish = row.finish
        if finish is None:
            finish = "time" if len(row.tokens) < most_tokens else "length"
        speed = len(row.tokens) / row.seconds
        choices = [self._as_choice(candidates) for candidates in row.candidates]
        return Generation(self._text(row), row.tokens, speed, finish, choices, row.prompt)

    def _as_choice(self, candidates: dict[int, float]) -> Choice:
        chosen, *runners_up = [
            (lone_token_text(self._tokenizer, token), probability)
            for token, probability in candidates.items()
        ]
        return Choice(*chosen, runners_up)

    def _decode(self, row: Row) -> str:
        """The text so far, with no end token, and with only the special tokens of stop strings."""
        tokens = row.tokens[:-1] if row.finish == "eos" else row.tokens
        if self._added_in_stops.isdisjoint(tokens):
            text = self._tokenizer.decode(tokens, skip_special_tokens=True)
        else:
            text = self._tokenizer.decode([token for token in tokens if self._is_shown(token)])
        if tokens and row.continues_text:
            return with_leading_space(self._tokenizer, tokens[0], text)
        return text

    def _is_shown(self, token: int) -> bool:
        if token in self._added_in_stops:
            return True
        decode = self._tokenizer.decode
        return decode([token]) == decode([token], skip_special_tokens=True)

    def _first_stop_in(self, text: str) -> int | None:
        starts = [text.find(stop) for stop in self._endings.strings if stop in text]
        return min(starts, default=None)

    def _text(self, row: Row) -> str:
        text = self._decode(row)
        return text[: self._first_stop_in(text)]

    def _settled_text(self, row: Row) -> str:
        """The text without an ending that may yet become a character or a stop string."""
        text = self._text(row).rstrip("\N{REPLACEMENT CHARACTER}")
        beginnings = [stop[:n] for stop in self._endings.strings for n in range(1, len(stop))]
        unsettled = max(filter(text.endswith, beginnings), key=len, default="")
        return text.removesuffix(unsettled)


def _added_tokens_in(tokenizer: PreTrainedTokenizerBase, strings: list[str]) -> set[int]:
    added = tokenizer.get_added_vocab() if strings else {}
    return {token for text, token in added.items() if any(text in string for string in strings)}


def _candidates(token: int, probabilities: Tensor) -> dict[int, float]:
    likeliest = probabilities.topk(RUNNERS_UP + 1).indices.tolist()
    others = [other for other in likeliest if other != token]
    ids = [token, *others[:RUNNERS_UP]]
    return dict(zip(ids, probabilities[ids].tolist(), strict=True))
