"""The store: an SQLite file that gets each finished measurement at once.

SQLite's transactions and locks see it through a crash, a full disk and other processes.
"""

import base64
import json
import os
import sqlite3
import time
from collections.abc import Iterable, Iterator, Mapping
from contextlib import closing, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from kit.errors import KitError, warn_user
from kit.evaluation.provenance import PatchFacts
from kit.writing import PathLike, replacing_file

APPLICATION_ID = b"kit1"  # which also numbers the format
APPLICATION_ID_AT = slice(68, 72)  # in the file's header
SCHEMA = f"""
    BEGIN IMMEDIATE;
    PRAGMA application_id = {int.from_bytes(APPLICATION_ID)};
    CREATE TABLE IF NOT EXISTS measurements (key TEXT PRIMARY KEY, series TEXT, content TEXT);
    COMMIT;
"""
INSERT = "INSERT OR REPLACE INTO measurements VALUES (?, ?, ?)"
SECONDS_TO_WAIT = 60  # for another process's write
# Waiting for the disk can take longer than a measurement on a GPU. A write that does not wait
# outlives the process all the same, and only a failure of the whole machine can lose it.
SECONDS_BETWEEN_FLUSHES = 5
SMALLEST_ROW = 100  # bytes
TOLERANCE = 1e-4  # in nats, which allows for another order of summing in fp32


@dataclass(frozen=True)
class Measurement:
    """What one method gave for one item."""

    numbers: Tensor  # fp32 [N], on the CPU
    text: str = ""
    patches: tuple[PatchFacts, ...] = ()  # those that the method made

    def agrees_with(self, other: "Measurement") -> bool:
        if (self.text, self.numbers.shape) != (other.text, other.numbers.shape):
            return False
        return self.numbers.allclose(other.numbers, rtol=0, atol=TOLERANCE, equal_nan=True)


@dataclass(frozen=True)
class Entry:
    """The entries of one `series` are known to come from the very same method.

    So if one of them is still right, all are.
    """

    series: str
    measurement: Measurement


def packed(numbers: Tensor) -> str:
    """Little-endian fp32 in base64, which is exact and a quarter as long as JSON's digits."""
    return base64.b64encode(numbers.numpy().astype("<f4").tobytes()).decode()


def unpacked(text: str) -> Tensor:
    data = base64.b64decode(text, validate=True)
    return torch.from_numpy(np.frombuffer(data, "<f4").astype(np.float32))


def is_store(path: PathLike) -> bool:
    try:
        with Path(path).expanduser().open("rb") as file:
            return file.read(APPLICATION_ID_AT.stop)[APPLICATION_ID_AT] == APPLICATION_ID
    except OSError:
        return False


