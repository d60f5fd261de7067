import copy
import json
import logging
import math

import pytest
import torch
from transformers import AutoModelForCausalLM

import kit
from tests.tiny import (
    DEVICE,
    TRAINED,
    assert_same_logits,
    logits,
    tiny_config,
    tiny_model,
    token_ids,
)

THETA = 500.0
LONG = token_ids(2, 50)
SHORT = token_ids(2, 10)
PAIRS = {"llama": 8, "gpt_neox": 4, "glm": 4, "phi3": 8}


def requests(pairs):
    """For each kind: the keywords of `scale_rope`, and the same in transformers' words."""
    trained = {"original_max_position_embeddings": TRAINED}
    ramp = [1 + 0.5 * pair for pair in range(pairs)]
    ones = [1.0] * pairs
    yarn = {"factor": 4.0, "beta_fast": 2.0, "beta_slow": 0.25, "attention_factor": 1.3}
    llama3 = {"factor": 4.0, "low_freq_factor": 0.5, "high_freq_factor": 2.0}
    longrope = {"factor": 4.0, "short_factor": ones, "long_factor": ramp}
    stretch = {"factor": 4.0, "short_factor": ramp, "long_factor": ramp, "attention_factor": 1.0}
    return {
        "default": ({"rope_theta": 9e4}, {"rope_theta": 9e4}),
        "linear": ({"length": 4 * TRAINED}, {"rope_type": "linear", "factor": 4.0}),
        "ntk": ({"factor": 4}, {"rope_theta": THETA * 4 ** (2 * pairs / (2 * pairs - 2))}),
        "dynamic": ({"factor": 4}, {"rope_type": "dynamic", "factor": 4.0}),
        "yarn": (yarn, {"rope_type": "yarn", **yarn, **trained}),
        "llama3": (llama3, {"rope_type": "llama3", **llama3, **trained}),
        "longrope": (longrope, {"rope_type": "longrope", **longrope, **trained}),
        "stretch": ({"stretch": ramp}, {"rope_type": "longrope", **stretch, **trained}),
    }


def built_with(family, **rope):
    parameters = tiny_config(family).rope_parameters | {"rope_theta": THETA} | rope
    length = 4 * TRAINED if "original_max_position_embeddings" in rope else TRAINED
    return tiny_model(family, rope_parameters=parameters, max_position_embeddings=length)


@pytest.mark.parametrize("family", ["llama", "gpt_neox", "glm"])
@pytest.mark.parametrize("kind", requests(0))
def test_it_equals_a_model_built_that_way_and_saves_so(family, kind, tmp_path):
    ours, theirs = requests(PAIRS[family])[kind]
    model = built_with(family)
    built = built_with(family, **theirs)
    before = logits(model, LONG)
    config = model.config.to_dict()
    kit.scale_rope(model, "linear", factor=2)
    patch = kit.scale_rope(model, kind, **ours)
    assert (logits(model, LONG) - before).abs().max() > 0.1

    copy.deepcopy(model).save_pretrained(tmp_path)
    reloaded = AutoModelForCausalLM.from_pretrained(tmp_path).to(DEVICE)
    for ids in (SHORT, LONG):
        assert_same_logits(logits(model, ids), logits(built, ids))
        assert_same_logits(logits(model, ids), logits(reloaded, ids))
    if family != "glm":
        assert kit.read_spec(tmp_path).trained_length == TRAINED
    patch.undo()
    assert torch.equal(logits(model, LONG), before)
    assert model.config.to_dict() == config


@pytest.mark.parametrize("kind", requests(0))
def test_phi3_saves_an_equivalent_or_refuses(kind, tmp_path):
    model = built_with("phi3")
    (ours, theirs) = requests(8)[kind]
    if kind == "dynamic":
        with pytest.raises(kit.KitError, match="cannot hold dynamic"):
            kit.scale_rope(model, kind, **ours)
        return
    kit.scale_rope(model, kind, **ours)
    model.save_pretrained(tmp_path)
    assert_same_logits(
        logits(AutoModelForCausalLM.from_pretrained(tmp_path).to(DEVICE), LONG), logits(model, LONG)
    )
    x = torch.zeros(1, device=DEVICE)
    positions = torch.arange(50, device=DEVICE)[None]
    expected = built_with("llama", **theirs).model.rotary_emb(x, positions)
    torch.testing.assert_close(model.model.rotary_emb(x, positions), expected)


