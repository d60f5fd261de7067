"""From the tensors of a foreign checkpoint, or of an adapter for one, to those of the native class."""

import dataclasses
import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import partial

import torch
from peft.utils.other import get_pattern_key
from torch import Tensor, nn
from torch.nn.functional import linear
from transformers import PreTrainedConfig

from kit.config.foreign import Translation
from kit.errors import KitError
from kit.quantization.layers import GROUP_SIZES, pack_groups
from kit.training.load_adapter import PREFIX, SavedAdapter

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
PREFIX_ENCODER = "transformer.prefix_encoder."
Convert = Callable[[str, Tensor], dict[str, Tensor]]


def is_chatglm(translation: Translation) -> bool:
    return translation.layout.startswith(("chatglm", "glm-4"))


def chatglm_name(name: str) -> str:
    """The native name of a ChatGLM tensor, or of the first of the three that a fused one becomes."""
    for theirs, ours in CHATGLM_NAMES.items():
        name = name.replace(theirs, ours)
    return name.replace(FUSED, ".self_attn.q_proj.")


def saved_name(translation: Translation, name: str) -> str:
    """What the checkpoint would call a native tensor, for error messages."""
    if not is_chatglm(translation):
        return (
            re.sub(r"norm\.weight$", "norm.scale", name)
            if translation.layout == "gpt_neox_13b"
            else name
        )
    if ".prefix_" in name:
        return f"{PREFIX_ENCODER}embedding.weight"
    for theirs, ours in CHATGLM_NAMES.items():
        name = name.replace(ours, theirs)
    return re.sub(r"\.self_attn\.[qkv]_proj\.", FUSED, name)


def from_chatglm(
    config: PreTrainedConfig,
    translation: Translation,
    tensors: Tensors,
    prefix: Mapping[str, Tensor],
) -> Iterator[tuple[str, Tensor]]:
    """`tensors` under native names. A tuned prefix among them is dropped if there is a separate `prefix`."""
    encoder = {}
    for name, tensor in _repacked(translation.quantization, tensors):
        if name.startswith(PREFIX_ENCODER) and vars(config).get("prefix_length"):
            encoder[name] = tensor
        elif FUSED in name:
            yield from _split_qkv(
                config, name, tensor, by_head=translation.layout.endswith("by head")
            )
        else:
            yield chatglm_name(name), tensor
    if encoder and not prefix:
        yield from prefix_tensors(config, encoder)


def _split_qkv(
    config: PreTrainedConfig, name: str, tensor: Tensor, *, by_head: bool
) -> Iterator[tuple[str, Tensor]]:
    heads, kv_heads = config.num_attention_heads, config.num_key_value_heads
    rows = [count * config.head_dim for count in (heads, kv_heads, kv_heads)]
    if len(tensor) != sum(rows):
        raise KitError(
            f"{name} has {len(tensor):,} rows, where the config's heads need {sum(rows):,}."
        )
    parts = tensor.split(rows)
    if by_head:  # without multi-query attention, each head's q, k and v lie together
        parts = tuple(
            part.flatten(0, 1) for part in tensor.unflatten(0, (heads, 3, -1)).unbind(dim=1)
        )
    for letter, part in zip("qkv", parts, strict=True):
        yield chatglm_name(name).replace(".q_proj.", f".{letter}_proj."), part


def _repacked(scheme: str | None, tensors: Tensors) -> Iterator[tuple[str, Tensor]]:
    """Each integer weight and its rows' scales, which may lie in different shards, as the kit's layers save them."""
    waiting: dict[str, Tensor] = {}
    for name, tensor in tensors:
        if tensor.dtype != torch.int8 and not name.endswith(".weight_scale"):
            yield name, tensor
            continue
        if scheme not in ("int4", "int8"):
            raise KitError(
                f"{name} is quantized, but the config has no quantization_bit. Give it in overrides=."
            )
        waiting[name], name = tensor, name.removesuffix("_scale")
        if {name, f"{name}_scale"} <= waiting.keys():
            levels, scale = waiting.pop(name), waiting.pop(f"{name}_scale")
            if scale.shape != levels.shape[:1]:
                raise KitError(f"{name}_scale is {list(scale.shape)}, for {len(levels):,} rows.")
            parts = {"weight": levels[:, None], "scales": scale.float()}
            for part, value in (
                _four_bit_parts(levels, scale) if scheme == "int4" else parts
            ).items():
                yield name.removesuffix("weight") + part, value
    for name in waiting:
        raise KitError(
            f"The checkpoint has only one of {name.removesuffix('_scale')} and its weight_scale."
        )


