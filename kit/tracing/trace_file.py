"""A trace on disk: one safetensors file, with no pickle.

The metadata has `format`, `version`, `crc32` and `fields`. `fields` is JSON that mirrors the trace, in which
{"tensor": name} stands for one of the file's tensors, {"mapping": [[key, value], ...]} for a dict, and
{"type": name, "fields": {...}} for one of `RECORDS`.
"""

import json
import os
import zlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor

from kit.attention.call import AttentionCall, Part
from kit.errors import KitError
from kit.model.rope import RopeLayout
from kit.writing import PathLike, replacing_file

FORMAT, VERSION = "kit-trace", "2"
# What the file calls each kind of record, the class that holds it, and the fields that are stored.
RECORDS: dict[str, tuple[type, str]] = {
    "AttentionCall": (
        AttentionCall,
        "parts v scale softcap sinks causal dense_mask prefix origins position_ids",
    ),
    "Part": (Part, "q k spans window prefix bias"),
    "Layout": (RopeLayout, "pairing offset sign"),
    "Rotation": (dict, "positions frequencies layout"),  # only in version 1
}


def write_fields(path: PathLike, values: Mapping[str, object]) -> None:
    tensors: dict[str, Tensor] = {}
    text = json.dumps({name: _encode(value, name, tensors) for name, value in values.items()})
    metadata = {
        "format": FORMAT,
        "version": VERSION,
        "fields": text,
        "crc32": _checksum(text, tensors),
    }
    with replacing_file(path) as staged:
        save_file(tensors, staged, metadata)


def read_fields(path: PathLike) -> dict[str, Any]:
    if (
        not isinstance(path, str | os.PathLike)
        or not (path := Path(os.path.expanduser(path))).is_file()
    ):
        raise KitError(
            f"There is no file at {str(path)!r}. Pass the path that was given to trace.save."
        )
    damaged = f"{path} is damaged, or is not a saved trace. Copy it again, or trace the model again"
    try:
        with safe_open(path, "pt") as file:
            metadata = file.metadata() or {}
            if metadata.get("format") != FORMAT:
                raise KitError(f"{path} is a safetensors file, but trace.save did not write it.")
            if (version := metadata.get("version")) not in ("1", VERSION):
                raise KitError(
                    f"{path} has format version {version}, and this kit reads up to {VERSION}. Upgrade the kit."
                )
            # Copies, so that the trace does not depend on a file that may be overwritten.
            tensors = {name: file.get_tensor(name).clone() for name in file.keys()}  # noqa: SIM118
    except (OSError, SafetensorError) as error:
        raise KitError(f"{damaged}: {error}") from error
    if _checksum(metadata.get("fields", ""), tensors) != metadata.get("crc32"):
        raise KitError(f"{damaged}: its checksum does not match.")
    saved = {
        name: _decode(value, tensors) for name, value in json.loads(metadata["fields"]).items()
    }
    if (
        version == "1"
    ):  # each layer had one record with its layout, its frequencies and a copy of the positions
        rotations = saved.pop("rotations")
        saved["positions"] = next(
            (one["positions"] for one in rotations.values()), torch.zeros_like(saved["real"])
        )
        saved["ropes"] = {
            index: (one["layout"], one["frequencies"]) for index, one in rotations.items()
        }
    return saved


def _encode(value: object, name: str, tensors: dict[str, Tensor]) -> Any:
    if isinstance(value, Tensor):
        tensors[name] = value.cpu().clone(
            memory_format=torch.contiguous_format
        )  # safetensors refuses shared memory
        return {"tensor": name}
    if isinstance(value, Mapping):
        return {
            "mapping": [
                [key, _encode(item, f"{name}.{key}", tensors)] for key, item in value.items()
            ]
        }
    if isinstance(value, tuple):
        return [_encode(item, f"{name}.{index}", tensors) for index, item in enumerate(value)]
    for kind, (holder, stored) in RECORDS.items():
        if type(value) is holder:
            inner = {
                one: _encode(getattr(value, one), f"{name}.{one}", tensors)
                for one in stored.split()
            }
            return {"type": kind, "fields": inner}
    return value


def _decode(value: object, tensors: Mapping[str, Tensor]) -> Any:
    match value:
        case {"tensor": name}:
            return tensors[name]
        case {"mapping": items}:
            return {key: _decode(item, tensors) for key, item in items}
        case {"type": kind, "fields": inner}:
            holder, stored = RECORDS[kind]
            return holder(
                **{name: _decode(inner[name], tensors) for name in stored.split() if name in inner}
            )
        case list():
            return tuple(_decode(item, tensors) for item in value)
    return value


def _checksum(text: str, tensors: Mapping[str, Tensor]) -> str:
    """safetensors notices a file that was cut short, but not one whose bytes have changed."""
    crc = zlib.crc32(text.encode())
    for name, tensor in sorted(tensors.items()):
        crc = zlib.crc32(f"{name} {tensor.dtype} {list(tensor.shape)}".encode(), crc)
        crc = (
            zlib.crc32(tensor.flatten().view(torch.uint8).numpy().data, crc)
            if tensor.numel()
            else crc
        )
    return f"{crc:08x}"
