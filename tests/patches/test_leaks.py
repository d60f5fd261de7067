"""An edit through which later tokens change earlier ones is refused, and no other is."""

import pytest
import torch

import kit
from tests.tiny import (
    DEVICE,
    assert_same_logits,
    logits,
    padded_batch,
    tiny_model,
    tiny_tokenizer,
    token_ids,
)

IDS = token_ids(1, 40)
MATRIX = torch.linspace(-1, 1, 256, device=DEVICE).sin().view(16, 16)


def heavy_hitters(scores, at):
    received = scores.softmax(-1).sum(-2, keepdim=True)
    least = received.topk(min(8, received.shape[-1])).values[..., -1:]
    return scores.masked_fill((received < least) & (at.q_idx - at.kv_idx >= 4), -torch.inf)


def rounded(x, step):
    return (x / step).round() * step


def rounded_in_groups(q, k, v, at):
    groups = k.unflatten(2, (-1, 4))
    return q, rounded(groups, groups.abs().amax(3, keepdim=True) / 3).flatten(2, 3), v


def copies_one_token(out, at):
    out[:, 1, 5] = out[:, 1, 30]
    return out


def shifts_through_a_buffer(out, at):
    buffer = torch.zeros(out.shape, device=out.device)
    buffer[:, :, :-2] = out[:, :, 2:]
    return buffer


def delays_through_a_buffer(out, at):
    buffer = torch.zeros(out.shape, device=out.device)
    buffer[:, :, 2:] = out[:, :, :-2]
    return out + buffer


def smooths_by_fft(out, at):
    count = out.shape[2]
    decay = torch.fft.rfft(0.5 ** torch.arange(count, device=out.device), 2 * count)
    spectrum = torch.fft.rfft(out, 2 * count, dim=2) * decay[:, None]
    return torch.fft.irfft(spectrum, dim=2)[:, :, :count]


def top_p(scores, at):
    weights, order = scores.softmax(-1).sort(descending=True)
    dropped = weights.cumsum(-1) - weights > 0.9
    return scores.masked_fill(dropped.scatter(-1, order, dropped), -torch.inf)


LEAKY = [
    {"row_mod": heavy_hitters},
    {"row_mod": lambda s, at: s / s[s.isfinite()].std()},
    {"qkv_mod": rounded_in_groups},
    {"qkv_mod": lambda q, k, v, at: (q, rounded(k, k.abs().amax(2, keepdim=True) / 3), v)},
    {"qkv_mod": lambda q, k, v, at: (q, k, v / v.float().norm().item())},
    {"qkv_mod": lambda q, k, v, at: (q, rounded(k, k.float().std().item() / 3), v)},
    {"qkv_mod": lambda q, k, v, at: (q.roll(-1, 2), k, v)},
    {"output_mod": lambda out, at: out - out.mean(2, keepdim=True)},
    {"output_mod": lambda out, at: out + 0.1 * out[:, :, -1:] + torch.randn_like(out)},
    {"output_mod": lambda out, at: out.flip(2)},
    {"output_mod": copies_one_token},
    {"output_mod": shifts_through_a_buffer},
]
CAUSAL = [
    {"row_mod": top_p},
    {"row_mod": lambda s, at: s - s.max()},
    {"row_mod": lambda s, at: s + s.softmax(-1).nan_to_num().cumsum(-2)},
    {"qkv_mod": lambda q, k, v, at: (q, rounded(k, k.abs().amax(-1, keepdim=True) / 3), v)},
    {"qkv_mod": lambda q, k, v, at: (q, k - k.mean(2, keepdim=True), v)},
    {"qkv_mod": lambda q, k, v, at: (q, k / k.norm(dim=-1, keepdim=True).cummax(2).values, v)},
    {"output_mod": lambda out, at: out @ MATRIX + torch.randn(out.shape, device=out.device)},
    {"output_mod": lambda out, at: out.cumsum(2) / (at.q_idx + 1) - out[:, :, :1]},
    {"output_mod": delays_through_a_buffer},
    {"output_mod": smooths_by_fft},
]


@pytest.mark.parametrize("edit", LEAKY)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_leak_is_refused_unless_it_is_asked_for(edit, dtype):
    model = tiny_model().to(dtype)
    with (
        kit.edit_attention(model, **edit),
        pytest.raises(kit.KitError, match=r"later tokens.*reads_ahead=True"),
    ):
        logits(model, IDS)
    with kit.edit_attention(model, **edit, reads_ahead=True):
        assert logits(model, IDS).isfinite().all()


@pytest.mark.parametrize("edit", CAUSAL)
@pytest.mark.parametrize("batch", [IDS, padded_batch(30, (0, 7))])
def test_a_causal_edit_runs_as_it_would_unchecked(edit, batch):
    model = tiny_model()
    results = []
    for reads_ahead in (False, True):
        torch.manual_seed(0)
        with kit.edit_attention(model, **edit, reads_ahead=reads_ahead):
            results.append(logits(model, batch))
    assert torch.equal(*results)


@pytest.mark.parametrize(
    "use",
    [
        lambda model: kit.perplexity(model, IDS),
        lambda model: kit.trace(model, IDS, layers=0),
        lambda model: kit.attribute(model, IDS),
        lambda model: kit.generate(
            model, tiny_tokenizer(), "a prompt of more than twenty bytes", max_new_tokens=1
        ),
        lambda model: torch.inference_mode()(model)(IDS),
        lambda model: model(IDS[:, 20:], past_key_values=tiny_model()(IDS[:, :20]).past_key_values),
    ],
)
def test_every_kind_of_pass_is_checked(use):
    model = tiny_model(max_position_embeddings=64)
    with (
        kit.edit_attention(model, row_mod=heavy_hitters),
        pytest.raises(kit.KitError, match="later tokens"),
    ):
        use(model)


def test_a_leak_that_training_opens_is_refused_from_then_on():
    model = tiny_model()
    gate = torch.zeros((), device=DEVICE)
    kit.edit_attention(model, output_mod=lambda out, at: out + gate * out.mean(2, keepdim=True))
    assert_same_logits(logits(model, IDS), logits(tiny_model(), IDS))
    gate += 0.01
    with pytest.raises(kit.KitError, match="later tokens"):
        logits(model, IDS)


def test_the_check_neither_calls_the_function_again_nor_touches_what_it_keeps():
    model = tiny_model()
    kept = []
    total = torch.zeros(16, device=DEVICE)
    generator = torch.Generator().manual_seed(0)

    def keep(out, at):
        kept.append((out, out.norm().item(), torch.rand(1, generator=generator)))
        total.add_(out.sum(dim=(0, 1, 2)))
        return out * 0.7

    with kit.edit_attention(model, output_mod=keep):
        logits(model, IDS)
    assert len(kept) == 2
    torch.testing.assert_close(total, sum(out.sum(dim=(0, 1, 2)) for out, *_ in kept))
    assert (
        torch.rand(1, generator=generator)
        == torch.rand(3, generator=torch.Generator().manual_seed(0))[2]
    )


def test_a_row_mod_that_needs_earlier_bands_says_so(monkeypatch):
    monkeypatch.setattr("kit.attention.call.SCORES_AT_ONCE", {"cpu": 1, "cuda": 1})
    monkeypatch.setattr("kit.attention.call.FEWEST_ROWS", 20)
    model = tiny_model()
    kit.edit_attention(model, **CAUSAL[2])
    with pytest.warns(kit.KitWarning, match="each band"):
        logits(model, IDS)
