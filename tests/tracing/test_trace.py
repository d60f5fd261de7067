import math
from functools import partial

import pytest
import torch
from hypothesis import example, given
from hypothesis import strategies as st

import kit
from kit import kernels
from tests.tiny import (
    FAMILIES,
    PYTHIA,
    SMOLLM,
    logits,
    padded_batch,
    tiny_model,
    tiny_tokenizer,
    token_ids,
)


@pytest.fixture(autouse=True)
def narrow_bands(monkeypatch):
    monkeypatch.setattr("kit.attention.call.SCORES_AT_ONCE", {"cpu": 1, "cuda": 1})


@torch.no_grad()
def eager_weights(model, inputs):
    """[layers, B, H, T, T] from transformers."""
    before = model.config._attn_implementation
    model.set_attn_implementation("eager")
    weights = torch.stack(model(**inputs, output_attentions=True).attentions).cpu()
    model.set_attn_implementation(before)
    return weights


def assert_equals_eager(trace, eager, mask):
    for layer in trace.layers:
        for batch, real in enumerate(mask.bool().cpu()):
            ours = torch.stack(
                [trace.weights(layer, head, batch=batch) for head in range(trace.num_heads)]
            )
            assert (ours - eager[layer, batch])[:, real].abs().max() <= 1e-5


@pytest.mark.parametrize("family", [*FAMILIES, "gpt2"])
@pytest.mark.parametrize("side", ["left", "right"])
def test_weights_equal_eager_attention(family, side):
    model, inputs = (
        tiny_model(family, max_position_embeddings=150),
        padded_batch(150, (0, 70), side),
    )
    positions = (inputs["attention_mask"].cumsum(dim=1) - 1).clamp(min=0)
    eager = eager_weights(model, inputs | {"position_ids": positions})
    assert_equals_eager(kit.trace(model, inputs), eager, inputs["attention_mask"])


@pytest.mark.parametrize("family", ["bart", "roberta"])
def test_left_padding_is_refused_where_positions_cannot_skip_it(family):
    model = tiny_model(
        family,
        is_decoder=True,
        pad_token_id=1,
        decoder_layers=2,
        decoder_attention_heads=4,
        init_std=0.15,
    )
    kit.trace(model, padded_batch(side="right"))
    with pytest.raises(kit.KitError, match="Pad on the right"):
        kit.trace(model, padded_batch(side="left"))


@pytest.mark.parametrize("family", ["llama", "glm"])
def test_on_the_kernels_with_scaled_rope(backend, family):
    model, inputs = tiny_model(family), padded_batch(40)
    kit.scale_rope(model, "yarn", factor=4)
    eager, patch = eager_weights(model, inputs), kit.use_kernels(model, backend=backend)
    assert_equals_eager(kit.trace(model, inputs), eager, inputs["attention_mask"])
    assert patch.launches["prefill" if backend == "triton" else "torch attention"] == 2


@pytest.mark.hub
@pytest.mark.parametrize("attention", ["sdpa", "eager"])
def test_smollm_equals_eager_attention(real_model, attention):
    model, tokenizer = real_model(SMOLLM)
    text = kit.sample_text()
    inputs = tokenizer([text[:900], text[900:1400]], padding=True, return_tensors="pt").to(
        model.device
    )
    model.set_attn_implementation(attention)
    trace = kit.trace(model, inputs)
    model.set_attn_implementation("sdpa")
    assert_equals_eager(trace, eager_weights(model, inputs), inputs["attention_mask"])


@pytest.mark.parametrize("attention", ["sdpa", "eager"])
def test_the_model_is_unchanged_even_after_an_exception(attention):
    model = tiny_model(attention=attention)
    before = logits(model)
    model.train()
    kit.trace(model, token_ids(1, 8))
    with (
        model.model.layers[1].register_forward_hook(lambda *_: 1 / 0),
        pytest.raises(ZeroDivisionError),
    ):
        kit.trace(model, token_ids(1, 8))
    assert (
        model.training
        and model.config._attn_implementation == attention
        and kit.active_patches(model) == []
    )
    assert not any(module._forward_hooks or module._forward_pre_hooks for module in model.modules())
    assert torch.equal(logits(model.eval()), before)


@pytest.fixture(scope="module")
def traced():
    """A trace and eager weights, on a left-padded batch with many repeated tokens."""
    model, inputs = tiny_model(), padded_batch(150, (0, 70))
    inputs["input_ids"] %= 40
    return kit.trace(model, inputs), eager_weights(model, inputs), inputs["attention_mask"].cpu()


