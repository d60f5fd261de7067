"""The result of comparing methods: its table, its paired intervals, its conclusion and its file."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import TypedDict

import numpy as np
import pandas as pd
import torch
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from kit.display.figures import new_figure
from kit.display.summaries import Tabulated
from kit.errors import KitError, check_choice
from kit.evaluation.about import About, Content, saved_about, write_result
from kit.evaluation.comparison_plots import plot_far, plot_losses, plot_ranges
from kit.evaluation.measure import RECENT, Losses, stack_losses
from kit.evaluation.perplexities import (
    INDEX,
    ByDocument,
    by_document,
    long_tokens,
    paired_ratios,
    summary,
)
from kit.evaluation.store import packed, unpacked
from kit.writing import PathLike

FORMAT = "kit-comparison"
VERSION = 2  # version 1 has no losses of single tokens
# Perplexities closer than this are a tie. The baseline's windows alone, which are not always full,
# can cost that much.
MARGIN = 1.02


class DocumentFacts(TypedDict):
    tokens: int
    sha256: str


class AboutDocuments(About):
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

    `partial` says that the run was interrupted, so that only its first documents are here.
    """

    table: pd.DataFrame
    losses: Mapping[str, Tensor]
    trained_length: int
    far: Tensor
    about: AboutDocuments
    partial: bool
    _by_document: Mapping[str, ByDocument]  # for "all", "long" and "far" tokens

    def versus(self, label: str, *, tokens: str | None = None) -> pd.DataFrame:
        """Each method's perplexity as a `ratio` to that of `label`, with a 95% interval.

        The interval is paired by document. `tokens` is "long", "far" or "all". The default is
        "long" if any document is longer than the baseline.
        """
        check_choice("label", label, list(self.table.index))
        if tokens is None:
            tokens = "long" if self._count("long") else "all"
        check_choice("tokens", tokens, self._by_document)
        return paired_ratios(self._by_document[tokens], label)

    @property
    def conclusion(self) -> str:
        """It calls a difference only where the interval excludes 1 and the ratio is 2% from 1."""
        if not self._count("long"):
            finding = self._conclusion_on_short_documents()
        elif not self._count("far"):
            finding = self._conclusion_without_far_tokens()
        else:
            finding = self._conclusion_on_far_tokens()
        if not self.partial:
            return finding
        last = len(self.about["documents"])
        return f"This is partial: the run was interrupted after document {last:,}. {finding}"

    def plot(self, *, ax: Axes | None = None) -> Figure:
        """Loss by position and, unless `ax` is given, `plot_far` beside it."""
        if ax is None:
            if self._count("far"):
                ax, beside = new_figure(10, 4.2).subplots(1, 2, width_ratios=[5, 2])
                self.plot_far(ax=beside)
            else:
                ax = new_figure(7.5, 4.2).add_subplot()
        if self.losses:
            figure = plot_losses(self.losses, self.trained_length, ax=ax)
        else:
            figure = plot_ranges(self.table, self.trained_length, ax=ax)
        if self.partial:
            ax.title.set_text(f"{ax.get_title()} (partial)")
        return figure

    def plot_far(self, *, ax: Axes | None = None) -> Figure:
        """The perplexity of far tokens, with each method's interval against the baseline."""
        if not self._count("far"):
            raise KitError(
                "These documents have no far token. Pass longer ones, or a smaller recent=."
            )
        perplexities = self.versus(RECENT, tokens="far") * self.table["far_ppl"][RECENT]
        return plot_far(perplexities.clip(lower=1), self._count("far"), ax=ax)

    def save(self, path: PathLike) -> None:
        """Write JSON for `kit.load_results`: the table, every loss, and what made them."""
        content = {
            "format": FORMAT,
            "version": VERSION,
            "partial": self.partial,
            "recent": self.trained_length,
            "conclusion": self.conclusion,
            "table": self.table.to_dict("index"),
            **self.about,
            "documents": list(map(self._document_entry, range(len(self.about["documents"])))),
        }
        write_result(path, content)

    def _caption(self) -> str:
        return self.conclusion

    def _count(self, kind: str) -> int:
        return int(self._by_document[kind].tokens.sum())

    def _document_entry(self, row: int) -> Content:
        facts = self.about["documents"][row]
        columns = {
            f"{kind}_ppl": documents.perplexities.loc[row]
            for kind, documents in self._by_document.items()
        }
        entry = {
            **facts,
            "far_tokens": int(self._by_document["far"].tokens[row]),
            "methods": pd.DataFrame(columns).to_dict("index"),
        }
        if self.losses:
            real = np.s_[row, : facts["tokens"] - 1]
            entry["losses"] = {label: packed(one[real]) for label, one in self.losses.items()}
            entry["far"] = packed(self.far[real])
        return entry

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
            f"{verdict}: on {self._count('far'):,} far tokens its perplexity is "
            f"{row['far_ppl']:.3g}, {_finding(far, best, RECENT)}. On all later tokens it is "
            f"{row['long_ppl']:.3g}, {_finding(long, best, RECENT)}."
        )

    def _contenders(self, other: str, tokens: str) -> pd.DataFrame:
        """The ratios of the user's methods, lowest first, or of the unchanged model if none."""
        ratios = self.versus(other, tokens=tokens).drop(RECENT)
        if len(ratios) > 1:
            ratios = ratios.drop(self.table.index[0])
        return ratios.sort_values("ratio")


