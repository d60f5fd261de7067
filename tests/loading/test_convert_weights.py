import json
import pickle
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM

import kit
from kit.quantization.layers import Int4Linear
from tests.foreign import CHATGLM, NEOX, write_chatglm, write_neox_13b
from tests.loading.helpers import editing_weights
from tests.tiny import DEVICE, assert_same_logits, logits, padded_batch, token_ids

FIXTURES = [
    "v2-sharded",
    "v2-32k",
    "v3-32k",
    "v2-multi-head",
    "v2-int8",
    "v2-int4",
    "v2-prefix",
    "v2-prefix-projected",
]
# Random weights, with the logits of ChatGLM's own code.
SAMPLES = Path(__file__).parents[1] / "data" / "chatglm"
IDS = token_ids(1, 12)
QKV = "transformer.encoder.layers.1.self_attention.query_key_value.weight"
OUTPUT_BIAS = "transformer.encoder.layers.1.self_attention.dense.bias"


def load(folder, **options):
    return kit.load_model(folder, dtype="float32", **options)


def assert_computes(model, forward):
    assert_same_logits(logits(model, IDS)[0].cpu(), forward(IDS[0])[0])


@pytest.mark.parametrize("name", FIXTURES)
def test_the_original_codes_logits_and_tokens(name):
    model = load(SAMPLES / name)
    expected = load_file(SAMPLES / f"{name}.expected.safetensors", device=DEVICE)
    assert type(model).__name__ == "GlmForCausalLM"
    assert (logits(model, expected["input_ids"]) - expected["logits"]).abs().max() <= 1e-4
    prompt = expected["greedy"][:, :10]
    static = {"cache_implementation": "static", "disable_compile": True}
    for cache in ({}, {"use_cache": False}, static):
        assert torch.equal(model.generate(prompt, max_new_tokens=8, **cache), expected["greedy"])


@pytest.mark.parametrize(
    ("write", "changes", "stock"),
    [
        (write_chatglm, {}, True),
        (write_chatglm, {"multi_query_attention": False, "add_qkv_bias": False}, True),
        (write_chatglm, {"add_bias_linear": True, "add_qkv_bias": False}, False),
        (write_chatglm, {"post_layer_norm": False}, False),
        (write_chatglm, {"pre_seq_len": 3}, False),
        (write_neox_13b, {}, False),
        (write_neox_13b, {"tie_word_embeddings": True}, False),
    ],
    ids=lambda value: getattr(value, "__name__", str(value)),
)
def test_it_computes_the_checkpoint_and_saves_and_reloads(tmp_path, write, changes, stock):
    forward = write(tmp_path / "old", **changes)
    model = load(tmp_path / "old")
    assert_computes(model, forward)
    assert model.num_parameters() == kit.read_spec(tmp_path / "old").num_parameters
    assert torch.equal(logits(pickle.loads(pickle.dumps(model))), logits(model))

    kit.scale_rope(model, "yarn", factor=2)
    model.save_pretrained(tmp_path / "new", max_shard_size="50KB")
    assert torch.equal(logits(load(tmp_path / "new")), logits(model))
    if stock:
        in_stock = AutoModelForCausalLM.from_pretrained(tmp_path / "new").to(DEVICE)
        assert torch.equal(logits(in_stock), logits(model))
    else:
        with pytest.raises(ValueError, match="kit_g"):  # and not a model that lacks the changes
            AutoModelForCausalLM.from_pretrained(tmp_path / "new")
        with pytest.raises(kit.KitError, match="later version"):
            load(tmp_path / "new", overrides={"kit_format_version": 3})


def test_a_left_padded_batch_with_a_prefix(tmp_path, backend):
    forward = write_chatglm(tmp_path, pre_seq_len=3)
    model = load(tmp_path)
    inputs = padded_batch()
    kit.use_kernels(model, backend=backend)
    alone = inputs["input_ids"][1, 5:]
    expected, weights = forward(alone)
    assert_same_logits(logits(model, inputs)[1, 5:].cpu(), expected)
    both = model.generate(**inputs, max_new_tokens=4)
    one = model.generate(input_ids=alone[None], max_new_tokens=4)
    assert torch.equal(both[1, 5:], one[0])

    traced = kit.trace(model, inputs).weights(1, 2, batch=1)
    torch.testing.assert_close(traced[5:, 5:], weights[2, :, 3:].float())
    scores = kit.trace(model, alone, layers=1).head_scores()
    entropy = torch.special.entr(weights).sum(-1).mean(-1)
    assert scores["entropy"].tolist() == pytest.approx(entropy.tolist(), abs=1e-4)
    assert scores["sink"].tolist() == pytest.approx(weights[..., 3].mean(-1).tolist(), abs=1e-5)


def test_a_prefix_trains_survives_odd_masks_and_is_never_dropped(tmp_path):
    forward = write_chatglm(tmp_path, pre_seq_len=3)
    model = load(tmp_path)
    mask = torch.ones_like(IDS).index_fill(1, torch.tensor(4, device=DEVICE), 0)
    masked = logits(model, IDS, attention_mask=mask)[mask.bool()]
    assert_same_logits(masked.cpu(), forward(IDS[mask.bool()])[0])
    model(IDS, labels=IDS).loss.backward()
    assert model.model.layers[0].self_attn.prefix_keys.grad.any()
    model.set_attn_implementation("sdpa")
    with pytest.raises(kit.KitError, match="tuned prefix"):
        logits(model)


