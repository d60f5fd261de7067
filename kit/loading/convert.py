"""From the tensors of a foreign checkpoint to those of the native class."""

import re
from collections.abc import Iterable, Iterator, Mapping, Sequence

import torch
from torch import Tensor
from torch.nn.functional import linear
from transformers import PreTrainedConfig

from kit.config.foreign import Translation
from kit.errors import KitError
from kit.quantization.layers import GROUP_SIZES, pack_groups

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
FUSED_QKV = ".self_attention.query_key_value."
PREFIX_ENCODER = "transformer.prefix_encoder."
PREFIX_TABLE = f"{PREFIX_ENCODER}embedding.weight"


def is_chatglm(translation: Translation) -> bool:
    return translation.layout.startswith(("chatglm", "glm-4"))


def chatglm_name(name: str) -> str:
    """The native name of a ChatGLM tensor. A fused one gets that of its queries."""
    for theirs, ours in CHATGLM_NAMES.items():
        name = name.replace(theirs, ours)
    return name.replace(FUSED_QKV, ".self_attn.q_proj.")


def qkv_names(fused_name: str) -> list[str]:
    """The native names of the three tensors that a fused one becomes."""
    queries = chatglm_name(fused_name)
    return [queries.replace(".q_proj.", f".{letter}_proj.") for letter in "qkv"]


def saved_name(translation: Translation, name: str) -> str:
    """What the checkpoint would call a native tensor, for error messages."""
    if translation.layout == "gpt_neox_13b":
        return re.sub(r"norm\.weight$", "norm.scale", name)
    if not is_chatglm(translation):
        return name
    if ".prefix_" in name:
        return PREFIX_TABLE
    for theirs, ours in CHATGLM_NAMES.items():
        name = name.replace(ours, theirs)
    return re.sub(r"\.self_attn\.[qkv]_proj\.", FUSED_QKV, name)


def from_chatglm(
    config: PreTrainedConfig,
    translation: Translation,
    tensors: Tensors,
    prefix: Mapping[str, Tensor],
) -> Iterator[tuple[str, Tensor]]:
    """`tensors` under native names. A separate `prefix` displaces any tuned prefix among them."""
    by_head = translation.layout.endswith("by head")
    encoder = {}
    for name, tensor in _repacked(translation.quantization, tensors):
        if name.startswith(PREFIX_ENCODER) and vars(config).get("prefix_length"):
            encoder[name] = tensor
        elif FUSED_QKV in name:
            qkv = _split_qkv(config, name, tensor, by_head=by_head)
            yield from zip(qkv_names(name), qkv, strict=True)
        else:
            yield chatglm_name(name), tensor
    if encoder and not prefix:
        yield from prefix_tensors(config, encoder)


def _split_qkv(
    config: PreTrainedConfig, name: str, tensor: Tensor, *, by_head: bool
) -> Sequence[Tensor]:
    """Without multi-query attention the rows go `by_head`: each head's q, k and v lie together."""
    q_rows = config.num_attention_heads * config.head_dim
    kv_rows = config.num_key_value_heads * config.head_dim
    rows = [q_rows, kv_rows, kv_rows]
    if len(tensor) != sum(rows):
        raise KitError(
            f"{name} has {len(tensor):,} rows, where the config's heads need {sum(rows):,}."
        )
    if not by_head:
        return tensor.split(rows)
    heads = tensor.unflatten(0, (config.num_attention_heads, 3, -1))
    return [part.flatten(0, 1) for part in heads.unbind(dim=1)]


def _repacked(scheme: str | None, tensors: Tensors) -> Iterator[tuple[str, Tensor]]:
    """`tensors`, with each integer weight and its rows' scales as the kit's layers save them.

    The two may lie in different shards, so the first waits for the second.
    """
    waiting: dict[str, Tensor] = {}
    for name, tensor in tensors:
        if tensor.dtype != torch.int8 and not name.endswith(".weight_scale"):
            yield name, tensor
            continue
        if scheme not in ("int4", "int8"):
            raise KitError(
                f"{name} is quantized, but the config has no quantization_bit. Give it in "
                "overrides=."
            )
        waiting[name] = tensor
        weight_name = name.removesuffix("_scale")
        scale_name = f"{weight_name}_scale"
        if weight_name in waiting and scale_name in waiting:
            levels = waiting.pop(weight_name)
            yield from _packed_layer(scheme, weight_name, levels, waiting.pop(scale_name))
    if waiting:
        weight_name = next(iter(waiting)).removesuffix("_scale")
        raise KitError(f"The checkpoint has only one of {weight_name} and its weight_scale.")


def _packed_layer(scheme: str, name: str, levels: Tensor, scale: Tensor) -> Tensors:
    if scale.shape != levels.shape[:1]:
        raise KitError(f"{name}_scale is {list(scale.shape)}, for {len(levels):,} rows.")
    if scheme == "int4":
        parts = _four_bit_parts(levels, scale)
    else:
        parts = {"weight": levels[:, None], "scales": scale.float()}
    layer = name.removesuffix("weight")
    return [(layer + part, tensor) for part, tensor in parts.items()]


def _four_bit_parts(packed: Tensor, scale: Tensor) -> dict[str, Tensor]:
    """ChatGLM has two signed nibbles to a byte, the even column's in the high one, and no groups.

    So every group of a row gets the same step, in bf16. The row's scale makes up for that rounding.
    """
    high = packed >> 4
    low = packed << 4 >> 4
    levels = torch.stack([high, low], dim=-1).flatten(1)
    fitting = [size for size in GROUP_SIZES if levels.shape[1] % size == 0]
    weight = pack_groups(levels, max(fitting, default=GROUP_SIZES[0]))

    step = scale.bfloat16()
    step_and_centre = torch.stack([step, torch.zeros_like(step)], dim=-1)
    groups = step_and_centre[:, None].expand(-1, weight.shape[1], -1)
    return {"weight": weight, "groups": groups, "scales": (scale.float() / step).nan_to_num(1)}


def prefix_tensors(
    config: PreTrainedConfig, encoder: Mapping[str, Tensor]
) -> Iterator[tuple[str, Tensor]]:
    """Each layer's keys and values [Hkv, P, D] from a P-tuning v2 encoder (Liu et al., 2022)."""
    try:
        table = _prefix_table(encoder)
        by_token = table.unflatten(1, (-1, 2, config.num_key_value_heads, config.head_dim))
        by_layer = by_token.permute(1, 2, 3, 0, 4)  # [layers, 2, Hkv, P, D]
    except KeyError as error:
        raise KitError(f"The tuned prefix lacks {error.args[0]}.") from error
    except (RuntimeError, IndexError) as error:
        raise KitError(
            f"The tensors of {PREFIX_ENCODER[:-1]} do not fit this model: {error}"
        ) from error
    for layer, (keys, values) in enumerate(by_layer):
        yield f"model.layers.{layer}.self_attn.prefix_keys", keys
        yield f"model.layers.{layer}.self_attn.prefix_values", values


def _prefix_table(encoder: Mapping[str, Tensor]) -> Tensor:
    """A projection does not depend on the text, so it is applied once, here."""

    def part(name: str) -> Tensor:
        return encoder[PREFIX_ENCODER + name].float()

    table = part("embedding.weight")
    if len(encoder) == 1:
        return table
    hidden = linear(table, part("trans.0.weight"), part("trans.0.bias")).tanh()
    return linear(hidden, part("trans.2.weight"), part("trans.2.bias"))