class Store:
    """Entries by key. Each operation opens the file anew, so nothing is held between them."""

    def __init__(self, path: PathLike) -> None:
        if not isinstance(path, str | os.PathLike) or os.path.isdir(Path(path).expanduser()):
            raise KitError(f'store must be the path of a file, such as "runs.db"; got {path!r}.')
        self._path = Path(path).expanduser().resolve()
        self.unwritten: dict[str, Entry] = {}  # for as long as the disk is full
        self._flushed_at = time.monotonic()
        with self._explaining():
            if not self._exists():
                self._path.parent.mkdir(parents=True, exist_ok=True)
                with _transaction(self._path) as database:
                    database.executescript(SCHEMA)
            elif self._is_damaged():
                self._repair()

    def find(self, keys: Iterable[str]) -> dict[str, Entry]:
        found = {}
        query = "SELECT series, content FROM measurements WHERE key = ?"
        with self._explaining(), _transaction(self._path) as database:
            for key in keys:
                for series, content in database.execute(query, [key]).fetchall():
                    with suppress(ValueError):  # the file ended inside it
                        found[key] = Entry(series, _decoded(content))
        return found

    def add(self, entries: Mapping[str, Entry]) -> None:
        """A failure must not end the run, whose figures are good. The next call tries again."""
        has_warned = bool(self.unwritten)
        self.unwritten |= entries
        rows = [(key, one.series, _encoded(one.measurement)) for key, one in self.unwritten.items()]
        try:
            with _transaction(self._path) as database:
                if time.monotonic() - self._flushed_at < SECONDS_BETWEEN_FLUSHES:
                    database.execute("PRAGMA synchronous = OFF")
                else:
                    self._flushed_at = time.monotonic()
                database.executemany(INSERT, rows)
            self.unwritten = {}
        except sqlite3.Error as error:
            if not has_warned:
                warn_user(
                    f"Cannot write to the store {self._path}: {error}. What it holds is safe. The "
                    "run goes on, and its measurements are written as soon as that works again."
                )

    def drop(self, series: str) -> None:
        """If this fails, the next run finds the series stale again."""
        with suppress(sqlite3.Error), _transaction(self._path) as database:
            database.execute("DELETE FROM measurements WHERE series = ?", [series])

    def merge(self, series: str, into: str) -> None:
        """If this fails, the next run checks both series again."""
        with suppress(sqlite3.Error), _transaction(self._path) as database:
            database.execute("UPDATE measurements SET series = ? WHERE series = ?", [into, series])

    def _exists(self) -> bool:
        """Whether there is a store already. Any other file is refused, and left as it is."""
        if not self._path.exists():
            return False
        with self._path.open("rb") as file:
            header = file.read(APPLICATION_ID_AT.stop)
        if header and header[APPLICATION_ID_AT] != APPLICATION_ID:
            raise KitError(
                f"{self._path} is not a store of measurements that this version of the kit can "
                "use. Pass a new path as store=. For a saved result, use kit.load_results."
            )
        return bool(header)

    def _is_damaged(self) -> bool:
        try:
            with _transaction(self._path) as database:
                if database.execute("PRAGMA quick_check(1)").fetchone() != ("ok",):
                    return True
                # A process that was killed while it made the file leaves an empty database.
                if not database.execute("SELECT 1 FROM sqlite_master").fetchall():
                    database.executescript(SCHEMA)
        except sqlite3.OperationalError:  # such as a lock, which says nothing about the content
            raise
        except sqlite3.DatabaseError:
            return True
        return False

    def _repair(self) -> None:
        """Replace the file with one that has every row that can still be read."""
        rows: list[tuple[object, ...]] = []
        with _transaction(self._path) as database:
            database.execute("PRAGMA writable_schema = ON")  # or a short file is not read at all
            for number in range(self._path.stat().st_size // SMALLEST_ROW):
                with suppress(sqlite3.DatabaseError):
                    rows += database.execute("SELECT * FROM measurements WHERE rowid = ?", [number])
        rows = [row for row in rows if all(isinstance(cell, str) for cell in row)]
        with replacing_file(self._path) as staged, _transaction(staged) as database:
            database.executescript(SCHEMA)
            database.executemany(INSERT, rows)
        warn_user(
            f"The store {self._path} was cut short or damaged. It keeps the {len(rows):,} "
            "measurements that could be read, and any others are measured again."
        )

    @contextmanager
    def _explaining(self) -> Iterator[None]:
        try:
            yield
        except (OSError, sqlite3.Error) as error:
            raise KitError(
                f"Cannot use {self._path} as a store: {error}. Pass a path on a disk that has "
                "room, and that you may write to."
            ) from error


@contextmanager
def _transaction(path: Path) -> Iterator[sqlite3.Connection]:
    with closing(sqlite3.connect(path, timeout=SECONDS_TO_WAIT)) as database, database:
        yield database


def _encoded(measurement: Measurement) -> str:
    return json.dumps([packed(measurement.numbers), measurement.text, measurement.patches])


def _decoded(content: str) -> Measurement:
    numbers, text, patches = json.loads(content)
    return Measurement(unpacked(numbers), text, tuple(patches))
