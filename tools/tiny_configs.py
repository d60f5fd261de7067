"""Shrinking any config of transformers' to a tiny one that keeps its features, for the census."""

import itertools
from collections.abc import Iterator
from typing import TypeAlias

from transformers import CONFIG_MAPPING, PreTrainedConfig

Json: TypeAlias = "bool | float | str | list[Json] | dict[str, Json] | None"

VOCAB = 128
DEPTH = 4
HEADS = 4
WINDOW = 8
# Each size, and the names that families give it.
NAMES_BY_SIZE = [
    (VOCAB, "vocab_size vocab_size_per_layer_input"),
    (DEPTH, "num_hidden_layers num_layers n_layers n_layer decoder_layers encoder_layers"),
    (DEPTH, "num_decoder_layers num_encoder_layers"),
    (128, "max_position_embeddings max_seq_len n_positions mamba_d_ssm"),
    (64, "hidden_size d_model n_embd dim embed_dim emb_dim embedding_size word_embed_proj_dim"),
    (64, "lru_width intermediate_size intermediate_size_mlp"),
    (64, "dense_intermediate_size prefix_dense_intermediate_size"),
    (64, "ffn_dim decoder_ffn_dim encoder_ffn_dim ffn_hidden_size n_inner d_inner d_ff dff dim_ff"),
    (HEADS, "num_attention_heads num_heads n_heads n_head attention_heads swa_num_attention_heads"),
    (HEADS, "decoder_attention_heads encoder_attention_heads index_n_heads"),
    (HEADS, "linear_num_heads linear_num_key_heads linear_num_value_heads"),
    (2, "num_key_value_heads num_kv_heads num_global_key_value_heads swa_num_key_value_heads"),
    (16, "head_dim d_head kv_channels v_head_dim global_head_dim swa_head_dim index_head_dim"),
    (16, "linear_head_dim linear_key_head_dim linear_value_head_dim mamba_d_head mamba_head_dim"),
    (16, "q_lora_rank kv_lora_rank o_lora_rank"),
    (8, "qk_rope_head_dim qk_nope_head_dim rotary_dim"),
    (8, "hidden_size_per_layer_input laurel_rank index_topk"),
    (8, "mamba_n_heads mamba_num_heads mamba_d_state ssm_state_size state_size"),
    (8, "mamba_chunk_size chunk_size"),
    (WINDOW, "sliding_window sliding_window_size window_size attention_window_size"),
    (WINDOW, "attention_chunk_size"),
    (2, "max_window_layers"),
    (4, "num_experts num_local_experts n_routed_experts moe_num_experts"),
    (2, "num_experts_per_tok top_k_experts moe_k moe_topk zero_expert_num"),
    (32, "moe_intermediate_size expert_intermediate_size expert_ffn_hidden_size"),
    (32, "shared_intermediate_size shared_expert_intermediate_size"),
    (32, "moe_shared_expert_intermediate_size"),
    (1, "n_group topk_group n_groups mamba_n_groups first_k_dense_replace num_dense_layers"),
    (0, "num_kv_shared_layers num_nextn_predict_layers"),
    (0.2, "initializer_range init_std"),  # sharp attention: a flat one hides rotary faults
]
SIZES = {name: size for size, names in NAMES_BY_SIZE for name in names.split()}
DEPTH_NAMES = ("num_hidden_layers", "n_layer", "num_layers")
SET_EVEN_IF_NONE = {
    "head_dim",
    "moe_intermediate_size",
    "n_group",
    "n_routed_experts",
    "num_experts",
    "num_experts_per_tok",
    "num_key_value_heads",
    "topk_group",
}
FORCED = {
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": 2,
    "is_decoder": True,
    "causal": True,
    "use_sliding_window": True,
}
ALTERNATING = {"layer_types": ["conv", "full_attention"] * 2}
# What a family's defaults leave unbuildable, or without the feature that it is known for.
BY_FAMILY = {
    "bamba": {"attn_layer_indices": [1, 3]},
    "dots1": {"n_shared_experts": 1},
    "falcon": {"num_kv_heads": None},
    "gemma3n_text": {
        "num_kv_shared_layers": 2,
        "layer_types": ["sliding_attention", "full_attention"] * 2,
    },
    "gpt_neo": {"attention_types": [[["global", "local"], 2]]},
    "granitemoehybrid": {
        "layer_types": ["mamba", "attention"] * 2,
        "position_embedding_type": "rope",
    },
    "jamba": {"attn_layer_period": 2, "attn_layer_offset": 1},
    "lfm2": ALTERNATING,
    "lfm2_moe": ALTERNATING,
    "mamba2": {"num_heads": 8},
    "xmod": {"default_language": "en_XX"},
}


def tiny_configs(model_type: str) -> Iterator[PreTrainedConfig]:
    """The tiny configs that this type's class accepts, the most varied first.

    Any of them may still fail to build a model.
    """
    config_class = CONFIG_MAPPING[model_type]
    for grouped, lists in itertools.product((True, False), ("mixed only", "all", "none")):
        try:
            config = config_class(**_shrunk(config_class(), lists=lists, grouped=grouped))
        except Exception:  # transformers' validators raise several classes
            continue
        yield config


def _shrunk(config: PreTrainedConfig, *, lists: str, grouped: bool) -> dict[str, Json]:
    """The values that make `config` tiny.

    `lists` says which per-layer lists to set, and leaves the others to their defaults. `grouped`
    says whether query heads share KV heads.
    """
    defaults = config.to_dict()
    depth = next((defaults[name] for name in DEPTH_NAMES if name in defaults), None)
    values: dict[str, Json] = {}
    for name, default in defaults.items():
        part = getattr(config, name) if name in config.sub_configs else None
        if isinstance(part, PreTrainedConfig):
            shrunk_part = _shrunk(part, lists=lists, grouped=grouped)
            values[name] = shrunk_part | {"model_type": part.model_type}
        elif name in FORCED:
            values[name] = FORCED[name]
        elif name in SIZES and (default is not None or name in SET_EVEN_IF_NONE):
            values[name] = [SIZES[name]] * DEPTH if isinstance(default, list) else SIZES[name]
        elif _is_per_layer(name, default, depth):
            kinds = [kind for index, kind in enumerate(default) if default.index(kind) == index]
            if lists == "all" or (lists == "mixed only" and len(kinds) > 1):
                values[name] = (kinds * DEPTH)[:DEPTH]
        elif name == "rope_parameters" and "mrope_section" in (default or {}):
            values[name] = default | {"mrope_section": [1, 1, 0]}

    if "use_sliding_window" in defaults:
        values["sliding_window"] = WINDOW
    is_latent = "qk_rope_head_dim" in defaults and "kv_lora_rank" in defaults
    if is_latent:
        values.pop("head_dim", None)
    if is_latent or (not grouped and "num_key_value_heads" in values):
        values["num_key_value_heads"] = HEADS
    return values | BY_FAMILY.get(config.model_type, {})


def _is_per_layer(name: str, value: Json, depth: int | None) -> bool:
    """A short list may be as long as the model is deep by chance."""
    if name == "per_layer_config" or not isinstance(value, list):
        return False
    return len(value) == depth and len(value) > 3
