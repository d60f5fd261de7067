"""Calling a PyTorch function on stand-ins for one score and its indices, to learn what it computes.

Closures, helpers, partials and modules all come out as the same ATen operations. Those that touch
no stand-in simply run, and their results become the numbers and the tables of the kernel.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor
from torch._ops import OpOverload
from torch.nn.functional import embedding
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from kit.errors import KitError
from kit.kernels.translation import operations
from kit.kernels.translation.lookups import Check, Row, divisor_checks
from kit.kernels.translation.values import Bounds, Number, Value, argument, converted, number
from kit.kernels.user_functions import name_of

SCORE = argument("score", torch.float32)
INTEGERS = (torch.bool, torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64)
FLOATS = (torch.float16, torch.bfloat16, torch.float32, torch.float64)
COPIES = frozenset({"clone", "to_copy", "sum", "unsafe_view"})  # on a single element
ARITHMETIC = frozenset({"add", "sub", "mul", "div", "pow"})  # these do not round a Python number
READERS = (Tensor.tolist, Tensor.numpy, Tensor.__array__, Tensor.__dlpack__)
READS_A_VALUE = "it turns a score or an index into a Python value, as `if`, `and` and `int` do"


@dataclass(eq=False)
class Untranslatable(KitError):
    """The Triton kernels cannot run the edit called `name`. `reason` is a clause."""

    reason: str
    name: str = ""

    def __str__(self) -> str:
        return (
            f"{self.name or 'The edit'} cannot be translated to Triton, because {self.reason}. "
            'With backend="auto" it runs in PyTorch.'
        )


@contextmanager
def naming(function: Callable[..., object]) -> Iterator[None]:
    """Blame `function` for an error in the block, unless one that it calls has been blamed."""
    try:
        yield
    except Untranslatable as error:
        error.name = error.name or name_of(function)
        raise
    except Exception as error:
        reason = f"it fails on a single score: {error!s:.200}"
        raise Untranslatable(reason, name_of(function)) from error


class Recorded(NamedTuple):
    result: Value
    slope: Value | None = None  # d(result) / d(score)
    checks: Sequence[Check] = ()


def indices_of(batch: int, heads: int, q_len: int, k_len: int) -> list[Value]:
    """The four indices that a kernel passes to a modifier, in a call of these sizes."""
    bounds = {
        "batch": Bounds(0, batch - 1),
        "head": Bounds(0, heads - 1),
        "q_idx": Bounds(min(k_len - q_len, 0), k_len - 1),
        "kv_idx": Bounds(0, k_len - 1),
    }
    return [argument(name, torch.int32, limits) for name, limits in bounds.items()]


class Recorder(TorchDispatchMode):
    """Each stand-in is a CPU tensor of one element. Views share its address, and so its value."""

    def __init__(self) -> None:
        super().__init__()
        self.values: dict[int, Value | Row] = {}
        self.checks: list[Check] = []
        self._trains = torch.is_grad_enabled()
        self._made: dict[int, Tensor] = {}  # kept alive, so that no address is used twice
        self._tables: dict[int, Row] = {}  # by the id of the tensor

    def record(
        self, function: Callable[..., Tensor], arguments: Sequence[Value], derivative: bool
    ) -> Recorded:
        """The first of five `arguments` is the score. A function of four is a mask."""
        with (
            torch.inference_mode(False),
            torch.set_grad_enabled(self._trains or derivative),
            torch.autograd.set_detect_anomaly(False),
            # Activation checkpointing would otherwise take the stand-ins for the model's own.
            torch.autograd.graph.saved_tensors_hooks(lambda x: x, lambda x: x),
            naming(function),
        ):
            recorded = self._record(function, arguments, derivative)
            if any("score" in check.fails.reads for check in recorded.checks):
                raise Untranslatable("an index or a divisor follows the score, with no clamp")
            return recorded

    def _record(
        self, function: Callable[..., Tensor], arguments: Sequence[Value], derivative: bool
    ) -> Recorded:
        is_mask = len(arguments) == 4
        dtypes = [torch.int64] * 4 if is_mask else [torch.float32] + [torch.int64] * 4
        given = list(map(self._stand_in, arguments, dtypes))
        score = given[0].requires_grad_(derivative)
        with self:
            with _Indexing(self):
                out = torch.as_tensor(function(score.clone(), *given[1:]))
            if (out.dtype == torch.bool) != is_mask:
                raise Untranslatable(f"it returns {out.dtype}")
            out = out if is_mask else out.float()
            result = self._operand(out, out.dtype)
            slope = self._slope(out, score) if derivative else None
        return Recorded(result, slope, self.checks)

    def _slope(self, out: Tensor, score: Tensor) -> Value:
        if out.requires_grad:
            one = self._stand_in(number(1.0, fixed=True), out.dtype, out.shape)
            (slope,) = torch.autograd.grad(out, score, one)
            return converted(self._value_of(slope), torch.float32)
        return number(0.0, fixed=True)

    def __torch_dispatch__(
        self,
        op: OpOverload,
        types: Sequence[type],
        args: Sequence[Tensor] = (),
        kwargs: Mapping[str, object] | None = None,
    ) -> object:
        kwargs = kwargs or {}
        name = op.overloadpacket.__name__.strip("_")
        if torch.Tag.nondeterministic_seeded in op.tags:
            raise Untranslatable("it draws random numbers")
        tensors = [x for x in tree_leaves((args, kwargs)) if isinstance(x, Tensor)]
        if name.startswith("new_") or not any(map(self.follows, tensors)):
            return self._run(op, args, kwargs)
        if name == "local_scalar_dense":
            raise Untranslatable(READS_A_VALUE)
        if any(x.numel() != 1 for x in tensors):
            raise Untranslatable(f"it applies {name} to a whole tensor, and not to single entries")

        with self:
            decomposed = op.decompose(*args, **kwargs)
        if decomposed is not NotImplemented:
            return decomposed
        if op.is_view and op(*args, **kwargs).dtype == args[0].dtype:
            return op(*args, **kwargs)
        result = self._translate(op, operations.ALIASES.get(name, name), args, kwargs)
        if op._schema.is_mutable and isinstance(result, Tensor):
            return self._write(args[0], result)
        return result

    def follows(self, x: object) -> bool:
        """Whether `x` stands for something that depends on the score or on an index."""
        return isinstance(x, Tensor) and x.data_ptr() in self.values

    def meaning_of(self, x: Tensor) -> Value | None:
        """The value that `x` stands for, or the pointer to it if it is a table."""
        if id(x) in self._tables:
            return self._tables[id(x)].pointer
        value = self.values.get(x.data_ptr())
        return value if isinstance(value, Value) else None

    def look_up(self, table: Tensor, indices: Sequence[object]) -> Tensor:
        """`table[indices]`. With too few indices, it stands for a row that awaits the others."""
        row = self._row_of(table)
        for index in indices:
            if isinstance(index, Tensor) and index.dtype in (torch.int32, torch.int64):
                row = row.at(self._value_of(index))
            elif type(index) is int:
                row = row.at(number(index))
            else:
                raise Untranslatable("it indexes a table with something other than integers")
        if row.shape:
            return self._stand_in(row, table.dtype, row.shape)
        self.checks += row.checks()
        return self._stand_in(row.entry(), table.dtype)

    def _run(self, op: OpOverload, args: Sequence[Tensor], kwargs: Mapping[str, object]) -> object:
        if op._schema.is_mutable:
            written = args[0].untyped_storage().data_ptr()
            if any(written == row.storage for row in self._tables.values()):
                raise Untranslatable("it writes to a table after reading from it")
            return op(*args, **kwargs)
        result = op(*args, **kwargs)
        is_new = not op.is_view or op is torch.ops.aten.lift_fresh.default
        if is_new and isinstance(result, Tensor) and result.numel() == 1:
            self._made[result.data_ptr()] = result
        return result

    def _translate(
        self, op: OpOverload, name: str, args: Sequence[Tensor], kwargs: Mapping[str, object]
    ) -> operations.Result:
        if name.endswith("_like"):
            filled = op(*args, **kwargs)
            return self._stand_in(number(filled.item()), filled.dtype, filled.shape)
        if name in COPIES:
            copy = op(*args, **kwargs)
            return self._stand_in(self._operand(args[0], copy.dtype), copy.dtype, copy.shape)
        if name == "pow" and isinstance(args[1], int) and args[1] == 2:
            name, args = "mul", (args[0], args[0])
            op = torch.ops.aten.mul.Tensor
        if operations.takes(name, len(args)) and not kwargs:
            return self._primitive(op, name, args)
        if name not in operations.COMPOSITES or "out" in kwargs:
            raise Untranslatable(f"it calls {name}, which has no translation")
        with self:
            return operations.COMPOSITES[name](*args, **kwargs)

    def _primitive(self, op: OpOverload, name: str, args: Sequence[Tensor]) -> Tensor:
        """PyTorch itself says which dtype the result has."""
        samples = tree_map_only(Tensor, self._sample, list(args))
        if op._schema.is_mutable:
            samples[0] = samples[0].view(1)
        result_dtype = op(*samples).dtype
        dtype = torch.result_type(*samples) if name in operations.COMPARISONS else result_dtype

        def promoted(x: Tensor | Number) -> Value:
            if name in ARITHMETIC and not isinstance(x, Tensor):
                return number(x)
            return self._operand(x, dtype)

        condition = [self._operand(args[0], torch.bool)] if name == "where" else []
        operands = [*condition, *map(promoted, args[len(condition) :])]
        if name in operations.DIVISIONS and not dtype.is_floating_point:
            self.checks += divisor_checks(operands[1])
        value = operations.apply(name, dtype, *operands)
        axes = max(x.ndim for x in args if isinstance(x, Tensor))
        return self._stand_in(value, result_dtype, [1] * axes)

    def _sample(self, x: Tensor) -> Tensor:
        """A stand-in promotes as the whole tensor of scores or of indices would."""
        return torch.ones(1 if self.follows(x) else x.shape, dtype=x.dtype, device="cpu")

    def _write(self, target: Tensor, result: Tensor) -> Tensor:
        if target.data_ptr() not in self._made:
            raise Untranslatable("it writes to a tensor outside the function")
        self.values[target.data_ptr()] = self._operand(result, target.dtype)
        return target

    def _stand_in(
        self, value: Value | Row, dtype: torch.dtype, shape: Sequence[int] = ()
    ) -> Tensor:
        if dtype not in INTEGERS + FLOATS:
            raise Untranslatable(f"it computes in {dtype}")
        x = torch.ones([1] * len(shape), dtype=dtype, device="cpu")
        self.values[x.data_ptr()] = value
        self._made[x.data_ptr()] = x
        return x.expand(shape) if isinstance(value, Row) else x

    def _operand(self, x: Tensor | Number, dtype: torch.dtype) -> Value:
        value = self._value_of(x)
        is_ready = isinstance(x, Tensor) and x.dtype == dtype and value.given is None
        return value if is_ready else converted(value, dtype)

    def _value_of(self, x: Tensor | Number) -> Value:
        if not isinstance(x, Tensor):
            return number(x)
        value = self.values.get(x.data_ptr())
        if isinstance(value, Row) or x.numel() != 1:
            raise Untranslatable("it uses a whole tensor where a single entry is needed")
        return value or number(self._without_gradient(x).item())

    def _row_of(self, table: Tensor) -> Row:
        row = self.values.get(table.data_ptr())
        if isinstance(row, Value):
            raise Untranslatable("it indexes a score or an index")
        if row is None and id(table) not in self._tables:
            self._tables[id(table)] = Row.whole(self._without_gradient(table))
        return row or self._tables[id(table)]

    def _without_gradient(self, x: Tensor) -> Tensor:
        if x.requires_grad and self._trains:
            raise Untranslatable("it reads a tensor that needs a gradient")
        return x


class _Indexing(TorchFunctionMode):
    """What the dispatcher does not show. PyTorch would take a single index for a Python int."""

    def __init__(self, recorder: Recorder) -> None:
        super().__init__()
        self._recorder = recorder

    def __torch_function__(
        self,
        function: Callable[..., object],
        types: Sequence[type],
        args: Sequence[Tensor] = (),
        kwargs: Mapping[str, object] | None = None,
    ) -> object:
        kwargs = kwargs or {}
        follows = self._recorder.follows
        if function is Tensor.__getitem__:
            table, index = args
            indices = index if isinstance(index, tuple) else (index,)
            is_row = isinstance(self._recorder.values.get(table.data_ptr()), Row)
            if is_row or any(map(follows, indices)):
                return self._recorder.look_up(table, indices)
        if function is embedding and follows(args[0]) and kwargs.get("max_norm") is None:
            return self._recorder.look_up(args[1], args[:1])
        lists = [x for x in (*args, *kwargs.values()) if isinstance(x, list | tuple)]
        if any(map(follows, tree_leaves(lists))):
            raise Untranslatable(f"it calls {function.__name__} on a list of scores or indices")
        if function in READERS and follows(args[0]):
            raise Untranslatable(READS_A_VALUE)
        return function(*args, **kwargs)
