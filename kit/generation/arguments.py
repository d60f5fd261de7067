"""The arguments of `generate`: prompts as one left-padded batch, options, and what ends a text."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from numbers import Number
from typing import Any, TypeGuard

import numpy as np
import torch
from jinja2 import TemplateError
from torch import Tensor, nn
from transformers import GenerationConfig, PreTrainedModel, PreTrainedTokenizerBase

from kit.errors import KitError, as_list, check_integer, check_number
from kit.model.parts import find_decoder, input_device
from kit.model.tokens import Ids, as_documents, encode_text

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
NO_TOKEN = -1

Conversation = Sequence[Mapping[str, str]]
Prompt = str | Conversation | Ids | Mapping[str, object]  # the last is a tokenizer's output
TemplateOptions = Mapping[str, object]  # a template's variables may be anything
# The keywords of transformers' `generate`, whose set and types differ by release and by model.
Options = dict[str, Any]
StepScores = tuple[Tensor, ...] | None


@dataclass(frozen=True)
class Endings:
    """What ends a text before its length does."""

    eos: list[int]
    strings: list[str]
    criteria: list[Callable[[Tensor, StepScores], Tensor | bool]]


def is_conversation(prompt: object) -> TypeGuard[Conversation]:
    if not isinstance(prompt, list | tuple) or not prompt:
        return False
    return all(isinstance(message, Mapping) and "input_ids" not in message for message in prompt)


def is_token_ids(prompt: object) -> bool:
    """Whether `prompt` is a tensor, an array, a tokenizer's output or a list of numbers."""
    if isinstance(prompt, Mapping):
        return "input_ids" in prompt
    if isinstance(prompt, list | tuple) and prompt:
        return isinstance(prompt[0], Number) or getattr(prompt[0], "ndim", None) == 0
    return isinstance(prompt, Tensor | np.ndarray)


def is_list_of_prompts(prompt: object) -> TypeGuard[Sequence[object]]:
    return isinstance(prompt, list | tuple) and not (
        is_conversation(prompt) or is_token_ids(prompt)
    )


def is_batch(prompt: object) -> bool:
    """Whether `prompt` gives a list of results. Token ids [1, T] in a tensor are one prompt."""
    given = prompt.get("input_ids") if isinstance(prompt, Mapping) else prompt
    if isinstance(given, Tensor | np.ndarray):
        return given.ndim == 2 and len(given) > 1
    return is_list_of_prompts(given)


def given_ids(
    model: nn.Module, prompt: object, chat: bool, template: TemplateOptions | None
) -> list[list[int]]:
    """Check a prompt of token ids, and give each of its rows without padding."""
    if chat or template:
        raise KitError(
            "Token ids are used as they are, so chat and template cannot apply to them. Pass text, "
            "or leave those out and take the ids from tokenizer.apply_chat_template."
        )
    return [row.tolist() for row in as_documents(model, prompt)]


def encode(
    tokenizer: PreTrainedTokenizerBase, prompt: object, chat: bool, template: TemplateOptions | None
) -> list[int]:
    """Check one prompt of text or messages, and give its token ids."""
    if isinstance(prompt, str) and not chat:
        return _encode_plain_text(tokenizer, prompt, template)
    messages = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt
    if not (is_conversation(messages) and all(map(_is_whole, messages))):
        raise KitError(
            "A prompt is a string, token ids, or a list of messages with a role and content; "
            f"got {prompt!r:.200}."
        )
    text = render_chat(tokenizer, messages, template)
    return tokenizer(text, add_special_tokens=False, verbose=False)["input_ids"]


def _encode_plain_text(
    tokenizer: PreTrainedTokenizerBase, text: str, template: TemplateOptions | None
) -> list[int]:
    if template:
        raise KitError(
            "template has options for the chat template. Pass chat=True with it, or a list of "
            "messages."
        )
    ids = encode_text(tokenizer, text)
    if not ids:
        raise KitError("A prompt is empty. Give the model at least one token to continue.")
    return ids


def _is_whole(message: Mapping[str, str]) -> bool:
    return "role" in message and "content" in message