@pytest.mark.parametrize(("family", "kind"), [("gpt_neox", "yarn"), ("glm", "dynamic")])
def test_with_the_kernels(backend, family, kind):
    (ours, theirs) = requests(0)[kind]
    model = built_with(family)
    kit.use_kernels(model, backend=backend)
    kit.scale_rope(model, kind, **ours)
    assert_same_logits(logits(model, LONG), logits(built_with(family, **theirs), LONG))


def test_a_checkpoints_own_scaling_is_replaced_with_a_warning():
    model = built_with("llama", **requests(8)["llama3"][1])
    before = logits(model, LONG)
    with pytest.warns(kit.KitWarning, match="own llama3"):
        patch = kit.scale_rope(model, "linear", length=3 * TRAINED)
    assert_same_logits(
        logits(model, LONG), logits(built_with("llama", rope_type="linear", factor=3.0), LONG)
    )
    patch.undo()
    assert torch.equal(logits(model, LONG), before)


def test_a_users_value_wins_over_a_derived_one():
    model = tiny_model()
    assert kit.scale_rope(model, "yarn", factor=4).rope.attention_factor == pytest.approx(
        1 + 0.1 * math.log(4)
    )
    kit.scale_rope(model, "yarn", factor=2, length=8 * TRAINED, attention_factor=1.0)
    assert model.config.rope_parameters["factor"] == 2
    assert model.model.rotary_emb.attention_scaling == 1


def test_dynamic_scaling_forgets_earlier_calls():
    model = tiny_model()
    kit.scale_rope(model, "dynamic", factor=4)
    first = logits(model, LONG[:, :30])
    logits(model, LONG)
    assert torch.equal(logits(model, LONG[:, :30]), first)
    assert model.config.max_position_embeddings == TRAINED


def test_dynamic_scaling_decodes_as_transformers_does():
    model = built_with("llama")
    built = built_with("llama", rope_type="dynamic", factor=4.0)
    kit.scale_rope(model, "dynamic", factor=4)
    options = {
        "max_new_tokens": 20,
        "do_sample": False,
        "output_logits": True,
        "return_dict_in_generate": True,
    }
    assert_same_logits(
        *(torch.stack(one.generate(SHORT, **options).logits) for one in (model, built))
    )


@pytest.mark.parametrize("cast", ["before", "after", "autocast"])
def test_angles_come_from_unrounded_frequencies(cast):
    model = tiny_model().to(torch.bfloat16 if cast == "before" else torch.float32)
    kit.scale_rope(model, "linear", factor=3)
    model.to(torch.bfloat16 if cast == "after" else model.dtype)
    positions = torch.tensor([[256, 257, 2049, 8191]], device=DEVICE)
    with torch.autocast(DEVICE, torch.bfloat16, enabled=cast == "autocast"):
        cos, _ = model.model.rotary_emb(torch.zeros(1, device=DEVICE), positions)
    exact = (positions[..., None].cpu() * 1e4 ** (-torch.arange(8).double() / 8) / 3).cos()
    error = (cos[..., :8].cpu() - exact).abs().max()
    assert error < 1e-3  # frequencies rounded to bf16 are off by over 1


def test_a_stretch_may_name_only_some_pairs():
    patch = kit.scale_rope(tiny_model(), "stretch", stretch={2: 3, -1: 4})
    assert patch.rope.table()["stretch"].tolist() == pytest.approx([1, 1, 3, 1, 1, 1, 1, 4])


@pytest.mark.parametrize(
    ("kind", "options", "named"),
    [
        ("linear", {"factor": 0.5}, "factor"),
        ("linear", {"factor": math.nan}, "factor"),
        ("linear", {"length": 8}, "length"),
        ("linear", {}, "needs factor"),
        ("yran", {"factor": 2}, "kind must be"),
        ("yarn", {"factor": 2, "beta": 3}, "no beta="),
        ("default", {"factor": 2}, "rope_theta"),
        ("longrope", {"factor": 2}, "long_factor"),
        ("stretch", {"stretch": [1, 2]}, "8 RoPE pairs"),
        ("stretch", {"stretch": {0: 0}}, "stretch"),
    ],
)
def test_a_bad_request_leaves_the_earlier_scaling(kind, options, named):
    model = tiny_model()
    patch = kit.scale_rope(model, "yarn", factor=2)
    before = logits(model)
    with pytest.raises(kit.KitError, match=named):
        kit.scale_rope(model, kind, **options)
    assert patch.active
    assert torch.equal(logits(model), before)


