"""What a result records of the model that made it."""

import json
import os
import re
from collections.abc import Iterable
from pathlib import PureWindowsPath

from torch import nn

from kit.devices import dtype_name
from kit.evaluation.sources import functions_of, source_of
from kit.model.parts import find_outer
from kit.model.quantized import scheme_of
from kit.model.state import model_state
from kit.patches.patch import Patch, active_patches

HUB_ID = re.compile(r"\w[\w.-]*/\w[\w.-]*")

# A patch's name and its options, as JSON holds them. They are only shown or written.
PatchFacts = dict[str, object]


def model_facts(model: nn.Module) -> dict[str, str | None]:
    outer = find_outer(model)
    revision = getattr(outer.config, "_commit_hash", None)
    adapter = "yes" if getattr(outer, "peft_config", None) else None
    report = model_state(model).load_report
    if report is not None and report.revision:
        revision = report.revision
    if report is not None and report.adapter:
        adapter = without_folders(report.adapter)
    return {
        "name": without_folders(outer.name_or_path) or type(outer).__name__,
        "revision": revision,
        "dtype": dtype_name(outer.dtype),
        "quantization": scheme_of(model),
        "adapter": adapter,
    }


def without_folders(name: str) -> str:
    """A Hub id as it is, and only the last part of a path, since results go to other people."""
    if HUB_ID.fullmatch(name) and not os.path.exists(name):
        return name
    return PureWindowsPath(name).name  # which splits at either kind of slash


def patch_facts(patches: Iterable[Patch]) -> list[PatchFacts]:
    """Each patch's name, the options that were given or chosen, and its functions' sources."""
    facts = []
    for patch in patches:
        sources = {role: source_of(function) for role, function in functions_of(patch).items()}
        facts.append({"name": patch.name, **patch._details, **patch._config, **sources})
    return json.loads(json.dumps(facts, default=str))


def model_caption(model: nn.Module) -> str:
    """One line, such as "EleutherAI/pythia-70m (float32), with no patches"."""
    facts = model_facts(model)
    notes = [note for note in (facts["dtype"], facts["quantization"]) if note]
    if facts["adapter"]:
        notes.append("with an adapter")
    patches = [_patch_caption(patch) for patch in active_patches(model)]
    listed = " and ".join(patches) if patches else "no patches"
    return f"{facts['name']} ({', '.join(notes)}), with {listed}"


def _patch_caption(patch: Patch) -> str:
    details = "; ".join(f"{name}: {value}" for name, value in patch._details.items())
    return f"{patch.name} ({details})"
