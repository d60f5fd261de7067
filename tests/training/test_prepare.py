import copy
import sys
from types import SimpleNamespace

import pytest
import torch
from transformers import PreTrainedTokenizerFast
from transformers.integrations import deepspeed

import kit
from tests.tiny import (
    VOCAB,
    assert_identical,
    assert_same_logits,
    logits,
    padded_batch,
    tiny_model,
    tiny_tokenizer,
    token_ids,
)


@pytest.mark.parametrize(
    ("family", "aux_loss_coef"),
    [("llama", None), ("gpt_neox", None), ("mistral", None), ("mixtral", 0.5), ("qwen2_moe", 0.5)],
)
def test_the_loss_and_gradients_are_transformers(monkeypatch, family, aux_loss_coef):
    monkeypatch.setattr("kit.model.lm_head.LOGITS_AT_ONCE", 5 * VOCAB)
    routed = {"router_aux_loss_coef": aux_loss_coef, "output_router_logits": True}
    stock = tiny_model(family, **routed) if aux_loss_coef else tiny_model(family)
    model = tiny_model(family)
    kit.prepare_for_training(model, aux_loss_coef=aux_loss_coef)
    batch = padded_batch(side="right")
    batch["labels"] = batch["input_ids"].masked_fill(batch["attention_mask"] == 0, -100)
    rows = []
    head = model.get_output_embeddings()
    head.register_forward_hook(lambda _, __, out: rows.append(out[..., 0].numel()))

    expected = stock.train()(**batch).loss
    torch.testing.assert_close(copy.deepcopy(model).train()(**batch).loss, expected)
    model.train()(**batch).loss.backward()
    expected.backward()
    for ours, theirs in zip(model.parameters(), stock.parameters(), strict=True):
        assert_same_logits(ours.grad, theirs.grad)
    assert max(rows) == 5

    assert_identical(logits(model.eval()), logits(stock.eval()))
    replies = kit.generate(model, tiny_tokenizer(), ["a", "bc"], max_new_tokens=3)
    assert len(replies[0].token_ids) == 3


def test_no_logits_are_kept_for_the_backward_pass():
    model = tiny_model()
    kit.prepare_for_training(model, checkpointing=False)
    ids = token_ids(1, 40)
    shapes = []

    def note(tensor):
        shapes.append(tensor.shape[-2:])
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
        model.train()(ids, labels=ids)
    assert shapes
    assert (39, VOCAB) not in shapes


def test_it_reports_what_changed_and_spares_other_models():
    model = tiny_model().bfloat16()
    other = type(model)(model.config)
    options = {
        "fp32_norms": True,
        "fp32_head": True,
        "attn_implementation": "eager",
        "tags": ["a", "b"],
    }
    changes = kit.prepare_for_training(model, **options).changes
    assert {name: after for name, (_, after) in changes.items()} == {
        "attention": "eager",
        "loss": "chunked",
        "activation checkpointing": True,
        "use_cache": False,
        "norms": "float32",
        "head output": "float32",
        "tags": "a, b",
    }
    assert kit.prepare_for_training(model, **options).changes == {}
    assert logits(model).dtype == model.model.norm.weight.dtype == torch.float32

    ids = token_ids(1, 8)
    expected = torch.nn.functional.cross_entropy(logits(model, ids)[0, :-1], ids[0, 1:])
    assert model.train()(ids, labels=ids).loss.item() == pytest.approx(expected.item(), rel=1e-3)
    assert other.config.use_cache
    assert other.config._attn_implementation == "sdpa"
    assert other.model_tags is None


def test_a_half_compute_dtype_keeps_the_weights():
    model = tiny_model()
    changes = kit.prepare_for_training(model, dtype="bfloat16").changes
    assert changes["compute dtype"] == ("float32", "bfloat16")
    assert logits(model).dtype == torch.bfloat16
    assert model.dtype == torch.float32


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"dtype": "int8"}, "dtype"),
        ({"aux_loss_coef": 0.1}, "MoE"),
        ({"attn_implementation": "fast"}, "not available"),
    ],
)
def test_a_bad_request_changes_nothing(options, message):
    model = tiny_model()
    with pytest.raises(kit.KitError, match=message):
        kit.prepare_for_training(model, **options)
    assert model.config.use_cache
    assert "forward" not in vars(model)


@pytest.mark.parametrize("start", [kit.prepare_for_training, kit.add_lora, kit.add_prompt])
def test_a_model_that_was_built_in_inference_mode_is_refused_at_once(start):
    with torch.inference_mode():
        model = tiny_model()
    with pytest.raises(kit.KitError, match=r"made under torch\.inference_mode"):
        start(model)


def test_qwen_1_gets_its_own_flags():
    qwen = {"model_type": "qwen", "bf16": True}
    kit.apply_family_settings(qwen, dtype=torch.float16)
    assert qwen == {"model_type": "qwen", "fp16": True, "bf16": False, "fp32": False}
    for name, flash in (("flash_attention_2", True), ("sdpa", False)):
        changes = kit.apply_family_settings(qwen, attn_implementation=name)
        assert changes == {"use_flash_attn": flash}
    with pytest.raises(kit.KitError, match="attn_implementation"):
        kit.apply_family_settings(qwen, attn_implementation="off")


def test_the_router_loss_is_set_under_each_familys_keys():
    changes = kit.apply_family_settings({"model_type": "gpt_oss"}, aux_loss_coef=0.1)
    assert changes == {"router_aux_loss_coef": 0.1, "output_router_logits": True}
    deepseek = SimpleNamespace(model_type="deepseek")
    changes = kit.apply_family_settings(deepseek, aux_loss_coef=0.1)
    assert changes == {"aux_loss_alpha": deepseek.aux_loss_alpha}


@pytest.mark.parametrize("family", ["mixtral", "qwen2_moe", "qwen3_moe"])
def test_routed_modules_are_leaves_under_zero3(monkeypatch, family):
    model = tiny_model(family)
    marked = []
    stand_in = SimpleNamespace(set_z3_leaf_modules=lambda _, classes: marked.extend(classes))
    monkeypatch.setitem(sys.modules, "deepspeed.utils", stand_in)
    kit.prepare_for_training(model)
    monkeypatch.setattr(deepspeed, "is_deepspeed_zero3_enabled", lambda: True)
    kit.prepare_for_training(model)
    assert marked == [type(model.model.layers[1].mlp)]


def test_a_tokenizer_with_an_old_pad_pads_on_either_side():
    class Old(PreTrainedTokenizerFast):
        def _pad(
            self,
            encoded_inputs,
            max_length,
            padding_strategy,
            pad_to_multiple_of,
            return_attention_mask,
        ):
            assert self.padding_side == "left"

    tokenizer = Old(tokenizer_object=tiny_tokenizer().backend_tokenizer, eos_token="</s>")
    assert len(kit.repair_tokenizer(tokenizer)) == 2
    assert kit.repair_tokenizer(tokenizer) == []
    for side, mask in (("left", [0, 1]), ("right", [1, 0])):
        tokenizer.padding_side = side
        assert tokenizer.pad({"input_ids": [[5], [5, 6]]})["attention_mask"][0] == mask
