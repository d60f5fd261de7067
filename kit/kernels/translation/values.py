"""The values that a recorded function computes, each as a piece of Triton on other values.

A kernel holds a value as bool, int32, int64, fp32 or fp64. Each integer carries its least and its
greatest value. So PyTorch's int64 runs in int32 wherever that cannot overflow, and most lookups
are known to stay inside their tables.
"""

from dataclasses import dataclass
from typing import TYPE_CHECKING, NamedTuple

import torch
from torch import Tensor

if TYPE_CHECKING:
    from triton import JITFunction

Number = bool | int | float
ROUNDINGS = {torch.float16: "round_to_float16({})", torch.bfloat16: "round_to_bfloat16({})"}


class Bounds(NamedTuple):
    """Both ends are included."""

    low: int
    high: int

    @classmethod
    def of(cls, dtype: torch.dtype) -> "Bounds":
        if dtype == torch.bool:
            return cls(0, 1)
        limits = torch.iinfo(torch.int64 if dtype.is_floating_point else dtype)
        return cls(limits.min, limits.max)

    def within(self, other: "Bounds") -> bool:
        return other.low <= self.low and self.high <= other.high


INT32 = Bounds.of(torch.int32)
INT64 = Bounds.of(torch.int64)


@dataclass(frozen=True, eq=False)
class Value:
    """`code` has a `{}` for each operand. It is empty if the kernel is `given` the value."""

    code: str
    dtype: torch.dtype
    operands: tuple["Value", ...] = ()
    bounds: Bounds = INT64
    reads: frozenset[str] = frozenset()  # the function's arguments that it depends on
    given: "Number | Tensor | JITFunction | None" = None


def argument(name: str, dtype: torch.dtype, bounds: Bounds = INT64) -> Value:
    return Value(name, dtype, bounds=bounds, reads=frozenset({name}))


def number(value: Number, *, fixed: bool = False) -> Value:
    """It reaches the kernel at run time, unless it is `fixed` in the source, as a bool is."""
    if isinstance(value, bool):
        return Value(repr(value), torch.bool, bounds=Bounds(value, value), given=value)
    code = literal(value) if fixed else ""
    if isinstance(value, float):
        return Value(code, torch.float64, given=value)
    bounds = Bounds(value, value)
    return Value(code, integer_type(bounds), bounds=bounds, given=value)


def literal(value: Number) -> str:
    text = repr(value)
    return f'float("{text}")' if text in ("inf", "-inf", "nan") else text


def computed(code: str, dtype: torch.dtype, *operands: Value, bounds: Bounds = INT64) -> Value:
    reads = frozenset[str]().union(*(operand.reads for operand in operands))
    limits = Bounds.of(dtype)
    return Value(code, dtype, operands, bounds if bounds.within(limits) else limits, reads)


def integer_type(*bounds: Bounds) -> torch.dtype:
    return torch.int32 if all(one.within(INT32) for one in bounds) else torch.int64


def float_type(dtype: torch.dtype) -> torch.dtype:
    return torch.promote_types(dtype, torch.float32)


def held_as(value: Value, dtype: torch.dtype) -> Value:
    """`value` after Triton's own cast."""
    if value.dtype == dtype:
        return value
    if isinstance(value.given, Number):
        kind = float if dtype.is_floating_point else bool if dtype == torch.bool else int
        same = number(kind(value.given), fixed=bool(value.code))
        return Value(same.code, dtype, bounds=same.bounds, given=same.given)
    if dtype == torch.bool:
        return computed("{} != 0", dtype, value)
    name = str(dtype).replace("torch.", "tl.")
    # What depends on no argument may be a plain number in a cell, which has no `to`.
    code = f"{{}}.to({name})" if value.reads else f"tl.cast({{}}, {name})"
    bounds = INT64 if value.dtype.is_floating_point else value.bounds
    return computed(code, dtype, value, bounds=bounds)


def converted(value: Value, dtype: torch.dtype) -> Value:
    """`value` after PyTorch's cast, which rounds or wraps it as a tensor of `dtype` would."""
    if dtype == torch.bool:
        return held_as(value, dtype)
    if dtype.is_floating_point:
        value = held_as(value, float_type(dtype))
        return computed(ROUNDINGS[dtype], value.dtype, value) if dtype in ROUNDINGS else value
    if value.dtype.is_floating_point:
        value = held_as(value, torch.int64)
    if not value.bounds.within(Bounds.of(dtype)):
        value = held_as(value, dtype)
    return value if value.dtype == torch.int64 else held_as(value, torch.int32)
