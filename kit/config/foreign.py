"""Translators for the configs that transformers cannot read. ChatGLM's is in `chatglm.py`."""

from dataclasses import dataclass, field

from kit.config.fields import Fields, Values, count, size
from kit.errors import check_flag, check_positive

# Qwen 1's switches, each with the setting that Qwen2's class cannot follow.
QWEN_UNUSUAL = {
    "use_dynamic_ntk": True,
    "use_logn_attn": True,
    "scale_attn_weights": False,
    "no_bias": False,
}


@dataclass(frozen=True)
class Translation:
    """A foreign config in transformers' keys.

    Any key that the translator did not read is passed on as it is.
    """

    values: Values = field(default_factory=dict)
    defaults: Values = field(default_factory=dict)  # for keys that are passed on
    unsupported: tuple[str, ...] = ()  # why no transformers class computes this model
    layout: str = "native"  # how its checkpoints name and arrange their tensors
    block_prefix: str | None = None  # of those names, where it is not the transformers class's
    quantization: str | None = None


def gpt_neox_13b(fields: Fields) -> Translation:
    """GPT-NeoX with RMSNorm, the sequential residual, and a rotation of the whole head."""
    share = fields.get("rotary_pct", "partial_rotary_factor", check=check_positive, default=1.0)
    defaults = {
        "norm": "rms",
        "use_parallel_residual": False,
        "rotary_pct": share,
        "hidden_act": "gelu_pytorch_tanh",
        "max_position_embeddings": 4096,
    }
    return Translation(defaults=defaults, layout="gpt_neox_13b")


def qwen(fields: Fields) -> Translation:
    """Qwen 1 computes what Qwen2 does, apart from a few switches."""
    unusual = [
        key
        for key, setting in QWEN_UNUSUAL.items()
        if fields.get(key, check=check_flag, default=True) is setting
    ]
    if fields.get("rotary_pct", check=check_positive, default=1) != 1:
        unusual.append("rotary_pct")

    # The file's width counts both of the projections into the MLP.
    width = fields.require("intermediate_size", "intermediate_size", check=size)
    if "intermediate_size" not in fields.overrides:
        width = fields.derive("intermediate_size", width // 2, "half of intermediate_size")
    head_dim = fields.read("head_dim", "kv_channels", check=size, default=None)
    norm_eps = fields.read("norm_eps", "layer_norm_epsilon", check=check_positive, default=None)
    trained_length = fields.read("trained_length", "seq_length", check=size, default=None)
    theta = fields.read("rope.theta", "rotary_emb_base", check=check_positive, default=None)
    return Translation(
        values={
            "intermediate_size": width,
            "head_dim": head_dim,
            "rms_norm_eps": norm_eps,
            "original_max_position_embeddings": trained_length,
            "rope_theta": theta,
        },
        defaults={"num_key_value_heads": None, "max_position_embeddings": 2048},
        unsupported=tuple(f"no transformers class follows its {key}" for key in unusual),
        layout="qwen",
        block_prefix="transformer.h",
    )


def internlm2(fields: Fields) -> Translation:
    """InternLM2 computes what Llama does, with tensors of other names."""
    bias = fields.read("qkv_bias", "bias", check=check_flag, default=True)
    return Translation({"attention_bias": bias}, layout="internlm2")


def deepseek_moe(fields: Fields) -> Translation:
    """DeepSeek-MoE has the tensors of GLM-4.5, whose class describes it but routes otherwise."""
    if fields.get("moe_layer_freq", check=size, default=1) != 1:
        raise fields.error("moe_layer_freq must be 1, as it is in every released DeepSeek-MoE.")
    layers = fields.require("num_layers", "num_hidden_layers", check=size)
    heads = fields.require("num_heads", "num_attention_heads", check=size)
    kv_heads = fields.read("num_kv_heads", "num_key_value_heads", check=size, default=heads)
    routed = fields.read("experts", "n_routed_experts", check=size, default=None)
    dense_layers = fields.get("first_k_dense_replace", check=count, default=0)
    return Translation(
        values={
            "num_hidden_layers": layers,
            "num_attention_heads": heads,
            "num_key_value_heads": kv_heads,
            "n_routed_experts": routed,
            "n_shared_experts": fields.get("n_shared_experts", check=count, default=0),
            "first_k_dense_replace": dense_layers if routed else layers,
        },
        defaults={
            "partial_rotary_factor": 1.0,
            "norm_topk_prob": False,
            "rms_norm_eps": 1e-6,
            "max_position_embeddings": 2048,
        },
        unsupported=("transformers has no class for DeepSeek-MoE",),
    )
