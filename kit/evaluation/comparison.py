"""The result of comparing methods: its table, its paired intervals, its conclusion and its file."""

import json
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
import torch
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from torch import Tensor

from kit.attention.call import ALL
from kit.display.figures import new_figure
from kit.display.summaries import Tabulated
from kit.errors import KitError, check_choice, check_integer
from kit.evaluation.comparison_plots import RECENT, draw_losses, plot_far
from kit.writing import PathLike, replacing_file

FORMAT, VERSION = "kit-comparison", 1
# Perplexities closer than this are a tie. The baseline's windows alone, which are not always full, can cost that much.
MARGIN = 1.02


@dataclass(frozen=True)
class Losses:
    """[documents, T - 1], NaN past a document's end. `short` starts with the first trained length, run alone."""

    whole: Tensor
    short: Tensor


@dataclass(frozen=True, repr=False)
class RopeComparison(Tabulated):
    """`losses` has a tensor [documents, T - 1] for each row of `table`, NaN past a document's end.

    The baseline sees only the last `trained_length` tokens. `short_ppl` is the perplexity of that many first tokens,
    run alone, and `short_cost` is its ratio to that of the unchanged model. `long_ppl` is the perplexity of all later
    tokens, and `vs_recent` is its ratio to the baseline's, with a 95% interval if there are several documents.
    `far_ppl` is the perplexity of the `far_tokens` that only distant text can help with, which `far` marks.
    """

    table: pd.DataFrame
    losses: Mapping[str, Tensor]
    trained_length: int
    far: Tensor
    about: Mapping[str, Any]  # the model, the methods and the documents
    _counted: Tensor  # bool [documents]: False for a copy of an earlier document

    def versus(self, label: str, *, tokens: str | None = None) -> pd.DataFrame:
        """Each method's perplexity as a `ratio` to that of `label`, with a 95% interval paired by document.

        `tokens` is "long", "far" or "all". The default is "long" if any document is longer than the baseline.
        """
        label, kinds = check_choice("label", label, list(self.losses)), self._kinds_of_token()
        tokens = ("long" if kinds["long"].any() else "all") if tokens is None else tokens
        return paired_ratios(self.losses, label, kinds[check_choice("tokens", tokens, kinds)])

    @property
    def conclusion(self) -> str:
        """It calls a difference only where the interval excludes 1, and the ratio is more than 2% from 1."""
        first = self.table.index[0]
        if not self._kinds_of_token()["long"].any():
            overall = _contenders(self.versus(first), first)
            found = _finding(overall, label := _best(overall), first)
            return f"No document is longer than the baseline. On all tokens {label} has the best perplexity, {found}."
        long, far = (
            _contenders(self.versus(RECENT, tokens=kind), first) for kind in ("long", "far")
        )
        if not (count := int(self.far.sum())):
            found = _finding(long, label := _best(long), RECENT)
            return f"There is no far token. On all later tokens the best is {label}, with a perplexity {found}."
        label = _best(far)
        verdict = f"The best on far tokens is {label}"
        if _is_better(far)[label]:
            verdict = f"{label} uses distant text"
        return (
            f"{verdict}: on {count:,} far tokens its perplexity is {self.table['far_ppl'][label]:.3g}, "
            f"{_finding(far, label, RECENT)}. On all later tokens it is {self.table['long_ppl'][label]:.3g}, "
            f"{_finding(long, label, RECENT)}."
        )

    def plot(self, *, ax: Axes | None = None) -> Figure:
        """Loss by position and, unless `ax` is given, `plot_far` beside it."""
        if ax is None and self.far.any():
            ax, far = new_figure(10, 4.2).subplots(1, 2, width_ratios=[5, 2])
            self.plot_far(ax=far)
        return plot_losses(self.losses, self.trained_length, ax=ax)

    def plot_far(self, *, ax: Axes | None = None) -> Figure:
        """The perplexity of far tokens, with each method's interval against the baseline."""
        if not self.far.any():
            raise KitError(
                "These documents have no far token. Pass longer ones, or a smaller recent=."
            )
        return plot_far(
            self.versus(RECENT, tokens="far") * self.table["far_ppl"][RECENT],
            int(self.far.sum()),
            ax=ax,
        )

    def save(self, path: PathLike) -> None:
        """Write JSON with the table, each document's figures, the model, the methods' options and the versions."""
        documents = []
        for row, facts in enumerate(self.about["documents"]):
            kinds = {name: mask[row] for name, mask in self._kinds_of_token().items()}
            losses = {
                f"{name}_ppl": {
                    label: x[row, mask].mean().exp().item() for label, x in self.losses.items()
                }
                for name, mask in kinds.items()
            }
            documents.append(
                facts
                | {"far_tokens": int(kinds["far"].sum()), "methods": _as_json(pd.DataFrame(losses))}
            )
        content = {
            "format": FORMAT,
            "version": VERSION,
            **self.about,
            "recent": self.trained_length,
        }
        content |= {
            "conclusion": self.conclusion,
            "table": _as_json(self.table),
            "documents": documents,
        }
        with replacing_file(path) as staged:
            staged.write_text(json.dumps(content, indent=2, default=str), "utf-8")

    def _kinds_of_token(self) -> dict[str, Tensor]:
        real = ~self.losses[RECENT].isnan() & self._counted[:, None]
        return {
            "all": real,
            "long": real & (torch.arange(real.shape[1]) >= self.trained_length - 1),
            "far": self.far,
        }

    def _caption(self) -> str:
        return self.conclusion