def render_chat(
    tokenizer: PreTrainedTokenizerBase, messages: Conversation, template: TemplateOptions | None
) -> str:
    """The text of a conversation, up to where the assistant's reply starts."""
    if tokenizer.chat_template is None:
        raise KitError(
            "This tokenizer has no chat template. Pass plain text without chat=True, or use a chat "
            "model."
        )
    if not isinstance(template, Mapping | None):
        raise KitError(
            f'template must be a dict such as {{"enable_thinking": False}}; got {template!r:.200}.'
        )
    options = dict(template or {}, tokenize=False)
    options.setdefault("add_generation_prompt", not options.get("continue_final_message"))
    try:
        return tokenizer.apply_chat_template(list(messages), **options)
    except TemplateError as error:
        raise KitError(f"This tokenizer's chat template refuses the messages: {error}") from error


def padding_token(model: nn.Module, tokenizer: PreTrainedTokenizerBase, options: Options) -> int:
    """Padding is masked, so token 0 serves where there is none that the model can embed."""
    chosen = options.get("pad_token_id") or tokenizer.pad_token_id or 0
    token = check_integer("pad_token_id", chosen, low=0)
    return token if token < find_decoder(model).config.vocab_size else 0


def left_padded(model: nn.Module, rows: list[list[int]], pad: int) -> tuple[Tensor, Tensor]:
    """The token ids and the attention mask, each [B, T]."""
    highest = max(map(max, rows))
    vocabulary = find_decoder(model).config.vocab_size
    if highest >= vocabulary:
        raise KitError(
            f"A prompt has token {highest:,}, and this model has only {vocabulary:,}. If you added "
            "tokens, call kit.resize_vocab. Otherwise check that the tokenizer is the model's own."
        )
    width = max(map(len, rows))
    ids = [[pad] * (width - len(row)) + row for row in rows]
    mask = [[0] * (width - len(row)) + [1] * len(row) for row in rows]
    device = input_device(model)
    return torch.tensor(ids, device=device), torch.tensor(mask, device=device)


def checked_options(model: nn.Module, do_sample: bool, options: Options) -> Options:
    """A copy of `options`, in which each of `FUNCTIONS` is a list."""
    if not hasattr(model, "generate"):
        raise KitError(f"A {type(model).__name__} cannot generate. Pass a causal language model.")
    known = {*vars(GenerationConfig()), *vars(model.generation_config), *FUNCTIONS}
    checked = dict(options)
    for name, value in options.items():
        if name not in known:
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
        checked[name] = _joined(options.get(name))
        if not all(map(callable, checked[name])):
            raise KitError(f"{name} must be a list of functions; got {options[name]!r:.200}.")
    return checked


def take_endings(
    model: PreTrainedModel,
    tokenizer: PreTrainedTokenizerBase,
    stop: str | Sequence[str] | None,
    options: Options,
) -> Endings:
    """Remove the endings from `options`. One that is given there replaces the model's own."""
    config = model.generation_config
    given = _joined(stop, options.pop("stop_strings", config.stop_strings))
    strings = [string for string in given if isinstance(string, str) and string]
    if len(strings) < len(given):
        raise KitError(
            f"stop must be a string, or a list of strings, and not empty; got {given!r:.200}."
        )

    # A generation config with no end token asks never to stop. Otherwise the tokenizer's counts
    # too, since a chat fine-tune's end token is often there alone.
    usual = []
    if config.eos_token_id is not None:
        usual = _joined(config.eos_token_id, tokenizer.eos_token_id)
    eos = _checked_end_tokens(options.pop("eos_token_id", usual))
    return Endings(eos, strings, options.pop("stopping_criteria"))


def _checked_end_tokens(given: object) -> list[int]:
    entries = _joined(given)
    if any(isinstance(entry, str) for entry in entries):
        raise KitError(
            f"eos_token_id takes token ids; got {entries!r:.200}. "
            "To end at a text, pass it as stop=."
        )
    # An entry may be a list itself, as a row of a tokenizer's output is.
    tokens = {check_integer("eos_token_id", token, low=NO_TOKEN) for token in _joined(*entries)}
    return sorted(tokens - {NO_TOKEN})


def _joined(*values: object) -> list[object]:
    """The unchecked items of `values`, each of which is None, one item or several."""
    return [item for value in values if value is not None for item in as_list(value)]
