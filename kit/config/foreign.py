"""Translators for the configs that transformers cannot read."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from kit.checkpoint import MAX_CONFIG_BYTES, Checkpoint
from kit.config.fields import Fields, count, size, token_id, token_ids
from kit.errors import check_flag, check_number, check_positive

GLM4_VOCABULARY = 151_552
# No released model has these, and transformers' class cannot compute them.
UNUSUAL = {
    "rmsnorm": False,
    "apply_residual_connection_post_layernorm": True,
    "fp32_residual_connection": True,
}
# A key that marks another architecture under the same model_type.
OTHER_ARCHITECTURES = {
    "position_encoding_2d": "ChatGLM 1, with its two-dimensional positions,",
    "inner_hidden_size": "ChatGLM 1, with its two-dimensional positions,",
    "vision_config": "GLM-4V in its original format",
}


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
    """Qwen 1 computes what Qwen2 does, apart from a few switches. Its `intermediate_size` counts both projections."""
    switches = {
        "use_dynamic_ntk": True,
        "use_logn_attn": True,
        "scale_attn_weights": False,
        "no_bias": False,
    }
    odd = [
        key
        for key, unusual in switches.items()
        if fields.get(key, check=check_flag, default=True) is unusual
    ]
    odd += ["rotary_pct"] * (fields.get("rotary_pct", check=check_positive, default=1) != 1)
    width = fields.get("intermediate_size", check=size)
    if "intermediate_size" not in fields.overrides:
        width = fields.derive("intermediate_size", width // 2, "half of intermediate_size")
    values = {
        "intermediate_size": width,
        "head_dim": fields.read("head_dim", "kv_channels", check=size, default=None),
        "rms_norm_eps": fields.read(
            "norm_eps", "layer_norm_epsilon", check=check_positive, default=None
        ),
        "original_max_position_embeddings": fields.read(
            "trained_length", "seq_length", check=size, default=None
        ),
        "rope_theta": fields.read(
            "rope.theta", "rotary_emb_base", check=check_positive, default=None
        ),
    }
    defaults = {"num_key_value_heads": None, "max_position_embeddings": 2048}
    unsupported = tuple(f"no transformers class follows its {key}" for key in odd)
    return Translation(values, defaults, unsupported, layout="qwen", block_prefix="transformer.h")


def internlm2(fields: Fields) -> Translation:
    """InternLM2 computes what Llama does, with tensors of other names."""
    return Translation(
        {"attention_bias": fields.read("qkv_bias", "bias", check=check_flag, default=True)},
        layout="internlm2",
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
        "num_key_value_heads": fields.read(
            "num_kv_heads", "num_key_value_heads", check=size, default=None
        )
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


def chatglm(fields: Fields, *, family: str) -> Translation:
    """`rope_ratio` divides positions in ChatGLM2, and multiplies theta from ChatGLM3 on."""
    _refuse_other_architectures(fields)
    fields.used.update(
        ("original_rope", "prefix_projection")
    )  # one changes nothing, and the tensors show the other
    bits = fields.read("quantization", "quantization_bit", check=count, default=0)
    if bits not in (0, 4, 8):
        raise fields.error(f"quantization_bit must be 0, 4 or 8; got {bits}.")
    bias = fields.read("mlp_bias", "add_bias_linear", check=check_flag, default=False)
    grouped = fields.get("multi_query_attention", check=check_flag, default=False)
    eos, pad = (None, None) if family == "glm-4" else (2, 0)
    values = _sizes(fields, grouped) | {
        "rms_norm_eps": fields.read(
            "norm_eps", "layernorm_epsilon", "rms_norm_eps", check=check_positive, default=1e-5
        ),
        "attention_bias": fields.read("qkv_bias", "add_qkv_bias", check=check_flag, default=False)
        or bias,
        "mlp_bias": bias,
        "final_norm": fields.read("final_norm", "post_layer_norm", check=check_flag, default=True),
        "prefix_length": fields.read("prefix_length", "pre_seq_len", check=count, default=0),
        "eos_token_id": fields.read("eos_token_id", "eos_token_id", check=token_ids, default=eos),
        "pad_token_id": fields.read("pad_token_id", "pad_token_id", check=token_id, default=pad),
    }
    unsupported = tuple(
        f"transformers' GLM cannot follow {key} = {str(value).lower()}"
        for key, value in UNUSUAL.items()
        if fields.get(key, check=check_flag, default=not value) is value
    )
    return Translation(
        values,
        {"pad_token_id": None} | _rope_ratio(fields, family),
        unsupported,
        layout=family if grouped else f"{family} by head",
        block_prefix="transformer.encoder.layers",
        quantization=f"int{bits}" if bits else None,
    )


def _sizes(fields: Fields, grouped: bool) -> dict[str, Any]:
    hidden = fields.read("hidden_size", "hidden_size", check=size)
    heads = fields.read("num_heads", "num_attention_heads", check=size)
    groups = fields.read(
        "num_kv_heads", "multi_query_group_num", "num_key_value_heads", check=size, default=1
    )
    if not grouped:
        groups = fields.derive("num_kv_heads", heads, "as many as the query heads")
    if heads % groups:
        raise fields.error(
            f"num_attention_heads ({heads}) is not a multiple of multi_query_group_num ({groups})."
        )
    usual_length = fields.get("max_position_embeddings", check=size, default=2048)
    length = fields.read("max_length", "seq_length", check=size, default=usual_length)
    return {
        "num_hidden_layers": fields.read(
            "num_layers", "num_layers", "num_hidden_layers", check=size
        ),
        "hidden_size": hidden,
        "num_attention_heads": heads,
        "num_key_value_heads": groups,
        "head_dim": fields.read(
            "head_dim", "kv_channels", "head_dim", check=size, default=hidden // heads
        ),
        "intermediate_size": fields.read(
            "intermediate_size", "ffn_hidden_size", "intermediate_size", check=size
        ),
        "vocab_size": fields.read("vocab_size", "padded_vocab_size", "vocab_size", check=size),
        "max_position_embeddings": usual_length
        if "max_position_embeddings" in fields.overrides
        else length,
    }


def _rope_ratio(fields: Fields, family: str) -> dict[str, object]:
    ratio = fields.get("rope_ratio", check=partial(check_number, low=1, high=1e6), default=1)
    if ratio == 1:
        return {}
    if family != "chatglm2":
        return {"rope_theta": fields.derive("rope.theta", 10_000.0 * ratio, "rope_ratio")}
    fields.derive("rope.kind", "linear", "rope_ratio")
    return {
        "rope_scaling": {
            "rope_type": "linear",
            "factor": fields.derive("rope.factor", ratio, "rope_ratio"),
        }
    }


def _refuse_other_architectures(fields: Fields) -> None:
    for key, what in OTHER_ARCHITECTURES.items():
        if (fields.values | fields.overrides).get(key) is not None:
            raise fields.error(f"{what} is not supported (the config has {key}).")


def tell_generation(fields: Fields, checkpoint: Checkpoint | None) -> tuple[str, str]:
    """The family and the evidence for it, strongest first. No key declares it."""
    _refuse_other_architectures(fields)
    vocabulary = fields.get("padded_vocab_size", "vocab_size", check=size, default=None)
    if vocabulary == GLM4_VOCABULARY:
        return "glm-4", "its vocabulary"
    hub_id = "" if checkpoint is None or checkpoint.is_local else checkpoint.name
    for name in (str(fields.values.get("_name_or_path")), hub_id):
        if (
            len(named := set(re.findall(r"chatglm[-_]?([23])(?!\d)|glm[-_]?4(?!\d)", name.lower())))
            == 1
        ):
            return (f"chatglm{number}" if (number := named.pop()) else "glm-4"), "its name"
    for filename in ("tokenizer_config.json", "tokenization_chatglm.py") if checkpoint else ():
        if checkpoint and (path := checkpoint.find(filename, absent_if_offline=True)):
            with path.open("rb") as file:
                if b"<|user|>" in file.read(MAX_CONFIG_BYTES):
                    return "chatglm3", filename
            if filename.endswith(".py"):
                return "chatglm2", filename
    if (
        isinstance(eos := fields.get("eos_token_id", check=token_ids, default=None), tuple)
        and len(eos) > 1
    ):
        return "chatglm3" if vocabulary == 65_024 else "glm-4", "its stop ids"

    ratio = fields.get("rope_ratio", check=check_positive, default=1)
    if ratio == 1:  # the arithmetic is the same, so only the chat format depends on this guess
        is_third = fields.get("seq_length", check=size, default=None) == 8192
        return "chatglm3" if is_third else "chatglm2", "a guess from seq_length"
    if vocabulary == 65_024 and ratio in (16, 50, 500):
        return "chatglm2" if ratio == 16 else "chatglm3", "the rope_ratio of a released model"
    raise fields.error(
        f"rope_ratio {ratio:g} divides positions in ChatGLM2 and multiplies theta in ChatGLM3, and nothing here says "
        'which this is. Pass family="chatglm2" or family="chatglm3".'
    )
