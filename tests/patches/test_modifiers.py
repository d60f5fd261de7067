"""`qkv_mod`, `row_mod`, `output_mod` and skipped tiles, against dense attention written here."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from transformers import AttentionInterface, AttentionMaskInterface
from transformers.masking_utils import eager_mask

import kit
from kit.attention.call import At
from tests.tiny import (
    DEVICE,
    assert_identical,
    assert_same_logits,
    logits,
    padded_batch,
    tiny_model,
    tiny_tokenizer,
    token_ids,
)


def qkv_mod(q, k, v, at):
    k.mul_(1 + 0.1 * at.kv_idx.mT.sin())  # in place, which the cache must not keep
    return q * (1 + 0.2 * at.head + 0.1 * at.layer), k, v.tanh()


def row_mod(scores, at):
    best = scores.topk(min(3, scores.shape[-1])).values[..., -1:]
    scores = torch.where(scores < best, -torch.inf, scores)
    scores[:, 1] = 0.1 * at.kv_idx[:, 0]  # this would reveal hidden keys
    return scores


def output_mod(out, at):
    out[:, 2] += at.layer + at.q_idx[:, 0].cos()
    return out


def score_mod(score, batch, head, q_idx, kv_idx, layer):
    return score - 0.1 * (layer + head + batch) * (q_idx - kv_idx)


def mask_mod(batch, head, q_idx, kv_idx, *, layer):
    return (kv_idx < 2) | (q_idx - kv_idx < 3 + 9 * (head == layer) + batch)


MODS = {one.__name__: one for one in (qkv_mod, row_mod, output_mod, score_mod, mask_mod)}
EDITS = [{name: one} for name, one in MODS.items()] + [MODS]


def dense_indices(sizes, padding):
    """The batch, head, query and key of each score."""
    shapes = [(-1, 1, 1, 1), (1, -1, 1, 1), (1, 1, -1, 1), (1, 1, 1, -1)]
    batch, head, query, key = (
        torch.arange(size, device=DEVICE).view(shape)
        for size, shape in zip(sizes, shapes, strict=True)
    )
    return batch, head, (query - padding).clamp(min=0), (key - padding).clamp(min=0)


def dense_attention(module, q, k, v, mask, scaling, softcap=None, **options):
    mods = module.config.mods
    layer = module.layer_idx
    group = q.shape[1] // k.shape[1]
    indices = dense_indices((*q.shape[:3], k.shape[2]), getattr(module.config, "padding", 0))
    at = At(layer, *indices, kv_head=indices[1] // group)
    if "qkv_mod" in mods:
        q, k, v = mods["qkv_mod"](q, k.clone(), v, at)
    k, v = (x.repeat_interleave(group, dim=1) for x in (k, v))

    scores = q @ k.mT * scaling
    if softcap:
        scores = softcap * (scores / softcap).tanh()
    if "score_mod" in mods:
        scores = mods["score_mod"](scores, *indices, layer=layer)
    hidden = mask < 0
    if "mask_mod" in mods:
        hidden = hidden | ~mods["mask_mod"](*indices, layer=layer)
    if "row_mod" in mods:
        scores = mods["row_mod"](scores.masked_fill(hidden, -torch.inf), at)
    scores = scores.masked_fill(hidden, -torch.inf)

    sinks = getattr(module, "sinks", q.new_full(q.shape[1:2], -1e30))
    sinks = sinks[:, None, None].expand(*q.shape[:3], 1)
    weights = torch.cat([scores, sinks], dim=-1).softmax(dim=-1)[..., :-1]
    out = weights @ v
    if "output_mod" in mods:
        out = mods["output_mod"](out, at)
    return out.transpose(1, 2).contiguous(), weights


AttentionInterface.register("dense_with_mods", dense_attention)
AttentionMaskInterface.register("dense_with_mods", eager_mask)


def dense_model(family, mods):
    model = tiny_model(family, attention="dense_with_mods")
    model.config.mods = mods
    return model


@pytest.fixture(autouse=True)
def small_tiles(monkeypatch):
    monkeypatch.setattr("kit.attention.call.SCORES_AT_ONCE", {"cpu": 1, "cuda": 1})
    monkeypatch.setattr("kit.attention.call.FEWEST_ROWS", 7)
    monkeypatch.setattr("kit.attention.run.TILE", 4)


@pytest.mark.parametrize("mods", EDITS, ids="+".join)
@pytest.mark.parametrize(
    ("family", "side"),
    [("llama", "left"), ("gpt_neox", "right"), ("gemma2", "left"), ("gpt_oss", "right")],
)
def test_logits_gradients_and_traces_equal_those_of_dense_attention(family, side, mods):
    model = tiny_model(family)
    dense = dense_model(family, mods)
    batch = padded_batch(38, (0, 9), side)
    dense.config.padding = batch["attention_mask"].argmax(dim=1).view(-1, 1, 1, 1)
    real = batch["attention_mask"].bool()
    expected = dense(**batch, output_attentions=True)
    kit.edit_attention(model, **mods)
    got = model(**batch).logits
    assert_same_logits(got, expected.logits, real)
    ours, theirs = (
        torch.autograd.grad(
            out[real].square().mean(), list(one.parameters()), materialize_grads=True
        )
        for one, out in ((model, got), (dense, expected.logits))
    )
    torch.testing.assert_close(ours, theirs, atol=2e-5, rtol=1e-3)
    traced = kit.trace(model, batch)
    rows = real[1].cpu()
    for head in range(4):
        weights = expected.attentions[1][1, head].detach().cpu()
        torch.testing.assert_close(
            traced.weights(1, head, batch=1)[rows], weights[rows], atol=2e-5, rtol=0
        )
    assert traced.head_scores()["entropy"].notna().all()


@given(
    st.integers(17, 45),
    st.sampled_from([1, 2]),
    st.sampled_from([1, 4]),
    st.floats(0, 0.6),
    st.integers(0, 99),
)
def test_any_pattern_of_tiles_gives_what_the_dense_mask_does(length, rows, heads, share, seed):
    generator = torch.Generator().manual_seed(seed)
    table = torch.rand(rows, heads, 9, 15, generator=generator).to(DEVICE) < share
    mods = {"mask_mod": lambda b, h, q, k, layer: table[b % rows, h % heads, q // 5, k // 3]}
    model = tiny_model()
    ids = token_ids(2, length)
    with kit.edit_attention(model, **mods):
        assert_same_logits(logits(model, ids), logits(dense_model("llama", mods), ids))


@pytest.mark.parametrize("family", ["llama", "mistral"])
@pytest.mark.parametrize("cache", ["dynamic", "static"])
def test_cached_generation_follows_every_function(family, cache):
    model = tiny_model(family)
    batch = padded_batch(5, (0, 2))
    kit.edit_attention(model, **MODS)
    options = {
        "max_new_tokens": 9,
        "pad_token_id": 1,
        "return_dict_in_generate": True,
        "output_logits": True,
    }
    cached = model.generate(**batch, **options, cache_implementation=cache, disable_compile=True)
    uncached = model.generate(**batch, **options, use_cache=False)
    assert_same_logits(torch.stack(cached.logits), torch.stack(uncached.logits))


def test_the_summary_counts_the_tiles_that_were_skipped():
    model = tiny_model(max_position_embeddings=64)
    patch = kit.edit_attention(model, mask_mod=lambda b, h, q, k: q // 7 == k // 7)
    assert patch.tiles_skipped is None
    logits(model, token_ids(1, 28))
    # The four bands reach 2, 4, 6 and 7 tiles, and see 2, 3, 3 and 2 of them.
    assert patch.tiles_skipped == pytest.approx(9 / 19)
    assert "47%" in repr(patch)


def test_qkv_and_output_mods_stay_on_the_kernels_and_their_traces_can_be_saved(backend, tmp_path):
    model = tiny_model()
    ids = token_ids(1, 20)
    mods = {"qkv_mod": qkv_mod, "output_mod": output_mod}
    kit.edit_attention(model, **mods)
    patch = kit.use_kernels(model, backend=backend)
    assert_same_logits(logits(model, ids), logits(dense_model("llama", mods), ids))
    assert patch.launches["prefill" if backend == "triton" else "torch attention"] == 2
    traced = kit.trace(model, ids)
    traced.save(tmp_path / "trace")
    assert_identical(kit.load_trace(tmp_path / "trace").weights(1, 1), traced.weights(1, 1))


def test_they_stack_with_a_remapping_and_an_ablation():
    model = tiny_model()
    ids = token_ids(1, 30)
    kit.remap_positions(model, "rerope", window=4)
    with (
        kit.ablate_heads(model, [(0, 1), (1, 1)]),
        kit.edit_attention(
            model, score_mod=lambda s, b, h, q, k: torch.where(q - k < 9, 2 * s, -torch.inf)
        ),
    ):
        expected = logits(model, ids)
    kit.edit_attention(
        model, qkv_mod=lambda q, k, v, at: (q, 4 * k, v), row_mod=lambda scores, at: scores / 2
    )
    kit.edit_attention(
        model,
        mask_mod=lambda b, h, q, k: q - k < 9,
        output_mod=lambda out, at: out * (at.head != 1),
        name="2",
    )
    assert_same_logits(logits(model, ids), expected)


@pytest.mark.parametrize(
    ("mods", "named"),
    [
        ({"qkv_mod": lambda q, k, v: (q, k, v)}, r"\(q, k, v, at\)"),
        (
            {"qkv_mod": lambda q, k, v, at: (k, v)},
            r"return q, k, v .* \[2, 4, 12, 16\], \[2, 2, 12, 16\]",
        ),
        ({"row_mod": lambda scores, at: scores > 0}, "torch.bool"),
        ({"row_mod": 3}, r"\(scores, at\)"),
        ({"output_mod": lambda out, at: None}, r"output_mod\(out, at\).*NoneType"),
    ],
)
def test_a_wrong_signature_or_shape_shows_the_right_one(mods, named):
    model = tiny_model()
    with pytest.raises(kit.KitError, match=named), kit.edit_attention(model, **mods):
        logits(model)


def test_ablate_heads_takes_no_heads_and_the_rows_of_a_table():
    model = tiny_model()
    plain = logits(model)
    table = kit.trace(model, token_ids(1, 9)).head_scores().iloc[[6]]
    with kit.ablate_heads(model, []):
        assert logits(model).equal(plain)
    with kit.ablate_heads(model, [(1, 2)]):
        expected = logits(model)
    for heads in (
        table,
        table.iloc[0],
        table.set_index(["layer", "head"]),
        table.set_index(["layer", "head"])["sink"],
    ):
        with kit.ablate_heads(model, heads):
            assert logits(model).equal(expected)


def test_values_follow_an_output_mod_that_scales_or_shifts_and_refuse_any_other():
    model = tiny_model()
    ids = token_ids(1, 12)
    plain = kit.trace(model, ids, values=True).weights(0, 3)
    with kit.edit_attention(model, output_mod=lambda out, at: out * at.head + 1):
        torch.testing.assert_close(kit.trace(model, ids, values=True).weights(0, 3), 3 * plain)
    with (
        kit.edit_attention(model, output_mod=lambda out, at: out.relu()),
        pytest.raises(kit.KitError, match="values"),
    ):
        kit.trace(model, ids, values=True)


def test_an_edit_that_replaces_one_on_other_layers_warns():
    model = tiny_model()
    for _ in range(2):
        kit.edit_attention(model, mask_mod=mask_mod, layers=0)
    with pytest.warns(kit.KitWarning, match=r"layers \[0\] lose it"):
        kit.edit_attention(model, mask_mod=mask_mod, layers=1)


@pytest.mark.skipif(DEVICE != "cpu", reason="on a GPU, a bad index ends the process")
def test_a_table_that_is_too_short_raises_when_compiling_too():
    model = tiny_model(num_hidden_layers=1)
    table = torch.zeros(99)[:4]
    kit.edit_attention(
        model, score_mod=lambda score, batch, head, q_idx, kv_idx: score + table[kv_idx]
    )
    with pytest.raises(IndexError):
        kit.generate(model, tiny_tokenizer(), "abcd", max_new_tokens=3, compile=True)


@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("patched_pass", ["forward", "backward"])
def test_checkpointing_refuses_a_backward_pass_under_other_patches(reentrant, patched_pass):
    model = tiny_model().train()
    ids = token_ids(1, 9)
    model.gradient_checkpointing_enable({"use_reentrant": reentrant})
    patch = kit.ablate_heads(model, [(1, 1)] if patched_pass == "forward" else [])
    loss = model(ids, labels=ids).loss
    if patched_pass == "forward":
        patch.undo()
    else:
        kit.ablate_heads(model, [(1, 1)])
    with pytest.raises(kit.KitError, match="same patches"):
        loss.backward()


def test_a_backward_pass_is_refused_once_the_edit_has_changed():
    model = tiny_model()
    ids = token_ids(1, 30)
    window = [4]
    with kit.edit_attention(model, mask_mod=lambda b, h, q, k: q - k < window[0]):
        losses = [model(ids, labels=ids).loss for _ in range(2)]
    losses[0].backward()
    window[0] = 3
    with pytest.raises(kit.KitError, match="window=window"):
        losses[1].backward()


def test_trying_a_noisy_modifier_leaves_the_random_numbers_as_they_were():
    model = tiny_model()
    torch.manual_seed(0)
    expected = torch.rand(4, device=DEVICE)
    torch.manual_seed(0)
    with kit.edit_attention(
        model, score_mod=lambda score, b, h, i, j: score + torch.rand_like(score)
    ):
        assert torch.equal(torch.rand(4, device=DEVICE), expected)
