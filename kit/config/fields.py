"""Typed reading of a raw config, with errors that name the file and the key."""

import contextlib
import json
import re
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

from kit.errors import KitError, check_integer

Check = Callable[[str, Any], Any]
REQUIRED: Any = object()
ROPE_GROUPS = ("rope_parameters", "rope_scaling")
# Settings of RoPE and of quantizers that no class declares, and that transformers wants as floats.
REAL_NUMBERS = re.compile(r"theta|factor|mscale|beta|alpha|threshold")

size = partial(check_integer, high=2**31)
count = partial(size, low=0)
token_id = partial(size, low=-1)  # early Llama conversions write -1 for "none"


def text(name: str, value: object) -> str:
    if not isinstance(value, str):
        raise KitError(f"{name} must be a string; got {value!r}.")
    return value


def list_of(check: Check) -> Check:
    def check_each(name: str, value: object) -> list[object]:
        if not isinstance(value, list | tuple):
            raise KitError(f"{name} must be a list; got {value!r}.")
        return [check(name, item if check is text else unquote(item)) for item in value]

    return check_each


def token_ids(name: str, value: object) -> int | tuple[int, ...]:
    return (
        tuple(list_of(count)(name, value))
        if isinstance(value, list | tuple)
        else token_id(name, value)
    )


class Fields:
    """A config's values, with the rotary groups flattened to keys such as "rope_scaling.factor".

    `used` collects the keys that were looked at, and `sources` where each field of the spec came from.
    """

    def __init__(
        self,
        values: Mapping[str, object],
        origin: str,
        overrides: Mapping[str, object] | None = None,
        kind: str = "key",
    ) -> None:
        self.origin, self.kind = origin, kind
        self.sources: dict[str, str] = {}
        self.values, self.overrides = self._flatten(values), self._flatten(overrides or {})
        self.used: set[str] = set(ROPE_GROUPS)

    def get(self, *spellings: str, check: Check, default: object = REQUIRED) -> Any:
        """The one value that `spellings` agree on. Null counts as absent, and an override beats the file."""
        self.used.update(spellings)
        layer = self.overrides if any(key in self.overrides for key in spellings) else self.values
        found = {
            key: check(
                f"{self.origin}: {key}", layer[key] if check is text else unquote(layer[key])
            )
            for key in spellings
            if layer.get(key) is not None
        }
        if not found:
            if default is REQUIRED:
                raise self.error(
                    f"{spellings[0]} is missing. Add it to the file, or to overrides=."
                )
            return default
        value, *others = found.values()
        if any(other != value for other in others):
            stated = " and ".join(f"{key} = {layer[key]!r}" for key in found)
            raise self.error(f"{stated} disagree. Remove one, or choose one with overrides=.")
        return value

    def read(self, field: str, *spellings: str, check: Check, default: object = REQUIRED) -> Any:
        """`get` for a spec's `field`, whose name serves as an override too."""
        spellings += (field,) if field in self.overrides else ()
        overridden = any(key in self.overrides for key in spellings)
        given = [
            key
            for key in spellings
            if (self.overrides if overridden else self.values).get(key) is not None
        ]
        self.sources[field] = (
            f"{'override' if overridden else self.kind} {given[0]}" if given else "default"
        )
        return self.get(*spellings, check=check, default=default)

    def derive(self, field: str, value: object, reason: str) -> Any:
        self.sources[field] = f"derived: {reason}"
        return value

    def error(self, message: str) -> KitError:
        return KitError(f"{self.origin}: {message}")

    def _flatten(self, values: Mapping[str, object]) -> dict[str, object]:
        flat = {str(key): value for key, value in values.items() if key not in ROPE_GROUPS}
        for group in ROPE_GROUPS:
            members = values.get(group)
            if members is not None and not isinstance(members, Mapping):
                raise self.error(f"{group} must be an object or null; got {members!r}.")
            flat |= {f"{group}.{key}": value for key, value in (members or {}).items()}
        return flat


def unquote(value: object) -> Any:
    """Read "4096" and 4096.0 as 4096, and "false" as False."""
    if isinstance(value, str):
        with contextlib.suppress(ValueError, RecursionError):
            value = json.loads(value.lower())
    return (
        int(value)
        if isinstance(value, float) and abs(value) < 2**53 and value.is_integer()
        else value
    )


def with_whole_numbers(values: Mapping[str, object]) -> dict[str, Any]:
    """A config with 4096 in place of 4096.0, at any depth."""

    def whole(value: object) -> object:
        if isinstance(value, Mapping):
            return with_whole_numbers(value)
        if isinstance(value, list):
            return [whole(item) for item in value]
        return unquote(value) if isinstance(value, float) else value

    return {
        key: value if REAL_NUMBERS.search(str(key)) else whole(value)
        for key, value in values.items()
    }


def grouped(*names: str) -> list[str]:
    """The flattened keys of RoPE parameters, under both names of their group."""
    return [f"{group}.{name}" for group in ROPE_GROUPS for name in names]
