"""`Remapping`: the built-in kinds of `remap_positions`, which keep distances in the trained range.

ReRoPE and Leaky ReRoPE are from Su (2023), and Self-Extend is from Jin et al. (2024). "sinks" keeps
a text's first tokens in view, as StreamingLLM does (Xiao et al., 2023). Positions count from a
text's first real token.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NotRequired, TypedDict

import torch
from torch import Tensor

from kit.errors import KitError, check_choice, check_integer, check_number
from kit.rope.position_mod import LARGEST, PositionAt, Positions

# Each kind's options, besides its window.
REMAPPINGS = {
    "rerope": ("damping",),
    "leaky": ("factor", "damping"),
    "self_extend": ("group", "damping"),
    "sinks": ("sinks",),
}
# The option that shrinks far distances. Left out, it is chosen to reach a length.
DIVISORS = {"leaky": "factor", "self_extend": "group"}
USUAL_SINKS = 4
USUAL_REACH = 4  # times the trained length


class RemappingOptions(TypedDict):
    """The keywords of `kit.remap_positions`."""

    kind: str
    window: int
    factor: NotRequired[float]
    group: NotRequired[int]
    sinks: NotRequired[int]
    damping: NotRequired[float]


@dataclass(frozen=True)
class Remapping:
    """A key less than `window` tokens before its query keeps its distance. Any other is far."""

    kind: str
    window: int
    trained_length: int
    factor: float = 1.0
    group: int = 1
    sinks: int = 0
    damping: float = 0.0

    def __call__(self, q_pos: Tensor, k_pos: Tensor, at: PositionAt) -> Positions:
        """The kind as a `position_mod`: where queries and far keys stand."""
        match self.kind:
            case "rerope":
                return torch.full_like(q_pos, self.window), torch.zeros_like(k_pos)
            case "leaky":
                return self.window + (q_pos - self.window) / self.factor, k_pos / self.factor
            case "self_extend":
                shift = self.window - self.window // self.group
                return q_pos // self.group + shift, k_pos // self.group
        return q_pos.clamp(max=self.sinks + self.window - 1), k_pos

    @property
    def reach(self) -> float:
        """The longest text in which every distance that is used was seen in training."""
        room = self.trained_length - self.window
        if room <= 0 or room < self.sinks:
            return self.trained_length
        if self.kind == "leaky":
            longest_distance = self.window + math.floor((room - 1) * self.factor)
            return max(longest_distance + 1, self.trained_length)
        if self.kind == "self_extend":
            return (room + self.window // self.group) * self.group
        return math.inf

    @property
    def options(self) -> RemappingOptions:
        options = RemappingOptions(kind=self.kind, window=self.window)
        match self.kind:
            case "leaky":
                options["factor"] = self.factor
            case "self_extend":
                options["group"] = self.group
            case "sinks":
                options["sinks"] = self.sinks
        if self.damping:
            options["damping"] = self.damping
        return options


def new_remapping(
    trained_length: int,
    kind: str,
    *,
    window: object = None,
    length: int | None = None,
    **options: object,
) -> Remapping:
    """Check the arguments of `kit.remap_positions`, and choose the ones that were left out."""
    kind = check_choice("kind", kind, REMAPPINGS)
    options = given_options(kind, options, REMAPPINGS[kind])
    if length is not None:
        length = check_integer("length", length, high=LARGEST)

    if kind == "sinks":
        sinks = check_integer("sinks", options.get("sinks", USUAL_SINKS), low=0, high=LARGEST)
        usual_window = trained_length - sinks
    else:
        sinks = 0
        usual_window = trained_length // 2
    if window is None:
        window = max(usual_window, 1)
    window = check_integer("window", window, high=LARGEST)
    damping = check_number("damping", options.get("damping", 0), low=0, high=100)

    room = trained_length - window
    needs_divisor = kind in DIVISORS and DIVISORS[kind] not in options
    if room < 2 and (damping or needs_divisor):
        raise KitError(
            f"A window of {window:,} leaves no room for far keys within the trained length, "
            f"{trained_length:,}. Choose a smaller one, such as half of that length."
        )
    if needs_divisor:
        reach = USUAL_REACH * trained_length if length is None else length
        options[DIVISORS[kind]] = max(math.ceil((reach - window) / (room - 1)), 1)
    factor = check_number("factor", options.get("factor", 1), low=1)
    group = check_integer("group", options.get("group", 1), high=LARGEST)
    return Remapping(kind, window, trained_length, factor, group, sinks, damping)


def given_options(
    name: str, options: Mapping[str, object], known: Sequence[str]
) -> dict[str, object]:
    """The options that are not at their defaults, which must all be `known` to `name`."""
    given = {option: value for option, value in options.items() if value is not None}
    if given.get("damping") == 0:
        del given["damping"]
    unknown = given.keys() - known
    if unknown:
        takes = ", ".join(["window", *known])
        raise KitError(f"{name} has no {min(unknown)}=. It takes {takes}.")
    return given


def describe_remapping(kind: str, **options: object) -> str:
    """A short label, such as "rerope, window 1024"."""
    numbers = {name: value for name, value in options.items() if isinstance(value, int | float)}
    return ", ".join([kind, *(f"{name} {value:g}" for name, value in numbers.items())])
