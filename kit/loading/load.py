"""The public loaders: `load`, `load_model` and `load_tokenizer`."""

from collections.abc import Mapping
from typing import Literal

from transformers import PreTrainedModel, PreTrainedTokenizerBase

from kit.checkpoint import open_checkpoint
from kit.config.open_config import preset_for
from kit.devices import Device, DType
from kit.loading.open_model import open_model
from kit.loading.repairs import fill_in_token_ids
from kit.loading.report import add_to_report, announce
from kit.loading.request import DeviceMap, MaxMemory, Request, check_loadable
from kit.loading.tokenizer import open_tokenizer, repair_tokenizer_length
from kit.model.parts import find_outer
from kit.model.state import update_state
from kit.model.token_text import remember_tokenizer
from kit.patches.remap_positions import active_remapping
from kit.writing import PathLike


def load(
    source: PathLike,
    *,
    dtype: DType = "auto",
    device: Device = "auto",
    quantize: str | Literal[False] | None = None,
    adapter: PathLike | None = None,
    attn_implementation: str | None = None,
    family: str | None = None,
    revision: str | None = None,
    token: str | bool | None = None,
    overrides: Mapping[str, object] | None = None,
    prefix: PathLike | None = None,
    layers: int | None = None,
    stream: bool = False,
    device_map: DeviceMap | None = None,
    max_memory: MaxMemory | None = None,
    offload_folder: PathLike | None = None,
) -> tuple[PreTrainedModel, PreTrainedTokenizerBase]:
    """Load an ordinary transformers model, in eval mode, and its tokenizer from a Hub id or a
    folder.

    Common faults of checkpoints are repaired in memory, and `load_report` lists the repairs.
    A checkpoint's code is never run, and a missing weight is an error.

    Args:
        source: A Hub id, a folder, or the path of a config.
        dtype: A float type, or its name. "auto" is the checkpoint's half type on a GPU, unless
            the model overflows in it, and otherwise float32.
        device: A torch device. "auto" is the accelerator, if there is one.
        quantize: A scheme of `kit.quantize`. By default an adapter's base is quantized as it was
            in training, and False keeps it in floats.
        adapter: A peft folder or Hub id. The result is then a peft model.
        attn_implementation: As in transformers, such as "eager" or "sdpa".
        family: The family where the config names none or another, or the preset where there is
            no config.
        revision: A branch, tag or commit on the Hub.
        token: A Hub token, for a private or gated model.
        overrides: Values in place of the config's, as for `read_spec`.
        prefix: A P-tuning v2 checkpoint for a ChatGLM model: a folder, a Hub id or a weight file.
        layers: How many of the first layers to keep. The default is all of them.
        stream: Whether to read each layer when a pass reaches it, and then free it.
        device_map: Where accelerate puts each module, or a strategy such as "auto".
        max_memory: How much memory accelerate may use on each device.
        offload_folder: Where accelerate keeps the weights that fit on no device.

    Returns:
        The model and its tokenizer.

    Example:
        >>> model, tokenizer = kit.load("HuggingFaceTB/SmolLM2-135M-Instruct")
        >>> inputs = tokenizer("Once upon a time", return_tensors="pt").to(model.device)
        >>> logits = model(**inputs).logits
    """
    request = Request(**locals())
    check_loadable(request.opened)

    # The tokenizer comes first, because it fails sooner.
    adapters_tokenizer = _tokenizer_of_adapter(request)
    tokenizer = adapters_tokenizer
    if tokenizer is None:
        tokenizer = open_tokenizer(request.checkpoint, request.opened, request.repairs)

    model = open_model(request)
    if adapters_tokenizer is not None:
        update_state(model, tokenizer=tokenizer)
    outer = find_outer(model)
    notes = fill_in_token_ids(outer, tokenizer)
    text_config = outer.config.get_text_config()
    repairs = repair_tokenizer_length(tokenizer, text_config, active_remapping(model))
    add_to_report(model, repairs=repairs, notes=notes)
    remember_tokenizer(model, tokenizer)
    announce(model)
    return model, tokenizer


