"""Passkey retrieval (Mohtashami and Jaggi, 2023), and the heads that do it (Wu et al., 2024)."""

import itertools
import math
import random
from collections.abc import Iterable
from contextlib import nullcontext
from dataclasses import dataclass
from typing import Any

import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from kit.display import Tabulated, progress
from kit.errors import KitError, as_list, check_integer, check_number, check_tokenizer
from kit.model.lm_head import token_losses
from kit.model.tokens import as_batch
from kit.patches.patch import suspended
from kit.patches.scale_rope import SCALE_ROPE, checkpoint_rope
from kit.probes.loss import hidden_and_head
from kit.probes.trace import trace
from kit.views.curves import plot_passkey

OPENING = "A pass key is hidden in the notes below. Find it, because you will be asked for it.\n"
FILLER = " The tide comes in. The boats go out. The gulls fly past. The day goes on."
NEEDLE = " The pass key is {key}. Keep it in mind. {key} is the pass key."
QUESTION = "\nWhat is the pass key? The pass key is"


@dataclass(frozen=True)
class Prompt:
    ids: list[int]  # ending with the right answer
    answer_length: int
    key_positions: list[int]  # of the key's tokens in the needle


@dataclass(frozen=True, repr=False)
class PasskeyResult(Tabulated):
    """`table` has a row for each length and depth. `loss` is the nats spent on the whole key.

    Rows with `control` set ran without `scale_rope`, within the trained length: they show what the model can do
    before length is a problem.
    """

    table: pd.DataFrame

    def plot(self, *, ax: Axes | None = None) -> Figure:
        return plot_passkey(self.table, ax=ax)

    def _caption(self) -> str:
        totals = self.table.groupby("control")[["correct", "trials"]].sum()
        tested, control = (f"{totals['correct'][flag]} of {totals['trials'][flag]}" for flag in (False, True))
        return f"Found {tested} keys, and {control} in the control."


def passkey(
    model: Any,
    tokenizer: Any,
    *,
    lengths: int | Iterable[int] | None = None,
    depths: float | Iterable[float] = (0.1, 0.5, 0.9),
    trials: int = 5,
    seed: int = 0,
    control_length: int | None = None,
) -> PasskeyResult:
    """Hide a five-digit key at each of `depths` (0 is the start) in prompts of exactly `lengths` tokens.

    A trial is right if every token of the key is the model's first choice, which takes one forward pass. Every
    cell has the same keys. By default `lengths` are 1, 2 and 4 times the trained length, and `control_length` is
    the shortest of them or the trained length, whichever is less.
    """
    trained = checkpoint_rope(model).trained_length
    lengths = (trained, 2 * trained, 4 * trained) if lengths is None else lengths
    lengths = sorted({check_integer("each length", length, high=2**24) for length in _listed("lengths", lengths)})
    depths = sorted({check_number("each depth", depth, low=0, high=1) for depth in _listed("depths", depths)})
    control_length = min(lengths[0], trained) if control_length is None else control_length
    cells = [(True, check_integer("control_length", control_length, high=trained))] + [(False, n) for n in lengths]
    keys = _keys(trials, seed)

    rows = []
    work = list(itertools.product(cells, depths, keys))
    for (control, length), depth, key in progress(work, desc="passkey", unit="trial"):
        prompt = build_prompt(tokenizer, length, depth, key)
        batch, count = as_batch(model, prompt.ids), prompt.answer_length
        with suspended(model, SCALE_ROPE) if control else nullcontext():
            hidden, head = hidden_and_head(model, batch)
        before, answer = hidden[:, -count - 1 : -1], batch["input_ids"][:, -count:]
        correct = head(before).argmax(dim=-1).tolist() == answer.tolist()
        rows.append((length, depth, control, correct, token_losses(head, before, answer).sum().item()))

    outcomes = pd.DataFrame(rows, columns=["length", "depth", "control", "correct", "loss"])
    table = outcomes.groupby(["length", "depth", "control"], sort=False).agg(
        trials=("correct", "size"), correct=("correct", "sum"), accuracy=("correct", "mean"), loss=("loss", "mean")
    )
    return PasskeyResult(table.reset_index())


def retrieval_heads(
    model: Any, tokenizer: Any, *, length: int = 512, depth: float = 0.5, trials: int = 3, seed: int = 0
) -> pd.DataFrame:
    """Heads ranked by `key_weight`: their mean weight on the hidden key, while the model writes the answer."""
    length, depth = check_integer("length", length, high=2**24), check_number("depth", depth, low=0, high=1)
    rows = []
    for key in progress(_keys(trials, seed), desc="retrieval heads", unit="trial"):
        prompt = build_prompt(tokenizer, length, depth, key)
        traced, answering = trace(model, prompt.ids), slice(-prompt.answer_length - 1, -1)
        for layer, head in itertools.product(traced.layers, range(traced.num_heads)):
            weights = traced.weights(layer, head, answering, prompt.key_positions)
            rows.append((layer, head, weights.sum(dim=1).mean().item()))
    table = pd.DataFrame(rows, columns=["layer", "head", "key_weight"]).groupby(["layer", "head"]).mean()
    return table.reset_index().sort_values("key_weight", ascending=False, ignore_index=True)


def build_prompt(tokenizer: Any, length: int, depth: float, key: int) -> Prompt:
    """Exactly `length` tokens, answer included, with the needle between two rounds of the filler."""
    check_tokenizer(tokenizer)
    opening = tokenizer(OPENING)["input_ids"]
    anchor = tokenizer(".", add_special_tokens=False)["input_ids"]

    def encode(text: str) -> list[int]:
        """Tokens as in mid-text: SentencePiece would put a space before a text's start."""
        ids = tokenizer("." + text, add_special_tokens=False)["input_ids"]
        return ids[len(anchor) :] if ids[: len(anchor)] == anchor else ids

    filler, needle, question = encode(FILLER), encode(NEEDLE.format(key=key)), encode(QUESTION)
    answer = encode(f"{QUESTION} {key}")[len(question) :]
    fixed = len(opening) + len(needle) + len(question) + len(answer)
    if (room := length - fixed) < 0:
        raise KitError(f"A passkey prompt needs at least {fixed} tokens with this tokenizer; got a length of {length}.")
    ahead = min(round(depth * room / len(filler)), room // len(filler)) * len(filler)
    rounds = filler * math.ceil(room / len(filler))
    digits = [index for index, token in enumerate(needle) if any(map(str.isdigit, tokenizer.decode([token])))]
    ids = [*opening, *rounds[:ahead], *needle, *rounds[ahead:room], *question, *answer]
    return Prompt(ids, len(answer), [len(opening) + ahead + index for index in digits])


def _keys(trials: int, seed: int) -> list[int]:
    generator = random.Random(check_integer("seed", seed, low=0))
    return generator.sample(range(10_000, 100_000), check_integer("trials", trials, high=10_000))


def _listed(name: str, values: Any) -> list[Any]:
    if not (values := as_list(values)):
        raise KitError(f"{name} is empty.")
    return values
