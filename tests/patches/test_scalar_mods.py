"""Functions that are written for scalars, against a Python loop over the scalars."""

import itertools

import pytest
import torch

import kit
from tests.tiny import DEVICE, assert_same_logits, logits, tiny_model, token_ids

LENGTH = 18
IDS = token_ids(2, LENGTH)
VECTORS = torch.randn(LENGTH, 2, generator=torch.Generator().manual_seed(0)).to(DEVICE)
DOCUMENTS = torch.arange(2 * LENGTH, device=DEVICE).view(2, -1) // 7
CHOSEN = torch.tensor([1, 3], device=DEVICE)


def drops_low_scores(score, b, h, q, k):
    score = score.clone()
    score[score < 0] = 0
    return score


MODS = [
    ("mask_mod", lambda b, h, q, k: (h == CHOSEN).any() | (q - k < 4)),
    ("mask_mod", lambda b, h, q, k: (k == CHOSEN[1:]).any() | (q - k < 4)),
    ("mask_mod", lambda b, h, q, k: torch.isin(k, CHOSEN) | (q == k)),
    ("mask_mod", lambda b, h, q, k: DOCUMENTS[b][q] == DOCUMENTS[b][k]),
    ("mask_mod", lambda b, h, q, k: (q >= 4 * CHOSEN).sum() == (k >= 4 * CHOSEN).sum()),
    ("mask_mod", lambda b, h, q, k, layer: (h == CHOSEN).any() | (q == k) if layer else q - k < 4),
    ("score_mod", lambda s, b, h, q, k: s + VECTORS[q] @ VECTORS[k]),
    ("score_mod", lambda s, b, h, q, k: s - (VECTORS[q] - VECTORS[k]).abs().sum()),
    ("score_mod", lambda s, b, h, q, k: (VECTORS[h] * (s * VECTORS[0]).tanh()).sum()),
    ("score_mod", lambda s, b, h, q, k: torch.stack([s, VECTORS[k][0]]).max()),
    ("score_mod", lambda s, b, h, q, k: torch.max(s, -s) + VECTORS.mean()),
]


def mask_by_loop(function, **layer):
    places = itertools.product(range(2), range(4), range(LENGTH), range(LENGTH))
    seen = [function(*torch.tensor(place, device=DEVICE), **layer) for place in places]
    return torch.stack(seen).view(2, 4, LENGTH, LENGTH)


@pytest.mark.parametrize(("role", "function"), MODS)
def test_the_result_is_that_of_each_scalar_by_itself(role, function):
    model = tiny_model()
    layer = {"layer": 1} if "layer" in function.__code__.co_varnames else {}

    def by_loop(scores, at):
        if role == "mask_mod":
            return scores.masked_fill(~mask_by_loop(function, **layer), -torch.inf)
        places = torch.cartesian_prod(*(torch.arange(size, device=DEVICE) for size in scores.shape))
        edited = [
            function(score, *place) for score, place in zip(scores.flatten(), places, strict=True)
        ]
        return torch.stack(edited).view_as(scores)

    with kit.edit_attention(model, row_mod=by_loop, layers=1, reads_ahead=True):
        expected = logits(model, IDS)
    with kit.edit_attention(model, **{role: function}, layers=1):
        assert_same_logits(logits(model, IDS), expected)
        assert kit.trace(model, IDS).weights(1, 1, batch=1).sum() == pytest.approx(LENGTH)


def test_a_function_that_needs_whole_tensors_only_to_assign_by_mask_works():
    model = tiny_model()
    with kit.edit_attention(model, score_mod=lambda score, *_: score.relu()):
        expected = logits(model, IDS)
    with kit.edit_attention(model, score_mod=drops_low_scores):
        assert_same_logits(logits(model, IDS), expected)


@pytest.mark.parametrize(
    "reduced",
    [
        lambda s: s - s.mean(),
        lambda s: s / s.abs().flatten().max(),
        lambda s: s - s.amax(-1, keepdim=True),
        lambda s: s - s.mean(-2, keepdim=True),
        lambda s: s.log_softmax(-1),
        lambda s: s.cumsum(-1),
        lambda s: s * (s > 100).any(),
        lambda s: s * s.shape[-1],
        lambda s: s.masked_fill(s < s.topk(min(512, s.shape[-1])).values[..., -1:], -torch.inf),
    ],
)
def test_a_reduction_over_the_score_is_refused(reduced):
    with pytest.raises(kit.KitError, match="row_mod"):
        kit.edit_attention(tiny_model(), score_mod=lambda score, *_: reduced(score))


@pytest.mark.parametrize("length", [9, 40])
@pytest.mark.parametrize(
    "scaled", [lambda s, x: s * x, lambda s, x: s / x, lambda s, x: (s * x).tanh() * x]
)
def test_a_learned_factor_gets_one_gradient_wherever_it_meets_hidden_keys(length, scaled):
    model = tiny_model()
    ids = token_ids(1, length)
    factor = torch.tensor(1.3, device=DEVICE, requires_grad=True)

    def gradient(role):
        with kit.edit_attention(model, **{role: lambda scores, *_: scaled(scores, factor)}):
            return torch.autograd.grad(model(ids, labels=ids).loss, factor)[0]

    torch.testing.assert_close(gradient("row_mod"), gradient("score_mod"))


def test_training_a_row_mod_keeps_no_square_of_scores():
    model = tiny_model(num_hidden_layers=1, max_position_embeddings=512)
    kit.edit_attention(model, row_mod=lambda scores, at: scores.tanh())
    saved = []

    def count(x):
        saved.append(x.numel())
        return x

    with torch.autograd.graph.saved_tensors_hooks(count, lambda x: x):
        model.model(token_ids(1, 512))
    assert sum(saved) < 4 * 512 * 512


@pytest.mark.parametrize(
    ("length", "checkpointing"), [(200, None), (9, False), (9, True), (200, False), (200, True)]
)
def test_a_mask_that_changes_before_the_backward_pass_is_refused(length, checkpointing):
    model = tiny_model().train()
    ids = token_ids(1, length)
    parity = [0]
    if checkpointing is not None:
        model.gradient_checkpointing_enable({"use_reentrant": checkpointing})
    kit.edit_attention(
        model, mask_mod=lambda b, h, q, k: (q == k) | ((k + k // 2) % 2 == parity[0])
    )
    first, second = (model(ids, labels=ids).loss for _ in range(2))
    first.backward()
    parity[0] = 1
    with pytest.raises(kit.KitError, match="forward pass"):
        second.backward()
    model(ids, labels=ids).loss.backward()
