"""NF4 (Dettmers et al., 2023) and LLM.int8 (Dettmers et al., 2022), as transformers would have loaded them."""

import importlib
import importlib.util
import logging
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from transformers import BitsAndBytesConfig, PreTrainedModel
from transformers.pytorch_utils import Conv1D
from transformers.quantizers import AutoHfQuantizer

from kit.errors import KitError
from kit.model.changes import replace_method
from kit.model.quantized import keep_nf4_layout

BNB_SCHEMES = ("nf4", "fp4", "llm.int8")
OUTLIER_THRESHOLD = 6.0

# LLM.int8 computes in fp16, and says so for every layer of every token.
logging.getLogger("bitsandbytes.autograd._functions").addFilter(
    lambda record: "will be cast" not in str(record.msg)
)
# On import, bitsandbytes asks for a package that only its repacked weights use. See `keep_nf4_layout`.
logging.getLogger("bitsandbytes.backends.cpu.ops").addFilter(
    lambda record: "gemm_4bit_forward" not in str(record.msg)
)


def check_installed(scheme: str) -> None:
    if importlib.util.find_spec("bitsandbytes") is None:
        raise KitError(f'"{scheme}" needs the bitsandbytes package. "int8" and "int4" do not.')


def bnb_config(
    scheme: str, compute_dtype: torch.dtype, double_quant: bool, kept: list[str]
) -> BitsAndBytesConfig:
    check_installed(scheme)
    if scheme == "llm.int8":
        return BitsAndBytesConfig(
            load_in_8bit=True, llm_int8_threshold=OUTLIER_THRESHOLD, llm_int8_skip_modules=kept
        )
    return BitsAndBytesConfig(
        load_in_4bit=True,
        bnb_4bit_quant_type="nf4",
        bnb_4bit_use_double_quant=double_quant,
        bnb_4bit_compute_dtype=compute_dtype,
        llm_int8_skip_modules=kept,
    )


def to_bnb(linear: nn.Linear | Conv1D, config: BitsAndBytesConfig) -> nn.Module:
    layers: Any = importlib.import_module("bitsandbytes.nn")
    weight = linear.weight.detach().cpu()
    if isinstance(linear, Conv1D):
        weight = weight.T.contiguous()
    sizes = (weight.shape[1], weight.shape[0], linear.bias is not None)
    if config.load_in_8bit:
        options: dict[str, object] = {"has_fp16_weights": config.llm_int8_has_fp16_weight}
        threshold = config.llm_int8_threshold
        new = layers.Linear8bitLt(*sizes, threshold=threshold, device="meta", **options)
        new.weight = layers.Int8Params(weight, requires_grad=False, **options)
        replace_method(new, "_apply", _move_int8)
    else:
        options = {
            "compress_statistics": config.bnb_4bit_use_double_quant,
            "quant_type": config.bnb_4bit_quant_type,
            "quant_storage": config.bnb_4bit_quant_storage,
        }
        new = layers.Linear4bit(
            *sizes, compute_dtype=config.bnb_4bit_compute_dtype, device="meta", **options
        )
        new.weight = layers.Params4bit(weight, requires_grad=False, module=new, **options)
        keep_nf4_layout(new)
    new.bias = None if linear.bias is None else nn.Parameter(linear.bias.detach().clone())
    return new.to(linear.weight.device)  # which is what quantizes it


def _move_int8(layer: Any, move: Callable[[Tensor], Tensor], recurse: bool = True) -> nn.Module:
    """The layer multiplies by tensors that it keeps beside its weight, which a parent's `to` would leave behind."""
    if layer.weight.CB is not None:
        layer.init_8bit_state()
    type(layer)._apply(layer, move, recurse)
    if layer.state.CB is not None:
        layer.state.CB, layer.state.SCB = layer.weight.data, layer.state.SCB.to(layer.weight.device)
    return layer


def forget_unpacking(model: PreTrainedModel) -> None:
    """Saving reverses each step of loading, and reading bitsandbytes' tensors has no reverse.

    It needs none, because the layers write their own tensors.
    """

    def unpacks(conversion: object) -> bool:
        steps = getattr(conversion, "operations", ())
        return any(type(step).__name__.startswith("Bnb") for step in steps)

    if conversions := getattr(model, "_weight_conversions", None):
        model._weight_conversions = [one for one in conversions if not unpacks(one)]


def mark_as_bnb(model: PreTrainedModel, config: BitsAndBytesConfig) -> None:
    """What transformers sets on loading, and what peft and `save_pretrained` look for."""
    model.hf_quantizer = AutoHfQuantizer.from_config(config, pre_quantized=True)
    model.is_quantized, model.quantization_method = True, config.quant_method
    setattr(model, "is_loaded_in_8bit" if config.load_in_8bit else "is_loaded_in_4bit", True)
