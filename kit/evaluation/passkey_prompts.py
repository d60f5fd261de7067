"""Prompts that hide a passkey (Mohtashami and Jaggi, 2023).

Each prompt has an exact number of tokens, with special tokens only where they belong.
"""

import itertools
import random
import re
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import TypeAlias

from torch import Tensor
from transformers import PreTrainedTokenizerBase

from kit.errors import KitError, check_integer
from kit.evaluation.documents import CHARACTERS_PER_TOKEN
from kit.evaluation.text_files import TextSource, read_texts
from kit.generation.arguments import TemplateOptions, render_chat
from kit.model.tokens import opening_tokens

OPENING = "A pass key is hidden in the notes below. Find it, because you will be asked for it.\n"
OPENING_OF_SEVERAL = (
    "Pass keys are hidden in the notes below. Find them, because you will be asked for one.\n"
)
FILLER = " The tide comes in. The boats go out. The gulls fly past. The day goes on."
NEEDLE = " The {name} is {key}. Keep it in mind. {key} is the {name}."
QUESTION = "\nWhat is the {name}?"
REPLY = "The {name} is"
NAMES = (
    "red",
    "blue",
    "green",
    "yellow",
    "black",
    "white",
    "purple",
    "orange",
    "brown",
    "pink",
    "silver",
    "golden",
)
KEYS = range(10_000, 100_000)
MOST_TRIALS = 10_000
ANY_REPLY = "Here is my reply."
OPEN_THINK_BLOCK = re.compile(
    r"([<\[][\w|:]*(?:think|thought|reason)[\w|]*[>\]])\s*\Z", re.IGNORECASE
)
SENTENCE_ENDS = (".", "!", "?", "。", "\n")
# In a user's text, a key moves at most this many tokens to stand at the end of a sentence.
LONGEST_SENTENCE = 64

Haystack: TypeAlias = TextSource | Tensor | Sequence[Tensor]


@dataclass(frozen=True)
class Prompt:
    ids: list[int]  # ending with the right answer
    answer_length: int
    key_positions: list[int]  # of the tokens of the key that is asked for, where it is hidden