def test_a_model_with_no_rotary_embedding():
    with pytest.raises(kit.KitError, match="no rotary embedding"):
        kit.scale_rope(tiny_model("gpt2"), "linear", factor=2)


def test_a_factor_that_gives_no_whole_length_is_kept_and_draws_no_warning(monkeypatch):
    heard = []
    monkeypatch.setattr(
        logging.getLogger("transformers.modeling_rope_utils"), "callHandlers", heard.append
    )
    model = tiny_model()
    kit.scale_rope(model, "yarn", factor=1.37)
    assert logits(model).isfinite().all()
    assert model.config.rope_parameters["factor"] == 1.37
    assert heard == []


@pytest.mark.parametrize("kind", ["ntk", "yarn"])
def test_scaling_a_model_that_was_saved_with_a_larger_theta_warns(kind, tmp_path):
    model = tiny_model()
    kit.scale_rope(model, "ntk", length=64)
    kit.save(model, tmp_path)
    loaded = kit.load_model(tmp_path)
    with pytest.warns(kit.KitWarning, match="extended from 16 to 64 tokens"):
        kit.scale_rope(loaded, kind, length=64)
    assert (
        kit.scale_rope(loaded, "ntk", length=64, rope_theta=1e4).rope.theta
        == model.config.rope_parameters["rope_theta"]
    )


@pytest.mark.parametrize("kind", ["linear", "ntk", "yarn", "dynamic", "llama3"])
def test_a_config_with_a_null_head_size_is_scaled_like_one_that_states_it(kind):
    models = [tiny_model("mixtral", head_dim=size) for size in (None, 16)]
    patches = [kit.scale_rope(model, kind, factor=2) for model in models]
    assert torch.equal(*map(logits, models))
    patches[0].undo()
    assert models[0].config.head_dim is None


@pytest.mark.parametrize(
    ("family", "pairing"), [("deepseek_v3", "adjacent"), ("glm", "adjacent"), ("llama", "halves")]
)
def test_a_spec_and_a_live_model_agree_on_the_pairing(family, pairing):
    model = tiny_model(family)
    assert (
        kit.read_spec(model).rope.pairing
        == kit.scale_rope(model, "linear", factor=2).rope.pairing
        == pairing
    )


def test_a_model_with_a_fixed_table_of_angles_is_explained_like_its_spec():
    model = tiny_model("gptj", rotary_dim=8)
    assert kit.explain_rope(model, "yarn").table.equals(
        kit.explain_rope(kit.read_spec(model), "yarn").table
    )


@pytest.mark.parametrize("family", ["llama", "phi3", "phimoe"])
@pytest.mark.parametrize("attention_factor", [1.0, 1.25])
def test_a_saved_stretch_names_its_attention_factor_as_vllm_reads_it(
    tmp_path, family, attention_factor
):
    model = tiny_model(family, num_key_value_heads=2)
    kit.scale_rope(model, "stretch", stretch={7: 4}, attention_factor=attention_factor)
    cos, _ = model.model.rotary_emb(torch.zeros(1, device=model.device), token_ids(1, 1) * 0)
    assert cos.unique().tolist() == [attention_factor]
    kit.save(model, tmp_path)
    saved = json.loads((tmp_path / "config.json").read_text())["rope_parameters"]
    assert saved["short_mscale"] == saved["long_mscale"] == attention_factor
    loaded = kit.load_model(tmp_path, dtype="float32")
    assert_same_logits(logits(loaded, token_ids(1, 40)), logits(model, token_ids(1, 40)))
    with pytest.warns(kit.KitWarning, match="replaces"):
        kit.scale_rope(loaded, "linear", factor=2)
    assert loaded.config.rope_parameters.get("long_mscale", 1) == 1


def test_long_factors_that_the_class_would_ignore_are_refused():
    with pytest.raises(kit.KitError, match="never uses long_factor"):
        kit.scale_rope(
            tiny_model("phimoe", num_key_value_heads=2), "longrope", factor=2, long_factor=[2] * 8
        )
