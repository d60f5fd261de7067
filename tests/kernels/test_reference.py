"""The references are the kernels' oracle, so they are held to definitions written another way."""

import itertools

import pytest
import torch

from kit.kernels import reference


@pytest.mark.parametrize(
    ("pairing", "partners"), [("halves", [(0, 2), (1, 3)]), ("adjacent", [(0, 1), (2, 3)])]
)
def test_rope_is_multiplication_by_a_unit_complex_number(pairing, partners):
    x = torch.randn(2, 3, 5, 6).double()
    angles = torch.randn(2, 5, 2).double()
    expected = x.clone()
    for pair, (a, b) in enumerate(partners):
        turned = torch.complex(x[..., a], x[..., b]) * torch.exp(1j * angles[:, None, :, pair])
        expected[..., a], expected[..., b] = turned.real, turned.imag
    got = reference.rope(x, angles.cos(), angles.sin(), pairing=pairing)
    torch.testing.assert_close(got, expected)


@pytest.mark.parametrize("causal", [True, False])
@pytest.mark.parametrize("window", [None, 3])
@pytest.mark.parametrize("prefix", [0, 2])
@pytest.mark.parametrize(("q_len", "k_len"), [(5, 9), (7, 4)])
def test_attention_one_query_at_a_time(causal, window, prefix, q_len, k_len):
    torch.manual_seed(0)
    q = torch.randn(1, 6, q_len, 8).double()
    k, v = torch.randn(2, 1, 2, k_len, 8).double()
    spans = torch.randint(0, k_len + 1, (1, 6, q_len, 2)).sort().values
    out = reference.attention(q, k, v, causal=causal, window=window, prefix=prefix, spans=spans)
    for head, i in itertools.product(range(6), range(q_len)):
        position = i + k_len - q_len
        first, stop = spans[0, head, i].tolist()
        in_reach = [j for j in range(first, stop) if window is None or position - j < window]
        keys = sorted({*range(prefix), *in_reach})
        keys = [j for j in keys if j <= position or not causal]
        weights = (k[0, head // 3, keys] @ q[0, head, i] / 8**0.5).softmax(dim=0)
        torch.testing.assert_close(out[0, head, i], weights @ v[0, head // 3, keys])


def test_the_soft_cap_the_sinks_and_the_log_sum_exp_one_query_at_a_time():
    torch.manual_seed(0)
    shapes = [(1, 2, 5, 8), (1, 1, 4, 8), (1, 1, 4, 3), (2,)]
    q, k, v, sinks = (torch.randn(shape).double() for shape in shapes)
    out, lse = reference.attention(q, k, v, softcap=0.7, sinks=sinks, return_lse=True)
    for head, i in itertools.product(range(2), range(5)):
        powers = (0.7 * (k[0, 0, :i] @ q[0, head, i] / 8**0.5 / 0.7).tanh()).exp()
        denominator = powers.sum() + sinks[head].exp()
        torch.testing.assert_close(out[0, head, i], powers @ v[0, 0, :i] / denominator)
        torch.testing.assert_close(lse[0, head, i], denominator.log())
