"""The arguments of `generate`: prompts as one left-padded batch, checked options, and what ends a text."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from jinja2 import TemplateError
from torch import Tensor, nn
from transformers import GenerationConfig, PreTrainedModel, PreTrainedTokenizerBase

from kit.errors import KitError, as_list, check_integer, check_number
from kit.model.parts import find_decoder, input_device
from kit.model.tokens import encode_text

SAMPLING = (
    "temperature",
    "top_k",
    "top_p",
    "top_h",
    "min_p",
    "typical_p",
    "epsilon_cutoff",
    "eta_cutoff",
)
# The most that each may be. transformers refuses a whole number for some of these.
POSITIVE = {
    "temperature": 1e6,
    "top_p": 1,
    "repetition_penalty": 1e6,
    "encoder_repetition_penalty": 1e6,
}
FUNCTIONS = ("logits_processor", "stopping_criteria")


def is_conversation(prompt: object) -> bool:
    return (
        isinstance(prompt, list | tuple)
        and len(prompt) > 0
        and all(isinstance(m, Mapping) for m in prompt)
    )


def encode(
    tokenizer: PreTrainedTokenizerBase,
    prompt: Any,
    chat: bool,
    template: Mapping[str, object] | None,
) -> list[int]:
    if isinstance(prompt, str) and not chat:
        if template:
            raise KitError(
                "template has options for the chat template. Pass chat=True with it, or a list of messages."
            )
        if not (ids := encode_text(tokenizer, prompt)):
            raise KitError("A prompt is empty. Give the model at least one token to continue.")
        return ids
    messages = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt
    if not is_conversation(messages) or not all(
        "role" in message and "content" in message for message in messages
    ):
        raise KitError(
            f"A prompt is a string, or a list of messages with a role and content; got {prompt!r:.200}."
        )
    return tokenizer(
        render_chat(tokenizer, messages, template), add_special_tokens=False, verbose=False
    )["input_ids"]


def render_chat(
    tokenizer: PreTrainedTokenizerBase,
    messages: Sequence[Mapping[str, str]],
    template: Mapping[str, object] | None,
) -> str:
    """The text of a conversation, up to where the assistant's reply starts. `template` has the template's options."""
    if tokenizer.chat_template is None:
        raise KitError(
            "This tokenizer has no chat template. Pass plain text without chat=True, or use a chat model."
        )
    if not isinstance(template, Mapping | None):
        raise KitError(
            f'template must be a dict such as {{"enable_thinking": False}}; got {template!r:.200}.'
        )
    options = {
        "add_generation_prompt": not (template or {}).get("continue_final_message"),
        **(template or {}),
    }
    try:
        return tokenizer.apply_chat_template(list(messages), **options | {"tokenize": False})
    except TemplateError as error:
        raise KitError(f"This tokenizer's chat template refuses the messages: {error}") from error


def left_padded(model: nn.Module, rows: list[list[int]], pad: int) -> tuple[Tensor, Tensor]:
    """The token ids and the attention mask, each [B, T]."""
    if (highest := max(map(max, rows))) >= (vocabulary := find_decoder(model).config.vocab_size):
        raise KitError(
            f"A prompt has token {highest:,}, and this model has only {vocabulary:,}. If you added tokens, call "
            "kit.resize_vocab. Otherwise check that the tokenizer is the model's own."
        )
    width, device = max(map(len, rows)), input_device(model)
    ids = torch.tensor([[pad] * (width - len(row)) + row for row in rows], device=device)
    return ids, torch.tensor(
        [[0] * (width - len(row)) + [1] * len(row) for row in rows], device=device
    )


@dataclass(frozen=True)
class Endings:
    """What ends a text before its length does."""

    eos: list[int]
    strings: list[str]
    criteria: list[Callable[..., Any]]


def checked_options(
    model: nn.Module, do_sample: bool, options: Mapping[str, Any]
) -> dict[str, Any]:
    if not hasattr(model, "generate"):
        raise KitError(f"A {type(model).__name__} cannot generate. Pass a causal language model.")
    checked, known = (
        dict(options),
        vars(GenerationConfig()).keys() | vars(model.generation_config).keys(),
    )
    for name, value in options.items():
        if name not in known and name not in FUNCTIONS:
            raise KitError(f"generate has no option {name!r}.")
        if value is None:
            continue
        if name in ("num_beams", "num_return_sequences") and value != 1:
            raise KitError(
                f"generate gives one text for each prompt. For {name}, call model.generate."
            )
        if name in SAMPLING and not do_sample:
            raise KitError(f"{name} has no effect on greedy decoding. Pass do_sample=True with it.")
        if name in POSITIVE:
            checked[name] = check_number(name, value, above=0, high=POSITIVE[name])
    for name in FUNCTIONS:
        checked[name] = [] if options.get(name) is None else as_list(options[name])
        if not all(map(callable, checked[name])):
            raise KitError(f"{name} must be a list of functions; got {options[name]!r:.200}.")
    return checked


def take_endings(
    model: PreTrainedModel,
    tokenizer: PreTrainedTokenizerBase,
    stop: object,
    options: dict[str, Any],
) -> Endings:
    """Remove the endings from `options`. One that is given there replaces the model's and the tokenizer's."""

    def listed(*values: object) -> list[Any]:
        return [item for value in values if value is not None for item in as_list(value)]

    own = model.generation_config
    strings = listed(stop, options.pop("stop_strings", own.stop_strings))
    if not all(isinstance(string, str) and string for string in strings):
        raise KitError(
            f"stop must be a string, or a list of strings, and not empty; got {strings!r:.200}."
        )
    # A chat fine-tune's end token is often the tokenizer's alone. A generation config with none asks never to stop.
    usual = None if own.eos_token_id is None else listed(own.eos_token_id, tokenizer.eos_token_id)
    ids = listed(options.pop("eos_token_id", usual))
    if any(isinstance(token, str) for token in ids):
        raise KitError(
            f"eos_token_id takes token ids; got {ids!r:.200}. To end at a text, pass it as stop=."
        )
    eos = {check_integer("eos_token_id", token, low=-1) for token in listed(*ids)} - {
        -1
    }  # -1 stands for none
    return Endings(sorted(eos), strings, options.pop("stopping_criteria"))
