"""From texts and chat messages to one left-padded batch."""

from collections.abc import Mapping
from typing import Any

import torch
from jinja2 import TemplateError
from torch import Tensor

from kit.errors import KitError
from kit.model.parts import find_decoder, input_device


def is_conversation(prompt: Any) -> bool:
    return isinstance(prompt, list | tuple) and len(prompt) > 0 and all(isinstance(m, Mapping) for m in prompt)


def encode(tokenizer: Any, prompt: Any, chat: bool) -> list[int]:
    if isinstance(prompt, str) and not chat:
        if not (ids := tokenizer(prompt, verbose=False)["input_ids"]):
            raise KitError("A prompt is empty. Give the model at least one token to continue.")
        return ids
    messages = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt
    if not is_conversation(messages) or not all("role" in message and "content" in message for message in messages):
        raise KitError(f"A prompt is a string, or a list of messages with a role and content; got {prompt!r:.200}.")
    if tokenizer.chat_template is None:
        raise KitError("This tokenizer has no chat template. Pass plain text without chat=True, or use a chat model.")
    try:
        text = tokenizer.apply_chat_template(list(messages), add_generation_prompt=True, tokenize=False)
    except TemplateError as error:
        raise KitError(f"This tokenizer's chat template refuses the messages: {error}") from error
    return tokenizer(text, add_special_tokens=False, verbose=False)["input_ids"]


def left_padded(model: Any, rows: list[list[int]], pad: int) -> tuple[Tensor, Tensor]:
    """The token ids and the attention mask, each [B, T]."""
    if (highest := max(map(max, rows))) >= (vocabulary := find_decoder(model).config.vocab_size):
        raise KitError(
            f"A prompt has token {highest:,}, and this model has only {vocabulary:,}. If you added tokens, call "
            "kit.resize_vocab. Otherwise check that the tokenizer is the model's own."
        )
    width, device = max(map(len, rows)), input_device(model)
    ids = torch.tensor([[pad] * (width - len(row)) + row for row in rows], device=device)
    return ids, torch.tensor([[0] * (width - len(row)) + [1] * len(row) for row in rows], device=device)
