"""`Remapping`: the distances that attention uses in place of long ones, so that all lie in the trained range.

ReRoPE and Leaky ReRoPE are from Su (2023), Self-Extend from Jin et al. (2024), and attention sinks from StreamingLLM
(Xiao et al., 2023). Positions may be NumPy arrays or tensors, and count from a text's first real token.
"""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from kit.errors import KitError, check_choice, check_integer, check_number

# Each kind's options, besides its window.
REMAPPINGS = {
    "rerope": ("damping",),
    "leaky": ("factor", "damping"),
    "self_extend": ("group", "damping"),
    "sinks": ("sinks",),
}
USUAL_SINKS = 4
USUAL_REACH = 4  # times the trained length


@dataclass(frozen=True)
class Remapping:
    """A key less than `window` tokens before its query keeps its distance. Any other key is a far key."""

    kind: str
    window: int
    trained_length: int
    factor: float = 1.0
    group: int = 1
    sinks: int = 0
    damping: float = 0.0

    def far_query_positions(self, positions: Any) -> Any:
        """Where queries stand when they read far keys."""
        match self.kind:
            case "rerope":
                return positions * 0 + self.window
            case "leaky":
                return self.window + (positions - self.window) / self.factor
            case "self_extend":
                return positions // self.group + self.window - self.window // self.group
        return positions.clip(max=self.sinks + self.window - 1)

    def far_key_positions(self, positions: Any) -> Any:
        """Where keys stand when they are read from afar."""
        match self.kind:
            case "rerope":
                return positions * 0
            case "leaky":
                return positions / self.factor
            case "self_extend":
                return positions // self.group
        return positions

    def distances(self, queries: np.ndarray, keys: np.ndarray) -> np.ndarray:
        """The distance that is used from each query to each key, as they broadcast. It is NaN for a hidden key."""
        true = queries - keys
        far = self.far_query_positions(queries) - self.far_key_positions(keys)
        hidden = (true < 0) | (
            (self.kind == "sinks") & (true >= self.window) & (keys >= self.sinks)
        )
        return np.where(hidden, np.nan, np.where(true < self.window, true, far))

    @property
    def reach(self) -> float:
        """The longest text in which every distance that is used was seen in training."""
        room = self.trained_length - self.window
        if room <= 0 or room < self.sinks:
            return self.trained_length
        if self.kind == "leaky":
            return max(self.window + math.floor((room - 1) * self.factor) + 1, self.trained_length)
        if self.kind == "self_extend":
            return (room + self.window // self.group) * self.group
        return math.inf

    @property
    def options(self) -> dict[str, Any]:
        """The keywords of `kit.remap_positions`."""
        chosen = {
            name: getattr(self, name)
            for name in REMAPPINGS[self.kind]
            if name != "damping" or self.damping
        }
        return {"kind": self.kind, "window": self.window, **chosen}


def new_remapping(
    trained_length: int,
    kind: str,
    *,
    window: int | None = None,
    length: int | None = None,
    **options: object,
) -> Remapping:
    """Check the arguments of `kit.remap_positions`, and choose the ones that were left out."""
    kind = check_choice("kind", kind, REMAPPINGS)
    options = {
        name: value
        for name, value in options.items()
        if value is not None and (name, value) != ("damping", 0)
    }
    if unknown := sorted(options.keys() - REMAPPINGS[kind]):
        raise KitError(
            f"{kind} has no {unknown[0]}=. It takes {', '.join(('window', *REMAPPINGS[kind]))}."
        )
    length = (
        USUAL_REACH * trained_length
        if length is None
        else check_integer("length", length, high=2**30)
    )
    sinks = (
        check_integer("sinks", options.get("sinks", USUAL_SINKS), low=0, high=2**30)
        if kind == "sinks"
        else 0
    )
    if window is None:
        window = max(trained_length - sinks if kind == "sinks" else trained_length // 2, 1)
    window = check_integer("window", window, high=2**30)
    damping = check_number("damping", options.get("damping", 0), low=0, high=100)

    needed = {"leaky": "factor", "self_extend": "group"}.get(kind)
    room = trained_length - window
    if room < 2 and (damping or (needed and needed not in options)):
        raise KitError(
            f"A window of {window:,} leaves no room for far keys within the trained length, {trained_length:,}. "
            "Choose a smaller one, such as half of that length."
        )
    if needed and needed not in options:
        options[needed] = max(math.ceil((length - window) / (room - 1)), 1)
    factor = check_number("factor", options.get("factor", 1), low=1)
    group = check_integer("group", options.get("group", 1), high=2**30)
    return Remapping(kind, window, trained_length, factor, group, sinks, damping)


def describe_remapping(kind: str, **options: object) -> str:
    """A short label, such as "rerope, window 1024"."""
    numbers = {name: value for name, value in options.items() if isinstance(value, int | float)}
    return ", ".join([kind, *(f"{name} {value:g}" for name, value in numbers.items())])
