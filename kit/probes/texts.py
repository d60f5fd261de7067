"""Text and token ids for the probes."""

import importlib
import re
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from kit.errors import KitError, check_choice
from kit.patches.anatomy import find_decoder, input_device

# The longest topics, most of them prose. The rest follow in alphabetical order.
LEADING_TOPICS = ("specialnames", "types", "compound")


def sample_text(*topics: str) -> str:
    """Long prose with no download: chapters of the Python language reference that come with the interpreter.

    With no `topics`, all of them, without the paragraphs that they repeat: some 90,000 tokens.
    """
    available = importlib.import_module("pydoc_data.topics").topics
    if topics:
        return "".join(available[check_choice("topic", topic, available)] for topic in topics)
    names = dict.fromkeys([*(name for name in LEADING_TOPICS if name in available), *sorted(available)])
    paragraphs = re.split(r"\n{2,}", "\n\n".join(available[name] for name in names))
    return "\n\n".join(dict.fromkeys(paragraph.strip("\n") for paragraph in paragraphs))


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
