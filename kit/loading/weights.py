"""Reading weights into a native model, and making sure that all of them arrived."""

import re
import threading
import zipfile
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from transformers import AutoModelForCausalLM

from kit.errors import KitError
from kit.files import MAX_INDEX_BYTES, Checkpoint, read_json

# `from_pretrained` changes process-wide state while it runs, torch's default dtype among it.
_LOCK = threading.Lock()


def load_weights(checkpoint: Checkpoint, config: Any, device: torch.device, notes: list[str], **options: Any) -> Any:
    """The model for `config`. A tensor that is missing, misshapen or has no place in its layer is an error."""
    if checkpoint.is_local:
        for path in _weight_files(checkpoint):
            _check_whole(path)
    try:
        with _LOCK:
            model, outcome = AutoModelForCausalLM.from_pretrained(
                checkpoint.name,
                config=config,
                device_map=None if device.type == "cpu" else device,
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

    if missing := outcome["missing_keys"]:
        raise KitError(f"{checkpoint.name!r} lacks weights that its config needs: {_some(missing)}.")
    if mismatched := outcome["mismatched_keys"]:
        shapes = [f"{name} is {list(saved)}, not {list(needed)}" for name, saved, needed in mismatched]
        raise KitError(f"The weights in {checkpoint.name!r} do not fit its config: {_some(shapes)}.")
    extra = outcome["unexpected_keys"]
    layers = {name: re.search(r"\blayers\.(\d+)\.", name) for name in extra}
    if stray := [name for name, layer in layers.items() if layer and int(layer[1]) < config.num_hidden_layers]:
        raise KitError(
            f"{checkpoint.name!r} has weights that a {config.model_type} layer with this config would ignore: "
            f"{_some(stray)}. Check the family, and the config's bias settings."
        )
    if extra:
        notes.append(f"tensors left out: {_some(extra)}")
    return model


def _weight_files(checkpoint: Checkpoint) -> list[Path]:
    """The files that transformers will read from a folder."""
    for name in ("model.safetensors", "pytorch_model.bin"):
        if single := checkpoint.find(name):
            return [single]
        if index := checkpoint.find(f"{name}.index.json"):
            shards = read_json(index, MAX_INDEX_BYTES).get("weight_map")
            if not isinstance(shards, dict):
                raise KitError(f"{index} has no weight_map.")
            return [index.parent / shard for shard in sorted(set(map(str, shards.values())))]
    raise KitError(f"{checkpoint.name!r} has no weights: no model.safetensors, pytorch_model.bin or index of shards.")


def _check_whole(path: Path) -> None:
    if not path.is_file():
        raise KitError(f"{path} is missing, though the index lists it. Download it again.")
    try:
        if path.suffix == ".safetensors":
            safe_open(path, "pt")
            return
        with path.open("rb") as file:
            if file.read(1) != b"\x80":  # a bare pickle, from before torch wrote archives, has no index to check
                zipfile.ZipFile(file)
    except (SafetensorError, zipfile.BadZipFile, OSError) as error:
        raise KitError(f"{path} is cut short or damaged ({error}). Download it again.") from error


def _some(names: Any, most: int = 4) -> str:
    names = sorted(names)
    return ", ".join(names[:most]) + (f" and {len(names) - most} more" if len(names) > most else "")
