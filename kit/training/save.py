"""`save`: a model, an adapter or a value head, written in place of an older save of its kind."""

import copy
import json
import shutil
from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path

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
from kit.patches.patch import active_patches, record_of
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
from kit.training.saved_patches import extended_length
from kit.writing import PathLike, as_folder, replacing_files

# An adapter has the lowest version that can read it. Version 2 has `quantization` or `patches`.
ADAPTER_VERSIONS = (1, 2)
# An adapter's optional files, each by the key in its settings that says whether the save has it.
EXTRA_FILES = {
    "new_rows": "new_rows.safetensors",
    "base_weights": "base_weights.safetensors",
    "calibrated_weights": "calibrated_weights.safetensors",
}
HEAD_FILES = ("value_head.safetensors", "value_head.bin")
Weights = dict[str, Tensor]


def save(
    model: nn.Module, folder: PathLike, *, tokenizer: PreTrainedTokenizerBase | None = None
) -> None:
    """Save a model, the adapter of a peft model, or a value head with either.

    Quantization, new tokens, a RoPE scaling, a remapping and ablations are saved. A patch that is
    made of your own functions is left out, with a warning. A failure leaves `folder` as it was.

    Args:
        model: A transformers model, or the result of `add_lora`, `add_prompt` or `add_value_head`.
        folder: Where to save. An older save of the same kind is replaced, and a folder with one of
            another kind is refused. Other files stay.
        tokenizer: A tokenizer to save too. By default it is any that `resize_vocab` was given.

    Example:
        >>> kit.scale_rope(model, "yarn", factor=2)
        >>> kit.save(model, "longer", tokenizer=tokenizer)
        >>> kit.read_spec("longer").rope.kind
        'yarn'
    """
    tuned = find_adapter(model)
    folder = as_folder(folder)
    if tuned is not None and is_source_of(folder, model):
        raise KitError(
            f"{folder} holds the model that this adapter needs. "
            "Save the adapter in a folder of its own."
        )
    if hasattr(model, "indices"):
        raise KitError(
            "The result of load_blocks cannot be saved. "
            "To save the first layers, use kit.load(layers=n)."
        )
    _write(model, folder, tokenizer, {})


def save_pretrained(model: nn.Module, save_directory: PathLike, **options: object) -> None:
    """The method of a peft model or a value head, so that `Trainer` saves as `save` does."""
    if options.get("is_main_process", True):
        _write(model, as_folder(save_directory), None, options)


def find_adapter(model: nn.Module) -> peft.PeftModel | None:
    """The peft model that `model` is, or that put a LoRA into it. None if there is none.

    A peft model outlives its adapter, and would then save an empty file or another adapter's
    weights, so such a one is refused.
    """
    outer = find_outer(model)
    inside = vars(outer).get("peft_config")  # a LoRA has its config there, and a prompt does not
    wrapper = _uncompiled(model)
    under_head = wrapper._modules.get("pretrained_model", wrapper)
    if isinstance(under_head, peft.PeftModel):
        is_prompt = under_head.active_peft_config.is_prompt_learning
        expected = None if is_prompt else under_head.peft_config
        if inside is not expected:
            raise KitError(
                "This adapter is no longer in its model: it was merged, or replaced by another. "
                "Use the model that kit.merge_adapter, kit.add_lora or kit.add_prompt returned "
                "last."
            )
        return under_head
    if not inside:
        return None
    tuned = model_state(outer).peft_model
    if tuned is None or tuned.peft_config is not inside:
        raise KitError("This model has an adapter inside it. Pass the peft model that holds it.")
    return tuned


def _uncompiled(model: nn.Module) -> nn.Module:
    return getattr(model, "_orig_mod", model)


