"""Handing freed memory back to the system."""

import ctypes
import sys

_TRIM = getattr(ctypes.CDLL(None), "malloc_trim", None) if sys.platform == "linux" else None
WORTH_IT = 2**20


def release_gaps(freed_bytes: int) -> None:
    """glibc keeps the gaps that freed tensors leave between live ones. Over many blocks they add up to gigabytes."""
    if _TRIM is not None and freed_bytes > WORTH_IT:
        _TRIM(0)
