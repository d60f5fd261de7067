"""What a folder holds, and which of it a save may replace.

A save is of a model or of an adapter, with or without a value head, or of a value head alone.
It replaces only its own kind. An adapter or a head may share a folder with its own base model.
"""

import hashlib
import os
import re
from collections.abc import Iterator, Mapping
from contextlib import suppress
from pathlib import Path

import torch
from torch import Tensor, nn

from kit.checkpoint import ADAPTER_CONFIG, Checkpoint, read_json, tensors_in
from kit.errors import KitError
from kit.internals import renamer
from kit.model.parts import find_outer
from kit.model.quantized import is_packed, scheme_of
from kit.training.base_weights import base_parameters, changed_weights, plain_name, vocabulary_names

ADAPTER_SETTINGS = "kit_adapter.json"
SHARD = r"(-\d+-of-\d+)?"
WEIGHT_FILES = re.compile(rf"(model{SHARD}\.safetensors|pytorch_model{SHARD}\.bin)(\.index\.json)?")
MODEL_FILES = re.compile(rf"(generation_)?config\.json|{WEIGHT_FILES.pattern}")
PEFT_FILES = re.compile(r"adapter_config\.json|adapter_model\.(safetensors|bin)")
ADAPTER_FILES = re.compile(
    rf"{PEFT_FILES.pattern}|kit_adapter\.json|trainable_params\.bin"
    r"|(new_rows|base_weights|calibrated_weights)\.safetensors"
)
HEAD_FILES = re.compile(r"value_head\.(safetensors|bin)")
TOKENIZER_FILES = re.compile(
    r"(tokenizer|tokenizer_config|special_tokens_map|added_tokens|vocab|chat_template)\.json"
    r"|tokenizer\.model|merges\.txt|chat_template\.jinja"
)
SAMPLED_VALUES = 256  # of each tensor, for a fingerprint


def check_folder(folder: Path, model: nn.Module, kinds: set[str]) -> None:
    """Refuse a save that would delete one of another kind, or be taken to belong with it.

    `kinds` has those of "model", "adapter" and "value head" that are about to be written.
    """
    held = {
        "adapter": files_in(folder, PEFT_FILES),
        "value head": files_in(folder, HEAD_FILES),
    }
    advice = "Save in another folder, or remove that first."
    for kind, files in held.items():
        if files and kind not in kinds:
            raise KitError(
                f"{folder} holds an earlier {kind} ({files[0].name}), and this save has none to "
                f"replace it with. Loading would mix the two. {advice}"
            )
    config = settings_in(folder / "config.json")
    if not holds_a_model(folder):
        if "model" in kinds and (folder / "config.json").exists() and "model_type" not in config:
            raise KitError(f"{folder} has a config.json that is not a model's. {advice}")
    elif "model" not in kinds:
        if not _holds_the_base(folder, model):
            raise KitError(
                f"{folder} holds a whole model, and not the one that this {min(kinds)} is for. "
                f"Loading would mix the two. {advice}"
            )
        quantization = config.get("quantization_config")
        if "adapter" in kinds and quantization and not is_packed(quantization):
            raise KitError(
                f"{folder} holds a quantized model that cannot load with an adapter beside it. "
                "Save the adapter in a folder of its own."
            )


def holds_a_model(folder: Path) -> bool:
    names_its_weights = "transformers_weights" in settings_in(folder / "config.json")
    return names_its_weights or bool(files_in(folder, WEIGHT_FILES))


def is_source_of(folder: Path, model: nn.Module) -> bool:
    source = find_outer(model).name_or_path
    return os.path.isdir(source) and holds_a_model(folder) and folder.samefile(source)


def fingerprint(folder: Path) -> str:
    """A digest of the model in `folder`, from the start of each tensor. A merge changes it."""
    digests = {}
    for name, tensor in _saved_tensors(folder):
        start = tensor.flatten()[:SAMPLED_VALUES].contiguous()
        digests[name] = start.view(torch.uint8).numpy().tobytes()
    return hashlib.sha256(b"".join(digests[name] for name in sorted(digests))).hexdigest()


