"""Features that released checkpoints switch on, and that a family's default config leaves off."""

import copy

import pytest
import torch

import kit
from kit.model.layers import attention_layers
from tests.tiny import (
    GQA,
    VOCAB,
    assert_same_logits,
    logits,
    padded_batch,
    tiny_model,
    tiny_tokenizer,
    token_ids,
)
from tools import census

GEMMA = GQA | {
    "num_hidden_layers": 4,
    "layer_types": ["sliding_attention", "full_attention"] * 2,
    "sliding_window": 6,
    "vocab_size_per_layer_input": VOCAB,
    "hidden_size_per_layer_input": 8,
}
SHARED = GEMMA | {"num_kv_shared_layers": 2, "global_head_dim": 16}
FEATURES = {
    "shared KV": ("gemma4_text", SHARED),
    "shared KV and wide layers": (
        "gemma4_text",
        SHARED | {"global_head_dim": 32, "use_double_wide_mlp": True},
    ),
    "keys as values": (
        "gemma4_text",
        GEMMA | {"attention_k_eq_v": True, "num_global_key_value_heads": 1},
    ),
    "experts beside the MLP": (
        "gemma4_text",
        GEMMA
        | {
            "enable_moe_block": True,
            "num_experts": 4,
            "top_k_experts": 2,
            "moe_intermediate_size": 16,
        },
    ),
    "shared KV in Gemma 3n": (
        "gemma3n_text",
        GEMMA | {"num_kv_shared_layers": 2, "activation_sparsity_pattern": None},
    ),
    "a scale for each layer": (
        "gpt2",
        {"scale_attn_by_inverse_layer_idx": True, "reorder_and_upcast_attn": True},
    ),
    "norms in Phi": ("phi", {"qk_layernorm": True}),
    "norms in StableLM": ("stablelm", {"qk_layernorm": True, "num_key_value_heads": 2}),
    "norms in Cohere": ("cohere", {"use_qk_norm": True}),
    "clipping": ("olmo", {"clip_qkv": 0.5}),
    "a projected embedding": (
        "opt",
        {"word_embed_proj_dim": 32, "do_layer_norm_before": False, "ffn_dim": 96},
    ),
    "halves in DeepSeek": ("deepseek_v3", {"rope_interleave": False, "q_lora_rank": None}),
    "temperature tuning": ("llama4_text", {"floor_scale": 4, "attn_scale": 0.5}),
}
# The census generates from, and traces, a batch that is padded on the left.
REFUSED = {
    "gemma4_text": ["scale_rope"],
    "gpt2": ["scale_rope"],
    "opt": ["scale_rope"],
    "llama4_text": ["generate", "trace"],
}
PATCHES = {
    "rerope": lambda model: kit.remap_positions(model, "rerope", window=4),
    "sinks": lambda model: kit.remap_positions(model, "sinks", window=4),
    "edit": lambda model: kit.edit_attention(
        model, score_mod=lambda score, b, h, i, j: score - 0.3 * (i - j)
    ),
    "ablation": lambda model: kit.ablate_heads(model, [(3, 1), (2, 0)]),
    "kernels": lambda model: kit.use_kernels(model, backend="torch"),
    "scaling": lambda model: kit.scale_rope(model, "linear", factor=2, layers="sliding_attention"),
}


def shared_kv(**changes):
    return tiny_model("gemma4_text", **SHARED | {"max_position_embeddings": 1024} | changes)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("feature", FEATURES)
@torch.no_grad()
def test_each_tool_agrees_with_eager_attention_or_refuses(feature):
    family, changes = FEATURES[feature]
    reference = tiny_model(
        family, attention="eager", vocab_size=census.VOCAB, max_position_embeddings=64, **changes
    )
    outcomes = {
        check.__name__: census.outcome_of(check, reference.cpu()) for check in census.CHECKS
    }
    verdicts = {tool: verdict for tool, (verdict, _) in outcomes.items() if verdict != "right"}
    assert verdicts == dict.fromkeys(REFUSED.get(family, ()), "refused")


@pytest.mark.parametrize("patch", PATCHES)
def test_a_patch_on_shared_keys_is_the_same_in_a_whole_pass_on_the_last_tokens_and_with_a_cache(
    patch, monkeypatch
):
    monkeypatch.setattr("kit.generation.cache.DROPPED_AT_ONCE", 2)
    model = shared_kv()
    ids = token_ids(1, 20)
    scores = []
    plain = logits(model, ids)
    PATCHES[patch](model)
    whole = logits(model, ids)
    assert torch.allclose(whole, plain, atol=1e-4) == (patch == "kernels")
    assert_same_logits(logits(model, ids, logits_to_keep=3), whole[:, -3:])
    keep = [lambda _, step: scores.append(step) or step]
    out = kit.generate(
        model, tiny_tokenizer(), "a long prompt", max_new_tokens=12, logits_processor=keep
    )
    again = logits(model, torch.tensor([out.prompt_ids + out.token_ids], device=model.device))
    assert_same_logits(torch.cat(scores), again[0, -13:-1])


