import copy
import json

import numpy as np
import pytest
import torch
from transformers import AutoConfig

import kit
from kit.config.open_config import open_config
from tests.config.samples import LLAMA, YARN, assert_same_config
from tests.tiny import CURRENT_FAMILIES, tiny_config

STRETCHES = {"short_factor": [1.1] * 8, "long_factor": [3.0] * 8}
LLAMA3 = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 1.0}
MISTRAL = {"model_type": "mistral", "num_key_value_heads": 2}
PHI3 = {"model_type": "phi3"}
TRAINED = {"original_max_position_embeddings": 16}
FULL_THEN_SLIDING = {"layer_types": ["full_attention", "sliding_attention"]}


@pytest.mark.parametrize(
    "changes",
    [
        PHI3 | TRAINED | {"rope_scaling": {"type": "yarn", **STRETCHES}},
        PHI3 | {"rope_scaling": {"type": "longrope", **STRETCHES}},
        {"model_type": "qwen3", "num_key_value_heads": 2, "use_qk_norm": True},
        {"model_type": "glm"},
        {"is_causal": False},
        MISTRAL | FULL_THEN_SLIDING,
        {"rope_scaling": LLAMA3},
    ],
    ids=str,
)
def test_a_config_is_what_transformers_makes_of_it_also_when_saved_again(tmp_path, changes):
    (tmp_path / "config.json").write_text(json.dumps(LLAMA | changes))
    for _ in range(2):
        theirs = AutoConfig.from_pretrained(tmp_path)
        assert_same_config(open_config(tmp_path).config, theirs)
        theirs.save_pretrained(tmp_path)


def with_quotes(value):
    if isinstance(value, dict):
        return {key: with_quotes(item) for key, item in value.items()}
    return str(value) if isinstance(value, int | float) else value


def with_points(value):
    if isinstance(value, dict):
        return {key: with_points(item) for key, item in value.items()}
    if isinstance(value, list):
        return [with_points(item) for item in value]
    return float(value) if type(value) is int else value


@pytest.mark.parametrize("family", CURRENT_FAMILIES)
def test_numbers_written_as_strings(family):
    config = tiny_config(family)
    quoted = with_quotes(config.to_dict()) | {"label2id": config.label2id}
    assert_same_config(open_config(quoted).config, config)


@pytest.mark.parametrize(
    "family", [*CURRENT_FAMILIES, "gemma3", "mpt", "qwen2_vl", "llava", "bamba"]
)
def test_whole_numbers_written_with_a_point(family):
    values = json.loads(AutoConfig.for_model(family).to_json_string(use_diff=False))
    clean = open_config(values).config.to_json_string()
    assert open_config(with_points(values)).config.to_json_string() == clean


def test_whole_numbers_in_keys_that_no_class_declares():
    quantizer = {"quant_method": "gptq", "bits": 4, "llm_int8_threshold": 6.0}
    changes = {"max_sequence_length": 64, "rope_scaling": YARN, "quantization_config": quantizer}
    values = LLAMA | TRAINED | changes
    clean = open_config(values).config.to_json_string()
    assert '"llm_int8_threshold": 6.0' in clean
    assert open_config(with_points(values)).config.to_json_string() == clean
    spec = kit.read_spec(LLAMA, overrides=with_points({"trained_length": 8, "rope_scaling": YARN}))
    assert repr((spec.trained_length, spec.rope.trained_length)) == "(8, 8)"


@pytest.mark.parametrize(
    ("changes", "key"),
    [
        ({"rope_scaling": YARN | {"attn_factor": 0.878}}, "rope_scaling.attn_factor"),
        ({"rope_interleaved": True}, "rope_interleaved"),
        ({"partial_rotary_factor": 0.5}, "partial_rotary_factor"),
        (PHI3 | {"attention_bias": True}, "attention_bias"),
        ({"dual_chunk_attention_config": TRAINED}, "dual_chunk_attention_config"),
    ],
)
def test_an_ignored_key_that_may_change_the_maths_is_refused(changes, key):
    with pytest.raises(kit.KitError, match=f"{key} = .*overrides={{'{key}': None}}"):
        kit.read_spec(LLAMA | changes)
    assert kit.read_spec(LLAMA | changes, overrides={key: None}).rope.width == 16
    built = kit.read_spec(AutoConfig.for_model(**copy.deepcopy(LLAMA | changes)))
    assert any(name.endswith(key.rpartition(".")[2]) for name in built.unused)


@pytest.mark.parametrize(
    ("family", "changes"),
    [
        ("gptj", {"rotary": True}),
        ("lfm2", {"block_use_swiglu": True}),
        ("stablelm", {"rotary_scaling_factor": 1.0}),
        ("llama", {"sliding_window": 2**20}),
        ("glm_moe_dsa", {"indexer_rope_interleave": True, "rope_interleave": True}),
        ("hunyuan_v1_dense", {"use_qk_norm": True}),
        ("mimo_v2_flash", {"swa_rope_theta": 10_000}),
        ("minimax_m2", {"qk_norm_type": "per_layer"}),
        ("nemotron_h", {"rope_theta": 10_000}),
    ],
)
def test_an_ignored_key_that_says_what_the_class_does_anyway(family, changes):
    assert open_config({"model_type": family} | changes).unused == tuple(changes)


