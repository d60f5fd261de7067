"""`open_config`: find a config, translate it if it is foreign, and hand it to transformers."""

import copy
import difflib
import os
import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from torch import nn
from transformers import CONFIG_MAPPING, PreTrainedConfig

from kit.checkpoint import Checkpoint, open_checkpoint
from kit.config.fields import ROPE_GROUPS, Fields, count, size, with_whole_numbers
from kit.config.foreign import Translation
from kit.config.native import (
    ignored_keys,
    keys_of,
    may_change_the_maths,
    native_config,
    text_config_class,
)
from kit.config.overrides import FIELD_KEYS, as_config_keys, overridden
from kit.config.own_keys import FORMAT_KEY, FORMAT_VERSION, with_alterations
from kit.config.registry import PRESETS, Family, find_family, find_preset, preset_values, recognise
from kit.errors import KitError, check_choice, check_flag, warn_user
from kit.model.state import model_state
from kit.rope.from_config import lengths_of, rope_parameters_by_type
from kit.rope.spec import PARAMETERS

# These name code to run. transformers would fetch a kernel that attn_implementation names from the Hub.
CODE_KEYS = re.compile(r"auto_map|_?(attn|experts)_implementation(_internal)?")
# transformers' cache follows these even where the model ignores them, so decoding would differ from a plain pass.
CACHE_KEYS = ("sliding_window", "attention_chunk_size", "layer_types")


@dataclass(frozen=True)
class OpenedConfig:
    """transformers' `config` for a model, and how it was arrived at. `sources` and `unused` are as in `ModelSpec`."""

    config: PreTrainedConfig
    family: str
    origin: str
    translation: Translation
    sources: Mapping[str, str]
    unused: tuple[str, ...]
    repairs: tuple[str, ...]


def open_config(
    source: Any,
    *,
    family: str | None = None,
    revision: str | None = None,
    token: str | bool | None = None,
    overrides: Mapping[str, object] | None = None,
) -> OpenedConfig:
    """The arguments are those of `read_spec`. `source` may also be a `Checkpoint`."""
    if overrides is not None and not isinstance(overrides, Mapping):
        raise KitError(f"overrides must be a dict; got {overrides!r}.")
    overrides, preset = dict(overrides or {}), find_preset(family)
    chosen = None if family is None else find_family(PRESETS[preset][0] if preset else family)
    # The first rank of a split model has a config for its own layers only.
    whole, checkpoint = (
        model_state(source).whole_config if isinstance(source, nn.Module) else None,
        None,
    )
    source = source if isinstance(source, Checkpoint) else getattr(source, "config", source)
    if isinstance(source, Mapping) or hasattr(source, "to_dict"):
        values, origin = dict(source if isinstance(source, Mapping) else source.to_dict()), "config"
        if whole:
            values.get("text_config", values).update(whole)
    elif (named := find_preset(source)) and not os.path.exists(source):
        return _preset(named, chosen, overrides)
    else:
        checkpoint = (
            source if isinstance(source, Checkpoint) else open_checkpoint(source, revision, token)
        )
        if (
            checkpoint.is_local
            and checkpoint.find(checkpoint.config_name) is None
            and (named := preset_for(family))
        ):
            return _preset(named, None, overrides)
        values, origin = _config_of(checkpoint), f"{checkpoint.name}/{checkpoint.config_name}"
    chosen, evidence = (
        (chosen, "given") if chosen else recognise(Fields(values, origin, overrides), checkpoint)
    )
    is_built = isinstance(source, PreTrainedConfig)
    return _opened(values, overrides, origin, chosen, evidence, is_built=is_built)


def preset_for(family: str | None) -> str | None:
    """The preset that stands in for a missing config.json, given a loader's `family`."""
    return None if family is None else find_preset(family) or find_family(family).preset


def _preset(name: str, family: Family | None, overrides: dict[str, object]) -> OpenedConfig:
    return _opened(
        preset_values(name),
        overrides,
        f"preset {name}",
        family or find_family(PRESETS[name][0]),
        "preset",
    )


def _config_of(checkpoint: Checkpoint) -> dict[str, object]:
    try:
        return checkpoint.config()
    except KitError as error:
        if checkpoint.is_local and not (
            checkpoint.find(checkpoint.config_name) or checkpoint.other_kind()
        ):
            hint = f"If it holds the weights of a preset, name that with family=. The presets are {', '.join(PRESETS)}."
            raise KitError(
                f"Found no {checkpoint.config_name} in {checkpoint.name!r}. {hint}"
            ) from error
        if "/" in checkpoint.name or not (
            close := difflib.get_close_matches(checkpoint.name.lower(), PRESETS, 1, 0.8)
        ):
            raise
        raise KitError(f"{error} Did you mean the preset {close[0]!r}?") from error


