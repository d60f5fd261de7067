"""From a quantized model, or its embedding and head, back to floats."""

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

# What transformers and `quantize` set on a quantized model.
MARKS = (
    "hf_quantizer",
    "is_quantized",
    "quantization_method",
    "is_loaded_in_4bit",
    "is_loaded_in_8bit",
    "_weight_conversions",
)


def dequantize(outer: PreTrainedModel) -> None:
    """Give `outer` ordinary layers, with the weights that its quantized ones stand for."""
    dtype = hidden_dtype(outer)
    dequantize_vocabulary(outer)
    # In reverse, so that the experts' layers are floats by the time that they are fused.
    for name, module in reversed(list(outer.named_modules())):
        if type(module).__name__ in HELD_AS:
            outer.set_submodule(name, _as_floats(module, dtype))
        elif isinstance(module, SeparateExperts):
            outer.set_submodule(name, module.fused())
    for mark in MARKS:
        vars(outer).pop(mark, None)
    update_state(outer, quantization_notes={}, quantized_with={}, loaded_as_floats=())
    edit_config(outer, {"quantization_config": ABSENT}, outer=True)


def dequantize_vocabulary(outer: PreTrainedModel) -> None:
    dequantize_head(outer)
    embedding = outer.get_input_embeddings()
    if isinstance(embedding, PackedEmbedding) and not embedding.tied:
        outer.set_input_embeddings(placed_like(embedding, embedding.unpacked()))


def dequantize_head(outer: PreTrainedModel) -> None:
    """Hold a packed head as frozen floats, and with it a tied embedding.

    Both stay packed if either is under an adapter.
    """
    head = outer.get_output_embeddings()
    embedding = outer.get_input_embeddings()
    if not isinstance(head, PackedLinear) or hasattr(embedding, "base_layer"):
        return
    float_head = _as_floats(head, hidden_dtype(outer))
    if isinstance(embedding, PackedEmbedding) and embedding.tied:
        float_embedding = placed_like(embedding, embedding.unpacked())
        float_embedding.weight = float_head.weight
        outer.set_input_embeddings(float_embedding)
    outer.set_output_embeddings(float_head)


@torch.no_grad()
def _as_floats(layer: nn.Linear, dtype: torch.dtype) -> nn.Module:
    """`layer` is one of the kit's, or one of bitsandbytes'."""
    if isinstance(layer, PackedLinear):
        weight = layer.dequantize()
    else:
        weight = dequantize_module_weight(layer)
    bias = None if layer.bias is None else layer.bias.to(dtype)
    linear = as_linear(weight.to(dtype).contiguous(), bias)
    linear.weight.requires_grad_(False)
    return placed_like(layer, linear).train(layer.training)