def _write(
    model: nn.Module,
    folder: Path,
    tokenizer: PreTrainedTokenizerBase | None,
    options: Mapping[str, object],
) -> None:
    """`options` are those of a call of `save_pretrained`."""
    outer = find_outer(model)
    tuned = find_adapter(model)
    head, weights = _head_and_weights(model, options)
    kinds = _kinds_to_write(outer, has_adapter=tuned is not None, has_head=bool(head))
    if tokenizer is None:
        tokenizer = model_state(model).tokenizer
    if tokenizer is not None:
        check_tokenizer(tokenizer)
    check_folder(folder, model, kinds)
    unsaved = [patch.name for patch in active_patches(model) if patch._unsaved]
    for name in unsaved:
        warn_user(
            f"The patch {name!r} is made of your own functions, so it was not saved. "
            "Apply it again after loading."
        )

    with replacing_files(folder, partial(outdated_files, folder, kinds)) as staging, quietly():
        length = extended_length(find_decoder(model).config, active_remapping(model))
        if tokenizer is not None:
            tokenizer.save_pretrained(staging)
            _lengthen_tokenizer(staging, length)
        if tuned is not None:
            _write_adapter(tuned, staging, folder, {**options, "state_dict": weights or None})
        elif "model" in kinds:
            _write_model(outer, staging, weights)
            if tokenizer is None and length and not tokenizer_is_outdated(folder, kinds, staging):
                _copy_tokenizer(folder, staging)
                _lengthen_tokenizer(staging, length)
        if head:
            save_file(head, staging / HEAD_FILES[0], metadata={"format": "pt"})
        if (folder / "README.md").exists():  # peft's blank model card must not replace the user's
            (staging / "README.md").unlink(missing_ok=True)


def _head_and_weights(model: nn.Module, options: Mapping[str, object]) -> tuple[Weights, Weights]:
    """The tensors of any value head, and any that are to be saved in place of the model's own.

    `Trainer` always passes a `state_dict`. It is None unless the weights are sharded over ranks.
    """
    given = options.get("state_dict")
    gathered = dict(given) if isinstance(given, Mapping) else {}
    v_head = _uncompiled(model)._modules.get("v_head")
    if v_head is None:
        return {}, gathered
    head = {name: tensor for name, tensor in gathered.items() if name.startswith("v_head.")}
    if not head:
        head = v_head.state_dict(prefix="v_head.")
    weights = _under("pretrained_model.", gathered)
    if "state_dict" in options and find_adapter(model) is None:
        # `Trainer` resumes from the model's file alone, so the head goes there too.
        if not weights:
            weights = find_outer(model).state_dict()
        weights |= head
    return head, weights


def _under(prefix: str, weights: Weights) -> Weights:
    names = [name for name in weights if name.startswith(prefix)]
    return {name.removeprefix(prefix): weights[name] for name in names}


def _kinds_to_write(outer: PreTrainedModel, *, has_adapter: bool, has_head: bool) -> set[str]:
    kinds = {"value head"} if has_head else set()
    if has_adapter:
        kinds.add("adapter")
    elif not has_head or _differs_from_its_checkpoint(outer):
        kinds.add("model")
    return kinds


def _differs_from_its_checkpoint(outer: PreTrainedModel) -> bool:
    state = model_state(outer)
    trained = any(weight.requires_grad for weight in outer.parameters())
    has_other_weights = trained or state.changed_weights or scheme_of(outer) or added_rows(outer)
    is_patched = active_changes(outer) or record_of(active_patches(outer))
    return bool(has_other_weights or is_patched or state.checkpoint_has_patches)


def _write_model(outer: PreTrainedModel, staging: Path, weights: Weights) -> None:
    _check_it_would_load(outer)
    forget_unpacking(outer)
    outer.save_pretrained(staging, state_dict=weights or None)
    # The config is saved as before `prepare_for_training`, whose settings would break generation.
    config = copy.deepcopy(outer.config)
    config.get_text_config().update(model_state(outer).inference_settings or {})
    # The live config's record is out of date if layers have been dropped since it was written.
    set_patch_keys(config, record_of(active_patches(outer)))
    config.save_pretrained(staging)


