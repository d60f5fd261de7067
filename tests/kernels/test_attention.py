import itertools
import subprocess
import sys

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import kit
from kit import kernels
from kit.kernels.dispatch import resolve_backend
from kit.kernels.launch import launch_settings
from tests.kernels.helpers import (
    DTYPES,
    assert_matches_float64,
    cases,
    for_drawn_cases,
    gradients_of,
    heads,
    randn,
    spans_of,
    tables,
)
from tests.tiny import DEVICE

ODD_HEADS = [(8, torch.float32), (80, torch.float16), (96, torch.bfloat16), (256, torch.float32)]
USUAL_HEADS = [(128, torch.bfloat16)]
if DEVICE != "cpu":  # a GPU's tiles and code differ with both, and the interpreter's do not
    ODD_HEADS = list(itertools.product([8, 80, 96, 256], DTYPES))
    USUAL_HEADS += [(64, torch.float16), (64, torch.float32)]


def test_prefill_and_its_gradients(backend):
    def check(case):
        tensors, options = case
        launches = assert_matches_float64("attention", tensors, backend, gradients=True, **options)
        if backend == "triton":
            assert launches["prefill"] == launches["query_grad"] == launches["key_grad"] == 1

    for_drawn_cases(backend, check, case=cases(st.integers(17, 50)))


@given(case=cases(st.integers(1, 16)))
def test_decode(backend, case):
    tensors, options = case
    launches = assert_matches_float64("attention", tensors, backend, **options)
    if backend == "triton":
        assert launches == {"decode": 1, "merge": 1}


