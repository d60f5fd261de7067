"""`open_config`: find a config, translate it if it is foreign, and hand it to transformers."""

import copy
import difflib
import os
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from typing import TypeAlias

from torch import nn
from transformers import CONFIG_MAPPING, PreTrainedConfig

from kit.checkpoint import Checkpoint, open_checkpoint
from kit.config.fields import (
    Fields,
    Values,
    flattened,
    nested,
    with_whole_numbers,
    without,
    without_nulls,
)
from kit.config.foreign import Translation
from kit.config.ignored_keys import (
    find_ignored,
    refuse_ignored_maths,
    refuse_ignored_partial_rotation,
    repair_windows,
)
from kit.config.native import keys_of, native_config, text_config_class
from kit.config.overrides import FIELD_KEYS, as_config_keys, overridden
from kit.config.own_keys import check_own_keys, with_alterations
from kit.config.presets import PRESETS, find_preset
from kit.config.registry import Family, find_family, recognise
from kit.errors import KitError, warn_user
from kit.model.state import model_state
from kit.rope.from_config import lengths_of

# A Hub id, a path or a preset; a config's values; or transformers' config, or a model that has one.
ConfigSource: TypeAlias = str | os.PathLike | Checkpoint | Values | PreTrainedConfig | nn.Module

# These name code to run. transformers would fetch a kernel that they name from the Hub.
CODE_KEYS = re.compile(r"auto_map|_?(attn|experts)_implementation(_internal)?")


@dataclass(frozen=True)
class OpenedConfig:
    """transformers' `config` for a model, and how it was arrived at.

    `sources` and `unused` are as in `ModelSpec`.
    """

    config: PreTrainedConfig
    family: str
    origin: str
    translation: Translation
    sources: Mapping[str, str]
    unused: tuple[str, ...]
    repairs: tuple[str, ...]


@dataclass(frozen=True)
class _RawConfig:
    """A config as it was found."""

    values: Values
    origin: str  # what error messages call it
    checkpoint: Checkpoint | None = None
    preset: str | None = None
    is_built: bool = False  # it comes from transformers' own object


def open_config(
    source: ConfigSource,
    *,
    family: str | None = None,
    revision: str | None = None,
    token: str | bool | None = None,
    overrides: Values | None = None,
) -> OpenedConfig:
    """The arguments are those of `read_spec`. `source` may also be a `Checkpoint`."""
    if overrides is not None and not isinstance(overrides, Mapping):
        raise KitError(f"overrides must be a dict; got {overrides!r}.")
    overrides = with_whole_numbers(overrides or {})
    chosen = None if family is None else _family_named(family)
    raw = _find(source, preset_for(family), revision, token)

    if raw.preset is not None:
        chosen = chosen or _family_named(raw.preset)
        evidence = "preset"
    elif chosen is not None:
        evidence = "given"
    else:
        chosen, evidence = recognise(Fields(raw.values, raw.origin, overrides), raw.checkpoint)
    return _open(raw, overrides, chosen, evidence)


def preset_for(family: str | None) -> str | None:
    """The preset that stands in for a missing config.json, given a loader's `family`."""
    if family is None:
        return None
    return find_preset(family) or find_family(family).preset


def _family_named(name: str) -> Family:
    """`name` is that of a family or of a preset."""
    preset = find_preset(name)
    return find_family(PRESETS[preset].family if preset else name)


def _find(
    source: ConfigSource, stand_in: str | None, revision: str | None, token: str | bool | None
) -> _RawConfig:
    """`stand_in` is the preset for a folder that has no config."""
    if isinstance(source, Checkpoint):
        return _from_checkpoint(source, stand_in)
    config: PreTrainedConfig = getattr(source, "config", source)
    if isinstance(config, Mapping):
        return _RawConfig(config, "config")
    if hasattr(config, "to_dict"):
        values = config.to_dict()
        if isinstance(source, nn.Module):
            # The first rank of a split model has a config for its own layers only.
            values.get("text_config", values).update(model_state(source).whole_config or {})
        return _RawConfig(values, "config", is_built=isinstance(config, PreTrainedConfig))
    preset = find_preset(source)
    if preset is not None and not os.path.exists(str(source)):
        return _from_preset(preset)
    return _from_checkpoint(open_checkpoint(source, revision, token), stand_in)


def _from_preset(name: str) -> _RawConfig:
    preset = PRESETS[name]
    return _RawConfig({**preset.values, "dtype": preset.dtype}, f"preset {name}", preset=name)


def _from_checkpoint(checkpoint: Checkpoint, stand_in: str | None) -> _RawConfig:
    if checkpoint.is_local and checkpoint.find(checkpoint.config_name) is None:
        if stand_in is not None:
            return _from_preset(stand_in)
        if checkpoint.other_kind() is None:
            raise KitError(
                f"Found no {checkpoint.config_name} in {checkpoint.name!r}. "
                "If it holds the weights of a preset, name that with family=. "
                f"The presets are {', '.join(PRESETS)}."
            )
    try:
        values = checkpoint.config()
    except KitError as error:
        close = difflib.get_close_matches(checkpoint.name.lower(), PRESETS, n=1, cutoff=0.8)
        if close and "/" not in checkpoint.name:
            raise KitError(f"{error} Did you mean the preset {close[0]!r}?") from error
        raise
    return _RawConfig(values, f"{checkpoint.name}/{checkpoint.config_name}", checkpoint)


