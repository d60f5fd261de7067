import sys

import pytest
import torch
from transformers import AutoModelForCausalLM

import kit
from kit.attention.call import AttentionCall, Part
from kit.rope_tools.fit_rope import Sample, loss_and_gradient
from tests.tiny import TRAINED, assert_same_logits, logits, tiny_model, token_ids

LENGTH = 4 * TRAINED
TEXTS = list(token_ids(3, LENGTH))


def late_loss(model, options, ids):
    with kit.scale_rope(model, **options):
        return kit.loss_by_position(model, ids)[0, TRAINED - 1 :].mean().item()


@pytest.mark.parametrize(
    "family", ["llama", "gpt_neox", "gemma3_text", "deepseek_v3", "llama4_text", "granite"]
)
def test_it_lowers_the_loss_and_leaves_the_model(family):
    model = tiny_model(family)
    patch, before = kit.scale_rope(model, "ntk", factor=2), logits(model)
    fit = kit.fit_rope(model, TEXTS[0], length=LENGTH, steps=9, learning_rate=0.02)
    assert kit.active_patches(model) == [patch] and torch.equal(logits(model), before)
    assert all(weight.requires_grad and weight.grad is None for weight in model.parameters())

    losses = fit.history["validation_loss"]
    assert fit.best_step > 0 and losses[fit.best_step] == losses.min() and not fit.held_out
    assert losses[0] == pytest.approx(
        late_loss(model, {"kind": "yarn", "factor": 4}, TEXTS[0]), rel=1e-5
    )
    assert losses.min() == pytest.approx(late_loss(model, fit.options, TEXTS[0]), rel=1e-5)


def test_a_step_reads_its_sample_at_true_distances_and_never_the_validation_text():
    model, calls = tiny_model(), []
    model.register_forward_pre_hook(lambda _, args, given: calls.append(given), with_kwargs=True)
    fit = kit.fit_rope(model, TEXTS, length=LENGTH, steps=6, tokens_per_step=16)
    samples = [call for call in calls if call["input_ids"].shape[1] == 16]
    assert len(samples) == 6 and fit.held_out
    for call in samples:
        positions = call["position_ids"][0]
        assert positions[0] == 0 and positions[-1] >= TRAINED and (positions.diff() > 0).all()
        assert any(torch.equal(call["input_ids"][0], ids[positions]) for ids in TEXTS[:2])
    assert fit.history["validation_loss"].min() == pytest.approx(
        late_loss(model, fit.options, TEXTS[2]), rel=1e-5
    )


def test_the_gradient_is_that_of_the_scaled_models_loss():
    model, sample = tiny_model(), Sample.draw(LENGTH, LENGTH, TRAINED, torch.Generator())
    logs, direction = (
        torch.linspace(0, 1, 9).index_fill(0, torch.tensor(8), 0.1),
        torch.linspace(0, 1, 9),
    )
    unscaled = model.model.rotary_emb.inv_freq.cpu()
    loss, gradient = loss_and_gradient(model, TEXTS[0], sample, unscaled, logs)

    def exact(logs):
        *stretch, gain = logs.exp().tolist()
        with kit.scale_rope(model, "stretch", stretch=stretch, attention_factor=gain):
            return kit.loss_by_position(model, TEXTS[0])[0, -LENGTH // 4 :].mean().item()

    slope = (exact(logs + 1e-3 * direction) - exact(logs - 1e-3 * direction)) / 2e-3
    assert loss == pytest.approx(exact(logs), rel=1e-5) and float(
        gradient @ direction
    ) == pytest.approx(slope, rel=0.02)


def test_sampled_keys_weigh_as_much_as_the_keys_that_they_stand_for():
    sample, zeros = (
        Sample.draw(4096, 256, 1024, torch.Generator().manual_seed(0)),
        torch.zeros(1, 1, 256, 8),
    )
    call = sample(None, AttentionCall((Part(zeros, zeros),), zeros, scale=0.3))
    weights = call.scores(0, slice(0, 1), torch.tensor([100, 255]))[0].softmax(dim=-1)
    assert 1 / weights[1, -1].item() == pytest.approx(sample.positions[-1].item() + 1, rel=1e-4)
    assert weights[0, :101].tolist() == pytest.approx([1 / 101] * 101)


def test_the_result_saves_as_plain_longrope_and_repeats(tmp_path):
    model, options = (
        tiny_model(),
        {"length": LENGTH, "validation": TEXTS[0], "steps": 3, "learning_rate": 0.02},
    )
    fit = kit.fit_rope(model, TEXTS[:1], **options)
    with torch.no_grad():
        assert fit.best_step and fit.options == kit.fit_rope(model, TEXTS[:1], **options).options
    assert fit.plot()._repr_png_() and "where YaRN has" in repr(fit)
    assert list(kit.compare_methods(model, TEXTS, [fit]).table.index) == [
        "unscaled",
        "fitted",
        "recent text only",
    ]
    kit.scale_rope(model, **fit.options)
    model.save_pretrained(tmp_path)
    stock = AutoModelForCausalLM.from_pretrained(tmp_path).to(model.device)
    assert stock.config.rope_parameters["rope_type"] == "longrope"
    assert_same_logits(logits(stock, TEXTS[1][None]), logits(model, TEXTS[1][None]))


def test_an_interrupt_returns_the_best_step_so_far(monkeypatch):
    model, options = tiny_model(), {"length": LENGTH, "steps": 9, "learning_rate": 0.02}
    whole, before = kit.fit_rope(model, TEXTS[0], **options), logits(model)
    module, calls = sys.modules["kit.rope_tools.fit_rope"], iter(range(4))
    loss = module.loss_and_gradient

    def interrupted(*args):
        if next(calls, None) is None:
            raise KeyboardInterrupt
        return loss(*args)

    monkeypatch.setattr(module, "loss_and_gradient", interrupted)
    fit = kit.fit_rope(model, TEXTS[0], **options)
    assert fit.interrupted and fit.history.equals(whole.history[:5])
    assert late_loss(model, fit.options, TEXTS[0]) == pytest.approx(
        fit.history["validation_loss"].min(), rel=1e-5
    )
    assert kit.active_patches(model) == [] and torch.equal(logits(model), before)


def test_short_texts_and_bad_requests_are_named():
    model = tiny_model()
    with pytest.warns(kit.KitWarning, match="1 of the 2 texts"):
        kit.fit_rope(model, [TEXTS[0], TEXTS[1][:40]], length=LENGTH, steps=1)
    for named, options in {
        "longest has 64": {"length": 65},
        "length": {"length": TRAINED},
        "steps": {"steps": 0},
    }.items():
        with pytest.raises(kit.KitError, match=named):
            kit.fit_rope(model, TEXTS, **{"length": LENGTH} | options)