def _opened(
    raw: dict[str, object],
    overrides: dict[str, object],
    origin: str,
    family: Family,
    evidence: str,
    *,
    is_built: bool = False,
) -> OpenedConfig:
    """`is_built` says that `raw` comes from transformers' own object, and not from a checkpoint."""
    overrides = with_whole_numbers(overrides)
    own_type = raw.get("model_type")
    try:
        raw = with_whole_numbers(family.rewrite(with_whole_numbers(copy.deepcopy(raw))))
    except (KeyError, TypeError, ValueError) as error:
        raise KitError(
            f"{origin}: the {family.name} family's translate failed: {error!r}"
        ) from error
    fields = Fields(raw, origin, overrides, "preset" if evidence == "preset" else "key")
    translation = family.translate(fields) if family.translate else Translation()
    read = fields.used - set(ROPE_GROUPS)
    values, passed_on = (
        {key: one[key] for key in one if key not in read} for one in (raw, overrides)
    )
    translated = {key: value for key, value in translation.values.items() if value is not None}
    values = {**translation.defaults, **values, **translated, "model_type": family.native_type}
    values, changed = _with_overrides(values, passed_on, origin)
    _check_the_kits_own_keys(values, origin)

    repairs: list[str] = []
    config = native_config(_without_code(values), origin)
    unused = _unused(values, config, origin)
    _refuse_unknown_overrides(changed, unused, values, family)
    is_own = evidence == "preset" or (
        own_type in family.model_types and family.rewrite is dict and not family.translate
    )
    _repair_windows(config.get_text_config(), unused, origin, repairs)
    _refuse_ignored_partial_rotation(config.get_text_config(), unused, origin)
    if not (is_built and is_own):  # then the model is what transformers makes of it
        _refuse_ignored_keys(config.get_text_config(), unused, origin, family)
    if not is_own:
        _warn_of_another_class(own_type, family, origin)
        for key in unused.keys() & vars(config).keys() - {"_name_or_path"}:
            delattr(config, key)
    if "eos_token_id" in translation.values:  # GlmConfig puts GLM-4's in place of None
        config.eos_token_id = values.get("eos_token_id") and config.eos_token_id

    sources = _sources(config.get_text_config(), raw, fields) | {"family": evidence}
    name = config.model_type if family.name == family.native_type else family.name
    unused_keys = tuple(sorted(unused.keys() | set(filter(CODE_KEYS.fullmatch, map(str, raw)))))
    return OpenedConfig(
        with_alterations(config), name, origin, translation, sources, unused_keys, tuple(repairs)
    )


def _without_code(values: Mapping[str, object]) -> dict[str, object]:
    return {
        key: _without_code(value) if isinstance(value, Mapping) else value
        for key, value in values.items()
        if not CODE_KEYS.fullmatch(str(key))
    }


def _with_overrides(
    values: dict[str, Any], overrides: dict[str, Any], origin: str
) -> tuple[dict[str, Any], set[str]]:
    """The new values, and the keys that were given one. In a multimodal config, the overrides are for the text."""
    outer = CONFIG_MAPPING[values["model_type"]]
    if not isinstance(values.get("text_config") or {}, Mapping):
        raise KitError(f"{origin}: text_config must be an object; got {values['text_config']!r}.")
    inner = text_config_class(outer, values)
    overrides = as_config_keys(overrides, keys_of(outer) | keys_of(inner))
    given = {key for key, value in overrides.items() if value is not None}
    if inner is outer or not overrides:
        return overridden(values, overrides, inner), given
    own = {
        key: value
        for key, value in overrides.items()
        if key in keys_of(outer) | {"quantization_config"}
    }
    for_text = {
        key: value for key, value in overrides.items() if key in keys_of(inner) or key not in own
    }
    text = values.get("text_config") or native_config(values, origin).text_config.to_dict()
    text = overridden({**text, **(own.get("text_config") or {})}, for_text, inner)
    return values | own | {"text_config": text}, given


def _check_the_kits_own_keys(values: dict[str, object], origin: str) -> None:
    fields = Fields(values, origin)
    if fields.get(FORMAT_KEY, check=size, default=FORMAT_VERSION) > FORMAT_VERSION:
        raise fields.error(
            f"{FORMAT_KEY} is above {FORMAT_VERSION}. A later version saved this. Upgrade the kit."
        )
    if not isinstance(values.get("quantization_config") or {}, Mapping):
        raise fields.error(
            f"quantization_config must be an object; got {values['quantization_config']!r}."
        )
    if values["model_type"] == "gpt_neox":
        check_choice(f"{origin}: norm", values.get("norm", "layer"), ("layer", "rms"))
    if values["model_type"] == "glm":
        fields.get("mlp_bias", check=check_flag, default=None)
        fields.get("final_norm", check=check_flag, default=None)
        fields.get("prefix_length", check=count, default=None)


