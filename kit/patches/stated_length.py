"""The length that a model states to lm-evaluation-harness, which cuts any prompt that is longer.

The harness reads `n_positions` from the config, and otherwise `max_position_embeddings`. A
remapping and a dynamic scaling must leave the second at the trained length, so they set the first.
No model with a rotary module reads it, and it stays out of whatever is saved.
"""

import math

from torch import nn
from transformers import PreTrainedConfig

from kit.internals import STATED_LENGTH, unsaved_setting
from kit.model.changes import edit_config
from kit.model.parts import find_decoder
from kit.rope.from_config import lengths_of, rope_parameters_by_type, supported_length
from kit.rope.remapping import USUAL_REACH, Remapping


def stating(config: PreTrainedConfig, length: int) -> dict[str, object]:
    """The config values with which a model states `length`, or any more that its config claims."""
    _, claimed = lengths_of(config)
    if claimed is not None:
        length = max(length, int(supported_length(config)))
    if length == getattr(config, STATED_LENGTH, claimed):
        return {}
    return unsaved_setting(config, STATED_LENGTH, length)


def dynamic_length(config: PreTrainedConfig) -> int | None:
    """What a config with dynamic scaling states by default. None for any other."""
    kinds = {rope.get("rope_type") for rope in rope_parameters_by_type(config).values()}
    trained, _ = lengths_of(config)
    if "dynamic" not in kinds or trained is None:
        return None
    return max(USUAL_REACH * trained, int(supported_length(config)))


def state_own_length(model: nn.Module) -> None:
    """For a model with no patches yet, whose checkpoint may have a dynamic scaling."""
    config = find_decoder(model).config
    length = dynamic_length(config)
    if length is not None:
        edit_config(model, stating(config, length))


def saved_length(remapping: Remapping) -> int:
    """A save does not record `length=`, but a `factor` or a `group` shows what it was meant for."""
    trained = remapping.trained_length
    times = 0 if math.isinf(remapping.reach) else int(remapping.reach) // trained
    return max(times, USUAL_REACH) * trained
