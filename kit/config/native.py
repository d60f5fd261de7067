"""From a config's values to transformers' config object, and which of the values that object ignores."""

import contextlib
import dataclasses
import json
import re
import tempfile
from collections.abc import Iterable, Mapping
from functools import partial
from pathlib import Path
from typing import Any

import torch
from huggingface_hub.dataclasses import type_validator
from transformers import CONFIG_MAPPING, AutoConfig, PreTrainedConfig
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

from kit.config.fields import ROPE_GROUPS, Fields, count, grouped, size, text, unquote
from kit.config.overrides import value_of
from kit.config.own_keys import FORMAT_KEY, UNALTERED
from kit.devices import dtype_name
from kit.errors import KitError, check_choice
from kit.internals import keys_in_source, quietly
from kit.rope.from_config import (
    TRAINED_LENGTH,
    head_size,
    is_ordinary,
    rope_of,
    rope_parameters_by_type,
    supported_length,
)
from kit.rope.spec import MSCALES, PARAMETERS, check_factor, check_theta

SIZES = {
    "num_hidden_layers": partial(size, high=10_000),
    "hidden_size": size,
    "num_attention_heads": size,
    "vocab_size": size,
}
OPTIONAL_SIZES = {"num_key_value_heads": size, "head_dim": partial(count, high=2**16)}
# Keys that are read by code that all classes share, or by the kit.
SHARED = {
    "model_type",
    "torch_dtype",
    "quantization_config",
    "transformers_weights",
    "is_causal",
    "per_layer_config",
}
# Parameters left over from another kind of scaling change nothing, and neither does YaRN's "finetuned".
IN_ROPE_GROUPS = {"rope_type", "type", "rope_theta", "factor", TRAINED_LENGTH, "finetuned"}
# A key with such a name, switched on and ignored, suggests that the checkpoint computes something else.
CHANGES_THE_MATHS = re.compile(
    r"(^|_)(rope|rotary|alibi|ntk|logn|softcap(ping)?|sliding_window$|experts$|multiplier|qk_(layer)?norm|clip_qkv|kv_lora"
    r"|scale_(emb|depth)|logit_scale|(attention|qkv|mlp)_bias|layer_types|dual_chunk|swiglu|vision_config)(_|$)"
)
ROPE_SWITCH = re.compile(r"(use_)?(rope|rotary)(_pos_emb|_embeddings?)?")


def keys_of(config_class: type[PreTrainedConfig]) -> set[str]:
    """The keys that a config class declares, under each of their names."""
    return {
        field.name for field in dataclasses.fields(config_class)
    } | config_class.attribute_map.keys()


def text_config_class(
    config_class: type[PreTrainedConfig], values: Mapping[str, Any]
) -> type[PreTrainedConfig]:
    """The class of a multimodal config's `text_config`, or else `config_class` itself."""
    if "text_config" not in config_class.sub_configs:
        return config_class
    return _part_class(config_class, "text_config", values.get("text_config") or {})


def _part_class(
    config_class: type[PreTrainedConfig], name: str, part: Mapping[str, object]
) -> type[PreTrainedConfig]:
    """The class of the nested config `name`, whose values are `part`."""
    declared = config_class.sub_configs[name]
    if declared is not AutoConfig:
        return declared
    model_type = str(part.get("model_type"))
    if model_type in CONFIG_MAPPING:
        return CONFIG_MAPPING[model_type]
    return type(getattr(config_class(), name, None) or PreTrainedConfig())


def native_config(values: Mapping[str, object], origin: str) -> PreTrainedConfig:
    """What `AutoConfig` makes of `values`, once numbers that were written as strings are numbers again."""
    config_class = CONFIG_MAPPING[values["model_type"]]
    values = _tidied(values, config_class, origin)
    if values.get("text_config"):
        values["text_config"] = _tidied(
            values["text_config"], text_config_class(config_class, values), origin
        )
    # Only `from_pretrained` applies all of AutoConfig's rules, such as taking Mistral with layer_types for Ministral.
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
    if vars(inner).get("head_dim", 0) is None and rope_parameters_by_type(
        inner
    ):  # transformers' scalings fail on None
        inner.head_dim = head_size(inner)
    _check_result(inner, origin)
    return config


