"""PyTorch's operations in Triton.

A primitive is one piece of Triton. A composite is written in PyTorch, and is recorded in its turn.
Those that end in `_backward` are what autograd calls for a derivative.
"""

import math
from collections.abc import Callable, Iterable
from typing import NamedTuple

import torch
from torch import Tensor

from kit.kernels.translation.values import (
    INT64,
    Bounds,
    Value,
    computed,
    converted,
    float_type,
    held_as,
    integer_type,
    number,
)

Result = Tensor | tuple[Tensor, Tensor]


def _spanning(numbers: Iterable[int]) -> Bounds:
    ordered = sorted(numbers)
    return Bounds(ordered[0], ordered[-1])


def _at_corners(function: Callable[[int, int], int]) -> Callable[[Bounds, Bounds], Bounds]:
    """The bounds of a function that is monotonic in each argument."""
    return lambda a, b: _spanning(function(x, y) for x in a for y in b)


def _either_sign(a: Bounds) -> Bounds:
    largest = max(-a.low, a.high)
    return Bounds(-largest, largest)


def _quotient(a: Bounds, b: Bounds) -> Bounds:
    return _at_corners(int.__floordiv__)(a, b) if b.low > 0 else _either_sign(a)


def _remainder(a: Bounds, b: Bounds) -> Bounds:
    return Bounds(0, b.high - 1) if b.low > 0 else _either_sign(b)


def _bitwise(*operands: Bounds) -> Bounds:
    limit = 1 << max(end.bit_length() for bounds in operands for end in bounds)
    return Bounds(-limit if min(operands).low < 0 else 0, limit - 1)


class Primitive(NamedTuple):
    code: str
    bounds: Callable[..., Bounds] = lambda *_: INT64  # of an integer result, from the operands'
    on_floats: str = ""  # where that differs


PRIMITIVES = {
    "add": Primitive("{} + {}", _at_corners(int.__add__)),
    "sub": Primitive("{} - {}", _at_corners(int.__sub__)),
    "mul": Primitive("{} * {}", _at_corners(int.__mul__)),
    "div": Primitive("{} / {}"),
    "neg": Primitive("-{}", lambda a: Bounds(-a.high, -a.low)),
    "abs": Primitive("tl.abs({})", lambda a: Bounds(0, _either_sign(a).high)),
    "floor_divide": Primitive("floor_divide({}, {})", _quotient, "floor_divide_floats({}, {})"),
    "remainder": Primitive("remainder({}, {})", _remainder),
    "fmod": Primitive("{} % {}", lambda a, b: _either_sign(b)),
    "pow": Primitive("integer_power({}, {})", on_floats="power({}, {})"),
    "maximum": Primitive("tl.maximum({}, {})", _at_corners(max), "maximum({}, {})"),
    "minimum": Primitive("tl.minimum({}, {})", _at_corners(min), "minimum({}, {})"),
    "where": Primitive("tl.where({}, {}, {})", lambda a, b: _spanning(a + b)),
    "eq": Primitive("{} == {}"),
    "ne": Primitive("{} != {}"),
    "lt": Primitive("{} < {}"),
    "le": Primitive("{} <= {}"),
    "gt": Primitive("{} > {}"),
    "ge": Primitive("{} >= {}"),
    "bitwise_and": Primitive("{} & {}", _bitwise),
    "bitwise_or": Primitive("{} | {}", _bitwise),
    "bitwise_xor": Primitive("{} ^ {}", _bitwise),
    "bitwise_not": Primitive("~{}", lambda a: Bounds(~a.high, ~a.low)),
    "bitwise_left_shift": Primitive("shift_left({}, {})"),
    "bitwise_right_shift": Primitive("shift_right({}, {})"),
    "exp": Primitive("tl.exp({})"),
    "exp2": Primitive("tl.exp2({})"),
    "expm1": Primitive("expm1({})"),
    "log": Primitive("tl.log({})"),
    "log2": Primitive("tl.log2({})"),
    "log1p": Primitive("log1p({})"),
    "sqrt": Primitive("sqrt({})"),
    "sin": Primitive("tl.sin({})"),
    "cos": Primitive("tl.cos({})"),
    "erf": Primitive("tl.erf({})"),
    "tanh": Primitive("tanh({})"),
    "sigmoid": Primitive("sigmoid({})"),
    "floor": Primitive("tl.floor({})"),
    "ceil": Primitive("tl.ceil({})"),
    "round": Primitive("round_to_even({})"),
}
ALIASES = {
    "clamp_min": "maximum",
    "clamp_max": "minimum",
    "lshift": "bitwise_left_shift",
    "rshift": "bitwise_right_shift",
}
COMPARISONS = frozenset({"eq", "ne", "lt", "le", "gt", "ge"})
DIVISIONS = frozenset({"floor_divide", "remainder", "fmod"})
ROUNDINGS = frozenset({"floor", "ceil", "round"})
ON_BOOLS = frozenset({"bitwise_and", "bitwise_or", "bitwise_xor", "bitwise_not", "where"})


