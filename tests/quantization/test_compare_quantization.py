import pytest
import torch
from torch.distributions import Categorical, kl_divergence

import kit
from kit.quantization.compare_quantization import quantized_copy
from tests.tiny import PYTHIA, logits, tiny_model, tiny_tokenizer, token_ids

IDS = token_ids(1, 40)
SCHEMES = {"$fine$": "int8", "coarse": {"scheme": "int4", "group_size": 64}}


def eager_model():
    return tiny_model(attention="eager", max_position_embeddings=256)


@torch.no_grad()
def whole_outputs(model):
    return model(IDS, labels=IDS, output_attentions=True, output_hidden_states=True)


@pytest.fixture(scope="module")
def result():
    model = eager_model()
    before = logits(model, IDS)
    result = kit.compare_quantization(model, tiny_tokenizer(), IDS, SCHEMES, new_tokens=4)
    assert torch.equal(logits(model, IDS), before)
    return result


def test_the_figures_are_those_of_whole_logits_and_weights(result):
    model = eager_model()
    exact = whole_outputs(model)
    kit.quantize(model, "int4", group_size=64)
    rounded = whole_outputs(model)
    assert list(result.table.index) == ["float32", *SCHEMES]

    row = result.table.loc["coarse"]
    p, q = (Categorical(logits=out.logits[0, :-1]) for out in (exact, rounded))
    assert row["ppl"] == pytest.approx(rounded.loss.exp().item(), rel=1e-4)
    assert row["kl"] == pytest.approx(kl_divergence(p, q).mean().item(), rel=1e-3)
    assert row["top1"] == pytest.approx((p.mode == q.mode).float().mean().item())
    assert result.table["decode_kl"].is_monotonic_increasing
    assert result.table["decode_kl"].iloc[0] < 1e-6

    lost = (exact.attentions[1][0, 2] - rounded.attentions[1][0, 2]).clamp(min=0)
    moved = lost.sum(dim=1).mean().item()
    assert result.head_shifts["coarse"][1, 2] == pytest.approx(moved, rel=1e-3)
    output = exact.hidden_states[1]
    error = (rounded.hidden_states[1] - output).norm(dim=-1) / output.norm(dim=-1)
    assert result.layer_errors["coarse"][0] == pytest.approx(error.mean().item(), rel=1e-3)

    with pytest.raises(kit.KitError, match="Load the unquantized model"):
        kit.compare_quantization(model, tiny_tokenizer(), IDS)


@pytest.mark.filterwarnings("error::UserWarning")
def test_the_plots_show_the_tables(result):
    points = [dots.get_offsets()[0].tolist() for dots in result.plot().axes[0].collections]
    assert points == result.table[["kl", "tokens_per_second"]][1:].to_numpy().tolist()
    line = result.plot_layers().axes[0].lines[1]
    assert line.get_ydata().tolist() == (100 * result.layer_errors["coarse"]).tolist()
    heads = result.plot_heads("$fine$")
    assert heads.axes[0].images[0].get_array()[1, 2] == 100 * result.head_shifts["$fine$"][1, 2]
    assert heads._repr_png_().startswith(b"\x89PNG")  # the dollar signs are not parsed


@pytest.mark.parametrize(
    ("length", "schemes", "message"),
    [
        (20, ["int5"], "one of"),
        (20, [], "at least one"),
        (20, {"x": {"scheme": "int4", "grop": 1}}, "grop"),
        (5, "int8", "more than"),
    ],
)
def test_bad_requests_are_named(length, schemes, message):
    with pytest.raises(kit.KitError, match=message):
        kit.compare_quantization(tiny_model(), tiny_tokenizer(), token_ids(1, length), schemes)


def test_planted_outliers_are_found():
    model = tiny_model()
    model.model.layers[1].post_attention_layernorm.weight.data[7] = 100
    model.model.layers[0].self_attn.o_proj.weight.data[3, 3] = 10
    found = kit.find_outliers(model, token_ids(2, 12))
    assert found.table["weight"].idxmax() == (0, "self_attn.o_proj")
    assert found.table["channel"][1, "mlp.up_proj"] == 7
    assert found.table["activation"][1, "mlp.up_proj"] > 12
    for which in ("weight", "activation"):
        ax = found.plot(which).axes[0]
        row, layer = divmod(ax.images[0].get_array().argmax(), 2)
        module = ax.get_yticklabels()[row].get_text()
        assert found.table[which][layer, module] == found.table[which].max()


@pytest.mark.hub
def test_int8_holds_up_on_a_real_model_also_while_decoding(real_model):
    """Pythia is the hard case: its logits share a large offset, which bf16 would round badly."""
    model, tokenizer = real_model(PYTHIA)
    ids = tokenizer(kit.sample_text(), truncation=True, max_length=128)
    table = kit.compare_quantization(model, tokenizer, ids, "int8", new_tokens=7).table
    floats, int8 = table.iloc[0], table.iloc[1]
    assert int8["ppl"] < 1.03 * floats["ppl"]
    assert int8["mb"] < 0.3 * floats["mb"]
    assert int8["decode_kl"] < 2 * int8["kl"]
    assert int8["decode_kl"] < 0.05


@pytest.mark.hub
def test_calibration_helps_a_real_model_on_other_text(real_model):
    model, tokenizer = real_model(PYTHIA)
    ids = tokenizer(kit.sample_text(), truncation=True, max_length=256)
    skip = ["embed_in", "dense_4h_to_h"]  # the slowest to round
    plain = quantized_copy(model, "int4", skip=skip)
    calibrated = quantized_copy(model, "int4", skip=skip, calibration=kit.sample_text()[-5000:])
    assert kit.perplexity(calibrated, ids) < 0.9 * kit.perplexity(plain, ids)
