"""The names and sizes of dtypes."""

from typing import Any

from kit.errors import check_choice

BITS = {"float64": 64, "float32": 32, "bfloat16": 16, "float16": 16, "int8": 8, "int4": 4}
SHORT_NAMES = {"fp32": "float32", "bf16": "bfloat16", "fp16": "float16", "half": "float16", "float": "float32"}


def dtype_name(dtype: Any) -> str:
    name = str(dtype).removeprefix("torch.")
    return SHORT_NAMES.get(name, name)


def bits_of(dtype: Any) -> int:
    return BITS[check_choice("dtype", dtype_name(dtype), BITS)]
