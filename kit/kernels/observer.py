"""What the interpreter tells an observer while it runs a kernel, and what it asks of one."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from types import FunctionType
from typing import TYPE_CHECKING, Literal, NamedTuple

import numpy as np

from kit.errors import KitError

if TYPE_CHECKING:
    from triton import JITFunction

RUNTIME = "_kit_language"  # the one free variable that marks an interpreted function's code
Program = tuple[int, int, int]
# A poll is a volatile or an atomic load.
Kind = Literal["load", "store", "atomic", "poll"]
Hint = Literal["multiple_of", "max_contiguous", "max_constancy"]


class NotInterpreted(KitError):
    """The kernel may be right, but it does something that only a GPU can do."""


@dataclass(frozen=True, eq=False)
class Launch:
    """One call of `kernel[grid](*args, **kwargs)`."""

    kernel: "JITFunction"
    args: tuple[object, ...]
    kwargs: dict[str, object]
    config: str = ""  # of an autotuned kernel


class Access(NamedTuple):
    """What one load, store or atomic does in one tensor's storage."""

    kind: Kind
    storage: range  # its addresses
    pointers: np.ndarray  # the whole tile of them
    live: np.ndarray  # bool, in the same shape
    itemsize: int
    values: np.ndarray | None = None  # of a store
    releases: bool = False  # whether it publishes the program's earlier accesses


@dataclass(eq=False)
class Tuning:
    """One launch of an autotuned kernel. It runs config number `chosen`, of those `left`."""

    labels: Sequence[str]
    left: list[int]
    chosen: int = 0
    launch: Launch | None = None


@dataclass(eq=False)
class Observer:
    """This one notes next to nothing, and serves outside a check.

    Attributes:
        target: The GPU that kernels take themselves to be on.
        choice: Which of its configs an autotuned kernel runs. Past the last, it runs that one.
        tunes: Whether an autotuned kernel first runs every config, as it does to time them.
    """

    target: str = "sm_90"
    choice: int = 0
    tunes: bool = False
    launches: list[Launch] = field(default_factory=list)
    tuned_keys: dict[int, dict[object, object]] = field(default_factory=dict)  # by the kernel's id

    def tuning(self, labels: Sequence[str]) -> Tuning:
        """An autotuned kernel is about to be launched, and has these configs."""
        return Tuning(labels, list(range(len(labels))))

    def launching(self, grid: Program) -> None:
        """The last of `launches` is about to run."""

    def starting(self, program: Program) -> None:
        """Programs run one after another, each to its end."""

    def calling(self, function: FunctionType) -> None:
        """`function` is the Python function behind a kernel or a device function."""

    def entering(self, file: str, line: int) -> None:
        """A branch or a loop's body starts at this line."""

    def accessing(self, access: Access) -> None:
        """It is inside its storage, and has not happened yet."""

    def receiving(self, access: Access, values: np.ndarray, acquires: bool) -> None:
        """The program uses the `values` that an atomic or a poll returned."""

    def at_barrier(self) -> None:
        """The threads of the program wait for each other."""

    def promising(self, hint: Hint, values: np.ndarray, claims: Sequence[int], step: int) -> None:
        """`step` is how far contiguous values are apart: 1, or the bytes of a pointer's element."""

    def doubting(self, doubt: str) -> None:
        """The current line does something that a GPU does in another way."""

    def poisons_masked_lanes(self) -> bool:
        """Whether the current load, which has no `other`, fills them with junk and not zeros."""
        return False

    def uses_tf32(self) -> bool:
        """Whether the current fp32 `tl.dot`, which allows TF32, is computed in it."""
        return False
