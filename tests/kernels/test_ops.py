import pytest
import torch

from kit import kernels
from kit.kernels.arguments import Options
from kit.kernels.launch import NO_EDITS
from tests.kernels.helpers import gradients_of, heads, randn, spans_of, tables
from tests.tiny import DEVICE

pytest.importorskip("triton")
ops = pytest.importorskip("kit.kernels.ops")


def layer(q, k, v, cos, sin, spans, backend, **options):
    k = kernels.rope(k, cos, sin, backend=backend)
    return kernels.attention(
        q, k, v, cos=cos, sin=sin, spans=spans, window=9, backend=backend, **options
    )


def compiled_and_plain(tensors, backend, **options):
    torch.compiler.reset()
    length = tensors[0].shape[2]
    arguments = (*tensors, *tables(1, length, 4).values(), spans_of([0] * length, 15), backend)
    compiled = torch.compile(layer, fullgraph=True, backend="aot_eager")
    return compiled(*arguments, **options), layer(*arguments, **options)


@pytest.mark.parametrize("length", [1, 20])
def test_torch_compile_passes_through_with_no_graph_break(backend, length):
    tensors = [x.requires_grad_(length > 1) for x in heads(q_len=length)]
    got, expected = compiled_and_plain(tensors, backend)
    torch.testing.assert_close(got, expected)
    if length > 1:
        torch.testing.assert_close(gradients_of(got, tensors), gradients_of(expected, tensors))


@pytest.mark.parametrize(("length", "softcap"), [(1, None), (20, 2.0)])
def test_torch_compile_with_sinks_and_the_log_sum_exp(backend, length, softcap):
    leaves = [x.requires_grad_(length > 1) for x in (*heads(q_len=length, v_dim=8), randn(2))]
    *tensors, sinks = leaves
    results = compiled_and_plain(tensors, backend, sinks=sinks, softcap=softcap, return_lse=True)
    torch.testing.assert_close(*results)
    if length > 1:
        gradients = [torch.autograd.grad(out.sum() + lse.sum(), leaves) for out, lse in results]
        torch.testing.assert_close(*gradients)


def test_the_ops_pass_torchs_own_checks():
    def outcomes(op, *arguments):
        checks = ("test_schema", "test_autograd_registration", "test_faketensor")
        return set(torch.library.opcheck(op, arguments, test_utils=checks).values())

    q, k, v = (x.requires_grad_() for x in heads(q_len=6))
    cos, sin = tables(1, 6, 4).values()
    options = Options(
        spans=None, cos=cos, sin=sin, sinks=None, pairing="halves", causal=True, window=None,
        prefix=0, scale=0.25, softcap=2.0, return_lse=True,
    )  # fmt: skip
    packed = ops._pack(options, NO_EDITS)
    rope = outcomes(torch.ops.kit.rope, q, cos, sin, "halves", False, NO_EDITS.handle)
    attention = outcomes(torch.ops.kit.attention, q, k, v, True, *packed)
    assert rope == attention == {"SUCCESS"}


@pytest.mark.skipif(DEVICE != "cuda", reason="needs a GPU")
def test_a_cuda_graph_replays_decode_on_new_spans():
    q, k, v = heads(1, 8, 2, 1, 900, 64, torch.float16)
    spans = spans_of([0], 100)
    kernels.attention(q, k, v, spans=spans, backend="triton")
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        out = kernels.attention(q, k, v, spans=spans, backend="triton")
    spans[..., 1] = 800
    graph.replay()
    assert torch.equal(out, kernels.attention(q, k, v, spans=spans, backend="triton"))
