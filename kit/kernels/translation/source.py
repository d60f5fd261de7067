"""Writing recorded values as Triton functions, whose numbers and tables arrive through `extra`.

So the source depends only on the operations, and a sweep over a number or a table compiles once.
"""

import hashlib
import linecache
from collections.abc import Iterator, Mapping, Sequence
from functools import cache, lru_cache

import torch
import triton
from torch import Tensor

from kit.kernels import tiling
from kit.kernels.translation import functions
from kit.kernels.translation.recorder import SCORE
from kit.kernels.translation.values import Number, Value, computed

INDICES = ("batch", "head", "q_idx", "kv_idx")
NAMESPACE = vars(functions) | {"tanh": tiling.tanh}


def in_order(*results: Value) -> Iterator[Value]:
    """Each value behind `results` once, after its operands."""
    done: set[Value] = set()
    waiting = list(reversed(results))
    while waiting:
        value = waiting[-1]
        needed = [operand for operand in value.operands if operand not in done]
        if needed:
            waiting += reversed(needed)
            continue
        waiting.pop()
        if value not in done:
            done.add(value)
            yield value


def as_tile(score: Value) -> Value:
    """The kernels need a whole tile from a `score_mod`, even from one that ignores the score."""
    if "score" in score.reads:
        return score
    return computed("tl.zeros_like({}) + {}", torch.float32, SCORE, score)


class Program:
    """Triton functions that share one `extra`, which starts with the tensors that are `given`."""

    def __init__(self, results: Sequence[Value], given: Sequence[Tensor]) -> None:
        self.tables = list(given)
        self.numbers: dict[torch.dtype, list[Number]] = {}
        self.callees: list[triton.JITFunction] = []
        self._code: dict[Value, str] = {}

        inputs = [value for value in in_order(*results) if not value.code]
        for value in inputs:
            if isinstance(value.given, Tensor):
                self._code[value] = f"extra[{len(self.tables)}]"
                self.tables.append(value.given)
            elif not isinstance(value.given, Number):
                self._code[value] = f"callee_{len(self.callees)}"
                self.callees.append(value.given)
        for value in inputs:
            if isinstance(value.given, Number):
                of_dtype = self.numbers.setdefault(value.dtype, [])
                place = len(self.tables) + list(self.numbers).index(value.dtype)
                self._code[value] = f"tl.load(extra[{place}] + {len(of_dtype)})"
                of_dtype.append(value.given)

    def extra(self, device: torch.device) -> tuple[Tensor, ...]:
        tables = [table.to(device) for table in self.tables]
        numbers = [_tensor(tuple(some), dtype, device) for dtype, some in self.numbers.items()]
        return (*tables, *numbers)

    def function(self, name: str, parameters: Sequence[str], result: Value) -> triton.JITFunction:
        if self.tables or self.numbers:
            parameters = [*parameters, "extra"]
        lines = [f"def {name}({', '.join(parameters)}):"]
        names: dict[Value, str] = {}
        for value in in_order(result):
            code = self._code.get(value) or value.code.format(*map(names.get, value.operands))
            if value.operands or (isinstance(value.given, Number) and not value.code):
                names[value] = f"x{len(lines)}"
                lines.append(f"    {names[value]} = {code}")
            else:
                names[value] = code
        lines.append(f"    return {names[result]}\n")
        return _jitted(name, "\n".join(lines), *self.callees)


@lru_cache(maxsize=1024)
def _tensor(numbers: tuple[Number, ...], dtype: torch.dtype, device: torch.device) -> Tensor:
    """It is kept, since a copy to a GPU waits for all that is running there."""
    with torch.inference_mode(False):
        return torch.tensor(numbers, dtype=dtype, device=device)


@cache
def _jitted(name: str, source: str, *callees: triton.JITFunction) -> triton.JITFunction:
    names = {f"callee_{place}": callee for place, callee in enumerate(callees)}
    return triton.jit(run_source(source, NAMESPACE | names)[name])


def run_source(source: str, names: Mapping[str, object]) -> dict[str, object]:
    """The globals after `source` has run. Triton reads a function's text through `linecache`."""
    filename = f"<translated {hashlib.sha256(source.encode()).hexdigest()[:12]}>"
    linecache.cache[filename] = len(source), None, source.splitlines(keepends=True), filename
    namespace = {**names, "__name__": "translated"}
    exec(compile(source, filename, "exec"), namespace)
    return namespace
