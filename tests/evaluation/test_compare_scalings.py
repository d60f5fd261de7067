import pytest
import torch

import kit
from tests.evaluation.special_tokens import BOS, framing_tokenizer, record_inputs
from tests.tiny import TRAINED, padded_batch, tiny_model, token_ids

DOCUMENTS = [token_ids(1, 64)[0], token_ids(1, 41, seed=1)[0]]


def test_each_row_is_that_scalings_loss():
    model = tiny_model()
    result = kit.compare_methods(model, DOCUMENTS, ["dynamic", ("yarn", 2)])
    assert kit.active_patches(model) == []
    assert list(result.table.index) == ["unscaled", "dynamic", "yarn x2", "recent text only"]

    scalings = {"unscaled": ("linear", 1), "dynamic": ("dynamic", 4), "yarn x2": ("yarn", 2)}
    for label, (kind, factor) in scalings.items():
        kit.scale_rope(model, kind, factor=factor)
        whole = [kit.loss_by_position(model, ids)[0].cpu() for ids in DOCUMENTS]
        torch.testing.assert_close(result.losses[label][1, :40], whole[1])
        long = torch.cat([losses[TRAINED - 1 :] for losses in whole]).mean().exp().item()
        short = kit.perplexity(model, torch.stack([ids[:TRAINED] for ids in DOCUMENTS]))
        assert result.table["short_ppl"][label] == pytest.approx(short, rel=1e-4)
        assert result.table["long_ppl"][label] == pytest.approx(long, rel=1e-4)
    assert len(result.plot().axes[0].collections) == 4  # a band for each row


