"""The lines of a user's Triton code: the one behind an error, those that never ran, and what each compiles to."""

import ast
import inspect
import linecache
import sysconfig
import textwrap
import traceback
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import kit
from kit.kernels.launch import triton_internals
from kit.workbench.machine_code import Instruction

LINE_COLUMNS = ("function", "line", "source", "instructions", "in_loop")
KIT = str(Path(kit.__path__[0]))
LIBRARIES = (
    KIT + "/",
    *(sysconfig.get_path(name) for name in ("purelib", "platlib", "stdlib")),
    "<frozen",
)


def is_users(filename: str) -> bool:
    return not filename.startswith(LIBRARIES)


def name_line(filename: str, line: int, function: str) -> str:
    """In a notebook each cell is a file, so `line` is the line in the cell."""
    return f"line {line}, in {function}: {linecache.getline(filename, line).strip()}"


def explain_run_error(error: BaseException) -> str:
    """The innermost error, and the innermost line of the user's that led to it."""
    chain = list(_causes(error))
    frames = [
        frame
        for one in chain
        for frame in traceback.extract_tb(one.__traceback__)
        if is_users(frame.filename)
    ]
    cause = next((one for one in chain if type(one).__name__ != "InterpreterError"), error)
    where = (
        f"\n  at {name_line(frames[-1].filename, frames[-1].lineno or 0, frames[-1].name)}"
        if frames
        else ""
    )
    return f"{type(cause).__name__}: {cause}{where}"


def explain_compile_error(error: BaseException, launch: object) -> str:
    """The same for the compiler, whose errors hold a function's source and a line within it, but no file."""
    chain = list(_causes(error))
    functions = {function.src: function.fn for function in triton_internals().functions_of(launch)}
    message = getattr(chain[-1], "error_message", None) or str(chain[-1])
    for one in reversed(chain):
        function, line = (
            functions.get(getattr(one, "src", None)),
            getattr(getattr(one, "node", None), "lineno", None),
        )
        if function is not None and line is not None and is_users(function.__code__.co_filename):
            source, start = inspect.getsourcelines(function)
            decorators = next(
                index for index, text in enumerate(source) if text.lstrip().startswith("def ")
            )
            where = name_line(
                function.__code__.co_filename, start + decorators + line - 1, function.__name__
            )
            return f"{message}\n  at {where}"
    return str(chain[-1])


def _causes(error: BaseException | None) -> Iterator[BaseException]:
    """Triton wraps an error once for each device function on the way to it."""
    while error is not None:
        yield error
        error = error.__cause__


def count_by_line(
    launch: object, code: list[Instruction], loop: list[Instruction]
) -> list[dict[str, object]]:
    """A row for each source line. An instruction counts for the user's line that led to it, or else for the kit's."""
    names: dict[tuple[str, int], str] = {}
    for function in triton_internals().functions_of(launch):
        source, start = inspect.getsourcelines(function.fn)
        names |= {
            (function.fn.__code__.co_filename, start + i): function.__name__
            for i in range(len(source))
        }

    def line_of(instruction: Instruction) -> tuple[str, int]:
        places = instruction.origin or [("", 0)]
        return min(places, key=lambda place: (not is_users(place[0]), not place[0].startswith(KIT)))

    rows, in_loop = [], Counter(map(line_of, loop))
    for place, count in sorted(
        Counter(map(line_of, code)).items(), key=lambda x: (not is_users(x[0][0]), x[0])
    ):
        values = (
            names.get(place, ""),
            place[1],
            linecache.getline(*place).strip(),
            count,
            in_loop[place],
        )
        rows.append(dict(zip(LINE_COLUMNS, values, strict=True)))
    return rows


def unreached_branches(functions: set[Any], lines: set[tuple[str, int]]) -> list[str]:
    """Each `if`, `else` and loop of the user's `functions` of which none of `lines` is a part.

    In the kit's own functions only loops are named, since those decide whether an edit ran on every kind of tile.
    """
    found = set()
    for function in functions:
        filename = function.__code__.co_filename
        source, start = inspect.getsourcelines(function)
        tree = ast.increment_lineno(ast.parse(textwrap.dedent("".join(source))), start - 1)
        ran = {line for file, line in lines if file == filename}
        for node, side in _never_entered(tree, ran):
            if is_users(filename) or isinstance(node, ast.For | ast.While):
                found.add(
                    (
                        function.__name__,
                        node.lineno,
                        side + name_line(filename, node.lineno, function.__name__),
                    )
                )
    return [description for *_, description in sorted(found)]


def _never_entered(node: ast.AST, ran: set[int]) -> Iterator[tuple[ast.stmt, str]]:
    """Outermost branches only."""
    for side, block in (
        ("", getattr(node, "body", [])),
        ("the else of ", getattr(node, "orelse", [])),
    ):
        entered = not block or not ran.isdisjoint(range(block[0].lineno, block[-1].end_lineno + 1))
        if not entered and isinstance(node, ast.If | ast.For | ast.While):
            yield node, side
        else:
            for statement in block:
                yield from _never_entered(statement, ran)
