"""Repairs of what configs and loaded models commonly get wrong. Each returns lines for the report.

Those of tokenizers are in `tokenizer.py`.
"""

from collections.abc import Mapping

from transformers import (
    GenerationConfig,
    PreTrainedConfig,
    PreTrainedModel,
    PreTrainedTokenizerBase,
)

from kit.model.parts import head_and_embedding

DECODING_MODES = ("do_sample", "num_beams", "return_dict_in_generate")


def repair_config(config: PreTrainedConfig) -> list[str]:
    """Repair a model's text config in place."""
    repairs = []
    pad = getattr(config, "pad_token_id", None)
    if pad is not None and pad not in range(config.vocab_size):
        config.pad_token_id = None
        repairs.append(f"pad_token_id was {pad}, outside the vocabulary: removed")
    if getattr(config, "use_cache", None) is False:
        config.use_cache = True
        repairs.append("use_cache was off: switched on")
    shards = getattr(config, "pretraining_tp", None) or 1
    if shards > 1:
        config.pretraining_tp = 1
        repairs.append(f"pretraining_tp was {shards}: set to 1")
    return repairs


def fill_generation_config(
    config: GenerationConfig, saved: Mapping[str, object], vocab_size: int
) -> list[str]:
    """Give `config` all of `saved` that transformers would agree to save again.

    The decoding mode is set first, so a contradiction costs the option: greedy stays greedy.
    """
    repairs = []
    for key in sorted(saved, key=lambda key: key not in DECODING_MODES):
        value = saved[key]
        if value is None or key.startswith("_") or key == "transformers_version":
            continue
        if (key, value) == ("use_cache", False):
            value = True
            repairs.append("generation config: use_cache was off: switched on")
        setattr(config, key, value)
        is_unknown_pad = key == "pad_token_id" and value not in range(vocab_size)
        if is_unknown_pad or not _can_be_saved(config):
            setattr(config, key, None)
            repairs.append(
                f"generation config: {key}={value!r} is invalid or has no effect: removed"
            )
    return repairs


def _can_be_saved(config: GenerationConfig) -> bool:
    try:
        config.validate(strict=True)
    except (ValueError, TypeError):
        return False
    return True


def fill_in_token_ids(model: PreTrainedModel, tokenizer: PreTrainedTokenizerBase) -> list[str]:
    """Where the model names no pad token or no end token, give it the tokenizer's."""
    generation = model.generation_config
    for config in (model.config.get_text_config(), generation):
        if getattr(config, "pad_token_id", None) is None:
            config.pad_token_id = tokenizer.pad_token_id
    if generation.eos_token_id is not None or tokenizer.eos_token_id is None:
        return []
    generation.eos_token_id = tokenizer.eos_token_id
    end = tokenizer.eos_token
    return [f"the checkpoint names no end token: generation stops at the tokenizer's, {end}"]


def untie_if_the_head_differs(model: PreTrainedModel) -> list[str]:
    """transformers keeps both weights then, but its config would tie them at the next chance."""
    head, embedding = (getattr(module, "weight", None) for module in head_and_embedding(model))
    if head is None or embedding is None or head is embedding or head.is_meta or embedding.is_meta:
        return []
    if model.all_tied_weights_keys or not model.get_expanded_tied_weights_keys(all_submodels=True):
        return []
    for config in (model.config, model.config.get_text_config()):
        config.tie_word_embeddings = False
    return [
        "tie_word_embeddings was on, but the saved head differs from the embedding: switched off"
    ]


def avoid_sdpa_where_it_differs(model: PreTrainedModel) -> list[str]:
    """Switch to transformers' eager attention, the reference, if SDPA computes something else."""
    config = model.config.get_text_config()
    if config._attn_implementation != "sdpa":
        return []
    reasons = []
    if getattr(config, "attn_logit_softcapping", None):
        reasons.append("has no soft cap")
    if "recurrent" in getattr(config, "block_types", ()):
        reasons.append("gives other results where padding reaches recurrent layers")
    if reasons:
        model.set_attn_implementation("eager")
    return [f"attention is eager, because SDPA {reason}" for reason in reasons]
