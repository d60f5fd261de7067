import json
from dataclasses import replace

import pytest
import torch
from transformers import CONFIG_MAPPING, AutoConfig, AutoModelForCausalLM

import kit
from kit.config import registry
from kit.config.open_config import open_config
from kit.config.registry import PRESETS
from kit.display.figures import as_png
from tests.config.test_read_spec import LLAMA
from tests.foreign import CHATGLM
from tests.tiny import FAMILIES, FURTHER_FAMILIES, logits, tiny_config, tiny_model, token_ids

REFUSED = {"chatglm-6b": "ChatGLM 1"}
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


def parameters_on_meta(config):
    with torch.device("meta"):
        return AutoModelForCausalLM.from_config(config).num_parameters()


def assert_same_config(ours, theirs):
    ours, theirs = ours.to_dict(), theirs.to_dict()
    differing = {key for key in ours.keys() | theirs.keys() if ours.get(key) != theirs.get(key)}
    # A null head_dim becomes the quotient, and a checkpoint's code is never named.
    assert differing <= {"_name_or_path", "auto_map", *["head_dim"] * (not theirs.get("head_dim"))}


def test_the_published_configs_that_transformers_opens(published_configs):
    paths = [
        path
        for path in sorted(published_configs.rglob("*.json"))
        if path.stem not in FOREIGN | REFUSED
    ]
    opened = 0
    for path in paths:
        try:
            theirs = AutoConfig.from_pretrained(path, trust_remote_code=False)
        except ValueError:
            with pytest.raises(kit.KitError, match="has no class for it"):
                open_config(path)
            continue
        assert_same_config(open_config(path).config, theirs)
        opened += 1
    assert opened >= 48


@pytest.mark.parametrize("name", FOREIGN | REFUSED)
def test_the_published_configs_in_foreign_formats(published_configs, name):
    if name in REFUSED:
        with pytest.raises(kit.KitError, match=f"{name}.json.*{REFUSED[name]}"):
            kit.read_spec(published_configs / f"{name}.json")
        return
    spec = kit.read_spec(published_configs / f"{name}.json")
    assert (
        spec.family,
        spec.rope.theta,
        spec.rope.factor,
        spec.trained_length,
        spec.num_parameters,
    ) == FOREIGN[name]


def test_presets_agree_with_published_configs(published_configs):
    names = {"mistral-7b": "mistral-7b-v0.1", "qwen2.5-7b": "qwen2.5-7b-instruct"}
    for preset in PRESETS.keys() - {"gpt-neox-13b", "gpt-neox-13b-layernorm"}:
        table = kit.compare_specs(
            [preset, published_configs / f"{names.get(preset, preset)}.json"], differing=True
        )
        edited = (
            {"trained_length", "max_length"} if preset == "chatglm3-6b-32k" else set()
        )  # in that copy
        assert set(table.index) <= {"pad_token_id"} | edited, table


def test_the_two_presets_for_the_13b_neox(tmp_path):
    rms, layer = (kit.read_spec(tmp_path, family=family) for family in ("gpt_neox_13b", "gpt_neox"))
    assert layer == kit.read_spec("GPT-NeoX-13B-LayerNorm")
    assert [(one.norm, one.parallel_residual, one.rope.width) for one in (rms, layer)] == [
        ("rms", False, 128),
        ("layer", True, 128),
    ]
    assert (layer.activation, layer.norm_eps, layer.eos_token_id) == ("gelu_pytorch_tanh", 1e-5, 2)
    assert rms.num_parameters + 81 * 5120 == parameters_on_meta(
        layer.to_transformers()
    )  # RMSNorm has no bias


@pytest.mark.parametrize("family", FAMILIES | FURTHER_FAMILIES)
def test_a_config_round_trips(family):
    spec = kit.read_spec(tiny_config(family))
    assert_same_config(spec.to_transformers(), tiny_config(family))
    assert kit.read_spec(spec.to_transformers()) == spec


@pytest.mark.parametrize("family", ["llama", "gpt_neox", "mistral", "mixtral", "qwen2"])
def test_defaults_are_transformers_own(family):
    raw = {
        "hidden_size": 1024,
        "num_attention_heads": 32,
        "num_hidden_layers": 2,
        "intermediate_size": 8,
        "vocab_size": 9,
    }
    raw |= {"num_local_experts": 4, "num_experts_per_tok": 2} if family == "mixtral" else {}
    assert_same_config(
        kit.read_spec(raw, family=family).to_transformers(), CONFIG_MAPPING[family](**raw)
    )


