"""`fit_rope`: a factor for each RoPE pair, found by gradient descent with the weights frozen.

LongRoPE (Ding et al., 2024) searches for the same factors by evolution.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
import pandas as pd
import torch
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from torch import Tensor, nn

from kit.display.figures import colour, figure_and_axes, finish, new_figure
from kit.display.progress import progress
from kit.display.summaries import Tabulated
from kit.errors import KitError, check_integer, check_number, warn_user
from kit.evaluation.methods import RopeOptions, as_loaded
from kit.model.changes import all_or_nothing, entered, snapshot
from kit.model.lm_head import token_losses
from kit.model.parts import check_differentiable
from kit.model.run_once import hidden_and_head
from kit.model.tokens import TokenIds, as_documents, opening_of, whole_pieces
from kit.patches.patch import USE_KERNELS, suspended
from kit.patches.scale_rope import checkpoint_rope, rope_patch
from kit.rope.plots import plot_stretch
from kit.rope.spec import RopeSpec, scaled_rope
from kit.rope_tools.sampled_gradient import Sample, loss_and_gradient

# After that of the start. Each is a pass over the whole length.
VALIDATIONS = 3
# In each text, spread over its length, since the LM head can cost as much as the layers.
VALIDATED_TOKENS = 1024
# Far away, a small change of a fast pair is a whole rotation, so its gradient is noisy. A pair
# that rotated more often than this in training gets a smaller share of the learning rate.
FULL_PACE_TURNS = 8
ATTENTION_PACE = 0.1  # the attention factor's share
# One sample with a huge gradient would set Adam's direction for many steps.
LARGEST_GRADIENT = 2.0


@dataclass(frozen=True, repr=False)
class RopeFit(Tabulated):
    """`kit.scale_rope(model, **fit.options)` applies the factors of `best_step`.

    `history` has a row for each step, with losses in nats. Step 0 is YaRN, where the fit starts.
    `held_out` is False if there was so little text that the fit was validated on the text that it
    learned from.
    """

    rope: RopeSpec
    yarn: RopeSpec
    history: pd.DataFrame
    best_step: int
    held_out: bool
    interrupted: bool

    @property
    def options(self) -> RopeOptions:
        return _as_options(self.rope)

    @property
    def table(self) -> pd.DataFrame:
        """The factor of each RoPE dimension pair, beside YaRN's."""
        return pd.DataFrame({label: table["stretch"] for label, table in self._pairs().items()})

    def plot(self, *, ax: Sequence[Axes] | np.ndarray | None = None) -> Figure:
        """The two figures below, side by side. `ax` is two axes."""
        first, second = new_figure(10, 3.6).subplots(1, 2) if ax is None else ax
        self.plot_factors(ax=first)
        return self.plot_history(ax=second)

    def plot_factors(self, *, ax: Axes | None = None) -> Figure:
        return plot_stretch(self._pairs(), ax=ax)

    def plot_history(self, *, ax: Axes | None = None) -> Figure:
        """The validation loss at each step that measured it."""
        _, ax = figure_and_axes(ax)
        losses = self.history["validation_loss"].dropna()
        ax.axhline(losses[0], color=colour(0), linestyle="--", label="yarn")
        ax.plot(losses.index, losses, marker="o", markersize=4, color=colour(1), label="fitted")
        best = (self.best_step, losses[self.best_step])
        ax.plot(*best, "ko", markersize=11, fillstyle="none", label="the step that is kept")
        ax.set(xlabel="step", ylabel="validation loss (nats)")
        return finish(ax, legend_below=True, title="Loss past the trained length")

    def _pairs(self) -> dict[str, pd.DataFrame]:
        return {"yarn": self.yarn.table(), "fitted": self.rope.table()}

    def _caption(self) -> str:
        sentences = []
        if self.interrupted:
            sentences.append(f"Interrupted after step {self.history.index[-1]}.")
        if self.best_step == 0:
            sentences.append(
                "No step was found to be better than YaRN, so these are YaRN's factors."
            )
        else:
            perplexities = np.exp(self.history["validation_loss"])
            text = "the validation text" if self.held_out else "the text that it was fitted on"
            sentences.append(
                f"Step {self.best_step} was best: a perplexity of "
                f"{perplexities[self.best_step]:.3g} on {text}, where YaRN has "
                f"{perplexities[0]:.3g}."
            )
        sentences.append(f"The attention factor is {self.rope.attention_factor:.3g}.")
        return " ".join(sentences)


