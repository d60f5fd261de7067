"""`ModelSpec`: what a config says, in the same words for every family."""

from collections.abc import Mapping
from dataclasses import dataclass, field, fields
from typing import TYPE_CHECKING, Any, NamedTuple

from kit.config.rope import RopeSpec
from kit.display import Summarized
from kit.dtypes import bits_of
from kit.errors import check_index, check_integer

if TYPE_CHECKING:
    import pandas as pd


class LayerSpec(NamedTuple):
    rope: RopeSpec | None
    sliding_window: int | None


@dataclass(frozen=True)
class Experts:
    """The mixture that stands in for the MLP in `layers`. `shared_size` is the width that every token takes."""

    count: int
    per_token: int
    size: int
    layers: tuple[int, ...]
    normalised: bool = True  # the chosen experts' weights add up to 1
    shared_size: int = 0
    shared_gate: bool = False

    def __str__(self) -> str:
        shared = f", and {self.shared_size:,} shared" if self.shared_size else ""
        return f"{self.per_token} of {self.count}, {self.size:,} wide{shared}, in {len(self.layers)} layers"


@dataclass(frozen=True, repr=False, kw_only=True)
class ModelSpec(Summarized):
    """A decoder's sizes, parts and rotary embedding.

    `trained_length` is the length before any scaling, and `max_length` is what the config claims. `sources` says
    where each value came from, `unused` lists the config's keys that played no part, and `unsupported` says
    why the model cannot be built, if it cannot.
    """

    family: str
    num_layers: int
    hidden_size: int
    num_heads: int
    num_kv_heads: int
    head_dim: int
    intermediate_size: int
    vocab_size: int
    trained_length: int
    max_length: int
    rope: RopeSpec
    sliding_window: int | None = None
    windowed_layers: tuple[int, ...] = ()
    norm: str = "rms"  # or "layer"
    norm_eps: float = 1e-6
    final_norm: bool = True
    qk_norm: bool = False
    activation: str = "silu"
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
    _model_type: str | None = None  # of the transformers class that computes this model
    _layout: str = "native"  # how its checkpoints name and arrange their tensors
    _settings: Mapping[str, Any] = field(default_factory=dict, compare=False)  # the rest, in transformers' words

    @property
    def kv_group_size(self) -> int:
        """Query heads to a KV head."""
        return self.num_heads // self.num_kv_heads

    @property
    def num_parameters(self) -> int:
        """Of the loaded model, with a tied head counted once."""
        return sum(_count_parameters(self))

    def weight_bytes(self, dtype: Any = "bfloat16") -> int:
        """With "int8" or "int4", that is the blocks' matrices, and the rest stays in 16 bits. Scales are left out."""
        return _weight_bytes(self, dtype)

    def cache_bytes(self, length: int, dtype: Any = "bfloat16", *, batch: int = 1) -> int:
        """The KV cache after `length` tokens. A windowed layer keeps only its window."""
        return _cache_bytes(self, length, dtype, batch)

    def layer(self, index: int) -> LayerSpec:
        """The rotary embedding and window of one layer."""
        windowed = check_index("layer", index, self.num_layers) in self.windowed_layers
        return LayerSpec(self.rope, self.sliding_window if windowed else None)

    def to_transformers(self) -> Any:
        """A new config for the transformers class that computes this model."""
        from kit.config.native import native_config

        return native_config(self)

    def table(self) -> "pd.DataFrame":
        """A row for each field, with its `value` and its `source`: a key, an override, a default, or derived."""
        import pandas as pd

        values: dict[str, Any] = {}
        for name in (one.name for one in fields(self) if one.compare and not one.name.startswith("_")):
            if name == "rope":
                parts = ("kind", "theta", "factor", "width", "pairing")
                values |= {f"rope.{part}": getattr(self.rope, part) for part in parts}
            elif name not in ("windowed_layers", "unsupported"):
                values[name] = getattr(self, name)
        rows = {name: (value, self.sources.get(name, "fixed for the family")) for name, value in values.items()}
        rows |= {name: (getattr(self, name), "derived") for name in ("kv_group_size", "num_parameters")}
        return pd.DataFrame.from_dict(rows, "index", object, ["value", "source"]).rename_axis("field")

    def _summary(self) -> tuple[str, dict[str, Any]]:
        rope, window = self.rope, self.sliding_window
        rows = {
            "layers": self.num_layers,
            "hidden size": f"{self.hidden_size:,} (MLP {self.intermediate_size:,})",
            "experts": self.experts,
            "heads": f"{self.num_heads} query, {self.num_kv_heads} key/value, of size {self.head_dim}",
            "vocabulary": f"{self.vocab_size:,}",
            "length": f"trained to {self.trained_length:,}, claims {self.max_length:,}",
            "sliding window": window and f"{window:,}, in {len(self.windowed_layers)} layers",
            "RoPE": f"{rope.label}, theta {rope.theta:,.10g}, {rope.width} channels paired as {rope.pairing}",
            "tuned prefix": self.prefix_length,
            "quantization": self.quantization,
            "unsupported": "\n".join(self.unsupported),
        }
        title = f"{self.family} model, {self.num_parameters / 1e9:.3g} billion parameters"
        return title, {label: value for label, value in rows.items() if value}


def _count_parameters(spec: ModelSpec) -> tuple[int, int]:
    """Those in the blocks' matrices, and all the rest."""
    hidden, layers = spec.hidden_size, spec.num_layers
    q_width, kv_width = spec.num_heads * spec.head_dim, spec.num_kv_heads * spec.head_dim
    projections = 3 if spec.gated_mlp else 2
    norm = hidden * (2 if spec.norm == "layer" else 1)
    dense_layers = layers - (len(spec.experts.layers) if spec.experts else 0)

    matrices = hidden * (layers * 2 * (q_width + kv_width) + dense_layers * projections * spec.intermediate_size)
    rest = spec.vocab_size * hidden * (1 if spec.tie_embeddings else 2) + norm * (2 * layers + spec.final_norm)
    rest += layers * (spec.qkv_bias * (q_width + 2 * kv_width) + spec.output_bias * hidden)
    rest += layers * 2 * (spec.qk_norm * spec.head_dim + spec.prefix_length * kv_width)
    rest += dense_layers * spec.mlp_bias * ((projections - 1) * spec.intermediate_size + hidden)
    if experts := spec.experts:
        matrices += len(experts.layers) * hidden * projections * (experts.count * experts.size + experts.shared_size)
        rest += len(experts.layers) * hidden * (experts.count + experts.shared_gate)
    return matrices, rest


def _weight_bytes(spec: ModelSpec, dtype: Any) -> int:
    (matrices, rest), bits = _count_parameters(spec), bits_of(dtype)
    return (matrices * bits + rest * max(bits, 16)) // 8


def _cache_bytes(spec: ModelSpec, length: int, dtype: Any, batch: int) -> int:
    length, windowed = check_integer("length", length, low=0), len(spec.windowed_layers)
    tokens = windowed * min(length, spec.sliding_window or 0) + (spec.num_layers - windowed) * length
    return check_integer("batch", batch) * tokens * 2 * spec.num_kv_heads * spec.head_dim * bits_of(dtype) // 8
