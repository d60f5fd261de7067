"""Saving an adapter: peft's own files, and beside them what the model needs in order to be as it was trained."""

import json
import shutil
from pathlib import Path
from typing import Any

import peft
from safetensors.torch import save_file

from kit.adapters.base_weights import changed_weights, plain_name
from kit.adapters.new_tokens import added_rows
from kit.errors import KitError
from kit.model.parts import find_decoder, find_outer
from kit.patches.scale_rope import active_changes
from kit.quantization.quantize import skipped_modules
from kit.saving import ADAPTER_SETTINGS, has_tokenizer, saving

FORMAT_VERSION = 1
# Each optional file, by the key in the settings that says whether it belongs to this save.
EXTRA_FILES = {"new_rows": "new_rows.safetensors", "base_weights": "base_weights.safetensors"}


def save_adapter(model: Any, folder: Any, *, tokenizer: Any = None, **options: Any) -> None:
    """Save a peft model's adapter, with the RoPE scaling that is active and any tokens that were added.

    It is all or nothing, like `save`, but it leaves a whole model in `folder` alone. `options` go to peft's
    `save_pretrained`.
    """
    if (tuned := find_adapter(model)) is None:
        raise KitError("This model has no adapter. Pass what kit.add_lora or kit.add_prompt returned, or use kit.save.")
    with saving(tuned, folder, tokenizer, keep_model=True) as staging:
        write_adapter(tuned, staging, **options)


def find_adapter(model: Any) -> Any:
    """The peft model that `model` is, or that put a LoRA into it. None if there is none.

    A peft model outlives its adapter, and would then save an empty file or another adapter's weights.
    """
    outer, model = find_outer(model), getattr(model, "_orig_mod", model)  # torch.compile wraps it
    model = model._modules.get("pretrained_model", model)  # and so does a value head
    in_model = vars(outer).get("peft_config")
    if not isinstance(model, peft.PeftModel):
        tuned = vars(outer).get("_kit_tuned")
        if in_model and (tuned is None or tuned.peft_config is not in_model):
            raise KitError("This model has an adapter inside it. Pass the peft model that holds it.")
        return tuned if in_model else None
    if in_model is not (None if model.active_peft_config.is_prompt_learning else model.peft_config):
        raise KitError(
            "This adapter is no longer in its model: it was merged, or replaced by another. "
            "Use the model that kit.merge_adapter, kit.add_lora or kit.add_prompt returned last."
        )
    return model


def write_adapter(tuned: Any, staging: Path, **options: Any) -> None:
    extras = {"new_rows": added_rows(tuned), "base_weights": changed_weights(tuned)}
    settings = {
        "version": FORMAT_VERSION,
        "rope": active_changes(tuned),
        "vocab_size": find_decoder(tuned).config.vocab_size,
        "tokenizer": has_tokenizer(staging),
        "unquantized": sorted(set(map(plain_name, skipped_modules(tuned)))),
        "untied": vars(find_outer(tuned)).get("_kit_untied", False),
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
