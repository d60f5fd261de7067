"""Every way to train: it learns, leaves the rest alone, and comes back from its folder."""

import json
from functools import partial

import peft
import pytest
import torch
from transformers import AutoModelForCausalLM

import kit
from kit.model.parts import layer_stack
from tests.tiny import DEVICE, assert_same_logits, logits, tiny_model, tiny_tokenizer, token_ids
from tests.training.helpers import (
    NEW_TOKENS,
    contents,
    grown_tokenizer,
    loaded_logits,
    trainable,
)

IDS = token_ids(2, 12)


def shifted_lora(model):
    kit.shift_attention(model)
    return kit.add_lora(model, train_norms=True)


def lora_and_value_head(model):
    return kit.add_value_head(kit.add_lora(model), dropout=0)


# How the base is quantized, and what is added to it.
PATHS = {
    "lora": (None, kit.add_lora),
    "qlora int4": ("int4", kit.add_lora),
    "qlora nf4": ("nf4", kit.add_lora),
    "shifted lora": (None, shifted_lora),
    "embeddings": (None, partial(kit.add_lora, train_embeddings=True)),
    "prompt": (None, partial(kit.add_prompt, length=3)),
    "deep prompt": ("int8", partial(kit.add_prompt, length=3, deep=True)),
}


@pytest.fixture
def saved(tmp_path_factory):
    return tmp_path_factory.mktemp("saved")


def token_loss(model):
    return model(input_ids=IDS, labels=IDS).loss


def value_loss(model):
    return (model(IDS).values - IDS / 100).square().mean()


def train(model, loss_of=token_loss, steps=5):
    optimizer = torch.optim.Adam(trainable(model), lr=0.01)
    losses = []
    for _ in range(steps):
        optimizer.zero_grad()
        loss = loss_of(model.train())
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
    model.eval()
    return losses


def gradients(model, loss_of, checkpointing):
    kit.prepare_for_training(model, checkpointing=checkpointing)
    runs = []
    with layer_stack(model)[1].mlp.register_forward_pre_hook(lambda *_: runs.append(1)):
        found = torch.autograd.grad(loss_of(model.train()), trainable(model))
    assert len(runs) == (2 if checkpointing else 1)
    return found


@pytest.mark.parametrize("path", [*PATHS, "value head"])
def test_it_learns_spares_frozen_weights_and_checkpoints_exactly(path):
    scheme, add = PATHS.get(path, (None, lora_and_value_head))
    loss_of = value_loss if path == "value head" else token_loss
    model = tiny_model()
    if scheme:
        kit.quantize(model, scheme)
    model = add(model)
    kit.prepare_for_training(model)
    weights = model.named_parameters()
    frozen = {name: weight.data.clone() for name, weight in weights if not weight.requires_grad}
    assert any("q_proj" in name for name in frozen)

    losses = train(model, loss_of)
    assert losses[-1] < losses[0] - 0.02
    for name, weight in frozen.items():
        assert torch.equal(model.get_parameter(name).data, weight)
    torch.testing.assert_close(gradients(model, loss_of, True), gradients(model, loss_of, False))


@pytest.mark.parametrize("path", [path for path in PATHS if path != "lora"])
def test_it_comes_back_with_its_scaling_and_tokens(folder, saved, path):
    scheme, add = PATHS[path]
    model, tokenizer = kit.load(folder, quantize=scheme)
    tokenizer.add_tokens(NEW_TOKENS)
    kit.resize_vocab(model, tokenizer, seed=7)
    kit.scale_rope(model, "yarn", factor=4)
    tuned = add(model)
    train(tuned, steps=2)
    tuned.save_pretrained(saved)

    again, new_tokenizer = kit.load(folder, adapter=saved)
    ids = torch.tensor([new_tokenizer("x<c>yz").input_ids], device=DEVICE)
    assert ids[0, 1] == 260
    expected = logits(tuned, ids)
    assert torch.equal(logits(again, ids), expected)
    assert kit.read_spec(again).rope.kind == "yarn"
    assert trainable(again)
    generated = kit.generate(again, new_tokenizer, "ab", max_new_tokens=4)
    assert generated.token_ids == kit.generate(tuned, tokenizer, "ab", max_new_tokens=4).token_ids
    again.save_pretrained(saved)
    assert torch.equal(loaded_logits(folder, ids, adapter=saved), expected)


