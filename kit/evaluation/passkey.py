"""Passkey retrieval (Mohtashami and Jaggi, 2023), and the heads that do it (Wu et al., 2024).

Each prompt has an exact number of tokens, with special tokens only where they belong.
"""

import itertools
import random
import re
from collections.abc import Iterable, Mapping, Sequence
from contextlib import nullcontext, suppress
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
import torch
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from torch import Tensor, nn
from transformers import PreTrainedTokenizerBase

from kit.display.figures import figure_and_axes
from kit.display.progress import progress
from kit.display.summaries import Tabulated
from kit.errors import KitError, as_list, check_integer, check_number
from kit.evaluation.documents import CHARACTERS_PER_TOKEN
from kit.evaluation.methods import as_loaded
from kit.evaluation.text_files import read_texts
from kit.generation.arguments import render_chat
from kit.model.changes import all_or_nothing
from kit.model.lm_head import token_losses
from kit.model.parts import find_decoder
from kit.model.run_once import hidden_and_head
from kit.model.tokens import as_batch, opening_tokens
from kit.patches.patch import USE_KERNELS, active_patches, only
from kit.rope.from_config import lengths_of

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
ANY_REPLY = "Here is my reply."
OPEN_THINK_BLOCK = re.compile(
    r"([<\[][\w|:]*(?:think|thought|reason)[\w|]*[>\]])\s*\Z", re.IGNORECASE
)
LONGEST_SENTENCE = (
    64  # tokens. In a user's text, a key moves at most this far to stand at the end of a sentence.
)


@dataclass(frozen=True, repr=False)
class PasskeyResult(Tabulated):
    """`table` has a row for each length and depth. `loss` is the nats spent on the whole key.

    Rows with `control` set ran within the trained length, without any patch but `use_kernels`. They show what
    the model can do before length is a problem.
    """

    table: pd.DataFrame

    def plot(self, *, ax: Axes | None = None) -> Figure:
        return plot_passkey(self.table, ax=ax)

    def _caption(self) -> str:
        totals = self.table.groupby("control")[["correct", "trials"]].sum()
        tested, control = (
            f"{totals['correct'][flag]} of {totals['trials'][flag]}" for flag in (False, True)
        )
        return f"Found {tested} keys, and {control} in the control."


@all_or_nothing
@torch.no_grad()
def passkey(
    model: nn.Module,
    tokenizer: PreTrainedTokenizerBase,
    *,
    lengths: int | Iterable[int] | None = None,
    depths: float | Iterable[float] = (0.1, 0.5, 0.9),
    trials: int = 5,
    seed: int = 0,
    control_length: int | None = None,
    chat: bool = False,
    haystack: object = None,
    keys: int = 1,
    template: Mapping[str, object] | None = None,
) -> PasskeyResult:
    """Test whether the model can repeat a five-digit key that is hidden in a long prompt.

    Each prompt has exactly one of `lengths` tokens, with the key at one of `depths`, where 0 is the start.
    A trial is right if every token of the key is the model's first choice, which takes one forward pass. Every
    cell has the same keys. By default `lengths` are 1, 2 and 4 times the trained length, and `control_length` is
    the shortest of them or the trained length, whichever is less.

    `chat=True` sends the prompt through the tokenizer's chat template, with the options in `template`. The answer is
    scored after any think block. `haystack` is your own text to hide the key in: whatever `kit.documents` takes or
    returns. It is repeated if it is too short. With `keys` above 1, that many named keys are hidden, and the one at
    the chosen depth is asked for.
    """
    with as_loaded(model):
        trained, _ = lengths_of(find_decoder(model).config)
    if lengths is None:
        if trained is None:
            raise KitError("This model's config names no trained length. Pass lengths=.")
        lengths = (trained, 2 * trained, 4 * trained)
    lengths = sorted(
        {check_integer("each length", length, high=2**24) for length in _listed("lengths", lengths)}
    )
    depths = sorted(
        {check_number("each depth", depth, low=0, high=1) for depth in _listed("depths", depths)}
    )
    control_length = (
        min(lengths[0], trained or lengths[0]) if control_length is None else control_length
    )
    cells = [(True, check_integer("control_length", control_length, high=trained))] + [
        (False, n) for n in lengths
    ]
    if template and not chat:
        raise KitError("template has options for the chat template. Pass chat=True with it.")
    builder = PromptBuilder(
        tokenizer,
        chat=chat,
        template=template,
        haystack=haystack,
        tokens=max(lengths[-1], control_length),
    )
    hidden_keys = random_keys(trials, seed, check_integer("keys", keys, high=len(NAMES)))
    builder.build(
        lengths[0], 0, hidden_keys[0]
    )  # refuses a length that is too short, before the control has run

    rows = []
    kernels = [patch for patch in active_patches(model) if patch.name == USE_KERNELS]
    work = list(itertools.product(cells, depths, hidden_keys))
    for (control, length), depth, numbers in progress(work, desc="passkey", unit="trial"):
        prompt = builder.build(length, depth, numbers)
        batch, count = as_batch(model, prompt.ids), prompt.answer_length
        with only(model, kernels) if control else nullcontext():
            hidden, head = hidden_and_head(model, batch)
        before, answer = hidden[:, -count - 1 : -1], batch["input_ids"][:, -count:]
        correct = head(before).argmax(dim=-1).tolist() == answer.tolist()
        rows.append(
            (length, depth, control, correct, token_losses(head, before, answer).sum().item())
        )

    outcomes = pd.DataFrame(rows, columns=["length", "depth", "control", "correct", "loss"])
    table = outcomes.groupby(["length", "depth", "control"], sort=False).agg(
        trials=("correct", "size"),
        correct=("correct", "sum"),
        accuracy=("correct", "mean"),
        loss=("loss", "mean"),
    )
    return PasskeyResult(table.reset_index())


