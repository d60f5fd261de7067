"""Devices and dtypes: their names, choosing them, and handing freed memory back to the system."""

import ctypes
import sys
from contextlib import AbstractContextManager

import torch

from kit.errors import KitError, check_choice

DType = torch.dtype | str  # a name may be short, such as "bf16"
Device = torch.device | str

DTYPES = {
    "float32": torch.float32,
    "bfloat16": torch.bfloat16,
    "float16": torch.float16,
    "float64": torch.float64,
}
BITS = {"float64": 64, "float32": 32, "bfloat16": 16, "float16": 16, "int8": 8, "int4": 4}
SHORT_NAMES = {
    "fp32": "float32",
    "bf16": "bfloat16",
    "fp16": "float16",
    "half": "float16",
    "float": "float32",
}

_MALLOC_TRIM = getattr(ctypes.CDLL(None), "malloc_trim", None) if sys.platform == "linux" else None
_BYTES_WORTH_A_TRIM = 2**20


def choose_device(device: Device) -> torch.device:
    """The "auto" device is the accelerator, if there is one. Any other must be on this machine."""
    accelerator = torch.accelerator.current_accelerator(check_available=True)
    if device == "auto":
        return accelerator or torch.device("cpu")
    try:
        chosen = torch.device(device)
    except (RuntimeError, TypeError) as error:
        raise KitError(
            f'device must be "auto" or a torch device such as "cpu" or "cuda:0"; got {device!r}.'
        ) from error
    if chosen.type == "cpu":
        return chosen
    has_the_kind = accelerator is not None and chosen.type == accelerator.type
    if not has_the_kind or (chosen.index or 0) >= torch.accelerator.device_count():
        raise KitError(f'This machine has no device {str(chosen)!r}. Use device="auto".')
    return chosen


def choose_dtype(dtype: DType, saved: str | None, device: torch.device) -> torch.dtype:
    """The "auto" dtype is the checkpoint's half type on a GPU that has it, and otherwise fp32.

    Most CPUs emulate half types, several times slower. And fp16 is no stand-in for bf16, because
    it overflows.
    """
    name = check_choice("dtype", dtype_name(dtype), ("auto", *DTYPES))
    if name != "auto":
        return DTYPES[name]
    if device.type == "cpu" or saved not in ("float16", "bfloat16"):
        return torch.float32
    if saved == "bfloat16" and _predates_bfloat16(device):
        return torch.float32
    return DTYPES[saved]


def _predates_bfloat16(device: torch.device) -> bool:
    return device.type == "cuda" and torch.cuda.get_device_capability(device)[0] < 8


def dtype_name(dtype: DType) -> str:
    name = str(dtype).removeprefix("torch.")
    return SHORT_NAMES.get(name, name)


def bits_of(dtype: DType) -> int:
    return BITS[check_choice("dtype", dtype_name(dtype), BITS)]


def float64_device(device: torch.device) -> torch.device:
    """`device`, or the CPU if it has no float64, as MPS has none."""
    try:
        return torch.empty(0, dtype=torch.float64, device=device).device
    except TypeError:
        return torch.device("cpu")


def keeping_random_state(device: torch.device) -> AbstractContextManager[None]:
    """After the block, restore the generators of the CPU and of all devices of this kind."""
    devices = [] if device.type == "cpu" else range(torch.accelerator.device_count())
    return torch.random.fork_rng(devices, device_type=device.type)


def release_gaps(freed_bytes: int) -> None:
    """Hand back the gaps that freed tensors leave between live ones.

    glibc keeps them, and over many layers they add up to gigabytes.
    """
    if _MALLOC_TRIM is not None and freed_bytes > _BYTES_WORTH_A_TRIM:
        _MALLOC_TRIM(0)