# One family for each layout of linear modules: separate, fused, and beside experts.
@pytest.mark.parametrize("family", ["llama", "gpt_neox", "glm", "phi3", "mixtral", "qwen2_moe"])
def test_every_layout_takes_lora_which_peft_reads_and_merging_keeps(tmp_path, saved, family):
    tiny_model(family).save_pretrained(tmp_path)
    tuned = kit.add_lora(kit.load_model(tmp_path))
    train(tuned, steps=1)
    kit.save(tuned, saved)
    expected = logits(tuned)
    stock = AutoModelForCausalLM.from_pretrained(tmp_path).to(DEVICE)
    assert (logits(stock) - expected).abs().max() > 0.1
    assert torch.equal(logits(peft.PeftModel.from_pretrained(stock, saved)), expected)
    assert torch.equal(loaded_logits(tmp_path, adapter=saved), expected)
    assert_same_logits(logits(kit.merge_adapter(tuned)), expected)


@pytest.mark.parametrize(
    ("family", "scheme"), [("llama", "int4"), ("llama", "nf4"), ("mixtral", "int8")]
)
def test_a_small_update_survives_merging_into_packed_weights(tmp_path, family, scheme):
    model = tiny_model(family, tie_word_embeddings=True)
    kit.quantize(model, scheme)
    before = logits(model)
    tuned = kit.add_lora(model)
    for name, weight in tuned.named_parameters():
        if "lora_B" in name:
            torch.nn.init.normal_(weight, std=5e-4)
    expected = logits(tuned)
    kit.merge_adapter(tuned).save_pretrained(tmp_path)
    merged = AutoModelForCausalLM.from_pretrained(tmp_path).to(DEVICE)
    assert (logits(merged) - expected).abs().max() < 0.02 * (before - expected).abs().max()


def test_a_tied_model_through_growing_training_merging_and_saving(tmp_path, saved):
    base = tmp_path / "base"
    tiny_model(tie_word_embeddings=True).save_pretrained(base)
    model = kit.load_model(base)
    kit.resize_vocab(model, grown_tokenizer())
    untrained = logits(model)
    tuned = kit.add_lora(model, train_embeddings=True)
    train(tuned)
    tuned.save_pretrained(saved)
    expected = logits(tuned)
    assert torch.equal(loaded_logits(base, adapter=saved), expected)
    rounded = loaded_logits(base, adapter=saved, quantize="int8")
    assert 0 < (rounded - expected).norm() < 0.1 * (untrained - expected).norm()

    merged = kit.merge_adapter(tuned)
    assert_same_logits(logits(merged), expected)
    merged.save_pretrained(tmp_path / "merged")
    again = kit.load_model(tmp_path / "merged")
    assert torch.equal(logits(again), logits(merged))
    assert again.lm_head.weight is again.model.embed_tokens.weight


@pytest.mark.parametrize("family", ["llama", "gpt_neox"])
def test_a_deep_prompt_adds_a_slice_at_each_layer_and_only_once(family):
    tuned = kit.add_prompt(tiny_model(family, max_position_embeddings=64), length=3, deep=True)
    table = torch.nn.init.normal_(tuned.prompt_encoder["default"].embedding.weight)
    first, second = table.detach().view(3, 2, 64).unbind(dim=1)

    def add_second(module, args, out):
        return torch.cat([out[:, :3] + second, out[:, 3:]], dim=1)

    stock = tiny_model(family)
    embedded = torch.cat([first[None], stock.get_input_embeddings()(IDS[:1])], dim=1)
    with stock.base_model.layers[0].register_forward_hook(add_second):
        assert_same_logits(logits(tuned, IDS[:1]), logits(stock, {"inputs_embeds": embedded}))
    with tuned.disable_adapter():
        assert_same_logits(logits(tuned), logits(stock))

    tokenizer = tiny_tokenizer()
    prompts = ["a", "a longer one"]
    replies = kit.generate(tuned, tokenizer, prompts, max_new_tokens=6)
    for prompt, reply in zip(prompts, replies, strict=True):
        ids = torch.tensor([tokenizer(prompt).input_ids + reply.token_ids], device=DEVICE)
        assert logits(tuned, ids)[0, -7:-1].argmax(dim=-1).tolist() == reply.token_ids


