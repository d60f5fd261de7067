"""Published configs, presets, foreign formats and registered families."""

import functools
import json

import pytest
import torch
from transformers import CONFIG_MAPPING, AutoConfig, AutoModelForCausalLM

import kit
from kit.config import registry
from kit.config.open_config import open_config
from kit.config.presets import PRESETS
from tests.config.samples import LLAMA, assert_same_config
from tests.foreign import CHATGLM
from tests.tiny import FAMILIES, FURTHER_FAMILIES, logits, tiny_config, tiny_model, token_ids

REFUSED = "chatglm-6b"
# Those that transformers cannot read: family, theta, linear factor, trained length, parameters.
FOREIGN = {
    "chatglm2-6b": ("chatglm2", 1e4, 1, 32768, 6_243_584_000),
    "chatglm2-6b-launch": ("chatglm2", 1e4, 1, 32768, 6_243_584_000),
    "chatglm2-6b-int4": ("chatglm2", 1e4, 1, 32768, 6_243_584_000),
    "chatglm2-6b-32k": ("chatglm2", 1e4, 16, 32768, 6_243_584_000),
    "chatglm3-6b": ("chatglm3", 1e4, 1, 8192, 6_243_584_000),
    "chatglm3-6b-32k": ("chatglm3", 5e5, 1, 16384, 6_243_584_000),
    "glm-4-9b": ("glm-4", 1e4, 1, 8192, 9_399_951_360),
    "glm-4-9b-chat-ft": ("glm-4", 5e6, 1, 131072, 9_399_951_360),
    "internlm2-7b-ft-dynamic": ("internlm2", 1e6, 2, 32768, 7_737_708_544),
    "qwen-7b": ("qwen", 1e4, 1, 8192, 7_721_324_544),
}
PUBLISHED_AS = {"mistral-7b": "mistral-7b-v0.1", "qwen2.5-7b": "qwen2.5-7b-instruct"}

read_once = functools.cache(kit.read_spec)


def parameters_on_meta(config):
    with torch.device("meta"):
        return AutoModelForCausalLM.from_config(config).num_parameters()


def test_the_published_configs_that_transformers_opens(published_configs):
    opened = 0
    for path in sorted(published_configs.rglob("*.json")):
        if path.stem in (*FOREIGN, REFUSED):
            continue
        try:
            theirs = AutoConfig.from_pretrained(path, trust_remote_code=False)
        except ValueError:
            with pytest.raises(kit.KitError, match="has no class for it"):
                open_config(path)
            continue
        assert_same_config(open_config(path).config, theirs)
        opened += 1
    assert opened >= 48


@pytest.mark.parametrize("name", FOREIGN)
def test_the_published_configs_in_foreign_formats(published_configs, name):
    spec = read_once(published_configs / f"{name}.json")
    rope = (spec.rope.theta, spec.rope.factor, spec.trained_length)
    assert (spec.family, *rope, spec.num_parameters) == FOREIGN[name]


def test_the_first_chatglm_is_refused(published_configs):
    with pytest.raises(kit.KitError, match=f"{REFUSED}.json.*ChatGLM 1"):
        kit.read_spec(published_configs / f"{REFUSED}.json")


@pytest.mark.parametrize("preset", [name for name in PRESETS if "neox" not in name])
def test_presets_agree_with_published_configs(published_configs, preset):
    published = read_once(published_configs / f"{PUBLISHED_AS.get(preset, preset)}.json")
    table = kit.compare_specs([preset, published], differing=True)
    allowed = {"pad_token_id"}
    if preset == "chatglm3-6b-32k":
        allowed |= {"trained_length", "max_length"}  # which were edited in that copy
    assert set(table.index) <= allowed, table


def test_the_two_presets_for_the_13b_neox(tmp_path):
    rms = kit.read_spec(tmp_path, family="gpt_neox_13b")
    layer = kit.read_spec(tmp_path, family="gpt_neox")
    assert layer == kit.read_spec("GPT-NeoX-13B-LayerNorm")
    assert (rms.norm, rms.parallel_residual, rms.rope.width) == ("rms", False, 128)
    assert (layer.norm, layer.parallel_residual, layer.rope.width) == ("layer", True, 128)
    assert (layer.activation, layer.norm_eps, layer.eos_token_id) == ("gelu_pytorch_tanh", 1e-5, 2)
    norm_biases = 81 * 5120  # which RMSNorm lacks
    assert rms.num_parameters + norm_biases == parameters_on_meta(layer.to_transformers())


