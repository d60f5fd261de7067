"""`save`: a model, an adapter or a value head, written in place of any older save in the same folder."""

import copy
import json
import os
import re
import shutil
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

import peft
from safetensors.torch import save_file
from torch import Tensor, nn
from transformers import PreTrainedModel, PreTrainedTokenizerBase
from transformers.quantizers.base import MODULES_TO_PATCH_FOR_QUANTIZATION

from kit.checkpoint import read_json, tensors_in
from kit.config.empty_model import empty_model
from kit.errors import KitError, check_tokenizer, warn_user
from kit.internals import quietly, renamer
from kit.model.parts import find_decoder, find_outer, layer_stack
from kit.model.state import model_state
from kit.patches.patch import active_patches
from kit.patches.scale_rope import active_changes
from kit.quantization.quantize import scheme_of, skipped_modules
from kit.training.base_weights import base_parameters, changed_weights, plain_name
from kit.training.new_tokens import added_rows
from kit.writing import PathLike, as_folder, replacing_files

ADAPTER_SETTINGS, ADAPTER_VERSION = "kit_adapter.json", 1
# Each optional file of an adapter, by the key in its settings that says whether the file belongs to this save.
EXTRA_FILES = {"new_rows": "new_rows.safetensors", "base_weights": "base_weights.safetensors"}
HEAD_FILES = ("value_head.safetensors", "value_head.bin")
MODEL_FILES = re.compile(
    r"(generation_)?config\.json|(pytorch_)?model(-\d+-of-\d+)?\.(safetensors|bin)(\.index\.json)?"
)
ADAPTER_FILES = re.compile(
    r"(adapter_config|kit_adapter)\.json"
    r"|(adapter_model|new_rows|base_weights|trainable_params|value_head)\.(safetensors|bin)"
)
TOKENIZER_FILES = re.compile(
    r"(tokenizer|tokenizer_config|special_tokens_map|added_tokens|vocab|chat_template)\.json"
    r"|tokenizer\.model|merges\.txt|chat_template\.jinja"
)


def save(model: nn.Module, folder: PathLike, *, tokenizer: PreTrainedTokenizerBase | None = None) -> None:
    """Save a model, the adapter of a peft model, or a value head with either. A failure leaves `folder` as it was.

    The files of an older save in `folder` are removed, and all other files stay, as does an adapter's own base.
    Quantization, a RoPE scaling and new tokens are saved. A patch that has no saved form is left out, with a warning.
    """
    source, folder = find_outer(model).name_or_path, as_folder(folder)
    is_its_source = os.path.isdir(source) and (folder / "config.json").exists() and folder.samefile(source)
    if find_adapter(model) is not None and is_its_source:
        raise KitError(f"{folder} holds the model that this adapter needs. Save the adapter in a folder of its own.")
    if hasattr(model, "indices"):
        raise KitError("The result of load_blocks cannot be saved. To save the first layers, use kit.load(layers=n).")
    _write(model, folder, tokenizer, keep_model=is_its_source or _holds_the_base(folder, model))


def save_adapter(
    model: nn.Module, folder: PathLike, *, tokenizer: PreTrainedTokenizerBase | None = None, **options: object
) -> None:
    """Save a peft model's adapter, with the RoPE scaling that is active and any tokens that were added.

    It is all or nothing, like `save`, but it leaves a whole model in `folder` alone. `options` go to peft's
    `save_pretrained`.
    """
    if (tuned := find_adapter(model)) is None:
        raise KitError("This model has no adapter. Pass what kit.add_lora or kit.add_prompt returned, or use kit.save.")
    _write(tuned, as_folder(folder), tokenizer, keep_model=True, **options)


def save_pretrained(model: nn.Module, save_directory: PathLike, **options: object) -> None:
    """The method of a peft model or a value head, so that `Trainer`'s checkpoints are as complete as `save`'s."""
    if options.get("is_main_process", True):
        _write(model, as_folder(save_directory), None, keep_model=True, **options)