@pytest.mark.parametrize("family", ["qwen2", "qwen3", "qwen2_moe", "qwen3_moe"])
@pytest.mark.parametrize("switch", [True, False])
def test_which_layers_have_a_window(family, switch):
    changes = {
        "num_hidden_layers": 4,
        "use_sliding_window": switch,
        "sliding_window": 3,
        "max_window_layers": 2,
    }
    raw = {
        key: value for key, value in tiny_config(family).to_dict().items() if key != "layer_types"
    } | changes
    spec, trace = kit.read_spec(raw), kit.trace(tiny_model(family, **changes), token_ids(1, 8))
    seen = [int(trace.weights(layer, 0, 7).count_nonzero()) for layer in range(4)]
    assert [spec.layer(layer).sliding_window or 8 for layer in range(4)] == seen


@pytest.mark.parametrize(
    ("name", "frequencies"), [("chatglm2", [0.0625, 0.000625]), ("chatglm3", [1, 0.0025])]
)
def test_the_two_meanings_of_rope_ratio(name, frequencies):
    raw = CHATGLM | {"rope_ratio": 16, "kv_channels": 8, "_name_or_path": "./out"}
    for spec in (
        kit.read_spec(raw, family=name),
        kit.read_spec(raw | {"_name_or_path": f"THUDM/{name}-6b-32k"}),
    ):
        assert (
            spec.rope.frequencies().tolist() == pytest.approx(frequencies)
            and spec.rope.pairing == "adjacent"
        )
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
    assert kit.read_spec(tmp_path).family == family


def test_qwen_1_names_its_switches():
    raw = LLAMA | {
        "model_type": "qwen",
        "seq_length": 16,
        "use_dynamic_ntk": True,
        "use_logn_attn": True,
    }
    spec = kit.read_spec(raw)
    assert (spec.trained_length, spec.max_length, spec.intermediate_size) == (16, 64, 48)
    assert "use_dynamic_ntk" in repr(spec) and "use_logn_attn" in repr(spec)
    with pytest.raises(kit.KitError, match="use_logn_attn"):
        spec.to_transformers()


def test_deepseek_moe_16b():
    sizes = {
        "hidden_size": 2048,
        "intermediate_size": 10944,
        "num_hidden_layers": 28,
        "num_attention_heads": 16,
    }
    experts = {
        "n_routed_experts": 64,
        "n_shared_experts": 2,
        "num_experts_per_tok": 6,
        "moe_intermediate_size": 1408,
    }
    spec = kit.read_spec(
        {"model_type": "deepseek", "vocab_size": 102400, "first_k_dense_replace": 1}
        | sizes
        | experts
    )
    twin = AutoConfig.for_model(
        "qwen2_moe", vocab_size=102400, num_experts=64, shared_expert_intermediate_size=2816, mlp_only_layers=[0],
        qkv_bias=False, **sizes,
    )  # fmt: skip
    assert (
        spec.num_parameters == parameters_on_meta(twin) - 27 * 2048
    )  # Qwen gates its shared expert


def test_sources_and_unused_keys():
    spec = kit.read_spec(
        CHATGLM | {"rope_ratio": 4, "motto": "x"},
        overrides={"num_layers": 1, "tie_embeddings": True},
    )
    sources = spec.table()["source"]
    assert sources[["num_layers", "head_dim", "norm_eps", "rope.factor", "norm", "family"]].tolist() == [
        "override num_layers", "key kv_channels", "default", "derived: rope_ratio", "fixed for the family",
        "derived: its name",
    ]  # fmt: skip
    assert (spec.num_layers, spec.tie_embeddings, spec.kv_group_size) == (1, True, 2)
    assert spec.unused == ("_name_or_path", "motto")


