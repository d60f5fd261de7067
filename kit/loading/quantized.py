"""What to do about quantization, decided before any weight is fetched."""

import importlib.util

from kit.config.spec import ModelSpec
from kit.errors import KitError, check_choice
from kit.loading.layouts import is_chatglm
from kit.quantization.report import scheme_in
from kit.quantization.restoring import is_packed
from kit.quantization.schemes import SCHEMES

# What transformers reads each kind of checkpoint with.
PACKAGES = {
    "aqlm": "aqlm",
    "awq": "gptqmodel",
    "compressed-tensors": "compressed_tensors",
    "fp4": "bitsandbytes",
    "gptq": "gptqmodel",
    "hqq": "hqq",
    "llm.int8": "bitsandbytes",
    "nf4": "bitsandbytes",
    "torchao": "torchao",
}


def plan_quantization(spec: ModelSpec, wanted: str | None) -> tuple[str | None, str | None]:
    """The scheme of the checkpoint, if it goes on the kit's packed layers; and the scheme still to apply."""
    settings = spec._settings.get("quantization_config")
    packed = is_packed(settings)
    saved = scheme_in(settings) or (spec.quantization if is_chatglm(spec) else None)
    if wanted is not None and check_choice("quantize", wanted, SCHEMES) != saved and saved:
        raise KitError(f"This checkpoint is already quantized to {saved}. Load it without quantize=.")
    if settings and not packed:
        _check_readable(str(saved), settings.get("quant_method"))
    return (saved if packed or not settings else None), (None if saved else wanted)


def _check_readable(scheme: str, method: str | None) -> None:
    from transformers.quantizers.auto import AUTO_QUANTIZATION_CONFIG_MAPPING

    if scheme in PACKAGES:
        if importlib.util.find_spec(PACKAGES[scheme]) is None:
            raise KitError(f"This checkpoint is quantized with {scheme}, which needs the {PACKAGES[scheme]} package.")
    elif method not in AUTO_QUANTIZATION_CONFIG_MAPPING:  # transformers would only warn, and take it for floats
        raise KitError(f"quantization_config names the method {method!r}, which transformers cannot read.")
