"""Finding a user's edits of the kit's Triton functions, and rebuilding the kernels around them."""

import importlib
import inspect
from collections.abc import Iterable, Mapping
from functools import cache
from types import ModuleType
from typing import TYPE_CHECKING

from kit.errors import KitError
from kit.kernels.launch import Edits, triton_internals
from kit.kernels.tile_sizes import Tiles

if TYPE_CHECKING:
    from triton import JITFunction

Functions = dict[str, "JITFunction"]  # by name
MODULES = ("tiling", "rotary", "prefill", "decode", "backward")


@cache
def stock_functions() -> Functions:
    """Every Triton function of the kit."""
    is_jitted = triton_internals().is_jitted
    found: Functions = {}
    for module_name in MODULES:
        module = importlib.import_module(f"kit.kernels.{module_name}")
        found |= {name: value for name, value in vars(module).items() if is_jitted(value)}
    return found


def by_name(functions: Iterable["JITFunction"]) -> Functions:
    """Each must be a Triton function with the name of one of the kit's."""
    stock = stock_functions()
    named = {}
    for function in functions:
        if not triton_internals().is_jitted(function):
            raise KitError(f"Expected a @triton.jit function; got {function!r}.")
        name = function.__name__
        if name not in stock:
            raise KitError(
                f"{name} must keep the name of what it replaces: one of {', '.join(stock)}."
            )
        named[name] = function
    return named


def edited_in(namespace: Mapping[str, object]) -> Functions:
    """The Triton functions in `namespace` that have the name of one of the kit's, and are not."""
    is_jitted = triton_internals().is_jitted
    return {
        name: namespace[name]
        for name, ours in stock_functions().items()
        if is_jitted(namespace.get(name)) and namespace[name] is not ours
    }


def build_edits(given: Functions, tiles: Tiles | None) -> Edits:
    """Rebuild each kernel that is among the `given` functions or calls one, however indirectly."""
    functions = dict(given)
    kernels = {}
    reach = {}
    for name, ours in stock_functions().items():
        if name.endswith("_kernel"):
            kernel, reached = _rebuild(name, given.get(name, ours), given)
            launch_name = name.removesuffix("_kernel")
            functions |= reached
            reach[launch_name] = set(reached)
            if reached:
                kernels[launch_name] = kernel
    for name, function in functions.items():
        _check_parameters(name, function)
    if "sees" in functions and "plan_walk" not in functions:
        _edited_masks().check_only_hides(functions["sees"])

    decodes = "decode_kernel" in given or "prefill_kernel" not in given
    return Edits(functions, kernels, tiles, decodes, _is_differentiable(given, reach))


def _rebuild(
    name: str, function: "JITFunction", given: Functions
) -> tuple["JITFunction", Functions]:
    """`function` with the edits in place, and the edits that it reaches, itself included."""
    stock = stock_functions()
    reached = {}
    if name in given or function is not stock[name]:
        reached[name] = function

    callees = {}
    for used in function.fn.__code__.co_names:
        # An edited function may also call an edit that was not given, but lies in its globals.
        callee = given.get(used, function.fn.__globals__.get(used))
        if used != name and used in stock and triton_internals().is_jitted(callee):
            callees[used], further = _rebuild(used, callee, given)
            reached |= further

    if "sees" in reached:
        callees = _edited_masks().masking_every_tile(callees)
    if reached:
        function = triton_internals().with_globals(function, callees)
    return function, reached


def _edited_masks() -> ModuleType:
    """It imports Triton, so it is loaded only when it is needed."""
    return importlib.import_module("kit.workbench.edited_masks")


def _is_differentiable(given: Functions, reach: Mapping[str, set[str]]) -> bool:
    """Whether the backward kernels follow the forward one. `reach` has each kernel's edits."""
    if not reach["prefill"]:
        return True
    if "query_grad_kernel" in given and "key_grad_kernel" in given:
        return True
    forward_only = reach["prefill"] - reach["query_grad"] - reach["key_grad"]
    return bool(reach["query_grad"] and reach["key_grad"]) and not forward_only


def _check_parameters(name: str, edited: "JITFunction") -> None:
    """The kit calls an edit as it calls its own, so an edit can add only optional parameters."""
    expected = list(inspect.signature(stock_functions()[name].fn).parameters)
    parameters = inspect.signature(edited.fn).parameters
    found = [
        one.name for one in parameters.values() if one.name in expected or one.default is one.empty
    ]
    if found == expected and list(parameters)[: len(expected)] == expected:
        return

    lacking = [one for one in expected if one not in found]
    added = [one for one in found if one not in expected]
    if lacking:
        difference = f"it lacks {', '.join(lacking)}"
    elif added:
        difference = f"it adds {', '.join(added)} with no default"
    else:
        difference = "they are in another order"
    raise KitError(
        f"The parameters of your {name} are not those that the kit's has today: {difference}. "
        f'Run workbench.edit("{name.removesuffix("_kernel")}") again, and make your change in '
        "the new cell."
    )
