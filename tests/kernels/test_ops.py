import pytest
import torch

from kit import kernels
from kit.kernels.launch import NO_EDITS
from tests.kernels.helpers import heads, randn, spans_of, tables
from tests.tiny import DEVICE

pytest.importorskip("triton")
ops = pytest.importorskip("kit.kernels.ops")


def layer(q, k, v, cos, sin, spans, backend, **options):
    k = kernels.rope(k, cos, sin, backend=backend)
    return kernels.attention(
        q, k, v, cos=cos, sin=sin, spans=spans, window=9, backend=backend, **options
    )


@pytest.mark.parametrize("length", [1, 20])
def test_torch_compile_passes_through_with_no_graph_break(backend, length):
    torch.compiler.reset()
    tensors = [x.requires_grad_(length > 1) for x in heads(q_len=length)]
    arguments = (*tensors, *tables(1, length, 4).values(), spans_of([0] * length, 15), backend)
    got, expected = (
        torch.compile(layer, fullgraph=True, backend="aot_eager")(*arguments),
        layer(*arguments),
    )
    torch.testing.assert_close(got, expected)
    if length > 1:
        torch.testing.assert_close(
            *(torch.autograd.grad(out.square().sum(), tensors) for out in (got, expected))
        )


@pytest.mark.parametrize(("length", "softcap"), [(1, None), (20, 2.0)])
def test_torch_compile_with_sinks_and_the_log_sum_exp(backend, length, softcap):
    torch.compiler.reset()
    *tensors, sinks = leaves = [
        x.requires_grad_(length > 1) for x in (*heads(q_len=length, v_dim=8), randn(2))
    ]
    arguments = (*tensors, *tables(1, length, 4).values(), spans_of([0] * length, 15), backend)
    compiled = torch.compile(layer, fullgraph=True, backend="aot_eager")
    got, expected = (
        one(*arguments, sinks=sinks, softcap=softcap, return_lse=True) for one in (compiled, layer)
    )
    torch.testing.assert_close(got, expected)
    if length > 1:
        torch.testing.assert_close(
            *(torch.autograd.grad(x.sum() + lse.sum(), leaves) for x, lse in (got, expected))
        )


def test_the_ops_pass_torchs_own_checks():
    (q, k, v), (cos, sin) = (x.requires_grad_() for x in heads(q_len=6)), tables(1, 6, 4).values()
    edits = NO_EDITS.handle
    checks = {"test_utils": ("test_schema", "test_autograd_registration", "test_faketensor")}
    rope = torch.library.opcheck(
        torch.ops.kit.rope, (q, cos, sin, "halves", False, edits), **checks
    )
    arguments = (
        q,
        k,
        v,
        [],
        None,
        cos,
        sin,
        None,
        "halves",
        True,
        None,
        0,
        0.25,
        2.0,
        True,
        0,
        0,
        edits,
        True,
    )
    attention = torch.library.opcheck(torch.ops.kit.attention, arguments, **checks)
    assert {*rope.values(), *attention.values()} == {"SUCCESS"}


@pytest.mark.skipif(DEVICE != "cuda", reason="needs a GPU")
def test_a_cuda_graph_replays_decode_on_new_spans():
    (q, k, v), spans = heads(1, 8, 2, 1, 900, 64, torch.float16), spans_of([0], 100)
    kernels.attention(q, k, v, spans=spans, backend="triton")
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        out = kernels.attention(q, k, v, spans=spans, backend="triton")
    spans[..., 1] = 800
    graph.replay()
    assert torch.equal(out, kernels.attention(q, k, v, spans=spans, backend="triton"))