def test_an_edit_of_a_sharing_layer_is_that_of_its_eager_mask():
    model = shared_kv()
    reference = shared_kv(attention="eager")
    kit.edit_attention(model, mask_mod=lambda b, h, i, j: i - j < 3, layers=3)
    far = torch.full((12, 12), -torch.inf, device=model.device).tril(-3)

    def hide(_, args, given):
        return args, given | {"attention_mask": given["attention_mask"] + far}

    reference.model.layers[3].self_attn.register_forward_pre_hook(hide, with_kwargs=True)
    assert_same_logits(logits(model), logits(reference))


def test_a_probe_keeps_a_config_whose_values_differ_by_layer():
    model = shared_kv(global_head_dim=32)
    config = model.config
    kit.compare_quantization(model, tiny_tokenizer(), token_ids(1, 16), "int8", new_tokens=2)
    kit.workbench.trial(model, token_ids(1, 8), backend="torch")
    assert model.config is config
    assert kit.supports(model).loc["use_kernels", "works"]


def test_under_temperature_tuning_a_trace_has_the_weights_of_the_text_alone_or_is_refused():
    model = tiny_model("llama4_text", attention="eager", floor_scale=4, attn_scale=0.5)
    batch = padded_batch(12, (0, 5), side="right")
    alone = model(batch["input_ids"][1:, :7], output_attentions=True).attentions[1][0, 2]
    torch.testing.assert_close(kit.trace(model, batch).weights(1, 2, batch=1)[:7, :7], alone.cpu())
    with pytest.raises(kit.KitError, match="one at a time"):
        kit.trace(model, padded_batch(12, (0, 5), side="left"))


def test_a_rotary_module_that_alibi_leaves_unused_is_not_scaled():
    kit.scale_rope(tiny_model("falcon"), "linear", factor=2)
    with pytest.raises(kit.KitError, match="no rotary embedding in any layer"):
        kit.scale_rope(tiny_model("falcon", alibi=True), "linear", factor=2)


def test_a_sharing_layer_has_the_window_of_its_type():
    windows = [layer.window for layer in attention_layers(shared_kv())]
    assert windows == [6, None, 6, None]


def test_a_long_prompt_on_shared_keys_gives_the_eager_token():
    out = kit.generate(shared_kv(), tiny_tokenizer(), "The tide comes in. " * 30, max_new_tokens=1)
    reference = shared_kv(attention="eager")
    prompt = torch.tensor([out.prompt_ids], device=reference.device)
    assert out.token_ids == [logits(reference, prompt)[0, -1].argmax()]


def test_training_on_shared_keys_gives_the_eager_gradients():
    reference = shared_kv(attention="eager")
    ids = token_ids(2, 12)
    model = copy.deepcopy(reference)
    kit.prepare_for_training(model)
    for one in (model, reference):
        one.train()(input_ids=ids, labels=ids).loss.backward()
    gradients = (
        {name: weight.grad for name, weight in one.named_parameters()} for one in (model, reference)
    )
    torch.testing.assert_close(*gradients, atol=1e-4, rtol=1e-3)


def test_layers_that_share_keys_are_not_split_and_can_be_quantized_saved_and_streamed(tmp_path):
    model = shared_kv()
    kit.save(model, tmp_path / "floats")
    with pytest.raises(kit.KitError, match="cannot split"):
        kit.load_blocks(tmp_path / "floats", range(2, 4))
    assert_same_logits(logits(kit.load_model(tmp_path / "floats", stream=True)), logits(model))
    kit.quantize(model, "int4", calibration=token_ids(1, 64))
    kit.save(model, tmp_path / "packed")
    assert torch.equal(logits(kit.load_model(tmp_path / "packed")), logits(model))


def test_generate_refuses_padding_that_would_change_the_scale_of_llama_4s_queries():
    model = tiny_model("llama4_text", floor_scale=8, attn_scale=0.5)
    tokenizer = tiny_tokenizer(pad_token="<pad>")
    assert len(kit.generate(model, tokenizer, ["abc", "a"], max_new_tokens=2)) == 2
    assert len(kit.generate(model, tokenizer, ["abc", "def"], max_new_tokens=8)) == 2
    with pytest.raises(kit.KitError, match="one at a time"):
        kit.generate(model, tokenizer, ["abc", "a"], max_new_tokens=8)
