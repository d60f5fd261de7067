"""Typed reading of a raw config, with errors that name the file and the key."""

import contextlib
import json
import re
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import TypeVar

from kit.errors import KitError, check_integer

T = TypeVar("T")
Default = TypeVar("Default")
# A config as a file or a user gives it. Its values may be anything until they are checked.
Values = Mapping[str, object]
# Takes a name for error messages and a value, and returns the value in its proper type.
Check = Callable[[str, object], T]

ROPE_GROUPS = ("rope_parameters", "rope_scaling")
# Settings of RoPE and of quantizers that no class declares, and that transformers wants as floats.
REAL_NUMBERS = re.compile(r"theta|factor|mscale|beta|alpha|threshold")
LARGEST_EXACT_FLOAT = 2**53

size = partial(check_integer, high=2**31)
count = partial(size, low=0)
token_id = partial(size, low=-1)  # early Llama conversions write -1 for "none"


def text(name: str, value: object) -> str:
    if not isinstance(value, str):
        raise KitError(f"{name} must be a string; got {value!r}.")
    return value


def texts(name: str, value: object) -> tuple[str, ...]:
    if not isinstance(value, list | tuple):
        raise KitError(f"{name} must be a list; got {value!r}.")
    return tuple(text(name, item) for item in value)


def token_ids(name: str, value: object) -> int | tuple[int, ...]:
    if isinstance(value, list | tuple):
        return tuple(count(name, unquote(item)) for item in value)
    return token_id(name, value)


class Fields:
    """A config's values, with the RoPE groups flattened to keys such as "rope_scaling.factor".

    `used` collects the keys that were looked at, and `sources` says where each field of the spec
    came from. `kind` is the word that `sources` has for a value that is not an override.
    """

    def __init__(
        self, values: Values, origin: str, overrides: Values | None = None, kind: str = "key"
    ) -> None:
        self.origin = origin
        self.kind = kind
        self.values = flattened(values, origin)
        self.overrides = flattened(overrides or {}, origin)
        self.sources: dict[str, str] = {}
        self.used: set[str] = set()

    def get(self, *spellings: str, check: Check[T], default: Default) -> T | Default:
        """The one value that `spellings` agree on. An override beats the file."""
        self.used.update(spellings)
        stated = self._stated(spellings)
        if not stated:
            return default
        first, *others = (
            check(f"{self.origin}: {key}", value if check is text else unquote(value))
            for key, value in stated.items()
        )
        if any(other != first for other in others):
            settings = " and ".join(f"{key} = {value!r}" for key, value in stated.items())
            raise self.error(f"{settings} disagree. Remove one, or choose one with overrides=.")
        return first

    def read(self, field: str, *spellings: str, check: Check[T], default: Default) -> T | Default:
        """`get` for a spec's `field`, whose name serves as an override too."""
        if field in self.overrides:
            spellings = (*spellings, field)
        key = next(iter(self._stated(spellings)), None)
        if key is None:
            self.sources[field] = "default"
        elif key in self.overrides:
            self.sources[field] = f"override {key}"
        else:
            self.sources[field] = f"{self.kind} {key}"
        return self.get(*spellings, check=check, default=default)

    def require(self, field: str, *spellings: str, check: Check[T]) -> T:
        """`read` for a field that has no default."""
        value = self.read(field, *spellings, check=check, default=None)
        if value is None:
            raise missing_key(spellings[0], self.origin)
        return value

    def derive(self, field: str, value: T, reason: str) -> T:
        """Note that `field` was worked out from `reason`, and return its `value`."""
        self.sources[field] = f"derived: {reason}"
        return value

    def error(self, message: str) -> KitError:
        return KitError(f"{self.origin}: {message}")

    def _stated(self, spellings: Sequence[str]) -> Values:
        """The spellings that have a value. Null counts as absent."""
        is_overridden = any(key in self.overrides for key in spellings)
        values = self.overrides if is_overridden else self.values
        return {key: values[key] for key in spellings if values.get(key) is not None}


def missing_key(key: str, origin: str) -> KitError:
    return KitError(f"{origin}: {key} is missing. Add it to the file, or to overrides=.")


def nested(values: Values, key: str, origin: str) -> Values:
    """The object under `key`, which is empty if the key is absent or null."""
    inner = values.get(key)
    if inner is None:
        return {}
    if not isinstance(inner, Mapping):
        raise KitError(f"{origin}: {key} must be an object or null; got {inner!r}.")
    return inner


def flattened(values: Values, origin: str) -> dict[str, object]:
    """`values`, with a key such as "rope_scaling.factor" for each member of a RoPE group."""
    flat = {str(key): value for key, value in values.items() if key not in ROPE_GROUPS}
    for group in ROPE_GROUPS:
        flat |= {f"{group}.{key}": value for key, value in nested(values, group, origin).items()}
    return flat


def grouped(*names: str) -> list[str]:
    """The flattened keys of RoPE parameters, under both names of their group."""
    return [f"{group}.{name}" for group in ROPE_GROUPS for name in names]


def without(values: Values, *keys: str) -> dict[str, object]:
    return {key: value for key, value in values.items() if key not in keys}


def without_nulls(values: Values) -> dict[str, object]:
    return {key: value for key, value in values.items() if value is not None}


def unquote(value: object) -> object:
    """Read "4096" and 4096.0 as 4096, and "false" as False."""
    if isinstance(value, str):
        with contextlib.suppress(ValueError, RecursionError):
            value = json.loads(value.lower())
    if isinstance(value, float) and abs(value) < LARGEST_EXACT_FLOAT and value.is_integer():
        return int(value)
    return value


def with_whole_numbers(values: Values) -> dict[str, object]:
    """A config with 4096 in place of 4096.0, at any depth."""
    return {
        key: value if REAL_NUMBERS.search(str(key)) else _whole(value)
        for key, value in values.items()
    }


def _whole(value: object) -> object:
    if isinstance(value, Mapping):
        return with_whole_numbers(value)
    if isinstance(value, list):
        return [_whole(item) for item in value]
    return unquote(value) if isinstance(value, float) else value
