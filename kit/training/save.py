"""`save`: a model, an adapter or a value head, written in place of an older save of its kind."""

import copy
import json
import shutil
from functools import partial
from pathlib import Path
from typing import Any

import peft
from safetensors.torch import save_file
from tokenizers import Tokenizer
from torch import Tensor, nn
from transformers import PreTrainedModel, PreTrainedTokenizerBase
from transformers.quantizers.base import MODULES_TO_PATCH_FOR_QUANTIZATION
from transformers.tokenization_utils_base import VERY_LARGE_INTEGER

from kit.config.empty_model import empty_model
from kit.config.own_keys import set_patch_keys
from kit.errors import KitError, check_tokenizer, warn_user
from kit.internals import quietly
from kit.model.parts import find_decoder, find_outer, layer_stack
from kit.model.quantized import scheme_of
from kit.model.state import model_state
from kit.patches.remap_positions import active_remapping
from kit.patches.scale_rope import active_changes
from kit.quantization.bnb import forget_unpacking
from kit.quantization.quantize import skipped_modules
from kit.training.base_quantization import calibrated_weights, quantization_record
from kit.training.base_weights import changed_weights, plain_name
from kit.training.new_tokens import added_rows
from kit.training.save_folder import (
    ADAPTER_SETTINGS,
    TOKENIZER_FILES,
    check_folder,
    files_in,
    fingerprint,
    holds_a_model,
    is_source_of,
    outdated_files,
    settings_in,
    tokenizer_is_outdated,
)
from kit.training.saved_patches import extended_length, patches_to_save, unsaved_patches
from kit.writing import PathLike, as_folder, replacing_files

# An adapter has the lowest version that can read it. Version 2 has `quantization` or `patches`.
ADAPTER_VERSIONS = (1, 2)
# Each optional file of an adapter, by the key in its settings that says whether the file belongs to this save.
EXTRA_FILES = {
    "new_rows": "new_rows.safetensors",
    "base_weights": "base_weights.safetensors",
    "calibrated_weights": "calibrated_weights.safetensors",
}
HEAD_FILES = ("value_head.safetensors", "value_head.bin")


def save(
    model: nn.Module, folder: PathLike, *, tokenizer: PreTrainedTokenizerBase | None = None
) -> None:
    """Save a model, the adapter of a peft model, or a value head with either. A failure leaves `folder` as it was.

    It replaces an older save of the same kind, and refuses a folder with one of another kind.
    Quantization, new tokens, a RoPE scaling, a remapping and ablations are saved. A patch that is
    made of your own functions is left out, with a warning.
    """
    tuned = find_adapter(model)
    folder = as_folder(folder)
    if tuned is not None and is_source_of(folder, model):
        raise KitError(
            f"{folder} holds the model that this adapter needs. Save the adapter in a folder of its own."
        )
    if hasattr(model, "indices"):
        raise KitError(
            "The result of load_blocks cannot be saved. To save the first layers, use kit.load(layers=n)."
        )
    _write(model, folder, tokenizer)


def save_pretrained(model: nn.Module, save_directory: PathLike, **options: object) -> None:
    """The method of a peft model or a value head, so that `Trainer`'s checkpoints are as complete as `save`'s."""
    if options.get("is_main_process", True):
        _write(model, as_folder(save_directory), None, **options)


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
            raise KitError(
                "This model has an adapter inside it. Pass the peft model that holds it."
            )
        return tuned if in_model else None
    if in_model is not (None if model.active_peft_config.is_prompt_learning else model.peft_config):
        raise KitError(
            "This adapter is no longer in its model: it was merged, or replaced by another. "
            "Use the model that kit.merge_adapter, kit.add_lora or kit.add_prompt returned last."
        )
    return model


def _write(
    model: nn.Module, folder: Path, tokenizer: PreTrainedTokenizerBase | None, **options: Any
) -> None:
    outer, tuned, head = find_outer(model), find_adapter(model), {}
    if (v_head := getattr(model, "_orig_mod", model)._modules.get("v_head")) is not None:
        by_trainer, gathered = (
            "state_dict" in options,
            options.pop("state_dict", None) or {},
        )  # if they are sharded
        head = {
            f"v_head.{name}": x
            for name, x in (_part(gathered, "v_head.") or v_head.state_dict()).items()
        }
        options["state_dict"] = _part(gathered, "pretrained_model.") or None
        if (
            by_trainer and tuned is None
        ):  # `Trainer` resumes from the model's file alone, so the head goes there too
            options["state_dict"] = (options["state_dict"] or outer.state_dict()) | head
    whole = tuned is None and (not head or _differs_from_its_checkpoint(outer))
    if (tokenizer := model_state(model).tokenizer if tokenizer is None else tokenizer) is not None:
        check_tokenizer(tokenizer)
    written = {"model": whole, "adapter": tuned is not None, "value head": bool(head)}
    kinds = {kind for kind, is_written in written.items() if is_written}
    check_folder(folder, model, kinds)
    for name in unsaved_patches(model):
        message = f"The patch {name!r} is made of your own functions, so it was not saved."
        warn_user(f"{message} Apply it again after loading.")

    with replacing_files(folder, partial(outdated_files, folder, kinds)) as staging, quietly():
        length = extended_length(find_decoder(model).config, active_remapping(model))
        if tokenizer is not None:
            tokenizer.save_pretrained(staging)
            _lengthen_tokenizer(staging, length)
        if tuned is not None:
            _write_adapter(tuned, staging, folder, **options)
        elif whole:
            _write_model(outer, staging, options.get("state_dict"))
            if tokenizer is None and length and not tokenizer_is_outdated(folder, kinds, staging):
                _copy_tokenizer(folder, staging)
                _lengthen_tokenizer(staging, length)
        if head:
            save_file(head, staging / HEAD_FILES[0], metadata={"format": "pt"})
        if (folder / "README.md").exists():  # peft's blank model card must not replace the user's
            (staging / "README.md").unlink(missing_ok=True)


