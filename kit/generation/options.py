"""Checking the options of `generate`, and gathering from them and from the model what ends a text."""

import traceback
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from transformers import GenerationConfig

from kit.errors import KitError, as_list, check_integer, check_number

SAMPLING = ("temperature", "top_k", "top_p", "top_h", "min_p", "typical_p", "epsilon_cutoff", "eta_cutoff")
# The most that each may be. transformers refuses a whole number for some of these.
POSITIVE = {"temperature": 1e6, "top_p": 1, "repetition_penalty": 1e6, "encoder_repetition_penalty": 1e6}
FUNCTIONS = ("logits_processor", "stopping_criteria")


@dataclass(frozen=True)
class Endings:
    """What ends a text before its length does."""

    eos: list[int]
    strings: list[str]
    criteria: list[Callable[..., Any]]


def checked_options(model: Any, do_sample: bool, options: Mapping[str, Any]) -> dict[str, Any]:
    if not hasattr(model, "generate"):
        raise KitError(f"A {type(model).__name__} cannot generate. Pass a causal language model.")
    checked, known = dict(options), vars(GenerationConfig()).keys() | vars(model.generation_config).keys()
    for name, value in options.items():
        if name not in known and name not in FUNCTIONS:
            raise KitError(f"generate has no option {name!r}.")
        if value is None:
            continue
        if name in ("num_beams", "num_return_sequences") and value != 1:
            raise KitError(f"generate gives one text for each prompt. For {name}, call model.generate.")
        if name in SAMPLING and not do_sample:
            raise KitError(f"{name} has no effect on greedy decoding. Pass do_sample=True with it.")
        if name in POSITIVE:
            checked[name] = check_number(name, value, above=0, high=POSITIVE[name])
    for name in FUNCTIONS:
        checked[name] = [] if options.get(name) is None else as_list(options[name])
        if not all(map(callable, checked[name])):
            raise KitError(f"{name} must be a list of functions; got {options[name]!r:.200}.")
    return checked


def take_endings(model: Any, tokenizer: Any, stop: Any, options: dict[str, Any]) -> Endings:
    """Remove the endings from `options`. One that is given there replaces the model's and the tokenizer's."""

    def listed(*values: Any) -> list[Any]:
        return [item for value in values if value is not None for item in as_list(value)]

    own = model.generation_config
    strings = listed(stop, options.pop("stop_strings", own.stop_strings))
    if not all(isinstance(string, str) and string for string in strings):
        raise KitError(f"stop must be a string, or a list of strings, and not empty; got {strings!r:.200}.")
    # A chat fine-tune's end token is often the tokenizer's alone. A generation config with none asks never to stop.
    usual = None if own.eos_token_id is None else listed(own.eos_token_id, tokenizer.eos_token_id)
    ids = listed(options.pop("eos_token_id", usual))
    if any(isinstance(token, str) for token in ids):
        raise KitError(f"eos_token_id takes token ids; got {ids!r:.200}. To end at a text, pass it as stop=.")
    eos = {check_integer("eos_token_id", token, low=-1) for token in listed(*ids)} - {-1}  # -1 stands for none
    return Endings(sorted(eos), strings, options.pop("stopping_criteria"))


def raised_by_the_loop(error: Exception) -> bool:
    """Whether transformers' generation code raised `error`, as opposed to the model or a user's function."""
    modules = [frame.f_globals.get("__name__", "") for frame, _ in traceback.walk_tb(error.__traceback__)]
    return [name for name in modules if not name.startswith("torch")][-1].startswith("transformers.generation")
