"""Packed layers from saved tensors."""

from typing import Any

import torch
from torch import Tensor, nn

from kit.devices import release_gaps
from kit.errors import KitError
from kit.quantization.embedding import PackedEmbedding
from kit.quantization.experts import SeparateExperts, is_fused_experts
from kit.quantization.layers import GROUP_SIZES, Int4Linear, Int8Linear, PackedLinear
from kit.quantization.report import FORMAT_VERSION, METHOD

PARTS = ("weight", "scales", "groups", "offset")


def is_packed(settings: Any) -> bool:
    """Whether a config's `quantization_config` is the kit's own."""
    if not isinstance(settings, dict) or settings.get("quant_method") != METHOD:
        return False
    if settings.get("version") != FORMAT_VERSION or settings.get("scheme") not in ("int8", "int4"):
        raise KitError(f"quantization_config {settings} comes from a later version of the kit. Upgrade it.")
    return True


def keeps_its_dtype(name: str, tensor: Tensor) -> bool:
    return not tensor.is_floating_point() or name.endswith((".scales", ".groups", ".offset"))


def restore_packed(model: Any, weights: dict[str, Tensor]) -> None:
    """Give an empty `model` a packed layer for each that `weights` holds, and take its tensors out of `weights`.

    Biases stay behind, to be loaded like any other float.
    """
    for name, module in list(model.named_modules()):
        if is_fused_experts(module) and f"{name}.down_proj.0.weight" in weights:
            model.set_submodule(name, SeparateExperts(module))
    head, embedding = model.get_output_embeddings(), model.get_input_embeddings()
    tied = head is not None and head.weight is embedding.weight
    for name, module in list(model.named_modules()):
        owner = f"{name}.table" if module is embedding else name
        if f"{owner}.scales" not in weights or not isinstance(module, nn.Linear | nn.Embedding):
            continue
        parts = {part: weights.pop(f"{owner}.{part}") for part in PARTS if f"{owner}.{part}" in weights}
        layer: Any = _build(owner, parts, module)
        if module is embedding:
            layer = PackedEmbedding(layer, embedding, tied=False)
        elif module is head and tied:
            model.set_input_embeddings(PackedEmbedding(layer, embedding, tied=True))
        model.set_submodule(name, layer)
        release_gaps(layer.weight.nbytes)


def _build(name: str, parts: dict[str, Tensor], empty: Any) -> PackedLinear:
    (rows, width), bias = empty.weight.shape, getattr(empty, "bias", None)
    found = {part: (tensor.dtype, tuple(tensor.shape)) for part, tensor in parts.items()}
    found["scales"] = (torch.float32, found["scales"][1])  # any float, after `model.to(dtype)`
    scales = {"scales": (torch.float32, (rows,))}
    offset = {"offset": (parts["offset"].dtype, (width,))} if "offset" in parts else {}
    if found == scales | offset | {"weight": (torch.int8, (rows, 1, width))}:
        return Int8Linear(bias=bias, **parts)
    for size in GROUP_SIZES:
        count = -(-width // size)
        levels = {"weight": (torch.uint8, (rows, count, size // 2)), "groups": (torch.bfloat16, (rows, count, 2))}
        if found == scales | levels:
            return Int4Linear(in_features=width, bias=bias, **parts)
    shapes = ", ".join(f"{part} {list(shape)}" for part, (_, shape) in found.items())
    raise KitError(f"The packed tensors of {name} ({shapes}) are not those of a {rows} by {width} matrix.")
