"""Handing weights to transformers' `from_pretrained`, and checking that all of them arrived."""

from collections.abc import Callable, Collection, Iterable
from pathlib import Path
from typing import TypedDict

import torch
from safetensors import safe_open
from torch import Tensor
from transformers import PreTrainedConfig, PreTrainedModel

from kit.checkpoint import Checkpoint, names_in, tensors_in
from kit.config.empty_model import empty_model, model_class_for, placeholder
from kit.config.foreign import Translation
from kit.config.own_keys import alter_layers
from kit.errors import KitError
from kit.internals import ATTENTION_KEY, BUILDING, editing_subclass, quietly, skip_loading
from kit.loading.convert import Tensors, saved_name
from kit.loading.selection import Selection
from kit.loading.weights import DISCARDED, FLOATS, SavedWeights
from kit.model.changes import ABSENT, edited_config
from kit.model.parts import layer_stack, module_name
from kit.quantization.saved_format import restore_packed, take_packed

NAMES_IN_A_MESSAGE = 4


class _Outcome(TypedDict):
    """What `from_pretrained` says of a load. A mismatch is a name, a saved and a needed shape."""

    missing_keys: Collection[str]
    unexpected_keys: Collection[str]
    mismatched_keys: Collection[tuple[str, torch.Size, torch.Size]]


def load_whole(
    checkpoint: Checkpoint, config: PreTrainedConfig, notes: list[str], **options: object
) -> PreTrainedModel:
    """A model whose files transformers can read as they are. This adds to `notes`."""
    paths = checkpoint.weight_files()
    safetensors = [path for path in paths if path.suffix == ".safetensors"]
    is_quantized = bool(getattr(config, "quantization_config", None))
    if is_quantized or safetensors == paths:
        source = checkpoint.name
        options |= checkpoint.hub_options
        # Reading the headers also names a damaged file, which transformers would not.
        not_floats = [_other_than_floats(path) for path in safetensors]
        suspects = {} if is_quantized else _joined(not_floats)
    else:
        # Given the source, transformers would open each .bin file a second time.
        source = None
        weights = _joined(map(tensors_in, paths))
        options["state_dict"] = weights
        suspects = {name: x for name, x in weights.items() if x.dtype not in FLOATS.values()}
    if suspects:
        SavedWeights(checkpoint, Translation(), empty_model(config), {}).check_floats(suspects)

    model, outcome = _from_pretrained(checkpoint, config, source, None, **options)
    notes += _check_outcome(checkpoint, Translation(), model, outcome)
    return model


def _other_than_floats(path: Path) -> Tensors:
    """The integer and FP8 tensors of a safetensors file. A file that is cut short is an error."""
    names = names_in(path)
    with safe_open(path, "pt") as file:
        others = {name for name in names if file.get_slice(name).get_dtype() not in FLOATS}
    return tensors_in(path, lambda name: name in others)


def _joined(files: Iterable[Tensors]) -> dict[str, Tensor]:
    return {name: tensor for tensors in files for name, tensor in tensors}


def load_tensors(
    saved: SavedWeights,
    selection: Selection | None,
    weights: dict[str, Tensor],
    notes: list[str],
    **options: object,
) -> PreTrainedModel:
    """A model from `weights`, which come from `saved.copies`. This adds to `notes`.

    Whatever `selection` leaves out has no real weights.
    """
    packed = take_packed(saved.model, weights)
    saved.check_floats(weights)
    if selection is not None:
        weights |= _placeholders_outside_the_layers(saved, selection)

    def edit(model: PreTrainedModel) -> None:
        alter_layers(model)
        for index, layer in enumerate(layer_stack(model)):
            if selection is not None and index not in selection.layers:
                skip_loading(layer)

    config = edited_config(saved.model.config, {"quantization_config": ABSENT, ATTENTION_KEY: None})
    options["state_dict"] = weights
    with quietly():
        model, outcome = _from_pretrained(saved.checkpoint, config, None, edit, **options)
    notes += _check_outcome(saved.checkpoint, saved.translation, saved.model, outcome)
    restore_packed(model, packed, saved.model)
    return model


