"""A kernel's operations in NumPy: those of Triton's interpreter, mended where a GPU differs."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial, partialmethod
from types import SimpleNamespace
from unittest.mock import patch

import numpy as np
import triton.language as tl
from triton._C.libtriton import interpreter as native
from triton._C.libtriton import ir
from triton.runtime.interpreter import (
    InterpreterBuilder,
    InterpreterOptions,
    TensorDescHandle,
    TensorHandle,
)

from kit.errors import KitError
from kit.kernels.observer import Access, Kind, NotInterpreted, Observer, Program
from kit.kernels.triton_internals import floats, libdevice
from kit.kernels.triton_internals.floats import decode, encode
from kit.kernels.triton_internals.memory import Memory

Operation = Callable[..., np.ndarray]
RELEASING = (ir.MEM_SEMANTIC.RELEASE, ir.MEM_SEMANTIC.ACQUIRE_RELEASE)
ACQUIRING = (ir.MEM_SEMANTIC.ACQUIRE, ir.MEM_SEMANTIC.ACQUIRE_RELEASE)
ATOMICS: dict[str, Operation] = {
    **dict.fromkeys(("ADD", "FADD"), np.add),
    **dict.fromkeys(("MIN", "UMIN"), np.minimum),
    **dict.fromkeys(("MAX", "UMAX"), np.maximum),
    "AND": np.bitwise_and,
    "OR": np.bitwise_or,
    "XOR": np.bitwise_xor,
}
PRECISIONS = ("tf32", "tf32x3", "ieee", "bf16x3", "bf16x6")
# A maximum ignores NaN, so it is mixed with large values.
FLOAT_JUNK = np.array([np.nan, 6e4, -6e4])
INTEGER_JUNK = np.array([113, -113])
_TO_IR = tl.dtype.to_ir


class Builder(InterpreterBuilder):
    """Methods pass on the arguments that they do not read, since those differ between versions."""

    def __init__(self) -> None:
        super().__init__()
        self.memory = Memory([])
        self.observer = Observer()

    @contextmanager
    def running(
        self, grid: Program, memory: Memory, observer: Observer, debug: bool
    ) -> Iterator[None]:
        """Assertions and the checks of overflow count only with `debug`, as on a GPU."""

        def to_ir(dtype: tl.dtype, builder: object) -> object:
            """The compiler's integer types have no sign, but an array needs one."""
            return dtype if builder is self else _TO_IR(dtype, builder)

        self.set_grid_dim(*grid)
        self.options = InterpreterOptions(
            debug=debug, sanitize_overflow=debug, allowed_dot_input_precisions=PRECISIONS
        )
        with (
            patch.object(tl.dtype, "to_ir", to_ir),
            patch.multiple(self, memory=memory, observer=observer),
        ):
            yield

    def __getattr__(self, name: str) -> Callable[..., TensorHandle]:
        if name.startswith("create_"):
            raise NotInterpreted(f"Triton's operation {name.removeprefix('create_')}")
        raise AttributeError(name)

    def get_bf16(self, value: float) -> TensorHandle:
        return encode(np.array([value]), tl.bfloat16)

    def create_splat(self, block: tl.block_type, scalar: TensorHandle) -> TensorHandle:
        shape = [int(size) for size in block.shape]
        return TensorHandle(np.full(shape, scalar.data.flat[0]), scalar.dtype.scalar)

    def cast_impl(self, x: TensorHandle, dtype: tl.dtype) -> TensorHandle:
        if x.dtype.scalar.is_floating() and dtype.scalar.is_int():
            return floats.truncate(decode(x), dtype.scalar)
        return encode(decode(x), dtype.scalar)

    def create_fp_to_fp(
        self, x: TensorHandle, dtype: tl.dtype, rounding: ir.ROUNDING_MODE | None
    ) -> TensorHandle:
        if rounding == ir.ROUNDING_MODE.RTZ:
            return floats.encode_towards_zero(decode(x), dtype.scalar)
        return encode(decode(x), dtype.scalar)

    def unary_op(self, x: TensorHandle, operation: Operation) -> TensorHandle:
        return encode(operation(decode(x)), x.dtype.scalar)

    def binary_op(self, x: TensorHandle, y: TensorHandle, operation: Operation) -> TensorHandle:
        if x.data.dtype == np.bool_:  # one bit wraps round, like any integer
            result = operation(x.data.astype(np.int8), y.data.astype(np.int8)) & 1
            return encode(result, tl.int1)
        result = operation(decode(x), decode(y))
        return encode(result, tl.int1 if result.dtype == np.bool_ else x.dtype.scalar)

    create_minnumf = partialmethod(binary_op, operation=np.fmin)
    create_maxnumf = partialmethod(binary_op, operation=np.fmax)

    def create_fma(self, x: TensorHandle, y: TensorHandle, z: TensorHandle) -> TensorHandle:
        return encode(decode(x).astype(np.float64) * decode(y) + decode(z), z.dtype.scalar)

    def create_clampf(
        self, x: TensorHandle, low: TensorHandle, high: TensorHandle, nans: ir.PROPAGATE_NAN
    ) -> TensorHandle:
        if nans == ir.PROPAGATE_NAN.NONE:
            return self.create_minnumf(self.create_maxnumf(x, low), high)
        return self.create_minimumf(self.create_maximumf(x, low), high)

    def create_dot(
        self,
        x: TensorHandle,
        y: TensorHandle,
        total: TensorHandle,
        precision: ir.INPUT_PRECISION,
        *_: object,
    ) -> TensorHandle:
        left, right, before = decode(x), decode(y), decode(total)
        allows_tf32 = x.dtype.scalar.is_fp32() and precision == ir.INPUT_PRECISION.TF32
        if allows_tf32 and self.observer.uses_tf32():
            left, right = floats.cut_to_tf32(left), floats.cut_to_tf32(right)
        if x.dtype.scalar.is_fp8():
            self.observer.doubting("a tl.dot in fp8 was summed in fp32, but a GPU keeps fewer bits")
        wide = np.float32 if before.dtype == np.float16 else before.dtype
        return encode(np.matmul(left, right, dtype=wide) + before, total.dtype.scalar)

    def create_extern_elementwise(
        self,
        library: str,
        path: str,
        symbol: str,
        operands: Sequence[TensorHandle],
        dtype: tl.dtype,
        *_: object,
    ) -> TensorHandle:
        if "fast_" in symbol:
            self.observer.doubting(f"{symbol} was computed exactly, but a GPU approximates it")
        return libdevice.compute(symbol, operands, dtype.scalar)

    def create_inline_asm(
        self,
        asm: str,
        constraints: str,
        operands: Sequence[TensorHandle],
        dtypes: Sequence[tl.dtype],
        *_: object,
    ) -> SimpleNamespace:
        result = libdevice.compute_asm(asm, operands, [dtype.scalar for dtype in dtypes])
        if ".approx" in asm:
            self.observer.doubting("inline assembly was computed exactly, but a GPU approximates")
        return SimpleNamespace(get_result=lambda index: result)

    def create_assume(self, condition: TensorHandle) -> None:
        if not condition.data.all():
            raise KitError("A tl.assume is false, and the compiler builds on it.")

    def create_barrier(self) -> None:
        self.observer.at_barrier()

    def create_grid_dependency_wait(self) -> None:
        """Launches never overlap here."""

    create_grid_dependency_launch_dependents = create_grid_dependency_wait

    def create_int_to_ptr(self, addresses: TensorHandle, dtype: tl.dtype) -> TensorHandle:
        pointers = encode(addresses.data, dtype.scalar)
        self.memory.admit(pointers.data)
        return pointers

    def create_masked_load(
        self,
        pointers: TensorHandle,
        mask: TensorHandle,
        other: TensorHandle | None,
        *rest: object,
        **named: object,
    ) -> TensorHandle:
        is_volatile = bool(rest) and rest[-1] is True
        accesses = self._announce("poll" if is_volatile else "load", pointers, mask)
        if other is None and not mask.data.all() and self.observer.poisons_masked_lanes():
            dtype = pointers.get_element_ty()
            junk = FLOAT_JUNK if dtype.is_floating() else INTEGER_JUNK
            other = encode(np.resize(junk, pointers.data.shape), dtype)
        loaded = super().create_masked_load(pointers, mask, other, *rest, **named)
        return _Received(loaded, accesses, self.observer, acquires=True) if is_volatile else loaded

    def create_masked_store(
        self, pointers: TensorHandle, values: TensorHandle, mask: TensorHandle, *rest: object
    ) -> None:
        self._announce("store", pointers, mask, floats.bits(values.data))
        super().create_masked_store(pointers, values, mask, *rest)

    def create_atomic_rmw(
        self,
        operation: ir.ATOMIC_OP,
        pointers: TensorHandle,
        values: TensorHandle,
        mask: TensorHandle,
        order: ir.MEM_SEMANTIC,
        scope: ir.MEM_SYNC_SCOPE,
    ) -> TensorHandle:
        run = partial(super().create_atomic_rmw, operation, pointers, values, mask, order, scope)
        if operation.name in ATOMICS and values.dtype.scalar.is_floating():
            run = partial(_update_floats, ATOMICS[operation.name], pointers, values, mask)
        return self._atomic(run, pointers, mask, order, scope)

    def create_atomic_cas(
        self,
        pointers: TensorHandle,
        expected: TensorHandle,
        values: TensorHandle,
        order: ir.MEM_SEMANTIC,
        scope: ir.MEM_SYNC_SCOPE,
    ) -> TensorHandle:
        run = partial(super().create_atomic_cas, pointers, expected, values, order, scope)
        return self._atomic(run, pointers, self.get_int1(True), order, scope)

    def create_atomic_store(self, *operands: TensorHandle) -> None:
        self.create_atomic_rmw(ir.ATOMIC_OP.XCHG, *operands)

    def create_descriptor_reduce(
        self,
        kind: ir.DESCRIPTOR_REDUCE_KIND,
        descriptor: TensorDescHandle,
        values: TensorHandle,
        offsets: Sequence[TensorHandle],
    ) -> None:
        pointers, inside = descriptor.materialize_pointers(offsets)
        mask = inside if isinstance(inside, TensorHandle) else TensorHandle(inside, tl.int1)
        is_unsigned = values.dtype.scalar.is_int_unsigned() and kind.name in ("MIN", "MAX")
        operation = getattr(ir.ATOMIC_OP, f"U{kind.name}" if is_unsigned else kind.name)
        relaxed = ir.MEM_SEMANTIC.RELAXED, ir.MEM_SYNC_SCOPE.GPU
        self.create_atomic_rmw(operation, pointers, values, mask, *relaxed)

    def _atomic(
        self,
        run: Callable[[], TensorHandle],
        pointers: TensorHandle,
        mask: TensorHandle,
        order: ir.MEM_SEMANTIC,
        scope: ir.MEM_SYNC_SCOPE,
    ) -> TensorHandle:
        reaches_others = scope != ir.MEM_SYNC_SCOPE.CTA
        releases = reaches_others and order in RELEASING
        accesses = self._announce("atomic", pointers, mask, releases=releases)
        return _Received(run(), accesses, self.observer, reaches_others and order in ACQUIRING)

    def _announce(
        self,
        kind: Kind,
        pointers: TensorHandle,
        mask: TensorHandle,
        values: np.ndarray | None = None,
        releases: bool = False,
    ) -> list[Access]:
        """Refuse an access outside the launch's memory, and tell the observer of any other."""
        live = np.broadcast_to(mask.data, pointers.data.shape).astype(bool, copy=False)
        itemsize = floats.itemsize(pointers.dtype.scalar.element_ty)
        verb = "reads" if kind in ("load", "poll") else "writes"
        accesses = [
            Access(kind, storage, pointers.data, lanes, itemsize, values, releases)
            for storage, lanes in self.memory.split(pointers.data, live, itemsize, verb)
        ]
        for access in accesses:
            self.observer.accessing(access)
        return accesses


