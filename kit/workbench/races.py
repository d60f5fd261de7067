"""Finding races in one launch, although its programs run one after another.

Each element of memory remembers who last stored, read and atomically updated it. Two programs'
accesses conflict unless atomics order them: the first program released after its access, and the
second acquired that before its own. The clocks that track this follow Lamport (1978).
"""

import ctypes
from collections import defaultdict
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from kit.errors import KitError
from kit.kernels.observer import Access, Kind, NotInterpreted, Program
from kit.workbench.source_lines import Line

Clock = dict[Program, int]  # the last stamp of each program whose accesses are known to be over
CONFLICTS: dict[Kind, tuple[Kind, ...]] = {
    "load": ("store", "atomic"),
    "store": ("store", "load", "atomic"),
    "atomic": ("store", "load"),
    "poll": (),
}
VERBS = {"load": "reads", "store": "writes", "atomic": "atomically updates"}
MOST_LOCKS = 32  # an atomic on more addresses than this at once is arithmetic, and orders nothing
MOST_SPINS = 2000
SAME_VALUE = "programs store the same value at one address, which is safe only while they agree"
ONE_ORDER = "programs wait for each other through atomics, and only one order of them was run"
NO_BARRIER = "a program's threads share memory with no tl.debug_barrier, and were run in step"


class Event(NamedTuple):
    """An access. Its stamp is its place in the launch's list of them, from 1 on."""

    program: Program
    kind: Kind
    line: Line


