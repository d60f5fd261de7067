"""Each translated operation, and its derivative, against PyTorch on the same arguments."""

import math
import operator

import pytest
import torch
import torch.nn.functional as F
import triton
import triton.language as tl
from hypothesis import given, settings
from hypothesis import strategies as st

from kit.kernels import count_launches
from kit.kernels.edited_bands import mapped
from kit.kernels.launch import launch
from kit.kernels.translation import operations
from kit.kernels.translation.recorder import SCORE, Recorder, Untranslatable
from kit.kernels.translation.source import INDICES, Program
from kit.kernels.translation.values import Bounds, argument, computed
from tests.kernels.helpers import randn
from tests.tiny import DEVICE

LARGE = 2**29
PLACES = torch.tensor(
    [-LARGE, -70_001, -64, -7, -1, 0, 1, 2, 3, 6, 7, 64, 257, 46_341, 10**6, LARGE]
)
SIDE = len(PLACES)
HEAD = 3
TABLE = randn(5, 7)
NUMBERS = torch.arange(-3, 4, device=DEVICE) * 2**33
FLAGS = TABLE > 0
EMBEDDING = torch.nn.Embedding.from_pretrained(TABLE.T.clone())


@triton.jit
def evaluate_kernel(out, scores, places, head, extra, FUNCTION: tl.constexpr, SIDE: tl.constexpr):
    side = tl.arange(0, SIDE)
    offsets = side[:, None] * SIDE + side[None, :]
    index = tl.load(places + side)
    score = tl.load(scores + offsets)
    result = FUNCTION(score, tl.program_id(0), head, index[:, None], index[None, :], extra)
    tl.store(out + offsets, tl.broadcast_to(result, (SIDE, SIDE)))


def assert_translates(function, rtol=2e-6):
    """On a grid of scores and of indices, some negative and some large."""
    scores = 2 * randn(SIDE, SIDE)
    scores[0, :4] = torch.tensor([0.0, 0.5, 1.5, -2.5])
    places = PLACES.to(DEVICE)
    leaf = scores.clone().requires_grad_()
    batch, head = torch.tensor([[0], [HEAD]], device=DEVICE)
    expected = mapped(function, leaf.clone(), batch, head, places[:, None], places)[0, 0]
    expected = expected.float().expand(SIDE, SIDE)
    slope = torch.autograd.grad(expected.sum(), leaf)[0] if expected.requires_grad else 0 * scores

    limits = [Bounds(0, 0), Bounds(0, HEAD), Bounds(-LARGE, LARGE), Bounds(-LARGE, LARGE)]
    indices = [argument(name, torch.int32, one) for name, one in zip(INDICES, limits, strict=True)]
    recorded = Recorder().record(function, [SCORE, *indices], derivative=True)
    for value, wanted in ((recorded.result, expected), (recorded.slope, slope)):
        tile = computed("tl.zeros_like({}) + {}", torch.float32, SCORE, value)
        program = Program([tile], given=[scores])
        jitted = program.function("edit", ("score", *INDICES), tile)
        out = torch.zeros_like(scores)
        arguments = (scores, places.int(), HEAD, program.extra(scores.device), jitted, SIDE)
        with count_launches() as launches:
            launch(evaluate_kernel, (1,), out, *arguments)
        assert launches == {"evaluate": 1}
        torch.testing.assert_close(out, wanted.detach(), rtol=rtol, atol=rtol, equal_nan=True)


def digits(x):
    """Large integers, made small enough for fp32 to show any difference."""
    return x % 1_000_003 + (x < 0) * 2**21


def in_place(s, b, h, q, k):
    total = torch.zeros_like(s)
    total += q % 5
    s *= 2
    s[None].add_(total)
    return s.masked_fill_(q > k, 1.0).abs_()


class StraightThrough(torch.autograd.Function):
    generate_vmap_rule = True
    forward = staticmethod(lambda x: x.round())
    setup_context = staticmethod(lambda *_: None)
    backward = staticmethod(lambda ctx, grad: 0.5 * grad)


