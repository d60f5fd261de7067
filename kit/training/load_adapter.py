"""Reading an adapter's folder, whoever wrote it, and putting the adapter on a model."""

import re
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

import peft
from peft import PeftModel
from torch import Tensor, nn
from torch.nn.modules.module import _IncompatibleKeys

from kit.checkpoint import ADAPTER_CONFIG, Checkpoint, read_json, tensors_in
from kit.errors import KitError
from kit.model.parts import find_decoder, find_outer
from kit.model.quantized import scheme_of
from kit.model.state import update_state
from kit.patches.scale_rope import saved_rope_patch
from kit.quantization.dequantize import dequantize, dequantize_vocabulary
from kit.training.base_quantization import QuantizationRecord, restore_quantization
from kit.training.base_weights import (
    base_parameters,
    ends_with_any,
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
# peft may save these too: further copies of a module that is trained in full, and RoPE frequencies.
REDUNDANT = re.compile(r"\.(original_module|modules_to_save)\.|\.inv_freq$")
Kind = TypeVar("Kind")


@dataclass(frozen=True)
class SavedAdapter:
    """`tensors` are named as in peft's file.

    `base_weights` replace the model's own, and have its names.
    """

    name: str
    config: Any  # one of peft's, whose fields differ by method
    settings: Mapping[str, object]
    tensors: Mapping[str, Tensor]
    new_rows: Mapping[str, Tensor]
    base_weights: Mapping[str, Tensor]
    calibrated_weights: Mapping[str, Tensor]

    def setting(self, key: str, kind: type[Kind]) -> Kind | None:
        """One of `settings`, or None if it is absent."""
        value = self.settings.get(key)
        if value is None or isinstance(value, kind):
            return value
        raise KitError(f"The adapter {self.name!r} is damaged: its {key} is {value!r}.")

    @property
    def quantization(self) -> QuantizationRecord:
        """The record of its base's quantization. It is empty for floats, and if there is none."""
        recorded = self.setting("quantization", dict)
        return QuantizationRecord(**recorded) if recorded else {}

    def option(self, name: str) -> list[str]:
        """A list in the config that only some of peft's methods have."""
        return getattr(self.config, name, None) or []


def open_adapter(checkpoint: Checkpoint) -> SavedAdapter:
    """Read and check the files, so that a bad adapter fails before the model loads."""
    config_file = checkpoint.find(ADAPTER_CONFIG)
    weight_file = checkpoint.find_any(WEIGHTS)
    if config_file is None or weight_file is None:
        raise KitError(
            f"{checkpoint.name!r} is not an adapter: it needs {ADAPTER_CONFIG} and {WEIGHTS[0]}."
        )
    with _naming(checkpoint.name):
        config = peft.PeftConfig.from_peft_type(**read_json(config_file))

    settings_file = checkpoint.find(ADAPTER_SETTINGS)
    settings = {} if settings_file is None else _read_settings(settings_file)
    extras = {key: _read_extra(checkpoint, key) if settings.get(key) else {} for key in EXTRA_FILES}
    if settings_file is None:
        extras["base_weights"] = _longloras_weights(checkpoint)
    return SavedAdapter(checkpoint.name, config, settings, _read(weight_file), **extras)


def _read_settings(path: Path) -> Mapping[str, object]:
    settings = read_json(path)
    if settings.get("version") not in ADAPTER_VERSIONS:
        raise KitError(f"{path} comes from a later version of the kit. Upgrade it.")
    quantization = settings.get("quantization")
    if quantization and not (isinstance(quantization, dict) and "scheme" in quantization):
        raise KitError(f"{path} is damaged: its quantization names no scheme.")
    return settings


def _read_extra(checkpoint: Checkpoint, key: str) -> dict[str, Tensor]:
    path = checkpoint.find(EXTRA_FILES[key])
    if path is None:
        raise KitError(
            f"{checkpoint.name!r} lacks {EXTRA_FILES[key]}, which was saved with this adapter."
        )
    return _read(path)


def _longloras_weights(checkpoint: Checkpoint) -> dict[str, Tensor]:
    path = checkpoint.find(LONGLORA_WEIGHTS)
    return {} if path is None else _with_names_in_model(_read(path))


def _read(path: Path) -> dict[str, Tensor]:
    return {name: tensor.clone() for name, tensor in tensors_in(path) if not REDUNDANT.search(name)}


def fit_base(model: nn.Module, saved: SavedAdapter) -> list[str]:
    """Give `model` the vocabulary and the changed weights of the adapter's base.

    Returns the modules that must stay floats if the model is quantized next.
    """
    modules = [name for name, _ in model.named_modules()]
    weights = base_parameters(model)
    tables = vocabulary_names(model)
    in_full = [name for name in modules if ends_with_any(name, saved.option("modules_to_save"))]

    # peft's file has base weights too, where biases were trained or the vocabulary grew.
    in_file = _with_names_in_model(saved.tensors)
    replaced = {
        name: tensor
        for name, tensor in in_file.items()
        if name in weights and not ends_with_any(_owner(name), in_full)
    }
    replaced |= saved.base_weights

    trains_rows = saved.option("trainable_token_indices")
    floats = in_full + [table for table in tables if trains_rows or f"{table}.weight" in replaced]
    with _naming(saved.name):
        if set(tables).intersection(floats):
            dequantize_vocabulary(model)
        if scheme_of(model) and not float_names(model).issuperset(replaced):
            dequantize(model)  # it was merged with an earlier adapter, which gives floats
        if saved.settings.get("untied"):
            untie_head(model)
        _grow_vocabulary(model, saved, in_file | replaced)
        set_weights(model, replaced)

    skipped = saved.setting("unquantized", list) or []
    floats += sorted(name for name in modules if name in skipped)
    experts = saved.option("target_parameters")
    floats += [_owner(name) for name in weights if ends_with_any(name, experts)]
    return floats


def _grow_vocabulary(model: nn.Module, saved: SavedAdapter, tensors: Mapping[str, Tensor]) -> None:
    """Add rows until the vocabulary is as large as the adapter's."""
    size = find_decoder(model).config.vocab_size
    wanted = saved.setting("vocab_size", int)
    if wanted is None:  # another tool's adapter tells by its own copy of the embedding or the head
        names = [f"{table}.weight" for table in vocabulary_names(model)]
        wanted = max((len(tensors[name]) for name in names if name in tensors), default=size)
        rows = new_rows(model, wanted - size, seed=None) if wanted > size else {}
    else:  # the model may have the first of the saved rows already
        rows = {name: tensor[size - wanted :] for name, tensor in saved.new_rows.items()}
    if wanted == size:
        return
    if size + max(map(len, rows.values()), default=0) != wanted:
        raise KitError(f"{saved.name!r} is for {wanted:,} tokens, and this model has {size:,}.")
    append_rows(model, rows)


def quantize_base(model: nn.Module, saved: SavedAdapter, floats: list[str]) -> None:
    """Quantize `model` as the adapter's base was. `floats` come from `fit_base`."""
    with _naming(saved.name):
        restore_quantization(model, saved.quantization, floats, saved.calibrated_weights)


def attach_adapter(model: nn.Module, saved: SavedAdapter) -> PeftModel:
    """A peft model in eval mode, whose adapter can be trained further. `fit_base` comes first."""
    with _naming(saved.name):
        scaling = saved.setting("rope", dict)
        if scaling:
            saved_rope_patch(model, scaling)._apply()
        saved.config.inference_mode = False
        saved.config.base_model_name_or_path = find_outer(model).name_or_path
        tuned = with_adapter(model, saved.config)
        # This is where peft follows transformers' renames, so only its outcome tells what fits.
        load: Callable[..., _IncompatibleKeys] = peft.set_peft_model_state_dict
        outcome = load(tuned, dict(saved.tensors))
    _check_fit(tuned, saved, outcome)
    update_state(model, adapter_is_loaded=True)
    return tuned.eval()


def _check_fit(tuned: PeftModel, saved: SavedAdapter, outcome: _IncompatibleKeys) -> None:
    own = base_parameters(tuned)
    trained = {name for name, weight in tuned.named_parameters() if weight.requires_grad}
    lacking = trained.intersection(outcome.missing_keys)
    stray = [name for name in outcome.unexpected_keys if _name_in_model(name) not in own]
    if saved.config.is_prompt_learning:  # its one table is loaded apart, and fails by itself
        lacking = set()
        stray = [name for name in stray if name != "prompt_embeddings"]
    if lacking:
        raise KitError(f"The adapter {saved.name!r} lacks {min(lacking)}. Is it for another model?")
    if stray:
        raise KitError(
            f"The adapter {saved.name!r} has {stray[0]}, which matches no weight of this model."
        )


def _name_in_model(name: str) -> str:
    return plain_name(name.removeprefix(PREFIX))


def _with_names_in_model(tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    return {_name_in_model(name): tensor for name, tensor in tensors.items()}


def _owner(name: str) -> str:
    return name.rpartition(".")[0]


@contextmanager
def _naming(name: str) -> Iterator[None]:
    """Turn what peft and torch raise on a bad adapter into a `KitError` that names it."""
    try:
        yield
    except (ValueError, TypeError, KeyError, RuntimeError) as error:
        raise KitError(
            f"The adapter {name!r} is damaged, or does not fit this model: {str(error)[:400]}"
        ) from error
