"""The functions that a user gives to `edit_attention`: calling them, and checking what they take and return."""

import inspect
import itertools
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from kit.attention.call import At
from kit.devices import keeping_random_state
from kit.errors import KitError, warn_user
from kit.kernels.user_functions import name_of, parameters_of

PARAMETERS = {
    "qkv_mod": "q, k, v, at",
    "score_mod": "score, batch, head, q_idx, kv_idx",
    "mask_mod": "batch, head, q_idx, kv_idx",
    "row_mod": "scores, at",
    "output_mod": "out, at",
}
ELEMENTWISE = ("score_mod", "mask_mod")
LONG_ROW = 2**16  # more keys than any top-k keeps


@dataclass(frozen=True)
class Modifier:
    """A user's function, called with its tensors and then an `At`."""

    role: str
    function: Callable[..., Any]
    takes_layer: bool = False

    def __call__(self, *arguments: Any) -> Any:
        *tensors, at = arguments
        if self.role in ELEMENTWISE:
            layer = {"layer": at.layer} if self.takes_layer else {}
            return self.function(*tensors, at.batch, at.head, at.q_idx, at.kv_idx, **layer)
        # It may work in place, which must reach neither the cache nor what autograd has saved.
        result = self.function(*(tensors if self.role == "row_mod" else [x.clone() for x in tensors]), at)
        outs = list(result) if isinstance(result, tuple | list) else [result]
        got = [list(x.shape) if isinstance(x, Tensor) and x.is_floating_point() else _kind(x) for x in outs]
        if got != (shapes := [list(x.shape) for x in tensors]):
            raise KitError(
                f"{self.role}({PARAMETERS[self.role]}) must return {PARAMETERS[self.role].removesuffix(', at')} as "
                f"floats of shape {str(shapes)[1:-1]}, but {name_of(self.function)} returned {str(got)[1:-1]}."
            )
        outs = [out.to(x) for out, x in zip(outs, tensors, strict=True)]
        return outs if self.role == "qkv_mod" else outs[0]


def _kind(x: object) -> object:
    return getattr(x, "dtype", type(x).__name__)


def checked_modifier(role: str, function: Callable[..., object], layer: int, device: torch.device) -> Modifier:
    """An elementwise function is tried at once. The others may keep what they are given, so they see only real text."""
    takes_layer = False
    with suppress(TypeError, ValueError):  # it has no signature
        takes_layer = "layer" in parameters_of(function) and "layer" not in getattr(function, "keywords", {})
    modifier = Modifier(role, function, takes_layer)
    if role in ELEMENTWISE:
        _check_elementwise(modifier, layer, device)
        return modifier
    try:
        inspect.signature(getattr(function, "forward", function)).bind(*PARAMETERS[role].split(","))
    except (TypeError, ValueError) as error:
        raise KitError(
            f"{role} must be a function ({PARAMETERS[role]}); {name_of(function)} is not: {error}."
        ) from error
    return modifier


@torch.no_grad()
def _check_elementwise(modifier: Modifier, layer: int, device: torch.device) -> None:
    """Try it on two queries and two keys, both at once and one pair at a time, which must agree."""
    role, name = modifier.role, name_of(modifier.function)
    first, both = torch.zeros(1, 1, 1, 1, dtype=torch.long, device=device), torch.arange(2, device=device)
    q_idx, kv_idx = both.view(1, 1, 2, 1), both.view(1, 1, 1, 2)

    def call(q_idx: Tensor, kv_idx: Tensor, shift: Tensor | float = 0.5) -> Tensor:
        score = [shift + q_idx * 2.0 + kv_idx] if role == "score_mod" else []
        result = modifier(*score, At(layer, first, first, q_idx, kv_idx))
        if not isinstance(result, Tensor) or (result.dtype == torch.bool) != (role == "mask_mod"):
            raise TypeError(f"it returned {_kind(result)}")
        return result.expand(1, 1, q_idx.numel(), kv_idx.numel()).flatten().float()

    with keeping_random_state(device):
        try:
            together, again = call(q_idx, kv_idx), call(q_idx, kv_idx)
            singly = torch.cat([call(first + q, first + k) for q, k in itertools.product(range(2), repeat=2)])
        except Exception as error:
            raise KitError(
                f"{role} must be a PyTorch function ({PARAMETERS[role]}) that takes tensors and returns a tensor of "
                f"{'floats' if role == 'score_mod' else 'booleans'}, but {name} failed: {error}. "
                "Use &, | and torch.where in place of and, or and if."
            ) from error
    if not together.equal(again):  # it adds noise, so no two calls can be compared
        return
    if not torch.allclose(together, singly, atol=1e-5, equal_nan=True):
        raise KitError(f"{role} must treat each score by itself, but {name} mixes queries or keys. Use a row_mod.")
    # The first query sees only key 0. Every other key here comes after it.
    later = torch.arange(LONG_ROW, device=device).clamp(max=1).view(1, 1, 1, -1)
    with suppress(RuntimeError, IndexError):  # it goes by the shape of its scores
        low, high = (call(first, later, 0.5 + later * shift)[0] for shift in (-30, 30))
        if not torch.allclose(low, high, atol=1e-5, equal_nan=True):
            message = (
                f"What {name} returns depends on the scores of hidden keys, so later tokens leak into earlier ones. "
                "Use a row_mod, which gets whole rows with -inf where a key is hidden."
            )
            warn_user(message)