def _tokenizer_of_adapter(request: Request) -> PreTrainedTokenizerBase | None:
    """The one that was saved with `adapter=`, if any. It may have tokens that the base lacks."""
    checkpoint = request.adapter_checkpoint
    if request.adapter is None or checkpoint is None:
        return None
    if checkpoint.find("tokenizer_config.json") is None:
        return None
    return open_tokenizer(checkpoint, None, request.repairs)


def load_model(
    source: PathLike,
    *,
    dtype: DType = "auto",
    device: Device = "auto",
    quantize: str | Literal[False] | None = None,
    adapter: PathLike | None = None,
    attn_implementation: str | None = None,
    family: str | None = None,
    revision: str | None = None,
    token: str | bool | None = None,
    overrides: Mapping[str, object] | None = None,
    prefix: PathLike | None = None,
    layers: int | None = None,
    stream: bool = False,
    device_map: DeviceMap | None = None,
    max_memory: MaxMemory | None = None,
    offload_folder: PathLike | None = None,
) -> PreTrainedModel:
    """Load only the model. It takes the same options as `load`.

    The checkpoint need not have a tokenizer.

    Args:
        source: A Hub id, a folder, or the path of a config.
        dtype: A float type or its name, or "auto" as in `load`.
        device: A torch device. "auto" is the accelerator, if there is one.
        quantize: A scheme of `kit.quantize`, or False to keep an adapter's base in floats.
        adapter: A peft folder or Hub id. The result is then a peft model.
        attn_implementation: As in transformers, such as "eager" or "sdpa".
        family: The family or the preset, as for `read_spec`.
        revision: A branch, tag or commit on the Hub.
        token: A Hub token, for a private or gated model.
        overrides: Values in place of the config's, as for `read_spec`.
        prefix: A P-tuning v2 checkpoint for a ChatGLM model.
        layers: How many of the first layers to keep. The default is all of them.
        stream: Whether to read each layer when a pass reaches it, and then free it.
        device_map: Where accelerate puts each module, or a strategy such as "auto".
        max_memory: How much memory accelerate may use on each device.
        offload_folder: Where accelerate keeps the weights that fit on no device.

    Example:
        >>> short = kit.load_model("EleutherAI/pythia-70m", layers=1, dtype="float32")
        >>> short.config.num_hidden_layers
        1
    """
    model = open_model(Request(**locals()))
    announce(model)
    return model


def load_tokenizer(
    source: PathLike,
    *,
    family: str | None = None,
    revision: str | None = None,
    token: str | bool | None = None,
    overrides: Mapping[str, object] | None = None,
) -> PreTrainedTokenizerBase:
    """Load only the tokenizer, with the repairs that `load` makes.

    The source need not have a model's config or weights.

    Args:
        source: A Hub id, a folder, or the path of a `tokenizer.json` or `tokenizer.model`.
        family: The family or the preset, as for `read_spec`. A ChatGLM tokenizer with no config
            beside it needs "chatglm2", "chatglm3" or "glm-4".
        revision: A branch, tag or commit on the Hub.
        token: A Hub token, for a private or gated model.
        overrides: Values in place of the config's, as for `read_spec`.

    Example:
        >>> tokenizer = kit.load_tokenizer("EleutherAI/pythia-70m")
        >>> batch = tokenizer(["Short", "A longer text"], padding=True, return_tensors="pt")
    """
    named = open_checkpoint(source)
    if named.config_name in ("tokenizer.model", "tokenizer.json"):
        source = named.name
    request = Request(source, family=family, revision=revision, token=token, overrides=overrides)
    checkpoint = request.checkpoint

    has_config = checkpoint.find(checkpoint.config_name) is not None
    if not has_config and not (checkpoint.is_local and preset_for(family)):
        return open_tokenizer(checkpoint, None, [])
    tokenizer = open_tokenizer(checkpoint, request.opened, [])
    text_config = request.opened.config.get_text_config()
    repair_tokenizer_length(tokenizer, text_config, request.patches.remapping)
    return tokenizer
