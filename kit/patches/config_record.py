"""Keeping a model's remapping and ablations in its config, so that any save of it has them."""

from collections.abc import Mapping
from dataclasses import dataclass

from torch import nn

from kit.config.own_keys import ABLATIONS_KEY, FORMAT_KEY, FORMAT_VERSION, REMAPPING_KEY
from kit.model.changes import ABSENT, edit_config
from kit.model.parts import decoder_path, find_decoder

KEYS = (REMAPPING_KEY, ABLATIONS_KEY)
Record = Mapping[str, Mapping[str, object]]  # JSON for some of `KEYS`


@dataclass(frozen=True)
class OwnKeys:
    """What the config held before it had a record. The version is on a multimodal model's own."""

    values: Mapping[str, object]
    version: object


def keep_record(model: nn.Module, record: Record, own: OwnKeys | None) -> OwnKeys | None:
    """Put `record` into the config, or if it is empty, put back the config's `own` keys.

    `own` is None while the config has no record. The result is its new value.
    """
    if not record:
        if own is not None:
            _set_keys(model, own.values, own.version)
        return None
    if own is None:
        config = find_decoder(model).config
        version = getattr(decoder_path(model)[0].config, FORMAT_KEY, ABSENT)
        own = OwnKeys({key: getattr(config, key, ABSENT) for key in KEYS}, version)
    _set_keys(model, {key: record.get(key, ABSENT) for key in KEYS}, FORMAT_VERSION)
    return own


def _set_keys(model: nn.Module, values: Mapping[str, object], version: object) -> None:
    edit_config(model, values)
    edit_config(model, {FORMAT_KEY: version}, outer=True)
