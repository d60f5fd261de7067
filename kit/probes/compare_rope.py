"""`compare_rope`: ways to read past the trained length, against a model that sees only recent text.

A method is a scaling, a remapping, a fit or a user's patch. The other probes that take methods read them here too.
"""

import inspect
import math
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
import torch
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence
from transformers import PreTrainedTokenizerBase

from kit.display import Tabulated, progress
from kit.errors import KitError, check_choice, check_integer
from kit.model.changes import all_or_nothing, entered
from kit.model.lm_head import token_losses
from kit.model.parts import find_decoder
from kit.model.rope import BY_LENGTH, rope_kinds
from kit.model.tokens import TokenIds, as_documents, opening_of
from kit.patches.patch import Patch, active_patches, suspended
from kit.patches.remap_positions import REMAP_POSITIONS, remap_patch
from kit.patches.scale_rope import SCALE_ROPE, checkpoint_rope, rope_patch
from kit.probes.loss import hidden_and_head, loss_by_position
from kit.rope.remapping import REMAPPINGS, describe_remapping
from kit.rope.spec import KINDS, describe_scaling
from kit.views import plots
from kit.views.plots import RECENT

# Perplexities closer than this are a tie. The baseline's windows alone, which are not always full, can cost that much.
MARGIN = 1.02
# The keywords of `scale_rope` or `remap_positions` with a "kind", or a function from a model to a patch.
Method = dict[str, Any] | Callable[[Any], Patch]
EXAMPLE = 'lambda model: kit.remap_positions(model, "rerope", window=512)'


@dataclass(frozen=True, repr=False)
class RopeComparison(Tabulated):
    """`losses` has a tensor [documents, T - 1] for each row of `table`, NaN past a document's end.

    `short_ppl` is the perplexity of the first `trained_length` tokens, run alone, and `short_cost` is its ratio
    to that of the model as loaded. `long_ppl` is the perplexity of all later tokens, and `vs_recent` is its ratio
    to that of the baseline, which sees only recent text. Only a ratio below 1 shows that distant text helps.
    With several documents, `vs_recent_low` and `vs_recent_high` are a 95% interval for that ratio.
    """

    table: pd.DataFrame
    losses: Mapping[str, Tensor]
    trained_length: int

    @property
    def conclusion(self) -> str:
        """It calls a difference only where the interval excludes 1, and the ratio is more than 2% from 1."""
        rows = self.table.drop(RECENT).sort_values("vs_recent")
        only_as_loaded = len(rows) == 1
        rows = rows if only_as_loaded else rows.drop(self.table.index[0])
        ratio = rows["vs_recent"]
        low, high = (rows.get(f"vs_recent_{end}", ratio) for end in ("low", "high"))
        better, worse = (ratio * MARGIN < 1) & (high < 1), (ratio > MARGIN) & (low > 1)
        label = better.idxmax() if better.any() else (~worse).idxmax()
        if "vs_recent_low" in rows:
            evidence = f"The 95% interval of the ratio is {low[label]:.3g} to {high[label]:.3g}."
        else:
            evidence = "This is from one long document. Pass several to get an interval."

        times = f"{ratio[label]:.2f} times the perplexity of reading recent text alone"
        if better[label]:
            finding = (
                f"{label} uses distant text: its perplexity is {1 - ratio[label]:.0%} below that on recent text alone."
            )
        elif worse[label]:
            finding = f"None of these works without training: the best, {label}, has {times}."
            finding = f"As loaded, the model has {times}." if only_as_loaded else finding
        elif low[label] * MARGIN >= 1 and high[label] <= MARGIN:
            finding = (
                f"{label} holds up, but its perplexity gains nothing from distant text: it ties with recent text alone."
            )
        else:
            finding = f"These documents show no clear difference between {label} and recent text alone."
        return f"{finding} {evidence}"

    def plot(self, *, ax: Axes | None = None) -> Figure:
        return plot_losses(self.losses, self.trained_length, ax=ax)

    def _caption(self) -> str:
        return self.conclusion


@dataclass(frozen=True)
class Losses:
    """[documents, T - 1], NaN past a document's end. `short` starts with the first trained length, run alone."""

    whole: Tensor
    short: Tensor