regions = st.tuples(st.integers(0, 149), st.integers(1, 150)).map(
    lambda pair: slice(pair[0], sum(pair))
)


@given(
    rows=st.slices(150).filter(lambda s: (s.step or 1) > 0),
    cols=regions | st.lists(st.integers(-150, 149)),
)
def test_any_rectangle(traced, rows, cols):
    trace, eager, _ = traced
    torch.testing.assert_close(
        trace.weights(1, 2, rows, cols), eager[1, 0, 2][rows][:, cols], atol=1e-5, rtol=0
    )


@given(rows=regions, cols=regions, size=st.integers(1, 160), mode=st.sampled_from(["max", "mean"]))
@example(rows=slice(0, 61), cols=slice(0, 65), size=17, mode="max")
@example(rows=slice(0, 150), cols=slice(0, 150), size=50, mode="mean")
def test_pooling(traced, rows, cols, size, mode):
    trace, eager, _ = traced
    region = eager[1, 0, 2, rows, cols]
    pool = torch.nn.functional.max_pool2d if mode == "max" else torch.nn.functional.avg_pool2d
    expected = pool(
        region[None], [math.ceil(extent / size) for extent in region.shape], ceil_mode=True
    )[0]
    torch.testing.assert_close(
        trace.pooled(1, 2, rows, cols, size=size, mode=mode), expected, atol=1e-5, rtol=0
    )


def test_a_pooled_change_keeps_its_sign():
    model, ids = tiny_model(), token_ids(1, 40)
    before = kit.trace(model, ids)
    with kit.scale_rope(model, "linear", factor=4):
        after = kit.trace(model, ids)
    change = (after.weights(0, 0) - before.weights(0, 0)).flatten()
    assert after.pooled(0, 0, size=1, before=before) == change[change.abs().argmax()] != 0
    assert before.pooled(0, 0, size=1, before=after) == -change[change.abs().argmax()]


