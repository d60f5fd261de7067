import peft
import pytest
import torch
from torch.nn.functional import cross_entropy

import kit
from tests.tiny import FAMILIES, VOCAB, logits, padded_batch, tiny_model, token_ids


def stock_losses(model, inputs):
    predictions = logits(model, inputs)[:, :-1].mT
    return cross_entropy(predictions, inputs["input_ids"][:, 1:], reduction="none")


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize(("side", "padded"), [("left", slice(5)), ("right", slice(-5, None))])
def test_it_equals_the_loss_of_whole_logits(family, side, padded, monkeypatch):
    monkeypatch.setattr("kit.model.lm_head.LOGITS_AT_ONCE", 3 * VOCAB)
    model = tiny_model(family)
    inputs = padded_batch(side=side)
    expected = stock_losses(model, inputs)
    expected[1, padded] = torch.nan
    sizes = []
    head = model.get_output_embeddings()
    head.register_forward_hook(lambda _, __, out: sizes.append(out.numel()))
    torch.testing.assert_close(kit.loss_by_position(model, inputs), expected, equal_nan=True)
    assert max(sizes) == 3 * VOCAB


def test_perplexity_is_that_of_transformers_loss():
    model = tiny_model()
    ids = token_ids(2, 12)
    expected = model(ids, labels=ids).loss.exp().item()
    assert kit.perplexity(model, ids) == pytest.approx(expected, rel=1e-5)


def test_through_a_lora_adapter():
    config = peft.LoraConfig(init_lora_weights=False, task_type="CAUSAL_LM")
    model = peft.get_peft_model(tiny_model(), config).eval()
    inputs = {"input_ids": token_ids(2, 12)}
    torch.testing.assert_close(kit.loss_by_position(model, inputs), stock_losses(model, inputs))


@pytest.mark.parametrize(
    ("build", "ids", "named"),
    [
        (tiny_model, [3], "two tokens"),
        (lambda: tiny_model().model, [3, 4], "no language-model head"),
        (tiny_model, {"input_ids": [[3, 4]], "attention_mask": [[0, 1]]}, "not padding"),
        (lambda: tiny_model("gpt2"), [3] * 17, "learned positions for 16 tokens"),
        (lambda: tiny_model("bert"), [3, 4], "not causal"),
    ],
)
def test_what_it_cannot_measure_is_refused(build, ids, named):
    with pytest.raises(kit.KitError, match=named):
        kit.loss_by_position(build(), ids)


def test_sample_text():
    text = kit.sample_text()
    assert len(text) > 250_000
    assert text.startswith(kit.sample_text("specialnames")[:500])
    with pytest.raises(kit.KitError, match="topic"):
        kit.sample_text("poetry")