@all_or_nothing
def compare_rope(
    model: nn.Module, input_ids: TokenIds, scalings: object, *, tokenizer: PreTrainedTokenizerBase | None = None
) -> RopeComparison:
    """Compare ways of reading past the trained length with the unchanged model, and with reading only recent text.

    The model is left as it was.
    `input_ids` is one or more documents: the result of `kit.documents`, a tensor, or a tokenizer's output.
    `scalings` is a list, or a dict that labels its entries. An entry is a kind of scaling or remapping, a dict of
    keywords for `scale_rope` or `remap_positions`, a fit, or a function that takes the model and returns a patch.
    A scaling with no factor reaches the longest document. `tokenizer` is needed only if texts open with special
    tokens other than the config's BOS, as GLM's do.
    """
    own, documents = checkpoint_rope(model), as_documents(model, input_ids)
    trained, longest = own.trained_length, max(map(len, documents))
    if longest <= trained:
        raise KitError(f"The longest document has {longest:,} tokens. It must pass the trained length, {trained:,}.")
    if min(map(len, documents)) < 2:
        raise KitError("One of the documents is a single token, which has no loss. Leave it out.")
    openings = [opening_of(model, ids, tokenizer) for ids in documents]
    named, loaded = named_methods(scalings, longest), "unscaled" if own.kind == "default" else f"own: {own.label}"
    if taken := named.keys() & {loaded, RECENT}:
        raise KitError(f"Every comparison has a row called {taken.pop()!r}. Give your scaling another label.")

    measured = {}
    with as_loaded(model), progress(total=len(named) + 2, unit="method") as bar:
        patches = {label: patches_for(model, method) for label, method in named.items()}
        for label in (loaded, *named):
            with entered(*patches.get(label, [])):
                measured[label] = measure(model, documents, trained, may_follow_length=callable(named.get(label)))
            bar.update()
        measured[RECENT] = measure_recent_text(model, documents, openings, trained, measured[loaded])
    return RopeComparison(summary(measured, trained), {label: one.whole for label, one in measured.items()}, trained)


def plot_losses(losses: Mapping[str, Tensor], trained_length: int, *, ax: Axes | None = None) -> Figure:
    """Plot loss against position, with one curve for each entry in a dict of `loss_by_position` results."""
    if not (isinstance(losses, Mapping) and losses and all(isinstance(one, Tensor) for one in losses.values())):
        raise KitError('losses must be a dict such as {"yarn": kit.loss_by_position(model, input_ids)}.')
    frames = {str(label): by_position(torch.atleast_2d(one).cpu()) for label, one in losses.items()}
    return plots.plot_losses(frames, check_integer("trained_length", trained_length), baseline=RECENT, ax=ax)


def measure(
    model: nn.Module, documents: Sequence[Tensor], trained_length: int, *, may_follow_length: bool = False
) -> Losses:
    """One document at a time, since dynamic scaling and longrope depend on the length of the text."""
    whole = _stack([loss_by_position(model, ids)[0] for ids in documents])
    if may_follow_length or rope_kinds(model).intersection(BY_LENGTH):
        return Losses(whole, _stack([loss_by_position(model, ids[:trained_length])[0] for ids in documents]))
    return Losses(whole, whole)