def _update_floats(
    operation: Operation, pointers: TensorHandle, values: TensorHandle, mask: TensorHandle
) -> TensorHandle:
    """An atomic on floats, bf16 included. Lanes that share an address take turns."""
    dtype = values.dtype.scalar
    before = np.zeros(pointers.data.shape, values.data.dtype)
    waiting = np.flatnonzero(np.broadcast_to(mask.data, before.shape))
    while waiting.size:
        addresses, firsts = np.unique(pointers.data.flat[waiting], return_index=True)
        lanes = waiting[firsts]
        everywhere = np.ones(lanes.shape, bool)
        old = native.load(addresses, everywhere, before.flat[lanes], before.dtype)
        operands = TensorHandle(old, dtype), TensorHandle(values.data.flat[lanes], dtype)
        native.store(addresses, encode(operation(*map(decode, operands)), dtype).data, everywhere)
        before.flat[lanes] = old
        waiting = np.delete(waiting, firsts)
    return TensorHandle(before, dtype)


class _Received(TensorHandle):
    """What an atomic returned. A program can only wait for another if it looks at that."""

    def __init__(
        self, handle: TensorHandle, accesses: list[Access], observer: Observer, acquires: bool
    ) -> None:
        self.dtype = handle.dtype
        self.attr = handle.attr
        self._data = handle.data
        self._unseen = accesses
        self._observer = observer
        self._acquires = acquires

    @property
    def data(self) -> np.ndarray:
        while self._unseen:
            self._observer.receiving(self._unseen.pop(), self._data, self._acquires)
        return self._data
