"""Traces and attributions that were made on Triton, against those of the same model in float64.

`test_trace.py` and `test_attribution.py` hold the latter to explicit weights and to autograd.
"""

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


CASES = {
    "plain": ("llama", {}, nothing),
    "a window": ("mistral", {}, nothing),
    "a soft cap": ("gemma2", FULL, nothing),
    "learned sinks": ("gpt_oss", FULL, nothing),
    "narrow values": ("deepseek_v3", {"num_key_value_heads": 2}, nothing),
    "two parts": ("llama", {}, rerope),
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


@pytest.mark.parametrize("inputs", INPUTS)
def test_each_text_is_scored_by_itself(inputs, monkeypatch):
    traces = fused_and_exact("plain", lambda model: kit.trace(model, INPUTS[inputs], layers=0))
    assert_same_statistics(*traces, monkeypatch, batch=-1, rows=slice(3, None, 2), mean=True)


def test_weights_that_are_scaled_by_their_values(monkeypatch):
    traces = fused_and_exact("learned sinks", lambda model: kit.trace(model, IDS, values=True))
    assert_same_statistics(*traces, monkeypatch)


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


@pytest.mark.parametrize("case", CASES)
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