ON_INTEGERS = {
    "add": lambda q, k: q + k + LARGE * 3 + torch.add(q, k, alpha=3),
    "sub": lambda q, k: 5 - q - k - torch.sub(q, k, alpha=7),
    "mul": lambda q, k: q * k * 3 + -q,
    "wrapping": lambda q, k: q * 2_654_435_761 * k * 40_503,
    "abs": lambda q, k: (q - k).abs() * (k - q).sign(),
    "floor_divide": lambda q, k: (q - k) // 7 + q // -3 + 100 // (k | 1) + q * k // 5,
    "remainder": lambda q, k: (q - k) % 7 + 10 * (q % -3) + 100 % (k | 1),
    "fmod": lambda q, k: (q - k).fmod(7) + torch.div(q, 6, rounding_mode="trunc"),
    "div": lambda q, k: torch.div(q - k, 6, rounding_mode="floor") + (k / 3).floor().long(),
    "pow": lambda q, k: (q - k) ** 2 + q**3 + 2 ** (k % 70) + (-1) ** k + 3 ** k.clamp(-2, 5),
    "extremes": lambda q, k: torch.maximum(q, k) - torch.min(q, 2 * k) + q.clamp(k, k + 9),
    "compare": lambda q, k: (
        (q < k) + 2 * (q <= k) + 4 * (q > 2**40) + 8 * (q >= 2.5) + 16 * (q != k)
    ),
    "bitwise": lambda q, k: (q & k) + 3 * (q | 5) + 7 * (q ^ k) + ~k,
    "shifts": lambda q, k: (q << 9) + (k >> 3) + (1 << k.clamp(0, 62)) + (q >> k.clamp(0, 63)),
    "logical": lambda q, k: (
        torch.logical_and(q, k > 0)
        + 2 * torch.logical_or(q > 1, k > 1)
        + 4 * torch.logical_xor(q > 2, k > 2)
        + 8 * torch.logical_not(q)
    ),
    "bools": lambda q, k: (
        (~(q > 0) | (k > 0) & q.new_ones((), dtype=torch.bool))
        + 2 * ((q > 0) + (k > 0))
        + 4 * ((q > 0) < (k > 0))
        + 8 * ((q > 0) ^ (k == 0))
        + 16 * torch.where(q > 3, k > 3, False)
    ),
    "narrow": lambda q, k: (q.int() * k.int()).long() + q.to(torch.uint8) + k.short() + q.char(),
    "where": lambda q, k: torch.where(q > k, q * k, 3) + torch.where(q > 0, 2**35, -1).round(),
    "table": lambda q, k: NUMBERS[q.clamp(-7, 6)] + FLAGS[k % 5, -(q % 7) - 1],
}
ON_FLOATS = {
    "arithmetic": lambda s, d: (1 - s) * s / 3 - 2 / (s * s + 1) + d / 8,
    "exp": lambda s, d: s.exp() + torch.exp2(s / 2) + 2**s,
    "expm1": lambda s, d: 1e3 * (s / 1e3).expm1() + (s / 9).expm1(),
    "log": lambda s, d: (s * s + 1).log() + (d.abs() + 1).log2() + (s.abs() + 2).log10(),
    "log1p": lambda s, d: 1e3 * (s.abs() / 1e3).log1p() + (s.abs() / 9).log1p(),
    "roots": lambda s, d: (s * s + 1).sqrt() + (s.abs() + 1).rsqrt() + d.abs().sqrt().floor(),
    "waves": lambda s, d: s.sin() * torch.cos(d) + s.erf(),
    "soft cap": lambda s, d: 30 * torch.tanh(s / 30) + s.tanh(),
    "sigmoid": lambda s, d: s.sigmoid() + F.silu(s) + F.logsigmoid(s),
    "rectifiers": lambda s, d: F.relu(s) + F.leaky_relu(s, 0.2) + F.softplus(9 * s) / 9,
    "pow": lambda s, d: s**2 + s**3 / 9 + (s.abs() + 1) ** -1.3 + (d.abs() ** 0.5).floor() + d**0.0,
    "pow of negatives": lambda s, d: s.detach() ** 1.5,
    "rounding": lambda s, d: s.floor() + 3 * s.ceil() + 9 * s.round() + 27 * s.trunc() + s.long(),
    "floor_divide": lambda s, d: s.detach() // 0.75 + s % -1.5 + s.fmod(0.5),
    "extremes": lambda s, d: torch.maximum(s, d / 4) + s.clamp(-1, 0.5) + d.clamp(max=0.5),
    "not a number": lambda s, d: d.sqrt().clamp(min=1),
    "tests": lambda s, d: s + d.log().isnan() + 2 * d.log().isinf() + 4 * d.log().isneginf(),
    "hiding": lambda s, d: torch.where(d > 0, s * s, -math.inf).masked_fill(d > 9, -1e9),
    "mixing": lambda s, d: torch.lerp(s, d / 2, 0.3) + torch.logaddexp(s, d / 9),
    "no gradient": lambda s, d: s + (s.round() - s).detach() + StraightThrough.apply(s),
    "half": lambda s, d: (d * 37).bfloat16() * TABLE.bfloat16()[0, d % 7] + s.half().float(),
    "double": lambda s, d: s + (d.double() * 1e9 + 0.25).cos() * (s.double() / 3).tanh(),
    "copy": lambda s, d: s + torch.zeros_like(s).copy_(d),
    "constant": lambda s, d: 0.25,
}
WHOLE = {
    "rows": lambda s, b, h, q, k: s * TABLE[h][k % 7] + TABLE[1][q % 7] + TABLE.T[k % 7, -2],
    "embedding": lambda s, b, h, q, k: s + EMBEDDING((q - k).clamp(0, 6))[h],
    "expanded": lambda s, b, h, q, k: s + TABLE[:, None].expand(5, 9, 7)[h, q % 9, k % 7],
    "by score": lambda s, b, h, q, k: s * TABLE[b, s.long().clamp(0, 6)],
    "single entries": lambda s, b, h, q, k: s * TABLE[0, :1] + torch.tensor(0.5).double(),
    "slopes": lambda s, b, h, q, k: s + torch.exp2(-((h + 1) * 8.0 / 12)) * (k - q),
    "in place": in_place,
}


