"""A spec against the real model that its config builds."""

import copy
import dataclasses
import functools

import pytest
import torch
from torch.utils._pytree import tree_leaves

import kit
from tests.tiny import CURRENT_FAMILIES, tiny_config, tiny_model, tiny_multimodal, token_ids

# family: the layers that rotate, and their pairing
ROTATION = {
    "gemma3_text": ((0, 1), "halves"),
    "gpt_oss": ((0, 1), "halves"),
    "deepseek_v3": ((0, 1), "adjacent"),
    "qwen3_next": ((1,), "halves"),
    "llama4_text": ((0,), "adjacent"),
    "smollm3": ((0,), "halves"),
    "cohere2": ((0,), "adjacent"),
    "glm4": ((0, 1), "adjacent"),
}
PARTS = {
    "olmo2": {"qk_norm": True, "gated_mlp": True, "norm": "rms", "parallel_residual": False},
    "phi": {"qkv_bias": True, "output_bias": True, "gated_mlp": False, "parallel_residual": True},
    "cohere2": {
        "norm": "layer",
        "parallel_residual": True,
        "tie_embeddings": True,
        "windowed_layers": (0,),
    },
    "llama4_text": {"chunk_size": 5, "sliding_window": None, "qk_norm": True},
    "mamba": {"num_heads": 0, "kv_group_size": 0, "layer_types": ("linear_attention",) * 2},
}


def model_of(family, **changes):
    if family == "multimodal":
        return tiny_multimodal(**changes)
    if family == "mamba":
        changes["state_size"] = 4
    return tiny_model(family, **changes)


@functools.cache
def spec_and_model(family):
    model = model_of(family)
    return kit.read_spec(model), model


def bytes_during_a_step(cache):
    leaves = [leaf for layer in cache.layers for leaf in tree_leaves(vars(layer))]
    held = sum(leaf.nbytes for leaf in leaves if torch.is_tensor(leaf) and leaf.is_floating_point())
    # Between steps, a window or a chunk holds one token less than it does during a step.
    bounded = [layer for layer in cache.layers if getattr(layer, "is_sliding", False)]
    current = sum(layer.keys[:, :, 0].nbytes + layer.values[:, :, 0].nbytes for layer in bounded)
    return held + current


@pytest.mark.parametrize(
    "family", ["llama", "qwen2", *CURRENT_FAMILIES, "multimodal", "gpt2", "mamba"]
)
def test_the_parameters_and_the_cache_are_those_of_the_model(family):
    spec, model = spec_and_model(family)
    assert spec.weight_bytes(torch.float32) == 4 * spec.num_parameters == 4 * model.num_parameters()
    with torch.no_grad():
        output = model(token_ids(3, 11), use_cache=True)
    cache = next(value for value in output.values() if hasattr(value, "layers"))
    assert spec.cache_bytes(11, "float32", batch=3) == bytes_during_a_step(cache)
    assert spec.family in repr(spec)
    assert spec.table().loc["num_layers", "value"] == 2


@pytest.mark.parametrize(
    "family", ["llama", "mixtral", "gpt_oss", "llama4_text", "qwen3_next", "multimodal"]
)
def test_the_weight_estimate_is_what_quantize_holds(family):
    model = model_of(family, hidden_size=128, intermediate_size=192, vocab_size=512).bfloat16()
    spec = kit.read_spec(model)
    for scheme in ("int8", "int4"):
        held = kit.quantize(copy.deepcopy(model), scheme).bytes
        assert spec.weight_bytes(scheme) == pytest.approx(held, rel=0.02)


@pytest.mark.parametrize("family", ROTATION)
def test_which_layers_rotate_and_how(family):
    spec, _ = spec_and_model(family)
    rotating = tuple(index for index in range(2) if spec.layer(index).rope)
    assert (rotating, spec.rope.pairing) == ROTATION[family]


def test_latent_attention_pairs_as_its_config_says():
    spec = kit.read_spec(tiny_config("deepseek_v3", rope_interleave=False))
    assert (spec.rope.pairing, spec.rope.width, spec.head_dim) == ("halves", 8, 24)
    experts = spec.experts
    assert (experts.count, experts.size, experts.shared_size, experts.layers) == (4, 32, 32, (1,))


@pytest.mark.parametrize("family", ["gemma3_text", "multimodal"])
def test_a_scaling_of_gemma_3_reaches_only_its_full_attention_layers(family):
    _, model = spec_and_model(family)
    spec = kit.read_spec(model, overrides={"rope_scaling": {"rope_type": "linear", "factor": 8}})
    ropes = {kind: (rope.theta, rope.factor) for kind, rope in spec.ropes.items()}
    assert ropes == {"full_attention": (1e6, 8), "sliding_attention": (1e4, 1)}
    assert spec.rope == spec.layer(1).rope
    assert spec.layer(0).sliding_window == 6


def test_a_model_with_no_rotary_embedding():
    spec, _ = spec_and_model("gpt2")
    assert spec.rope is None
    assert spec.layer(0).rope is None
    assert (spec.max_length, spec.block_prefix) == (16, "transformer.h")
    with pytest.raises(kit.KitError, match="no rotary embedding"):
        kit.explain_rope(spec)


def test_a_rotary_embedding_that_no_spec_describes_is_left_out_with_a_warning():
    config = tiny_config(rope_parameters={"rope_type": "proportional", "rope_theta": 1e4})
    with pytest.warns(kit.KitWarning, match="proportional"):
        assert kit.read_spec(config).rope is None


@pytest.mark.parametrize("family", PARTS)
def test_the_parts(family):
    spec, _ = spec_and_model(family)
    assert {name: getattr(spec, name) for name in PARTS[family]} == PARTS[family]


def test_a_spec_cannot_be_edited_into_one_with_stale_costs():
    spec, _ = spec_and_model("llama")
    with pytest.raises((TypeError, ValueError), match="read_spec"):
        dataclasses.replace(spec, num_layers=1)


def test_the_parts_of_xlm_are_found_outside_its_attention():
    spec = kit.read_spec({"model_type": "xlm", "emb_dim": 64, "n_layers": 2})
    assert (spec.norm, spec.mlp_bias, spec.parallel_residual) == ("layer", True, False)
    assert spec.intermediate_size == 256


@pytest.mark.parametrize(
    ("family", "changes", "width"),
    [
        ("gpt2", {"n_layer": 2, "intermediate_size": 96}, 3072),
        ("openai-gpt", {"n_layer": 2}, 3072),
        ("gpt_neox_japanese", {"num_hidden_layers": 2, "intermediate_multiple_size": 1}, 2560),
        ("recurrent_gemma", {"num_hidden_layers": 3, "max_position_embeddings": 64}, 3840),
        ("lfm2", {"num_hidden_layers": 2}, 8192),
        ("mamba2", {"num_hidden_layers": 2}, 8192),
        ("qwen3_5_moe_text", {"num_hidden_layers": 4}, 512),
    ],
)
def test_intermediate_size_is_the_width_that_is_built(family, changes, width):
    assert kit.read_spec({"model_type": family} | changes).intermediate_size == width
