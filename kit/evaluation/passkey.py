"""`passkey`: whether a model can repeat a key from a long prompt (Mohtashami and Jaggi, 2023)."""

import itertools
from collections.abc import Iterable
from contextlib import nullcontext
from dataclasses import dataclass

import numpy as np
import pandas as pd
import torch
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from torch import Tensor, nn
from transformers import PreTrainedTokenizerBase

from kit.display.figures import figure_and_axes
from kit.display.summaries import Tabulated
from kit.errors import KitError, as_list, check_integer, check_number
from kit.evaluation.loop import Item, Row, measure_all
from kit.evaluation.methods import as_loaded
from kit.evaluation.passkey_prompts import NAMES, Haystack, PromptBuilder, random_keys
from kit.evaluation.store import Measurement
from kit.generation.arguments import TemplateOptions
from kit.model.changes import all_or_nothing
from kit.model.lm_head import token_losses
from kit.model.parts import find_decoder
from kit.model.run_once import hidden_and_head
from kit.model.tokens import as_batch
from kit.patches.patch import USE_KERNELS, active_patches, only
from kit.rope.from_config import lengths_of
from kit.writing import PathLike


@dataclass(frozen=True, repr=False)
class PasskeyResult(Tabulated):
    """`table` has a row for each length and depth. `loss` is the nats spent on the whole key.

    Rows with `control` set ran within the trained length, without any patch but `use_kernels`.
    They show what the model can do before length is a problem. `partial` says that the run was
    interrupted, so that some rows have fewer trials, or are missing.
    """

    table: pd.DataFrame
    partial: bool = False

    def plot(self, *, ax: Axes | None = None) -> Figure:
        """Accuracy by length and depth, with the control first and the counts in the cells."""
        figure, ax = figure_and_axes(ax, 6.4, 3.4)
        cells = self.table.pivot(index="depth", columns=["control", "length"])
        columns = sorted(cells["accuracy"].columns, key=lambda column: (not column[0], column[1]))
        accuracy = cells["accuracy"][columns].to_numpy()
        correct = cells["correct"][columns].to_numpy()
        trials = cells["trials"][columns].to_numpy()

        image = ax.imshow(accuracy, cmap="viridis", vmin=0, vmax=1, aspect="auto")
        for (row, column), share in np.ndenumerate(accuracy):
            if np.isnan(share):  # the run was interrupted before this cell
                continue
            count = f"{correct[row, column]:.0f}/{trials[row, column]:.0f}"
            ink = "white" if share < 0.6 else "black"
            ax.text(column, row, count, ha="center", va="center", color=ink)
        ax.axvline(0.5, color="white", linewidth=4)

        lengths = [f"{n:,}\ncontrol" if control else f"{n:,}" for control, n in columns]
        depths = [f"{depth:.0%}" for depth in cells.index]
        ax.set_xticks(range(len(lengths)), lengths)
        ax.set_yticks(range(len(depths)), depths)
        ax.set_title("Passkey retrieval (partial)" if self.partial else "Passkey retrieval")
        ax.set(xlabel="prompt length (tokens)", ylabel="depth of the key")
        figure.colorbar(image, ax=ax, label="accuracy")
        return figure

    def _caption(self) -> str:
        def score(rows: pd.DataFrame) -> str:
            return f"{rows['correct'].sum()} of {rows['trials'].sum()}"

        tested = self.table[~self.table["control"]]
        control = self.table[self.table["control"]]
        found = f"Found {score(tested)} keys, and {score(control)} in the control."
        return f"This is partial: the run was interrupted. {found}" if self.partial else found