def _saved_tensors(folder: Path) -> Iterator[tuple[str, Tensor]]:
    for path in Checkpoint(str(folder)).weight_files():
        yield from tensors_in(path)


def _holds_the_base(folder: Path, model: nn.Module) -> bool:
    """Whether the model in `folder` has the weights that `model` has under its adapter."""
    outer = find_outer(model)
    own = _checkpoint_tensors(model)
    rename = renamer(outer)
    matches = 0
    is_certain = True
    for saved_name, saved in _saved_tensors(folder):
        name, is_reshaped = (saved_name, False) if saved_name in own else rename(saved_name)
        if is_reshaped or name not in own:
            continue
        # The vocabulary may have grown.
        weight = own[name][: len(saved)] if saved.ndim else own[name]
        is_packed_alike = weight.is_floating_point() == saved.is_floating_point()
        if weight.is_meta or not is_packed_alike or weight.shape != saved.shape:
            is_certain = False
        elif saved.to(weight).equal(weight) or weight.to(saved).equal(saved):
            matches += 1
        else:
            return False
    # Offloaded weights, and those quantized since loading, cannot be compared.
    return is_source_of(folder, model) or (is_certain and matches > 0)


def _checkpoint_tensors(model: nn.Module) -> dict[str, Tensor]:
    """The tensors of `model` that should still be as its checkpoint has them."""
    state = find_outer(model).state_dict()
    tensors = {plain_name(name): tensor for name, tensor in state.items()}
    weights = base_parameters(model)
    saved_apart = {weights[name] for name in changed_weights(model)}
    changed = {name for name, weight in weights.items() if weight in saved_apart}
    if scheme_of(model):  # training expands a packed head to floats, which are not the checkpoint's
        changed |= {f"{plain_name(name)}.weight" for name in vocabulary_names(model)}
    return {name: tensor for name, tensor in tensors.items() if name not in changed}


def outdated_files(folder: Path, kinds: set[str], staging: Path) -> list[Path]:
    """The files of the earlier save that the one in `staging` replaces."""
    files = files_in(folder, HEAD_FILES)
    if "model" in kinds and holds_a_model(folder):
        files += files_in(folder, MODEL_FILES)
    if "adapter" in kinds and files_in(folder, PEFT_FILES):
        files += files_in(folder, ADAPTER_FILES)
    if files_in(staging, TOKENIZER_FILES) or tokenizer_is_outdated(folder, kinds, staging):
        files += files_in(folder, TOKENIZER_FILES)
        files += folder.glob("additional_chat_templates/*.jinja")
    return files


def tokenizer_is_outdated(folder: Path, kinds: set[str], staging: Path) -> bool:
    """Whether the tokenizer in `folder` is an older save's, and wrong for a new one without."""
    if "model" in kinds:
        return _vocab_size(folder) not in (None, _vocab_size(staging))
    if (folder / "config.json").exists() or not (folder / ADAPTER_CONFIG).exists():
        return False
    # An adapter's tokenizer wins over its base's. It stays only if the user put it there.
    return bool(settings_in(folder / ADAPTER_SETTINGS).get("tokenizer", True))


def _vocab_size(folder: Path) -> int | None:
    config = settings_in(folder / "config.json")
    text_config = config.get("text_config")
    size = (text_config if isinstance(text_config, dict) else config).get("vocab_size")
    return size if isinstance(size, int) else None


def settings_in(path: Path) -> Mapping[str, object]:
    with suppress(KitError):  # an absent or damaged older save must not prevent a new one
        return read_json(path)
    return {}


def files_in(folder: Path, names: re.Pattern[str]) -> list[Path]:
    return sorted(path for path in folder.glob("*") if names.fullmatch(path.name))
