"""`load`, and its two halves."""

from collections.abc import Mapping
from typing import Any

from transformers import AutoTokenizer, GenerationConfig

from kit.config.reading import read_spec
from kit.config.spec import ModelSpec
from kit.errors import KitError
from kit.files import Checkpoint, open_checkpoint, read_json
from kit.loading.placement import choose_device, choose_dtype
from kit.loading.repairs import repair_generation_config, repair_spec, repair_tokenizer
from kit.loading.report import LoadReport, announce, load_report
from kit.loading.weights import load_weights


def load(
    source: Any,
    *,
    dtype: Any = "auto",
    device: Any = "auto",
    attn_implementation: str | None = None,
    family: str | None = None,
    revision: str | None = None,
    token: str | bool | None = None,
    overrides: Mapping[str, Any] | None = None,
) -> tuple[Any, Any]:
    """An ordinary transformers model, in eval mode, and its tokenizer, from a Hub id or a folder.

    Common faults of checkpoints are mended in memory: see `load_report`. A checkpoint's code is never run.
    """
    checkpoint = open_checkpoint(source, revision, token)
    spec = read_spec(source, family=family, revision=revision, token=token, overrides=overrides)
    repairs: list[str] = []
    spec = repair_spec(spec, repairs)
    tokenizer = _open_tokenizer(checkpoint, spec, repairs)  # first, as it fails sooner
    model = _open_model(checkpoint, spec, dtype, device, attn_implementation, repairs)
    for config in (model.config, model.generation_config):
        if config.pad_token_id is None:
            config.pad_token_id = tokenizer.pad_token_id
    announce(load_report(model))
    return model, tokenizer


def load_model(
    source: Any,
    *,
    dtype: Any = "auto",
    device: Any = "auto",
    attn_implementation: str | None = None,
    family: str | None = None,
    revision: str | None = None,
    token: str | bool | None = None,
    overrides: Mapping[str, Any] | None = None,
) -> Any:
    """The model half of `load`."""
    checkpoint = open_checkpoint(source, revision, token)
    spec = read_spec(source, family=family, revision=revision, token=token, overrides=overrides)
    repairs: list[str] = []
    model = _open_model(checkpoint, repair_spec(spec, repairs), dtype, device, attn_implementation, repairs)
    announce(load_report(model))
    return model


def load_tokenizer(
    source: Any,
    *,
    family: str | None = None,
    revision: str | None = None,
    token: str | bool | None = None,
    overrides: Mapping[str, Any] | None = None,
) -> Any:
    """The tokenizer half of `load`."""
    checkpoint = open_checkpoint(source, revision, token)
    if checkpoint.is_local and checkpoint.find(checkpoint.config_name) is None:
        return _open_tokenizer(checkpoint, None, [])
    spec = read_spec(source, family=family, revision=revision, token=token, overrides=overrides)
    return _open_tokenizer(checkpoint, repair_spec(spec, []), [])


def _open_model(
    checkpoint: Checkpoint, spec: ModelSpec, dtype: Any, device: Any, attention: str | None, repairs: list[str]
) -> Any:
    device = choose_device(device)
    dtype = choose_dtype(dtype, spec.settings.get("dtype"), device)
    config = spec.to_transformers()
    notes = ["the checkpoint's own code was not run: this is transformers' class"] if "auto_map" in spec.unused else []
    generation = repair_generation_config(_saved_generation_settings(checkpoint, config), spec.vocab_size, repairs)
    model = load_weights(
        checkpoint, config, device, notes, dtype=dtype, attn_implementation=attention, generation_config=generation
    )
    model._kit_load_report = LoadReport(checkpoint.name, checkpoint.licence(), tuple(repairs), tuple(notes))
    return model


def _saved_generation_settings(checkpoint: Checkpoint, config: Any) -> dict[str, Any]:
    """generation_config.json or, from before that file, the decoding options in config.json."""
    ids = {key: getattr(config, key, None) for key in ("bos_token_id", "eos_token_id", "pad_token_id")}
    if path := checkpoint.find("generation_config.json"):
        return ids | read_json(path)
    options = vars(GenerationConfig()).keys() - {"use_cache"}
    return {key: value for key, value in checkpoint.config().items() if key in options} | ids


def _open_tokenizer(checkpoint: Checkpoint, spec: ModelSpec | None, repairs: list[str]) -> Any:
    # Given no vocabulary, transformers returns an empty tokenizer without a word.
    if not any(map(checkpoint.find, ("tokenizer.json", "tokenizer.model", "vocab.json"))):
        raise KitError(
            f"{checkpoint.name!r} has no tokenizer.json, tokenizer.model or vocab.json. "
            "Use kit.load_model, and kit.load_tokenizer on another source."
        )
    config = spec and spec.to_transformers()
    try:
        tokenizer = AutoTokenizer.from_pretrained(
            checkpoint.name, config=config, trust_remote_code=False, **checkpoint.hub_options
        )
    except Exception as error:
        raise KitError(f"Could not load the tokenizer in {checkpoint.name!r}: {error}") from error
    repair_tokenizer(tokenizer, spec.vocab_size if spec else len(tokenizer), repairs)
    return tokenizer
