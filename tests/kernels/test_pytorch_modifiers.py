"""`kernels.attention` with a PyTorch `score_mod` or `mask_mod`, against float64."""

import pytest
import torch
import triton
import triton.language as tl
from hypothesis import strategies as st

import kit
from kit import kernels
from kit.kernels.launch import launch_settings, triton_internals
from kit.kernels.tile_sizes import Tiles
from tests.kernels.helpers import (
    assert_matches_float64,
    cases,
    for_drawn_cases,
    gradients_of,
    heads,
    randn,
    spans_of,
)
from tests.tiny import DEVICE

SLOPES = torch.tensor([0.5, 0.25, 0.1, 0.0], device=DEVICE)
BY_DISTANCE = randn(4, 80, seed=3)
DOCUMENTS = torch.arange(80, device=DEVICE) // 23
BLOCKS = randn(4, 10, 10, seed=4) > 0


def alibi(score, batch, head, q_idx, kv_idx):
    return score - SLOPES[head] * (q_idx - kv_idx)


def capped_and_biased(score, batch, head, q_idx, kv_idx):
    return 2 * torch.tanh(score / 2) + BY_DISTANCE[head, q_idx - kv_idx] * (batch + 1)


def sinks_and_window(batch, head, q_idx, kv_idx):
    return (kv_idx < 2) | (q_idx - kv_idx < 9)


def same_document(batch, head, q_idx, kv_idx):
    return DOCUMENTS[q_idx] == DOCUMENTS[kv_idx]


