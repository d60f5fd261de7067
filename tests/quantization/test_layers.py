import pickle

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.nn.functional import linear

from kit.quantization import layers
from kit.quantization.rounding import to_int4, to_int8
from tests.tiny import DEVICE


def random(*shape, seed=0):
    return torch.randn(*shape, generator=torch.Generator().manual_seed(seed)).to(DEVICE)


def packed(weight, bias, group_size):
    """A `group_size` of 0 means int8, which is centred for every other number of rows."""
    if group_size:
        return to_int4(weight, bias, group_size)
    return to_int8(weight, bias, centred=len(weight) % 2 == 0)


def relative_error(got, expected):
    return float((got.double() - expected).norm() / expected.norm())


def by_the_documented_layout(state, width):
    """The weight of a `state_dict`, in float64 and without the kit's code."""
    weight = state["weight"]
    if weight.dtype == torch.int8:
        levels = weight[:, 0].double()
    else:
        step, centre = state["groups"].double()[..., None].unbind(dim=2)
        nibbles = torch.stack([weight % 16, weight // 16], dim=-1).flatten(2)
        levels = (nibbles.double() - 8) * step + centre
    return levels.flatten(1)[:, :width] * state["scales"][:, None] + state.get("offset", 0)


@given(
    st.integers(3, 150),
    st.sampled_from([7, 32, 40, 96, 300]),
    st.sampled_from([0, 32, 128]),
    st.booleans(),
)
def test_every_path_multiplies_by_the_saved_weight(rows, width, group_size, with_bias):
    original = random(rows, width)
    bias = random(rows) if with_bias else None
    layer = packed(original, bias, group_size)
    weight = by_the_documented_layout(layer.state_dict(), width)
    assert relative_error(original, weight) < (0.11 if group_size else 0.01)
    assert relative_error(layer.dequantize(), weight) < 1e-6

    x = random(3, 5, width, seed=1).requires_grad_()
    expected = linear(x.double(), weight, None if bias is None else bias.double())
    assert relative_error(layer(x).detach(), expected.detach()) < 1e-5
    ours, theirs = (torch.autograd.grad(out.square().sum(), x)[0] for out in (layer(x), expected))
    assert relative_error(ours, theirs) < 1e-5
    with torch.no_grad():  # a decode step, which has two roundings to bf16
        assert relative_error(layer(x.detach()[:, -1:]), expected[:, -1:]) < 2 * 2**-8


@pytest.mark.skipif(DEVICE != "cpu", reason="the packed products are for CPUs")
@pytest.mark.parametrize(
    ("group_size", "product"), [(0, "_weight_int8pack_mm"), (32, "_weight_int4pack_mm_for_cpu")]
)
def test_a_decode_step_never_expands_the_weight(group_size, product):
    layer = packed(random(64, 64), None, group_size)
    with torch.profiler.profile(acc_events=True) as profile:
        layer(random(1, 1, 64))
    ran = {event.name for event in profile.events()}
    assert f"aten::{product}" in ran
    assert "aten::matmul" not in ran


@pytest.mark.parametrize("order", [None, *layers.ORDERS])
def test_the_saved_form_is_the_same_on_every_cpu(monkeypatch, order):
    here = to_int4(random(70, 64), None, 32)
    monkeypatch.setattr(layers, "cpu_order", lambda: order)
    elsewhere = to_int4(random(70, 64), None, 32)
    torch.testing.assert_close(elsewhere.state_dict(), here.state_dict(), rtol=0, atol=0)
    monkeypatch.undo()
    x = random(1, 1, 64)
    assert relative_error(pickle.loads(pickle.dumps(elsewhere))(x), here(x)) < 2 * 2**-8

    other = to_int4(random(70, 64, seed=1), None, 32)
    other.load_state_dict(elsewhere.state_dict())
    assert torch.equal(other(x), here(x))


def test_slabs_join_up(monkeypatch):
    layer = to_int4(random(200, 64), None, 32)
    x = random(2, 3, 64)
    whole = layer(x)
    monkeypatch.setitem(layers.SLAB, DEVICE, 1)
    torch.testing.assert_close(layer(x), whole)


@pytest.mark.parametrize("group_size", [0, 32])
def test_rows_of_zeros_stay_zero(group_size):
    layer = packed(torch.zeros(5, 32, device=DEVICE), None, group_size)
    assert layer.dequantize().abs().max() < 1e-20
    assert layer(random(1, 1, 32)).abs().max() < 1e-20


def test_compensation_lowers_the_error_on_correlated_inputs():
    weight = random(48, 160)
    mixing = random(160, 160, seed=1) * torch.logspace(0, -2, 160, device=DEVICE)[:, None]
    seen, unseen = (random(2000, 160, seed=seed) @ mixing for seed in (2, 3))

    def error_with(hessian):
        return relative_error(to_int4(weight, None, 32, hessian)(unseen), unseen @ weight.T)

    assert error_with(seen.T @ seen) < 0.5 * error_with(None)
