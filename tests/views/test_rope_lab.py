import numpy as np
import pytest

import kit
from kit.views.rope_lab import KINDS
from tests.tiny import tiny_config, tiny_model, token_ids


def test_the_plots_follow_every_control():
    lab = kit.rope_lab(tiny_config(max_position_embeddings=2048))
    texts = {"stretch": "3 " * 8}
    for kind, names in KINDS.items():
        lab.kind.value = kind
        assert [name for name, control in lab.controls.items() if control.layout.display != "none"] == sorted(
            names, key=list(lab.controls).index
        )
    for kind, name in (("yarn", "beta_fast"), ("linear", "factor"), ("default", "rope_theta"), ("stretch", "stretch")):
        lab.kind.value = kind
        picture, control = bytes(lab.analytic.value), lab.controls[name]
        control.value = texts.get(name) or control.value / 3
        assert bytes(lab.analytic.value) != picture and lab.status.value == ""


def test_measuring_adds_curves_and_leaves_the_model():
    model, ids = tiny_model(), token_ids(1, 64)
    lab = kit.rope_lab(model, ids)
    lab.measure()
    lab.kind.value = "linear"
    lab.measure()
    assert sorted(lab.losses) == ["as loaded", "linear x4", "yarn x4"] and kit.active_patches(model) == []
    kit.scale_rope(model, "linear", factor=4)
    assert np.array_equal(lab.losses["linear x4"].T, kit.loss_by_position(model, ids).cpu())


@pytest.mark.parametrize(("text", "said"), [("<b>", "&lt;b&gt;"), ("1 2", "2 numbers for 8")])
def test_a_bad_setting_shows_in_the_status_line(text, said):
    lab = kit.rope_lab(tiny_config())
    lab.kind.value = "stretch"
    lab.controls["stretch"].value = text
    assert said in lab.status.value
