import json

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM

import kit
from tests.foreign import write_chatglm, write_neox_13b
from tests.hub import OLD
from tests.tiny import (
    DEVICE,
    FAMILIES,
    FURTHER_FAMILIES,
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


WRITERS = {
    name: lambda folder, name=name: sharded(folder, name) for name in FAMILIES | FURTHER_FAMILIES
} | {
    "tied": lambda folder: sharded(folder, tie_word_embeddings=True),
    "chatglm": write_chatglm,
    "prefixed": lambda folder: write_chatglm(folder, pre_seq_len=3),
    "neox 13b": write_neox_13b,
}
PACKED = {"packed": lambda folder: sharded(folder, "mixtral", "int4", tie_word_embeddings=True)}


def shards_with(folder, *words):
    index = json.loads((folder / "model.safetensors.index.json").read_text())["weight_map"]
    return {shard for name, shard in index.items() if any(word in name for word in words)}


@torch.no_grad()
@pytest.mark.parametrize("kind", WRITERS | PACKED)
def test_chained_blocks_give_the_whole_models_logits(tmp_path, kind):
    (WRITERS | PACKED)[kind](tmp_path)
    whole, count = kit.load_model(tmp_path, dtype="float32"), kit.read_spec(tmp_path).num_layers
    first, rest, start, norm, head = (
        kit.load_blocks(tmp_path, blocks, parts=parts, dtype="float32")
        for blocks, parts in [
            (0, ()),
            (range(1, count), ()),
            *((range(0), one) for one in ("embedding", "norm", "head")),
        ]
    )
    batch = padded_batch()
    mask, hidden = batch["attention_mask"], start.embed(batch["input_ids"])
    out = rest(first(hidden, attention_mask=mask), attention_mask=mask)
    assert_same_logits(head.head(norm.norm(out)), logits(whole, batch), mask)

    caches = first.new_cache(), rest.new_cache()
    pieces = [
        rest(first(part, cache=caches[0]), cache=caches[1])
        for part in start.embed(IDS).split([8, 2, 2], dim=1)
    ]
    assert_same_logits(head.head(norm.norm(torch.cat(pieces, dim=1))), logits(whole, IDS))


@pytest.mark.parametrize("kind", WRITERS)
def test_a_streamed_model_holds_one_block_and_gives_the_same(tmp_path, kind):
    WRITERS[kind](tmp_path)
    whole, streamed = (
        kit.load_model(tmp_path, dtype="float32", stream=stream) for stream in (False, True)
    )
    layers, held = streamed.base_model.layers, []
    for layer in layers:
        layer.mlp.register_forward_hook(
            lambda *_: held.append(sum(not next(one.parameters()).is_meta for one in layers))
        )
    with (
        kit.scale_rope(whole, "yarn", factor=2),
        kit.scale_rope(streamed, "yarn", factor=2),
        kit.use_kernels(streamed),
    ):
        torch.testing.assert_close(
            kit.loss_by_position(streamed, IDS), kit.loss_by_position(whole, IDS)
        )
        torch.testing.assert_close(
            kit.trace(streamed, IDS).weights(1, 1), kit.trace(whole, IDS).weights(1, 1)
        )
    assert kit.load_report(streamed).device == f"{whole.device}, read as needed"
    assert set(held) == {1} and all(weight.is_meta for weight in layers.parameters())
    outs = [
        kit.generate(model, tiny_tokenizer(), "ab", max_new_tokens=3).token_ids
        for model in (whole, streamed)
    ]
    assert outs[0] == outs[1]


@torch.no_grad()
@pytest.mark.parametrize(
    "family", ["gemma2", "gpt_oss", "deepseek_v3", "llama4_text", "granite", "olmo", "multimodal"]
)
def test_every_way_of_loading_a_part_of_a_current_model(tmp_path, family):
    changes = {"embedding_multiplier": 3.0} if family == "granite" else {}
    whole = (
        tiny_multimodal()
        if family == "multimodal"
        else tiny_model(family, attention="eager", **changes)
    )
    whole.save_pretrained(tmp_path, max_shard_size="60KB")
    expected = whole(IDS, output_hidden_states=True)
    first, last = (
        kit.load_blocks(tmp_path, 0, parts="embedding"),
        kit.load_blocks(tmp_path, 1, parts=["norm", "head"]),
    )
    assert_same_logits(last.head(last.norm(last(first(first.embed(IDS))))), expected.logits)
    assert_same_logits(logits(kit.load_model(tmp_path, stream=True), IDS), expected.logits)
    assert_same_logits(
        logits(kit.load_model(tmp_path, layers=1), IDS),
        last.head(last.norm(expected.hidden_states[1])),
    )


@pytest.mark.parametrize(
    ("family", "changes", "request_", "message"),
    [
        ("gpt2", {}, lambda folder: kit.load_blocks(folder, 1), "other parts.*wpe"),
        (
            "bamba",
            {"attn_layer_indices": [1]},
            lambda folder: kit.load_blocks(folder, 1),
            "must start at 0",
        ),
        (
            "qwen3_next",
            {},
            lambda folder: kit.load_split(folder, ranks=2),
            "linear_attention layers",
        ),
        (
            "minicpm3",
            LATENT,
            lambda folder: kit.load_model(folder, layers=1),
            "depends on the number of layers",
        ),
    ],
)
def test_a_model_that_cannot_be_taken_apart_is_refused_before_any_weight_is_read(
    tmp_path, family, changes, request_, message
):
    tiny_config(family, **{"num_key_value_heads": 4} | changes).save_pretrained(tmp_path)
    with pytest.raises(kit.KitError, match=message):
        request_(tmp_path)


@pytest.mark.parametrize(
    "saved", ["the embedding", "the head", "two equal weights", "two different weights"]
)
def test_every_way_of_loading_ties_as_transformers_does(tmp_path, saved):
    tiny_model().save_pretrained(tmp_path)
    tiny_config(tie_word_embeddings=True).save_pretrained(tmp_path)
    weights = {
        name: tensor.clone() for name, tensor in load_file(tmp_path / "model.safetensors").items()
    }
    if saved == "two equal weights":
        weights["lm_head.weight"] = weights["model.embed_tokens.weight"].clone()
    weights.pop(
        {"the embedding": "lm_head.weight", "the head": "model.embed_tokens.weight"}.get(saved),
        None,
    )
    save_file(weights, tmp_path / "model.safetensors", {"format": "pt"})
    expected = logits(AutoModelForCausalLM.from_pretrained(tmp_path).to(DEVICE), IDS)
    for options in ({}, {"layers": 2}, {"stream": True}):
        assert_same_logits(logits(model := kit.load_model(tmp_path, **options), IDS), expected)
        if "stream" not in options:
            is_tied = model.lm_head.weight is model.model.embed_tokens.weight
            assert is_tied == model.config.tie_word_embeddings == (saved != "two different weights")
    blocks = kit.load_blocks(tmp_path, range(2), parts=["embedding", "norm", "head"])
    assert_same_logits(blocks.head(blocks.norm(blocks(blocks.embed(IDS)))), expected)
    assert (
        logits(kit.load_model(tmp_path, quantize="int8"), IDS) - expected
    ).abs().max() < 0.1 * expected.abs().max()


@torch.no_grad()
def test_a_hybrids_recurrent_block_runs_alone_but_keeps_no_cache(tmp_path):
    (whole := tiny_model("qwen3_next")).save_pretrained(tmp_path)
    block, states = (
        kit.load_blocks(tmp_path, 0),
        whole(IDS, output_hidden_states=True).hidden_states,
    )
    assert_same_logits(block(states[0]), states[1])
    with pytest.raises(kit.KitError, match="cannot keep a cache"):
        block.new_cache()


def test_a_folder_whose_other_shards_are_gone(tmp_path):
    whole, needed = sharded(tmp_path), shards_with(tmp_path, "layers.1.")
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
    folder, sent, hub.commits[OLD] = tmp_path, hub.sent, tmp_path
    whole, needed = sharded(folder), shards_with(folder, "layers.1.", "model.norm")

    def shards_sent():
        return sorted(path.rpartition("/")[2] for path in sent if path.endswith(".safetensors"))

    plan = kit.plan_blocks("some/model", range(1, 2), parts="norm", revision="v2", token=False)
    assert set(plan.table.index) == needed and len(needed) < plan.shards and shards_sent() == []
    assert plan.bytes == sum((folder / shard).stat().st_size for shard in needed)
    blocks = kit.load_blocks("some/model", range(1, 2), parts="norm", revision="v2", token=False)
    assert shards_sent() == sorted(needed)
    assert [path.split("/")[4] for path in sent] == ["v2"] + [OLD] * (len(sent) - 1)
    states = whole(IDS, output_hidden_states=True).hidden_states
    assert_same_logits(blocks(states[1]), states[2])


def test_ignored_keys_spare_their_shard(tmp_path):
    sharded(tmp_path)
    index = json.loads((path := tmp_path / "model.safetensors.index.json").read_text())
    index["weight_map"]["model.layers.1.probe.weight"] = "absent.safetensors"
    path.write_text(json.dumps(index))
    assert kit.load_blocks(tmp_path, 1, ignore=r"\.probe\.").indices == range(1, 2)
    with pytest.raises(kit.KitError, match=r"lacks.*up_proj"):
        kit.load_blocks(tmp_path, 1, ignore=["probe", "up_proj"])


@pytest.mark.parametrize("family", ["llama", "qwen2", "qwen2_moe", "gpt_neox"])
def test_the_first_layers_are_an_ordinary_model(tmp_path, family):
    whole, short = sharded(tmp_path / "whole", family), kit.load_model(tmp_path / "whole", layers=2)
    torch.testing.assert_close(
        kit.trace(short, IDS).weights(1, 3), kit.trace(whole, IDS).weights(1, 3)
    )
    short.save_pretrained(tmp_path / "short")
    again = AutoModelForCausalLM.from_pretrained(tmp_path / "short").to(DEVICE)
    assert len(again.base_model.layers) == 2 and torch.equal(logits(again), logits(short))


@pytest.mark.parametrize("kind", ["llama", "tied", "chatglm"])
def test_patches_and_traces_on_a_model_offloaded_to_disk(tmp_path, kind):
    WRITERS[kind](folder := tmp_path / "model")
    whole = kit.load_model(folder, dtype="float32")
    model = kit.load_model(
        folder, dtype="float32", max_memory={"cpu": "150KB"}, offload_folder=tmp_path / "disk"
    )
    assert "disk" in model.hf_device_map.values()
    for one in (whole, model):
        kit.scale_rope(one, "yarn", factor=2), kit.use_kernels(one), kit.ablate_heads(one, [(0, 1)])
    torch.testing.assert_close(
        kit.loss_by_position(model, IDS).cpu(), kit.loss_by_position(whole, IDS).cpu()
    )
    torch.testing.assert_close(
        kit.trace(model, IDS).weights(1, 0), kit.trace(whole, IDS).weights(1, 0)
    )
    assert (
        len(
            {
                tuple(kit.generate(one, tiny_tokenizer(), "ab", max_new_tokens=3).token_ids)
                for one in (whole, model)
            }
        )
        == 1
    )


@pytest.mark.parametrize("stream", [False, True])
def test_a_half_head_on_a_cpu_gives_fp32(tmp_path, monkeypatch, stream):
    monkeypatch.setattr("kit.model.lm_head.WEIGHTS_AT_ONCE", 64 * 100)
    tiny_model().bfloat16().save_pretrained(tmp_path)
    head = kit.load_model(
        tmp_path, dtype="auto" if stream else "bfloat16", device="cpu", stream=stream
    ).lm_head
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
