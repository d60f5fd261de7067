import json

import pytest
import torch

import kit
from tests.config.samples import LLAMA
from tests.tiny import PYTHIA, SMOLLM, logits, tiny_config, tiny_model

YARN = {"rope_type": "yarn", "rope_theta": 99.0, "factor": 4.0, "beta_fast": 2}
WHOLE_HEAD = {"rope_type": "default", "rope_theta": 99.0, "partial_rotary_factor": 1.0}


def spec_of(**changes):
    return kit.read_spec(LLAMA | changes)


def test_every_spelling_of_a_scaling_gives_one_spec():
    specs = {
        spec_of(rope_scaling={"type": "linear", "factor": 4}),
        spec_of(rope_scaling={"rope_type": "linear", "factor": "4"}),
        spec_of(rope_parameters={"type": "linear", "factor": "4"}),
        spec_of(rope_parameters={"rope_type": "linear", "factor": 4.0}),
    }
    assert [(spec.rope.kind, spec.rope.factor) for spec in specs] == [("linear", 4)]


def scaling(kind, **parameters):
    return {"rope_scaling": {"type": kind, **parameters}}


@pytest.mark.parametrize(
    ("changes", "named"),
    [
        (scaling("linear", rope_type="dynamic", factor=2), "rope_type.*type.*disagree"),
        ({"rope_theta": 1e6, "rope_parameters": {"rope_theta": 1e4}}, "rope_theta.*disagree"),
        (scaling("spiral", factor=2), "rope_scaling.type.*spiral"),
        *((scaling("yarn", factor=bad), "factor") for bad in (0, True, float("nan"), 0.5, [2])),
        (scaling("linear"), "Missing.*factor"),
        (scaling("longrope", short_factor=[1], long_factor=[1]), "1 numbers for 8"),
        ({"rope_scaling": {"factor": 2}}, "rope_type"),
        ({"rope_scaling": "linear"}, "rope_scaling must be an object"),
        ({"num_key_value_heads": 3}, "num_key_value_heads"),
        ({"num_attention_heads": 5}, "hidden size"),
        ({"num_hidden_layers": -1}, "num_hidden_layers"),
        ({"hidden_size": None}, "hidden_size is missing"),
        ({"vocab_size": "many"}, "vocab_size"),
        ({"head_dim": 7}, "head_dim"),
        ({"tie_word_embeddings": 2}, "tie_word_embeddings"),
        ({"model_type": "minicpm"}, "'minicpm' is not supported(?!.*family=)"),
        ({"model_type": "t5"}, "encoder-decoder"),
        ({"model_type": "vit"}, "no class that generates text"),
        ({"quantization_config": 4}, "quantization_config"),
    ],
)
def test_a_bad_value_names_its_file_and_field(tmp_path, changes, named):
    (tmp_path / "mine.json").write_text(json.dumps(LLAMA | changes))
    with pytest.raises(kit.KitError, match=f"mine.json: .*{named}"):
        kit.read_spec(tmp_path / "mine.json")


@pytest.mark.parametrize("theta", [{"rope_theta": 1e6}, {"rope_parameters": {"rope_theta": 1e6}}])
def test_theta_survives_scaling(theta):
    in_the_file = kit.read_spec(LLAMA | theta | scaling("linear", factor=2))
    overridden = kit.read_spec(LLAMA | theta, overrides=scaling("linear", factor=2))
    for spec in (in_the_file, overridden):
        assert (spec.rope.theta, spec.rope.kind) == (1e6, "linear")
        assert spec.to_transformers().rope_parameters["rope_theta"] == 1e6


@pytest.mark.parametrize(
    ("changes", "expected"), [({"head_dim": 32}, 32), ({"head_dim": None}, 16), ({}, 16)]
)
def test_head_size(changes, expected):
    spec = spec_of(**changes)
    assert spec.head_dim == spec.rope.width == spec.to_transformers().head_dim == expected