def find_adapter(model: PreTrainedModel) -> peft.PeftModel | None:
    """The peft model that `model` is, or that put a LoRA into it. None if there is none.

    A peft model outlives its adapter, and would then save an empty file or another adapter's weights.
    """
    outer, model = find_outer(model), getattr(model, "_orig_mod", model)  # torch.compile wraps it
    model = model._modules.get("pretrained_model", model)  # and so does a value head
    in_model = vars(outer).get("peft_config")
    if not isinstance(model, peft.PeftModel):
        tuned = model_state(outer).peft_model
        if in_model and (tuned is None or tuned.peft_config is not in_model):
            raise KitError("This model has an adapter inside it. Pass the peft model that holds it.")
        return tuned if in_model else None
    if in_model is not (None if model.active_peft_config.is_prompt_learning else model.peft_config):
        raise KitError(
            "This adapter is no longer in its model: it was merged, or replaced by another. "
            "Use the model that kit.merge_adapter, kit.add_lora or kit.add_prompt returned last."
        )
    return model


def _write(
    model: nn.Module, folder: Path, tokenizer: PreTrainedTokenizerBase | None, *, keep_model: bool, **options: Any
) -> None:
    """`keep_model` spares a whole model in `folder`, if what is written is an adapter or a value head for it."""
    outer, tuned, head = find_outer(model), find_adapter(model), {}
    if (v_head := getattr(model, "_orig_mod", model)._modules.get("v_head")) is not None:
        by_trainer, gathered = "state_dict" in options, options.pop("state_dict", None) or {}  # if they are sharded
        head = {f"v_head.{name}": x for name, x in (_part(gathered, "v_head.") or v_head.state_dict()).items()}
        options["state_dict"] = _part(gathered, "pretrained_model.") or None
        if by_trainer and tuned is None:  # `Trainer` resumes from the model's file alone, so the head goes there too
            options["state_dict"] = (options["state_dict"] or outer.state_dict()) | head
    whole = tuned is None and (not head or _differs_from_its_checkpoint(outer))
    if (tokenizer := model_state(model).tokenizer if tokenizer is None else tokenizer) is not None:
        check_tokenizer(tokenizer)
    for name in [patch.name for patch in active_patches(model) if patch._unsaved]:
        message = f"The patch {name!r} has no saved form, so it was not saved. Apply it again after loading."
        warn_user(message)

    with replacing_files(folder, partial(_outdated, folder, keep_model and not whole)) as staging, quietly():
        if tokenizer is not None:
            tokenizer.save_pretrained(staging)
        if tuned is not None:
            _write_adapter(tuned, staging, **options)
        elif whole:
            _write_model(outer, staging, options.get("state_dict"))
        if head:
            save_file(head, staging / HEAD_FILES[0], metadata={"format": "pt"})
        if (folder / "README.md").exists():  # peft's blank model card must not replace the user's
            (staging / "README.md").unlink(missing_ok=True)


def _write_model(outer: PreTrainedModel, staging: Path, state_dict: dict[str, Tensor] | None) -> None:
    """Write a transformers model, or refuse one that would not load again."""
    if outer.get_output_embeddings() is None:
        raise KitError(f"This {type(outer).__name__} has no LM head, so it could not be loaded as a language model.")
    count, stated = len(layer_stack(outer)), getattr(find_decoder(outer).config, "num_hidden_layers", None)
    if count != stated and count != len(layer_stack(empty_model(outer.config))):
        raise KitError(f"This model has {count} layers, and its config says {stated}. Set config.num_hidden_layers.")
    for name, rule in MODULES_TO_PATCH_FOR_QUANTIZATION.items():
        applies = getattr(outer, "quantization_method", None) in rule["quantization_methods"]
        if applies and any(type(module).__name__ == name for module in outer.modules()):
            raise KitError(
                f"transformers would rebuild the {name} of this quantized model on loading, and then not find their "
                'weights. Save the float model and load it with quantize=, or use "int8" or "int4".'
            )
    outer.save_pretrained(staging, state_dict=state_dict)
    config = copy.deepcopy(outer.config)  # as before `prepare_for_training`, whose settings would break generation
    config.get_text_config().update(model_state(outer).inference_settings or {})
    config.save_pretrained(staging)


