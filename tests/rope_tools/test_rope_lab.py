import itertools
from html import escape

import numpy as np
import pytest

import kit
from kit.rope_tools.widget import KINDS
from tests.tiny import tiny_config, tiny_model, token_ids


@pytest.fixture(autouse=True)
def curves_in_place_of_pixels(monkeypatch):
    """Rendering takes most of these tests' time. The test in JupyterLab looks at the real pictures."""

    def curves(figure):
        return repr(
            [line.get_xydata().tolist() for ax in figure.axes for line in ax.lines]
        ).encode()

    monkeypatch.setattr("kit.rope_tools.widget.as_png", curves)
    monkeypatch.setattr("kit.rope_tools.widget.stacked", b"".join)


def test_the_plots_follow_every_control():
    lab = kit.rope_lab(tiny_config(max_position_embeddings=2048))
    texts = {"stretch": "3 " * 8}
    for kind, names in KINDS.items():
        lab.kind.value = kind
        assert lab.status.value == ""
        assert [
            name for name, control in lab.controls.items() if control.layout.display != "none"
        ] == sorted(names, key=list(lab.controls).index)
    for kind, name in (
        ("yarn", "beta_fast"),
        ("linear", "factor"),
        ("default", "rope_theta"),
        ("stretch", "stretch"),
        ("rerope", "window"),
    ):
        lab.kind.value = kind
        picture, control = bytes(lab.analytic.value), lab.controls[name]
        control.value = texts.get(name) or control.value // 3
        assert bytes(lab.analytic.value) != picture and lab.status.value == ""


def test_measuring_adds_curves_and_leaves_the_model():
    model, ids = tiny_model(), token_ids(1, 64)
    lab = kit.rope_lab(model, ids)
    lab.measure()
    lab.kind.value = "linear"
    lab.measure()
    assert (
        sorted(lab.losses) == ["as loaded", "linear x4", "yarn x4"]
        and kit.active_patches(model) == []
    )
    kit.scale_rope(model, "linear", factor=4)
    assert np.array_equal(lab.losses["linear x4"].T, kit.loss_by_position(model, ids).cpu())


@pytest.mark.parametrize("kind", ["longrope", "self_extend"])
def test_a_runs_code_gives_that_runs_figures(kind):
    model, ids = tiny_model(), token_ids(2, 24)
    lab = kit.rope_lab(model, ids)
    lab.kind.value = kind
    lab.measure()
    *baselines, label = lab.runs.index
    code = lab.runs["code"][label]
    expected = kit.compare_methods(
        model, ids, [lambda model: eval(code, {"kit": kit, "model": model})]
    ).table
    assert baselines == ["as loaded", "recent text only"] and escape(code) in lab.listing.value
    np.testing.assert_allclose(lab.runs.drop(columns="code"), expected.iloc[[0, 2, 1]], rtol=1e-5)
    lab.clear()
    assert lab.runs.empty and not lab.losses and not lab.listing.value


@pytest.mark.parametrize(
    ("passes", "kept"), [(1, ["as loaded"]), (2, ["as loaded", "recent text only"])]
)
def test_an_interrupt_loses_only_the_run_in_progress(passes, kept):
    model, calls = tiny_model(), itertools.count()

    def interrupt(_, args):
        if args[0].shape[-1] >= 16 and next(calls) == passes:
            raise KeyboardInterrupt

    lab = kit.rope_lab(model, token_ids(1, 20))
    model.get_input_embeddings().register_forward_pre_hook(interrupt)
    lab.measure()
    assert (
        list(lab.runs.index) == kept
        and "Interrupted" in lab.status.value
        and kit.active_patches(model) == []
    )
    lab.measure()
    assert list(lab.runs.index) == ["as loaded", "recent text only", "yarn x4"] and next(calls) == 4


@pytest.mark.parametrize(("text", "said"), [("<b>", "&lt;b&gt;"), ("1 2", "2 numbers for 8")])
def test_a_bad_setting_shows_in_the_status_line(text, said):
    lab = kit.rope_lab(tiny_config())
    lab.kind.value = "stretch"
    lab.controls["stretch"].value = text
    assert said in lab.status.value
