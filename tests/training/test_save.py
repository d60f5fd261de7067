"""Whatever is saved loads with the same logits, and a save never costs an older one."""

import os
import signal
import warnings
from contextlib import contextmanager
from functools import partial

import peft
import pytest
import torch
from hypothesis import example, given, settings
from hypothesis import strategies as st
from transformers import AutoModelForCausalLM

import kit
from tests.tiny import DEVICE, assert_same_logits, logits, tiny_model, tiny_tokenizer, token_ids
from tests.training.helpers import contents, loaded_logits, pretend_training, trained_lora


@pytest.fixture
def saved(tmp_path_factory):
    return tmp_path_factory.mktemp("saved")


def grow(model, tokenizer):
    tokenizer.add_tokens([f"<{number}>" for number in range(len(tokenizer), len(tokenizer) + 70)])
    kit.resize_vocab(model, tokenizer)


STEPS = {
    "scale": lambda model: kit.scale_rope(model, "yarn", factor=4),
    "int8": partial(kit.quantize, scheme="int8"),
    "int4": partial(kit.quantize, scheme="int4"),
    "int4 in part": partial(kit.quantize, scheme="int4", skip=["layers.0", "lm_head"]),
    "nf4": partial(kit.quantize, scheme="nf4"),
    "lora": trained_lora,
    "lora on the head": partial(trained_lora, targets="lm_head"),
    "lora on the embedding": partial(trained_lora, targets=["embed_tokens", "q_proj"]),
    "lora and embeddings": partial(trained_lora, train_embeddings=True, train_norms=True),
    "prompt": lambda model: pretend_training(kit.add_prompt(model, length=2, deep=True)),
    "prepare": kit.prepare_for_training,
    "merge": kit.merge_adapter,
}
BASES = {"untied": "llama", "tied": "llama", "moe": "mixtral"}


@pytest.fixture(scope="module")
def bases(tmp_path_factory):
    folders = {name: tmp_path_factory.mktemp(name) for name in BASES}
    for name, family in BASES.items():
        model = tiny_model(family, tie_word_embeddings=name == "tied")
        kit.save(model, folders[name], tokenizer=tiny_tokenizer(pad_token="<pad>"))
    return folders


def assert_comes_back_or_is_refused(model, tokenizer, base, folder):
    files = contents(folder)
    try:
        kit.save(model, folder, tokenizer=tokenizer)
    except kit.KitError as error:
        assert "and then quantized" in str(error)
        assert contents(folder) == files
        return
    is_adapter = isinstance(model, peft.PeftModel)
    loaded, its_tokenizer = kit.load(base, adapter=folder) if is_adapter else kit.load(folder)
    ids = token_ids(1, 21)
    ids[0, -1] = min(len(tokenizer), model.config.vocab_size) - 1  # the newest token
    assert_same_logits(logits(loaded, ids), logits(model, ids))
    assert len(its_tokenizer) == len(tokenizer)
    assert (folder / "notes.txt").read_text() == "mine"


@pytest.mark.filterwarnings("ignore")
@settings(max_examples=5)
@given(
    st.sampled_from(list(BASES)),
    st.lists(st.sampled_from([*STEPS, "resize"]), min_size=2, max_size=5),
)
@example("tied", ["lora on the head", "merge", "lora"])
@example("tied", ["resize", "lora on the embedding", "merge", "resize", "lora"])
@example("untied", ["lora and embeddings", "int8", "lora"])
@example("moe", ["int4 in part", "lora"])
@example("tied", ["resize", "int4", "lora", "prepare", "merge", "prompt"])
@example("moe", ["lora", "merge", "int8", "lora"])
def test_any_sequence_of_changes_loads_with_the_same_logits_or_is_refused(
    bases, tmp_path_factory, base, steps
):
    model, tokenizer = kit.load(bases[base])
    changes = STEPS | {"resize": partial(grow, tokenizer=tokenizer)}
    folders = {kind: tmp_path_factory.mktemp(kind) for kind in ("model", "adapter")}
    for folder in folders.values():
        (folder / "notes.txt").write_text("mine")
    for step in steps:
        before = logits(model)
        try:
            result = changes[step](model)
        except kit.KitError:
            assert torch.equal(logits(model), before)
            continue
        if isinstance(result, torch.nn.Module):
            model = result
        if step == "merge":
            assert_same_logits(logits(model), before)
        kind = "adapter" if isinstance(model, peft.PeftModel) else "model"
        assert_comes_back_or_is_refused(model, tokenizer, bases[base], folders[kind])