@all_or_nothing
@torch.inference_mode(False)
def fit_rope(
    model: nn.Module,
    documents: TokenIds,
    *,
    length: int,
    validation: TokenIds | None = None,
    steps: int = 18,
    tokens_per_step: int = 1024,
    learning_rate: float = 0.1,
    seed: int = 0,
) -> RopeFit:
    """Fit a `longrope` scaling for texts of `length` tokens, starting from YaRN. The model is left
    as it was.

    The result has the step with the lowest validation loss past the trained length. An interrupt
    ends the fit, and returns the best step so far.

    Args:
        model: A causal language model with a rotary embedding.
        documents: Texts of at least `length` tokens, as from `kit.documents`. They are cut into
            pieces of that length.
        length: The length to fit for, which must pass the trained length.
        validation: Other such texts, on which the best step is chosen. By default the last piece
            of `documents` is held out.
        steps: How many steps of Adam to take.
        tokens_per_step: How many tokens a step reads, from all over one piece.
        learning_rate: The first step's rate, for the logs of the factors. It falls to zero.
        seed: Chooses the pieces and their tokens.

    Example:
        >>> length = 2 * model.config.max_position_embeddings
        >>> texts = kit.documents(kit.sample_text(), tokenizer, length=length)
        >>> fit = kit.fit_rope(model, texts, length=length, steps=3)
        >>> patch = kit.scale_rope(model, **fit.options)
    """
    check_differentiable(model)
    own = checkpoint_rope(model)
    length = check_integer("length", length, low=own.trained_length + 1, high=2**24)
    steps = check_integer("steps", steps, high=100_000)
    tokens = min(check_integer("tokens_per_step", tokens_per_step, low=8), length)
    rate = check_number("learning_rate", learning_rate, above=0, high=10)
    generator = torch.Generator().manual_seed(check_integer("seed", seed, low=0, high=2**63))

    texts = _pieces("documents", model, documents, length)
    held_out = validation is not None or len(texts) > 1
    if validation is not None:
        validation_texts = _pieces("validation", model, validation, length)
    elif held_out:
        validation_texts = [texts.pop()]
    else:
        validation_texts = texts

    descent = _Descent(scaled_rope(own, "yarn", length=length), rate, steps)
    order = torch.randperm(len(texts), generator=generator)
    steps_to_validate = {math.ceil(steps * n / VALIDATIONS) for n in range(1, VALIDATIONS + 1)}
    interrupted = False
    patches = [suspended(model, USE_KERNELS), rope_patch(model, **_as_options(descent.ropes[0]))]
    with as_loaded(model), entered(*patches), progress(total=steps, desc="fit", unit="step") as bar:
        restore = snapshot(model)
        try:
            descent.validate(model, 0, validation_texts)
            for step in range(1, steps + 1):
                sample = Sample.draw(length, tokens, own.trained_length, generator)
                descent.take_step(model, step, texts[order[step % len(texts)]], sample)
                if step in steps_to_validate:
                    descent.validate(model, step, validation_texts)
                best = min(descent.validation_losses.values())
                bar.set_postfix_str(f"best validation loss {best:.3f}", refresh=False)
                bar.update()
        except KeyboardInterrupt:
            if not descent.validation_losses:
                raise
            restore()
            interrupted = True
    return descent.result(held_out, interrupted)


