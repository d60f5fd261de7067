"""The source of a kernel in a cell, and the edited kernel behind the kit's own launchers."""

import difflib
import importlib
import inspect
import textwrap
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, MutableMapping
from contextlib import contextmanager
from html import escape
from typing import TYPE_CHECKING, TypeVar

from kit import kernels
from kit.display.progress import in_notebook
from kit.display.summaries import as_plain_text
from kit.errors import KitError, check_choice
from kit.kernels.arguments import Modifier
from kit.kernels.launch import Edits
from kit.kernels.tile_sizes import Tiles
from kit.workbench.rebuild import build_edits, by_name, edited_in, stock_functions

if TYPE_CHECKING:
    from triton import JITFunction

Result = TypeVar("Result")
CONSTANTS = ("FAR", "LOG2_E")  # those of kit.kernels.tiling that Triton functions read
# They are translucent, to suit a light or a dark theme.
DIFF_COLOURS = {"+": "#2ea04340", "-": "#f8514940", "@": "#388bfd30"}


def kernel_source(name: str | Modifier) -> str:
    """Return a cell with the source of a kernel or a device function, or with the Triton that a
    PyTorch `score_mod` or `mask_mod` becomes.

    The cell ends by making a function, `my_attention` or `my_rope`, that runs whatever the cell
    then holds. For one of the kit's functions, the edits that other cells have made join in.

    Args:
        name: A kernel, such as "prefill", a device function, such as "attend_tile", or your own
            PyTorch function.

    Example:
        >>> print(kit.workbench.kernel_source("attend_tile").splitlines()[-1])
        my_attention = workbench.attention_with(attend_tile, namespace=globals())
        >>> def recency(score, batch, head, q_idx, kv_idx):
        ...     return score - 0.01 * (q_idx - kv_idx)
        >>> cell = kit.workbench.kernel_source(recency)
    """
    stock = stock_functions()
    if not isinstance(name, str):  # that module needs Triton, which this one does not
        return importlib.import_module("kit.workbench.translated_cell").cell_for(name)
    if f"{name}_kernel" in stock:
        name = f"{name}_kernel"
    check_choice("name", name, stock)

    lines = ["import triton", "import triton.language as tl", "", "from kit import workbench"]
    imports = _imports_of(name)
    if imports:
        lines += ["", "with workbench.keeping_edits(globals()):"]
        for module, names in sorted(imports.items()):
            lines.append(f"    from {module} import {', '.join(names)}")
    lines += ["", "", inspect.getsource(stock[name].fn), ""]
    role = "rope" if name == "rope_kernel" else "attention"
    lines.append(f"my_{role} = workbench.{role}_with({name}, namespace=globals())")
    return "\n".join(lines)


def _imports_of(name: str) -> dict[str, list[str]]:
    """The kit's names that the Triton function `name` uses, by their module."""
    stock = stock_functions()
    imports = defaultdict(list)
    for used in sorted(stock[name].fn.__code__.co_names):
        if used in stock:
            imports[stock[used].fn.__module__].append(used)
        elif used in CONSTANTS:
            imports["kit.kernels.tiling"].append(used)
    if name.endswith("_kernel"):
        imports["kit.kernels.arguments"].append("PER_LENGTH")  # for its decorator
    return imports


def edit(name: str | Modifier) -> None:
    """Put `kernel_source(name)` into a new cell below this one. Outside a notebook, print it.

    Args:
        name: A kernel, such as "prefill", a device function, such as "attend_tile", or your own
            PyTorch `score_mod` or `mask_mod`.

    Example:
        >>> kit.workbench.edit("attend_tile")
    """
    source = kernel_source(name)
    if in_notebook():
        importlib.import_module("IPython").get_ipython().set_next_input(source)
    else:
        print(source)


@contextmanager
def keeping_edits(namespace: MutableMapping[str, object]) -> Iterator[None]:
    """Stop the imports in a `with` block from replacing the edited functions that `namespace`
    already holds.

    Args:
        namespace: The notebook's `globals()`.

    Example:
        >>> with kit.workbench.keeping_edits(globals()):
        ...     from kit.kernels.tiling import attend_tile, load_rows
    """
    edited = edited_in(namespace)
    try:
        yield
    finally:
        namespace.update(edited)