@contextmanager
def full_disk():
    resource = pytest.importorskip("resource")
    handler = signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    soft, hard = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (20_000, hard))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, (soft, hard))
        signal.signal(signal.SIGXFSZ, handler)


@pytest.mark.parametrize("wrap", [lambda model: model, kit.add_lora, kit.add_value_head])
def test_a_full_disk_leaves_the_older_save(tmp_path, wrap):
    model = wrap(tiny_model())
    kit.save(model, tmp_path)
    files = contents(tmp_path)
    for folder in (tmp_path, tmp_path / "new"):
        with pytest.raises(kit.KitError, match="as they were"), full_disk():
            kit.save(model, folder)
        assert contents(tmp_path) == files


def test_an_older_models_files_go_and_the_users_stay(folder):
    tiny_model().save_pretrained(folder, max_shard_size="100KB")
    mine = {
        "README.md": b"card",
        "model_notes.json": b"{}",
        "optimizer.bin": b"state",
        "model.bin": b"other",
    }
    for name, data in (mine | {"pytorch_model.bin": b"stale"}).items():
        (folder / name).write_bytes(data)
    tokenizer_files = {"tokenizer.json", "tokenizer_config.json"}
    model_files = {"config.json", "generation_config.json", "model.safetensors"}
    for model, expected in [
        (tiny_model(), model_files | tokenizer_files),  # the tokenizer still fits
        (tiny_model(vocab_size=300), model_files),
        (kit.add_value_head(tiny_model()), model_files | {"value_head.safetensors"}),
    ]:
        kit.save(model, folder)
        assert contents(folder).keys() == expected | mine.keys()
        assert mine.items() <= contents(folder).items()


def test_a_model_saves_over_its_own_folder_but_its_adapter_does_not(folder):
    model = kit.load_model(folder)
    kit.scale_rope(model, "linear", factor=4)
    expected = logits(model)
    kit.save(model, folder)
    assert torch.equal(logits(kit.load(folder)[0]), expected)
    assert torch.equal(logits(model), expected)
    with pytest.raises(kit.KitError, match="holds the model that this adapter needs"):
        kit.save(kit.add_lora(model), folder)


def test_an_older_adapters_files_do_not_win(folder, saved):
    older = tiny_model()
    grow(older, tiny_tokenizer())
    kit.add_lora(older).save_pretrained(saved)
    model, tokenizer = kit.load(folder)
    tuned = trained_lora(model)
    tuned.save_pretrained(saved, safe_serialization=False)
    loaded, its_tokenizer = kit.load(folder, adapter=saved)
    assert len(its_tokenizer) == len(tokenizer)
    assert torch.equal(logits(loaded), logits(tuned))

    tokenizer.save_pretrained(saved)
    tuned.save_pretrained(saved)
    assert (saved / "tokenizer.json").exists()  # this one is the user's


@pytest.mark.parametrize(
    "steps", [["merge"], ["lora"], ["prompt"], ["int8", "merge"]], ids=", ".join
)
def test_a_used_up_adapter_does_not_overwrite_its_save(saved, steps):
    model = tiny_model()
    *before, use_up = steps
    for step in before:
        STEPS[step](model)
    tuned = trained_lora(model)
    tuned.save_pretrained(saved)
    files = contents(saved)
    with warnings.catch_warnings(action="ignore"):
        STEPS[use_up](tuned)
    saves = (partial(tuned.save_pretrained, saved), partial(kit.save, tuned, saved))
    for again in (*saves, partial(kit.merge_adapter, tuned)):
        with pytest.raises(kit.KitError, match="no longer in its model"):
            again()
    assert contents(saved) == files


