"""Reading weights into a native model, and making sure that all of them arrived."""

import re
import threading
from typing import Any

import torch
from torch import Tensor
from transformers import MODEL_FOR_CAUSAL_LM_MAPPING, AutoModelForCausalLM

from kit.checkpoint import Checkpoint, names_in
from kit.config.spec import ModelSpec
from kit.devices import release_gaps
from kit.errors import KitError
from kit.loading.altered_layers import alter_layers
from kit.loading.convert_weights import Tensors, saved_name
from kit.quantization.saved_format import keeps_its_dtype, restore_packed

# Building a model changes process-wide state while it runs, torch's default dtype among it.
_LOCK = threading.Lock()


def load_native(checkpoint: Checkpoint, config: Any, notes: list[str], **options: Any) -> Any:
    """The model for `config`, from a checkpoint in transformers' own layout."""
    if checkpoint.is_local:
        for path in checkpoint.weight_files():
            names_in(path)  # transformers would not say which file is damaged
    try:
        with _LOCK:
            model, outcome = AutoModelForCausalLM.from_pretrained(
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
    _check_outcome(
        checkpoint, config, notes, outcome["missing_keys"], outcome["mismatched_keys"], outcome["unexpected_keys"]
    )
    return model


def empty_model(
    checkpoint: Checkpoint,
    spec: ModelSpec,
    device: torch.device,
    *,
    dtype: torch.dtype,
    attn_implementation: str | None,
    generation_config: Any,
) -> Any:
    """The model for `spec`, with its weights on the meta device."""
    config = spec.to_transformers()
    native = MODEL_FOR_CAUSAL_LM_MAPPING[next(c for c in type(config).__mro__ if c in MODEL_FOR_CAUSAL_LM_MAPPING)]
    config.name_or_path = checkpoint.name
    with _LOCK, torch.device("meta"):
        try:
            model = native._from_config(config, dtype=dtype, attn_implementation=attn_implementation)
        except (ValueError, KeyError, ImportError, AssertionError) as error:
            raise KitError(f"Could not build the model in {checkpoint.name!r}: {error}") from error
        alter_layers(model, spec)
    model.base_model.rotary_emb = type(model.base_model.rotary_emb)(config).to(device)
    model.generation_config = generation_config
    return model.eval()


def read_weights(model: Any, tensors: Tensors, device: torch.device, dtype: torch.dtype | None) -> dict[str, Tensor]:
    """Copies of `tensors`, which have native names."""
    head, weights = "embed_out." if hasattr(model, "embed_out") else "lm_head.", {}
    for name, tensor in tensors:
        name = re.sub(r"^(embed_out|lm_head)\.", head, name)  # its name varies by version
        cast = None if keeps_its_dtype(name, tensor) else dtype
        weights[name] = tensor.to(device, cast, copy=True, memory_format=torch.contiguous_format)
        release_gaps(tensor.nbytes)
    return weights


def fill(model: Any, checkpoint: Checkpoint, spec: ModelSpec, weights: dict[str, Tensor], notes: list[str]) -> None:
    """Give an empty `model` all its weights, or say which are missing or misshapen."""
    config = model.config
    restore_packed(model, weights)
    # Without a tied head, and without the packed layers, which are filled already.
    shapes = {name: parameter.shape for name, parameter in model.named_parameters() if parameter.is_meta}
    wanted = {saved_name(spec, name): (weights.get(name), shape) for name, shape in shapes.items()}
    found = [(name, tensor, shape) for name, (tensor, shape) in wanted.items() if tensor is not None]
    for name, tensor, _ in found:
        if not tensor.is_floating_point():
            raise KitError(f"{checkpoint.name!r}: {name} is {tensor.dtype}, and not a float.")
    missing = [name for name, (tensor, _) in wanted.items() if tensor is None]
    mismatched = [(name, tensor.shape, shape) for name, tensor, shape in found if tensor.shape != shape]
    _check_outcome(checkpoint, config, notes, missing, mismatched, weights.keys() - shapes.keys())

    model.load_state_dict({name: weights[name] for name in shapes}, strict=False, assign=True)
    if model.get_output_embeddings() is not None:
        model.tie_weights()
    model.eval()


def _check_outcome(
    checkpoint: Checkpoint, config: Any, notes: list[str], missing: Any, mismatched: Any, unexpected: Any
) -> None:
    """A tensor that is missing, misshapen or has no place in its layer is an error."""
    if missing:
        hint = ' For RMSNorm, pass family="gpt_neox_13b".' if any(n.endswith(".scale") for n in unexpected) else ""
        raise KitError(f"{checkpoint.name!r} lacks weights that its config needs: {_some(missing)}.{hint}")
    if mismatched:
        shapes = [f"{name} is {list(saved)}, not {list(needed)}" for name, saved, needed in mismatched]
        raise KitError(f"The weights in {checkpoint.name!r} do not fit its config: {_some(shapes)}.")
    layers = {name: re.search(r"\blayers\.(\d+)\.", name) for name in unexpected}
    if stray := [name for name, layer in layers.items() if layer and int(layer[1]) < config.num_hidden_layers]:
        raise KitError(
            f"{checkpoint.name!r} has weights that a {config.model_type} layer with this config would ignore: "
            f"{_some(stray)}. Check the family, and the config's bias settings."
        )
    if unexpected:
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
