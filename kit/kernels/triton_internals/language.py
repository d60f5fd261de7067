"""What each step of a rewritten Triton function means, by the rules of Triton's code generator.

A value is either a `tl.tensor`, whose handle holds a NumPy array, or a constant. Constants are
plain Python values here, where the compiler wraps them in `tl.constexpr`.
"""

import functools
import operator
import sys
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from types import FunctionType
from typing import Any, TypeAlias

import triton.language as tl
from triton.language.extra import libdevice
from triton.language.extra.cuda import libdevice as cuda_libdevice

from kit.kernels.observer import Hint, NotInterpreted
from kit.kernels.triton_internals import floats
from kit.kernels.triton_internals.builder import Builder
from kit.kernels.triton_internals.compiler import Jitted, compilable
from kit.kernels.triton_internals.reductions import BlockAsCondition, Semantic, elementwise
from kit.kernels.triton_internals.rewriting import rewrite

Value: TypeAlias = Any  # whatever a kernel's expression gives: a tensor, a number, a module...


class StaticAssertion(AssertionError):
    """A `tl.static_assert` in the kernel itself, which rules out a config of an autotuned one."""


def interpreted(function: Jitted) -> FunctionType:
    BUILDER.observer.calling(function.fn)
    if "_kit_interpreted" not in vars(function):
        function._kit_interpreted = rewrite(compilable(function), sys.modules[__name__])
    return function._kit_interpreted


BUILDER = Builder()
SEMANTIC = Semantic(BUILDER, interpreted)


def plain(value: Value) -> Value:
    if isinstance(value, tl.constexpr):
        return plain(value.value)
    if isinstance(value, (tl.tuple, list)):
        return tuple(map(plain, value))
    return value


def variable(value: Value) -> Value:
    """A number that is assigned to a name is no constant any more, but 32 bits wide."""
    if isinstance(value, tuple):
        return same_kind_of_tuple(value, map(variable, value))
    return SEMANTIC.to_tensor(plain(value), check_type=False)


def same_kind_of_tuple(like: tuple[Value, ...], items: Iterable[Value]) -> tuple[Value, ...]:
    return getattr(like, "_make", tuple)(items)


def attribute(owner: Value, name: str) -> Value:
    if name == "T" and isinstance(owner, tl.tensor):
        return SEMANTIC.permute(owner, (1, 0))
    if name == "value":  # of a constant
        return plain(getattr(owner, name, owner))
    found = getattr(owner, name)
    # x.sum is tl.sum, which under TRITON_INTERPRET is hidden in a wrapper.
    method = vars(tl).get(name) if isinstance(owner, tl.tensor) else found
    if isinstance(method, Jitted) and isinstance(owner, tl.core.base_value):
        return partial(call, method, owner)
    return plain(found)


class Indexed:
    def __init__(self, value: Value) -> None:
        self.value = value

    def __getitem__(self, index: Value) -> Value:
        if isinstance(self.value, tl.tensor):
            return self.value.__getitem__(index, _semantic=SEMANTIC)
        return plain(self.value[index])


def call(function: Value, /, *args: Value, **kwargs: Value) -> Value:
    if isinstance(function, Jitted):
        try:
            return interpreted(function)(*args, **kwargs)
        except StaticAssertion as error:  # the autotuner does not forgive one in a device function
            raise AssertionError(*error.args) from error
    function = _STAND_INS.get(id(function), function)
    if tl.core.is_builtin(function):
        kwargs["_semantic"] = SEMANTIC
    return plain(function(*args, **kwargs))


def unary(name: str, operand: Value) -> Value:
    if isinstance(operand, tl.tensor):
        return getattr(operand, f"__{name}__")(_semantic=SEMANTIC)
    return getattr(operator, f"__{name}__")(operand)


def binary(name: str, left: Value, right: Value) -> Value:
    if isinstance(left, tl.tensor):
        return getattr(left, f"__{name}__")(right, _semantic=SEMANTIC)
    if isinstance(right, tl.tensor):
        return getattr(right, f"__r{name}__")(left, _semantic=SEMANTIC)
    return getattr(operator, f"__{name}__")(left, right)


def settles(is_or: bool, operand: Value) -> bool:
    """Whether `operand` alone gives the result of an `and` or an `or`."""
    return not isinstance(operand, tl.tensor) and bool(operand) == is_or


