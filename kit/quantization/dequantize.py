"""From a quantized model back to floats."""

from typing import Any

import torch
from peft.utils.integrations import dequantize_module_weight
from torch import Tensor, nn

from kit.model.parts import hidden_dtype
from kit.patches.patch import ABSENT, edit_config
from kit.quantization.experts import SeparateExperts, as_linear
from kit.quantization.layers import PackedEmbedding, PackedLinear
from kit.quantization.report import HELD_AS

MARKS = ("hf_quantizer", "is_quantized", "quantization_method", "is_loaded_in_4bit", "is_loaded_in_8bit")


@torch.no_grad()
def dequantize(outer: Any) -> None:
    """Give a transformers model ordinary layers with the weights that its quantized ones stand for."""
    embedding = outer.get_input_embeddings()
    dtype = hidden_dtype(outer)
    packed_embedding = isinstance(embedding, PackedEmbedding)
    if packed_embedding:
        tied, weight = embedding.table is outer.get_output_embeddings(), _weight(embedding.table).to(dtype)
        outer.set_input_embeddings(nn.Embedding.from_pretrained(weight, False, embedding.padding_idx))
    for name, module in reversed(list(outer.named_modules())):  # an expert's layers before the expert
        if type(module).__name__ in HELD_AS:
            linear = as_linear(_weight(module).to(dtype).contiguous())
            linear.register_parameter("bias", None if module.bias is None else nn.Parameter(module.bias.to(dtype)))
            outer.set_submodule(name, linear.train(module.training))
        elif isinstance(module, SeparateExperts):
            outer.set_submodule(name, module.fused())
    if packed_embedding and tied:
        outer.get_output_embeddings().weight = outer.get_input_embeddings().weight
    for mark in (*MARKS, "_weight_conversions", "_kit_quantization_notes"):
        vars(outer).pop(mark, None)
    edit_config(outer, {"quantization_config": ABSENT})


def _weight(layer: nn.Module) -> Tensor:
    return layer.dequantize() if isinstance(layer, PackedLinear) else dequantize_module_weight(layer)
