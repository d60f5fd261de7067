"""bf16 and fp8, which NumPy lacks. A handle holds their bits, and arithmetic goes through fp32."""

from functools import cache

import numpy as np
import torch
import triton.language as tl
from triton.runtime.interpreter import TensorHandle, _get_np_dtype

from kit.kernels.observer import NotInterpreted

FP8 = {
    "fp8e4nv": torch.float8_e4m3fn,
    "fp8e5": torch.float8_e5m2,
    "fp8e4b8": torch.float8_e4m3fnuz,
    "fp8e5b16": torch.float8_e5m2fnuz,
}
BF16_NAN = 0x7FFF
TF32_BITS = np.uint32(0xFFFFE000)  # the sign, the exponent and 10 bits of the mantissa


def storage_type(dtype: tl.dtype) -> np.dtype:
    return np.dtype(np.uint64) if dtype.is_ptr() else _storage_type(dtype.name)


@cache
def _storage_type(name: str) -> np.dtype:
    return _get_np_dtype(tl.dtype(name))


def itemsize(dtype: tl.dtype) -> int:
    return storage_type(dtype).itemsize


def bits(data: np.ndarray) -> np.ndarray:
    return data.view(f"u{data.itemsize}")


def decode(handle: TensorHandle) -> np.ndarray:
    """The handle's values, in a type that NumPy can compute in."""
    name = handle.dtype.scalar.name
    if name == "bf16":
        return (handle.data.astype(np.uint32) << 16).view(np.float32)
    if name.startswith("fp8"):
        return _every_value(name)[handle.data]
    return handle.data


def encode(values: np.ndarray, dtype: tl.dtype) -> TensorHandle:
    """Round to the nearest value of `dtype`, and a tie to the even one."""
    if dtype.name == "bf16":
        wide = bits(values.astype(np.float32))
        rounded = (wide + 0x7FFF + ((wide >> 16) & 1)) >> 16
        return TensorHandle(np.where(np.isnan(values), BF16_NAN, rounded).astype(np.uint16), dtype)
    if dtype.name.startswith("fp8"):
        narrow = _torch_type(dtype.name)
        largest = torch.finfo(narrow).max  # a GPU saturates
        clipped = torch.from_numpy(values.astype(np.float32).clip(-largest, largest))
        return TensorHandle(clipped.to(narrow).view(torch.uint8).numpy(), dtype)
    return TensorHandle(values.astype(storage_type(dtype), copy=False), dtype)


def encode_towards_zero(values: np.ndarray, dtype: tl.dtype) -> TensorHandle:
    nearest = encode(values, dtype)
    overshoots = np.abs(decode(nearest)) > np.abs(values)
    return TensorHandle((bits(nearest.data) - overshoots).view(nearest.data.dtype), dtype)


def truncate(values: np.ndarray, dtype: tl.dtype) -> TensorHandle:
    """Floats as integers. A GPU saturates at 32 or 64 bits, and turns NaN into 0."""
    narrow = storage_type(dtype)
    limits = np.iinfo(f"{narrow.kind}{max(narrow.itemsize, 4)}")
    wide = np.nan_to_num(values.astype(np.float64)).clip(limits.min, None)
    integers = np.where(wide >= limits.max, limits.max, wide.astype(limits.dtype))
    return TensorHandle(integers.astype(narrow), dtype)


def cut_to_tf32(values: np.ndarray) -> np.ndarray:
    """Tensor cores ignore the low bits of an fp32 operand, with no rounding."""
    return (bits(values) & TF32_BITS).view(np.float32)


@cache
def _every_value(name: str) -> np.ndarray:
    every_byte = torch.from_numpy(np.arange(256, dtype=np.uint8))
    return every_byte.view(_torch_type(name)).float().numpy()


def _torch_type(name: str) -> torch.dtype:
    if name not in FP8:
        raise NotInterpreted(f"the type {name}")
    return FP8[name]
