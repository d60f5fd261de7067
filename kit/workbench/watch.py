"""Watching one interpreted run of a case for what would go wrong on a GPU."""

from collections.abc import Sequence, Set
from dataclasses import dataclass, field
from types import FunctionType

import numpy as np

from kit.errors import KitError
from kit.kernels.observer import Access, Hint, Observer, Program, Tuning
from kit.workbench.hints import RaggedEdge, check_hint
from kit.workbench.machine_code import Place
from kit.workbench.races import Races
from kit.workbench.source_lines import Line, running_line

LARGEST_GRID = (2**31 - 1, 65_535, 65_535)  # on NVIDIA's GPUs


@dataclass
class Findings:
    """What the runs of a check add up to.

    Attributes:
        functions: The Python functions behind the Triton functions that ran.
        lines: The first line of each branch that ran.
        doubts: What a CPU could not check. The keys keep them in order, and once each.
    """

    functions: set[FunctionType] = field(default_factory=set)
    lines: set[Place] = field(default_factory=set)
    doubts: dict[str, None] = field(default_factory=dict)

    def doubt(self, text: str, line: Line | None = None) -> None:
        self.doubts[f"{text}, at {line}" if line else text] = None


@dataclass(eq=False)
class Watch(Observer):
    """It raises a `KitError` at a race, a false hint or a grid that is too large.

    Attributes:
        findings: Where to add what it notes.
        tunings: Those of the case's autotuned launches, in order. Its runs share the list.
        tf32: Whether a `tl.dot` that may use TF32 does.
        poisoned: The loads with no `other` whose masked lanes get junk.
    """

    findings: Findings = field(default_factory=Findings)
    tunings: list[Tuning] = field(default_factory=list)
    tf32: bool = True
    poisoned: Set[Line] = frozenset()

    def __post_init__(self) -> None:
        self.tuned = 0  # how many of `tunings` this run has reached
        self.tf32_dots: list[Line] = []
        self.loads_without_other: set[Line] = set()
        self.update: Line | None = None  # the first to add to memory, or to overwrite what was read
        # The last line to read and to write each storage, by its address.
        self.readers: dict[int, Line] = {}
        self.writers: dict[int, Line] = {}

    def tuning(self, labels: Sequence[str]) -> Tuning:
        index = self.tuned
        self.tuned += 1
        if index == len(self.tunings) or self.tunings[index].labels != labels:
            self.tunings[index:] = [super().tuning(labels)]
        return self.tunings[index]

    def launching(self, grid: Program) -> None:
        for axis, (size, limit) in enumerate(zip(grid, LARGEST_GRID, strict=True)):
            if size < 0 or (size > limit and self.target.startswith("sm_")):
                raise KitError(
                    f"The grid has {size:,} programs on axis {axis}, where a GPU takes 0 to "
                    f"{limit:,}."
                )
        self._races = Races(self.doubting)

    def starting(self, program: Program) -> None:
        self._races.start(program)
        self._edges: list[RaggedEdge] = []

    def calling(self, function: FunctionType) -> None:
        if not str(function.__module__).startswith("triton."):
            self.findings.functions.add(function)

    def entering(self, file: str, line: int) -> None:
        self.findings.lines.add((file, line))

    def accessing(self, access: Access) -> None:
        line = running_line()
        for edge in self._edges:
            edge.check(access)
        address = access.storage.start
        if access.kind in ("load", "poll"):
            self.readers[address] = line
        else:
            self.writers[address] = line
            if access.kind == "atomic" or self._races.has_read(access.storage):
                self.update = self.update or line
        self._races.access(access, line)

    def receiving(self, access: Access, values: np.ndarray, acquires: bool) -> None:
        self._races.receive(access, values, acquires)

    def at_barrier(self) -> None:
        self._races.barrier()

    def promising(self, hint: Hint, values: np.ndarray, claims: Sequence[int], step: int) -> None:
        edges = check_hint(hint, values, claims, step, running_line())
        if edges:
            self.doubting("tl.max_contiguous is false at a ragged edge, where no vector spans it")
            self._edges += edges

    def doubting(self, doubt: str) -> None:
        self.findings.doubt(doubt, running_line())

    def poisons_masked_lanes(self) -> bool:
        line = running_line()
        self.loads_without_other.add(line)
        return line in self.poisoned

    def uses_tf32(self) -> bool:
        if self.tf32 and not self.tf32_dots:
            self.tf32_dots.append(running_line())
        return self.tf32
