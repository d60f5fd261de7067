"""An edit against transformers' eager attention, given the mask and bias as one dense tensor."""

import functools

import pytest
import torch
import transformers
from torch.nn.functional import cross_entropy

import kit
from tests.tiny import (
    DEVICE,
    assert_same_logits,
    logits,
    padded_batch,
    tiny_model,
    tiny_tokenizer,
    token_ids,
)

SLOPES = torch.tensor([0.5, 0.25, 0.1, 0.0], device=DEVICE)
BY_KEY = torch.linspace(-1, 1, 16, device=DEVICE).sin()


def alibi(score, batch, head, q_idx, kv_idx):
    return score - SLOPES[head] * (q_idx - kv_idx) + BY_KEY[kv_idx] * (batch + 1)


def sinks_and_window(batch, head, q_idx, kv_idx):
    return (kv_idx < 2) | (q_idx - kv_idx < 3 + head)


EDIT = {"score_mod": alibi, "mask_mod": sinks_and_window}


@pytest.fixture(autouse=True)
def narrow_bands(monkeypatch):
    monkeypatch.setattr("kit.attention.call.SCORES_AT_ONCE", {"cpu": 1, "cuda": 1})
    monkeypatch.setattr("kit.attention.call.FEWEST_ROWS", 5)


def with_dense_mask(batch, window=16):
    real = batch["attention_mask"].bool()
    indices = torch.meshgrid(
        *(torch.arange(n, device=DEVICE) for n in (len(real), 4, *[real.shape[1]] * 2)),
        indexing="ij",
    )
    distance = indices[2] - indices[3]
    padding = real.byte().argmax(dim=1).view(-1, 1, 1, 1)
    indices = (*indices[:2], *((x - padding).clamp(min=0) for x in indices[2:]))
    seen = sinks_and_window(*indices) & (distance >= 0) & (distance < window) & real[:, None, None]
    return {
        "input_ids": batch["input_ids"],
        "attention_mask": alibi(0.0, *indices).masked_fill(~seen, -1e30),
    }


@pytest.mark.parametrize("family", ["llama", "gpt_neox", "mistral", "deepseek_v3"])
@pytest.mark.parametrize(("pads", "side"), [((0, 0), "left"), ((0, 5), "left"), ((0, 5), "right")])
def test_logits_loss_gradients_and_trace_follow_the_edit(family, pads, side):
    model = tiny_model(family)
    eager = tiny_model(family, attention="eager")
    batch = padded_batch(12, pads, side)
    real = batch["attention_mask"].bool()
    expected = eager(
        **with_dense_mask(batch, 6 if family == "mistral" else 16), output_attentions=True
    )
    kit.edit_attention(model, **EDIT)
    got = model(**batch).logits
    assert_same_logits(got, expected.logits, real)

    ours, theirs = (
        torch.autograd.grad(
            out[real].square().mean(),
            [p for p in one.parameters() if p.ndim < 3],
            allow_unused=True,
        )
        for one, out in ((model, got), (eager, expected.logits))
    )
    torch.testing.assert_close(ours, theirs, atol=1e-5, rtol=1e-3)

    scored = real[:, :-1] & real[:, 1:]
    losses = cross_entropy(expected.logits[:, :-1].mT, batch["input_ids"][:, 1:], reduction="none")
    torch.testing.assert_close(
        kit.loss_by_position(model, batch)[scored], losses[scored], atol=1e-4, rtol=0
    )
    traced = kit.trace(model, batch)
    rows = real[1].cpu()
    for head in range(4):
        weights = expected.attentions[1][1, head].detach().cpu()
        torch.testing.assert_close(
            traced.weights(1, head, batch=1)[rows], weights[rows], atol=1e-5, rtol=0
        )


@pytest.mark.parametrize("family", ["llama", "mistral", "gemma2", "gpt_oss", "llama4_text"])
@pytest.mark.parametrize("cache", ["dynamic", "static"])
@pytest.mark.parametrize("pads", [(0, 2), (0,)])
def test_indices_count_from_the_start_with_every_cache(family, cache, pads):
    if (family, cache) == ("llama4_text", "static") and transformers.__version__.startswith("5.17"):
        pytest.skip("this transformers cannot build a chunked mask for a static cache")
    model = tiny_model(family, attn_temperature_tuning=False)
    batch = padded_batch(4, pads)
    kit.edit_attention(model, **EDIT)
    options = {
        "max_new_tokens": 9,
        "pad_token_id": 1,
        "return_dict_in_generate": True,
        "output_logits": True,
    }
    cached = model.generate(**batch, **options, cache_implementation=cache, disable_compile=True)
    uncached = model.generate(**batch, **options, use_cache=False)
    assert_same_logits(torch.stack(cached.logits), torch.stack(uncached.logits))


