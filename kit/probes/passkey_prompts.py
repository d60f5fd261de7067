"""The prompts of the passkey test: an exact number of tokens, with special tokens only where they belong."""

import itertools
import random
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from jinja2 import TemplateError
from torch import Tensor

from kit.errors import KitError, check_integer
from kit.model.tokens import opening_tokens
from kit.probes.documents import CHARACTERS_PER_TOKEN, read_texts

OPENING = "A pass key is hidden in the notes below. Find it, because you will be asked for it.\n"
OPENING_OF_SEVERAL = "Pass keys are hidden in the notes below. Find them, because you will be asked for one.\n"
FILLER = " The tide comes in. The boats go out. The gulls fly past. The day goes on."
NEEDLE = " The {name} is {key}. Keep it in mind. {key} is the {name}."
QUESTION = "\nWhat is the {name}?"
REPLY = "The {name} is"
NAMES = ("red", "blue", "green", "yellow", "black", "white", "purple", "orange", "brown", "pink", "silver", "golden")
LONGEST_SENTENCE = 64  # tokens. In a user's text, a key moves at most this far to stand at the end of a sentence.


@dataclass(frozen=True)
class Prompt:
    ids: list[int]  # ending with the right answer
    answer_length: int
    key_positions: list[int]  # of the tokens of the key that is asked for, where it is hidden


def random_keys(trials: int, seed: int, count: int = 1) -> list[list[int]]:
    """For each trial, `count` different five-digit keys."""
    generator = random.Random(check_integer("seed", seed, low=0))
    trials = check_integer("trials", trials, high=min(10_000, 90_000 // count))
    keys = generator.sample(range(10_000, 100_000), trials * count)
    return [keys[trial::trials] for trial in range(trials)]


class PromptBuilder:
    """Builds prompts for one tokenizer. `tokens` is the most of `haystack` that any of them can need."""

    def __init__(self, tokenizer: Any, *, chat: bool = False, haystack: Any = None, tokens: int = 0) -> None:
        self._tokenizer, self._chat, self._opening = tokenizer, chat, opening_tokens(tokenizer)
        if chat and tokenizer.chat_template is None:
            raise KitError("This tokenizer has no chat template. Leave chat=True out, or use a chat model.")
        self._is_filler = haystack is None
        self._haystack = self._encode(FILLER) if haystack is None else self._read(haystack, tokens)

    def build(self, length: int, depth: float, keys: Sequence[int]) -> Prompt:
        """Exactly `length` tokens, answer included. The first of `keys` is at `depth` and is asked for."""
        generator = random.Random(keys[0])
        names = [f"{name} pass key" for name in generator.sample(NAMES, len(keys))] if len(keys) > 1 else ["pass key"]
        needles = [self._encode(NEEDLE.format(name=name, key=key)) for name, key in zip(names, keys, strict=True)]
        before, after = self._frame(OPENING if len(keys) == 1 else OPENING_OF_SEVERAL, names[0])
        question = self._encode(after, specials=True)
        answer = self._encode(f"{after} {keys[0]}", specials=True)[len(question) :]
        fixed = len(before) + sum(map(len, needles)) + len(question) + len(answer)
        if (room := length - fixed) < 0:
            raise KitError(
                f"A passkey prompt needs at least {fixed} tokens with this tokenizer; got a length of {length}."
            )

        text = list(itertools.islice(itertools.cycle(self._haystack), room))
        places = [self._place(text, share) for share in (depth, *(generator.random() for _ in keys[1:]))]
        ids, done, start = list(before), 0, 0
        for place, index in sorted(zip(places, itertools.count())):
            ids += text[done:place]
            done, start = place, len(ids) if index == 0 else start
            ids += needles[index]
        digits = [at for at, token in enumerate(needles[0]) if any(map(str.isdigit, self._tokenizer.decode([token])))]
        return Prompt([*ids, *text[done:], *question, *answer], len(answer), [start + at for at in digits])

    def _frame(self, opening: str, name: str) -> tuple[list[int], str]:
        """The tokens before the haystack, and the text between it and the answer."""
        question, reply = QUESTION.format(name=name), REPLY.format(name=name)
        if not self._chat:
            return self._opening + self._tokenizer(opening, add_special_tokens=False)[
                "input_ids"
            ], f"{question} {reply}"
        messages = [{"role": "user", "content": opening + FILLER + question}]
        try:
            text = self._tokenizer.apply_chat_template(messages, add_generation_prompt=True, tokenize=False)
        except TemplateError as error:
            raise KitError(f"This tokenizer's chat template refuses a user's message: {error}") from error
        if text.count(FILLER) != 1:
            raise KitError("This tokenizer's chat template does not keep a user's message. Leave chat=True out.")
        before, after = text.split(FILLER)
        return self._tokenizer(before, add_special_tokens=False)["input_ids"], after + reply

    def _place(self, text: list[int], depth: float) -> int:
        """The index near `depth` at which a key interrupts no sentence."""
        if self._is_filler:
            size = len(self._haystack)
            return min(round(depth * len(text) / size), len(text) // size) * size
        exact = round(depth * len(text))
        reach = min(LONGEST_SENTENCE, len(text) // 20)
        nearby = sorted(range(max(exact - reach, 0), min(exact + reach, len(text)) + 1), key=lambda at: abs(at - exact))
        ends = (at for at in nearby if at == 0 or self._tokenizer.decode([text[at - 1]]).endswith(tuple(".!?。\n")))
        return next(ends, exact)

    def _read(self, haystack: Any, tokens: int) -> list[int]:
        """The user's texts, one after another, with no special token among them."""
        rows = haystack if isinstance(haystack, list | tuple) else [haystack]
        if rows and all(isinstance(row, Tensor) for row in rows):
            texts = [self._tokenizer.decode(row.flatten()[: 2 * tokens], skip_special_tokens=True) for row in rows]
        else:
            texts = read_texts(haystack)
        if not (text := "\n\n".join(texts)[: CHARACTERS_PER_TOKEN * tokens].strip()):
            raise KitError("haystack is empty. Leave it out to use the kit's own filler.")
        return self._encode(" " + text)

    def _encode(self, text: str, *, specials: bool = False) -> list[int]:
        """Tokens as in mid-text, since SentencePiece would put a space before the start of a text."""
        options = {"add_special_tokens": False, "split_special_tokens": not specials, "verbose": False}
        anchor, ids = (self._tokenizer("." + rest, **options)["input_ids"] for rest in ("", text))
        return ids[len(anchor) :] if ids[: len(anchor)] == anchor else ids
