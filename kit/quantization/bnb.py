"""bitsandbytes' layers, built as transformers would have loaded them.

The schemes are NF4 (Dettmers et al., 2023) and LLM.int8 (Dettmers et al., 2022).
"""

import importlib
import importlib.util
import logging
from collections.abc import Callable
from typing import TYPE_CHECKING

import torch
from torch import Tensor, nn
from transformers import BitsAndBytesConfig, PreTrainedModel
from transformers.pytorch_utils import Conv1D
from transformers.quantizers import AutoHfQuantizer

from kit.errors import KitError
from kit.model.changes import replace_method
from kit.model.quantized import keep_nf4_layout

if TYPE_CHECKING:
    from bitsandbytes.nn import Linear8bitLt

BNB_SCHEMES = ("nf4", "fp4", "llm.int8")
OUTLIER_THRESHOLD = 6.0


def _silence(logger: str, words: str) -> None:
    logging.getLogger(logger).addFilter(lambda record: words not in str(record.msg))


# LLM.int8 computes in fp16, and says so for every layer of every token.
_silence("bitsandbytes.autograd._functions", "will be cast")
# On import, bitsandbytes asks for a package that only its repacked weights use.
# `keep_nf4_layout` prevents those.
_silence("bitsandbytes.backends.cpu.ops", "gemm_4bit_forward")


def check_installed(scheme: str) -> None:
    if importlib.util.find_spec("bitsandbytes") is None:
        raise KitError(f'"{scheme}" needs the bitsandbytes package. "int8" and "int4" do not.')


def bnb_config(
    scheme: str, compute_dtype: torch.dtype, double_quant: bool, kept: list[str]
) -> BitsAndBytesConfig:
    """`kept` has the names of the linear layers that stay floats."""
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
    weight = linear.weight.detach().cpu()
    if isinstance(linear, Conv1D):
        weight = weight.T.contiguous()
    build = _layer_in_8_bits if config.load_in_8bit else _layer_in_4_bits
    layer = build(weight, config)
    if linear.bias is not None:
        layer.bias = nn.Parameter(linear.bias.detach().clone())
    return layer.to(linear.weight.device)  # which is what quantizes it


def _layer_in_8_bits(weight: Tensor, config: BitsAndBytesConfig) -> nn.Module:
    bnb = importlib.import_module("bitsandbytes.nn")
    rows, width = weight.shape
    options = {"has_fp16_weights": config.llm_int8_has_fp16_weight}
    threshold = config.llm_int8_threshold
    layer = bnb.Linear8bitLt(width, rows, bias=False, threshold=threshold, device="meta", **options)
    layer.weight = bnb.Int8Params(weight, requires_grad=False, **options)
    replace_method(layer, "_apply", _move_int8)
    return layer


def _layer_in_4_bits(weight: Tensor, config: BitsAndBytesConfig) -> nn.Module:
    bnb = importlib.import_module("bitsandbytes.nn")
    rows, width = weight.shape
    options = {
        "compress_statistics": config.bnb_4bit_use_double_quant,
        "quant_type": config.bnb_4bit_quant_type,
        "quant_storage": config.bnb_4bit_quant_storage,
    }
    dtype = config.bnb_4bit_compute_dtype
    layer = bnb.Linear4bit(width, rows, bias=False, compute_dtype=dtype, device="meta", **options)
    layer.weight = bnb.Params4bit(weight, requires_grad=False, module=layer, **options)
    keep_nf4_layout(layer)
    return layer


def _move_int8(
    layer: "Linear8bitLt", move: Callable[[Tensor], Tensor], recurse: bool = True
) -> nn.Module:
    """The layer multiplies by tensors beside its weight, which a parent's `to` would not move."""
    if getattr(layer.weight, "CB", None) is not None:
        layer.init_8bit_state()
    type(layer)._apply(layer, move, recurse)
    if layer.state.CB is not None and layer.state.SCB is not None:
        layer.state.CB = layer.weight.data
        layer.state.SCB = layer.state.SCB.to(layer.weight.device)
    return layer


def forget_unpacking(model: PreTrainedModel) -> None:
    """Saving reverses each step of loading, and reading bitsandbytes' tensors has no reverse.

    It needs none, because the layers write their own tensors.
    """
    conversions = getattr(model, "_weight_conversions", None)
    if not conversions:
        return
    model._weight_conversions = []
    for conversion in conversions:
        steps = getattr(conversion, "operations", ())
        if not any(type(step).__name__.startswith("Bnb") for step in steps):
            model._weight_conversions.append(conversion)


def mark_as_bnb(model: PreTrainedModel, config: BitsAndBytesConfig) -> None:
    """What transformers sets on loading, and what peft and `save_pretrained` look for."""
    model.hf_quantizer = AutoHfQuantizer.from_config(config, pre_quantized=True)
    model.is_quantized = True
    model.quantization_method = config.quant_method
    if config.load_in_8bit:
        model.is_loaded_in_8bit = True
    else:
        model.is_loaded_in_4bit = True