@pytest.mark.parametrize("name", ON_INTEGERS)
def test_integers_are_exact(name):
    assert_translates(lambda s, b, h, q, k: digits(ON_INTEGERS[name](q, k)), rtol=0)


@pytest.mark.parametrize("name", ON_FLOATS)
def test_floats_and_their_derivatives(name):
    function = ON_FLOATS[name]
    assert_translates(lambda s, b, h, q, k: function(s, (q - k).clamp(-50, 50)), rtol=1e-5)


@pytest.mark.parametrize("name", WHOLE)
def test_tables_and_ways_of_writing(name):
    assert_translates(WHOLE[name])


def test_the_lists_above_reach_every_operation(monkeypatch):
    reached = set()
    translate = Recorder._translate

    def noting(self, op, name, *arguments):
        reached.add(name)
        return translate(self, op, name, *arguments)

    monkeypatch.setattr(Recorder, "_translate", noting)
    functions = [
        *(lambda s, b, h, q, k, one=one: 1 * one(q, k) for one in ON_INTEGERS.values()),
        *(lambda s, b, h, q, k, one=one: one(s, q - k) for one in ON_FLOATS.values()),
    ]
    for function in functions:
        Recorder().record(function, [SCORE, *map(argument, INDICES, [torch.int32] * 4)], True)
    assert {*operations.PRIMITIVES, *operations.COMPOSITES} <= reached


def combined(function, *parts):
    return lambda *arguments: function(*(part(*arguments) for part in parts))


def constant(number):
    return lambda s, b, h, q, k: torch.full_like(q, number)