def _open(raw: _RawConfig, overrides: Values, family: Family, evidence: str) -> OpenedConfig:
    origin = raw.origin
    own_type = raw.values.get("model_type")
    is_translated = family.is_translated or own_type not in family.model_types
    is_foreign = is_translated and raw.preset is None
    raw = _rewritten(raw, family)

    fields = Fields(raw.values, origin, overrides, kind="preset" if raw.preset else "key")
    translation = family.translate(fields) if family.translate else Translation()
    values = {
        **translation.defaults,
        **without(raw.values, *fields.used),
        **without_nulls(translation.values),
        "model_type": family.native_type,
    }
    values, overridden_keys = _with_overrides(values, without(overrides, *fields.used), origin)
    check_own_keys(values, origin)
    config = native_config(_without_code(values), origin)
    if "eos_token_id" in translation.values and values.get("eos_token_id") is None:
        config.eos_token_id = None  # GlmConfig puts GLM-4's in place of None

    text_config = config.get_text_config()
    ignored = find_ignored(values, config, origin)
    _refuse_unknown_overrides(overridden_keys & ignored.keys(), family)
    repairs = repair_windows(text_config, ignored, origin)
    refuse_ignored_partial_rotation(text_config, ignored, origin)
    # A config that transformers has built already describes the model that transformers makes.
    if is_foreign or not raw.is_built:
        refuse_ignored_maths(text_config, ignored, origin, family.name)
    if is_foreign:
        _warn_of_another_class(own_type, family, origin)
        for key in ignored.keys() - {"_name_or_path"}:
            vars(config).pop(key, None)

    sources = _sources(text_config, raw, fields) | {"family": evidence}
    code_keys = filter(CODE_KEYS.fullmatch, fields.values)
    return OpenedConfig(
        config=with_alterations(config),
        family=config.model_type if family.name == family.native_type else family.name,
        origin=origin,
        translation=translation,
        sources=sources,
        unused=tuple(sorted({*ignored, *code_keys})),
        repairs=tuple(repairs),
    )


def _rewritten(raw: _RawConfig, family: Family) -> _RawConfig:
    """`raw` after a registered family's function, which gets a copy that it may change."""
    values = with_whole_numbers(copy.deepcopy(dict(raw.values)))
    try:
        return replace(raw, values=with_whole_numbers(family.rewrite(values)))
    except (KeyError, TypeError, ValueError) as error:
        raise KitError(
            f"{raw.origin}: the {family.name} family's translate failed: {error!r}"
        ) from error


def _without_code(values: Values) -> dict[str, object]:
    return {
        key: _without_code(value) if isinstance(value, Mapping) else value
        for key, value in values.items()
        if not CODE_KEYS.fullmatch(str(key))
    }


def _with_overrides(
    values: dict[str, object], overrides: Values, origin: str
) -> tuple[dict[str, object], set[str]]:
    """The new values, and the keys that were given one.

    In a multimodal config, the overrides are for the text.
    """
    text_values = nested(values, "text_config", origin)
    config_class = CONFIG_MAPPING[values["model_type"]]
    text_class = text_config_class(config_class, text_values)
    outer_keys = keys_of(config_class) | {"quantization_config"}
    text_keys = keys_of(text_class)
    overrides = as_config_keys(overrides, outer_keys | text_keys)
    given = set(without_nulls(overrides))
    if text_class is config_class or not overrides:
        return overridden(values, overrides, text_class, origin), given

    if not text_values:
        text_values = native_config(values, origin).text_config.to_dict()
    text_values = {**text_values, **nested(overrides, "text_config", origin)}
    for_text = without(overrides, *(outer_keys - text_keys))
    for_outer = {key: value for key, value in overrides.items() if key in outer_keys}
    for_outer["text_config"] = overridden(text_values, for_text, text_class, origin)
    return values | for_outer, given


def _refuse_unknown_overrides(keys: Iterable[str], family: Family) -> None:
    key = min(keys, default=None)
    if key is None:
        return
    known = [*FIELD_KEYS, *keys_of(CONFIG_MAPPING[family.native_type])]
    close = difflib.get_close_matches(key, known, n=1)
    hint = f" Did you mean {close[0]!r}?" if close and close != [key] else ""
    raise KitError(f"overrides: the {family.name} family has no setting {key!r}.{hint}")


def _warn_of_another_class(own_type: object, family: Family, origin: str) -> None:
    if isinstance(own_type, str) and own_type in CONFIG_MAPPING and own_type != family.native_type:
        warn_user(
            f"{origin}: transformers has a class of its own for {own_type}, which may compute "
            f"something else than the {family.name} family that was asked for."
        )


def _sources(config: PreTrainedConfig, raw: _RawConfig, fields: Fields) -> dict[str, str]:
    """Where each field of the spec came from. One that the family has no key for is left out."""
    text_values = flattened(nested(raw.values, "text_config", raw.origin), raw.origin)
    stated = without_nulls(fields.values | text_values)
    declared = keys_of(type(config))
    trained, claimed = lengths_of(config)

    sources = {}
    for field, keys in FIELD_KEYS.items():
        override = next((key for key in (field, *keys) if key in fields.overrides), None)
        key = next((key for key in keys if key in stated), None)
        translated = fields.sources.get(field)
        if override is not None:
            sources[field] = f"override {override}"
        elif translated is not None and translated != "default":
            sources[field] = translated
        elif key is not None:
            sources[field] = f"{fields.kind} {key}"
        elif field == "trained_length" and trained == claimed and translated is None:
            sources[field] = "derived: as max_length"
        elif translated is not None or declared.intersection(keys) or field.startswith("rope."):
            sources[field] = "default"
    return sources
