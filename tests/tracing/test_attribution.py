"""Attribution against autograd on dense attention in float64, and against real knockouts."""

import pytest
import torch
from transformers import AttentionInterface, AttentionMaskInterface
from transformers.masking_utils import eager_mask

import kit
from tests.tiny import CURRENT_FAMILIES, logits, padded_batch, tiny_model, tiny_tokenizer, token_ids

IDS = token_ids(1, 21)


def dense_attention(module, q, k, v, mask, scaling=None, **options):
    k, v = (x.repeat_interleave(q.shape[1] // x.shape[1], dim=1) for x in (k, v))
    scores = q @ k.mT * scaling
    cap = options.get("softcap")
    if cap:
        scores = cap * (scores / cap).tanh()
    scores = scores.masked_fill(mask < 0, -torch.inf)
    sinks = getattr(module, "sinks", q.new_full(q.shape[1:2], -1e30))
    sinks = sinks[:, None, None].expand(*q.shape[:3], 1)
    weights = torch.cat([scores, sinks], dim=-1).softmax(dim=-1)[..., :-1]
    module.kept = scores, weights, weights @ v
    return module.kept[2].transpose(1, 2).contiguous(), None


AttentionInterface.register("dense_and_kept", dense_attention)
AttentionMaskInterface.register("dense_and_kept", eager_mask)


def metric_of(out, answer=1, rival=None):
    if rival is not None:
        return out[0, -2, IDS[0, -1]] - out[0, -2, rival]
    return out[0, -answer - 1 : -1].log_softmax(-1).gather(1, IDS[0, -answer:, None]).sum()


CASES = [(family, {"answer": 3}) for family in ("llama", "gpt_neox", "mistral", *CURRENT_FAMILIES)]
# A rival changes only how the logits are read, so it needs only the families that change those.
CASES += [(family, {"rival": 7}) for family in ("llama", "gemma2", "granite", "cohere2")]


@pytest.mark.parametrize(("family", "options"), CASES)
def test_effects_equal_those_of_autograd_on_dense_attention(monkeypatch, family, options):
    monkeypatch.setattr("kit.attention.call.SCORES_AT_ONCE", {"cpu": 1, "cuda": 1})
    monkeypatch.setattr("kit.attention.call.FEWEST_ROWS", 9)
    model = tiny_model(family)
    dense = tiny_model(family, attention="dense_and_kept").double()
    if hasattr(dense, "set_experts_implementation"):
        dense.config._experts_implementation = "eager"  # the fused ones have no float64
    result = kit.attribute(model, IDS, **options)
    metric = metric_of(dense(IDS).logits, **options)
    assert result.metric == pytest.approx(metric.item(), abs=1e-4)
    assert all(weight.grad is None and weight.requires_grad for weight in model.parameters())
    kept = {module.layer_idx: module.kept for module in dense.modules() if hasattr(module, "kept")}
    by_token = 0
    by_head = []
    by_edge = []
    for layer, (scores, weights, out) in kept.items():
        gradients = torch.autograd.grad(metric, [scores, out], retain_graph=True)
        at_scores, at_out = (gradient[0].cpu() for gradient in gradients)
        expected = (at_scores / (1 - weights[0].detach().cpu())).nan_to_num(0, 0, 0).float()
        got = torch.stack([result.effects(layer, head) for head in range(4)])
        peak = expected.abs().max().item()
        torch.testing.assert_close(got, expected, atol=2e-4 * peak, rtol=1e-3)
        by_token += at_scores.sum(dim=(0, 1))
        by_head += (at_out * out[0].cpu()).sum(dim=(1, 2)).tolist()
        by_edge.append(got)
    tokens = result.tokens()
    assert tokens["effect"].tolist() == pytest.approx(by_token.tolist(), abs=2e-4, rel=1e-3)
    assert result.heads()["effect"].tolist() == pytest.approx(by_head, abs=2e-4, rel=1e-3)

    count = 150 if len(kept) > 1 else 50
    edges = result.edges(count)
    largest = torch.stack(by_edge).abs().flatten().topk(count).values
    assert edges["effect"].abs().tolist() == pytest.approx(largest.tolist(), abs=1e-5)
    layer, head, query, key, weight, effect = edges.astype(object).iloc[0]
    _, weights, _ = kept[layer]
    assert weight == pytest.approx(weights[0, head, query, key].item(), rel=1e-3)
    assert effect == pytest.approx(result.effects(layer, head, query, key).item(), rel=1e-3)


def test_an_edge_with_nearly_all_the_weight_keeps_its_digits():
    model = tiny_model()
    with kit.edit_attention(model, score_mod=lambda s, b, h, q, k: s + 12 * (k == 0)):
        mild = kit.attribute(model, IDS).effects(0, 0, slice(1, None), 0)
    with kit.edit_attention(model, score_mod=lambda s, b, h, q, k: s + 40 * (k == 0)):
        result = kit.attribute(model, IDS)
    extreme = result.effects(0, 0, slice(1, None), 0)
    torch.testing.assert_close(extreme, mild, atol=0.02 * mild.abs().max().item(), rtol=0)
    assert result.effects(0, 0, 0, 0) == 0
    assert mild.any()


def add_trained_lora(model):
    for weight in kit.add_lora(model).parameters():
        if weight.requires_grad:
            weight.data.normal_(0, 0.1)


CHANGES = {
    "scale_rope": lambda model: kit.scale_rope(model, "yarn", factor=2),
    "remap_positions": lambda model: kit.remap_positions(model, "rerope", window=4),
    "ablate_heads": lambda model: kit.ablate_heads(model, [(0, 1)]),
    "edit_attention": lambda model: kit.edit_attention(
        model, output_mod=lambda out, at: out.tanh(), row_mod=lambda s, at: 2 * s
    ),
    "use_kernels": lambda model: kit.use_kernels(model),
    "int4": lambda model: kit.quantize(model, "int4"),
    "nf4": lambda model: kit.quantize(model, "nf4"),
    "lora": add_trained_lora,
    "training": kit.prepare_for_training,
}


@pytest.mark.parametrize("change", CHANGES)
def test_under_a_change_it_agrees_with_autograd_and_confirms_with_real_knockouts(change):
    model = tiny_model()
    CHANGES[change](model)
    result = kit.attribute(model, IDS)
    bias = torch.zeros(21, device=IDS.device, requires_grad=True)
    with kit.edit_attention(model, row_mod=lambda s, at: s + bias[at.kv_idx], name="bias"):
        (expected,) = torch.autograd.grad(metric_of(model(IDS).logits), bias)
    assert result.tokens()["effect"].tolist() == pytest.approx(expected.tolist(), abs=2e-4)
    for edge in result.confirm(2).itertuples():

        def hide(b, h, q, k, edge=edge):
            return ~((h == edge.head) & (q == edge.query) & (k == edge.key))

        with kit.edit_attention(model, mask_mod=hide, layers=edge.layer, name="knockout"):
            fall = result.metric - metric_of(logits(model, IDS)).item()
        assert edge.measured == pytest.approx(fall, abs=1e-4)


def test_confirm_uses_the_patches_of_the_attribution_and_refuses_other_weights(backend):
    model = tiny_model()
    with kit.ablate_heads(model, [(0, 1)]), kit.use_kernels(model, backend=backend):
        result = kit.attribute(model, IDS)
        expected = result.confirm(2)
    later = kit.ablate_heads(model, [(1, 1)])
    assert result.confirm(2).equals(expected)
    assert kit.active_patches(model) == [later]
    model.lm_head.weight.data *= 2
    with pytest.raises(kit.KitError, match="has changed"):
        result.confirm(2)


@pytest.mark.parametrize("side", ["left", "right"])
def test_padding_and_a_choice_of_layers_change_no_effect(side):
    model = tiny_model()
    batch = padded_batch(12, (3,), side)
    real = batch["attention_mask"][0].bool().cpu()
    padded = kit.attribute(model, batch, layers=1)
    plain = kit.attribute(model, batch["input_ids"][:, real])
    torch.testing.assert_close(padded.effects(1, 2)[real][:, real], plain.effects(1, 2))


def test_a_generation_is_explained_whole_and_its_view_opens_on_the_strongest_edge(tmp_path):
    model = tiny_model(max_position_embeddings=99)
    tokenizer = tiny_tokenizer()
    generation = kit.generate(model, tokenizer, "why " * 12, max_new_tokens=3)
    result = kit.attribute(model, generation)
    ids = generation.prompt_ids + generation.token_ids
    assert result.metric == kit.attribute(model, ids, answer=3).metric
    view = result.view(tokenizer)
    explorer = view.explore()
    opening = [getattr(explorer, name).value for name in ("layer", "head", "query", "key")]
    assert opening == result.edges(1).iloc[0, :4].tolist()
    assert explorer.figure.axes[2].images[0].norm.vmin < 0
    page = view.to_html(tmp_path / "page.html", title="a < b").read_text()
    assert "<title>a &lt; b</title>" in page


@pytest.mark.parametrize(
    ("ids", "options", "named"),
    [
        (token_ids(2, 5), {}, "one text"),
        (IDS, {"answer": 21}, "answer"),
        (IDS, {"answer": 2, "rival": 3}, "rival"),
        ([4], {}, "two tokens"),
    ],
)
def test_what_cannot_work_is_named(ids, options, named):
    with pytest.raises(kit.KitError, match=named):
        kit.attribute(tiny_model(), ids, **options)
