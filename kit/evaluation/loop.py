"""The one loop of `compare_methods`, `compare_answers` and `passkey`: each row on each item.

It applies the methods, shows progress, keeps a store, and shares the items between ranks.
"""

import itertools
import uuid
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace

from torch import Tensor, nn

from kit.display.progress import progress
from kit.errors import KitError, check_flag, warn_user
from kit.evaluation.fingerprints import Fingerprints
from kit.evaluation.methods import Method, patches_for, reads_batch, takes_document
from kit.evaluation.provenance import patch_facts
from kit.evaluation.ranks import Ranks, joined
from kit.evaluation.store import Entry, Measurement, Store
from kit.model.changes import entered, snapshot
from kit.patches.edit_attention import numbering_texts
from kit.patches.patch import Patch, active_patches, pinning
from kit.writing import PathLike

Cell = tuple[int, int]  # the index of a row, and that of an item


@dataclass(frozen=True)
class Item:
    """A document, a question or a trial."""

    ids: Tensor  # [T]: what a method may see of it
    batch: int  # its number, as an edit gets it
    rest: object = None  # whatever else its measurements depend on


@dataclass(frozen=True)
class Row:
    """`measure` takes an item's index, and runs under the patches of `method`."""

    label: str
    method: Method | None
    measure: Callable[[int], Measurement]
    settings: object  # whatever else its measurements depend on


def measure_all(
    model: nn.Module,
    rows: Sequence[Row],
    items: Sequence[Item],
    *,
    store: PathLike | None,
    distributed: bool = False,
) -> list[list[Measurement]]:
    """For each row, its measurement of each item. Use it inside `all_or_nothing`.

    After an interrupt, the lists have only the first items, on which every row was finished. But
    if a store has those, or there are none, the interrupt goes on up.
    """
    with pinning(model), joined(check_flag("distributed", distributed)) as ranks:
        run = _Run(model, rows, items, ranks, None if store is None else Store(store))
        restore = snapshot(model)
        try:
            run.measure_what_is_missing()
        except KeyboardInterrupt:
            restore()
            if run.flush() or distributed or not any(run.finished()):
                raise
        finally:
            run.flush()
    return run.finished()


