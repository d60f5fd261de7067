"""A spec against the real model that its config builds."""

import dataclasses
import functools

import pytest
import torch
from torch.utils._pytree import tree_leaves

import kit
from tests.tiny import CURRENT_FAMILIES, tiny_config, tiny_model, tiny_multimodal, token_ids

MAMBA = {"state_size": 4}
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


@functools.cache
def spec_and_model(family):
    model = (
        tiny_multimodal()
        if family == "multimodal"
        else tiny_model(family, **MAMBA if family == "mamba" else {})
    )
    return kit.read_spec(model), model


@pytest.mark.parametrize("family", [*CURRENT_FAMILIES, "multimodal", "gpt2", "mamba"])
def test_the_parameters_and_the_cache_are_those_of_the_model(family):
    spec, model = spec_and_model(family)
    assert spec.weight_bytes("float32") == 4 * spec.num_parameters == 4 * model.num_parameters()
    with torch.no_grad():
        cache = next(
            one
            for one in model(token_ids(3, 11), use_cache=True).values()
            if hasattr(one, "layers")
        )
    tensors = [
        one for layer in cache.layers for one in tree_leaves(vars(layer)) if torch.is_tensor(one)
    ]
    # Between steps, a window or a chunk holds one token less than it does during a step.
    bounded = [layer for layer in cache.layers if getattr(layer, "is_sliding", False)]
    current = sum(layer.keys[:, :, 0].nbytes + layer.values[:, :, 0].nbytes for layer in bounded)
    held = sum(one.nbytes for one in tensors if one.is_floating_point())
    assert spec.cache_bytes(11, "float32", batch=3) == held + current
    assert spec.family in repr(spec) and spec.table().loc["num_layers", "value"] == 2


@pytest.mark.parametrize("scheme", ["int8", "int4"])
@pytest.mark.parametrize(
    "family", ["llama", "mixtral", "gpt_oss", "llama4_text", "qwen3_next", "multimodal"]
)
def test_the_weight_estimate_is_what_quantize_holds(family, scheme):
    sizes = {"hidden_size": 128, "intermediate_size": 192, "vocab_size": 512}
    model = (
        tiny_multimodal(**sizes) if family == "multimodal" else tiny_model(family, **sizes)
    ).bfloat16()
    assert kit.read_spec(model).weight_bytes(scheme) == pytest.approx(
        kit.quantize(model, scheme).bytes, rel=0.02
    )


@pytest.mark.parametrize("family", ROTATION)
def test_which_layers_rotate_and_how(family):
    spec, _ = spec_and_model(family)
    assert (
        tuple(index for index in range(2) if spec.layer(index).rope),
        spec.rope.pairing,
    ) == ROTATION[family]


def test_latent_attention_pairs_as_its_config_says():
    spec = kit.read_spec(tiny_config("deepseek_v3", rope_interleave=False))
    assert (spec.rope.pairing, spec.rope.width, spec.head_dim) == ("halves", 8, 24)
    assert (
        spec.experts.count,
        spec.experts.size,
        spec.experts.shared_size,
        spec.experts.layers,
    ) == (4, 32, 32, (1,))


def test_a_scaling_of_gemma_3_reaches_only_its_full_attention_layers():
    scaling = {"rope_scaling": {"rope_type": "linear", "factor": 8}}
    for source in (tiny_config("gemma3_text"), spec_and_model("multimodal")[1]):
        spec = kit.read_spec(source, overrides=scaling)
        assert {kind: (rope.theta, rope.factor) for kind, rope in spec.ropes.items()} == {
            "full_attention": (1e6, 8),
            "sliding_attention": (1e4, 1),
        }
        assert spec.rope == spec.layer(1).rope and spec.layer(0).sliding_window == 6


def test_a_model_with_no_rotary_embedding():
    spec, _ = spec_and_model("gpt2")
    assert (spec.rope, spec.layer(0).rope, spec.max_length, spec.block_prefix) == (
        None,
        None,
        16,
        "transformer.h",
    )
    with pytest.raises(kit.KitError, match="no rotary embedding"):
        kit.explain_rope(spec)


def test_a_rotary_embedding_that_no_spec_describes_is_left_out_with_a_warning():
    config = tiny_config(rope_parameters={"rope_type": "proportional", "rope_theta": 1e4})
    with pytest.warns(kit.KitWarning, match="proportional"):
        assert kit.read_spec(config).rope is None


@pytest.mark.parametrize(
    ("family", "expected"),
    [
        ("olmo2", {"qk_norm": True, "gated_mlp": True, "norm": "rms", "parallel_residual": False}),
        (
            "phi",
            {"qkv_bias": True, "output_bias": True, "gated_mlp": False, "parallel_residual": True},
        ),
        (
            "cohere2",
            {
                "norm": "layer",
                "parallel_residual": True,
                "tie_embeddings": True,
                "windowed_layers": (0,),
            },
        ),
        ("llama4_text", {"chunk_size": 5, "sliding_window": None, "qk_norm": True}),
        ("mamba", {"num_heads": 0, "kv_group_size": 0, "layer_types": ("linear_attention",) * 2}),
    ],
)
def test_the_parts(family, expected):
    spec, _ = spec_and_model(family)
    assert {name: getattr(spec, name) for name in expected} == expected


def test_a_spec_whose_fields_were_replaced_describes_the_new_model():
    spec = kit.read_spec(tiny_config())
    rope = dataclasses.replace(spec.rope, kind="linear", factor=2.0, theta=5e5)
    edited = dataclasses.replace(spec, num_layers=1, num_kv_heads=1, rope=rope)
    parameters = {"rope_type": "linear", "factor": 2.0, "rope_theta": 5e5}
    model = tiny_model(num_hidden_layers=1, num_key_value_heads=1, rope_parameters=parameters)
    assert edited.num_parameters == model.num_parameters() and edited.cache_bytes(
        4
    ) * 4 == spec.cache_bytes(4)
    assert edited.to_transformers().rope_parameters == model.config.rope_parameters
    with pytest.raises(kit.KitError, match="cannot store this qk_norm"):
        dataclasses.replace(spec, qk_norm=True).to_transformers()
