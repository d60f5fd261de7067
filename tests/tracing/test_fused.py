"""Traces and attributions that were made on Triton, against those of the same model in float64.

`test_trace.py` and `test_attribution.py` hold the latter to explicit weights and to autograd.
"""

from pathlib import Path

import pandas as pd
import pytest
import torch

import kit
from kit import kernels
from kit.kernels.launch import launch_settings
from kit.kernels.tile_sizes import Tiles
from tests.tiny import DEVICE, padded_batch, tiny_model, token_ids

pytest.importorskip("triton")

SMALL = {"num_hidden_layers": 1, "num_attention_heads": 2, "num_key_value_heads": 1}
FULL = {"layer_types": ["full_attention"]}
IDS = token_ids(1, 40) % 9 + 2
PACKED = torch.cat([torch.arange(17), torch.arange(23)])[None].to(DEVICE)


def nothing(model):
    pass


def rerope(model):
    kit.remap_positions(model, "rerope", window=5, damping=1.0)


def alibi(model):
    slopes = torch.tensor([0.5, 0.1], device=DEVICE)
    kit.edit_attention(model, score_mod=lambda score, b, h, q, k: score - slopes[h] * (q - k))


def first_tokens_and_a_window(model):
    kit.edit_attention(model, mask_mod=lambda b, h, q, k: (k < 2) | (q - k < 6))


def holes(model):
    """The second head's first query sees no key."""

    def visible(b, h, q, k):
        return (q - k + b + h) % 3 != 1

    kit.edit_attention(model, mask_mod=visible, name="holes")


def a_scheme_for_each_head_and_edits(model):
    def slower(q_pos, k_pos, at):
        return q_pos / (2 + at.head), k_pos / (2 + at.head)

    kit.remap_positions(model, slower, window=5)
    alibi(model)
    holes(model)


CASES = {
    "plain": ("llama", {}, nothing),
    "a window": ("mistral", {}, nothing),
    "a soft cap": ("gemma2", FULL, nothing),
    "learned sinks": ("gpt_oss", FULL, nothing),
    "narrow values": ("deepseek_v3", {"num_key_value_heads": 2}, nothing),
    "two parts": ("llama", {}, rerope),
    "a score_mod": ("llama", {}, alibi),
    "a mask_mod": ("llama", {}, first_tokens_and_a_window),
    "holes": ("llama", {}, holes),
    "a stack": ("llama", {}, a_scheme_for_each_head_and_edits),
}


@pytest.fixture(autouse=True)
def small_tiles():
    with launch_settings(tiles=Tiles(16, 16) if DEVICE == "cpu" else None):
        yield


def fused_and_exact(case, probe, **sizes):
    family, changes, patch = CASES[case]
    model, exact = (tiny_model(family, **SMALL | changes | sizes) for _ in range(2))
    exact.config._experts_implementation = "eager"  # the fused ones have no float64
    patch(model)
    patch(exact.double())
    with kit.use_kernels(model, backend="triton"):
        return probe(model), probe(exact)


def assert_same(got, exact, atol=1e-4):
    pd.testing.assert_frame_equal(got, exact, check_dtype=False, atol=atol, rtol=1e-4)


def assert_same_statistics(fused, exact, monkeypatch, **received):
    def tables(trace):
        return trace.head_scores(), trace.entropy_by_position(), trace.received(**received)

    expected = tables(exact)
    monkeypatch.delattr("kit.attention.call.AttentionCall.band_scores")
    with kernels.count_launches() as launches:
        for got, table in zip(tables(fused), expected, strict=True):
            assert_same(got, table)
    assert set(launches) == {"statistics"}


@pytest.mark.parametrize("case", CASES)
def test_a_trace_equals_float64(case, monkeypatch):
    assert_same_statistics(*fused_and_exact(case, lambda model: kit.trace(model, IDS)), monkeypatch)


INPUTS = {
    "left padding": padded_batch(24, (0, 18)) | {"input_ids": token_ids(2, 24) % 3},
    "right padding": padded_batch(24, (0, 5), "right") | {"input_ids": token_ids(2, 24) % 3},
    "packed texts": {"input_ids": IDS, "position_ids": PACKED},
}


@pytest.mark.parametrize(
    ("inputs", "case"),
    [("left padding", "a stack"), ("right padding", "plain"), ("packed texts", "a mask_mod")],
)
def test_each_text_is_scored_by_itself(inputs, case, monkeypatch):
    traces = fused_and_exact(case, lambda model: kit.trace(model, INPUTS[inputs], layers=0))
    assert_same_statistics(*traces, monkeypatch, batch=-1, rows=slice(3, None, 2), mean=True)


@pytest.mark.parametrize("case", ["learned sinks", "holes"])
def test_weights_that_are_scaled_by_their_values(case, monkeypatch):
    traces = fused_and_exact(case, lambda model: kit.trace(model, IDS[:, :20], values=True))
    assert_same_statistics(*traces, monkeypatch)


