"""`generate`: text in, text out, over transformers' own decoding loop."""

import time
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from jinja2 import TemplateError
from transformers import StoppingCriteriaList

from kit.errors import KitError, KitWarning, check_integer, check_number
from kit.patches.anatomy import evaluating, input_device, supported_length
from kit.views.display import LiveText, Summarized, progress


@dataclass(frozen=True, repr=False)
class Generation(Summarized):
    """One continuation. `token_ids` ends with what stopped it, and `text` ends just before.

    `finish` is "length", "eos" or "stop". `tokens_per_second` includes the time to read the prompt.
    """

    text: str
    token_ids: list[int]
    tokens_per_second: float
    finish: str

    def __str__(self) -> str:
        return self.text

    def _summary(self) -> tuple[str, dict[str, Any]]:
        title = f"{len(self.token_ids)} tokens at {self.tokens_per_second:.3g} a second, ended by {self.finish}"
        return title, {"text": self.text}


def generate(
    model: Any,
    tokenizer: Any,
    prompt: Any,
    *,
    max_new_tokens: int = 64,
    do_sample: bool = False,
    chat: bool = False,
    seed: int | None = None,
    stop: str | Sequence[str] | None = None,
    stream: bool | Callable[[str], None] = False,
    **options: Any,
) -> Any:
    """Continue `prompt`, a string or a list of chat messages. A list of prompts gives a list of `Generation`.

    `chat=True` sends a string as a user's message. `seed` fixes the sample and leaves torch's generator as it
    was. `stream=True` shows the text as it grows, and a function is called with the text so far.
    Further `options` (`temperature`, `top_p`, `cache_implementation`, ...) go to transformers' `generate`.
    """
    max_new_tokens = check_integer("max_new_tokens", max_new_tokens)
    stops = [stop] if isinstance(stop, str) else list(stop or ())
    if not all(isinstance(string, str) and string for string in stops):
        raise KitError(f"stop must be a string, or a list of strings, and not empty; got {stop!r}.")
    _check_options(model, do_sample, options)
    batched = isinstance(prompt, list | tuple) and not _is_conversation(prompt)
    prompts = list(prompt) if batched else [prompt]
    if not prompts:
        raise KitError("The list of prompts is empty.")
    if stream and len(prompts) > 1:
        raise KitError("stream shows one text. Pass one prompt, or leave it off.")

    rows = [_encode(tokenizer, item, chat) for item in prompts]
    width = max(map(len, rows))
    if width + max_new_tokens > (limit := supported_length(model)):
        message = (
            f"{width:,} prompt tokens and up to {max_new_tokens:,} new ones run past the {limit:,} that this model "
            "was trained or scaled for, where its output degrades. kit.scale_rope can extend that length."
        )
        warnings.warn(message, KitWarning, stacklevel=2)
    eos = options.pop("eos_token_id", model.generation_config.eos_token_id)
    pad = options.pop("pad_token_id", tokenizer.pad_token_id) or 0  # masked, so any token serves
    device = input_device(model)
    input_ids = torch.tensor([[pad] * (width - len(row)) + row for row in rows], device=device)
    mask = torch.tensor([[0] * (width - len(row)) + [1] * len(row) for row in rows], device=device)

    with ExitStack() as stack:
        stack.enter_context(evaluating(model))
        stack.enter_context(_seeded(seed, device))
        bar = stack.enter_context(progress(total=max_new_tokens, unit="token", hidden=bool(stream)))
        show = stack.enter_context(closing(LiveText())).show if stream is True else stream or None
        continues = [isinstance(item, str) and not chat for item in prompts]
        watcher = _Watcher(tokenizer, width, continues, eos, stops, show, bar)
        model.generate(
            input_ids=input_ids,
            attention_mask=mask,
            max_new_tokens=max_new_tokens,
            do_sample=do_sample,
            eos_token_id=eos,
            pad_token_id=pad,
            stopping_criteria=StoppingCriteriaList([watcher]),
            **options | {"num_beams": 1, "num_return_sequences": 1},
        )
        results = watcher.results()
        if show is not None:
            show(results[0].text)
    return results if batched else results[0]


def with_leading_space(tokenizer: Any, first_token: int, text: str) -> str:
    """Decoded `text` as it reads in mid-text. SentencePiece drops the space before the first word."""
    spaced = (tokenizer.convert_ids_to_tokens(first_token) or "").startswith("\u2581")
    return " " + text if spaced and not text.startswith(" ") else text


