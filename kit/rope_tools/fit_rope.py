"""`fit_rope`: a factor for each RoPE dimension pair, found by gradient descent with the weights frozen.

LongRoPE (Ding et al., 2024) searches for the same factors by evolution.

Each step estimates the gradient from a sample of a long text's tokens. They keep their true positions, as in PoSE
(Zhu et al., 2024), so a short pass sees every distance.
"""

import copy
import inspect
import math
from contextlib import AbstractContextManager
from dataclasses import dataclass, replace
from typing import Any

import pandas as pd
import torch
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from torch import Tensor, nn
from torch.nn.functional import pad

from kit.attention.call import AttentionCall, Stage
from kit.display.figures import colour, figure_and_axes, finish, new_figure
from kit.display.progress import progress
from kit.display.summaries import Tabulated
from kit.errors import KitError, check_integer, check_number, warn_user
from kit.evaluation.methods import as_loaded
from kit.model.changes import all_or_nothing, entered, evaluating, snapshot
from kit.model.layers import attention_layers
from kit.model.lm_head import logits_head, token_losses
from kit.model.parts import check_differentiable, final_states, input_device
from kit.model.rope import find_rope
from kit.model.run_once import hidden_and_head
from kit.model.tokens import TokenIds, as_documents, opening_of, whole_pieces
from kit.patches.patch import Patch, suspended
from kit.patches.scale_rope import checkpoint_rope, rope_patch
from kit.rope.plots import plot_stretch
from kit.rope.spec import RopeSpec, scaled_rope

VALIDATIONS = 3  # after that of the start. Each is a pass over the whole length.
VALIDATED_TOKENS = (
    1024  # in each text, spread over its length, since the LM head can cost as much as the layers
)
FULL_PACE_TURNS = (
    8  # A pair that rotated more often in training gets a smaller share of the learning rate.
)
ATTENTION_PACE = 0.1  # the attention factor's share
SHORT_RUNS = 16


