"""A warning for attention scores that are too large for the dtype of their queries and keys."""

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
    """The step in nats between values of the call's dtype, near the largest score of a few of its queries."""
    q = call.q[:, :, :: -(-call.q.shape[2] // QUERIES_SAMPLED)].float()
    scores = q.reshape(*call.k.shape[:2], -1, q.shape[3]) @ call.k.float().mT
    return scores.abs().max() * call.scale * torch.finfo(call.q.dtype).eps


def warn_of_rounding(rounding: Mapping[int, Tensor], dtype: torch.dtype) -> None:
    """`rounding` has each layer's `rounding_of_scores`."""
    if dtype.itemsize == 2 and (layers := [index for index, step in rounding.items() if not step < 1]):
        message = (
            f"The attention scores of layers {layers} are too large for {dtype_name(dtype)}, so rounding changes their "
            'weights, and may change the loss. Load the model with dtype="float32".'
        )
        warn_user(message)


@contextmanager
def watching_precision(model: nn.Module) -> Iterator[None]:
    """Warn after the block about a pass inside it. Layers under `use_kernels` are left to run fused."""
    rounding, dtype = {}, find_decoder(model).dtype

    def observe(index: int, call: AttentionCall, run: Callable[[], Tensor]) -> Tensor:
        rounding[index] = rounding_of_scores(call)
        return call.edit_output(run())

    modules = attention_modules(model) if dtype.itemsize == 2 else {}
    watched = [
        (module, STATE, replace(attention_state(module), observer=partial(observe, index)))
        for index, module in modules.items()
        if attention_state(module).kernels is PLAIN.kernels
    ]
    with temporarily(watched):
        yield
    warn_of_rounding(rounding, dtype)