def _as_json(table: pd.DataFrame) -> object:
    """JSON has no NaN or infinity, so those become null."""
    return json.loads(table.to_json(orient="index", double_precision=15))


def _contenders(ratios: pd.DataFrame, unchanged: str) -> pd.DataFrame:
    """The rows of the user's methods, or that of the unchanged model if there are none."""
    return ratios.drop([RECENT, unchanged] if len(ratios) > 2 else RECENT).sort_values("ratio")


def _is_better(ratios: pd.DataFrame) -> pd.Series:
    return (ratios["ratio"] * MARGIN < 1) & (ratios["high"] < 1)


def _best(ratios: pd.DataFrame) -> str:
    """The lowest ratio that is clearly below 1, or else the lowest."""
    return _is_better(ratios).idxmax()


def _finding(ratios: pd.DataFrame, label: str, other: str) -> str:
    ratio, low, high = ratios.loc[label]
    if math.isnan(low):
        return f"{ratio:.2f} times that of {other}, but one document cannot show a difference"
    verdict = "no clear difference"
    if _is_better(ratios)[label] or (ratio > MARGIN and low > 1):
        verdict = "better" if ratio < 1 else "worse"
    elif low * MARGIN >= 1 and high <= MARGIN:
        verdict = "a tie"
    return f"{ratio:.2f} times that of {other} (95% interval {low:.2f} to {high:.2f}: {verdict})"


def far_tokens(documents: Sequence[Tensor], recent: int) -> Tensor:
    """Bool [documents, T - 1], aligned with losses. After the associative-recall slice of Arora et al. (2023).

    A far token ends three tokens whose latest earlier occurrence ended `recent` or more tokens before it.
    """
    far = torch.zeros(len(documents), max(map(len, documents)), dtype=torch.bool)
    for row, ids in enumerate(document.tolist() for document in documents):
        latest: dict[tuple[int, ...], int] = {}
        for end, triple in enumerate(zip(ids, ids[1:], ids[2:], strict=False), start=2):
            if end - latest.get(triple, end) >= recent:
                far[row, end] = True
            latest[triple] = end
    return far[:, 1:]


def paired_ratios(losses: Mapping[str, Tensor], label: str, counted: Tensor) -> pd.DataFrame:
    """The table of `RopeComparison.versus`, on the tokens that `counted` [documents, T - 1] marks."""
    rows = {}
    for name, one in losses.items():
        differences = (one - losses[label]).double().where(counted, torch.nan)[counted.any(dim=1)]
        margin = _margin_of_error(differences) if len(differences) > 1 else math.nan
        rows[name] = (differences.nanmean() + torch.tensor([0, -margin, margin])).exp().tolist()
    return pd.DataFrame.from_dict(rows, "index", columns=["ratio", "low", "high"]).rename_axis(
        "scaling"
    )


