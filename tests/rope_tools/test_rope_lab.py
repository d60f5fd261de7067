import itertools
from html import escape

import numpy as np
import pytest

import kit
from kit.rope_tools.widget import KINDS
from tests.tiny import tiny_config, tiny_model, token_ids


@pytest.fixture(autouse=True)
def curves_in_place_of_pixels(monkeypatch):
    """Rendering is slow. The test in JupyterLab looks at the real pictures."""

    def curves(figure):
        points = [line.get_xydata().tolist() for ax in figure.axes for line in ax.lines]
        return repr(points).encode()

    monkeypatch.setattr("kit.rope_tools.widget.as_png", curves)
    monkeypatch.setattr("kit.rope_tools.widget.stacked", b"".join)


def test_each_kind_shows_its_controls_and_the_plots_follow_them():
    lab = kit.rope_lab(tiny_config(max_position_embeddings=2048))
    changes = {
        "yarn": {"beta_fast": 10},
        "linear": {"factor": 2},
        "default": {"rope_theta": 3000},
        "stretch": {"stretch": "3 " * 8},
        "rerope": {"window": 300},
    }
    for kind, names in KINDS.items():
        lab.kind.value = kind
        assert lab.status.value == ""
        shown = {name for name, control in lab.controls.items() if control.layout.display != "none"}
        assert shown == set(names)
        for name, value in changes.get(kind, {}).items():
            picture = bytes(lab.analytic.value)
            lab.controls[name].value = value
            assert bytes(lab.analytic.value) != picture and lab.status.value == ""


def test_measuring_leaves_the_model_and_each_line_of_code_gives_its_runs_model():
    model = tiny_model()
    ids = token_ids(1, 40)
    lab = kit.rope_lab(model, ids)
    lab.measure()
    lab.kind.value = "rerope"
    lab.measure()
    assert list(lab.losses) == ["as loaded", "yarn x4", "rerope, window 8"]
    assert kit.active_patches(model) == []

    # Each line runs twice, so also after the other kind of patch.
    for label in list(lab.losses)[1:] * 2:
        eval(lab.runs["code"][label])
        losses = kit.loss_by_position(model, ids).cpu()
        assert np.array_equal(lab.losses[label].T, losses)
        assert lab.runs["long_ppl"][label] == pytest.approx(losses[:, 15:].mean().exp().item())


@pytest.mark.parametrize("kind", ["longrope", "self_extend"])
def test_a_runs_code_gives_that_runs_figures(kind):
    model = tiny_model()
    ids = token_ids(2, 24)
    lab = kit.rope_lab(model, ids)
    lab.kind.value = kind
    lab.measure()
    *baselines, label = lab.runs.index
    code = lab.runs["code"][label]
    methods = [lambda model: eval(code, {"kit": kit, "model": model})]
    expected = kit.compare_methods(model, ids, methods).table
    assert baselines == ["as loaded", "recent text only"] and escape(code) in lab.listing.value
    np.testing.assert_allclose(lab.runs.drop(columns="code"), expected.iloc[[0, 2, 1]], rtol=1e-5)
    lab.clear()
    assert lab.runs.empty and not lab.losses and not lab.listing.value


@pytest.mark.parametrize(
    ("passes", "kept"), [(1, ["as loaded"]), (2, ["as loaded", "recent text only"])]
)
def test_an_interrupt_loses_only_the_run_in_progress(passes, kept):
    model = tiny_model()
    calls = itertools.count()

    def interrupt(_, args):
        if args[0].shape[-1] >= 16 and next(calls) == passes:
            raise KeyboardInterrupt

    lab = kit.rope_lab(model, token_ids(1, 20))
    model.get_input_embeddings().register_forward_pre_hook(interrupt)
    lab.measure()
    assert list(lab.runs.index) == kept
    assert "Interrupted" in lab.status.value
    assert kit.active_patches(model) == []
    lab.measure()
    assert list(lab.runs.index) == ["as loaded", "recent text only", "yarn x4"] and next(calls) == 4


@pytest.mark.parametrize(("text", "said"), [("<b>", "&lt;b&gt;"), ("1 2", "2 numbers for 8")])
def test_a_bad_setting_shows_in_the_status_line(text, said):
    lab = kit.rope_lab(tiny_config())
    lab.kind.value = "stretch"
    lab.controls["stretch"].value = text
    assert said in lab.status.value
