"""Reading an adapter's folder, whoever wrote it, and putting the adapter on a model."""

import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import peft
from peft import PeftModel
from torch import Tensor, nn

from kit.checkpoint import Checkpoint, read_json, tensors_in
from kit.errors import KitError
from kit.model.parts import find_decoder
from kit.model.quantized import scheme_of
from kit.model.state import update_state
from kit.patches.scale_rope import saved_rope_patch
from kit.quantization.dequantize import dequantize, dequantize_vocabulary
from kit.training.base_quantization import restore_quantization
from kit.training.base_weights import (
    base_parameters,
    float_names,
    plain_name,
    set_weights,
    untie_head,
    vocabulary_names,
)
from kit.training.new_tokens import append_rows, new_rows
from kit.training.save import ADAPTER_VERSIONS, EXTRA_FILES
from kit.training.save_folder import ADAPTER_SETTINGS
from kit.training.wrapping import with_adapter

WEIGHTS = ("adapter_model.safetensors", "adapter_model.bin")
LONGLORA_WEIGHTS = "trainable_params.bin"
PREFIX = "base_model.model."
# peft may save these too: further copies of a module that is trained in full, and rotary frequencies.
REDUNDANT = re.compile(r"\.(original_module|modules_to_save)\.|\.inv_freq$")


@dataclass(frozen=True)
class SavedAdapter:
    """`tensors` are named as in peft's file. `base_weights` replace the model's own, and have its names."""

    name: str
    config: Any  # one of peft's, whose fields differ by method
    settings: Mapping[str, Any]
    tensors: Mapping[str, Tensor]
    new_rows: Mapping[str, Tensor]
    base_weights: Mapping[str, Tensor]
    calibrated_weights: Mapping[str, Tensor]

    @property
    def quantization(self) -> Mapping[str, Any]:
        """The record of its base's quantization. It is empty for floats, and if there is none."""
        return self.settings.get("quantization") or {}


def open_adapter(checkpoint: Checkpoint) -> SavedAdapter:
    """Read and check the files, so that a bad adapter fails before the model loads."""
    path, weights = checkpoint.find("adapter_config.json"), checkpoint.find_any(WEIGHTS)
    if path is None or weights is None:
        raise KitError(
            f"{checkpoint.name!r} is not an adapter: it needs adapter_config.json and {WEIGHTS[0]}."
        )
    with _naming(checkpoint.name):
        config = peft.PeftConfig.from_peft_type(**read_json(path))
    settings = read_json(found) if (found := checkpoint.find(ADAPTER_SETTINGS)) else {"version": 1}
    if settings.get("version") not in ADAPTER_VERSIONS:
        raise KitError(f"{found} comes from a later version of the kit. Upgrade it.")
    quantization = settings.get("quantization")
    if quantization and not (isinstance(quantization, dict) and "scheme" in quantization):
        raise KitError(f"{found} is damaged: its quantization names no scheme.")
    extras: dict[str, dict[str, Tensor]] = {key: {} for key in EXTRA_FILES}
    for key in filter(settings.get, EXTRA_FILES):
        if (extra := checkpoint.find(EXTRA_FILES[key])) is None:
            raise KitError(
                f"{checkpoint.name!r} lacks {EXTRA_FILES[key]}, which was saved with this adapter."
            )
        extras[key] = _read(extra)
    if not found and (trained := checkpoint.find(LONGLORA_WEIGHTS)):
        extras["base_weights"] = {
            _name_in_model(name): tensor for name, tensor in _read(trained).items()
        }
    return SavedAdapter(checkpoint.name, config, settings, _read(weights), **extras)


