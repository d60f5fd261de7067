"""From an adapter that was trained on ChatGLM's own code, or on an older NeoX class, to the native module names."""

import dataclasses
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

from peft.utils.other import get_pattern_key
from torch import Tensor

from kit.adapters.load_adapter import PREFIX, SavedAdapter
from kit.config.foreign import Translation
from kit.errors import KitError
from kit.loading.convert_weights import FUSED, chatglm_name, from_chatglm, is_chatglm

Convert = Callable[[str, Tensor], dict[str, Tensor]]


def with_native_names(saved: SavedAdapter, model: Any, translation: Translation) -> SavedAdapter:
    """`saved` as it would be had it been trained on `model`. peft itself follows the renames that it knows."""
    convert: Convert = (
        partial(_from_chatglm, model.config, translation) if is_chatglm(translation) else partial(_from_neox, model)
    )
    tensors = {name.removeprefix(PREFIX): tensor for name, tensor in saved.tensors.items()}
    converted = {name: convert(name, tensor) for name, tensor in tensors.items()}
    base_weights = {new: x for item in saved.base_weights.items() for new, x in convert(*item).items()}
    if all(list(parts) == [name] for name, parts in converted.items()):
        return dataclasses.replace(saved, base_weights=base_weights)
    if saved.config.peft_type != "LORA":
        raise KitError(f"{saved.name!r} has another class's module names, which the kit translates only for LoRA.")

    # The config may name its modules by pattern. The tensors say which ones that came to.
    targets = {_module(new): _module(old) for old, parts in converted.items() for new in parts if ".lora_" in old}
    endings = tuple(saved.config.modules_to_save or ())
    whole = {_module(new) for old, parts in converted.items() for new in parts if _module(old).endswith(endings)}
    config = dataclasses.replace(
        saved.config,
        target_modules=sorted(targets),
        modules_to_save=sorted(whole) or None,
        rank_pattern=_by_module(saved.config.rank_pattern, targets),
        alpha_pattern=_by_module(saved.config.alpha_pattern, targets),
        **dict.fromkeys(("exclude_modules", "layers_to_transform", "layers_pattern")),
    )
    tensors = {PREFIX + new: tensor for parts in converted.values() for new, tensor in parts.items()}
    return dataclasses.replace(saved, config=config, tensors=tensors, base_weights=base_weights)


def _from_chatglm(config: Any, translation: Translation, name: str, tensor: Tensor) -> dict[str, Tensor]:
    """A LoRA on the fused matrix is three: each has all of A, and its own rows of B."""
    if f"{FUSED}lora_A." in name:
        return {chatglm_name(name).replace(".q_proj.", f".{letter}_proj."): tensor for letter in "qkv"}
    return dict(from_chatglm(config, translation, [(name, tensor)], {}))


def _from_neox(model: Any, name: str, tensor: Tensor) -> dict[str, Tensor]:
    first, dot, rest = name.partition(".")
    if first in ("embed_out", "lm_head") and not hasattr(model, first):
        first = "lm_head" if first == "embed_out" else "embed_out"
    return {first + dot + rest: tensor}


def _module(name: str) -> str:
    return name.partition(".lora_")[0] if ".lora_" in name else name.rpartition(".")[0]


def _by_module(patterns: Mapping[str, Any] | None, old_names: Mapping[str, str]) -> dict[str, Any]:
    keys = {new: get_pattern_key(list(patterns or ()), old) for new, old in old_names.items()}
    return {new: patterns[key] for new, key in keys.items() if patterns and key in patterns}
