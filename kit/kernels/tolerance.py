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
    rounding = torch.finfo(plain.dtype).eps * exact.abs().nan_to_num(posinf=0).max().item()
    return 2 * largest_error(plain, exact) + max(rounding, 1e-5)


def errors(result: Tensor, exact: Tensor) -> Tensor:
    """Absolute differences, with NaN counted as infinite. The -inf of an empty log-sum-exp equals itself."""
    return (result.double() - exact).abs().nan_to_num(torch.inf, torch.inf).masked_fill(result == exact, 0)


def largest_error(result: Tensor, exact: Tensor) -> float:
    return errors(result, exact).max().item()


def in_float64(function: Callable[..., Tensor], tensors: Sequence[Tensor], **options: Any) -> Tensor:
    return function(*(x.double() for x in tensors), **options)
