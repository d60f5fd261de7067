"""Opening a checkpoint's tokenizer, and repairing what tokenizers commonly get wrong."""

from functools import partial
from typing import Any

from transformers import AutoTokenizer, PreTrainedTokenizerBase

from kit.checkpoint import Checkpoint, read_json
from kit.config.open_config import OpenedConfig
from kit.errors import KitError
from kit.loading.chatglm_tokenizer import glm_tokenizer
from kit.loading.convert import is_chatglm
from kit.rope.from_config import lengths_of, supported_length

VOCABULARIES = (
    "tokenizer.json",
    "tokenizer.model",
    "vocab.json",
    "vocab.txt",
    "tekken.json",
    "spiece.model",
    "sentencepiece.bpe.model",
)
SETTINGS = ("tokenizer_config.json", "special_tokens_map.json", "added_tokens.json", "chat_template.jinja")


def open_tokenizer(checkpoint: Checkpoint, opened: OpenedConfig | None, repairs: list[str]) -> Any:
    """`opened` is the config of the model beside it, if there is one."""
    # Given no vocabulary, transformers returns an empty tokenizer without a warning.
    if not (vocabulary := checkpoint.find_any(VOCABULARIES)):
        advice = checkpoint.other_kind() or "Use kit.load_model, and kit.load_tokenizer on another source."
        raise KitError(f"{checkpoint.name!r} has no tokenizer.json, tokenizer.model or other vocabulary. {advice}")
    if opened and is_chatglm(opened.translation) and (path := checkpoint.find("tokenizer.model")):
        return glm_tokenizer(path, opened.translation.layout.split()[0], checkpoint)
    # They are fetched here because transformers would take a Hub outage for their absence.
    settings, *_ = [checkpoint.find(name, absent_if_offline=True) for name in SETTINGS]
    if vocabulary.name != "tokenizer.json" and ("auto_map" in read_json(settings) if settings else opened is None):
        raise KitError(
            f"The tokenizer in {checkpoint.name!r} may need its own code, which is never run. If it is ChatGLM's, "
            'pass family="chatglm2", "chatglm3" or "glm-4".'
        )
    config = opened.config if opened and not opened.translation.unsupported else None
    try:
        tokenizer = AutoTokenizer.from_pretrained(
            checkpoint.name, config=config, trust_remote_code=False, **checkpoint.hub_options
        )
    except Exception as error:
        raise KitError(f"Could not load the tokenizer in {checkpoint.name!r}: {error}") from error
    vocab_size = getattr(opened.config.get_text_config(), "vocab_size", None) if opened else None
    repairs += repair_tokenizer(tokenizer, vocab_size=vocab_size)
    return tokenizer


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


def repair_tokenizer_length(tokenizer: Any, config: Any) -> list[str]:
    """A tokenizer that was saved before its model was scaled would go on truncating at the trained length."""
    (trained, _), before, reach = lengths_of(config), tokenizer.model_max_length, supported_length(config)
    if trained is None or not before <= trained < reach:
        return []
    tokenizer.model_max_length = reach
    return [f"the tokenizer's model_max_length was {before:,}: set to the scaled length, {reach:,}"]