@pytest.mark.parametrize("add", [kit.add_prompt, partial(kit.add_lora, train_embeddings=True)])
def test_adding_again_starts_from_the_base(add):
    model = tiny_model()
    expected = logits(model)
    train(add(model), steps=1)
    with pytest.warns(kit.KitWarning, match="replaces"):
        assert torch.equal(logits(kit.add_lora(model)), expected)


@pytest.mark.parametrize("add", [kit.add_lora, kit.add_prompt])
def test_a_loaded_adapter_is_not_discarded_for_a_new_one(folder, saved, add):
    tuned = add(kit.load_model(folder))
    train(tuned, steps=1)
    kit.save(tuned, saved)
    loaded = kit.load_model(folder, adapter=saved)
    with pytest.raises(kit.KitError, match="loaded with an adapter"):
        kit.add_lora(loaded)
    assert torch.equal(logits(loaded), logits(tuned))
    if add is kit.add_lora:
        assert_same_logits(logits(kit.add_lora(kit.merge_adapter(loaded))), logits(tuned))


@pytest.mark.parametrize("with_lora", [False, True])
def test_a_value_head_saves_and_reloads(folder, saved, with_lora):
    model = kit.load_model(folder)
    valued = kit.add_value_head(kit.add_lora(model) if with_lora else model)
    train(valued, value_loss, steps=2)
    valued.tie_weights()
    assert valued.get_input_embeddings() is model.model.embed_tokens
    assert valued(IDS).values.shape == IDS.shape
    assert hasattr(valued, "create_or_update_model_card") == with_lora

    valued.save_pretrained(saved)
    assert (saved / "model.safetensors").exists() != with_lora
    base = kit.load_model(folder, adapter=saved) if with_lora else kit.load_model(saved)
    assert torch.equal(kit.add_value_head(base, saved)(IDS).values, valued(IDS).values)
    (saved / "value_head.safetensors").unlink()
    with pytest.raises(kit.KitError, match="has no value_head"):
        kit.add_value_head(base, saved)


def test_a_failed_save_loses_nothing(saved):
    tuned = kit.add_lora(tiny_model())
    tuned.save_pretrained(saved)
    files = contents(saved)
    train(tuned, steps=1)
    with pytest.raises(kit.KitError, match="must be a tokenizer"):
        kit.save(tuned, saved, tokenizer="not one")
    assert contents(saved) == files


def test_an_adapter_for_another_model_is_named(tmp_path, saved):
    kit.add_lora(tiny_model()).save_pretrained(saved)
    others = [("num_hidden_layers", 3), ("num_hidden_layers", 1), ("hidden_size", 32)]
    for key, value in [*others, ("vocab_size", 300)]:
        tiny_model(**{key: value}).save_pretrained(tmp_path)
        with pytest.raises(kit.KitError, match=saved.name):
            kit.load_model(tmp_path, adapter=saved)


def test_a_folder_that_cannot_be_read_as_an_adapter_is_named(folder, saved):
    with pytest.raises(kit.KitError, match="not an adapter"):
        kit.load(folder, adapter=folder)
    kit.add_lora(tiny_model()).save_pretrained(saved)
    (saved / "kit_adapter.json").write_text(json.dumps({"version": 3}))
    with pytest.raises(kit.KitError, match="later version"):
        kit.load(folder, adapter=saved)


def test_a_setting_of_the_wrong_type_is_named_as_damage(folder, saved):
    kit.add_lora(tiny_model()).save_pretrained(saved)
    damaged = {"patches": [1], "rope": "yarn", "vocab_size": "260", "unquantized": 1}
    for key, value in damaged.items():
        (saved / "kit_adapter.json").write_text(json.dumps({"version": 2, key: value}))
        with pytest.raises(kit.KitError, match=f"{key} is"):
            kit.load_model(folder, adapter=saved)


def test_bad_requests_for_a_lora_are_named():
    model = tiny_model()
    with pytest.raises(kit.KitError, match="qproj"):
        kit.add_lora(model, targets=["v_proj", "qproj"])
    kit.quantize(model, "int8")
    with pytest.raises(kit.KitError, match="skip="):
        kit.add_lora(model, train_embeddings=True)
