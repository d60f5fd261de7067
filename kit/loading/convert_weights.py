"""From the tensors of a foreign checkpoint to those of the native class, as a stream."""

import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from itertools import product

import torch
from torch import Tensor
from torch.nn.functional import linear

from kit.config.spec import ModelSpec
from kit.errors import KitError
from kit.quantization.layers import GROUP_SIZES
from kit.quantization.nibbles import pack_groups

Tensors = Iterable[tuple[str, Tensor]]

CHATGLM_NAMES = {
    "transformer.embedding.word_embeddings.": "model.embed_tokens.",
    "transformer.encoder.final_layernorm.": "model.norm.",
    "transformer.encoder.layers.": "model.layers.",
    "transformer.output_layer.": "lm_head.",
    ".self_attention.dense.": ".self_attn.o_proj.",
    ".mlp.dense_h_to_4h.": ".mlp.gate_up_proj.",
    ".mlp.dense_4h_to_h.": ".mlp.down_proj.",
}
FUSED = ".self_attention.query_key_value."
EXPERT = re.compile(r"(.*\.experts)\.(\d+)\.(\w+)\.weight")
MIXTRAL_NAMES = {"w1": "gate_proj", "w3": "up_proj", "w2": "down_proj"}
PREFIX_ENCODER = "transformer.prefix_encoder."
# Buffers that old code saved, and that the native classes compute.
DISCARDED = re.compile(r"\.(inv_freq|attention\.(masked_)?bias)$")


def is_chatglm(spec: ModelSpec) -> bool:
    return spec._layout.startswith(("chatglm", "glm-4"))


def native_tensors(spec: ModelSpec, tensors: Tensors, prefix: Mapping[str, Tensor]) -> Iterator[tuple[str, Tensor]]:
    """`tensors` under native names. `prefix` holds a tuned prefix, in place of any among them."""
    encoder = {}
    tensors = _fused_experts(spec.experts.count, tensors) if spec.experts else tensors
    tensors = ((name, tensor) for name, tensor in tensors if not DISCARDED.search(name))
    for name, tensor in _repacked(spec, tensors) if is_chatglm(spec) else tensors:
        if name.startswith(PREFIX_ENCODER) and spec.prefix_length:
            encoder[name] = tensor
        elif is_chatglm(spec):
            yield from _from_chatglm(spec, name, tensor)
        else:
            yield re.sub(r"norm\.scale$", "norm.weight", name), tensor
    if prefix or encoder:
        yield from _prefix_tensors(spec, prefix or encoder)


def saved_name(spec: ModelSpec, name: str) -> str:
    """What the checkpoint would call a native tensor, for error messages."""
    if not is_chatglm(spec):
        return re.sub(r"norm\.weight$", "norm.scale", name) if spec._layout == "gpt_neox_13b" else name
    if ".prefix_" in name:
        return f"{PREFIX_ENCODER}embedding.weight"
    for theirs, ours in CHATGLM_NAMES.items():
        name = name.replace(ours, theirs)
    return re.sub(r"\.self_attn\.[qkv]_proj\.", FUSED, name)


def _from_chatglm(spec: ModelSpec, name: str, tensor: Tensor) -> Iterator[tuple[str, Tensor]]:
    native = name
    for theirs, ours in CHATGLM_NAMES.items():
        native = native.replace(theirs, ours)
    if FUSED not in name:
        yield native, tensor
        return
    rows = [heads * spec.head_dim for heads in (spec.num_heads, spec.num_kv_heads, spec.num_kv_heads)]
    if len(tensor) != sum(rows):
        raise KitError(f"{name} has {len(tensor):,} rows, where the config's heads need {sum(rows):,}.")
    parts = tensor.split(rows)
    if spec._layout.endswith("by head"):  # without multi-query attention, each head's q, k and v lie together
        parts = tuple(part.flatten(0, 1) for part in tensor.unflatten(0, (spec.num_heads, 3, -1)).unbind(dim=1))
    for letter, part in zip("qkv", parts, strict=True):
        yield native.replace(FUSED, f".self_attn.{letter}_proj."), part


