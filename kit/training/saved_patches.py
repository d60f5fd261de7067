"""Reading the remapping and the ablations in a model's config or an adapter's settings."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from torch import nn
from transformers import PreTrainedConfig

from kit.config.own_keys import ABLATIONS_KEY, REMAPPING_KEY
from kit.errors import KitError
from kit.model.layers import attention_layers
from kit.model.parts import attention_modules
from kit.patches.ablate_heads import ablate_heads
from kit.patches.remap_positions import remap_patch
from kit.patches.stated_length import saved_length
from kit.rope.from_config import lengths_of, supported_length
from kit.rope.remapping import Remapping, new_remapping


@dataclass(frozen=True)
class SavedPatches:
    """`ablations` has the (layer, head) pairs of each `ablate_heads` patch, by its name."""

    remapping: Remapping | None = None
    ablations: Mapping[str, list[tuple[int, int]]] = field(default_factory=dict)

    def __bool__(self) -> bool:
        return bool(self.remapping or self.ablations)


def read_patches(values: object, config: PreTrainedConfig, origin: str) -> SavedPatches:
    """The patches whose keys `values` has. `config` is the model's text config."""
    if not isinstance(values, Mapping):
        raise KitError(f"{origin}: the record of its patches is damaged.")
    options = values.get(REMAPPING_KEY) or {}
    named = values.get(ABLATIONS_KEY) or {}
    try:
        if not (isinstance(options, Mapping) and isinstance(named, Mapping)):
            raise TypeError("each must be an object")
        remapping = new_remapping(lengths_of(config)[0] or 0, **options) if options else None
        ablations = {}
        for name, pairs in named.items():
            ablations[name] = [(int(layer), int(head)) for layer, head in pairs]
    except (KitError, TypeError, ValueError) as error:
        message = f"{origin}: {REMAPPING_KEY} or {ABLATIONS_KEY} is damaged: {error}"
        raise KitError(message) from error
    return SavedPatches(remapping, ablations)


def restore_patches(model: nn.Module, saved: SavedPatches, layers: range | None = None) -> None:
    """Apply `saved`. If `model` is a part of the saved model, `layers` are those that it has."""
    if layers is not None and not (layers and attention_modules(model)):
        return
    if saved.remapping and (layers is None or _sees_past(model, saved.remapping.window)):
        remap_patch(model, length=saved_length(saved.remapping), **saved.remapping.options)._apply()
    for name, pairs in saved.ablations.items():
        if layers is not None:
            pairs = [(layer - layers.start, head) for layer, head in pairs if layer in layers]
        ablate_heads(model, pairs, name=name)


def _sees_past(model: nn.Module, window: int) -> bool:
    windows = [layer.window for layer in attention_layers(model)]
    return any(not own or own > window for own in windows)


def extended_length(config: PreTrainedConfig, remapping: Remapping | None) -> float:
    """How far a scaling or a remapping reaches past the trained length, or 0 if neither does."""
    trained = lengths_of(config)[0]
    reach = max(supported_length(config), remapping.reach if remapping else 0)
    return reach if trained is not None and reach > trained else 0