def test_the_model_under_a_lora_saves_the_adapter_or_refuses(folder, saved):
    model = kit.load_model(folder)
    tuned = trained_lora(model)
    with pytest.raises(kit.KitError, match=r"kit\.save"):
        model.save_pretrained(saved)
    kit.save(model, saved)
    assert torch.equal(loaded_logits(folder, adapter=saved), logits(model))

    tuned.merge_and_unload().save_pretrained(folder / "whole")
    whole = AutoModelForCausalLM.from_pretrained(folder / "whole").to(DEVICE)
    assert torch.equal(logits(whole), logits(model))
    second = pretend_training(kit.add_lora(model), seed=2)
    kit.save(second, saved)
    assert torch.equal(loaded_logits(folder, adapter=saved), logits(second))


def test_weights_that_the_user_unfroze_are_saved_with_the_adapter(folder, saved):
    model = kit.load_model(folder)
    tuned = kit.add_lora(model)
    model.model.norm.requires_grad_()
    kit.save(pretend_training(tuned), saved)
    assert torch.equal(loaded_logits(folder, adapter=saved), logits(tuned))
    (saved / "base_weights.safetensors").unlink()
    with pytest.raises(kit.KitError, match="lacks base_weights"):
        kit.load_model(folder, adapter=saved)


def test_each_patch_of_a_users_own_is_named_and_left_out(tmp_path):
    def window(batch, head, query, key):
        return query - key < 4

    for kind, model in {"whole": tiny_model(), "adapter": kit.add_lora(tiny_model())}.items():
        kit.scale_rope(model, "linear", factor=2)
        kit.use_kernels(model)
        kit.shift_attention(model)
        kit.ablate_heads(model, [(0, 1)])
        expected = logits(model)
        kit.edit_attention(model, mask_mod=window, name="window")
        with pytest.warns(kit.KitWarning) as caught:
            kit.save(model, tmp_path / kind)
        assert [str(one.message).split("'")[1] for one in caught] == ["window"]
        assert {one.filename for one in caught} == {__file__}
    assert_same_logits(loaded_logits(tmp_path / "whole"), expected)


def test_a_trained_moe_is_saved_ready_to_generate(tmp_path):
    model = tiny_model("mixtral")
    kit.prepare_for_training(model)
    kit.save(model, tmp_path)
    assert model.config.output_router_logits
    loaded = AutoModelForCausalLM.from_pretrained(tmp_path).to(DEVICE)
    assert loaded.config.use_cache
    assert not loaded.config.output_router_logits
    ids = token_ids(2, 4)
    generated = loaded.generate(ids, attention_mask=torch.ones_like(ids), max_new_tokens=2)
    assert generated.shape == (2, 6)


def test_what_could_not_be_loaded_is_refused_before_anything_is_written(folder):
    target = folder / "new"
    llama4 = tiny_model("llama4_text")
    kit.quantize(llama4, "nf4")
    blocks = kit.load_blocks(folder, range(2), parts=["embedding", "norm", "head"])
    for model, where, message in [
        (llama4, target, "Llama4TextExperts"),
        (kit.load_model(folder, stream=True), target, "streamed"),
        (blocks, target, "load_blocks cannot be saved"),
        (tiny_model().model, target, "no LM head"),
        (str(target), tiny_model(), "Expected a transformers"),
        (tiny_model(), folder / "config.json", "path of a folder"),
    ]:
        with pytest.raises(kit.KitError, match=message):
            kit.save(model, where)
        assert not target.exists()


@pytest.mark.parametrize("family", ["llama", "gpt_neox", "mixtral"])
def test_an_adapter_saved_beside_its_trained_base_keeps_that_base(tmp_path, family):
    model = tiny_model(family)
    kit.save(model, tmp_path)
    tuned = trained_lora(model, train_norms=True)
    kit.save(tuned, tmp_path)
    assert_same_logits(loaded_logits(tmp_path), logits(tuned))


@pytest.mark.parametrize("umask", [0o022, 0o007])
def test_saved_files_follow_the_umask(tmp_path, umask):
    model = tiny_model()
    before = os.umask(umask)
    try:
        kit.save(model, tmp_path / "model")
        kit.trace(model, [3, 4, 5]).save(tmp_path / "trace")
        kit.save(kit.add_lora(model), tmp_path / "adapter")
    finally:
        os.umask(before)
    modes = {path.stat().st_mode & 0o777 for path in tmp_path.rglob("*") if path.is_file()}
    assert modes == {0o666 & ~umask}
