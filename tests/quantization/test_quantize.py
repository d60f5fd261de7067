import copy
import itertools
import json

import pytest
import torch
from peft import LoraConfig, get_peft_model
from safetensors.torch import load_file, save_file
from torch import nn
from transformers import AutoModelForCausalLM
from transformers.quantizers.auto import AUTO_QUANTIZATION_CONFIG_MAPPING

import kit
from kit.quantization import replace_layers
from kit.quantization.layers import Int4Linear, Int8Linear, PackedEmbedding, PackedLinear
from kit.quantization.quantize import SCHEMES, bytes_held
from kit.quantization.rounding import to_int4
from tests.tiny import assert_same_logits, logits, tiny_model, tiny_tokenizer, token_ids

MODELS = [
    ("int8", "llama", {}),
    ("int4", "llama", {"tie_word_embeddings": True}),
    ("int8", "gpt_neox", {"intermediate_size": 100}),
    ("int4", "gpt_neox", {"intermediate_size": 100}),
    ("int4", "glm", {}),
    ("int8", "mixtral", {}),
    ("int4", "qwen2_moe", {}),
]


def in_int4(family="llama", **options):
    model = tiny_model(family)
    kit.quantize(model, "int4", **options)
    return model


def with_the_rounded_weights(model, quantized):
    """The float `model`, with each matrix set to what `quantized` holds."""
    for name, module in quantized.named_modules():
        if not isinstance(module, PackedLinear):
            continue
        owner, _, last = name.rpartition(".")
        if last.isdigit():  # an expert
            weight = model.get_parameter(owner)[int(last)]
        else:
            weight = model.get_submodule(name.removesuffix(".table")).weight
        weight.data.copy_(module.dequantize())
    return model


@pytest.mark.parametrize(("scheme", "family", "changes"), MODELS, ids=str)
def test_it_computes_the_rounded_model_and_saves_and_reloads(
    tmp_path, scheme, family, changes, monkeypatch
):
    model = tiny_model(family, **changes)
    stock = copy.deepcopy(model)
    report = kit.quantize(model, scheme)
    assert (report.table.query("held_as == 'float32'")["note"] == "a router or other part").all()
    assert report.bytes < 0.33 * bytes_held(stock)
    assert_same_logits(logits(model), logits(with_the_rounded_weights(stock, model)))

    model.save_pretrained(tmp_path / "first", max_shard_size="40KB")
    kit.load_model(tmp_path / "first").save_pretrained(tmp_path / "second")
    again = kit.load_model(tmp_path / "second", quantize=scheme)
    assert bytes_held(again) == report.bytes
    for other in (again, copy.deepcopy(model)):
        for ids in (token_ids(2, 12), token_ids(1, 1)):
            assert torch.equal(logits(other, ids), logits(model, ids))
    with pytest.raises(ValueError, match="Unknown quantization type"):
        AutoModelForCausalLM.from_pretrained(tmp_path / "first")
    monkeypatch.delitem(AUTO_QUANTIZATION_CONFIG_MAPPING, "kit")  # as where the kit is not imported
    with pytest.raises(RuntimeError, match=r"mismatch|conversion"):
        AutoModelForCausalLM.from_pretrained(tmp_path / "first")


@pytest.mark.parametrize("scheme", ["nf4", "llm.int8"])
def test_bitsandbytes_gives_what_transformers_would(folder, tmp_path, scheme, monkeypatch):
    model = kit.load_model(folder, quantize=scheme, dtype="float32")
    settings = copy.deepcopy(model.config.quantization_config)
    with monkeypatch.context() as on_an_older_cpu:
        on_an_older_cpu.setattr("bitsandbytes.nn.modules.has_avx512bf16", lambda: False)
        theirs = AutoModelForCausalLM.from_pretrained(
            folder, quantization_config=settings, device_map=model.device
        )
    assert torch.equal(logits(model), logits(theirs))
    assert not torch.equal(logits(model), logits(kit.load_model(folder)))
    model.save_pretrained(tmp_path / "saved")
    assert torch.equal(logits(kit.load_model(tmp_path / "saved", dtype="float32")), logits(model))