def test_a_tuned_prefix_takes_its_share_and_is_no_key_of_the_text(monkeypatch):
    model = kit.load_model(Path(__file__).parents[1] / "data/chatglm/v2-prefix", dtype="float32")
    ids = IDS[:, :9]
    expected = kit.trace(model, ids, layers=0), kit.attribute(model, ids, layers=-1)
    with kit.use_kernels(model, backend="triton", layers=0):
        trace = kit.trace(model, ids, layers=0)
    with kit.use_kernels(model, backend="triton", layers=-1):
        result = kit.attribute(model, ids, layers=-1)
    assert_same(result.tokens(), expected[1].tokens())
    assert_same(result.edges(3), expected[1].edges(3))
    assert_same_statistics(trace, expected[0], monkeypatch)


def test_an_edit_costs_no_band_of_scores_and_is_refused_once_it_has_changed(monkeypatch):
    model = tiny_model(**SMALL)
    table = torch.zeros(40, device=DEVICE)
    window = 4
    kit.use_kernels(model, backend="triton")
    kit.edit_attention(
        model,
        score_mod=lambda score, b, h, q, k: score + table[k],
        mask_mod=lambda b, h, q, k: q - k < window,
    )
    with monkeypatch.context() as patched:
        patched.delattr("kit.attention.call.AttentionCall.band_scores")
        trace = kit.trace(model, IDS[:, :12])

    def assert_refused():
        for read in (trace.head_scores, trace.received, lambda: trace.weights(0, 0)):
            with pytest.raises(kit.KitError, match="no longer returns"):
                read()

    table[3] = 1
    assert_refused()
    table[3] = 0
    window = 5
    assert_refused()
    window = 4
    assert trace.weights(0, 0).count_nonzero(dim=1).max() == 4


def test_a_row_of_scores_too_large_for_its_lse_stays_on_bands():
    model = tiny_model(**SMALL)
    kit.edit_attention(model, score_mod=lambda score, b, h, q, k: score - 1e9 * (q == 2))
    expected = kit.trace(model, IDS[:, :8]).received()
    with kit.use_kernels(model, backend="triton"):
        trace = kit.trace(model, IDS[:, :8])
    with kernels.count_launches() as launches:
        assert_same(trace.received(), expected)
    assert not launches


def test_rows_add_up_to_1_at_scores_whose_lse_is_coarsely_rounded():
    model = tiny_model(**SMALL)
    model.model.layers[0].self_attn.q_proj.weight.data *= 1e5
    with kit.use_kernels(model, backend="triton"):
        received = kit.trace(model, IDS).received()
    assert received.sum(axis=1).tolist() == pytest.approx([40, 40], abs=1e-4)


def test_a_saved_trace_has_the_same_scores_and_other_backends_launch_no_triton(tmp_path):
    fused, exact = fused_and_exact("two parts", lambda model: kit.trace(model, IDS[:, :16]))
    fused.save(tmp_path / "trace")
    with kernels.count_launches() as launches:
        loaded = kit.load_trace(tmp_path / "trace").head_scores()
        exact.head_scores()
    assert not launches["statistics"]
    assert_same(fused.head_scores(), loaded)


@pytest.mark.parametrize(
    "case", ["plain", "learned sinks", "narrow values", "two parts", "a stack"]
)
def test_an_attribution_equals_float64(case):
    ids = torch.arange(2, 42, device=DEVICE)  # under a remapping, copies of a token would tie
    fused, exact = fused_and_exact(case, lambda model: kit.attribute(model, ids, answer=30))
    with kernels.count_launches() as launches:
        assert_same(fused.tokens(), exact.tokens())
    assert set(launches) == {"statistics"}
    assert_same(fused.edges(100), exact.edges(100))
    assert_same(fused.heads(), exact.heads())
    assert_same(fused.view().received(), exact.view().received())


@pytest.mark.parametrize("sharpness", [1, 8])
def test_only_queries_that_may_have_a_strong_edge_are_read(sharpness, monkeypatch):
    """In sharp attention, the strongest edges hold nearly all of their queries' weight."""
    monkeypatch.setattr("kit.tracing.attribution.EDGES_KEPT", 3)
    monkeypatch.setattr("kit.attention.call.AttentionCall.rows_to_read", 2)
    model = tiny_model(**SMALL)
    model.model.layers[0].self_attn.q_proj.weight.data *= sharpness
    expected = kit.attribute(model, IDS, answer=39).edges(3)
    with kit.use_kernels(model, backend="triton"):
        result = kit.attribute(model, IDS, answer=39)

    read = []
    terms = type(result._effects)._terms

    def noting_terms(self, layer, head, queries, scores):
        read.extend(queries)
        return terms(self, layer, head, queries, scores)

    monkeypatch.setattr(type(result._effects), "_terms", noting_terms)
    assert_same(result.edges(3), expected)
    assert len(read) <= 10
