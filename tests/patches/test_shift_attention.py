import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import kit
from kit import kernels
from kit.kernels import sdpa
from kit.patches.shift_attention import shifted_spans
from tests.tiny import (
    DEVICE,
    FAMILIES,
    FURTHER_FAMILIES,
    assert_same_logits,
    logits,
    padded_batch,
    tiny_model,
    token_ids,
)


def rolled_mask(length, heads, ratio=0.25):
    """[1, heads, T, T]: LongLoRA's groups, by rolling, with the wrapped tokens kept apart."""
    size = max(1, int(length * ratio))
    groups = torch.arange(length) // size
    rolled = groups.roll(size // 2).index_fill(0, torch.arange(size // 2), -1)
    halves = [groups] * (heads // 2) + [rolled] * (heads - heads // 2)
    return torch.stack([(one[:, None] == one).tril() for one in halves])[None].to(DEVICE)


@pytest.mark.parametrize(
    ("family", "length"),
    [*((name, 21) for name in FAMILIES | FURTHER_FAMILIES), ("llama", 3), ("llama", 9)],
)
def test_train_mode_has_the_mask_and_eval_mode_has_none(family, length):
    model = tiny_model(family)
    ids = token_ids(2, length)  # groups of 5 lie within any window here
    expected = logits(tiny_model(family), ids, attention_mask=rolled_mask(length, 4))
    full = logits(model, ids)
    with kit.shift_attention(model), kit.use_kernels(model):
        assert_same_logits(logits(model.train(), ids), expected)
        assert_same_logits(logits(model.eval(), ids), full)
    assert torch.equal(logits(model.train(), ids), full)


def test_gradients_at_an_awkward_length(backend):
    sizes = {
        "num_attention_heads": 3,
        "num_key_value_heads": 1,
        "hidden_size": 48,
        "num_hidden_layers": 1,
    }
    model = tiny_model(**sizes).train()
    stock = tiny_model(**sizes)
    ids = token_ids(1, 583)
    kit.shift_attention(model)
    kit.use_kernels(model, backend=backend)
    model(ids, labels=ids).loss.backward()
    stock(ids, labels=ids, attention_mask=rolled_mask(583, 3)).loss.backward()
    for ours, theirs in zip(model.parameters(), stock.parameters(), strict=True):
        assert_same_logits(ours.grad, theirs.grad)


@pytest.mark.parametrize("side", ["left", "right"])
@pytest.mark.parametrize(("family", "length"), [("llama", 40), ("mistral", 40), ("llama", 600)])
def test_a_padded_row_is_as_when_alone(family, length, side):
    model = tiny_model(family).train()
    batch = padded_batch(length, (0, 13), side)
    kit.shift_attention(model)
    real = batch["attention_mask"][1].bool()
    assert_same_logits(
        logits(model, batch)[1, real], logits(model, batch["input_ids"][1:, real])[0]
    )


def test_no_token_sees_a_later_one():
    model = tiny_model().train()
    ids = token_ids(1, 16)
    kit.shift_attention(model)
    for changed in range(1, 16):
        other = torch.cat([ids[:, :changed], token_ids(1, 16 - changed, seed=1)], dim=1)
        assert torch.equal(logits(model, other)[:, :changed], logits(model, ids)[:, :changed])


@given(st.integers(5, 60), st.integers(0, 4), st.floats(0.1, 1), st.booleans())
def test_blocks_give_what_the_reference_does(length, pads, ratio, shifted):
    q, k, v = (torch.randn(2, heads, length, 8, dtype=torch.float64) for heads in (6, 2, 2))
    positions = torch.arange(length)
    first = torch.tensor([[0], [pads]])
    edges = [first.expand(2, length), positions.expand(2, length) + 1]
    spans = torch.stack(edges, dim=-1).int()[:, None]
    spans = shifted_spans(spans, positions, 6, ratio) if shifted else spans
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(sdpa, "SHORTEST_BLOCKS", 1)
        out = sdpa._attend_blocks(q, k, v, spans, 0.3)
    torch.testing.assert_close(out, kernels.reference.attention(q, k, v, spans=spans, scale=0.3))


def test_the_masked_work_is_skipped(monkeypatch):
    model = tiny_model(num_hidden_layers=1).train()
    attend = sdpa._sdpa
    pairs = []

    def counting(q, k, *args, **options):
        pairs.append(q[..., 0].numel() * k.shape[2])
        return attend(q, k, *args, **options)

    monkeypatch.setattr(sdpa, "_sdpa", counting)
    kit.shift_attention(model)
    kit.use_kernels(model, backend="torch")
    logits(model, token_ids(1, 1024))
    assert 0 < sum(pairs) <= 4 * 1024**2 / 4


def test_its_figure_and_its_refusals():
    model = tiny_model()
    patch = kit.shift_attention(model, group_ratio=0.5)
    assert torch.equal(patch.mask(13), rolled_mask(13, 2, 0.5)[0].cpu())
    assert patch.plot()._repr_png_()
    with pytest.raises(kit.KitError, match=r"model\.eval"):
        model.train().generate(token_ids(1, 4), max_new_tokens=2)
    with pytest.raises(kit.KitError, match="group_ratio"):
        kit.shift_attention(model, group_ratio=0)


def test_a_packed_text_gets_the_groups_that_it_has_alone():
    model = tiny_model(max_position_embeddings=64).train()
    texts = [token_ids(1, n, seed=n) for n in (24, 9, 13)]
    kit.shift_attention(model)
    positions = torch.cat([torch.arange(text.shape[1], device=text.device) for text in texts])[None]
    packed = logits(model, torch.cat(texts, dim=1), position_ids=positions, use_cache=False)
    assert_same_logits(
        packed, torch.cat([logits(model, text, use_cache=False) for text in texts], dim=1)
    )
