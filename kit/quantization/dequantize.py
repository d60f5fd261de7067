"""From a quantized model, or its embedding and head, back to floats."""

from typing import Any

import torch
from peft.utils.integrations import dequantize_module_weight
from torch import nn
from transformers import PreTrainedModel

from kit.internals import placed_like
from kit.model.changes import ABSENT, edit_config
from kit.model.parts import hidden_dtype
from kit.model.state import update_state
from kit.quantization.experts import SeparateExperts, as_linear
from kit.quantization.layers import PackedEmbedding, PackedLinear
from kit.quantization.quantize import HELD_AS

MARKS = (
    "hf_quantizer",
    "is_quantized",
    "quantization_method",
    "is_loaded_in_4bit",
    "is_loaded_in_8bit",
)


def dequantize(outer: PreTrainedModel) -> None:
    """Give a transformers model ordinary layers with the weights that its quantized ones stand for."""
    dtype = hidden_dtype(outer)
    dequantize_vocabulary(outer)
    for name, module in reversed(
        list(outer.named_modules())
    ):  # an expert's layers before the expert
        if type(module).__name__ in HELD_AS:
            outer.set_submodule(name, _as_floats(module, dtype))
        elif isinstance(module, SeparateExperts):
            outer.set_submodule(name, module.fused())
    for mark in (*MARKS, "_weight_conversions"):
        vars(outer).pop(mark, None)
    update_state(outer, quantization_notes={}, quantized_with={}, loaded_as_floats=())
    edit_config(outer, {"quantization_config": ABSENT}, outer=True)


def dequantize_vocabulary(outer: PreTrainedModel) -> None:
    dequantize_head(outer)
    if (
        isinstance(embedding := outer.get_input_embeddings(), PackedEmbedding)
        and not embedding.tied
    ):
        outer.set_input_embeddings(placed_like(embedding, embedding.unpacked()))


def dequantize_head(outer: PreTrainedModel) -> None:
    """Hold a packed head as frozen floats, and with it a tied embedding. One under an adapter stays packed."""
    head, embedding = outer.get_output_embeddings(), outer.get_input_embeddings()
    if not isinstance(head, PackedLinear) or hasattr(embedding, "base_layer"):
        return
    floats = _as_floats(head, hidden_dtype(outer))
    if isinstance(embedding, PackedEmbedding) and embedding.tied:
        outer.set_input_embeddings(embedding := placed_like(embedding, embedding.unpacked()))
        embedding.weight = floats.weight
    outer.set_output_embeddings(floats)


@torch.no_grad()
def _as_floats(layer: Any, dtype: torch.dtype) -> nn.Module:
    weight = (
        layer.dequantize() if isinstance(layer, PackedLinear) else dequantize_module_weight(layer)
    )
    linear = as_linear(
        weight.to(dtype).contiguous(), None if layer.bias is None else layer.bias.to(dtype)
    )
    linear.weight.requires_grad_(False)
    return placed_like(layer, linear).train(layer.training)
