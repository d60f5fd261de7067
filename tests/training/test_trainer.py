"""What transformers' Trainer, and trainers built on it, need from a model."""

from types import MethodType

import pytest
import torch
from transformers import Trainer, TrainingArguments

import kit
from tests.tiny import VOCAB, assert_same_logits, logits, tiny_model, token_ids
from tests.training.helpers import contents

IDS = token_ids(2, 12)
ROWS = [{"input_ids": ids, "labels": ids} for ids in IDS.tolist()]


def arguments(folder, **options):
    return TrainingArguments(
        folder, report_to=[], disable_tqdm=True, dataloader_pin_memory=False, **options
    )


@pytest.mark.parametrize("family", ["llama", "mixtral"])
def test_predict_gives_logits_on_request_and_training_still_holds_none(tmp_path, family):
    kit.prepare_for_training(model := tiny_model(family))
    chunked = Trainer(model, arguments(tmp_path)).evaluate(ROWS)["eval_loss"]
    assert kit.prepare_for_training(model, eval_logits=True).changes == {
        "eval_logits": (False, True)
    }
    outcome = Trainer(kit.add_lora(model), arguments(tmp_path)).predict(ROWS)
    assert_same_logits(torch.tensor(outcome.predictions), logits(tiny_model(family), IDS).cpu())
    assert outcome.metrics["test_loss"] == pytest.approx(chunked, rel=1e-5)
    assert model.train()(IDS, labels=IDS).logits is None


class RewardTrainer(Trainer):
    def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
        return (model(inputs["input_ids"]).values - inputs["input_ids"] / VOCAB).square().mean()


@pytest.mark.parametrize("with_lora", [True, False])
def test_trainer_saves_and_resumes_a_value_head(tmp_path, with_lora):
    tiny_model(tie_word_embeddings=True).save_pretrained(base := tmp_path / "base")

    def new_trainer():
        model = kit.add_lora(kit.load_model(base)) if with_lora else kit.load_model(base)
        settings = arguments(tmp_path, max_steps=2, save_steps=1, learning_rate=0.01)
        return RewardTrainer(kit.add_value_head(model, dropout=0), settings, train_dataset=ROWS)

    (trainer := new_trainer()).train()
    trainer.save_model(saved := tmp_path / "saved")
    expected = trainer.model.eval()(IDS).values
    assert ("model.safetensors" in contents(saved)) != with_lora
    inner = kit.load_model(base, adapter=saved) if with_lora else kit.load_model(saved)
    assert torch.equal(kit.add_value_head(inner, saved)(IDS).values, expected)

    (resumed := new_trainer()).train(str(tmp_path / "checkpoint-1"))
    torch.testing.assert_close(resumed.model.eval()(IDS).values, expected, rtol=1e-3, atol=1e-3)


def test_a_value_head_on_a_frozen_model_saves_the_model_only_if_it_has_changed(
    folder, tmp_path_factory
):
    valued = kit.add_value_head(kit.load_model(folder).requires_grad_(False))
    Trainer(valued, arguments(saved := tmp_path_factory.mktemp("saved"))).save_model()
    assert contents(saved).keys() == {"value_head.safetensors", "training_args.bin"}
    kit.save(valued, folder)  # beside its model, which stays
    assert torch.equal(
        kit.add_value_head(kit.load_model(folder), folder)(IDS).values, valued(IDS).values
    )
    kit.scale_rope(valued, "linear", factor=2), kit.save(valued, saved)
    assert torch.equal(
        kit.add_value_head(kit.load_model(saved), saved)(IDS).values, valued(IDS).values
    )


def fused_forward(outer, input_ids, **_):
    """As trl's SFTTrainer computes its loss: from the head's weight, without calling the head."""
    return outer.model(input_ids).last_hidden_state @ outer.get_output_embeddings().weight.T


@pytest.mark.parametrize("tied", [False, True])
@pytest.mark.parametrize("prepared", [False, True])
def test_a_fused_loss_can_read_a_quantized_models_head(tied, prepared):
    kit.quantize(model := tiny_model(tie_word_embeddings=tied), "int4")
    expected = logits(model, IDS)
    if prepared:
        assert kit.prepare_for_training(model).changes["head weight"] == ("int8", "float32")
    tuned = kit.add_lora(model)
    model.forward = MethodType(fused_forward, model)
    assert_same_logits(tuned(input_ids=IDS), expected)
    assert (
        not model.lm_head.weight.requires_grad
        and (model.lm_head.weight is model.model.embed_tokens.weight) == tied
    )