def larger_integers(integers):
    binary = st.sampled_from(
        [
            *(operator.add, operator.sub, operator.mul, operator.and_, operator.or_, operator.xor),
            *(torch.minimum, torch.maximum),
            lambda a, b: a // (b % 1000 * 2 - 999),
            lambda a, b: a % (b % 1000 * 2 - 999),
            lambda a, b: torch.where(a < b, -a, ~b),
            lambda a, b: (a >> 3) + b.abs() + (a == b),
            lambda a, b: NUMBERS[a % 14 - 7] + b.int(),
        ]
    )
    return st.builds(combined, binary, integers, integers)


def larger_floats(floats):
    unary = st.sampled_from([torch.tanh, torch.sigmoid, torch.sin, torch.neg, F.softplus])
    binary = st.sampled_from([operator.add, operator.sub, lambda a, b: a.tanh() * b.cos()])
    chosen = st.just(lambda n, a, b: torch.where(n % 3 == 0, a, b))
    return (
        st.builds(combined, unary, floats)
        | st.builds(combined, binary, floats, floats)
        | st.builds(combined, chosen, INTEGERS, floats, floats)
    )


LEAVES = [lambda s, b, h, q, k: q, lambda s, b, h, q, k: k, lambda s, b, h, q, k: h]
CONSTANTS = st.sampled_from([-(2**31), -5, 0, 1, 64, 2**31 - 1, 2**31, 2**45]).map(constant)
INTEGERS = st.recursive(st.sampled_from(LEAVES) | CONSTANTS, larger_integers, max_leaves=6)
LOOKUPS = st.builds(combined, st.just(lambda n: TABLE[2, n % 7]), INTEGERS)
FLOATS = st.recursive(st.just(lambda s, *_: s) | LOOKUPS, larger_floats, max_leaves=5)


@settings(max_examples=25)
@given(integers=INTEGERS, floats=FLOATS)
def test_random_expressions(integers, floats):
    assert_translates(combined(digits, integers), rtol=0)
    assert_translates(floats, rtol=2e-5)


def branching(s, b, h, q, k):
    return s if q > k else -s


def overwriting(s, b, h, q, k):
    table = torch.ones(8, device=DEVICE)
    first = table[h]
    table *= 2
    return s + first


LEARNED = TABLE.clone().requires_grad_()


@pytest.mark.parametrize(
    ("function", "reason"),
    [
        (branching, "branching cannot be translated.*Python value"),
        (lambda s, b, h, q, k: s * [1.0, 2.0][h], "Python value"),
        (lambda s, b, h, q, k: s * h.tolist(), "Python value"),
        (lambda s, b, h, q, k: s * torch.tensor([q, k]).sum(), "list of scores or indices"),
        (lambda s, b, h, q, k: s.lgamma(), "calls lgamma"),
        (lambda s, b, h, q, k: s.view(torch.int32), "calls view"),
        (lambda s, b, h, q, k: s + torch.rand(()), "random numbers"),
        (lambda s, b, h, q, k: s + LEARNED[h, 0], "needs a gradient"),
        (lambda s, b, h, q, k: s * LEARNED.sum(), "needs a gradient"),
        (lambda s, b, h, q, k: s + TABLE[h].sum(), "whole tensor"),
        (lambda s, b, h, q, k: s + (h == NUMBERS).any(), "whole tensor"),
        (lambda s, b, h, q, k: s + TABLE[:, k][h], "other than integers"),
        (lambda s, b, h, q, k: s + TABLE[0, s.long()], "follows the score"),
        (lambda s, b, h, q, k: TABLE[0, 0].add_(s), "outside the function"),
        (overwriting, "after reading"),
        (lambda s, b, h, q, k: s > 0, "returns torch.bool"),
        (lambda s, b, h, q: s, "fails on a single score"),
    ],
)
def test_what_has_no_translation_is_refused_with_the_reason(function, reason):
    before = TABLE.clone()
    with pytest.raises(Untranslatable, match=reason):
        Recorder().record(function, [SCORE, *map(argument, INDICES, [torch.int32] * 4)], True)
    assert TABLE.equal(before)