def comparison_of(
    measured: Mapping[str, Losses],
    recent: int,
    *,
    far: Tensor,
    counted: Tensor,
    about: About,
    documents: Sequence[DocumentFacts],
    partial: bool,
) -> Comparison:
    """`counted` is bool [documents]: False for a copy of an earlier document."""
    whole = {label: losses.whole for label, losses in measured.items()}
    real = ~whole[RECENT].isnan() & counted[:, None]
    kinds = {"all": real, "long": real & long_tokens(whole[RECENT], recent), "far": real & far}
    return Comparison(
        table=summary(measured, recent, kinds["far"], counted),
        losses=whole,
        trained_length=recent,
        far=kinds["far"],
        about={**about, "documents": list(documents)},
        partial=partial,
        _by_document={kind: by_document(whole, tokens) for kind, tokens in kinds.items()},
    )


def saved_comparison(content: Content) -> Comparison:
    """What `Comparison.save` wrote, in any version."""
    entries = content["documents"]
    table = pd.DataFrame.from_dict(content["table"], orient="index").astype(float)
    losses = {}
    far = torch.zeros(len(entries), 0, dtype=torch.bool)
    if "losses" in entries[0]:
        for label in table.index:
            losses[label] = stack_losses([unpacked(one["losses"][label]) for one in entries])
        far = pad_sequence([unpacked(one["far"]) for one in entries], batch_first=True).bool()
    documents = [DocumentFacts(tokens=one["tokens"], sha256=one["sha256"]) for one in entries]
    return Comparison(
        table=table.astype({"far_tokens": int}).rename_axis(INDEX),
        losses=losses,
        trained_length=content["recent"],
        far=far,
        about={**saved_about(content), "documents": documents},
        partial=content.get("partial", False),
        _by_document=_saved_by_document(entries, list(table.index), content["recent"]),
    )


def _saved_by_document(
    entries: list[Content], labels: list[str], recent: int
) -> dict[str, ByDocument]:
    facts = pd.DataFrame(entries)
    counts = {
        "all": facts["tokens"] - 1,
        "long": (facts["tokens"] - recent).clip(lower=0),
        "far": facts["far_tokens"],
    }
    kinds = {}
    for kind, tokens in counts.items():
        rows = [[one["methods"][label][f"{kind}_ppl"] for label in labels] for one in entries]
        # Version 1 has null for infinity. Where a document has no such token, it goes unread.
        perplexities = pd.DataFrame(rows, columns=labels).astype(float).fillna(math.inf)
        counted = tokens.mask(facts["sha256"].duplicated(), 0)
        kinds[kind] = ByDocument(counted, perplexities.where(counted > 0, axis=0))
    return kinds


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
