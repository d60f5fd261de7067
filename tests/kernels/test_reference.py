"""The references are the kernels' oracle, so they are checked against definitions written another way."""

import itertools

import pytest
import torch

from kit.kernels import reference


@pytest.mark.parametrize(
    ("pairing", "partners"), [("halves", [(0, 2), (1, 3)]), ("adjacent", [(0, 1), (2, 3)])]
)
def test_rope_is_multiplication_by_a_unit_complex_number(pairing, partners):
    x, angles = torch.randn(2, 3, 5, 6).double(), torch.randn(2, 5, 2).double()
    expected = x.clone()
    for pair, (a, b) in enumerate(partners):
        turned = torch.complex(x[..., a], x[..., b]) * torch.exp(1j * angles[:, None, :, pair])
        expected[..., a], expected[..., b] = turned.real, turned.imag
    torch.testing.assert_close(
        reference.rope(x, angles.cos(), angles.sin(), pairing=pairing), expected
    )


@pytest.mark.parametrize(
    ("causal", "window", "prefix"), list(itertools.product([True, False], [None, 3], [0, 2]))
)
@pytest.mark.parametrize(("q_len", "k_len"), [(5, 9), (7, 4)])
def test_attention_one_query_at_a_time(causal, window, prefix, q_len, k_len):
    torch.manual_seed(0)
    q, k, v = (
        torch.randn(1, heads, length, 8).double()
        for heads, length in ((6, q_len), (2, k_len), (2, k_len))
    )
    spans = torch.randint(0, k_len + 1, (1, 6, q_len, 2)).sort().values
    out = reference.attention(q, k, v, causal=causal, window=window, prefix=prefix, spans=spans)
    for head, i in itertools.product(range(6), range(q_len)):
        position, (first, stop) = i + k_len - q_len, spans[0, head, i].tolist()
        keys = [
            j
            for j in range(k_len)
            if j < prefix or (first <= j < stop and position - j < (window or 99))
        ]
        keys = [j for j in keys if j <= position or not causal]
        weights = (k[0, head // 3, keys] @ q[0, head, i] / 8**0.5).softmax(dim=0)
        torch.testing.assert_close(out[0, head, i], weights @ v[0, head // 3, keys])


def test_the_soft_cap_the_sinks_and_the_log_sum_exp_one_query_at_a_time():
    torch.manual_seed(0)
    q, k, v, sinks = (
        torch.randn(shape).double() for shape in ((1, 2, 5, 8), (1, 1, 4, 8), (1, 1, 4, 3), (2,))
    )
    out, lse = reference.attention(q, k, v, softcap=0.7, sinks=sinks, return_lse=True)
    for head, i in itertools.product(range(2), range(5)):
        powers = (0.7 * (k[0, 0, :i] @ q[0, head, i] / 8**0.5 / 0.7).tanh()).exp()
        denominator = powers.sum() + sinks[head].exp()
        torch.testing.assert_close(out[0, head, i], powers @ v[0, 0, :i] / denominator)
        torch.testing.assert_close(lse[0, head, i], denominator.log())
