"""A `position_mod`: a function that says where queries and keys stand when RoPE rotates them.

B is the batch, H the query heads, Tq the queries and Tk the keys.
"""

import inspect
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from kit.devices import float64_device
from kit.errors import KitError, check_integer
from kit.kernels.dispatch import without_autocast
from kit.kernels.user_functions import name_of

SIGNATURE = "position_mod(q_pos, k_pos, at) -> (q_pos, k_pos)"
LARGEST = 2**30  # of a window or a length


@dataclass(frozen=True)
class PositionAt:
    """Where a `position_mod` is applied. The index tensors broadcast against [B, H, T, pairs]."""

    layer: int
    head: Tensor  # [1, H, 1, 1]
    kv_head: Tensor  # [1, H, 1, 1]: each query head's KV head
    pair: Tensor  # [1, 1, 1, pairs], from the fastest to the slowest


# It gets floats [B or 1, 1, Tq, 1] and [B or 1, 1, Tk, 1].
PositionMod = Callable[[Tensor, Tensor, PositionAt], Sequence[Tensor | float]]
Positions = tuple[Tensor, Tensor]  # of queries and of keys: [B or 1, H or 1, T, pairs or 1]


def position_at(
    layer: int, heads: int, kv_heads: int, pairs: int, device: torch.device
) -> PositionAt:
    head = torch.arange(heads, device=device).view(1, -1, 1, 1)
    pair = torch.arange(pairs, device=device).view(1, 1, 1, -1)
    return PositionAt(layer, head, head // (heads // kv_heads), pair)


def as_positions(indices: Tensor) -> Tensor:
    """Token indices [B, T] as a `position_mod` gets them.

    They are float64 where the device has it. Near 128,000, fp32 has steps of 1/128 of a token.
    """
    has_float64 = float64_device(indices.device).type == indices.device.type
    return indices[:, None, :, None].to(torch.float64 if has_float64 else torch.float32)


def takes(function: Callable[..., object], count: int) -> bool:
    """Whether `function` can be called with so many arguments."""
    try:
        inspect.signature(getattr(function, "forward", function)).bind(*range(count))
    except (TypeError, ValueError):
        return False
    return True


def check_signature(function: PositionMod) -> None:
    if not takes(function, 3):
        raise KitError(f"Expected a function {SIGNATURE}, and {name_of(function)} is not one.")


def layer_windows(window: int | Sequence[int], depth: int) -> list[int]:
    """The window of each of `depth` layers, from one number or a list."""
    if not isinstance(window, list | tuple):
        return [check_integer("window", window, low=0, high=LARGEST)] * depth
    if len(window) != depth:
        raise KitError(f"window has {len(window)} numbers for {depth} layers.")
    return [check_integer("each window", one, low=0, high=LARGEST) for one in window]


def new_positions(
    function: PositionMod, q_pos: Tensor, k_pos: Tensor, at: PositionAt, batch: int = 1
) -> Positions:
    """What `function` returns, as tensors with a position for each token."""
    result = result_of(function, q_pos, k_pos, at)
    return broadcast_result(function, result, q_pos, k_pos, at, batch)


def result_of(
    function: PositionMod, q_pos: Tensor, k_pos: Tensor, at: PositionAt
) -> Sequence[Tensor | float]:
    """Call `function` on copies, so that it may work in place."""
    at = PositionAt(at.layer, at.head.clone(), at.kv_head.clone(), at.pair.clone())
    try:
        with without_autocast(q_pos):
            result = function(q_pos.clone(), k_pos.clone(), at)
    except Exception as error:
        error.add_note(
            f"{name_of(function)} was called as {SIGNATURE} in layer {at.layer}, with "
            f"{q_pos.dtype} positions of shapes {list(q_pos.shape)} and {list(k_pos.shape)}."
        )
        raise
    is_pair = isinstance(result, tuple | list) and len(result) == 2
    numbers = Tensor | np.ndarray | np.number | int | float
    if not (is_pair and all(isinstance(x, numbers) for x in result)):
        raise KitError(
            f"{SIGNATURE} must return two tensors or numbers, but {name_of(function)} returned "
            f"{result!r:.100}."
        )
    return result


def broadcast_result(
    function: PositionMod,
    result: Sequence[Tensor | float],
    q_pos: Tensor,
    k_pos: Tensor,
    at: PositionAt,
    batch: int,
) -> Positions:
    def checked(name: str, given: Tensor, returned: Tensor | float) -> Tensor:
        x = torch.as_tensor(returned, dtype=given.dtype, device=given.device)
        whole = [batch, at.head.shape[1], given.shape[2], at.pair.shape[3]]
        shape = [1] * (4 - x.ndim) + list(x.shape)
        if x.ndim > 4 or any(
            size not in (1, full) for size, full in zip(shape, whole, strict=True)
        ):
            raise KitError(
                f"{SIGNATURE} must return a {name} that broadcasts to [B, H, T, pairs], here "
                f"{whole}, but {name_of(function)} returned {list(x.shape)}. Queries and keys may "
                "differ in number, so compute each from its own positions, and index any table "
                "with at.head, at.pair or the positions themselves."
            )
        return x.reshape(shape).expand(-1, -1, given.shape[2], -1)

    return checked("q_pos", q_pos, result[0]), checked("k_pos", k_pos, result[1])


def check_finite(function: PositionMod, positions: Positions, layer: int) -> None:
    q_pos, k_pos = positions
    if not (q_pos.isfinite().all() & k_pos.isfinite().all()):
        raise KitError(
            f"The position_mod {name_of(function)} returned a position that is not finite in layer "
            f"{layer}. It gets every position from 0 on, also under a window, so clamp before a "
            "log or a division."
        )
