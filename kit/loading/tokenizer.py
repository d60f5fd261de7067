"""Opening a checkpoint's tokenizer."""

from typing import Any

from transformers import AutoTokenizer

from kit.checkpoint import Checkpoint, read_json
from kit.config.open_config import OpenedConfig
from kit.errors import KitError
from kit.loading.chatglm_tokenizer import glm_tokenizer
from kit.loading.convert_weights import is_chatglm
from kit.loading.repairs import repair_tokenizer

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
