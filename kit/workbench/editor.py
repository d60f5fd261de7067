"""The source of a kernel in a cell, and the edited kernel behind the kit's own launchers."""

import difflib
import importlib
import inspect
import textwrap
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, MutableMapping, Sequence
from contextlib import contextmanager
from functools import cache
from html import escape
from typing import Any

from kit import kernels
from kit.display.progress import in_notebook
from kit.display.summaries import as_plain_text
from kit.errors import KitError, check_choice
from kit.kernels.launch import Edits, triton_internals
from kit.kernels.tile_sizes import Tiles

MODULES = ("tiling", "rotary", "prefill", "decode", "backward")
DIFF_COLOURS = {
    "+": "#2ea04340",
    "-": "#f8514940",
    "@": "#388bfd30",
}  # translucent, for a light or a dark theme


def kernel_source(name: str) -> str:
    """Return a cell with the source of a kernel, such as "prefill", or of a device function, such as "attend_tile".

    Its last line makes a function, `my_attention` or `my_rope`, that runs whatever the cell then holds, together
    with the edits that other cells have made.
    """
    stock = _stock()
    name = check_choice("name", f"{name}_kernel" if f"{name}_kernel" in stock else name, stock)
    function, imports = stock[name].fn, defaultdict(list)
    for used in sorted(function.__code__.co_names):
        if used in stock:
            imports[stock[used].fn.__module__].append(used)
        elif used in ("FAR", "LOG2_E"):
            imports["kit.kernels.tiling"].append(used)
    if name.endswith("_kernel"):
        imports["kit.kernels.arguments"].append("PER_LENGTH")
    lines = ["import triton", "import triton.language as tl", "", "from kit import workbench"]
    if imports:
        lines += ["", "with workbench.keeping_edits(globals()):"]
        lines += [
            f"    from {module} import {', '.join(names)}"
            for module, names in sorted(imports.items())
        ]
    role = "rope" if name == "rope_kernel" else "attention"
    last = f"my_{role} = workbench.{role}_with({name}, namespace=globals())"
    return "\n".join([*lines, "", "", inspect.getsource(function), "", last])


def edit(name: str) -> None:
    """Put `kernel_source(name)` into a new cell below this one. Outside a notebook, print it."""
    if in_notebook():
        importlib.import_module("IPython").get_ipython().set_next_input(kernel_source(name))
    else:
        print(kernel_source(name))


@contextmanager
def keeping_edits(namespace: MutableMapping[str, object]) -> Iterator[None]:
    """Stop the imports in a `with` block from replacing the edited functions that `namespace` already holds."""
    edited = _edited_in(namespace)
    try:
        yield
    finally:
        namespace.update(edited)


def attention_with(
    *functions: object, tiles: Tiles | None = None, namespace: Mapping[str, object] | None = None
) -> Callable[..., object]:
    """Make a version of `kernels.attention` in which your Triton `functions` replace the kit's of the same names.

    An edited device function reaches every kernel that calls it. An edited prefill kernel also serves decode
    steps, unless decode is edited too, and has no gradient unless both backward kernels are. `tiles` replaces
    the table's. With `namespace=globals()`, the edited functions of other cells join in; `del` one to drop it.
    """
    others = {
        name: function
        for name, function in _edited_in(namespace or {}).items()
        if name != "rope_kernel"
    }
    edits = _build_edits(others | _by_name(functions), tiles)
    if list(edits.kernels) == ["rope"]:
        raise KitError(f"kernels.attention never runs {', '.join(edits.functions)}.")
    return _through(kernels.attention, edits)


def rope_with(
    *functions: object, namespace: Mapping[str, object] | None = None
) -> Callable[..., object]:
    """Make a version of `kernels.rope` in which your Triton `functions` replace the kit's of the same names."""
    edits = _build_edits(_edited_in(namespace or {}) | _by_name(functions), None)
    if edits.kernels and "rope" not in edits.kernels:
        raise KitError(f"kernels.rope never runs {', '.join(edits.functions)}.")
    return _through(kernels.rope, edits)


class Diff(str):
    """A unified diff, which shows itself in colour in a notebook."""

    def __repr__(self) -> str:
        return self or "There is no difference from the kit's own."

    def _repr_html_(self) -> str:
        lines = "".join(
            f'<div style="background-color:{DIFF_COLOURS.get(line[:1], "transparent")}">{escape(line)}</div>'
            for line in repr(self).splitlines()
        )
        return as_plain_text(
            f'<pre style="margin:0;white-space:pre;overflow-x:auto;font-size:11px">{lines}</pre>'
        )


