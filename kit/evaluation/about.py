"""What made a comparison, and the parts of its file that both kinds of comparison share."""

import json
import math
from collections.abc import Mapping, Sequence
from typing import Any, TypedDict

from torch import nn

from kit.errors import KitError
from kit.evaluation.fingerprints import versions
from kit.evaluation.methods import Method, first_label
from kit.evaluation.provenance import PatchFacts, model_facts, patch_facts
from kit.evaluation.sources import source_of
from kit.evaluation.store import Measurement, is_store
from kit.patches.patch import REMAP_POSITIONS, SCALE_ROPE, active_patches
from kit.writing import PathLike, replacing_file

# A saved result, as `json` reads it. `load_results` explains any entry that is of the wrong type.
Content = dict[str, Any]


class About(TypedDict):
    model: dict[str, str | list[PatchFacts] | None]
    methods: dict[str, list[PatchFacts]]  # for a method that is made for each text, the last one's
    sources: dict[str, str]  # of the methods that are functions
    versions: dict[str, str]


def labelled(
    model: nn.Module, methods: Mapping[str, Method], rows: Sequence[list[Measurement]]
) -> dict[str, list[Measurement]]:
    """`rows` has the measurements of the model as it is, and then those of each method."""
    names = {patch["name"] for row in rows for one in row for patch in one.patches}
    first = first_label(model, not names.isdisjoint({SCALE_ROPE, REMAP_POSITIONS}))
    return dict(zip([first, *methods], rows, strict=True))


def describe(
    model: nn.Module, methods: Mapping[str, Method], rows: Mapping[str, list[Measurement]]
) -> About:
    return {
        "model": {**model_facts(model), "patches": patch_facts(active_patches(model))},
        "methods": {label: list(row[-1].patches) for label, row in rows.items()},
        "sources": {label: source_of(one) for label, one in methods.items() if callable(one)},
        "versions": versions(),
    }


def saved_about(content: Content) -> About:
    return {
        "model": dict(content["model"]),
        "methods": dict(content["methods"]),
        "sources": dict(content.get("sources", {})),
        "versions": dict(content["versions"]),
    }


def write_result(path: PathLike, content: Content) -> None:
    with replacing_file(path) as staged:
        if is_store(path):
            raise KitError(
                f"{path} is a store, and saving there would erase its measurements. Pass another "
                'path, such as "result.json".'
            )
        staged.write_text(json.dumps(_finite(content), indent=2, allow_nan=False), "utf-8")


def _finite(value: object) -> object:
    """JSON has neither NaN nor infinity, so those become null and "inf"."""
    match value:
        case dict():
            return {key: _finite(item) for key, item in value.items()}
        case list() | tuple():
            return list(map(_finite, value))
        case float() if not math.isfinite(value):
            return None if math.isnan(value) else str(value)
    return value
