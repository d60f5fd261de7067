"""`generate`: text in, text out, over transformers' own decoding loop."""

import itertools
import threading
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack, closing
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import pad
from transformers import (
    DynamicCache,
    LogitsProcessorList,
    PreTrainedModel,
    PreTrainedTokenizerBase,
    StoppingCriteriaList,
)

from kit.devices import keeping_random_state
from kit.display.progress import LiveText, progress
from kit.errors import KitError, check_integer, check_tokenizer, warn_user
from kit.generation.arguments import (
    checked_options,
    encode,
    is_conversation,
    left_padded,
    take_endings,
)
from kit.generation.cache import bound_for_sinks, new_cache, own_cache_slots
from kit.generation.compiled import compiled_steps
from kit.generation.result import Watcher
from kit.model.changes import all_or_nothing, evaluating, temporarily
from kit.model.layers import inspect_attention, needs_kit_attention
from kit.model.parts import cache_keyword, find_decoder, find_outer, hidden_dtype
from kit.model.rope import exact_rope_attributes, rope_kinds
from kit.model.run_once import on_kit_attention
from kit.model.tokens import check_length, position_limit
from kit.patches.remap_positions import active_remapping
from kit.rope.from_config import lengths_of, supported_length

NEW_TOKENS = 64
SMALL_MASK = 512  # for a prompt up to this long, transformers' own square mask costs little
_SAMPLING = (
    threading.RLock()
)  # transformers samples from torch's one generator, so threads take turns


@all_or_nothing
def generate(
    model: nn.Module,
    tokenizer: PreTrainedTokenizerBase,
    prompt: Any,
    *,
    max_new_tokens: int | None = None,
    do_sample: bool = False,
    chat: bool = False,
    seed: int | None = None,
    stop: str | Sequence[str] | None = None,
    stream: bool | Callable[[str], None] = False,
    compile: bool = False,
    template: Mapping[str, object] | None = None,
    **options: Any,
) -> Any:
    """Continue `prompt`, a string or a list of chat messages. A list of prompts gives a list of `Generation`.

    It adds up to `max_new_tokens`, by default 64 or as many as `max_length` leaves room for.
    `chat=True` sends a string as a user's message. `seed` fixes the sample and leaves torch's generator as it
    was. `stream=True` shows the text as it grows, and a function is called with the text so far.
    `compile=True` compiles the decode step, once for each model. On a CPU that needs a C++ compiler.
    `template` has options for the chat template, such as {"enable_thinking": False}.
    Further `options` (`temperature`, `top_p`, `cache_implementation`, ...) are those of transformers' `generate`.
    A text ends at any of `stop`, and at the end tokens and stop strings of the tokenizer and the generation config.
    """
    check_tokenizer(tokenizer)
    options = checked_options(model, do_sample, options) | {"do_sample": do_sample}
    endings = take_endings(model, tokenizer, stop, options)
    batched = isinstance(prompt, list | tuple) and not is_conversation(prompt)
    prompts = list(prompt) if batched else [prompt]
    if not prompts:
        raise KitError("The list of prompts is empty.")
    if stream and len(prompts) > 1:
        raise KitError("stream can show only one text. Pass one prompt, or leave stream off.")
    rows = [encode(tokenizer, item, chat, template) for item in prompts]
    count = _most_new_tokens(
        model, max(map(len, rows)), max_new_tokens, options.pop("max_length", None)
    )
    filler = check_integer(
        "pad_token_id", options.get("pad_token_id") or tokenizer.pad_token_id or 0, low=0
    )
    filler = (
        filler if filler < find_decoder(model).config.vocab_size else 0
    )  # masked, so any token serves
    ids, mask = left_padded(model, rows, filler)
    options |= {"eos_token_id": endings.eos or None, "stop_strings": None, "pad_token_id": filler}

    with ExitStack() as stack:
        stack.enter_context(evaluating(model))
        stack.enter_context(temporarily(exact_rope_attributes(model)))
        if do_sample or seed is not None:
            stack.enter_context(_SAMPLING)
            _seed(stack, seed, ids.device)
        bar = stack.enter_context(progress(total=count, unit="token", hidden=bool(stream)))
        show = stack.enter_context(closing(LiveText())).show if stream is True else stream or None
        continues = [isinstance(item, str) and not chat for item in prompts]
        watcher = Watcher(tokenizer, rows, continues, endings, show, bar)
        stack.enter_context(find_outer(model).register_forward_hook(watcher.after_a_pass))
        for start, end in itertools.pairwise([0, *_fresh_starts(model, rows, count), count]):
            if watcher.is_running_at(start):
                ids = _decode(
                    model,
                    ids,
                    pad(mask, (0, start), value=1),
                    start,
                    end,
                    watcher,
                    compile,
                    options,
                )
        results = watcher.results(count)
        if show is not None:
            show(results[0].text)
    return results if batched else results[0]