def blocks(batch, head, q_idx, kv_idx):
    return BLOCKS[head, q_idx // 8, kv_idx // 8]


def dilated(batch, head, q_idx, kv_idx):
    return (kv_idx < 1 + batch) | ((q_idx - kv_idx < 12) & ((q_idx - kv_idx) % 3 == 0))


MASKS = [sinks_and_window, same_document, blocks, dilated]


@pytest.mark.parametrize("backend", ["triton", "torch"])
@pytest.mark.parametrize(
    "edit",
    [
        {"score_mod": alibi, "softcap": 3.0, "sinks": randn(2), "return_lse": True},
        {"score_mod": capped_and_biased, "mask_mod": blocks},
        {"mask_mod": sinks_and_window},
        {"mask_mod": dilated, "spans": spans_of(5, [40] * 40)},
    ],
)
def test_output_and_gradients(backend, edit):
    launches = assert_matches_float64("attention", heads(), backend, gradients=True, **edit)
    assert backend == "torch" or {"prefill", "query_grad", "key_grad"} <= set(launches)


@pytest.mark.parametrize("backend", ["triton", "torch"])
def test_any_mask_joins_any_options(backend):
    def check(case, mask_mod, score_mod):
        tensors, options = case
        edit = {"mask_mod": mask_mod, "score_mod": score_mod}
        assert_matches_float64("attention", tensors, backend, **options, **edit)

    drawn = {"mask_mod": st.sampled_from(MASKS), "score_mod": st.sampled_from([None, alibi])}
    for_drawn_cases(backend, check, case=cases(st.integers(1, 40)), **drawn)


@pytest.mark.parametrize("backend", ["triton", "torch"])
@pytest.mark.parametrize("q_len", [1, 20])
@pytest.mark.parametrize("mask_mod", [sinks_and_window, dilated])
def test_hidden_tiles_are_not_read(backend, q_len, mask_mod):
    """A weight of zero would not hide a NaN among the values."""
    q, k, v = heads(q_len=q_len, k_len=600)
    expected = kernels.reference.attention(q, k, v, mask_mod=mask_mod)
    v[:, :, 128:512] = torch.nan
    out = kernels.attention(q, k, v, mask_mod=mask_mod, backend=backend)
    torch.testing.assert_close(out, expected)


@pytest.mark.parametrize(("q_len", "sign", "tile"), [(1, 1, 16), (40, -1, 16), (40, 1, 128)])
def test_alibi_in_half_precision_has_a_form_of_its_own(q_len, sign, tile):
    def tilted(score, batch, head, q_idx, kv_idx):
        return score + (kv_idx - q_idx if sign > 0 else q_idx - kv_idx) * (sign * SLOPES[head])

    tensors = heads(q_len=q_len, k_len=170, dtype=torch.float16)
    assert "times_distance" in launched(tensors, score_mod=tilted)["SCORE_MOD"].src
    options = {"gradients": q_len > 1, "score_mod": tilted}
    with launch_settings(tiles=Tiles(16, tile)):
        assert_matches_float64("attention", tensors, "triton", **options)


@pytest.mark.parametrize("filler", [-1e9, -1e30, torch.finfo(torch.float32).min])
def test_a_huge_negative_score_hides_a_key_unless_all_have_it(filler):
    def hiding(score, batch, head, q_idx, kv_idx):
        return torch.where((kv_idx < 3) & (q_idx > 4), score, filler)

    tensors = heads()
    out = kernels.attention(*tensors, score_mod=hiding, backend="triton")
    torch.testing.assert_close(out, kernels.reference.attention(*tensors, score_mod=hiding))


def launched(tensors, **edit):
    with triton_internals().recording() as launches:
        kernels.attention(*tensors, backend="triton", **edit)
    return launches[0].kwargs


def test_a_sweep_over_numbers_and_tables_has_one_source():
    def edit(cap, table):
        return lambda s, b, h, q, k: (
            cap * (s / cap).tanh() + table[(q - k).clamp(0, len(table) - 1)]
        )

    sweep = [edit(1, randn(16)), edit(2.5, randn(5)), edit(50, randn(300))]
    assert len({id(launched(heads(), score_mod=one)["SCORE_MOD"]) for one in sweep}) == 1


def test_numbers_and_tables_that_change_are_followed():
    table = DOCUMENTS.clone()
    window = 30

    def mask_mod(batch, head, q_idx, kv_idx):
        return (table[q_idx] == table[kv_idx]) & (q_idx - kv_idx < window)

    def scans():
        return assert_matches_float64("attention", heads(), "triton", mask_mod=mask_mod)["scan"]

    assert (scans(), scans()) == (1, 0)
    window = 4
    assert scans() == 1
    table.data[10:] = 7
    assert scans() == 1


def test_an_index_past_a_table_is_an_error_only_for_a_visible_key():
    short = BY_DISTANCE[0, :9]

    def by_distance(score, batch, head, q_idx, kv_idx):
        return score + short[q_idx - kv_idx]

    def clamped(score, batch, head, q_idx, kv_idx):
        return score + short[(q_idx - kv_idx).clamp(0, 8)]

    tensors = heads()
    out = kernels.attention(*tensors, score_mod=by_distance, window=9, backend="triton")
    expected = kernels.reference.attention(*tensors, score_mod=clamped, window=9)
    torch.testing.assert_close(out, expected)
    with pytest.raises(IndexError, match=r"by_distance indexes past an end of axis 0.*\[9\]"):
        kernels.attention(*tensors, score_mod=by_distance, window=10, backend="triton")
    with pytest.raises(kit.KitError, match="divides an integer by zero"):
        kernels.attention(*tensors, mask_mod=lambda b, h, q, k: q % k == 0, backend="triton")


@triton.jit
def doubled(score, batch, head, q_idx, kv_idx, extra):
    return score * tl.load(extra[0])


@triton.jit
def doubled_grad(score, batch, head, q_idx, kv_idx, extra):
    return tl.load(extra[0])


@triton.jit
def even(batch, head, q_idx, kv_idx, extra):
    return kv_idx % tl.load(extra[0]) == 0


@pytest.mark.parametrize("score_in_triton", [False, True])
def test_triton_and_pytorch_functions_mix(score_in_triton):
    plain = {"score_mod": lambda s, *_: 2 * s, "mask_mod": lambda b, h, q, k: k % 2 == 0}
    own = {"score_mod": doubled, "score_mod_grad": doubled_grad}
    mixed = plain | (own if score_in_triton else {"mask_mod": even})
    tensors = [x.requires_grad_() for x in heads(q_len=20)]
    out = kernels.attention(*tensors, extra=(torch.tensor([2], device=DEVICE),), **mixed)
    expected = kernels.reference.attention(*tensors, **plain)
    torch.testing.assert_close(out, expected)
    close = {"atol": 1e-4, "rtol": 1e-4}
    torch.testing.assert_close(gradients_of(out, tensors), gradients_of(expected, tensors), **close)


def test_a_table_that_needs_a_gradient_gets_it_in_pytorch_and_is_refused_by_triton():
    table = SLOPES.clone().requires_grad_()

    def learned(score, batch, head, q_idx, kv_idx):
        return score - table[head] * (q_idx - kv_idx)

    tensors = heads()
    expected = kernels.reference.attention(*tensors, score_mod=learned)
    out = kernels.attention(*tensors, score_mod=learned)
    torch.testing.assert_close(gradients_of(out, table), gradients_of(expected, table))
    with pytest.raises(kit.KitError, match=r"learned cannot be translated.*needs a gradient"):
        kernels.attention(*tensors, score_mod=learned, backend="triton")
    with torch.inference_mode():
        out = kernels.attention(*tensors, score_mod=learned, backend="triton")
    torch.testing.assert_close(out, expected)


@pytest.mark.parametrize("backend", ["triton", "torch"])
def test_a_table_that_changes_before_the_backward_pass_is_refused(backend):
    table = SLOPES.clone()
    tensors = [x.requires_grad_() for x in heads(q_len=20)]
    out = kernels.attention(*tensors, score_mod=lambda s, b, h, *_: s * table[h], backend=backend)
    table += 1
    with pytest.raises((kit.KitError, RuntimeError), match=r"no longer returns|inplace"):
        out.sum().backward()


@pytest.mark.parametrize("backend", ["triton", "torch"])
def test_a_function_that_is_not_for_one_score_is_named(backend):
    def wordy(batch, head, q_idx, kv_idx):
        return kv_idx < 2 or q_idx - kv_idx < 9

    with pytest.raises(kit.KitError, match="wordy"):
        kernels.attention(*heads(), mask_mod=wordy, backend=backend)
