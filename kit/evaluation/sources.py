"""A user's functions, as a result names them: by their source."""

import ast
import inspect
import textwrap
from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import lru_cache, partial
from types import CodeType, FunctionType
from typing import TypeGuard

from kit.evaluation.fingerprints import globals_of, is_library
from kit.kernels.user_functions import FunctionName, is_kernel, name_of
from kit.patches.patch import Patch

UserFunction = Callable[..., object]
Place = tuple[int, int]  # a line and a column


def functions_of(patch: Patch) -> dict[str, UserFunction]:
    """The functions that `patch` was given, by their role, such as "mask_mod"."""
    _, rows = patch._summary()
    return {role: name.function for role, name in rows.items() if isinstance(name, FunctionName)}


def source_of(function: UserFunction) -> str:
    """Its source, and a comment with the numbers and the user's functions that it captures.

    A library's function is only named.
    """
    if isinstance(function, partial):
        bound = {f"argument {index}": value for index, value in enumerate(function.args, start=1)}
        bound |= function.keywords
        given = [source_of(value) for value in bound.values() if _is_function(value)]
        return "\n\n".join([source_of(function.func) + _comment(bound), *given])
    if isinstance(function, FunctionType):
        plain = inspect.unwrap(function)
        module = getattr(plain, "__module__", None) or ""
        if not isinstance(plain, FunctionType) or is_library(module):
            return f"{module}.{name_of(plain)}"
        return _text_of(plain) + _comment(_captured(plain))
    if inspect.ismethod(function):
        return source_of(function.__func__) + _comment(getattr(function.__self__, "__dict__", {}))
    # A Triton kernel, a cached function, a position scheme, a module, and any other callable.
    for attribute in ("fn", "__wrapped__", "position_mod", "forward", "__call__"):
        inner = getattr(function, attribute, None)
        if inspect.isfunction(inner) or inspect.ismethod(inner):
            return source_of(inner)
    return name_of(function)


def _is_function(value: object) -> TypeGuard[UserFunction]:
    return isinstance(value, FunctionType | partial) or is_kernel(value)


def _text_of(function: FunctionType) -> str:
    """Python keeps no source of what `exec` has made, so that is named by its parameters."""
    is_lambda = function.__code__.co_name == "<lambda>"
    with suppress(OSError, SyntaxError, ValueError):
        if is_lambda:
            return _text_of_lambda(function)
        return textwrap.dedent(inspect.getsource(function)).strip()
    parameters = ", ".join(inspect.signature(function).parameters)
    head = f"lambda {parameters}" if is_lambda else f"def {function.__name__}({parameters})"
    return f"{head}: ..."


def _text_of_lambda(function: FunctionType) -> str:
    """`inspect` gives whole lines, and one line may hold several lambdas, also one in another."""
    lines, _ = inspect.findsource(function)
    text = "".join(lines)
    first, last = _extent(function.__code__)
    around = [node for node in _lambdas_in(text) if _holds(node.body, first, last)]
    innermost = max(around, key=lambda node: (node.lineno, node.col_offset))
    return str(ast.get_source_segment(text, innermost))


@lru_cache(maxsize=8)
def _lambdas_in(text: str) -> list[ast.Lambda]:
    return [node for node in ast.walk(ast.parse(text)) if isinstance(node, ast.Lambda)]


def _extent(code: CodeType) -> tuple[Place, Place]:
    """Where the first of its instructions starts in the source, and where the last one ends."""
    places = []
    for line, end_line, column, end_column in code.co_positions():
        if line and end_line and end_column and column is not None:
            places += [(line, column), (end_line, end_column)]
    return min(places), max(places)


def _holds(node: ast.expr, first: Place, last: Place) -> bool:
    start = node.lineno, node.col_offset
    end = node.end_lineno or 0, node.end_col_offset or 0
    return start <= first and last <= end


def _captured(function: FunctionType) -> dict[str, object]:
    code = function.__code__
    values = globals_of(function)
    for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
        with suppress(ValueError):  # the variable has no value yet
            values[name] = cell.cell_contents
    for name, parameter in inspect.signature(function).parameters.items():
        values[name] = parameter.default
    return values


def _comment(values: Mapping[str, object]) -> str:
    """A string is left out, since it may be a path or a secret."""
    shown = []
    for name, value in values.items():
        if isinstance(value, int | float):
            shown.append(f"{name} = {value}")
        elif isinstance(value, FunctionType) and value.__name__ not in (name, "<lambda>"):
            shown.append(f"{name} = {value.__name__}")
    return f"\n# with {', '.join(shown)}" if shown else ""
