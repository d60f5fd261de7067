"""What any tool needs to know of a quantized model: its scheme, and how to keep it differentiable."""

from typing import Any

from torch import nn

from kit.errors import KitError
from kit.model.parts import find_outer

METHOD, PACKED_VERSION = (
    "kit",
    1,
)  # in the quantization_config of a model with the kit's packed layers


def scheme_in(settings: Any) -> str | None:
    """The scheme of a config's `quantization_config`."""
    if not settings:
        return None
    settings = settings if isinstance(settings, dict) else settings.to_dict()
    method = settings.get("quant_method", "unknown")
    if settings.get("load_in_4bit") or settings.get("load_in_8bit"):
        return (
            settings.get("bnb_4bit_quant_type", "fp4")
            if settings.get("load_in_4bit")
            else "llm.int8"
        )
    method = str(getattr(method, "value", method))
    return settings["scheme"] if method == METHOD else method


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
    """Stop bitsandbytes from repacking 4-bit weights, as it does in the first eval pass on a CPU with AVX512-BF16.

    A repacked layer passes no gradient back and dequantizes wrongly, and repacking fails at some widths.
    """
    layers: list[Any] = [
        module for module in model.modules() if hasattr(module, "support_avx512bf16_for_cpu")
    ]
    if any(
        getattr(getattr(layer.weight, "quant_state", None), "packing_format_for_cpu", False)
        for layer in layers
    ):
        raise KitError(
            "bitsandbytes has repacked this model's 4-bit weights for inference on this CPU, so it cannot be trained. "
            "Load it again with kit.load, which prevents that."
        )
    for layer in layers:
        layer.support_avx512bf16_for_cpu = False
