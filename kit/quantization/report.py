"""How a model's weights are stored, read from the live model."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import pandas as pd
from torch import Tensor, nn

from kit.config.own_keys import scheme_in
from kit.devices import dtype_name
from kit.display import Summarized
from kit.model.parts import find_outer
from kit.model.state import model_state
from kit.quantization.layers import PackedEmbedding

HELD_AS = {"Int8Linear": "int8", "Int4Linear": "int4", "Linear4bit": "nf4", "Linear8bitLt": "llm.int8"}


@dataclass(frozen=True, repr=False)
class Quantization(Summarized):
    """`table` has a row for each weight matrix: what it is `held_as`, and a `note` on any special treatment."""

    scheme: str
    bytes: int
    table: pd.DataFrame

    @property
    def groups(self) -> dict[str, str]:
        """The matrices that are treated alike, in words."""
        rows = {}
        for (held, note), names in self.table.groupby(["held_as", "note"], sort=False).groups.items():
            which = names[0] if len(names) == 1 else f"{len(names)} matrices, such as {names[0]}"
            rows[f"{held}, {note}".removesuffix(", ")] = which
        return rows

    def _summary(self) -> tuple[str, dict[str, Any]]:
        return f"Quantized to {self.scheme}: {self.bytes / 1e6:,.1f} MB", self.groups


def scheme_of(model: Any) -> str | None:
    """The scheme that `model` is quantized with, whoever did it."""
    return scheme_in(getattr(find_outer(model).config, "quantization_config", None))


def describe(model: Any) -> Quantization:
    outer, rows = find_outer(model), {}
    notes = model_state(model).quantization_notes
    for name, module in outer.named_modules():
        matrices = [weight for weight in module.parameters(recurse=False) if weight.ndim > 1]
        if isinstance(module, PackedEmbedding) and module.tied:
            rows[name] = ("int8", "shared with the head")
        elif matrices:
            held = HELD_AS.get(type(module).__name__, dtype_name(matrices[0].dtype))
            name = name.removesuffix(".table")
            rows[name] = (held, notes.get(name, ""))
    table = pd.DataFrame.from_dict(rows, "index", columns=["held_as", "note"]).rename_axis("module")
    return Quantization(scheme_of(model) or "nothing", bytes_held(model), table)


def bytes_held(model: nn.Module) -> int:
    """Of every tensor that the model keeps alive, each storage once. bitsandbytes keeps some outside its buffers."""

    def tensors_of(owner: Any, depth: int) -> Iterator[Tensor]:
        for value in (owner if isinstance(owner, dict) else getattr(owner, "__dict__", {})).values():
            if isinstance(value, Tensor):
                yield value
            if depth and not isinstance(value, nn.Module):
                yield from tensors_of(value, depth - 1)

    storages = (tensor.untyped_storage() for module in model.modules() for tensor in tensors_of(module, 4))
    return sum({storage.data_ptr(): storage.nbytes() for storage in storages}.values())
