"""Adapters that other tools wrote."""

import peft
import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM

import kit
from tests.foreign import write_chatglm
from tests.tiny import DEVICE, VOCAB, assert_same_logits, logits, tiny_model, tiny_tokenizer
from tests.training.helpers import pretend_training

WEIGHTS = "adapter_model.safetensors"
pytestmark = pytest.mark.filterwarnings(
    "ignore:Setting `save_embedding_layers`", "ignore:Model has `tie_word"
)


def stock_lora(model, **options):
    config = peft.LoraConfig(task_type="CAUSAL_LM", **{"target_modules": ["q_proj"]} | options)
    return pretend_training(peft.get_peft_model(model, config))


def assert_opens_and_saves_again(base, adapter, expected, ids=None):
    loaded = kit.load_model(base, adapter=adapter)
    assert_same_logits(logits(loaded, ids), expected)
    kit.save(loaded, adapter)
    assert_same_logits(logits(kit.load_model(base, adapter=adapter), ids), expected)


@pytest.mark.parametrize(
    ("tied", "options"),
    [
        (False, {"modules_to_save": ["embed_tokens", "lm_head"]}),
        (True, {"modules_to_save": ["embed_tokens", "lm_head"]}),
        (False, {"target_modules": ["embed_tokens", "lm_head"]}),
        (False, {"trainable_token_indices": [262, 263]}),
        (True, {}),
    ],
    ids=str,
)
def test_added_tokens(tmp_path, tied, options):
    kit.save(
        tiny_model(tie_word_embeddings=tied), base := tmp_path / "base", tokenizer=tiny_tokenizer()
    )
    model, tokenizer = AutoModelForCausalLM.from_pretrained(base).to(DEVICE), tiny_tokenizer()
    tokenizer.add_tokens([f"<{number}>" for number in range(6)])
    model.resize_token_embeddings(len(tokenizer), mean_resizing=False)
    (theirs := stock_lora(model, **options)).save_pretrained(adapter := tmp_path / "adapter")
    tokenizer.save_pretrained(adapter)
    ids = torch.tensor([tokenizer("a<5>b<4>").input_ids], device=DEVICE)
    quantized, its_tokenizer = kit.load(base, adapter=adapter, quantize="int8")
    assert len(its_tokenizer) == logits(quantized, ids).shape[-1] == 264
    assert_opens_and_saves_again(base, adapter, logits(theirs, ids), ids)


@pytest.mark.parametrize("added", [0, 1])
def test_longloras_embedding_and_norms_are_applied(tmp_path, added):
    tiny_model().save_pretrained(base := tmp_path / "base")
    (model := tiny_model()).resize_token_embeddings(VOCAB + added, mean_resizing=False)
    model.lm_head.weight.data[VOCAB:] = model.lm_head.weight[:VOCAB].mean(
        dim=0
    )  # as LongLoRA adds its padding token
    theirs = stock_lora(model)
    trained = {
        name: w.requires_grad_()
        for name, w in theirs.named_parameters()
        if "embed" in name or "norm" in name
    }
    pretend_training(theirs).save_pretrained(
        adapter := tmp_path / "adapter", save_embedding_layers=False
    )
    torch.save(
        {name: weight.data for name, weight in trained.items()}, adapter / "trainable_params.bin"
    )
    assert_opens_and_saves_again(base, adapter, logits(theirs))

    theirs.save_pretrained(other := tmp_path / "other", save_embedding_layers=False)
    torch.save(
        {"base_model.model.model.nowhere.weight": torch.ones(1)}, other / "trainable_params.bin"
    )
    with pytest.raises(kit.KitError, match="nowhere"):
        kit.load_model(base, adapter=other)


def write_lora(folder, weights, modules, **options):
    """A random LoRA on `modules`. Returns `weights` with it added in."""
    tensors, merged = {}, dict(weights)
    for name in (
        name.removesuffix(".weight")
        for name in weights
        if name.endswith(tuple(f"{m}.weight" for m in modules))
    ):
        rows, columns = weights[f"{name}.weight"].shape
        a, b = torch.randn(4, columns) * 0.1, torch.randn(rows, 4) * 0.1
        tensors |= {
            f"base_model.model.{name}.lora_A.weight": a,
            f"base_model.model.{name}.lora_B.weight": b,
        }
        alpha = options.get("alpha_pattern", {}).get(name.rpartition(".")[2], 8)
        merged[f"{name}.weight"] = weights[f"{name}.weight"] + alpha / 4 * b @ a
    peft.LoraConfig(
        task_type="CAUSAL_LM", r=4, lora_alpha=8, target_modules=modules, **options
    ).save_pretrained(folder)
    save_file(tensors, folder / WEIGHTS)
    return merged


def assert_equals_the_merged_checkpoint(base, modules, **options):
    adapter, whole = base.with_name("adapter"), base.with_name("merged")
    merged = write_lora(adapter, load_file(base / "model.safetensors"), modules, **options)
    whole.mkdir(), save_file(merged, whole / "model.safetensors", metadata={"format": "pt"})
    (whole / "config.json").write_text((base / "config.json").read_text())
    expected = logits(kit.load_model(whole))
    assert (logits(kit.load_model(base)) - expected).abs().max() > 0.1
    assert_opens_and_saves_again(base, adapter, expected)


@pytest.mark.parametrize("multi_query", [True, False])
def test_chatglms_own_module_names(tmp_path, multi_query):
    write_chatglm(tmp_path / "base", multi_query_attention=multi_query)
    modules = ["query_key_value", "dense", "dense_h_to_4h", "dense_4h_to_h", "output_layer"]
    assert_equals_the_merged_checkpoint(
        tmp_path / "base", modules, alpha_pattern={"query_key_value": 16}
    )


@pytest.mark.parametrize(
    ("family", "modules"),
    [("gpt_neox", ["embed_out", "query_key_value"]), ("mixtral", ["q_proj", "w1", "w2", "w3"])],
)
def test_module_names_of_older_transformers(tmp_path, family, modules):
    tiny_model(family).save_pretrained(tmp_path / "base")  # which writes the older names
    assert_equals_the_merged_checkpoint(tmp_path / "base", modules)


@pytest.mark.parametrize(
    "config",
    [
        peft.LoraConfig(
            task_type="CAUSAL_LM", target_modules="all-linear", use_dora=True, bias="all"
        ),
        peft.IA3Config(task_type="CAUSAL_LM"),
        peft.PrefixTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=2),
    ],
    ids=lambda config: config.peft_type.value,
)
def test_other_methods(tmp_path, config):
    tiny_model(attention_bias=True).save_pretrained(base := tmp_path / "base")
    theirs = pretend_training(peft.get_peft_model(tiny_model(attention_bias=True), config))
    theirs.save_pretrained(adapter := tmp_path / "adapter")
    assert_opens_and_saves_again(base, adapter, logits(theirs))
