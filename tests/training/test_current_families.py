"""Quantizing, training and saving, on a family for each feature of today's models."""

import copy
from functools import partial

import pytest
import torch

import kit
from kit.quantization.dequantize import dequantize
from tests.tiny import (
    CURRENT_FAMILIES,
    assert_same_logits,
    logits,
    padded_batch,
    tiny_model,
    tiny_multimodal,
    token_ids,
)
from tests.training.helpers import grown_tokenizer, loaded_logits, pretend_training, trainable

# The families that differ in their kinds of weights, or in how those are saved. The rest differ
# only in how they attend. "multimodal" is Gemma 3 with its vision tower.
KINDS_OF_WEIGHTS = ["multimodal", "gpt_oss", "deepseek_v3", "qwen3_next", "llama4_text", "phi"]


def build(family):
    model = tiny_multimodal() if family == "multimodal" else tiny_model(family)
    generator = torch.Generator().manual_seed(0)
    for name, weight in model.named_parameters():
        if "bias" in name:  # they start at zero, which would hide one that is dropped
            weight.data.copy_(torch.randn(weight.shape, generator=generator) * 0.1)
    return model


@pytest.mark.parametrize("family", [*CURRENT_FAMILIES, "multimodal"])
def test_the_chunked_loss_and_its_gradients_are_transformers(family):
    model = build(family).train()
    stock = copy.deepcopy(model)
    batch = padded_batch(side="right")
    batch["labels"] = batch["input_ids"].masked_fill(batch["attention_mask"] == 0, -100)
    kit.prepare_for_training(model)
    ours, theirs = model(**batch), stock(**batch)
    torch.testing.assert_close(ours.loss, theirs.loss)
    assert ours.logits is None
    ours.loss.backward()
    theirs.loss.backward()
    for weight, expected in zip(model.parameters(), stock.parameters(), strict=True):
        torch.testing.assert_close(weight.grad, expected.grad, rtol=1e-3, atol=1e-5)


@pytest.mark.parametrize("family", [*KINDS_OF_WEIGHTS, "gemma2"])
def test_a_packed_model_computes_its_rounded_weights_and_comes_back(tmp_path, family):
    model = build(family)
    stock = copy.deepcopy(model)
    floats = kit.quantize(model, "int8").table.query("held_as == 'float32'")
    assert set(floats["note"]) <= {"a router or other part", "outside the text decoder"}
    assert not floats.index.str.contains("experts|embed_tokens|lm_head").any()

    rounded = copy.deepcopy(model)
    dequantize(rounded)
    exact = stock.state_dict()
    for name, weight in rounded.state_dict().items():
        assert (weight - exact[name]).abs().max() <= weight.abs().max() / 100, name
    stock.load_state_dict(rounded.state_dict())
    expected = logits(model)
    assert_same_logits(expected, logits(stock))

    kit.save(model, tmp_path)
    attention = model.config._attn_implementation
    assert torch.equal(loaded_logits(tmp_path, attn_implementation=attention), expected)


def test_lora_passes_over_the_layers_whose_weights_mamba_reads_directly():
    tuned = pretend_training(kit.add_lora(tiny_model("mamba")))
    expected = logits(tuned)
    assert_same_logits(logits(kit.merge_adapter(tuned)), expected)


@pytest.mark.parametrize("family", KINDS_OF_WEIGHTS)
def test_adapters_train_and_come_back_with_their_scaling_and_tokens(tmp_path, family):
    base, adapter, merged = (tmp_path / name for name in ("base", "adapter", "merged"))
    kit.save(build(family), base)
    ids = token_ids(2, 12)
    for add in (partial(kit.add_prompt, length=2, deep=True), kit.add_lora):
        model = kit.load_model(base)
        kit.scale_rope(model, "linear", factor=2)
        kit.resize_vocab(model, grown_tokenizer())
        tuned = pretend_training(add(model))
        kit.prepare_for_training(tuned)
        tuned.train()(input_ids=ids, labels=ids).loss.backward()
        assert all(weight.grad.any(dim=0).all() for weight in trainable(tuned))
        kit.save(tuned.eval(), adapter)
        expected = logits(tuned)
        assert_same_logits(loaded_logits(base, adapter=adapter), expected)
    for layer in range(2):
        assert any(f"layers.{layer}." in name for name in tuned.targeted_module_names)
    kit.save(kit.merge_adapter(tuned), merged)
    assert_same_logits(loaded_logits(merged), expected)
