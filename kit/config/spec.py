"""`ModelSpec`: what a config says, in the same words for every family, and what that costs."""

import copy
import math
from collections import Counter
from collections.abc import Callable, Hashable, Mapping
from dataclasses import InitVar, dataclass, field, fields
from typing import NamedTuple

import pandas as pd
from transformers import PreTrainedConfig

from kit.devices import DType, bits_of
from kit.display.summaries import Summarized
from kit.errors import KitError, check_index, check_integer
from kit.rope.spec import RopeSpec

# What `kit.quantize` pads an int4 matrix to, by default.
GROUP_SIZE = 32
ROW_MULTIPLE = 64
ROPE_ROWS = ("kind", "theta", "factor", "width", "pairing")
NOT_IN_TABLE = ("ropes", "rotating_layers", "windowed_layers", "unsupported")

Shapes = Mapping[tuple[int, ...], int]  # how many matrices there are of each [rows, width]
TokenId = int | tuple[int, ...] | None  # a config may list several, as it often does for "eos"


class LayerCache(NamedTuple):
    """How many numbers one layer caches for one sequence."""

    per_token: int
    most_tokens: int | None
    state: int
    fp32_state: int  # some recurrent states stay in fp32 whatever the dtype

    def bytes(self, length: int, dtype: DType) -> int:
        tokens = min(length, self.most_tokens or length)
        numbers = self.per_token * tokens + self.state
        return numbers * bits_of(dtype) // 8 + 4 * self.fp32_state


class Weights(NamedTuple):
    total: int
    matrices: Shapes  # of the linear layers and the experts
    tables: Shapes  # the embedding and the head, counted once if they are tied

    def bytes(self, dtype: DType) -> int:
        """Below 16 bits, this is what `kit.quantize` holds. It keeps the tables in int8."""
        bits = bits_of(dtype)
        if bits >= 16:
            return self.total * bits // 8
        saved_in_matrices = _bytes_saved(self.matrices, _int8_bytes if bits == 8 else _int4_bytes)
        saved_in_tables = _bytes_saved(self.tables, _int8_bytes)
        return 2 * self.total - saved_in_matrices - saved_in_tables


class LayerSpec(NamedTuple):
    rope: RopeSpec | None
    sliding_window: int | None


@dataclass(frozen=True)
class Experts:
    """The experts that take the place of the MLP in `layers`.

    Every token also passes an MLP of `shared_size`. `normalised` says whether the chosen experts'
    weights add up to 1, and is None if the config does not say.
    """

    count: int
    per_token: int
    size: int
    layers: tuple[int, ...]
    normalised: bool | None = True
    shared_size: int = 0
    shared_gate: bool = False

    def __str__(self) -> str:
        routed = f"{self.per_token} of {self.count}, {self.size:,} wide"
        shared = f", and {self.shared_size:,} shared" if self.shared_size else ""
        return f"{routed}{shared}, in {len(self.layers)} layers"