def diff(function: Callable[..., object]) -> Diff:
    """Show how an edited `@triton.jit` function, or each edit inside a `my_attention`, differs from the kit's."""
    edits = edits_of(function)
    lines: list[str] = []
    for name, edited in (edits.functions if edits else _by_name([function])).items():
        ours, theirs = (
            textwrap.dedent(inspect.getsource(one.fn)).splitlines()
            for one in (_stock()[name], edited)
        )
        lines += difflib.unified_diff(
            ours, theirs, f"the kit's {name}", f"your {name}", lineterm="", n=2
        )
    return Diff("\n".join(lines))


def edits_of(function: object) -> Edits | None:
    """Those of a function from `attention_with` or `rope_with`, or of a `partial` of one."""
    edits = getattr(getattr(function, "func", function), "edits", None)
    return edits if isinstance(edits, Edits) else None


def _through(public: Callable[..., object], edits: Edits) -> Callable[..., object]:
    def run(*args: object, **kwargs: Any) -> Any:
        return public(*args, **kwargs, backend="triton", _edits=edits)

    # With no `backend` to pass, nothing can route around the edit.
    signature = inspect.signature(public)
    parameters = [
        one for one in signature.parameters.values() if one.name not in ("backend", "_edits")
    ]
    vars(run).update(__signature__=signature.replace(parameters=parameters), edits=edits)
    run.__name__ = run.__qualname__ = f"edited {public.__name__}"
    return run


def _by_name(functions: Sequence[Any]) -> dict[str, Any]:
    for function in functions:
        if not triton_internals().is_jitted(function):
            raise KitError(f"Expected a @triton.jit function; got {function!r}.")
        if function.__name__ not in _stock():
            raise KitError(
                f"{function.__name__} must keep the name of what it replaces: one of {', '.join(_stock())}."
            )
    return {function.__name__: function for function in functions}


def _edited_in(namespace: Mapping[str, object]) -> dict[str, object]:
    """The Triton functions in `namespace` that have the name of one of the kit's, and are not the kit's."""
    is_jitted = triton_internals().is_jitted
    return {
        name: namespace[name]
        for name, ours in _stock().items()
        if is_jitted(namespace.get(name)) and namespace[name] is not ours
    }


def _build_edits(given: dict[str, Any], tiles: Tiles | None) -> Edits:
    """Rebuild each kernel that is among the `given` functions or calls one of them, however indirectly."""
    stock, internals = _stock(), triton_internals()
    shims = importlib.import_module("kit.workbench.shims")
    functions = dict(given)

    def rebuilt(name: str, function: Any) -> tuple[object, frozenset[str]]:
        """`function` with the edits in place, and the names of the edits that it reaches."""
        reached, changes = {name} if name in functions else set(), {}
        for used in function.fn.__code__.co_names:
            callee = given.get(used, function.fn.__globals__.get(used))
            if used == name or used not in stock or not internals.is_jitted(callee):
                continue
            if callee is not stock[used]:
                functions[used] = callee
            changes[used], further = rebuilt(used, callee)
            reached |= further
        if (
            "sees" in given
            and "queries_that_see_all" in changes
            and "queries_that_see_all" not in given
        ):
            changes["queries_that_see_all"] = shims.no_query_sees_all
        if reached:
            function = internals.with_globals(function, changes)
        if name == "attend_tile" and not {"softcap", "extra"} <= set(function.arg_names):
            function = shims.fit_attend_tile(function)
        return function, frozenset(reached)

    built = {
        name.removesuffix("_kernel"): rebuilt(name, given.get(name, function))
        for name, function in stock.items()
        if name.endswith("_kernel")
    }
    reach = {name: reached for name, (_, reached) in built.items()}
    forward_only = reach["prefill"] - reach["query_grad"] - reach["key_grad"]
    backward_follows = bool(reach["query_grad"] and reach["key_grad"]) and not forward_only
    return Edits(
        functions=functions,
        kernels={name: kernel for name, (kernel, reached) in built.items() if reached},
        tiles=tiles,
        decodes="decode_kernel" in given or "prefill_kernel" not in given,
        differentiable=not reach["prefill"]
        or backward_follows
        or {"query_grad_kernel", "key_grad_kernel"} <= set(given),
    )


@cache
def _stock() -> dict[str, Any]:
    """Every Triton function of the kit, by name."""
    is_jitted = triton_internals().is_jitted
    modules = [importlib.import_module(f"kit.kernels.{module}") for module in MODULES]
    return {
        name: value
        for module in modules
        for name, value in vars(module).items()
        if is_jitted(value)
    }