def _listed(name: str, values: object) -> list[object]:
    if not (values := as_list(values)):
        raise KitError(f"{name} is empty.")
    return values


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

    def __init__(
        self,
        tokenizer: PreTrainedTokenizerBase,
        *,
        chat: bool = False,
        template: Mapping[str, object] | None = None,
        haystack: object = None,
        tokens: int = 0,
    ) -> None:
        self._tokenizer, self._chat, self._opening = tokenizer, chat, opening_tokens(tokenizer)
        self._template, self._is_filler = template, haystack is None
        self._haystack = self._encode(FILLER) if haystack is None else self._read(haystack, tokens)

    def build(self, length: int, depth: float, keys: Sequence[int]) -> Prompt:
        """Exactly `length` tokens, answer included. The first of `keys` is at `depth` and is asked for."""
        generator = random.Random(keys[0])
        names = (
            [f"{name} pass key" for name in generator.sample(NAMES, len(keys))]
            if len(keys) > 1
            else ["pass key"]
        )
        needles = [
            self._encode(NEEDLE.format(name=name, key=key))
            for name, key in zip(names, keys, strict=True)
        ]
        before, after = self._frame(OPENING if len(keys) == 1 else OPENING_OF_SEVERAL, names[0])
        question = self._encode(after, specials=True)
        answer = self._encode(f"{after} {keys[0]}", specials=True)[len(question) :]
        fixed = len(before) + sum(map(len, needles)) + len(question) + len(answer)
        if (room := length - fixed) < 0:
            raise KitError(
                f"A passkey prompt needs at least {fixed} tokens with this tokenizer; got a length of {length}."
            )

        text = list(itertools.islice(itertools.cycle(self._haystack), room))
        places = [
            self._place(text, share) for share in (depth, *(generator.random() for _ in keys[1:]))
        ]
        ids, done, start = list(before), 0, 0
        for place, index in sorted(zip(places, itertools.count())):
            ids += text[done:place]
            done, start = place, len(ids) if index == 0 else start
            ids += needles[index]
        digits = [
            at
            for at, token in enumerate(needles[0])
            if any(map(str.isdigit, self._tokenizer.decode([token])))
        ]
        return Prompt(
            [*ids, *text[done:], *question, *answer], len(answer), [start + at for at in digits]
        )

    def _frame(self, opening: str, name: str) -> tuple[list[int], str]:
        """The tokens before the haystack, and the text between it and the answer."""
        question, reply = QUESTION.format(name=name), REPLY.format(name=name)
        if not self._chat:
            before = self._tokenizer(opening, add_special_tokens=False)["input_ids"]
            return self._opening + before, f"{question} {reply}"
        messages = [{"role": "user", "content": opening + FILLER + question}]
        text = render_chat(self._tokenizer, messages, self._template)
        # A finished reply shows what the template puts before an answer, such as an empty think block.
        with suppress(KitError):
            finished = render_chat(
                self._tokenizer,
                [*messages, {"role": "assistant", "content": ANY_REPLY}],
                self._template,
            )
            if ANY_REPLY in finished and (
                finished.startswith(text) or OPEN_THINK_BLOCK.search(text)
            ):
                text = finished.partition(ANY_REPLY)[0]
        if tag := OPEN_THINK_BLOCK.search(text):
            text += f"{tag[1][0]}/{tag[1][1:]}\n\n"
        if text.count(FILLER) != 1:
            raise KitError(
                "This tokenizer's chat template does not keep a user's message. Leave chat=True out."
            )
        before, after = text.split(FILLER)
        return self._tokenizer(before, add_special_tokens=False)["input_ids"], after + reply

    def _place(self, text: list[int], depth: float) -> int:
        """The index near `depth` at which a key interrupts no sentence."""
        if self._is_filler:
            size = len(self._haystack)
            return min(round(depth * len(text) / size), len(text) // size) * size
        exact = round(depth * len(text))
        reach = min(LONGEST_SENTENCE, len(text) // 20)
        nearby = sorted(
            range(max(exact - reach, 0), min(exact + reach, len(text)) + 1),
            key=lambda at: abs(at - exact),
        )
        ends = (
            at
            for at in nearby
            if at == 0 or self._tokenizer.decode([text[at - 1]]).endswith(tuple(".!?。\n"))
        )
        return next(ends, exact)

    def _read(self, haystack: Any, tokens: int) -> list[int]:
        """The user's texts, one after another, with no special token among them."""
        rows = haystack if isinstance(haystack, list | tuple) else [haystack]
        if rows and all(isinstance(row, Tensor) for row in rows):
            texts = [
                self._tokenizer.decode(row.flatten()[: 2 * tokens], skip_special_tokens=True)
                for row in rows
            ]
        else:
            texts = read_texts(haystack)
        if not (text := "\n\n".join(texts)[: CHARACTERS_PER_TOKEN * tokens].strip()):
            raise KitError("haystack is empty. Leave it out to use the kit's own filler.")
        return self._encode(" " + text)

    def _encode(self, text: str, *, specials: bool = False) -> list[int]:
        """Tokens as in mid-text, since SentencePiece would put a space before the start of a text."""
        options = {
            "add_special_tokens": False,
            "split_special_tokens": not specials,
            "verbose": False,
        }
        anchor, ids = (self._tokenizer("." + rest, **options)["input_ids"] for rest in ("", text))
        return ids[len(anchor) :] if ids[: len(anchor)] == anchor else ids


def plot_passkey(table: pd.DataFrame, *, ax: Axes | None = None) -> Figure:
    """Accuracy by length and depth, with the control in the first column and the counts in the cells."""
    figure, ax = figure_and_axes(ax, 6.4, 3.4)
    cells = table.set_index(["depth", "control", "length"]).unstack(["control", "length"])
    columns = sorted(cells["accuracy"].columns, key=lambda column: (not column[0], column[1]))
    accuracy, correct, trials = (
        cells[name][columns].to_numpy() for name in ("accuracy", "correct", "trials")
    )
    image = ax.imshow(accuracy, cmap="viridis", vmin=0, vmax=1, aspect="auto")
    for (row, column), share in np.ndenumerate(accuracy):
        count = f"{correct[row, column]:.0f}/{trials[row, column]:.0f}"
        ax.text(
            column, row, count, ha="center", va="center", color="white" if share < 0.6 else "black"
        )
    ax.axvline(0.5, color="white", linewidth=4)
    ax.set_xticks(
        range(len(columns)), [f"{length:,}" + "\ncontrol" * control for control, length in columns]
    )
    ax.set_yticks(range(len(cells)), [f"{depth:.0%}" for depth in cells.index])
    ax.set(xlabel="prompt length (tokens)", ylabel="depth of the key", title="Passkey retrieval")
    figure.colorbar(image, ax=ax, label="accuracy")
    return figure
