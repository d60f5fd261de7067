"""The Triton that a PyTorch `score_mod` or `mask_mod` becomes, as a cell for a person to change.

The kernels get a line for each operation, and numbers at run time. A cell has whole expressions,
plain numbers, and the function's own names.
"""

import ast
import hashlib
import itertools
import keyword
import sys
import textwrap
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from types import FrameType

import torch
from torch import Tensor

from kit.errors import LIBRARIES, KitError
from kit.kernels.translation import functions
from kit.kernels.translation.recorder import SCORE, Recorded, Recorder, indices_of
from kit.kernels.translation.source import INDICES, NAMESPACE, as_tile, in_order
from kit.kernels.translation.values import Number, Value, literal
from kit.kernels.user_functions import name_of
from kit.workbench.translated import role_of

LONGEST_TEXT = 2**29  # integers are as wide as a text of this length needs
WIDEST_EXPRESSION = 72  # characters
LARGEST_WRITTEN = 128  # entries of a table that the cell spells out
TAKEN = frozenset({"score", *INDICES, "extra", "float", *NAMESPACE, *keyword.kwlist})
_KEPT: dict[str, Tensor] = {}


def cell_for(fn: Callable[..., Tensor]) -> str:
    role = role_of(fn)
    if role is None:
        raise KitError(
            "name must be the name of a kernel, a PyTorch score_mod(score, batch, head, q_idx, "
            f"kv_idx) or a mask_mod(batch, head, q_idx, kv_idx); got {fn!r}."
        )
    is_score = role == "score_mod"
    recorded, names = _record(fn, is_score)
    name = f"{name_of(fn) if name_of(fn).isidentifier() else role}_in_triton"
    results = {role: as_tile(recorded.result) if is_score else recorded.result}
    if recorded.slope is not None:
        results["score_mod_grad"] = recorded.slope
    titles = {role: name, "score_mod_grad": f"{name}_grad"}

    tables = [value for value in in_order(*results.values()) if isinstance(value.given, Tensor)]
    for table in tables:
        names[table] = names.get(table) or _unused("table", names)
    parameters = [*["score"] * is_score, *INDICES, *["extra"] * bool(tables)]
    blocks = []
    for keyword_name, result in results.items():
        header = f"def {titles[keyword_name]}({', '.join(parameters)}):"
        body = _body(result, tables, names)
        if keyword_name == "score_mod_grad":
            body.insert(0, '"""d(new score) / d(score). Change it with the function above."""')
        blocks.append("\n".join(["@triton.jit", header, *(f"    {line}" for line in body)]))

    keywords = [f"{keyword_name}={titles[keyword_name]}" for keyword_name in results]
    blocks.append(_attention(keywords, {names[table]: table.given for table in tables}))
    code = "\n\n\n".join(blocks)
    return f"{_imports(code)}\n\n\n{code}"


def kept_table(key: str) -> Tensor:
    """A table that was too large to write into its cell."""
    if key not in _KEPT:
        raise KitError(
            f"The table {key} is kept only until Python restarts. Put your own tensor in its place "
            "in the cell, or call workbench.edit on your function again."
        )
    return _KEPT[key]


def _record(fn: Callable[..., Tensor], is_score: bool) -> tuple[Recorded, dict[Value, str]]:
    """What `fn` computes, and the names of its variables for the values that they held."""
    indices = indices_of(LONGEST_TEXT, LONGEST_TEXT, 2 * LONGEST_TEXT, LONGEST_TEXT)
    with torch.no_grad():
        recorder = Recorder()
        with _noting_variables() as variables:
            recorded = recorder.record(fn, [SCORE] * is_score + indices, derivative=is_score)
    names: dict[Value, str] = {}
    for name, x in variables:
        value = recorder.meaning_of(x)
        if value is None or value in names or name.lower() in TAKEN:
            continue
        if value.operands or isinstance(value.given, Tensor):
            names[value] = _unused(name.lower(), names)
    return recorded, names


@contextmanager
def _noting_variables() -> Iterator[list[tuple[str, Tensor]]]:
    """The tensors that each of the user's functions can name as it returns."""
    variables: list[tuple[str, Tensor]] = []

    def note(frame: FrameType, event: str, _: object) -> None:
        package = frame.f_globals.get("__name__", "").partition(".")[0]
        if event == "return" and package not in LIBRARIES:
            in_globals = {name: frame.f_globals.get(name) for name in frame.f_code.co_names}
            named = (in_globals | dict(frame.f_locals)).items()
            variables.extend((name, x) for name, x in named if isinstance(x, Tensor))

    profiler = sys.getprofile()
    if profiler is None:  # another's cannot always be put back
        sys.setprofile(note)
    try:
        yield variables
    finally:
        if profiler is None:
            sys.setprofile(None)


