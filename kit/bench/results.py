"""What a benchmark returns, and the measurement of its peak memory."""

import json
import multiprocessing
import re
import sys
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import pandas as pd

from kit.display import progress


@dataclass(frozen=True)
class Goal:
    name: str
    value: float
    limit: float
    at_least: bool = False

    @property
    def met(self) -> bool:
        return bool(self.value >= self.limit if self.at_least else self.value <= self.limit)

    def __str__(self) -> str:
        bound = f"at {'least' if self.at_least else 'most'} {self.limit:g}"
        return f"{'met   ' if self.met else 'MISSED'}  {self.name}: {self.value:.3g} ({bound})"


@dataclass(frozen=True)
class Results:
    method: str
    tables: Mapping[str, pd.DataFrame]
    goals: Sequence[Goal]
    correct: bool = True

    def __str__(self) -> str:
        options = {"index": False, "na_rep": "", "float_format": lambda x: f"{x:,.0f}" if x >= 1000 else f"{x:.3g}"}
        tables = [f"{title}\n{table.to_string(**options)}" for title, table in self.tables.items()]
        return "\n\n".join([self.method, *tables, "\n".join(map(str, self.goals))])

    def to_json(self) -> dict[str, Any]:
        """pandas writes NaN as null, which `json` would not."""
        goals = pd.DataFrame([vars(goal) | {"met": goal.met} for goal in self.goals])
        frames = {**self.tables, "goals": goals}
        return {"method": self.method} | {name: json.loads(f.to_json(orient="records")) for name, f in frames.items()}


def in_fresh_processes(calls: Sequence[Callable[[], Any]]) -> list[Any]:
    """Peak memory never falls, so each measurement of it needs a process of its own."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), max_tasks_per_child=1) as pool:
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
