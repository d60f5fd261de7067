import json
from functools import partial

import pytest
import torch
from transformers import AutoModelForCausalLM

import kit
from tests.foreign import write_chatglm, write_neox_13b
from tests.hub import OLD
from tests.loading.helpers import editing_weights
from tests.tiny import (
    DEVICE,
    LATENT,
    assert_same_logits,
    logits,
    padded_batch,
    tiny_config,
    tiny_model,
    tiny_multimodal,
    tiny_tokenizer,
    token_ids,
)

IDS = token_ids(2, 12)


def sharded(folder, family="llama", scheme=None, **changes):
    model = tiny_model(family, num_hidden_layers=3, **changes)
    if scheme:
        kit.quantize(model, scheme)
    model.save_pretrained(folder, max_shard_size="60KB")
    return model


# Each family has a feature of its own: fused or renamed tensors, or layers of several kinds.
FAMILIES = ["llama", "gpt_neox", "mixtral", "qwen2", "qwen2_moe", "qwen3_moe"]
WRITERS = {
    **{family: partial(sharded, family=family) for family in FAMILIES},
    "tied": partial(sharded, family="mistral", tie_word_embeddings=True),
    "chatglm": write_chatglm,
    "prefixed": partial(write_chatglm, pre_seq_len=3),
    "neox 13b": write_neox_13b,
    "packed": partial(sharded, family="mixtral", scheme="int4", tie_word_embeddings=True),
}


def shards_with(folder, *words):
    index = json.loads((folder / "model.safetensors.index.json").read_text())["weight_map"]
    return {shard for name, shard in index.items() if any(word in name for word in words)}


def assert_same_under_patches(model, whole):
    """Losses, a trace and a generation. Both models stay patched."""

    def results(one):
        kit.scale_rope(one, "yarn", factor=2)
        kit.use_kernels(one)
        kit.ablate_heads(one, [(0, 1)])
        losses = kit.loss_by_position(one, IDS)
        weights = kit.trace(one, IDS).weights(1, 1)
        reply = kit.generate(one, tiny_tokenizer(), "ab", max_new_tokens=3)
        return losses.cpu(), weights, reply.token_ids

    torch.testing.assert_close(results(model), results(whole))


@torch.no_grad()
@pytest.mark.parametrize("kind", WRITERS)
def test_chained_blocks_give_the_whole_models_logits(tmp_path, kind):
    WRITERS[kind](tmp_path)
    whole = kit.load_model(tmp_path, dtype="float32")
    load = partial(kit.load_blocks, tmp_path, dtype="float32")
    first = load(0)
    rest = load(range(1, whole.config.num_hidden_layers))
    ends = load(range(0), parts=["embedding", "norm", "head"])

    batch = padded_batch()
    mask = batch["attention_mask"]
    hidden = ends.embed(batch["input_ids"])
    for blocks in (first, rest):
        hidden = blocks(hidden, attention_mask=mask)
    assert_same_logits(ends.head(ends.norm(hidden)), logits(whole, batch), mask)

    pieces = ends.embed(IDS).split([8, 2, 2], dim=1)
    for blocks in (first, rest):
        cache = blocks.new_cache()
        pieces = [blocks(piece, cache=cache) for piece in pieces]
    assert_same_logits(ends.head(ends.norm(torch.cat(pieces, dim=1))), logits(whole, IDS))


@torch.no_grad()
@pytest.mark.parametrize("kind", ["gpt_neox", "tied", "chatglm", "packed"])
def test_each_other_part_loads_alone(tmp_path, kind):
    WRITERS[kind](tmp_path)
    whole = kit.load_model(tmp_path, dtype="float32")
    alone = partial(kit.load_blocks, tmp_path, range(0), dtype="float32")
    hidden = alone(parts="embedding").embed(IDS)
    assert torch.equal(hidden, whole.get_input_embeddings()(IDS))
    final_norm = getattr(whole.base_model, "final_layer_norm", None) or whole.base_model.norm
    assert torch.equal(alone(parts="norm").norm(hidden), final_norm(hidden))
    assert_same_logits(alone(parts="head").head(hidden), whole.get_output_embeddings()(hidden))


@pytest.mark.parametrize("kind", [kind for kind in WRITERS if kind != "packed"])
def test_a_streamed_model_holds_one_layer_and_gives_the_same(tmp_path, kind):
    WRITERS[kind](tmp_path)
    whole = kit.load_model(tmp_path, dtype="float32")
    streamed = kit.load_model(tmp_path, dtype="float32", stream=True)
    layers = streamed.base_model.layers
    counts = []

    def count_the_layers_held(*_):
        counts.append(sum(not next(layer.parameters()).is_meta for layer in layers))

    for layer in layers:
        layer.mlp.register_forward_hook(count_the_layers_held)
    torch.testing.assert_close(logits(streamed, IDS), logits(whole, IDS))
    if kind in ("tied", "prefixed"):  # each further pass reads the checkpoint again
        assert_same_under_patches(streamed, whole)
    assert set(counts) == {1}
    assert all(weight.is_meta for weight in layers.parameters())
    assert kit.load_report(streamed).device == f"{whole.device}, read as needed"