def _unused(name: str, names: Mapping[Value, str]) -> str:
    candidates = itertools.chain([name], (f"{name}_{count}" for count in itertools.count(2)))
    return next(one for one in candidates if one not in names.values())


def _body(result: Value, tables: Sequence[Value], known: Mapping[Value, str]) -> list[str]:
    """A value gets a line if it has a name, is used twice, or would make a line too long."""
    values = list(in_order(result))
    uses = Counter(operand for value in values for operand in value.operands)
    names = dict(known)
    lines = [f"{names[one]} = extra[{place}]" for place, one in enumerate(tables) if one in values]
    texts: dict[Value, str] = {}

    def expression(value: Value) -> str:
        code = value.code.format(*(f"({texts[operand]})" for operand in value.operands))
        return ast.unparse(ast.parse(code)).replace("'", '"')  # this drops needless brackets

    def assign(value: Value) -> None:
        names[value] = names.get(value) or _unused(_kind_of(value, names), names)
        lines.append(f"{names[value]} = {texts[value]}")
        texts[value] = names[value]

    for value in values:
        if isinstance(value.given, Number):
            texts[value] = literal(value.given)
            continue
        if value in tables:
            texts[value] = names[value]
            continue
        for operand in sorted(value.operands, key=lambda operand: -len(texts[operand])):
            is_inline = operand.operands and texts[operand] != names.get(operand)
            if is_inline and len(expression(value)) > WIDEST_EXPRESSION:
                assign(operand)
        texts[value] = expression(value)
        if value.operands and value is not result and (value in names or uses[value] > 1):
            assign(value)
    return [*lines, f"return {texts[result]}"]


def _kind_of(value: Value, names: Mapping[Value, str]) -> str:
    """A name for a value that the function did not name."""
    if value.code.startswith("tl.load"):
        return f"{names[value.operands[0]]}_entry"
    if value.dtype == torch.bool:
        return "condition"
    if value.dtype.is_floating_point:
        return "term" if "score" in value.reads else "factor"
    return "distance" if value.reads == {"q_idx", "kv_idx"} else "index"


def _attention(keywords: list[str], tables: Mapping[str, object]) -> str:
    lines = ["my_attention = partial(", "    kernels.attention,"]
    lines += [f"    {one}," for one in keywords]
    if tables:
        lines.append("    extra=(")
        for name, table in tables.items():
            assert isinstance(table, Tensor)
            lines.append(f"        # {name}, {list(table.shape)}")
            lines += [f"        {line}" for line in _written(name, table)]
        lines.append("    ),")
    return "\n".join([*lines, ")"])


def _written(name: str, table: Tensor) -> list[str]:
    """The lines of an expression for `table`."""
    flat = table.flatten().cpu()
    if len(flat) > LARGEST_WRITTEN:
        contents = flat.view(torch.uint8).numpy().tobytes()
        key = f"{name}-{hashlib.sha256(contents).hexdigest()[:8]}"
        _KEPT[key] = table.clone()
        return [f'kept_table("{key}"),  # a copy, until Python restarts: put your own tensor here']

    # NumPy gives the fewest digits that name each fp32.
    entries = map(float, map(str, flat.numpy())) if flat.dtype == torch.float32 else flat.tolist()
    numbers = ", ".join(map(literal, entries))
    options = "" if flat.dtype in (torch.float32, torch.int64) else f", dtype={flat.dtype}"
    if not table.is_cpu:
        options += f', device="{table.device}"'
    if len(numbers + options) <= WIDEST_EXPRESSION:
        return [f"torch.tensor([{numbers}]{options}),"]
    rows = [f"    {row}" for row in textwrap.wrap(numbers, WIDEST_EXPRESSION)]
    return ["torch.tensor([", *rows, f"]{options}),"]


def _imports(code: str) -> str:
    used = {node.id for node in ast.walk(ast.parse(code)) if isinstance(node, ast.Name)}
    helpers = sorted(used & vars(functions).keys() - {"tl", "triton"})
    lines = ["from functools import partial", ""]
    lines += ["import torch"] * ("torch" in used)
    lines += ["import triton", "import triton.language as tl", ""]
    lines.append(
        "from kit import kernels, workbench" if "tanh" in used else "from kit import kernels"
    )
    if len(helpers) > 3:
        lines += [f"from {functions.__name__} import (", *(f"    {one}," for one in helpers), ")"]
    elif helpers:
        lines.append(f"from {functions.__name__} import {', '.join(helpers)}")
    if "kept_table" in used:
        lines.append(f"from {__name__} import kept_table")
    if "tanh" in used:
        lines += ["", "with workbench.keeping_edits(globals()):"]
        lines.append("    from kit.kernels.tiling import tanh")
    return "\n".join(lines)
