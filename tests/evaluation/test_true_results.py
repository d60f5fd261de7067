"""Ordinary ways of writing an experiment that must give the right number, or an error."""

import math

import pandas as pd
import pytest
import torch
from torch.nn.functional import cross_entropy, pad, scaled_dot_product_attention

import kit
from tests.evaluation.special_tokens import BOS, framing_tokenizer, record_inputs
from tests.tiny import (
    CURRENT_FAMILIES,
    DEVICE,
    assert_identical,
    assert_same_logits,
    logits,
    padded_batch,
    tiny_model,
    tiny_tokenizer,
    token_ids,
)

IDS = token_ids(1, 24)
READS = [
    lambda t: t.weights(0, 1, [5, 20]),
    lambda t: t.pooled(0, 1),
    lambda t: t.head_scores(),
    lambda t: t.received(),
]


@pytest.mark.parametrize("role", ["mask_mod", "score_mod", "row_mod"])
@pytest.mark.parametrize("read", READS)
def test_a_trace_of_a_learned_edit_is_readable_until_the_edit_changes(role, read):
    model = tiny_model()
    table = torch.nn.Parameter(torch.ones(24, device=DEVICE))
    edit = {
        "mask_mod": lambda b, h, q, k: table[k] > 0,
        "score_mod": lambda s, b, h, q, k: s + table[k],
        "row_mod": lambda s, at: s + table[at.kv_idx],
    }
    with kit.edit_attention(model, **{role: edit[role]}):
        first, second = kit.trace(model, IDS), kit.trace(model, IDS)
    read(first)
    table.data[3] = -1
    with pytest.raises(kit.KitError, match="window=window"):
        read(second)


def test_a_trace_of_noise_is_refused():
    model = tiny_model()
    with kit.edit_attention(model, score_mod=lambda s, *_: s + 1e-3 * torch.randn_like(s)):
        traced = kit.trace(model, IDS)
    with pytest.raises(kit.KitError, match="random numbers"):
        traced.weights(0, 0)


@pytest.mark.parametrize("family", ["llama", "mistral", "gpt_oss"])
def test_one_text_with_a_window_or_padding_saves(family, tmp_path):
    traced = kit.trace(tiny_model(family), padded_batch(12, (3,)))
    traced.save(tmp_path / "trace")
    assert_identical(kit.load_trace(tmp_path / "trace").weights(0, 1), traced.weights(0, 1))


def test_received_from_chosen_rows():
    traced = kit.trace(tiny_model(), IDS)
    weights = traced.weights(1, 2, slice(-4, None))
    sums = traced.received(rows=slice(-4, None)).loc[1, 2]
    assert sums.tolist() == pytest.approx(weights.sum(0).tolist(), abs=1e-6)
    means = traced.received(rows=[20, 21, 22, 23], mean=True).loc[1, 2]
    assert means[22] == pytest.approx(weights[2:, 22].mean())
    assert traced.received().loc[1, 2].sum() == pytest.approx(24)


def test_a_generation_during_which_rope_changed_is_refused():
    model = tiny_model()
    kit.scale_rope(model, "dynamic", factor=4)
    generation = kit.generate(model, tiny_tokenizer(), "hello there", max_new_tokens=10)
    with pytest.raises(kit.KitError, match="chose each token"):
        kit.trace(model, generation)


def test_only_a_function_that_names_cos_gets_to_rotate():
    def ignores(q, k, v, scale=None, **kwargs):
        return scaled_dot_product_attention(q, k, v, is_causal=True, scale=scale, enable_gqa=True)

    def passes_on(*tensors, **options):
        return kit.kernels.attention(*tensors, **options)

    model = tiny_model()
    expected = logits(model)
    for function in (ignores, passes_on):
        with kit.use_kernels(model, attention=function):
            assert_same_logits(logits(model), expected)


@pytest.mark.parametrize("family", ["gpt2", "opt", "gpt_neox", "mixtral", *CURRENT_FAMILIES])
def test_the_errors_that_patches_promise_are_raised_on_every_family(family):
    model = tiny_model(family)
    holes = padded_batch(8, (0,))
    holes["attention_mask"][0, 3] = 0
    with (
        kit.edit_attention(model, score_mod=lambda s, *_: s),
        pytest.raises(kit.KitError, match="attention weights"),
    ):
        logits(model, output_attentions=True)
    with (
        kit.use_kernels(model, attention=lambda q, k, v, **_: q),
        pytest.raises(kit.KitError, match="holes"),
    ):
        logits(model, holes)


