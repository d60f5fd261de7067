"""Lines of a user's Triton code: the one behind an error, those that never ran, and their costs."""

import ast
import inspect
import linecache
import sysconfig
import textwrap
import traceback
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from importlib.util import find_spec
from pathlib import Path
from types import FrameType
from typing import NamedTuple

import kit
from kit.errors import KitError
from kit.kernels.launch import triton_internals
from kit.kernels.observer import RUNTIME, Launch
from kit.workbench.machine_code import Instruction, Place

KIT = f"{Path(kit.__path__[0])}/"
INSTALLED = [sysconfig.get_path(name) for name in ("purelib", "platlib", "stdlib")]
TRITON = [f"{folder}/" for folder in getattr(find_spec("triton"), "submodule_search_locations", [])]
LIBRARIES = (KIT, *TRITON, *INSTALLED, "<frozen")
NOWHERE = ("", 0)


class LineCount(NamedTuple):
    """A row of a `CompileReport`'s `lines`."""

    function: str
    line: int
    source: str
    instructions: int
    in_loop: int


class Line(NamedTuple):
    """In a notebook each cell is a file, so `number` is the line in the cell."""

    file: str
    number: int
    function: str

    def __str__(self) -> str:
        text = linecache.getline(self.file, self.number).strip()
        return f"line {self.number}, in {self.function}: {text}"


def is_users(filename: str) -> bool:
    return not filename.startswith(LIBRARIES)


def is_foreign(filename: str) -> bool:
    """Whether the file is a user's or another package's, and not the kit's or Triton's."""
    return not filename.startswith((KIT, *TRITON))


def running_line() -> Line:
    """The line that the interpreter is at."""
    stack = traceback.walk_stack(inspect.currentframe())
    line = _telling_line(pair for pair in stack if RUNTIME in pair[0].f_code.co_freevars)
    assert line is not None
    return line


def line_of_error(error: BaseException) -> Line | None:
    frames = [frame for one in _causes(error) for frame in traceback.walk_tb(one.__traceback__)]
    return _telling_line(reversed(frames))


def _telling_line(frames: Iterable[tuple[FrameType, int]]) -> Line | None:
    """The innermost line of a foreign kernel, or else of the kit's, or of the user's Python."""
    in_kit = in_python = None
    for frame, number in frames:
        code = frame.f_code
        file = code.co_filename
        if RUNTIME not in code.co_freevars:
            if in_python is None and is_users(file):
                in_python = Line(file, number, code.co_name)
        elif is_foreign(file):
            return Line(file, number, code.co_name)
        elif in_kit is None and file.startswith(KIT):
            in_kit = Line(file, number, code.co_name)
    return in_kit or in_python


def explain_run_error(error: BaseException) -> str:
    """The error, and the line that led to it. The kit's own errors read well with no name."""
    is_own = isinstance(error, KitError)
    message = str(error) if is_own else f"raised {type(error).__name__}: {error}"
    line = line_of_error(error)
    return f"{message}\n  at {line}" if line else message


def line_of_kernel(launch: Launch) -> Line:
    function = launch.kernel.fn
    return Line(function.__code__.co_filename, _line_of_def(function), function.__name__)


def explain_compile_error(error: BaseException, launch: Launch) -> str:
    """The same for the compiler's errors, which hold a source and a line in it, but no file."""
    chain = list(_causes(error))
    cause = chain[-1]
    by_source = {function.src: function.fn for function in triton_internals().functions_of(launch)}
    for one in reversed(chain):
        function = by_source.get(getattr(one, "src", None))
        node = getattr(one, "node", None)
        line_in_function = getattr(node, "lineno", None)
        if function is None or line_in_function is None:
            continue
        filename = function.__code__.co_filename
        if is_foreign(filename):
            line = _line_of_def(function) + line_in_function - 1
            message = getattr(cause, "error_message", None) or str(cause)
            return f"{message}\n  at {Line(filename, line, function.__name__)}"
    return str(cause)


def _causes(error: BaseException | None) -> Iterator[BaseException]:
    """The compiler wraps an error once for each device function on the way to it."""
    while error is not None:
        yield error
        error = error.__cause__


def _line_of_def(function: Callable[..., object]) -> int:
    """Triton counts a function's lines from here, below its decorators."""
    source, start = inspect.getsourcelines(function)
    return next(line for line, text in enumerate(source, start) if text.lstrip().startswith("def "))


def count_by_line(
    launch: Launch, code: list[Instruction], loop: list[Instruction]
) -> list[LineCount]:
    """A row for each source line that has instructions, the user's lines first."""
    function_at = {}
    for function in triton_internals().functions_of(launch):
        filename = function.fn.__code__.co_filename
        source, start = inspect.getsourcelines(function.fn)
        for line in range(start, start + len(source)):
            function_at[filename, line] = function.__name__

    in_all = Counter(map(_place_of, code))
    in_loop = Counter(map(_place_of, loop))
    rows = []
    for place in sorted(in_all, key=lambda place: (not is_users(place[0]), place)):
        filename, line = place
        name = function_at.get(place, "")
        text = linecache.getline(filename, line).strip()
        rows.append(LineCount(name, line, text, in_all[place], in_loop[place]))
    return rows


def _place_of(instruction: Instruction) -> Place:
    """It counts for the user's innermost line that led to it, or else the kit's, or Triton's."""
    users = [place for place in instruction.origin if is_users(place[0])]
    the_kits = [place for place in instruction.origin if place[0].startswith(KIT)]
    return [*users, *the_kits, *instruction.origin, NOWHERE][0]


def unreached_branches(functions: Iterable[Callable[..., object]], lines: set[Place]) -> list[str]:
    """Each `if`, `else` and loop of the user's `functions` of which none of `lines` is a part.

    In the kit's own functions only loops are named, since those decide whether an edit ran on every
    kind of tile.
    """
    found = set()
    for function in functions:
        filename = function.__code__.co_filename
        ran = {line for file, line in lines if file == filename}
        for node, side in _never_entered(_parsed(function), ran):
            if is_foreign(filename) or isinstance(node, ast.For | ast.While):
                description = side + str(Line(filename, node.lineno, function.__name__))
                found.add((function.__name__, node.lineno, description))
    return [description for _, _, description in sorted(found)]


def _parsed(function: Callable[..., object]) -> ast.AST:
    """With the line numbers that it has in its file."""
    source, start = inspect.getsourcelines(function)
    tree = ast.parse(textwrap.dedent("".join(source)))
    return ast.increment_lineno(tree, start - 1)


def _never_entered(node: ast.AST, ran: set[int]) -> Iterator[tuple[ast.stmt, str]]:
    """Each outermost branch that has no line in `ran`, with the words that say which side it is."""
    for attribute, side in (("body", ""), ("orelse", "the else of ")):
        block = getattr(node, attribute, [])
        if not block:
            continue
        its_lines = range(block[0].lineno, block[-1].end_lineno + 1)
        if isinstance(node, ast.If | ast.For | ast.While) and ran.isdisjoint(its_lines):
            yield node, side
        else:
            for statement in block:
                yield from _never_entered(statement, ran)
