"""Passkey retrieval (Mohtashami and Jaggi, 2023), and the heads that do it (Wu et al., 2024)."""

import itertools
from collections.abc import Iterable
from contextlib import nullcontext
from dataclasses import dataclass
from typing import Any

import pandas as pd
import torch
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from kit.config.from_transformers import lengths_of
from kit.display import Tabulated, progress
from kit.errors import KitError, as_list, check_integer, check_number
from kit.model.changes import all_or_nothing
from kit.model.lm_head import token_losses
from kit.model.parts import find_decoder
from kit.model.tokens import as_batch
from kit.probes.loss import hidden_and_head
from kit.probes.methods import as_loaded
from kit.probes.passkey_prompts import NAMES, PromptBuilder, random_keys
from kit.probes.trace import trace
from kit.views.curves import plot_passkey


@dataclass(frozen=True, repr=False)
class PasskeyResult(Tabulated):
    """`table` has a row for each length and depth. `loss` is the nats spent on the whole key.

    Rows with `control` set ran within the trained length, without `scale_rope` or `remap_positions`. They show what
    the model can do before length is a problem.
    """

    table: pd.DataFrame

    def plot(self, *, ax: Axes | None = None) -> Figure:
        return plot_passkey(self.table, ax=ax)

    def _caption(self) -> str:
        totals = self.table.groupby("control")[["correct", "trials"]].sum()
        tested, control = (f"{totals['correct'][flag]} of {totals['trials'][flag]}" for flag in (False, True))
        return f"Found {tested} keys, and {control} in the control."


@all_or_nothing
@torch.no_grad()
def passkey(
    model: Any,
    tokenizer: Any,
    *,
    lengths: int | Iterable[int] | None = None,
    depths: float | Iterable[float] = (0.1, 0.5, 0.9),
    trials: int = 5,
    seed: int = 0,
    control_length: int | None = None,
    chat: bool = False,
    haystack: Any = None,
    keys: int = 1,
) -> PasskeyResult:
    """Test whether the model can repeat a five-digit key that is hidden in a long prompt.

    Each prompt has exactly one of `lengths` tokens, with the key at one of `depths`, where 0 is the start.
    A trial is right if every token of the key is the model's first choice, which takes one forward pass. Every
    cell has the same keys. By default `lengths` are 1, 2 and 4 times the trained length, and `control_length` is
    the shortest of them or the trained length, whichever is less.

    `chat=True` sends the prompt through the tokenizer's chat template. `haystack` is your own text to hide the key
    in: whatever `kit.documents` takes or returns. It is repeated if it is too short. With `keys` above 1, that many
    named keys are hidden, and the one at the chosen depth is asked for.
    """
    with as_loaded(model):
        trained, _ = lengths_of(find_decoder(model).config)
    if lengths is None:
        if trained is None:
            raise KitError("This model's config names no trained length. Pass lengths=.")
        lengths = (trained, 2 * trained, 4 * trained)
    lengths = sorted({check_integer("each length", length, high=2**24) for length in _listed("lengths", lengths)})
    depths = sorted({check_number("each depth", depth, low=0, high=1) for depth in _listed("depths", depths)})
    control_length = min(lengths[0], trained or lengths[0]) if control_length is None else control_length
    cells = [(True, check_integer("control_length", control_length, high=trained))] + [(False, n) for n in lengths]
    builder = PromptBuilder(tokenizer, chat=chat, haystack=haystack, tokens=max(lengths[-1], control_length))
    hidden_keys = random_keys(trials, seed, check_integer("keys", keys, high=len(NAMES)))
    builder.build(lengths[0], 0, hidden_keys[0])  # refuses a length that is too short, before the control has run

    rows = []
    work = list(itertools.product(cells, depths, hidden_keys))
    for (control, length), depth, numbers in progress(work, desc="passkey", unit="trial"):
        prompt = builder.build(length, depth, numbers)
        batch, count = as_batch(model, prompt.ids), prompt.answer_length
        with as_loaded(model) if control else nullcontext():
            hidden, head = hidden_and_head(model, batch)
        before, answer = hidden[:, -count - 1 : -1], batch["input_ids"][:, -count:]
        correct = head(before).argmax(dim=-1).tolist() == answer.tolist()
        rows.append((length, depth, control, correct, token_losses(head, before, answer).sum().item()))

    outcomes = pd.DataFrame(rows, columns=["length", "depth", "control", "correct", "loss"])
    table = outcomes.groupby(["length", "depth", "control"], sort=False).agg(
        trials=("correct", "size"), correct=("correct", "sum"), accuracy=("correct", "mean"), loss=("loss", "mean")
    )
    return PasskeyResult(table.reset_index())


@all_or_nothing
def retrieval_heads(
    model: Any, tokenizer: Any, *, length: int = 512, depth: float = 0.5, trials: int = 3, seed: int = 0
) -> pd.DataFrame:
    """Rank the heads by `key_weight`: their mean attention to a hidden passkey while the model writes the answer."""
    length, depth = check_integer("length", length, high=2**24), check_number("depth", depth, low=0, high=1)
    builder, rows = PromptBuilder(tokenizer), []
    for numbers in progress(random_keys(trials, seed), desc="retrieval heads", unit="trial"):
        prompt = builder.build(length, depth, numbers)
        traced, answering = trace(model, prompt.ids), slice(-prompt.answer_length - 1, -1)
        for layer, head in itertools.product(traced.layers, range(traced.num_heads)):
            weights = traced.weights(layer, head, answering, prompt.key_positions)
            rows.append((layer, head, weights.sum(dim=1).mean().item()))
    table = pd.DataFrame(rows, columns=["layer", "head", "key_weight"]).groupby(["layer", "head"]).mean()
    return table.reset_index().sort_values("key_weight", ascending=False, ignore_index=True)


def _listed(name: str, values: Any) -> list[Any]:
    if not (values := as_list(values)):
        raise KitError(f"{name} is empty.")
    return values
