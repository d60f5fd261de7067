"""What a benchmark is given and returns, and how its rounds are combined."""

import json
import statistics
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace

import pandas as pd

from kit.display.progress import progress

Row = dict[str, str | float | None]  # of a table
GOAL_LENGTH = 8192


@dataclass(frozen=True)
class Options:
    """The flags of `kit bench`. `lengths` are in order. With none, a benchmark takes its own."""

    lengths: Sequence[int]
    random_weights: bool
    rounds: int

    @property
    def goal_length(self) -> int:
        """Of the lengths that were asked for, the nearest to that at which the goals are set."""
        return min(self.lengths, key=lambda length: abs(length - GOAL_LENGTH), default=GOAL_LENGTH)


@dataclass(frozen=True)
class Goal:
    """After several rounds, `value` is their median, and `low` and `high` are their extremes."""

    name: str
    value: float
    limit: float
    at_least: bool = False
    low: float | None = None
    high: float | None = None

    def over(self, rounds: Sequence[float]) -> "Goal":
        return replace(self, value=statistics.median(rounds), low=min(rounds), high=max(rounds))

    @property
    def met(self) -> bool:
        return bool(self.value >= self.limit if self.at_least else self.value <= self.limit)

    def __str__(self) -> str:
        verdict = "met" if self.met else "MISSED"
        spread = "" if self.low == self.high else f", from {self.low:.3g} to {self.high:.3g}"
        bound = "at least" if self.at_least else "at most"
        return f"{verdict:<6}  {self.name}: {self.value:.3g}{spread} ({bound} {self.limit:g})"


@dataclass(frozen=True)
class Results:
    """`correct` is False if one of the kit's kernels was wrong or failed."""

    method: str
    tables: Mapping[str, pd.DataFrame]
    goals: Sequence[Goal]
    correct: bool = True

    def __str__(self) -> str:
        paragraphs = [self.method]
        for title, table in self.tables.items():
            text = table.to_string(index=False, na_rep="", float_format=_short)
            paragraphs.append(f"{title}\n{text}")
        paragraphs.append("\n".join(map(str, self.goals)))
        return "\n\n".join(paragraphs)

    def to_json(self) -> dict[str, str | list[Row]]:
        goals = pd.DataFrame([vars(goal) | {"met": goal.met} for goal in self.goals])
        saved: dict[str, str | list[Row]] = {"method": self.method}
        for title, table in {**self.tables, "goals": goals}.items():
            # pandas writes NaN as null, which `json` would not.
            saved[title] = json.loads(table.to_json(orient="records"))
        return saved


def _short(number: float) -> str:
    return f"{number:,.0f}" if number >= 1000 else f"{number:.3g}"


def in_rounds(measure: Callable[[], Results], rounds: int) -> Results:
    """The medians of several runs of `measure`.

    Each ratio comes from within one run, since a machine's speed drifts.
    """
    runs = [measure() for _ in progress(range(rounds), unit="round")]
    first = runs[0]

    tables = {}
    for title, table in first.tables.items():
        numbers = pd.concat(run.tables[title].select_dtypes(float) for run in runs)
        tables[title] = table.assign(**numbers.groupby(level=0).median())

    every_goal = [goal for run in runs for goal in run.goals]
    goals = []
    for goal in first.goals:
        values = [other.value for other in every_goal if other.name == goal.name]
        goals.append(goal.over(values))

    method = first.method
    if rounds > 1:
        method += f" Figures are medians of {rounds} rounds."
    return Results(method, tables, goals, all(run.correct for run in runs))
