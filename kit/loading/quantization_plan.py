"""Which quantization a load ends with: the checkpoint's, the caller's, or an adapter's."""

from typing import Literal

from transformers.quantizers.auto import AUTO_QUANTIZATION_CONFIG_MAPPING

from kit.config.open_config import OpenedConfig
from kit.errors import KitError, check_choice
from kit.loading.request import Request
from kit.model.quantized import is_packed, scheme_in
from kit.quantization.bnb import BNB_SCHEMES
from kit.quantization.quantize import SCHEMES
from kit.training.base_quantization import check_restorable
from kit.training.load_adapter import SavedAdapter


def _saved_scheme(opened: OpenedConfig) -> str | None:
    settings = getattr(opened.config, "quantization_config", None)
    return scheme_in(settings) or opened.translation.quantization


def plan_quantization(
    opened: OpenedConfig, wanted: str | Literal[False] | None
) -> tuple[str | None, str | None]:
    """The scheme of the checkpoint, if it goes on the kit's packed layers; and the scheme still to apply."""
    settings = getattr(opened.config, "quantization_config", None)
    packed = is_packed(settings)
    saved = _saved_scheme(opened)
    if wanted is not None and wanted is not False:
        check_choice("quantize", wanted, SCHEMES)
    if saved and wanted not in (None, saved):
        raise KitError(
            f"This checkpoint is already quantized to {saved}. Load it without quantize=."
        )
    known = saved in BNB_SCHEMES or saved in AUTO_QUANTIZATION_CONFIG_MAPPING
    if settings and not (
        packed or known
    ):  # transformers would only warn, and take the weights for floats
        raise KitError(
            f"quantization_config names the method {saved!r}, which transformers cannot read."
        )
    return (saved if packed or not settings else None), (None if saved else wanted or None)


def restores_quantization(request: Request, adapter: SavedAdapter) -> bool:
    """Whether the floats are to be quantized as the adapter's base was.

    A checkpoint that is quantized already is the caller's choice, as another `quantize` is.
    """
    recorded = adapter.quantization
    is_quantized = _saved_scheme(request.opened) is not None
    if not recorded or is_quantized or request.quantize not in (None, recorded["scheme"]):
        return False
    if request.quantize is None:
        has_weights = bool(adapter.calibrated_weights)
        check_restorable(recorded, has_weights=has_weights, adapter=adapter.name)
    if request.placement:
        raise KitError(
            f"The adapter {adapter.name!r} was trained on {recorded['scheme']} weights, which "
            "device_map cannot place. Leave it out, or pass quantize=False to use floats."
        )
    return True