@pytest.mark.parametrize("family", FAMILIES | FURTHER_FAMILIES)
def test_a_config_round_trips(family):
    spec = kit.read_spec(tiny_config(family))
    assert_same_config(spec.to_transformers(), tiny_config(family))
    assert kit.read_spec(spec.to_transformers()) == spec


@pytest.mark.parametrize("family", ["llama", "gpt_neox", "mistral", "mixtral", "qwen2"])
def test_defaults_are_transformers_own(family):
    raw = {"hidden_size": 1024, "num_attention_heads": 32, "num_hidden_layers": 2, "vocab_size": 9}
    assert_same_config(open_config(raw, family=family).config, CONFIG_MAPPING[family](**raw))


@pytest.mark.parametrize("family", ["qwen2", "qwen3", "qwen2_moe", "qwen3_moe"])
@pytest.mark.parametrize("switch", [True, False])
def test_which_layers_have_a_window(family, switch):
    changes = {
        "num_hidden_layers": 4,
        "use_sliding_window": switch,
        "sliding_window": 3,
        "max_window_layers": 2,
    }
    raw = tiny_config(family).to_dict() | changes
    raw.pop("layer_types", None)
    spec = kit.read_spec(raw)
    model = tiny_model(family, attention="eager", **changes)
    attentions = model(token_ids(1, 8), output_attentions=True).attentions
    seen = [int(weights[0, 0, 7].count_nonzero()) for weights in attentions]
    assert [spec.layer(layer).sliding_window or 8 for layer in range(4)] == seen


@pytest.mark.parametrize(
    ("name", "frequencies"), [("chatglm2", [0.0625, 0.000625]), ("chatglm3", [1, 0.0025])]
)
def test_the_two_meanings_of_rope_ratio(name, frequencies):
    raw = CHATGLM | {"rope_ratio": 16, "kv_channels": 8, "_name_or_path": "./out"}
    told = kit.read_spec(raw, family=name)
    named = kit.read_spec(raw | {"_name_or_path": f"THUDM/{name}-6b-32k"})
    for spec in (told, named):
        assert spec.rope.frequencies().tolist() == pytest.approx(frequencies)
        assert spec.rope.pairing == "adjacent"
    with pytest.raises(kit.KitError, match='family="chatglm2" or family="chatglm3"'):
        kit.read_spec(raw)


@pytest.mark.parametrize(
    ("changes", "neighbours", "family"),
    [
        ({"padded_vocab_size": 151552, "_name_or_path": "from-chatglm2"}, {}, "glm-4"),
        ({"_name_or_path": "THUDM/glm4-9b-chat"}, {}, "glm-4"),
        ({"eos_token_id": [5, 6]}, {}, "glm-4"),
        ({}, {"tokenization_chatglm.py": 'roles = ["<|user|>"]'}, "chatglm3"),
        ({}, {"tokenization_chatglm.py": "raise SystemExit"}, "chatglm2"),
        ({"padded_vocab_size": 65024, "rope_ratio": 16}, {}, "chatglm2"),
        ({"padded_vocab_size": 65024, "rope_ratio": 50}, {}, "chatglm3"),
        ({"rope_ratio": None, "seq_length": 8192}, {}, "chatglm3"),
    ],
)
def test_signs_of_the_generation(tmp_path, changes, neighbours, family):
    config = json.dumps(CHATGLM | {"_name_or_path": "out", "rope_ratio": 7} | changes)
    for name, content in (neighbours | {"config.json": config}).items():
        (tmp_path / name).write_text(content)
    assert open_config(tmp_path).family == family


def test_qwen_1_names_its_switches():
    switches = {"use_dynamic_ntk": True, "use_logn_attn": True}
    spec = kit.read_spec(LLAMA | switches | {"model_type": "qwen", "seq_length": 16})
    assert (spec.trained_length, spec.max_length, spec.intermediate_size) == (16, 64, 48)
    assert all(name in repr(spec) for name in switches)
    with pytest.raises(kit.KitError, match="use_logn_attn"):
        spec.to_transformers()


