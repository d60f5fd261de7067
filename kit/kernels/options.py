"""The options of one attention call, as every backend receives them."""

from typing import Any, NamedTuple

from torch import Tensor

DECODE_QUERIES = 16  # a call with at most this many queries is a decode step


class Options(NamedTuple):
    """The keywords of `kernels.attention`, already checked. `scale` is positive.

    Those up to `return_lse` are of types that a torch custom op can take.
    """

    spans: Tensor | None
    cos: Tensor | None
    sin: Tensor | None
    sinks: Tensor | None
    pairing: str
    causal: bool
    window: int | None
    prefix: int
    scale: float
    softcap: float | None
    return_lse: bool
    score_mod: Any = None
    score_mod_grad: Any = None
    extra: tuple[Tensor, ...] = ()
