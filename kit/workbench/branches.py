"""The branches of Triton functions that an interpreted run never entered."""

import ast
import inspect
import textwrap
from collections.abc import Iterator
from typing import Any

from kit.workbench.error_lines import is_users, name_line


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
                found.add((function.__name__, node.lineno, side + name_line(filename, node.lineno, function.__name__)))
    return [description for *_, description in sorted(found)]


def _never_entered(node: ast.AST, ran: set[int]) -> Iterator[tuple[ast.stmt, str]]:
    """Outermost branches only."""
    for side, block in (("", getattr(node, "body", [])), ("the else of ", getattr(node, "orelse", []))):
        entered = not block or not ran.isdisjoint(range(block[0].lineno, block[-1].end_lineno + 1))
        if not entered and isinstance(node, ast.If | ast.For | ast.While):
            yield node, side
        else:
            for statement in block:
                yield from _never_entered(statement, ran)
