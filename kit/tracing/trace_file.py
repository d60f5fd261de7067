"""A trace on disk: one safetensors file, with no pickle.

The metadata has `format`, `version`, `crc32` and `fields`. `fields` is JSON that mirrors the trace.
In it, {"tensor": name} stands for one of the file's tensors, {"mapping": [[key, value], ...]} for a
dict, and {"type": name, "fields": {...}} for one of `RECORDS`.
"""

import json
import os
import zlib
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, TypeAlias

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor

from kit.attention.call import AttentionCall, Part
from kit.errors import KitError
from kit.model.rope import RopeLayout
from kit.writing import PathLike, replacing_file

FORMAT = "kit-trace"
VERSION = "2"
# What the file calls each kind of record, the class that holds it, and the fields that are stored.
RECORDS: dict[str, tuple[type, str]] = {
    "AttentionCall": (
        AttentionCall,
        "parts v scale softcap sinks causal dense_mask prefix kv_copies origins position_ids",
    ),
    "Part": (Part, "q k spans window prefix bias angles"),
    "Layout": (RopeLayout, "pairing offset sign"),
    "Rotation": (dict, "positions frequencies layout"),  # only in version 1
}

Scalar = str | int | float | None
Record = AttentionCall | Part | RopeLayout
Encoded: TypeAlias = "Scalar | Sequence[Encoded] | Mapping[str, Encoded]"
Stored: TypeAlias = "Scalar | Tensor | Record | tuple[Stored, ...] | Mapping[int | str, Stored]"
# A trace's fields by name, each of the type that `Trace` declares for it.
Fields = dict[str, Any]


def write_fields(path: PathLike, values: Fields) -> None:
    tensors: dict[str, Tensor] = {}
    text = json.dumps({name: _encode(value, name, tensors) for name, value in values.items()})
    checksum = _checksum(text, tensors)
    metadata = {"format": FORMAT, "version": VERSION, "fields": text, "crc32": checksum}
    with replacing_file(path) as staged:
        save_file(tensors, staged, metadata)


def read_fields(path: PathLike) -> Fields:
    metadata, tensors = _read_checked(_existing_file(path))
    encoded = json.loads(metadata["fields"])
    saved = {name: _decode(value, tensors) for name, value in encoded.items()}
    if metadata["version"] == "1":
        _upgrade_version_1(saved)
    return saved


def _existing_file(path: PathLike) -> Path:
    if isinstance(path, str | os.PathLike):
        path = Path(os.path.expanduser(path))
        if path.is_file():
            return path
    raise KitError(
        f"There is no file at {str(path)!r}. Pass the path that was given to trace.save."
    )


def _read_checked(path: Path) -> tuple[dict[str, str], dict[str, Tensor]]:
    """The metadata and the tensors of a file that is a whole trace."""
    damaged = f"{path} is damaged, or is not a saved trace. Copy it again, or trace the model again"
    try:
        with safe_open(path, "pt") as file:
            metadata = file.metadata() or {}
            _check_format(path, metadata)
            names = file.keys()
            # Copies, so that the trace does not depend on a file that may be overwritten.
            tensors = {name: file.get_tensor(name).clone() for name in names}
    except (OSError, SafetensorError) as error:
        raise KitError(f"{damaged}: {error}") from error
    if _checksum(metadata.get("fields", ""), tensors) != metadata.get("crc32"):
        raise KitError(f"{damaged}: its checksum does not match.")
    return metadata, tensors


def _check_format(path: Path, metadata: Mapping[str, str]) -> None:
    if metadata.get("format") != FORMAT:
        raise KitError(f"{path} is a safetensors file, but trace.save did not write it.")
    version = metadata.get("version")
    if version not in ("1", VERSION):
        raise KitError(
            f"{path} has format version {version}, and this kit reads up to {VERSION}. "
            "Upgrade the kit."
        )


def _upgrade_version_1(saved: Fields) -> None:
    """There, each layer has one record with its layout, its frequencies and the positions."""
    saved["positions"] = torch.zeros_like(saved["real"])
    saved["ropes"] = {}
    for index, rotation in saved.pop("rotations").items():
        saved["positions"] = rotation["positions"]  # the same in every layer
        saved["ropes"][index] = rotation["layout"], rotation["frequencies"]


def _encode(value: Stored, name: str, tensors: dict[str, Tensor]) -> Encoded:
    """`value` as JSON. Its tensors go into `tensors`, under names that start with `name`."""

    def child(key: int | str, item: Stored) -> Encoded:
        return _encode(item, f"{name}.{key}", tensors)

    if isinstance(value, Tensor):
        # A copy, since safetensors refuses shared memory.
        tensors[name] = value.cpu().clone(memory_format=torch.contiguous_format)
        return {"tensor": name}
    if isinstance(value, Mapping):
        return {"mapping": [[key, child(key, item)] for key, item in value.items()]}
    if isinstance(value, AttentionCall | Part | RopeLayout):
        kind = next(kind for kind, (holder, _) in RECORDS.items() if isinstance(value, holder))
        _, stored = RECORDS[kind]
        inner = {field: child(field, getattr(value, field)) for field in stored.split()}
        return {"type": kind, "fields": inner}
    if isinstance(value, tuple):
        return [child(index, item) for index, item in enumerate(value)]
    return value


def _decode(value: Any, tensors: Mapping[str, Tensor]) -> Stored:
    """The inverse of `_encode`, for JSON whose checksum has matched."""
    match value:
        case {"tensor": name}:
            return tensors[name]
        case {"mapping": items}:
            return {key: _decode(item, tensors) for key, item in items}
        case {"type": kind, "fields": inner}:
            holder, stored = RECORDS[kind]
            names = [name for name in stored.split() if name in inner]
            return holder(**{name: _decode(inner[name], tensors) for name in names})
        case list():
            return tuple(_decode(item, tensors) for item in value)
    return value


def _checksum(text: str, tensors: Mapping[str, Tensor]) -> str:
    """safetensors notices a file that was cut short, but not one whose bytes have changed."""
    crc = zlib.crc32(text.encode())
    for name, tensor in sorted(tensors.items()):
        crc = zlib.crc32(f"{name} {tensor.dtype} {list(tensor.shape)}".encode(), crc)
        if tensor.numel():
            crc = zlib.crc32(tensor.flatten().view(torch.uint8).numpy().data, crc)
    return f"{crc:08x}"
