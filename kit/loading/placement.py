"""Choosing a device and a dtype."""

from typing import Any

import torch

from kit.config.sizing import dtype_name
from kit.errors import KitError, check_choice

DTYPES = {name: getattr(torch, name) for name in ("float32", "bfloat16", "float16", "float64")}


def choose_device(device: Any) -> torch.device:
    accelerator = torch.accelerator.current_accelerator(check_available=True)
    if device == "auto":
        return accelerator or torch.device("cpu")
    try:
        chosen = torch.device(device)
    except (RuntimeError, TypeError) as error:
        raise KitError(f'device must be "auto" or a torch device such as "cpu" or "cuda:0"; got {device!r}.') from error
    present = accelerator and chosen.type == accelerator.type and (chosen.index or 0) < torch.accelerator.device_count()
    if chosen.type != "cpu" and not present:
        raise KitError(f'This machine has no device {str(chosen)!r}. Use device="auto".')
    return chosen


def choose_dtype(dtype: Any, saved: str | None, device: torch.device) -> torch.dtype:
    """The "auto" dtype is the checkpoint's half type on a GPU that has it, and otherwise fp32.

    Most CPUs emulate half types, several times slower. And fp16 is no stand-in for bf16: it overflows.
    """
    name = check_choice("dtype", dtype_name(dtype), ("auto", *DTYPES))
    if name != "auto":
        return DTYPES[name]
    if device.type == "cpu" or saved not in ("float16", "bfloat16"):
        return torch.float32
    if saved == "bfloat16" and device.type == "cuda" and torch.cuda.get_device_capability(device)[0] < 8:
        return torch.float32
    return DTYPES[saved]


def spread(model: Any, device_map: Any, max_memory: Any, offload_folder: Any) -> None:
    """Place a model that is whole on the CPU, as transformers places one while it loads."""
    from accelerate import dispatch_model, infer_auto_device_map

    try:
        if device_map in ("auto", "balanced", "balanced_low_0", "sequential"):
            device_map = infer_auto_device_map(model, max_memory, list(model._no_split_modules))
        places = device_map if isinstance(device_map, dict) else {"": device_map}
        dispatch_model(model, places, offload_dir=offload_folder, skip_keys=model._skip_keys_device_placement)
    except (ValueError, RuntimeError) as error:
        raise KitError(f"Could not place the model: {error}") from error
