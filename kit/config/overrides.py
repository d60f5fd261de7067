"""The config keys behind a spec's fields, and a user's overrides under either name."""

from collections.abc import Collection, Mapping
from typing import Any

from transformers import PreTrainedConfig

from kit.config.fields import ROPE_GROUPS, unquote
from kit.rope.from_config import FULL_ATTENTION, TRAINED_LENGTH

# Each field's spellings in transformers' configs. A class that maps the first onto its own spelling is not listed.
FIELD_KEYS = {
    "num_layers": ("num_hidden_layers",),
    "hidden_size": ("hidden_size",),
    "num_heads": ("num_attention_heads",),
    "num_kv_heads": ("num_key_value_heads", "num_kv_heads"),
    "head_dim": ("head_dim",),
    "intermediate_size": (
        "intermediate_size_mlp",
        "intermediate_size",
        "ffn_dim",
        "ffn_hidden_size",
        "n_inner",
    ),
    "vocab_size": ("vocab_size",),
    "trained_length": (TRAINED_LENGTH,),
    "max_length": ("max_position_embeddings", "max_seq_len"),
    "sliding_window": ("sliding_window",),
    "chunk_size": ("attention_chunk_size",),
    "norm": ("norm",),
    "norm_eps": (
        "rms_norm_eps",
        "layer_norm_eps",
        "layer_norm_epsilon",
        "norm_eps",
        "norm_epsilon",
    ),
    "final_norm": ("final_norm",),
    "activation": ("hidden_activation", "hidden_act", "activation_function"),
    "experts": ("num_local_experts", "num_experts", "n_routed_experts", "moe_num_experts"),
    "qkv_bias": ("qkv_bias", "use_qkv_bias", "attention_bias"),
    "mlp_bias": ("mlp_bias",),
    "parallel_residual": ("use_parallel_residual", "parallel_attn"),
    "tie_embeddings": ("tie_word_embeddings",),
    "prefix_length": ("prefix_length",),
    "bos_token_id": ("bos_token_id",),
    "eos_token_id": ("eos_token_id",),
    "pad_token_id": ("pad_token_id",),
    "quantization": ("quantization_config",),
    "rope.kind": ("rope_parameters.rope_type", "rope_scaling.rope_type", "rope_scaling.type"),
    "rope.theta": ("rope_theta", "rotary_emb_base", "rope_parameters.rope_theta"),
    "rope.factor": ("rope_parameters.factor", "rope_scaling.factor"),
    "rope.width": ("partial_rotary_factor", "rotary_pct", "rope_parameters.partial_rotary_factor"),
}
# Lists whose length may equal the number of layers by chance.
OTHER_LISTS = (
    "_id",
    "_ids",
    "_indices",
    "_limit",
    "_section",
    "only_layers",
    "moe_layers",
    "architectures",
)
WINDOW_KEYS = {"sliding_window", "use_sliding_window", "max_window_layers"}
# What a new scaling leaves as it was, with the spellings that each may have outside the RoPE parameters.
UNSCALED = {
    "rope_theta": ("rope_theta", "rotary_emb_base"),
    "partial_rotary_factor": ("partial_rotary_factor", "rotary_pct"),
    TRAINED_LENGTH: (TRAINED_LENGTH,),
}


def value_of(config: PreTrainedConfig, field: str) -> Any:
    """What a transformers config holds for a spec's `field`, or None."""
    values = (getattr(config, key, None) for key in FIELD_KEYS[field])
    return next((value for value in values if value is not None), None)


def as_config_keys(overrides: Mapping[str, object], keys: Collection[str]) -> dict[str, Any]:
    """`overrides`, with each field's name replaced by its spelling among a config class's `keys`."""

    def spelling(name: str) -> str:
        spellings = FIELD_KEYS.get(name, (name,))
        return next(
            (key for key in spellings if key in keys), name if name in keys else spellings[0]
        )

    spelled = {spelling(str(name)): value for name, value in overrides.items()}
    if spelled.get("sliding_window") and "use_sliding_window" in keys:
        return {"use_sliding_window": True} | spelled
    return spelled


def overridden(
    values: Mapping[str, object],
    overrides: Mapping[str, object],
    config_class: type[PreTrainedConfig],
) -> dict[str, Any]:
    """A config's `values` with `overrides`, which are named by config keys."""
    own_name = config_class.attribute_map.get
    overrides = {own_name(key, key): value for key, value in overrides.items()}
    values = {
        own_name(key, key) if own_name(key) in overrides else key: value
        for key, value in values.items()
    }
    depth = own_name("num_hidden_layers", "num_hidden_layers")
    before, after = (unquote(one.get(depth)) for one in (values, overrides))
    if isinstance(before, int) and isinstance(after, int) and after < before:
        values |= per_layer_lists(values, before, slice(after))
    if hasattr(config_class, "use_sliding_window") and overrides.keys() & WINDOW_KEYS:
        values.pop("layer_types", None)  # which such a class derives from those keys
    if "torch_dtype" in overrides:
        values.pop("dtype", None)
    plain = {key: value for key, value in overrides.items() if not key.startswith(ROPE_GROUPS)}
    return _with_rope_overrides(values, overrides) | plain


def per_layer_lists(values: Mapping[str, object], layers: int, kept: slice) -> dict[str, Any]:
    """The `kept` part of each list in a config that has an entry for each of its `layers`."""
    return {
        key: value[kept]
        for key, value in values.items()
        if isinstance(value, list | tuple)
        and len(value) == layers
        and not key.endswith(OTHER_LISTS)
    }


def _with_rope_overrides(values: dict[str, Any], overrides: Mapping[str, Any]) -> dict[str, object]:
    """The RoPE parameters end up in one group, where they win over every other spelling."""
    changes = {
        key.partition(".")[2]: value
        for key, value in overrides.items()
        if key.startswith(ROPE_GROUPS)
    }
    is_replaced = changes.pop("", ...) is not ...
    changes |= {
        name: overrides[key] for name, keys in UNSCALED.items() for key in keys if key in overrides
    }
    groups = [layer.get(group) or {} for layer in (values, overrides) for group in ROPE_GROUPS]
    if not (changes or is_replaced):
        return values
    if not all(isinstance(group, Mapping) for group in groups):
        return values | dict(overrides)  # to be refused by name when it is checked
    old, new = {**groups[0], **groups[1]}, {**groups[2], **groups[3]}
    values = {key: value for key, value in values.items() if key not in ROPE_GROUPS}
    if any(isinstance(one, Mapping) for one in new.values()):
        return values | {"rope_parameters": old | new}

    by_type = FULL_ATTENTION in old
    own = old[FULL_ATTENTION] if by_type else old
    dropped = {"type", "rope_type"} if {"type", "rope_type"} & changes.keys() else set()
    own = {
        key: value
        for key, value in own.items()
        if key not in dropped and (key in UNSCALED or not is_replaced)
    }
    own = {key: value for key, value in (own | new | changes).items() if value is not None}
    for name in UNSCALED.keys() & (new | changes).keys():
        values = {key: value for key, value in values.items() if key not in UNSCALED[name]}
    if TRAINED_LENGTH in own and TRAINED_LENGTH in new | changes:
        values[TRAINED_LENGTH] = own[TRAINED_LENGTH]
        if own.get("rope_type", own.get("type")) not in ("yarn", "llama3", "longrope"):
            del own[TRAINED_LENGTH]
    if by_type:
        return values | {"rope_parameters": old | {FULL_ATTENTION: own}}
    # Under its older name, every class knows which of its layers a single scaling is for.
    return values | {"rope_scaling": own or None}
