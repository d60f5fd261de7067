"""A warning for attention scores that are too large for a half type that the user chose."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager

import torch
from torch import Tensor, nn

from kit.devices import dtype_name
from kit.errors import warn_user
from kit.model.parts import find_decoder
from kit.model.score_rounding import coarse_layers, recording_rounding, rounding_of_scores

__all__ = ["rounding_of_scores", "warn_of_rounding", "watching_precision"]


def warn_of_rounding(rounding: Mapping[int, Tensor], dtype: torch.dtype) -> None:
    """`rounding` has each layer's `rounding_of_scores`."""
    if dtype.itemsize == 2 and (layers := coarse_layers(rounding)):
        message = (
            f"The attention scores of layers {layers} are too large for {dtype_name(dtype)}, so rounding changes their "
            'weights, and may change the loss. Load the model with dtype="float32".'
        )
        warn_user(message)


@contextmanager
def watching_precision(model: nn.Module) -> Iterator[None]:
    """Warn after the block about a pass inside it."""
    with recording_rounding(model) as rounding:
        yield
    warn_of_rounding(rounding, find_decoder(model).dtype)
