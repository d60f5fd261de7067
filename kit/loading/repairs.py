"""Repairs for what checkpoints commonly get wrong. Each adds a line to `repairs` that says what it did."""

from collections.abc import Mapping
from functools import partial
from typing import Any

from transformers import GenerationConfig, PreTrainedTokenizerBase

from kit.config.from_transformers import lengths_of, supported_length
from kit.errors import KitError


def repair_config(config: Any, repairs: list[str]) -> None:
    """Repair a model's text config in place."""
    if (pad := getattr(config, "pad_token_id", None)) is not None and pad not in range(config.vocab_size):
        config.pad_token_id = None
        repairs.append(f"pad_token_id was {pad}, outside the vocabulary: removed")
    if getattr(config, "use_cache", None) is False:
        config.use_cache = True
        repairs.append("use_cache was off: switched on")
    if (shards := getattr(config, "pretraining_tp", None) or 1) > 1:
        config.pretraining_tp = 1
        repairs.append(f"pretraining_tp was {shards}: set to 1")


def repair_tokenizer_length(tokenizer: Any, config: Any) -> list[str]:
    """A tokenizer that was saved before its model was scaled would go on truncating at the trained length."""
    (trained, _), before, reach = lengths_of(config), tokenizer.model_max_length, supported_length(config)
    if trained is None or not before <= trained < reach:
        return []
    tokenizer.model_max_length = reach
    return [f"the tokenizer's model_max_length was {before:,}: set to the scaled length, {reach:,}"]


def repair_generation_config(saved: Mapping[str, Any], vocab_size: int, repairs: list[str]) -> Any:
    """A generation config with all of `saved` that transformers would agree to save again.

    The decoding mode is set first, so a contradiction costs the option: greedy decoding stays greedy.
    """
    config = GenerationConfig()
    modes = ("do_sample", "num_beams", "return_dict_in_generate")
    for key, value in sorted(saved.items(), key=lambda item: item[0] not in modes):
        if value is None or key.startswith("_") or key == "transformers_version":
            continue
        if (key, value) == ("use_cache", False):
            value = True
            repairs.append("generation config: use_cache was off: switched on")
        setattr(config, key, value)
        if not _can_be_saved(config) or (key == "pad_token_id" and value not in range(vocab_size)):
            setattr(config, key, None)
            repairs.append(f"generation config: {key}={value!r} is invalid or has no effect: removed")
    return config


def _can_be_saved(generation_config: Any) -> bool:
    try:
        generation_config.validate(strict=True)
    except (ValueError, TypeError):
        return False
    return True


def repair_tokenizer(tokenizer: Any, *, vocab_size: int | None = None) -> list[str]:
    """Repair a tokenizer in place so that it can pad on either side, and list the repairs. `load` does this itself.

    A pad token is one that the model already has, since a new one would need a new embedding row.
    """
    if not isinstance(tokenizer, PreTrainedTokenizerBase):
        raise KitError(f"Expected a transformers tokenizer; got a {type(tokenizer).__name__}.")
    repairs, known = [], range(vocab_size or len(tokenizer))
    if not type(tokenizer)._pad.__module__.startswith("transformers.") and "_pad" not in vars(tokenizer):
        tokenizer._pad = partial(PreTrainedTokenizerBase._pad, tokenizer)
        repairs.append("the tokenizer had its own _pad: it uses transformers', which makes no position_ids")
    spares = [i for i in (tokenizer.eos_token_id, tokenizer.unk_token_id, tokenizer.bos_token_id) if i in known]
    if tokenizer.pad_token_id not in known and spares:
        problem = "no pad token" if tokenizer.pad_token is None else "a pad token that the model lacks"
        tokenizer.pad_token = tokenizer.convert_ids_to_tokens(spares[0])
        repairs.append(f"the tokenizer had {problem}: it pads with {tokenizer.pad_token}")
    return repairs
