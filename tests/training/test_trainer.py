"""What transformers' Trainer, and trainers built on it, need from a model."""

from types import MethodType

import pytest
import torch
from transformers import Trainer

import kit
from tests.tiny import VOCAB, assert_identical, assert_same_logits, logits, tiny_model, token_ids
from tests.training.helpers import contents, loaded_logits, trainer_arguments

IDS = token_ids(2, 12)
ROWS = [{"input_ids": ids, "labels": ids} for ids in IDS.tolist()]


def test_it_learns_with_accumulation_and_its_checkpoint_loads(folder):
    model = kit.load_model(folder)
    kit.scale_rope(model, "linear", factor=2)
    kit.shift_attention(model)
    kit.prepare_for_training(model)
    tuned = kit.add_lora(model)
    batches = {"per_device_train_batch_size": 1, "gradient_accumulation_steps": 2}
    run = folder / "run"
    arguments = trainer_arguments(run, max_steps=6, save_steps=6, learning_rate=0.01, **batches)
    rows = [row | {"unused": 0} for row in ROWS]
    trainer = Trainer(tuned, arguments, train_dataset=rows, eval_dataset=rows)

    before = trainer.evaluate()["eval_loss"]
    assert before == pytest.approx(kit.loss_by_position(tuned, IDS).mean().item(), rel=1e-5)
    trainer.train()
    assert trainer.evaluate()["eval_loss"] < before - 0.1
    assert_identical(loaded_logits(folder, adapter=run / "checkpoint-6"), logits(tuned.eval()))


@pytest.mark.parametrize("family", ["llama", "mixtral"])
def test_predict_gives_logits_on_request_and_training_still_holds_none(tmp_path, family):
    model = tiny_model(family)
    expected = logits(model, IDS).cpu()
    kit.prepare_for_training(model)
    chunked = Trainer(model, trainer_arguments(tmp_path)).evaluate(ROWS)["eval_loss"]
    changes = kit.prepare_for_training(model, eval_logits=True).changes
    assert changes == {"eval_logits": (False, True)}
    outcome = Trainer(kit.add_lora(model), trainer_arguments(tmp_path)).predict(ROWS)
    assert_same_logits(torch.tensor(outcome.predictions), expected)
    assert outcome.metrics["test_loss"] == pytest.approx(chunked, rel=1e-5)
    assert model.train()(IDS, labels=IDS).logits is None


class RewardTrainer(Trainer):
    def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
        ids = inputs["input_ids"]
        return (model(ids).values - ids / VOCAB).square().mean()


def loaded_values(source, head, **options):
    return kit.add_value_head(kit.load_model(source, **options), head)(IDS).values


@pytest.mark.parametrize("with_lora", [True, False])
def test_trainer_saves_and_resumes_a_value_head(tmp_path, with_lora):
    base, saved = tmp_path / "base", tmp_path / "saved"
    tiny_model(tie_word_embeddings=True).save_pretrained(base)

    def new_trainer():
        model = kit.load_model(base)
        valued = kit.add_value_head(kit.add_lora(model) if with_lora else model, dropout=0)
        arguments = trainer_arguments(tmp_path, max_steps=2, save_steps=1, learning_rate=0.01)
        return RewardTrainer(valued, arguments, train_dataset=ROWS)

    trainer = new_trainer()
    trainer.train()
    trainer.save_model(saved)
    expected = trainer.model.eval()(IDS).values
    assert ("model.safetensors" in contents(saved)) != with_lora
    values = loaded_values(base, saved, adapter=saved) if with_lora else loaded_values(saved, saved)
    assert torch.equal(values, expected)

    resumed = new_trainer()
    resumed.train(str(tmp_path / "checkpoint-1"))
    torch.testing.assert_close(resumed.model.eval()(IDS).values, expected, rtol=1e-3, atol=1e-3)


def test_a_value_head_on_a_frozen_model_saves_the_model_only_if_it_has_changed(folder):
    saved = folder / "saved"
    valued = kit.add_value_head(kit.load_model(folder).requires_grad_(False))
    Trainer(valued, trainer_arguments(saved)).save_model()
    assert contents(saved).keys() == {"value_head.safetensors", "training_args.bin"}
    kit.save(valued, folder)  # beside its model, which stays
    assert torch.equal(loaded_values(folder, folder), valued(IDS).values)
    kit.scale_rope(valued, "linear", factor=2)
    kit.save(valued, saved)
    assert torch.equal(loaded_values(saved, saved), valued(IDS).values)


def fused_forward(outer, input_ids, **_):
    """As trl's SFTTrainer computes its loss: from the head's weight, without calling the head."""
    return outer.model(input_ids).last_hidden_state @ outer.get_output_embeddings().weight.T


@pytest.mark.parametrize("tied", [False, True])
@pytest.mark.parametrize("prepared", [False, True])
def test_a_fused_loss_can_read_a_quantized_models_head(tied, prepared):
    model = tiny_model(tie_word_embeddings=tied)
    kit.quantize(model, "int4")
    expected = logits(model, IDS)
    if prepared:
        assert kit.prepare_for_training(model).changes["head weight"] == ("int8", "float32")
    tuned = kit.add_lora(model)
    model.forward = MethodType(fused_forward, model)
    assert_same_logits(tuned(input_ids=IDS), expected)
    assert not model.lm_head.weight.requires_grad
    assert (model.lm_head.weight is model.model.embed_tokens.weight) == tied
