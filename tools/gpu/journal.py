"""The results so far: a line of JSON for each step, and a report for people."""

import json
from collections import Counter
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

PASSED, SKIPPED = "passed", "skipped"
STAGE_ENDED = "ended"


class Result(NamedTuple):
    step: str  # a test's id, or a stage's name
    outcome: str  # one of the three above, "failed", "crashed" or "timed out"
    seconds: float = 0.0
    text: str = ""  # a failure, the reason for a skip, or a benchmark's tables
    figures: dict[str, object] | None = None  # a benchmark's, as `kit bench` saves them


class Journal:
    """The results for one version of the source on one kind of machine.

    Those for others stay in the file, unused. `out` gets a copy of everything, and is never read,
    since a job runner may empty it between runs.
    """

    def __init__(self, folder: Path, out: Path | None, source: str, machine: str) -> None:
        self.heading = f"Source {source} on {machine}"
        self._stamp = {"source": source, "machine": machine}
        self._folders = {path.resolve() for path in (folder, out) if path is not None}

        records = _read(folder / "results.jsonl")
        self.results: dict[str, Result] = {}
        for record in records:
            if self._stamp.items() <= record.items():
                result = Result._make(record[name] for name in Result._fields)
                self.results[result.step] = result
        self._replace("results.jsonl", "".join(json.dumps(record) + "\n" for record in records))
        self._replace("report.txt", self._report())

    def add(self, result: Result) -> None:
        self.results[result.step] = result
        for folder in self._folders:
            with (folder / "results.jsonl").open("a", encoding="utf-8") as file:
                file.write(json.dumps(self._stamp | result._asdict()) + "\n")
        self._replace("report.txt", self._report())

    @property
    def failures(self) -> list[Result]:
        fine = (PASSED, SKIPPED, STAGE_ENDED)
        return [result for result in self.results.values() if result.outcome not in fine]

    def summary(self) -> str:
        counts = Counter(result.outcome for result in self.results.values())
        del counts[STAGE_ENDED]
        lines = [f"{result.outcome}: {result.step}" for result in self.failures]
        totals = ", ".join(f"{count} {outcome}" for outcome, count in counts.items())
        return "\n".join([*lines, totals or "No step has ended yet."])

    def _report(self) -> str:
        paragraphs = [self.heading, self.summary()]
        skips = Counter[str]()
        for result in self.results.values():
            if result.outcome == SKIPPED:
                skips[result.text] += 1
            elif result.text:
                paragraphs.append(f"# {result.step}: {result.outcome}\n{result.text}")
        paragraphs += [f"{count} skipped: {reason}" for reason, count in skips.items()]
        return "\n\n".join(paragraphs) + "\n"

    def _replace(self, name: str, text: str) -> None:
        for folder in self._folders:
            folder.mkdir(parents=True, exist_ok=True)
            staged = folder / f"{name}.partial"
            staged.write_text(text, encoding="utf-8", errors="replace")
            staged.replace(folder / name)


def _read(path: Path) -> list[dict[str, object]]:
    lines = path.read_text(encoding="utf-8").splitlines() if path.exists() else []
    records = []
    for line in lines:
        with suppress(json.JSONDecodeError):  # the machine went down while this one was written
            records.append(json.loads(line))
    return records
