"""Every way to train: it learns, leaves the rest alone, and comes back from its folder."""

import json

import peft
import pytest
import torch
from transformers import AutoModelForCausalLM, Trainer, TrainingArguments

import kit
from tests.tiny import (
    DEVICE,
    FAMILIES,
    FURTHER_FAMILIES,
    assert_identical,
    assert_same_logits,
    logits,
    tiny_model,
    tiny_tokenizer,
    token_ids,
)

IDS = token_ids(2, 12)
PATHS = {
    "lora": (None, kit.add_lora),
    "qlora int4": ("int4", kit.add_lora),
    "qlora nf4": ("nf4", kit.add_lora),
    "shifted lora": (
        None,
        lambda model: kit.shift_attention(model) and kit.add_lora(model, train_norms=True),
    ),
    "embeddings": (None, lambda model: kit.add_lora(model, train_embeddings=True)),
    "prompt": (None, lambda model: kit.add_prompt(model, length=3)),
    "deep prompt": ("int8", lambda model: kit.add_prompt(model, length=3, deep=True)),
}


def train(model, loss=lambda model: model(input_ids=IDS, labels=IDS).loss, steps=5):
    optimizer = torch.optim.Adam(
        [weight for weight in model.parameters() if weight.requires_grad], lr=0.01
    )
    losses = []
    for _ in range(steps):
        optimizer.zero_grad()
        losses.append(loss(model.train()))
        losses[-1].backward()
        optimizer.step()
    model.eval()
    return [one.item() for one in losses]


def value_loss(model):
    return (model(IDS).values - IDS / 100).square().mean()


def gradients(model, loss, checkpointing):
    kit.prepare_for_training(model, checkpointing=checkpointing)
    runs = []
    with model.get_submodule(
        next(n for n, _ in model.named_modules() if n.endswith("1.mlp"))
    ).register_forward_pre_hook(lambda *_: runs.append(1)):
        found = torch.autograd.grad(
            loss(model.train()), [w for w in model.parameters() if w.requires_grad]
        )
    assert len(runs) == 1 + checkpointing
    return found


@pytest.mark.parametrize("path", [*PATHS, "value head"])
def test_it_learns_spares_frozen_weights_and_checkpoints_exactly(folder, path):
    scheme, add = PATHS.get(
        path, (None, lambda model: kit.add_value_head(kit.add_lora(model), dropout=0))
    )
    loss = (
        value_loss if path == "value head" else lambda model: model(input_ids=IDS, labels=IDS).loss
    )
    model = add(kit.load_model(folder, quantize=scheme))
    kit.prepare_for_training(model)
    frozen = {
        name: weight.data.clone()
        for name, weight in model.named_parameters()
        if not weight.requires_grad
    }
    losses = train(model, loss)
    assert losses[-1] < losses[0] - 0.02 and any("q_proj" in name for name in frozen)
    assert all(
        torch.equal(model.get_parameter(name).data, weight) for name, weight in frozen.items()
    )
    torch.testing.assert_close(gradients(model, loss, True), gradients(model, loss, False))


@pytest.mark.parametrize("path", PATHS)
def test_it_comes_back_with_its_scaling_and_tokens(folder, tmp_path_factory, path):
    (scheme, add), saved = PATHS[path], tmp_path_factory.mktemp("adapter")
    model, tokenizer = kit.load(folder, quantize=scheme)
    tokenizer.add_tokens(["<a>", "<b>", "<c>"])
    kit.resize_vocab(model, tokenizer, seed=7), kit.scale_rope(model, "yarn", factor=4)
    train(tuned := add(model), steps=2)
    tuned.save_pretrained(saved)
    again, new_tokenizer = kit.load(folder, adapter=saved)
    ids = torch.tensor([new_tokenizer("x<c>yz").input_ids], device=DEVICE)
    assert ids[0, 1] == 260 and torch.equal(logits(again, ids), logits(tuned, ids))
    assert kit.read_spec(again).rope.kind == "yarn" and again.get_nb_trainable_parameters()[0] > 0
    assert (
        kit.generate(again, new_tokenizer, "ab", max_new_tokens=4).token_ids
        == kit.generate(tuned, tokenizer, "ab", max_new_tokens=4).token_ids
    )
    again.save_pretrained(saved)
    assert torch.equal(logits(kit.load_model(folder, adapter=saved), ids), logits(tuned, ids))


