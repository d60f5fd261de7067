"""Seeded random models, small enough to build in every test."""

import copy

import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedTokenizerFast

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"
PYTHIA = "EleutherAI/pythia-70m"
VOCAB = 260
TRAINED = 16

FAMILIES = {
    "llama": {"num_key_value_heads": 2},
    "gpt_neox": {
        "rope_parameters": {"rope_type": "default", "rope_theta": 1e4, "partial_rotary_factor": 0.5}
    },
    "mistral": {"num_key_value_heads": 2, "sliding_window": 6},
    "glm": {"num_key_value_heads": 2, "head_dim": 16},
    "qwen3": {"num_key_value_heads": 2, "head_dim": 32},
    "phi3": {"num_key_value_heads": 2, "original_max_position_embeddings": TRAINED},
}
EXPERTS = {
    "num_key_value_heads": 2,
    "num_experts": 4,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 24,
}
FURTHER_FAMILIES = {
    "mixtral": {"num_key_value_heads": 2, "num_local_experts": 4},
    "qwen2": {
        "num_key_value_heads": 2,
        "use_sliding_window": True,
        "sliding_window": 6,
        "max_window_layers": 1,
    },
    "qwen2_moe": EXPERTS | {"shared_expert_intermediate_size": 40, "mlp_only_layers": [0]},
    "qwen3_moe": EXPERTS | {"norm_topk_prob": True, "decoder_sparse_step": 2},
}
GQA = {"num_key_value_heads": 2, "head_dim": 16}
WINDOWED = GQA | {"sliding_window": 6, "layer_types": ["sliding_attention", "full_attention"]}
LINEAR_ATTENTION = {"linear_num_key_heads": 2, "linear_num_value_heads": 4}
LATENT = {
    "q_lora_rank": 32,
    "kv_lora_rank": 16,
    "qk_nope_head_dim": 16,
    "qk_rope_head_dim": 8,
    "v_head_dim": 12,
}
# A family for each feature of today's models.
CURRENT_FAMILIES = {
    "gemma2": WINDOWED
    | {"attn_logit_softcapping": 2.0, "final_logit_softcapping": 3.0, "query_pre_attn_scalar": 9},
    "gemma3_text": WINDOWED
    | {"query_pre_attn_scalar": 9},  # a rotary embedding for each layer type
    "gpt_oss": WINDOWED  # learned sinks
    | {
        "num_local_experts": 4,
        "num_experts_per_tok": 2,
        "rope_parameters": {"rope_type": "default", "rope_theta": 1e4},
    },
    "deepseek_v3": LATENT
    | {
        "num_key_value_heads": 4,
        "first_k_dense_replace": 1,
        "n_routed_experts": 4,
        "num_experts_per_tok": 2,
    }
    | {"n_group": 1, "topk_group": 1, "moe_intermediate_size": 32},
    "qwen3_next": EXPERTS  # a hybrid
    | LINEAR_ATTENTION
    | {
        "linear_key_head_dim": 16,
        "linear_value_head_dim": 16,
        "head_dim": 16,
        "shared_expert_intermediate_size": 32,
    }
    | {"layer_types": ["linear_attention", "full_attention"]},
    "llama4_text": GQA  # chunks, complex rotation, and a layer with none
    | {
        "attention_chunk_size": 5,
        "no_rope_layers": [1, 0],
        "num_local_experts": 2,
        "intermediate_size_mlp": 96,
    },
    "smollm3": GQA | {"no_rope_layers": [1, 0]},
    "olmo2": {"num_key_value_heads": 2},
    "olmo3": WINDOWED,
    "granite": {"num_key_value_heads": 2, "attention_multiplier": 0.4, "logits_scaling": 4.0},
    "cohere2": WINDOWED | {"logit_scale": 0.5},
    "phi": {"num_key_value_heads": 2},  # splits the heads before it rotates a part
    "glm4": GQA,
}


def tiny_config(family="llama", **changes):
    sizes = {
        "num_hidden_layers": 2,
        "hidden_size": 64,
        "intermediate_size": 96,
        "num_attention_heads": 4,
        "vocab_size": VOCAB,
        "max_position_embeddings": TRAINED,
        "pad_token_id": None,
        "bos_token_id": None,
        "eos_token_id": None,
        "initializer_range": 0.15,  # sharp attention: a flat one hides rotary faults
    }
    return AutoConfig.for_model(
        family,
        **copy.deepcopy(
            sizes | (FAMILIES | FURTHER_FAMILIES | CURRENT_FAMILIES).get(family, {}) | changes
        ),
    )


def tiny_model(family="llama", *, attention=None, **changes):
    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_config(
        tiny_config(family, **changes), attn_implementation=attention
    )
    return model.to(DEVICE).eval()


def tiny_multimodal(*, attention=None, **changes):
    """Gemma 3, inside the wrapper that holds its vision tower."""
    vision = {
        "num_hidden_layers": 1,
        "hidden_size": 16,
        "intermediate_size": 16,
        "num_attention_heads": 2,
    }
    config = AutoConfig.for_model(
        "gemma3",
        text_config=tiny_config("gemma3_text", **changes).to_dict(),
        vision_config=vision | {"image_size": 8, "patch_size": 4},
        mm_tokens_per_image=1,
        image_token_index=VOCAB - 1,
        initializer_range=0.15,
    )
    torch.manual_seed(0)
    return AutoModelForCausalLM.from_config(config, attn_implementation=attention).to(DEVICE).eval()


def tiny_tokenizer(**special):
    """A token for each byte."""
    alphabet = ["</s>", "<pad>", *sorted(pre_tokenizers.ByteLevel.alphabet())]
    tokenizer = Tokenizer(models.BPE({token: index for index, token in enumerate(alphabet)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    return PreTrainedTokenizerFast(tokenizer_object=tokenizer, eos_token="</s>", **special)


def token_ids(batch, length, seed=0):
    return torch.randint(
        2, VOCAB - 2, (batch, length), generator=torch.Generator().manual_seed(seed)
    ).to(DEVICE)


def padded_batch(length=12, pads=(0, 5), side="left"):
    mask = torch.arange(length) >= torch.tensor(pads)[:, None]
    mask = mask if side == "left" else mask.flip(1)
    return {"input_ids": token_ids(len(pads), length), "attention_mask": mask.long().to(DEVICE)}


@torch.no_grad()
def logits(model, inputs=None, **options):
    inputs = token_ids(2, 12) if inputs is None else inputs
    return model(
        **(inputs if isinstance(inputs, dict) else {"input_ids": inputs}), **options
    ).logits


def assert_same_logits(got, expected, mask=None):
    """Within 1e-4 of the largest logit, at real tokens."""
    assert got.isfinite().all()
    if mask is not None:
        got, expected = got[mask.bool()], expected[mask.bool()]
    assert (got - expected).abs().max() <= 1e-4 * expected.abs().max()


def assert_identical(got, expected):
    """Bit for bit on a CPU. With a GPU, two kernels or devices may round differently."""
    if DEVICE == "cpu":
        assert torch.equal(got, expected)
    else:
        assert_same_logits(got, expected)