def _placeholders_outside_the_layers(
    saved: SavedWeights, selection: Selection
) -> dict[str, Tensor]:
    """A family's code may set up or tie any of these weights, so they must exist while it loads."""
    outside = [name for name in saved.expected if not name.startswith(f"{selection.stack}.")]
    left_out = [name for name in outside if not selection.holds(name)]
    return {name: placeholder(saved.expected[name]) for name in left_out}


def _from_pretrained(
    checkpoint: Checkpoint,
    config: PreTrainedConfig,
    source: str | None,
    edit: Callable[[PreTrainedModel], None] | None,
    **options: object,
) -> tuple[PreTrainedModel, _Outcome]:
    """`edit` is called on the empty model. With no `source`, the options have a `state_dict`."""
    model_class, config = model_class_for(config)
    loader = model_class if edit is None else editing_subclass(model_class, edit)
    try:
        with BUILDING:
            model, outcome = loader.from_pretrained(
                source,
                config=config,
                trust_remote_code=False,
                use_kernels=False,  # on a GPU, transformers would run code from the Hub
                weights_only=True,
                output_loading_info=True,
                ignore_mismatched_sizes=True,  # so that they are listed, and refused by name
                **options,
            )
    except (MemoryError, torch.OutOfMemoryError):
        raise
    except Exception as error:
        raise KitError(f"Could not load the model in {checkpoint.name!r}: {error}") from error
    model.__class__ = model_class
    model.name_or_path = checkpoint.name
    model.config.name_or_path = checkpoint.name
    return model, outcome


def _check_outcome(
    checkpoint: Checkpoint, translation: Translation, model: PreTrainedModel, outcome: _Outcome
) -> list[str]:
    """A tensor that is missing, misshapen or has no place in its layer is an error.

    Errors give the saved names. Any other tensors that were left out come back as a note.
    """
    unexpected = [name for name in outcome["unexpected_keys"] if not DISCARDED.search(name)]
    missing = {saved_name(translation, name) for name in outcome["missing_keys"]}
    if missing:
        message = f"{checkpoint.name!r} lacks weights that its config needs: {_some(missing)}."
        if any(name.endswith("norm.scale") for name in unexpected):
            message += ' For RMSNorm, pass family="gpt_neox_13b".'
        raise KitError(message)

    misshapen = [
        f"{saved_name(translation, name)} is {list(found)}, not {list(needed)}"
        for name, found, needed in outcome["mismatched_keys"]
    ]
    if misshapen:
        raise KitError(
            f"The weights in {checkpoint.name!r} do not fit its config: {_some(misshapen)}."
        )

    if not unexpected:
        return []
    stray = _inside_layers(model, unexpected)
    if stray:
        raise KitError(
            f"{checkpoint.name!r} has weights that a {model.config.model_type} layer with this "
            f"config would ignore: {_some(stray)}. Check the family, and the config's bias "
            "settings."
        )
    return [f"tensors left out: {_some(unexpected)}"]


def _inside_layers(model: PreTrainedModel, names: Iterable[str]) -> list[str]:
    """Those of `names` that lie in a layer of `model`, with or without the base model's prefix."""
    layers = layer_stack(model)
    stack = module_name(model, layers)
    spellings = {stack, stack.removeprefix(f"{model.base_model_prefix}.")}
    starts = tuple(f"{spelling}.{index}." for spelling in spellings for index in range(len(layers)))
    return [name for name in names if name.startswith(starts)]


def _some(names: Collection[str]) -> str:
    shown = ", ".join(sorted(names)[:NAMES_IN_A_MESSAGE])
    more = len(names) - NAMES_IN_A_MESSAGE
    return f"{shown} and {more} more" if more > 0 else shown
