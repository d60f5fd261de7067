"""The keys of a config that its transformers class ignores, and what to do about them."""

import re
from collections.abc import Mapping

from transformers import PreTrainedConfig

from kit.config.fields import ROPE_GROUPS, Values, flattened, grouped, nested
from kit.config.native import keys_of
from kit.config.overrides import KIND_KEYS, value_of
from kit.config.own_keys import ABLATIONS_KEY, FORMAT_KEY, REMAPPING_KEY, UNALTERED
from kit.errors import KitError
from kit.internals import keys_in_source
from kit.rope.from_config import TRAINED_LENGTH, rope_parameters_by_type, supported_length
from kit.rope.spec import MSCALES, PARAMETERS

# Keys that are read by code that all classes share, or by the kit.
SHARED = {
    "is_causal",
    "max_sequence_length",
    "model_type",
    "num_labels",
    "per_layer_config",
    "quantization_config",
    "tokenizer_class",
    "torch_dtype",
    "transformers_weights",
    ABLATIONS_KEY,
    FORMAT_KEY,
    REMAPPING_KEY,
    TRAINED_LENGTH,
}
# Parameters left over from another kind of scaling change nothing, nor does YaRN's "finetuned".
IN_ROPE_GROUPS = {*KIND_KEYS, "rope_theta", "factor", "finetuned"}.union(*PARAMETERS.values())
# A key with such a name, switched on and ignored, suggests that the model computes something else.
CHANGES_THE_MATHS = re.compile(
    r"""(^|_)(
        rope | rotary | alibi | ntk | logn | dual_chunk
        | sliding_window$ | layer_types | softcap(ping)? | clip_qkv | qk_(layer)?norm | kv_lora
        | multiplier | scale_(emb|depth) | logit_scale
        | (attention|qkv|mlp)_bias | experts$ | swiglu | vision_config
    )(_|$)""",
    re.VERBOSE,
)
MULTIPLIERS = ("factor", "rotary_pct", "multiplier", "scale", "ratio", "scale_emb")
ROPE_SWITCH = re.compile(r"(use_)?(rope|rotary)(_pos_emb|_embeddings?)?")
# Settings in published configs that need no support, as (model_type, key, value). Each says what
# the class's code always does, apart from Nemotron-H's theta: that model has no RoPE.
HARMLESS = [
    ("glm_moe_dsa", "indexer_rope_interleave", True),
    ("glm_moe_dsa", "rope_interleave", True),
    ("gpt_oss", "swiglu_limit", 7),
    ("hunyuan_v1_dense", "use_qk_norm", True),
    ("hunyuan_v1_moe", "use_qk_norm", True),
    ("minimax_m2", "qk_norm_type", "per_layer"),
    ("nemotron_h", "rope_theta", 10_000),
]
# transformers' cache follows these even where the model ignores them, so decoding would differ from
# a plain pass.
CACHE_KEYS = ("sliding_window", "attention_chunk_size", "layer_types")


def find_ignored(values: Values, config: PreTrainedConfig, origin: str) -> dict[str, object]:
    """The flattened items of `values` that `config`'s classes neither declare nor mention."""
    known = set(SHARED)
    for part in (config, config.get_text_config()):
        config_class: type = type(part)
        known |= keys_of(config_class) | keys_in_source(config_class)
        known.update(UNALTERED.get(part.model_type, ()))
    if "rope_parameters" in known:
        known |= {"rope_theta", *grouped(*IN_ROPE_GROUPS, *known)}

    items = flattened(values, origin) | flattened(nested(values, "text_config", origin), origin)
    ignored = {}
    for key, value in items.items():
        is_layer_types_rope = key.startswith(ROPE_GROUPS) and isinstance(value, Mapping)
        if key not in known and not is_layer_types_rope:
            ignored[key] = value
    return ignored


def repair_windows(config: PreTrainedConfig, ignored: Values, origin: str) -> list[str]:
    """Make the text `config`'s cache agree with its layers, and say what that took."""
    repairs = []
    window = vars(config).get("sliding_window", 0)
    layer_types = vars(config).get("layer_types") or ()
    has_sliding_layers = "sliding_attention" in layer_types
    if window and _window_is_off(config) and not has_sliding_layers:
        config.sliding_window = None
        repairs.append(f"sliding_window was {window}, though use_sliding_window is off: removed")

    if window is None and has_sliding_layers and not ignored.get("layer_types"):
        # In a class without this switch, a layer's type may also choose its RoPE.
        if not hasattr(config, "use_sliding_window"):
            raise KitError(
                f"{origin}: layer_types has sliding_attention layers, but sliding_window is null."
            )
        config.layer_types = [kind.replace("sliding_", "full_") for kind in layer_types]
        repairs.append(
            "layer_types had sliding_attention layers, though there is no window: "
            "made full_attention"
        )

    for key in CACHE_KEYS:
        if _is_switched_on(key, ignored.get(key), config) and key in vars(config):
            delattr(config, key)
            repairs.append(
                f"{key} is ignored by this model, but would have truncated its cache: removed"
            )
    return repairs


def refuse_ignored_partial_rotation(config: PreTrainedConfig, ignored: Values, origin: str) -> None:
    """A class that rotates whole heads ignores the key, but would fail: the scalings follow it."""
    kinds = {rope.get("rope_type") for rope in rope_parameters_by_type(config).values()}
    if kinds.isdisjoint(PARAMETERS.keys() - {"default"}):
        return
    for key, share in ignored.items():
        if key.endswith("partial_rotary_factor") and share not in (None, 1):
            raise KitError(
                f"{origin}: partial_rotary_factor is {share}, but this family rotates whole heads."
            )


def refuse_ignored_maths(
    config: PreTrainedConfig, ignored: Values, origin: str, family: str
) -> None:
    """Refuse ignored keys that ask for what the class of the text `config` does not do."""
    keys = [key for key, value in ignored.items() if _may_change_the_maths(key, value, config)]
    if keys:
        settings = " and ".join(f"{key} = {ignored[key]!r:.80}" for key in keys)
        raise KitError(
            f"{origin}: {settings} changes what the model computes, and the {family} family does "
            "not support it. Ignoring it would give a different model. For the model that "
            f"transformers builds without it, pass overrides={dict.fromkeys(keys)}."
        )


def _may_change_the_maths(key: str, value: object, config: PreTrainedConfig) -> bool:
    if not (CHANGES_THE_MATHS.search(key) and _is_switched_on(key, value, config)):
        return False
    ropes = rope_parameters_by_type(config).values()
    if key.endswith(MSCALES):
        return all(rope.get("attention_factor") != value for rope in ropes)
    if key.endswith(MULTIPLIERS):
        return value != 1
    if key == "swa_rope_theta":
        sliding = rope_parameters_by_type(config).get("sliding_attention", {})
        return sliding.get("rope_theta") != value
    if ROPE_SWITCH.fullmatch(key):
        return not (ropes or vars(config).get("rotary_dim"))
    if key.endswith("use_swiglu"):
        return value_of(config, "activation") not in (None, "silu")
    if key == "sliding_window" and isinstance(value, int):
        return value < supported_length(config)
    return (config.model_type, key, value) not in HARMLESS


def _is_switched_on(key: str, value: object, config: PreTrainedConfig) -> bool:
    if key == "sliding_window" and _window_is_off(config):
        return False
    return bool(value)


def _window_is_off(config: PreTrainedConfig) -> bool:
    return getattr(config, "use_sliding_window", True) is False
