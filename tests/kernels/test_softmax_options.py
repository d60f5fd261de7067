"""Soft caps, learned sinks, the log-sum-exp and a V head size of its own."""

import math

import pytest
import torch
from hypothesis import strategies as st
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from kit import kernels
from tests.kernels.helpers import (
    assert_matches_float64,
    cases,
    for_drawn_cases,
    heads,
    randn,
    spans_of,
)
from tests.tiny import DEVICE

OPTIONS = ("softcap", "sinks", "return_lse", "v_dim")
ALONE_AND_TOGETHER = pytest.mark.parametrize(
    "names", [*([name] for name in OPTIONS), OPTIONS], ids="+".join
)


def with_options(tensors, names, v_dim=40):
    q, k, v = tensors
    if "v_dim" in names:
        v = randn(*v.shape[:3], v_dim, dtype=v.dtype, seed=2)
    sinks = 2 * randn(q.shape[1], dtype=q.dtype, seed=5)
    options = {"softcap": 1.5, "sinks": sinks, "return_lse": True}
    return [q, k, v], {name: value for name, value in options.items() if name in names}


@ALONE_AND_TOGETHER
@pytest.mark.parametrize(("q_len", "gradients"), [(1, False), (35, False), (35, True)])
def test_each_option(backend, names, q_len, gradients):
    tensors, options = with_options(heads(1, 2, 1, q_len, 50), names)
    assert_matches_float64("attention", tensors, backend, gradients=gradients, **options)


def test_the_options_under_any_mask(backend):
    def check(case, names, v_dim, gradients):
        tensors, options = with_options(case[0], names, v_dim)
        options |= case[1]
        assert_matches_float64("attention", tensors, backend, gradients=gradients, **options)

    for_drawn_cases(
        backend,
        check,
        case=cases(st.integers(1, 40)),
        names=st.sets(st.sampled_from(OPTIONS), min_size=1),
        v_dim=st.sampled_from([4, 40]),
        gradients=st.booleans(),
    )


@pytest.mark.parametrize(
    "mask", [{"window": 50}, {"window": 40, "prefix": 3}, {"causal": False, "window": 9}, {}]
)
@pytest.mark.parametrize("padding", [None, 21])
@pytest.mark.parametrize("gradients", [False, True])
def test_the_log_sum_exp_where_most_keys_need_no_mask(mask, padding, gradients):
    spans = None if padding is None else spans_of([[[0] * 90], [[padding] * 90]], 100)
    options = mask | {"spans": spans, "return_lse": True}
    tensors = heads(2, 2, 1, 90, 110)
    assert_matches_float64("attention", tensors, "torch", gradients=gradients, **options)


def test_a_sink_counts_once_however_the_keys_are_split(backend):
    q, k, v = heads(q_len=1, k_len=300)
    sinks = torch.full((2,), math.log(300), device=DEVICE)
    out = kernels.attention(q * 0, k, torch.ones_like(v), sinks=sinks, backend=backend)
    torch.testing.assert_close(out, torch.full_like(out, 0.5))


@pytest.mark.parametrize("q_len", [1, 20])
def test_a_soft_cap_on_huge_scores(backend, q_len):
    q = torch.ones(1, 1, q_len, 1, device=DEVICE, requires_grad=q_len > 1)
    k = torch.tensor([6e3, 9e3, -9e3], device=DEVICE).view(1, 1, 3, 1)
    v = torch.tensor([1.0, 3.0, 100.0], device=DEVICE).view(1, 1, 3, 1)
    out = kernels.attention(q, k, v, softcap=50, causal=False, backend=backend)
    torch.testing.assert_close(out, torch.full_like(out, 2))
    assert q_len == 1 or not torch.autograd.grad(out.sum(), q)[0].any()


