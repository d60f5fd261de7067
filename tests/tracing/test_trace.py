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


def assert_near(got, expected, within=1e-5):
    torch.testing.assert_close(got, expected, atol=within, rtol=0)


def assert_equals_eager(trace, eager, mask):
    for layer in trace.layers:
        for batch, real in enumerate(mask.bool().cpu()):
            heads = range(trace.num_heads)
            ours = torch.stack([trace.weights(layer, head, batch=batch) for head in heads])
            assert (ours - eager[layer, batch])[:, real].abs().max() <= 1e-5


@pytest.mark.parametrize("family", [*FAMILIES, "gpt2"])
@pytest.mark.parametrize("side", ["left", "right"])
def test_weights_equal_eager_attention(family, side):
    model = tiny_model(family, max_position_embeddings=150)
    inputs = padded_batch(150, (0, 70), side)
    positions = (inputs["attention_mask"].cumsum(dim=1) - 1).clamp(min=0)
    eager = eager_weights(model, inputs | {"position_ids": positions})
    assert_equals_eager(kit.trace(model, inputs), eager, inputs["attention_mask"])


@pytest.mark.parametrize("family", ["bart", "roberta"])
def test_left_padding_is_refused_where_positions_cannot_skip_it(family):
    bart_sizes = {"decoder_layers": 2, "decoder_attention_heads": 4, "init_std": 0.15}
    model = tiny_model(family, is_decoder=True, pad_token_id=1, **bart_sizes)
    kit.trace(model, padded_batch(side="right"))
    with pytest.raises(kit.KitError, match="Pad on the right"):
        kit.trace(model, padded_batch(side="left"))


@pytest.mark.parametrize("family", ["llama", "glm"])
def test_on_the_kernels_with_scaled_rope(backend, family):
    model = tiny_model(family)
    inputs = padded_batch(40)
    kit.scale_rope(model, "yarn", factor=4)
    eager = eager_weights(model, inputs)
    patch = kit.use_kernels(model, backend=backend)
    assert_equals_eager(kit.trace(model, inputs), eager, inputs["attention_mask"])
    assert patch.launches["prefill" if backend == "triton" else "torch attention"] == 2


@pytest.mark.hub
def test_smollm_equals_eager_attention(real_model):
    model, tokenizer = real_model(SMOLLM)
    text = kit.sample_text()
    inputs = tokenizer([text[:320], text[900:1050]], padding=True, return_tensors="pt")
    inputs = inputs.to(model.device)
    trace = kit.trace(model, inputs)
    assert_equals_eager(trace, eager_weights(model, inputs), inputs["attention_mask"])


def test_a_model_that_is_set_to_eager_attention_gives_its_own_weights():
    model = tiny_model(attention="eager")
    inputs = padded_batch(40, side="right")
    trace = kit.trace(model, inputs)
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
    assert model.training
    assert model.config._attn_implementation == attention
    assert kit.active_patches(model) == []
    assert not any(module._forward_hooks or module._forward_pre_hooks for module in model.modules())
    assert torch.equal(logits(model.eval()), before)


@pytest.fixture(scope="module")
def traced():
    """A trace and eager weights, on a left-padded batch with many repeated tokens."""
    model = tiny_model()
    inputs = padded_batch(150, (0, 70))
    inputs["input_ids"] %= 40
    return kit.trace(model, inputs), eager_weights(model, inputs), inputs["attention_mask"].cpu()


@st.composite
def regions(draw):
    start = draw(st.integers(0, 149))
    return slice(start, start + draw(st.integers(1, 150)))


@given(
    rows=st.slices(150).filter(lambda s: (s.step or 1) > 0),
    cols=regions() | st.lists(st.integers(-150, 149)),
)
def test_any_rectangle(traced, rows, cols):
    trace, eager, _ = traced
    assert_near(trace.weights(1, 2, rows, cols), eager[1, 0, 2][rows][:, cols])