@pytest.mark.parametrize(
    "window", [{"sliding_window": None}, {"sliding_window": 32, "use_sliding_window": False}]
)
def test_a_window_that_is_off(window):
    spec = spec_of(**window)
    assert spec.sliding_window is None
    assert spec.layer(1) == (spec_of().rope, None)


def test_overrides_take_either_name_and_catch_a_slip():
    scaled = LLAMA | {"rope_parameters": {"rope_type": "linear", "factor": 2, "rope_theta": 500}}
    overrides = {"num_layers": 1, "rope_theta": 1e5, "rope_scaling": None}
    spec = kit.read_spec(scaled, overrides=overrides)
    assert (spec.num_layers, spec.rope.theta, spec.rope.kind) == (1, 1e5, "default")
    with pytest.raises(kit.KitError, match="Did you mean 'num_layers'"):
        kit.read_spec(LLAMA, overrides={"num_layer": 1})


def test_the_family_comes_from_the_argument_or_the_architecture():
    assert kit.read_spec(LLAMA | {"model_type": "mine"}, family="llama") == spec_of()
    assert spec_of(model_type=None, architectures=["GPTNeoXForCausalLM"]).rope.width == 4


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_config_as_windows_saves_it(tmp_path, encoding):
    content = json.dumps(LLAMA, indent=1)
    (tmp_path / "config.json").write_text(content, encoding=encoding, newline="\r\n")
    assert kit.read_spec(tmp_path) == spec_of()


@pytest.mark.parametrize(
    ("content", "message"),
    [("{oops", "as JSON"), ("[]", "JSON object"), (" " * 5_000_000, "limit")],
    ids=range(3),
)
def test_a_broken_file_is_named(tmp_path, content, message):
    (tmp_path / "config.json").write_text(content)
    with pytest.raises(kit.KitError, match=f"config.json.*{message}"):
        kit.read_spec(tmp_path)


@pytest.mark.parametrize("source", ["./nowhere", "/no/where", "", None, "not a/valid/id"])
def test_a_source_that_is_not_there(source):
    with pytest.raises(kit.KitError, match=r"no file or folder|Hub"):
        kit.read_spec(source)


@pytest.mark.parametrize(
    ("family", "changes"),
    [
        ("llama", {"hidden_act": "gelu", "rms_norm_eps": 0.1, "rope_parameters": YARN}),
        ("llama", {"attention_bias": True, "mlp_bias": True}),
        ("gpt_neox", {"use_parallel_residual": False, "layer_norm_eps": 0.1}),
        ("gpt_neox", {"rope_parameters": WHOLE_HEAD}),
    ],
)
def test_the_translated_config_builds_the_same_model(family, changes):
    model = tiny_model(family, **changes)
    spec = kit.read_spec(tiny_config(family, **changes))
    rebuilt = type(model)(spec.to_transformers()).to(model.device).eval()
    rebuilt.load_state_dict(model.state_dict())
    assert torch.equal(logits(rebuilt), logits(model))
    assert kit.read_spec(spec.to_transformers()) == spec


@pytest.mark.hub
def test_the_two_real_models():
    smol = kit.read_spec(SMOLLM, revision="main")
    assert (smol.num_heads, smol.num_kv_heads) == (9, 3)
    assert (smol.trained_length, smol.rope.theta) == (8192, 1e5)
    pythia = kit.read_spec(PYTHIA)
    assert (pythia.family, pythia.head_dim) == ("gpt_neox", 64)
    assert (pythia.trained_length, pythia.rope.width) == (2048, 16)


@pytest.mark.parametrize(
    ("architecture", "family"),
    [
        ("LlamaForCausalLM", "llama"),
        ("MistralForCausalLM", "mistral"),
        ("Gemma3ForCausalLM", "gemma3_text"),
    ],
)
def test_a_config_that_names_only_its_class_has_that_familys_defaults(architecture, family):
    sizes = {
        "hidden_size": 64,
        "num_hidden_layers": 2,
        "num_attention_heads": 4,
        "num_key_value_heads": 4,
    }
    by_class = kit.read_spec(sizes | {"architectures": [architecture]})
    assert by_class == kit.read_spec(sizes | {"model_type": family})