def _decode(
    model: PreTrainedModel,
    ids: Tensor,
    mask: Tensor,
    start: int,
    end: int,
    watcher: Watcher,
    compile: bool,
    options: dict[str, Any],
) -> Tensor:
    """`ids`, which already ends in `start` new tokens, continued up to `end` of them from an empty cache."""
    settings = vars(model.generation_config) | options
    given = options | {"num_beams": 1, "num_return_sequences": 1, "return_dict_in_generate": False}
    given["logits_processor"] = LogitsProcessorList([*options["logits_processor"], watcher.scores])
    given["stopping_criteria"] = StoppingCriteriaList([watcher])
    if start:
        given |= {
            "min_new_tokens": max((settings["min_new_tokens"] or 0) - start, 0),
            "begin_suppress_tokens": None,
        }
    outer, uses_cache = find_outer(model), settings.get("use_cache") is not False
    with ExitStack() as stack:
        if _needs_linear_attention(model, mask):
            reading = stack.enter_context(on_kit_attention(model))
            if uses_cache:  # after the prompt, each mask is one row
                stack.enter_context(outer.register_forward_hook(lambda *_: reading.close()))
        stack.enter_context(temporarily(own_cache_slots(model) if uses_cache else []))
        if _takes_our_cache(model, settings):
            given[cache_keyword(outer)] = cache = new_cache(outer.config, keep_windows=not compile)
            if compile:
                stack.enter_context(temporarily(compiled_steps(model, cache, watcher.discount)))
            else:
                bound_for_sinks(model, cache, mask)
        elif compile:
            raise KitError(
                "compile=True needs the kit's own cache, so it cannot be combined with tuned prompts, speculative "
                "decoding or cache options."
            )
        try:
            return model.generate(
                input_ids=ids, attention_mask=mask, max_new_tokens=end - start, **given
            )
        except ValueError as error:
            raise KitError(
                f"transformers cannot generate with this model and these options: {error}"
            ) from error


def _most_new_tokens(
    model: nn.Module, width: int, max_new_tokens: int | None, max_length: int | None
) -> int:
    count = (
        NEW_TOKENS if max_new_tokens is None else check_integer("max_new_tokens", max_new_tokens)
    )
    if max_length is not None:
        room = (
            check_integer("max_length, which includes the prompt,", max_length, low=width + 1)
            - width
        )
        count = room if max_new_tokens is None else min(count, room)
    check_length(model, width)
    supported = max(
        supported_length(find_decoder(model).config), getattr(active_remapping(model), "reach", 0)
    )
    if (limit := position_limit(model)) and width + count > limit + 1:
        count = limit + 1 - width
        message = f"This model has learned positions for {limit:,} tokens, so it can add only {count:,} to this prompt."
        warn_user(message)
    elif width + count > supported:
        message = (
            f"{width:,} prompt tokens and up to {count:,} new ones run past the {supported:,} that this model was "
            "trained or scaled for, where its output degrades. kit.remap_positions can extend that length."
        )
        warn_user(message)
    return count


def _fresh_starts(model: nn.Module, rows: list[list[int]], count: int) -> list[int]:
    """After how many new tokens a row passes the trained length under longrope, which outdates its cached keys."""
    trained, _ = lengths_of(find_decoder(model).config)
    if trained is None or "longrope" not in rope_kinds(model):
        return []
    return sorted({trained + 1 - len(row) for row in rows if 0 < trained + 1 - len(row) < count})


def _needs_linear_attention(model: nn.Module, mask: Tensor) -> bool:
    """Whether transformers would build a large [T, T] tensor, and the kit's attention can run in its place."""
    config = find_decoder(model).config
    implementation = config._attn_implementation
    if mask.shape[1] <= SMALL_MASK or implementation not in ("eager", "sdpa"):
        return False
    square = (
        implementation == "eager" or not mask.all() or any(DynamicCache(config=config).is_sliding)
    )
    if square:
        return inspect_attention(model).refusal is None
    return needs_kit_attention(model, mask.device, hidden_dtype(model))


def _takes_our_cache(model: nn.Module, settings: Mapping[str, object]) -> bool:
    brings_its_own = getattr(
        getattr(model, "active_peft_config", None), "is_prompt_learning", False
    )
    unusual = any(
        map(settings.get, ("cache_implementation", "prompt_lookup_num_tokens", "guidance_scale"))
    )
    usual = (
        find_outer(model)._supports_default_dynamic_cache()
        and settings.get("use_cache") is not False
    )
    return usual and not (brings_its_own or unusual)


def _seed(stack: ExitStack, seed: int | None, device: torch.device) -> None:
    """Seed torch's generator until `stack` closes."""
    if seed is not None:
        stack.enter_context(keeping_random_state(device))
        set_seed = (
            torch.default_generator.manual_seed if device.type == "cpu" else torch.manual_seed
        )
        set_seed(check_integer("seed", seed, low=0, high=2**63))
