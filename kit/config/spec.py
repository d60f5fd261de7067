"""`ModelSpec`: what a config says, in the same words for every family, and the memory that follows from it."""

import copy
import math
from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field, fields
from typing import Any, NamedTuple

import pandas as pd
from transformers import PreTrainedConfig

from kit.devices import DType, bits_of
from kit.display.summaries import Summarized
from kit.errors import KitError, check_index, check_integer
from kit.rope.spec import RopeSpec

GROUP_SIZE, ROW_MULTIPLE = 32, 64  # what `kit.quantize` pads an int4 matrix to, by default
Shapes = Mapping[tuple[int, int], int]  # how many matrices there are of each [rows, width]


class LayerCache(NamedTuple):
    """The numbers that one layer caches for one sequence. Some recurrent states stay in fp32 whatever the dtype."""

    per_token: int
    most_tokens: int | None
    state: int
    fp32_state: int


class Weights(NamedTuple):
    total: int
    matrices: Shapes  # of the linear layers and the experts
    tables: Shapes  # the embedding and the head, counted once if they are tied


class LayerSpec(NamedTuple):
    rope: RopeSpec | None
    sliding_window: int | None


@dataclass(frozen=True)
class Experts:
    """The experts that take the place of the MLP in `layers`. Every token also passes an MLP of `shared_size`."""

    count: int
    per_token: int
    size: int
    layers: tuple[int, ...]
    normalised: bool | None = (
        True  # the chosen experts' weights add up to 1; None if the config does not say
    )
    shared_size: int = 0
    shared_gate: bool = False

    def __str__(self) -> str:
        shared = f", and {self.shared_size:,} shared" if self.shared_size else ""
        return f"{self.per_token} of {self.count}, {self.size:,} wide{shared}, in {len(self.layers)} layers"