def _fused_experts(count: int, tensors: Tensors) -> Iterator[tuple[str, Tensor]]:
    """Files hold three matrices for each expert, and the native classes two tensors for all of them."""
    waiting = defaultdict[str, dict[tuple[int, str], Tensor]](dict)
    complete = set(product(range(count), MIXTRAL_NAMES.values()))
    for name, tensor in tensors:
        name = name.replace(".block_sparse_moe.", ".mlp.")
        if (found := EXPERT.fullmatch(name)) is None:
            yield name, tensor
            continue
        owner, index, matrix = found.groups()
        waiting[owner][int(index), MIXTRAL_NAMES.get(matrix, matrix)] = tensor
        if waiting[owner].keys() == complete:
            held = waiting.pop(owner)
            try:
                gate, up, down = (torch.stack([held[i, one] for i in range(count)]) for one in MIXTRAL_NAMES.values())
                yield from {f"{owner}.gate_up_proj": torch.cat([gate, up], dim=1), f"{owner}.down_proj": down}.items()
            except RuntimeError as error:
                raise KitError(f"The matrices of {owner} differ in shape: {error}") from error
    for owner in waiting:
        raise KitError(f"The checkpoint does not have three matrices for each of the {count} in {owner}.")


def _repacked(spec: ModelSpec, tensors: Tensors) -> Iterator[tuple[str, Tensor]]:
    """Each integer weight and its rows' scales, which may lie in different shards, as the kit's layers save them."""
    waiting: dict[str, Tensor] = {}
    for name, tensor in tensors:
        if tensor.dtype != torch.int8 and not name.endswith(".weight_scale"):
            yield name, tensor
            continue
        if spec.quantization not in ("int4", "int8"):
            raise KitError(f"{name} is quantized, but the config has no quantization_bit. Give it in overrides=.")
        waiting[name], name = tensor, name.removesuffix("_scale")
        if {name, f"{name}_scale"} <= waiting.keys():
            levels, scale = waiting.pop(name), waiting.pop(f"{name}_scale")
            if scale.shape != levels.shape[:1]:
                raise KitError(f"{name}_scale is {list(scale.shape)}, for {len(levels):,} rows.")
            parts = {"weight": levels[:, None], "scales": scale.float()}
            for part, value in (_four_bit_parts(levels, scale) if spec.quantization == "int4" else parts).items():
                yield name.removesuffix("weight") + part, value
    for name in waiting:
        raise KitError(f"The checkpoint has only one of {name.removesuffix('_scale')} and its weight_scale.")


def _four_bit_parts(packed: Tensor, scale: Tensor) -> dict[str, Tensor]:
    """ChatGLM has two signed nibbles to a byte, the even column's in the high one, and no groups."""
    levels = torch.stack([packed >> 4, packed << 4 >> 4], dim=-1).flatten(1)
    size = max((size for size in GROUP_SIZES if levels.shape[1] % size == 0), default=GROUP_SIZES[0])
    weight, step = pack_groups(levels, size), scale.bfloat16()
    groups = torch.stack([step, torch.zeros_like(step)], dim=-1)[:, None].expand(-1, weight.shape[1], -1)
    return {"weight": weight, "groups": groups, "scales": (scale.float() / step).nan_to_num(1)}


def _prefix_tensors(spec: ModelSpec, encoder: Mapping[str, Tensor]) -> Iterator[tuple[str, Tensor]]:
    """P-tuning v2 (Liu et al., 2022). Its projection does not depend on the text, so it is applied once, here."""

    def part(name: str) -> Tensor:
        return encoder[PREFIX_ENCODER + name].float()

    try:
        table = part("embedding.weight")
        if len(encoder) > 1:
            hidden = linear(table, part("trans.0.weight"), part("trans.0.bias")).tanh()
            table = linear(hidden, part("trans.2.weight"), part("trans.2.bias"))
        layers = table.unflatten(1, (-1, 2, spec.num_kv_heads, spec.head_dim)).permute(1, 2, 3, 0, 4)
    except KeyError as error:
        raise KitError(f"The tuned prefix lacks {error.args[0]}.") from error
    except (RuntimeError, IndexError) as error:
        raise KitError(f"The tensors of {PREFIX_ENCODER[:-1]} do not fit this model: {error}") from error
    for layer, (keys, values) in enumerate(layers):
        yield f"model.layers.{layer}.self_attn.prefix_keys", keys
        yield f"model.layers.{layer}.self_attn.prefix_values", values
