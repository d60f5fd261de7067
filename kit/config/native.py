"""From a spec to a transformers config."""

from typing import Any

from transformers import CONFIG_MAPPING, GlmConfig, GPTNeoXConfig

from kit.config.fields import FORMAT_KEY, FORMAT_VERSION
from kit.errors import KitError


# A model with changed layers saves under a type that transformers does not know. Under its class's own type,
# stock transformers would load it without those layers, and compute something else.
class AlteredGlmConfig(GlmConfig):
    model_type = "kit_glm"


class AlteredGPTNeoXConfig(GPTNeoXConfig):
    model_type = "kit_gpt_neox"


ALTERED = {"glm": AlteredGlmConfig, "gpt_neox": AlteredGPTNeoXConfig}


def alterations(spec: Any) -> dict[str, Any]:
    """What `spec` has that its transformers class lacks, as keys of the saved config."""
    if spec._model_type == "gpt_neox":
        return {"norm": "rms"} if spec.norm == "rms" else {}
    if spec._model_type == "glm" and (spec.mlp_bias or spec.prefix_length or not spec.final_norm):
        return {name: getattr(spec, name) for name in ("mlp_bias", "prefix_length", "final_norm")}
    return {}


def native_config(spec: Any) -> Any:
    if spec.unsupported:
        raise KitError(f"This {spec.family} model cannot be built: {'; '.join(spec.unsupported)}.")
    native, eos = CONFIG_MAPPING[spec._model_type], spec.eos_token_id
    values: dict[str, Any] = {
        "num_hidden_layers": spec.num_layers,
        "hidden_size": spec.hidden_size,
        "num_attention_heads": spec.num_heads,
        "intermediate_size": spec.intermediate_size,
        "vocab_size": spec.vocab_size,
        "hidden_act": spec.activation,
        "max_position_embeddings": spec.max_length,
        "rope_parameters": spec.rope.to_transformers(spec.head_dim),
        "tie_word_embeddings": spec.tie_embeddings,
        "bos_token_id": spec.bos_token_id,
        "eos_token_id": list(eos) if isinstance(eos, tuple) else eos,
        "pad_token_id": spec.pad_token_id,
    }
    where_known = {
        "num_key_value_heads": spec.num_kv_heads,
        "head_dim": spec.head_dim,
        "rms_norm_eps": spec.norm_eps,
        "layer_norm_eps": spec.norm_eps,
        "attention_bias": spec.qkv_bias,
        "qkv_bias": spec.qkv_bias,
        "mlp_bias": spec.mlp_bias,
        "use_parallel_residual": spec.parallel_residual,
        "sliding_window": spec.sliding_window,
        "use_sliding_window": spec.sliding_window is not None,
        "layer_types": [
            "sliding_attention" if layer in spec.windowed_layers else "full_attention"
            for layer in range(spec.num_layers)
        ],
        "original_max_position_embeddings": spec.trained_length,
    }
    values |= {key: value for key, value in where_known.items() if key in native.__annotations__}
    if spec.head_dim * spec.num_heads != spec.hidden_size:
        values["head_dim"] = spec.head_dim
    if spec.trained_length != spec.max_length:
        values["original_max_position_embeddings"] = spec.trained_length
    if "partial_rotary_factor" in native().rope_parameters:  # the class's default may not be the whole head
        values["rope_parameters"] = {"partial_rotary_factor": 1.0} | values["rope_parameters"]
    if changes := alterations(spec):
        native, values = ALTERED[native.model_type], values | changes | {FORMAT_KEY: FORMAT_VERSION}
    try:
        config = native(**values, **spec._settings)
    except Exception as error:  # transformers' validators raise several classes
        raise KitError(f"transformers' {native.__name__} refuses this config: {error}") from error
    config.eos_token_id = values["eos_token_id"]  # GlmConfig puts GLM-4's in place of None
    return config
