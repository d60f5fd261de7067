import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import kit
from kit import kernels
from tests.kernels.helpers import DTYPES, assert_matches_float64, randn, tables

PAIRINGS = ["halves", "adjacent"]


@given(data=st.data(), dtype=st.sampled_from(DTYPES), pairing=st.sampled_from(PAIRINGS))
def test_any_shape_and_layout_forward_and_backward(backend, data, dtype, pairing):
    head_dim = data.draw(st.sampled_from([2, 8, 20, 64, 80, 96, 256]))
    shape = [data.draw(st.integers(1, most)) for most in (3, 5, 70)] + [head_dim]
    order = data.draw(st.permutations(range(4)))
    in_memory = randn(*(shape[axis] for axis in order), dtype=dtype)
    x = in_memory.permute(*(order.index(axis) for axis in range(4)))
    table_batch = data.draw(st.sampled_from([1, shape[0]]))
    pairs = data.draw(st.integers(1, head_dim // 2))
    rotation = tables(table_batch, shape[2], pairs)
    assert_matches_float64("rope", [x], backend, gradients=True, pairing=pairing, **rotation)


@pytest.mark.parametrize("pairing", PAIRINGS)
@pytest.mark.parametrize("dtype", DTYPES)
def test_the_rest_of_a_head_passes_through_bit_for_bit(backend, pairing, dtype):
    x = randn(2, 3, 17, 24, dtype=dtype)
    d_out = randn(2, 3, 17, 24, dtype=dtype, seed=1)
    x[0, 0, 0, -2:] = torch.tensor([torch.inf, -0.0])
    out = kernels.rope(x.requires_grad_(), **tables(2, 17, 3), pairing=pairing, backend=backend)
    out.backward(d_out)

    def bits_of_the_rest(heads):
        return heads[..., 6:].contiguous().view(torch.uint8)

    assert torch.equal(bits_of_the_rest(out), bits_of_the_rest(x))
    assert torch.equal(bits_of_the_rest(x.grad), bits_of_the_rest(d_out))


def test_each_row_has_its_own_positions(backend):
    x = randn(3, 2, 9, 16)
    cos, sin = tables(3, 9, 8).values()
    together = kernels.rope(x, cos, sin, backend=backend)
    for row in range(3):
        alone = kernels.rope(x[[row]], cos[[row]], sin[[row]], backend=backend)
        assert torch.equal(together[[row]], alone)


def test_tables_with_any_strides(backend):
    cos, sin = tables(2, 18, 16).values()
    x = randn(2, 2, 9, 16)
    assert_matches_float64("rope", [x], backend, cos=cos[:, :9, :8], sin=sin[:, ::2, ::2])
    expanded = cos[:1, :9, :8].expand(2, -1, -1)
    assert_matches_float64("rope", [x], backend, cos=expanded, sin=sin[:, 9:, 8:])


@pytest.mark.parametrize("shape", [(1, 9, 16), (1, 8, 8), (3, 9, 8), (9, 8)])
def test_misshapen_tables_are_refused(shape):
    with pytest.raises(kit.KitError, match=r"cos must be a float tensor \[2 or 1, 9, at most 8\]"):
        kernels.rope(randn(2, 2, 9, 16), randn(*shape), randn(*shape))


def test_learned_tables_are_refused_by_triton_and_served_by_auto():
    x = randn(1, 1, 4, 8)
    cos, sin = tables(1, 4, 4).values()
    with pytest.raises(kit.KitError, match='backend="torch"'):
        kernels.rope(x, cos.requires_grad_(), sin, backend="triton")
    kernels.rope(x, cos, sin).sum().backward()
    torch.testing.assert_close(cos.grad, x[:, 0, :, :4] + x[:, 0, :, 4:])
