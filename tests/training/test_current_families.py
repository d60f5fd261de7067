"""Quantizing, training and saving, on a family for each feature of today's models."""

import copy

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
    tiny_tokenizer,
    token_ids,
)
from tests.training.helpers import pretend_training

every_family = pytest.mark.parametrize("family", [*CURRENT_FAMILIES, "multimodal"])


def build(family):
    model = tiny_multimodal() if family == "multimodal" else tiny_model(family)
    generator = torch.Generator().manual_seed(0)
    for name, weight in model.named_parameters():
        if "bias" in name:  # they start at zero, which would hide one that is dropped
            weight.data.copy_(torch.randn(weight.shape, generator=generator) * 0.1)
    return model


@every_family
def test_the_chunked_loss_and_its_gradients_are_transformers(family):
    model, stock, batch = build(family), build(family), padded_batch(side="right")
    batch["labels"] = batch["input_ids"].masked_fill(batch["attention_mask"] == 0, -100)
    kit.prepare_for_training(model)
    ours, theirs = (one.train()(**batch) for one in (model, stock))
    torch.testing.assert_close(ours.loss, theirs.loss)
    ours.loss.backward(), theirs.loss.backward()
    for weight, expected in zip(model.parameters(), stock.parameters(), strict=True):
        torch.testing.assert_close(weight.grad, expected.grad, rtol=1e-3, atol=1e-5)
    assert ours.logits is None


@every_family
def test_a_packed_model_computes_its_rounded_weights_and_comes_back(tmp_path, family):
    model, stock = build(family), build(family)
    floats = kit.quantize(model, "int8").table.query("held_as == 'float32'")
    assert set(floats["note"]) <= {"a router or other part", "outside the text decoder"}
    assert not floats.index.str.contains("experts|embed_tokens|lm_head").any()

    dequantize(rounded := copy.deepcopy(model))
    for name, weight in rounded.state_dict().items():
        assert (weight - stock.state_dict()[name]).abs().max() <= weight.abs().max() / 100, name
    stock.load_state_dict(rounded.state_dict())
    assert_same_logits(logits(model), logits(stock))
    kit.save(model, tmp_path)
    loaded = kit.load_model(tmp_path, attn_implementation=model.config._attn_implementation)
    assert torch.equal(logits(loaded), logits(model))


def test_lora_passes_over_the_layers_whose_weights_mamba_reads_directly():
    expected = logits(tuned := pretend_training(kit.add_lora(tiny_model("mamba"))))
    assert_same_logits(logits(kit.merge_adapter(tuned)), expected)


@every_family
def test_adapters_train_and_come_back_with_their_scaling_and_tokens(tmp_path, family):
    kit.save(build(family), base := tmp_path / "base", tokenizer=(tokenizer := tiny_tokenizer()))
    tokenizer.add_tokens(["<a>", "<b>", "<c>"])
    ids = token_ids(2, 12)
    for add in (lambda model: kit.add_prompt(model, length=2, deep=True), kit.add_lora):
        model = kit.load_model(base)
        kit.scale_rope(model, "linear", factor=2), kit.resize_vocab(model, tokenizer)
        kit.prepare_for_training(tuned := pretend_training(add(model)))
        tuned.train()(input_ids=ids, labels=ids).loss.backward()
        assert all(
            weight.grad.any(dim=0).all() for weight in tuned.parameters() if weight.requires_grad
        )
        kit.save(tuned.eval(), tmp_path / "adapter")
        assert_same_logits(
            logits(kit.load_model(base, adapter=tmp_path / "adapter")), expected := logits(tuned)
        )
    assert all(
        any(f"layers.{i}." in name for name in tuned.targeted_module_names) for i in range(2)
    )
    kit.save(kit.merge_adapter(tuned), tmp_path / "merged")
    assert_same_logits(logits(kit.load_model(tmp_path / "merged")), expected)