@dataclass(frozen=True, repr=False, kw_only=True)
class ModelSpec(Summarized):
    """A description of a decoder: its sizes, the parts of its layers, and its rotary embedding.

    `trained_length` is the length before any scaling, and `max_length` is what the config claims; both are None for
    a model with no limit. `ropes` has the rotary embedding of each layer type that has one, and `rope` is that of the
    full-attention layers, or the only one. `sources` says where each value came from, `unused` lists the config's
    keys that played no part, and `unsupported` says why the model cannot be built, if it cannot.
    """

    family: str
    num_layers: int
    hidden_size: int
    num_heads: int
    num_kv_heads: int
    head_dim: int
    intermediate_size: int
    vocab_size: int
    trained_length: int | None
    max_length: int | None
    rope: RopeSpec | None
    ropes: Mapping[str, RopeSpec] = field(default_factory=dict, hash=False)
    layer_types: tuple[str, ...] = ()  # in transformers' words, such as "sliding_attention"
    rotating_layers: tuple[int, ...] = ()
    sliding_window: int | None = None
    windowed_layers: tuple[int, ...] = ()
    chunk_size: int | None = None  # in the "chunked_attention" layers
    norm: str = "rms"  # or "layer"
    norm_eps: float = 1e-6
    final_norm: bool = True
    qk_norm: bool = False
    activation: str | None = "silu"
    gated_mlp: bool = True
    experts: Experts | None = None
    qkv_bias: bool = False
    output_bias: bool = False
    mlp_bias: bool = False
    parallel_residual: bool = False
    tie_embeddings: bool = False
    prefix_length: int = 0  # tuned keys and values in each layer, ahead of the text
    bos_token_id: int | None = None
    eos_token_id: int | tuple[int, ...] | None = None
    pad_token_id: int | None = None
    quantization: str | None = None  # of the checkpoint
    block_prefix: str = "model.layers"  # of the checkpoint's tensor names

    unsupported: tuple[str, ...] = ()
    sources: Mapping[str, str] = field(default_factory=dict, compare=False)
    unused: tuple[str, ...] = field(default=(), compare=False)
    _config: PreTrainedConfig = field(compare=False)
    _weights: Weights = field(compare=False)
    _caches: tuple[LayerCache, ...] | None = field(compare=False)
    _describe_again: Callable[[Any, Mapping[str, Any]], "ModelSpec"] = field(compare=False)
    _read: dict[str, Any] = field(
        default_factory=dict, compare=False
    )  # `dataclasses.replace` passes it on

    def __post_init__(self) -> None:
        if not self._read:
            self._read.update(
                {one.name: getattr(self, one.name) for one in fields(self) if one.compare}
            )

    @property
    def kv_group_size(self) -> int:
        """The number of query heads that share a KV head."""
        return self.num_heads // max(self.num_kv_heads, 1)

    @property
    def num_parameters(self) -> int:
        """The parameters of the model that `kit.load` gives, with a tied head counted once."""
        return self._as_read()._weights.total

    def weight_bytes(self, dtype: DType = "bfloat16") -> int:
        """The size of the weights. For "int8" or "int4", it is that of a 16-bit model after `kit.quantize`."""
        return _weight_bytes(self._as_read()._weights, dtype)

    def cache_bytes(self, length: int, dtype: DType = "bfloat16", *, batch: int = 1) -> int:
        """The size of transformers' cache after `length` tokens, allowing for windows, latents and recurrent states."""
        if (layers := self._as_read()._caches) is None:
            raise KitError(
                f"The kit cannot work out the size of the cache that a {self.family} model keeps."
            )
        return check_integer("batch", batch) * _cache_bytes(
            layers, check_integer("length", length, low=0), dtype
        )

    def layer(self, index: int) -> LayerSpec:
        """The rotary embedding and the window of one layer. Either is None where the layer has none."""
        index = check_index("layer", index, self.num_layers)
        rope = self.ropes[self.layer_types[index]] if index in self.rotating_layers else None
        return LayerSpec(rope, self.sliding_window if index in self.windowed_layers else None)

    def to_transformers(self) -> PreTrainedConfig:
        """A new copy of the transformers config that this spec describes."""
        if self.unsupported:
            raise KitError(
                f"This {self.family} model cannot be built: {'; '.join(self.unsupported)}."
            )
        return copy.deepcopy(self._as_read()._config)

    def table(self) -> pd.DataFrame:
        """A row for each field, with its `value` and its `source`: a key, an override, a default, or derived."""
        values: dict[str, Any] = {}
        for name in (
            one.name for one in fields(self) if one.compare and not one.name.startswith("_")
        ):
            if name == "rope":
                parts = ("kind", "theta", "factor", "width", "pairing")
                values |= {f"rope.{part}": getattr(self.rope, part, None) for part in parts}
            elif name == "layer_types":
                values[name] = self._layer_counts()
            elif name not in ("ropes", "rotating_layers", "windowed_layers", "unsupported"):
                values[name] = getattr(self, name)
        rows = {
            name: (value, self.sources.get(name, "fixed for the family"))
            for name, value in values.items()
        }
        rows |= {
            name: (getattr(self, name), "derived") for name in ("kv_group_size", "num_parameters")
        }
        return pd.DataFrame.from_dict(rows, "index", object, ["value", "source"]).rename_axis(
            "field"
        )

    def _as_read(self) -> "ModelSpec":
        """The spec whose config and costs follow any field that `dataclasses.replace` has changed."""
        labels = ("family", "block_prefix", "quantization", "unsupported")
        edits = {name: getattr(self, name) for name in self._read if name not in labels}
        if not (
            edits := {name: value for name, value in edits.items() if value != self._read[name]}
        ):
            return self
        again = self._describe_again(self._config, edits)
        if missed := [name for name, value in edits.items() if getattr(again, name) != value]:
            raise KitError(
                f"A {self.family} config cannot store this {missed[0]}. Use kit.read_spec(..., overrides=)."
            )
        return again

    def _layer_counts(self) -> str:
        return ", ".join(f"{count} {kind}" for kind, count in Counter(self.layer_types).items())

    def _summary(self) -> tuple[str, dict[str, object]]:
        window, heads = self.sliding_window, self.num_heads
        is_uniform = (
            len(set(self.ropes.values())) == 1 and len(self.rotating_layers) == self.num_layers
        )
        ropes = {
            ("RoPE" if is_uniform else f"RoPE, {self._rotating(kind)} {kind} layers"): (
                f"{rope.label}, theta {rope.theta:,.10g}, {rope.width} channels paired as {rope.pairing}"
            )
            for kind, rope in self.ropes.items()
        }
        rows = {
            "layers": self.num_layers if len(set(self.layer_types)) < 2 else self._layer_counts(),
            "hidden size": f"{self.hidden_size:,} (MLP {self.intermediate_size:,})",
            "experts": self.experts,
            "heads": heads
            and f"{heads} query, {self.num_kv_heads} key/value, of size {self.head_dim}",
            "vocabulary": f"{self.vocab_size:,}",
            "length": self.max_length
            and f"trained to {self.trained_length:,}, claims {self.max_length:,}",
            "sliding window": window and f"{window:,}, in {len(self.windowed_layers)} layers",
            "chunks": self.chunk_size and f"{self.chunk_size:,} tokens",
            **ropes,
            "tuned prefix": self.prefix_length,
            "quantization": self.quantization,
            "unsupported": "\n".join(self.unsupported),
        }
        title = f"{self.family} model, {self.num_parameters / 1e9:.3g} billion parameters"
        return title, {label: value for label, value in rows.items() if value}

    def _rotating(self, kind: str) -> int:
        return sum(self.layer_types[index] == kind for index in self.rotating_layers)


def _weight_bytes(weights: Weights, dtype: DType) -> int:
    """Below 16 bits, this is what `kit.quantize` holds. It keeps the embedding and the head in int8."""
    if (bits := bits_of(dtype)) >= 16:
        return weights.total * bits // 8
    total = 2 * weights.total
    for shapes, packed in (
        (weights.matrices, _int8_bytes if bits == 8 else _int4_bytes),
        (weights.tables, _int8_bytes),
    ):
        total += sum(
            count * (packed(rows, width) - 2 * rows * width)
            for (rows, width), count in shapes.items()
        )
    return total


def _int8_bytes(rows: int, width: int) -> int:
    """Each row has its scale in fp32 and in bf16."""
    return rows * (width + 6)


def _int4_bytes(rows: int, width: int) -> int:
    """Each row has an fp32 scale, and each group two bf16 numbers."""
    groups = math.ceil(rows / ROW_MULTIPLE) * ROW_MULTIPLE * math.ceil(width / GROUP_SIZE)
    return groups * (GROUP_SIZE // 2 + 4) + 4 * rows


def _cache_bytes(layers: Iterable[LayerCache], length: int, dtype: DType) -> int:
    """For one sequence."""
    bits = bits_of(dtype)
    return sum(
        (layer.per_token * min(length, layer.most_tokens or length) + layer.state) * bits // 8
        + layer.fp32_state * 4
        for layer in layers
    )
