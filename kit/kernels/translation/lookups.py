"""Reading a table, and the errors that PyTorch would raise where a kernel cannot."""

from dataclasses import dataclass, replace
from typing import NamedTuple

import torch
from torch import Tensor

from kit.kernels.translation.operations import apply
from kit.kernels.translation.values import (
    Bounds,
    Value,
    computed,
    float_type,
    held_as,
    integer_type,
    number,
)


class Check(NamedTuple):
    """A mistake that the bounds do not rule out. It counts only if it `fails` for a visible key."""

    fails: Value
    mistake: str


@dataclass(frozen=True)
class Row:
    """A table, with the `indices` of its first axes."""

    table: Tensor
    pointer: Value  # to a contiguous copy, with one entry on each axis that `table` expands
    indices: tuple[Value, ...] = ()

    @classmethod
    def whole(cls, table: Tensor) -> "Row":
        stored = table.detach()[tuple(slice(None if step else 1) for step in table.stride())]
        return cls(table, Value("", table.dtype, given=stored.contiguous()))

    @property
    def shape(self) -> torch.Size:
        return self.table.shape[len(self.indices) :]

    @property
    def storage(self) -> int:
        return self.table.untyped_storage().data_ptr()

    def at(self, index: Value) -> "Row":
        if not self.shape or not self.shape[0]:
            raise IndexError(f"a table of shape {list(self.table.shape)} has no such entry")
        return replace(self, indices=(*self.indices, index))

    def entry(self) -> Value:
        """The value, once each axis has its index."""
        axes = zip(self.indices, self.table.shape, self.table.stride(), strict=True)
        offset = None
        for index, size, step in axes:
            if not step:
                continue
            place = _inside(index, size)
            if offset is not None:
                start = apply("mul", torch.int64, offset, number(size))
                place = apply("add", torch.int64, start, place)
            offset = place

        dtype = self.table.dtype
        loaded = computed("tl.load({} + {})", dtype, self.pointer, offset or number(0))
        if dtype.is_floating_point:
            return held_as(loaded, float_type(dtype))
        return loaded if dtype == torch.bool else held_as(loaded, integer_type(loaded.bounds))

    def checks(self) -> list[Check]:
        found = []
        for axis, (index, size) in enumerate(zip(self.indices, self.table.shape, strict=True)):
            if index.bounds.within(Bounds(-size, size - 1)):
                continue
            below = apply("lt", torch.int64, index, number(-size))
            above = apply("ge", torch.int64, index, number(size))
            mistake = f"indexes past an end of axis {axis} in a table of {list(self.table.shape)}"
            found.append(Check(apply("bitwise_or", torch.bool, below, above), mistake))
        return found


def divisor_checks(divisor: Value) -> list[Check]:
    if divisor.bounds.low > 0 or divisor.bounds.high < 0:
        return []
    return [Check(apply("eq", torch.int64, divisor, number(0)), "divides an integer by zero")]


def _inside(index: Value, size: int) -> Value:
    if index.bounds.within(Bounds(0, size - 1)):
        return index
    held = integer_type(index.bounds, Bounds(0, size))
    operands = held_as(index, held), held_as(number(size), held)
    return computed("inside({}, {})", held, *operands, bounds=Bounds(0, size - 1))
