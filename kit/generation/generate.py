"""`generate`: text in, text out, over transformers' own decoding loop."""

import itertools
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager
from typing import Any, overload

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
    Conversation,
    Options,
    Prompt,
    TemplateOptions,
    checked_options,
    encode,
    given_ids,
    is_batch,
    is_list_of_prompts,
    is_token_ids,
    left_padded,
    padding_token,
    take_endings,
)
from kit.generation.cache import bound_for_sinks, new_cache, own_cache_slots
from kit.generation.compiled import compiled_steps
from kit.generation.quick_steps import quick_steps
from kit.generation.result import Generation
from kit.generation.watcher import Row, Watcher
from kit.internals import is_library_code
from kit.model.changes import all_or_nothing, evaluating, temporarily
from kit.model.layers import inspect_attention, needs_kit_attention
from kit.model.parts import cache_keyword, find_decoder, find_outer, hidden_dtype
from kit.model.rope import exact_rope_attributes, rope_kinds
from kit.model.run_once import on_kit_attention
from kit.model.tokens import check_columns_do_not_matter, check_length, position_limit
from kit.patches.remap_positions import remapped_reach
from kit.rope.from_config import lengths_of, supported_length

NEW_TOKENS = 64
SMALL_MASK = 512  # for a prompt up to this long, transformers' own square mask costs little
NEED_ANOTHER_CACHE = ("cache_implementation", "prompt_lookup_num_tokens", "guidance_scale")
# transformers samples from torch's one generator, so threads take turns.
_SAMPLING = threading.RLock()


@overload
def generate(
    model: nn.Module,
    tokenizer: PreTrainedTokenizerBase,
    prompt: str | Conversation | Sequence[int],
    **options: Any,
) -> Generation: ...


@overload
def generate(
    model: nn.Module,
    tokenizer: PreTrainedTokenizerBase,
    prompt: list[str] | list[Conversation] | list[list[int]] | list[Tensor],
    **options: Any,
) -> list[Generation]: ...


@overload
def generate(
    model: nn.Module,
    tokenizer: PreTrainedTokenizerBase,
    prompt: Prompt | Sequence[Prompt],
    **options: Any,
) -> Generation | list[Generation]: ...


@all_or_nothing
def generate(
    model: nn.Module,
    tokenizer: PreTrainedTokenizerBase,
    prompt: Prompt | Sequence[Prompt],
    *,
    max_new_tokens: int | None = None,
    do_sample: bool = False,
    chat: bool = False,
    seed: int | None = None,
    stop: str | Sequence[str] | None = None,
    stream: bool | Callable[[str], None] = False,
    compile: bool = False,
    template: TemplateOptions | None = None,
    **options: Any,
) -> Generation | list[Generation]:
    """Continue `prompt`: a string, a list of chat messages or token ids. Several prompts give a
    list of `Generation`.

    A text ends at any of `stop`, and at the end tokens and stop strings of the tokenizer and the
    generation config.

    Args:
        model: A causal language model.
        tokenizer: The model's tokenizer.
        prompt: A string, a list of messages with a "role" and a "content", or token ids [T] or
            [1, T]. A list of these, or token ids [B, T], runs as one batch. A tokenizer's output
            counts as its ids, less any padding.
        max_new_tokens: The most tokens to add. The default is 64, or as many as `max_length`
            leaves room for.
        do_sample: Sample each token, in place of taking the likeliest.
        chat: Send a string as a user's message, through the tokenizer's chat template.
        seed: Fixes the sample, and leaves torch's generator as it was.
        stop: One or more strings that end the text.
        stream: True shows the text as it grows. A function is called with the text so far.
        compile: Compile the decode step, once for each model. On a CPU that needs a C++ compiler.
        template: Options for the chat template, such as {"enable_thinking": False}.
        **options: Those of transformers' `generate`, such as `temperature` and `top_p`.

    Example:
        >>> out = kit.generate(model, tokenizer, "Name a colour.", chat=True, max_new_tokens=8)
        >>> out.text, out.finish
        >>> outs = kit.generate(model, tokenizer, ["One, two,", "A, B,"], max_new_tokens=4)
        >>> len(outs)
        2
        >>> kit.generate(model, tokenizer, ids, max_new_tokens=4).token_ids
    """
    check_tokenizer(tokenizer)
    settings = checked_options(model, do_sample, options)
    endings = take_endings(model, tokenizer, stop, settings)
    rows = _new_rows(model, tokenizer, prompt, chat, template)
    if stream and len(rows) > 1:
        raise KitError("stream can show only one text. Pass one prompt, or leave stream off.")

    prompts = [row.prompt for row in rows]
    width = max(map(len, prompts))
    count = _asked_tokens(width, max_new_tokens, settings.pop("max_length", None))
    count = _within_the_models_length(model, width, count)
    filler = padding_token(model, tokenizer, settings)
    ids, mask = left_padded(model, prompts, filler)
    finished = {"input_ids": pad(ids, (0, count)), "attention_mask": pad(mask, (0, count), value=1)}
    check_columns_do_not_matter(model, finished)
    settings |= {
        "do_sample": do_sample,
        "eos_token_id": endings.eos or None,
        "stop_strings": None,
        "pad_token_id": filler,
    }
    # A user's function may change the model between two steps.
    processors = [one for one in settings["logits_processor"] if not is_library_code(one)]
    calls_back = callable(stream) or processors or endings.criteria
    quick = ids.is_cpu and not compile and not calls_back

    with ExitStack() as stack:
        stack.enter_context(evaluating(model))
        stack.enter_context(temporarily(exact_rope_attributes(model)))
        if do_sample or seed is not None:
            stack.enter_context(_sampling(seed, ids.device))
        bar = stack.enter_context(progress(total=count, unit="token", hidden=bool(stream)))
        show = stack.enter_context(_streaming(stream))
        watcher = Watcher(tokenizer, rows, endings, show, bar)
        stack.enter_context(find_outer(model).register_forward_hook(watcher.note_pass))

        for start, end in itertools.pairwise([0, *_fresh_starts(model, prompts, count), count]):
            if watcher.is_running_at(start):
                steps = range(start, end)
                ids = _decode(model, ids, mask, steps, watcher, settings, compile, quick)
        results = watcher.results(count)
        if show is not None:
            show(results[0].text)
    return results if is_batch(prompt) else results[0]