@torch.no_grad()
@pytest.mark.parametrize(
    "family", ["gemma2", "gpt_oss", "deepseek_v3", "llama4_text", "granite", "olmo", "multimodal"]
)
def test_every_way_of_loading_a_part_of_a_current_model(tmp_path, family):
    if family == "multimodal":
        whole = tiny_multimodal()
    else:
        changes = {"embedding_multiplier": 3.0} if family == "granite" else {}
        whole = tiny_model(family, attention="eager", **changes)
    whole.save_pretrained(tmp_path, max_shard_size="60KB")
    expected = whole(IDS, output_hidden_states=True)

    first = kit.load_blocks(tmp_path, 0, parts="embedding")
    last = kit.load_blocks(tmp_path, 1, parts=["norm", "head"])
    assert_same_logits(last.head(last.norm(last(first(first.embed(IDS))))), expected.logits)
    assert_same_logits(logits(kit.load_model(tmp_path, stream=True), IDS), expected.logits)
    after_one_layer = last.head(last.norm(expected.hidden_states[1]))
    assert_same_logits(logits(kit.load_model(tmp_path, layers=1), IDS), after_one_layer)


@pytest.mark.parametrize(
    ("family", "changes", "load", "message"),
    [
        ("gpt2", {}, partial(kit.load_blocks, blocks=1), "other parts.*wpe"),
        ("bamba", {"attn_layer_indices": [1]}, partial(kit.load_blocks, blocks=1), "start at 0"),
        ("qwen3_next", {}, partial(kit.load_split, ranks=2), "linear_attention layers"),
        ("minicpm3", LATENT, partial(kit.load_model, layers=1), "depends on the number of layers"),
    ],
)
def test_a_model_that_cannot_be_taken_apart_is_refused_before_any_weight_is_read(
    tmp_path, family, changes, load, message
):
    tiny_config(family, **({"num_key_value_heads": 4} | changes)).save_pretrained(tmp_path)
    with pytest.raises(kit.KitError, match=message):
        load(tmp_path)


@pytest.mark.parametrize(
    "saved", ["the embedding", "the head", "two equal weights", "two different weights"]
)
def test_every_way_of_loading_ties_as_transformers_does(tmp_path, saved):
    tiny_model().save_pretrained(tmp_path)
    tiny_config(tie_word_embeddings=True).save_pretrained(tmp_path)
    with editing_weights(tmp_path) as weights:
        if saved == "the embedding":
            del weights["lm_head.weight"]
        elif saved == "the head":
            del weights["model.embed_tokens.weight"]
        elif saved == "two equal weights":
            weights["lm_head.weight"] = weights["model.embed_tokens.weight"].clone()
    expected = logits(AutoModelForCausalLM.from_pretrained(tmp_path).to(DEVICE), IDS)

    for options in ({}, {"layers": 2}):
        model = kit.load_model(tmp_path, **options)
        assert_same_logits(logits(model, IDS), expected)
        is_tied = model.lm_head.weight is model.model.embed_tokens.weight
        assert is_tied == model.config.tie_word_embeddings == (saved != "two different weights")
    assert_same_logits(logits(kit.load_model(tmp_path, stream=True), IDS), expected)
    blocks = kit.load_blocks(tmp_path, range(2), parts=["embedding", "norm", "head"])
    assert_same_logits(blocks.head(blocks.norm(blocks(blocks.embed(IDS)))), expected)
    rounded = logits(kit.load_model(tmp_path, quantize="int8"), IDS)
    assert (rounded - expected).abs().max() < 0.1 * expected.abs().max()


@torch.no_grad()
def test_a_hybrids_recurrent_block_runs_alone_but_keeps_no_cache(tmp_path):
    whole = tiny_model("qwen3_next")
    whole.save_pretrained(tmp_path)
    states = whole(IDS, output_hidden_states=True).hidden_states
    block = kit.load_blocks(tmp_path, 0)
    assert_same_logits(block(states[0]), states[1])
    with pytest.raises(kit.KitError, match="cannot keep a cache"):
        block.new_cache()


def test_a_folder_whose_other_shards_are_gone(tmp_path):
    whole = sharded(tmp_path)
    needed = shards_with(tmp_path, "layers.1.")
    for path in tmp_path.glob("model-*"):
        if path.name not in needed:
            path.unlink()
    blocks = kit.load_blocks(tmp_path, range(1, 2))
    with (
        kit.scale_rope(whole, "yarn", factor=2),
        kit.scale_rope(blocks, "yarn", factor=2),
        kit.use_kernels(blocks),
    ):
        states = whole(IDS, output_hidden_states=True).hidden_states
        assert_same_logits(blocks(states[1]), states[2])
    for request in (kit.load_blocks, kit.plan_blocks):
        with pytest.raises(kit.KitError, match="safetensors is missing"):
            request(tmp_path, range(3))
    with pytest.raises(kit.KitError, match="was not loaded"):
        blocks.embed(IDS)


