"""Several specs at once: side by side, and against a device's memory."""

from bisect import bisect_right
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import TypeAlias

import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from kit.config.memory_widget import LARGEST_BATCH, LONGEST, MemoryPanel, plot_memory
from kit.config.presets import PRESETS
from kit.config.read_spec import SpecSource, read_spec
from kit.config.spec import ModelSpec
from kit.devices import BITS, DType, bits_of, dtype_name
from kit.display.summaries import Tabulated
from kit.errors import KitError, check_choice, check_integer, check_number

SpecSources: TypeAlias = SpecSource | Sequence[SpecSource] | Mapping[str, SpecSource]


def compare_specs(sources: SpecSources | None = None, *, differing: bool = False) -> pd.DataFrame:
    """Put several specs side by side in a DataFrame, with one column for each.

    Args:
        sources: A list, or a dict with labels, of anything that `read_spec` reads. By default it
            is all the presets.
        differing: Whether to leave out the rows on which all agree.

    Example:
        >>> kit.compare_specs({"mine": model, "llama": "llama-2-7b"}, differing=True)
    """
    columns = {label: spec.table()["value"] for label, spec in _named_specs(sources).items()}
    table = pd.DataFrame(columns)
    if differing:
        return table[table.map(str).nunique(axis=1) > 1]
    return table


@dataclass(frozen=True, repr=False)
class MemoryEstimate(Tabulated):
    """Weights and KV cache, in GB of 10^9 bytes.

    Activations and the framework's own memory come on top.
    """

    specs: Mapping[str, ModelSpec]
    length: int
    dtype: str
    batch: int
    memory_gb: float

    @property
    def table(self) -> pd.DataFrame:
        """A row for each model, with `weights_gb`, `cache_gb`, `total_gb` and `fits`."""
        rows = {
            label: (self._weights_gb(spec), self._cache_gb(spec, self.length))
            for label, spec in self.specs.items()
        }
        table = pd.DataFrame.from_dict(rows, "index", columns=["weights_gb", "cache_gb"])
        table["total_gb"] = table["weights_gb"] + table["cache_gb"]
        table["fits"] = table["total_gb"] <= self.memory_gb
        return table

    @property
    def lengths(self) -> pd.DataFrame:
        """Each model's `max_length`, and the `longest` text whose cache fits, up to 2^31."""
        rows = {label: (self._longest(spec), spec.max_length) for label, spec in self.specs.items()}
        return pd.DataFrame.from_dict(rows, "index", columns=["longest", "max_length"])

    def plot(self, *, ax: Axes | None = None) -> Figure:
        """A bar for each model, against the memory."""
        table = self.table.join(self.lengths)
        return plot_memory(table, self.length, self.memory_gb, self._caption(), ax=ax)

    def explore(self) -> MemoryPanel:
        """`plot`, with the length, dtype, batch and memory as controls."""
        return MemoryPanel(
            lambda **changes: replace(self, **changes).plot(),
            length=self.length,
            dtype=self.dtype,
            batch=self.batch,
            memory_gb=self.memory_gb,
        )

    def _weights_gb(self, spec: ModelSpec) -> float:
        return spec.weight_bytes(self.dtype) / 1e9

    def _cache_gb(self, spec: ModelSpec, length: int) -> float:
        dtype = self.dtype if bits_of(self.dtype) >= 16 else "bfloat16"
        return spec.cache_bytes(length, dtype, batch=self.batch) / 1e9

    def _longest(self, spec: ModelSpec) -> int:
        room = self.memory_gb - self._weights_gb(spec)
        return bisect_right(range(1, LONGEST + 1), room, key=partial(self._cache_gb, spec))

    def _caption(self) -> str:
        tokens = f"{self.batch:,} x {self.length:,} tokens"
        return f"{tokens}, {self.dtype} weights, {self.memory_gb:g} GB of memory"


def estimate_memory(
    sources: SpecSources | None = None,
    *,
    length: int = 32_768,
    dtype: DType = "bfloat16",
    batch: int = 1,
    memory_gb: float = 80,
) -> MemoryEstimate:
    """Estimate the memory for each model's weights and KV cache, and say whether it fits.

    Activations and the framework's own memory come on top.

    Args:
        sources: A list, or a dict with labels, of anything that `read_spec` reads. By default it
            is all the presets.
        length: The number of tokens in each text.
        dtype: The type of the weights and the cache. With "int8" or "int4", the cache is in bf16.
        batch: The number of texts.
        memory_gb: The device's memory, in GB of 10^9 bytes.

    Returns:
        An estimate with a `table`, the longest `lengths` that fit, a `plot()` and a widget,
        `explore()`.

    Example:
        >>> estimate = kit.estimate_memory(["llama-2-7b"], length=4096, dtype="int4", memory_gb=16)
        >>> estimate.table["fits"].tolist()
        [True]
    """
    length = check_integer("length", length, high=LONGEST)
    dtype = check_choice("dtype", dtype_name(dtype), BITS)
    batch = check_integer("batch", batch, high=LARGEST_BATCH)
    memory_gb = check_number("memory_gb", memory_gb, above=0)
    return MemoryEstimate(_named_specs(sources), length, dtype, batch, memory_gb)


def _named_specs(sources: SpecSources | None) -> dict[str, ModelSpec]:
    if sources is None:
        return _labelled(list(PRESETS))
    if isinstance(sources, Mapping) and sources.keys().isdisjoint({"model_type", "architectures"}):
        specs = {str(label): read_spec(source) for label, source in sources.items()}
    else:
        specs = _labelled(sources if isinstance(sources, list | tuple) else [sources])
    if not specs:
        raise KitError("sources is empty.")
    return specs


def _labelled(sources: Sequence[SpecSource]) -> dict[str, ModelSpec]:
    """Each spec under its id, its file's name or its family, numbered if that is taken."""
    specs: dict[str, ModelSpec] = {}
    for number, source in enumerate(sources, 1):
        spec = read_spec(source)
        label = source if isinstance(source, str) else getattr(source, "name", spec.family)
        if label in specs:
            label = f"{label} ({number})"
        specs[label] = spec
    return specs