def _unused(values: dict[str, Any], config: PreTrainedConfig, origin: str) -> dict[str, object]:
    flat = Fields(values, origin).values | Fields(values.get("text_config") or {}, origin).values
    return ignored_keys(flat, {type(config), type(config.get_text_config())})


def _refuse_unknown_overrides(
    keys: set[str], unused: Mapping[str, object], values: dict[str, object], family: Family
) -> None:
    for key in sorted(keys & unused.keys()):
        close = difflib.get_close_matches(
            key, [*FIELD_KEYS, *keys_of(CONFIG_MAPPING[values["model_type"]])], n=1
        )
        hint = f" Did you mean {close[0]!r}?" if close and close != [key] else ""
        raise KitError(f"overrides: the {family.name} family has no setting {key!r}.{hint}")


def _repair_windows(
    config: PreTrainedConfig, unused: dict[str, object], origin: str, repairs: list[str]
) -> None:
    if getattr(config, "use_sliding_window", True) is False:
        if vars(config).get("sliding_window") and "sliding_attention" not in (
            vars(config).get("layer_types") or ()
        ):
            repairs.append(
                f"sliding_window was {config.sliding_window}, though use_sliding_window is off: removed"
            )
            config.sliding_window = None
        unused |= dict.fromkeys(unused.keys() & {"sliding_window", "max_window_layers"})
    kinds = vars(config).get("layer_types") or ()
    if (
        "sliding_attention" in kinds
        and vars(config).get("sliding_window", 0) is None
        and not unused.get("layer_types")
    ):
        if not hasattr(
            config, "use_sliding_window"
        ):  # elsewhere, a layer's type may also choose its RoPE
            raise KitError(
                f"{origin}: layer_types has sliding_attention layers, but sliding_window is null."
            )
        config.layer_types = [kind.replace("sliding_", "full_") for kind in kinds]
        repairs.append(
            "layer_types had sliding_attention layers, though there is no window: made full_attention"
        )
    for key in CACHE_KEYS:
        if unused.get(key) and key in vars(config):
            delattr(config, key)
            repairs.append(
                f"{key} is ignored by this model, but would have truncated its cache: removed"
            )


def _refuse_ignored_partial_rotation(
    config: PreTrainedConfig, unused: Mapping[str, object], origin: str
) -> None:
    """A class that rotates whole heads ignores this key, but transformers' scalings do not, so the model would fail."""
    shares = [
        value
        for key, value in unused.items()
        if key.endswith("partial_rotary_factor") and value not in (None, 1)
    ]
    if shares and any(
        one.get("rope_type") in PARAMETERS.keys() - {"default"}
        for one in rope_parameters_by_type(config).values()
    ):
        raise KitError(
            f"{origin}: partial_rotary_factor is {shares[0]}, but this family rotates whole heads."
        )


def _refuse_ignored_keys(
    config: PreTrainedConfig, unused: Mapping[str, object], origin: str, family: Family
) -> None:
    ignored = {key: x for key, x in unused.items() if may_change_the_maths(key, x, config)}
    if ignored:
        settings = " and ".join(f"{key} = {value!r:.80}" for key, value in ignored.items())
        raise KitError(
            f"{origin}: {settings} changes what the model computes, and the {family.name} family "
            "does not support it. Ignoring it would give a different model. For the model that "
            f"transformers builds without it, pass overrides={dict.fromkeys(ignored)}."
        )


def _warn_of_another_class(own_type: object, family: Family, origin: str) -> None:
    if isinstance(own_type, str) and own_type in CONFIG_MAPPING and own_type != family.native_type:
        message = f"{origin}: transformers has a class of its own for {own_type}, which may compute something else"
        warn_user(f"{message} than the {family.name} family that was asked for.")


def _sources(config: PreTrainedConfig, raw: dict[str, Any], read: Fields) -> dict[str, str]:
    """Where each field of the spec came from. `read` knows that of the fields that a translator has read."""
    given = read.values | Fields(raw.get("text_config") or {}, read.origin).values
    declared, (trained, claimed), sources = keys_of(type(config)), lengths_of(config), {}
    for field, keys in FIELD_KEYS.items():
        found = [f"override {key}" for key in (field, *keys) if key in read.overrides]
        found += [read.sources[field]] if read.sources.get(field, "default") != "default" else []
        found += [f"{read.kind} {key}" for key in keys if given.get(key) is not None]
        if field == "trained_length" and trained == claimed and field not in read.sources:
            found.append("derived: as max_length")
        if found or field in read.sources or declared.intersection(keys) or "." in field:
            sources[field] = found[0] if found else "default"
    return sources
