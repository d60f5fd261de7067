"""Reductions and scans. As on a GPU they combine in a tree, and round after each step."""

from collections.abc import Callable, Sequence
from types import FunctionType

import numpy as np
import triton.language as tl
from triton.language.semantic import TritonSemantic
from triton.runtime.interpreter import TensorHandle

from kit.errors import KitError
from kit.kernels.triton_internals import floats
from kit.kernels.triton_internals.builder import Builder
from kit.kernels.triton_internals.compiler import Jitted

Combine = Callable[..., "tl.tensor | tuple[tl.tensor, ...]"]
# NumPy does these in one call, where the type is wide enough for the order to matter little.
SHORTCUTS = {
    id(tl.standard._sum_combine): np.add,
    id(tl.standard._elementwise_max): np.fmax,
    id(tl.standard._elementwise_min): np.fmin,
}


class BlockAsCondition(KitError):
    """An `if` or a `while` got more than one value."""


class Semantic(TritonSemantic):
    """Triton's rules for types and shapes. Only where it would build a region do they differ."""

    def __init__(self, builder: Builder, interpreted: Callable[[Jitted], FunctionType]) -> None:
        super().__init__(builder)
        self.interpreted = interpreted

    def reduction(
        self, inputs: Sequence[tl.tensor], axis: int | None, region_builder_fn: FunctionType
    ) -> tuple[tl.tensor, ...]:
        combine = _combining_function(region_builder_fn)
        dtypes = [x.dtype for x in inputs]
        arrays = [x.handle.data for x in inputs]
        arrays = [x.ravel() if axis is None else np.moveaxis(x, axis, -1) for x in arrays]

        if id(combine) in SHORTCUTS and dtypes[0].primitive_bitwidth >= 32:
            rows = np.ascontiguousarray(arrays[0])  # which NumPy sums in pairs
            return (_tensor(SHORTCUTS[id(combine)].reduce(rows, -1, rows.dtype), dtypes[0]),)
        while arrays[0].shape[-1] > 1:
            left = [x[..., 0::2] for x in arrays]
            right = [x[..., 1::2] for x in arrays]
            arrays = self._combined(combine, left, right, dtypes)
        return tuple(_tensor(x[..., 0], dtype) for x, dtype in zip(arrays, dtypes, strict=True))

    def associative_scan(
        self, inputs: Sequence[tl.tensor], axis: int, region_builder_fn: FunctionType, reverse: bool
    ) -> tuple[tl.tensor, ...]:
        """After Hillis and Steele (1986): each step combines values twice as far apart."""
        combine = _combining_function(region_builder_fn)
        dtypes = [x.dtype for x in inputs]
        order = slice(None, None, -1 if reverse else 1)
        arrays = [np.moveaxis(x.handle.data, axis, -1)[..., order].copy() for x in inputs]

        distance = 1
        while distance < arrays[0].shape[-1]:
            earlier = [np.roll(x, distance, -1) for x in arrays]
            combined = self._combined(combine, earlier, arrays, dtypes)
            for x, further in zip(arrays, combined, strict=True):
                x[..., distance:] = further[..., distance:]
            distance *= 2
        arrays = [np.moveaxis(x[..., order], -1, axis).copy() for x in arrays]
        return tuple(map(_tensor, arrays, dtypes))

    def _combined(
        self,
        combine: Jitted,
        left: list[np.ndarray],
        right: list[np.ndarray],
        dtypes: list[tl.dtype],
    ) -> list[np.ndarray]:
        operands = list(map(_tensor, [*left, *right], dtypes * 2))
        return [x.handle.data for x in elementwise(self.interpreted(combine), operands)]


def _combining_function(region_builder: FunctionType) -> Jitted:
    """Triton hands it to these methods only inside a closure."""
    index = region_builder.__code__.co_freevars.index("combine_fn")
    assert region_builder.__closure__ is not None
    return region_builder.__closure__[index].cell_contents


def elementwise(function: Combine, operands: Sequence[tl.tensor]) -> list[tl.tensor]:
    """Apply a function of scalars to blocks: at once or, if it branches on them, lane by lane."""
    arrays = np.broadcast_arrays(*(x.handle.data for x in operands))
    shape = arrays[0].shape
    try:
        results = _as_list(function(*operands))
        return [_tensor(np.broadcast_to(x.handle.data, shape).copy(), x.dtype) for x in results]
    except BlockAsCondition:
        dtypes = [x.dtype for x in operands]
        lanes = zip(*(x.ravel() for x in arrays), strict=True)
        by_lane = [_as_list(function(*map(_tensor, lane, dtypes))) for lane in lanes]
    return [
        _tensor(np.reshape([x.handle.data for x in column], shape), column[0].dtype)
        for column in zip(*by_lane, strict=True)
    ]


def _as_list(results: tl.tensor | tuple[tl.tensor, ...]) -> list[tl.tensor]:
    return list(results) if isinstance(results, tuple) else [results]


def _tensor(data: np.ndarray, dtype: tl.dtype) -> tl.tensor:
    """The handle of a scalar holds an array of one element."""
    handle = TensorHandle(np.atleast_1d(data).astype(floats.storage_type(dtype), copy=False), dtype)
    return tl.tensor(handle, tl.block_type(dtype, list(data.shape)) if data.shape else dtype)
