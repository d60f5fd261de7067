"""The quantization of the model under an adapter: recording it, and bringing it back on floats.

The record is read from the live model, so it is the same whoever quantized that.
"""

from collections.abc import Mapping
from typing import TypedDict

import torch
from torch import Tensor, nn
from transformers import BitsAndBytesConfig

from kit.errors import KitError
from kit.model.parts import find_outer
from kit.model.quantized import is_packed, scheme_of
from kit.model.state import model_state, update_state
from kit.quantization.bnb import BNB_SCHEMES, check_installed, to_bnb
from kit.quantization.layers import Int4Linear
from kit.quantization.quantize import HELD_AS, quantize, record
from kit.training.base_weights import plain_name

INT4_PARTS = ("weight", "groups", "scales")


class QuantizationRecord(TypedDict, total=False):
    """As an adapter's settings hold it. Any other tool's scheme has only its name."""

    scheme: str
    # For the kit's schemes:
    group_size: int | None
    calibrated: bool
    # For bitsandbytes', its config and the modules that it quantized:
    settings: dict[str, object]
    modules: list[str]


def quantization_record(model: nn.Module) -> QuantizationRecord | None:
    """It is None for a float model."""
    scheme = scheme_of(model)
    if scheme is None:
        return None
    outer = find_outer(model)
    settings = outer.config.quantization_config
    if is_packed(settings):
        group_sizes = (layer.group_size for layer in _int4_layers(model).values())
        group_size = next(group_sizes, None)
        return {"scheme": scheme, "group_size": group_size, "calibrated": "calibrated" in settings}
    if scheme not in BNB_SCHEMES:
        return {"scheme": scheme}
    if isinstance(settings, dict):
        settings = BitsAndBytesConfig.from_dict(settings)
    modules = outer.named_modules()
    names = [plain_name(name) for name, module in modules if type(module).__name__ in HELD_AS]
    return {"scheme": scheme, "settings": settings.to_dict(), "modules": names}


def calibrated_weights(model: nn.Module) -> dict[str, Tensor]:
    """The int4 layers that calibration made, unless a checkpoint holds them.

    They cannot be made again from the floats, since GPTQ picks other levels on another device.
    """
    if not model_state(model).quantized_with.get("calibration"):
        return {}
    tensors: dict[str, Tensor] = {}
    for name, layer in _int4_layers(model).items():
        state = layer.state_dict()
        tensors |= {f"{name}.{part}": state[part] for part in INT4_PARTS}
    return tensors


def check_restorable(recorded: QuantizationRecord, *, has_weights: bool, adapter: str) -> None:
    """Refuse a record that does not say how to get from the floats to the adapter's base."""
    scheme = recorded["scheme"]
    needs_weights = recorded.get("calibrated") and not has_weights
    if needs_weights or scheme not in ("int8", "int4", *BNB_SCHEMES):
        kind = f"calibrated {scheme}" if needs_weights else scheme
        raise KitError(
            f"The adapter {adapter!r} was trained on a {kind} checkpoint, which cannot be made "
            "from these floats. Load it on that checkpoint, or pass quantize=False to use them."
        )


@torch.no_grad()
def restore_quantization(
    model: nn.Module,
    recorded: QuantizationRecord,
    floats: list[str],
    calibrated: Mapping[str, Tensor],
) -> None:
    """Quantize a float model as `recorded` says. The kit's schemes leave `floats` alone."""
    if recorded["scheme"] in BNB_SCHEMES:
        _restore_bnb(model, recorded)
        return
    quantize(model, recorded["scheme"], skip=floats, group_size=recorded["group_size"])
    if not calibrated:
        return
    for name, layer in _int4_layers(model).items():
        parts = {part: calibrated[f"{name}.{part}"] for part in INT4_PARTS}
        layer.load_state_dict(parts, strict=False)  # its bias is the checkpoint's
    settings = find_outer(model).config.quantization_config
    state = model_state(model)
    record(model, settings | {"calibrated": True}, dict(state.quantization_notes))
    update_state(model, quantized_with={**state.quantized_with, "calibration": "from an adapter"})


def _restore_bnb(model: nn.Module, recorded: QuantizationRecord) -> None:
    check_installed(recorded["scheme"])
    config = BitsAndBytesConfig.from_dict(dict(recorded["settings"]))
    names = [name for name, _ in model.named_modules() if name in recorded["modules"]]
    if not names:
        raise ValueError("the model has none of the layers that were quantized")
    for name in names:
        floats = model.get_submodule(name)
        model.set_submodule(name, to_bnb(floats, config).train(floats.training))
    record(model, config, {})


def _int4_layers(model: nn.Module) -> dict[str, Int4Linear]:
    modules = find_outer(model).named_modules()
    return {plain_name(name): layer for name, layer in modules if isinstance(layer, Int4Linear)}
