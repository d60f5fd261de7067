"""What every save of a model, an adapter or a value head shares, and the writing of a whole model."""

import copy
import os
import re
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

from transformers.quantizers.base import MODULES_TO_PATCH_FOR_QUANTIZATION
from transformers.utils import logging

from kit.checkpoint import read_json
from kit.errors import KitError, KitWarning, check_tokenizer
from kit.model.parts import find_outer
from kit.patches.patch import active_patches
from kit.writing import as_folder, replacing_files

ADAPTER_SETTINGS = "kit_adapter.json"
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


@contextmanager
def saving(model: Any, folder: Any, tokenizer: Any, *, keep_model: bool = False) -> Iterator[Path]:
    """A place to write the files of `model`. They replace those of any older save in `folder`, all or nothing.

    The tokenizer is written first: the one given, or else the one that `resize_vocab` was given. `keep_model` spares
    a whole model in `folder`, for an adapter or a value head that goes beside it.
    """
    folder = as_folder(folder)
    if (tokenizer := vars(find_outer(model)).get("_kit_tokenizer") if tokenizer is None else tokenizer) is not None:
        check_tokenizer(tokenizer)
    for name in [patch.name for patch in active_patches(model) if patch._unsaved]:
        message = f"The patch {name!r} has no saved form, so it was not saved. Apply it again after loading."
        warnings.warn(message, KitWarning, stacklevel=4)
    with replacing_files(folder, partial(_outdated, folder, keep_model)) as staging:
        try:
            if tokenizer is not None:
                tokenizer.save_pretrained(staging)
            yield staging
        except (KitError, KitWarning, MemoryError):
            raise
        except Exception as error:  # each library reports a full disk in a class of its own
            raise KitError(f"Could not save in {folder}, so its files are as they were: {error}") from error
        if (folder / "README.md").exists():  # peft's blank model card must not replace the user's
            (staging / "README.md").unlink(missing_ok=True)


def write_model(outer: Any, staging: Path, **options: Any) -> None:
    """Write a transformers model, or refuse one that would not load again."""
    if outer.get_output_embeddings() is None:
        raise KitError(f"This {type(outer).__name__} has no LM head, so it could not be loaded as a language model.")
    for name, rule in MODULES_TO_PATCH_FOR_QUANTIZATION.items():
        applies = getattr(outer, "quantization_method", None) in rule["quantization_methods"]
        if applies and any(type(module).__name__ == name for module in outer.modules()):
            raise KitError(
                f"transformers would rebuild the {name} of this quantized model on loading, and then not find their "
                'weights. Save the float model and load it with quantize=, or use "int8" or "int4".'
            )
    had_bars = logging.is_progress_bar_enabled()
    try:
        logging.disable_progress_bar()  # transformers leaves its bar behind in a notebook
        outer.save_pretrained(staging, **options)
    finally:
        if had_bars:
            logging.enable_progress_bar()
    config = copy.deepcopy(outer.config)  # as before `prepare_for_training`, whose settings would break generation
    config.get_text_config().update(vars(outer).get("_kit_inference_settings", {}))
    config.save_pretrained(staging)


def was_loaded_from(model: Any, folder: Any) -> bool:
    source, folder = find_outer(model).name_or_path, as_folder(folder)
    return os.path.isdir(source) and (folder / "config.json").exists() and folder.samefile(source)


def has_tokenizer(folder: Path) -> bool:
    return bool(_files(folder, TOKENIZER_FILES))


def _outdated(folder: Path, keep_model: bool, staging: Path) -> list[Path]:
    files = _files(folder, ADAPTER_FILES)
    if not keep_model and (weights := _files(folder, MODEL_FILES)) != [folder / "config.json"]:
        files += weights  # a config.json with no weights beside it may be the user's own
    if has_tokenizer(staging) or _tokenizer_is_outdated(folder, keep_model, staging):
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
