"""NVIDIA's libdevice and its one-instruction kin in inline PTX, computed in float64."""

import re
from collections.abc import Callable, Sequence
from functools import reduce

import numpy as np
import torch
import triton.language as tl
from triton.runtime.interpreter import TensorHandle

from kit.kernels.observer import NotInterpreted
from kit.kernels.triton_internals import floats

Function = Callable[..., np.ndarray]


def _through_torch(function: Callable[[torch.Tensor], torch.Tensor]) -> Function:
    return lambda x: function(torch.from_numpy(x)).numpy()


def _norm(*sides: np.ndarray) -> np.ndarray:
    return reduce(np.hypot, sides)


def _round_half_away(x: np.ndarray) -> np.ndarray:
    return np.trunc(x + np.copysign(0.5, x))


def _gamma(x: np.ndarray) -> np.ndarray:
    sign = np.where((x < 0) & (np.floor(x) % 2 == 1), -1, 1)
    return sign * np.exp(FUNCTIONS["lgamma"](x))


def _of_each_word(function: Callable[[str], int]) -> Function:
    """`function` gets the bits of an integer as text, the highest first."""

    def apply(x: np.ndarray) -> np.ndarray:
        words = [f"{word:0{8 * x.itemsize}b}" for word in floats.bits(x).ravel()]
        return np.array([function(word) for word in words], np.uint64).reshape(x.shape)

    return apply


_IN_NUMPY = (
    "abs fabs floor ceil trunc rint sqrt cbrt exp exp2 expm1 log log2 log10 log1p sin cos tan sinh "
    "cosh tanh hypot fmod copysign signbit isnan isinf isfinite ldexp add"
)
_INVERSES = "sin cos tan tan2 sinh cosh tanh"
_IN_TORCH = {
    "erf": "erf", "erfc": "erfc", "erfcx": "erfcx", "erfinv": "erfinv", "lgamma": "gammaln",
    "normcdf": "ndtr", "normcdfinv": "ndtri", "j0": "bessel_j0", "j1": "bessel_j1",
    "y0": "bessel_y0", "y1": "bessel_y1", "cyl_bessel_i0": "i0", "cyl_bessel_i1": "i1",
}  # fmt: skip
FUNCTIONS: dict[str, Function] = {
    **{name: getattr(np, name) for name in _IN_NUMPY.split()},
    **{f"a{name}": getattr(np, f"arc{name}") for name in _INVERSES.split()},
    **{name: _through_torch(getattr(torch.special, its)) for name, its in _IN_TORCH.items()},
    **dict.fromkeys(("pow", "powi"), np.power),
    **dict.fromkeys(("div", "divide"), np.divide),
    **dict.fromkeys(("norm3d", "norm4d"), _norm),
    **dict.fromkeys(("rhypot", "rnorm3d", "rnorm4d"), lambda *sides: 1 / _norm(*sides)),
    "sub": np.subtract,
    "mul": np.multiply,
    "fma": lambda x, y, z: x * y + z,
    "rcp": np.reciprocal,
    "rsqrt": lambda x: 1 / np.sqrt(x),
    "rcbrt": lambda x: 1 / np.cbrt(x),
    "ex2": np.exp2,
    "lg2": np.log2,
    "exp10": lambda x: 10**x,
    "sinpi": lambda x: np.sin(np.pi * x),
    "cospi": lambda x: np.cos(np.pi * x),
    "erfcinv": lambda x: -FUNCTIONS["normcdfinv"](x / 2) / np.sqrt(2),
    "tgamma": _gamma,
    "round": _round_half_away,
    "nearbyint": np.rint,
    "finite": np.isfinite,
    "saturate": lambda x: np.fmin(np.fmax(x, 0), 1),
    "fdim": lambda x, y: np.maximum(x - y, 0),
    "remainder": lambda x, y: x - y * np.rint(x / y),
    "scalbn": np.ldexp,
    **dict.fromkeys(("logb", "ilogb"), lambda x: np.floor(np.log2(np.abs(x)))),
    "popc": _of_each_word(lambda word: word.count("1")),
    "clz": _of_each_word(lambda word: len(word) - len(word.lstrip("0"))),
    "ffs": _of_each_word(lambda word: word[::-1].find("1") + 1),
    "brev": _of_each_word(lambda word: int(word[::-1], 2)),
}
TO_INTEGER = {"rn": np.rint, "rz": np.trunc, "rd": np.floor, "ru": np.ceil}
ONE_INSTRUCTION = re.compile(
    r"\s*(\w+)(?:\.approx|\.full|\.rn|\.ftz)*\.f32\s+\$0((?:,\s*\$\d)+);\s*"
)


def compute(symbol: str, operands: Sequence[TensorHandle], dtype: tl.dtype) -> TensorHandle:
    """`symbol` is a name such as "__nv_fast_expf" or "__nv_float2int_rn"."""
    name, rounding = re.findall(r"(?:__nv_)?(?:fast_)?(\w+?)(?:_(r[nzdu]))?$", symbol)[0]
    arrays = [floats.decode(operand) for operand in operands]
    if "_as_" in name:
        return TensorHandle(arrays[0].view(floats.storage_type(dtype)), dtype)
    if name in ("nextafter", "nextafterf"):  # in its operands' own type
        return floats.encode(np.nextafter(*arrays), dtype)

    arrays = [x.astype(np.float64) if x.dtype.kind == "f" else x for x in arrays]
    if rounding and "2" in name:  # a conversion
        values = TO_INTEGER[rounding](arrays[0]) if dtype.is_int() else arrays[0]
    else:
        values = _function_named(name, symbol)(*arrays)
    if dtype.is_int() and values.dtype.kind == "f":
        return floats.truncate(values, dtype)
    return floats.encode(values, dtype)


def _function_named(name: str, symbol: str) -> Function:
    """A letter or two before or after a function's name give its type."""
    for prefix in ("", "f", "d", "ll"):
        for suffix in ("", "f", "d", "ll"):
            bare = name.removeprefix(prefix).removesuffix(suffix)
            if bare in FUNCTIONS:
                return FUNCTIONS[bare]
    raise NotInterpreted(symbol)


def compute_asm(
    asm: str, operands: Sequence[TensorHandle], dtypes: Sequence[tl.dtype]
) -> TensorHandle:
    """Only a single fp32 instruction, such as "tanh.approx.f32 $0, $1;", is understood."""
    if asm.startswith("griddepcontrol"):  # launches never overlap here
        return floats.encode(np.zeros(1), dtypes[0])
    match = ONE_INSTRUCTION.fullmatch(asm)
    if match is None or match[1] not in FUNCTIONS:
        raise NotInterpreted("inline assembly")
    used = [operands[int(number) - 1] for number in re.findall(r"\d", match[2])]
    return compute(match[1], used, dtypes[0])
