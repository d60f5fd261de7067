"""A ChatGLM model's tuned prefix (Li and Liang, 2021): learned keys and values that every query of a layer sees."""

import itertools
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad
from transformers import PreTrainedModel

from kit.attention.call import AttentionCall, Stage
from kit.attention.interface import IMPLEMENTATION, STATE, AttentionState
from kit.checkpoint import open_checkpoint, tensors_in
from kit.errors import KitError
from kit.loading.convert import PREFIX_ENCODER
from kit.model.tokens import positions_from_mask
from kit.writing import PathLike

PREFIX_TABLE = f"{PREFIX_ENCODER}embedding.weight"


@dataclass(frozen=True)
class TunedPrefix:
    """Puts a module's `prefix_keys` and `prefix_values` [Hkv, P, D] first, so that no cache needs to know of them."""

    stage = Stage.PREFIX

    def __call__(self, module: Any, call: AttentionCall) -> AttentionCall:
        count, parts = module.prefix_keys.shape[1], []
        for index, part in enumerate(call.parts):
            spans = None if part.spans is None else part.spans + count
            masked = spans is not None or part.window is not None
            prefix = (
                part.prefix + count if masked and index == 0 else 0
            )  # one part is enough to see them
            parts.append(
                replace(part, k=_prefixed(module.prefix_keys, part.k), spans=spans, prefix=prefix)
            )
        if (mask := call.dense_mask) is not None:
            mask = pad(
                mask, (count, 0), value=mask.dtype == torch.bool
            )  # True, or 0 to add: both let a key through
        v = _prefixed(module.prefix_values, call.v)
        return replace(call, parts=tuple(parts), v=v, dense_mask=mask, prefix=count)


def _prefixed(prefix: Tensor, x: Tensor) -> Tensor:
    return torch.cat([prefix.to(x.dtype).expand(len(x), -1, -1, -1), x], dim=2)


def read_prefix(source: PathLike, token: str | bool | None) -> dict[str, Tensor]:
    """The tensors of a P-tuning v2 checkpoint: a folder, a Hub id or a weight file."""
    checkpoint = open_checkpoint(source, token=token)
    named = (
        None
        if checkpoint.config_name.endswith(".json")
        else checkpoint.find(checkpoint.config_name)
    )
    saved = itertools.chain.from_iterable(
        map(tensors_in, [named] if named else checkpoint.weight_files())
    )
    encoder = {name: tensor for name, tensor in saved if name.startswith(PREFIX_ENCODER)}
    if PREFIX_TABLE not in encoder:
        raise KitError(f"{str(source)!r} has no {PREFIX_TABLE}, so it is not a tuned prefix.")
    return encoder


def connect_prefix(model: PreTrainedModel) -> None:
    for layer in model.base_model.layers:
        setattr(
            layer.self_attn,
            STATE,
            AttentionState(steps=(TunedPrefix(),), own_steps=(TunedPrefix(),)),
        )
    model.base_model.register_forward_pre_hook(_before_a_prefixed_pass, with_kwargs=True)


def _before_a_prefixed_pass(
    decoder: PreTrainedModel, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> Any:
    """Prefix keys do not rotate, so absolute positions matter: left padding must not shift them."""
    if decoder.config._attn_implementation != IMPLEMENTATION:
        raise KitError(
            f"A model with a tuned prefix needs the {IMPLEMENTATION!r} attention implementation."
        )
    given = dict(zip(("input_ids", "attention_mask", "position_ids"), args, strict=False)) | kwargs
    mask = given.get("attention_mask")
    if given.get("position_ids") is not None or mask is None or mask.ndim != 2:
        return None
    positions = positions_from_mask(mask, args, given)
    return (
        (args, kwargs | {"position_ids": positions})
        if len(args) < 3
        else ((*args[:2], positions, *args[3:]), kwargs)
    )
