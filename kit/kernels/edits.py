"""A user's edited kernels, as the launchers see them. `kit.workbench.editor` builds these."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from kit.errors import KitError
from kit.kernels.tile_sizes import Tiles

V_HEAD_SIZE = "a V head size of its own"
# An edited kernel may leave out these parameters. Each maps to the option that it cannot then serve, if any.
OPTIONAL_PARAMETERS = {
    "softcap": "softcap",
    "sinks": "sinks",
    "extra": "extra",
    "lse": "return_lse",
    "d_lse": "return_lse",
    "SCORE_MOD": "score_mod",
    "SCORE_MOD_GRAD": "score_mod_grad",
    "V_DIM": V_HEAD_SIZE,
    "BLOCK_V": None,
    "out": None,
    "out_strides": None,
}


# What a custom op gets by its index here. Entries stay, since a compiled graph may hold one for as long as it likes.
HANDLES: list[Any] = [None]


def new_handle(value: object) -> int:
    HANDLES.append(value)
    return next(handle for handle in reversed(range(len(HANDLES))) if HANDLES[handle] is value)


class LacksOption(KitError):
    """An edited function was asked for an option that it has no parameter for."""

    def __init__(self, message: str, option: str = "") -> None:
        super().__init__(message)
        self.option = option


@dataclass(frozen=True, eq=False)
class Edits:
    functions: Mapping[str, Any] = field(default_factory=dict)  # as the user wrote them, by name
    kernels: Mapping[str, Any] = field(default_factory=dict)  # those that they reach, by the name of the launch
    tiles: Tiles | None = None
    decodes: bool = True  # whether the decode kernel has every edit that prefill has; if not, prefill serves for it
    differentiable: bool = True  # whether the backward kernels can be trusted to match the forward one
    handle: int = field(init=False)

    def __post_init__(self) -> None:
        object.__setattr__(self, "handle", new_handle(self))


NO_EDITS = Edits()


def arguments_for(edits: Edits, name: str, arguments: dict[str, Any]) -> dict[str, Any]:
    """`arguments`, less the optional ones that the edited kernel `name` lacks and this call does not need."""
    needed = {parameter for parameter, value in arguments.items() if value is not None}
    if arguments.get("V_DIM") == arguments["HEAD_DIM"]:
        needed.remove("V_DIM")
    takes = edits.kernels[name].arg_names
    lacking = [parameter for parameter in OPTIONAL_PARAMETERS if parameter in arguments and parameter not in takes]
    _refuse(name, [parameter for parameter in lacking if parameter in needed])
    if name in ("prefill", "decode") and (inner_loop := edits.functions.get("attend_tile")):
        # With no score_mod, `extra` may be meant for the kernel alone.
        passed_on = needed & ({"softcap", "extra"} if "SCORE_MOD" in needed else {"softcap"})
        _refuse("attend_tile", sorted(passed_on - set(inner_loop.arg_names)))
    return {parameter: value for parameter, value in arguments.items() if parameter not in lacking}


def _refuse(function: str, parameters: list[str]) -> None:
    for parameter in parameters:
        if option := OPTIONAL_PARAMETERS[parameter]:
            raise LacksOption(
                f"The edited {function} has no {parameter} parameter, so it cannot run with {option}. "
                f'Make the same change in a new cell from workbench.edit("{function}"), which has it.',
                option,
            )
