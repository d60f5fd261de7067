"""Following a generation step by step, and what it comes to."""

import time
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import pandas as pd
import torch
from transformers import PreTrainedTokenizerBase

from kit.display.summaries import Summarized
from kit.generation.arguments import Endings
from kit.generation.choices import Choices
from kit.model.token_text import lone_token_text, with_leading_space

RUNNERS_UP = 4


@dataclass(frozen=True, repr=False)
class Generation(Summarized):
    """One continuation. `token_ids` ends with what stopped it, and `text` ends just before.

    `finish` is "length", "eos", "stop" or, under `max_time`, "time". `tokens_per_second` includes the time to read
    the prompt, and not that to compile. `prompt_ids` has the tokens that the model was given.
    """

    text: str
    token_ids: list[int]
    tokens_per_second: float
    finish: str
    _choices: Sequence[tuple[str, float, list[tuple[str, float]]]] = field(
        default=(), compare=False
    )
    prompt_ids: list[int] = field(default_factory=list, compare=False)

    def choices(self) -> Choices:
        """Each token's probability and its runners-up, after any penalties and before temperature, top-k or top-p."""
        return Choices(
            pd.DataFrame(self._choices, columns=["token", "probability", "runners_up"]).rename_axis(
                "step"
            )
        )

    def __str__(self) -> str:
        return self.text

    def _summary(self) -> tuple[str, dict[str, object]]:
        title = f"{len(self.token_ids)} tokens at {self.tokens_per_second:.3g} tokens/s, ended by {self.finish}"
        return title, {"text": self.text}


class _Scores(dict[int, torch.Tensor]):
    """A logits processor that changes nothing, and keeps the probabilities by position."""

    def __call__(self, input_ids: torch.Tensor, scores: torch.Tensor) -> torch.Tensor:
        self[input_ids.shape[1]] = scores.softmax(dim=-1)
        return scores


class Watcher:
    """Called by transformers after each step: keeps each row's tokens, streams, and says which rows are done."""

    def __init__(
        self,
        tokenizer: PreTrainedTokenizerBase,
        prompts: list[list[int]],
        continues: list[bool],
        endings: Endings,
        show: Any,
        bar: Any,
    ) -> None:
        self.tokenizer, self.prompts, self.width, self.continues = (
            tokenizer,
            prompts,
            max(map(len, prompts)),
            continues,
        )
        self.endings, self.stops, self.show, self.bar = endings, endings.strings, show, bar
        added = tokenizer.get_added_vocab() if self.stops else {}
        self.in_stops = {
            token for text, token in added.items() if any(text in stop for stop in self.stops)
        }
        self.tokens: list[list[int]] = [[] for _ in continues]
        self.finish = ["length"] * len(continues)
        self.seconds = [0.0] * len(continues)
        self.scores = _Scores()
        self.ranked: list[list[tuple[list[int], list[float]]]] = [[] for _ in continues]
        self.start, self.model_has_run = time.perf_counter(), False

    def after_a_pass(self, *_: Any) -> None:
        self.model_has_run = True

    def discount(self, seconds: float) -> None:
        self.start += seconds

    def is_running_at(self, step: int) -> bool:
        rows = zip(self.tokens, self.finish, strict=True)
        return any(finish == "length" and len(tokens) == step for tokens, finish in rows)

    def __call__(self, input_ids: torch.Tensor, scores: Any, **_: Any) -> torch.Tensor:
        done = input_ids.new_zeros(len(input_ids), dtype=torch.bool)
        if (
            not self.model_has_run
        ):  # in speculative decoding, transformers 5.17 also asks about the unchecked guess
            return done
        self.model_has_run = False
        for criterion in self.endings.criteria:
            done |= criterion(input_ids, scores)
        told_to_stop = done.tolist()
        for row, tokens in enumerate(input_ids[:, self.width :].tolist()):
            for token in tokens[len(self.tokens[row]) :]:
                if self.finish[row] == "length":
                    self._take(row, token)
            if told_to_stop[row] and self.finish[row] == "length":
                self.finish[row] = "stop"
        self.scores.clear()
        if self.show is not None:
            self.show(self._settled_text())
        self.bar.update()
        return torch.tensor([finish != "length" for finish in self.finish], device=input_ids.device)

    def results(self, most_tokens: int) -> list[Generation]:
        results = []
        for row, (tokens, finish) in enumerate(zip(self.tokens, self.finish, strict=True)):
            finish = "time" if finish == "length" and len(tokens) < most_tokens else finish
            speed = len(tokens) / self.seconds[row]
            results.append(
                Generation(
                    self._text(row), tokens, speed, finish, self._named(row), self.prompts[row]
                )
            )
        return results

    def _take(self, row: int, token: int) -> None:
        self._rank(row, token, self.scores[self.width + len(self.tokens[row])][row])
        self.tokens[row].append(token)
        self.seconds[row] = time.perf_counter() - self.start
        if self.stops and any(map(self._decode(row).__contains__, self.stops)):
            self.finish[row] = "stop"
        elif token in self.endings.eos:
            self.finish[row] = "eos"

    def _rank(self, row: int, token: int, probabilities: torch.Tensor) -> None:
        others = [
            other for other in probabilities.topk(RUNNERS_UP + 1).indices.tolist() if other != token
        ]
        ids = [token, *others[:RUNNERS_UP]]
        self.ranked[row].append((ids, probabilities[ids].tolist()))

    def _named(self, row: int) -> list[tuple[str, float, list[tuple[str, float]]]]:
        steps = [
            [
                (lone_token_text(self.tokenizer, token), share)
                for token, share in zip(ids, shares, strict=True)
            ]
            for ids, shares in self.ranked[row]
        ]
        return [(*chosen, others) for chosen, *others in steps]

    def _decode(self, row: int) -> str:
        """The text so far, without its end token, and with only those special tokens that a stop string has."""
        tokens, decode = (
            self.tokens[row][: -1 if self.finish[row] == "eos" else None],
            self.tokenizer.decode,
        )
        if self.in_stops.intersection(tokens):
            text = decode(
                [token for token in tokens if token in self.in_stops or not self._is_special(token)]
            )
        else:
            text = decode(tokens, skip_special_tokens=True)
        return (
            with_leading_space(self.tokenizer, tokens[0], text)
            if tokens and self.continues[row]
            else text
        )

    def _is_special(self, token: int) -> bool:
        return self.tokenizer.decode([token]) != self.tokenizer.decode(
            [token], skip_special_tokens=True
        )

    def _text(self, row: int) -> str:
        text = self._decode(row)
        return text[: min((text.find(stop) for stop in self.stops if stop in text), default=None)]

    def _settled_text(self) -> str:
        """The text without an ending that may yet become a character or a stop string."""
        text = self._text(0).rstrip("\ufffd")
        begun = [n for stop in self.stops for n in range(1, len(stop)) if text.endswith(stop[:n])]
        return text[: len(text) - max(begun, default=0)]
