"""Typed reading of a raw config, with errors that name the file and the key."""

import contextlib
import json
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

from kit.errors import KitError, check_integer, check_number

Check = Callable[[str, Any], Any]
REQUIRED: Any = object()
ROPE_GROUPS = ("rope_parameters", "rope_scaling")

positive = partial(check_number, above=0)
fraction = partial(check_number, low=0, high=1)
size = partial(check_integer, high=2**31)


def flag(name: str, value: Any) -> bool:
    if not isinstance(value, bool):
        raise KitError(f"{name} must be true or false; got {value!r}.")
    return value


def text(name: str, value: Any) -> str:
    if not isinstance(value, str):
        raise KitError(f"{name} must be a string; got {value!r}.")
    return value


def token_id(name: str, value: Any) -> int | list[int]:
    if isinstance(value, list):
        return [check_integer(name, item, low=0) for item in value]
    return check_integer(name, value, low=-1)  # early Llama conversions write -1 for "none"


class Fields:
    """A config's values, with the rotary groups flattened to keys such as "rope_scaling.factor"."""

    def __init__(self, values: Mapping[str, Any], origin: str, overrides: Mapping[str, Any] | None = None) -> None:
        self.origin = origin
        self.values, self.overrides = self._flatten(values), self._flatten(overrides or {})
        self.used: set[str] = set(ROPE_GROUPS)
        if any(group in (overrides or {}) for group in ROPE_GROUPS):
            # A new scaling replaces the old one, and leaves the unscaled rotation as it was.
            kept = ("rope_theta", "partial_rotary_factor", "original_max_position_embeddings")
            self.values = {
                key: value
                for key, value in self.values.items()
                if not key.startswith(ROPE_GROUPS) or key.endswith(kept)
            }

    def get(self, *spellings: str, check: Check, default: Any = REQUIRED) -> Any:
        """The one value that `spellings` agree on. Null counts as absent, and an override beats the file."""
        self.used.update(spellings)
        layer = self.overrides if any(key in self.overrides for key in spellings) else self.values
        found = {
            key: check(f"{self.origin}: {key}", layer[key] if check is text else _unquote(layer[key]))
            for key in spellings
            if layer.get(key) is not None
        }
        if not found:
            if default is REQUIRED:
                raise self.error(f"{spellings[0]} is missing. Add it to the file, or to overrides=.")
            return default
        value, *others = found.values()
        if any(other != value for other in others):
            stated = " and ".join(f"{key} = {layer[key]!r}" for key in found)
            raise self.error(f"{stated} disagree. Remove one, or settle it with overrides=.")
        return value

    def present(self, **checks: Check) -> dict[str, Any]:
        """Those of the named keys that have a value."""
        values = {key: self.get(key, check=check, default=None) for key, check in checks.items()}
        return {key: value for key, value in values.items() if value is not None}

    def unused(self) -> dict[str, Any]:
        return {key: value for key, value in (self.values | self.overrides).items() if key not in self.used}

    def error(self, message: str) -> KitError:
        return KitError(f"{self.origin}: {message}")

    def _flatten(self, values: Mapping[str, Any]) -> dict[str, Any]:
        flat = {str(key): value for key, value in values.items() if key not in ROPE_GROUPS}
        for group in ROPE_GROUPS:
            members = values.get(group)
            if members is not None and not isinstance(members, Mapping):
                raise self.error(f"{group} must be an object or null; got {members!r}.")
            flat |= {f"{group}.{key}": value for key, value in (members or {}).items()}
        return flat


def _unquote(value: Any) -> Any:
    """Read "4096" and 4096.0 as 4096, and "false" as False."""
    if isinstance(value, str):
        with contextlib.suppress(ValueError, RecursionError):
            value = json.loads(value.lower())
    return int(value) if isinstance(value, float) and abs(value) < 2**53 and value.is_integer() else value