def _write_adapter(tuned: peft.PeftModel, staging: Path, **options: Any) -> None:
    """peft's own files, and beside them what the model needs in order to be as it was trained."""
    extras = {"new_rows": added_rows(tuned), "base_weights": changed_weights(tuned)}
    settings = {
        "version": ADAPTER_VERSION,
        "rope": active_changes(tuned),
        "vocab_size": find_decoder(tuned).config.vocab_size,
        "tokenizer": bool(_files(staging, TOKENIZER_FILES)),
        "unquantized": sorted(set(map(plain_name, skipped_modules(tuned)))),
        "untied": model_state(tuned).untied,
    }
    (staging / ADAPTER_SETTINGS).write_text(json.dumps(settings | {k: bool(v) for k, v in extras.items()}, indent=2))
    for key, tensors in extras.items():
        if tensors:
            save_file({name: tensor.contiguous() for name, tensor in tensors.items()}, staging / EXTRA_FILES[key])
    shared = [path for path in staging.iterdir() if path.is_file()]
    options.setdefault("save_embedding_layers", False)  # "auto" asks the Hub, and would save all rows for a few
    peft.PeftModel.save_pretrained(tuned, str(staging), **options)
    for config in staging.glob("*/adapter_config.json"):  # an adapter that is not called "default" has a subfolder
        for path in shared:
            shutil.copy(path, config.parent)


def _holds_the_base(folder: Path, model: nn.Module) -> bool:
    """Whether `folder` has the weights under the adapter of `model`, which may be the only copy of a fine-tune."""
    if find_adapter(model) is None:
        return False
    saved_apart = changed_weights(model)
    own = {name: x for name, x in base_parameters(model).items() if x.is_floating_point() and name not in saved_apart}
    rename, same = renamer(find_outer(model)), []
    with suppress(KitError):  # a damaged older save is no base
        for path in [*folder.glob("model*.safetensors"), *folder.glob("pytorch_model*.bin")]:
            for name, saved in tensors_in(path):
                new_name, is_reshaped = rename(name)
                if (weight := own.get(new_name)) is not None and not (is_reshaped or weight.is_meta):
                    same.append(saved.to(weight).equal(weight[: len(saved)] if weight.ndim else weight))
    return bool(same) and all(same)


def _differs_from_its_checkpoint(outer: PreTrainedModel) -> bool:
    trained = any(weight.requires_grad for weight in outer.parameters())
    return bool(
        trained or model_state(outer).changed_weights or active_changes(outer) or scheme_of(outer) or added_rows(outer)
    )


def _part(state: dict[str, Tensor], prefix: str) -> dict[str, Tensor]:
    return {name.removeprefix(prefix): tensor for name, tensor in state.items() if name.startswith(prefix)}


def _outdated(folder: Path, keep_model: bool, staging: Path) -> list[Path]:
    files = _files(folder, ADAPTER_FILES)
    if not keep_model and (weights := _files(folder, MODEL_FILES)) != [folder / "config.json"]:
        files += weights  # a config.json with no weights beside it may be the user's own
    if _files(staging, TOKENIZER_FILES) or _tokenizer_is_outdated(folder, keep_model, staging):
        files += [*_files(folder, TOKENIZER_FILES), *folder.glob("additional_chat_templates/*.jinja")]
    return files


def _tokenizer_is_outdated(folder: Path, keep_model: bool, staging: Path) -> bool:
    """Whether the tokenizer in `folder` belongs to an older save, and would be wrong for a new one that has none."""
    if (staging / "config.json").exists():
        return _vocab_size(folder) not in (None, _vocab_size(staging))
    if (folder / "config.json").exists():
        return not keep_model
    # An adapter's tokenizer wins over its base's. It stays only if the user put it there.
    return (folder / "adapter_config.json").exists() and _settings(folder / ADAPTER_SETTINGS).get("tokenizer", True)


def _vocab_size(folder: Path) -> int | None:
    settings = _settings(folder / ADAPTER_SETTINGS) or _settings(folder / "config.json")
    return (settings.get("text_config") or settings).get("vocab_size")


def _settings(path: Path) -> dict[str, Any]:
    try:
        return read_json(path)
    except KitError:  # an absent or damaged older save must not prevent a new one
        return {}


def _files(folder: Path, names: re.Pattern[str]) -> list[Path]:
    return [path for path in folder.iterdir() if names.fullmatch(path.name)]