@given(regions(), regions(), st.integers(1, 160), st.sampled_from(["max", "mean"]))
@example(rows=slice(0, 61), cols=slice(0, 65), size=17, mode="max")
@example(rows=slice(0, 150), cols=slice(0, 150), size=50, mode="mean")
def test_pooling(traced, rows, cols, size, mode):
    trace, eager, _ = traced
    region = eager[1, 0, 2, rows, cols]
    pool = torch.nn.functional.max_pool2d if mode == "max" else torch.nn.functional.avg_pool2d
    block = [math.ceil(extent / size) for extent in region.shape]
    expected = pool(region[None], block, ceil_mode=True)[0]
    assert_near(trace.pooled(1, 2, rows, cols, size=size, mode=mode), expected)


def test_a_pooled_change_keeps_its_sign():
    model = tiny_model()
    ids = token_ids(1, 40)
    before = kit.trace(model, ids)
    with kit.scale_rope(model, "linear", factor=4):
        after = kit.trace(model, ids)
    change = (after.weights(0, 0) - before.weights(0, 0)).flatten()
    assert after.pooled(0, 0, size=1, before=before) == change[change.abs().argmax()] != 0
    assert before.pooled(0, 0, size=1, before=after) == -change[change.abs().argmax()]


def test_head_scores_against_a_loop_over_queries(traced):
    trace, eager, mask = traced
    names = ("entropy", "distance", "sink", "previous", "duplicate", "induction")
    values = {name: [] for name in names}
    for batch, query in mask.nonzero().tolist():
        weights = eager[:, batch, :, query].double()
        ids = trace.input_ids[batch]
        first = int(mask[batch].argmax())
        values["entropy"].append(torch.special.entr(weights).sum(dim=-1))
        values["distance"].append(weights @ (query - torch.arange(150).double()))
        values["sink"].append(weights[..., first])
        if query > first:
            values["previous"].append(weights[..., query - 1])
        copies = [key for key in range(first, query) if ids[key] == ids[query]]
        if copies:
            values["duplicate"].append(weights[..., copies].sum(dim=-1))
            values["induction"].append(weights[..., [key + 1 for key in copies]].sum(dim=-1))

    table = trace.head_scores()
    assert list(table) == ["layer", "head", "kv_head", *values]
    heads = [[layer, head, head // 2] for layer in range(2) for head in range(4)]
    assert table.iloc[:, :3].to_numpy().tolist() == heads
    for name, rows in values.items():
        means = torch.stack(rows).mean(dim=0).flatten()
        assert table[name].tolist() == pytest.approx(means.tolist(), abs=1e-4)
    tenth = (values["entropy"][9] + values["entropy"][150 + 9]).mean(dim=-1) / 2
    assert trace.entropy_by_position().loc[9].tolist() == pytest.approx(tenth.tolist(), abs=1e-4)


def test_received_adds_up_the_real_queries_weights(traced):
    trace, eager, _ = traced
    table = trace.received(batch=1)
    expected = eager[:, 1, :, 70:].sum(dim=2).flatten(0, 1)
    assert table.index.tolist() == [(layer, head) for layer in range(2) for head in range(4)]
    assert_near(torch.tensor(table.to_numpy()), expected, within=1e-4)
    means = trace.received(batch=1, mean=True).loc[1, 2]
    assert means[100] == pytest.approx(eager[1, 1, 2, 100:, 100].mean().item(), abs=1e-5)
    assert not means[:70].any()


def test_a_generation_is_traced_with_its_prompt():
    model = tiny_model(max_position_embeddings=32)
    tokenizer = tiny_tokenizer()
    answers = kit.generate(model, tokenizer, ["a longer prompt", "short"], max_new_tokens=4)
    trace = kit.trace(model, answers)
    ids = tokenizer("short").input_ids + answers[1].token_ids
    eager = eager_weights(model, {"input_ids": torch.tensor([ids], device=model.device)})[1, 0, 2]
    assert_near(trace.weights(1, 2, batch=1)[:9, :9], eager)
    assert_near(kit.trace(model, answers[1]).weights(1, 2), eager)
    marks = [trace.view(batch=row).marks for row in range(2)]
    assert marks == [{"prompt ends": 15}, {"prompt ends": 5}]


@pytest.mark.parametrize("kind", [None, "linear", "yarn", "dynamic"])
def test_the_trained_length_counts_real_tokens_and_ignores_a_scaling(kind):
    model = tiny_model()
    if kind:
        kit.scale_rope(model, kind, factor=4)
    trace = kit.trace(model, padded_batch(30, (0, 5, 14)))
    marks = [trace.view(batch=row).marks for row in range(3)]
    assert marks == [{"trained length": 16}, {"trained length": 21}, {}]


def test_the_pass_stops_after_the_last_traced_layer():
    model = tiny_model(num_hidden_layers=3)
    ids = token_ids(1, 9)
    ran = []
    whole = kit.trace(model, ids, values=True)
    before = logits(model)
    with model.model.layers[2].register_forward_pre_hook(lambda *_: ran.append(2)):
        partial_trace = kit.trace(model, ids, layers=1, values=True)
    assert torch.equal(partial_trace.weights(1, 0), whole.weights(1, 0))
    assert not ran
    assert torch.equal(logits(model), before)
    assert kit.active_patches(model) == []


def uneven_model(**changes):
    """Its first layer has two heads, and its second has four."""
    sizes = {"num_key_value_heads": 2, "head_dim": 16, "num_experts": 4, "num_experts_per_tok": 2}
    return tiny_model("laguna", num_attention_heads_per_layer=[2, 4], **sizes, **changes)


def test_layers_may_differ_in_their_number_of_heads():
    trace = kit.trace(uneven_model(), token_ids(1, 12))
    scores = trace.head_scores()
    assert scores["head"].tolist() == [0, 1, 0, 1, 2, 3]
    assert trace.received().reset_index()["head"].tolist() == [0, 1, 0, 1, 2, 3]
    on_first_token = trace.weights(1, 3)[:, 0].mean().item()
    assert scores["sink"].iloc[-1] == pytest.approx(on_first_token, abs=1e-5)
    assert trace.view().explore(1, -1).head.value == 3
    with pytest.raises(kit.KitError, match="head"):
        trace.weights(0, 2)


def test_retrieval_heads_ranks_each_head_where_layers_differ_in_their_number():
    model = uneven_model(max_position_embeddings=256)
    table = kit.retrieval_heads(model, tiny_tokenizer(), length=240, trials=1)
    heads = sorted(zip(table["layer"], table["head"], strict=True))
    assert heads == [(0, 0), (0, 1), (1, 0), (1, 1), (1, 2), (1, 3)]


def test_the_kernels_own_options_are_followed():
    model = tiny_model("mistral", sliding_window=None)
    inputs = {"input_ids": token_ids(1, 20)}
    expected = tiny_model("mistral", sliding_window=5)
    for layer in expected.model.layers:
        layer.self_attn.scaling = 0.1
    kit.use_kernels(model, attention=partial(kernels.attention, window=5, scale=0.1))
    trace = kit.trace(model, inputs)
    assert_equals_eager(trace, eager_weights(expected, inputs), torch.ones(1, 20))


def test_a_users_function_is_named_where_the_weights_do_not_explain_it():
    def right(q, k, v, scale=None):
        return kernels.reference.attention(q, k, v, scale=scale)

    def sharper(q, k, v, scale=None):
        return right(2 * q, k, v, scale)

    model = tiny_model()
    ids = token_ids(1, 20)
    with kit.use_kernels(model, attention=right):
        kit.trace(model, ids)
    kit.use_kernels(model, attention=sharper, layers=1)
    with pytest.raises(kit.KitError, match="In layer 1"):
        kit.trace(model, ids)


def test_scores_that_apply_to_no_query_are_nan():
    scores = kit.trace(tiny_model(), [5], layers=-1).head_scores()
    assert (scores["sink"] == 1).all()
    assert (scores["layer"] == 1).all()
    assert scores[["previous", "duplicate", "induction"]].isna().all(axis=None)


def test_a_negative_layer_counts_from_the_models_end():
    traced = kit.trace(tiny_model(num_hidden_layers=3), token_ids(1, 9), layers=-2)
    assert traced.layers == [1]
    assert torch.equal(traced.weights(-2, 0), traced.weights(1, 0))
    with pytest.raises(kit.KitError, match="not layer 2"):
        traced.weights(-1, 0)


@pytest.mark.hub
def test_pythias_known_heads(real_model):
    half = torch.randint(1000, 30000, (4, 50), generator=torch.Generator().manual_seed(0))
    model, _ = real_model(PYTHIA)
    scores = kit.trace(model, half.repeat(1, 2)).head_scores().set_index(["layer", "head"])
    assert scores["previous"].idxmax() == (2, 1)
    assert set(scores["induction"].nlargest(3).index) == {(3, 6), (3, 5), (3, 1)}


@pytest.mark.parametrize("family", ["llama", "gpt_neox", "glm"])
def test_pair_scores_add_up_and_content_ignores_position(family):
    model = tiny_model(family)
    ids = token_ids(1, 12)
    kit.scale_rope(model, "yarn", factor=4)
    trace = kit.trace(model, ids)
    at_one_position = {"position_ids": torch.full_like(ids, 3), "attention_mask": ids > 0}
    moving = eager_weights(model, {"input_ids": ids})
    still = eager_weights(model, {"input_ids": ids} | at_one_position)
    sums = [trace.pair_scores(0, 3, 11, key).table.sum() for key in range(12)]
    for column, expected in (("score", moving), ("content", still)):
        weights = torch.tensor([row[column] for row in sums]).softmax(dim=0).float()
        assert_near(weights, expected[0, 0, 3, 11])


@pytest.mark.parametrize(("family", "channels"), [("llama", [2, 10]), ("glm", [4, 5])])
def test_pair_usage_finds_the_only_pair_in_use(family, channels):
    model = tiny_model(family, attention_bias=False)
    weight = model.model.layers[0].self_attn.q_proj.weight.data.view(4, 16, 64)
    weight[:, [channel for channel in range(16) if channel not in channels]] = 0
    usage = kit.trace(model, token_ids(1, 12)).pair_usage()
    assert usage.columns[usage.loc[0] > 0].tolist() == [2]
    assert (usage.loc[1] > 0).all()


def test_nothing_quadratic_is_allocated(monkeypatch):
    # The profiler is slow for each operation, so the bands are few.
    monkeypatch.setattr("kit.attention.call.FEWEST_ROWS", 256)
    model = tiny_model("mistral", attention="eager", num_attention_heads=2)
    inputs = padded_batch(4096, (9,))
    with torch.profiler.profile(profile_memory=True) as profile:
        trace = kit.trace(model, inputs, layers=0)
        trace.pooled(0, 0, size=16)
        trace.head_scores()
    largest = max(
        max(event.self_cpu_memory_usage, event.self_device_memory_usage)
        for event in profile.events()
    )
    # A band of mask distances in int64. One head's weights take 4 times that.
    assert 0 < largest <= 8 * 512 * 4096


WITH_A_HOLE = {"input_ids": [1, 2, 3], "attention_mask": [1, 0, 1]}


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
        (lambda _: kit.trace(tiny_model(), WITH_A_HOLE), "not inside"),
        (lambda _: kit.trace(tiny_model("gpt2"), [1, 2]).pair_usage(), "rotary"),
    ],
)
def test_bad_requests_are_named(traced, call, named):
    with pytest.raises(kit.KitError, match=named):
        call(traced[0])


def test_the_last_chosen_layer_is_recorded_without_attending():
    model = tiny_model()
    ids = token_ids(1, 9)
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