@dataclass(frozen=True, repr=False, kw_only=True)
class ModelSpec(Summarized):
    """A description of a decoder: its sizes, the parts of its layers, and its rotary embedding.

    `trained_length` is the length before any scaling, and `max_length` is what the config claims.
    Both are None for a model with no limit. `ropes` has the rotary embedding of each layer type
    that has one, and `rope` is that of the full-attention layers, or the only one. `sources` says
    where each value came from, `unused` lists the config's keys that played no part, and
    `unsupported` says why the model cannot be built, if it cannot.

    For a spec with other values, use `kit.read_spec(source, overrides=...)`.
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
    ropes: Mapping[str, RopeSpec] = field(hash=False)
    layer_types: tuple[str, ...]  # in transformers' words, such as "sliding_attention"
    rotating_layers: tuple[int, ...]
    sliding_window: int | None
    windowed_layers: tuple[int, ...]
    chunk_size: int | None  # in the "chunked_attention" layers
    norm: str  # "rms" or "layer"
    norm_eps: float
    final_norm: bool
    qk_norm: bool
    activation: str | None
    gated_mlp: bool
    experts: Experts | None
    qkv_bias: bool
    output_bias: bool
    mlp_bias: bool
    parallel_residual: bool
    tie_embeddings: bool
    prefix_length: int  # tuned keys and values in each layer, ahead of the text
    bos_token_id: TokenId
    eos_token_id: TokenId
    pad_token_id: TokenId
    quantization: str | None  # of the checkpoint
    block_prefix: str  # of the checkpoint's tensor names

    unsupported: tuple[str, ...]
    sources: Mapping[str, str] = field(compare=False)
    unused: tuple[str, ...] = field(compare=False)
    _config: PreTrainedConfig = field(compare=False)
    _weights: Weights = field(compare=False)
    _caches: tuple[LayerCache, ...] | None = field(compare=False)
    # This makes `dataclasses.replace` fail. It would leave the config and the costs as they were.
    _made_by_read_spec: InitVar[bool]

    @property
    def kv_group_size(self) -> int:
        """The number of query heads that share a KV head."""
        return self.num_heads // max(self.num_kv_heads, 1)

    @property
    def num_parameters(self) -> int:
        """The parameters of the model that `kit.load` gives, with a tied head counted once."""
        return self._weights.total

    def weight_bytes(self, dtype: DType = "bfloat16") -> int:
        """The weights' size. For "int8" or "int4", that of a 16-bit model after `kit.quantize`."""
        return self._weights.bytes(dtype)

    def cache_bytes(self, length: int, dtype: DType = "bfloat16", *, batch: int = 1) -> int:
        """The size of transformers' cache after `length` tokens.

        It allows for windows, latents and recurrent states.
        """
        if self._caches is None:
            raise KitError(
                f"The kit cannot work out the size of the cache that a {self.family} model keeps."
            )
        batch = check_integer("batch", batch)
        length = check_integer("length", length, low=0)
        return batch * sum(layer.bytes(length, dtype) for layer in self._caches)

    def layer(self, index: int) -> LayerSpec:
        """The RoPE and the window of one layer. Either is None where the layer has none."""
        index = check_index("layer", index, self.num_layers)
        rope = self.ropes[self.layer_types[index]] if index in self.rotating_layers else None
        window = self.sliding_window if index in self.windowed_layers else None
        return LayerSpec(rope, window)

    def to_transformers(self) -> PreTrainedConfig:
        """A new copy of the transformers config that this spec describes."""
        if self.unsupported:
            reasons = "; ".join(self.unsupported)
            raise KitError(f"This {self.family} model cannot be built: {reasons}.")
        return copy.deepcopy(self._config)

    def table(self) -> pd.DataFrame:
        """A row for each field, with its `value` and its `source`.

        The source is a key, an override, a default, or how the value was derived.
        """
        values: dict[str, Hashable] = {}
        for name in (one.name for one in fields(self) if one.compare):
            if name == "rope":
                values |= {f"rope.{part}": getattr(self.rope, part, None) for part in ROPE_ROWS}
            elif name == "layer_types":
                values[name] = self._layer_counts()
            elif name not in NOT_IN_TABLE:
                values[name] = getattr(self, name)

        rows = {}
        for name, value in values.items():
            rows[name] = (value, self.sources.get(name, "fixed for the family"))
        for name in ("kv_group_size", "num_parameters"):
            rows[name] = (getattr(self, name), "derived")
        table = pd.DataFrame.from_dict(rows, "index", dtype=object, columns=["value", "source"])
        return table.rename_axis("field")

    def _layer_counts(self) -> str:
        return ", ".join(f"{count} {kind}" for kind, count in Counter(self.layer_types).items())

    def _summary(self) -> tuple[str, Mapping[str, str]]:
        is_mixed = len(set(self.layer_types)) > 1
        rows = {
            "layers": self._layer_counts() if is_mixed else str(self.num_layers),
            "hidden size": f"{self.hidden_size:,} (MLP {self.intermediate_size:,})",
        }
        if self.experts:
            rows["experts"] = str(self.experts)
        if self.num_heads:
            counts = f"{self.num_heads} query, {self.num_kv_heads} key/value"
            rows["heads"] = f"{counts}, of size {self.head_dim}"
        rows["vocabulary"] = f"{self.vocab_size:,}"
        if self.max_length:
            rows["length"] = f"trained to {self.trained_length:,}, claims {self.max_length:,}"
        if self.sliding_window:
            layers = len(self.windowed_layers)
            rows["sliding window"] = f"{self.sliding_window:,}, in {layers} layers"
        if self.chunk_size:
            rows["chunks"] = f"{self.chunk_size:,} tokens"
        rows |= self._rope_rows()
        if self.prefix_length:
            rows["tuned prefix"] = str(self.prefix_length)
        if self.quantization:
            rows["quantization"] = self.quantization
        if self.unsupported:
            rows["unsupported"] = "\n".join(self.unsupported)
        return f"{self.family} model, {self.num_parameters / 1e9:.3g} billion parameters", rows

    def _rope_rows(self) -> dict[str, str]:
        """One row if all layers rotate alike, and otherwise one for each layer type."""
        counts = Counter(self.layer_types[index] for index in self.rotating_layers)
        is_uniform = len(set(self.ropes.values())) == 1 and counts.total() == self.num_layers
        rows = {}
        for kind, rope in self.ropes.items():
            label = "RoPE" if is_uniform else f"RoPE, {counts[kind]} {kind} layers"
            channels = f"{rope.width} channels paired as {rope.pairing}"
            rows[label] = f"{rope.label}, theta {rope.theta:,.10g}, {channels}"
        return rows


def _bytes_saved(shapes: Shapes, packed_bytes: Callable[[int, int], int]) -> int:
    """By packing 16-bit matrices."""
    saved = 0
    for (rows, width), count in shapes.items():
        saved += count * (2 * rows * width - packed_bytes(rows, width))
    return saved


def _int8_bytes(rows: int, width: int) -> int:
    """Each row has its scale in fp32 and in bf16."""
    return rows * (width + 6)


def _int4_bytes(rows: int, width: int) -> int:
    """Each row has an fp32 scale, and each group two bf16 numbers."""
    padded_rows = math.ceil(rows / ROW_MULTIPLE) * ROW_MULTIPLE
    groups = padded_rows * math.ceil(width / GROUP_SIZE)
    return groups * (GROUP_SIZE // 2 + 4) + 4 * rows
