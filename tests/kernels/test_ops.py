import pytest
import torch

import kit
from kit import kernels
from kit.kernels.edits import NO_EDITS
from tests.kernels.helpers import heads, spans_of, tables
from tests.tiny import DEVICE

triton = pytest.importorskip("triton")
tl = triton.language
ops = pytest.importorskip("kit.kernels.ops")


def layer(q, k, v, cos, sin, spans, backend):
    k = kernels.rope(k, cos, sin, backend=backend)
    return kernels.attention(q, k, v, cos=cos, sin=sin, spans=spans, window=9, backend=backend)


@pytest.mark.parametrize("length", [1, 20])
def test_torch_compile_passes_through_with_no_graph_break(backend, length):
    torch.compiler.reset()
    tensors = [x.requires_grad_(length > 1) for x in heads(q_len=length)]
    arguments = (*tensors, *tables(1, length, 4).values(), spans_of([0] * length, 15), backend)
    got, expected = torch.compile(layer, fullgraph=True, backend="aot_eager")(*arguments), layer(*arguments)
    torch.testing.assert_close(got, expected)
    if length > 1:
        torch.testing.assert_close(*(torch.autograd.grad(out.square().sum(), tensors) for out in (got, expected)))


def test_the_ops_pass_torchs_own_checks():
    (q, k, v), (cos, sin) = (x.requires_grad_() for x in heads(q_len=6)), tables(1, 6, 4).values()
    edits = ops._number_of(NO_EDITS)
    checks = {"test_utils": ("test_schema", "test_autograd_registration", "test_faketensor")}
    rope = torch.library.opcheck(torch.ops.kit.rope, (q, cos, sin, "halves", False, edits), **checks)
    arguments = (q, k, v, [], None, cos, sin, None, "halves", True, None, 0, 0.25, 2.0, True, 0, 0, edits, True)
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


@triton.jit
def capped_alibi(score, batch, head, position, key):
    capped = 2 * (2 * tl.sigmoid(score) - 1)
    return capped - (position - key) * 0.1 * (head + 1) * (batch + 1)


@pytest.mark.parametrize("q_len", [2, 35])
def test_a_score_modifier(q_len):
    q, k, v = heads(2, 4, 2, q_len, 40)
    distance = (torch.arange(40 - q_len, 40)[:, None] - torch.arange(40)).to(DEVICE)
    slopes = 0.1 * torch.outer(torch.arange(1, 3), torch.arange(1, 5)).to(DEVICE)[..., None, None]
    k64, v64 = (x.double().repeat_interleave(2, dim=1) for x in (k, v))
    scores = 2 * torch.tanh(q.double() @ k64.mT / 4 / 2) - distance * slopes
    expected = scores.masked_fill(distance < 0, -torch.inf).softmax(dim=-1) @ v64
    out = kernels.attention(q.requires_grad_(), k, v, score_mod=capped_alibi)
    torch.testing.assert_close(out, expected.float())
    with pytest.raises(kit.KitError, match="no backward pass"):
        out.sum().backward()


def test_a_score_modifier_needs_triton():
    with pytest.raises(kit.KitError, match="cannot use"):
        kernels.attention(*heads(), score_mod=capped_alibi, backend="torch")
    with pytest.raises(kit.KitError, match=r"@triton\.jit"):
        kernels.attention(*heads(), score_mod=lambda score, *_: score)
