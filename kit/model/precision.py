"""How coarsely the dtype of a layer's queries and keys rounds its attention scores."""

import math
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor, nn

from kit.attention.call import AttentionCall
from kit.attention.interface import PLAIN, STATE, attention_state
from kit.devices import dtype_name
from kit.errors import warn_user
from kit.model.changes import temporarily
from kit.model.parts import attention_modules, find_decoder

QUERIES_SAMPLED = 16


def rounding_of_scores(call: AttentionCall) -> Tensor:
    """The step in nats between values of the call's dtype, at a few queries' largest score."""
    stride = math.ceil(call.q.shape[2] / QUERIES_SAMPLED)
    q = call.q[:, :, ::stride].float()
    scores = q.reshape(*call.k.shape[:2], -1, q.shape[3]) @ call.k.float().mT
    return scores.abs().max() * call.scale * torch.finfo(call.q.dtype).eps


def coarse_layers(rounding: Mapping[int, Tensor]) -> list[int]:
    """The layers whose scores are not finite, or are rounded to a whole nat or more."""
    return [index for index, step in rounding.items() if not step < 1]


@contextmanager
def recording_rounding(model: nn.Module) -> Iterator[dict[int, Tensor]]:
    """A dict that gains each layer's `rounding_of_scores`, if the model has a half type.

    The pass must be on the kit's attention. Layers under `use_kernels` are left to run fused.
    """
    rounding: dict[int, Tensor] = {}

    def observe(index: int, call: AttentionCall, run: Callable[[], Tensor]) -> Tensor:
        rounding[index] = rounding_of_scores(call)
        return call.edit_output(run())

    modules = attention_modules(model) if find_decoder(model).dtype.itemsize == 2 else {}
    watched = []
    for index, module in modules.items():
        state = attention_state(module)
        if state.kernels is PLAIN.kernels:
            watched.append((module, STATE, replace(state, observer=partial(observe, index))))
    with temporarily(watched):
        yield rounding


def warn_of_rounding(rounding: Mapping[int, Tensor], dtype: torch.dtype) -> None:
    """`rounding` has each layer's `rounding_of_scores`."""
    if dtype.itemsize != 2:
        return
    layers = coarse_layers(rounding)
    if layers:
        warn_user(
            f"The attention scores of layers {layers} are too large for {dtype_name(dtype)}, so "
            "rounding changes their weights, and may change the loss. Load the model with "
            'dtype="float32".'
        )


@contextmanager
def watching_precision(model: nn.Module) -> Iterator[None]:
    """Warn after the block about a pass inside it."""
    with recording_rounding(model) as rounding:
        yield
    warn_of_rounding(rounding, find_decoder(model).dtype)
