"""`read_spec`: describing a model from its config alone, by looking at the model it builds."""

from collections.abc import Mapping, Sequence
from typing import TypeAlias

from torch import nn
from transformers import PreTrainedConfig, PreTrainedModel

from kit.config.architecture import (
    experts_of,
    heads_of,
    intermediate_size,
    parts_of,
    typical_attention,
    weights_of,
)
from kit.config.empty_model import MetaPass, empty_model, run_on_meta
from kit.config.fields import Values
from kit.config.open_config import ConfigSource, OpenedConfig, open_config
from kit.config.overrides import value_of
from kit.config.spec import ModelSpec, TokenId
from kit.errors import KitError, warn_user
from kit.internals import quietly
from kit.model.parts import find_decoder, head_and_embedding, layer_stack, module_name
from kit.model.quantized import scheme_in
from kit.model.rope import model_rope, rope_modules
from kit.rope.from_config import FULL_ATTENTION, layer_config, lengths_of, rope_parameters_by_type
from kit.rope.spec import RopeSpec

SpecSource: TypeAlias = ConfigSource | ModelSpec


def read_spec(
    source: SpecSource,
    *,
    family: str | None = None,
    revision: str | None = None,
    token: str | bool | None = None,
    overrides: Values | None = None,
) -> ModelSpec:
    """Describe a model from its config: its sizes, its layers, its RoPE and its memory.

    No weights are read, and no code of the checkpoint's is run.

    Args:
        source: A Hub id, a folder, a JSON file, a preset, a dict, or a model or its config.
        family: The architecture, where the config does not name it. For a folder with no
            config.json, the preset that it holds.
        revision: A branch, a tag or a commit on the Hub.
        token: The Hub token for a private or gated model.
        overrides: Values that replace the config's, named as in the config or as fields of
            `ModelSpec`. None removes a value.

    Returns:
        A `ModelSpec`, whose `table()` says where each value came from.

    Example:
        >>> spec = kit.read_spec("llama-2-7b", overrides={"num_kv_heads": 8})
        >>> spec.kv_group_size, spec.trained_length
        (4, 4096)
        >>> kit.read_spec(model).table()
    """
    if isinstance(source, ModelSpec):
        if family or overrides:
            raise KitError(
                "family= and overrides= apply to a config, but this source is already a spec."
            )
        return source
    opened = open_config(source, family=family, revision=revision, token=token, overrides=overrides)
    return describe(opened)


def describe(opened: OpenedConfig) -> ModelSpec:
    try:
        with quietly():
            model = empty_model(opened.config)
            layers = layer_stack(model)
    except KitError as error:
        raise KitError(f"{opened.origin}: {error}") from error
    try:
        meta_pass = run_on_meta(model)
    except KitError:
        meta_pass = None

    decoder_config = find_decoder(model).config
    config = layer_config(decoder_config)
    attention = typical_attention(model)
    num_layers = getattr(config, "num_hidden_layers", None) or len(layers)
    layer_types = _layer_types(decoder_config, num_layers, attention)
    rotating = _rotating_layers(model, layer_types, meta_pass)
    ropes = _ropes(model, {layer_types[index] for index in rotating})

    window_config = layer_config(opened.config.get_text_config(), "sliding_attention")
    window = value_of(window_config, "sliding_window")
    sliding = tuple(index for index, kind in enumerate(layer_types) if "sliding" in kind)
    has_window = bool(window and sliding)
    trained_length, max_length = lengths_of(config)
    saved_scheme = scheme_in(getattr(opened.config, "quantization_config", None))
    return ModelSpec(
        family=opened.family,
        num_layers=num_layers,
        hidden_size=config.hidden_size,
        **heads_of(attention, config),
        intermediate_size=intermediate_size(model, config),
        vocab_size=config.vocab_size,
        trained_length=trained_length,
        max_length=max_length,
        rope=_main_rope(ropes, config),
        ropes=ropes,
        layer_types=layer_types,
        rotating_layers=tuple(index for index in rotating if layer_types[index] in ropes),
        sliding_window=window if has_window else None,
        windowed_layers=sliding if has_window else (),
        chunk_size=value_of(config, "chunk_size") if "chunked_attention" in layer_types else None,
        **parts_of(model, attention, config),
        activation=value_of(config, "activation"),
        experts=experts_of(model, config),
        tie_embeddings=_has_tied_embeddings(model),
        prefix_length=value_of(config, "prefix_length") or 0,
        bos_token_id=_token_id(opened.config, "bos_token_id"),
        eos_token_id=_token_id(opened.config, "eos_token_id"),
        pad_token_id=_token_id(opened.config, "pad_token_id"),
        quantization=opened.translation.quantization or saved_scheme,
        block_prefix=opened.translation.block_prefix or module_name(model, layers),
        unsupported=opened.translation.unsupported,
        sources=opened.sources,
        unused=opened.unused,
        _config=opened.config,
        _weights=weights_of(model),
        _caches=meta_pass.caches if meta_pass else None,
        _made_by_read_spec=True,
    )


