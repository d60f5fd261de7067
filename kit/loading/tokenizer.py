"""Opening a checkpoint's tokenizer."""

from typing import Any

from transformers import AutoTokenizer

from kit.checkpoint import Checkpoint, read_json
from kit.config.spec import ModelSpec
from kit.errors import KitError
from kit.loading.chatglm_tokenizer import glm_tokenizer
from kit.loading.convert_weights import is_chatglm
from kit.loading.repairs import repair_tokenizer


def open_tokenizer(checkpoint: Checkpoint, spec: ModelSpec | None, repairs: list[str]) -> Any:
    # Given no vocabulary, transformers returns an empty tokenizer without a word.
    if not checkpoint.find_any(("tokenizer.json", "tokenizer.model", "vocab.json")):
        raise KitError(
            f"{checkpoint.name!r} has no tokenizer.json, tokenizer.model or vocab.json. "
            "Use kit.load_model, and kit.load_tokenizer on another source."
        )
    if spec and is_chatglm(spec) and (path := checkpoint.find("tokenizer.model")):
        return glm_tokenizer(path, spec._layout.split()[0])
    if not checkpoint.find("tokenizer.json") and _needs_own_code(checkpoint, spec):
        raise KitError(
            f"The tokenizer in {checkpoint.name!r} may need its own code, which is never run. If it is ChatGLM's, "
            'pass family="chatglm2", "chatglm3" or "glm-4".'
        )
    config = spec.to_transformers() if spec and not spec.unsupported else None
    try:
        tokenizer = AutoTokenizer.from_pretrained(
            checkpoint.name, config=config, trust_remote_code=False, **checkpoint.hub_options
        )
    except Exception as error:
        raise KitError(f"Could not load the tokenizer in {checkpoint.name!r}: {error}") from error
    repairs += repair_tokenizer(tokenizer, vocab_size=spec.vocab_size if spec else None)
    return tokenizer


def _needs_own_code(checkpoint: Checkpoint, spec: ModelSpec | None) -> bool:
    if path := checkpoint.find("tokenizer_config.json"):
        return "auto_map" in read_json(path)
    return spec is None  # nothing names a class