@dataclass(frozen=True)
class _Trial:
    ids: Tensor  # ending with the right answer
    answer_length: int
    control: bool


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
    haystack: Haystack | None = None,
    keys: int = 1,
    template: TemplateOptions | None = None,
    store: PathLike | None = None,
) -> PasskeyResult:
    """Test whether the model can repeat a five-digit key that is hidden in a long prompt.

    A trial is right if every token of the key is the model's first choice, which takes one forward
    pass. Every length and depth has the same keys. A control repeats the trials within the trained
    length, with no patch but `use_kernels`. With no store, an interrupt returns the finished
    trials, as a `partial` result.

    Args:
        model: A causal language model.
        tokenizer: The model's tokenizer.
        lengths: The exact numbers of tokens in a prompt. The default is 1, 2 and 4 times the
            trained length.
        depths: Where the key stands, from 0 at the start to 1 at the end.
        trials: How many keys to try at each length and depth.
        seed: Chooses the keys.
        control_length: The length of the control's prompts. The default is the shortest of
            `lengths` or the trained length, whichever is less.
        chat: Send the prompt through the tokenizer's chat template. The answer is scored after any
            think block.
        haystack: Your own text to hide the key in: whatever `kit.documents` takes or returns. It
            is repeated if it is too short.
        keys: Above 1, that many named keys are hidden, and the one at the chosen depth is asked
            for.
        template: Options for the chat template, such as {"enable_thinking": False}.
        store: A file that gets each finished trial. A later call runs only those that it lacks.

    Example:
        >>> result = kit.passkey(model, tokenizer, lengths=[256, 512], depths=0.5, trials=2)
        >>> result.table[["length", "control", "accuracy"]]
    """
    with as_loaded(model):
        trained, _ = lengths_of(find_decoder(model).config)
    lengths = _checked_lengths(lengths, trained)
    depths = _checked_depths(depths)
    if control_length is None:
        control_length = lengths[0] if trained is None else min(lengths[0], trained)
    control_length = check_integer("control_length", control_length, high=trained)
    if template and not chat:
        raise KitError("template has options for the chat template. Pass chat=True with it.")
    trial_keys = random_keys(trials, seed, check_integer("keys", keys, high=len(NAMES)))

    most = max(lengths[-1], control_length)
    builder = PromptBuilder(tokenizer, chat=chat, template=template, haystack=haystack, tokens=most)
    settings = [(control_length, True)] + [(length, False) for length in lengths]
    # One key at every length and depth, and then the next, so that a partial table is even.
    work = list(itertools.product(trial_keys, settings, depths))
    cells = [(length, depth, control) for _, (length, control), depth in work]
    planned = []
    for numbers, (length, control), depth in work:
        prompt = builder.build(length, depth, numbers)
        planned.append(_Trial(torch.tensor(prompt.ids), prompt.answer_length, control))

    row = Row("passkey", None, lambda index: _score(model, planned[index]), "passkey")
    items = [Item(trial.ids, 0, (trial.answer_length, trial.control)) for trial in planned]
    (measured,) = measure_all(model, [row], items, store=store)
    return PasskeyResult(_table(cells, measured), partial=len(measured) < len(items))


def _checked_lengths(lengths: int | Iterable[int] | None, trained: int | None) -> list[int]:
    if lengths is None:
        if trained is None:
            raise KitError("This model's config names no trained length. Pass lengths=.")
        lengths = (trained, 2 * trained, 4 * trained)
    checked = {check_integer("each length", length, high=2**24) for length in as_list(lengths)}
    if not checked:
        raise KitError("lengths is empty.")
    return sorted(checked)


def _checked_depths(depths: float | Iterable[float]) -> list[float]:
    checked = {check_number("each depth", depth, low=0, high=1) for depth in as_list(depths)}
    if not checked:
        raise KitError("depths is empty.")
    return sorted(checked)


def _score(model: nn.Module, trial: _Trial) -> Measurement:
    """Whether each token of the answer is the model's first choice, and the loss of them all."""
    batch = as_batch(model, trial.ids)
    kernels = [patch for patch in active_patches(model) if patch.name == USE_KERNELS]
    with only(model, kernels) if trial.control else nullcontext():
        hidden, head = hidden_and_head(model, batch)
        answer = batch["input_ids"][:, -trial.answer_length :]
        before_answer = hidden[:, -trial.answer_length - 1 : -1]
        correct = head(before_answer).argmax(dim=-1).tolist() == answer.tolist()
        loss = token_losses(head, before_answer, answer).sum().item()
    return Measurement(torch.tensor([correct, loss], dtype=torch.float32))


def _table(cells: list[tuple[int, float, bool]], measured: list[Measurement]) -> pd.DataFrame:
    """`cells` has the length and the depth of each trial, and whether it is a control."""
    trials = pd.DataFrame(cells[: len(measured)], columns=["length", "depth", "control"])
    trials["correct"] = [bool(one.numbers[0]) for one in measured]
    trials["loss"] = [float(one.numbers[1]) for one in measured]
    table = trials.groupby(["length", "depth", "control"], sort=False).agg(
        trials=("correct", "size"),
        correct=("correct", "sum"),
        accuracy=("correct", "mean"),
        loss=("loss", "mean"),
    )
    return table.reset_index()
