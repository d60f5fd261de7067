"""`load` and its two halves."""

from collections.abc import Mapping
from typing import Any

from kit.checkpoint import open_checkpoint
from kit.config.read_spec import preset_for, read_spec
from kit.loading.build_model import Request, open_model, open_source
from kit.loading.repairs import repair_spec
from kit.loading.report import announce, load_report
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
    """An ordinary transformers model, in eval mode, and its tokenizer, from a Hub id or a folder.

    Common faults of checkpoints are mended in memory: see `load_report`. A checkpoint's code is never run.
    `quantize` names a scheme of `kit.quantize`. With `adapter`, a peft folder or Hub id, the result is a peft model.
    `prefix` is a P-tuning v2 checkpoint for a ChatGLM model: a folder, a Hub id or a weight file.
    `layers` keeps only the first blocks, and `stream` reads each as it is needed. The last three go to accelerate.
    """
    request = Request(**locals())
    home = open_checkpoint(adapter, token=token) if adapter is not None else None
    extended = home if home is not None and home.find("tokenizer_config.json") else None
    # The tokenizer comes first, as it fails sooner.
    tokenizer = open_tokenizer(extended or request.checkpoint, None if extended else request.spec, request.repairs)
    model = open_model(request)
    if extended:
        find_outer(model)._kit_tokenizer = tokenizer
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
    """The model half of `load`."""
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
    """The tokenizer half of `load`."""
    checkpoint = open_source(source, revision, token)
    if checkpoint.config_name == "tokenizer.model":
        checkpoint = open_checkpoint(source := checkpoint.name)
    if checkpoint.is_local and checkpoint.find(checkpoint.config_name) is None and not preset_for(family):
        return open_tokenizer(checkpoint, None, [])
    spec = read_spec(source, family=family, revision=revision, token=token, overrides=overrides)
    return open_tokenizer(checkpoint, repair_spec(spec, []), [])
