"""The configs of a few well-known models, which need no download."""

from typing import NamedTuple

from kit.config.fields import Values


class Preset(NamedTuple):
    family: str
    dtype: str
    values: Values


def _sizes(
    *, layers: int, hidden: int, heads: int, mlp: int, vocabulary: int, length: int
) -> dict[str, object]:
    return {
        "num_hidden_layers": layers,
        "hidden_size": hidden,
        "num_attention_heads": heads,
        "intermediate_size": mlp,
        "vocab_size": vocabulary,
        "max_position_embeddings": length,
    }


LLAMA_2_7B = {
    **_sizes(layers=32, hidden=4096, heads=32, mlp=11_008, vocabulary=32_000, length=4096),
    "num_key_value_heads": 32,
    "rms_norm_eps": 1e-5,
}
LLAMA_2_70B = {
    **_sizes(layers=80, hidden=8192, heads=64, mlp=28_672, vocabulary=32_000, length=4096),
    "num_key_value_heads": 8,
    "rms_norm_eps": 1e-5,
}
LLAMA_3_1_8B = {
    **_sizes(layers=32, hidden=4096, heads=32, mlp=14_336, vocabulary=128_256, length=131_072),
    "num_key_value_heads": 8,
    "rms_norm_eps": 1e-5,
    "rope_theta": 5e5,
    "rope_scaling": {
        "rope_type": "llama3",
        "factor": 8,
        "low_freq_factor": 1,
        "high_freq_factor": 4,
        "original_max_position_embeddings": 8192,
    },
    "bos_token_id": 128_000,
    "eos_token_id": 128_001,
}
MISTRAL_7B = {
    **_sizes(layers=32, hidden=4096, heads=32, mlp=14_336, vocabulary=32_000, length=32_768),
    "num_key_value_heads": 8,
    "rms_norm_eps": 1e-5,
}
MIXTRAL_8X7B = MISTRAL_7B | {"num_local_experts": 8, "num_experts_per_tok": 2}
QWEN_2_5_7B = {
    **_sizes(layers=28, hidden=3584, heads=28, mlp=18_944, vocabulary=152_064, length=32_768),
    "num_key_value_heads": 4,
    "rms_norm_eps": 1e-6,
    "rope_theta": 1e6,
    "bos_token_id": 151_643,
    "eos_token_id": 151_645,
}
CHATGLM_6B = {
    **_sizes(layers=28, hidden=4096, heads=32, mlp=13_696, vocabulary=65_024, length=32_768),
    "num_key_value_heads": 2,
    "rms_norm_eps": 1e-5,
    "multi_query_attention": True,
    "add_qkv_bias": True,
}
GLM_4_9B = CHATGLM_6B | {
    "num_hidden_layers": 40,
    "vocab_size": 151_552,
    "max_position_embeddings": 8192,
    "rms_norm_eps": 1.5625e-7,
    "eos_token_id": [151_329, 151_336, 151_338],
    "pad_token_id": 151_329,
}
NEOX_13B = {
    **_sizes(layers=40, hidden=5120, heads=40, mlp=20_480, vocabulary=250_752, length=4096),
    "layer_norm_eps": 1e-5,
}
NEOX_13B_LAYERNORM = NEOX_13B | {"rotary_pct": 1.0, "hidden_act": "gelu_pytorch_tanh"}

PRESETS = {
    "llama-2-7b": Preset("llama", "float16", LLAMA_2_7B),
    "llama-2-70b": Preset("llama", "float16", LLAMA_2_70B),
    "llama-3.1-8b": Preset("llama", "bfloat16", LLAMA_3_1_8B),
    "mistral-7b": Preset("mistral", "bfloat16", MISTRAL_7B),
    "mixtral-8x7b": Preset("mixtral", "bfloat16", MIXTRAL_8X7B),
    "qwen2.5-7b": Preset("qwen2", "bfloat16", QWEN_2_5_7B),
    "chatglm2-6b": Preset("chatglm2", "float16", CHATGLM_6B),
    "chatglm2-6b-32k": Preset("chatglm2", "float16", CHATGLM_6B | {"rope_ratio": 16}),
    "chatglm3-6b": Preset("chatglm3", "float16", CHATGLM_6B | {"max_position_embeddings": 8192}),
    "chatglm3-6b-32k": Preset("chatglm3", "float16", CHATGLM_6B | {"rope_ratio": 50}),
    "glm-4-9b": Preset("glm-4", "bfloat16", GLM_4_9B),
    "gpt-neox-13b": Preset("gpt_neox_13b", "float16", NEOX_13B),
    "gpt-neox-13b-layernorm": Preset("gpt_neox", "float16", NEOX_13B_LAYERNORM),
}


def find_preset(name: object) -> str | None:
    """The key in `PRESETS` that `name` stands for, if any."""
    if not isinstance(name, str):
        return None
    key = name.lower().replace("_", "-")
    return key if key in PRESETS else None
