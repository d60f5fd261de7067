"""From a config's values to transformers' config object."""

import dataclasses
import json
import tempfile
from collections.abc import Mapping
from functools import partial
from pathlib import Path

import numpy as np
import torch
from huggingface_hub.dataclasses import type_validator
from transformers import CONFIG_MAPPING, AutoConfig, PreTrainedConfig
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

from kit.config.fields import (
    LARGEST_EXACT_FLOAT,
    ROPE_GROUPS,
    Fields,
    Values,
    count,
    grouped,
    missing_key,
    nested,
    size,
    text,
    unquote,
    without,
)
from kit.config.overrides import KIND_KEYS, value_of
from kit.devices import dtype_name
from kit.errors import KitError, check_choice
from kit.internals import quietly
from kit.rope.from_config import head_size, is_ordinary, rope_of, rope_parameters_by_type
from kit.rope.spec import PARAMETERS, check_factor, check_theta

ConfigClass = type[PreTrainedConfig]

REQUIRED_SIZES = {
    "num_hidden_layers": partial(size, high=10_000),
    "hidden_size": size,
    "num_attention_heads": size,
    "vocab_size": size,
}
SIZES = REQUIRED_SIZES | {"num_key_value_heads": size, "head_dim": partial(count, high=2**16)}


def native_config(values: Values, origin: str) -> PreTrainedConfig:
    """What `AutoConfig` makes of `values`, once each has the type that its class declares."""
    config_class = CONFIG_MAPPING[values["model_type"]]
    values = _tidied(values, config_class, origin)
    text_values = nested(values, "text_config", origin)
    if text_values:
        text_class = text_config_class(config_class, text_values)
        values["text_config"] = _tidied(text_values, text_class, origin)

    # Only `from_pretrained` applies all of AutoConfig's rules, such as taking a Mistral that has
    # layer_types for a Ministral.
    with tempfile.TemporaryDirectory() as folder, quietly():
        try:
            Path(folder, "config.json").write_text(json.dumps(values, default=_as_json))
            config = AutoConfig.from_pretrained(folder, trust_remote_code=False)
        except Exception as error:  # transformers' validators raise several classes
            reason = " ".join(str(error).split())
            raise KitError(
                f"{origin}: transformers' {config_class.__name__} refuses this config: {reason}"
            ) from error
    config.name_or_path = ""

    inner = config.get_text_config()
    has_null_head_dim = vars(inner).get("head_dim", 0) is None
    if has_null_head_dim and rope_parameters_by_type(inner):
        inner.head_dim = head_size(inner)  # transformers' scalings fail on None
    # transformers accepts these faults in a config, and then ignores them or fails on them.
    _check_counts(inner, origin)
    _check_ropes(inner, origin)
    return config


def keys_of(config_class: ConfigClass) -> set[str]:
    """The keys that a config class declares, under each of their names."""
    declared = {field.name for field in dataclasses.fields(config_class)}
    return declared | config_class.attribute_map.keys()


def text_config_class(config_class: ConfigClass, text_values: Values) -> ConfigClass:
    """The class of a multimodal config's `text_config`, or else `config_class` itself."""
    if "text_config" not in config_class.sub_configs:
        return config_class
    return _part_class(config_class, "text_config", text_values)


def _part_class(config_class: ConfigClass, name: str, part: Values) -> ConfigClass:
    """The class of the nested config `name`, whose values are `part`."""
    declared = config_class.sub_configs[name]
    if declared is not AutoConfig:
        return declared
    model_type = str(part.get("model_type"))
    if model_type in CONFIG_MAPPING:
        return CONFIG_MAPPING[model_type]
    default_part = getattr(config_class(), name, None)
    return PreTrainedConfig if default_part is None else type(default_part)


def _as_json(value: np.ndarray | torch.Tensor | PreTrainedConfig) -> list | dict | float:
    """For what a user may put among the overrides."""
    if isinstance(value, np.ndarray | np.generic | torch.Tensor):
        return value.tolist()
    return value.to_dict()


def _tidied(values: Values, config_class: ConfigClass, origin: str) -> dict[str, object]:
    """`values`, with their sizes checked, their types put right, and one RoPE group."""
    checked = {key: _checked(key, value, origin) for key, value in values.items()}
    return _with_one_rope_group(_typed(checked, config_class), origin)


def _checked(key: str, value: object, origin: str) -> object:
    if key in REQUIRED_SIZES and value is None:
        raise missing_key(key, origin)
    if key in SIZES and not isinstance(value, list | None):
        return SIZES[key](f"{origin}: {key}", unquote(value))
    if key in ("dtype", "torch_dtype") and not isinstance(value, Mapping):
        name = dtype_name(str(value))
        return name if isinstance(getattr(torch, name, None), torch.dtype) else None
    return value


def _typed(values: Values, config_class: ConfigClass) -> dict[str, object]:
    """`values`, each in the type that its class declares.

    A null counts as absent where the class takes none.
    """
    fields = {field.name: field for field in dataclasses.fields(config_class)}
    typed: dict[str, object] = {}
    for key, value in values.items():
        field = fields.get(config_class.attribute_map.get(key, key))
        if key in config_class.sub_configs and isinstance(value, Mapping):
            typed[key] = _typed(value, _part_class(config_class, key, value))
        elif value is None:
            takes_null = key != "head_dim" if field is None else _fits(None, field)
            if takes_null:
                typed[key] = None
        elif field is not None:
            typed[key] = _as_declared(value, field)
        elif isinstance(value, str) and key != "_name_or_path":
            typed[key] = unquote(value)
        else:
            typed[key] = value
    return typed