def test_the_baseline_sees_only_recent_text():
    model = tiny_model()
    ids = DOCUMENTS[1]
    baseline = kit.compare_methods(model, ids, []).losses["recent text only"][0]
    # Entry [start, n - 1] is the loss of token start + n, after the n tokens before it.
    texts = [ids[start : start + TRAINED] for start in range(len(ids) - 1)]
    windows = kit.loss_by_position(model, texts).cpu()
    for target in range(1, len(ids)):
        contexts = range(min(target, 3 * TRAINED // 4), min(target, TRAINED - 1) + 1)
        options = torch.stack([windows[target - n, n - 1] for n in contexts])
        assert (options - baseline[target - 1]).abs().min() < 1e-4


@pytest.mark.parametrize(
    ("template", "in_config"), [("<s> $A", True), ("<s> <pad> $A", False), ("$A", True)]
)
def test_the_baselines_windows_open_as_the_document_does(template, in_config):
    model = tiny_model(bos_token_id=BOS if in_config else None)
    tokenizer = framing_tokenizer(template)
    (ids,) = kit.documents("Some ordinary text that goes on for a while.", tokenizer)
    opening = template.count("<")
    seen = record_inputs(model)
    result = kit.compare_methods(model, ids, [], tokenizer=None if in_config else tokenizer)

    windows = [window for window in seen if len(window) == TRAINED]
    assert len(windows) > 4 and all((window == BOS).sum() == bool(opening) for window in windows)
    last_window = torch.cat([ids[:opening], ids[opening - TRAINED :]])
    expected = kit.loss_by_position(model, last_window)[0, -1].item()
    assert result.losses["recent text only"][0, -1].item() == pytest.approx(expected, rel=1e-4)


@pytest.mark.parametrize(
    "scaling",
    [{"kind": "dynamic", "factor": 4}, {"kind": "longrope", "factor": 4, "long_factor": [3] * 8}],
)
def test_a_text_depends_on_neither_its_padding_nor_its_batch(scaling):
    model = tiny_model()
    batch = padded_batch(64, (0, 30, 52))
    together = kit.compare_methods(model, batch, {"x": scaling}).losses["x"]
    texts = [ids[real.bool()] for ids, real in zip(*batch.values(), strict=True)]
    kit.scale_rope(model, **scaling)
    for row, ids in zip(together, texts, strict=True):
        torch.testing.assert_close(row[: len(ids) - 1], kit.loss_by_position(model, ids)[0].cpu())
    last = {key: value[2:] for key, value in batch.items()}
    assert kit.find_outliers(model, last).table.equals(kit.find_outliers(model, texts[2]).table)


@pytest.mark.parametrize(("count", "quantile"), [(2, 12.7062), (3, 4.3027), (6, 2.5706)])
def test_the_interval_is_students_by_documents(count, quantile):
    too_short = token_ids(1, 9)[0]  # it does not reach the trained length
    result = kit.compare_methods(tiny_model(), [*token_ids(count, 20), too_short], ["yarn"])
    differences = result.losses["yarn"] - result.losses["recent text only"]
    gaps = differences[:count, TRAINED - 1 :].mean(dim=1)
    margin = quantile * gaps.std() / count**0.5
    row = result.table.loc["yarn"]
    assert row["vs_recent_low"] == pytest.approx((gaps.mean() - margin).exp().item(), rel=1e-3)
    assert row["vs_recent_high"] == pytest.approx((gaps.mean() + margin).exp().item(), rel=1e-3)


def test_functions_that_return_a_patch():
    def both(model):
        kit.ablate_heads(model, [(0, 1)])
        return kit.scale_rope(model, "dynamic", factor=4)

    model = tiny_model()
    ids = DOCUMENTS[0]
    own = kit.ablate_heads(model, [(1, 1)])
    methods = [both, lambda model: kit.scale_rope(model, "yarn", factor=4), "yarn"]
    result = kit.compare_methods(model, ids, methods)
    assert kit.active_patches(model) == [own]
    assert torch.equal(result.losses["function 2"], result.losses["yarn"])
    assert "vs_recent_low" not in result.table

    kit.ablate_heads(model, [(0, 1), (1, 1)])
    kit.scale_rope(model, "dynamic", factor=4)
    assert torch.equal(result.losses["both"], kit.loss_by_position(model, ids).cpu())
    assert result.table["short_ppl"]["both"] == pytest.approx(kit.perplexity(model, ids[:TRAINED]))


@pytest.mark.parametrize(
    ("function", "named"),
    [
        (lambda model: kit.scale_rope(model, "yarn", factor=2) and None, "must return its patch"),
        (lambda _: kit.scale_rope(tiny_model(), "yarn", factor=2), "another model"),
        (lambda: None, "must take the model"),
    ],
)
def test_a_function_that_gives_no_patch_is_named_and_leaves_none(function, named):
    model = tiny_model()
    with pytest.raises(kit.KitError, match=named):
        kit.compare_methods(model, DOCUMENTS, [function])
    assert kit.active_patches(model) == []


def test_a_checkpoint_with_its_own_scaling_is_a_row_and_no_warning():
    rope = {
        "rope_type": "yarn",
        "rope_theta": 1e4,
        "factor": 2.0,
        "original_max_position_embeddings": TRAINED,
    }
    model = tiny_model(rope_parameters=rope, max_position_embeddings=2 * TRAINED)
    table = kit.compare_methods(model, DOCUMENTS, [("yarn", 2)]).table
    expected = table.loc["yarn x2"].tolist()
    assert table.loc["own: yarn x2"].tolist() == pytest.approx(expected, nan_ok=True)


@pytest.mark.parametrize(
    "scalings",
    [
        "yarn",
        [("yarn", 4)],
        [{"kind": "yarn", "factor": 4}],
        {"$mine$": {"rope_type": "yarn", "length": 64}},
        {"none": None, "yarn": {"factor": 4}},
    ],
    ids=str,
)
def test_ways_to_name_a_scaling(scalings):
    model = tiny_model()
    losses = list(kit.compare_methods(model, DOCUMENTS[0], scalings).losses.values())
    kit.scale_rope(model, "yarn", factor=4)
    assert len(losses) == 3
    assert torch.equal(losses[1], kit.loss_by_position(model, DOCUMENTS[0]).cpu())


def test_two_methods_of_one_name_are_refused():
    with pytest.raises(kit.KitError, match="both called"):
        kit.compare_methods(tiny_model(), DOCUMENTS, ["yarn", "yarn"])


def test_a_scaling_with_no_factor_says_so_on_texts_within_the_trained_length():
    short = DOCUMENTS[0][: TRAINED - 1]
    with pytest.raises(kit.KitError, match=r'its 15 tokens are within the 16 .*\("yarn", 4\)'):
        kit.compare_methods(tiny_model(), short, ["yarn"])
    methods = [("yarn", 4), {"kind": "ntk", "length": 64}, "rerope"]
    assert len(kit.compare_methods(tiny_model(), short, methods).table) == 5