def _new_rows(
    model: nn.Module,
    tokenizer: PreTrainedTokenizerBase,
    given: object,
    chat: bool,
    template: TemplateOptions | None,
) -> list[Row]:
    """A row for each of the prompts in `given`, which are checked here."""
    prompts = given if is_list_of_prompts(given) else [given]
    if not prompts:
        raise KitError("The list of prompts is empty.")
    rows = []
    for prompt in prompts:
        if is_token_ids(prompt):
            for ids in given_ids(model, prompt, chat, template):
                rows.append(Row(ids, continues_text=True))
        else:
            ids = encode(tokenizer, prompt, chat, template)
            rows.append(Row(ids, continues_text=isinstance(prompt, str) and not chat))
    return rows


def _asked_tokens(width: int, max_new_tokens: int | None, max_length: int | None) -> int:
    """The most new tokens that the arguments allow after a prompt of `width` tokens."""
    limits = []
    if max_new_tokens is not None:
        limits.append(check_integer("max_new_tokens", max_new_tokens))
    if max_length is not None:
        total = check_integer("max_length, which includes the prompt,", max_length, low=width + 1)
        limits.append(total - width)
    return min(limits, default=NEW_TOKENS)


def _within_the_models_length(model: nn.Module, width: int, count: int) -> int:
    """`count`, cut where learned positions end. Running past any other length is only a warning."""
    check_length(model, width)
    limit = position_limit(model)
    if limit and width + count > limit + 1:
        room = limit + 1 - width  # the last new token is never read
        warn_user(
            f"This model has learned positions for {limit:,} tokens, so it can add only {room:,} "
            "to this prompt."
        )
        return room

    supported = max(supported_length(find_decoder(model).config), remapped_reach(model))
    if width + count > supported:
        warn_user(
            f"{width:,} prompt tokens and up to {count:,} new ones run past the {supported:,} that "
            "this model was trained or scaled for, where its output degrades. kit.remap_positions "
            "can extend that length."
        )
    return count


@contextmanager
def _sampling(seed: int | None, device: torch.device) -> Iterator[None]:
    """Inside the block, this thread has torch's generator to itself, seeded if there is a seed."""
    with _SAMPLING, ExitStack() as stack:
        if seed is not None:
            seed = check_integer("seed", seed, low=0, high=2**63)
            stack.enter_context(keeping_random_state(device))
            if device.type == "cpu":
                torch.default_generator.manual_seed(seed)
            else:
                torch.manual_seed(seed)
        yield


