"""Which quantization a load ends with: the checkpoint's, the caller's, or an adapter's."""

from dataclasses import dataclass

from transformers.quantizers.auto import AUTO_QUANTIZATION_CONFIG_MAPPING

from kit.errors import KitError, check_choice
from kit.loading.request import Request
from kit.model.quantized import is_packed, scheme_in
from kit.quantization.bnb import BNB_SCHEMES
from kit.quantization.quantize import SCHEMES
from kit.training.base_quantization import check_restorable
from kit.training.load_adapter import SavedAdapter


@dataclass(frozen=True)
class QuantizationPlan:
    """At most one field is set. With none, the weights stay as transformers reads them."""

    packed: str | None = None  # the checkpoint's scheme, if it goes on the kit's packed layers
    scheme: str | None = None  # the scheme to apply to the checkpoint's floats
    as_in_training: bool = False  # whether they are to be quantized as the adapter's base was

    @property
    def quantizes(self) -> bool:
        return self.scheme is not None or self.as_in_training


def plan_quantization(request: Request, adapter: SavedAdapter | None) -> QuantizationPlan:
    """A quantized checkpoint is the caller's choice over the adapter's, as `quantize` is."""
    wanted = request.quantize
    if wanted is not None and wanted is not False:
        check_choice("quantize", wanted, SCHEMES)

    saved = scheme_in(request.quantization_config) or request.opened.translation.quantization
    if saved:
        return _plan_for_quantized(request, saved)
    if adapter and adapter.quantization and wanted in (None, adapter.quantization["scheme"]):
        _check_as_in_training(request, adapter)
        return QuantizationPlan(as_in_training=True)
    return QuantizationPlan(scheme=wanted or None)


def _plan_for_quantized(request: Request, saved: str) -> QuantizationPlan:
    settings = request.quantization_config
    # ChatGLM's checkpoints have no quantization_config.
    goes_on_packed_layers = not settings or is_packed(settings)
    if request.quantize not in (None, saved):
        raise KitError(
            f"This checkpoint is already quantized to {saved}. Load it without quantize=."
        )
    if goes_on_packed_layers:
        return QuantizationPlan(packed=saved)
    if saved not in BNB_SCHEMES and saved not in AUTO_QUANTIZATION_CONFIG_MAPPING:
        # transformers would only warn, and take the weights for floats.
        raise KitError(
            f"quantization_config names the method {saved!r}, which transformers cannot read."
        )
    return QuantizationPlan()


def _check_as_in_training(request: Request, adapter: SavedAdapter) -> None:
    if request.quantize is None:
        has_weights = bool(adapter.calibrated_weights)
        check_restorable(adapter.quantization, has_weights=has_weights, adapter=adapter.name)
    if request.placement:
        raise KitError(
            f"The adapter {adapter.name!r} was trained on {adapter.quantization['scheme']} "
            "weights, which device_map cannot place. Leave it out, or pass quantize=False to use "
            "floats."
        )
