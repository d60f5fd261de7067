"""What the kit raises, and the argument checks that every layer shares."""

import inspect
import math
import numbers
import warnings
from collections.abc import Collection, Iterable
from types import FrameType
from typing import Any

LIBRARIES = ("kit", "torch", "transformers", "peft", "contextlib", "functools")
LARGEST_NUMBER = 1e300  # any beyond this counts as infinite


class KitError(Exception):
    """The kit cannot do what was asked correctly. The message names the cause and the way out."""


class KitWarning(UserWarning):
    """The call went ahead, and did something that you may not expect, such as leave a text out."""


def warn_user(message: str) -> None:
    """Issue a `KitWarning` at the user's own line, however many library calls lie between."""
    frame = inspect.currentframe()
    level = 1
    while frame is not None and _package_of(frame) in LIBRARIES:
        frame = frame.f_back
        level += 1
    warnings.warn(message, KitWarning, stacklevel=level)


def _package_of(frame: FrameType) -> str:
    return frame.f_globals.get("__name__", "").partition(".")[0]


def as_list(value: object) -> list[Any]:
    """An argument that may be one thing or several, as a list. The items are not checked.

    A string is one thing, and so is an array or a tensor with no dimensions.
    """
    if isinstance(value, str) or not isinstance(value, Iterable) or _is_scalar_array(value):
        return [value]
    return list(value)


def check_choice(name: str, value: object, choices: Collection[str]) -> str:
    if not isinstance(value, str) or value not in choices:
        raise KitError(f"{name} must be one of {', '.join(map(repr, choices))}; got {value!r}.")
    return value


def check_flag(name: str, value: object) -> bool:
    if not isinstance(value, bool):
        raise KitError(f"{name} must be true or false; got {value!r}.")
    return value


def check_tokenizer(tokenizer: object) -> None:
    if not (callable(tokenizer) and hasattr(tokenizer, "decode")):
        raise KitError(
            f"tokenizer must be a tokenizer; got a {type(tokenizer).__name__}. "
            "Check the arguments' order."
        )


def check_integer(name: str, value: object, *, low: int = 1, high: int | None = None) -> int:
    """Return `value` as an int in [low, high]. NumPy and torch integers count; a bool does not."""
    value = _unwrapped(value)
    if isinstance(value, numbers.Integral) and not isinstance(value, bool):
        number = int(value)
        if low <= number and (high is None or number <= high):
            return number
    bounds = f"of at least {low:,}" if high is None else f"from {low:,} to {high:,}"
    raise KitError(f"{name} must be a whole number {bounds}; got {value!r}.")


def check_index(name: str, value: object, size: int) -> int:
    """Return `value` as an index into `size` things, a negative one counting from the end."""
    return check_integer(name, value, low=-size, high=size - 1) % size


def check_number(
    name: str,
    value: object,
    *,
    low: float = -math.inf,
    above: float = -math.inf,
    high: float = math.inf,
) -> float:
    """Return `value` as a finite float that is in [low, high] and greater than `above`."""
    value = _unwrapped(value)
    number = _as_float(value)
    if abs(number) < LARGEST_NUMBER and low <= number <= high and number > above:
        return number
    limits = {"of at least": low, "above": above, "at most": high}
    bounds = [f" {words} {limit:g}" for words, limit in limits.items() if math.isfinite(limit)]
    raise KitError(f"{name} must be a finite number{' and'.join(bounds)}; got {value!r}.")


def check_positive(name: str, value: object) -> float:
    return check_number(name, value, above=0)


def _as_float(value: object) -> float:
    """NaN for anything but a real number. A bool is not one."""
    if isinstance(value, bool) or not isinstance(value, numbers.Real):
        return math.nan
    try:
        return float(value)
    except OverflowError:
        return math.inf


def _is_scalar_array(value: object) -> bool:
    return getattr(value, "ndim", None) == 0


def _unwrapped(value: object) -> object:
    """The Python number in a NumPy or torch scalar. Any other value stays as it is."""
    if _is_scalar_array(value) and hasattr(value, "item"):
        return value.item()
    return value
