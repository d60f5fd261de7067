"""When a kernel's result counts as right: flash-attention's rule, against float64."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor


def allowed_error(exact: Tensor, plain: Tensor) -> float:
    """Twice the error that `plain` PyTorch makes in its own dtype, plus a floor.

    The floor is one rounding of the largest value, or 1e-5 if that is more. Without it, a case that PyTorch
    happens to get exactly right, such as a single key, would allow nothing.
    """
    rounding = torch.finfo(plain.dtype).eps * exact.abs().max().item()
    return 2 * largest_error(plain, exact) + max(rounding, 1e-5)


def largest_error(result: Tensor, exact: Tensor) -> float:
    """The largest absolute difference, with NaN counted as infinite."""
    return (result.double() - exact).abs().nan_to_num(torch.inf, torch.inf).max().item()


def in_float64(function: Callable[..., Tensor], tensors: Sequence[Tensor], **options: Any) -> Tensor:
    return function(*(x.double() for x in tensors), **options)