def takes(name: str, count: int) -> bool:
    """Whether `name` is a primitive of so many operands."""
    return name in PRIMITIVES and PRIMITIVES[name].code.count("{}") == count


def apply(name: str, dtype: torch.dtype, *operands: Value) -> Value:
    """The primitive `name`, on operands that PyTorch has promoted to `dtype`."""
    simpler = _simplified(name, dtype, operands)
    if simpler is not None:
        return simpler
    condition = operands[:1] if name == "where" else ()
    operands = operands[len(condition) :]

    code, bounds_of, on_floats = PRIMITIVES[name]
    bounds = INT64
    if dtype.is_floating_point:
        code = on_floats or code
        held = float_type(dtype)
    elif dtype == torch.bool and name in ON_BOOLS:
        held = dtype
    else:
        given = [operand.bounds for operand in operands]
        bounds = Bounds(0, 1) if name in COMPARISONS else bounds_of(*given)
        held = integer_type(bounds, *given)

    operands = (*condition, *(held_as(operand, held) for operand in operands))
    if name in COMPARISONS:
        return computed(code, torch.bool, *operands)
    if name == "div" and held == torch.float32:
        code = _division(*operands)
    return converted(computed(code, held, *operands, bounds=bounds), dtype)


def _division(dividend: Value, divisor: Value) -> str:
    """On a GPU `/` may be a little low, and the floor of 3 / 3 would then name another block."""
    if "score" not in dividend.reads | divisor.reads:
        return "tl.div_rn({}, {})"
    return "{} / {}" if divisor.reads else "{} * (1 / {})"


def _simplified(name: str, dtype: torch.dtype, operands: tuple[Value, ...]) -> Value | None:
    """A derivative starts with `1 * x`, and FlexAttention's `and_masks` with `True & x`."""
    if name == "bitwise_not" and isinstance(operands[0].given, bool):
        return number(not operands[0].given)
    if name in ROUNDINGS and not dtype.is_floating_point:
        return operands[0]
    if name == "add" and all(one.code == PRIMITIVES["where"].code for one in operands):
        return _joined_branches(dtype, *operands) or _joined_branches(dtype, *operands[::-1])
    neutral = {"mul": "1.0", "bitwise_and": "True", "bitwise_or": "False"}.get(name)
    others = [operand for operand in operands if operand.code != neutral]
    if len(others) == 1 < len(operands):
        return others[0] if others[0].given is None else converted(others[0], dtype)
    return None


def _joined_branches(dtype: torch.dtype, first: Value, second: Value) -> Value | None:
    """`where(c, x, 0) + where(c, 0, y)` as one choice. Autograd makes that sum of a `where`."""
    condition, x, after_x = first.operands
    same_condition, before_y, y = second.operands
    if condition is not same_condition or after_x.given != 0 or before_y.given != 0:
        return None
    if x.code == y.code == "1.0":
        return x
    return apply("where", dtype, condition, x, y)


