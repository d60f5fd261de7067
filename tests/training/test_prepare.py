import copy
import sys
from types import SimpleNamespace

import pytest
import torch
from transformers import PreTrainedTokenizerFast

import kit
from tests.tiny import (
    FAMILIES,
    VOCAB,
    assert_identical,
    assert_same_logits,
    logits,
    padded_batch,
    tiny_model,
    tiny_tokenizer,
    token_ids,
)


@pytest.mark.parametrize("family", [*FAMILIES, "mixtral", "qwen2_moe"])
def test_the_loss_and_gradients_are_transformers(monkeypatch, family):
    monkeypatch.setattr("kit.model.lm_head.LOGITS_AT_ONCE", 5 * VOCAB)
    routed = (
        {"router_aux_loss_coef": 0.5, "output_router_logits": True}
        if family not in FAMILIES
        else {}
    )
    model, stock, batch = (
        tiny_model(family),
        tiny_model(family, **routed),
        padded_batch(side="right"),
    )
    kit.prepare_for_training(model, aux_loss_coef=routed.get("router_aux_loss_coef"))
    batch["labels"], rows = batch["input_ids"].masked_fill(batch["attention_mask"] == 0, -100), []
    model.get_output_embeddings().register_forward_hook(
        lambda _, __, out: rows.append(out[..., 0].numel())
    )
    ours, theirs = (one.train()(**batch).loss for one in (copy.deepcopy(model), stock))
    torch.testing.assert_close(ours, theirs)
    model.train()(**batch).loss.backward(), theirs.backward()
    for weight, expected in zip(model.parameters(), stock.parameters(), strict=True):
        assert_same_logits(weight.grad, expected.grad)
    assert max(rows) == 5
    assert_identical(logits(model.eval()), logits(stock.eval()))
    assert (
        len(kit.generate(model, tiny_tokenizer(), ["a", "bc"], max_new_tokens=3)[0].token_ids) == 3
    )


def test_no_logits_are_kept_for_the_backward_pass():
    kit.prepare_for_training(model := tiny_model(), checkpointing=False)
    ids, widths = token_ids(1, 40), []
    with torch.autograd.graph.saved_tensors_hooks(
        lambda x: widths.append(x.shape[-2:]) or x, lambda x: x
    ):
        model.train()(ids, labels=ids)
    assert widths and (39, VOCAB) not in widths


def test_it_reports_what_changed_and_spares_other_models():
    model = tiny_model().bfloat16()
    other, ids = type(model)(model.config), token_ids(1, 8)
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
    assert model.train()(ids, labels=ids).loss.item() == pytest.approx(
        torch.nn.functional.cross_entropy(logits(model, ids)[0, :-1], ids[0, 1:]).item(), rel=1e-3
    )
    assert (other.config.use_cache, other.config._attn_implementation, other.model_tags) == (
        True,
        "sdpa",
        None,
    )


def test_a_half_compute_dtype_keeps_the_weights():
    model = tiny_model()
    assert kit.prepare_for_training(model, dtype="bfloat16").changes["compute dtype"] == (
        "float32",
        "bfloat16",
    )
    assert (logits(model).dtype, model.dtype) == (torch.bfloat16, torch.float32)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"dtype": "int8"}, "dtype"),
        ({"aux_loss_coef": 0.1}, "MoE"),
        ({"attn_implementation": "fast"}, "not available"),
    ],
)
def test_a_bad_request_changes_nothing(options, message):
    with pytest.raises(kit.KitError, match=message):
        kit.prepare_for_training(model := tiny_model(), **options)
    assert model.config.use_cache and "forward" not in vars(model)


def test_family_settings_for_models_that_users_load():
    qwen, deepseek = {"model_type": "qwen", "bf16": True}, SimpleNamespace(model_type="deepseek")
    kit.apply_family_settings(qwen, dtype=torch.float16)
    assert qwen == {"model_type": "qwen", "fp16": True, "bf16": False, "fp32": False}
    for name, flash in (("flash_attention_2", True), ("sdpa", False)):
        assert kit.apply_family_settings(qwen, attn_implementation=name) == {
            "use_flash_attn": flash
        }
    with pytest.raises(kit.KitError, match="attn_implementation"):
        kit.apply_family_settings(qwen, attn_implementation="off")
    routed = {"router_aux_loss_coef": 0.1, "output_router_logits": True}
    assert kit.apply_family_settings({"model_type": "gpt_oss"}, aux_loss_coef=0.1) == routed
    assert kit.apply_family_settings(deepseek, aux_loss_coef=0.1) == {
        "aux_loss_alpha": deepseek.aux_loss_alpha
    }


@pytest.mark.parametrize("family", ["mixtral", "qwen2_moe", "qwen3_moe"])
def test_routed_blocks_are_leaves_under_zero3(monkeypatch, family):
    model, marked = tiny_model(family), []
    stand_in = SimpleNamespace(set_z3_leaf_modules=lambda _, classes: marked.extend(classes))
    monkeypatch.setitem(sys.modules, "deepspeed.utils", stand_in)
    kit.prepare_for_training(model)
    monkeypatch.setattr(
        "transformers.integrations.deepspeed.is_deepspeed_zero3_enabled", lambda: True
    )
    kit.prepare_for_training(model)
    assert marked == [type(model.model.layers[1].mlp)]


@pytest.mark.parametrize("scheme", [None, "int4", "nf4"])
@pytest.mark.parametrize("tied", [False, True])
def test_the_vocabulary_grows_and_never_shrinks(tmp_path, tied, scheme):
    model, tokenizer = tiny_model(tie_word_embeddings=tied), tiny_tokenizer()
    if scheme:
        kit.quantize(model, scheme)
    before = logits(model)
    assert kit.resize_vocab(model, tokenizer) == VOCAB > len(tokenizer)
    tokenizer.add_tokens(["<a>", "<b>", "<c>"])
    assert kit.resize_vocab(model, tokenizer) == kit.resize_vocab(model, tokenizer) == 320
    torch.testing.assert_close(logits(model)[..., :VOCAB], before, rtol=0, atol=1e-6)
    old, new = model.get_input_embeddings()(torch.arange(320, device=model.device)).split(VOCAB)
    assert (
        0.01 < (new - old.mean(dim=0)).std() / old.std() < 0.2
        and logits(model, token_ids(1, 1)).shape[-1] == 320
    )
    assert (model.lm_head.weight is model.model.embed_tokens.weight) == tied
    model.save_pretrained(tmp_path)
    assert torch.equal(logits(kit.load_model(tmp_path)), logits(model))


def test_a_head_with_an_adapter_is_refused_before_anything_grows():
    tuned, tokenizer = kit.add_lora(tiny_model(), targets="lm_head"), tiny_tokenizer()
    tokenizer.add_tokens(["<a>", "<b>", "<c>"])
    with pytest.raises(kit.KitError, match="before adding an adapter"):
        kit.resize_vocab(tuned, tokenizer)
    assert len(tuned.get_input_embeddings().weight) == tuned.config.vocab_size == VOCAB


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
    assert len(kit.repair_tokenizer(tokenizer)) == 2 and kit.repair_tokenizer(tokenizer) == []
    for side, mask in (("left", [0, 1]), ("right", [1, 0])):
        tokenizer.padding_side = side
        assert tokenizer.pad({"input_ids": [[5], [5, 6]]})["attention_mask"][0] == mask