def _write_model(
    outer: PreTrainedModel, staging: Path, state_dict: dict[str, Tensor] | None
) -> None:
    """Write a transformers model, or refuse one that would not load again."""
    if outer.get_output_embeddings() is None:
        raise KitError(
            f"This {type(outer).__name__} has no LM head, so it could not be loaded as a language model."
        )
    count, stated = (
        len(layer_stack(outer)),
        getattr(find_decoder(outer).config, "num_hidden_layers", None),
    )
    if count != stated and count != len(layer_stack(empty_model(outer.config))):
        raise KitError(
            f"This model has {count} layers, and its config says {stated}. Set config.num_hidden_layers."
        )
    for name, rule in MODULES_TO_PATCH_FOR_QUANTIZATION.items():
        applies = getattr(outer, "quantization_method", None) in rule["quantization_methods"]
        if applies and any(type(module).__name__ == name for module in outer.modules()):
            raise KitError(
                f"transformers would rebuild the {name} of this quantized model on loading, and then not find their "
                'weights. Save the float model and load it with quantize=, or use "int8" or "int4".'
            )
    forget_unpacking(outer)
    outer.save_pretrained(staging, state_dict=state_dict)
    config = copy.deepcopy(
        outer.config
    )  # as before `prepare_for_training`, whose settings would break generation
    config.get_text_config().update(model_state(outer).inference_settings or {})
    set_patch_keys(config, patches_to_save(outer).as_json)
    config.save_pretrained(staging)


def _write_adapter(tuned: peft.PeftModel, staging: Path, folder: Path, **options: Any) -> None:
    """peft's own files, and beside them what the model needs in order to be as it was trained."""
    extras = {
        "new_rows": added_rows(tuned),
        "base_weights": changed_weights(tuned),
        "calibrated_weights": calibrated_weights(tuned),
    }
    quantization = quantization_record(tuned)
    patches = patches_to_save(tuned).as_json
    # An empty record is kept if it says that the checkpoint's own patches were undone.
    has_patches = bool(patches) or model_state(tuned).checkpoint_has_patches
    settings = {
        "version": 2 if quantization or has_patches else 1,
        "quantization": quantization,
        "patches": patches if has_patches else None,
        "beside": fingerprint(folder) if holds_a_model(folder) else None,
        "rope": active_changes(tuned),
        "vocab_size": find_decoder(tuned).config.vocab_size,
        "tokenizer": bool(files_in(staging, TOKENIZER_FILES)),
        "unquantized": sorted(set(map(plain_name, skipped_modules(tuned)))),
        "untied": model_state(tuned).untied,
    }
    (staging / ADAPTER_SETTINGS).write_text(
        json.dumps(settings | {k: bool(v) for k, v in extras.items()}, indent=2)
    )
    for key, tensors in extras.items():
        if tensors:
            save_file(
                {name: tensor.contiguous() for name, tensor in tensors.items()},
                staging / EXTRA_FILES[key],
            )
    shared = [path for path in staging.iterdir() if path.is_file()]
    options.setdefault(
        "save_embedding_layers", False
    )  # "auto" asks the Hub, and would save all rows for a few
    peft.PeftModel.save_pretrained(tuned, str(staging), **options)
    for config in staging.glob(
        "*/adapter_config.json"
    ):  # an adapter that is not called "default" has a subfolder
        for path in shared:
            shutil.copy(path, config.parent)


def _copy_tokenizer(folder: Path, staging: Path) -> None:
    for path in files_in(folder, TOKENIZER_FILES):
        shutil.copyfile(path, staging / path.name)
    if (templates := folder / "additional_chat_templates").is_dir():
        shutil.copytree(templates, staging / templates.name)


def _lengthen_tokenizer(staging: Path, length: float) -> None:
    """Keep the tokenizer in `staging` from cutting texts short of `length`, whoever loads it."""
    settings = settings_in(staging / "tokenizer_config.json")
    if not length or not settings:
        return
    if (settings.get("model_max_length") or VERY_LARGE_INTEGER) < length:
        settings["model_max_length"] = min(length, VERY_LARGE_INTEGER)
    settings.pop("max_length", None)
    (staging / "tokenizer_config.json").write_text(json.dumps(settings, indent=2))
    if (path := staging / "tokenizer.json").exists():  # it keeps the limit of its last call
        core = Tokenizer.from_file(str(path))
        core.no_truncation()
        core.save(str(path))


def _differs_from_its_checkpoint(outer: PreTrainedModel) -> bool:
    state = model_state(outer)
    trained = any(weight.requires_grad for weight in outer.parameters())
    has_other_weights = trained or state.changed_weights or scheme_of(outer) or added_rows(outer)
    is_patched = active_changes(outer) or patches_to_save(outer).as_json
    return bool(has_other_weights or is_patched or state.checkpoint_has_patches)


def _part(state: dict[str, Tensor], prefix: str) -> dict[str, Tensor]:
    return {
        name.removeprefix(prefix): tensor
        for name, tensor in state.items()
        if name.startswith(prefix)
    }
