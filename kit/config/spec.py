"""`ModelSpec`: what a config says, in the same words for every family."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from kit.config.rotary import RopeSpec
from kit.errors import KitError, check_index
from kit.views.display import Summarized


class LayerSpec(NamedTuple):
    rope: RopeSpec | None
    sliding_window: int | None


@dataclass(frozen=True, repr=False)
class ModelSpec(Summarized):
    """A decoder's sizes and rotary embedding.

    `trained_length` is the length before any scaling, and `max_length` is what the config claims.
    `settings` holds the rest of what transformers needs, under its names, and `unused` lists the config's
    keys that played no part.
    """

    family: str
    num_layers: int
    hidden_size: int
    num_heads: int
    num_kv_heads: int
    head_dim: int
    intermediate_size: int
    vocab_size: int
    sliding_window: int | None
    trained_length: int
    max_length: int
    rope: RopeSpec
    settings: Mapping[str, Any] = field(default_factory=dict, hash=False)
    unused: tuple[str, ...] = field(default=(), compare=False)

    def layer(self, index: int) -> LayerSpec:
        """The rotary embedding and window of one layer."""
        check_index("layer", index, self.num_layers)
        return LayerSpec(self.rope, self.sliding_window)

    def to_transformers(self) -> Any:
        """A new config for the transformers class that computes this model."""
        from transformers import CONFIG_MAPPING

        native = CONFIG_MAPPING[self.family]
        values = {
            "num_hidden_layers": self.num_layers,
            "hidden_size": self.hidden_size,
            "num_attention_heads": self.num_heads,
            "intermediate_size": self.intermediate_size,
            "vocab_size": self.vocab_size,
            "max_position_embeddings": self.max_length,
            "rope_parameters": self.rope.to_transformers(self.head_dim),
        }
        if "partial_rotary_factor" in native().rope_parameters:  # the class's default is not the whole head
            values["rope_parameters"] = {"partial_rotary_factor": 1.0} | self.rope.to_transformers(self.head_dim)
        optional = {"num_key_value_heads": self.num_kv_heads, "head_dim": self.head_dim}
        values |= {key: value for key, value in optional.items() if hasattr(native, key)}
        if self.trained_length != self.max_length:
            values["original_max_position_embeddings"] = self.trained_length
        try:
            return native(**values, **self.settings)
        except Exception as error:  # transformers' validators raise several classes
            raise KitError(f"transformers' {native.__name__} refuses this config: {error}") from error

    def _summary(self) -> tuple[str, dict[str, Any]]:
        rope = self.rope
        return f"{self.family} model", {
            "layers": self.num_layers,
            "hidden size": f"{self.hidden_size:,} (MLP {self.intermediate_size:,})",
            "heads": f"{self.num_heads} query, {self.num_kv_heads} key/value, of size {self.head_dim}",
            "vocabulary": f"{self.vocab_size:,}",
            "length": f"trained to {self.trained_length:,}, claims {self.max_length:,}",
            "sliding window": self.sliding_window or "none",
            "RoPE": f"{rope.label}, theta {rope.theta:,.10g}, {rope.width} channels paired as {rope.pairing}",
        }
