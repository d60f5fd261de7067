"""`read_spec`: find a config, choose its translator, and refuse what would be silently wrong."""

import difflib
import os
import re
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from kit.checkpoint import Checkpoint, open_checkpoint
from kit.config.fields import Fields
from kit.config.presets import PRESETS, find_preset, preset_fields
from kit.config.registry import Family, find_family, recognise, refuse_foreign
from kit.config.spec import ModelSpec
from kit.errors import KitError

# A key with such a name, switched on and read by no translator, means the model computes something else.
CHANGES_THE_MATHS = re.compile(
    r"(^|_)(rope|rotary|alibi|ntk|logn|softcap(ping)?|window|experts|multiplier|qk_(layer)?norm|clip_qkv"
    r"|scale_(emb|depth)|logit_scale|(attention|qkv|mlp)_bias|layer_types)(_|$)"
)


def read_spec(
    source: Any,
    *,
    family: str | None = None,
    revision: str | None = None,
    token: str | bool | None = None,
    overrides: Mapping[str, Any] | None = None,
) -> ModelSpec:
    """Translate the config of `source`: a Hub id, a folder, a JSON file, a preset, a dict, or a model or its config.

    `family` names the translator where the config does not, or the preset for a folder with no config.json.
    `overrides` replaces values, named as in the config or as fields of `ModelSpec`; None removes one. No weights
    are read.
    """
    if overrides is not None and not isinstance(overrides, Mapping):
        raise KitError(f"overrides must be a dict; got {overrides!r}.")
    if isinstance(source, ModelSpec):
        if family or overrides:
            raise KitError("family and overrides apply to a config, and this is a spec already.")
        return source
    preset = find_preset(family)
    chosen = None if family is None else find_family(PRESETS[preset][0] if preset else family)
    source, checkpoint = getattr(source, "config", source), None
    if isinstance(source, Mapping) or hasattr(source, "to_dict"):
        fields = Fields(source if isinstance(source, Mapping) else source.to_dict(), "config", overrides)
    elif (named := find_preset(source)) and not os.path.exists(source):
        fields, own = preset_fields(named, overrides)
        return _translate(fields, chosen or find_family(own), "preset")
    else:
        checkpoint = open_checkpoint(source, revision, token)
        if checkpoint.is_local and checkpoint.find(checkpoint.config_name) is None:
            fields, own = preset_fields(_stand_in(checkpoint, family), overrides)
            return _translate(fields, find_family(own), "preset")
        fields = Fields(_config_of(checkpoint), f"{checkpoint.name}/{checkpoint.config_name}", overrides)
    return _translate(fields, *((chosen, "given") if chosen else recognise(fields, checkpoint)))


def preset_for(family: str | None) -> str | None:
    """The preset that stands in for a missing config.json, given a loader's `family`."""
    return None if family is None else find_preset(family) or find_family(family).preset


def _config_of(checkpoint: Checkpoint) -> dict[str, Any]:
    try:
        return checkpoint.config()
    except KitError as error:
        if "/" in checkpoint.name or not (close := difflib.get_close_matches(checkpoint.name.lower(), PRESETS, 1, 0.8)):
            raise
        raise KitError(f"{error} Did you mean the preset {close[0]!r}?") from error


def _stand_in(checkpoint: Checkpoint, family: str | None) -> str:
    if (preset := preset_for(family)) is None:
        raise KitError(
            f"Found no {checkpoint.config_name} in {checkpoint.name!r}. If it holds the weights of a preset, name "
            f"that with family=. The presets are {', '.join(PRESETS)}."
        )
    return preset


def _translate(fields: Fields, family: Family, evidence: str) -> ModelSpec:
    if family.rewrite is not dict:
        try:
            fields = fields.rewritten(family.rewrite)
        except (KeyError, TypeError, ValueError) as error:
            raise fields.error(f"the {family.name} family's translate failed: {error!r}") from error
    refuse_foreign(fields)
    fields.used.update(("model_type", "architectures"))
    spec = family.translate(fields)
    for key, value in fields.unused().items():
        if value and CHANGES_THE_MATHS.search(key):
            raise fields.error(
                f"{key} = {value!r} changes what the model computes, and the {family.name} family does not support "
                f"it. To do without it, pass overrides={{{key!r}: None}}."
            )
        if key in fields.overrides and value is not None:
            close = difflib.get_close_matches(key, [*fields.used, *fields.sources], n=1)
            hint = f" Did you mean {close[0]!r}?" if close and close != [key] else ""
            raise KitError(f"overrides: the {family.name} family has no setting {key!r}.{hint}")
    sources = fields.sources | {"family": evidence}
    return replace(spec, family=family.name, sources=sources, unused=tuple(sorted(fields.unused())))
