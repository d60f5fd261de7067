import json
from concurrent.futures import ThreadPoolExecutor
from unittest.mock import Mock

import pytest
import torch
from transformers import AutoConfig, AutoModelForImageTextToText

import kit
from kit.devices import choose_dtype
from kit.loading import open_model, read_model
from tests.loading.helpers import editing_weights
from tests.tiny import (
    CURRENT_FAMILIES,
    DEVICE,
    SMOLLM,
    assert_same_logits,
    logits,
    tiny_config,
    tiny_model,
    tiny_tokenizer,
)


def edit_json(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


@pytest.mark.parametrize("family", ["llama", "gpt_neox"])
def test_a_sharded_folder_gives_the_model_that_was_saved(tmp_path, family):
    saved = tiny_model(family)
    saved.save_pretrained(tmp_path, max_shard_size="100KB")
    model = kit.load_model(tmp_path)
    assert type(model) is type(saved) and not model.training
    assert torch.equal(logits(model), logits(saved))


@pytest.mark.parametrize("family", [*CURRENT_FAMILIES, "gpt2", "mamba"])
def test_a_current_model_computes_what_transformers_eager_attention_does(tmp_path, family):
    saved = tiny_model(family, attention="eager")
    saved.save_pretrained(tmp_path)
    assert_same_logits(logits(kit.load_model(tmp_path)), logits(saved))


@pytest.mark.parametrize(
    ("wrapper", "text"), [("llama4", "llama4_text"), ("mistral3", "mistral"), ("llava", "llama")]
)
def test_the_text_decoder_of_a_multimodal_checkpoint(tmp_path, wrapper, text):
    vision = {
        "num_hidden_layers": 1,
        "hidden_size": 16,
        "intermediate_size": 16,
        "num_attention_heads": 2,
        "image_size": 8,
        "patch_size": 4,
    }
    if wrapper == "llama4":
        vision |= {"projector_input_dim": 16, "projector_output_dim": 16, "vision_output_dim": 16}
    text_config = tiny_config(text).to_dict()
    config = AutoConfig.for_model(wrapper, text_config=text_config, vision_config=vision)
    saved = AutoModelForImageTextToText.from_config(config).to(DEVICE).eval()
    saved.save_pretrained(tmp_path)
    tiny_tokenizer().save_pretrained(tmp_path)
    model, tokenizer = kit.load(tmp_path)
    assert model.generation_config.pad_token_id == tokenizer.pad_token_id
    assert kit.read_spec(tmp_path).num_parameters == model.num_parameters()
    for one in (model, kit.load_model(tmp_path, stream=True)):
        assert_same_logits(logits(one), logits(saved))


@pytest.mark.parametrize("options", [{}, {"layers": 2}, {"stream": True}], ids=str)
def test_two_saves_in_one_folder_are_refused_but_an_index_alone_is_not(folder, options):
    other = tiny_model(hidden_act="relu", initializer_range=0.3)
    other.save_pretrained(folder / "new", max_shard_size="100KB")
    for path in (folder / "new").glob("model*"):
        path.rename(folder / path.name)
    both = r"both model\.safetensors and model\.safetensors\.index\.json"
    with pytest.raises(kit.KitError, match=both):
        kit.load_model(folder, **options)
    tiny_model().save_pretrained(folder)  # which removes the shards, and leaves their index
    assert_same_logits(logits(kit.load_model(folder, **options)), logits(tiny_model()))


@pytest.mark.parametrize("options", [{}, {"layers": 2}], ids=str)
def test_a_weight_file_that_the_config_names(folder, options):
    (folder / "model.safetensors").rename(folder / "mine.safetensors")
    with pytest.raises(kit.KitError, match=r"no weights.*mine\.safetensors"):
        kit.load_model(folder, **options)
    edit_json(folder / "config.json", transformers_weights="mine.safetensors")
    assert_same_logits(logits(kit.load_model(folder, **options)), logits(tiny_model()))


@pytest.mark.parametrize("load", [kit.load, kit.load_model, kit.read_spec, kit.load_tokenizer])
@pytest.mark.parametrize(
    ("file", "source", "message"),
    [
        ("run/adapter_config.json", "run", r"is an adapter.*kit\.load\('base/model', adapter="),
        ("model.gguf", "model.gguf", "GGUF"),
        ("weights/model.gguf", "weights", "GGUF"),
        ("models--a--b/snapshots/0/config.json", "models--a--b", "cache.*'a/b'.*snapshots"),
        ("one/model.safetensors", "one/model.safetensors", "weight file. Give its folder"),
        ("none", "https://example.org/a/b/tree/main", "URL.*'a/b'"),
    ],
)
def test_a_source_of_another_kind_is_named_for_what_it_is(tmp_path, load, file, source, message):
    (tmp_path / file).parent.mkdir(parents=True, exist_ok=True)
    (tmp_path / file).write_text(json.dumps({"base_model_name_or_path": "base/model"}))
    with pytest.raises(kit.KitError, match=message):
        load(source if "//" in source else tmp_path / source)


def test_an_adapter_beside_the_weights_is_applied_once_with_its_scaling(folder):
    model = kit.load_model(folder)
    kit.scale_rope(model, "linear", factor=2)
    tuned = kit.add_lora(model).eval()
    for weight in tuned.parameters():
        if weight.requires_grad:
            torch.nn.init.normal_(weight, std=0.1)
    kit.save(tuned, folder / "adapter")
    for path in (folder / "adapter").iterdir():
        path.rename(folder / path.name)
    assert_same_logits(logits(kit.load_model(folder)), logits(tuned))
    with pytest.raises(kit.KitError, match="holds an adapter"):
        kit.load_blocks(folder, 0)


@pytest.mark.parametrize("kind", ["linear", "dynamic"])
def test_a_tokenizer_truncates_at_the_scaled_length(tmp_path, kind):
    base = tmp_path / "base"
    tiny_model().save_pretrained(base)
    tiny_tokenizer(model_max_length=16).save_pretrained(base)
    model, tokenizer = kit.load(base)
    kit.scale_rope(model, kind, factor=4)
    kit.save(model, tmp_path / "whole", tokenizer=tokenizer)
    kit.save(kit.add_lora(model), tmp_path / "adapter")
    _, from_adapter = kit.load(base, adapter=tmp_path / "adapter")
    from_whole = kit.load_tokenizer(tmp_path / "whole")
    for one, length in [(tokenizer, 16), (from_adapter, 64), (from_whole, 64)]:
        assert len(one("x" * 99, truncation=True).input_ids) == length


def test_under_zero_3_there_is_no_device_map(folder, monkeypatch):
    load_whole = Mock(wraps=read_model.load_whole)
    monkeypatch.setattr(read_model, "load_whole", load_whole)
    monkeypatch.setattr(open_model, "is_deepspeed_zero3_enabled", lambda: True)
    monkeypatch.setattr(open_model, "choose_device", lambda _: torch.device("cuda"))
    kit.load_model(folder)
    assert "dtype" in load_whole.call_args.kwargs
    assert "device_map" not in load_whole.call_args.kwargs
    with pytest.raises(kit.KitError, match="ZeRO-3"):
        kit.load_model(folder, device_map="auto")


def test_a_pickled_checkpoint(folder):
    path = folder / "pytorch_model.bin"
    torch.save(tiny_model().state_dict(), path)
    (folder / "model.safetensors").unlink()
    assert torch.equal(logits(kit.load_model(folder)), logits(tiny_model()))
    path.write_bytes(path.read_bytes()[:9000])
    with pytest.raises(kit.KitError, match=r"pytorch_model\.bin is cut short"):
        kit.load_model(folder)


def test_the_report_shows_what_is_in_use(folder):
    (folder / "README.md").write_text("---\nlicense: other\nlicense_name: <b>mine</b>\n---\n")
    model, _ = kit.load(folder, dtype="bfloat16", device="cpu", attn_implementation="eager")
    report = kit.load_report(model)
    assert (report.dtype, report.device, report.attention) == ("bfloat16", "cpu", "eager")
    assert (report.licence, report.repairs) == ("<b>mine</b>", ())
    assert "&lt;b&gt;mine" in report._repr_html_()
    assert model.model.rotary_emb.inv_freq.dtype == torch.float32


def test_common_faults_are_mended_and_reported(folder, tmp_path_factory, caplog):
    tiny_tokenizer().save_pretrained(folder)
    edit_json(folder / "config.json", pad_token_id=-1, use_cache=False, pretraining_tp=2)
    edit_json(
        folder / "generation_config.json",
        do_sample=False,
        temperature=0.9,
        pad_token_id=-1,
        use_cache=False,
        repetition_penalty=1.2,
    )
    model, tokenizer = kit.load(folder)

    generation = model.generation_config
    for holder in (tokenizer, model.config, generation):
        assert holder.pad_token_id == tokenizer.eos_token_id
    assert model.config.use_cache and generation.use_cache
    assert model.config.pretraining_tp == 1
    assert generation.do_sample is False
    assert generation.temperature is None
    assert generation.repetition_penalty == 1.2

    faults = ["pad_token_id was -1", "use_cache", "pretraining_tp", "temperature=0.9"]
    for fault in [*faults, "no pad token"]:
        assert fault in repr(kit.load_report(model))
        assert fault in caplog.text
    saved = tmp_path_factory.mktemp("saved")
    model.save_pretrained(saved)
    assert kit.load_report(kit.load_model(saved)).repairs == ()


def test_a_checkpoint_with_no_end_token_gets_the_tokenizers(folder):
    model, tokenizer = kit.load(folder)
    assert model.generation_config.eos_token_id == tokenizer.eos_token_id
    assert "end token" in kit.load_report(model).notes[0]


def test_sampling_settings_that_agree_are_kept(folder):
    settings = {"temperature": 0.6, "do_sample": True, "eos_token_id": [3, 4]}
    edit_json(folder / "generation_config.json", **settings)
    generation = kit.load_model(folder).generation_config
    assert {key: getattr(generation, key) for key in settings} == settings


@pytest.mark.parametrize(
    ("name", "tensor", "message"),
    [
        ("model.layers.1.mlp.up_proj.weight", None, "lacks.*layers.1.mlp.up_proj"),
        ("lm_head.weight", None, "lacks.*lm_head"),
        ("model.norm.weight", torch.ones(3), r"norm.weight is \[3\], not \[64\]"),
        ("model.layers.0.self_attn.q_proj.bias", torch.ones(64), "q_proj.bias"),
    ],
)
def test_weights_that_do_not_match_are_named(folder, name, tensor, message):
    with editing_weights(folder) as weights:
        if tensor is None:
            del weights[name]
        else:
            weights[name] = tensor
    with pytest.raises(kit.KitError, match=message):
        kit.load(folder)


def test_layers_that_an_override_cuts_are_noted(folder):
    model = kit.load_model(folder, overrides={"num_layers": 1})
    assert len(model.model.layers) == 1 and "layers.1" in kit.load_report(model).notes[0]


@pytest.mark.parametrize(
    "damage", [lambda path: path.unlink(), lambda path: path.write_bytes(path.read_bytes()[:-9])]
)
def test_a_damaged_shard_is_named(tmp_path, damage):
    tiny_model().save_pretrained(tmp_path, max_shard_size="100KB")
    shard = sorted(tmp_path.glob("*.safetensors"))[1]
    damage(shard)
    with pytest.raises(kit.KitError, match=shard.name):
        kit.load_model(tmp_path)


def test_a_folder_with_no_tokenizer(tmp_path):
    tiny_model().save_pretrained(tmp_path)
    with pytest.raises(kit.KitError, match=r"no tokenizer\.json"):
        kit.load(tmp_path)


def test_a_folder_with_only_a_tokenizer(tmp_path):
    tiny_tokenizer().save_pretrained(tmp_path)
    assert kit.load_tokenizer(tmp_path).pad_token == "</s>"


def test_a_checkpoints_code_is_never_run(folder):
    (folder / "custom.py").write_text("raise SystemExit('ran')")
    auto_map = {"AutoConfig": "custom.C", "AutoModelForCausalLM": "custom.M"}
    edit_json(folder / "config.json", auto_map=auto_map)
    model, _ = kit.load(folder)
    assert "not run" in kit.load_report(model).notes[0]


def test_a_config_with_a_byte_order_mark_loads(folder):
    (folder / "config.json").write_text((folder / "config.json").read_text(), encoding="utf-16")
    assert torch.equal(logits(kit.load(folder)[0]), logits(tiny_model()))


def test_two_loads_at_once(folder):
    dtypes = [torch.float32, torch.bfloat16] * 2
    with ThreadPoolExecutor(4) as pool:
        models = list(pool.map(lambda dtype: kit.load_model(folder, dtype=dtype), dtypes))
    for model, dtype in zip(models, dtypes, strict=True):
        assert {weight.dtype for weight in model.parameters()} == {dtype}
    assert torch.get_default_dtype() == torch.float32


@pytest.mark.parametrize(
    ("saved", "device", "capability", "expected"),
    [
        ("bfloat16", "cpu", None, torch.float32),
        ("bfloat16", "cuda", (8, 0), torch.bfloat16),
        ("bfloat16", "cuda", (7, 5), torch.float32),
        ("float16", "cuda", (7, 5), torch.float16),
        (None, "cuda", (9, 0), torch.float32),
    ],
)
def test_the_automatic_dtype(monkeypatch, saved, device, capability, expected):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: capability)
    assert choose_dtype("auto", saved, torch.device(device)) == expected


@pytest.mark.parametrize(
    "option",
    [{"dtype": "int8"}, {"device": "gpu"}, {"device": "cuda:99"}, {"attn_implementation": "fast"}],
)
def test_bad_options_are_named(folder, option):
    with pytest.raises(kit.KitError, match=next(iter(option.values()))):
        kit.load(folder, **option)


@pytest.mark.hub
def test_the_licence_comes_from_the_hub(real_model):
    assert kit.load_report(real_model(SMOLLM)[0]).licence == "apache-2.0"