def test_head_scores_against_a_loop_over_queries(traced):
    trace, eager, mask = traced
    values = {
        name: [] for name in ("entropy", "distance", "sink", "previous", "duplicate", "induction")
    }
    for batch, query in mask.nonzero().tolist():
        weights, ids, first = (
            eager[:, batch, :, query].double(),
            trace.input_ids[batch],
            int(mask[batch].argmax()),
        )
        values["entropy"].append(torch.special.entr(weights).sum(dim=-1))
        values["distance"].append(weights @ (query - torch.arange(150).double()))
        values["sink"].append(weights[..., first])
        if query > first:
            values["previous"].append(weights[..., query - 1])
        if copies := [key for key in range(first, query) if ids[key] == ids[query]]:
            values["duplicate"].append(weights[..., copies].sum(dim=-1))
            values["induction"].append(weights[..., [key + 1 for key in copies]].sum(dim=-1))

    table = trace.head_scores()
    assert list(table) == ["layer", "head", "kv_head", *values]
    assert table.iloc[:, :3].to_numpy().tolist() == [
        [layer, h, h // 2] for layer in range(2) for h in range(4)
    ]
    for name, rows in values.items():
        assert table[name].tolist() == pytest.approx(
            torch.stack(rows).mean(dim=0).flatten().tolist(), abs=1e-4
        )
    tenth = (values["entropy"][9] + values["entropy"][150 + 9]).mean(dim=-1) / 2
    assert trace.entropy_by_position().loc[9].tolist() == pytest.approx(tenth.tolist(), abs=1e-4)


def test_received_adds_up_the_real_queries_weights(traced):
    trace, eager, _ = traced
    table, expected = trace.received(batch=1), eager[:, 1, :, 70:].sum(dim=2).flatten(0, 1)
    assert table.index.tolist() == [(layer, head) for layer in range(2) for head in range(4)]
    torch.testing.assert_close(torch.tensor(table.to_numpy()), expected, atol=1e-4, rtol=0)
    means = trace.received(batch=1, mean=True).loc[1, 2]
    assert (
        means[100] == pytest.approx(eager[1, 1, 2, 100:, 100].mean().item(), abs=1e-5)
        and not means[:70].any()
    )


def test_a_generation_is_traced_with_its_prompt():
    model, tokenizer = tiny_model(max_position_embeddings=32), tiny_tokenizer()
    answers = kit.generate(model, tokenizer, ["a longer prompt", "short"], max_new_tokens=4)
    trace, ids = kit.trace(model, answers), tokenizer("short").input_ids + answers[1].token_ids
    eager = eager_weights(model, {"input_ids": torch.tensor([ids], device=model.device)})[1, 0, 2]
    torch.testing.assert_close(trace.weights(1, 2, batch=1)[:9, :9], eager, atol=1e-5, rtol=0)
    torch.testing.assert_close(kit.trace(model, answers[1]).weights(1, 2), eager, atol=1e-5, rtol=0)
    assert [trace.view(batch=row).marks for row in range(2)] == [
        {"prompt ends": 15},
        {"prompt ends": 5},
    ]


@pytest.mark.parametrize("kind", [None, "linear", "yarn", "dynamic"])
def test_the_trained_length_counts_real_tokens_and_ignores_a_scaling(kind):
    model = tiny_model()
    if kind:
        kit.scale_rope(model, kind, factor=4)
    trace = kit.trace(model, padded_batch(30, (0, 5, 14)))
    assert [trace.view(batch=row).marks for row in range(3)] == [
        {"trained length": 16},
        {"trained length": 21},
        {},
    ]


def test_the_pass_stops_after_the_last_traced_layer():
    model, ids, ran = tiny_model(num_hidden_layers=3), token_ids(1, 9), []
    whole, before = kit.trace(model, ids, values=True), logits(model)
    with model.model.layers[2].register_forward_pre_hook(lambda *_: ran.append(2)):
        assert torch.equal(
            kit.trace(model, ids, layers=1, values=True).weights(1, 0), whole.weights(1, 0)
        )
    assert not ran and torch.equal(logits(model), before) and kit.active_patches(model) == []


def test_layers_may_differ_in_their_number_of_heads():
    sizes = {"num_key_value_heads": 2, "head_dim": 16, "num_experts": 4, "num_experts_per_tok": 2}
    model, ids = (
        tiny_model("laguna", num_attention_heads_per_layer=[2, 4], **sizes),
        token_ids(1, 12),
    )
    trace = kit.trace(model, ids)
    assert (
        trace.head_scores()["head"].tolist()
        == trace.received().reset_index()["head"].tolist()
        == [0, 1, 0, 1, 2, 3]
    )
    assert trace.head_scores()["sink"].iloc[-1] == pytest.approx(
        trace.weights(1, 3)[:, 0].mean().item(), abs=1e-5
    )
    assert trace.view().explore(1, -1).head.value == 3
    with pytest.raises(kit.KitError, match="head"):
        trace.weights(0, 2)


def test_the_kernels_own_options_are_followed():
    model, inputs = tiny_model("mistral", sliding_window=None), {"input_ids": token_ids(1, 20)}
    expected = tiny_model("mistral", sliding_window=5)
    for layer in expected.model.layers:
        layer.self_attn.scaling = 0.1
    kit.use_kernels(model, attention=partial(kernels.attention, window=5, scale=0.1))
    assert_equals_eager(
        kit.trace(model, inputs), eager_weights(expected, inputs), torch.ones(1, 20)
    )


def test_a_users_function_is_named_where_the_weights_do_not_explain_it():
    def right(q, k, v, scale=None):
        return kernels.reference.attention(q, k, v, scale=scale)

    model, ids = tiny_model(), token_ids(1, 20)
    with kit.use_kernels(model, attention=right):
        kit.trace(model, ids)
    kit.use_kernels(
        model, attention=lambda q, k, v, scale=None: right(2 * q, k, v, scale), layers=1
    )
    with pytest.raises(kit.KitError, match="In layer 1"):
        kit.trace(model, ids)


def test_scores_that_apply_to_no_query_are_nan():
    scores = kit.trace(tiny_model(), [5], layers=-1).head_scores()
    assert (scores["sink"] == 1).all() and (scores["layer"] == 1).all()
    assert scores[["previous", "duplicate", "induction"]].isna().all(axis=None)


def test_a_negative_layer_counts_from_the_models_end():
    traced = kit.trace(tiny_model(num_hidden_layers=3), token_ids(1, 9), layers=-2)
    assert traced.layers == [1] and torch.equal(traced.weights(-2, 0), traced.weights(1, 0))
    with pytest.raises(kit.KitError, match="not layer 2"):
        traced.weights(-1, 0)


@pytest.mark.hub
def test_pythias_known_heads(real_model):
    half = torch.randint(1000, 30000, (4, 50), generator=torch.Generator().manual_seed(0))
    scores = (
        kit.trace(real_model(PYTHIA)[0], half.repeat(1, 2))
        .head_scores()
        .set_index(["layer", "head"])
    )
    assert scores["previous"].idxmax() == (2, 1)
    assert set(scores["induction"].nlargest(3).index) == {(3, 6), (3, 5), (3, 1)}


@pytest.mark.parametrize("family", ["llama", "gpt_neox", "glm"])
def test_pair_scores_add_up_and_content_ignores_position(family):
    model, ids = tiny_model(family), token_ids(1, 12)
    kit.scale_rope(model, "yarn", factor=4)
    trace = kit.trace(model, ids)
    still = eager_weights(
        model,
        {"input_ids": ids, "position_ids": torch.full_like(ids, 3), "attention_mask": ids > 0},
    )
    sums = [trace.pair_scores(0, 3, 11, key).table.sum() for key in range(12)]
    for column, expected in (
        ("score", eager_weights(model, {"input_ids": ids})),
        ("content", still),
    ):
        weights = torch.tensor([row[column] for row in sums]).softmax(dim=0).float()
        torch.testing.assert_close(weights, expected[0, 0, 3, 11], atol=1e-5, rtol=0)


@pytest.mark.parametrize(("family", "channels"), [("llama", [2, 10]), ("glm", [4, 5])])
def test_pair_usage_finds_the_only_pair_in_use(family, channels):
    model = tiny_model(family, attention_bias=False)
    weight = model.model.layers[0].self_attn.q_proj.weight.data.view(4, 16, 64)
    weight[:, [channel for channel in range(16) if channel not in channels]] = 0
    usage = kit.trace(model, token_ids(1, 12)).pair_usage()
    assert usage.columns[usage.loc[0] > 0].tolist() == [2] and (usage.loc[1] > 0).all()


def test_nothing_quadratic_is_allocated():
    model, inputs = tiny_model("mistral", attention="eager"), padded_batch(4096, (9,))
    with torch.profiler.profile(profile_memory=True) as profile:
        trace = kit.trace(model, inputs, layers=0)
        trace.pooled(0, 0)
        trace.head_scores()
    largest = max(
        max(event.self_cpu_memory_usage, event.self_device_memory_usage)
        for event in profile.events()
    )
    assert (
        0 < largest <= 8 * 512 * 4096
    )  # a band of mask distances in int64, where one head's weights take 4 times that


@pytest.mark.parametrize(
    ("call", "named"),
    [
        (lambda trace: trace.weights(2, 0), "layer must be a whole number from -2 to 1"),
        (lambda trace: trace.weights(0, 4), "head"),
        (lambda trace: trace.weights(0, 0, batch=2), "batch"),
        (lambda trace: trace.weights(0, 0, [150]), "rows"),
        (lambda trace: trace.weights(0, 0, max_bytes=1000), "150 by 150 weights take .* GiB"),
        (lambda trace: trace.pooled(0, 0, slice(5, 5)), "rows"),
        (lambda trace: trace.pooled(0, 0, mode="min"), "mode"),
        (lambda trace: trace.view(before=kit.trace(tiny_model(), [1, 2])), "same tokens"),
        (lambda _: kit.trace(tiny_model(), "a text"), "token ids"),
        (lambda _: kit.trace(tiny_model(), []), "empty"),
        (lambda _: kit.trace(tiny_model(), [999]), "outside"),
        (lambda _: kit.trace(tiny_model(), [1], layers=[5]), "layer"),
        (
            lambda _: kit.trace(
                tiny_model(), {"input_ids": [1, 2, 3], "attention_mask": [1, 0, 1]}
            ),
            "not inside",
        ),
        (lambda _: kit.trace(tiny_model("gpt2"), [1, 2]).pair_usage(), "rotary"),
    ],
)
def test_bad_requests_are_named(traced, call, named):
    with pytest.raises(kit.KitError, match=named):
        call(traced[0])


def test_the_last_chosen_layer_is_recorded_without_attending():
    model, ids = tiny_model(), token_ids(1, 9)
    with kernels.count_launches() as launches:
        traced = kit.trace(model, ids, layers=[0, 1])
    assert launches == {"torch attention": 1}
    assert torch.equal(traced.weights(1, 2), kit.trace(model, ids).weights(1, 2))


def test_a_triton_score_mod_is_refused_since_the_weights_would_lack_it():
    pytest.importorskip("triton")
    from tests.patches.modifiers import by_index

    model = tiny_model()
    kit.use_kernels(model, attention=partial(kernels.attention, score_mod=by_index), layers=1)
    with pytest.raises(kit.KitError, match="In layer 1, your attention function"):
        kit.trace(model, token_ids(1, 9), layers=1)
