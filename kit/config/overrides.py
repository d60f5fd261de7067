"""The config keys behind a spec's fields, and a user's overrides under either name."""

from collections.abc import Collection, Mapping
from typing import Any

from transformers import PreTrainedConfig

from kit.config.fields import ROPE_GROUPS, Values, nested, unquote, without, without_nulls
from kit.rope.from_config import FULL_ATTENTION, TRAINED_LENGTH
from kit.rope.spec import KINDS_WITH_TRAINED_LENGTH

# Each field's spellings in transformers' configs. The spelling of a class that maps the first onto
# its own is not listed.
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
KIND_KEYS = ("rope_type", "type")
WINDOW_KEYS = {"sliding_window", "use_sliding_window", "max_window_layers"}
# What a new scaling leaves as it was, with each one's spellings outside the RoPE parameters.
UNSCALED = {
    "rope_theta": ("rope_theta", "rotary_emb_base"),
    "partial_rotary_factor": ("partial_rotary_factor", "rotary_pct"),
    TRAINED_LENGTH: (TRAINED_LENGTH,),
}


def value_of(config: PreTrainedConfig, field: str) -> Any:
    """What a transformers config holds for a spec's `field`, or None. Its type is the field's."""
    values = (getattr(config, key, None) for key in FIELD_KEYS[field])
    return next((value for value in values if value is not None), None)


def as_config_keys(overrides: Values, keys: Collection[str]) -> dict[str, object]:
    """`overrides`, with each field's name replaced by its spelling among a class's `keys`."""
    spelled = {_spelling(str(name), keys): value for name, value in overrides.items()}
    if spelled.get("sliding_window") and "use_sliding_window" in keys:
        spelled.setdefault("use_sliding_window", True)
    return spelled


def _spelling(name: str, keys: Collection[str]) -> str:
    spellings = FIELD_KEYS.get(name, (name,))
    return next((key for key in (*spellings, name) if key in keys), spellings[0])


def overridden(
    values: Values, overrides: Values, config_class: type[PreTrainedConfig], origin: str
) -> dict[str, object]:
    """A config's `values` with `overrides`, which are named by config keys."""
    own_names = config_class.attribute_map
    overrides = {own_names.get(key, key): value for key, value in overrides.items()}
    renames = {key: own for key, own in own_names.items() if own in overrides}
    values = {renames.get(key, key): value for key, value in values.items()}

    depth_key = own_names.get("num_hidden_layers", "num_hidden_layers")
    old_depth = unquote(values.get(depth_key))
    new_depth = unquote(overrides.get(depth_key))
    if isinstance(old_depth, int) and isinstance(new_depth, int) and new_depth < old_depth:
        values |= per_layer_lists(values, old_depth, slice(new_depth))
    if hasattr(config_class, "use_sliding_window") and overrides.keys() & WINDOW_KEYS:
        values.pop("layer_types", None)  # which such a class derives from those keys
    if "torch_dtype" in overrides:
        values.pop("dtype", None)

    in_rope_groups = [key for key in overrides if key.partition(".")[0] in ROPE_GROUPS]
    return _with_rope_overrides(values, overrides, origin) | without(overrides, *in_rope_groups)


def per_layer_lists(values: Values, layers: int, kept: slice) -> dict[str, list | tuple]:
    """The `kept` part of each list in a config that has an entry for each of its `layers`."""
    lists = {key: value for key, value in values.items() if isinstance(value, list | tuple)}
    return {
        key: entries[kept]
        for key, entries in lists.items()
        if len(entries) == layers and not key.endswith(OTHER_LISTS)
    }


def _with_rope_overrides(values: Values, overrides: Values, origin: str) -> dict[str, object]:
    """The RoPE parameters end up in one group, where they win over every other spelling."""
    is_replaced = any(group in overrides for group in ROPE_GROUPS)
    single_changes = _single_rope_changes(overrides)
    if not (is_replaced or single_changes):
        return dict(values)
    old = _rope_group(values, origin)
    new = _rope_group(overrides, origin)
    values = without(values, *ROPE_GROUPS)
    if any(isinstance(one, Mapping) for one in new.values()):  # a group for each layer type
        return values | {"rope_parameters": old | new}

    is_by_type = FULL_ATTENTION in old
    kept = nested(old, FULL_ATTENTION, origin) if is_by_type else old
    if is_replaced:
        kept = {key: value for key, value in kept.items() if key in UNSCALED}
    if single_changes.keys() & KIND_KEYS:
        kept = without(kept, *KIND_KEYS)
    changes = new | single_changes
    parameters = without_nulls({**kept, **changes})

    for name in UNSCALED.keys() & changes.keys():
        values = without(values, *UNSCALED[name])
    if changes.get(TRAINED_LENGTH) is not None:
        values[TRAINED_LENGTH] = changes[TRAINED_LENGTH]
        kind = parameters.get("rope_type", parameters.get("type"))
        if kind not in KINDS_WITH_TRAINED_LENGTH:
            del parameters[TRAINED_LENGTH]
    if is_by_type:
        return values | {"rope_parameters": old | {FULL_ATTENTION: parameters}}
    # Under its older name, every class knows which of its layers a single scaling is for.
    return values | {"rope_scaling": parameters or None}


def _single_rope_changes(overrides: Values) -> dict[str, object]:
    """The overrides of one RoPE parameter each, such as "rope_scaling.factor" or "rope_theta"."""
    changes = {}
    for key, value in overrides.items():
        group, _, name = key.partition(".")
        if group in ROPE_GROUPS and name:
            changes[name] = value
    for name, spellings in UNSCALED.items():
        for key in spellings:
            if key in overrides:
                changes[name] = overrides[key]
    return changes


def _rope_group(values: Values, origin: str) -> dict[str, object]:
    return {**nested(values, "rope_parameters", origin), **nested(values, "rope_scaling", origin)}
