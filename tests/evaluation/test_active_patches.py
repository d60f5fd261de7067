"""What comparisons, controls and knockouts make of the patches that a model already has."""

from functools import partial

import pandas as pd
import pytest
import torch

import kit
from tests.tiny import DEVICE, logits, tiny_model, tiny_tokenizer, token_ids

DOCUMENTS = token_ids(2, 30)
WINDOWS = torch.tensor([9, 2], device=DEVICE)


def own_window(model):
    return kit.edit_attention(model, mask_mod=lambda b, h, q, k: q - k < WINDOWS[b])


def halved(model, name="edit_attention"):
    return kit.edit_attention(model, output_mod=lambda out, at: out / 2, name=name)


def assert_losses(comparison, label, model):
    expected = kit.loss_by_position(model, DOCUMENTS).cpu()
    torch.testing.assert_close(comparison.losses[label], expected, atol=1e-4, rtol=0)


def test_batch_is_the_documents_number_except_in_a_method_for_each_document():
    model = tiny_model()
    methods = {"all": own_window, "each": lambda model, input_ids: own_window(model)}
    comparison = kit.compare_methods(model, DOCUMENTS, methods)
    with own_window(model):
        assert_losses(comparison, "all", model)
    with kit.edit_attention(model, mask_mod=lambda b, h, q, k: q - k < 9):
        assert_losses(comparison, "each", model)


def test_an_active_edit_applies_to_every_row_and_while_a_method_builds():
    model = tiny_model()
    while_building = []

    def each(model, input_ids):
        patch = halved(model)
        while_building.append(kit.loss_by_position(model, input_ids)[0])
        return patch

    active = own_window(model)
    comparison = kit.compare_methods(model, DOCUMENTS, {"all": halved, "each": each}, recent=24)
    assert kit.active_patches(model) == [active]
    assert_losses(comparison, "as patched", model)
    # Two layers of these windows reach 16 tokens back, so the baseline loses nothing.
    assert_losses(comparison, "recent text only", model)
    halved(model, "second")
    assert_losses(comparison, "all", model)
    assert_losses(comparison, "each", model)
    torch.testing.assert_close(torch.stack(while_building).cpu(), comparison.losses["each"])


def test_an_ablation_stacks_on_an_active_one():
    model = tiny_model()
    kit.ablate_heads(model, [(0, 1)])
    methods = {"more": lambda model: kit.ablate_heads(model, [(1, 2)])}
    comparison = kit.compare_methods(model, DOCUMENTS, methods)
    kit.ablate_heads(model, [(0, 1), (1, 2)])
    assert_losses(comparison, "more", model)


def linear(model):
    return kit.scale_rope(model, "linear", factor=2)


def sinks(model):
    return kit.remap_positions(model, "sinks")


@pytest.mark.parametrize(
    ("active", "method"),
    [
        (linear, "yarn"),
        (linear, lambda model: kit.scale_rope(model, "ntk", factor=2)),
        (linear, lambda model: kit.remap_positions(model, "rerope", alone=True)),
        (sinks, "rerope"),
        (sinks, lambda model, input_ids: kit.remap_positions(model, "rerope")),
    ],
)
def test_a_method_cannot_replace_an_active_scaling_or_remapping(active, method):
    model = tiny_model()
    patch = active(model)
    before = logits(model)
    with pytest.raises(kit.KitError, match="every row"):
        kit.compare_methods(model, DOCUMENTS, [method])
    assert kit.active_patches(model) == [patch] and logits(model).equal(before)


@pytest.mark.parametrize("rows", [[0, 0, 0], [0, 0, 1, 0, 1]])
def test_copies_of_a_document_count_once(rows):
    model = tiny_model()
    methods = {"halved": halved}
    once = kit.compare_methods(model, DOCUMENTS[: max(rows) + 1], methods)
    with pytest.warns(kit.KitWarning, match="Document 1 is a copy of document 0"):
        repeated = kit.compare_methods(model, DOCUMENTS[rows], methods)
    pd.testing.assert_frame_equal(repeated.table, once.table)
    pd.testing.assert_frame_equal(repeated.versus("unchanged"), once.versus("unchanged"))
    assert repeated.conclusion == once.conclusion


def test_a_passkeys_control_keeps_only_the_kernels():
    model = tiny_model(max_position_embeddings=512)
    passkey = partial(kit.passkey, model, tiny_tokenizer(), lengths=256, depths=0.5, trials=1)
    plain = passkey().table["loss"]
    patches = [
        halved(model),
        kit.use_kernels(model, backend="torch"),
        kit.ablate_heads(model, [(0, 1)]),
    ]
    control, treatment = passkey().table["loss"]
    assert control == pytest.approx(plain[0], abs=1e-3) and abs(treatment - control) > 0.01
    assert patches[1].launches["torch attention"] == 4 and kit.active_patches(model) == patches


def test_confirm_keeps_the_order_of_stacked_edits():
    model = tiny_model()
    squash = partial(
        kit.edit_attention, model, output_mod=lambda out, at: out.tanh(), name="second"
    )
    with halved(model), squash():
        result = kit.attribute(model, DOCUMENTS[0])
        expected = result.confirm(2)
    later = squash()
    pd.testing.assert_frame_equal(result.confirm(2), expected)
    assert kit.active_patches(model) == [later]


def test_what_assumes_the_models_own_rotation_or_scores_refuses_a_users():
    model = tiny_model()
    with kit.use_kernels(model, backend="torch", rope=lambda x, cos, sin: x.clone()):
        with pytest.raises(kit.KitError, match="rope="):
            kit.trace(model, DOCUMENTS).pair_scores(0, 1, 20, 3)
        with kit.remap_positions(model, "rerope"), pytest.raises(kit.KitError, match="rope="):
            logits(model)
    with (
        kit.edit_attention(model, score_mod=lambda s, *_: 2 * s),
        pytest.raises(kit.KitError, match="score_mod"),
    ):
        kit.trace(model, DOCUMENTS).pair_scores(0, 1, 20, 3)


def test_an_attribution_names_its_answer(folder):
    model, tokenizer = kit.load(folder)
    ids = tokenizer("one two")["input_ids"]
    (rival,) = tokenizer("x")["input_ids"]
    assert f"'wo' (tokens {ids[-2]} {ids[-1]})" in repr(kit.attribute(model, ids, answer=2))
    result = kit.attribute(tiny_model(), ids, rival=rival)
    assert f"token {ids[-1]} against token {rival}" in repr(result)
    assert f"'o' (token {ids[-1]}) against 'x'" in result.view(tokenizer).caption


def test_results_name_a_model_and_its_adapter_but_not_their_folders(tmp_path):
    private = tmp_path / "secret"
    kit.save(tiny_model(), private / "base")
    kit.save(kit.add_lora(kit.load_model(private / "base")), private / "tuned")
    model = kit.load_model(private / "base", adapter=private / "tuned")
    kit.trace(model, DOCUMENTS).save(tmp_path / "trace.safetensors")
    comparison = kit.compare_methods(model, DOCUMENTS, ["rerope"])
    comparison.save(tmp_path / "comparison.json")
    kit.attribute(model, DOCUMENTS[0]).view().to_html(tmp_path / "page.html")
    assert [b"secret" in path.read_bytes() for path in tmp_path.glob("*.*")] == [False] * 3
    assert comparison.about["model"]["name"] == "base"
    assert comparison.about["model"]["adapter"] == "tuned"
