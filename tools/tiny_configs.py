"""Shrinking any config of transformers' to a tiny one that keeps its features, for the census."""

import functools
import itertools

import transformers

VOCAB, DEPTH, HEADS, WINDOW = 128, 4, 4, 8
# Each size, and the names that families give it.
NAMES_BY_SIZE = [
    (VOCAB, "vocab_size vocab_size_per_layer_input"),
    (DEPTH, "num_hidden_layers num_layers n_layers n_layer decoder_layers encoder_layers"),
    (DEPTH, "num_decoder_layers num_encoder_layers"),
    (128, "max_position_embeddings max_seq_len n_positions mamba_d_ssm"),
    (
        64,
        "hidden_size d_model n_embd dim embed_dim emb_dim embedding_size word_embed_proj_dim lru_width",
    ),
    (
        64,
        "intermediate_size intermediate_size_mlp dense_intermediate_size prefix_dense_intermediate_size",
    ),
    (64, "ffn_dim decoder_ffn_dim encoder_ffn_dim ffn_hidden_size n_inner d_inner d_ff dff dim_ff"),
    (HEADS, "num_attention_heads num_heads n_heads n_head attention_heads swa_num_attention_heads"),
    (HEADS, "decoder_attention_heads encoder_attention_heads index_n_heads"),
    (HEADS, "linear_num_heads linear_num_key_heads linear_num_value_heads"),
    (
        2,
        "num_key_value_heads num_kv_heads num_global_key_value_heads swa_num_key_value_heads max_window_layers",
    ),
    (16, "head_dim d_head kv_channels v_head_dim global_head_dim swa_head_dim index_head_dim"),
    (16, "linear_head_dim linear_key_head_dim linear_value_head_dim mamba_d_head mamba_head_dim"),
    (16, "q_lora_rank kv_lora_rank o_lora_rank"),
    (
        8,
        "qk_rope_head_dim qk_nope_head_dim rotary_dim hidden_size_per_layer_input laurel_rank index_topk",
    ),
    (
        8,
        "mamba_n_heads mamba_num_heads mamba_d_state ssm_state_size state_size mamba_chunk_size chunk_size",
    ),
    (
        WINDOW,
        "sliding_window sliding_window_size window_size attention_window_size attention_chunk_size",
    ),
    (4, "num_experts num_local_experts n_routed_experts moe_num_experts"),
    (2, "num_experts_per_tok top_k_experts moe_k moe_topk zero_expert_num"),
    (
        32,
        "moe_intermediate_size expert_intermediate_size expert_ffn_hidden_size shared_intermediate_size",
    ),
    (32, "shared_expert_intermediate_size moe_shared_expert_intermediate_size"),
    (1, "n_group topk_group n_groups mamba_n_groups first_k_dense_replace num_dense_layers"),
    (0, "num_kv_shared_layers num_nextn_predict_layers"),
    (0.2, "initializer_range init_std"),  # sharp attention: a flat one hides rotary faults
]
SIZES = {name: size for size, names in NAMES_BY_SIZE for name in names.split()}
SET_EVEN_IF_NONE = {
    "head_dim",
    "num_key_value_heads",
    "moe_intermediate_size",
    "n_group",
    "topk_group",
}
SET_EVEN_IF_NONE |= {"n_routed_experts", "num_experts", "num_experts_per_tok"}
FORCED = {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
FORCED |= {"is_decoder": True, "causal": True, "use_sliding_window": True}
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


def tiny_configs(model_type):
    """Functions that each make a config, the most varied first. Any of them may fail for a given family."""

    def make(**choices):
        config_class = transformers.CONFIG_MAPPING[model_type]
        return config_class(**_shrunk(config_class(), **choices))

    for grouped, lists in itertools.product((True, False), ("mixed only", "all", "none")):
        yield functools.partial(make, lists=lists, grouped=grouped)


def _shrunk(config, *, lists, grouped):
    """`lists` says which per-layer lists to set, and leaves the others to their defaults."""
    defaults, values = config.to_dict(), {}
    depth = next(
        (
            defaults[name]
            for name in ("num_hidden_layers", "n_layer", "num_layers")
            if name in defaults
        ),
        None,
    )
    for name, default in defaults.items():
        if name in config.sub_configs and isinstance(
            inner := getattr(config, name), transformers.PreTrainedConfig
        ):
            values[name] = _shrunk(inner, lists=lists, grouped=grouped) | {
                "model_type": inner.model_type
            }
        elif name in FORCED:
            values[name] = FORCED[name]
        elif name in SIZES and (default is not None or name in SET_EVEN_IF_NONE):
            values[name] = [SIZES[name]] * DEPTH if isinstance(default, list) else SIZES[name]
        elif isinstance(default, list) and len(default) == depth > 3 and name != "per_layer_config":
            kinds = [kind for index, kind in enumerate(default) if default.index(kind) == index]
            if lists == "all" or (lists == "mixed only" and len(kinds) > 1):
                values[name] = (kinds * DEPTH)[:DEPTH]
        elif name == "rope_parameters" and "mrope_section" in (default or {}):
            values[name] = default | {"mrope_section": [1, 1, 0]}
    if "use_sliding_window" in defaults:
        values["sliding_window"] = WINDOW
    if latent := {"qk_rope_head_dim", "kv_lora_rank"} <= defaults.keys():
        values.pop("head_dim", None)
    if latent or (not grouped and "num_key_value_heads" in values):
        values["num_key_value_heads"] = HEADS
    return values | BY_FAMILY.get(config.model_type, {})
