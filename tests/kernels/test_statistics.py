"""The statistics kernel against sums over explicit weights in float64."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from kit import kernels, workbench
from kit.kernels import reference
from kit.kernels.arguments import Options
from tests.kernels.helpers import DTYPES, heads, randn, spans_of
from tests.tiny import DEVICE

statistics = pytest.importorskip("kit.kernels.statistics")

PLAIN = Options(None, None, None, None, "halves", True, None, 0, 0.5, None, True)


def exact_weights(q, k, **options):
    """In float64, with their log-sum-exp. The values are the rows of an identity."""
    identity = torch.eye(k.shape[2], device=DEVICE).expand(*k.shape[:2], -1, -1)
    tensors = (x.double() for x in (q, k, identity))
    return reference.attention(*tensors, scale=PLAIN.scale, return_lse=True, **options)


def assert_close(got, exact):
    """The sums are taken in fp32, whatever the dtype of q and k."""
    torch.testing.assert_close(got.double(), exact, atol=3e-5, rtol=3e-5)


@st.composite
def calls(draw):
    """([q, k, v], options, the key at which each key's text starts)."""

    def one_of(*choices):
        return draw(st.sampled_from(choices))

    batch, q_heads, kv_heads = one_of((1, 2, 1), (2, 1, 1), (1, 2, 2))
    q_len = one_of(1, 17, 48, 67) if DEVICE == "cpu" else one_of(1, 67, 384, 531)
    tuned = one_of(0, 3)
    k_len = tuned + q_len
    options = {"window": one_of(None, None, 40), "prefix": tuned, "softcap": one_of(None, 3.0)}
    keys = torch.arange(k_len, device=DEVICE)
    second_text = tuned + one_of(0, 0, 5, 16)
    starts = torch.where(keys < second_text, tuned, second_text).expand(batch, -1)
    if second_text > tuned:
        options["spans"] = spans_of(starts[:, None, tuned:], k_len)
    tensors = heads(batch, q_heads, kv_heads, q_len, k_len, one_of(8, 24), one_of(*DTYPES), 12)
    return tensors, options, starts


@settings(max_examples=8)
@given(calls())
def test_each_sum_equals_float64(call):
    (q, k, v), options, starts = call
    exact, lse = exact_weights(q, k, **options)
    weights = statistics.Weights(q, k, lse.float(), PLAIN._replace(**options))
    tokens = (3 * randn(*starts.shape)).long().abs()
    tokens[:, : options["prefix"]] = -1
    d_out = randn(*q.shape[:3], v.shape[3], dtype=q.dtype, seed=3)
    gains = statistics.Gains(v, d_out)
    exact_gains = d_out.double() @ v.double().repeat_interleave(len(q[0]) // len(v[0]), dim=1).mT
    ones = torch.ones_like(weights.lse)

    with kernels.count_launches() as launches:
        for_heads = statistics.sum_for_heads(weights, tokens, starts)
        total, means = statistics.sum_rows(weights, gains)
        by_row, by_key = statistics.sum_for_edges(weights, ones, gains, means)
        columns = statistics.sum_columns(weights, 2 * ones)
    assert launches == {"statistics": 4}
    assert_close(for_heads, reference.sums_for_heads(exact, tokens, starts))
    assert_close(total, exact.sum(dim=3))
    assert_close(means, (exact * exact_gains).sum(dim=3))
    assert_close(columns, 2 * exact.sum(dim=2))
    exact_by_row, exact_by_key = reference.sums_for_edges(exact, exact_gains, means.double())
    assert_close(by_row, exact_by_row)
    assert_close(by_key, exact_by_key)


def test_the_bound_lies_above_every_minor_effect():
    weights = torch.linspace(0, reference.MINOR_WEIGHT - 1e-6, 50).view(1, 1, -1, 1)
    (bounds, _, _), _ = reference.sums_for_edges(weights, torch.ones(1), torch.zeros(1, 1, 50))
    assert (bounds >= (weights / (1 - weights))[..., 0] - 1e-6).all()


def test_a_query_that_is_left_out_adds_nothing():
    q, k, _ = heads(q_len=70)
    exact, lse = exact_weights(q, k)
    chosen = (torch.arange(70, device=DEVICE) % 7 != 0) & (torch.arange(70, device=DEVICE) > 30)
    q[:, :, ~chosen] = torch.nan
    weights = statistics.Weights(q, k, lse.float().masked_fill(~chosen, -torch.inf), PLAIN)
    columns = statistics.sum_columns(weights, torch.ones_like(weights.lse))
    assert_close(columns, exact[:, :, chosen].sum(dim=2))


@pytest.mark.parametrize("target", ["sm_80", "sm_90"])
def test_the_heaviest_variants_fit_and_do_not_spill_in_the_inner_loop(target):
    q, k, v = workbench.random_heads(256, head_dim=128, dtype=torch.bfloat16, device="cpu")
    rows = torch.zeros(q.shape[:3])
    tokens = torch.zeros(1, 256, dtype=torch.long)
    weights = statistics.Weights(q, k, rows, PLAIN)

    def heads_and_edges():
        statistics.sum_for_heads(weights, tokens, tokens)
        statistics.sum_for_edges(weights, rows, statistics.Gains(v, q), rows)

    table = workbench.compile_report(heads_and_edges, targets=target).table
    assert len(table) == 2
    assert table["fits"].all(), table
    assert (table["loop_spills"] == 0).all(), table
    assert (table["matrix"] != "none").all(), table
    assert (table["async_copies"] > 0).all(), table
