"""What a ChatGLM model with a tuned prefix needs at run time, and reading such a prefix from a file of its own."""

import itertools
from typing import Any

from torch import Tensor

from kit.attention.interface import IMPLEMENTATION
from kit.attention.tuned_prefix import TunedPrefix
from kit.checkpoint import open_checkpoint, tensors_in
from kit.errors import KitError
from kit.loading.convert_weights import PREFIX_ENCODER
from kit.model.tokens import positions_from_mask

PREFIX_TABLE = f"{PREFIX_ENCODER}embedding.weight"


def read_prefix(source: Any, token: str | bool | None) -> dict[str, Tensor]:
    """The tensors of a P-tuning v2 checkpoint: a folder, a Hub id or a weight file."""
    checkpoint = open_checkpoint(source, token=token)
    named = None if checkpoint.config_name.endswith(".json") else checkpoint.find(checkpoint.config_name)
    saved = itertools.chain.from_iterable(map(tensors_in, [named] if named else checkpoint.weight_files()))
    encoder = {name: tensor for name, tensor in saved if name.startswith(PREFIX_ENCODER)}
    if PREFIX_TABLE not in encoder:
        raise KitError(f"{str(source)!r} has no {PREFIX_TABLE}, so it is not a tuned prefix.")
    return encoder


def connect_prefix(model: Any) -> None:
    for layer in model.base_model.layers:
        layer.self_attn._kit_steps = [TunedPrefix()]
    model.base_model.register_forward_pre_hook(_before_a_prefixed_pass, with_kwargs=True)


def _before_a_prefixed_pass(decoder: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Prefix keys do not rotate, so absolute positions matter: left padding must not shift them."""
    if decoder.config._attn_implementation != IMPLEMENTATION:
        raise KitError(f"A model with a tuned prefix needs the {IMPLEMENTATION!r} attention implementation.")
    given = dict(zip(("input_ids", "attention_mask", "position_ids"), args, strict=False)) | kwargs
    mask = given.get("attention_mask")
    if given.get("position_ids") is not None or mask is None or mask.ndim != 2:
        return None
    positions = positions_from_mask(mask, args, given)
    return (
        (args, kwargs | {"position_ids": positions}) if len(args) < 3 else ((*args[:2], positions, *args[3:]), kwargs)
    )