def test_gradients_pass_through_a_merge(backend):
    one = torch.ones(1, 1, 1, 1, device=DEVICE)
    keys = [torch.zeros_like(one).requires_grad_() for _ in range(2)]
    parts = [
        kernels.attention(one, k, one * value, return_lse=True, backend=backend)
        for value, k in enumerate(keys)
    ]
    out, lse = kernels.merge(*parts)
    assert (out.item(), lse.item()) == pytest.approx((0.5, math.log(2)))
    assert [x.item() for x in torch.autograd.grad(out, keys)] == pytest.approx([-0.25, 0.25])


@pytest.mark.parametrize("gradients", [False, True])
@pytest.mark.parametrize("sink", [None, -math.inf])
def test_a_row_that_sees_no_key_in_either_part(backend, gradients, sink):
    tensors = [x.requires_grad_(gradients) for x in heads(q_len=20)]
    leaves = list(tensors)
    options = {"return_lse": True}
    if sink is not None:
        options["sinks"] = torch.full((2,), sink, device=DEVICE, requires_grad=gradients)
        leaves.append(options["sinks"])
    halves = (spans_of([5] * 20, 9), spans_of([9] * 20, 20))
    parts = [kernels.attention(*tensors, spans=one, backend=backend, **options) for one in halves]
    out, lse = kernels.merge(*parts)
    assert not out[:, :, :5].any()
    assert lse[:, :, :5].isneginf().all()
    expected = kernels.reference.attention(*tensors, spans=spans_of([5] * 20, 20), **options)
    torch.testing.assert_close((out, lse), expected)
    if gradients:
        results = ((out, lse), expected)
        both = [torch.autograd.grad(x.sum() + y.sum(), leaves) for x, y in results]
        torch.testing.assert_close(*both)


def test_with_no_keys_the_sinks_are_the_whole_denominator(backend):
    sinks = randn(2)
    tensors = heads(q_len=3, k_len=0, v_dim=4)
    out, lse = kernels.attention(*tensors, sinks=sinks, return_lse=True, backend=backend)
    torch.testing.assert_close(out, out.new_zeros(1, 2, 3, 4))
    torch.testing.assert_close(lse, sinks[None, :, None].expand(1, 2, 3))


@pytest.mark.parametrize("softcap", [None, 2.0])
def test_autocast_is_followed_as_by_sdpa(backend, softcap):
    q, k, v = heads()
    with torch.autocast(DEVICE, torch.bfloat16):
        out = kernels.attention(q, k, v.bfloat16(), softcap=softcap, backend=backend)
    assert out.dtype == torch.bfloat16
    cast = [x.bfloat16() for x in (q, k, v)]
    assert torch.equal(out, kernels.attention(*cast, softcap=softcap, backend=backend))


class LargestTensor(TorchDispatchMode):
    size = 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        out = function(*args, **kwargs or {})
        for x in tree_leaves(out):
            if isinstance(x, torch.Tensor):
                self.size = max(self.size, x.numel())
        return out


@ALONE_AND_TOGETHER
@pytest.mark.parametrize("mask", [{}, {"spans": spans_of([1] * 256, 256)}, {"window": 200}])
def test_the_torch_backend_neither_builds_nor_saves_a_square(names, mask):
    tensors, options = with_options(heads(1, 1, 1, 256, head_dim=4), names, v_dim=2)
    saved_bytes = {}

    def save(x):
        saved_bytes[x.untyped_storage().data_ptr()] = x.untyped_storage().nbytes()
        return x

    with LargestTensor() as largest:
        kernels.attention(*tensors, backend="torch", **options, **mask)
        leaves = [x.requires_grad_() for x in tensors]
        with torch.autograd.graph.saved_tensors_hooks(save, lambda x: x):
            outs = kernels.attention(*leaves, backend="torch", **options, **mask)
        sum(out.sum() for out in tree_leaves(outs)).backward()
    band = 16 if DEVICE == "cpu" else 32
    assert largest.size <= band * 256
    assert sum(saved_bytes.values()) < 256 * 256
