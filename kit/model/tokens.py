"""A model's token inputs: checked ids, padding and positions."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from kit.errors import KitError
from kit.model.parts import find_decoder, input_device


def as_batch(model: Any, inputs: Any) -> dict[str, Tensor]:
    """Token ids [T] or [B, T], or a tokenizer's output, as checked keyword arguments for `model`."""
    given = inputs if isinstance(inputs, Mapping) else {"input_ids": inputs}
    keys = [key for key in ("input_ids", "attention_mask", "position_ids") if given.get(key) is not None]
    try:
        batch = {key: torch.atleast_2d(torch.as_tensor(given[key])) for key in keys}
        ids = batch["input_ids"]
    except (TypeError, ValueError, RuntimeError, KeyError) as error:
        raise KitError(
            "input_ids must be token ids in rows of one length, as from tokenizer(text, padding=True, "
            f'return_tensors="pt"); got a {type(inputs).__name__} that is not.'
        ) from error
    if ids.numel() == 0:
        raise KitError("input_ids is empty.")
    if ids.ndim != 2 or ids.is_floating_point():
        raise KitError(f"input_ids must be integers [batch, tokens]; got {ids.dtype} {list(ids.shape)}.")
    vocabulary = find_decoder(model).config.vocab_size
    if ids.min() < 0 or ids.max() >= vocabulary:
        raise KitError(f"input_ids has ids outside this model's 0 to {vocabulary - 1:,}. Is the tokenizer its own?")
    for key, value in batch.items():
        if value.shape != ids.shape and (key, value.shape) != ("position_ids", ids[:1].shape):
            raise KitError(f"{key} is {list(value.shape)}, but input_ids is {list(ids.shape)}.")
    return {key: value.to(input_device(model), torch.long) for key, value in batch.items()}


def as_documents(model: Any, inputs: Any) -> list[Tensor]:
    """Each document's token ids, without padding."""
    if isinstance(inputs, Mapping) and isinstance(inputs.get("input_ids"), list):  # a tokenizer's rows may be ragged
        rows = inputs["input_ids"]
        if rows and isinstance(rows[0], list):
            inputs = [{key: value[index] for key, value in inputs.items()} for index in range(len(rows))]
    several = isinstance(inputs, list | tuple) and len(inputs) > 0 and not isinstance(inputs[0], int)
    batches = [as_batch(model, item) for item in (inputs if several else [inputs])]
    return [ids[real] for batch in batches for ids, real in zip(batch["input_ids"], real_tokens(batch), strict=True)]


def real_tokens(batch: Mapping[str, Tensor]) -> Tensor:
    """Bool [B, T]: False at padding."""
    return batch.get("attention_mask", torch.ones_like(batch["input_ids"])).bool()


def positions_from_mask(mask: Tensor, args: tuple[Any, ...], given: dict[str, Any]) -> Tensor:
    """Positions that skip padding, for the tokens of a decoder's call with `args` and the keywords `given`."""
    tokens = next((x for x in (*args[:1], given.get("input_ids"), given.get("inputs_embeds")) if x is not None), mask)
    return (mask.long().cumsum(dim=1) - 1).clamp(min=0)[:, -tokens.shape[1] :]
