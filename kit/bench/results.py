"""What a benchmark returns, how its rounds are combined, and the measurement of its peak memory."""

import json
import multiprocessing
import re
import statistics
import sys
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import pandas as pd

from kit.display.progress import progress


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
        bound = f"at {'least' if self.at_least else 'most'} {self.limit:g}"
        spread = "" if self.low == self.high else f", from {self.low:.3g} to {self.high:.3g}"
        return (
            f"{'met   ' if self.met else 'MISSED'}  {self.name}: {self.value:.3g}{spread} ({bound})"
        )


@dataclass(frozen=True)
class Results:
    method: str
    tables: Mapping[str, pd.DataFrame]
    goals: Sequence[Goal]
    correct: bool = True

    def __str__(self) -> str:
        options = {
            "index": False,
            "na_rep": "",
            "float_format": lambda x: f"{x:,.0f}" if x >= 1000 else f"{x:.3g}",
        }
        tables = [f"{title}\n{table.to_string(**options)}" for title, table in self.tables.items()]
        return "\n\n".join([self.method, *tables, "\n".join(map(str, self.goals))])

    def to_json(self) -> dict[str, object]:
        """pandas writes NaN as null, which `json` would not."""
        goals = pd.DataFrame([vars(goal) | {"met": goal.met} for goal in self.goals])
        frames = {**self.tables, "goals": goals}
        return {"method": self.method} | {
            name: json.loads(f.to_json(orient="records")) for name, f in frames.items()
        }


def in_rounds(measure: Callable[[], Results], rounds: int) -> Results:
    """The medians of several runs of `measure`. Each ratio comes from within one run, as a machine's speed drifts."""
    first, *_ = runs = [measure() for _ in progress(range(rounds), unit="round")]
    tables = {}
    for title, table in first.tables.items():
        numbers = pd.concat(run.tables[title].select_dtypes(float) for run in runs)
        tables[title] = table.assign(**numbers.groupby(level=0).median())
    values = [{goal.name: goal.value for goal in run.goals} for run in runs]
    goals = [
        goal.over([run[goal.name] for run in values if goal.name in run]) for goal in first.goals
    ]
    method = first.method + (f" Figures are medians of {rounds} rounds." if rounds > 1 else "")
    return Results(method, tables, goals, all(run.correct for run in runs))


def in_fresh_processes(calls: Sequence[Callable[[], object]]) -> list[Any]:
    """Peak memory never falls, so each measurement of it needs a process of its own."""
    with ProcessPoolExecutor(
        1, multiprocessing.get_context("spawn"), max_tasks_per_child=1
    ) as pool:
        return [pool.submit(call).result() for call in progress(calls)]


def peak_gb() -> float:
    """This process's largest resident memory so far, mapped files included."""
    # On Linux, getrusage would report the parent's peak if that is higher.
    if (status := Path("/proc/self/status")).exists():
        return int(re.findall(r"VmHWM:\s*(\d+)", status.read_text())[0]) * 1024 / 1e9
    import psutil  # comes with accelerate

    if sys.platform == "win32":
        return psutil.Process().memory_info().peak_wset / 1e9
    import resource

    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e9
