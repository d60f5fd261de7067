"""What a benchmark returns."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import pandas as pd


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
