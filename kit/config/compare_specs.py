"""Several specs at once: side by side, and against a device's memory."""

from bisect import bisect_right
from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import partial

import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from kit.config.memory_widget import LONGEST, MemoryPanel, plot_memory
from kit.config.read_spec import read_spec
from kit.config.registry import PRESETS
from kit.config.spec import ModelSpec
from kit.devices import DType, bits_of, dtype_name
from kit.display.summaries import Tabulated
from kit.errors import KitError, check_integer, check_number


def compare_specs(sources: object = None, *, differing: bool = False) -> pd.DataFrame:
    """Put several specs side by side in a DataFrame, with one column for each.

    `sources` is a list, or a dict with labels, of anything that `read_spec` reads. By default it is all the presets.
    `differing` leaves out the rows on which all agree.
    """
    table = pd.DataFrame(
        {label: spec.table()["value"] for label, spec in _named_specs(sources).items()}
    )
    return table[table.map(str).nunique(axis=1) > 1] if differing else table


@dataclass(frozen=True, repr=False)
class MemoryEstimate(Tabulated):
    """Weights and KV cache, in GB of 10^9 bytes. Activations and the framework's own memory come on top."""

    specs: Mapping[str, ModelSpec]
    length: int
    dtype: str
    batch: int
    memory_gb: float

    @property
    def table(self) -> pd.DataFrame:
        sizes = {
            label: (self._weights_gb(spec), self._cache_gb(spec, self.length))
            for label, spec in self.specs.items()
        }
        table = pd.DataFrame(sizes, index=["weights_gb", "cache_gb"]).T
        return table.assign(total_gb=table.sum(axis=1), fits=table.sum(axis=1) <= self.memory_gb)

    @property
    def lengths(self) -> pd.DataFrame:
        """The `longest` text whose cache fits beside each model's weights, up to 2^31, and the model's `max_length`."""
        rows = {}
        for label, spec in self.specs.items():
            room = self.memory_gb - self._weights_gb(spec)
            rows[label] = (
                bisect_right(range(1, LONGEST + 1), room, key=partial(self._cache_gb, spec)),
                spec.max_length,
            )
        return pd.DataFrame.from_dict(rows, "index", columns=["longest", "max_length"])

    def _weights_gb(self, spec: ModelSpec) -> float:
        return spec.weight_bytes(self.dtype) / 1e9

    def _cache_gb(self, spec: ModelSpec, length: int) -> float:
        return (
            spec.cache_bytes(
                length, self.dtype if bits_of(self.dtype) >= 16 else "bfloat16", batch=self.batch
            )
            / 1e9
        )

    def plot(self, *, ax: Axes | None = None) -> Figure:
        return plot_memory(
            self.table.join(self.lengths), self.length, self.memory_gb, self._caption(), ax=ax
        )

    def explore(self) -> MemoryPanel:
        """`plot`, with the length, dtype, batch and memory as controls."""
        settings = {name: getattr(self, name) for name in ("length", "dtype", "batch", "memory_gb")}
        return MemoryPanel(lambda **changes: replace(self, **changes).plot(), **settings)

    def _caption(self) -> str:
        return f"{self.batch:,} x {self.length:,} tokens, {self.dtype} weights, {self.memory_gb:g} GB of memory"


def estimate_memory(
    sources: object = None,
    *,
    length: int = 32_768,
    dtype: DType = "bfloat16",
    batch: int = 1,
    memory_gb: float = 80,
) -> MemoryEstimate:
    """Estimate the memory for each model's weights and KV cache, and say whether it fits in `memory_gb`.

    `sources` is as for `compare_specs`. With "int8" or "int4" weights, the cache is counted in bf16.
    """
    length, batch = (
        check_integer("length", length, high=LONGEST),
        check_integer("batch", batch, high=2**20),
    )
    bits_of(dtype)
    memory_gb = check_number("memory_gb", memory_gb, above=0)
    return MemoryEstimate(_named_specs(sources), length, dtype_name(dtype), batch, memory_gb)


def _named_specs(sources: object) -> dict[str, ModelSpec]:
    sources = list(PRESETS) if sources is None else sources
    if isinstance(sources, Mapping) and not {"model_type", "architectures"} & sources.keys():
        named = {str(label): read_spec(source) for label, source in sources.items()}
    else:
        named = {}
        for source in sources if isinstance(sources, list | tuple) else [sources]:
            spec = read_spec(source)
            label = source if isinstance(source, str) else getattr(source, "name", spec.family)
            named[f"{label} ({len(named) + 1})" if label in named else label] = spec
    if not named:
        raise KitError("sources is empty.")
    return named
