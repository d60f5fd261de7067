"""The sizes of some well-known models, for work with no network and for folders with no config.json."""

from typing import Any

COLUMNS = (
    "num_hidden_layers", "hidden_size", "num_attention_heads", "num_key_value_heads", "intermediate_size",
    "vocab_size", "max_position_embeddings", "rms_norm_eps",
)  # fmt: skip
LLAMA3_SCALING = {
    "rope_type": "llama3", "factor": 8, "low_freq_factor": 1, "high_freq_factor": 4,
    "original_max_position_embeddings": 8192,
}  # fmt: skip
LLAMA3 = {"rope_theta": 5e5, "rope_scaling": LLAMA3_SCALING, "bos_token_id": 128_000, "eos_token_id": 128_001}
MIXTRAL = {"num_local_experts": 8, "num_experts_per_tok": 2}
QWEN = {"rope_theta": 1e6, "bos_token_id": 151_643, "eos_token_id": 151_645}
GLM = {"multi_query_attention": True, "add_qkv_bias": True}
GLM2_32K, GLM3_32K = GLM | {"rope_ratio": 16}, GLM | {"rope_ratio": 50}
NEOX = {"rotary_pct": 1.0, "hidden_act": "gelu_pytorch_tanh"}
GLM4 = GLM | {"eos_token_id": [151_329, 151_336, 151_338], "pad_token_id": 151_329}

# name: (family, dtype, COLUMNS, further keys)
# fmt: off
PRESETS: dict[str, tuple[str, str, tuple[float, ...], dict[str, Any]]] = {
    "llama-2-7b":      ("llama",        "float16",  (32, 4096, 32, 32, 11008,  32000,   4096, 1e-5), {}),
    "llama-2-70b":     ("llama",        "float16",  (80, 8192, 64,  8, 28672,  32000,   4096, 1e-5), {}),
    "llama-3.1-8b":    ("llama",        "bfloat16", (32, 4096, 32,  8, 14336, 128256, 131072, 1e-5), LLAMA3),
    "mistral-7b":      ("mistral",      "bfloat16", (32, 4096, 32,  8, 14336,  32000,  32768, 1e-5), {}),
    "mixtral-8x7b":    ("mixtral",      "bfloat16", (32, 4096, 32,  8, 14336,  32000,  32768, 1e-5), MIXTRAL),
    "qwen2.5-7b":      ("qwen2",        "bfloat16", (28, 3584, 28,  4, 18944, 152064,  32768, 1e-6), QWEN),
    "chatglm2-6b":     ("chatglm2",     "float16",  (28, 4096, 32,  2, 13696,  65024,  32768, 1e-5), GLM),
    "chatglm2-6b-32k": ("chatglm2",     "float16",  (28, 4096, 32,  2, 13696,  65024,  32768, 1e-5), GLM2_32K),
    "chatglm3-6b":     ("chatglm3",     "float16",  (28, 4096, 32,  2, 13696,  65024,   8192, 1e-5), GLM),
    "chatglm3-6b-32k": ("chatglm3",     "float16",  (28, 4096, 32,  2, 13696,  65024,  32768, 1e-5), GLM3_32K),
    "glm-4-9b":        ("glm-4",        "bfloat16", (40, 4096, 32,  2, 13696, 151552,   8192, 1.5625e-7), GLM4),
    "gpt-neox-13b":    ("gpt_neox_13b", "float16",  (40, 5120, 40,  0, 20480, 250752,   4096, 1e-5), {}),
    "gpt-neox-13b-layernorm": ("gpt_neox", "float16", (40, 5120, 40, 0, 20480, 250752,  4096, 1e-5), NEOX),
}
# fmt: on


def find_preset(name: Any) -> str | None:
    return key if isinstance(name, str) and (key := name.lower().replace("_", "-")) in PRESETS else None


def preset_values(name: str) -> dict[str, Any]:
    """The preset as a config. A size of 0 is left out, so that it follows from the others."""
    family, dtype, sizes, further = PRESETS[name]
    values = {key: size for key, size in zip(COLUMNS, sizes, strict=True) if size} | {"dtype": dtype} | further
    if family.startswith("gpt_neox"):
        values["layer_norm_eps"] = values.pop("rms_norm_eps")
    return values