def random_keys(trials: int, seed: int, count: int = 1) -> list[list[int]]:
    """For each trial, `count` different five-digit keys."""
    generator = random.Random(check_integer("seed", seed, low=0))
    trials = check_integer("trials", trials, high=min(MOST_TRIALS, len(KEYS) // count))
    keys = generator.sample(KEYS, trials * count)
    return [keys[trial::trials] for trial in range(trials)]


class PromptBuilder:
    """Builds prompts for one tokenizer. None of them needs more of `haystack` than `tokens`."""

    def __init__(
        self,
        tokenizer: PreTrainedTokenizerBase,
        *,
        chat: bool = False,
        template: TemplateOptions | None = None,
        haystack: Haystack | None = None,
        tokens: int = 0,
    ) -> None:
        self._tokenizer = tokenizer
        self._opening = opening_tokens(tokenizer)
        self._chat = chat
        self._template = template
        self._is_filler = haystack is None
        text = FILLER if haystack is None else self._read(haystack, tokens)
        self._haystack = self._encode(text)

    def build(self, length: int, depth: float, keys: Sequence[int]) -> Prompt:
        """Exactly `length` tokens, answer included. The first key is at `depth`, and asked for."""
        generator = random.Random(keys[0])
        if len(keys) == 1:
            instruction = OPENING
            names = ["pass key"]
        else:
            instruction = OPENING_OF_SEVERAL
            names = [f"{name} pass key" for name in generator.sample(NAMES, len(keys))]
        needles = [
            self._encode(NEEDLE.format(name=name, key=key))
            for name, key in zip(names, keys, strict=True)
        ]
        before, after = self._frame(instruction, names[0])
        question = self._encode(after, specials=True)
        answer = self._encode(f"{after} {keys[0]}", specials=True)[len(question) :]

        fixed = len(before) + sum(map(len, needles)) + len(question) + len(answer)
        if length < fixed:
            raise KitError(
                f"A passkey prompt needs at least {fixed} tokens with this tokenizer; "
                f"got a length of {length}."
            )
        hay = list(itertools.islice(itertools.cycle(self._haystack), length - fixed))
        depths = [depth] + [generator.random() for _ in keys[1:]]
        places = [self._place(hay, share) for share in depths]
        notes, starts = _with_needles(hay, needles, places)

        start = len(before) + starts[0]
        key_positions = [start + offset for offset in self._digits_in(needles[0])]
        return Prompt(before + notes + question + answer, len(answer), key_positions)

    def _frame(self, instruction: str, name: str) -> tuple[list[int], str]:
        """The tokens before the haystack, and the text between it and the answer."""
        question = QUESTION.format(name=name)
        reply = REPLY.format(name=name)
        if not self._chat:
            return self._opening + self._encode_start(instruction), f"{question} {reply}"
        text = self._up_to_the_answer(instruction + FILLER + question)
        if text.count(FILLER) != 1:
            raise KitError(
                "This tokenizer's chat template does not keep a user's message. "
                "Leave chat=True out."
            )
        before, after = text.split(FILLER)
        return self._encode_start(before), after + reply

    def _up_to_the_answer(self, message: str) -> str:
        """A chat of one user's message, up to where the answer starts, outside any think block."""
        asked = {"role": "user", "content": message}
        answered = {"role": "assistant", "content": ANY_REPLY}
        text = render_chat(self._tokenizer, [asked], self._template)
        # A finished reply shows what the template puts before an answer, such as an empty think
        # block. Not every template can render one.
        with suppress(KitError):
            finished = render_chat(self._tokenizer, [asked, answered], self._template)
            shows_the_start = finished.startswith(text) or OPEN_THINK_BLOCK.search(text)
            if shows_the_start and ANY_REPLY in finished:
                text = finished.partition(ANY_REPLY)[0]

        still_open = OPEN_THINK_BLOCK.search(text)
        if still_open is None:
            return text
        tag = still_open[1]
        closing_tag = f"{tag[0]}/{tag[1:]}"
        return f"{text}{closing_tag}\n\n"

    def _place(self, hay: list[int], depth: float) -> int:
        """The index near `depth` at which a key interrupts no sentence."""
        if self._is_filler:
            size = len(self._haystack)
            rounds = min(round(depth * len(hay) / size), len(hay) // size)
            return rounds * size
        exact = round(depth * len(hay))
        reach = min(LONGEST_SENTENCE, len(hay) // 20)
        nearby = range(max(exact - reach, 0), min(exact + reach, len(hay)) + 1)
        for index in sorted(nearby, key=lambda index: abs(index - exact)):
            if index == 0 or self._tokenizer.decode([hay[index - 1]]).endswith(SENTENCE_ENDS):
                return index
        return exact

    def _digits_in(self, ids: list[int]) -> list[int]:
        """The indices of the tokens that hold a digit."""
        texts = [self._tokenizer.decode([token]) for token in ids]
        return [index for index, text in enumerate(texts) if any(map(str.isdigit, text))]

    def _read(self, haystack: Haystack, tokens: int) -> str:
        """The user's texts, one after another, with no special token among them."""
        rows = haystack if isinstance(haystack, list | tuple) else [haystack]
        tensors = [row for row in rows if isinstance(row, Tensor)]
        if tensors and len(tensors) == len(rows):
            starts = [ids.flatten()[: 2 * tokens] for ids in tensors]
            texts = [self._tokenizer.decode(ids, skip_special_tokens=True) for ids in starts]
        else:
            texts = read_texts(haystack)
        text = "\n\n".join(texts)[: CHARACTERS_PER_TOKEN * tokens].strip()
        if not text:
            raise KitError("haystack is empty. Leave it out to use the kit's own filler.")
        return " " + text

    def _encode_start(self, text: str) -> list[int]:
        return self._tokenizer(text, add_special_tokens=False)["input_ids"]

    def _encode(self, text: str, *, specials: bool = False) -> list[int]:
        """Tokens as in mid-text, since SentencePiece would put a space before a text's start."""
        options = {
            "add_special_tokens": False,
            "split_special_tokens": not specials,
            "verbose": False,
        }
        anchor = self._tokenizer(".", **options)["input_ids"]
        ids = self._tokenizer("." + text, **options)["input_ids"]
        return ids[len(anchor) :] if ids[: len(anchor)] == anchor else ids


def _with_needles(
    hay: list[int], needles: Sequence[list[int]], places: Sequence[int]
) -> tuple[list[int], list[int]]:
    """`hay` with each needle put in at its place, and the index at which each then starts."""
    ids: list[int] = []
    starts = [0] * len(needles)
    used = 0
    for number, place in sorted(enumerate(places), key=lambda item: item[1]):
        ids += hay[used:place]
        used = place
        starts[number] = len(ids)
        ids += needles[number]
    return ids + hay[used:], starts
