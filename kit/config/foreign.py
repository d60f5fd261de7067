"""Translators for configs that transformers cannot read. ChatGLM's is in `chatglm.py`."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from kit.config.fields import Fields, count, flag, positive, size


@dataclass(frozen=True)
class Translation:
    """A foreign config in transformers' keys. Any key that the translator did not read is passed on as it is."""

    values: Mapping[str, Any] = field(default_factory=dict)
    defaults: Mapping[str, Any] = field(default_factory=dict)  # for keys that are passed on
    unsupported: tuple[str, ...] = ()  # why no transformers class computes this model
    layout: str = "native"  # how its checkpoints name and arrange their tensors
    block_prefix: str | None = None  # of those names, where it is not the transformers class's
    quantization: str | None = None


def gpt_neox_13b(fields: Fields) -> Translation:
    """GPT-NeoX with RMSNorm, the sequential residual, and a rotation of the whole head."""
    share = fields.get("rotary_pct", "partial_rotary_factor", check=positive, default=1.0)
    defaults = {
        "norm": "rms",
        "use_parallel_residual": False,
        "rotary_pct": share,
        "hidden_act": "gelu_pytorch_tanh",
        "max_position_embeddings": 4096,
    }
    return Translation(defaults=defaults, layout="gpt_neox_13b")


def qwen(fields: Fields) -> Translation:
    """Qwen 1 computes what Qwen2 does, apart from a few switches. Its `intermediate_size` counts both projections."""
    switches = {"use_dynamic_ntk": True, "use_logn_attn": True, "scale_attn_weights": False, "no_bias": False}
    odd = [key for key, unusual in switches.items() if fields.get(key, check=flag, default=True) is unusual]
    odd += ["rotary_pct"] * (fields.get("rotary_pct", check=positive, default=1) != 1)
    width = fields.get("intermediate_size", check=size)
    if "intermediate_size" not in fields.overrides:
        width = fields.derive("intermediate_size", width // 2, "half of intermediate_size")
    values = {
        "intermediate_size": width,
        "head_dim": fields.read("head_dim", "kv_channels", check=size, default=None),
        "rms_norm_eps": fields.read("norm_eps", "layer_norm_epsilon", check=positive, default=None),
        "original_max_position_embeddings": fields.read("trained_length", "seq_length", check=size, default=None),
        "rope_theta": fields.read("rope.theta", "rotary_emb_base", check=positive, default=None),
    }
    defaults = {"num_key_value_heads": None, "max_position_embeddings": 2048}
    unsupported = tuple(f"no transformers class follows its {key}" for key in odd)
    return Translation(values, defaults, unsupported, layout="qwen", block_prefix="transformer.h")


def internlm2(fields: Fields) -> Translation:
    """InternLM2 computes what Llama does, with tensors of other names."""
    return Translation(
        {"attention_bias": fields.read("qkv_bias", "bias", check=flag, default=True)}, layout="internlm2"
    )


def deepseek_moe(fields: Fields) -> Translation:
    """DeepSeek-MoE has the tensors of GLM-4.5, whose class can therefore describe it, but routes in another way."""
    layers = fields.read("num_layers", "num_hidden_layers", check=size)
    routed = fields.read("experts", "n_routed_experts", check=size, default=None)
    if fields.get("moe_layer_freq", check=size, default=1) != 1:
        raise fields.error("moe_layer_freq must be 1, as it is in every released DeepSeek-MoE.")
    values = {
        "num_hidden_layers": layers,
        "n_routed_experts": routed,
        "n_shared_experts": fields.get("n_shared_experts", check=count, default=0),
        "first_k_dense_replace": max(
            fields.get("first_k_dense_replace", check=count, default=0), layers * (not routed)
        ),
        "num_key_value_heads": fields.read("num_kv_heads", "num_key_value_heads", check=size, default=None)
        or fields.read("num_heads", "num_attention_heads", check=size),
        "num_attention_heads": fields.read("num_heads", "num_attention_heads", check=size),
    }
    defaults = {
        "partial_rotary_factor": 1.0,
        "norm_topk_prob": False,
        "rms_norm_eps": 1e-6,
        "max_position_embeddings": 2048,
    }
    return Translation(values, defaults, ("transformers has no class for DeepSeek-MoE",))
