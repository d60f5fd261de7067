"""The device functions that translated code calls, where Triton's own differ from PyTorch's."""

import triton
import triton.language as tl


@triton.jit
def inside(index, size):
    """A place on an axis of a table. A negative index counts from the end.

    The table is read for hidden keys too, so an index beyond an end reads that end.
    """
    index = tl.where(index < 0, index + size, index)
    return tl.minimum(tl.maximum(index, 0), size - 1)


@triton.jit
def floor_divide(a, b):
    """Python's `//`, which rounds down. Triton's rounds towards zero."""
    rest = a % b
    return a // b - ((rest != 0) & ((rest < 0) != (b < 0))).to(rest.dtype)


@triton.jit
def remainder(a, b):
    """Python's `%`, which has the sign of `b`. Triton's has that of `a`."""
    rest = a % b
    return tl.where((rest != 0) & ((rest < 0) != (b < 0)), rest + b, rest)


@triton.jit
def floor_divide_floats(a, b):
    return tl.floor((a - remainder(a, b)) / b + 0.5)


@triton.jit
def shift_left(x, bits):
    return tl.where((bits >= 0) & (bits < 64), tl.cast(x, tl.int64) << (bits & 63), 0)


@triton.jit
def shift_right(x, bits):
    return tl.cast(x, tl.int64) >> tl.where((bits >= 0) & (bits < 64), bits, 63)


@triton.jit
def integer_power(base, exponent):
    """By repeated squaring. Past 63, only an exponent's parity counts, unless it overflows."""
    square = tl.cast(base, tl.int64)
    bits = tl.where((exponent >= 0) & (exponent < 64), exponent, 64 + (exponent & 1))
    result = tl.where((exponent >= 0) | (tl.abs(square) == 1), 1, 0).to(tl.int64)
    for bit in tl.static_range(7):
        result = result * tl.where(((bits >> bit) & 1) == 1, square, 1)
        square = square * square
    return result


@triton.jit
def power(base, exponent):
    """Squares and square roots are exact, as they are in PyTorch."""
    ones = tl.zeros_like(base + exponent) + 1
    base, exponent = base * ones, exponent * ones
    size = tl.exp2(exponent * tl.log2(tl.abs(base)))
    signed = tl.where(exponent % 2 == 0, size, -size)
    of_negative = tl.where(exponent == tl.floor(exponent), signed, float("nan"))
    result = tl.where(base < 0, of_negative, size)
    result = tl.where(exponent == 0.5, sqrt(base), result)
    result = tl.where(exponent == 1, base, result)
    result = tl.where(exponent == 2, base * base, result)
    return tl.where((exponent == 0) | (base == 1), 1.0, result)


@triton.jit
def sqrt(x):
    """Rounded correctly. In fp32, `tl.sqrt` is an approximation."""
    x = x + 0.0
    return tl.sqrt_rn(x) if x.dtype == tl.float32 else tl.sqrt(x)


@triton.jit
def maximum(a, b):
    return tl.maximum(a, b, propagate_nan=tl.PropagateNan.ALL)


@triton.jit
def minimum(a, b):
    return tl.minimum(a, b, propagate_nan=tl.PropagateNan.ALL)


@triton.jit
def sigmoid(x):
    return 1 / (1 + tl.exp(-x))


@triton.jit
def log1p(x):
    """A series near zero, where 1 + x would lose the digits of x."""
    series = x * (1 - x * (1 / 2 - x * (1 / 3 - x * (1 / 4 - x * (1 / 5)))))
    return tl.where(tl.abs(x) < 0.06, series, tl.log(1 + x))


@triton.jit
def expm1(x):
    """A series near zero, where e^x - 1 cancels."""
    series = x * (1 + x * (1 / 2 + x * (1 / 6 + x * (1 / 24 + x * (1 / 120)))))
    return tl.where(tl.abs(x) < 0.15, series, tl.exp(x) - 1)


@triton.jit
def round_to_even(x):
    below = tl.floor(x)
    rest = x - below
    return tl.where((rest > 0.5) | ((rest == 0.5) & (below % 2 != 0)), below + 1, below)


@triton.jit
def round_to_float16(x):
    return tl.cast(x, tl.float16).to(tl.float32)


@triton.jit
def round_to_bfloat16(x):
    """On the bits, because neither a T4 nor the interpreter rounds to bfloat16."""
    bits = tl.cast(x, tl.float32).to(tl.int32, bitcast=True)
    rounded = (bits + 0x7FFF + ((bits >> 16) & 1)) >> 16 << 16
    return tl.where(x == x, rounded.to(tl.float32, bitcast=True), x)


@triton.jit
def times_distance(slope, q_idx, kv_idx):
    """slope * (q_idx - kv_idx), in one instruction for each score where plain code takes three.

    In a tile of the matrix units, bits 1 and 2 of a column say which thread holds it. The other
    bits are a constant in each register, and the rest of the distance is the same along a row.
    """
    own = tl.arange(0, (q_idx - kv_idx).shape[1])[None, :] & ~0b110
    step = -slope
    if kv_idx.shape[1] == 1:  # the queries are the columns
        rest = (q_idx - own) - kv_idx
        step = slope
    elif kv_idx.shape[1] <= 64:
        rest = q_idx - (kv_idx - own)
    else:  # in so wide a tile, the compiler finds the shared part only in this form
        own = kv_idx & (kv_idx.shape[1] - 1) & ~0b110
        rest = q_idx - (kv_idx ^ own)
    return tl.fma(step, own.to(tl.float32), slope * rest.to(tl.float32))