@pytest.mark.parametrize("family", [*FAMILIES, *FURTHER_FAMILIES])
def test_every_family_takes_lora_which_peft_reads_and_merging_keeps(tmp_path, family):
    tiny_model(family).save_pretrained(tmp_path / "base")
    train(tuned := kit.add_lora(kit.load_model(tmp_path / "base")), steps=1)
    kit.save(tuned, tmp_path / "adapter")
    expected, stock = (
        logits(tuned),
        AutoModelForCausalLM.from_pretrained(tmp_path / "base").to(DEVICE),
    )
    assert (logits(stock) - expected).abs().max() > 0.1
    assert torch.equal(
        logits(peft.PeftModel.from_pretrained(stock, tmp_path / "adapter")), expected
    )
    assert torch.equal(
        logits(kit.load_model(tmp_path / "base", adapter=tmp_path / "adapter")), expected
    )
    assert_same_logits(logits(kit.merge_adapter(tuned)), expected)


@pytest.mark.parametrize(
    ("family", "scheme"), [("llama", "int4"), ("llama", "nf4"), ("mixtral", "int8")]
)
def test_a_small_update_survives_merging_into_packed_weights(tmp_path, family, scheme):
    kit.quantize(model := tiny_model(family, tie_word_embeddings=True), scheme)
    before, tuned = logits(model), kit.add_lora(model)
    for name, weight in tuned.named_parameters():
        if "lora_B" in name:
            torch.nn.init.normal_(weight, std=5e-4)
    expected = logits(tuned)
    kit.merge_adapter(tuned).save_pretrained(tmp_path)
    merged = AutoModelForCausalLM.from_pretrained(tmp_path).to(DEVICE)
    assert (logits(merged) - expected).abs().max() < 0.02 * (before - expected).abs().max()


def test_a_tied_model_through_growing_training_merging_and_saving(tmp_path):
    tiny_model(tie_word_embeddings=True).save_pretrained(tmp_path / "base")
    model, tokenizer = kit.load_model(tmp_path / "base"), tiny_tokenizer()
    tokenizer.add_tokens(["<a>", "<b>", "<c>"])
    kit.resize_vocab(model, tokenizer)
    untrained = logits(model)
    train(tuned := kit.add_lora(model, train_embeddings=True))
    tuned.save_pretrained(tmp_path / "adapter")
    expected = logits(tuned)
    assert torch.equal(
        logits(kit.load_model(tmp_path / "base", adapter=tmp_path / "adapter")), expected
    )
    rounded = logits(
        kit.load_model(tmp_path / "base", adapter=tmp_path / "adapter", quantize="int8")
    )
    assert 0 < (rounded - expected).norm() < 0.1 * (untrained - expected).norm()
    assert_same_logits(logits(merged := kit.merge_adapter(tuned)), expected)
    merged.save_pretrained(tmp_path / "merged")
    again = kit.load_model(tmp_path / "merged")
    assert (
        torch.equal(logits(again), logits(merged))
        and again.lm_head.weight is again.model.embed_tokens.weight
    )


def test_it_runs_under_trainer(folder, tmp_path_factory):
    model, output = kit.load_model(folder), tmp_path_factory.mktemp("run")
    (
        kit.scale_rope(model, "linear", factor=2),
        kit.shift_attention(model),
        kit.prepare_for_training(model),
    )
    settings = {
        "per_device_train_batch_size": 1,
        "gradient_accumulation_steps": 2,
        "learning_rate": 0.01,
    }
    arguments = TrainingArguments(
        output, max_steps=6, save_steps=6, dataloader_pin_memory=False, report_to=[], **settings
    )
    rows = [{"input_ids": ids, "labels": ids, "unused": 0} for ids in IDS.tolist()]
    trainer = Trainer(
        tuned := kit.add_lora(model), arguments, train_dataset=rows, eval_dataset=rows
    )
    before = trainer.evaluate()["eval_loss"]
    assert before == pytest.approx(kit.loss_by_position(tuned, IDS).mean().item(), rel=1e-5)
    trainer.train()
    assert trainer.evaluate()["eval_loss"] < before - 0.1
    assert_identical(
        logits(kit.load_model(folder, adapter=output / "checkpoint-6")), logits(tuned.eval())
    )


