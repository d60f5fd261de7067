import io
import json

import pytest
import torch
from matplotlib.figure import Figure

import kit
from kit.evaluation import comparison
from kit.evaluation.measure import Losses, far_tokens
from tests.tiny import tiny_model, token_ids

RECENT = "recent text only"
# With only four different tokens, many triples repeat.
DOCUMENTS = [token_ids(1, length, seed)[0] % 4 for seed, length in enumerate((60, 45, 50))]


def window(model):
    return kit.edit_attention(model, mask_mod=lambda b, h, q, k: q - k < 5)


def test_far_tokens_follow_their_definition():
    far = far_tokens(DOCUMENTS, 9)
    for row, ids in enumerate(document.tolist() for document in DOCUMENTS):
        for t in range(2, len(ids)):
            ends = [end for end in range(2, t) if ids[end - 2 : end + 1] == ids[t - 2 : t + 1]]
            assert far[row, t - 1] == (bool(ends) and t - ends[-1] >= 9)
    assert far.any() and not far[1, 44:].any()


@pytest.mark.parametrize("family", ["llama", "gpt2"])
def test_any_patch_on_texts_within_the_trained_length(family):
    model = tiny_model(family, max_position_embeddings=64)
    calls = []

    def for_each(model, input_ids):
        calls.append(len(input_ids))
        return kit.edit_attention(model, mask_mod=lambda b, h, q, k: q - k < len(input_ids) // 9)

    result = kit.compare_methods(model, DOCUMENTS, [window, for_each], recent=8)
    assert calls == [60, 45, 50] and kit.active_patches(model) == []
    with window(model):
        losses = kit.loss_by_position(model, DOCUMENTS).cpu()
    torch.testing.assert_close(result.losses["window"], losses, equal_nan=True)
    torch.testing.assert_close(result.losses["for_each"][1:], losses[1:], equal_nan=True)
    far = far_tokens(DOCUMENTS, 8)
    assert result.table["far_ppl"]["window"] == pytest.approx(losses[far].mean().exp().item())
    assert (result.table["far_tokens"] == far.sum().item()).all()
    assert "No document is longer" in kit.compare_methods(model, DOCUMENTS, [window]).conclusion


def yarn_for_long_texts(model, input_ids):
    return kit.scale_rope(model, "yarn", factor=4) if len(input_ids) > 20 else window(model)


@pytest.mark.parametrize(
    ("methods", "first"),
    [
        ([], "unchanged"),
        ([window], "unchanged"),
        ([window, "yarn"], "unscaled"),
        ([lambda model: kit.remap_positions(model, "rerope")], "unscaled"),
        ([yarn_for_long_texts], "unscaled"),
    ],
)
def test_the_first_row_names_rope_only_beside_a_scaling_or_remapping(methods, first):
    result = kit.compare_methods(tiny_model(), [DOCUMENTS[0][:21], DOCUMENTS[1][:18]], methods)
    assert result.table.index[0] == next(iter(result.about["methods"])) == first
    assert result.table.index.name == result.versus(first).index.name == "method"


@pytest.mark.parametrize("label", ["unchanged", "unscaled", RECENT])
def test_a_method_cannot_take_the_label_of_a_row_that_is_added(label):
    with pytest.raises(kit.KitError, match="another label"):
        kit.compare_methods(tiny_model(), DOCUMENTS, {label: window})


def comparison_of(shifts):
    """Documents of equal length, in which a method adds one of `shifts` to each loss."""
    base = torch.ones(len(shifts), 20)
    far = torch.arange(20).expand(len(shifts), -1) > 15
    losses = {"unscaled": base + 3, "yarn": base + torch.tensor(shifts)[:, None], RECENT: base}
    counted = torch.ones(len(shifts), dtype=torch.bool)
    measured = {label: Losses(one, one) for label, one in losses.items()}
    unread = {"about": {}, "documents": [], "partial": False}
    return comparison.comparison_of(measured, 8, far=far, counted=counted, **unread)


def test_a_kind_and_its_number_need_no_list_around_them():
    model = tiny_model(max_position_embeddings=32)
    alone = kit.compare_methods(model, DOCUMENTS, ("rerope", 8))
    assert alone.table.equals(kit.compare_methods(model, DOCUMENTS, [("rerope", 8)]).table)


def test_versus_is_a_paired_t_interval():
    ratio, low, high = comparison_of([0.1, 0.2, 0.6]).versus("unscaled").loc["yarn"]
    margin = 4.3027 * torch.tensor([0.1, 0.2, 0.6]).std() / 3**0.5
    expected = (torch.tensor([0, -margin, margin]) + 0.3 - 3).exp()
    assert [ratio, low, high] == pytest.approx(expected.tolist(), rel=1e-3)


@pytest.mark.parametrize(
    ("shifts", "said"),
    [
        ([-0.5], "one document cannot show a difference"),
        ([-0.5, -0.52, -0.48], "yarn uses distant text: on 12 far tokens"),
        ([-0.9, 0.1, -0.2], "no clear difference"),
        ([0.001, 0.002, 0.0], "a tie"),
        ([0.5, 0.52, 0.48], "worse"),
    ],
)
def test_the_conclusion_claims_no_more_than_the_interval(shifts, said):
    conclusion = comparison_of(shifts).conclusion
    assert said in conclusion and ("uses distant text" in conclusion) == ("uses" in said)


def test_the_file_says_what_was_measured(tmp_path):
    result = kit.compare_methods(tiny_model(), DOCUMENTS, ["rerope", "yarn"])
    result.save(tmp_path / "result.json")
    saved = json.loads((tmp_path / "result.json").read_text(), parse_constant=pytest.fail)
    assert (saved["version"], saved["versions"]["kit"], saved["recent"]) == (2, kit.__version__, 16)
    assert saved["methods"]["rerope"][0]["window"] == 8
    assert saved["methods"]["yarn"][0]["rope_parameters"]["factor"] == 3.75
    assert saved["table"]["yarn"]["far_ppl"] == pytest.approx(result.table["far_ppl"]["yarn"])
    expected = result.losses["yarn"][1, 15:44].mean().exp().item()
    assert saved["documents"][1]["methods"]["yarn"]["long_ppl"] == pytest.approx(expected)


def test_nothing_is_cut_off_at_the_width_of_one_column():
    methods = {f"a method with a long name {index}": ("linear", 1 + index) for index in range(5)}
    figure = Figure(figsize=(3.3, 2.8), layout="constrained")
    ax = figure.add_subplot()
    kit.compare_methods(tiny_model(), DOCUMENTS[1:], methods).plot(ax=ax)
    figure.savefig(io.BytesIO())
    box = ax.get_tightbbox()
    assert box.x0 >= 0 and box.x1 <= figure.bbox.x1 and box.y0 >= 0 and box.y1 <= figure.bbox.y1
    assert len({line.get_color() for line in ax.lines}) == 8
