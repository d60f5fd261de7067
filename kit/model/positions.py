"""The positions that a model gives to tokens, and their limits."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from kit.errors import KitError
from kit.model.parts import find_decoder
from kit.model.rotary import rotary_kinds
from kit.model.tokens import skipping_padding


def position_limit(model: Any) -> int | None:
    """How many positions a model with a learned table of them can take, or None if it has no such table."""
    decoder = find_decoder(model)
    tables = (name for name, module in decoder.named_children() if isinstance(module, nn.Embedding))
    nested = (name for name, module in getattr(decoder, "embeddings", nn.Module()).named_children())
    learned = any("position" in name or name == "wpe" for name in (*tables, *nested))
    return getattr(decoder.config, "max_position_embeddings", None) if learned else None


def check_length(model: Any, length: int) -> None:
    if length > (position_limit(model) or length):
        raise KitError(
            f"{type(find_decoder(model)).__name__} has learned positions for {position_limit(model):,} tokens, and "
            f"cannot read {length:,}. Use a shorter text, or a model with a rotary embedding."
        )


def token_positions(batch: Mapping[str, Tensor]) -> Tensor:
    """The positions [B or 1, T] that the model gives the tokens of `batch`."""
    ids = batch["input_ids"]
    return batch.get("position_ids", torch.arange(ids.shape[1], device=ids.device)[None])


def with_positions(model: Any, batch: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """`batch`, checked against the model's limit, with positions that skip padding where a scaling needs them.

    An unscaled rotation depends only on distances, so padding changes nothing there.
    """
    check_length(model, int(token_positions(batch).max()) + 1)
    mask = batch.get("attention_mask")
    if "position_ids" in batch or mask is None or mask.all() or rotary_kinds(model) <= {"default"}:
        return dict(batch)
    return {**batch, "position_ids": skipping_padding(mask)}
