import pytest
import torch
from peft import LoraConfig, get_peft_model
from torch._dynamo.utils import counters

import kit
from kit.generation import cache
from kit.generation.cpu_step import short_steps
from tests.tiny import DEVICE, FAMILIES, FURTHER_FAMILIES, assert_same_logits, tiny_model, tiny_tokenizer

PROMPTS = ["a", "a much longer prompt"]


def scores_of(generate):
    kept = []
    generate(logits_processor=[lambda _, scores: kept.append(scores) or scores], max_new_tokens=10)
    return torch.stack(kept)


def ours_and_theirs(model, prompts, **options):
    tokenizer = tiny_tokenizer(pad_token="<pad>", padding_side="left")
    batch = tokenizer(prompts, padding=True, return_tensors="pt").to(DEVICE)
    ours = scores_of(lambda **given: kit.generate(model, tokenizer, prompts, **given, **options))
    return ours, scores_of(lambda **given: model.generate(**batch, **given, pad_token_id=1))


@pytest.mark.skipif(DEVICE != "cpu", reason="a GPU picks its kernels by strides, which the caches differ in")
@pytest.mark.parametrize("scheme", [None, "int8", "int4"])
@pytest.mark.parametrize("family", [*FAMILIES, *FURTHER_FAMILIES])
def test_the_logits_are_transformers_bit_for_bit(monkeypatch, family, scheme):
    monkeypatch.setitem(cache.SLOTS_AT_ONCE, "cpu", 4)
    model = tiny_model(family, max_position_embeddings=256)
    if scheme:
        kit.quantize(model, scheme)
    assert len(short_steps(model)._attributes) == (2 if family in ("llama", "mistral", "qwen2") else 0)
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


@pytest.mark.parametrize(("family", "scheme"), [("mistral", None), ("gpt_neox", "int4")])
def test_a_compiled_step_is_right_and_serves_every_prompt(family, scheme):
    model = tiny_model(family, max_position_embeddings=2048, num_hidden_layers=1)
    if scheme:
        kit.quantize(model, scheme)
        kit.scale_rope(model, "yarn", factor=2)
        kit.use_kernels(model)
    graphs = []
    for prompts in (PROMPTS, ["other", "words"], ["x" * 125, "y" * 3], ["long " * 220, "z"]):
        ours, theirs = ours_and_theirs(model, prompts, compile=True)
        # A packed step rounds to bf16, where the last bit of a float can tip a value over.
        assert (ours - theirs).abs().max() <= (2**-7 if scheme else 1e-4) * theirs.abs().max()
        graphs.append(counters["stats"]["unique_graphs"])
    assert graphs[0] > 0 and len(set(graphs)) == 1


def test_what_cannot_be_compiled_is_named():
    pair = tiny_model(), tiny_tokenizer()
    with pytest.raises(kit.KitError, match="own cache"):
        kit.generate(*pair, "x", max_new_tokens=2, compile=True, use_cache=False)
    with kit.scale_rope(pair[0], "dynamic", factor=2), pytest.raises(kit.KitError, match="Dynamic RoPE"):
        kit.generate(*pair, "x", max_new_tokens=2, compile=True)
    assert len(kit.generate(*pair, "x", max_new_tokens=2).token_ids) == 2