def _layer_types(
    config: PreTrainedConfig, num_layers: int, attention: nn.Module | None
) -> tuple[str, ...]:
    """transformers' own names. Where a config lists none, its window or chunks apply everywhere."""
    listed = getattr(config, "layer_types", None) or ()
    if len(listed) == num_layers:
        return tuple(listed)
    if attention is None:
        kind = "linear_attention"
    elif value_of(config, "sliding_window"):
        kind = "sliding_attention"
    elif value_of(config, "chunk_size"):
        kind = "chunked_attention"
    else:
        kind = FULL_ATTENTION
    return (kind,) * num_layers


def _rotating_layers(
    model: PreTrainedModel, layer_types: Sequence[str], meta_pass: MetaPass | None
) -> list[int]:
    """The layers that read a rotary module's tables, or else all that could use a RoPE."""
    if meta_pass and rope_modules(model) and len(meta_pass.rotates) == len(layer_types):
        return [index for index, rotates in enumerate(meta_pass.rotates) if rotates]
    recurrent = ("linear_attention", "conv")
    return [index for index, kind in enumerate(layer_types) if kind not in recurrent]


def _ropes(model: PreTrainedModel, layer_types: set[str]) -> dict[str, RopeSpec]:
    """Each layer type's RoPE. One that cannot be described is left out, with a warning."""
    config = find_decoder(model).config
    has_rope_module = rope_modules(model) and rope_parameters_by_type(config)
    # GPT-J and its kin rotate inside their attention, with no module for it.
    if not (has_rope_module or vars(config).get("rotary_dim")):
        return {}
    lists_its_types = getattr(config, "layer_types", None)
    ropes = {}
    for kind in sorted(layer_types):
        try:
            ropes[kind] = model_rope(model, kind if lists_its_types else None)
        except (KitError, AttributeError, TypeError) as error:
            warn_user(f"The spec leaves out the rotary embedding of the {kind} layers: {error}")
    return ropes


def _main_rope(ropes: Mapping[str, RopeSpec], config: PreTrainedConfig) -> RopeSpec | None:
    """That of the full-attention layers, or else the only one."""
    if FULL_ATTENTION in ropes:
        return ropes[FULL_ATTENTION]
    if FULL_ATTENTION in rope_parameters_by_type(config) and FULL_ATTENTION in config.layer_types:
        return None  # theirs could not be described, and no other stands for it
    return next(iter(ropes.values()), None)


def _has_tied_embeddings(model: PreTrainedModel) -> bool:
    head, embedding = (getattr(module, "weight", None) for module in head_and_embedding(model))
    return head is not None and head is embedding


def _token_id(config: PreTrainedConfig, name: str) -> TokenId:
    """That of a multimodal config wins over its text part's."""
    value = getattr(config, name, None)
    if value is None:
        value = getattr(config.get_text_config(), name, None)
    return tuple(value) if isinstance(value, list) else value
