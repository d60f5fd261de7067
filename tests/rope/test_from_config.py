import numpy as np
import pytest

import kit
from kit.rope.from_config import lengths_of, rope_of
from tests.tiny import tiny_config, tiny_model

YARN = {
    "rope_type": "yarn",
    "rope_theta": 1e4,
    "factor": 4.0,
    "original_max_position_embeddings": 4,
}
BY_TYPE = {
    "head_dim": 16,
    "layer_types": ["sliding_attention", "full_attention"],
    "rope_parameters": {
        "full_attention": YARN,
        "sliding_attention": {"rope_type": "default", "rope_theta": 50.0},
    },
}
LINEAR = {"rope_type": "linear", "factor": 4.0}
LATENT = {
    "qk_rope_head_dim": 8,
    "qk_nope_head_dim": 16,
    "v_head_dim": 12,
    "kv_lora_rank": 16,
    "q_lora_rank": 16,
    "rope_parameters": YARN | {"mscale": 1.0, "mscale_all_dim": 0.7},
}


@pytest.mark.parametrize(
    ("family", "changes", "layer_type"),
    [
        ("llama", {"rope_parameters": YARN | {"attn_factor": 0.8}}, None),
        ("gpt_neox", {}, "full_attention"),
        ("gemma3_text", BY_TYPE, "full_attention"),
        ("gemma3_text", BY_TYPE, "sliding_attention"),
        ("deepseek_v3", LATENT, None),
    ],
)
def test_the_frequencies_are_those_of_the_models_own_module(family, changes, layer_type):
    model = tiny_model(family, **changes)
    rope = rope_of(model.config, layer_type, pairing="halves")
    rotary = model.base_model.rotary_emb
    prefix = "" if hasattr(rotary, "inv_freq") else f"{layer_type}_"
    expected = getattr(rotary, f"{prefix}inv_freq").cpu()
    np.testing.assert_allclose(rope.frequencies(), expected, rtol=1e-5)
    assert rope.attention_factor == pytest.approx(getattr(rotary, f"{prefix}attention_scaling"))


def test_a_config_with_no_rotary_embedding():
    with pytest.raises(kit.KitError, match="GPT2Config has no rotary embedding"):
        rope_of(tiny_config("gpt2"), pairing="halves")


@pytest.mark.parametrize(
    ("changes", "lengths"),
    [
        ({}, (16, 16)),
        ({"rope_parameters": YARN}, (4, 16)),
        ({"rope_parameters": LINEAR, "max_sequence_length": 64}, (16, 64)),
        ({"max_sequence_length": 64}, (16, 16)),
        ({"dual_chunk_attention_config": {"original_max_position_embeddings": 8}}, (8, 16)),
    ],
)
def test_the_trained_and_the_claimed_length(changes, lengths):
    assert lengths_of(tiny_config(**changes)) == lengths