class _Watcher:
    """Called by transformers after each step: keeps each row's tokens, streams, and says which rows are done."""

    def __init__(
        self, tokenizer: Any, width: int, continues: list[bool], eos: Any, stops: list[str], show: Any, bar: Any
    ) -> None:
        self.tokenizer, self.width, self.continues = tokenizer, width, continues
        self.stops, self.show, self.bar = stops, show, bar
        self.eos = set(eos) if isinstance(eos, list | tuple) else {eos}
        self.tokens: list[list[int]] = [[] for _ in continues]
        self.finish = ["length"] * len(continues)
        self.seconds = [0.0] * len(continues)
        self.start = time.perf_counter()

    def __call__(self, input_ids: torch.Tensor, *_: Any, **__: Any) -> torch.Tensor:
        for row, tokens in enumerate(input_ids[:, self.width :].tolist()):
            if self.finish[row] != "length":
                continue
            self.tokens[row], self.seconds[row] = tokens, time.perf_counter() - self.start
            if self.stops and any(map(self._decode(row).__contains__, self.stops)):
                self.finish[row] = "stop"
            elif tokens[-1] in self.eos:
                self.finish[row] = "eos"
        if self.show is not None:
            self.show(self._settled_text())
        self.bar.update()
        return torch.tensor([finish != "length" for finish in self.finish], device=input_ids.device)

    def results(self) -> list[Generation]:
        return [
            Generation(self._text(row), tokens, len(tokens) / self.seconds[row], self.finish[row])
            for row, tokens in enumerate(self.tokens)
        ]

    def _decode(self, row: int) -> str:
        tokens = self.tokens[row]
        text = self.tokenizer.decode(tokens, skip_special_tokens=True)
        return with_leading_space(self.tokenizer, tokens[0], text) if self.continues[row] else text

    def _text(self, row: int) -> str:
        text = self._decode(row)
        return text[: min((text.find(stop) for stop in self.stops if stop in text), default=None)]

    def _settled_text(self) -> str:
        """The text without an ending that may yet become a character or a stop string."""
        text = self._text(0).rstrip("\ufffd")
        begun = [n for stop in self.stops for n in range(1, len(stop)) if text.endswith(stop[:n])]
        return text[: len(text) - max(begun, default=0)]


def _check_options(model: Any, do_sample: bool, options: Mapping[str, Any]) -> None:
    if not hasattr(model, "generate"):
        raise KitError(f"A {type(model).__name__} cannot generate. Pass a causal language model.")
    for name, value in options.items():
        if not hasattr(model.generation_config, name) and name != "logits_processor":
            raise KitError(f"generate has no option {name!r}.")
        if name in ("num_beams", "num_return_sequences") and value != 1:
            raise KitError(f"generate gives one text for each prompt. For {name}, call model.generate.")
        if name in ("temperature", "top_k", "top_p", "min_p", "typical_p") and value is not None and not do_sample:
            raise KitError(f"{name} has no effect on greedy decoding. Pass do_sample=True with it.")
    for name, high in (("temperature", 1e6), ("top_p", 1)):
        if options.get(name) is not None:
            check_number(name, options[name], above=0, high=high)


def _is_conversation(prompt: Any) -> bool:
    return isinstance(prompt, list | tuple) and len(prompt) > 0 and all(isinstance(m, Mapping) for m in prompt)


def _encode(tokenizer: Any, prompt: Any, chat: bool) -> list[int]:
    if isinstance(prompt, str) and not chat:
        if not (ids := tokenizer(prompt, verbose=False)["input_ids"]):
            raise KitError("A prompt is empty. Give the model at least one token to continue.")
        return ids
    messages = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt
    if not _is_conversation(messages) or not all("role" in message and "content" in message for message in messages):
        raise KitError(f"A prompt is a string, or a list of messages with a role and content; got {prompt!r:.200}.")
    if tokenizer.chat_template is None:
        raise KitError("This tokenizer has no chat template. Pass plain text without chat=True, or use a chat model.")
    try:
        text = tokenizer.apply_chat_template(list(messages), add_generation_prompt=True, tokenize=False)
    except TemplateError as error:
        raise KitError(f"This tokenizer's chat template refuses the messages: {error}") from error
    return tokenizer(text, add_special_tokens=False, verbose=False)["input_ids"]


@contextmanager
def _seeded(seed: int | None, device: torch.device) -> Iterator[None]:
    devices = [] if device.type == "cpu" else range(torch.accelerator.device_count())
    with torch.random.fork_rng(devices, enabled=seed is not None, device_type=device.type):
        if seed is not None:
            set_seed = torch.default_generator.manual_seed if device.type == "cpu" else torch.manual_seed
            set_seed(check_integer("seed", seed, low=0, high=2**63))
        yield
