"""bitsandbytes' schemes, also on a CPU with AVX512-BF16, where it would repack NF4 weights.

Any CPU can pose as one.
"""

import pytest
import torch
from transformers import AutoModelForCausalLM, BitsAndBytesConfig

import kit
from tests.tiny import logits, tiny_model, token_ids

IDS = token_ids(2, 12)


def pose(monkeypatch, has_avx512bf16):
    monkeypatch.setattr("bitsandbytes.nn.modules.has_avx512bf16", lambda: has_avx512bf16)


def quantized_in_place(folder):
    model = kit.load_model(folder)
    kit.quantize(model, "nf4")
    return model


def saved_and_loaded(folder):
    quantized_in_place(folder).save_pretrained(folder / "nf4")
    return kit.load_model(folder / "nf4")


def loaded_by_transformers(folder):
    settings = BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4")
    return AutoModelForCausalLM.from_pretrained(folder, quantization_config=settings)


def train_and_merge(model):
    kit.prepare_for_training(model)
    logits(model)
    torch.manual_seed(0)
    tuned = kit.add_lora(model).train()
    tuned(input_ids=IDS, labels=IDS).loss.backward()
    gradients = [weight.grad for name, weight in tuned.named_parameters() if "lora_B" in name]
    return gradients, logits(kit.merge_adapter(tuned.eval()))


@pytest.mark.parametrize("build", [quantized_in_place, saved_and_loaded, loaded_by_transformers])
def test_training_and_merging_are_the_same_on_every_cpu(folder, monkeypatch, build):
    results = []
    for has_avx512bf16 in (False, True):
        pose(monkeypatch, has_avx512bf16)
        results.append(train_and_merge(build(folder)))
    torch.testing.assert_close(*results, rtol=0, atol=0)
    assert all(gradient.any() for gradient in results[1][0])


@pytest.mark.parametrize(
    ("family", "scheme"), [("llama", "nf4"), ("gpt_neox", "llm.int8"), ("mixtral", "nf4")]
)
def test_a_loaded_checkpoint_saves_again(tmp_path, family, scheme):
    model = tiny_model(family)
    kit.quantize(model, scheme)
    kit.save(model, tmp_path / "first")
    kit.load_model(tmp_path / "first").save_pretrained(tmp_path / "second")
    kit.save(AutoModelForCausalLM.from_pretrained(tmp_path / "second"), tmp_path / "third")
    assert torch.equal(logits(kit.load_model(tmp_path / "third")), logits(model))


def test_a_model_that_is_repacked_already_is_refused_for_training(tmp_path, monkeypatch):
    pose(monkeypatch, True)
    tiny_model(intermediate_size=128).save_pretrained(tmp_path)
    model = loaded_by_transformers(tmp_path)
    model.model.layers[0].mlp.up_proj.weight.quant_state.packing_format_for_cpu = True
    for start_training in (kit.prepare_for_training, kit.add_lora, kit.add_prompt):
        with pytest.raises(kit.KitError, match="repacked"):
            start_training(model)
