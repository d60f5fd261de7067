"""What the kit raises, and the argument checks that every layer shares."""

import inspect
import math
import numbers
import warnings
from collections.abc import Collection, Iterable
from typing import Any

LIBRARIES = ("kit", "torch", "transformers", "peft", "contextlib", "functools")


class KitError(Exception):
    """The kit cannot do what was asked correctly. The message names the cause, and says what to do instead."""


class KitWarning(UserWarning):
    """The call went ahead, and did something that you may not expect, such as leaving a text out."""


def warn_user(message: str) -> None:
    """Issue a `KitWarning` at the user's own line, however many calls and decorators lie between."""
    frame, level = inspect.currentframe(), 1
    while frame is not None and frame.f_globals.get("__name__", "").partition(".")[0] in LIBRARIES:
        frame, level = frame.f_back, level + 1
    warnings.warn(message, KitWarning, stacklevel=level)


def as_list(value: Any) -> list[Any]:
    """An argument that may be one thing or several, as a list. A string is one thing."""
    several = (
        isinstance(value, Iterable) and not isinstance(value, str) and getattr(value, "ndim", 1) > 0
    )
    return list(value) if several else [value]


def check_choice(name: str, value: object, choices: Collection[str]) -> str:
    if not isinstance(value, str) or value not in choices:
        raise KitError(f"{name} must be one of {', '.join(map(repr, choices))}; got {value!r}.")
    return value


def check_tokenizer(tokenizer: object) -> None:
    if not (callable(tokenizer) and hasattr(tokenizer, "decode")):
        raise KitError(
            f"tokenizer must be a tokenizer; got a {type(tokenizer).__name__}. Check the arguments' order."
        )


def check_integer(name: str, value: Any, *, low: int = 1, high: int | None = None) -> int:
    """Return `value` as an int in [low, high]. NumPy and torch integers count; a bool does not."""
    if getattr(value, "ndim", None) == 0:
        value = value.item()
    whole = isinstance(value, numbers.Integral) and not isinstance(value, bool)
    if not whole or value < low or (high is not None and value > high):
        bounds = f"of at least {low:,}" if high is None else f"from {low:,} to {high:,}"
        raise KitError(f"{name} must be a whole number {bounds}; got {value!r}.")
    return int(value)


def check_index(name: str, value: object, size: int) -> int:
    """Return `value` as an index into `size` things, a negative one counting from the end."""
    return check_integer(name, value, low=-size, high=size - 1) % size


def check_number(
    name: str,
    value: Any,
    *,
    low: float = -math.inf,
    above: float = -math.inf,
    high: float = math.inf,
) -> float:
    """Return `value` as a finite float that is in [low, high] and greater than `above`."""
    if getattr(value, "ndim", None) == 0:
        value = value.item()
    real = isinstance(value, numbers.Real) and not isinstance(value, bool)
    if not (real and abs(value) < 1e300 and low <= value <= high and value > above):
        limits = {"of at least": low, "above": above, "at most": high}
        bounds = " and".join(
            f" {words} {limit:g}" for words, limit in limits.items() if math.isfinite(limit)
        )
        raise KitError(f"{name} must be a finite number{bounds}; got {value!r}.")
    return float(value)


def check_positive(name: str, value: object) -> float:
    return check_number(name, value, above=0)


def check_flag(name: str, value: object) -> bool:
    if not isinstance(value, bool):
        raise KitError(f"{name} must be true or false; got {value!r}.")
    return value