class _Run:
    def __init__(
        self,
        model: nn.Module,
        rows: Sequence[Row],
        items: Sequence[Item],
        ranks: Ranks,
        store: Store | None,
    ) -> None:
        self.store = store
        self._model = model
        self._rows = rows
        self._items = items
        self._ranks = ranks
        # These are made first, so that a bad method is refused before anything is measured.
        self._patches = [_patches_for_all_items(model, row.method) for row in rows]
        self._measured: dict[Cell, Measurement] = {}
        self._keys: dict[Cell, str] = {}
        self._series: dict[int, str] = {}  # by row

    def measure_what_is_missing(self) -> None:
        """Item by item, so that at any moment the rows have been measured on the same ones."""
        if self.store is not None or self._ranks.size > 1:
            self._make_keys()
        if self.store is not None:
            self._recall(self.store)
        missing = [item for item in range(len(self._items)) if self._missing_rows(item)]
        if self._ranks.size > 1:  # so that the items of one round take about as long
            missing.sort(key=self._length)

        done = len(self._items) - len(missing)
        hidden = self._ranks.rank > 0
        with progress(total=len(self._items), initial=done, unit="item", hidden=hidden) as bar:
            for _, measured in self._ranks.share(self._finish_item, missing):
                self._measured |= measured
                bar.update()

    def flush(self) -> bool:
        """Whether a store has all that was measured, once it has been given what it lacked."""
        if self.store is not None and self.store.unwritten:
            self.store.add({})
        return self.store is not None and not self.store.unwritten

    def finished(self) -> list[list[Measurement]]:
        indices = range(len(self._items))
        whole = list(itertools.takewhile(lambda item: not self._missing_rows(item), indices))
        return [[self._measured[row, item] for item in whole] for row in range(len(self._rows))]

    def _missing_rows(self, item: int) -> list[int]:
        return [row for row in range(len(self._rows)) if (row, item) not in self._measured]

    def _length(self, item: int) -> int:
        return len(self._items[item].ids)

    def _finish_item(self, item: int) -> dict[Cell, Measurement]:
        measured = {}
        for row in self._missing_rows(item):
            measured[row, item] = self._measure((row, item))
            self._keep((row, item), measured[row, item])
        return measured

    def _keep(self, cell: Cell, measurement: Measurement) -> None:
        if self.store is not None:
            row, _ = cell
            self.store.add({self._keys[cell]: Entry(self._series[row], measurement)})

    def _measure(self, cell: Cell) -> Measurement:
        row_index, item_index = cell
        row = self._rows[row_index]
        item = self._items[item_index]
        patches = self._patches[row_index]
        with ExitStack() as stack:
            stack.enter_context(entered(*patches))
            stack.enter_context(numbering_texts(self._model, [item.batch]))
            if row.method is not None and takes_document(row.method):
                # These edits come later than the numbering, so their `batch` is 0.
                patches = patches_for(self._model, row.method, input_ids=item.ids.clone())
                stack.enter_context(entered(*patches))
            measurement = row.measure(item_index)
        return replace(measurement, patches=tuple(patch_facts(patches)))

    def _make_keys(self) -> None:
        """A key is a digest of all that one measurement is known to depend on."""
        prints = Fingerprints(self._model)
        model = prints.of_model()
        items = [prints.of(item.ids, item.rest) for item in self._items]
        self._check_ranks_agree(model, items)

        active = active_patches(self._model)
        own = []
        for row, patches in zip(self._rows, self._patches, strict=True):
            # The patch says all about a scaling, whatever the length that it was asked to reach.
            function = row.method if callable(row.method) else None
            code = Fingerprints(self._model).of_code(active, function, patches)
            own.append(prints.of(model, code, row.settings))

        for index, digests in enumerate(zip(*self._ranks.gather(own), strict=True)):
            if len(set(digests)) > 1:
                self._check_ranks_measure_alike(index)
            is_numbered = reads_batch(self._model, [*active, *self._patches[index]])
            for item, content in enumerate(items):
                number = self._items[item].batch if is_numbered else None
                self._keys[index, item] = prints.of(digests[0], content, number)

    def _check_ranks_agree(self, model: str, items: list[str]) -> None:
        facts = {
            "model, or the versions of its libraries": model,
            "texts": items,
            "methods": [row.label for row in self._rows],
            "use of store=": self.store is None,
        }
        first, *others = self._ranks.gather(facts)
        for rank, theirs in enumerate(others, start=1):
            for name in facts:
                if theirs[name] != first[name]:
                    raise KitError(
                        f"Rank {rank} differs from rank 0 in its {name}. Make the same call on "
                        "every rank, with all the texts. The kit shares them out."
                    )

    def _check_ranks_measure_alike(self, row: int) -> None:
        """For a row that captures other values on each rank, which may only be its device."""
        cell = row, max(range(len(self._items)), key=self._length)
        first, *others = self._ranks.gather(self._measure(cell))
        if not all(map(first.agrees_with, others)):
            raise KitError(
                f"The ranks get different figures for {self._rows[row].label!r}. Give it the same "
                "settings on every rank, and seed any random numbers."
            )

    def _recall(self, store: Store) -> None:
        """Take what the store has, once one item of each series has come out the same again."""
        found: dict[str, Entry] = {}
        for entries in self._ranks.gather(store.find(self._keys.values())):  # disks may differ
            found |= entries
        stored = {cell: found[key] for cell, key in self._keys.items() if key in found}
        samples = self._samples(stored)

        checks = self._ranks.share(self._measure, list(samples))
        bar = progress(checks, total=len(samples), desc="checking the store", unit="item")
        stale = {}
        for sample, again in bar:
            row, _ = sample
            series = stored[sample].series
            if not again.agrees_with(stored[sample].measurement):
                store.drop(series)
                stale[sample] = again
                continue
            self._measured |= {cell: stored[cell].measurement for cell in samples[sample]}
            if self._series.setdefault(row, series) != series:
                store.merge(series, into=self._series[row])

        new_series, *_ = self._ranks.gather([uuid.uuid4().hex for _ in self._rows])
        self._series = dict(enumerate(new_series)) | self._series
        for cell, measurement in stale.items():
            self._measured[cell] = measurement
            self._keep(cell, measurement)
        if stale:
            labels = dict.fromkeys(repr(self._rows[row].label) for row, _ in stale)
            warn_user(
                f"The stored figures of {', '.join(labels)} do not come out the same now, so they "
                "are measured again. If a method draws random numbers, seed them inside it."
            )

    def _samples(self, stored: Mapping[Cell, Entry]) -> dict[Cell, list[Cell]]:
        """The cells of each row and series, by the longest. A change shows soonest in that."""
        groups: dict[tuple[int, str], list[Cell]] = defaultdict(list)
        for row, item in sorted(stored, key=lambda cell: self._length(cell[1])):
            groups[row, stored[row, item].series].append((row, item))
        return {cells[-1]: cells for cells in groups.values()}


def _patches_for_all_items(model: nn.Module, method: Method | None) -> list[Patch]:
    return [] if method is None or takes_document(method) else patches_for(model, method)