@contextmanager
def _streaming(stream: bool | Callable[[str], None]) -> Iterator[Callable[[str], None] | None]:
    """The function that is given the text so far, if any."""
    if stream is True:
        with closing(LiveText()) as text:
            yield text.show
    else:
        yield stream or None


def _fresh_starts(model: nn.Module, prompts: list[list[int]], count: int) -> list[int]:
    """The steps at which a row passes the trained length under longrope, outdating its keys."""
    trained, _ = lengths_of(find_decoder(model).config)
    if trained is None or "longrope" not in rope_kinds(model):
        return []
    crossings = {trained + 1 - len(prompt) for prompt in prompts}
    return sorted(step for step in crossings if 0 < step < count)


def _decode(
    model: PreTrainedModel,
    ids: Tensor,
    prompt_mask: Tensor,
    steps: range,
    watcher: Watcher,
    options: Options,
    compile: bool,
    quick: bool,
) -> Tensor:
    """`ids`, which has the tokens of all earlier steps, continued from an empty cache."""
    mask = pad(prompt_mask, (0, steps.start), value=1)
    in_effect = vars(model.generation_config) | options
    given = options | {
        "max_new_tokens": len(steps),
        "num_beams": 1,
        "num_return_sequences": 1,
        "return_dict_in_generate": False,
        "logits_processor": LogitsProcessorList(
            [*options["logits_processor"], watcher.note_scores]
        ),
        "stopping_criteria": StoppingCriteriaList([watcher]),
    }
    if steps.start:
        # To transformers this is a new text, so it would count these from here.
        given["min_new_tokens"] = max((in_effect["min_new_tokens"] or 0) - steps.start, 0)
        given["begin_suppress_tokens"] = None

    outer = find_outer(model)
    if getattr(outer.config, "output_router_logits", False):
        # That is for training, and transformers 5.17 fails to compute its loss in a cached step.
        given["output_router_logits"] = False
    uses_cache = in_effect.get("use_cache") is not False
    with ExitStack() as stack:
        if _needs_linear_attention(model, mask):
            reading = stack.enter_context(on_kit_attention(model))
            if uses_cache:  # after the prompt, each mask is one row
                stack.enter_context(outer.register_forward_hook(lambda *_: reading.close()))
        if uses_cache:
            stack.enter_context(temporarily(own_cache_slots(model)))
        if uses_cache and _takes_our_cache(model, in_effect):
            cache = new_cache(outer.config, keep_windows=not compile)
            given[cache_keyword(outer)] = cache
            if compile:
                stack.enter_context(temporarily(compiled_steps(model, cache, watcher.discount)))
            else:
                bound_for_sinks(model, cache, mask)
        elif compile:
            raise KitError(
                "compile=True needs the kit's own cache, so it cannot be combined with tuned "
                "prompts, speculative decoding or cache options."
            )
        if quick and len(steps) > 1:
            stack.enter_context(quick_steps(model, len(ids)))
        try:
            return model.generate(input_ids=ids, attention_mask=mask, **given)
        except ValueError as error:
            raise KitError(
                f"transformers cannot generate with this model and these options: {error}"
            ) from error


def _needs_linear_attention(model: nn.Module, mask: Tensor) -> bool:
    """Whether transformers would build a large [T, T] tensor, and the kit's attention need not."""
    config = find_decoder(model).config
    implementation = config._attn_implementation
    if mask.shape[1] <= SMALL_MASK or implementation not in ("eager", "sdpa"):
        return False
    is_padded = not mask.all()
    if implementation == "eager" or is_padded or any(DynamicCache(config=config).is_sliding):
        return inspect_attention(model).refusal is None
    return needs_kit_attention(model, mask.device, hidden_dtype(model))


def _takes_our_cache(model: nn.Module, options: Options) -> bool:
    adapter = getattr(model, "active_peft_config", None)
    if adapter is not None and adapter.is_prompt_learning:  # peft brings a cache of its own
        return False
    if any(options.get(name) for name in NEED_ANOTHER_CACHE):
        return False
    return find_outer(model)._supports_default_dynamic_cache()