def _tidied(
    values: Mapping[str, Any], config_class: type[PreTrainedConfig], origin: str
) -> dict[str, Any]:
    """`values`, with their sizes checked and their RoPE parameters in one group."""
    tidy = {}
    for key, value in values.items():
        if value is None and key in SIZES:
            raise KitError(f"{origin}: {key} is missing. Add it to the file, or to overrides=.")
        if (check := (SIZES | OPTIONAL_SIZES).get(key)) and not isinstance(value, list | None):
            value = check(f"{origin}: {key}", unquote(value))
        if key in ("dtype", "torch_dtype") and not isinstance(value, Mapping):
            value = (
                dtype_name(value)
                if isinstance(getattr(torch, dtype_name(value), None), torch.dtype)
                else None
            )
        tidy[key] = value
    return _with_one_rope_group(_typed(tidy, config_class), origin)


def _typed(values: Mapping[str, Any], config_class: type[PreTrainedConfig]) -> dict[str, Any]:
    """`values`, each in the type that its class declares. A null counts as absent where the class takes none."""
    fields = {field.name: field for field in dataclasses.fields(config_class)}
    typed: dict[str, object] = {}
    for key, value in values.items():
        field = fields.get(config_class.attribute_map.get(key, key))
        if key in config_class.sub_configs and isinstance(value, Mapping):
            typed[key] = _typed(value, _part_class(config_class, key, value))
        elif field is not None:
            fitting = [one for one in _readings(value, field) if _fits(one, field.type)]
            if fitting:
                typed[key] = fitting[0]
            elif value is not None:  # such as a list with transformers' own spelling of infinity
                typed[key] = _as_float(value) if "float" in str(field.type) else value
        elif value is not None or key != "head_dim":
            typed[key] = (
                unquote(value) if isinstance(value, str) and key != "_name_or_path" else value
            )
    return typed


def _readings(value: object, field: dataclasses.Field[object]) -> list[object]:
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
    return float(value) if type(value) is int and abs(value) < 2**53 else value


def _fits(value: object, declared: object) -> bool:
    if isinstance(declared, str):  # an annotation that was never evaluated
        if type(value) in (int, float) and ("int" in declared or "float" in declared):
            return type(value).__name__ in declared
        return not isinstance(value, str) or "str" in declared or "Literal" in declared
    with contextlib.suppress(TypeError):
        type_validator("value", value, declared)
        return True
    return False


def _with_one_rope_group(values: dict[str, Any], origin: str) -> dict[str, object]:
    """Refuse spellings that disagree. Given both groups, transformers would drop one, and its theta with it."""
    fields = Fields(values, origin)
    groups = {group: values[group] for group in ROPE_GROUPS if values.get(group)}
    if any(isinstance(one, Mapping) for group in groups.values() for one in group.values()):
        return values | _unquoted(groups)
    fields.get(
        "rope_theta", "rotary_emb_base", *grouped("rope_theta"), check=check_theta, default=None
    )
    fields.get(*grouped("factor"), check=check_factor, default=None)
    # Older names, such as "su" and "mrope", stay beside the kind that a class takes them for.
    kinds = [
        key for key in grouped("rope_type", "type") if str(fields.values.get(key)) in PARAMETERS
    ]
    if "long_factor" not in str(groups):
        fields.get(*kinds, check=text, default=None)
    merged = {key: _unquoted(value) for group in groups.values() for key, value in group.items()}
    return {key: value for key, value in values.items() if key not in groups} | dict.fromkeys(
        list(groups)[-1:], merged
    )


