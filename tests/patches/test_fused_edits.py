"""`edit_attention` under `use_kernels(backend="triton")`, against the same edit on bands."""

import functools

import peft
import pytest
import torch

import kit
from tests.tiny import (
    DEVICE,
    GQA,
    WINDOWED,
    assert_same_logits,
    logits,
    padded_batch,
    tiny_model,
    token_ids,
)

SLOPES = torch.tensor([0.5, 0.25, 0.1, 0.0], device=DEVICE)
BY_KEY = torch.linspace(-1, 1, 40, device=DEVICE).sin()


def biased(score, batch, head, q_idx, kv_idx, layer):
    bias = BY_KEY[kv_idx] * (batch + 1 + layer) - SLOPES[head] * (q_idx - kv_idx)
    return 3 * torch.tanh(score / 3 + q_idx / 20) + bias


def sinks_and_window(batch, head, q_idx, kv_idx):
    return (kv_idx < 2) | (q_idx - kv_idx < 3 + head)


def edited(model):
    kit.edit_attention(model, score_mod=biased, mask_mod=sinks_and_window)
    kit.edit_attention(model, score_mod=lambda score, *_: score * 1.5, name="sharper", layers=1)
    return model


def on_bands_and_on_triton(model, measure, *ran):
    expected = measure()
    with kit.use_kernels(model, backend="triton") as patch:
        got = measure()
    assert set(ran) <= set(patch.launches)
    assert not any(name.startswith("torch") for name in patch.launches)
    return got, expected


def packed():
    positions = torch.cat([torch.arange(n, device=DEVICE) for n in (7, 1, 10)])
    return {"input_ids": token_ids(1, 18), "position_ids": positions[None], "use_cache": False}


@pytest.mark.parametrize(
    "inputs",
    [{"input_ids": token_ids(1, 18)}, padded_batch(18), padded_batch(18, side="right"), packed()],
    ids=["plain", "left", "right", "packed"],
)
def test_prefill(inputs):
    model = edited(tiny_model(**GQA))
    got, expected = on_bands_and_on_triton(model, lambda: logits(model, inputs), "prefill")
    assert_same_logits(got, expected, inputs.get("attention_mask"))


@pytest.mark.parametrize("checkpointed", [False, True])
def test_gradients(checkpointed):
    model = edited(tiny_model(num_attention_heads=2, num_key_value_heads=1)).train()
    if checkpointed:
        model.gradient_checkpointing_enable()
    batch = padded_batch(18)

    def gradients():
        model.zero_grad()
        out = model(**batch, use_cache=False).logits
        out[batch["attention_mask"].bool()].square().mean().backward()
        return [x.grad.clone() for x in model.parameters()]

    got, expected = on_bands_and_on_triton(model, gradients, "query_grad", "key_grad")
    torch.testing.assert_close(got, expected, atol=1e-5, rtol=1e-3)


@pytest.mark.parametrize(
    ("family", "changes", "cache"), [("llama", GQA, "static"), ("qwen3", WINDOWED, "dynamic")]
)
def test_decoding(family, changes, cache):
    model = edited(tiny_model(family, **changes, use_sliding_window=True))
    options = {"output_logits": True, "return_dict_in_generate": True, "disable_compile": True}

    def steps():
        out = model.generate(
            **padded_batch(), max_new_tokens=3, cache_implementation=cache, **options
        )
        return torch.stack(out.logits)

    assert_same_logits(*on_bands_and_on_triton(model, steps, "decode"))


def test_a_remapping_with_its_own_bias():
    model = edited(tiny_model(**GQA))
    kit.remap_positions(model, "rerope", window=3, damping=1.0)
    ids = {"input_ids": token_ids(1, 30)}
    assert_same_logits(*on_bands_and_on_triton(model, lambda: logits(model, ids), "prefill"))


@pytest.mark.parametrize("config", [peft.PrefixTuningConfig, peft.PromptTuningConfig])
def test_tuned_tokens_are_not_edited(config):
    model = peft.get_peft_model(tiny_model(), config(task_type="CAUSAL_LM", num_virtual_tokens=3))
    edited(model.eval())
    assert_same_logits(*on_bands_and_on_triton(model, lambda: logits(model), "decode"))


def test_a_mask_bound_to_the_kernel_counts_from_each_text():
    model = tiny_model(**GQA)
    batch = padded_batch()
    with kit.edit_attention(model, mask_mod=sinks_and_window):
        expected = logits(model, batch)
    bound = functools.partial(kit.kernels.attention, mask_mod=sinks_and_window)
    kit.use_kernels(model, attention=bound, backend="triton")
    assert_same_logits(logits(model, batch), expected, batch["attention_mask"])


def test_the_summary_counts_the_tiles_that_the_kernels_skip():
    model = tiny_model(num_attention_heads=1, num_key_value_heads=1, num_hidden_layers=1)
    patch = kit.edit_attention(model, mask_mod=sinks_and_window)
    kernels = kit.use_kernels(model, backend="triton")
    logits(model, {"input_ids": token_ids(1, 320)})
    assert patch.tiles_skipped == pytest.approx(1 - 12 / 15)
    assert "inside the kernels" in repr(kernels)


def gamma(score, batch, head, q_idx, kv_idx):
    return score + (q_idx - kv_idx + 1.0).abs().add(1).lgamma()


@pytest.mark.parametrize(
    ("edit", "refusal", "reason"),
    [
        ({"score_mod": gamma}, "gamma cannot be translated.*lgamma", "calls lgamma"),
        ({"row_mod": lambda scores, at: scores * 2}, "row_mod", "whole rows"),
        ({"score_mod": biased}, None, "has not run on a GPU"),
    ],
)
def test_triton_refuses_by_name_and_auto_says_why_it_takes_bands(edit, refusal, reason):
    model = tiny_model()
    kit.edit_attention(model, **edit)
    expected = logits(model)
    patch = kit.use_kernels(model)
    assert_same_logits(logits(model), expected)
    assert reason in " ".join(repr(patch).split())
    assert not {"prefill", "decode"} & set(patch.launches)
    if refusal:
        kit.use_kernels(model, backend="triton")
        with pytest.raises(kit.KitError, match=refusal):
            logits(model)