class Shadow:
    """The stamps of one storage, in a cell for each element of the narrowest type so far."""

    def __init__(self, storage: range, itemsize: int) -> None:
        self.start = storage.start
        self.itemsize = itemsize
        size = -(-len(storage) // itemsize)
        self.stamps = {kind: np.zeros(size, np.int32) for kind in VERBS}
        self.lanes = np.zeros(size, np.int32)  # the lane that last touched each cell
        self.kinds: set[str] = set()  # those that have any stamp

    def cells_of(self, access: Access) -> tuple[np.ndarray, np.ndarray]:
        """The cells that `access` touches, and the lane that touches each."""
        if access.itemsize < self.itemsize:
            parts = self.itemsize // access.itemsize
            self.stamps = {kind: stamps.repeat(parts) for kind, stamps in self.stamps.items()}
            self.lanes = self.lanes.repeat(parts)
            self.itemsize = access.itemsize
        lanes = np.flatnonzero(access.live)
        cells = (access.pointers[access.live] - self.start).astype(np.int64) // self.itemsize
        width = access.itemsize // self.itemsize
        if width > 1:
            return (cells[:, None] + np.arange(width)).ravel(), lanes.repeat(width)
        return cells, lanes


class Races:
    """It raises at the second access of a race, and calls `doubt` where it cannot tell."""

    def __init__(self, doubt: Callable[[str], None]) -> None:
        self.doubt = doubt
        self.events: list[Event] = []
        self.shadows: dict[int, Shadow] = {}  # by the storage's address
        self.released: dict[int, Clock] = defaultdict(dict)  # by the atomic's address
        self.start((0, 0, 0))

    def start(self, program: Program) -> None:
        self.program = program
        self.known: Clock = {}
        self.last_of_others = len(self.events)
        self.last_before_barrier = len(self.events)
        self.last_received = b""
        self.spins = 0

    def barrier(self) -> None:
        self.last_before_barrier = len(self.events)

    def has_read(self, storage: range) -> bool:
        return storage.start in self.shadows and "load" in self.shadows[storage.start].kinds

    def access(self, access: Access, line: Line) -> None:
        self.events.append(Event(self.program, access.kind, line))
        if access.kind == "poll":
            return
        if access.storage.start not in self.shadows:
            self.shadows[access.storage.start] = Shadow(access.storage, access.itemsize)
        shadow = self.shadows[access.storage.start]
        cells, lanes = shadow.cells_of(access)

        for kind in CONFLICTS[access.kind]:
            if kind in shadow.kinds:
                self._check_against(kind, access, shadow, cells, lanes)
        if access.kind != "atomic":
            self.spins = 0
            shadow.lanes[cells] = lanes
        if access.values is not None:
            _check_lanes_agree(access.values, lanes, shadow.lanes[cells])
        self._stamp(access.kind, shadow, cells)
        if access.releases:
            for address in _locks_of(access):
                _merge(self.released[address], self.known | {self.program: len(self.events)})

    def receive(self, access: Access, values: np.ndarray, acquires: bool) -> None:
        """The program looks at the result of an atomic or a poll."""
        self._check_not_stuck(access.pointers.tobytes() + values.tobytes())
        if not acquires:
            return
        for address in _locks_of(access):
            _merge(self.known, self.released[address])
            shadow = self.shadows.get(access.storage.start)
            if access.kind == "poll" and shadow is not None:  # a plain store can raise a flag
                stamp = int(shadow.stamps["store"][(address - shadow.start) // shadow.itemsize])
                if stamp:
                    _merge(self.known, {self.events[stamp - 1].program: stamp})

    def _check_not_stuck(self, received: bytes) -> None:
        self.spins = self.spins + 1 if received == self.last_received else 0
        self.last_received = received
        if self.spins > MOST_SPINS:
            raise NotInterpreted("a program that waits for a later one, or for ever")

    def _check_against(
        self, kind: Kind, access: Access, shadow: Shadow, cells: np.ndarray, lanes: np.ndarray
    ) -> None:
        """Hold `access` against the earlier accesses of `kind`."""
        stamps = shadow.stamps[kind][cells]
        if "atomic" not in (kind, access.kind):
            since_barrier = stamps > self.last_before_barrier
            if (since_barrier & (shadow.lanes[cells] != lanes)).any():
                self.doubt(NO_BARRIER)

        racing = self._unordered(stamps)
        if self.known and (self._by_others(stamps) & ~racing).any():
            self.doubt(ONE_ORDER)
        if not racing.any():
            return
        if access.values is not None and kind != "atomic":
            harmless = racing & (access.values.flat[lanes] == _contents(access, lanes))
            if np.array_equal(harmless, racing):
                self.doubt(SAME_VALUE)
                # From now on the other program's store is like a read: no one may change the value.
                shadow.stamps["load"][cells[racing]] = stamps[racing]
                shadow.kinds.add("load")
                return
            racing &= ~harmless
        raise KitError(self._described(access, self.events[stamps[racing][0] - 1]))

    def _stamp(self, kind: Kind, shadow: Shadow, cells: np.ndarray) -> None:
        """Reads and atomics can be many at once. An earlier one that may still run is kept."""
        stamps = shadow.stamps[kind]
        if kind != "store" and kind in shadow.kinds:
            cells = cells[~self._unordered(stamps[cells])]
        stamps[cells] = len(self.events)
        shadow.kinds.add(kind)

    def _by_others(self, stamps: np.ndarray) -> np.ndarray:
        return (stamps > 0) & (stamps <= self.last_of_others)

    def _unordered(self, stamps: np.ndarray) -> np.ndarray:
        """Which of these accesses could, on a GPU, still be to come."""
        unordered = self._by_others(stamps)
        if self.known:
            for stamp in np.unique(stamps[unordered]):
                if self.known.get(self.events[stamp - 1].program, 0) >= stamp:
                    unordered &= stamps != stamp
        return unordered

    def _described(self, access: Access, earlier: Event) -> str:
        return (
            f"A race: program {earlier.program} {VERBS[earlier.kind]} an address that program "
            f"{self.program} {VERBS[access.kind]}, and a GPU runs them at once. Use atomics in "
            f"both, or give each its own addresses.\n  at {earlier.line}"
        )


def _check_lanes_agree(values: np.ndarray, lanes: np.ndarray, winners: np.ndarray) -> None:
    if (values.flat[lanes] != values.flat[winners]).any():
        raise KitError(
            "A race: lanes of one store write different values to one address, and a GPU keeps "
            "any of them. Look for a wrong stride or a missing mask, or use an atomic."
        )


def _contents(access: Access, lanes: np.ndarray) -> np.ndarray:
    """The bits that memory now holds at these lanes' addresses."""
    start = access.storage.start
    buffer = (ctypes.c_char * len(access.storage)).from_address(start)
    elements = np.frombuffer(
        memoryview(buffer), f"u{access.itemsize}", len(buffer) // access.itemsize
    )
    return elements[(access.pointers.flat[lanes] - start) // access.itemsize]


def _locks_of(access: Access) -> list[int]:
    addresses = access.pointers[access.live]
    return addresses.tolist() if addresses.size <= MOST_LOCKS else []


def _merge(clock: Clock, other: Clock) -> None:
    clock.update({one: stamp for one, stamp in other.items() if stamp > clock.get(one, 0)})