@pytest.mark.parametrize("family", ["llama", "gpt_neox"])
def test_a_deep_prompt_adds_a_slice_at_each_block_and_only_once(family):
    tuned, stock = (
        kit.add_prompt(tiny_model(family, max_position_embeddings=64), length=3, deep=True),
        tiny_model(family),
    )
    table = (
        torch.nn.init.normal_(tuned.prompt_encoder["default"].embedding.weight)
        .detach()
        .view(3, 2, 64)
    )
    embedded = torch.cat([table[None, :, 0], stock.get_input_embeddings()(IDS[:1])], dim=1)
    stock.base_model.layers[0].register_forward_hook(
        lambda _, __, out: torch.cat([out[:, :3] + table[:, 1], out[:, 3:]], 1)
    )
    assert_same_logits(logits(tuned, IDS[:1]), logits(stock, {"inputs_embeds": embedded}))
    with tuned.disable_adapter():
        assert_same_logits(logits(tuned), logits(tiny_model(family)))

    tokenizer, prompts = tiny_tokenizer(), ["a", "a longer one"]
    for prompt, out in zip(
        prompts, kit.generate(tuned, tokenizer, prompts, max_new_tokens=6), strict=True
    ):
        ids = torch.tensor([tokenizer(prompt).input_ids + out.token_ids], device=DEVICE)
        assert logits(tuned, ids)[0, -7:-1].argmax(dim=-1).tolist() == out.token_ids


@pytest.mark.parametrize(
    "add", [kit.add_prompt, lambda model: kit.add_lora(model, train_embeddings=True)]
)
def test_adding_again_starts_from_the_base(add):
    train(add(model := tiny_model()), steps=1)
    with pytest.warns(kit.KitWarning, match="replaces"):
        assert torch.equal(logits(kit.add_lora(model)), logits(tiny_model()))


@pytest.mark.parametrize("add", [kit.add_lora, kit.add_prompt])
def test_a_loaded_adapter_is_not_discarded_for_a_new_one(folder, add):
    train(tuned := add(kit.load_model(folder)), steps=1)
    kit.save(tuned, folder / "adapter")
    loaded = kit.load_model(folder, adapter=folder / "adapter")
    with pytest.raises(kit.KitError, match="loaded with an adapter"):
        kit.add_lora(loaded)
    assert torch.equal(logits(loaded), logits(tuned))
    if add is kit.add_lora:
        assert_same_logits(logits(kit.add_lora(kit.merge_adapter(loaded))), logits(tuned))


@pytest.mark.parametrize("with_lora", [False, True])
def test_a_value_head_saves_and_reloads(folder, tmp_path_factory, with_lora):
    model, saved = kit.load_model(folder), tmp_path_factory.mktemp("values")
    train(
        valued := kit.add_value_head(kit.add_lora(model) if with_lora else model),
        value_loss,
        steps=2,
    )
    valued.tie_weights()
    assert (
        valued.get_input_embeddings() is model.model.embed_tokens
        and valued(IDS).values.shape == IDS.shape
    )
    assert hasattr(valued, "create_or_update_model_card") == with_lora
    valued.save_pretrained(saved)
    assert (saved / "model.safetensors").exists() != with_lora
    base = kit.load_model(folder, adapter=saved) if with_lora else kit.load_model(saved)
    assert torch.equal(kit.add_value_head(base, saved)(IDS).values, valued(IDS).values)
    (saved / "value_head.safetensors").unlink()
    with pytest.raises(kit.KitError, match="has no value_head"):
        kit.add_value_head(base, saved)


def test_bad_adapters_are_named_and_a_failed_save_loses_nothing(
    folder, tmp_path_factory, monkeypatch
):
    saved, other = tmp_path_factory.mktemp("adapter"), tmp_path_factory.mktemp("other")
    (tuned := kit.add_lora(kit.load_model(folder))).save_pretrained(saved)
    files = {path: path.read_bytes() for path in saved.iterdir()}
    train(tuned, steps=1)
    with pytest.raises(kit.KitError, match="must be a tokenizer"):
        kit.save(tuned, saved, tokenizer="not one")
    assert {path: path.read_bytes() for path in saved.iterdir()} == files

    for changes in (
        {"num_hidden_layers": 3},
        {"num_hidden_layers": 1},
        {"hidden_size": 32},
        {"vocab_size": 300},
    ):
        tiny_model(**changes).save_pretrained(other)
        with pytest.raises(kit.KitError, match=saved.name):
            kit.load_model(other, adapter=saved)
    with pytest.raises(kit.KitError, match="not an adapter"):
        kit.load(folder, adapter=other)
    (saved / "kit_adapter.json").write_text(json.dumps({"version": 3}))
    with pytest.raises(kit.KitError, match="later version"):
        kit.load(folder, adapter=saved)
    with pytest.raises(kit.KitError, match="qproj"):
        kit.add_lora(tiny_model(), targets=["v_proj", "qproj"])
    with pytest.raises(kit.KitError, match="skip="):
        kit.add_lora(kit.load_model(folder, quantize="int8"), train_embeddings=True)