@pytest.mark.parametrize(
    ("scheme", "backend"),
    [("int8", "triton"), *((scheme, "torch") for scheme in SCHEMES)],
    indirect=["backend"],
)
def test_it_composes_with_the_patches_and_lora(scheme, backend):
    model = tiny_model(tie_word_embeddings=True)
    ids = token_ids(1, 12)
    with kit.scale_rope(model, "yarn", factor=2):
        with kit.use_kernels(model, backend=backend):
            kit.quantize(model, scheme)
            patched = logits(model, ids)
        # LLM.int8 rounds its inputs too, so that a difference of 1e-7 can grow to a whole level.
        assert (patched - logits(model, ids)).abs().max() < (0.2 if scheme == "llm.int8" else 1e-4)
        assert kit.trace(model, ids).weights(1, 0).sum() == pytest.approx(12)
    assert kit.quantize(model, scheme).scheme == scheme
    assert not torch.equal(logits(model, ids), patched)
    tuned = get_peft_model(model, LoraConfig(target_modules=["q_proj", "down_proj"]))
    tuned(ids, labels=ids).loss.backward()
    assert all(weight.grad.any() for name, weight in tuned.named_parameters() if "lora_B" in name)


def test_a_tied_embedding_shares_the_heads_bytes():
    model = tiny_model(tie_word_embeddings=True)
    assert "shared with the head" in repr(kit.quantize(model, "int4"))
    model.tie_weights()
    assert model.model.embed_tokens.weight is model.lm_head.weight
    assert model.lm_head.weight.dtype == torch.int8
    assert logits(model.to(torch.bfloat16)).dtype == torch.bfloat16


def test_skipped_modules_stay_and_are_listed(tmp_path):
    model = tiny_model(tie_word_embeddings=True, num_hidden_layers=11)
    table = kit.quantize(model, "int4", skip=["layers.1", "down_*", "lm_head"]).table
    layers = model.model.layers
    assert type(layers[1].self_attn.q_proj) is nn.Linear
    assert type(layers[0].mlp.down_proj) is nn.Linear
    assert isinstance(layers[10].self_attn.q_proj, Int4Linear)
    assert table.loc["model.embed_tokens"].tolist() == ["float32", "tied to a module that stays"]
    model.save_pretrained(tmp_path)
    assert torch.equal(logits(kit.load_model(tmp_path)), logits(model))


def test_experts_that_bitsandbytes_cannot_take_are_reported():
    assert 'experts, which "int8"' in repr(kit.quantize(tiny_model("mixtral"), "nf4"))


@pytest.mark.parametrize("family", ["llama", "gpt_neox", "mixtral"])
def test_calibration_brings_the_logits_closer(family):
    ids = token_ids(8, 16)
    expected = logits(tiny_model(family), ids)
    plain = logits(in_int4(family), ids)
    calibrated = logits(in_int4(family, calibration=token_ids(200, 16, seed=1)), ids)
    assert (calibrated - expected).abs().median() < 0.9 * (plain - expected).abs().median()


def test_calibration_takes_text():
    calibrated = in_int4(calibration=kit.sample_text()[:300], tokenizer=tiny_tokenizer())
    assert not torch.equal(logits(calibrated), logits(in_int4()))


def test_calibration_takes_documents_and_makes_float64_only_on_the_cpu(monkeypatch):
    moved = []
    to_cpu = torch.Tensor.cpu

    def cpu(tensor):
        moved.append(to_cpu(tensor))
        return moved[-1]

    def double(tensor):
        assert tensor is moved[-1]
        return tensor.to(torch.float64)

    monkeypatch.setattr(torch.Tensor, "cpu", cpu)
    monkeypatch.setattr(torch.Tensor, "double", double)
    ids = token_ids(1, 48)[0]
    whole = in_int4(calibration=ids)
    in_pieces = in_int4(calibration=[ids[:7], ids[7:]])
    assert moved
    assert torch.equal(logits(whole), logits(in_pieces))