def test_deepseek_moe_16b():
    sizes = {
        "vocab_size": 102400,
        "hidden_size": 2048,
        "intermediate_size": 10944,
        "num_hidden_layers": 28,
        "num_attention_heads": 16,
        "num_experts_per_tok": 6,
        "moe_intermediate_size": 1408,
    }
    experts = {"n_routed_experts": 64, "n_shared_experts": 2, "first_k_dense_replace": 1}
    spec = kit.read_spec({"model_type": "deepseek"} | sizes | experts)
    as_qwen = {"num_experts": 64, "shared_expert_intermediate_size": 2816, "mlp_only_layers": [0]}
    twin = AutoConfig.for_model("qwen2_moe", qkv_bias=False, **sizes, **as_qwen)
    shared_gates = 27 * 2048  # which only Qwen has
    assert spec.num_parameters == parameters_on_meta(twin) - shared_gates


def test_sources_and_unused_keys():
    raw = CHATGLM | {"rope_ratio": 4, "motto": "x"}
    spec = kit.read_spec(raw, overrides={"num_layers": 1, "tie_embeddings": True})
    expected = {
        "num_layers": "override num_layers",
        "head_dim": "key kv_channels",
        "norm_eps": "default",
        "rope.factor": "derived: rope_ratio",
        "norm": "fixed for the family",
        "family": "derived: its name",
    }
    assert spec.table()["source"][list(expected)].to_dict() == expected
    assert (spec.num_layers, spec.tie_embeddings, spec.kv_group_size) == (1, True, 2)
    assert spec.unused == ("_name_or_path", "motto")


@pytest.fixture
def acme(monkeypatch):
    """The config of a registered family, which is Mistral's with one key renamed."""

    def translate(config):
        config["num_hidden_layers"] = config.pop("depth")
        return config

    monkeypatch.setattr(registry, "REGISTERED", {})
    names = {"architecture": "AcmeLM", "aliases": ["acme_1"]}
    for _ in range(2):  # as when a cell is run again
        kit.register_family("acme", translate, base="mistral", **names)
    raw = tiny_config("mistral").to_dict()
    return raw | {"model_type": "acme", "depth": 2, "num_hidden_layers": None}


def test_a_registered_family_is_found_and_loads(acme, tmp_path):
    spec = kit.read_spec(acme)
    nameless = acme | {"model_type": "other"}
    assert kit.read_spec(nameless | {"architectures": ["AcmeLM"]}) == spec
    assert kit.read_spec(nameless, family="Acme-1") == spec
    table = kit.compare_specs([spec, tiny_config("mistral")], differing=True)
    assert table.to_dict("index") == {"family": {"acme": "acme", "mistral": "mistral"}}

    model = tiny_model("mistral")
    model.save_pretrained(tmp_path)
    (tmp_path / "config.json").write_text(json.dumps(acme))
    assert torch.equal(logits(kit.load_model(tmp_path)), logits(model))


def test_a_registered_family_refuses_what_it_cannot_follow(acme):
    with pytest.raises(kit.KitError, match="use_alibi"):
        kit.read_spec(acme | {"use_alibi": True})
    with pytest.raises(kit.KitError, match=r"translate failed.*depth"):
        kit.read_spec({"model_type": "acme"})


@pytest.mark.usefixtures("acme")
@pytest.mark.parametrize(
    ("name", "options", "named"),
    [
        ("ChatGLM-2", {}, "chatglm2 family already"),
        ("mine", {"model_type": "llama"}, "llama family already"),
        ("mine", {"base": "lama"}, "family must be one of"),
    ],
)
def test_a_bad_registration_is_named(name, options, named):
    with pytest.raises(kit.KitError, match=named):
        kit.register_family(name, **options)


@pytest.mark.parametrize(
    ("source", "options", "named"),
    [
        (LLAMA | {"model_type": "mine", "scale_emb": 12}, {"family": "llama"}, "scale_emb"),
        (CHATGLM | {"quantization_bit": 3}, {}, "quantization_bit"),
        (CHATGLM | {"multi_query_group_num": 3}, {}, "multi_query_group_num"),
        ("mixtral-8x7b", {"overrides": {"num_experts_per_tok": 9}}, "num_experts_per_tok"),
    ],
)
def test_a_bad_request_is_named(source, options, named):
    with pytest.raises(kit.KitError, match=named):
        kit.read_spec(source, **options)


def test_a_bad_dtype_is_named():
    with pytest.raises(kit.KitError, match="dtype"):
        kit.read_spec(LLAMA).weight_bytes("int3")
