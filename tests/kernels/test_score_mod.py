"""Triton score modifiers, their gradients, and the tensors that reach them."""

import pytest
import torch

import kit
from kit import kernels
from tests.kernels.helpers import gradients_of, heads, randn
from tests.tiny import DEVICE

triton = pytest.importorskip("triton")
tl = triton.language
LENGTH = 49 if DEVICE == "cpu" else 129  # one past a whole number of tiles
TOKENS = tl.constexpr(LENGTH)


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
    out = kernels.attention(q.requires_grad_(q_len > 2), k, v, score_mod=capped_alibi)
    torch.testing.assert_close(out, expected.float())
    if q.requires_grad:
        message = "no backward pass unless you also pass score_mod_grad"
        with pytest.raises(kit.KitError, match=message):
            out.sum().backward()


@triton.jit
def biased(score, batch, head, position, key, extra):
    """A steep ALiBi, which overflows after a query, and a table with no row or column to spare."""
    slopes, table = extra
    alibi = tl.load(slopes + head) * (key - position)
    return tl.sin(score) + alibi + tl.load(table + position * TOKENS + key)


@triton.jit
def biased_grad(score, batch, head, position, key, extra):
    return tl.cos(score) + 0 * tl.load(extra[1] + position * TOKENS + key).to(tl.int32)


def biased_in_pytorch(score, batch, head, position, key, extra):
    return score.sin() + extra[0][head] * (key - position) + extra[1][position, key]


@pytest.mark.parametrize(("q_len", "softcap"), [(LENGTH, None), (33, 1.5), (3, None)])
def test_training_through_a_modifier_that_reads_tables(q_len, softcap):
    table = randn(LENGTH, LENGTH)
    table[-3] = -torch.inf  # a query that sees nothing
    table[:, 5] = -torch.inf  # a key that nothing sees
    tensors = [x.requires_grad_(q_len > 3) for x in heads(1, 2, 1, q_len, LENGTH)]
    options = {"extra": (torch.tensor([0.1, 4.0], device=DEVICE), table), "softcap": softcap}
    got = kernels.attention(*tensors, score_mod=biased, score_mod_grad=biased_grad, **options)
    doubles = [x.double() for x in tensors]
    exact = kernels.reference.attention(*doubles, score_mod=biased_in_pytorch, **options)
    torch.testing.assert_close(got, exact.float())
    if q_len > 3:
        gradients = [gradients_of(out, tensors) for out in (got, exact)]
        torch.testing.assert_close(*gradients, atol=5e-5, rtol=1e-5)


@pytest.mark.parametrize("sees_triton", [True] if DEVICE == "cuda" else [True, False])
def test_a_modifier_passes_through_torch_compile(monkeypatch, sees_triton):
    """With a GPU, the compiler lets a Triton function only be launched, so the graph breaks."""
    monkeypatch.setattr("torch.utils._triton.has_triton", lambda: sees_triton)
    torch.compiler.reset()
    tensors = [x.requires_grad_() for x in heads(1, 1, 1, 20)]
    extra = (randn(1), randn(LENGTH, LENGTH))

    def layer(q, k, v):
        return kernels.attention(q, k, v, score_mod=biased, score_mod_grad=biased_grad, extra=extra)

    compiled = torch.compile(layer, fullgraph=not sees_triton, backend="aot_eager")
    expected = gradients_of(layer(*tensors), tensors)
    torch.testing.assert_close(gradients_of(compiled(*tensors), tensors), expected)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"score_mod": capped_alibi, "backend": "torch"}, "cannot use"),
        ({"score_mod": 1}, "score_mod must be a function"),
        (
            {"score_mod": capped_alibi, "score_mod_grad": 1},
            r"score_mod_grad must be a @triton\.jit",
        ),
        ({"score_mod_grad": capped_alibi}, "none was given"),
        ({"extra": (randn(2),)}, "has neither"),
        ({"score_mod": biased, "extra": randn(2)}, "must be a tuple"),
        ({"score_mod": biased, "extra": (2.0,)}, r"extra\[0\] must be a tensor"),
        (
            {"score_mod": biased, "extra": (randn(2), randn(2).requires_grad_())},
            r"extra\[1\] requires a gradient",
        ),
        ({"score_mod": biased}, "takes 6 arguments.*no extra"),
        ({"score_mod": capped_alibi, "extra": (randn(2),)}, "takes 5 arguments.*with extra"),
    ],
)
def test_bad_requests_are_named(options, message):
    with pytest.raises(kit.KitError, match=message):
        kernels.attention(*heads(), **options)