def _four_bit_parts(packed: Tensor, scale: Tensor) -> dict[str, Tensor]:
    """ChatGLM has two signed nibbles to a byte, the even column's in the high one, and no groups."""
    levels = torch.stack([packed >> 4, packed << 4 >> 4], dim=-1).flatten(1)
    size = max(
        (size for size in GROUP_SIZES if levels.shape[1] % size == 0), default=GROUP_SIZES[0]
    )
    weight, step = pack_groups(levels, size), scale.bfloat16()
    groups = torch.stack([step, torch.zeros_like(step)], dim=-1)[:, None].expand(
        -1, weight.shape[1], -1
    )
    return {"weight": weight, "groups": groups, "scales": (scale.float() / step).nan_to_num(1)}


def prefix_tensors(
    config: PreTrainedConfig, encoder: Mapping[str, Tensor]
) -> Iterator[tuple[str, Tensor]]:
    """P-tuning v2 (Liu et al., 2022). Its projection does not depend on the text, so it is applied once, here."""

    def part(name: str) -> Tensor:
        return encoder[PREFIX_ENCODER + name].float()

    try:
        table = part("embedding.weight")
        if len(encoder) > 1:
            hidden = linear(table, part("trans.0.weight"), part("trans.0.bias")).tanh()
            table = linear(hidden, part("trans.2.weight"), part("trans.2.bias"))
        layers = table.unflatten(1, (-1, 2, config.num_key_value_heads, config.head_dim)).permute(
            1, 2, 3, 0, 4
        )
    except KeyError as error:
        raise KitError(f"The tuned prefix lacks {error.args[0]}.") from error
    except (RuntimeError, IndexError) as error:
        raise KitError(
            f"The tensors of {PREFIX_ENCODER[:-1]} do not fit this model: {error}"
        ) from error
    for layer, (keys, values) in enumerate(layers):
        yield f"model.layers.{layer}.self_attn.prefix_keys", keys
        yield f"model.layers.{layer}.self_attn.prefix_values", values


def with_native_names(
    saved: SavedAdapter, model: nn.Module, translation: Translation
) -> SavedAdapter:
    """`saved` as it would be had it been trained on `model`. peft itself follows the renames that it knows."""
    convert: Convert = (
        partial(_from_chatglm, model.config, translation)
        if is_chatglm(translation)
        else partial(_from_neox, model)
    )
    tensors = {name.removeprefix(PREFIX): tensor for name, tensor in saved.tensors.items()}
    converted = {name: convert(name, tensor) for name, tensor in tensors.items()}
    base_weights = {
        new: x for item in saved.base_weights.items() for new, x in convert(*item).items()
    }
    if all(list(parts) == [name] for name, parts in converted.items()):
        return dataclasses.replace(saved, base_weights=base_weights)
    if saved.config.peft_type != "LORA":
        raise KitError(
            f"{saved.name!r} has another class's module names, which the kit translates only for LoRA."
        )

    # The config may name its modules by pattern. The tensors say which ones that came to.
    targets = {
        _module(new): _module(old)
        for old, parts in converted.items()
        for new in parts
        if ".lora_" in old
    }
    endings = tuple(saved.config.modules_to_save or ())
    whole = {
        _module(new)
        for old, parts in converted.items()
        for new in parts
        if _module(old).endswith(endings)
    }
    config = dataclasses.replace(
        saved.config,
        target_modules=sorted(targets),
        modules_to_save=sorted(whole) or None,
        rank_pattern=_by_module(saved.config.rank_pattern, targets),
        alpha_pattern=_by_module(saved.config.alpha_pattern, targets),
        **dict.fromkeys(("exclude_modules", "layers_to_transform", "layers_pattern")),
    )
    tensors = {
        PREFIX + new: tensor for parts in converted.values() for new, tensor in parts.items()
    }
    return dataclasses.replace(saved, config=config, tensors=tensors, base_weights=base_weights)


def _from_chatglm(
    config: PreTrainedConfig, translation: Translation, name: str, tensor: Tensor
) -> dict[str, Tensor]:
    """A LoRA on the fused matrix is three: each has all of A, and its own rows of B."""
    if f"{FUSED}lora_A." in name:
        return {
            chatglm_name(name).replace(".q_proj.", f".{letter}_proj."): tensor for letter in "qkv"
        }
    return dict(from_chatglm(config, translation, [(name, tensor)], {}))


def _from_neox(model: nn.Module, name: str, tensor: Tensor) -> dict[str, Tensor]:
    first, dot, rest = name.partition(".")
    if first in ("embed_out", "lm_head") and not hasattr(model, first):
        first = "lm_head" if first == "embed_out" else "embed_out"
    return {first + dot + rest: tensor}


def _module(name: str) -> str:
    return name.partition(".lora_")[0] if ".lora_" in name else name.rpartition(".")[0]


def _by_module(
    patterns: Mapping[str, object] | None, old_names: Mapping[str, str]
) -> dict[str, object]:
    keys = {new: get_pattern_key(list(patterns or ()), old) for new, old in old_names.items()}
    return {new: patterns[key] for new, key in keys.items() if patterns and key in patterns}
