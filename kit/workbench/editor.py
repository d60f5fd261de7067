"""The source of a kernel in a cell, and the edited kernel behind the kit's own launchers."""

import importlib
import inspect
from collections import defaultdict
from collections.abc import Callable, Sequence
from functools import cache
from typing import Any

from torch import Tensor

from kit import kernels
from kit.display import in_notebook
from kit.errors import KitError, check_choice
from kit.kernels.launch import SETTINGS, launch_settings, triton_internals
from kit.kernels.tile_sizes import Tiles
from kit.kernels.user_functions import name_of

MODULES = ("tiling", "rotary", "prefill", "decode", "backward")


def kernel_source(name: str) -> str:
    """A cell that defines one of the kit's kernels, such as "prefill", or a device function, such as "attend_tile".

    Its last line makes a function, `my_attention` or `my_rope`, that runs whatever the cell then holds.
    """
    stock = _stock()
    name = check_choice("name", f"{name}_kernel" if f"{name}_kernel" in stock else name, stock)
    function, imports = stock[name].fn, defaultdict(list)
    for used in function.__code__.co_names:
        if used in stock:
            imports[stock[used].fn.__module__].append(used)
        elif used in ("FAR", "LOG2_E"):
            imports["kit.kernels.tiling"].append(used)
    if name.endswith("_kernel"):
        imports["kit.kernels.arguments"].append("PER_LENGTH")
    role = "rope" if name == "rope_kernel" else "attention"
    lines = ["import triton", "import triton.language as tl", "", "from kit import workbench"]
    lines += [f"from {module} import {', '.join(sorted(names))}" for module, names in sorted(imports.items())]
    return "\n".join([*lines, "", "", inspect.getsource(function), "", f"my_{role} = workbench.{role}_with({name})"])


def edit(name: str) -> None:
    """Put `kernel_source(name)` into a new cell below this one. Outside a notebook, print it."""
    if in_notebook():
        importlib.import_module("IPython").get_ipython().set_next_input(kernel_source(name))
    else:
        print(kernel_source(name))


def attention_with(*functions: Any, tiles: Tiles | None = None) -> Callable[..., Tensor]:
    """`kernels.attention` on Triton, with each of `functions` in place of the kit's own of that name.

    An edited device function reaches every kernel that calls it. An edited prefill kernel also serves decode
    steps, unless decode is edited too, and has no gradient unless both backward kernels are. `tiles` replaces
    the table's.
    """
    return _through(kernels.attention, functions, tiles, lambda edited: edited != ["rope"])


def rope_with(*functions: Any) -> Callable[..., Tensor]:
    """`kernels.rope` on Triton, with each of `functions` in place of the kit's own of that name."""
    return _through(kernels.rope, functions, None, lambda edited: "rope" in edited)


def _through(
    public: Callable[..., Tensor], functions: Sequence[Any], tiles: Tiles | None, reaches: Callable[[list[str]], bool]
) -> Callable[..., Tensor]:
    edited = _edited_kernels(functions)
    if edited and not reaches(list(edited)):
        raise KitError(f"kernels.{public.__name__} never runs {', '.join(map(name_of, functions))}.")

    def run(*args: Any, **kwargs: Any) -> Tensor:
        with launch_settings(kernels=edited, tiles=tiles or SETTINGS.get().tiles):
            return public(*args, **kwargs, backend="triton")

    # With no `backend` to pass, nothing can route around the edit.
    signature = inspect.signature(public)
    parameters = [parameter for parameter in signature.parameters.values() if parameter.name != "backend"]
    vars(run)["__signature__"] = signature.replace(parameters=parameters)
    run.__name__ = run.__qualname__ = f"edited {public.__name__}"
    return run


def _edited_kernels(functions: Sequence[Any]) -> dict[str, Any]:
    """Each kernel that is among `functions` or calls one of them, rebuilt, by the name that it launches under."""
    stock, internals = _stock(), triton_internals()
    for function in functions:
        if not internals.is_jitted(function):
            raise KitError(f"Expected a @triton.jit function; got {function!r}.")
        if function.__name__ not in stock:
            raise KitError(f"{function.__name__} must keep the name of what it replaces: one of {', '.join(stock)}.")
    given = {function.__name__: function for function in functions}

    @cache
    def rebuilt(name: str) -> Any:
        function = given.get(name, stock[name])
        names, namespace = function.fn.__code__.co_names, function.fn.__globals__
        callees = [used for used in names if used != name and used in stock and namespace.get(used) is stock[used]]
        changed = {callee: rebuilt(callee) for callee in callees if rebuilt(callee) is not stock[callee]}
        return internals.with_globals(function, changed) if changed or name in given else function

    launched = [name for name in stock if name.endswith("_kernel")]
    return {name.removesuffix("_kernel"): rebuilt(name) for name in launched if rebuilt(name) is not stock[name]}


def _stock() -> dict[str, Any]:
    """Every Triton function of the kit, by name."""
    is_jitted = triton_internals().is_jitted
    modules = [importlib.import_module(f"kit.kernels.{module}") for module in MODULES]
    return {name: value for module in modules for name, value in vars(module).items() if is_jitted(value)}