@pytest.mark.parametrize(("head_dim", "dtype"), ODD_HEADS)
def test_head_sizes(backend, head_dim, dtype):
    for q_len in (17, 1):
        tensors = heads(q_len=q_len, k_len=17, head_dim=head_dim, dtype=dtype)
        rotation = tables(1, q_len, head_dim // 2)
        assert_matches_float64("attention", tensors, backend, gradients=q_len > 1, **rotation)


@pytest.mark.parametrize(("head_dim", "dtype"), USUAL_HEADS)
@pytest.mark.parametrize("q_len", [1, 423])
def test_the_usual_tiles_on_a_longer_text(backend, dtype, head_dim, q_len):
    tensors = heads(1, 2, 1, q_len, 700, head_dim, dtype)
    rotation = tables(1, q_len, head_dim // 2)
    with launch_settings(tiles=None):
        for mask in ({}, {"window": 300, "prefix": 4, "spans": spans_of([150] * q_len, 690)}):
            options = rotation | mask
            assert_matches_float64("attention", tensors, backend, gradients=q_len > 1, **options)


def test_a_large_batch_decodes_with_no_merge(monkeypatch):
    decode = pytest.importorskip("kit.kernels.decode")
    monkeypatch.setattr(decode, "H100_MULTIPROCESSORS", 4)  # so that the interpreter's is small
    tensors = heads(3 if DEVICE == "cpu" else 75, 4, 2, 1, 20, v_dim=8)
    options = {"sinks": randn(4), "return_lse": True}
    assert assert_matches_float64("attention", tensors, "triton", **options) == {"decode": 1}


def test_a_group_wider_than_a_decode_tile(backend):
    assert_matches_float64("attention", heads(1, 40, 2, 1, 50), backend)


@pytest.mark.parametrize("q_len", [1, 20])
def test_query_heads_map_to_kv_heads_in_blocks(backend, q_len):
    q, k, v = heads(1, 6, 2, q_len)
    v[:, 0], v[:, 1] = 1, 2
    out = kernels.attention(q, k, v, backend=backend)
    assert out.mean(dim=(0, 2, 3)).tolist() == pytest.approx([1, 1, 1, 2, 2, 2])


@pytest.mark.parametrize("q_len", [2, 20])
def test_fewer_queries_align_bottom_right(backend, q_len):
    q, k, v = heads(q_len=q_len, k_len=30)
    v[:] = torch.arange(30.0)[:, None]
    means = kernels.attention(q, k, v, scale=0, backend=backend)[0, 0, :, 0]
    assert means.tolist() == pytest.approx([position / 2 for position in range(30 - q_len, 30)])


@pytest.mark.parametrize("padding", [3, 37])
def test_left_padding(backend, padding):
    q, k, v = (x.requires_grad_() for x in heads(q_len=50))
    out = kernels.attention(q, k, v, spans=spans_of([padding] * 50, 50), backend=backend)
    alone = kernels.attention(*(x[:, :, padding:] for x in (q, k, v)), backend=backend)
    assert not out[:, :, :padding].any()
    torch.testing.assert_close(out[:, :, padding:], alone)
    torch.testing.assert_close(gradients_of(out, (q, k, v)), gradients_of(alone, (q, k, v)))


@pytest.mark.parametrize("q_len", [1, 20])
def test_views_of_one_tensor_and_transposes(backend, q_len):
    q, k, v = randn(2, 20, 2, 48).transpose(1, 2).chunk(3, dim=-1)
    rotation = tables(2, q_len, 4)
    views = [q[:, :, -q_len:], k, v]
    transposed = [x.mT.contiguous().mT for x in views]
    for tensors in (views, transposed):
        assert_matches_float64("attention", tensors, backend, gradients=q_len > 1, **rotation)


@pytest.mark.parametrize("axis", range(4))
def test_offsets_past_two_to_the_31(axis):
    pytest.importorskip("triton")
    shape = (3, 3, 20, 16)
    strides = [960, 320, 16, 1]
    strides[axis] = 2**31 // (shape[axis] - 1) // 1024 * 1024 + 1024
    # Only the pages that are written take up memory.
    far = torch.empty_strided(shape, strides, dtype=torch.float16, device=DEVICE)
    far.copy_(randn(*shape))
    assert_matches_float64("rope", [far], "triton", **tables(1, 20, 8))
    assert_matches_float64("attention", [far, far, far], "triton", **tables(1, 20, 8))
    assert_matches_float64("attention", [far[:, :, -1:], far, far], "triton")


@pytest.mark.parametrize("q_len", [1, 20])
def test_masked_tiles_are_never_read(q_len):
    """A NaN in V spoils the product of any tile that is visited, even at weight zero."""
    pytest.importorskip("triton")
    q, k, v = heads(q_len=q_len, k_len=1024)
    options = {"window": 200, "prefix": 3, "spans": spans_of([0] * q_len, 850)}
    expected = kernels.reference.attention(q, k, v, **options)
    v[:, :, 128:768] = v[:, :, 850:] = torch.nan
    torch.testing.assert_close(kernels.attention(q, k, v, backend="triton", **options), expected)


@pytest.mark.parametrize("q_len", [1, 20])
def test_huge_scores_do_not_overflow(backend, q_len):
    q, k, v = heads(q_len=q_len, k_len=40)
    assert_matches_float64("attention", [q * 300, k * 300, v], backend)


def test_gradients_repeat_exactly():
    pytest.importorskip("triton")
    tensors = [x.requires_grad_() for x in heads(1, 4, 1, 40)]
    outs = [kernels.attention(*tensors, backend="triton") for _ in range(2)]
    first, second = (torch.autograd.grad(out.sum(), tensors) for out in outs)
    assert all(map(torch.equal, first, second))


def test_no_keys_give_zeros(backend):
    assert not kernels.attention(*heads(q_len=3, k_len=0), backend=backend).any()


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"k": randn(1, 3, 40, 16), "v": randn(1, 3, 40, 16)}, "multiple of Hkv"),
        ({"v": randn(1, 1, 39, 16)}, r"v float32 \[1, 1, 39, 16\]"),
        ({"k": randn(1, 1, 40, 16).half()}, "k float16"),
        ({"q": randn(2, 40, 16)}, "q must be a float tensor"),
        ({"spans": spans_of([0] * 39, 5)}, "spans must be int32"),
        ({"softcap": 0}, "softcap must be"),
        ({"sinks": 4}, "use prefix="),
        ({"sinks": randn(3)}, r"sinks must be a float tensor \[2\]"),
        ({"window": 0}, "window must be"),
        ({"prefix": -1}, "prefix must be"),
        ({"scale": float("nan")}, "scale must be"),
        ({"cos": randn(1, 40, 8)}, "sin must be"),
        ({"pairing": "interleaved"}, "'halves', 'adjacent'"),
        ({"backend": "cuda"}, "'auto', 'triton', 'torch'"),
    ],
)
def test_bad_arguments_are_named(change, message):
    with pytest.raises(kit.KitError, match=message):
        kernels.attention(**dict(zip("qkv", heads(), strict=True)) | change)


@pytest.mark.parametrize("shape", [{"head_dim": 272}, {"dtype": torch.float64}])
def test_triton_never_falls_back(shape):
    with pytest.raises(kit.KitError, match='backend="triton" cannot run'):
        kernels.attention(*heads(**shape), backend="triton")
    assert assert_matches_float64("attention", heads(**shape), "torch")
    assert resolve_backend("auto", heads(**shape)[0]) == "torch"


def test_without_triton_only_that_backend_refuses():
    program = """
import sys; sys.modules["triton"] = None
import pytest, kit
from tests.tiny import *
model = tiny_model().cpu()
expected = logits(model, token_ids(1, 9).cpu())
with kit.use_kernels(model) as patch:
    assert_same_logits(logits(model, token_ids(1, 9).cpu()), expected)
assert patch.backend == "torch"
with pytest.raises(kit.KitError, match="triton is not installed"):
    kit.use_kernels(model, backend="triton")
"""
    subprocess.run([sys.executable, "-c", program], check=True)