class _Descent:
    """Adam on the logs of YaRN's factors, with each step's scaling and losses.

    Each vector has an entry for each pair, and then one for the attention factor.
    """

    def __init__(self, yarn: RopeSpec, rate: float, steps: int) -> None:
        pairs = yarn.table()
        factors = [*pairs["stretch"], yarn.attention_factor]
        pair_paces = (FULL_PACE_TURNS / pairs["trained_turns"]).clip(upper=1)

        self._yarn = yarn
        self._unscaled = torch.tensor(yarn.unscaled().frequencies(), dtype=torch.float32)
        self._start = torch.tensor(factors).log()
        self._paces = torch.tensor([*pair_paces, ATTENTION_PACE])
        self._change = torch.zeros_like(self._start)
        self._optimizer = torch.optim.Adam([self._change], lr=rate)
        self._schedule = torch.optim.lr_scheduler.LinearLR(
            self._optimizer, start_factor=1, end_factor=0, total_iters=steps
        )

        self.ropes = {0: _with_factors(yarn, factors)}
        self.training_losses = {0: math.nan}
        self.validation_losses: dict[int, float] = {}

    def take_step(self, model: nn.Module, step: int, text: Tensor, sample: Sample) -> None:
        loss, gradient = loss_and_gradient(model, text, sample, self._unscaled, self._logs())
        self._change.grad = self._paces * gradient
        norm = torch.nn.utils.clip_grad_norm_(self._change, LARGEST_GRADIENT)
        if norm.isfinite():
            self._optimizer.step()
            self._schedule.step()
        self.ropes[step] = _with_factors(self._yarn, self._logs().exp().tolist())
        self.training_losses[step] = loss

    def validate(self, model: nn.Module, step: int, texts: list[Tensor]) -> None:
        self.validation_losses[step] = _validation_loss(model, self.ropes[step], texts)

    def result(self, held_out: bool, interrupted: bool) -> RopeFit:
        skipped_every_step = not interrupted and self._schedule.last_epoch == 0
        if skipped_every_step or not math.isfinite(self.validation_losses[0]):
            raise KitError(
                "The loss or its gradient is not finite, so nothing could be fitted. "
                "Load the model in float32."
            )
        losses = {"training_loss": self.training_losses, "validation_loss": self.validation_losses}
        history = pd.DataFrame(losses).rename_axis("step")
        best = int(history["validation_loss"].idxmin())
        return RopeFit(self.ropes[best], self._yarn, history, best, held_out, interrupted)

    def _logs(self) -> Tensor:
        return self._start + self._paces * self._change


def _pieces(name: str, model: nn.Module, texts: TokenIds, length: int) -> list[Tensor]:
    """Every whole piece of `length` tokens in `texts`."""
    given = as_documents(model, texts)
    longest = max(map(len, given))
    if longest < length:
        raise KitError(
            f"{name} needs a text of {length:,} tokens, and its longest has {longest:,}."
        )
    too_short = sum(len(ids) < length for ids in given)
    if too_short:
        warn_user(
            f"Left out {too_short:,} of the {len(given):,} texts in {name}, which are shorter "
            f"than {length:,} tokens."
        )
    pieces = []
    for ids in given:
        pieces += whole_pieces(ids, length, len(opening_of(model, ids)))
    return pieces


def _with_factors(yarn: RopeSpec, factors: list[float]) -> RopeSpec:
    """Texts within the trained length keep their unscaled frequencies."""
    *pair_factors, attention_factor = factors
    params: dict[str, float | tuple[float, ...]] = {
        "short_factor": (1.0,) * yarn.pairs,
        "long_factor": tuple(pair_factors),
        "attention_factor": attention_factor,
    }
    return replace(yarn, kind="longrope", params=params)


def _as_options(rope: RopeSpec) -> RopeOptions:
    options: RopeOptions = {"kind": "longrope", "factor": rope.factor}
    for name, value in rope.params.items():
        options[name] = list(value) if isinstance(value, tuple) else value
    return options


def _validation_loss(model: nn.Module, rope: RopeSpec, texts: list[Tensor]) -> float:
    """The loss past the trained length under the very scaling that would be returned."""
    trained = rope.trained_length
    stride = math.ceil((len(texts[0]) - trained) / VALIDATED_TOKENS)
    losses = []
    with rope_patch(model, **_as_options(rope)), torch.no_grad():
        for ids in texts:
            hidden, head = hidden_and_head(model, {"input_ids": ids[None]})
            before_targets = hidden[0, trained - 1 : -1 : stride]
            losses.append(token_losses(head, before_targets, ids[trained::stride]))
    return torch.cat(losses).mean().item()