def test_a_loss_that_is_not_a_number_is_not_left_out():
    model = tiny_model()
    model.model.embed_tokens.weight.data[0] = torch.nan
    ids = token_ids(2, 12)
    ids[1, 5] = 0
    with pytest.warns(kit.KitWarning, match="not finite"):
        assert kit.perplexity(model, ids) == math.inf


@pytest.mark.parametrize("side", ["left", "right"])
@pytest.mark.parametrize("edited", [False, True])
def test_uneven_texts_cost_their_real_tokens_and_keep_their_indices(side, edited):
    model = tiny_model()
    if edited:
        kit.edit_attention(model, score_mod=lambda s, b, h, q, k: s + (b * k + q).sin())
    batch = padded_batch(80, (75, 0, 72, 74, 77, 79), side)
    real = batch["attention_mask"].bool()
    predictions = logits(model, batch)[:, :-1].mT
    expected = cross_entropy(predictions, batch["input_ids"][:, 1:], reduction="none")
    expected = expected.where(real[:, 1:] & real[:, :-1], torch.nan)

    tokens = []
    mlp = model.model.layers[0].mlp
    mlp.register_forward_hook(lambda _, args, __: tokens.append(args[0].shape[:2].numel()))
    losses = kit.loss_by_position(model, batch)
    torch.testing.assert_close(losses, expected, equal_nan=True, atol=1e-4, rtol=0)
    assert sum(tokens) <= 2 * real.sum()


@pytest.mark.parametrize("family", ["llama", "mistral", "gpt2"])
@pytest.mark.parametrize("padding", [None, 0, 3])
def test_packed_texts_score_as_they_do_apart(family, padding):
    model = tiny_model(family)
    texts = [IDS[0, :9] % 9, IDS[0, 9:] % 9]
    packed = {
        "input_ids": torch.cat(texts),
        "position_ids": torch.cat([torch.arange(9), torch.arange(15)]),
    }
    if padding is not None:
        packed["attention_mask"] = torch.ones(24, dtype=torch.long)
        packed = {name: pad(x, (0, padding)) for name, x in packed.items()}
    assert kit.perplexity(model, packed) == pytest.approx(kit.perplexity(model, texts), rel=1e-5)
    apart = kit.trace(model, texts).head_scores()
    pd.testing.assert_frame_equal(kit.trace(model, packed).head_scores(), apart, atol=1e-5)


def test_a_rendered_chat_prompt_gets_one_bos():
    tokenizer = framing_tokenizer()
    (document,) = kit.documents("<s>hi", tokenizer)
    assert document[0] == BOS != document[1]
    prompt = kit.generate(tiny_model(), tokenizer, "<s>hi", max_new_tokens=1).prompt_ids
    assert prompt[0] == BOS != prompt[1]


@pytest.mark.parametrize(
    ("reply", "template", "ending"),
    [
        ("<think>.</think>", None, "[assistant]<think>.</think>The"),
        ("", None, "[assistant]The"),
        ("", {"enable_thinking": False}, "[assistant]<think></think>The"),
        ("<think>", None, "[assistant]<think></think>\n\nThe"),
    ],
)
def test_a_passkey_is_never_scored_inside_a_think_block(reply, template, ending):
    model = tiny_model(max_position_embeddings=512)
    tokenizer = tiny_tokenizer()
    tokenizer.chat_template = (
        "{% for m in messages %}"
        "[{{ m.role }}]{{ 'REPLY' if m.role == 'assistant' }}{{ m.content }}"
        "{% endfor %}"
        "{% if add_generation_prompt %}"
        "[assistant]<think>{{ '</think>' if enable_thinking is false }}"
        "{% endif %}"
    ).replace("REPLY", reply)
    seen = record_inputs(model)
    kit.passkey(model, tokenizer, lengths=400, depths=0.5, trials=1, chat=True, template=template)
    assert f"?{ending} pass key is" in tokenizer.decode(seen[-1])
    generated = kit.generate(model, tokenizer, "hi", chat=True, template=template, max_new_tokens=1)
    assert tokenizer.decode(generated.prompt_ids).endswith("</think>" if template else "]<think>")
