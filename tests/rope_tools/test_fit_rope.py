import itertools

import pytest
import torch
from transformers import AutoModelForCausalLM

import kit
from kit.attention.call import AttentionCall, Part
from kit.rope_tools.sampled_gradient import Sample, loss_and_gradient
from tests.tiny import TRAINED, assert_same_logits, logits, tiny_model, token_ids

LENGTH = 4 * TRAINED
TEXTS = list(token_ids(3, LENGTH))


def assert_late_loss(loss, model, options, ids):
    """`loss` is that of the tokens past the trained length, under the scaling with `options`."""
    with kit.scale_rope(model, **options):
        expected = kit.loss_by_position(model, ids)[0, TRAINED - 1 :].mean().item()
    assert loss == pytest.approx(expected, rel=1e-5)


@pytest.mark.parametrize(
    "family", ["llama", "gpt_neox", "gemma3_text", "deepseek_v3", "llama4_text", "granite"]
)
def test_it_lowers_the_loss_and_leaves_the_model(family):
    model = tiny_model(family)
    patch = kit.scale_rope(model, "ntk", factor=2)
    before = logits(model)
    fit = kit.fit_rope(model, TEXTS[0], length=LENGTH, steps=9, learning_rate=0.02)
    assert kit.active_patches(model) == [patch] and torch.equal(logits(model), before)
    assert all(weight.requires_grad and weight.grad is None for weight in model.parameters())

    losses = fit.history["validation_loss"]
    assert fit.best_step > 0 and losses[fit.best_step] == losses.min() and not fit.held_out
    assert_late_loss(losses[0], model, {"kind": "yarn", "factor": 4}, TEXTS[0])
    assert_late_loss(losses.min(), model, fit.options, TEXTS[0])


def test_a_step_reads_its_sample_at_true_distances_and_never_the_validation_text():
    model = tiny_model()
    calls = []
    model.register_forward_pre_hook(lambda _, args, given: calls.append(given), with_kwargs=True)
    fit = kit.fit_rope(model, TEXTS, length=LENGTH, steps=6, tokens_per_step=16)
    samples = [call for call in calls if call["input_ids"].shape[1] == 16]
    assert len(samples) == 6 and fit.held_out
    for call in samples:
        positions = call["position_ids"][0]
        assert positions[0] == 0 and positions[-1] >= TRAINED and (positions.diff() > 0).all()
        assert any(torch.equal(call["input_ids"][0], ids[positions]) for ids in TEXTS[:2])
    assert_late_loss(fit.history["validation_loss"].min(), model, fit.options, TEXTS[2])


def test_the_gradient_is_that_of_the_scaled_models_loss():
    model = tiny_model()
    sample = Sample.draw(LENGTH, LENGTH, TRAINED, torch.Generator())
    direction = torch.linspace(0, 1, 9)
    logs = torch.cat([direction[:-1], torch.tensor([0.1])])
    unscaled = model.model.rotary_emb.inv_freq.cpu()
    loss, gradient = loss_and_gradient(model, TEXTS[0], sample, unscaled, logs)

    def exact(logs):
        *stretch, gain = logs.exp().tolist()
        with kit.scale_rope(model, "stretch", stretch=stretch, attention_factor=gain):
            return kit.loss_by_position(model, TEXTS[0])[0, -LENGTH // 4 :].mean().item()

    slope = (exact(logs + 1e-3 * direction) - exact(logs - 1e-3 * direction)) / 2e-3
    assert loss == pytest.approx(exact(logs), rel=1e-5)
    assert float(gradient @ direction) == pytest.approx(slope, rel=0.02)


def test_sampled_keys_weigh_as_much_as_the_keys_that_they_stand_for():
    sample = Sample.draw(4096, 256, 1024, torch.Generator().manual_seed(0))
    zeros = torch.zeros(1, 1, 256, 8)
    call = sample(None, AttentionCall((Part(zeros, zeros),), zeros, scale=0.3))
    weights = call.scores(0, slice(0, 1), torch.tensor([100, 255]))[0].softmax(dim=-1)
    assert 1 / weights[1, -1].item() == pytest.approx(sample.positions[-1].item() + 1, rel=1e-4)
    assert weights[0, :101].tolist() == pytest.approx([1 / 101] * 101)


def test_the_result_saves_as_plain_longrope_and_repeats(tmp_path):
    model = tiny_model()
    options = {"length": LENGTH, "validation": TEXTS[0], "steps": 3, "learning_rate": 0.02}
    fit = kit.fit_rope(model, TEXTS[:1], **options)
    with torch.no_grad():
        assert fit.best_step and fit.options == kit.fit_rope(model, TEXTS[:1], **options).options
    assert fit.plot()._repr_png_() and "where YaRN has" in repr(fit)
    comparison = kit.compare_methods(model, TEXTS[0], [fit])
    assert list(comparison.table.index) == ["unscaled", "fitted", "recent text only"]
    kit.scale_rope(model, **fit.options)
    model.save_pretrained(tmp_path)
    stock = AutoModelForCausalLM.from_pretrained(tmp_path).to(model.device)
    assert stock.config.rope_parameters["rope_type"] == "longrope"
    assert_same_logits(logits(stock, TEXTS[1][None]), logits(model, TEXTS[1][None]))


def test_an_interrupt_returns_the_best_step_so_far(monkeypatch):
    model = tiny_model()
    before = logits(model)
    options = {"length": LENGTH, "steps": 9, "learning_rate": 0.02}
    whole = kit.fit_rope(model, TEXTS[0], **options)
    steps = itertools.count(1)

    def interrupted_in_step_5(*args):
        if next(steps) == 5:
            raise KeyboardInterrupt
        return loss_and_gradient(*args)

    monkeypatch.setattr("kit.rope_tools.fit_rope.loss_and_gradient", interrupted_in_step_5)
    fit = kit.fit_rope(model, TEXTS[0], **options)
    assert fit.interrupted and fit.history.equals(whole.history[:5])
    assert_late_loss(fit.history["validation_loss"].min(), model, fit.options, TEXTS[0])
    assert kit.active_patches(model) == [] and torch.equal(logits(model), before)


def test_short_texts_and_bad_requests_are_named():
    model = tiny_model()
    with pytest.warns(kit.KitWarning, match="1 of the 2 texts"):
        kit.fit_rope(model, [TEXTS[0], TEXTS[1][:40]], length=LENGTH, steps=1)
    with pytest.raises(kit.KitError, match="longest has 64"):
        kit.fit_rope(model, TEXTS, length=65)
    with pytest.raises(kit.KitError, match="length"):
        kit.fit_rope(model, TEXTS, length=TRAINED)
    with pytest.raises(kit.KitError, match="steps"):
        kit.fit_rope(model, TEXTS, length=LENGTH, steps=0)
