"""A ChatGLM model's tuned prefix (Li and Liang, 2021).

It is a run of learned keys and values in each layer, which every query sees.
"""

from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

import torch
from torch import Tensor
from torch.nn.functional import pad
from transformers import PreTrainedModel

from kit.attention.call import AttentionCall, Stage
from kit.attention.interface import IMPLEMENTATION, STATE, AttentionState
from kit.checkpoint import open_checkpoint, tensors_in
from kit.errors import KitError
from kit.loading.convert import PREFIX_ENCODER, PREFIX_TABLE
from kit.model.tokens import positions_from_mask
from kit.writing import PathLike

if TYPE_CHECKING:
    from transformers.models.glm.modeling_glm import GlmAttention

# The first parameters of a decoder's `forward`, which may be given by position.
POSITIONAL = ("input_ids", "attention_mask", "position_ids")
Arguments = tuple[tuple[Tensor, ...], dict[str, Tensor]]


@dataclass(frozen=True)
class TunedPrefix:
    """Puts a module's `prefix_keys` and `prefix_values` [Hkv, P, D] ahead of those of the text.

    That happens in every call, so no cache needs to know of them.
    """

    stage = Stage.PREFIX

    def __call__(self, module: "GlmAttention", call: AttentionCall) -> AttentionCall:
        length = module.prefix_keys.shape[1]
        parts = []
        for index, part in enumerate(call.parts):
            k = _prefixed(module.prefix_keys, part.k)
            spans = None if part.spans is None else part.spans + length
            is_masked = spans is not None or part.window is not None
            # It is enough that one part sees the prefix.
            always_seen = part.prefix + length if is_masked and index == 0 else 0
            parts.append(replace(part, k=k, spans=spans, prefix=always_seen))

        mask = call.dense_mask
        if mask is not None:
            lets_through = True if mask.dtype == torch.bool else 0.0
            mask = pad(mask, (length, 0), value=lets_through)
        v = _prefixed(module.prefix_values, call.v)
        return replace(call, parts=tuple(parts), v=v, dense_mask=mask, prefix=length)


def _prefixed(prefix: Tensor, x: Tensor) -> Tensor:
    """A remapping may have given `x` a copy of each KV head for each of its query heads."""
    prefix = prefix.to(x.dtype).repeat_interleave(x.shape[1] // len(prefix), dim=0)
    return torch.cat([prefix.expand(len(x), -1, -1, -1), x], dim=2)


def read_prefix(source: PathLike, token: str | bool | None) -> dict[str, Tensor]:
    """The tensors of a P-tuning v2 checkpoint: a folder, a Hub id or a weight file."""
    checkpoint = open_checkpoint(source, token=token)
    named_file = None
    if not checkpoint.config_name.endswith(".json"):
        named_file = checkpoint.find(checkpoint.config_name)
    paths = checkpoint.weight_files() if named_file is None else [named_file]

    encoder: dict[str, Tensor] = {}
    for path in paths:
        encoder.update(tensors_in(path, lambda name: name.startswith(PREFIX_ENCODER)))
    if PREFIX_TABLE not in encoder:
        raise KitError(f"{str(source)!r} has no {PREFIX_TABLE}, so it is not a tuned prefix.")
    return encoder


def connect_prefix(model: PreTrainedModel) -> None:
    """Make each layer's attention use the prefix that it holds."""
    steps = (TunedPrefix(),)
    for layer in model.base_model.layers:
        setattr(layer.self_attn, STATE, AttentionState(steps=steps, own_steps=steps))
    model.base_model.register_forward_pre_hook(_before_a_prefixed_pass, with_kwargs=True)


def _before_a_prefixed_pass(
    decoder: PreTrainedModel, args: tuple[Tensor, ...], kwargs: dict[str, Tensor]
) -> Arguments | None:
    """Prefix keys do not rotate, so absolute positions matter: left padding must not shift them."""
    if decoder.config._attn_implementation != IMPLEMENTATION:
        raise KitError(
            f"A model with a tuned prefix needs the {IMPLEMENTATION!r} attention implementation."
        )
    given = dict(zip(POSITIONAL, args, strict=False)) | kwargs
    mask = given.get("attention_mask")
    if given.get("position_ids") is not None or mask is None or mask.ndim != 2:
        return None
    positions = positions_from_mask(mask, args, given)
    if len(args) < len(POSITIONAL):
        return args, kwargs | {"position_ids": positions}
    return (*args[:2], positions, *args[3:]), kwargs
