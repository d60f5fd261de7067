"""`read_spec`: find a config, choose its translator, and refuse what would be silently wrong."""

import difflib
import re
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from kit.config.families import FAMILIES
from kit.config.fields import Fields, text
from kit.config.spec import ModelSpec
from kit.errors import KitError, check_choice
from kit.files import open_checkpoint

# A key with such a name, switched on and read by no translator, means the model computes something else.
CHANGES_THE_MATHS = re.compile(
    r"(^|_)(rope|rotary|alibi|ntk|logn|softcap(ping)?|window|experts|multiplier|qk_(layer)?norm|clip_qkv"
    r"|scale_(emb|depth)|logit_scale)(_|$)"
)

SPEC_FIELD_KEYS = {
    "num_layers": "num_hidden_layers",
    "num_heads": "num_attention_heads",
    "num_kv_heads": "num_key_value_heads",
    "trained_length": "original_max_position_embeddings",
    "max_length": "max_position_embeddings",
}


def read_spec(
    source: Any,
    *,
    family: str | None = None,
    revision: str | None = None,
    token: str | bool | None = None,
    overrides: Mapping[str, Any] | None = None,
) -> ModelSpec:
    """Translate the config of `source`: a Hub id, a folder, a JSON file, a dict, or a model or its config.

    `family` names the translator where the config does not. `overrides` replaces values, named as in the
    config or as fields of `ModelSpec`; None removes one. No weights are read.
    """
    if overrides is not None and not isinstance(overrides, Mapping):
        raise KitError(f"overrides must be a dict; got {overrides!r}.")
    overrides = {SPEC_FIELD_KEYS.get(key, key): value for key, value in (overrides or {}).items()}
    source = getattr(source, "config", source)
    if isinstance(source, Mapping) or hasattr(source, "to_dict"):
        fields = Fields(source if isinstance(source, Mapping) else source.to_dict(), "config", overrides)
    else:
        checkpoint = open_checkpoint(source, revision, token)
        fields = Fields(checkpoint.config(), f"{checkpoint.name}/{checkpoint.config_name}", overrides)

    family = _family_of(fields) if family is None else check_choice("family", family, FAMILIES)
    spec = FAMILIES[family](fields)
    for key, value in fields.unused().items():
        if value and CHANGES_THE_MATHS.search(key):
            raise fields.error(
                f"{key} = {value!r} changes what the model computes, and the {family} family does not support it. "
                f"To do without it, pass overrides={{{key!r}: None}}."
            )
        if key in overrides and value is not None:
            close = difflib.get_close_matches(key, [*fields.used, *SPEC_FIELD_KEYS], n=1)
            hint = f" Did you mean {close[0]!r}?" if close else ""
            raise KitError(f"overrides: the {family} family has no setting {key!r}.{hint}")
    return replace(spec, unused=tuple(sorted(fields.unused())))


def _family_of(fields: Fields) -> str:
    model_type = fields.get("model_type", check=text, default=None)
    if model_type in FAMILIES:
        return model_type
    if model_type is None:
        architectures = str(fields.values.get("architectures")).lower()
        for family in FAMILIES:
            if f"'{family.replace('_', '')}forcausallm'" in architectures:
                return family
    problem = "model_type is missing" if model_type is None else f"model_type {model_type!r} is not supported"
    raise fields.error(
        f"{problem}. The families are {', '.join(FAMILIES)}; pass family= if it is one of those under another name."
    )