def fit_base(model: nn.Module, saved: SavedAdapter) -> list[str]:
    """Make `model` the base that the adapter was trained on: its vocabulary, and any weights that had changed.

    Returns the modules that must stay floats if the model is quantized next.
    """
    tables, names = vocabulary_names(model), [name for name, _ in model.named_modules()]
    whole = [
        name for name in names if _ends_with(name, getattr(saved.config, "modules_to_save", None))
    ]
    experts = getattr(saved.config, "target_parameters", None)
    # peft's file has base weights too, where biases were trained or the vocabulary grew.
    own, in_file = (
        base_parameters(model),
        {_name_in_model(name): tensor for name, tensor in saved.tensors.items()},
    )
    replaced = {
        name: x
        for name, x in in_file.items()
        if name in own and not _ends_with(_owner(name), whole)
    }
    replaced |= saved.base_weights

    trains_rows = getattr(saved.config, "trainable_token_indices", None)
    floats = whole + [table for table in tables if trains_rows or f"{table}.weight" in replaced]
    with _naming(saved.name):
        if set(tables).intersection(floats):
            dequantize_vocabulary(model)
        if scheme_of(model) and not float_names(model).issuperset(replaced):
            dequantize(model)  # it was merged with an earlier adapter, which gives floats
        if saved.settings.get("untied"):
            untie_head(model)
        _grow(model, saved, in_file | replaced, tables)
        set_weights(model, replaced)
    floats += sorted(set(saved.settings.get("unquantized", ())).intersection(names))
    return floats + [_owner(name) for name in own if _ends_with(name, experts)]


def quantize_base(model: nn.Module, saved: SavedAdapter, floats: list[str]) -> None:
    """Quantize `model` as the adapter's base was. `floats` come from `fit_base`."""
    with _naming(saved.name):
        restore_quantization(model, saved.quantization, floats, saved.calibrated_weights)


def attach_adapter(model: nn.Module, saved: SavedAdapter) -> PeftModel:
    """A peft model in eval mode, whose adapter can be trained further. `fit_base` comes first."""
    with _naming(saved.name):
        if saved.settings.get("rope"):
            saved_rope_patch(model, saved.settings["rope"])._apply()
        saved.config.inference_mode, saved.config.base_model_name_or_path = (
            False,
            model.name_or_path,
        )
        tuned, own = with_adapter(model, saved.config), base_parameters(model)
        # This is where peft follows transformers' renames, so only its outcome tells what fits.
        outcome: Any = peft.set_peft_model_state_dict(tuned, dict(saved.tensors))
    trained = {name for name, weight in tuned.named_parameters() if weight.requires_grad}
    is_prompt = (
        saved.config.is_prompt_learning
    )  # its one table is loaded apart, and fails by itself
    if not is_prompt and (missing := sorted(trained.intersection(outcome.missing_keys))):
        raise KitError(f"The adapter {saved.name!r} lacks {missing[0]}. Is it for another model?")
    stray = [name for name in outcome.unexpected_keys if _name_in_model(name) not in own]
    if stray := [name for name in stray if not (is_prompt and name == "prompt_embeddings")]:
        raise KitError(
            f"The adapter {saved.name!r} has {stray[0]}, which matches no weight of this model."
        )
    update_state(model, adapter_is_loaded=True)
    return tuned.eval()


def _grow(
    model: nn.Module, saved: SavedAdapter, tensors: Mapping[str, Tensor], tables: list[str]
) -> None:
    """Add rows until the vocabulary is as large as the adapter's."""
    size, wanted = find_decoder(model).config.vocab_size, saved.settings.get("vocab_size")
    if wanted is None:  # another tool's adapter tells by its own copy of the embedding or the head
        wanted = max(
            (len(tensors[name]) for table in tables if (name := f"{table}.weight") in tensors),
            default=size,
        )
        rows = new_rows(model, wanted - size, seed=None) if wanted > size else {}
    else:
        rows = {name: tensor[size - wanted :] for name, tensor in saved.new_rows.items()}
    if wanted != size:
        if size + max(map(len, rows.values()), default=0) != wanted:
            raise KitError(f"{saved.name!r} is for {wanted:,} tokens, and this model has {size:,}.")
        append_rows(model, rows)


def _read(path: Path) -> dict[str, Tensor]:
    return {name: tensor.clone() for name, tensor in tensors_in(path) if not REDUNDANT.search(name)}


def _name_in_model(name: str) -> str:
    return plain_name(name.removeprefix(PREFIX))


def _owner(name: str) -> str:
    return name.rpartition(".")[0]


def _ends_with(name: str, endings: Any) -> bool:
    return any(f".{name}".endswith(f".{ending}") for ending in endings or ())


@contextmanager
def _naming(name: str) -> Iterator[None]:
    try:
        yield
    except (ValueError, TypeError, KeyError, RuntimeError) as error:
        raise KitError(
            f"The adapter {name!r} is damaged, or does not fit this model: {str(error)[:400]}"
        ) from error