@pytest.mark.parametrize("family", ["llama", "qwen2"])
def test_memory_is_that_of_a_real_model_and_its_cache(family):
    model, spec = tiny_model(family), kit.read_spec(tiny_config(family))
    cache = model(token_ids(3, 10)).past_key_values
    held = sum(layer.keys.nbytes + layer.values.nbytes for layer in cache.layers)
    current = (
        3 * 2 * 2 * 16 * 4 * len(spec.windowed_layers)
    )  # between steps, a window holds one token less
    assert spec.cache_bytes(10, "float32", batch=3) == held + current
    assert spec.weight_bytes(torch.float32) == sum(
        parameter.nbytes for parameter in model.parameters()
    )


def test_will_it_fit():
    estimate = kit.estimate_memory({"$big$": "llama-2-70b", "small": "llama-2-7b"}, length=4096)
    assert estimate.table.round(1).to_numpy().tolist() == [
        [138.0, 1.3, 139.3, False],
        [13.5, 2.1, 15.6, True],
    ]
    assert kit.estimate_memory("llama-2-70b", dtype="int4", length=4096).table["fits"].all()
    panel = estimate.explore()
    panel.controls["batch"].value = 8
    assert bytes(panel.picture.value) == as_png(replace(estimate, batch=8).plot())


def test_the_longest_text_that_fits_and_lengths_past_a_models_limit():
    estimate = kit.estimate_memory(["llama-2-70b", "llama-2-7b", "mistral-7b"], length=5000)
    longest = int(
        (80e9 - kit.read_spec("llama-2-7b").weight_bytes("bfloat16")) // (2 * 32 * 4096 * 2)
    )
    assert estimate.lengths["longest"].tolist() == [0, longest, 2**31]
    assert [bool(bar.get_hatch()) for bar in estimate.plot().axes[0].containers[1]] == [
        True,
        True,
        False,
    ]
    (panel := estimate.explore()).controls["length"].value = 12_345
    assert bytes(panel.picture.value) == as_png(replace(estimate, length=12_345).plot())


@pytest.fixture
def acme(monkeypatch):
    def translate(config):
        config["num_hidden_layers"] = config.pop("depth")
        return config

    monkeypatch.setattr(registry, "REGISTERED", {})
    for _ in range(2):  # as when a cell is run again
        kit.register_family(
            "acme", translate, base="mistral", architecture="AcmeLM", aliases=["acme_1"]
        )
    raw = tiny_config("mistral").to_dict()
    return raw | {
        "depth": raw.pop("num_hidden_layers"),
        "num_hidden_layers": None,
        "model_type": "acme",
    }


def test_a_registered_family_is_found_and_loads(acme, tmp_path):
    nameless = acme | {"model_type": "other"}
    specs = (
        kit.read_spec(acme),
        kit.read_spec(nameless | {"architectures": ["AcmeLM"]}),
        kit.read_spec(nameless, family="Acme-1"),
    )
    assert set(specs) == {replace(kit.read_spec(tiny_config("mistral")), family="acme")}
    (model := tiny_model("mistral")).save_pretrained(tmp_path)
    (tmp_path / "config.json").write_text(json.dumps(acme))
    assert torch.equal(logits(kit.load_model(tmp_path)), logits(model))


@pytest.mark.parametrize(
    ("call", "named"),
    [
        (lambda _: kit.register_family("ChatGLM-2"), "chatglm2 family already"),
        (lambda _: kit.register_family("mine", model_type="llama"), "llama family already"),
        (lambda _: kit.register_family("mine", base="lama"), "family must be one of"),
        (lambda raw: kit.read_spec(raw | {"use_alibi": True}), "use_alibi"),
        (lambda _: kit.read_spec({"model_type": "acme"}), "translate failed.*depth"),
        (
            lambda _: kit.read_spec(
                LLAMA | {"model_type": "mine", "scale_emb": 12}, family="llama"
            ),
            "scale_emb",
        ),
        (lambda _: kit.read_spec(CHATGLM | {"quantization_bit": 3}), "quantization_bit"),
        (lambda _: kit.read_spec(CHATGLM | {"multi_query_group_num": 3}), "multi_query_group_num"),
        (
            lambda _: kit.read_spec("mixtral-8x7b", overrides={"num_experts_per_tok": 9}),
            "num_experts_per_tok",
        ),
        (lambda _: kit.read_spec("llama-2-7b").weight_bytes("int3"), "dtype"),
    ],
)
def test_bad_requests_are_named(acme, call, named):
    with pytest.raises(kit.KitError, match=named):
        call(acme)
