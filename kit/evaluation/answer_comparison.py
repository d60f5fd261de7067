"""The result of comparing answers: its replies, its table, its paired intervals and its file."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from kit.display.summaries import Tabulated, as_plain_text
from kit.errors import check_choice
from kit.evaluation.about import About, Content, saved_about, write_result
from kit.evaluation.answer_plots import medians_of_neighbours, plot_by_column, plot_by_method
from kit.evaluation.intervals import (
    Interval,
    accuracy_interval,
    difference_interval,
    mean_interval,
)
from kit.evaluation.perplexities import INDEX
from kit.writing import PathLike

FORMAT = "kit-answers"
VERSION = 1
OWN_COLUMNS = [INDEX, "question", "generated", "correct", "loss"]
MOST_VALUES = 12  # of a column in which some value has only one question
SHOWN_QUESTIONS = 3
SHOWN_CHARACTERS = 80


class AboutAnswers(About):
    chat: bool
    template: dict[str, str]
    max_new_tokens: int | None
    score: str | None  # the source of the user's function


class Replies(pd.DataFrame):
    """A DataFrame in which Jupyter does not typeset what lies between two dollar signs."""

    @property
    def _constructor(self) -> type["Replies"]:
        return Replies

    def _repr_html_(self) -> str | None:
        html = super()._repr_html_()
        return html and as_plain_text(html)


@dataclass(frozen=True, repr=False)
class AnswerComparison(Tabulated):
    """`answers` has a row for each `method` and `question`, which is a number from 0.

    It has the `generated` reply, whether that is `correct` or else its score, the `loss` of the
    right answer in nats, and the question's own columns.

    `table` has each method's `accuracy` with a 95% interval from `low` to `high`, and its mean
    `loss`. `partial` says that the run was interrupted, so that only its first questions are here.
    """

    table: pd.DataFrame
    answers: pd.DataFrame
    about: AboutAnswers
    partial: bool
    _questions: Sequence[Mapping[str, object]]

    def versus(self, label: str, *, of: str = "accuracy") -> pd.DataFrame:
        """Each method's `difference` from `label`, with a 95% interval from `low` to `high`.

        The interval is paired by question. `of` is "accuracy" or "loss".
        """
        check_choice("label", label, list(self.table.index))
        column = "loss" if check_choice("of", of, ("accuracy", "loss")) == "loss" else "correct"
        values = _counted(self.answers).pivot(index="question", columns=INDEX, values=column)
        values = values.astype(float)
        worst, best = _range_of_scores(self.answers)
        rows = {}
        for other in self.table.index:
            differences = (values[other] - values[label]).fillna(0)  # two infinite losses tie
            if other == label:
                rows[other] = Interval(0.0, 0.0, 0.0)
            elif of == "loss":
                rows[other] = mean_interval(differences)
            else:
                rows[other] = difference_interval(differences, best - worst)
        table = pd.DataFrame.from_dict(rows, orient="index", columns=["difference", "low", "high"])
        return table.rename_axis(INDEX)

    def table_by(self, column: str) -> pd.DataFrame:
        """`table`, with a row for each method and each value of one of the questions' columns.

        Scattered numbers, such as the lengths of real prompts, are grouped with their neighbours.
        The index then has each group's median.
        """
        known = [name for name in self.answers if name not in (*OWN_COLUMNS, "prompt")]
        check_choice("The column", column, known)
        values = self.answers[column]
        if not pd.api.types.is_numeric_dtype(values) or values.hasnans:
            values = values.map(str, na_action="ignore").fillna("none")
        elif values.nunique() > MOST_VALUES and values.value_counts().min() == len(self.table):
            column = f"median {column}"
            values = medians_of_neighbours(values)
        return _table(self.answers.assign(**{column: values}), column)

    def plot(self, by: str | None = None, *, ax: Axes | None = None) -> Figure:
        """Each method's accuracy with its 95% interval, over all questions or `by` a column."""
        limits = _range_of_scores(self.answers)
        note = " (partial)" if self.partial else ""
        if by is None:
            return plot_by_method(self.table, limits, note, ax=ax)
        return plot_by_column(self.table_by(by), limits, note, ax=ax)

    def save(self, path: PathLike) -> None:
        """Write JSON for `kit.load_results`: the questions, the replies, and what made them."""
        content = {
            "format": FORMAT,
            "version": VERSION,
            "partial": self.partial,
            "table": self.table.to_dict("index"),
            **self.about,
            "answers": self.answers[OWN_COLUMNS].to_dict("records"),
            "questions": list(self._questions),
        }
        write_result(path, content)

    def _caption(self) -> str:
        caption = "Accuracy with its 95% interval, and the loss of the right answer in nats."
        if not self.partial:
            return caption
        last = len(self._questions)
        return f"This is partial: the run was interrupted after question {last:,}. {caption}"

    def _tables(self) -> list[pd.DataFrame]:
        first = self.answers[self.answers["question"] < SHOWN_QUESTIONS]
        first = first.sort_values("question", kind="stable").set_index(["question", INDEX])
        first["generated"] = first["generated"].str.slice(stop=SHOWN_CHARACTERS)
        return [self.table, first[["generated", "answer", "correct"]]]


def answer_comparison(
    replies: pd.DataFrame,
    questions: Sequence[Mapping[str, object]],
    *,
    about: AboutAnswers,
    partial: bool,
) -> AnswerComparison:
    """`replies` has `OWN_COLUMNS`, and `questions` each one's prompt, answer and other columns."""
    answers = Replies(replies.join(pd.DataFrame(questions), on="question"))
    return AnswerComparison(_table(answers), answers, about, partial, questions)


def saved_answers(content: Content) -> AnswerComparison:
    """What `AnswerComparison.save` wrote."""
    about: AboutAnswers = {
        **saved_about(content),
        "chat": content["chat"],
        "template": content["template"],
        "max_new_tokens": content["max_new_tokens"],
        "score": content["score"],
    }
    replies = pd.DataFrame(content["answers"])[OWN_COLUMNS].astype({"loss": float})
    return answer_comparison(replies, content["questions"], about=about, partial=content["partial"])


def _counted(answers: pd.DataFrame, *columns: str) -> pd.DataFrame:
    """A copy of a question is no further evidence. It counts once for each value of `columns`."""
    is_copy = answers[[INDEX, "prompt", "answer", *columns]].map(str).duplicated()
    return pd.DataFrame(answers[~is_copy])


def _range_of_scores(answers: pd.DataFrame) -> tuple[float, float]:
    """From 0 to 1, unless a user's score goes further."""
    scores = answers["correct"].astype(float)
    return min(0.0, scores.min()), max(1.0, scores.max())


def _table(answers: pd.DataFrame, *columns: str) -> pd.DataFrame:
    """A row for each method and each value of `columns`, in the order in which they first come."""
    worst, best = _range_of_scores(answers)
    groups = _counted(answers, *columns).groupby([INDEX, *columns], sort=False)
    table = groups.agg(loss=("loss", "mean"), questions=("loss", "size"))
    intervals = [accuracy_interval(scores, worst, best) for _, scores in groups["correct"]]
    accuracy = pd.DataFrame(intervals, index=table.index, columns=["accuracy", "low", "high"])
    return accuracy.join(table)
