"""From an adapter that was trained on a foreign class to one for the native class."""

from collections.abc import Mapping
from dataclasses import replace

from peft import LoraConfig
from peft.utils.other import get_pattern_key
from torch import Tensor
from transformers import PreTrainedModel

from kit.config.foreign import Translation
from kit.errors import KitError
from kit.loading.convert import FUSED_QKV, from_chatglm, is_chatglm, qkv_names
from kit.training.load_adapter import PREFIX, SavedAdapter


def with_native_names(
    saved: SavedAdapter, model: PreTrainedModel, translation: Translation
) -> SavedAdapter:
    """`saved` as it would be had it been trained on `model`.

    peft itself follows the renames that transformers knows.
    """
    tensors = {}
    old_names = {}
    for saved_name, saved_tensor in saved.tensors.items():
        old = saved_name.removeprefix(PREFIX)
        for new, tensor in _converted(model, translation, old, saved_tensor).items():
            tensors[PREFIX + new] = tensor
            old_names[new] = old
    base_weights: dict[str, Tensor] = {}
    for name, weight in saved.base_weights.items():
        base_weights |= _converted(model, translation, name, weight)

    if all(new == old for new, old in old_names.items()):
        return replace(saved, base_weights=base_weights)
    if saved.config.peft_type != "LORA":
        raise KitError(
            f"{saved.name!r} has another class's module names, which the kit translates only for "
            "LoRA."
        )
    config = _with_native_modules(saved.config, old_names)
    return replace(saved, config=config, tensors=tensors, base_weights=base_weights)


def _converted(
    model: PreTrainedModel, translation: Translation, name: str, tensor: Tensor
) -> dict[str, Tensor]:
    """The one or three native tensors that a saved one becomes."""
    if not is_chatglm(translation):
        return {_with_own_head(model, name): tensor}
    if f"{FUSED_QKV}lora_A." in name:
        # A LoRA on the fused matrix is three: each has all of A, and its own rows of B.
        return dict.fromkeys(qkv_names(name), tensor)
    return dict(from_chatglm(model.config, translation, [(name, tensor)], {}))


def _with_own_head(model: PreTrainedModel, name: str) -> str:
    """GPT-NeoX's name for its head varies with the version of transformers."""
    other_name = {"embed_out": "lm_head", "lm_head": "embed_out"}
    first, dot, rest = name.partition(".")
    if first in other_name and not hasattr(model, first):
        return other_name[first] + dot + rest
    return name


def _with_native_modules(config: LoraConfig, old_names: Mapping[str, str]) -> LoraConfig:
    """`config` may name its modules by pattern. The tensors' names say which ones that came to."""
    endings = tuple(config.modules_to_save or ())
    targets = {}
    trained_whole = set()
    for new, old in old_names.items():
        if ".lora_" in old:
            targets[_module_of(new)] = _module_of(old)
        if _module_of(old).endswith(endings):
            trained_whole.add(_module_of(new))
    return replace(
        config,
        target_modules=sorted(targets),
        modules_to_save=sorted(trained_whole) or None,
        rank_pattern=_by_module(config.rank_pattern or {}, targets),
        alpha_pattern=_by_module(config.alpha_pattern or {}, targets),
        exclude_modules=None,
        layers_to_transform=None,
        layers_pattern=None,
    )


def _module_of(name: str) -> str:
    return name.partition(".lora_")[0] if ".lora_" in name else name.rpartition(".")[0]


def _by_module(by_pattern: Mapping[str, float], old_modules: Mapping[str, str]) -> dict[str, float]:
    """For each native module, the value of the pattern that its old name matches, if any."""
    patterns = {new: get_pattern_key(list(by_pattern), old) for new, old in old_modules.items()}
    return {new: by_pattern[pattern] for new, pattern in patterns.items() if pattern in by_pattern}
