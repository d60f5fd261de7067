"""The rotary embedding of a live model."""

import inspect
from typing import Any

import torch
from torch import nn

from kit.config.fields import Fields
from kit.config.rope import RopeSpec
from kit.config.rope_keys import read_rope
from kit.errors import KitError
from kit.kernels import reference
from kit.kernels.dispatch import PAIRINGS
from kit.model.parts import (
    attention_layers,
    find_decoder,
    head_size,
)

ROTATE = "apply_rotary_pos_emb"


def find_rotary(model: Any) -> Any:
    """The module that makes cos and sin."""
    decoder = find_decoder(model)
    rotary = getattr(decoder, "rotary_emb", None)
    if rotary is None:
        raise KitError(f"{type(decoder).__name__} has no rotary embedding.")
    if not hasattr(rotary, "inv_freq"):
        raise KitError(
            f"{type(decoder).__name__} has a rotary embedding for each kind of layer, which is not supported."
        )
    return rotary


def rotary_class(model: Any) -> type:
    """transformers' class for this model's rotary embedding, also while it is scaled."""
    rotary = find_rotary(model)
    return getattr(rotary, "native_class", type(rotary))


def plain_forward(attention: nn.Module) -> Any:
    """The function behind an attention module's `forward`, which must call its family's rotary function."""
    function = inspect.unwrap(type(attention).forward)
    if ROTATE not in function.__code__.co_names:
        raise KitError(f"{type(attention).__name__} does not rotate through {ROTATE}, which is not supported.")
    return function


def find_pairing(model: Any) -> str:
    """Which channels rotate together. No config says, so this asks the model's own functions."""
    rotary = rotary_class(model)(find_decoder(model).config)
    attention = attention_layers(model)[0]
    pairs = len(rotary.inv_freq)
    probe = torch.linspace(1, 2, 2 * pairs).expand(1, 1, 3, -1)
    cos, sin = rotary(probe, torch.tensor([[1, 2, 3]]))
    rotated, _ = plain_forward(attention).__globals__[ROTATE](probe, probe, cos, sin)
    for pairing in PAIRINGS:
        if torch.allclose(
            rotated, reference.rope(probe, cos[..., :pairs], sin[..., :pairs], pairing=pairing), atol=1e-4
        ):
            return pairing
    raise KitError(f"{type(attention).__name__} lays out its rotation in a way that is not supported.")


def live_rope(model: Any) -> RopeSpec:
    """The rotary embedding that `model` has now."""
    pairing, config = find_pairing(model), find_decoder(model).config
    rope = read_rope(Fields(config.to_dict(), type(config).__name__), head_size(config), pairing=pairing)
    if rope.pairs != len(find_rotary(model).inv_freq):
        raise KitError(f"{type(config).__name__}: partial_rotary_factor does not match the model's rotary embedding.")
    return rope


def supported_length(model: Any) -> float:
    """The length that `model` was trained or scaled for, or infinity if its config names none."""
    config = find_decoder(model).config
    claimed = getattr(config, "max_position_embeddings", None) or torch.inf
    rope = getattr(config, "rope_parameters", None) or {}
    return round(claimed * rope["factor"]) if rope.get("rope_type") == "dynamic" else claimed
