"""The result of comparing methods: its table, its paired intervals, its conclusion and its file."""

import json
import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import TypedDict

import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from torch import Tensor

from kit.display.figures import new_figure
from kit.display.summaries import Tabulated
from kit.errors import KitError, check_choice
from kit.evaluation.comparison_plots import plot_far, plot_losses
from kit.evaluation.measure import RECENT
from kit.evaluation.perplexities import long_tokens, paired_ratios
from kit.evaluation.provenance import PatchFacts
from kit.writing import PathLike, replacing_file

FORMAT = "kit-comparison"
VERSION = 1
# Perplexities closer than this are a tie. The baseline's windows alone, which are not always full,
# can cost that much.
MARGIN = 1.02

JsonTable = dict[str, dict[str, float | None]]  # by row, and then by column


class DocumentFacts(TypedDict):
    tokens: int
    sha256: str


class About(TypedDict):
    """What made a comparison."""

    model: dict[str, str | list[PatchFacts] | None]
    methods: dict[str, list[PatchFacts]]
    versions: dict[str, str]
    documents: list[DocumentFacts]


@dataclass(frozen=True, repr=False)
class Comparison(Tabulated):
    """`losses` has a tensor [documents, T - 1] for each row of `table`, NaN past a document's end.

    The baseline sees only the last `trained_length` tokens. The columns of `table` are:

    - `short_ppl`, the perplexity of that many first tokens when they run alone, and `short_cost`,
      its ratio to that of the unchanged model.
    - `long_ppl`, the perplexity of all later tokens, and `vs_recent`, its ratio to the baseline's.
      With several documents that ratio has a 95% interval.
    - `far_ppl`, the perplexity of the `far_tokens` that only distant text can help with. `far`
      marks them.
    """

    table: pd.DataFrame
    losses: Mapping[str, Tensor]
    trained_length: int
    far: Tensor
    about: About
    _counted: Tensor  # bool [documents]: False for a copy of an earlier document

    def versus(self, label: str, *, tokens: str | None = None) -> pd.DataFrame:
        """Each method's perplexity as a `ratio` to that of `label`, with a 95% interval.

        The interval is paired by document. `tokens` is "long", "far" or "all". The default is
        "long" if any document is longer than the baseline.
        """
        check_choice("label", label, list(self.losses))
        kinds = self._kinds_of_token()
        if tokens is None:
            tokens = "long" if kinds["long"].any() else "all"
        check_choice("tokens", tokens, kinds)
        return paired_ratios(self.losses, label, kinds[tokens])

    @property
    def conclusion(self) -> str:
        """It calls a difference only where the interval excludes 1 and the ratio is 2% from 1."""
        if not self._kinds_of_token()["long"].any():
            return self._conclusion_on_short_documents()
        if not self.far.any():
            return self._conclusion_without_far_tokens()
        return self._conclusion_on_far_tokens()

    def plot(self, *, ax: Axes | None = None) -> Figure:
        """Loss by position and, unless `ax` is given, `plot_far` beside it."""
        if ax is None and self.far.any():
            ax, beside = new_figure(10, 4.2).subplots(1, 2, width_ratios=[5, 2])
            self.plot_far(ax=beside)
        return plot_losses(self.losses, self.trained_length, ax=ax)

    def plot_far(self, *, ax: Axes | None = None) -> Figure:
        """The perplexity of far tokens, with each method's interval against the baseline."""
        if not self.far.any():
            raise KitError(
                "These documents have no far token. Pass longer ones, or a smaller recent=."
            )
        perplexities = self.versus(RECENT, tokens="far") * self.table["far_ppl"][RECENT]
        return plot_far(perplexities, int(self.far.sum()), ax=ax)

    def save(self, path: PathLike) -> None:
        """Write JSON with the table, each document's figures, and what made the comparison."""
        kinds = self._kinds_of_token()
        documents = []
        for row, facts in enumerate(self.about["documents"]):
            far_tokens = int(self.far[row].sum())
            methods = _as_json(self._table_of_document(row, kinds))
            documents.append({**facts, "far_tokens": far_tokens, "methods": methods})
        content = {
            "format": FORMAT,
            "version": VERSION,
            **self.about,
            "documents": documents,
            "recent": self.trained_length,
            "conclusion": self.conclusion,
            "table": _as_json(self.table),
        }
        with replacing_file(path) as staged:
            staged.write_text(json.dumps(content, indent=2, default=str), "utf-8")

    def _caption(self) -> str:
        return self.conclusion

    def _kinds_of_token(self) -> dict[str, Tensor]:
        """Each is bool [documents, T - 1]."""
        baseline = self.losses[RECENT]
        real = ~baseline.isnan() & self._counted[:, None]
        long = real & long_tokens(baseline, self.trained_length)
        return {"all": real, "long": long, "far": self.far}

    def _table_of_document(self, row: int, kinds: Mapping[str, Tensor]) -> pd.DataFrame:
        columns = {}
        for kind, tokens in kinds.items():
            columns[f"{kind}_ppl"] = {
                label: losses[row, tokens[row]].mean().exp().item()
                for label, losses in self.losses.items()
            }
        return pd.DataFrame(columns)

    def _conclusion_on_short_documents(self) -> str:
        unchanged = self.table.index[0]
        ratios = self._contenders(unchanged, "all")
        best = _best(ratios)
        return (
            f"No document is longer than the baseline. On all tokens {best} has the best "
            f"perplexity, {_finding(ratios, best, unchanged)}."
        )

    def _conclusion_without_far_tokens(self) -> str:
        ratios = self._contenders(RECENT, "long")
        best = _best(ratios)
        return (
            f"There is no far token. On all later tokens the best is {best}, with a perplexity "
            f"{_finding(ratios, best, RECENT)}."
        )

    def _conclusion_on_far_tokens(self) -> str:
        far = self._contenders(RECENT, "far")
        long = self._contenders(RECENT, "long")
        best = _best(far)
        verdict = f"The best on far tokens is {best}"
        if _is_better(far)[best]:
            verdict = f"{best} uses distant text"
        row = self.table.loc[best]
        return (
            f"{verdict}: on {int(self.far.sum()):,} far tokens its perplexity is "
            f"{row['far_ppl']:.3g}, {_finding(far, best, RECENT)}. On all later tokens it is "
            f"{row['long_ppl']:.3g}, {_finding(long, best, RECENT)}."
        )

    def _contenders(self, other: str, tokens: str) -> pd.DataFrame:
        """The ratios of the user's methods, lowest first, or of the unchanged model if none."""
        ratios = self.versus(other, tokens=tokens).drop(RECENT)
        if len(ratios) > 1:
            ratios = ratios.drop(self.table.index[0])
        return ratios.sort_values("ratio")


def _as_json(table: pd.DataFrame) -> JsonTable:
    """JSON has no NaN or infinity, so those become null."""
    return json.loads(table.to_json(orient="index", double_precision=15))


def _is_better(ratios: pd.DataFrame) -> pd.Series:
    return (ratios["ratio"] * MARGIN < 1) & (ratios["high"] < 1)


def _best(contenders: pd.DataFrame) -> str:
    """The first whose ratio is clearly below 1, or else the first."""
    return _is_better(contenders).idxmax()


def _finding(ratios: pd.DataFrame, label: str, other: str) -> str:
    ratio, low, high = ratios.loc[label]
    if math.isnan(low):
        return f"{ratio:.2f} times that of {other}, but one document cannot show a difference"
    if _is_better(ratios)[label]:
        verdict = "better"
    elif ratio > MARGIN and low > 1:
        verdict = "worse"
    elif low * MARGIN >= 1 and high <= MARGIN:
        verdict = "a tie"
    else:
        verdict = "no clear difference"
    return f"{ratio:.2f} times that of {other} (95% interval {low:.2f} to {high:.2f}: {verdict})"
