from dataclasses import replace

import pytest
import torch

import kit
from tests.tiny import TRAINED, logits, tiny_model, token_ids

DOCUMENTS = [token_ids(1, 64)[0], token_ids(1, 41, seed=1)[0]]


def test_each_row_is_that_scalings_loss_and_the_model_keeps_its_patch():
    model = tiny_model()
    patch, before = kit.scale_rope(model, "ntk", factor=2), logits(model)
    result = kit.compare_rope(model, DOCUMENTS, ["dynamic", ("yarn", 2)])
    assert patch.active and torch.equal(logits(model), before)
    assert list(result.table.index) == ["unscaled", "dynamic", "yarn x2", "recent text only"]

    for label, kind, factor in (("unscaled", "linear", 1), ("dynamic", "dynamic", 4), ("yarn x2", "yarn", 2)):
        kit.scale_rope(model, kind, factor=factor)
        whole = [kit.loss_by_position(model, ids)[0].cpu() for ids in DOCUMENTS]
        torch.testing.assert_close(result.losses[label][1, :40], whole[1])
        beyond = torch.cat([losses[TRAINED - 1 :] for losses in whole]).mean().exp().item()
        short = kit.perplexity(model, torch.stack([ids[:TRAINED] for ids in DOCUMENTS]))
        assert result.table.loc[label, ["short_ppl", "long_ppl"]].tolist() == pytest.approx([short, beyond], rel=1e-4)
    assert len(result.plot().axes[0].collections) == 4  # a band for each row


def test_the_baseline_sees_only_recent_text():
    model, ids = tiny_model(), DOCUMENTS[1]
    baseline = kit.compare_rope(model, ids, []).losses["recent text only"][0]
    for target in range(1, len(ids)):
        contexts = range(min(target, 3 * TRAINED // 4), min(target, TRAINED - 1) + 1)
        options = [kit.loss_by_position(model, ids[target - n : target + 1])[0, -1].item() for n in contexts]
        assert min(abs(baseline[target - 1] - option) for option in options) < 1e-4


@pytest.mark.parametrize(
    ("ratio", "said"), [(0.8, "uses distant text"), (1.01, "gains nothing"), (1.5, "None of these works")]
)
def test_the_conclusion(ratio, said):
    result = kit.compare_rope(tiny_model(), DOCUMENTS[0], ["linear", "yarn"])
    assert said in repr(replace(result, table=result.table.assign(vs_recent=[9, 2, ratio, 1])))


def test_a_checkpoint_with_its_own_scaling_is_a_row_and_no_warning():
    rope = {"rope_type": "yarn", "rope_theta": 1e4, "factor": 2.0, "original_max_position_embeddings": TRAINED}
    model = tiny_model(rope_parameters=rope, max_position_embeddings=2 * TRAINED)
    table = kit.compare_rope(model, DOCUMENTS, [("yarn", 2)]).table
    assert table.loc["own: yarn x2"].tolist() == pytest.approx(table.loc["yarn x2"].tolist())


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
    losses = list(kit.compare_rope(model, DOCUMENTS[0], scalings).losses.values())
    kit.scale_rope(model, "yarn", factor=4)
    assert len(losses) == 3 and torch.equal(losses[1], kit.loss_by_position(model, DOCUMENTS[0]).cpu())


@pytest.mark.parametrize(
    ("ids", "scalings", "named"),
    [(DOCUMENTS[0][:TRAINED], ["yarn"], "pass the trained length"), (DOCUMENTS, ["yarn", "yarn"], "both called")],
)
def test_bad_requests_are_named(ids, scalings, named):
    with pytest.raises(kit.KitError, match=named):
        kit.compare_rope(tiny_model(), ids, scalings)