@torch.no_grad()
def measure_recent_text(
    model: nn.Module, documents: Sequence[Tensor], openings: Sequence[Tensor], window: int, loaded: Losses
) -> Losses:
    """Score each document in overlapping windows, each token after at least three quarters of a window.

    Every window starts with its document's special tokens, `openings`. `loaded` already has the first window.
    """
    rows = []
    for ids, opening, known in zip(documents, openings, loaded.short, strict=True):
        losses, step = [known[: min(window, len(ids)) - 1]], max(window // 4, 1)
        for start in progress(range(window, len(ids), step), desc=RECENT, unit="window"):
            stop = min(start + step, len(ids))
            recent = torch.cat([opening, ids[stop - window + len(opening) : stop]])
            hidden, head = hidden_and_head(model, {"input_ids": recent[None]})
            losses.append(token_losses(head, hidden[0, start - stop - 1 : -1], ids[start:stop]).cpu())
        rows.append(torch.cat(losses))
    return Losses(_stack(rows), loaded.short)


def summary(measured: Mapping[str, Losses], trained: int) -> pd.DataFrame:
    """The table of a `RopeComparison`. `measured` starts with the model as loaded."""

    def perplexities(positions: slice, part: str = "whole") -> pd.Series:
        means = {label: getattr(one, part)[:, positions].nanmean() for label, one in measured.items()}
        return pd.Series({label: mean.exp().item() for label, mean in means.items()})

    late = slice(trained - 1, None)
    within, beyond = perplexities(slice(trained - 1), "short"), perplexities(late)
    columns = {"short_ppl": within, "short_cost": within / within.iloc[0]}
    columns |= {"long_ppl": beyond, "vs_recent": beyond / beyond.get(RECENT, math.nan)}
    unknown = torch.full_like(next(iter(measured.values())).whole, torch.nan)
    baseline = measured[RECENT].whole if RECENT in measured else unknown
    if (counted := baseline[:, late].isfinite().any(dim=1)).sum() > 1:
        errors = {label: _margin_of_error((one.whole - baseline)[counted, late]) for label, one in measured.items()}
        columns["vs_recent_low"] = columns["vs_recent"] / np.exp(pd.Series(errors))
        columns["vs_recent_high"] = columns["vs_recent"] * np.exp(pd.Series(errors))
    longest = baseline.shape[1] + 1
    step = trained * math.ceil(longest / trained / 8)
    for start in range(0, longest, step):
        stop = min(start + step, longest)
        columns[f"ppl {start}-{stop}"] = perplexities(slice(max(start - 1, 0), stop - 1))
    return pd.DataFrame(columns).rename_axis("scaling")


def by_position(losses: Tensor) -> pd.DataFrame:
    return pd.DataFrame(losses.T.numpy(), index=range(1, losses.shape[1] + 1))


def _stack(rows: Sequence[Tensor]) -> Tensor:
    """NaN marks the end of a document, so a loss that is NaN becomes infinite. It must not drop out of a mean."""
    rows = [row.cpu().nan_to_num(torch.inf, torch.inf) for row in rows]
    return pad_sequence(rows, batch_first=True, padding_value=torch.nan)


def _margin_of_error(differences: Tensor) -> float:
    """Half the width of a 95% interval for the mean of `differences` [documents, T], which are NaN past an end.

    Tokens of one document are not independent, so the sample is the documents, each weighted by its tokens.
    """
    sums, counts, documents = differences.nansum(dim=1), (~differences.isnan()).sum(dim=1), len(differences)
    if not sums.isfinite().all():
        return 0.0
    residuals = sums - counts * sums.sum() / counts.sum()
    return _student_t(documents - 1) * float(residuals.std() * math.sqrt(documents) / counts.sum())


def _student_t(degrees: int) -> float:
    """The 97.5% quantile. With t = sqrt(degrees) tan(a), the density is proportional to cos(a)^(degrees - 1)."""
    edges = np.linspace(0, math.pi / 2, 10_001)
    mass = np.cumsum(np.cos((edges[1:] + edges[:-1]) / 2) ** (degrees - 1))
    return math.sqrt(degrees) * math.tan(np.interp(0.95 * mass[-1], mass, edges[1:]))


def named_methods(methods: Any, length: int) -> dict[str, Method]:
    """`methods`, as `compare_rope` takes them, by label. One that does not say how far to reach reaches `length`."""
    is_one = (
        isinstance(methods.get("kind"), str) if isinstance(methods, Mapping) else not isinstance(methods, list | tuple)
    )
    methods = [methods] if is_one else methods
    named: dict[str, Method] = {}
    for label, entry in methods.items() if isinstance(methods, Mapping) else ((None, entry) for entry in methods):
        for name, method in _named(entry, label, length, len(named) + 1).items():
            if name in named:
                raise KitError(f"Two methods are both called {name!r}. Pass a dict, with a label for each.")
            named[name] = method
    return named


def _named(entry: object, label: object, length: int, number: int) -> Mapping[str, Method]:
    """Empty for an entry that stands for the model as loaded, which every comparison has."""
    method: Method
    match entry:
        case None | "none":
            return {}
        case Patch():
            raise KitError(f"Pass a function that makes the patch, such as {EXAMPLE}. Undo {entry.name} first.")
        case object(options=Mapping() as options):  # a fit
            name, method = "fitted", dict(options)
        case _ if callable(entry):
            name, method = getattr(entry, "__name__", "<lambda>").replace("<lambda>", f"function {number}"), entry
        case _:
            method = _as_keywords(entry, label)
            kind = check_choice("kind", method["kind"], (*KINDS, *REMAPPINGS))
            name = (describe_remapping if kind in REMAPPINGS else describe_scaling)(**method)
            if kind in REMAPPINGS or (kind not in ("default", "stretch") and "factor" not in method):
                method.setdefault("length", length)
    return {name if label is None else str(label): method}


def _as_keywords(entry: object, label: object) -> dict[str, Any]:
    match entry:
        case str(kind):
            return {"kind": kind}
        case (str(kind), Mapping() as options):
            return {"kind": kind, **options}
        case (str(kind), number):
            return {"kind": kind, "window" if kind in REMAPPINGS else "factor": number}
        case Mapping():
            options = dict(entry)
            return {"kind": options.pop("rope_type", label), **options}
    raise KitError(f"A scaling is a kind, a (kind, factor) pair or a dict of scale_rope's keywords; got {entry!r}.")


def patches_for(model: nn.Module, method: Method) -> list[Patch]:
    """The patches of `method`, checked but not left on the model. A `with` block puts them on."""
    if isinstance(method, dict):
        return [(remap_patch if method["kind"] in REMAPPINGS else rope_patch)(model, **method)]
    try:
        inspect.signature(method).bind(model)
    except TypeError as error:
        raise KitError(f"A function must take the model as its only argument, such as {EXAMPLE}.") from error
    before = active_patches(model)
    with ExitStack() as stack:
        try:
            returned = method(model)
        finally:  # it may have applied more patches than it returns
            made = [stack.enter_context(patch) for patch in active_patches(model) if patch not in before]
    for patch in returned if isinstance(returned, list | tuple) and returned else [returned]:
        if not isinstance(patch, Patch):
            raise KitError(f"A function must return its patch, as {EXAMPLE} does; got {type(patch).__name__}.")
        if patch._decoder is not find_decoder(model):
            raise KitError("A function must patch the model that it is given. This one patched another model.")
        if patch not in made:
            made.append(patch)
    return made


def as_loaded(model: nn.Module) -> ExitStack:
    """For a `with` block, inside which `model` has neither `scale_rope` nor `remap_positions`. Other patches stay."""
    return entered(suspended(model, SCALE_ROPE), suspended(model, REMAP_POSITIONS))
