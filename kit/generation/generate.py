"""`generate`: text in, text out, over transformers' own decoding loop."""

import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, closing, contextmanager
from typing import Any

import torch
from jinja2 import TemplateError
from transformers import LogitsProcessorList, StoppingCriteriaList

from kit.display import LiveText, progress
from kit.errors import KitError, KitWarning, as_list, check_integer, check_number, check_tokenizer
from kit.generation.cache import new_cache
from kit.generation.compiled_step import compiled_steps
from kit.generation.cpu_step import short_steps
from kit.generation.result import Watcher
from kit.model.changes import all_or_nothing
from kit.model.parts import cache_keyword, evaluating, find_outer, input_device
from kit.model.rotary import supported_length


@all_or_nothing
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
    compile: bool = False,
    **options: Any,
) -> Any:
    """Continue `prompt`, a string or a list of chat messages. A list of prompts gives a list of `Generation`.

    `chat=True` sends a string as a user's message. `seed` fixes the sample and leaves torch's generator as it
    was. `stream=True` shows the text as it grows, and a function is called with the text so far.
    `compile=True` compiles the decode step, once for each model.
    Further `options` (`temperature`, `top_p`, `cache_implementation`, ...) go to transformers' `generate`.
    """
    check_tokenizer(tokenizer)
    max_new_tokens = check_integer("max_new_tokens", max_new_tokens)
    stops = [] if stop is None else as_list(stop)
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
        watcher = Watcher(tokenizer, width, continues, eos, stops, show, bar)
        stack.enter_context((outer := find_outer(model)).register_forward_hook(watcher.after_a_pass))
        if _takes_our_cache(model, options):
            options[cache_keyword(outer)] = cache = new_cache(outer.config, keep_windows=not compile)
            stack.enter_context(short_steps(model))
            if compile:
                stack.enter_context(compiled_steps(model, cache, watcher.discount))
        elif compile:
            raise KitError("compile=True needs the kit's own cache: no tuned prompt, guessing ahead or cache option.")
        options["logits_processor"] = LogitsProcessorList([*options.get("logits_processor", ()), watcher.scores])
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


def _takes_our_cache(model: Any, options: Mapping[str, Any]) -> bool:
    settings = vars(model.generation_config) | dict(options)
    brings_its_own = getattr(getattr(model, "active_peft_config", None), "is_prompt_learning", False)
    unusual = any(map(settings.get, ("cache_implementation", "prompt_lookup_num_tokens", "guidance_scale")))
    usual = find_outer(model)._supports_default_dynamic_cache() and settings.get("use_cache") is not False
    return usual and not (brings_its_own or unusual)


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
