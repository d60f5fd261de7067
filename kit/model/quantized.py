"""What any tool needs of a quantized model: its scheme, and how to keep it differentiable."""

from collections.abc import Mapping

from torch import nn
from transformers.quantizers.auto import AUTO_QUANTIZATION_CONFIG_MAPPING
from transformers.utils.quantization_config import QuantizationConfigMixin

from kit.errors import KitError
from kit.model.parts import find_outer

# These are in the quantization_config of a model with the kit's packed layers.
METHOD = "kit"
PACKED_VERSION = 1
MAY_REPACK = "support_avx512bf16_for_cpu"  # a switch on each 4-bit layer of bitsandbytes


class _PackedConfig(QuantizationConfigMixin):
    """Lets transformers parse the kit's settings, which lm-evaluation-harness asks it to do.

    The method has no quantizer there, so `from_pretrained` still refuses a packed checkpoint.
    """

    def __init__(self, **settings: object) -> None:
        for name, value in settings.items():
            setattr(self, name, value)


# `register_quantization_config` would raise when a notebook reloads this module.
AUTO_QUANTIZATION_CONFIG_MAPPING[METHOD] = _PackedConfig


def scheme_in(settings: Mapping[str, object] | QuantizationConfigMixin | None) -> str | None:
    """The scheme of a config's `quantization_config`."""
    if not settings:
        return None
    values = settings if isinstance(settings, Mapping) else settings.to_dict()
    if values.get("load_in_4bit"):
        return str(values.get("bnb_4bit_quant_type", "fp4"))
    if values.get("load_in_8bit"):
        return "llm.int8"
    method = values.get("quant_method", "unknown")
    name = str(getattr(method, "value", method))  # transformers holds it as an enum
    return str(values["scheme"]) if name == METHOD else name


def is_packed(settings: object) -> bool:
    """Whether a config's `quantization_config` is the kit's own."""
    if not isinstance(settings, dict) or settings.get("quant_method") != METHOD:
        return False
    if settings.get("version") != PACKED_VERSION or settings.get("scheme") not in ("int8", "int4"):
        raise KitError(
            f"quantization_config {settings} comes from a later version of the kit. Upgrade it."
        )
    return True


def packed_settings(scheme: str) -> dict[str, object]:
    return {"quant_method": METHOD, "version": PACKED_VERSION, "scheme": scheme}


def scheme_of(model: nn.Module) -> str | None:
    """The scheme that `model` is quantized with, whoever did it."""
    return scheme_in(getattr(find_outer(model).config, "quantization_config", None))


def keep_nf4_layout(model: nn.Module) -> None:
    """Stop bitsandbytes from repacking 4-bit weights in its first eval pass on an AVX512-BF16 CPU.

    A repacked layer passes no gradient back and dequantizes wrongly, and repacking fails at some
    widths.
    """
    layers = [module for module in model.modules() if hasattr(module, MAY_REPACK)]
    if any(map(_is_repacked, layers)):
        raise KitError(
            "bitsandbytes has repacked this model's 4-bit weights for inference on this CPU, so it "
            "cannot be trained. Load it again with kit.load, which prevents that."
        )
    for layer in layers:
        setattr(layer, MAY_REPACK, False)


def _is_repacked(layer: nn.Module) -> bool:
    state = getattr(layer.weight, "quant_state", None)
    return getattr(state, "packing_format_for_cpu", False)