def test_a_hub_sends_only_the_planned_shards(hub, tmp_path):
    hub.commits[OLD] = tmp_path
    sent = hub.sent
    whole = sharded(tmp_path)
    needed = shards_with(tmp_path, "layers.1.", "model.norm")

    def shards_sent():
        return sorted(path.rpartition("/")[2] for path in sent if path.endswith(".safetensors"))

    plan = kit.plan_blocks("some/model", range(1, 2), parts="norm", revision="v2", token=False)
    assert set(plan.table.index) == needed
    assert len(needed) < plan.shards
    assert shards_sent() == []
    assert plan.bytes == sum((tmp_path / shard).stat().st_size for shard in needed)
    blocks = kit.load_blocks("some/model", range(1, 2), parts="norm", revision="v2", token=False)
    assert shards_sent() == sorted(needed)
    assert [path.split("/")[4] for path in sent] == ["v2"] + [OLD] * (len(sent) - 1)
    states = whole(IDS, output_hidden_states=True).hidden_states
    assert_same_logits(blocks(states[1]), states[2])


def test_ignored_keys_spare_their_shard(tmp_path):
    sharded(tmp_path)
    path = tmp_path / "model.safetensors.index.json"
    index = json.loads(path.read_text())
    index["weight_map"]["model.layers.1.probe.weight"] = "absent.safetensors"
    path.write_text(json.dumps(index))
    assert kit.load_blocks(tmp_path, 1, ignore=r"\.probe\.").indices == range(1, 2)
    with pytest.raises(kit.KitError, match=r"lacks.*up_proj"):
        kit.load_blocks(tmp_path, 1, ignore=["probe", "up_proj"])


@pytest.mark.parametrize("family", ["llama", "qwen2", "qwen2_moe", "gpt_neox"])
def test_the_first_layers_are_an_ordinary_model(tmp_path, family):
    whole = sharded(tmp_path / "whole", family)
    short = kit.load_model(tmp_path / "whole", layers=2)
    expected = kit.trace(whole, IDS).weights(1, 3)
    torch.testing.assert_close(kit.trace(short, IDS).weights(1, 3), expected)
    short.save_pretrained(tmp_path / "short")
    again = AutoModelForCausalLM.from_pretrained(tmp_path / "short").to(DEVICE)
    assert len(again.base_model.layers) == 2
    assert torch.equal(logits(again), logits(short))


@pytest.mark.parametrize("kind", ["llama", "tied", "chatglm"])
def test_patches_and_traces_on_a_model_offloaded_to_disk(tmp_path, kind):
    folder = tmp_path / "model"
    WRITERS[kind](folder)
    whole = kit.load_model(folder, dtype="float32")
    model = kit.load_model(
        folder, dtype="float32", max_memory={"cpu": "150KB"}, offload_folder=tmp_path / "disk"
    )
    assert "disk" in model.hf_device_map.values()
    assert_same_under_patches(model, whole)


@pytest.mark.parametrize("stream", [False, True])
def test_a_half_head_on_a_cpu_gives_fp32(tmp_path, monkeypatch, stream):
    monkeypatch.setattr("kit.model.lm_head.WEIGHTS_AT_ONCE", 64 * 100)
    tiny_model().bfloat16().save_pretrained(tmp_path)
    dtype = "auto" if stream else "bfloat16"
    head = kit.load_model(tmp_path, dtype=dtype, device="cpu", stream=stream).lm_head
    x = torch.randn(3, 64).bfloat16()
    assert head.weight.dtype == torch.bfloat16
    torch.testing.assert_close(head(x), (x.double() @ head.weight.double().T).float())


@pytest.mark.parametrize(
    ("request_", "message"),
    [
        (lambda folder: kit.load_blocks(folder, range(1, 3)), r"within range\(2\)"),
        (lambda folder: kit.load_blocks(folder, [0]), "must be a range"),
        (lambda folder: kit.load_blocks(folder, range(0)), "nothing to load"),
        (lambda folder: kit.load_blocks(folder, 0, parts="embeddings"), "each part"),
        (lambda folder: kit.load_blocks(folder, 0, ignore="("), "regular"),
        (lambda folder: kit.load_blocks(folder, 0)(IDS), "hidden states"),
        (lambda folder: kit.load_model(folder, layers=3), "layers"),
        (lambda folder: kit.load_model(folder, stream=True, quantize="int8"), "stream"),
        (
            lambda folder: kit.load_model(folder, stream=True).save_pretrained(folder),
            "no weights to save",
        ),
        (lambda folder: kit.load_model(folder, device_map="auto", quantize="int8"), "device_map"),
    ],
)
def test_bad_requests_are_named(folder, request_, message):
    with pytest.raises(kit.KitError, match=message):
        request_(folder)