@pytest.mark.parametrize(
    ("family", "key", "value"),
    [("mimo_v2_flash", "swa_rope_theta", 500), ("minimax_m2", "qk_norm_type", "per_head")],
)
def test_the_same_key_is_refused_where_it_asks_for_something_else(family, key, value):
    with pytest.raises(kit.KitError, match=f"{key} = "):
        open_config({"model_type": family, key: value})


def test_an_override_that_only_starts_like_a_rope_group_is_refused():
    with pytest.raises(kit.KitError, match="no setting 'rope_scaling_factor'"):
        open_config(tiny_config(rope_parameters=YARN), overrides={"rope_scaling_factor": 2})


def test_a_partial_rotation_that_only_the_scaling_would_follow_is_refused():
    with pytest.raises(kit.KitError, match="partial_rotary_factor"):
        open_config(LLAMA | {"partial_rotary_factor": 0.5, "rope_scaling": YARN})


def test_a_window_that_only_the_cache_would_follow_is_removed():
    with pytest.raises(kit.KitError, match="sliding_window = 8"):
        open_config(LLAMA | {"sliding_window": 8})
    ignored = open_config(tiny_config(sliding_window=8))
    switched_off = open_config(LLAMA | MISTRAL | {"sliding_window": 8, "use_sliding_window": False})
    for opened in (ignored, switched_off):
        assert getattr(opened.config, "sliding_window", None) is None
        assert "removed" in opened.repairs[0]


def test_windowed_layers_with_no_window():
    switched_off = tiny_config("qwen2").to_dict() | {"use_sliding_window": False}
    assert open_config(switched_off).config.layer_types == ["full_attention"] * 2
    with pytest.raises(kit.KitError, match="sliding_window is null"):
        open_config(tiny_config("gemma3_text"), overrides={"sliding_window": None})


def test_another_familys_name_for_a_type_that_transformers_knows_gets_a_warning():
    with pytest.warns(kit.KitWarning, match="class of its own for helium"):
        opened = open_config(LLAMA | {"model_type": "helium"}, family="llama")
    assert opened.config.model_type == "llama"


def test_keys_that_name_code_are_dropped():
    kernel = "someone/kernel"
    opened = open_config(LLAMA | {"attn_implementation": kernel, "auto_map": {"AutoConfig": "a.B"}})
    assert opened.config._attn_implementation is None
    assert not hasattr(opened.config, "auto_map")
    assert opened.unused == ("attn_implementation", "auto_map")

    code = {"_attn_implementation_internal": kernel, "experts_implementation": kernel}
    config = open_config({"model_type": "gemma3", "text_config": code} | code).config
    assert kernel not in repr((vars(config), vars(config.text_config)))


@pytest.mark.parametrize(
    ("family", "overrides", "expected"),
    [
        ("gpt2", {"num_layers": np.int64(1)}, {"n_layer": 1}),
        ("gpt2", {"norm_eps": 0.5}, {"layer_norm_epsilon": 0.5}),
        ("gemma2", {"num_layers": 1}, {"layer_types": ["sliding_attention"]}),
        ("gemma2", {"activation": "relu"}, {"hidden_activation": "relu"}),
        ("gemma2", {"dtype": torch.float16}, {"dtype": torch.float16}),
        ("mistral", {"sliding_window": None, "max_length": 99}, {"sliding_window": None}),
        ("qwen3_moe", {"sliding_window": 5, "experts": 8}, {"sliding_window": 5, "num_experts": 8}),
        ("qwen3", {"sliding_window": 5, "max_window_layers": 1}, FULL_THEN_SLIDING),
        ("qwen3", {"head_dim": None}, {"head_dim": 128}),
    ],
)
def test_overrides_by_a_specs_field_names(family, overrides, expected):
    config = open_config(tiny_config(family), overrides=overrides).config
    assert {key: getattr(config, key) for key in expected} == expected


@pytest.mark.parametrize(
    ("overrides", "expected"),
    [
        ({"rope.factor": 2}, ("yarn", 1e4, 2, 16)),
        ({"rope.theta": 500}, ("yarn", 500, 4, 16)),
        ({"trained_length": 32, "rope_scaling.factor": 2}, ("yarn", 1e4, 2, 32)),
        ({"rope_scaling": {"type": "linear", "factor": 3}}, ("linear", 1e4, 3, 16)),
        ({"rope_parameters": None}, ("default", 1e4, 1, 16)),
    ],
)
def test_overrides_of_the_rotary_embedding(overrides, expected):
    config = tiny_config(max_position_embeddings=64, rope_parameters=YARN)
    rope = kit.read_spec(config, overrides=overrides).rope
    assert (rope.kind, rope.theta, rope.factor, rope.trained_length) == expected
