"""Reading weights into a model, and making sure that all of them arrived."""

import re
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import torch
from torch import Tensor

from kit.checkpoint import Checkpoint, names_in
from kit.config.skeleton import BUILDING, model_class_for, skeleton_of
from kit.devices import release_gaps
from kit.errors import KitError
from kit.loading.convert_weights import Tensors, saved_name
from kit.loading.saved_weights import DISCARDED, SavedWeights
from kit.quantization.saved_format import keeps_its_dtype, restore_packed


def load_native(checkpoint: Checkpoint, config: Any, notes: list[str], **options: Any) -> Any:
    """The model for `config`, from transformers' own `from_pretrained`."""
    model_class, config = model_class_for(config)
    if checkpoint.shards and checkpoint.is_local:
        for path in checkpoint.weight_files():
            names_in(path)  # transformers would not say which file is damaged
    try:
        with BUILDING:
            model, outcome = model_class.from_pretrained(
                checkpoint.name,
                config=config,
                trust_remote_code=False,
                weights_only=True,
                output_loading_info=True,
                ignore_mismatched_sizes=True,  # so that they are listed, and refused by name below
                **checkpoint.hub_options,
                **options,
            )
    except (MemoryError, torch.OutOfMemoryError):
        raise
    except Exception as error:
        raise KitError(f"Could not load the model in {checkpoint.name!r}: {error}") from error
    unexpected = [name for name in outcome["unexpected_keys"] if not DISCARDED.search(name)]
    _check_outcome(checkpoint, model, notes, outcome["missing_keys"], outcome["mismatched_keys"], unexpected)
    return model


def prepare_to_fill(model: Any, device: torch.device) -> None:
    """Give an empty `model` the buffers that no checkpoint holds, and the fp32 weights that its class asks for."""
    for module in model.modules():
        for name in module._non_persistent_buffers_set & {n for n, x in module._buffers.items() if x is not None}:
            module._buffers[name] = torch.zeros_like(module._buffers[name], device="cpu")
    model.initialize_weights()  # which computes those buffers, and leaves meta tensors alone
    for module in model.modules():
        module._buffers.update({n: x.to(device) for n, x in module._buffers.items() if x is not None and not x.is_meta})
    for pattern, dtype in model._get_dtype_plan(model.config.dtype).items():
        for name, tensor in model.state_dict(keep_vars=True).items():
            if re.search(pattern.replace("*", ".*"), name):
                tensor.data = tensor.data.to(dtype)


def read_weights(tensors: Tensors, device: torch.device, dtype_of: Callable[[str], Any]) -> dict[str, Tensor]:
    """Copies of `tensors`, which have native names."""
    weights = {}
    for name, tensor in tensors:
        cast = None if keeps_its_dtype(name, tensor) else dtype_of(name)
        weights[name] = tensor.to(device, cast, copy=True, memory_format=torch.contiguous_format)
        release_gaps(tensor.nbytes)
    return weights


def dtypes_in(model: Any) -> Callable[[str], Any]:
    dtypes = {name: tensor.dtype for name, tensor in model.state_dict().items()}
    return lambda name: dtypes.get(name, model.config.dtype)


def fill(model: Any, saved: SavedWeights, weights: dict[str, Tensor], notes: list[str]) -> None:
    """Give an empty `model` all its weights, or say which are missing or misshapen."""
    restore_packed(model, weights)
    # `state_dict` would copy every int4 layer into its saved layout.
    tensors = (*model.named_parameters(remove_duplicate=False), *model.named_buffers(remove_duplicate=False))
    empty = {name: tensor for name, tensor in tensors if tensor.is_meta}
    # Of two weights that the config ties, one is enough. Packed layers have been tied already.
    tied = {one: other for one, other in model.all_tied_weights_keys.items() if {one, other} <= empty.keys()}
    supplied = weights.keys() | {name for pair in tied.items() if weights.keys() & set(pair) for name in pair}
    check_fit(saved, notes, empty, weights, supplied)
    model.load_state_dict({name: weights[name] for name in empty.keys() & weights.keys()}, strict=False, assign=True)
    model.all_tied_weights_keys = tied
    model.tie_weights(missing_keys=empty.keys() - weights.keys(), recompute_mapping=False)


def check_fit(
    saved: SavedWeights,
    notes: list[str],
    empty: Mapping[str, Tensor],
    weights: Mapping[str, Tensor],
    supplied: Iterable[str],
) -> None:
    """Compare `weights` with the `empty` tensors that they are for. Errors use the checkpoint's own names."""
    found = {saved_name(saved.translation, name): (weights[name], empty[name]) for name in empty if name in weights}
    for name, (tensor, place) in found.items():
        if place.is_floating_point() and not tensor.is_floating_point():
            raise KitError(f"{saved.checkpoint.name!r}: {name} is {tensor.dtype}, and not a float.")
    missing = {saved_name(saved.translation, name) for name in empty.keys() - set(supplied)}
    mismatched = [
        (name, tensor.shape, place.shape) for name, (tensor, place) in found.items() if tensor.shape != place.shape
    ]
    _check_outcome(saved.checkpoint, saved.skeleton.model, notes, missing, mismatched, weights.keys() - empty.keys())


def _check_outcome(
    checkpoint: Checkpoint, model: Any, notes: list[str], missing: Any, mismatched: Any, unexpected: Any
) -> None:
    """A tensor that is missing, misshapen or has no place in its layer is an error."""
    if missing:
        hint = ' For RMSNorm, pass family="gpt_neox_13b".' if any(n.endswith("norm.scale") for n in unexpected) else ""
        raise KitError(f"{checkpoint.name!r} lacks weights that its config needs: {_some(missing)}.{hint}")
    if mismatched:
        shapes = [f"{name} is {list(saved)}, not {list(needed)}" for name, saved, needed in mismatched]
        raise KitError(f"The weights in {checkpoint.name!r} do not fit its config: {_some(shapes)}.")
    if not unexpected:
        return
    skeleton = skeleton_of(model)
    layers = range(len(skeleton.blocks))
    spellings = {name: (name, f"{model.base_model_prefix}.{name}") for name in unexpected}
    if stray := [name for name in unexpected if any(skeleton.block_index(one) in layers for one in spellings[name])]:
        raise KitError(
            f"{checkpoint.name!r} has weights that a {model.config.model_type} layer with this config would ignore: "
            f"{_some(stray)}. Check the family, and the config's bias settings."
        )
    notes.append(f"tensors left out: {_some(unexpected)}")


def _some(names: Any, most: int = 4) -> str:
    names = sorted(names)
    return ", ".join(names[:most]) + (f" and {len(names) - most} more" if len(names) > most else "")


def spread(model: Any, device_map: Any, max_memory: Any, offload_folder: Any) -> None:
    """Place a model that is whole on the CPU, as transformers places one while it loads."""
    from accelerate import dispatch_model, infer_auto_device_map

    try:
        if device_map in ("auto", "balanced", "balanced_low_0", "sequential"):
            device_map = infer_auto_device_map(model, max_memory, list(model._no_split_modules))
        places = device_map if isinstance(device_map, dict) else {"": device_map}
        dispatch_model(model, places, offload_dir=offload_folder, skip_keys=model._skip_keys_device_placement)
    except (ValueError, RuntimeError) as error:
        raise KitError(f"Could not place the model: {error}") from error