@dataclass(frozen=True, repr=False)
class RopeFit(Tabulated):
    """`kit.scale_rope(model, **fit.options)` applies the factors of `best_step`.

    `history` has a row for each step, with losses in nats. Step 0 is YaRN, where the fit starts. `held_out` is
    False if there was so little text that the fit was validated on the text that it learned from.
    """

    rope: RopeSpec
    yarn: RopeSpec
    history: pd.DataFrame
    best_step: int
    held_out: bool
    interrupted: bool

    @property
    def options(self) -> dict[str, Any]:
        return _as_options(self.rope)

    @property
    def table(self) -> pd.DataFrame:
        """The factor of each RoPE dimension pair, beside YaRN's."""
        return pd.DataFrame(
            {"yarn": self.yarn.table()["stretch"], "fitted": self.rope.table()["stretch"]}
        )

    def plot(self, *, ax: Any = None) -> Figure:
        """The two figures below, side by side. `ax` is two axes."""
        first, second = new_figure(10, 3.6).subplots(1, 2) if ax is None else ax
        self.plot_factors(ax=first)
        return self.plot_history(ax=second)

    def plot_factors(self, *, ax: Axes | None = None) -> Figure:
        return plot_stretch({"yarn": self.yarn.table(), "fitted": self.rope.table()}, ax=ax)

    def plot_history(self, *, ax: Axes | None = None) -> Figure:
        return plot_fit_history(self.history, self.best_step, ax=ax)

    def _caption(self) -> str:
        start, best = (
            math.exp(self.history["validation_loss"][step]) for step in (0, self.best_step)
        )
        text = "the validation text" if self.held_out else "the text that it was fitted on"
        result = (
            f"Step {self.best_step} was best: a perplexity of {best:.3g} on {text}, where YaRN has {start:.3g}."
            if self.best_step
            else "No step was found to be better than YaRN, so these are YaRN's factors."
        )
        note = f"Interrupted after step {self.history.index[-1]}. " if self.interrupted else ""
        return f"{note}{result} The attention factor is {self.rope.attention_factor:.3g}."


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
    """Fit a `longrope` scaling for texts of `length` tokens, starting from YaRN. The model is left as it was.

    `documents` and `validation` are texts of at least `length` tokens, as from `kit.documents`. They are cut into
    pieces of that length, and by default the last piece is held out for validation. The result has the step with
    the lowest validation loss past the trained length. An interrupt ends the fit and returns the best step so far.
    Each of the `steps` of Adam reads `tokens_per_step` tokens, which `seed` picks from all over one piece.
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
    if validation is None:
        texts, validated = texts[:-1] or texts, texts[-1:]
    else:
        validated = _pieces("validation", model, validation, length)

    yarn = scaled_rope(own, "yarn", length=length)
    factors = [*yarn.table()["stretch"], yarn.attention_factor]
    start, initial = _with_factors(yarn, factors), torch.tensor(factors).log()
    change, unscaled = (
        torch.zeros_like(initial),
        torch.tensor(own.unscaled().frequencies(), dtype=torch.float32),
    )
    # Far away, a small change of a fast pair is a whole rotation, so its gradient is noisy and it takes short steps.
    paces = torch.tensor(
        [*(FULL_PACE_TURNS / yarn.table()["trained_turns"]).clip(upper=1), ATTENTION_PACE]
    )
    optimizer = torch.optim.Adam([change], lr=rate)
    decay = torch.optim.lr_scheduler.LinearLR(optimizer, 1, 0, steps)
    validated_steps = {math.ceil(steps * (index + 1) / VALIDATIONS) for index in range(VALIDATIONS)}
    order = torch.randperm(len(texts), generator=generator)

    ropes, training, validating, interrupted = {0: start}, {0: math.nan}, {}, False
    patches = [suspended(model, "use_kernels"), rope_patch(model, **_as_options(start))]
    with as_loaded(model), entered(*patches), progress(total=steps, desc="fit", unit="step") as bar:
        restore = snapshot(model)
        try:
            validating[0] = _validation_loss(model, start, validated)
            for step in range(1, steps + 1):
                text = texts[order[step % len(texts)]]
                sample = Sample.draw(length, tokens, own.trained_length, generator)
                loss, gradient = loss_and_gradient(
                    model, text, sample, unscaled, initial + paces * change
                )
                change.grad = paces * gradient
                # One sample with a huge gradient would set Adam's direction for many steps.
                if torch.nn.utils.clip_grad_norm_(change, 2.0).isfinite():
                    optimizer.step()
                    decay.step()
                ropes[step] = _with_factors(yarn, (initial + paces * change).exp().tolist())
                training[step] = loss
                if step in validated_steps:
                    validating[step] = _validation_loss(model, ropes[step], validated)
                bar.set_postfix_str(
                    f"best validation loss {min(validating.values()):.3f}", refresh=False
                )
                bar.update()
        except KeyboardInterrupt:
            if not validating:
                raise
            restore()
            interrupted = True
    if not math.isfinite(validating[0]) or (not interrupted and decay.last_epoch == 0):
        raise KitError(
            "The loss or its gradient is not finite, so nothing could be fitted. Load the model in float32."
        )
    history = pd.DataFrame({"training_loss": training, "validation_loss": validating}).rename_axis(
        "step"
    )
    best = int(history["validation_loss"].idxmin())
    return RopeFit(ropes[best], yarn, history, best, held_out, interrupted)


def _pieces(name: str, model: nn.Module, texts: object, length: int) -> list[Tensor]:
    """Every whole piece of `length` tokens in `texts`."""
    given = as_documents(model, texts)
    if (short := sum(len(ids) < length for ids in given)) == len(given):
        raise KitError(
            f"{name} needs a text of {length:,} tokens, and its longest has {max(map(len, given)):,}."
        )
    if short:
        message = f"Left out {short:,} of the {len(given):,} texts in {name}, which are shorter than {length:,} tokens."
        warn_user(message)
    return [
        piece for ids in given for piece in whole_pieces(ids, length, len(opening_of(model, ids)))
    ]


def _with_factors(yarn: RopeSpec, factors: list[float]) -> RopeSpec:
    """`factors` ends with the attention factor. Texts within the trained length keep their unscaled frequencies."""
    params = {
        "short_factor": (1.0,) * yarn.pairs,
        "long_factor": tuple(factors[:-1]),
        "attention_factor": factors[-1],
    }
    return replace(yarn, kind="longrope", params=params)


def _as_options(rope: RopeSpec) -> dict[str, Any]:
    params = {
        name: list(value) if isinstance(value, tuple) else value
        for name, value in rope.params.items()
    }
    return {"kind": "longrope", "factor": rope.factor, **params}


def _validation_loss(model: nn.Module, rope: RopeSpec, texts: list[Tensor]) -> float:
    """The loss past the trained length of the very scaling that would be returned, reading each text whole."""
    step = math.ceil((len(texts[0]) - rope.trained_length) / VALIDATED_TOKENS)
    losses = []
    with rope_patch(model, **_as_options(rope)), torch.no_grad():
        for ids in texts:
            hidden, head = hidden_and_head(model, {"input_ids": ids[None]})
            before, targets = (
                hidden[0, rope.trained_length - 1 : -1 : step],
                ids[rope.trained_length :: step],
            )
            losses.append(token_losses(head, before, targets))
    return torch.cat(losses).mean().item()


@dataclass(frozen=True)
class Sample:
    """Some tokens of a long text: its first few, short runs from all over it, and one long run that ends the sample.

    A key in a short run stands for all the keys that were skipped around it. So as a step of attention, this weights
    those keys up for the last run's queries. Without that, a fit learns that far keys are few, and gets worse.
    """

    positions: Tensor
    scattered: Tensor  # bool: in one of the short runs
    last_run: Tensor  # bool
    stage = Stage.SCORES

    @staticmethod
    def draw(length: int, tokens: int, trained_length: int, generator: torch.Generator) -> "Sample":
        end = int(
            torch.randint(
                max(tokens, (trained_length + length + 1) // 2), length + 1, (), generator=generator
            )
        )
        index, opening, half = torch.arange(tokens), max(tokens // 64, 1), tokens // 2
        run = ((index - opening) * SHORT_RUNS // (half - opening)).clamp(0, SHORT_RUNS - 1)
        share_skipped = (run + torch.rand(SHORT_RUNS, generator=generator)[run]) / SHORT_RUNS
        share_skipped[:opening], share_skipped[half:] = 0, 1
        return Sample(
            index + (share_skipped * (end - tokens)).long(),
            (opening <= index) & (index < half),
            index >= half,
        )

    def __call__(self, module: nn.Module, call: AttentionCall) -> AttentionCall:
        """One more channel in q and k adds the log of the weight to those scores, and keeps the fused kernels."""
        skipped = int(self.positions[-1]) + 1 - len(self.positions)
        bias = math.log1p(skipped / int(self.scattered.sum())) / call.scale

        def widened(x: Tensor, channel: Tensor) -> Tensor:
            column = pad(
                channel[:, None].to(x), (0, 7, x.shape[2] - len(channel), 0)
            )  # kernels want multiples of 8
            return torch.cat([x, column.expand(*x.shape[:2], -1, -1)], dim=-1)

        return call.with_parts(
            q=widened(call.q, self.last_run), k=widened(call.k, self.scattered * bias)
        )


def loss_and_gradient(
    model: nn.Module, text: Tensor, sample: Sample, unscaled: Tensor, logs: Tensor
) -> tuple[float, Tensor]:
    """The loss on the second half of the last run, whose tokens have their near context, and its gradient.

    `logs` has the log of each pair's factor on the frequencies `unscaled`, and then that of the attention factor.
    """
    positions, logs = sample.positions.to(text.device)[None], logs.detach().requires_grad_()
    ids, scored = text[positions], positions.shape[1] // 4
    # Without a mask, transformers would take each jump in the positions for the start of another text.
    inputs = {"input_ids": ids, "attention_mask": torch.ones_like(ids), "position_ids": positions}
    steps = [(layer.attention, sample) for layer in attention_layers(model)]
    with Patch("fit_rope", model, steps=steps), evaluating(model), torch.enable_grad():
        factors = logs.exp().to(input_device(model))
        with (
            _rotating_by(model, unscaled.to(factors) / factors[:-1], factors[-1]),
            final_states(model) as states,
        ):
            model(**inputs, use_cache=False, logits_to_keep=1)
        loss = token_losses(
            logits_head(model), states[0][:, -scored - 1 : -1], ids[:, -scored:]
        ).mean()
        return loss.item(), torch.autograd.grad(loss, logs)[0]


def _rotating_by(
    model: nn.Module, frequencies: Tensor, attention_factor: Tensor
) -> AbstractContextManager[object]:
    """A hook, for a `with` block, that makes the model's cos and sin differentiable functions of the two tensors."""
    module, layer_type = find_rope(model)
    prefix, twin = f"{layer_type}_" if layer_type else "", copy.deepcopy(module)
    setattr(twin, f"{prefix}inv_freq", frequencies)
    setattr(twin, f"{prefix}attention_scaling", attention_factor)

    def tables(_: nn.Module, args: Any, given: dict[str, object], own: object) -> Any:
        if layer_type and layer_type != (args[2] if len(args) > 2 else given["layer_type"]):
            return own
        # The family's own function knows the layout of its tables. Its decorators switch gradients off.
        return inspect.unwrap(type(twin).forward)(twin, *args, **given)

    return module.register_forward_hook(tables, with_kwargs=True)


def plot_fit_history(history: pd.DataFrame, best_step: int, *, ax: Axes | None = None) -> Figure:
    """The validation loss at each step of a fit that measured it. Step 0 is YaRN."""
    _, ax = figure_and_axes(ax)
    losses = history["validation_loss"].dropna()
    ax.axhline(losses[0], color=colour(0), linestyle="--", label="yarn")
    ax.plot(losses.index, losses, marker="o", markersize=4, color=colour(1), label="fitted")
    ax.plot(
        best_step,
        losses[best_step],
        "ko",
        markersize=11,
        fillstyle="none",
        label="the step that is kept",
    )
    ax.set(xlabel="step", ylabel="validation loss (nats)")
    return finish(ax, legend_below=True, title="Loss past the trained length")
