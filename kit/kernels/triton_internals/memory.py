"""The memory that a launch may touch. An address outside it would crash Python."""

import gc
from collections.abc import Iterable, Iterator
from functools import cached_property

import numpy as np
import torch

from kit.errors import KitError


class Memory:
    """The storages of a launch's tensors, and those that a table of addresses leads it to."""

    def __init__(self, tensors: Iterable[torch.Tensor]) -> None:
        self._storages = {_addresses_of(x) for x in tensors}
        self._has_table = False

    def split(
        self, pointers: np.ndarray, live: np.ndarray, itemsize: int, verb: str
    ) -> Iterator[tuple[range, np.ndarray]]:
        """Each storage that the `live` lanes of `pointers` reach, with the lanes that do."""
        while True:
            addresses = pointers[live]
            if addresses.size == 0:
                return
            if int(np.bitwise_or.reduce(addresses)) % itemsize:
                raise KitError(f"The kernel {verb} {itemsize} bytes at a misaligned address.")
            storage = _holding(int(addresses.min()), itemsize, self._storages)
            if storage and int(addresses.max()) + itemsize <= storage.stop:
                yield storage, live
                return
            # Only pointers from a table can lead into several tensors at once.
            if not storage or not self._has_table:
                raise KitError(
                    f"The kernel {verb} outside its tensors. Look for a missing mask or a wrong "
                    "stride."
                )
            inside = pointers + itemsize <= storage.stop
            yield storage, live & inside
            live = live & ~inside

    def admit(self, addresses: np.ndarray) -> None:
        """The kernel has made pointers of these integers, so their tensors are its own too."""
        self._has_table = True
        left = np.unique(addresses[addresses != 0])
        while left.size:
            address = int(left[0])
            storage = _holding(address, 1, self._storages) or _holding(address, 1, self._alive)
            if storage:
                self._storages.add(storage)
            left = left[left >= storage.stop] if storage else left[1:]

    @cached_property
    def _alive(self) -> dict[range, torch.Tensor]:
        """Every tensor of the process. An address says nothing else about whose it is."""
        tensors = [x for x in gc.get_objects() if type(x) in (torch.Tensor, torch.nn.Parameter)]
        plain = [x for x in tensors if x.is_cpu and torch._C._has_storage(x)]
        return {_addresses_of(x): x for x in plain if not torch._is_functional_tensor(x)}


def _addresses_of(x: torch.Tensor) -> range:
    storage = x.untyped_storage()
    return range(storage.data_ptr(), storage.data_ptr() + storage.nbytes())


def _holding(address: int, itemsize: int, storages: Iterable[range]) -> range | None:
    """Storages may overlap, as those made from one NumPy array do. This takes the longest."""
    found = [one for one in storages if one.start <= address <= one.stop - itemsize]
    return max(found, key=lambda one: one.stop, default=None)