def _check_it_would_load(outer: PreTrainedModel) -> None:
    if outer.get_output_embeddings() is None:
        raise KitError(
            f"This {type(outer).__name__} has no LM head, "
            "so it could not be loaded as a language model."
        )
    count = len(layer_stack(outer))
    stated = getattr(find_decoder(outer).config, "num_hidden_layers", None)
    if count != stated and count != len(layer_stack(empty_model(outer.config))):
        raise KitError(
            f"This model has {count} layers, and its config says {stated}. "
            "Set config.num_hidden_layers."
        )
    method = getattr(outer, "quantization_method", None)
    classes = {type(module).__name__ for module in outer.modules()}
    for name, rule in MODULES_TO_PATCH_FOR_QUANTIZATION.items():
        if name in classes and method in rule["quantization_methods"]:
            raise KitError(
                f"transformers would rebuild the {name} of this quantized model on loading, and "
                "then not find their weights. Save the float model and load it with quantize=, "
                'or use "int8" or "int4".'
            )


def _write_adapter(
    tuned: peft.PeftModel, staging: Path, folder: Path, options: Mapping[str, object]
) -> None:
    """peft's own files, and beside them what the model needs in order to be as it was trained."""
    extras = {
        "new_rows": added_rows(tuned),
        "base_weights": changed_weights(tuned),
        "calibrated_weights": calibrated_weights(tuned),
    }
    settings = _adapter_settings(tuned, staging, folder)
    for key, tensors in extras.items():
        settings[key] = bool(tensors)
        if tensors:
            contiguous = {name: tensor.contiguous() for name, tensor in tensors.items()}
            save_file(contiguous, staging / EXTRA_FILES[key])
    (staging / ADAPTER_SETTINGS).write_text(json.dumps(settings, indent=2))
    own_files = [path for path in staging.iterdir() if path.is_file()]

    # By default peft asks the Hub about the embedding, and would save all its rows for a few.
    options = {"save_embedding_layers": False, **options}
    save_with_peft: Callable[..., None] = peft.PeftModel.save_pretrained
    save_with_peft(tuned, str(staging), **options)
    # An adapter that is not called "default" has a subfolder.
    for config in staging.glob("*/adapter_config.json"):
        for path in own_files:
            shutil.copy(path, config.parent)


def _adapter_settings(tuned: peft.PeftModel, staging: Path, folder: Path) -> dict[str, object]:
    state = model_state(tuned)
    quantization = quantization_record(tuned)
    patches = record_of(active_patches(tuned))
    # An empty record is kept if it says that the checkpoint's own patches were undone.
    has_patches = bool(patches) or state.checkpoint_has_patches
    return {
        "version": 2 if quantization or has_patches else 1,
        "quantization": quantization,
        "patches": patches if has_patches else None,
        "beside": fingerprint(folder) if holds_a_model(folder) else None,
        "rope": active_changes(tuned),
        "vocab_size": find_decoder(tuned).config.vocab_size,
        "tokenizer": bool(files_in(staging, TOKENIZER_FILES)),
        "unquantized": sorted({plain_name(name) for name in skipped_modules(tuned)}),
        "untied": state.untied,
    }


def _copy_tokenizer(folder: Path, staging: Path) -> None:
    for path in files_in(folder, TOKENIZER_FILES):
        shutil.copyfile(path, staging / path.name)
    templates = folder / "additional_chat_templates"
    if templates.is_dir():
        shutil.copytree(templates, staging / templates.name)


def _lengthen_tokenizer(staging: Path, length: float) -> None:
    """Keep the tokenizer in `staging` from cutting texts short of `length`, whoever loads it."""
    config_file = staging / "tokenizer_config.json"
    settings = dict(settings_in(config_file))
    if not length or not settings:
        return
    limit = settings.get("model_max_length")
    if isinstance(limit, int | float) and 0 < limit < length:
        settings["model_max_length"] = min(length, VERY_LARGE_INTEGER)
    settings.pop("max_length", None)
    config_file.write_text(json.dumps(settings, indent=2))

    core_file = staging / "tokenizer.json"
    if core_file.exists():  # it keeps the limit of its last call
        core = Tokenizer.from_file(str(core_file))
        core.no_truncation()
        core.save(str(core_file))