def _clamp(x: Tensor, min: Tensor | None = None, max: Tensor | None = None) -> Tensor:
    if min is not None:
        x = x.clamp_min(min)
    return x if max is None else x.clamp_max(max)


def _divide(a: Tensor, b: Tensor, rounding_mode: str | None = None) -> Tensor:
    if rounding_mode is None:
        return a / b
    if rounding_mode == "floor":
        return a // b
    return (a / b).trunc() if torch.result_type(a, b).is_floating_point else (a - a.fmod(b)) // b


def _sign(x: Tensor) -> Tensor:
    return (x > 0).to(x.dtype) - (x < 0).to(x.dtype)


def _log_sigmoid(x: Tensor) -> Tensor:
    return x.clamp(max=0) - (-x.abs()).exp().log1p()


def _softplus(x: Tensor, beta: float = 1, threshold: float = 20) -> Tensor:
    return torch.where(x * beta > threshold, x, (x * beta).exp().log1p() / beta)


def _softplus_backward(grad: Tensor, x: Tensor, beta: float, threshold: float) -> Tensor:
    return torch.where(x * beta > threshold, grad, grad * (x * beta).sigmoid())


def _logaddexp(a: Tensor, b: Tensor) -> Tensor:
    gap = torch.where(a == b, 0, (a - b).abs())  # also where both are -inf
    return torch.maximum(a, b) + (-gap).exp().log1p()


COMPOSITES: dict[str, Callable[..., Result]] = {
    "add": lambda a, b, alpha: a + alpha * b,
    "sub": lambda a, b, alpha: a - alpha * b,
    "rsub": lambda a, b, alpha=1: torch.sub(b, a, alpha=alpha),
    "div": _divide,
    "reciprocal": lambda x: torch.div(1.0, x),
    "rsqrt": lambda x: x.sqrt().reciprocal(),
    "log10": lambda x: x.log() / math.log(10),
    "logaddexp": _logaddexp,
    "trunc": lambda x: torch.where(x < 0, x.ceil(), x.floor()),
    "sign": _sign,
    "sgn": _sign,
    "isnan": lambda x: x != x,
    "isinf": lambda x: x.abs() == math.inf,
    "isneginf": lambda x: x == -math.inf,
    "clamp": _clamp,
    "lerp": lambda a, b, weight: a + weight * (b - a),
    "masked_fill": lambda x, mask, fill: torch.where(mask, fill, x).to(x.dtype),
    "fill": lambda x, value: (torch.zeros_like(x) + value).to(x.dtype),
    "copy": lambda x, source, non_blocking=False: source.to(x.dtype),
    "logical_and": lambda a, b: a.bool() & b.bool(),
    "logical_or": lambda a, b: a.bool() | b.bool(),
    "logical_xor": lambda a, b: a.bool() ^ b.bool(),
    "logical_not": lambda x: ~x.bool(),
    "relu": lambda x: x.clamp(min=0),
    "threshold_backward": lambda grad, x, threshold: torch.where(x <= threshold, 0, grad),
    "leaky_relu": lambda x, slope=0.01: torch.where(x > 0, x, x * slope),
    "leaky_relu_backward": lambda grad, x, slope, _: torch.where(x > 0, grad, grad * slope),
    "softplus": _softplus,
    "softplus_backward": _softplus_backward,
    "log_sigmoid_forward": lambda x: (_log_sigmoid(x), x.new_zeros(())),
    "log_sigmoid_backward": lambda grad, x, _: grad * (-x).sigmoid(),
    "silu": lambda x: x * x.sigmoid(),
    "tanh_backward": lambda grad, y: grad * (1 - y * y),
    "sigmoid_backward": lambda grad, y: grad * y * (1 - y),
}
