"""Loading from a Hub that moves, fails or cannot be reached."""

import json
import shutil

import pytest
from huggingface_hub import constants, snapshot_download
from transformers import AutoTokenizer

import kit
from tests.hub import NEW, OLD
from tests.tiny import assert_same_logits, logits, tiny_model, tiny_tokenizer

NAME = "some/model"


@pytest.fixture(scope="module")
def saves(tmp_path_factory):
    """Two sharded models, of which the old one has a tokenizer."""
    folder = tmp_path_factory.mktemp("saves")
    tiny_model().save_pretrained(folder / "old", max_shard_size="100KB")
    tiny_tokenizer(chat_template="{{ messages[0].content }}").save_pretrained(folder / "old")
    tiny_model(initializer_range=0.3).save_pretrained(folder / "new", max_shard_size="100KB")
    return folder


@pytest.fixture
def served(hub, saves, tmp_path):
    """A copy of the old model, as the only commit."""
    hub.commits[OLD] = shutil.copytree(saves / "old", tmp_path / "old")
    return hub.commits[OLD]


@pytest.mark.parametrize("options", [{}, {"layers": 2}, {"stream": True}], ids=str)
@pytest.mark.parametrize("pushed_after", ["config.json", "model-00001"])
def test_a_push_during_a_load_does_not_mix_two_commits(hub, served, saves, options, pushed_after):
    def push(path):
        if pushed_after in path:
            hub.branch = NEW

    hub.commits[NEW] = saves / "new"
    hub.after_sending = push
    model, _ = kit.load(NAME, revision="v2", token="secret", **options)
    assert_same_logits(logits(model), logits(tiny_model()))
    assert hub.branch == NEW
    assert "/resolve/v2/" in hub.sent[0]
    assert hub.tokens == {"Bearer secret"}


@pytest.mark.parametrize(
    ("name", "status"),
    [
        ("config.json", 503),
        ("config.json", 403),
        ("generation_config.json", 429),
        ("chat_template.jinja", 503),
        ("model.safetensors", 429),
        ("model.safetensors", 403),
    ],
)
def test_only_not_found_means_that_a_file_is_absent(hub, served, name, status):
    hub.failing[name] = status
    with pytest.raises(kit.KitError, match=f"Could not get {name}.*{status}"):
        kit.load(NAME, token=False)


def test_a_mirrors_bare_404_means_absent(hub, served):
    hub.failing["generation_config.json"] = 404
    assert_same_logits(logits(kit.load_model(NAME, token=False)), logits(tiny_model()))


def test_an_adapter_never_loads_without_its_scaling(hub, folder, monkeypatch):
    model = kit.load_model(folder)
    kit.scale_rope(model, "linear", factor=4)
    kit.save(kit.add_lora(model), folder / "adapter")
    hub.commits[OLD] = folder / "adapter"
    hub.failing["kit_adapter.json"] = 503
    for offline in (False, True):
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", offline)
        with pytest.raises(kit.KitError, match=r"kit_adapter\.json"):
            kit.load_model(folder, adapter=NAME, token=False)


@pytest.mark.parametrize("fill_the_cache", [kit.load, snapshot_download])
def test_a_model_in_the_cache_loads_offline(hub, served, monkeypatch, fill_the_cache):
    (served / "generation_config.json").unlink()
    fill_the_cache(NAME, token=False)
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    for options in ({}, {"layers": 2}):
        assert_same_logits(logits(kit.load(NAME, **options)[0]), logits(tiny_model()))


@pytest.mark.parametrize("name", ["deepseek-ai/DeepSeek-R1-Distill-Llama-8B", NAME])
def test_a_hub_id_gives_the_tokenizer_that_transformers_gives(hub, served, name):
    path = served / "tokenizer_config.json"
    settings = json.loads(path.read_text()) | {"tokenizer_class": "LlamaTokenizerFast"}
    path.write_text(json.dumps(settings))
    ours = kit.load_tokenizer(name, token=False)
    theirs = AutoTokenizer.from_pretrained(name, token=False)
    assert type(ours) is type(theirs)
    assert ours("a b\nc") == theirs("a b\nc")


def test_a_path_in_an_unknown_users_home_is_a_missing_source():
    with pytest.raises(kit.KitError, match="nouser"):
        kit.load("~nouser/x")


def test_a_gated_model_that_is_in_the_cache_loads_without_a_token(hub, folder):
    hub.commits[hub.branch] = folder
    expected = kit.load(NAME, token="made-up")[0].lm_head.weight
    hub.is_gated = True
    assert kit.load(NAME)[0].lm_head.weight.equal(expected)
    with pytest.raises(kit.KitError, match="is gated"):
        kit.load("other/model")


@pytest.mark.parametrize("source", ["runs/llama", "runs/llama/", "runs/a/b", "runs\\llama"])
def test_a_mistyped_folder_is_called_that_when_the_hub_is_down(hub, source):
    hub.failing = {"config.json": 500}
    with pytest.raises(kit.KitError, match=r"^There is no (file or )?folder"):
        kit.read_spec(source)
