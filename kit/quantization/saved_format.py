"""Packed layers from saved tensors.

transformers loads the rest of the model, with placeholders where the packed layers belong.
"""

import math

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from kit.config.empty_model import placeholder
from kit.devices import release_gaps
from kit.errors import KitError
from kit.model.parts import head_and_embedding
from kit.quantization.experts import SeparateExperts, is_fused_experts
from kit.quantization.layers import GROUP_SIZES, Int4Linear, Int8Linear, PackedEmbedding

PARTS = ("weight", "scales", "groups", "offset")
FIRST_EXPERT = ".down_proj.0"
Layout = dict[str, tuple[torch.dtype, tuple[int, ...]]]  # each tensor's dtype and shape


def is_packed_part(name: str, tensor: Tensor) -> bool:
    return not tensor.is_floating_point() or name.endswith((".scales", ".groups", ".offset"))


def take_packed(empty: PreTrainedModel, weights: dict[str, Tensor]) -> dict[str, Tensor]:
    """Take the packed layers' tensors out of `weights`, and leave placeholders for the floats."""
    layers = {name.removesuffix(".scales") for name in weights if name.endswith(".scales")}
    experts = {name.removesuffix(FIRST_EXPERT) for name in layers if name.endswith(FIRST_EXPERT)}
    packed = {}
    for name in list(weights):
        owner, _, part = name.rpartition(".")
        is_an_expert = owner.rsplit(".", 2)[0] in experts
        if is_an_expert or (owner in layers and part in PARTS):
            packed[name] = weights.pop(name)
    for name, weight in empty.named_parameters(remove_duplicate=False):
        owner, _, part = name.rpartition(".")
        is_packed = owner in layers or f"{owner}.table" in layers
        if owner in experts or (is_packed and part == "weight"):
            weights[name] = placeholder(weight)
    return packed


def restore_packed(
    model: PreTrainedModel, weights: dict[str, Tensor], empty: PreTrainedModel
) -> None:
    """Give `model` a packed layer for each in `weights`, which `take_packed` took for `empty`."""
    for name, module in list(model.named_modules()):
        if is_fused_experts(module) and f"{name}{FIRST_EXPERT}.weight" in weights:
            model.set_submodule(name, SeparateExperts(module))
    head, embedding = head_and_embedding(model)
    empty_head, empty_embedding = head_and_embedding(empty)
    tied = head is not None and empty_head.weight is empty_embedding.weight
    for name, module in list(model.named_modules()):
        owner = f"{name}.table" if module is embedding else name
        if f"{owner}.scales" not in weights or not isinstance(module, nn.Linear | nn.Embedding):
            continue
        layer = _take_layer(owner, weights, module)
        if module is not embedding:
            model.set_submodule(name, layer)
        if module is embedding or (module is head and tied):
            if not isinstance(layer, Int8Linear):
                raise KitError(f"{owner} is packed in int4, and an embedding must be in int8.")
            model.set_input_embeddings(PackedEmbedding(layer, embedding, tied=module is head))
        release_gaps(layer.weight.nbytes)


def _take_layer(
    name: str, weights: dict[str, Tensor], floats: nn.Linear | nn.Embedding
) -> Int8Linear | Int4Linear:
    """The packed layer in place of `floats`. Its tensors leave `weights`."""
    parts = {part: weights.pop(f"{name}.{part}") for part in PARTS if f"{name}.{part}" in weights}
    bias = weights.pop(f"{name}.bias", getattr(floats, "bias", None))
    rows, width = floats.weight.shape
    found = _layout_of(parts)
    if found == _int8_layout(rows, width, has_offset="offset" in parts):
        return Int8Linear(bias=bias, **parts)
    if any(found == _int4_layout(rows, width, size) for size in GROUP_SIZES):
        return Int4Linear(in_features=width, bias=bias, **parts)
    shapes = ", ".join(f"{part} {list(tensor.shape)}" for part, tensor in parts.items())
    raise KitError(
        f"The packed tensors of {name} ({shapes}) are not those of a {rows} by {width} matrix."
    )


def _layout_of(parts: dict[str, Tensor]) -> Layout:
    """`model.to(dtype)` casts the scales and the offset, so they count as fp32 in any dtype."""
    layout = {}
    for part, tensor in parts.items():
        dtype = torch.float32 if part in ("scales", "offset") else tensor.dtype
        layout[part] = (dtype, tuple(tensor.shape))
    return layout


def _int8_layout(rows: int, width: int, *, has_offset: bool) -> Layout:
    layout: Layout = {"weight": (torch.int8, (rows, 1, width)), "scales": (torch.float32, (rows,))}
    if has_offset:
        layout["offset"] = (torch.float32, (width,))
    return layout


def _int4_layout(rows: int, width: int, group_size: int) -> Layout:
    groups = math.ceil(width / group_size)
    return {
        "weight": (torch.uint8, (rows, groups, group_size // 2)),
        "groups": (torch.bfloat16, (rows, groups, 2)),
        "scales": (torch.float32, (rows,)),
    }
