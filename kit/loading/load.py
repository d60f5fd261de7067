"""`load`, `load_model` and `load_tokenizer`."""

from collections.abc import Mapping
from typing import Any

from kit.checkpoint import open_checkpoint
from kit.config.open_config import preset_for
from kit.loading.build_model import open_model
from kit.loading.repairs import repair_tokenizer_length
from kit.loading.report import add_to_report, announce, load_report
from kit.loading.request import Request, check_loadable
from kit.loading.tokenizer import open_tokenizer
from kit.model.parts import find_outer


def load(
    source: Any,
    *,
    dtype: Any = "auto",
    device: Any = "auto",
    quantize: str | None = None,
    adapter: Any = None,
    attn_implementation: str | None = None,
    family: str | None = None,
    revision: str | None = None,
    token: str | bool | None = None,
    overrides: Mapping[str, Any] | None = None,
    prefix: Any = None,
    layers: int | None = None,
    stream: bool = False,
    device_map: Any = None,
    max_memory: Mapping[Any, Any] | None = None,
    offload_folder: Any = None,
) -> tuple[Any, Any]:
    """Load an ordinary transformers model, in eval mode, and its tokenizer from a Hub id or a folder.

    Common faults of checkpoints are repaired in memory: see `load_report`. A checkpoint's code is never run.
    `quantize` names a scheme of `kit.quantize`. With `adapter`, a peft folder or Hub id, the result is a peft model.
    `prefix` is a P-tuning v2 checkpoint for a ChatGLM model: a folder, a Hub id or a weight file.
    `layers` keeps only that many of the first layers, and `stream` reads each layer when it is needed.
    `device_map`, `max_memory` and `offload_folder` go to accelerate.
    """
    request = Request(**locals())
    check_loadable(opened := request.opened)
    home = request.adapter_checkpoint
    has_own_tokenizer = adapter is not None and home is not None and home.find("tokenizer_config.json")
    # The tokenizer comes first, as it fails sooner.
    if home and has_own_tokenizer:
        tokenizer = open_tokenizer(home, None, request.repairs)
    else:
        tokenizer = open_tokenizer(request.checkpoint, opened, request.repairs)
    outer = find_outer(model := open_model(request))
    if has_own_tokenizer:
        outer._kit_tokenizer = tokenizer
    for config in (outer.config.get_text_config(), outer.generation_config):
        if getattr(config, "pad_token_id", None) is None:
            config.pad_token_id = tokenizer.pad_token_id
    notes = []
    if outer.generation_config.eos_token_id is None and tokenizer.eos_token_id is not None:
        outer.generation_config.eos_token_id = tokenizer.eos_token_id
        notes.append(f"the checkpoint names no end token: generation stops at the tokenizer's, {tokenizer.eos_token}")
    add_to_report(outer, repair_tokenizer_length(tokenizer, outer.config.get_text_config()), notes)
    announce(load_report(model))
    return model, tokenizer


def load_model(
    source: Any,
    *,
    dtype: Any = "auto",
    device: Any = "auto",
    quantize: str | None = None,
    adapter: Any = None,
    attn_implementation: str | None = None,
    family: str | None = None,
    revision: str | None = None,
    token: str | bool | None = None,
    overrides: Mapping[str, Any] | None = None,
    prefix: Any = None,
    layers: int | None = None,
    stream: bool = False,
    device_map: Any = None,
    max_memory: Mapping[Any, Any] | None = None,
    offload_folder: Any = None,
) -> Any:
    """Load only the model. It takes the same options as `load`."""
    model = open_model(Request(**locals()))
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
    """Load only the tokenizer, with the repairs that `load` makes."""
    if (named := open_checkpoint(source)).config_name in ("tokenizer.model", "tokenizer.json"):
        source = named.name
    request = Request(source, family=family, revision=revision, token=token, overrides=overrides)
    checkpoint = request.checkpoint
    if checkpoint.find(checkpoint.config_name) is None and not (checkpoint.is_local and preset_for(family)):
        return open_tokenizer(checkpoint, None, [])
    tokenizer = open_tokenizer(checkpoint, request.opened, [])
    repair_tokenizer_length(tokenizer, request.opened.config.get_text_config())
    return tokenizer
