"""Opening a checkpoint's tokenizer, and repairing what tokenizers commonly get wrong."""

from functools import partial
from pathlib import Path

from transformers import AutoTokenizer, PreTrainedConfig, PreTrainedTokenizerBase
from transformers.tokenization_utils_base import VERY_LARGE_INTEGER

from kit.checkpoint import Checkpoint, read_json
from kit.config.open_config import OpenedConfig
from kit.errors import KitError
from kit.loading.convert import is_chatglm
from kit.loading.glm_tokenizer import glm_tokenizer
from kit.rope.remapping import Remapping
from kit.training.saved_patches import extended_length

VOCABULARIES = (
    "tokenizer.json",
    "tokenizer.model",
    "vocab.json",
    "vocab.txt",
    "tekken.json",
    "spiece.model",
    "sentencepiece.bpe.model",
)
SETTINGS = (
    "tokenizer_config.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "chat_template.jinja",
)


def open_tokenizer(
    checkpoint: Checkpoint, opened: OpenedConfig | None, repairs: list[str]
) -> PreTrainedTokenizerBase:
    """`opened` is the config of the model beside it, if there is one. This adds to `repairs`."""
    vocabulary = _find_vocabulary(checkpoint)
    if opened is not None and is_chatglm(opened.translation):
        path = checkpoint.find("tokenizer.model")
        if path is not None:
            return glm_tokenizer(path, opened.translation.layout.split()[0], checkpoint)

    # They are all fetched here, because transformers would take a Hub outage for their absence.
    found = {name: checkpoint.find(name, absent_if_offline=True) for name in SETTINGS}
    if vocabulary.name != "tokenizer.json":
        _check_needs_no_code(checkpoint, found["tokenizer_config.json"], opened)

    config = None
    if opened is not None and not opened.translation.unsupported:
        config = opened.config
    try:
        tokenizer = AutoTokenizer.from_pretrained(
            checkpoint.name, config=config, trust_remote_code=False, **checkpoint.hub_options
        )
    except Exception as error:
        raise KitError(f"Could not load the tokenizer in {checkpoint.name!r}: {error}") from error
    vocab_size = getattr(opened.config.get_text_config(), "vocab_size", None) if opened else None
    repairs += repair_tokenizer(tokenizer, vocab_size=vocab_size)
    return tokenizer


def _find_vocabulary(checkpoint: Checkpoint) -> Path:
    """Given none, transformers returns an empty tokenizer without a warning."""
    vocabulary = checkpoint.find_any(VOCABULARIES)
    if vocabulary is not None:
        return vocabulary
    usual_advice = "Use kit.load_model, and kit.load_tokenizer on another source."
    raise KitError(
        f"{checkpoint.name!r} has no tokenizer.json, tokenizer.model or other vocabulary. "
        f"{checkpoint.other_kind() or usual_advice}"
    )


def _check_needs_no_code(
    checkpoint: Checkpoint, settings: Path | None, opened: OpenedConfig | None
) -> None:
    """A bare vocabulary needs a class of transformers, named by its settings or by a model."""
    is_known = opened is not None if settings is None else "auto_map" not in read_json(settings)
    if not is_known:
        raise KitError(
            f"The tokenizer in {checkpoint.name!r} may need its own code, which is never run. "
            'If it is ChatGLM\'s, pass family="chatglm2", "chatglm3" or "glm-4".'
        )


def repair_tokenizer(
    tokenizer: PreTrainedTokenizerBase, *, vocab_size: int | None = None
) -> list[str]:
    """Repair a tokenizer in place so that it can pad on either side, and list the repairs. `load`
    does this itself.

    The pad token is one that the model already has, since a new one would need a new row in the
    embedding.

    Args:
        tokenizer: A transformers tokenizer.
        vocab_size: The number of rows in the model's embedding, so that a pad token beyond them
            is replaced. The default is the tokenizer's own length.

    Returns:
        A sentence for each repair.

    Example:
        >>> tokenizer.pad_token = None
        >>> repairs = kit.repair_tokenizer(tokenizer, vocab_size=model.config.vocab_size)
        >>> tokenizer.pad_token == tokenizer.eos_token
        True
    """
    if not isinstance(tokenizer, PreTrainedTokenizerBase):
        raise KitError(f"Expected a transformers tokenizer; got a {type(tokenizer).__name__}.")
    known_ids = range(vocab_size or len(tokenizer))
    return _repair_padding_method(tokenizer) + _repair_pad_token(tokenizer, known_ids)


def _repair_padding_method(tokenizer: PreTrainedTokenizerBase) -> list[str]:
    is_stock = type(tokenizer)._pad.__module__.startswith("transformers.")
    is_repaired = "_pad" in vars(tokenizer)
    if is_stock or is_repaired:
        return []
    tokenizer._pad = partial(PreTrainedTokenizerBase._pad, tokenizer)
    return ["the tokenizer had its own _pad: it uses transformers', which makes no position_ids"]


def _repair_pad_token(tokenizer: PreTrainedTokenizerBase, known_ids: range) -> list[str]:
    candidates = (tokenizer.eos_token_id, tokenizer.unk_token_id, tokenizer.bos_token_id)
    spares = [index for index in candidates if index in known_ids]
    if tokenizer.pad_token_id in known_ids or not spares:
        return []
    fault = "no pad token" if tokenizer.pad_token is None else "a pad token that the model lacks"
    tokenizer.pad_token = tokenizer.convert_ids_to_tokens(spares[0])
    return [f"the tokenizer had {fault}: it pads with {tokenizer.pad_token}"]


def repair_tokenizer_length(
    tokenizer: PreTrainedTokenizerBase, config: PreTrainedConfig, remapping: Remapping | None
) -> list[str]:
    """A tokenizer from before its model was scaled or remapped would cut at the old length."""
    before = tokenizer.model_max_length
    reach = min(extended_length(config, remapping), VERY_LARGE_INTEGER)
    if before >= reach:
        return []
    tokenizer.model_max_length = reach
    change = "removed" if reach == VERY_LARGE_INTEGER else f"set to the extended length, {reach:,}"
    return [f"the tokenizer's model_max_length was {before:,}: {change}"]