def test_generate_follows_the_edit():
    model = tiny_model()
    tokenizer = tiny_tokenizer()
    plain = kit.generate(model, tokenizer, "edit", max_new_tokens=8).token_ids
    kit.edit_attention(model, **EDIT)
    ids = tokenizer("edit", return_tensors="pt").input_ids.to(DEVICE)
    expected = model.generate(ids, max_new_tokens=8, use_cache=False)[0, 4:].tolist()
    assert kit.generate(model, tokenizer, "edit", max_new_tokens=8).token_ids == expected != plain


@pytest.mark.parametrize("family", ["gemma2", "gpt_oss"])
def test_an_edit_that_changes_nothing_keeps_soft_caps_and_sinks(family):
    model = tiny_model(family, attention="eager")
    batch = padded_batch()
    expected = logits(model, batch)
    kit.edit_attention(model, score_mod=lambda score, *_: score)
    assert_same_logits(logits(model, batch), expected, batch["attention_mask"])


def test_named_edits_stack_in_order_and_a_replacement_keeps_its_place():
    model = tiny_model()
    once = tiny_model()
    for _ in range(2):
        kit.edit_attention(model, score_mod=lambda score, *_: score * 2, name="sharpen", layers=1)
        kit.edit_attention(model, **EDIT, layers=[-1])
    kit.edit_attention(model, score_mod=lambda score, *_: score * 3, name="sharpen", layers=1)
    kit.edit_attention(
        once, score_mod=lambda s, *at: alibi(s * 3, *at), mask_mod=sinks_and_window, layers=1
    )
    assert torch.equal(logits(model), logits(once))
    assert torch.equal(
        *(kit.trace(one, token_ids(1, 9)).weights(0, 0) for one in (model, tiny_model()))
    )


def test_a_query_that_sees_no_key_gives_zeros_and_finite_gradients():
    model = tiny_model()
    ids = token_ids(1, 12)
    kit.edit_attention(model, mask_mod=lambda batch, head, q_idx, kv_idx: kv_idx > 3)
    model(ids, labels=ids).loss.backward()
    assert all(weight.grad.isfinite().all() for weight in model.parameters())
    traced = kit.trace(model, ids)
    assert traced.weights(0, 0).sum(dim=1).tolist() == pytest.approx([0] * 4 + [1] * 8)
    assert traced.head_scores()["entropy"].notna().all()


def test_a_tensor_that_the_edit_uses_can_be_trained():
    model = tiny_model().double()
    ids = token_ids(1, 12)
    slope = torch.tensor(0.3, dtype=torch.float64, device=DEVICE)

    def loss(slope):
        kit.edit_attention(
            model, score_mod=lambda score, batch, head, q_idx, kv_idx: score + slope * kv_idx
        )
        return model(ids).logits.square().mean()

    assert torch.autograd.gradcheck(loss, slope.requires_grad_(), eps=1e-3, atol=1e-4)


def test_training_keeps_no_square_of_scores():
    model = tiny_model(num_hidden_layers=1, max_position_embeddings=512)
    kit.edit_attention(model, score_mod=lambda score, *_: score.tanh())
    saved = []

    def count(x):
        saved.append(x.numel())
        return x

    with torch.autograd.graph.saved_tensors_hooks(count, lambda x: x):
        model.model(token_ids(1, 512))
    # That is one layer's weights, which plain autograd would save three times over.
    assert sum(saved) < 4 * 512 * 512


@pytest.mark.parametrize(
    ("options", "named"),
    [
        ({}, "needs a score_mod"),
        ({"score_mod": sinks_and_window}, "score, batch, head"),
        ({"mask_mod": lambda b, h, q, k: q - k}, "booleans"),
        ({"mask_mod": lambda b, h, q, k: k < 4 or q - k < 8}, "in place of and, or"),
        ({"score_mod": lambda score, *_: score - score.mean()}, "each score by itself"),
        ({"score_mod": alibi, "layers": 2}, "layer"),
    ],
)
def test_a_bad_edit_is_named_at_once(options, named):
    model = tiny_model()
    with pytest.raises(kit.KitError, match=named):
        kit.edit_attention(model, **options)
    assert kit.active_patches(model) == []


def test_it_works_with_the_kits_kernels_and_is_refused_with_a_users():
    model = tiny_model()
    kit.edit_attention(model, **EDIT)
    expected = logits(model)
    kit.use_kernels(model)
    assert_same_logits(logits(model), expected)
    kit.use_kernels(model, attention=functools.partial(kit.kernels.attention, window=3))
    with pytest.raises(kit.KitError, match="do not support edit_attention"):
        logits(model)
