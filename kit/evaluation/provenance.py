"""What a result records of the model that made it."""

import os
import re
from collections.abc import Iterable
from pathlib import PureWindowsPath

from torch import nn

from kit.devices import dtype_name
from kit.model.parts import find_outer
from kit.model.quantized import scheme_of
from kit.model.state import model_state
from kit.patches.patch import Patch, active_patches

HUB_ID = re.compile(r"\w[\w.-]*/\w[\w.-]*")


def model_facts(model: nn.Module) -> dict[str, str | None]:
    outer, report = find_outer(model), model_state(model).load_report
    adapter = (report and report.adapter) or (
        "yes" if getattr(outer, "peft_config", None) else None
    )
    return {
        "name": without_folders(outer.name_or_path) or type(outer).__name__,
        "revision": (report and report.revision) or getattr(outer.config, "_commit_hash", None),
        "dtype": dtype_name(outer.dtype),
        "quantization": scheme_of(model),
        "adapter": adapter and without_folders(adapter),
    }


def without_folders(name: str) -> str:
    """A Hub id as it is, and of a path only its last part, since results are sent to other people."""
    if HUB_ID.fullmatch(name) and not os.path.exists(name):
        return name
    return PureWindowsPath(name).name  # which splits at either kind of slash


def patch_facts(patches: Iterable[Patch]) -> list[dict[str, object]]:
    """Each patch's name, with the options that were given or chosen."""
    return [{"name": patch.name, **patch._details, **patch._config} for patch in patches]


def model_caption(model: nn.Module) -> str:
    """One line, such as "EleutherAI/pythia-70m (float32), with no patches"."""
    facts = model_facts(model)
    notes = filter(
        None, (facts["dtype"], facts["quantization"], facts["adapter"] and "with an adapter")
    )
    patches = [
        f"{patch.name} ({'; '.join(f'{key}: {value}' for key, value in patch._details.items())})"
        for patch in active_patches(model)
    ]
    return f"{facts['name']} ({', '.join(notes)}), with {' and '.join(patches) or 'no patches'}"
