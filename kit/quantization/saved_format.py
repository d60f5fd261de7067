"""Packed layers from saved tensors."""

import re
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from kit.config.empty_model import placeholder
from kit.devices import release_gaps
from kit.errors import KitError
from kit.model.parts import head_and_embedding
from kit.quantization.experts import SeparateExperts, is_fused_experts
from kit.quantization.layers import (
    GROUP_SIZES,
    Int4Linear,
    Int8Linear,
    PackedEmbedding,
    PackedLinear,
)

PARTS = ("weight", "scales", "groups", "offset")


def is_packed_part(name: str, tensor: Tensor) -> bool:
    return not tensor.is_floating_point() or name.endswith((".scales", ".groups", ".offset"))


def take_packed(empty: PreTrainedModel, weights: dict[str, Tensor]) -> dict[str, Tensor]:
    """Take the packed layers' tensors out of `weights`, and leave placeholders for the floats that they replace."""
    owners = {name.removesuffix(".scales") for name in weights if name.endswith(".scales")}
    experts = {
        match[1] for owner in owners if (match := re.fullmatch(r"(.*)\.down_proj\.0", owner))
    }
    packed = {}
    for name in list(weights):
        owner, _, part = name.rpartition(".")
        if (owner in owners and part in PARTS) or owner.rsplit(".", 2)[0] in experts:
            packed[name] = weights.pop(name)
    for name, weight in empty.named_parameters(remove_duplicate=False):
        owner, _, part = name.rpartition(".")
        if owner in experts or (part == "weight" and owners & {owner, f"{owner}.table"}):
            weights[name] = placeholder(weight)
    return packed


def restore_packed(
    model: PreTrainedModel, weights: dict[str, Tensor], empty: PreTrainedModel
) -> None:
    """Give `model` a packed layer for each in `weights`, which come from `take_packed` on `empty`."""
    for name, module in list(model.named_modules()):
        if is_fused_experts(module) and f"{name}.down_proj.0.weight" in weights:
            model.set_submodule(name, SeparateExperts(module))
    head, embedding = head_and_embedding(model)
    tied = head is not None and len({one.weight for one in head_and_embedding(empty)}) == 1
    for name, module in list(model.named_modules()):
        owner = f"{name}.table" if module is embedding else name
        if f"{owner}.scales" not in weights or not isinstance(module, nn.Linear | nn.Embedding):
            continue
        parts = {
            part: weights.pop(f"{owner}.{part}") for part in PARTS if f"{owner}.{part}" in weights
        }
        layer: Any = _build(
            owner, parts, module, weights.pop(f"{owner}.bias", getattr(module, "bias", None))
        )
        if module is embedding:
            layer = PackedEmbedding(layer, embedding, tied=False)
        elif module is head and tied:
            model.set_input_embeddings(PackedEmbedding(layer, embedding, tied=True))
        model.set_submodule(name, layer)
        release_gaps(layer.weight.nbytes)


def _build(
    name: str, parts: dict[str, Tensor], floats: nn.Linear | nn.Embedding, bias: Tensor | None
) -> PackedLinear:
    rows, width = floats.weight.shape
    found = {part: (tensor.dtype, tuple(tensor.shape)) for part, tensor in parts.items()}
    found["scales"] = (torch.float32, found["scales"][1])  # any float, after `model.to(dtype)`
    scales = {"scales": (torch.float32, (rows,))}
    offset = {"offset": (parts["offset"].dtype, (width,))} if "offset" in parts else {}
    if found == scales | offset | {"weight": (torch.int8, (rows, 1, width))}:
        return Int8Linear(bias=bias, **parts)
    for size in GROUP_SIZES:
        count = -(-width // size)
        levels = {
            "weight": (torch.uint8, (rows, count, size // 2)),
            "groups": (torch.bfloat16, (rows, count, 2)),
        }
        if found == scales | levels:
            return Int4Linear(in_features=width, bias=bias, **parts)
    shapes = ", ".join(f"{part} {list(shape)}" for part, (_, shape) in found.items())
    raise KitError(
        f"The packed tensors of {name} ({shapes}) are not those of a {rows} by {width} matrix."
    )
