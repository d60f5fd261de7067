"""Adapter folders: peft's own files, and beside them what the model needs in order to be as it was trained."""

import json
import warnings
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import peft
from peft.tuners.tuners_utils import BaseTunerLayer
from peft.utils.other import AuxiliaryTrainingWrapper
from safetensors.torch import save_file
from torch import Tensor

from kit.adapters.new_tokens import added_rows, append_rows
from kit.adapters.prompt_hooks import connect_prompt, disconnect_prompt
from kit.checkpoint import Checkpoint, read_json, tensors_in
from kit.errors import KitError, KitWarning
from kit.model.parts import find_outer
from kit.patches.scale_rope import active_changes, saved_rope_patch
from kit.quantization.bnb import keep_nf4_layout
from kit.writing import replacing_files

SETTINGS, NEW_ROWS, FORMAT_VERSION = "kit_adapter.json", "new_rows.safetensors", 1
WEIGHTS = ("adapter_model.safetensors", "adapter_model.bin")


def save_adapter(model: Any, folder: Any, *, tokenizer: Any = None, **options: Any) -> None:
    """Save a peft model's adapter, with the RoPE scaling that is active and any tokens that were added.

    `options` go to peft's `save_pretrained`.
    """
    if not isinstance(model, peft.PeftModel):
        raise KitError("This model has no adapter. Pass what kit.add_lora or kit.add_prompt returned.")
    outer, rows = find_outer(model), added_rows(model)
    rope = active_changes(model)
    settings = {"version": FORMAT_VERSION, "rope": rope, "vocab_size": outer.config.vocab_size, "new_rows": bool(rows)}
    options.setdefault("save_embedding_layers", False)  # "auto" asks the Hub, and would save all rows for a few
    with replacing_files(folder) as staging:
        peft.PeftModel.save_pretrained(model, str(staging), **options)
        (staging / SETTINGS).write_text(json.dumps(settings, indent=2))
        if rows:
            save_file(rows, staging / NEW_ROWS)
        if (tokenizer := vars(outer).get("_kit_tokenizer") if tokenizer is None else tokenizer) is not None:
            tokenizer.save_pretrained(staging)


def saving_whole(model: Any) -> Any:
    """`model`, with a `save_pretrained` that is `save_adapter`, so that `Trainer`'s checkpoints are whole too."""
    model.save_pretrained = partial(_save_pretrained, model)
    return model


def _save_pretrained(model: Any, save_directory: Any, **options: Any) -> None:
    if options.get("is_main_process", True):
        save_adapter(model, save_directory, **options)


@dataclass(frozen=True)
class SavedAdapter:
    name: str
    config: Any
    weights: Path
    settings: Mapping[str, Any]
    new_rows: Mapping[str, Tensor]


def open_adapter(checkpoint: Checkpoint) -> SavedAdapter:
    """Read and check all that is small, so that a bad adapter fails before the model loads."""
    path, weights = checkpoint.find("adapter_config.json"), checkpoint.find_any(WEIGHTS)
    if path is None or weights is None:
        raise KitError(f"{checkpoint.name!r} is not an adapter: it needs adapter_config.json and {WEIGHTS[0]}.")
    with _naming(checkpoint.name):
        config = peft.PeftConfig.from_peft_type(**read_json(path))
    settings = read_json(found) if (found := checkpoint.find(SETTINGS)) else {"version": FORMAT_VERSION}
    if settings.get("version") != FORMAT_VERSION:
        raise KitError(f"{found} comes from a later version of the kit. Upgrade it.")
    rows = checkpoint.find(NEW_ROWS) if settings.get("new_rows") else None
    if settings.get("new_rows") and rows is None:
        raise KitError(f"{checkpoint.name!r} lacks {NEW_ROWS}, which holds the rows of its new tokens.")
    new_rows = {name: tensor.clone() for name, tensor in tensors_in(rows)} if rows else {}
    return SavedAdapter(checkpoint.name, config, weights, settings, new_rows)


def attach_adapter(model: Any, saved: SavedAdapter) -> Any:
    """A peft model in eval mode, whose adapter can train on."""
    if (size := saved.settings.get("vocab_size", model.config.vocab_size)) != model.config.vocab_size:
        if model.config.vocab_size + max(map(len, saved.new_rows.values()), default=0) != size:
            raise KitError(f"{saved.name!r} is for {size:,} tokens, and this model has {model.config.vocab_size:,}.")
        append_rows(model, saved.new_rows)
    state = {name: tensor.clone() for name, tensor in tensors_in(saved.weights)}
    with _naming(saved.name):
        if saved.settings.get("rope"):
            saved_rope_patch(model, saved.settings["rope"])._apply()
        saved.config.inference_mode, saved.config.base_model_name_or_path = False, model.name_or_path
        tuned = peft.get_peft_model(model, saved.config)
        expected = peft.get_peft_model_state_dict(tuned, save_embedding_layers=False)
        if missing := sorted(expected.keys() - state.keys()):
            raise KitError(f"{saved.weights} lacks {missing[0]}, which this model needs. Is it for another model?")
        outcome: Any = peft.set_peft_model_state_dict(tuned, state)
        if unexpected := [name for name in outcome.unexpected_keys if name not in expected]:
            raise KitError(f"{saved.weights} has {unexpected[0]}, which this model has no place for.")
    connect_prompt(tuned)
    return saving_whole(tuned).eval()


def without_adapter(model: Any) -> Any:
    """The transformers model, ready for a new adapter. So a cell that adds one can run again."""
    keep_nf4_layout(find_outer(model))
    if hasattr(outer := find_outer(model), "peft_config") or hasattr(outer.base_model, "_kit_prompt"):
        warnings.warn("This replaces the adapter that the model had.", KitWarning, stacklevel=3)
    return remove_adapter(model)


def remove_adapter(model: Any) -> Any:
    """Unlike peft's `unload`, this puts back the originals of modules that were trained whole."""
    outer = find_outer(model)
    for name, module in reversed(list(outer.named_modules())):
        if isinstance(module, AuxiliaryTrainingWrapper):
            outer.set_submodule(name, module.original_module)
        elif isinstance(module, BaseTunerLayer):
            outer.set_submodule(name, module.get_base_layer())
    vars(outer).pop("peft_config", None)
    disconnect_prompt(outer)
    return outer


@contextmanager
def _naming(name: str) -> Iterator[None]:
    try:
        yield
    except (ValueError, TypeError, KeyError, RuntimeError) as error:
        raise KitError(f"The adapter {name!r} is damaged, or does not fit this model: {str(error)[:400]}") from error