def summary(
    measured: Mapping[str, Losses], recent: int, far: Tensor, counted: Tensor
) -> pd.DataFrame:
    """The table of a `RopeComparison`, on the documents that are `counted`. The unchanged model comes first."""
    measured = {
        label: Losses(one.whole[counted], one.short[counted]) for label, one in measured.items()
    }
    far = far[counted]

    def perplexities(*tokens: slice | Tensor, part: str = "whole") -> pd.Series:
        return pd.Series(
            {
                label: getattr(one, part)[tokens].nanmean().exp().item()
                for label, one in measured.items()
            }
        )

    within, beyond = (
        perplexities(ALL, slice(recent - 1), part="short"),
        perplexities(ALL, slice(recent - 1, None)),
    )
    columns = {"short_ppl": within, "short_cost": within / within.iloc[0]}
    columns |= {"long_ppl": beyond, "vs_recent": beyond / beyond.get(RECENT, math.nan)}
    wholes = {label: one.whole for label, one in measured.items()}
    late = ~next(iter(wholes.values())).isnan() & (torch.arange(far.shape[1]) >= recent - 1)
    if RECENT in measured and late.any(dim=1).sum() > 1:
        ratios = paired_ratios(wholes, RECENT, late)
        columns |= {"vs_recent_low": ratios["low"], "vs_recent_high": ratios["high"]}
    columns |= {"far_ppl": perplexities(far), "far_tokens": int(far.sum())}
    longest = far.shape[1] + 1
    step = recent * math.ceil(longest / recent / 8)
    for start in range(0, longest, step):
        stop = min(start + step, longest)
        columns[f"ppl {start}-{stop}"] = perplexities(ALL, slice(max(start - 1, 0), stop - 1))
    return pd.DataFrame(columns).rename_axis("scaling")


def plot_losses(
    losses: Mapping[str, Tensor], trained_length: int, *, ax: Axes | None = None
) -> Figure:
    """Plot loss against position, with one curve for each entry in a dict of `loss_by_position` results."""
    if not (
        isinstance(losses, Mapping)
        and losses
        and all(isinstance(one, Tensor) for one in losses.values())
    ):
        raise KitError(
            'losses must be a dict such as {"yarn": kit.loss_by_position(model, input_ids)}.'
        )
    frames = {str(label): by_position(torch.atleast_2d(one).cpu()) for label, one in losses.items()}
    return draw_losses(
        frames, check_integer("trained_length", trained_length), baseline=RECENT, ax=ax
    )


def by_position(losses: Tensor) -> pd.DataFrame:
    return pd.DataFrame(losses.T.numpy(), index=range(1, losses.shape[1] + 1))


def _margin_of_error(differences: Tensor) -> float:
    """Half the width of a 95% interval for the mean of `differences` [documents, T], which are NaN past an end.

    Tokens of one document are not independent, so the sample is the documents, each weighted by its tokens.
    """
    sums, counts, documents = (
        differences.nansum(dim=1),
        (~differences.isnan()).sum(dim=1),
        len(differences),
    )
    if not sums.isfinite().all():
        return 0.0
    residuals = sums - counts * sums.sum() / counts.sum()
    return _student_t(documents - 1) * float(residuals.std() * math.sqrt(documents) / counts.sum())


def _student_t(degrees: int) -> float:
    """The 97.5% quantile. With t = sqrt(degrees) tan(a), the density is proportional to cos(a)^(degrees - 1)."""
    edges = np.linspace(0, math.pi / 2, 10_001)
    mass = np.cumsum(np.cos((edges[1:] + edges[:-1]) / 2) ** (degrees - 1))
    return math.sqrt(degrees) * math.tan(np.interp(0.95 * mass[-1], mass, edges[1:]))