def _as_declared(value: object, field: dataclasses.Field) -> object:
    for reading in _readings(value, field):
        if _fits(reading, field):
            return reading
    # transformers may still take it, as it does a list with its own spelling of infinity.
    return _as_float(value) if "float" in str(field.type) else value


def _readings(value: object, field: dataclasses.Field) -> list[object]:
    """What `value` may stand for, the likeliest first."""
    number = unquote(value.tolist() if hasattr(value, "tolist") else value)
    if isinstance(number, list | tuple):
        items = [unquote(item) for item in number]
        return [value, items, _as_float(items)]
    if isinstance(field.default, float):
        return [_as_float(number), value, number]
    return [value, number, _as_float(number)]


def _as_float(value: object) -> object:
    if isinstance(value, Mapping):
        return {key: _as_float(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_as_float(item) for item in value]
    if type(value) is int and abs(value) < LARGEST_EXACT_FLOAT:
        return float(value)
    return value


def _fits(value: object, field: dataclasses.Field) -> bool:
    if isinstance(field.type, str):
        return _fits_unevaluated(value, field.type)
    try:
        type_validator("value", value, field.type)
    except TypeError:
        return False
    return True


def _fits_unevaluated(value: object, annotation: str) -> bool:
    """A judgement from the words of an annotation that was never evaluated."""
    if type(value) in (int, float) and ("int" in annotation or "float" in annotation):
        return type(value).__name__ in annotation
    if isinstance(value, str):
        return "str" in annotation or "Literal" in annotation
    return True


def _with_one_rope_group(values: dict[str, object], origin: str) -> dict[str, object]:
    """Given both groups, transformers would drop one, and its theta with it."""
    groups = {name: nested(values, name, origin) for name in ROPE_GROUPS}
    groups = {name: group for name, group in groups.items() if group}
    merged = {key: _unquoted(value) for group in groups.values() for key, value in group.items()}
    if any(isinstance(value, Mapping) for value in merged.values()):  # one for each layer type
        return values | {name: _unquoted(group) for name, group in groups.items()}

    _refuse_disagreeing_spellings(Fields(values, origin), is_longrope="long_factor" in merged)
    if not groups:
        return values
    name = "rope_scaling" if "rope_scaling" in groups else "rope_parameters"
    return without(values, *groups) | {name: merged}


def _refuse_disagreeing_spellings(fields: Fields, *, is_longrope: bool) -> None:
    thetas = ("rope_theta", "rotary_emb_base", *grouped("rope_theta"))
    fields.get(*thetas, check=check_theta, default=None)
    fields.get(*grouped("factor"), check=check_factor, default=None)
    # Older names stay beside the kind that a class takes them for: "mrope" beside "default", and
    # "su" or even "yarn" beside "longrope".
    if not is_longrope:
        kinds = [key for key in grouped(*KIND_KEYS) if str(fields.values.get(key)) in PARAMETERS]
        fields.get(*kinds, check=text, default=None)


def _unquoted(value: object) -> object:
    if isinstance(value, Mapping):
        return {key: _unquoted(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_unquoted(item) for item in value]
    return unquote(value) if isinstance(value, str) else value


def _check_counts(config: PreTrainedConfig, origin: str) -> None:
    heads = vars(config).get("num_attention_heads")
    kv_heads = vars(config).get("num_key_value_heads")
    if isinstance(heads, int) and isinstance(kv_heads, int) and heads % kv_heads:
        raise KitError(
            f"{origin}: num_attention_heads ({heads}) is not a multiple of "
            f"num_key_value_heads ({kv_heads})."
        )
    experts = value_of(config, "experts")
    per_token = vars(config).get("num_experts_per_tok")
    if isinstance(per_token, int) and isinstance(experts, int) and experts > 1:
        count(f"{origin}: num_experts_per_tok", per_token, high=experts)


def _check_ropes(config: PreTrainedConfig, origin: str) -> None:
    try:
        for layer_type in rope_parameters_by_type(config):
            _check_rope(config, layer_type)
    except KitError as error:
        raise KitError(f"{origin}: {error}") from error


def _check_rope(config: PreTrainedConfig, layer_type: str | None) -> None:
    parameters = rope_parameters_by_type(config)[layer_type]
    kind = parameters.get("rope_type", "default")
    spelling = "type" if "type" in parameters else "rope_type"
    check_choice(f"rope_scaling.{spelling}", kind, ["default", *ROPE_INIT_FUNCTIONS])

    head_dim = vars(config).get("head_dim")
    rotates_whole_head = parameters.get("partial_rotary_factor", 1) == 1
    if isinstance(head_dim, int) and head_dim % 2 and rotates_whole_head:
        raise KitError(f"head_dim is {head_dim}, which is not a whole number of RoPE pairs.")

    factor = parameters.get("factor")
    if kind == "default" and factor not in (None, 1):
        raise KitError(f"the rotary factor is {factor}, but rope_type names no scaling.")
    if kind != "default" and is_ordinary(parameters):
        rope_of(config, layer_type, pairing="halves")  # which checks the scaling's parameters