def logical(is_or: bool, left: Value, right: Value) -> Value:
    if not isinstance(left, tl.tensor) or settles(is_or, right):
        return right
    if not isinstance(right, tl.tensor):
        return left
    return SEMANTIC.logical_or(left, right) if is_or else SEMANTIC.logical_and(left, right)


def truth(test: Value) -> bool:
    if not isinstance(test, tl.tensor):
        return bool(test)
    if test.handle.data.size > 1:
        raise BlockAsCondition("A condition must be a scalar. For a block, use tl.where.")
    return bool(floats.decode(test.handle).item())


def side(test: Value, value: Value) -> Value:
    """One side of `a if test else b`."""
    return variable(value) if isinstance(test, tl.tensor) else value


def assertion(test: Value, message: str = "") -> None:
    call(tl.device_assert, test, message)


def entering(file: str, line: int) -> None:
    BUILDER.observer.entering(file, line)


def _loop(
    arg1: Value, arg2: Value = None, step: Value = None, *_: Value, **__: Value
) -> Iterator[tl.tensor]:
    """The index has the widest type among the bounds. The other arguments only tune the loop."""
    bounds = [SEMANTIC.to_tensor(bound) for bound in _bounds(arg1, arg2, step)]
    dtype = functools.reduce(SEMANTIC.integer_promote_impl, [bound.dtype for bound in bounds])
    start, stop, stride = (bound.handle.data.item() for bound in bounds)
    if isinstance(step, tl.tensor) and stride < 0:  # only a constant step can count down
        raise NotInterpreted("a loop whose step is negative and no constant, which is undefined")
    return (SEMANTIC.scalar_constant(index, dtype) for index in range(start, stop, stride))


def _unrolled_loop(arg1: int, arg2: int | None = None, step: int | None = None) -> range:
    return range(*_bounds(arg1, arg2, step))


def _bounds(arg1: Value, arg2: Value, step: Value) -> tuple[Value, Value, Value]:
    start, stop = (0, arg1) if arg2 is None else (arg1, arg2)
    return start, stop, 1 if step is None else step


def _extreme(of_constants: Callable[..., Value], of_tensors: Value, *values: Value) -> Value:
    if not any(isinstance(value, tl.tensor) for value in values):
        return of_constants(*values)
    return functools.reduce(partial(call, of_tensors), values)


def _static_assert(cond: Value, msg: str = "") -> None:
    if not truth(cond):
        raise StaticAssertion(f"A tl.static_assert is false. {msg}".strip())


def _promise(hint: Hint, input: Value, values: int | tuple[int, ...]) -> Value:
    if isinstance(input, tl.tensor):
        step = floats.itemsize(input.dtype.element_ty) if input.dtype.is_ptr() else 1
        claims = values if isinstance(values, tuple) else (values,)
        BUILDER.observer.promising(hint, input.handle.data, claims, step)
    return input


def _map_elementwise(scalar_fn: Jitted, *args: tl.tensor, pack: int = 1) -> Value:
    if pack != 1:
        raise NotInterpreted("tl.map_elementwise with a pack")
    results = elementwise(interpreted(scalar_fn), [SEMANTIC.to_tensor(arg) for arg in args])
    return results[0] if len(results) == 1 else tuple(results)


def _print(*values: Value, **options: Value) -> None:
    shown = [floats.decode(x.handle) if isinstance(x, tl.tensor) else x for x in values]
    print(*shown, **options)


# What to call in place of a function, by its id. Not every callable can be hashed.
_STAND_INS: dict[int, Callable[..., Value]] = {
    id(range): _loop,
    id(tl.range): _loop,
    id(tl.static_range): _unrolled_loop,
    id(tl.condition): lambda arg1, **_: arg1,
    id(min): partial(_extreme, min, tl.minimum),
    id(max): partial(_extreme, max, tl.maximum),
    id(print): _print,
    id(tl.static_print): _print,
    id(tl.static_assert): _static_assert,
    id(tl.multiple_of): partial(_promise, "multiple_of"),
    id(tl.max_contiguous): partial(_promise, "max_contiguous"),
    id(tl.max_constancy): partial(_promise, "max_constancy"),
    id(tl.map_elementwise): _map_elementwise,
    # The portable libdevice has only stubs, which the compiler replaces with a GPU's functions.
    **{
        id(stub): getattr(cuda_libdevice, name)
        for name, stub in vars(libdevice).items()
        if isinstance(stub, FunctionType) and hasattr(cuda_libdevice, name)
    },
}