def test_a_separate_prefix_checkpoint(tmp_path):
    base = tmp_path / "base"
    prefix_file = tmp_path / "pytorch_model.bin"
    forward = write_chatglm(base, pre_seq_len=3)
    with editing_weights(base) as weights:
        name = "transformer.prefix_encoder.embedding.weight"
        torch.save({name: weights.pop(name)}, prefix_file)
    with pytest.raises(kit.KitError, match=r"lacks.*prefix_encoder"):
        load(base)
    (base / "config.json").write_text(json.dumps(CHATGLM))
    for prefix in (prefix_file, prefix_file.parent):
        assert_computes(load(base, prefix=prefix), forward)
    with pytest.raises(kit.KitError, match="not a tuned prefix"):
        load(base, prefix=base)


def test_four_bit_weights_unpack_high_nibble_first(tmp_path):
    write_chatglm(tmp_path, quantization_bit=4)
    with editing_weights(tmp_path) as weights:
        weights[QKV] = torch.tensor([0x1E, -105], dtype=torch.int8).repeat(128, 8)
        weights[QKV + "_scale"] = torch.full((128,), 0.5)
    values = load(tmp_path).model.layers[1].self_attn.v_proj.dequantize()
    assert values[0, :4].tolist() == [0.5, -1, -3.5, 3.5]
    with pytest.raises(kit.KitError, match="no quantization_bit"):
        load(tmp_path, overrides={"quantization_bit": 0})


@pytest.mark.parametrize("archive", [True, False])
def test_pickles_and_a_half_type(tmp_path, archive):
    write_chatglm(tmp_path)
    weights = load_file(tmp_path / "model.safetensors")
    torch.save(weights, tmp_path / "pytorch_model.bin", _use_new_zipfile_serialization=archive)
    (tmp_path / "model.safetensors").unlink()
    model = kit.load_model(tmp_path, dtype="bfloat16")
    queries = model.model.layers[1].self_attn.q_proj.weight
    assert torch.equal(queries.cpu(), weights[QKV][:64].bfloat16())
    assert model.model.rotary_emb.inv_freq.dtype == torch.float32


def test_a_pickle_with_code_is_refused(tmp_path):
    class Trap:
        def __reduce__(self):
            return (tmp_path / "ran").touch, ()

    (tmp_path / "config.json").write_text(json.dumps(CHATGLM))
    torch.save({QKV: Trap()}, tmp_path / "pytorch_model.bin")
    with pytest.raises(kit.KitError, match="never run"):
        load(tmp_path)
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize(
    ("edit", "named"),
    [
        (lambda weights: weights.pop(QKV), f"lacks.*{QKV}"),
        (lambda weights: weights.update({QKV: weights[QKV][:96]}), "96 rows"),
        (lambda weights: weights.update({QKV: weights[QKV][:, :8].clone()}), "do not fit"),
        (lambda weights: weights.update({OUTPUT_BIAS: torch.ones(32)}), "ignore"),
    ],
)
def test_weights_that_do_not_match_are_named(tmp_path, edit, named):
    write_chatglm(tmp_path)
    with editing_weights(tmp_path) as weights:
        edit(weights)
    with pytest.raises(kit.KitError, match=named):
        load(tmp_path)


@pytest.mark.parametrize(
    "flag",
    [
        {"rmsnorm": False},
        {"fp32_residual_connection": True},
        {"apply_residual_connection_post_layernorm": True},
    ],
)
def test_unusual_flags_are_refused_by_name(tmp_path, flag):
    write_chatglm(tmp_path, **flag)
    with pytest.raises(kit.KitError, match=next(iter(flag))):
        load(tmp_path)


@pytest.mark.parametrize("model_type", ["qwen", "internlm2", "deepseek"])
def test_a_family_with_no_class_says_so(tmp_path, model_type):
    (tmp_path / "config.json").write_text(json.dumps(NEOX | {"model_type": model_type}))
    with pytest.raises(kit.KitError, match="transformers has no class"):
        kit.load(tmp_path)


@pytest.mark.parametrize(
    ("write", "family"), [(write_chatglm, "chat_glm_2"), (write_neox_13b, "gpt-neox-13b")]
)
def test_a_preset_stands_in_for_a_missing_config(tmp_path, write, family):
    forward = write(tmp_path)
    spec = kit.read_spec(tmp_path)
    (tmp_path / "config.json").unlink()
    with pytest.raises(kit.KitError, match="chatglm2-6b"):
        load(tmp_path)
    sizes = "num_layers hidden_size num_heads head_dim intermediate_size vocab_size"
    overrides = {name: getattr(spec, name) for name in sizes.split()}
    model = load(tmp_path, family=family, overrides=overrides)
    assert_computes(model, forward)
    assert "preset stands in" in repr(kit.load_report(model))


def test_an_index_that_points_outside_is_refused(tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(CHATGLM))
    index = {"weight_map": {QKV: "../x.safetensors"}}
    (tmp_path / "model.safetensors.index.json").write_text(json.dumps(index))
    with pytest.raises(kit.KitError, match="outside its folder"):
        load(tmp_path)


def test_loading_int4_makes_no_second_copy_in_the_saved_layout(monkeypatch):
    copied = []
    monkeypatch.setattr(Int4Linear, "_save_to_state_dict", lambda layer, *_: copied.append(layer))
    model = load(SAMPLES / "v2-int4")
    packed = [module for module in model.modules() if isinstance(module, Int4Linear)]
    assert len(packed) == 6 * len(model.model.layers)
    assert copied == []
