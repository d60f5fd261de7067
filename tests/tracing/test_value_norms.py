import pytest
import torch

import kit
from kit.model.parts import attention_modules
from tests.tiny import SMOLLM, padded_batch, tiny_model, token_ids
from tests.tracing.test_trace import eager_weights


@torch.no_grad()
def contributions(model, inputs):
    """[B, H, queries, keys] in float64: the norm of each term of a Llama's layer 1 attention."""
    attention = model.model.layers[1].self_attn
    seen = []
    with attention.v_proj.register_forward_hook(lambda _, __, out: seen.append(out)):
        weights = eager_weights(model, inputs)[1].double()
    v = seen[0].double().cpu().unflatten(-1, (2, 16)).repeat_interleave(2, dim=2)
    projection = attention.o_proj.weight.double().cpu().unflatten(1, (4, 16))
    added = torch.einsum("bkhd,ohd->bhko", v, projection)
    return (weights[..., None] * added[:, :, None]).norm(dim=-1)


def test_a_weight_is_the_norm_of_its_term_in_the_output():
    model = tiny_model(attention_bias=True)
    inputs = padded_batch(20, (0, 5))
    torch.nn.init.normal_(model.model.layers[1].self_attn.o_proj.bias)
    expected = contributions(model, inputs).float()
    trace = kit.trace(model, inputs, values=True)
    for head in range(4):
        got = trace.weights(1, head, batch=1)
        torch.testing.assert_close(got[5:], expected[1, head, 5:], atol=1e-4, rtol=1e-4)
    assert trace.pooled(1, 3, size=1).item() == pytest.approx(expected[0, 3].max().item(), rel=1e-4)
    received = expected[0, 3].sum(dim=0).tolist()
    assert trace.received().loc[1, 3].tolist() == pytest.approx(received, rel=1e-4)
    shares = expected[:, 3] / expected[:, 3].sum(dim=-1, keepdim=True)
    sink = torch.cat([shares[0, :, 0], shares[1, 5:, 5]]).mean().item()
    assert trace.head_scores()["sink"].iloc[-1] == pytest.approx(sink, rel=1e-4)

    plain = kit.trace(model, inputs)
    assert torch.equal(trace.without_values().weights(1, 3), plain.weights(1, 3))
    assert not any(module._forward_hooks for module in model.model.layers[1].self_attn.children())
    with pytest.raises(kit.KitError, match="values=True"):
        trace.view(before=plain)


@pytest.mark.parametrize("family", ["gpt2", "gpt_neox", "glm"])
def test_the_only_key_of_the_first_query_adds_the_whole_output(family):
    """With every other head ablated, and the projection's bias at its initial zero."""
    model = tiny_model(family)
    seen = []
    kit.ablate_heads(model, [(0, 0), (0, 1), (0, 3)])
    attention = attention_modules(model)[0]
    with attention.register_forward_hook(lambda _, __, out: seen.append(out[0])):
        trace = kit.trace(model, token_ids(1, 6), values=True)
    assert trace.weights(0, 2, 0, 0) == pytest.approx(seen[-1][0, 0].norm().item(), rel=1e-4)
    assert not trace.weights(0, 1).any()


@pytest.mark.parametrize(
    "change", [lambda model: kit.quantize(model, "int8"), kit.add_lora, lambda m: m.bfloat16()]
)
def test_the_projection_may_be_quantized_wrapped_or_in_half_precision(change):
    model = tiny_model()
    ids = token_ids(1, 12)
    expected = kit.trace(model, ids, values=True).weights(0, 1)
    change(model)
    got = kit.trace(model, ids, values=True).weights(0, 1)
    torch.testing.assert_close(got, expected, atol=0.1, rtol=0.1)


def test_a_gate_before_the_projection_is_refused():
    layer_types = ["full_attention"] * 2
    model = tiny_model("qwen3_5_text", num_key_value_heads=2, head_dim=32, layer_types=layer_types)
    with pytest.raises(kit.KitError, match="has a gate"):
        kit.trace(model, token_ids(1, 12), values=True)


@pytest.mark.hub
def test_smollms_sinks_stop_dominating(real_model):
    model, tokenizer = real_model(SMOLLM)
    trace = kit.trace(model, tokenizer(kit.sample_text()[:400]), layers=range(15, 25), values=True)
    assert trace.without_values().head_scores()["sink"].mean() > 0.5
    assert trace.head_scores()["sink"].mean() < 0.5