def attention_with(
    *functions: "JITFunction",
    tiles: Tiles | None = None,
    namespace: Mapping[str, object] | None = None,
) -> Callable[..., object]:
    """Make a version of `kernels.attention` in which your Triton `functions` replace the kit's of
    the same names.

    An edited device function reaches every kernel that calls it. An edited prefill kernel also
    serves decode steps, unless decode is edited too, and has no gradient unless both backward
    kernels are.

    Args:
        *functions: `@triton.jit` functions, each with the name and the parameters of the one that
            it replaces.
        tiles: Tiles to use in place of the table's.
        namespace: With `globals()`, the edited functions of other cells join in. `del` one to
            drop it.

    Returns:
        A function with the signature of `kernels.attention`, less `backend`.

    Example:
        >>> from kit.kernels.tiling import attend_tile  # or your edit of it
        >>> my_attention = kit.workbench.attention_with(attend_tile)
        >>> q, k, v = kit.workbench.random_heads(20, heads=2, kv_heads=1, head_dim=16)
        >>> my_attention(q, k, v).shape
        torch.Size([1, 2, 20, 16])
    """
    others = edited_in(namespace or {})
    others.pop("rope_kernel", None)
    edits = build_edits(others | by_name(functions), tiles)
    if list(edits.kernels) == ["rope"]:
        raise KitError(f"kernels.attention never runs {', '.join(edits.functions)}.")
    return _with_edits(kernels.attention, edits)


def rope_with(
    *functions: "JITFunction", namespace: Mapping[str, object] | None = None
) -> Callable[..., object]:
    """Make a version of `kernels.rope` in which your Triton `functions` replace the kit's of the
    same names.

    Args:
        *functions: `@triton.jit` functions, each with the name and the parameters of the one that
            it replaces.
        namespace: With `globals()`, the edited functions of other cells join in.

    Returns:
        A function with the signature of `kernels.rope`, less `backend`.

    Example:
        >>> from kit.kernels.rotary import rope_kernel  # or your edit of it
        >>> my_rope = kit.workbench.rope_with(rope_kernel)
        >>> x, angles = torch.randn(1, 2, 20, 16), torch.randn(1, 20, 8)
        >>> my_rope(x, angles.cos(), angles.sin()).shape
        torch.Size([1, 2, 20, 16])
    """
    edits = build_edits(edited_in(namespace or {}) | by_name(functions), tiles=None)
    if edits.kernels and "rope" not in edits.kernels:
        raise KitError(f"kernels.rope never runs {', '.join(edits.functions)}.")
    return _with_edits(kernels.rope, edits)


def _with_edits(public: Callable[..., Result], edits: Edits) -> Callable[..., Result]:
    def run(*args: object, **kwargs: object) -> Result:
        return public(*args, **kwargs, backend="triton", _edits=edits)

    # With no `backend` to pass, nothing can route around the edit.
    signature = inspect.signature(public)
    kept = [one for one in signature.parameters.values() if one.name not in ("backend", "_edits")]
    vars(run).update(__signature__=signature.replace(parameters=kept), edits=edits)
    run.__name__ = run.__qualname__ = f"edited {public.__name__}"
    return run


def edits_of(function: Callable[..., object]) -> Edits | None:
    """Those of a function from `attention_with` or `rope_with`, or of a `partial` of one."""
    unwrapped = getattr(function, "func", function)
    edits = getattr(unwrapped, "edits", None)
    return edits if isinstance(edits, Edits) else None


class Diff(str):
    """A unified diff, which shows itself in colour in a notebook."""

    def __repr__(self) -> str:
        return self if self else "There is no difference from the kit's own."

    def _repr_html_(self) -> str:
        rows = ""
        for line in repr(self).splitlines():
            colour = DIFF_COLOURS.get(line[:1], "transparent")
            rows += f'<div style="background-color:{colour}">{escape(line)}</div>'
        style = "margin:0;white-space:pre;overflow-x:auto;font-size:11px"
        return as_plain_text(f'<pre style="{style}">{rows}</pre>')


def diff(function: Callable[..., object]) -> Diff:
    """Show how an edited `@triton.jit` function, or each edit inside a `my_attention`, differs
    from the kit's.

    Args:
        function: An edited function, a result of `attention_with` or `rope_with`, or a `partial`
            of such a result.

    Returns:
        A unified diff, as a string that shows itself in colour in a notebook.

    Example:
        >>> from kit.kernels.tiling import attend_tile  # or your edit of it
        >>> kit.workbench.diff(attend_tile)
        There is no difference from the kit's own.
    """
    edits = edits_of(function)
    functions = edits.functions if edits else by_name([function])
    lines: list[str] = []
    for name, edited in functions.items():
        before = _source_lines(stock_functions()[name])
        after = _source_lines(edited)
        titles = f"the kit's {name}", f"your {name}"
        lines += difflib.unified_diff(before, after, *titles, lineterm="", n=2)
    return Diff("\n".join(lines))


def _source_lines(function: "JITFunction") -> list[str]:
    return textwrap.dedent(inspect.getsource(function.fn)).splitlines()
