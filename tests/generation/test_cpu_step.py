import pytest
import torch
from peft import LoraConfig, get_peft_model

import kit
from kit.generation import cache
from kit.generation.cpu_step import short_steps
from tests.generation.scores import PROMPTS, ours_and_theirs
from tests.tiny import DEVICE, FAMILIES, FURTHER_FAMILIES, assert_same_logits, tiny_model, token_ids


@pytest.mark.skipif(DEVICE != "cpu", reason="a GPU picks its kernels by strides, which the caches differ in")
@pytest.mark.parametrize("scheme", [None, "int8", "int4"])
@pytest.mark.parametrize("family", [*FAMILIES, *FURTHER_FAMILIES])
def test_the_logits_are_transformers_bit_for_bit(monkeypatch, family, scheme):
    monkeypatch.setitem(cache.SLOTS_AT_ONCE, "cpu", 4)
    model = tiny_model(family, max_position_embeddings=256)
    if scheme:
        kit.quantize(model, scheme)
    model(token_ids(1, 2), output_hidden_states=True)  # the hooks that this leaves must not turn the step off
    assert len(short_steps(model)) == (2 if family in ("llama", "mistral", "qwen2") else 0)
    for prompts in (PROMPTS, PROMPTS[1:]):
        assert torch.equal(*ours_and_theirs(model, prompts))
    assert kit.active_patches(model) == [] and not any("forward" in vars(module) for module in model.modules())


@pytest.mark.parametrize("where", ["", ".mlp", ".mlp.act_fn", ".mlp.up_proj", ".self_attn", ".input_layernorm"])
def test_a_users_hook_still_runs(where):
    model = tiny_model(max_position_embeddings=256)
    model.get_submodule(f"model.layers.1{where}").register_forward_hook(
        lambda _, __, out: (out[0] * 2, None) if isinstance(out, tuple) else out * 2
    )
    assert_same_logits(*ours_and_theirs(model, PROMPTS))


def test_an_adapter_still_counts():
    model = get_peft_model(tiny_model(max_position_embeddings=256), LoraConfig(init_lora_weights=False))
    assert_same_logits(*ours_and_theirs(model, PROMPTS))


def test_the_cache_is_not_copied_for_each_token():
    layer, keys = cache.PreallocatedLayer(), torch.randn(1, 2, 9, 4)
    addresses = {layer.update(keys[:, :, i, None], -keys[:, :, i, None])[0].data_ptr() for i in range(9)}
    assert len(addresses) == 1 and torch.equal(layer.keys, keys) and torch.equal(layer.values, -keys)