def test_repeating_changes_nothing_and_another_scheme_is_refused(folder, tmp_path):
    model = kit.load_model(folder, quantize="int8")
    assert isinstance(model.lm_head, Int8Linear)
    assert isinstance(model.model.embed_tokens, PackedEmbedding)
    before = logits(model)
    kit.quantize(model, "int8")
    model.save_pretrained(tmp_path / "int8")
    for request in (
        lambda: kit.quantize(model, "nf4"),
        lambda: kit.load_model(tmp_path / "int8", quantize="int4"),
    ):
        with pytest.raises(kit.KitError, match="already quantized to int8"):
            request()
    assert torch.equal(logits(model), before)


def test_an_interrupt_leaves_the_floats(monkeypatch):
    model = tiny_model("mixtral")
    before = logits(model)
    calls = itertools.count(1)

    def interrupted(*args):
        if next(calls) == 15:
            raise KeyboardInterrupt
        return to_int4(*args)

    monkeypatch.setattr(replace_layers, "to_int4", interrupted)
    with pytest.raises(KeyboardInterrupt):
        kit.quantize(model, "int4", calibration=token_ids(4, 16))
    assert torch.equal(logits(model), before)
    assert not hasattr(model.config, "quantization_config")


@pytest.mark.parametrize(
    ("scheme", "options", "message"),
    [
        ("int3", {}, "scheme must be one of"),
        ("int8", {"calibration": "text"}, 'option of "int4"'),
        ("int4", {"group_size": 48}, "group_size"),
        ("int4", {"calibration": "text"}, "tokenizer="),
        ("int4", {"calibration": [[1, 999]]}, "outside"),
        ("int4", {"calibration": "", "tokenizer": tiny_tokenizer()}, "calibration .* is empty"),
        ("int8", {"skip": "dwon_proj"}, "matches no module"),
        ("int8", {"skip": "layers"}, "No linear layer"),
        ("nf4", {"compute_dtype": "int8"}, "compute_dtype"),
    ],
)
def test_bad_requests_are_named(scheme, options, message):
    with pytest.raises(kit.KitError, match=message):
        kit.quantize(tiny_model(), scheme, **options)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"quant_method": "gptq", "bits": 4}, "requires.*pip install"),
        ({"quant_method": "awq", "bits": 4}, "requires.*pip install"),
        ({"quant_method": "novel"}, "cannot read"),
        ({"quant_method": "kit", "version": 2, "scheme": "int8"}, "later version"),
    ],
)
def test_a_checkpoint_names_what_it_needs(folder, settings, message):
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | {"quantization_config": settings}))
    with pytest.raises(kit.KitError, match=message):
        kit.load_model(folder)


@pytest.mark.parametrize("part", ["weight", "scales", "groups"])
def test_a_missing_packed_tensor_is_named(tmp_path, part):
    in_int4().save_pretrained(tmp_path)
    mapped = load_file(tmp_path / "model.safetensors")
    weights = {name: tensor.clone() for name, tensor in mapped.items()}
    del weights[f"model.layers.1.mlp.up_proj.{part}"]
    save_file(weights, tmp_path / "model.safetensors")
    with pytest.raises(kit.KitError, match=r"layers\.1\.mlp\.up_proj"):
        kit.load_model(tmp_path)


@pytest.mark.parametrize(
    "other", [{"group_size": 64}, {"skip": "layers.1"}, {"calibration": [5, 6, 8]}]
)
def test_quantizing_again_with_other_options_is_refused(other):
    model = tiny_model()
    options = {"skip": "layers.0", "calibration": [5, 6, 7]}
    for again in ({}, {"group_size": 32}):
        kit.quantize(model, "int4", **options | again)
    with pytest.raises(kit.KitError, match=f"not with this {next(iter(other))}"):
        kit.quantize(model, "int4", **options | other)