def _unquoted(value: object) -> Any:
    if isinstance(value, Mapping):
        return {key: _unquoted(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_unquoted(item) for item in value]
    return unquote(value) if isinstance(value, str) else value


def _check_result(config: PreTrainedConfig, origin: str) -> None:
    """Refuse what transformers accepts in a config, and then ignores or fails on."""
    heads, kv_heads = (
        vars(config).get(key) for key in ("num_attention_heads", "num_key_value_heads")
    )
    if isinstance(heads, int) and isinstance(kv_heads, int) and heads % kv_heads:
        raise KitError(
            f"{origin}: num_attention_heads ({heads}) is not a multiple of num_key_value_heads ({kv_heads})."
        )
    per_token, total = vars(config).get("num_experts_per_tok"), value_of(config, "experts")
    if isinstance(per_token, int) and isinstance(total, int) and total > 1:
        count(f"{origin}: num_experts_per_tok", per_token, high=total)
    for layer_type, parameters in rope_parameters_by_type(config).items():
        kind, spelling = (
            parameters.get("rope_type", "default"),
            "type" if "type" in parameters else "rope_type",
        )
        check_choice(f"{origin}: rope_scaling.{spelling}", kind, ["default", *ROPE_INIT_FUNCTIONS])
        head_dim = vars(config).get("head_dim")
        if (
            isinstance(head_dim, int)
            and head_dim % 2
            and parameters.get("partial_rotary_factor", 1) == 1
        ):
            raise KitError(
                f"{origin}: head_dim is {head_dim}, which is not a whole number of RoPE pairs."
            )
        if kind == "default" and parameters.get("factor") not in (None, 1):
            raise KitError(
                f"{origin}: the rotary factor is {parameters['factor']}, but rope_type names no scaling."
            )
        if kind != "default" and is_ordinary(parameters):
            try:
                rope_of(config, layer_type, pairing="halves")
            except KitError as error:
                raise KitError(f"{origin}: {error}") from error


def _as_json(value: Any) -> Any:
    """For what a user may put among the overrides: NumPy and torch numbers, and transformers' own configs."""
    return value.tolist() if hasattr(value, "tolist") else value.to_dict()


SHARED |= {"num_labels", "tokenizer_class", "max_sequence_length", TRAINED_LENGTH, FORMAT_KEY}
IN_ROPE_GROUPS |= {name for names in PARAMETERS.values() for name in names}


def ignored_keys(values: Mapping[str, object], config_classes: Iterable[Any]) -> dict[str, object]:
    """The items of flattened `values` that no class declares, and that its code never mentions."""
    known = set(SHARED)
    for one in config_classes:
        known |= keys_of(one) | keys_in_source(one) | UNALTERED.get(one.model_type, {}).keys()
    if "rope_parameters" in known:
        known |= {
            "rope_theta",
            *(f"{group}.{name}" for group in ROPE_GROUPS for name in IN_ROPE_GROUPS | known),
        }
    return {
        key: value
        for key, value in values.items()
        if key not in known and not (key.startswith(ROPE_GROUPS) and isinstance(value, Mapping))
    }


def may_change_the_maths(key: str, value: object, config: PreTrainedConfig) -> bool:
    """Whether an ignored key asks for something that the class of the text `config` does not do."""
    if not value or not CHANGES_THE_MATHS.search(key):
        return False
    if key.endswith(MSCALES):
        ropes = rope_parameters_by_type(config).values()
        return all(one.get("attention_factor") != value for one in ropes)
    if key.endswith(("factor", "rotary_pct", "multiplier", "scale", "ratio", "scale_emb")):
        return value != 1
    if ROPE_SWITCH.fullmatch(key):
        return not (rope_parameters_by_type(config) or vars(config).get("rotary_dim"))
    if key.endswith("use_swiglu"):
        return value_of(config, "activation") not in (None, "silu")
    if key == "sliding_window" and isinstance(value, int):
        return value < supported_length(config)
    return (config.model_type, key, value) != ("gpt_oss", "swiglu_limit", 7)  # built into its code
