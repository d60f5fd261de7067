"""`read_spec`: a model's description, from its config alone."""

from collections.abc import Mapping
from typing import Any

from kit.config.spec import ModelSpec
from kit.errors import KitError


def read_spec(
    source: Any,
    *,
    family: str | None = None,
    revision: str | None = None,
    token: str | bool | None = None,
    overrides: Mapping[str, Any] | None = None,
) -> ModelSpec:
    """Describe the model of `source`: a Hub id, a folder, a JSON file, a preset, a dict, or a model or its config.

    `family` names the architecture where the config does not, or the preset for a folder with no config.json.
    `overrides` replaces values, named as in the config or as fields of `ModelSpec`; None removes one. No weights
    are read.
    """
    # These import torch and transformers, which takes seconds, so they wait for the first call.
    from kit.config.describe import describe
    from kit.config.open_config import open_config

    if not isinstance(source, ModelSpec):
        return describe(open_config(source, family=family, revision=revision, token=token, overrides=overrides))
    if family or overrides:
        raise KitError("family= and overrides= apply to a config, but this source is already a spec.")
    return source
